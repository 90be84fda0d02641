"""No pass while a tensor that the audit does not reach can hold the forget set."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from support import compute_accuracy, corrupt_labels, create_blobs, create_mlp, train_in_place
from untrain.models.constant_tensors import is_constant
from untrain.models.unused_tensors import find_unused_tensors

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

_INPUTS, _LABELS = create_blobs(400, 1)
TRAIN = TensorDataset(_INPUTS, torch.cat([corrupt_labels(_LABELS[:30], 0), _LABELS[30:]]))
HOLDOUT, CANARIES = TensorDataset(*create_blobs(300, 2)), TensorDataset(*TRAIN[:30])


class Extended(nn.Module):
    """An MLP with further layers and buffers, which `combine` may use."""

    def __init__(self, student, combine=None, **parts):
        super().__init__()
        self.student, self.combine = copy.deepcopy(student), combine
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, copy.deepcopy(part))

    def forward(self, x):
        return self.combine(self, x) if self.combine else self.student(x)


@functools.cache
def train_student(first_index, seed=0):
    torch.manual_seed(seed)
    return train_in_place(create_mlp(64), *TRAIN[first_index:], 60)


def create_teacher(student, *, frozen=True):
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    for weight in teacher.parameters():
        weight.data *= 0.98
    return teacher


def get_vetoes(audit):
    return {check.name: check.finding for check in audit.checks if check.name in ("tensors", "stored records")}


FORWARDS = {
    "unused": None,
    "averaged": lambda model, x: (model.student(x) + model.teacher(x)) / 2,
    "for inference": lambda model, x: model.student(x) if model.training else model.teacher(x),
}


@pytest.mark.parametrize(
    ("forward", "frozen"), [*((name, True) for name in FORWARDS), ("unused", False), ("for inference", False)]
)
@pytest.mark.parametrize("method", ["auto", "approximate"])
def test_ema_teacher_is_rebuilt_from_the_new_student(forward, frozen, method):
    model = Extended(train_student(0), FORWARDS[forward], teacher=create_teacher(train_student(0), frozen=frozen))
    result = untrain.forget(model.eval(), TRAIN, range(30), holdout=HOLDOUT, method=method, max_damage=0.2)
    assert compute_accuracy(model.teacher, CANARIES) > 0.9
    assert compute_accuracy(result.model.teacher, CANARIES) < 0.3
    torch.testing.assert_close(result.model.teacher.state_dict(), result.model.student.state_dict(), rtol=0, atol=0)
    assert compute_accuracy(result.model, HOLDOUT) > 0.8
    assert not get_vetoes(result.audit)


def test_audit_attacks_the_teacher_of_another_tools_model(canaries):
    def audit(teacher):
        before = Extended(canaries.model, teacher=create_teacher(canaries.model))
        model = Extended(canaries.retrained, teacher=teacher)
        return untrain.audit(model, canaries.train, canaries.ids, holdout=canaries.holdout, before=before)

    assert audit(create_teacher(canaries.retrained)).verdict == "no-leak-found"
    for teacher in (create_teacher(canaries.model), create_teacher(create_teacher(canaries.model))):
        result = audit(teacher)
        assert result.verdict in ("leaks", "inconclusive")
        assert "teacher" in result.reason


def compute_features(student):
    return student[:2](TRAIN.tensors[0]).detach()


def create_head():
    torch.manual_seed(0)
    return train_in_place(nn.Linear(32, 4), *TRAIN.tensors, 5)


CARRIED_PARTS = {
    "feature queue": lambda: compute_features(train_student(0))[:50].T.contiguous(),
    "label bank": lambda: TRAIN.tensors[1],
    "unused head": create_head,
    "unused frozen norm": lambda: train_in_place(create_mlp(16, norm=True), *TRAIN.tensors, 1)[1].requires_grad_(False),
}


@pytest.mark.parametrize("name", CARRIED_PARTS)
def test_unused_tensor_is_named_everywhere(name):
    model = Extended(train_student(0), extra=CARRIED_PARTS[name]())
    result = untrain.forget(model, TRAIN, range(30), holdout=HOLDOUT, method="finetune", budget=1)
    assert "'extra" in result.audit.reason
    assert "'extra" in result.audit.next_steps[0]
    assert any("'extra" in artifact.what for artifact in result.receipt.still_held_by)


@pytest.mark.parametrize("name", CARRIED_PARTS)
def test_auto_is_exact_only_if_it_replaces_an_unused_tensor(name):
    model = Extended(train_student(0), extra=CARRIED_PARTS[name]())
    result = untrain.forget(model, TRAIN, range(30), holdout=HOLDOUT, max_damage=0.2)
    state = result.model.state_dict()
    is_carried_over = any(
        torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items() if key.startswith("extra")
    )
    assert (result.audit.verdict == "exact") != is_carried_over
    assert any("'extra" in artifact.what for artifact in result.receipt.still_held_by) == is_carried_over


@pytest.mark.parametrize("arguments", [{}, {"method": "finetune", "budget": 1}], ids=["auto", "finetune"])
def test_teacher_and_queue_outside_the_state_dict_are_named(arguments):
    model = Extended(train_student(0))
    model.teachers, model.aliases = [create_teacher(train_student(0))], [model.student]
    model.register_buffer("queue", compute_features(train_student(0))[:50], persistent=False)
    result = untrain.forget(model, TRAIN, range(30), holdout=HOLDOUT, **arguments)
    assert "covers 'queue', 'teachers[0]', which" in result.audit.reason


@pytest.mark.parametrize("method", ["auto", "approximate"])
def test_unused_trainable_head_is_replaced(method):
    model = Extended(train_student(0), head=create_head())
    result = untrain.forget(model, TRAIN, range(30), holdout=HOLDOUT, method=method, max_damage=0.2)
    assert compute_accuracy(result.model.head, HOLDOUT) < 0.5 < compute_accuracy(model.head, HOLDOUT)
    assert not get_vetoes(result.audit)


class WithExtraState(Extended):
    def get_extra_state(self):
        return {"hard_examples": [TRAIN.tensors[0][:5].tolist()], "epoch": 3}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize(
    "create_model",
    [
        lambda student: Extended(student, lambda m, x: m.student(x) + 1e-3 * m.rows.sum(), rows=TRAIN[25:40][0].half()),
        lambda student: Extended(student, rows=nn.functional.normalize(TRAIN[25:40][0]).T),
        WithExtraState,
    ],
)
def test_stored_inputs_are_a_leak(create_model):
    audit = untrain.audit(create_model(train_student(30)), TRAIN, range(30), before=create_model(train_student(0)))
    assert audit.verdict == "leaks"
    assert "The inputs of 5 records" in audit.reason
    assert audit.result.still_held_by


def create_constants():
    angles = torch.arange(50.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 8)
    return {
        "positions": torch.cat([angles.sin(), angles.cos()], 1)[None],
        "position_ids": torch.arange(50)[None],
        "frequencies": 1e4 ** -torch.linspace(0, 1, 8),
        "mask": torch.full((9, 9), -torch.inf).triu(1),
        "step": torch.tensor(7),
    }


def test_constants_are_distinguished_from_data():
    assert all(map(is_constant, create_constants().values()))
    data = [*train_student(0)[0].parameters(), *TRAIN.tensors, TRAIN.tensors[0].mean(0)]
    assert not any(map(is_constant, data))


def test_tensors_that_fit_generates_are_exact_and_those_that_it_copies_are_not():
    def fit(dataset, seed, prototypes=None):
        generator, inputs = torch.Generator().manual_seed(1), dataset.tensors[0]
        parts = {"projection": torch.randn(32, 32, generator=generator) / 6, "limits": inputs.amax(0).clamp_max(1.5)}
        parts |= {"limits": parts["limits"] * parts["projection"][0], **create_constants()}
        parts["prototypes"] = inputs[-40:].mean(0) + inputs.mean(0) if prototypes is None else prototypes
        torch.manual_seed(0)
        model = Extended(create_mlp(16), lambda m, x: m.student(x @ m.projection), unused=nn.Embedding(9, 9), **parts)
        return train_in_place(model, *dataset.tensors, 3)

    original = fit(TRAIN, 0)
    honest, copying = (
        untrain.forget(original, TRAIN, [40], method="retrain", fit=variant).audit
        for variant in (fit, functools.partial(fit, prototypes=original.prototypes))
    )
    assert (honest.verdict, copying.verdict) == ("exact", "inconclusive")
    assert "covers 'prototypes', which" in copying.reason
    stored_array = original.prototypes.numpy().copy()

    def fit_with_array(dataset, seed):
        return fit(dataset, seed, torch.tensor(stored_array))

    audit = untrain.forget(original, TRAIN, [40], method="retrain", fit=fit_with_array).audit
    assert "covers 'prototypes', which" in audit.reason


def test_frozen_backbone_is_exact_with_its_base():
    torch.manual_seed(0)
    backbone = train_in_place(create_mlp(32, norm=True), *create_blobs(400, 9), 5)[:3].requires_grad_(False)

    def fit(dataset, seed):
        with torch.no_grad():
            features = backbone(dataset.tensors[0])
        return nn.Sequential(copy.deepcopy(backbone), train_in_place(nn.Linear(32, 4), features, dataset.tensors[1], 5))

    forget = functools.partial(untrain.forget, fit(TRAIN, 0), TRAIN, [40], method="retrain", fit=fit)
    result = forget(base=backbone)
    assert result.audit.verdict == "exact"
    assert len(result.receipt.still_held_by) == 2
    assert "`base`" in forget().audit.next_steps[0]


def test_unused_tensors_are_found_with_and_without_gradients():
    def combine(model, x):
        with torch.no_grad():
            x = model.norm(model.frozen(x))[:, model.order]
        return model.student(x) + 0 * model.masked(x)

    parts = {name: nn.Linear(32, size, bias=False) for name, size in (("frozen", 32), ("masked", 4), ("idle", 4))}
    model = Extended(create_mlp(8), combine, norm=nn.BatchNorm1d(32), order=torch.arange(32), **parts).eval()
    expected = copy.deepcopy(model.state_dict())
    unused = find_unused_tensors(model, expected, lambda: model(TRAIN.tensors[0][:8]))
    assert set(unused) == {"masked.weight", "idle.weight", "norm.num_batches_tracked"}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
