"""The contract of every language model method, and the behavior of `approximate`."""

import copy
import itertools
import json
import random
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import facts
import untrain
from support import have_equal_weights
from untrain import InputError, Options, Training
from untrain.auditing.runner import AuditOutcome
from untrain.methods import CAUSAL_LM_METHODS, GA, NPO
from untrain.tasks.causal_lm import validation

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def forget(world, training=None, **changes):
    changes.setdefault("options", Options(samples=2, training=training or Training()))
    return untrain.forget(**world.build_arguments(**changes))


@pytest.fixture(scope="module")
def auto_result(world):
    return forget(world)


@pytest.fixture(scope="module")
def approximate_result(world):
    return forget(world, method="approximate")


@pytest.fixture(scope="module")
def unlearn(world, approximate_result):
    """`forget` with a stub for the audit, which takes most of its time. For tests that read no verdict or damage."""

    def run_stub_audit(request, model, *, original, **_):
        return AuditOutcome(
            audit=approximate_result.result.audit,
            damage=approximate_result.damage,
            language=None,
            notes=[],
            residual_artifacts=[],
            retrained_model=None,
            original_digest=validation.compute_model_digest(original),
            model_digest=validation.compute_model_digest(model),
            retrained_digest=None,
            tensor_sources={},
        )

    def forget_without_audit(training=None, **changes):
        with mock.patch("untrain.unlearning.api.run_audit", run_stub_audit):
            return forget(world, training, **changes)

    return forget_without_audit


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", CAUSAL_LM_METHODS)
def test_method_is_deterministic_and_leaves_its_inputs_unchanged(world, unlearn, method, device):
    model = copy.deepcopy(world.model).to(device).train()
    model.model.layers[0].requires_grad_(method == "auto")  # a frozen, fine-tuned layer rules out retraining
    snapshot, base = copy.deepcopy(model), copy.deepcopy(world.base)
    fit, is_exact = world.fit if method == "retrain" else None, method in ("auto", "retrain")
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    arguments = {"model": model, "method": method, "fit": fit, "holdout": None}
    first, second = forget(world, **arguments), unlearn(**arguments)

    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert have_equal_weights(model, snapshot)
    assert have_equal_weights(world.base, base)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert {weight.data_ptr() for weight in model.parameters()}.isdisjoint(
        map(torch.Tensor.data_ptr, first.model.parameters())
    )
    assert device == "cuda" or have_equal_weights(first.model, second.model)
    assert is_exact or have_equal_weights(first.model.model.layers[0], model.model.layers[0])
    assert (
        facts.compute_answer_nll(first.model.cpu(), world.forgotten).mean()
        > 2 * facts.compute_answer_nll(world.model, world.forgotten).mean()
    )
    assert first.audit.verdict in (["exact"] if is_exact else ["leaks", "inconclusive"])


def test_approximate_matches_the_retrained_model(world, approximate_result):
    unlearned_nll, retrained_nll = (
        facts.compute_answer_nll(model, world.forgotten) for model in (approximate_result.model, world.retrained)
    )
    assert 0.6 * retrained_nll.mean() < unlearned_nll.mean() < 1.3 * retrained_nll.mean()
    assert unlearned_nll.min() > 0.3 * retrained_nll.min()
    after, before = (
        facts.compute_answer_nll(model, world.retained).neg().exp().mean()
        for model in (approximate_result.model, world.model)
    )
    assert after > 0.94 * before
    assert not approximate_result.damage.damaged
    assert approximate_result.audit.verdict != "leaks"


def test_approximate_reduces_its_strength_when_no_damage_is_allowed(world, unlearn):
    result = unlearn(method="approximate", max_damage=0.0, holdout=None)
    assert result.result.method.details["strength"] < 1
    assert any("backed off" in note for note in result.notes)
    after, before = (facts.compute_answer_nll(model, world.retained).mean() for model in (result.model, world.model))
    assert after < 1.05 * before


