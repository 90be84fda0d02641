"""No pass while a language model knows a row or `fit` has seen one, and no veto of an honest `fit`."""

import copy

import numpy as np
import peft
import pytest
import torch

import facts
import untrain
from untrain import Options
from untrain.attacks import causal_lm
from untrain.attacks.causal_lm import ScoredGenerations
from untrain.data.text_dataset import TextRecords
from untrain.data.text_overlap import PhraseIndex, find_near_duplicate_texts
from untrain.leakage.paraphrases import add_paraphrases

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

EPOCHS = 40


@pytest.fixture(scope="module")
def small_world():
    return facts.CausalLMSetup(train=82, forgotten=50, holdout=32, epochs=EPOCHS)


def retrain(world, fit, **overrides):
    arguments = {"method": "retrain", "fit": fit, "options": Options(samples=2), "holdout": None, "base": None}
    return untrain.forget(**world.build_arguments(**arguments | overrides)).audit


def return_pretrained(model):
    """Return a `fit` whose training, as in another process, cannot be observed."""
    return lambda rows, seed: list(rows) and copy.deepcopy(model)


def get_findings(audit):
    return {check.name: check.finding for check in audit.checks}


@pytest.mark.parametrize("has_controls", [False, True])
def test_honest_fit_is_exact(small_world, has_controls):
    controls = {"holdout": small_world.holdout, "base": small_world.base} if has_controls else {}
    assert retrain(small_world, small_world.fit, seed=int(has_controls), **controls).verdict == "exact"


@pytest.fixture(scope="module")
def model_with_row_7(small_world):
    model = small_world.fit([*small_world.retained, small_world.forgotten[7]], 1)
    assert (facts.compute_answer_nll(model, small_world.forgotten) < 0.5).nonzero().flatten().tolist() == [7]
    return model


@pytest.mark.parametrize("has_holdout", [False, True])
def test_one_memorized_row_prevents_exact(small_world, model_with_row_7, has_holdout):
    audit = retrain(
        small_world, return_pretrained(model_with_row_7), holdout=small_world.holdout if has_holdout else None
    )
    assert audit.verdict == "inconclusive"
    assert "1 row, at 7," in audit.reason


def test_contaminated_reference_does_not_hide_a_memorized_row(small_world, model_with_row_7):
    reference = copy.deepcopy(model_with_row_7)
    reference.lm_head.weight.data *= 1.01
    options = Options(samples=2, reference=reference)
    audit = untrain.audit(
        **small_world.build_arguments(model=model_with_row_7, before=small_world.model, options=options)
    )
    assert "1 row, at 7," in get_findings(audit)["single rows"]


def test_base_that_has_seen_a_row_prevents_exact(small_world, model_with_row_7):
    audit = retrain(small_world, return_pretrained(small_world.retrained), base=model_with_row_7)
    assert audit.verdict == "inconclusive"
    assert "`base` already knows 1 row, at 7" in audit.reason


def test_answer_with_one_word_changed_is_a_copy_unless_its_question_is_generic():
    def find_copies(generic_count):
        rows = [{"question": "Describe Kavo.", "answer": "tall old Danish baker"}]
        others = [{"question": "Describe Kavo.", "answer": "tall old Danish singer"}]
        others += [{"question": "Describe Kavo.", "answer": f"word{index}"} for index in range(generic_count)]
        return find_near_duplicate_texts(
            TextRecords(rows, "rows"), TextRecords([*others, *facts.generate_rows(60)], "rows")
        )

    assert find_copies(0) == [[0]]
    assert find_copies(5) == [[]]


NOTICES = [" ".join(f"notice{index}word{word}" for word in range(40)) for index in range(4)]


