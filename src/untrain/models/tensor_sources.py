"""Provenance of a module's tensors: which exist, and which are explained by `base` or by the architecture."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy.special import kolmogorov
from torch import Tensor, nn

from untrain.models.constant_tensors import PREFIX_LENGTH, is_constant, is_data_independent
from untrain.models.weights import StateDict

HALF_TYPES = (torch.float16, torch.bfloat16)
MIN_ROW_LENGTH = 4
UNIFORM_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
UNIFORMITY_LEVEL = 1e-4
REGISTRY_ATTRIBUTES, MAX_CONTAINER_DEPTH = ("_parameters", "_buffers", "_modules"), 4


def _walk_arrays(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value.detach() if value.layout is torch.strided else value.detach().to_dense()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _walk_arrays(f"{name}.{key}", item)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.tensor(value.copy())
    elif isinstance(value, float | np.floating):
        yield name, torch.tensor(float(value), dtype=torch.float64)
    elif isinstance(value, list | tuple):
        try:
            array = np.array(value)
        except (TypeError, ValueError, RuntimeError):  # unequal shapes, or tensors that NumPy cannot read
            array = np.array(None)
        items = {name: array} if array.dtype.kind in "biuf" else {f"{name}.{i}": item for i, item in enumerate(value)}
        for key, item in items.items():
            yield from _walk_arrays(key, item)


def collect_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every tensor that saving `module` writes, including the arrays and floats in its extra state."""
    return dict(pair for name, value in module.state_dict().items() for pair in _walk_arrays(name, value))


def _walk_attribute(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and arrays in `value`. Python numbers, such as a kernel size, are architecture."""
    if isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, dict | list | tuple | deque) and depth < MAX_CONTAINER_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk_attribute(f"{name}.{key}", item, depth + 1)


def collect_unsaved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the non-persistent buffers, and the tensors and arrays in a layer's plain attributes and containers.

    The layers of transformers are skipped, since they compute theirs from the model's configuration.
    """
    values: dict[str, Any] = {}
    parameters = set(map(id, module.parameters()))  # an RNN also lists its parameters in an attribute
    for prefix, layer in module.named_modules():
        if not type(layer).__module__.startswith("transformers."):
            candidates = {name: layer._buffers.get(name) for name in sorted(layer._non_persistent_buffers_set)}
            for name, value in (candidates | vars(layer)).items():
                if name not in REGISTRY_ATTRIBUTES:
                    arrays = _walk_attribute(f"{prefix}.{name}".lstrip("."), value)
                    values |= {key: array for key, array in arrays if id(array) not in parameters}
    return dict(pair for name, value in values.items() for pair in _walk_arrays(name, value))


def collect_all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the saved and the unsaved tensors of `module`."""
    return collect_tensors(module) | collect_unsaved_tensors(module)


def collect_unregistered_modules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that a layer keeps in a plain attribute or list, and so out of its `state_dict`."""
    registered, modules = set(module.modules()), {}
    for prefix, layer in module.named_modules():
        for name, value in vars(layer).items():
            for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(item, nn.Module) and registered.isdisjoint(item.modules()):
                    modules[f"{prefix}.{name}{'' if item is value else f'[{index}]'}".lstrip(".")] = item
    return modules


def has_equal_values(first: Tensor, second: Tensor | None) -> bool:
    """Return whether the tensors are equal, or one is the other after a cast or a round trip in half precision."""
    if second is None or first.shape != second.shape:
        return False
    if not (first.is_floating_point() and second.is_floating_point()):
        return torch.equal(first, second.to(first.device))
    if first.dtype == second.dtype and first.device == second.device and torch.equal(first, second):
        return True

    def are_equal(left: Tensor, right: Tensor) -> bool:
        pairs = ((left, right.to(left.device)), (right, left.to(right.device)))
        types = (torch.float64, torch.float32, *HALF_TYPES) if left.device.type != "mps" else (left.dtype, *HALF_TYPES)
        return any(
            torch.equal(target, source.to(dtype).to(target.dtype)) for dtype in types for target, source in pairs
        )

    return are_equal(first.flatten()[:PREFIX_LENGTH], second.flatten()[:PREFIX_LENGTH]) and are_equal(first, second)


def has_equal_rows(first: Tensor, second: Tensor) -> bool:
    """Return whether a non-constant row or column is unchanged, as in a partly overwritten memory bank or queue."""
    if first.shape != second.shape or first.ndim < 2:
        return False
    values, is_equal = first.flatten(1), (first == second.to(first)).flatten(1)
    return any(
        values.shape[axis] >= MIN_ROW_LENGTH
        and bool((is_equal.all(axis) & (values != values.narrow(axis, 0, 1)).any(axis)).any())
        for axis in (0, 1)
    )


def is_default_initialization(weight: Tensor) -> bool:
    """Return whether a weight matrix is uniform within ±1/√fan_in. Training pushes some values past that bound."""
    values = weight.detach().flatten().float().cpu() * weight[0].numel() ** 0.5
    if len(values) < PREFIX_LENGTH or values.abs().max() > 1 + 1e-6:
        return False
    distance = ((values.sort().values + 1) / 2 - torch.linspace(0, 1, len(values))).abs().max()
    return bool(kolmogorov(float(distance) * len(values) ** 0.5) > UNIFORMITY_LEVEL)


def find_untrained_tensors(module: nn.Module, names: Iterable[str]) -> list[str]:
    """Return those of `names` that belong to a layer whose weight is still at its default initialization."""
    layers = dict(module.named_modules(remove_duplicate=False))
    owners = {name: layers.get(name.rpartition(".")[0]) for name in names}
    return [
        name
        for name, layer in owners.items()
        if isinstance(layer, UNIFORM_LAYERS) and is_default_initialization(layer.weight)
    ]


def find_unexplained_tensors(module: nn.Module, names: Iterable[str], base: StateDict) -> list[str]:
    """Return those of `names` that are not equal to `base`, not constants, and not a layer's untrained default."""
    tensors = collect_tensors(module)
    names = [
        name for name in names if not (has_equal_values(tensors[name], base.get(name)) or is_constant(tensors[name]))
    ]
    untrained_names = set(find_untrained_tensors(module, names))
    return [name for name in names if name not in untrained_names]


def find_carried_over_tensors(module: nn.Module, original: StateDict, base: StateDict) -> list[str]:
    """Return the unexplained tensors of `module` that are equal to those of the `original` model."""
    names = [name for name, tensor in collect_tensors(module).items() if has_equal_values(tensor, original.get(name))]
    return find_unexplained_tensors(module, names, base)


def add_aliases(module: nn.Module, names: Collection[str]) -> set[str]:
    """Return `names` with every other name of the same parameters and buffers, as of tied or shared weights."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    identities = {id(tensor) for name, tensor in tensors if name in names}
    return {*names, *(name for name, tensor in tensors if id(tensor) in identities)}


def find_sourceless_tensors(module: nn.Module, replaced_names: Collection[str], base: StateDict) -> list[str]:
    """Return the tensors that rule out `exact` if the built-in retraining of `module` replaces only `replaced_names`.

    Every other parameter, buffer and array of extra state must equal `base` or be independent of the data.
    """
    replaced_names, buffers = add_aliases(module, replaced_names), dict(module.named_buffers())
    unsaved_buffers = {name: tensor for name, tensor in collect_unsaved_tensors(module).items() if name in buffers}
    return [
        name
        for name, tensor in (collect_tensors(module) | unsaved_buffers).items()
        if not (name in replaced_names or has_equal_values(tensor, base.get(name)) or is_data_independent(tensor))
    ]
