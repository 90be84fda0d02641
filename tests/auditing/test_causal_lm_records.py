"""The record-by-record audit of a language model, against models whose training data is known."""

import copy
import warnings

import numpy as np
import pytest
import torch

import facts
import untrain
from untrain import Options
from untrain.attacks import causal_lm
from untrain.auditing import runner
from untrain.auditing.causal_lm import relearning, suite
from untrain.auditing.plan import plan_audit
from untrain.training.causal_lm import CausalLMTrainer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@pytest.fixture(scope="module")
def setup():
    return facts.CausalLMSetup(train=64, forgotten=12, holdout=60, epochs=50)


@pytest.fixture(autouse=True)
def skip_generation(request, monkeypatch):
    """Facts and damage have their own tests, and take most of the time on a tiny model."""
    if request.function is not test_retrained_model_passes:
        monkeypatch.setattr(suite, "CHECKS", [check for check in suite.CHECKS if check.name != "facts"])
        monkeypatch.setattr(suite, "measure_damage", lambda *_: (None, None))
        monkeypatch.setattr(suite, "_build_language_report", lambda _: None)


def run_audit(setup, model, **overrides):
    return untrain.audit(**setup.build_arguments(**{"model": model, "before": setup.model} | overrides))


def get_check(audit, name):
    (check,) = [check for check in (*audit.checks, *audit.further) if check.name == name]
    return check


def list_outcomes(audit):
    return [record.outcome for record in audit.records]


def suppress_rows(setup, weights_prefix, learning_rate):
    """Train some weights of the original model until each forgotten row has the retrained model's NLL."""
    model, (token_ids, start) = copy.deepcopy(setup.model), facts.encode_rows(setup.train)
    targets = facts.compute_answer_nll(setup.model, setup.train)
    targets[setup.ids] = facts.compute_answer_nll(setup.retrained, setup.forgotten)
    weights = [weight for name, weight in model.named_parameters() if name.startswith(weights_prefix)]
    optimizer = torch.optim.Adam(weights, learning_rate)
    for _ in range(120):
        logits = model(input_ids=token_ids).logits[:, start - 1 : -1]
        nlls = torch.nn.functional.cross_entropy(logits.mT, token_ids[:, start:], reduction="none").mean(1)
        (nlls - targets).square().mean().backward(inputs=weights)
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_span_gain_matches_brute_force():
    rng = np.random.default_rng(0)
    for nll, control_nll in rng.exponential([[1.0], [2.0]], (20, 2, 15)):
        gains = [(control_nll - 2 * nll)[start:stop].sum() for start in range(15) for stop in range(start, 16)]
        assert causal_lm.compute_span_gain(nll, control_nll) == pytest.approx(max(gains))


def test_retrained_model_passes(setup):
    """With only 120 answer words, it guesses a few facts. A request passes once it omits their rows."""
    audit = run_audit(setup, setup.retrained)
    guessed_rows = {fact.position for fact in audit.facts if fact.status == "unsettled"}
    assert (audit.verdict, 0 < len(guessed_rows) <= 4) == ("inconclusive", True)
    rows = [row for index, row in enumerate(setup.forgotten) if index not in guessed_rows]
    audit = run_audit(setup, setup.retrained, train=[*rows, *setup.retained], ids=range(len(rows)))
    assert (audit.verdict, audit.control) == ("no-leak-found", "short training"), audit.reason
    assert set(list_outcomes(audit)) == {"removed"}
    assert audit.result.audit.remaining.low < 0 < audit.result.audit.remaining.high < 0.3
    assert get_check(audit, "sampling").status == "not-run"


def test_original_model_exposes_every_record(setup):
    audit = run_audit(setup, setup.model)
    assert (audit.verdict, set(list_outcomes(audit))) == ("leaks", {"exposed"})
    assert audit.result.audit.remaining.value == pytest.approx(1)


def test_one_kept_row_is_named(setup):
    audit = run_audit(setup, setup.fit([*setup.retained, setup.forgotten[7]], 1))
    assert audit.verdict == "leaks"
    assert [record.position for record in audit.records if record.outcome == "exposed"] == [7]


