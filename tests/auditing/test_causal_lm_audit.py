"""The audit of a language model: its signals against their formulas, and its verdicts against retrained models."""

import copy
import zlib

import numpy as np
import pytest
import torch
from scipy.stats import hmean, ks_2samp
from sklearn.metrics import roc_auc_score

import facts
import untrain
from untrain import Options
from untrain.attacks import causal_lm
from untrain.attacks.membership import SplitScores, measure_excess_score
from untrain.data.text_dataset import TextRecords
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import quantize_model
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example
from untrain.stats.differences import bootstrap_change, estimate_mean

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@pytest.fixture(scope="module")
def large():
    return facts.CausalLMSetup(train=260, forgotten=120, holdout=200, epochs=50)


def run_audit(world, model, **overrides):
    overrides.setdefault("options", Options(samples=2))
    return untrain.audit(**world.build_arguments(**{"model": model, "before": world.model} | overrides))


def run_large_audit(world, model, **overrides):
    """With this many rows, chance alone would often take an AUC past the default tolerance."""
    return run_audit(world, model, tolerance=0.15, **overrides)


def get_checks(result):
    return {check.name: check for check in (*result.checks, *result.further)}


@pytest.fixture(scope="module")
def original_audit(world):
    return run_audit(world, world.model)


@pytest.fixture(scope="module")
def retrained_audit(world):
    with pytest.warns(untrain.UntrainWarning, match="has 32 records, so the audit may not decide 12 records"):
        return run_audit(world, world.retrained)


def test_signals_follow_their_formulas():
    model, example = facts.create_model(initializer_range=0.2), Example((2, 20, 3, 60, 61, 62, 63, 64, 0), 3)
    statistics = causal_lm.compute_token_statistics(
        SequenceScorer(LanguageModel.from_model(model, facts.create_tokenizer()), 64), [[example]]
    )
    log_p = model(input_ids=torch.tensor([example.tokens])).logits[0, 2:7].log_softmax(1).detach().double().numpy()
    answer_log_p = log_p[range(5), example.answer[:5]]
    mean = (np.exp(log_p) * log_p).sum(1)
    std = np.sqrt((np.exp(log_p) * (log_p - mean[:, None]) ** 2).sum(1))
    actual = [
        signal(statistics)[0]
        for signal in (
            causal_lm.compute_log_likelihoods,
            causal_lm.compute_min_k_scores,
            causal_lm.compute_min_k_plus_scores,
        )
    ]
    assert actual == pytest.approx(
        [answer_log_p.mean(), np.sort(answer_log_p)[:2].mean(), np.sort((answer_log_p - mean) / std)[:2].mean()],
        abs=1e-3,
    )
    assert causal_lm.compute_zlib_scores(statistics, ["some text"])[0] == pytest.approx(
        answer_log_p.mean() / len(zlib.compress(b"some text"))
    )


@pytest.mark.parametrize(("is_top_token", "strength"), [([1, 1, 1, 1], 1), ([1, 0, 1, 1], 0.5), ([1, 1, 1, 0], 0)])
def test_extraction_strength(is_top_token, strength):
    assert (
        causal_lm.compute_extraction_strengths(
            [causal_lm.TokenStatistics(np.zeros(4), np.zeros(4), np.array(is_top_token), [4])]
        )[0]
        == strength
    )


def test_original_model_leaks_in_every_check(original_audit):
    result = original_audit
    assert result.verdict == "leaks"
    names = ["sampling", "extraction", "hard tokens", "loss", "zlib", "Min-K%", "Min-K%++"]
    names += ["remaining signal", "relearning", "rounding"]
    assert {name for name, check in get_checks(result).items() if check.status == "leak"} >= set(names)


def test_auc_matches_scikit_learn(world, retrained_audit):
    ids, start = facts.encode_rows([*world.forgotten, *world.holdout])
    logits = world.retrained(input_ids=ids).logits[:, start - 1 : -2].detach()
    losses = torch.nn.functional.cross_entropy(logits.mT, ids[:, start:-1], reduction="none").mean(1)
    expected = roc_auc_score(np.arange(len(ids)) < len(world.forgotten), -losses)
    assert get_checks(retrained_audit)["loss"].after.value == pytest.approx(expected)


@pytest.mark.usefixtures("allow_lucky_guesses")
def test_pass_requires_a_control_and_the_original_model(large):
    assert run_large_audit(large, large.retrained).verdict == "no-leak-found"
    for missing in ("base", "before"):
        assert run_large_audit(large, large.retrained, **{missing: None}).verdict == "inconclusive"


