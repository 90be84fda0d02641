"""Modules that add a trainable low-rank edit to a frozen linear layer, or to each expert of a mixture of experts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from untrain.models.copies import Linear, get_weight_matrix
from untrain.models.experts import get_expert_matrices, is_fused_experts, iterate_expert_activations


def get_edited_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.down_proj if is_fused_experts(layer) else layer.weight
    return weight


def get_edited_matrices(layer: Any) -> Tensor:
    """Return a view of the weight that an edit of `layer` changes: [experts or 1, outputs, inputs]."""
    return get_expert_matrices(layer, layer.down_proj) if is_fused_experts(layer) else get_weight_matrix(layer)[None]


def iterate_matrix_inputs(layer: Any, arguments: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield an index into `get_edited_matrices(layer)`, and that matrix's input in `layer(*arguments)`."""
    if is_fused_experts(layer):
        yield from ((index, inputs) for index, _, inputs in iterate_expert_activations(layer, *arguments))
    else:
        yield 0, arguments[0].flatten(0, -2)


class _Edit(nn.Module):
    """`whitening` is a symmetric [outputs, outputs] matrix that multiplies the edit. None stands for the identity."""

    def __init__(self, layer: Any, directions: Tensor, output_rms: float, whitening: Tensor | None = None) -> None:
        super().__init__()
        self.layer, self.output_rms = layer, output_rms
        *expert_count, rank, _ = directions.shape
        self.directions = nn.Parameter(directions, requires_grad=False)
        self.delta = nn.Parameter(directions.new_zeros(*expert_count, get_edited_matrices(layer).shape[1], rank))
        self.whitening = None if whitening is None else nn.Parameter(whitening, requires_grad=False)

    def _whiten_outputs(self, outputs: Tensor) -> Tensor:
        return outputs if self.whitening is None else outputs @ self.whitening

    def _compute_weight_change(self) -> Tensor:
        return self._whiten_outputs(self.delta.mT).mT @ self.directions


class LowRankEdit(_Edit):
    """Computes layer(x) + x·directionsᵀ·deltaᵀ·whitening; only `delta` is trained. `directions` is [rank, inputs]."""

    layer: Linear

    @property
    def weight(self) -> Tensor:
        """The frozen weight, whose dtype T5's feed-forward module reads before it calls the layer."""
        return self.layer.weight

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.layer(x)
        change = x.to(self.delta.dtype) @ self.directions.T @ self._whiten_outputs(self.delta.T)
        return output + change.to(output.dtype)

    @torch.no_grad()
    def compute_merged_weight(self) -> Tensor:
        weight = get_weight_matrix(self.layer).float() + self._compute_weight_change()
        return weight if isinstance(self.layer, nn.Linear) else weight.T.contiguous()


class ExpertsEdit(_Edit):
    """Adds a separate low-rank edit to each expert's `down_proj`. `directions` is [experts, rank, inputs]."""

    def forward(self, *arguments: Tensor) -> Tensor:
        output: Tensor = self.layer(*arguments)
        change, deltas = torch.zeros_like(output, dtype=self.delta.dtype), self.delta.unbind()
        for index, rows, x in iterate_expert_activations(self.layer, *arguments):
            expert_change = x.to(self.delta.dtype) @ self.directions[index].T @ deltas[index].T
            change.index_add_(0, rows, expert_change.to(change.dtype))
        return output + self._whiten_outputs(change).to(output.dtype)

    @torch.no_grad()
    def compute_merged_weight(self) -> Tensor:
        matrices = get_edited_matrices(self.layer).float() + self._compute_weight_change()
        return get_expert_matrices(self.layer, matrices).contiguous()


Edit = LowRankEdit | ExpertsEdit


def create_edit(layer: nn.Module, directions: Tensor, output_rms: float, whitening: Tensor | None) -> Edit:
    """`directions` is [experts or 1, rank, inputs]."""
    if is_fused_experts(layer):
        return ExpertsEdit(layer, directions, output_rms, whitening)
    return LowRankEdit(layer, directions[0], output_rms, whitening)