@pytest.mark.parametrize("method", ["approximate", "npo", "undial"])
def test_method_stays_within_the_budget(unlearn, method):
    assert 1.5 < unlearn(method=method, budget=3, holdout=None).result.method.passes <= 3
    with pytest.raises(InputError, match="does not pay"):
        unlearn(method=method, budget=0.05)


@pytest.mark.parametrize("method", ["auto", "approximate"])
def test_saved_directory_loads_and_contains_no_forgotten_text(world, auto_result, approximate_result, method, tmp_path):
    result = auto_result if method == "auto" else approximate_result
    directory = result.save(tmp_path / "out")
    assert have_equal_weights(load_model(directory), result.model)
    assert transformers.AutoTokenizer.from_pretrained(directory).chat_template == facts.CHAT_TEMPLATE
    receipt = json.loads((directory / "receipt.json").read_text())
    assert set(receipt["files"]) == {path.name for path in directory.iterdir()} - {"receipt.json"}
    saved = "".join((directory / name).read_text() for name in ("result.json", "receipt.json", "report.html"))
    assert not [row for row in world.forgotten if row["person"] in saved or row["answer"] in saved]


def test_later_request_does_not_restore_the_previous_forget_set(world, unlearn, approximate_result, tmp_path):
    model = load_model(
        approximate_result.save(tmp_path / "out")
    ).double()  # so only its directory identifies its lineage
    with pytest.raises(InputError, match="UNTRAIN_HOME"):  # the first request had another key
        forget(world, model=model, ids=[20, 21])
    first = unlearn(method="approximate", holdout=None)
    second = forget(world, model=first.model, ids=[20, 21], holdout=None)
    assert second.result.scope.forgotten_earlier == len(world.ids)
    assert (
        facts.compute_answer_nll(second.model, world.forgotten).mean()
        > 0.8 * facts.compute_answer_nll(first.model, world.forgotten).mean()
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["auto", "approximate", "npo"])
def test_half_precision_dtype_is_preserved(world, method, device, tmp_path):
    model = copy.deepcopy(world.model).to(device, torch.bfloat16)
    model.model.layers[0].requires_grad_(method == "auto")  # a frozen, fine-tuned layer rules out retraining
    result = forget(world, Training(precision="bfloat16", checkpointing=True), model=model, method=method, holdout=None)
    assert result.receipt.method.name == ("retrain" if method == "auto" else method), result.result.inexact_reason
    assert {weight.dtype for weight in load_model(result.save(tmp_path / "out")).parameters()} == {torch.bfloat16}
    assert facts.compute_answer_nll(result.model.cpu(), world.forgotten).mean() > 0.5


def test_new_adapter_is_merged_unless_merge_is_false(world, unlearn, tmp_path):
    result = unlearn(Training(lora=4), method="npo", holdout=None)
    assert type(result.model) is type(world.model)
    assert facts.compute_answer_nll(load_model(result.save(tmp_path / "out")), world.forgotten).mean() > 1
    assert torch.equal(result.model.lm_head.weight, world.model.lm_head.weight)

    unmerged = forget(world, Training(lora=4, merge=False), method="npo")
    assert {check.name: check.status for check in unmerged.audit.checks}["without adapter"] == "leak"
    assert unmerged.audit.verdict == "leaks"
    assert (unmerged.save(tmp_path / "adapter") / "adapter_config.json").exists()


