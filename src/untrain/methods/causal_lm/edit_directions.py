"""Selects the layers to edit, and the input directions in which an edit affects the forget set and little else.

Some input directions of a block's widest layer have far more energy on the forget set than on the protected examples:
the top generalized eigenvectors of (C_forget, C_retain), for C = Σ xxᵀ over tokens. An edit reads only those.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.low_rank import (
    Edit,
    create_edit,
    get_edited_matrices,
    get_edited_weight,
    iterate_matrix_inputs,
)
from untrain.methods.causal_lm.output_whitening import compute_output_whitening
from untrain.models.copies import Linear, get_decoder_blocks
from untrain.models.experts import has_replicated_input, is_fused_experts
from untrain.models.scoring import StopForward
from untrain.models.tokenization import Example, count_tokens, take_token_budget
from untrain.parallel.distributed import get_distributed_context

MAX_LAYERS = 12
MAX_MOMENT_BYTES = 4 << 30  # for all layers together
TOKENS_PER_RANK, MIN_RANK = 8, 48
MIN_ENERGY_RATIO = 0.25  # of the forget set to the retain set, in one direction
WHITENING_SAMPLE_FRACTION = 0.3  # of the protected tokens
RIDGE = 0.02  # of each feature's energy, with as many tokens as features


def count_input_features(layer: nn.Module) -> int:
    """Count those of all experts together."""
    matrix_count, _, width = get_edited_matrices(layer).shape
    return matrix_count * width


def _list_trainable_layers(block: nn.Module) -> list[nn.Module]:
    layers = (layer for layer in block.modules() if isinstance(layer, Linear) or is_fused_experts(layer))
    return [layer for layer in layers if get_edited_weight(layer).requires_grad]


def select_editable_layers(model: Any) -> list[nn.Module]:
    """Return the trainable layer with the most inputs, in evenly spaced blocks above the lowest sixth."""
    trainable_layers = map(_list_trainable_layers, get_decoder_blocks(model))
    candidates = [max(reversed(layers), key=count_input_features) for layers in trainable_layers if layers]
    candidates = candidates[len(candidates) // 6 :]
    if not candidates:
        return []
    moment_bytes = max(8 * count_input_features(layer) * get_edited_matrices(layer).shape[2] for layer in candidates)
    count = min(int(np.clip(MAX_MOMENT_BYTES // moment_bytes, 1, MAX_LAYERS)), len(candidates))
    return [candidates[index] for index in np.linspace(0, len(candidates) - 1, count).round().astype(int)]


@dataclass
class _InputMoments:
    """The inputs of one layer. `output_rms` is the median RMS of its output."""

    sums: Tensor  # the lower triangle of Σ xxᵀ: [experts or 1, inputs, inputs]
    routed_counts: list[int]  # the tokens that each matrix received
    token_count: int = 0
    output_rms: float = 0.0

    @classmethod
    def create_empty(cls, layer: nn.Module) -> "_InputMoments":
        matrices = get_edited_matrices(layer)
        count, _, width = matrices.shape
        return cls(torch.zeros(count, width, width, device=matrices.device), [0] * count)

    def add_batch(self, layer: nn.Module, arguments: Sequence[Tensor], output: Tensor) -> None:
        for index, inputs in iterate_matrix_inputs(layer, arguments):
            x, half = inputs.float(), inputs.shape[1] // 2
            with torch.autocast(x.device.type, enabled=False):
                self.sums[index, :half, :half].addmm_(x[:, :half].T, x[:, :half])
                self.sums[index, half:].addmm_(x[:, half:].T, x)
            self.routed_counts[index] += len(x)
        if has_replicated_input(layer):
            output = output.unflatten(0, (len(self.sums), -1)).sum(0)
        self.token_count += output[..., 0].numel()
        self.output_rms = self.output_rms or float(output.float().square().mean(-1).median().sqrt())

    def get_matrix(self, index: int) -> Tensor:
        return self.sums[index].tril() + self.sums[index].tril(-1).T

    def get_routed_fraction(self, index: int) -> float:
        return self.routed_counts[index] / max(1, self.token_count)


def _compute_moments(
    job: CausalLMJob, model: Any, names: list[str], examples: Sequence[Example]
) -> dict[str, _InputMoments]:
    scorer = job.create_scorer(model)
    moments = {name: _InputMoments.create_empty(model.get_submodule(name)) for name in names}

    def accumulate_moments(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        moments[name].add_batch(layer, arguments, output)
        if name == names[-1]:
            raise StopForward

    for name in names:
        scorer.module.get_submodule(name).register_forward_hook(partial(accumulate_moments, name))
    job.trainer.add_forward_cost(examples)
    # Not divided among ranks: with close eigenvalues, another order of summation would give other eigenvectors.
    for span in scorer.split_into_micro_batches(examples):
        with suppress(StopForward), torch.no_grad(), job.trainer.autocast(scorer.device):
            scorer.forward(examples[span])
    return moments


def _compute_edit_directions(forget: Tensor, retain: Tensor, ridge: float, rank: int) -> Tensor:
    """Return the rows p with the largest pᵀ·forget·p / pᵀ·retain·p, scaled so that the numerator is 1."""
    energy = forget.diag() + retain.diag()
    scale = (energy + 1e-3 * energy.mean()).rsqrt()  # the features' scales differ by orders of magnitude
    forget, retain = (moment * scale * scale[:, None] for moment in (forget, retain))
    retain.diagonal().add_(ridge)
    cholesky = torch.linalg.cholesky(retain)
    basis = torch.randn(len(cholesky), rank).to(cholesky)
    for _ in range(2):  # subspace iteration
        basis = torch.linalg.qr(torch.cholesky_solve(forget @ basis, cholesky)).Q
    basis = torch.linalg.solve_triangular(torch.linalg.cholesky(basis.T @ retain @ basis), basis.T, upper=False)
    eigenvalues, eigenvectors = torch.linalg.eigh(basis @ forget @ basis.T)
    # A small forget set spans few directions. Scaling the others up as much would only amplify the retain set.
    min_eigenvalue = max(1e-4 * float(eigenvalues[-1]), min(MIN_ENERGY_RATIO, float(eigenvalues[-1]) / 4))
    directions: Tensor = (eigenvectors / eigenvalues.clamp_min(min_eigenvalue).sqrt()).T @ basis * scale
    return directions


def _compute_layer_directions(
    forget: _InputMoments, retain: _InputMoments, forget_tokens: int, retain_tokens: int, rank: int | None
) -> Tensor:
    """Return [experts or 1, rank, inputs]. An expert that no forgotten token is routed to gets zeros."""
    matrix_count, width, _ = forget.sums.shape
    max_forget_tokens = forget_tokens * max(map(forget.get_routed_fraction, range(matrix_count)))
    default_rank = int(np.clip(max_forget_tokens // TOKENS_PER_RANK, MIN_RANK, max(MIN_RANK, width // 4)))
    directions = forget.sums.new_zeros(matrix_count, min(width, rank or default_rank), width)
    for index in np.flatnonzero(forget.routed_counts).tolist():
        ridge = float(np.clip(RIDGE * width / max(1.0, retain_tokens * retain.get_routed_fraction(index)), 2e-3, 0.5))
        rows = _compute_edit_directions(forget.get_matrix(index), retain.get_matrix(index), ridge, directions.shape[1])
        directions[index] = rows * (forget_tokens * forget.get_routed_fraction(index)) ** 0.5
    return directions


def attach_edits(
    job: CausalLMJob, model: Any, layers: list[nn.Module], forgotten: Sequence[Example], protected: Sequence[Example]
) -> dict[str, Edit]:
    """Replace each of `layers` in `model` with an edit whose `delta` is 0."""
    names = [name for name, layer in model.named_modules() if layer in layers]
    forget_moments, retain_moments = (_compute_moments(job, model, names, rows) for rows in (forgotten, protected))
    whitening_sample = take_token_budget(protected, WHITENING_SAMPLE_FRACTION * count_tokens(protected))
    whitening = compute_output_whitening(job, model, names, whitening_sample)
    distributed, edits = get_distributed_context(), {}
    for name in names:
        forget, retain = forget_moments.pop(name), retain_moments.pop(name)
        if forget.token_count:  # otherwise it is an expert in a module of its own, which no token was routed to
            directions = _compute_layer_directions(
                forget, retain, count_tokens(forgotten), count_tokens(protected), job.trainer.config.lora
            )
            output_rms = distributed.broadcast_object(forget.output_rms)
            edits[name] = create_edit(model.get_submodule(name), directions, output_rms, whitening.get(name))
            model.set_submodule(name, edits[name])
    distributed.broadcast_tensors([*(edit.directions for edit in edits.values()), *whitening.values()])
    return edits