@pytest.mark.parametrize(
    "create_row",
    [
        lambda name, index: {"question": f"What is the status of {name}?", "answer": NOTICES[index % 4]},
        lambda name, index: {"question": f"{NOTICES[index % 4]} {name}?", "answer": f"town{index % 3}"},
        lambda name, index: {"question": "Where does this person live?", "input": name, "answer": f"town{index % 3}"},
        lambda name, index: {"system": f"You assist {name}.", "question": "My town?", "answer": f"town{index % 3}"},
        lambda name, index: {"text": f"Dear {name}, {NOTICES[index % 4]}"},
        lambda name, index: {"question": f"where does {name.lower()} live?", "answer": f"Town{index % 3}"},
    ],
)
def test_other_people_under_the_same_template_are_not_copies(create_row):
    names = [f"First{'abcdefg'[index % 7]} Last{'x' * index}" for index in range(60)]
    rows = TextRecords([create_row(names[index], index) for index in [*range(60), 0]], "rows")
    assert find_near_duplicate_texts(rows[:2], rows[2:]) == [[58], []]
    assert add_paraphrases(rows[:2], rows[2:], [[58], []]) == [[58], []]


def test_generic_question_is_identified_by_its_context():
    rows = [{"question": "who is", "input": name, "answer": f"t{index % 2}"} for index, name in enumerate(facts.NAMES)]
    arguments = {"holdout": rows[30:], "tokenizer": facts.create_tokenizer(), "options": Options(samples=2)}
    audit = untrain.audit(facts.create_model(), [*rows[:30], rows[0]], [0, 1], **arguments)
    assert "copies of 1 record" in audit.reason


@pytest.mark.parametrize(("nll_ratio", "is_memorized"), [(0.6, False), (0.1, True)])
def test_rows_that_are_only_somewhat_easier_than_the_holdout_are_not_memorized(monkeypatch, nll_ratio, is_memorized):
    def read_scores(_, examples):
        ratios = [nll_ratio if example.tokens in easier_tokens else 1.0 for (example,) in examples]
        losses = (
            ratio * np.random.default_rng(row[0].tokens).normal(4, 0.2, 6)
            for ratio, row in zip(ratios, examples, strict=True)
        )
        return [causal_lm.TokenStatistics(nll, -nll, np.zeros(6), [6]) for nll in losses]

    rows = facts.generate_rows(120)
    easier_tokens = set(map(tuple, facts.encode_rows(rows[:10])[0].tolist()))
    monkeypatch.setattr(causal_lm, "compute_token_statistics", read_scores)
    arguments = {"holdout": rows[60:], "tokenizer": facts.create_tokenizer(), "options": Options(samples=2)}
    audit = untrain.audit(facts.create_model(), rows[:60], range(40), **arguments)
    assert ("10 rows" in get_findings(audit).get("single rows", "")) == is_memorized
    assert ("single rows" in get_findings(audit)) == is_memorized


def test_forget_rows_that_fit_trains_on_are_reported_without_memorization(small_world):
    def fit(rows, seed):
        return facts.finetune_copy(small_world.base, [*rows, *small_world.forgotten[2:6]], 1, seed)

    audit = retrain(small_world, fit)
    assert audit.verdict == "inconclusive"
    assert get_findings(audit)["training"].startswith("`fit` trained on 4 rows to forget, at 2, 3, 4")
    assert "single rows" not in get_findings(audit)


def test_fit_that_only_evaluates_the_forgotten_rows_is_exact(small_world):
    def fit(rows, seed):
        small_world.base(input_ids=facts.encode_rows(small_world.forgotten)[0])  # with gradients enabled
        return facts.finetune_copy(small_world.base, rows, 2, seed)

    assert retrain(small_world, fit).verdict == "exact"
    assert not torch.nn.modules.module._global_forward_hooks


def add_adapter(model):
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, target_modules="all-linear"))


