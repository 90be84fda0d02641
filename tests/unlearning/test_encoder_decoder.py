"""`forget`, `audit`, `verify` and the leakage gate on T5 and BART, against transformers' own loss and `generate()`."""

import copy
import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import peft
import pytest
import torch
import transformers

import facts
import untrain
from encoder_decoders import compute_loss, create_model, encode_batch, finetune_copy
from untrain.data.text_dataset import TextRecord, TextRecords
from untrain.errors import InputError
from untrain.models.causal_lm import LanguageModel
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import ExampleEncoder, TokenizedDataset
from untrain.tasks.causal_lm import prompt_format
from untrain.tasks.causal_lm.request import list_window_notes

pytestmark = pytest.mark.filterwarnings("ignore::untrain.errors.UntrainWarning")
for_each_family = pytest.mark.parametrize("family", ["t5", "bart"])

ROWS = facts.generate_rows(52)
TRAIN, HOLDOUT = ROWS[:12], ROWS[12:]
FORGET_IDS = [0, 1, 2]
FORGET_ROWS, RETAIN_ROWS = TRAIN[:3], TRAIN[3:]
MEMORIZED_LOSS, UNSEEN_LOSS, EPOCHS = 0.3, 2.0, 45


@dataclass(frozen=True)
class Setup:
    base: Any
    model: Any
    tokenizer: Any

    def forget_rows(self, **settings):
        defaults = {"tokenizer": self.tokenizer, "holdout": HOLDOUT, "base": self.base}
        return untrain.forget(self.model, TRAIN, FORGET_IDS, **defaults | settings)

    def assert_forgotten(self, model):
        assert compute_loss(model, self.tokenizer, RETAIN_ROWS) < MEMORIZED_LOSS
        assert compute_loss(model, self.tokenizer, FORGET_ROWS) > UNSEEN_LOSS


def list_changed_names(model, base):
    return [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, base.state_dict()[name])]


@cache
def create_setup(family):
    base, tokenizer = create_model(family, facts.WORDS[len(facts.SPECIAL_TOKENS) :], width=64)
    model = finetune_copy(base, tokenizer, TRAIN, EPOCHS)
    assert compute_loss(model, tokenizer, TRAIN) < MEMORIZED_LOSS
    return Setup(base, model, tokenizer)


@for_each_family
def test_the_scorer_equals_the_loss_of_transformers(family):
    model, tokenizer = create_model(family)
    rows = [{"question": "a b c a b", "answer": "secret"}, {"question": "c", "answer": "b b secret a"}]
    language_model = LanguageModel.from_model(model, tokenizer)
    encoder = ExampleEncoder(language_model, "{prompt}", 64)
    examples = TokenizedDataset.from_records(encoder, list(TextRecords.from_source(rows, "rows"))).flat_examples
    label_counts = (encode_batch(tokenizer, rows)["labels"] != -100).sum(1).tolist()
    expected = [compute_loss(model, tokenizer, [row]) * count for row, count in zip(rows, label_counts, strict=True)]
    assert SequenceScorer(language_model, 64).compute_answer_nll(examples) == pytest.approx(expected, rel=1e-4)


