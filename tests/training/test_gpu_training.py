"""A classifier's training as it runs on a GPU. Without one, the same code is selected on the CPU."""

import copy
import math
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset

import untrain
from architectures import ARCHITECTURES, create_cnn
from support import FEATURE_COUNT, create_mlp
from untrain.data.dataset import Records
from untrain.errors import DivergedError
from untrain.methods import Retrain
from untrain.models import classifier_inspection
from untrain.models.training_config import Training
from untrain.training import classifier as classifier_training
from untrain.training.loop import run_training_loop
from untrain.utils.devices import move_to_device

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
CNN = ARCHITECTURES["batch_norm_cnn"]
TRAIN, HOLDOUT = CNN.create_dataset(320, 1), CNN.create_dataset(200, 2)
PRETRAINED_RECIPE = {"strategy": "pretrained", "head_records": 64, "epochs": 2, "batch_size": 16, "rate": 0.01}
# The operators whose result, or its shape, the host must wait for.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "allclose",
    "_unique2",
    "bincount",
}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (name := func.overloadpacket.__name__) in SYNCHRONIZING_OPERATORS:
            self.events[name] += 1
        elif name.startswith("index") and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1:])):
            self.events["mask index"] += 1
        elif name == "convolution":
            self.events[f"convolution in {args[1].dtype}"] = 1
        return func(*args, **(kwargs or {}))


class TransferRecorder(TorchFunctionMode):
    """Records reads and untrain's blocking copies between devices, which on the CPU reach no operator."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, caller = func.__name__, sys._getframe(1).f_globals["__name__"]
        is_blocking = caller.startswith("untrain.") and caller != move_to_device.__module__
        has_device = any(isinstance(value, torch.device | torch.Tensor) for value in args[1:])
        if name in ("tolist", "numpy", "cpu") or (name == "to" and has_device and is_blocking):
            self.events[name] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _select_gpu_training(monkeypatch):
    monkeypatch.setattr(Training, "uses_bfloat16", lambda *_: True)
    monkeypatch.setattr(classifier_inspection, "MIN_MIXED_PRECISION_WEIGHTS", 0)


@pytest.fixture(scope="module")
def model():
    return CNN.fit(TRAIN, 0)


def record_steps(monkeypatch, call):
    """Return the events between each two steps of the first training loop in `call()`, which ends after that loop."""
    events, steps = Counter(), []

    def end_step(optimizer, *_):
        if isinstance(optimizer, torch.optim.Adam):
            steps.append(dict(events))
            events.clear()

    def run_recorded_loop(*arguments, **options):
        with register_optimizer_step_post_hook(end_step), OperatorRecorder(events), TransferRecorder(events):
            run_training_loop(*arguments, **options)
        raise SystemExit

    monkeypatch.setattr(classifier_training, "run_training_loop", run_recorded_loop)
    with pytest.raises(SystemExit):
        call()
    return steps[1:]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "method", ["retrain", "weighted", "upper", "middle", "approximate", "relabel", "salun", "scrub", "neggrad+"]
)
def test_host_waits_only_to_check_the_losses(model, monkeypatch, method, device):
    monkeypatch.setattr(classifier_training, "GPU_LOSS_CHECK_INTERVAL", 8)
    arguments = {"method": method, "budget": 2, "holdout": HOLDOUT}
    if method == "weighted":
        arguments |= {"method": "finetune", "options": untrain.Options(class_weights=[1, 2, 3, 4])}
    elif method in ("upper", "middle"):
        settings = {"layers": method, "rounds": 1, "class_weighting": 0.5, "channels_last": True, "gpu_optimized": True}
        settings |= {"frozen": [], "frozen_norms": [], "gains": [], "copies": {}}
        arguments |= {"method": Retrain(recipe=PRETRAINED_RECIPE | settings), "base": create_cnn(), "budget": None}
    steps = record_steps(monkeypatch, lambda: untrain.forget(copy.deepcopy(model).to(device), TRAIN, [0], **arguments))

    assert len(steps) > 8
    for number, events in enumerate(steps, start=2):
        expected = {"convolution in torch.bfloat16": 1} | ({} if number % 8 else {"tolist": 1})
        if method == "neggrad+":
            expected["nonzero"] = 2  # on masks that stay on the host
        if method == "scrub":
            expected["convolution in torch.float32"] = 1  # the teacher
        assert events == expected


@pytest.mark.parametrize("interval", [1, 4, 32])
@pytest.mark.parametrize("invalid_loss", [1001.0, -1001.0, math.nan])
def test_deferred_check_reports_the_first_diverged_step(interval, invalid_loss):
    weight = nn.Parameter(torch.zeros(()))
    steps = ([0 * weight + loss / 2 for _ in range(2)] for loss in (0.5, 999.0, 1.0, 1.0, 1.0, invalid_loss, 1.0))
    with pytest.raises(DivergedError, match="at step 6 of 7"):
        run_training_loop({weight: 0.1}, steps, 7, "Training", 1.0, loss_check_interval=interval)


def test_rounding_leaves_few_parameter_groups():
    rates = torch.logspace(-4, -2, 200).tolist()
    rounded = list(map(classifier_training.round_learning_rate, rates))
    assert len(set(rounded)) <= 15
    assert all(1 / 1.19 < new / old < 1.19 for new, old in zip(rounded, rates, strict=True))
    assert classifier_training.round_learning_rate(0.0) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_learns_and_the_recipe_decides_whether_it_runs(model, tmp_path, device):
    min_accuracy = CNN.compute_accuracy(model, HOLDOUT) - 0.05
    model, retained = copy.deepcopy(model).to(device), Subset(TRAIN, range(1, len(TRAIN)))
    mixed = untrain.forget(model, TRAIN, [0], holdout=HOLDOUT)
    settings = dict(mixed.receipt.recipe.settings)
    assert (mixed.audit.verdict, settings.pop("gpu_optimized"), settings["channels_last"]) == ("exact", True, True)
    assert {weight.dtype for weight in mixed.model.parameters()} == {torch.float32}
    assert CNN.compute_accuracy(copy.deepcopy(mixed.model).cpu(), HOLDOUT) > min_accuracy

    full = untrain.forget(model, TRAIN, [0], holdout=HOLDOUT, method=Retrain(recipe=settings))
    assert not torch.allclose(full.model[0].weight, mixed.model[0].weight)
    if device == "cpu":  # cuDNN need not be deterministic
        verification = untrain.verify(mixed.save(tmp_path / "out"), reproduce=True, model=create_cnn(), train=retained)
        assert verification.reproduction.status == "reproduced"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


def create_cancelling_layer():
    """Its inputs differ by less than the resolution of bfloat16."""
    layer = nn.Linear(FEATURE_COUNT, 4)
    layer.bias.data = -1000 * layer.weight.data.sum(1)
    return nn.Sequential(Function(lambda x, _: x + 1000), layer)


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (create_mlp, True),
        (lambda: create_mlp().double(), False),
        (lambda: create_mlp().append(nn.Softmax(1)), False),
        (
            lambda: create_mlp().append(
                Function(lambda x, training: x + 0 * x.detach().numpy().sum() if training else x)
            ),
            False,
        ),
        (create_cancelling_layer, False),
    ],
)
def test_mixed_precision_is_used_only_where_it_keeps_the_logits(small, create_model, expected):
    torch.manual_seed(0)
    module = create_model()
    records = Records(small.train, "training data", untrain.Schema(), module.forward)
    classifier = classifier_inspection.inspect_model(module, records, "model")
    assert classifier_inspection.supports_mixed_precision(classifier, records) is expected