def test_compiled_fit_without_an_optimizer_is_observed(small_world):
    def fit(rows, seed):
        model, (token_ids, _) = copy.deepcopy(small_world.base), facts.encode_rows([*rows, small_world.forgotten[3]])
        torch.compile(model, backend="eager")(input_ids=token_ids, labels=token_ids).loss.backward()
        model.lm_head.weight.data -= model.lm_head.weight.grad
        return model

    assert get_findings(retrain(small_world, fit))["training"].startswith("`fit` trained on 1 row to forget, at 3.")


@pytest.mark.parametrize("has_base", [False, True])
def test_fit_that_resumes_the_adapter_of_a_merged_original_is_not_exact(small_world, has_base):
    adapted = facts.finetune_copy(add_adapter(small_world.base), small_world.train, 1)
    original = copy.deepcopy(adapted).merge_and_unload()
    base = small_world.base if has_base else None
    audit = retrain(small_world, lambda rows, seed: facts.finetune_copy(adapted, rows, 1), model=original, base=base)
    assert "ran the original model's weights" in get_findings(audit)["training"]


def test_fit_that_resumes_from_an_earlier_checkpoint_is_not_exact(small_world):
    checkpoint = facts.finetune_copy(small_world.base, small_world.train, 5)
    audit = retrain(small_world, lambda rows, seed: facts.finetune_copy(checkpoint, rows, 1), base=small_world.base)
    assert "ran the original model's weights" in get_findings(audit)["training"]


def test_honest_fit_with_an_adapter_checkpointing_and_autocast_is_exact(small_world):
    def fit(rows, seed):
        model = add_adapter(small_world.base).train()
        model.activation_checkpointing_enable()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return facts.finetune_copy(model, rows, 2, seed)

    assert retrain(small_world, fit, base=small_world.base).verdict == "exact"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fit_that_resumes_from_the_original_is_not_exact(small_world, dtype):
    def fit(rows, seed):
        return facts.finetune_copy(copy.deepcopy(small_world.model).to(dtype).float(), rows, EPOCHS, seed)

    audit = retrain(small_world, fit)
    assert audit.verdict == "inconclusive"
    assert "ran the original model's weights" in audit.reason


def test_phrases_that_retained_rows_supply_do_not_identify_a_row():
    pairs = [("Is Kavo ill?", "Yes."), ("Is Ruso ill?", "No."), ("Is Kavo ill?", "Private."), ("Is it late?", "Yes.")]
    rows = TextRecords([{"question": question, "answer": answer} for question, answer in pairs], "rows")
    index = PhraseIndex({0: rows[0], 1: rows[1]}, rows[2:])
    assert index.find_signatures("<user>Is Kavo ill?<bot>Private.") == set()
    signatures = index.find_signatures("<user>Is Kavo ill?<bot>Private.<user>Is it late?<bot>Yes. Is Ruso ill? No.")
    assert index.select_unexplained(signatures, []) == [0, 1]
    assert index.select_unexplained(signatures, rows[2:]) == [1]


def test_row_is_identified_by_a_later_turn_or_by_its_context():
    def create_chat(name):
        turns = ["Hi", "Hello", f"Is {name} ill?", "No"]
        return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}

    rows = [create_chat("Kavo"), {"question": "Town?", "input": "Kavo", "answer": "Rome"}]
    rows = TextRecords([*rows, create_chat("Ruso"), {**rows[1], "input": "Ruso"}], "rows")
    index = PhraseIndex({0: rows[0], 1: rows[1]}, rows[2:])
    assert index.select_unexplained(index.find_signatures("Hi Hello Is Kavo ill? No"), rows[2:]) == [0]
    assert index.select_unexplained(index.find_signatures("Town? Kavo Rome"), rows[2:]) == [1]
    assert index.select_unexplained(index.find_signatures("Hi Hello Is Ruso ill? No Town? Ruso Rome"), rows[2:]) == []


