"""The contract of every method for classifiers."""

import copy
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from support import compute_accuracy, create_blobs, have_equal_weights, train_epochs, train_with_ledger
from untrain.methods import CLASSIFIER_METHODS
from untrain.tasks.classifier import task
from untrain.unlearning import api

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

IDS, SEED = [5, 17, 230], 0
MAX_PROBE_COST = 100  # in records: retraining inspects the architecture on a few rows, which `passes` omits
TRAINING_ON_FORGET_SET = ("relabel", "neggrad+", "scrub", "salun")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class InstrumentedNetwork(nn.Module):
    """Has BatchNorm, dropout, a tied and a frozen weight. All copies record their training inputs and cost."""

    trained_on = []  # noqa: RUF012 (shared on purpose)
    cost = 0

    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm, self.dropout, self.head = nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 4)
        self.second.weight = self.first.weight
        nn.init.eye_(self.frozen.requires_grad_(False).weight), nn.init.zeros_(self.frozen.bias)

    def forward(self, x):
        InstrumentedNetwork.cost += len(x) * (1 if torch.is_grad_enabled() else 1 / 3)
        if self.norm.training:
            InstrumentedNetwork.trained_on.extend(x[:, 0].tolist())
        x = self.frozen(x.to(self.head.weight.device))
        return self.head(self.dropout(self.norm(x + self.second(self.first(x).relu())))).cpu()


def fit(dataset, seed):
    torch.manual_seed(seed)
    model = InstrumentedNetwork()
    train_epochs(model, torch.optim.Adam(model.parameters(), 1e-2), DataLoader(dataset, 50, shuffle=True), 4)
    return model


@pytest.fixture(scope="module", params=DEVICES)
def inputs(request, tmp_path_factory):
    train, holdout = TensorDataset(*create_blobs(600, 1, 0.8)), TensorDataset(*create_blobs(500, 2, 0.8))
    ledger = tmp_path_factory.mktemp("contract") / "ledger"
    torch.manual_seed(0)
    model = train_with_ledger(InstrumentedNetwork().to(request.param), train, ledger, IDS, epochs=5)
    return SimpleNamespace(model=model, train=train, holdout=holdout, ledger=ledger)


@pytest.fixture(scope="module", params=[name for name in CLASSIFIER_METHODS if name != "sisa"])  # it needs an ensemble
def method(request):
    """With these inputs, `retrain` calls `fit`, and `auto` runs the built-in retraining."""
    return request.param


def run_forget(inputs, method, seed):
    arguments = {"holdout": inputs.holdout, "ledger": inputs.ledger, "fit": fit if method == "retrain" else None}
    arguments["options"] = untrain.Options(cache=False)  # or the timing probe for a checkpoint would add to the cost
    return untrain.forget(inputs.model, inputs.train, IDS, method=method, budget=4, seed=seed, **arguments)


def capture_state(inputs):
    return SimpleNamespace(
        model=copy.deepcopy(inputs.model),
        tensors=[tensor.clone() for tensor in inputs.train.tensors],
        ledger_files={path: path.read_bytes() for path in inputs.ledger.iterdir()},
        random_states=(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


@pytest.fixture(scope="module")
def run(inputs, method, tmp_path_factory):
    """One instrumented and saved request for each method, which all tests share."""
    costs = []

    def record_cost(function):
        def wrapper(*args, **kwargs):
            costs.append(InstrumentedNetwork.cost)
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNTRAIN_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr(task, "create_classifier_job", record_cost(task.create_classifier_job))
        patch.setattr(api, "run_audit", record_cost(api.run_audit))
        InstrumentedNetwork.trained_on, state_before = [], capture_state(inputs)
        result = run_forget(inputs, method, SEED)
        state_after = capture_state(inputs)
        cost_at_start, cost_at_audit = costs
        return SimpleNamespace(
            result=result,
            state_before=state_before,
            state_after=state_after,
            trained_on=set(InstrumentedNetwork.trained_on),
            method_cost=cost_at_audit - cost_at_start,
            output_directory=result.save(tmp_path_factory.mktemp("result") / "out"),
        )


def test_inputs_and_random_state_are_unchanged(inputs, run):
    before, after = run.state_before, run.state_after
    assert have_equal_weights(after.model, before.model)
    assert after.model.training
    assert all(map(torch.equal, before.tensors, after.tensors))
    assert before.ledger_files == after.ledger_files
    assert before.random_states == after.random_states
    pointers = {weight.data_ptr() for weight in inputs.model.parameters()}
    assert pointers.isdisjoint(weight.data_ptr() for weight in run.result.model.parameters())


def test_weights_change_but_structure_and_accuracy_are_kept(inputs, run, method):
    model, result = inputs.model, run.result
    # ssd finds no weight that is important enough to these easy records.
    assert torch.equal(result.model.head.weight, model.head.weight) == (method == "ssd")
    assert result.model.head.weight.device == model.head.weight.device
    assert result.model.first.weight is result.model.second.weight
    assert torch.equal(result.model.frozen.weight, model.frozen.weight)
    assert not result.model.frozen.weight.requires_grad
    assert result.damage.accuracy.before.value == pytest.approx(compute_accuracy(model, inputs.holdout))
    assert result.damage.accuracy.after.value == pytest.approx(compute_accuracy(result.model, inputs.holdout))
    assert result.damage.accuracy.change.value > -0.02 or method in ("neggrad+", "ssd")  # these need tuning
    assert str(result.audit.verdict) in (["exact"] if method in ("auto", "retrain") else ["inconclusive", "leaks"])


def test_forget_set_is_trained_on_only_by_methods_that_need_it(inputs, run, method):
    forget_values = inputs.train.tensors[0][IDS, 0].tolist()
    assert run.trained_on.isdisjoint(forget_values) == (method not in TRAINING_ON_FORGET_SET)


def test_reported_cost_is_the_measured_cost_and_within_the_budget(inputs, run, method):
    passes = run.result.receipt.method.passes
    if method == "retrain":
        assert passes is None
    else:
        assert passes <= 4
        probe_cost = MAX_PROBE_COST if method in ("auto", "restart") else 0
        assert -1e-3 <= run.method_cost - passes * len(inputs.train) <= probe_cost + 1e-3


def test_seed_determines_the_result(inputs, run, method):
    torch.manual_seed(12345)
    with torch.no_grad():
        repeated = run_forget(inputs, method, SEED)
    assert have_equal_weights(run.result.model, repeated.model)
    assert run.result.audit.to_dict() == repeated.audit.to_dict()
    assert not have_equal_weights(run.result.model, run_forget(inputs, method, SEED + 1).model)


def test_saved_weights_load_without_untrain(run, method):
    result, directory = run.result, run.output_directory
    file_names = {path.name for path in directory.iterdir()}
    assert file_names == {"model.safetensors", "receipt.json", "report.html", "result.json"}
    loaded = InstrumentedNetwork().to(result.model.head.weight.device)
    loaded.load_state_dict(load_file(directory / "model.safetensors"), strict=True)
    assert have_equal_weights(loaded, result.model)
    receipt = json.loads((directory / "receipt.json").read_text())
    assert (receipt["method"]["name"], receipt["verdict"]) == (
        "retrain" if method == "auto" else method,
        str(result.audit.verdict),
    )
    assert len(receipt["records"]) == len(IDS)