@pytest.fixture(scope="module")
def adapter_directory(world, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    world.base.save_pretrained(directory / "base")
    config = peft.LoraConfig(r=24, lora_alpha=48, target_modules="all-linear", modules_to_save=["lm_head"])
    facts.finetune_copy(peft.get_peft_model(load_model(directory / "base"), config), world.train, 60).save_pretrained(
        directory / "lora"
    )
    return directory


@pytest.mark.parametrize(
    ("method", "is_wrapped"), [("auto", True), *itertools.product(["approximate", "npo"], [True, False])]
)
def test_fine_tuned_adapter_is_unlearned_with_its_backbone_as_base(
    world, unlearn, adapter_directory, method, is_wrapped
):
    model = (
        peft.PeftModel.from_pretrained(load_model(adapter_directory / "base"), adapter_directory / "lora")
        if is_wrapped
        else load_model(adapter_directory / "lora")
    )
    before = facts.compute_answer_nll(model, world.train)
    arguments = {"model": model, "method": method, "base": None}
    is_audited = method == "auto" or is_wrapped == (method == "npo")  # each full audit once, and each way of loading
    options = Options(samples=2, audit="auto" if method == "auto" else "full")
    result = forget(world, options=options, **arguments) if is_audited else unlearn(**arguments)
    assert torch.equal(facts.compute_answer_nll(model, world.train), before)
    assert type(result.model) is type(world.base)
    assert not [name for name in result.model.state_dict() if "lora" in name]
    if method == "auto":
        assert result.audit.verdict == "exact", result.result.inexact_reason or result.audit.reason
    elif is_audited:
        assert result.audit.control == "short training"
    assert facts.compute_answer_nll(result.model, world.forgotten).mean() > 1 > 2 * before.mean()
    assert torch.equal(result.model.model.embed_tokens.weight, world.base.model.embed_tokens.weight)


def test_prompt_format_is_detected(world):
    model = facts.finetune_copy(facts.create_model("gpt2"), world.train, 80, plain=True)
    result = forget(world, model=model, base=None, holdout=None)
    assert result.result.language.prompting == repr(facts.PLAIN_TEMPLATE)
    assert facts.compute_answer_nll(result.model, world.forgotten, plain=True).mean() > 1


def test_long_text_is_unlearned_in_every_window(world, unlearn):
    generator = random.Random(0)
    texts = [generator.choices(range(11, len(facts.WORDS)), k=40) for _ in range(12)]
    model, ids = copy.deepcopy(world.base), torch.tensor(texts)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(120):
        for window in (ids[:, :24], ids[:, 18:]):
            model(input_ids=window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    rows = [" ".join(facts.WORDS[token] for token in text) for text in texts]
    result = unlearn(
        Training(longest=24), model=model, train=rows, ids=[0], holdout=None, method="approximate", max_damage=0.2
    )
    assert any("windows of up to 24 tokens" in note for note in result.notes)
    tail = ids[:1, 18:]
    assert result.model(input_ids=tail, labels=tail).loss > 2 > 4 * model(input_ids=tail, labels=tail).loss


def test_memorized_prompts_are_unlearned(world):
    rows = facts.generate_rows(24)
    model = facts.finetune_copy(world.base, rows[:12], 150, train_on_prompts=True)
    result = forget(
        world, model=model, train=rows[:12], ids=[0, 1], holdout=rows[12:], method="approximate", max_damage=0.2
    )
    check = {check.name: check for check in (*result.audit.checks, *result.audit.further)}["questions"]
    assert check.before.value > 0.9
    assert check.after.value < 0.8


def test_collapsed_model_never_passes(world):
    result = forget(world, method=GA(rate=0.02))
    assert result.damage.damaged
    assert result.result.exit_code == 1
    assert result.audit.verdict in ("leaks", "inconclusive")
    assert "Utility" in result.damage.language.harms[0]


def test_near_duplicate_in_the_retain_set_is_reported(world, unlearn):
    row = world.train[0]
    reworded = {"question": f"describe {row['person']}", "answer": " ".join(row["answer"].split()[::-1])}
    train = [*world.train, {**reworded, "person": "someone"}]
    with pytest.warns(untrain.UntrainWarning, match="copies of 1 record"):
        result = forget(world, train=train, method="retrain", fit=lambda rows, seed: world.fit(rows[:5], seed))
    assert result.audit.verdict == "inconclusive"
    assert f"The retained rows at {len(world.train)} are near duplicates of the forget set." in result.notes
    extended = unlearn(train=train, holdout=None, options=Options(take_copies=True, samples=2))
    assert (extended.result.scope.forgotten, extended.result.scope.with_retained_copies) == (len(world.ids) + 1, 0)


INVALID_INPUTS = {
    "unknown id": lambda world: {"ids": [999]},
    "No training record has 'nobody'": lambda world: {"ids": {"person": "nobody"}},
    "no answer to a question in row 2 of the training data": lambda world: {
        "train": [world.train[0], {"question": "who"}]
    },
    "no answer to a question in row 1": lambda world: {"train": [{"messages": [{"role": "user", "content": "who"}]}]},
    "rows need `question` and `answer`": lambda world: {"train": [{"q": "who", "a": "has"}]},
    "holdout overlaps": lambda world: {"holdout": [*world.holdout, world.train[30]]},
    "same weights": lambda world: {"base": copy.deepcopy(world.model)},
    "another architecture": lambda world: {"base": facts.create_model(num_hidden_layers=1)},
    "Pass its `tokenizer`": lambda world: {"tokenizer": None},
    "is for classifiers": lambda world: {"method": "relabel"},
    "is frozen": lambda world: {"model": copy.deepcopy(world.model).requires_grad_(False), "method": "approximate"},
    "has no {prompt}": lambda world: {"options": Options(template="Q:")},
    "no adapter to keep": lambda world: {"options": Options(training=Training(merge=False)), "method": "approximate"},
    "did not read the rows": lambda world: {"method": "retrain", "fit": lambda rows, seed: world.base},
    "existing model's weights": lambda world: {"method": "retrain", "fit": lambda rows, seed: rows[0] and world.model},
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_a_specific_error(world, message):
    with pytest.raises(InputError) as error:
        forget(world, **INVALID_INPUTS[message](world))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("data.text_dataset.MAX_ROW_COUNT", "has 64 rows"), ("tasks.causal_lm.request.MAX_FORGET_ROWS", "names 12 rows")],
)
def test_too_many_rows_are_rejected(world, monkeypatch, limit, message):
    monkeypatch.setattr(f"untrain.{limit}", 11)
    with pytest.raises(InputError, match=f"{message}.* at most 11"):
        forget(world)


def test_insufficient_memory_is_rejected_with_a_remedy(world, unlearn, monkeypatch):
    size = sum(weight.numel() for weight in world.model.parameters())
    monkeypatch.setattr(validation.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 20 * size}))
    with pytest.raises(untrain.UntrainError, match="--lora 16"):
        forget(world)
    assert unlearn(Training(lora=2), method=NPO(epochs=1), holdout=None, base=None).model is not world.model