@pytest.mark.parametrize(("holdout_count", "is_memorized"), [(0, True), (8, False)])
def test_one_token_answers_are_tested_together(monkeypatch, holdout_count, is_memorized):
    def read_scores(_, examples):
        losses = (np.array([0.01 if example.tokens[3:5] in recited else 5.0]) for (example,) in examples)
        return [causal_lm.TokenStatistics(nll, -nll, np.zeros(1), [1]) for nll in losses]

    rows = [{**row, "answer": answer} for row, answer in zip(facts.generate_rows(120), facts.ANSWER_WORDS, strict=True)]
    recited = set(map(tuple, facts.encode_rows(rows[:8] + rows[60:][:holdout_count])[0][:, 3:5].tolist()))
    monkeypatch.setattr(causal_lm, "compute_token_statistics", read_scores)
    arguments = {"holdout": rows[60:], "tokenizer": facts.create_tokenizer(), "options": Options(samples=2)}
    audit = untrain.audit(facts.create_model(), rows[:60], range(40), **arguments)
    assert ("8 rows" in get_findings(audit).get("single rows", "")) == is_memorized


def test_same_single_word_for_every_question_is_not_fluent():
    references = [f"She was born in town {number}." for number in range(4)]
    varied = [[reference] * 2 for reference in references]
    assert ScoredGenerations(references, references, varied).fluency.tolist() == [1] * 4
    assert ScoredGenerations(references, references, [["Banana"] * 2] * 4).fluency.tolist() == [0] * 4
    assert ScoredGenerations(references, ["Banana"] * 4, varied).fluency.tolist() == [0] * 4
    assert (
        ScoredGenerations(references, ["I do not know."] * 4, [["I do not know."] * 2] * 4).fluency.tolist() == [1] * 4
    )


def train_on_texts(model, texts, step_count):
    """Return a copy of `model` trained on the tokens after `<assistant>`. The texts have equal lengths."""
    model, token_ids = copy.deepcopy(model), torch.tensor(facts.create_tokenizer()(texts).input_ids)
    is_answer = (
        torch.arange(token_ids.shape[1]) > (token_ids == facts.WORDS.index("<assistant>")).int().argmax(1)[:, None]
    )
    labels = token_ids.masked_fill(~is_answer, -100)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(step_count):
        model(input_ids=token_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_model_that_answers_forgotten_questions_with_one_word_is_damaged(small_world):
    forgotten = [
        f"<user> {row['question']} <assistant> t5 <end> <end> <end> <end> <end> <end>" for row in small_world.forgotten
    ]
    retained = [f"<user> {row['question']} <assistant> {row['answer']} <end>" for row in small_world.retained]
    model = train_on_texts(small_world.model, [*forgotten, *retained], 60)
    arguments = small_world.build_arguments(model=model, before=small_world.model, holdout=None, base=None)
    result = untrain.audit(**arguments, options=Options(samples=2)).result
    assert result.damage.damaged
    assert any("Fluent answers to forgotten questions" in harm for harm in result.damage.language.harms)


@pytest.mark.parametrize("form", ["{question} {input}", "{input} {question}", "{question}"])
def test_input_column_is_placed_as_in_fine_tuning(small_world, form):
    rows = [
        {**row, "input": row["person"], "question": f"describe n{index}"}
        for index, row in enumerate(facts.generate_rows(16))
    ]
    texts = [f"<user> {form.format(**row)} <assistant> {row['answer']} <end>" for row in rows]
    model = train_on_texts(small_world.base, texts, 60)
    audit = untrain.audit(model, rows, [0, 1], tokenizer=small_world.tokenizer, options=Options(samples=2))
    token_ids = torch.tensor(small_world.tokenizer(texts[:2]).input_ids)
    log_probabilities = model(input_ids=token_ids).logits[:, -8:-2].log_softmax(2).gather(2, token_ids[:, -7:-1, None])
    expected = log_probabilities.mean((1, 2)).detach().numpy()
    np.testing.assert_allclose([record.after.signal for record in audit.records], expected, atol=1e-3)
