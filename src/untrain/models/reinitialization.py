"""Initial weights for exact retraining, which depend only on the architecture, `base` and the random generators."""

import math
from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor, nn

from untrain.models.tensor_sources import add_aliases
from untrain.models.weights import StateDict, get_tensor_state

DENSE_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
RESET_METHODS = ("reset_parameters", "_reset_parameters")
ZERO_INITIALIZED_NAMES = frozenset({"lora_B", "lora_embedding_A"})  # so that an adapter starts as the identity
MODEL_ZOO_PACKAGES = ("transformers.models.", "timm.models.", "torchvision.models.")
MAX_HEAD_LAYER_COUNT = 4
MAX_SPECTRUM_SIDE = 256
SPECTRAL_MARGIN = 4.0  # a Gaussian matrix exceeds its bound by this much with a probability below exp(-8)


def is_dense_layer(layer: nn.Module) -> bool:
    """Return whether `layer` is linear or convolutional. That includes the `Conv1D` of GPT-2, a transposed `Linear`."""
    return isinstance(layer, DENSE_LAYER_TYPES) or type(layer).__name__ == "Conv1D"


@torch.no_grad()
def reset_layers(module: nn.Module, names: Collection[str]) -> None:
    """Run each layer's own initialization. Those of the parameters `names` that none covers become NaN."""
    for name in names:
        module.get_parameter(name).fill_(torch.nan)
    for layer in reversed(list(module.modules())):
        for method in RESET_METHODS:
            with suppress(TypeError):  # it requires arguments
                getattr(layer, method, lambda: None)()


def list_resettable_buffers(module: nn.Module) -> list[str]:
    """Return the running statistics of normalization layers, and the counter of an `AveragedModel`."""
    return [
        name
        for prefix, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase | torch.optim.swa_utils.AveragedModel)
        for name, _ in layer.named_buffers(prefix, recurse=False)
        if name.endswith(("running_mean", "running_var", "num_batches_tracked", "n_averaged"))
    ]


def find_gain_parameters(module: nn.Module) -> list[str]:
    """Return the parameters that no layer initializes and whose values are nearer to 1 than to 0, as in an RMSNorm."""
    return [
        name
        for prefix, layer in module.named_modules()
        if not any(hasattr(layer, method) for method in RESET_METHODS)
        for name, weight in layer.named_parameters(prefix, recurse=False)
        if weight.is_floating_point() and weight.squeeze().ndim == 1 and weight.detach().float().mean() > 0.5
    ]


def _draw_generic_values(weight: Tensor, *, is_gain: bool) -> Tensor:
    """A scalar is 1, since it may be a divisor. The longest axis bounds the fan-in, whichever axis that is."""
    if is_gain or weight.numel() == 1:
        return torch.ones_like(weight)
    return torch.randn(weight.shape, device="cpu") / math.sqrt(3 * max(weight.shape))


@torch.no_grad()
def reinitialize_module(
    module: nn.Module, base: StateDict, kept_names: Collection[str], gain_names: Collection[str]
) -> set[str]:
    """Load the tensors of `base`, and initialize the others in place. Return the names of the latter.

    The parameters `kept_names`, and the buffers other than `list_resettable_buffers`, keep their values.
    """
    module.to(memory_format=torch.contiguous_format)  # random values are drawn in memory order
    state = get_tensor_state(module)
    loaded = {name: base[name] for name in state if name in base}
    fixed_names = add_aliases(module, {*loaded, *kept_names})
    parameter_names = [
        name
        for name, weight in module.named_parameters()
        if name not in fixed_names and (weight.is_floating_point() or weight.is_complex())
    ]
    buffer_names = [name for name in list_resettable_buffers(module) if name not in loaded]
    new_names = add_aliases(module, {*parameter_names, *buffer_names})
    kept = {name: tensor.clone() for name, tensor in state.items() if name not in new_names and name not in loaded}

    def restore_tensors() -> None:
        tensors = get_tensor_state(module)
        for name, values in (kept | loaded).items():
            tensors[name].copy_(values)

    restore_tensors()  # a layer may initialize one tensor from another
    reset_layers(module, parameter_names)
    for name in buffer_names:
        module.get_buffer(name).fill_(name.endswith("running_var"))
    for name in parameter_names:
        weight = module.get_parameter(name)
        if not ZERO_INITIALIZED_NAMES.isdisjoint(name.split(".")):
            weight.zero_()
        elif weight.isnan().any():
            weight.copy_(_draw_generic_values(weight, is_gain=name in gain_names))
    restore_tensors()
    return new_names


def _has_dominant_direction(weight: Tensor) -> bool:
    """Return whether the top singular value exceeds RMS · (√rows + √columns), that of independent random entries."""
    block = weight.detach().flatten(1)[:MAX_SPECTRUM_SIDE, : 4 * MAX_SPECTRUM_SIDE].float().cpu()
    block = block - block.mean()
    bound = block.square().mean().sqrt() * (sum(map(math.sqrt, block.shape)) + SPECTRAL_MARGIN)
    return bool(block.isfinite().all() and torch.linalg.matrix_norm(block, 2) > bound)


def is_pretrained(module: nn.Module, base: StateDict) -> bool:
    """Return whether `base` was trained, and is not a newly constructed model."""
    layer_types = (*DENSE_LAYER_TYPES, nn.Embedding)
    names = (f"{name}.weight".lstrip(".") for name, layer in module.named_modules() if isinstance(layer, layer_types))
    return any(_has_dominant_direction(base[name]) for name in names if name in base)


def find_model_zoo_layer(module: nn.Module, names: Collection[str]) -> nn.Module | None:
    """Return a layer from a library of pretrained models, more than half of whose weights are among `names`.

    Such layers count together, since a backbone is often unpacked into an `nn.Sequential` of its blocks.
    """
    layers = []
    named_layers: dict[str, nn.Module] = dict(module.named_modules())
    for prefix, layer in named_layers.items():
        if any(layer_type.__module__.startswith(MODEL_ZOO_PACKAGES) for layer_type in type(layer).__mro__):
            sizes = {name: weight.numel() for name, weight in layer.named_parameters(prefix)}
            if 2 * sum(size for name, size in sizes.items() if name in names) > sum(sizes.values()):
                layers.append(layer)
    dense_layers = {child for layer in layers for child in layer.modules() if is_dense_layer(child)}
    return layers[0] if len(dense_layers) > MAX_HEAD_LAYER_COUNT else None