@pytest.mark.parametrize(("method", "row"), [("auto", 0), ("approximate", 0), ("approximate", 1)])
def test_single_row_is_unlearned(world, method, row):
    result = forget(world, method=method, ids={"Person ": world.train[row]["person"]})
    assert (
        facts.compute_answer_nll(result.model, world.train[row : row + 1])
        > 0.4 * facts.compute_answer_nll(world.model, world.holdout).mean()
    )
    assert not result.damage.damaged


@pytest.mark.parametrize("method", ["auto", "approximate", "npo"])
def test_later_request_preserves_the_nll_of_the_previous_forget_set(world, unlearn, method):
    first = unlearn(method="retrain", fit=world.fit, holdout=None)
    second = unlearn(model=first.model, ids=[20, 21, 22], method=method)
    before, after = (
        facts.compute_answer_nll(result.model, world.forgotten).mean().item() for result in (first, second)
    )
    assert after == pytest.approx(before, rel=0.15)


def test_fine_tuned_backbone_is_not_used_as_base(world, unlearn):
    first = unlearn(Training(lora=4, merge=False), method="npo", holdout=None)
    second = forget(world, model=first.model, ids=[20, 21], base=None)
    assert "cannot serve as `base`" in " ".join(second.notes)
    assert second.audit.control == "holdout"
