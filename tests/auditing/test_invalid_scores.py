"""Scores that cannot show a leak never pass: of a trained holdout set, of NaN logits, and of untested prompts."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import facts
import untrain
from untrain.auditing.causal_lm import suite

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

HOLDOUT_FINDING = "It may have been trained on the holdout set"


@pytest.fixture(scope="module")
def setup():
    return facts.CausalLMSetup(train=64, forgotten=12, holdout=60, epochs=50)


@pytest.fixture(autouse=True)
def skip_generation(monkeypatch):
    monkeypatch.setattr(suite, "CHECKS", [check for check in suite.CHECKS if check.name != "facts"])
    monkeypatch.setattr(suite, "measure_damage", lambda *_: (None, None))
    monkeypatch.setattr(suite, "_build_language_report", lambda _: None)


def run_audit(setup, model, **overrides):
    return untrain.audit(**setup.build_arguments(**{"model": model, "before": setup.model} | overrides))


def to_document(row):
    return {"text": f"{row['person']} {row['answer']}"}


def fit_classifier(dataset, seed):
    torch.manual_seed(seed)
    model, (inputs, labels) = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 4)), dataset[:]
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def test_classifier_that_was_trained_on_the_holdout_is_vetoed_and_removed_poison_is_not():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(700, 40, generator=generator)
    labels = (inputs[:, :4] + 0.3 * torch.randn(700, 4, generator=generator)).argmax(1)
    labels[:200] = 0  # poison
    train, holdout = TensorDataset(inputs[:500], labels[:500]), TensorDataset(inputs[500:], labels[500:])
    arguments = {"holdout": holdout, "before": fit_classifier(train, 0), "fit": fit_classifier}
    for stop, expected in ((700, True), (500, False)):
        model = fit_classifier(TensorDataset(inputs[200:stop], labels[200:stop]), 1)
        audit = untrain.audit(model, train, range(200), **arguments)
        assert (HOLDOUT_FINDING in audit.reason) is expected, audit.reason


def test_language_model_that_was_trained_on_the_holdout_is_vetoed(setup):
    audit = run_audit(setup, setup.fit([*setup.train, *setup.holdout], 1))
    assert HOLDOUT_FINDING in audit.reason
    assert {record.outcome for record in audit.records} <= {"unsettled", "exposed"}


def test_light_training_of_a_language_model_on_the_holdout_is_vetoed(setup):
    token_ids, start = facts.encode_rows(setup.holdout)
    model, labels = copy.deepcopy(setup.retrained), token_ids.index_fill(1, torch.arange(start), -100)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)

    def compute_accuracy(module):
        return (
            (module(input_ids=token_ids).logits[:, start - 1 : -2].argmax(2) == token_ids[:, start:-1]).float().mean()
        )

    accuracy = compute_accuracy(setup.model)
    while compute_accuracy(model) < accuracy + 0.07:
        model(input_ids=token_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert compute_accuracy(model) < accuracy + 0.1
    assert HOLDOUT_FINDING in run_audit(setup, model).reason


def test_nan_logits_are_an_error(setup):
    model = copy.deepcopy(setup.retrained)
    token = facts.WORDS.index(setup.forgotten[0]["answer"].split()[1])
    model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, output: output.masked_fill((inputs[0] == token)[..., None], torch.nan)
    )
    with pytest.raises(untrain.UntrainError, match="logits are NaN for some rows"):
        run_audit(setup, model)


def test_documents_do_not_disable_the_test_of_memorized_prompts(setup):
    """The audited model learned the forgotten questions, with other answers."""
    questions = [row | {"answer": other["answer"]} for row, other in zip(setup.forgotten, setup.retained, strict=False)]
    original, model = (
        facts.finetune_copy(setup.base, [*rows, *setup.retained], 50, train_on_prompts=True)
        for rows in (setup.forgotten, questions)
    )

    def run_with_documents(document_count):
        holdout = [*map(to_document, setup.holdout[:document_count]), *setup.holdout[document_count:]]
        train = [*setup.train[:11], to_document(setup.train[11]), *setup.retained]
        audit = run_audit(setup, model, before=original, train=train, holdout=holdout)
        (check,) = [check for check in audit.checks if check.name == "remaining signal"]
        return check

    check = run_with_documents(4)
    assert check.status != "clear"
    assert "test of the prompts" in check.finding
    assert run_with_documents(45).status != "clear"
