"""Subject gates: the pruned neurons, the classifiers, and the gates' effect on whole models."""

import copy
from types import SimpleNamespace

import pytest
import torch
from sklearn.svm import LinearSVC

import facts
from untrain.methods.causal_lm.knowledge import subject_gates
from untrain.methods.causal_lm.knowledge.subject_tokens import LabeledSample, label_subject_tokens
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_inference, quantize_model
from untrain.models.tokenization import Example
from untrain.models.training_config import Training
from untrain.training.causal_lm import CausalLMTrainer

PREFIXES = ("<user> who is", "<user> describe", "Q: who is", "Q: describe")


def encode_text(text):
    return tuple(map(facts.WORDS.index, text.split()))


def add_gate(model, name):
    """Return a copy of `model` with a gate for `name`, and a copy in which that gate has a large output."""
    model, tokenizer, trainer = copy_for_inference(model), facts.create_tokenizer(), CausalLMTrainer(Training())
    job = SimpleNamespace(
        trainer=trainer, create_scorer=lambda module: trainer.create_scorer(LanguageModel.from_model(module, tokenizer))
    )
    examples = [Example(encode_text(f"{prefix} {other} has t1"), 1) for prefix in PREFIXES for other in facts.NAMES]
    labels = {example: label_subject_tokens(tokenizer, example, {name: 0}) for example in examples}
    sample = LabeledSample.from_labels(job, model, labels, 1)
    ((layer_name, edit),) = subject_gates.attach_subject_gates(
        model, subject_gates.select_gate_layers(model, 1), sample
    ).items()
    model.set_submodule(layer_name, edit.layer)
    edited = copy.deepcopy(model)
    edit.delta.data = 10 * edit.output_rms * torch.randn(edit.delta.shape, generator=torch.Generator().manual_seed(0))
    edited.get_submodule(layer_name).weight.data = edit.compute_merged_weight()
    return model, edited


@torch.no_grad()
def compute_logit_changes(first, second):
    """Return the RMS difference of the logits after each name."""
    tokens = torch.tensor([encode_text(f"<user> who is {name}") for name in facts.NAMES])
    return (first(tokens).logits[:, -1] - second(tokens).logits[:, -1]).square().mean(1).sqrt()


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gpt2", {}), ("phi3", {"pad_token_id": 0})])
def test_gate_changes_only_its_subject(kind, settings):
    model = facts.create_model(kind, **settings)
    state = copy.deepcopy(model.state_dict())
    pruned, edited = add_gate(model, "n0")
    changes = compute_logit_changes(pruned, edited)
    assert changes[0] > 0.3
    assert changes[1:].max() < 0.01
    assert compute_logit_changes(model, edited)[1:].max() < changes[0] / 5
    assert compute_logit_changes(quantize_model(pruned), quantize_model(edited))[0] > 0.3
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_later_gate_keeps_earlier_gate(monkeypatch):
    model = facts.create_model()
    _, first = add_gate(model, "n0")
    monkeypatch.setattr(facts, "NAMES", facts.NAMES[1:])  # the later sample lacks the earlier subject
    _, second = add_gate(first, "n1")
    monkeypatch.undo()
    assert compute_logit_changes(first, second)[0] < compute_logit_changes(model, first)[0] / 10


def test_frozen_narrow_and_routed_mlps_get_no_gates():
    model = facts.create_model()
    assert subject_gates.select_gate_layers(model, 12)
    assert not subject_gates.select_gate_layers(model, 13)
    model.model.layers[0].mlp.gate_proj.requires_grad_(False)
    assert not subject_gates.select_gate_layers(model, 1)
    assert not subject_gates.select_gate_layers(facts.create_model("mixtral", num_local_experts=2), 1)


def test_classifier_matches_scikit_learn(monkeypatch):
    for name, value in {"SUBJECT_MARGIN": 1.0, "OTHER_MARGIN": 1.0, "CLASSIFIER_RIDGE": 0.0}.items():
        monkeypatch.setattr(subject_gates, name, value)
    generator = torch.Generator().manual_seed(0)
    whitened = 200**0.5 * torch.linalg.qr(torch.randn(200, 5, generator=generator)).Q
    inputs, is_subject = whitened @ torch.randn(5, 5, generator=generator), whitened[:, 0] > 0.5
    peer = LinearSVC(C=0.5 / subject_gates.CLASSIFIER_PENALTY, fit_intercept=False, tol=1e-8).fit(whitened, is_subject)
    scores = inputs @ subject_gates.fit_classifiers(inputs, is_subject[:, None])[0]
    assert scores.numpy() == pytest.approx(peer.decision_function(whitened), abs=0.01)


def test_pruning_matches_least_squares(monkeypatch):
    monkeypatch.setattr(subject_gates, "COMPENSATION_RIDGE", 0.0)
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.randn(100, 6, generator=generator), torch.randn(3, 6, generator=generator)
    inputs[:, 2] = inputs[:, 0] + inputs[:, 1] + 0.1 * inputs[:, 2]
    errors = {}
    for index in range(6):
        others = inputs[:, torch.arange(6) != index]
        errors[index] = (others @ torch.linalg.lstsq(others, inputs @ weight.T).solution - inputs @ weight.T).norm()
    indices, pruned = subject_gates.prune_neurons(weight, inputs.T @ inputs, torch.ones(6, dtype=torch.bool), 1)
    assert indices.tolist() == [min(errors, key=errors.get)]
    torch.testing.assert_close((inputs @ (pruned - weight).T).norm(), min(errors.values()), rtol=1e-2, atol=0)