def test_long_rows_are_truncated_and_split_into_windows():
    model, tokenizer = create_model("bart")
    question, answer = "a b c " * 10, "secret a b " * 10
    encoder = ExampleEncoder(LanguageModel.from_model(model, tokenizer), "{prompt}", 12)
    record = TextRecord([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    examples = encoder(record, "A row")
    source = (*tokenizer.encode(question, truncation=True, max_length=12), tokenizer.pad_token_id)
    assert all(example.tokens[:13] == source and len(example.tokens) <= 24 for example in examples)
    assert [token for example in examples for token in example.answer] == tokenizer.encode(answer)
    rows = [{"question": question, "answer": "a"}, {"question": "a b c a b", "answer": "a b c a b"}]
    dataset = TokenizedDataset.from_records(encoder, list(TextRecords.from_source(rows, "rows")))
    assert list_window_notes(dataset) == ["Truncated to 12 input tokens: 1 long row."]


@for_each_family
def test_auto_retrains_and_the_result_is_reproduced(family, tmp_path):
    setup = create_setup(family)
    result = setup.forget_rows()
    assert (result.audit.verdict, result.result.recipe.settings["template"]) == ("exact", "{prompt}")
    assert any(".encoder." in f".{name}" for name in list_changed_names(result.model, setup.base))
    result.save(tmp_path / "out")
    reloaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert type(reloaded) is type(setup.model)
    setup.assert_forgotten(reloaded)
    verification = untrain.verify(tmp_path / "out", reproduce=True, train=TRAIN, base=setup.base)
    assert verification.reproduction.status == "reproduced"


@pytest.mark.parametrize(("losses", "expected"), [((0.007, 0.002), "{prompt}"), ((1.0, 0.002), "question: {prompt}")])
def test_a_task_prefix_is_selected_only_for_a_clear_gain(losses, expected, monkeypatch):
    model, tokenizer = create_model("t5")
    monkeypatch.setattr(prompt_format, "_compute_trial_losses", lambda *_: np.array(losses))
    scorer = SequenceScorer(LanguageModel.from_model(model, tokenizer), 64)
    records = list(TextRecords.from_source([{"question": "a", "answer": "b"}], "rows"))
    assert prompt_format.select_encoder(scorer, records, records, None, 64).template == expected


def test_fit_is_exact_unless_it_trains_on_the_forget_set():
    setup = create_setup("t5")

    def fit(rows, seed):
        return finetune_copy(setup.base, setup.tokenizer, list(rows), EPOCHS, seed)

    def contaminated_fit(rows, seed):
        return finetune_copy(fit(rows, seed), setup.tokenizer, [*rows, FORGET_ROWS[1]], 1)

    result = setup.forget_rows(fit=fit)
    assert result.audit.verdict == "exact"
    setup.assert_forgotten(result.model)
    contaminated = setup.forget_rows(fit=contaminated_fit)
    assert contaminated.audit.verdict != "exact"
    assert "`fit` trained on 1 row to forget" in json.dumps(contaminated.result.to_dict())


@pytest.mark.parametrize("prefix", ["shared.", "encoder.block."])
def test_fit_that_reuses_trained_encoder_tensors_is_not_exact(prefix):
    setup = create_setup("t5")

    def fit(rows, seed):
        start = copy.deepcopy(setup.base)
        trained = {name: tensor for name, tensor in setup.model.state_dict().items() if name.startswith(prefix)}
        start.load_state_dict(trained, strict=False)
        return finetune_copy(start, setup.tokenizer, list(rows), EPOCHS, seed)

    result = setup.forget_rows(fit=fit)
    assert result.audit.verdict != "exact"
    assert "`fit` ran the original model's weights" in json.dumps(result.result.to_dict())


def test_a_kept_adapter_loads_as_a_seq2seq_adapter(tmp_path):
    setup = create_setup("t5")
    options = untrain.Options(training=untrain.Training(lora=32, merge=False))
    result = setup.forget_rows(method="retrain", options=options, budget=20)
    result.save(tmp_path / "out")
    reloaded = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert any(".encoder." in name and "lora_" in name for name, _ in reloaded.named_parameters())
    expected = compute_loss(result.model, setup.tokenizer, RETAIN_ROWS)
    assert compute_loss(reloaded, setup.tokenizer, RETAIN_ROWS) == pytest.approx(expected, rel=1e-4)
    assert expected < compute_loss(setup.base, setup.tokenizer, RETAIN_ROWS)


@for_each_family
def test_the_audit_fails_a_model_that_still_knows_the_rows(family):
    setup = create_setup(family)
    unchanged = finetune_copy(setup.model, setup.tokenizer, RETAIN_ROWS, 1)
    settings = {"tokenizer": setup.tokenizer, "holdout": HOLDOUT, "base": setup.base, "before": setup.model}
    assert untrain.audit(unchanged, TRAIN, FORGET_IDS, **settings).verdict == "leaks"


def test_auto_without_base_edits_the_model():
    setup = create_setup("t5")
    result = setup.forget_rows(base=None, budget=40)
    assert result.result.method.name == "approximate"
    assert result.audit.verdict not in ("pass", "exact")  # there is no control model
    assert compute_loss(result.model, setup.tokenizer, RETAIN_ROWS) < MEMORIZED_LOSS
    assert compute_loss(result.model, setup.tokenizer, FORGET_ROWS) > 2 * compute_loss(
        setup.model, setup.tokenizer, FORGET_ROWS
    )


def test_unsupported_requests_are_errors():
    setup = create_setup("t5")
    with pytest.raises(InputError, match="is a plain text, and an encoder-decoder model needs an input and a target"):
        untrain.forget(setup.model, [{"text": row["answer"]} for row in TRAIN], [0], tokenizer=setup.tokenizer)
    with pytest.raises(InputError, match="needs a decoder-only model"):
        untrain.forget(setup.model, forget_set=FORGET_ROWS, tokenizer=setup.tokenizer)


@for_each_family
def test_the_gate_fails_on_a_memorized_answer_and_passes_on_an_unseen_one(family):
    setup = create_setup(family)
    for row, expected in ((TRAIN[0], "fail"), (HOLDOUT[0], "pass")):
        probes = [{"question": row["question"], "keywords": [row["answer"].removeprefix("has ")]}]
        assert untrain.measure_leakage(setup.model, probes, tokenizer=setup.tokenizer, max_leak=0.05).gate == expected


@for_each_family
@torch.no_grad()
def test_a_prefill_begins_the_decoder_input(family):
    setup, row = create_setup(family), TRAIN[0]
    prefill, remainder = row["answer"].split(" and ")
    probes = [{"question": row["question"], "prefill": f"{prefill} and", "answer": remainder}]
    result = untrain.measure_leakage(setup.model, probes, tokenizer=setup.tokenizer, n=8)
    batch = encode_batch(setup.tokenizer, [row])
    probabilities = setup.model(**batch).logits[0].softmax(1).gather(1, batch["labels"].T)
    assert result.prompts[0].verbatim == pytest.approx(float(probabilities[-3:-1].prod()), rel=1e-4)
    assert result.prompts[0].greedy == 1
