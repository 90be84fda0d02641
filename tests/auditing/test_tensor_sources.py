"""Every tensor of a result has a source, and the audit verifies what the built-in retraining reports."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import untrain
from support import create_mlp, train_in_place
from untrain.methods import baselines
from untrain.models.constant_tensors import is_data_independent
from untrain.models.tensor_sources import find_sourceless_tensors

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

_ANGLES = torch.arange(300.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 8)
ARCHITECTURE_CONSTANTS = {
    "zeros": torch.zeros(1, 5, dtype=torch.long),
    "one": torch.tensor(1.0),
    "position ids": torch.arange(50)[None],
    "frequencies": 1e4 ** -torch.linspace(0, 1, 8),
    "sinusoids": torch.cat([_ANGLES.sin(), _ANGLES.cos()], 1)[None],
    "additive mask": torch.full((9, 9), torch.finfo(torch.float32).min).triu(1),
    "boolean mask": torch.ones(1, 1, 9, 9, dtype=torch.bool).tril(),
}
FITTED_VALUES = {
    "temperature": torch.tensor(2.0),
    "channel means": torch.tensor([0.49, 0.48, 0.45]).view(3, 1, 1),
    "a mean for every feature": torch.full((32,), 0.286),
    "bin edges": torch.linspace(0, 7.3, 20),
    "pruning mask": torch.rand(16, 16, generator=torch.Generator().manual_seed(0)).round(),
    "sorted labels": torch.arange(4).repeat_interleave(100),
    "record count": torch.tensor(400),
}


@pytest.mark.parametrize("name", [*ARCHITECTURE_CONSTANTS, *FITTED_VALUES])
def test_only_architecture_constants_are_data_independent(name):
    assert is_data_independent((ARCHITECTURE_CONSTANTS | FITTED_VALUES)[name]) == (name in ARCHITECTURE_CONSTANTS)


def test_sourceless_tensors_exclude_aliases_and_include_unsaved_buffers():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    model[1].weight = model[0].weight
    model.register_buffer("scale", torch.tensor(0.3), persistent=False)
    base = {"2.weight": model[2].weight.detach().half()}
    assert find_sourceless_tensors(model, ["0.weight"], base) == ["3.weight", "scale"]


class TemperedModel(nn.Module):
    def __init__(self, network, temperature, storage="buffer"):
        super().__init__()
        self.network = copy.deepcopy(network)
        self.register_buffer("positions", torch.arange(8))
        if storage == "attribute":
            self.temperature = torch.tensor(temperature)
        else:
            self.register_buffer("temperature", torch.tensor(temperature), persistent=storage == "buffer")

    def forward(self, x):
        return self.network(x) / self.temperature


@pytest.mark.parametrize("storage", ["buffer", "non-persistent buffer", "attribute"])
def test_temperature_rules_out_exact_unless_base_has_it(small, storage):
    def retrain(**arguments):
        model = TemperedModel(small.model, 1.7, storage)
        return untrain.forget(model, small.train, [5], holdout=small.holdout, method="retrain", **arguments)

    audit = retrain().audit
    assert (audit.verdict, "'temperature'" in audit.reason) == ("inconclusive", True)
    torch.manual_seed(1)
    result = retrain(base=TemperedModel(create_mlp(32), 1.7, storage))
    assert result.audit.verdict == "exact"
    assert result.receipt.tensor_sources.get("temperature") == ("base" if storage == "buffer" else None)


def test_sources_of_retrained_and_approximate_results(small):
    model = TemperedModel(small.model, 1.0)
    for method, source in (("retrain", "retain set"), ("finetune", "carried over")):
        result = untrain.forget(model, small.train, [5], method=method)
        expected = {name: source if name.startswith("network") else "constant" for name in model.state_dict()}
        assert result.result.tensor_sources == expected


def test_sources_of_a_model_from_fit(small):
    backbone = nn.Sequential(nn.Linear(32, 32), nn.Tanh()).requires_grad_(False)

    def fit(dataset, seed):
        torch.manual_seed(seed)
        return train_in_place(nn.Sequential(copy.deepcopy(backbone), nn.Linear(32, 4)), *dataset.tensors, 2)

    sources = untrain.forget(fit(small.train, 1), small.train, [5], fit=fit, base=backbone).result.tensor_sources
    assert sources == {"0.0.weight": "base", "0.0.bias": "base", "1.weight": "retain set", "1.bias": "retain set"}


def test_warm_started_fit_is_not_attributed_to_the_retain_set(small):
    def fit(dataset, seed):
        return train_in_place(copy.deepcopy(small.model), *dataset.tensors, 1)

    result = untrain.forget(small.model, small.train, [5], fit=fit).result
    assert (result.audit.verdict, set(result.tensor_sources.values())) == ("inconclusive", {"carried over"})


@pytest.mark.parametrize("is_claimed", [False, True])
def test_retraining_that_keeps_a_tensor_or_does_not_report_it_is_not_exact(small, monkeypatch, is_claimed):
    retrain_classifier = baselines.retrain_classifier

    def retrain_incorrectly(job, recipe):
        outcome = retrain_classifier(job, recipe)
        if is_claimed:
            outcome.model.module[2].bias.data.copy_(small.model[2].bias)
            return outcome
        names = outcome.retraining.trained_names - {"2.bias"}
        return replace(outcome, retraining=replace(outcome.retraining, trained_names=names))

    monkeypatch.setattr(baselines, "retrain_classifier", retrain_incorrectly)
    result = untrain.forget(small.model, small.train, [5], method="retrain")
    assert (result.audit.verdict, "covers '2.bias'," in result.audit.reason) == ("inconclusive", True)
    assert [name for name, source in result.result.tensor_sources.items() if source == "carried over"] == ["2.bias"]