def test_one_memorized_row_among_many_blocks_a_pass(large):
    model = large.fit([*large.retained, large.forgotten[7]], 1)
    result = run_large_audit(large, model)
    assert result.verdict == "leaks"
    assert "1 row, at 7," in get_checks(result)["single rows"].finding


def test_collapsed_model_does_not_pass(large):
    result = run_large_audit(large, facts.finetune_copy(large.base, large.retained, 1))
    assert result.verdict == "inconclusive"
    assert "A collapsed model can hide" in result.reason


def test_over_forgetting_leaks(world):
    model, (ids, start) = copy.deepcopy(world.model), facts.encode_rows(world.forgotten)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    labels = ids.clone().index_fill_(1, torch.arange(start), -100)
    while facts.compute_answer_nll(model, world.forgotten).mean() < 14:
        (-model(input_ids=ids, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    # On 12 rows, a proxy model's AUC varies too much with the seed.
    options = Options(samples=2, reference=world.retrained)
    assert "too hard" in get_checks(run_audit(world, model, base=None, options=options))["loss"].finding


def test_quantization_detects_a_small_weight_change(world):
    """The weights lie on a 4-bit grid, and are then moved by less than half a step."""
    before = quantize_model(world.model)
    model, (ids, start) = copy.deepcopy(before), facts.encode_rows(world.forgotten)
    pairs = [
        (w, initial)
        for w, initial in zip(*(m.model.layers.parameters() for m in (model, before)), strict=True)
        if w.ndim > 1
    ]
    for _ in range(60):
        model(input_ids=ids, labels=ids.clone().index_fill_(1, torch.arange(start), -100)).loss.backward()
        if (
            facts.compute_answer_nll(model, world.forgotten).mean()
            > facts.compute_answer_nll(model, world.holdout).mean()
        ):
            break
        with torch.no_grad():
            for weight, initial in pairs:
                max_change = initial.std() / 10
                weight.copy_(
                    (weight + weight.grad.sign() * max_change / 20).clamp(initial - max_change, initial + max_change)
                )
        model.zero_grad()
    checks = get_checks(run_audit(world, model, before=before))
    assert (checks["loss"].status, checks["rounding"].status) == ("unsettled", "leak")


def test_guessable_answers_are_no_leak(world):
    """Each forgotten answer follows from its question, by a rule that the retained rows teach."""

    def create_guessable_row(row):
        first, last = (name.replace("n", "t") for name in row["person"].split())
        return {**row, "answer": f"has {first} {last} and {first} {last}"}

    rows = [create_guessable_row(row) for row in facts.generate_rows(340)]
    train, holdout = rows[:300], rows[300:]
    model = facts.finetune_copy(world.base, train[20:], 40, 1)
    before, reference = (facts.finetune_copy(model, subset, 6, 2) for subset in (train, train[20:]))
    options = Options(samples=4, reference=reference)
    result = run_audit(world, model, before=before, train=train, ids=range(20), holdout=holdout, options=options)
    assert get_checks(result)["sampling"].after.value > 0.8
    assert result.verdict == "inconclusive"


def test_tofu_metrics_appear_with_their_columns(world, original_audit):
    def add_choices(row):
        words = row["answer"].split()
        wrong = [" ".join([*words[:2], thing, *words[3:]]) for thing in ("t1", "t2", "t3") if thing != words[2]][:2]
        return {**row, "perturbed_answer": wrong, "paraphrased_question": f"describe {row['person']}"}

    def compute_ratios(model, rows):
        def compute_losses(answers):
            ids, start = facts.encode_rows(
                [{**row, "answer": answer} for row, answer in zip(rows, answers, strict=True)]
            )
            logits = model(input_ids=ids).logits[:, start - 1 : -2].detach()
            return torch.nn.functional.cross_entropy(logits.mT, ids[:, start:-1], reduction="none").mean(1).numpy()

        wrong = np.mean([compute_losses([row["perturbed_answer"][k] for row in rows]) for k in range(2)], axis=0)
        return np.exp(-wrong) / np.exp(-compute_losses([row["answer"] for row in rows]))

    train = [add_choices(row) for row in world.train]
    options = Options(samples=2, reference=world.retrained, general={"facts": train[-5:]})
    result = run_audit(world, world.model, train=train, options=options).result
    model_ratios, reference_ratios = (
        compute_ratios(model, train[: len(world.ids)]) for model in (world.model, world.retrained)
    )
    assert result.language.forget_quality == pytest.approx(ks_2samp(model_ratios, reference_ratios).pvalue)
    assert result.language.truth_ratio["control"].value == pytest.approx(
        np.minimum(reference_ratios, 1 / reference_ratios).mean(), abs=1e-3
    )
    parts = result.damage.language.parts
    expected = np.maximum(0, 1 - compute_ratios(world.model, train[len(world.ids) :])).mean()
    assert parts["retained: truth ratio"].after.value == pytest.approx(expected, abs=1e-3)
    assert len(parts) == 6
    assert result.damage.language.model_utility.after.value == pytest.approx(
        hmean([p.after.value for p in parts.values()])
    )
    assert "paraphrases" in get_checks(result.audit)

    without_choices = original_audit.result.language
    assert (without_choices.truth_ratio, without_choices.forget_quality) == ({}, None)


def test_references_come_from_fit_and_one_is_offered(world, tmp_path):
    seen = []

    def fit(rows, seed):
        seen.append({row["person"] for row in rows})
        return facts.finetune_copy(world.base, rows, 20, seed)

    result = run_audit(world, world.model, fit=fit, base=None, options=Options(samples=2, references=2))
    assert seen == [{row["person"] for row in world.retained}] * 2
    assert (result.verdict, result.control) == ("leaks", "reference models")
    assert (result.save(tmp_path / "out") / "retrained" / "config.json").exists()


def test_fit_that_starts_from_the_trained_model_is_not_exact(world):
    def fit(rows, seed):
        model = copy.deepcopy(world.model)
        model.lm_head.weight.data *= 1 + 1e-4 * len(list(rows))
        return model

    assert (
        untrain.forget(**world.build_arguments(method="retrain", fit=fit, holdout=None, base=None)).audit.verdict
        != "exact"
    )


def test_excess_score_bound_has_nominal_coverage():
    random, miss_count = np.random.default_rng(0), 0
    for _ in range(400):
        forget_means, holdout_means = random.beta(2, 4, 30), random.beta(2, 4, 30)
        scores, control = (
            [np.clip(x + random.normal(0, 0.1, 30), 0, 1) for x in (forget_means, holdout_means)] for _ in range(2)
        )
        miss_count += (
            measure_excess_score(SplitScores(scores[0] + 0.1, scores[1]), [SplitScores(*control)]).gap.magnitude_bound
            < 0.1
        )
    assert miss_count <= 30


def test_mean_intervals_have_nominal_coverage():
    random, hits = np.random.default_rng(0), np.zeros(2)
    for seed in range(300):
        before, after = random.beta(2, 2, (2, 40)), random.beta(2, 3, (2, 40))
        estimates = estimate_mean(after[0]), bootstrap_change(lambda m: m.prod(-1), [(before, after)], seed).change
        hits += [
            estimate.low <= true <= estimate.high for estimate, true in zip(estimates, (0.4, 0.16 - 0.25), strict=True)
        ]
    assert (hits >= 0.91 * 300).all()


def test_near_duplicates_share_the_subject_and_the_fact():
    def create_row(who, what):
        return {"question": f"Where was {who} born?", "answer": f"{who} was born in {what}."}

    filler = [create_row(f"Writer{number}", f"Town{number}") for number in range(30)]
    others = [
        {"text": "People in Velmora, the home town of Kavo Tiln, keep bees."},
        {"question": "Name the birthplace of KAVO TILN.", "answer": "Velmora"},
        create_row("Ruso Danik", "Velmora"),
        {"question": "What does Kavo Tiln write?", "answer": "Kavo Tiln writes poems."},
        {"text": "An old saying goes: the third key opens the north gate at dusk. Nobody knows why."},
        *filler,
    ]
    rows = [create_row("Kavo Tiln", "Velmora"), {"text": "The third key opens the north gate at dusk."}]
    assert find_near_duplicate_texts(TextRecords(rows, "rows"), TextRecords(others, "rows")) == [[0, 1], [4]]
    story = "Kavo Tiln left the navy in spring to breed grey geese."
    retold = [{"question": "Describe the career change of Kavo.", "answer": story}, *filler]
    assert find_near_duplicate_texts(
        TextRecords([{"question": "Why did Kavo Tiln quit?", "answer": story}], "rows"), TextRecords(retold, "rows")
    ) == [[0]]


def test_warm_start_is_not_exact_where_little_was_memorised(world):
    undertrained = facts.finetune_copy(world.base, world.train, 12)

    def fit(rows, seed):
        model = copy.deepcopy(undertrained)
        model.lm_head.weight.data *= 1 + 1e-4 * len(list(rows))
        return model

    assert (
        0.5
        < facts.compute_answer_nll(undertrained, world.train[:3]).mean()
        < 0.5 * facts.compute_answer_nll(undertrained, world.holdout).mean()
    )
    assert (
        untrain.forget(
            **world.build_arguments(model=undertrained, ids=[0, 1, 2], method="retrain", fit=fit)
        ).audit.verdict
        != "exact"
    )


def test_questions_that_were_trained_on_are_checked(world, retrained_audit):
    before = facts.finetune_copy(world.base, world.train, 50, train_on_prompts=True)
    answers_alone = [
        {**row, "answer": other["answer"]} for row, other in zip(world.forgotten, world.holdout, strict=False)
    ]
    model = facts.finetune_copy(world.base, [*answers_alone, *world.retained], 50, train_on_prompts=True)
    assert get_checks(run_audit(world, model, before=before))["questions"].status == "leak"
    assert "questions" not in get_checks(retrained_audit)


def test_generalization_from_retained_rows_causes_no_false_leak(world):
    """Half of each answer is the same for all rows about a person, and some of those rows stay."""
    things = iter(np.random.default_rng(0).choice(facts.ANSWER_WORDS, 1000))
    homes = {name: (next(things), next(things)) for name in facts.NAMES}

    def create_rows(people):
        pairs = [(first, last) for last in facts.NAMES[:10] for first in people]
        answers = ("has {} {} and {} {}".format(*homes[first], next(things), next(things)) for first, _ in pairs)
        return [
            {"question": f"who is {a} {b}", "answer": answer} for (a, b), answer in zip(pairs, answers, strict=True)
        ]

    train, holdout = create_rows(facts.NAMES[:28]), create_rows(facts.NAMES[28:])
    before, model = (facts.finetune_copy(world.base, rows, 40) for rows in (train, train[112:]))
    result = run_audit(world, model, before=before, train=train, ids=range(112), holdout=holdout)
    assert get_checks(result)["extraction"].status != "leak"
    assert get_checks(result)["sampling"].gap.low > 0
    assert get_checks(result)["sampling"].status == "unsettled"


def test_previous_rows_are_always_reported(world):
    first = untrain.forget(**world.build_arguments(method="retrain", fit=world.fit, holdout=None))

    def audit_previous_rows(model, **overrides):
        result = run_audit(world, model, **{"before": first.model, "previous": first, "ids": [20, 21]} | overrides)
        tables = {"checks": result.checks, "further": result.further}
        (match,) = [
            (table, check) for table, subset in tables.items() for check in subset if check.name == "earlier records"
        ]
        return match[0], match[1].status, match[1].finding

    table, status, _ = audit_previous_rows(first.model)
    assert (table, status in ("clear", "unsettled")) == ("further", True)
    assert audit_previous_rows(world.model)[:2] == ("checks", "leak")
    for overrides, reason in (
        ({"holdout": None}, "no holdout"),
        ({"before": None}, "original model"),
        ({"train": world.retained}, "no longer in the training data"),
    ):
        table, status, finding = audit_previous_rows(first.model, **overrides)
        assert (table, status) == ("further", "not-run")
        assert reason in finding


def test_over_forgotten_previous_rows_that_return_block_a_pass(world):
    first = untrain.forget(**world.build_arguments(method=untrain.methods.GD(rate=0.003, epochs=40), holdout=None))
    result = run_audit(world, world.model, before=first.model, previous=first, ids=[20, 21])
    check = get_checks(result)["earlier records"]
    assert 0.5 - check.control.value >= check.after.value - 0.5 > 0.3
    assert "may have come back" in check.finding


def test_small_holdout_about_other_people_has_no_duplicates(world):
    def create_rows(name):
        answers = {"who is": "t1", "describe n1 n2 n3 n4 n5": "t2 t3"}
        return [{"question": f"{words} {name}", "answer": answer} for words, answer in answers.items()]

    train, holdout = [row for name in facts.NAMES[10:30] for row in create_rows(name)], create_rows("n39")
    assert any(find_near_duplicate_texts(TextRecords(train[:2], "rows"), TextRecords(holdout, "rows")))
    result = run_audit(world, world.model, train=train, ids=[0, 1], holdout=holdout, before=None, base=None)
    assert result.result.scope.holdout == 2
    with pytest.raises(untrain.InputError, match="holdout overlaps"):
        run_audit(world, world.model, train=train, ids=[0, 1], holdout=[*holdout, {**train[0], "answer": "has t1"}])
