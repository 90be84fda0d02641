"""Copies of models whose functions refer to the model itself."""

import copy
import functools
import types
import weakref

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import untrain
from support import CLASS_COUNT, FEATURE_COUNT, compute_accuracy, have_equal_weights, train_in_place
from untrain.models.classifier import copy_module
from untrain.models.weights import load_weights

global_model = None


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, CLASS_COUNT)

    def encode(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.encode(x))


class GlobalInForward(Network):
    def forward(self, x):
        return self.head(global_model.body(x))


class GlobalInTrainMode(Network):
    def encode(self, x):
        return (global_model if self.training else self).body(x)


class Unpicklable:
    def __init__(self, function):
        self.function = function

    def __getstate__(self):
        raise TypeError("not picklable")


def encode_with_global(x):
    return global_model.body(x)


def add_decorator(model):
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


def add_recursive_closure(model):
    def encode(x, depth=1):
        return encode(x, depth - 1) if depth else model.body(x)

    model.encode = encode


def add_callable_object(model):
    wrapper = Unpicklable(model.forward)
    model.forward = lambda x: wrapper.function(x)


def add_weak_reference(model):
    reference = weakref.ref(model)
    model.encode = lambda x: reference().body(x)


def add_pre_hook(model):
    model.encode = nn.Identity().forward
    model.head.register_forward_pre_hook(lambda _, args: model.body(*args))


def add_tensor_method(model):
    multiply = model.head.weight.matmul
    model.forward = lambda x: multiply(model.body(x).T).T + model.head.bias


def add_function_tuple(model):
    model.steps = (lambda x: model.body(x), [lambda x: model.head(x)])
    model.forward = types.MethodType(lambda self, x: self.steps[1][0](self.steps[0](x)), model)


PATCHES = {
    "closure": lambda model: setattr(model, "encode", lambda x: model.body(x)),
    "default argument": lambda model: setattr(model, "encode", lambda x, body=model.body: body(x)),
    "keyword default": lambda model: setattr(model, "encode", lambda x, *, body=model.body: body(x)),
    "partial": lambda model: setattr(model, "encode", functools.partial(lambda _, x: model.body(x), 0)),
    "method": lambda model: setattr(model, "encode", types.MethodType(lambda _, x: model.body(x), model)),
    "global": lambda model: setattr(model, "encode", lambda x: encode_with_global(x)),
    "global in the class": lambda model: setattr(model, "__class__", GlobalInForward),
    "compiled": lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
    "autocast": lambda model: setattr(model, "forward", torch.autocast("cpu", enabled=False)(model.forward)),
    "decorator": add_decorator,
    "recursive closure": add_recursive_closure,
    "callable object": add_callable_object,
    "weak reference": add_weak_reference,
    "hook": add_pre_hook,
    "tensor method": add_tensor_method,
    "tuple of functions": add_function_tuple,
}


@pytest.fixture
def model(small, monkeypatch):
    torch.manual_seed(0)
    trained = train_in_place(Network(), *small.train.tensors, 5)
    trained.zero_grad()
    monkeypatch.setitem(globals(), "global_model", trained)
    return trained


def assert_unchanged(model, expected):
    assert have_equal_weights(model, expected)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("patch", PATCHES)
def test_copy_computes_with_its_own_tensors(model, small, patch):
    original, x = copy.deepcopy(model), small.train.tensors[0]
    PATCHES[patch](model)
    clone, expected = copy_module(copy_module(model)).train(), Network()
    clone.load_state_dict(expected.state_dict())
    output = clone(x)
    output.sum().backward()
    torch.testing.assert_close(output, expected(x))
    assert_unchanged(model, original)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(model(x), original(x))


@pytest.mark.parametrize("patch", ["closure", "compiled", "global in the class", "hook"])
@pytest.mark.parametrize("method", ["auto", "restart"])
def test_reported_accuracy_is_that_of_reloaded_weights(model, small, patch, method):
    original, reloaded = copy.deepcopy(model), Network()
    PATCHES[patch](model)
    result = untrain.forget(model, small.train, range(40), holdout=small.holdout, method=method, budget=8)
    reloaded.load_state_dict(result.model.state_dict())
    assert result.damage.accuracy.after.value == pytest.approx(compute_accuracy(reloaded, small.holdout))
    assert result.damage.accuracy.after.value > 0.8
    assert_unchanged(model, original)


def test_accelerate_mixed_precision_wrapper_is_rebound(model, small):
    from accelerate.utils import convert_outputs_to_fp32

    original = copy.deepcopy(model)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    copy_module(model).train()(small.train.tensors[0]).sum().backward()
    assert_unchanged(model, original)


def test_reference_that_cannot_be_rebound_is_rejected_before_it_runs(model, small):
    original = copy.deepcopy(model)
    model.__class__ = GlobalInTrainMode
    with pytest.raises(untrain.InputError, match=r"'body\.0\.weight' of the model that was passed in"):
        untrain.forget(model.train(), small.train, [1], holdout=small.holdout)
    assert_unchanged(model, original)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_deep_copy_that_runs_another_model_is_rejected(model, small, is_frozen):
    original = copy.deepcopy(model)
    PATCHES["closure"](model.requires_grad_(not is_frozen))
    with pytest.raises(untrain.InputError, match="copy of the original model computes with"):
        untrain.audit(original, small.train, [1], holdout=small.holdout, before=copy.deepcopy(model))
    assert_unchanged(model, original)


def test_frozen_external_layer_is_accepted(model, small):
    preprocessing = nn.Linear(FEATURE_COUNT, FEATURE_COUNT, bias=False).requires_grad_(False)
    preprocessing.weight.copy_(torch.eye(FEATURE_COUNT))
    expected = compute_accuracy(model, small.holdout)
    model.encode = lambda x: model.body(preprocessing(x))
    result = untrain.audit(model, small.train, [1], holdout=small.holdout, before=model)
    assert result.damage.accuracy.after.value == pytest.approx(expected)


def build_tied_model(by_storage):
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    if by_storage:
        tied[1].weight.data = tied[0].weight.data
    else:
        tied[1].weight = tied[0].weight
    return tied


@pytest.mark.parametrize("by_storage", [False, True])
def test_tied_weights_load_from_save_model(tmp_path, by_storage):
    expected, path = build_tied_model(by_storage), tmp_path / "model.safetensors"
    save_model(expected, path)
    assert have_equal_weights(load_weights(copy_module(build_tied_model(by_storage)), path), expected)
    with pytest.raises(untrain.InputError, match="do not fit"):
        load_weights(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), path)
    save_file({name: tensor for name, tensor in expected.state_dict().items() if "bias" in name}, path)
    with pytest.raises(untrain.InputError, match=r"'0\.weight', '1\.weight'"):
        load_weights(build_tied_model(by_storage), path)
