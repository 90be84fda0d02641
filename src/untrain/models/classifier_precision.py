"""Scoring a half-precision classifier in float32, since most CPUs emulate bfloat16 and float16 several times slower."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from untrain.utils.seeding import use_seed

MAX_SCORE_ERROR = 0.05  # relative to the largest absolute score
HALF_DTYPES = (torch.bfloat16, torch.float16)


def _round_activations(dtype: torch.dtype, _layer: nn.Module, *hook_arguments: Any) -> Any:
    """A forward hook or pre-hook. It rounds its last argument to `dtype`: the layer's output, or its inputs."""

    def round_value(value: Any) -> Any:
        if type(value) is tuple:  # a repeated tensor stays one object, by which self-attention is recognized
            rounded = {id(item): round_value(item) for item in value}
            return tuple(rounded[id(item)] for item in value)
        return value.to(dtype).float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value

    return round_value(hook_arguments[-1])


@contextmanager
def _round_layer_activations(module: nn.Module) -> Iterator[None]:
    """Round the inputs and outputs of each layer with half-precision weights, so that they overflow as they would."""
    with ExitStack() as hooks:
        for layer in module.modules():
            weight = next(layer.parameters(recurse=False), None)
            if weight is not None and weight.dtype in HALF_DTYPES:
                hook = partial(_round_activations, weight.dtype)
                hooks.enter_context(layer.register_forward_pre_hook(hook))
                hooks.enter_context(layer.register_forward_hook(hook))
        yield


@contextmanager
def _upcast_tensors(module: nn.Module) -> Iterator[None]:
    """Replace the data of each half-precision tensor. The tensor objects stay, and so do hooks and tied weights."""
    tensors = chain(module.parameters(), module.buffers())
    originals = [(tensor, tensor.data) for tensor in tensors if tensor.dtype in HALF_DTYPES]
    try:
        with _round_layer_activations(module):
            for tensor, data in originals:
                tensor.data = data.float()
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def upcast_if_equivalent(module: nn.Module, compute_scores: Callable[[], Tensor]) -> AbstractContextManager[None]:
    """Return a context in which `module` computes in float32, or a null context if that changes `compute_scores()`.

    So the audit still sees an overflow or a loss of precision that the saved model has on those scores.
    """
    with use_seed(0), torch.no_grad():
        expected = compute_scores()
    try:
        with use_seed(0), torch.no_grad(), _upcast_tensors(module):
            actual = compute_scores()
    except Exception:  # `forward` casts to half precision itself, uses an unregistered tensor, or rejects hooks
        return nullcontext()
    tolerance = MAX_SCORE_ERROR * float(actual.nan_to_num(0, 0, 0).abs().max())
    return _upcast_tensors(module) if torch.allclose(actual, expected, rtol=0, atol=tolerance) else nullcontext()