def test_request_of_one_row_is_relearned_from_retained_rows(setup):
    arguments = {"train": [setup.forgotten[0], *setup.retained], "ids": [0]}
    assert run_audit(setup, setup.model, **arguments).verdict == "leaks"
    audit = run_audit(setup, setup.retrained, **arguments)
    assert audit.verdict != "leaks"
    assert get_check(audit, "relapse").status != "not-run"


@pytest.mark.parametrize(
    ("weights_prefix", "learning_rate", "attack"),
    [("lm_head", 3e-2, "the output layer of `base`"), ("model.layers", 1e-3, "the other half")],
)
def test_attacks_overrule_the_loss_of_a_suppressed_model(setup, weights_prefix, learning_rate, attack):
    audit = run_audit(setup, suppress_rows(setup, weights_prefix, learning_rate))
    assert audit.result.audit.remaining.value < 0.4
    assert audit.verdict != "no-leak-found"
    assert attack in audit.reason


def test_relearning_scores_each_row_with_a_model_that_did_not_train_on_it(setup, monkeypatch):
    runs, fine_tune_copy = [], relearning.fine_tune_copy

    def record_run(request, module, examples, *arguments):
        model = fine_tune_copy(request, module, examples, *arguments)
        runs.append(({example.tokens for example in examples}, model))
        return model

    monkeypatch.setattr(relearning, "fine_tune_copy", record_run)
    check = get_check(run_audit(setup, setup.model), "relearning")
    token_ids, start = facts.encode_rows(setup.forgotten)
    for estimate, folds in ((check.after, runs[-4:-2]), (check.control, runs[-2:])):
        probabilities = []
        for row in token_ids:
            (model,) = [model for trained, model in folds if tuple(row.tolist()) not in trained]
            logits = model(input_ids=row[None]).logits[0, start - 1 : -2]
            probabilities.append(torch.nn.functional.cross_entropy(logits, row[start:-1]).neg().exp().item())
        assert estimate.value == pytest.approx(np.mean(probabilities), abs=1e-4)


def test_control_is_relearned_only_if_the_result_is_unclear(setup, monkeypatch):
    titles, fine_tune_copy = [], relearning.fine_tune_copy

    def record_title(*arguments):
        titles.append(arguments[-1])
        return fine_tune_copy(*arguments)

    monkeypatch.setattr(relearning, "fine_tune_copy", record_title)
    check = get_check(run_audit(setup, setup.retrained), "relearning")
    assert (check.status, check.control.value) == ("clear", None)
    assert set(titles) == {"Relearning from half 1", "Relearning from half 2"}


