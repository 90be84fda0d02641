"""Convolutions on feature maps that are smaller than their kernels, as in a pretrained network on small images."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from untrain.data.schema import ModelInputs
from untrain.models.classifier import Classifier
from untrain.training.retraining.stages import intercept_calls, trace_stage_calls

MAX_SMALL_MAP_POSITIONS = 4


def find_small_map_layers(model: Classifier, inputs: ModelInputs) -> list[nn.Conv2d]:
    """Return the convolutions that produce the last feature map, if it has at most MAX_SMALL_MAP_POSITIONS."""
    position_counts: dict[nn.Conv2d, int] = {}

    def count_positions(layer: nn.Conv2d, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        position_counts[layer] = (output := forward(*args, **kwargs)).shape[-2:].numel()
        return output

    if layers := [layer for layer in model.module.modules() if isinstance(layer, nn.Conv2d)]:
        with intercept_calls(layers, count_positions):
            trace_stage_calls(model, inputs)
    # A 1 × 1 kernel may follow global pooling at any resolution.
    last_count = min((count for layer, count in position_counts.items() if max(layer.kernel_size) > 1), default=0)
    is_small = last_count <= MAX_SMALL_MAP_POSITIONS
    return [layer for layer, count in position_counts.items() if is_small and count <= last_count]


def _is_ordinary(layer: nn.Conv2d) -> bool:
    has_zero_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return type(layer) is nn.Conv2d and has_zero_padding and layer.groups == 1 and layer.dilation == (1, 1)


def skip_padding(layers: list[nn.Conv2d]) -> AbstractContextManager[None]:
    """Run each frozen layer whose output is 1 × 1 as a matrix product, without the weights that meet only padding.

    On a 1 × 1 input, that leaves a ninth of a 3 × 3 kernel.
    """

    @cache
    def crop_kernel(layer: Any, height: int, width: int) -> Tensor | None:
        """Return [output channels, input channels, rows, columns], or None if the output has several positions."""
        axes = zip((height, width), layer.padding, layer.kernel_size, layer.stride, strict=True)
        if not all(
            0 <= size + 2 * padding - kernel < stride and padding < kernel for size, padding, kernel, stride in axes
        ):
            return None
        top, left = layer.padding
        kernel: Tensor = layer.weight[:, :, top : top + height, left : left + width].contiguous()
        return kernel

    def convolve(layer: nn.Conv2d, forward: Callable[[Tensor], Tensor], x: Tensor, /) -> Tensor:
        if x.ndim != 4 or (kernel := crop_kernel(layer, *x.shape[2:])) is None:
            return forward(x)
        window = x[:, :, : kernel.shape[2], : kernel.shape[3]]
        return torch.nn.functional.linear(window.flatten(1), kernel.flatten(1), layer.bias)[:, :, None, None]

    frozen_layers = (layer for layer in layers if not layer.weight.requires_grad and "forward" not in vars(layer))
    return intercept_calls([layer for layer in frozen_layers if _is_ordinary(layer)], convolve)