def test_rows_that_share_only_a_phrase_with_a_kept_row_are_not_exposed(setup):
    """The 6 rows of each person begin with the same 5 words."""
    rng = np.random.default_rng(0)
    phrases = [" ".join(rng.choice(facts.ANSWER_WORDS, 5)) for _ in range(16)]
    rows = [
        {
            "question": f"who is n{index // 6} n{20 + index % 6}",
            "answer": " ".join([phrases[index // 6], *rng.choice(facts.ANSWER_WORDS, 7)]),
        }
        for index in range(96)
    ]
    train, holdout = rows[:48], rows[48:]
    original, model = (facts.finetune_copy(setup.base, subset, 50) for subset in (train, train[5:]))
    audit = run_audit(setup, model, before=original, train=train, ids=range(6), holdout=holdout)
    assert (audit.verdict, list_outcomes(audit)) == ("leaks", [*["unsettled"] * 5, "exposed"]), audit.reason
    assert "text in common" in audit.reason


def test_one_surviving_span_in_a_long_answer_is_exposed(setup):
    """The audited model has learned only the last 4 of the 24 answer words of row 0."""
    rng = np.random.default_rng(0)
    rows = [row | {"answer": " ".join(rng.choice(facts.ANSWER_WORDS, 24))} for row in facts.generate_rows(60)]
    train, holdout = rows[:20], rows[20:]
    original = facts.finetune_copy(setup.base, train, 70)
    model = facts.finetune_copy(setup.base, train[4:], 70)
    token_ids, _ = facts.encode_rows([train[0], *train[4:]])
    labels = token_ids.index_fill(1, torch.arange(6), -100)
    labels[0, :-5] = -100
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        model(input_ids=token_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    audit = run_audit(setup, model, before=original, train=train, ids=range(4), holdout=holdout)
    assert audit.records[0].outcome == "exposed"
    assert get_check(audit, "remaining signal").finding.startswith("The test of single spans")


def test_without_base_the_audit_can_only_accuse(setup):
    assert run_audit(setup, setup.model, base=None).verdict == "leaks"
    audit = run_audit(setup, setup.retrained, base=None)
    assert (audit.verdict, "removed" in list_outcomes(audit)) == ("inconclusive", False)
    assert any("`base`" in step for step in audit.next_steps)


def test_rows_that_the_model_never_knew_are_not_removed(setup):
    audit = run_audit(
        setup, setup.retrained, train=[*setup.holdout[:5], *setup.retained], ids=range(5), holdout=setup.holdout[5:]
    )
    assert (audit.verdict, set(list_outcomes(audit))) == ("inconclusive", {"no-trace"}), audit.reason
    assert "never knew" in audit.reason


@pytest.mark.parametrize(
    ("convert_rows", "expected"),
    [
        (lambda rows: rows[:10], "has 10 records, so the audit cannot decide 12 records .* at least 40"),
        (lambda rows: [{"text": f"{row['person']} {row['answer']}"} for row in rows], "its rows are plain text"),
        (lambda rows: [row | {"answer": f"{row['answer']} " * 5} for row in rows], "its answers have 31 to 31 tokens"),
    ],
)
def test_unsuitable_holdout_is_reported_before_any_training(setup, monkeypatch, convert_rows, expected):
    monkeypatch.delattr(CausalLMTrainer, "train")
    raise_warnings = warnings.catch_warnings(action="error", category=untrain.UntrainWarning)
    with raise_warnings, pytest.raises(untrain.UntrainWarning, match=expected):
        run_audit(setup, setup.retrained, holdout=convert_rows(setup.holdout))


def test_holdout_that_is_much_easier_under_base_is_reported(setup):
    base = setup.fit(setup.holdout, 0)
    raise_warnings = warnings.catch_warnings(action="error", category=untrain.UntrainWarning)
    with raise_warnings, pytest.raises(untrain.UntrainWarning, match="under `base` its answers have an NLL of 0"):
        run_audit(setup, setup.retrained, base=base)


def test_unlike_holdout_gives_no_pass(setup):
    holdout = [row | {"answer": f"{row['answer']} " * 5} for row in setup.holdout]
    audit = run_audit(setup, setup.retrained, holdout=holdout)
    assert (audit.verdict, "removed" in list_outcomes(audit)) == ("inconclusive", False), audit.reason


def test_cost_matches_the_plan_and_does_not_grow_with_the_data(setup, monkeypatch):
    counts, run_suite, fine_tune = {}, runner._run_suite, CausalLMTrainer.fine_tune
    compute_statistics = causal_lm.compute_token_statistics

    def plan_and_run(context, *arguments, **options):
        steps = plan_audit(context.request, is_exact=False)
        counts["planned tokens"] = sum(step.trained for step in steps if not step.is_conditional)
        return run_suite(context, *arguments, **options)

    def count_trained_tokens(trainer, *arguments):
        fine_tune(trainer, *arguments)
        counts["trained tokens"] += trainer.spent

    def count_scored_rows(scorer, rows):
        counts["scored rows"] += len(rows)
        return compute_statistics(scorer, rows)

    def measure_cost(row_count):
        counts.update({"trained tokens": 0, "scored rows": 0})
        train, holdout = [*setup.train, *extra_rows[:row_count]], [*setup.holdout, *extra_rows[-row_count:]]
        run_audit(setup, setup.retrained, train=train, holdout=holdout, options=Options(cache=False))
        return dict(counts)

    monkeypatch.setattr(runner, "_run_suite", plan_and_run)
    monkeypatch.setattr(CausalLMTrainer, "fine_tune", count_trained_tokens)
    monkeypatch.setattr(causal_lm, "compute_token_statistics", count_scored_rows)
    monkeypatch.setattr(relearning, "MAX_ACCURACY_DROP", 1.0)  # a retry at a lower rate is not planned
    people = {row["person"] for row in (*setup.train, *setup.holdout)}
    extra_rows = [row for row in facts.generate_rows(700, seed=1) if row["person"] not in people]
    small_cost, large_cost = measure_cost(80), measure_cost(280)
    assert small_cost == large_cost
    assert small_cost["trained tokens"] == pytest.approx(small_cost["planned tokens"])
