"""Preconditioned gradient descent on linear layers, with Polyak's step size in place of a learning rate.

For the gradient G of a layer's weight, the direction is D = S⁻¹·G·C⁻¹, as in K-FAC (Martens and Grosse, 2015). C is
the second moment of the layer's inputs, and S a moving average of G·C⁻¹·Gᵀ; both have a ridge. The whitened inputs
of different tokens are nearly orthogonal, so a step can fit one batch and barely change the others.

All layers move by −η·D with η = step_size · loss / Σ⟨G, D⟩. To first order, that divides the loss by exp(step_size).
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from untrain.errors import DivergedError
from untrain.models.copies import Linear, get_weight_matrix
from untrain.models.scoring import SequenceScorer, StopForward
from untrain.models.tokenization import Example

MAX_BLOCK_WIDTH = 3072  # a wider moment is block-diagonal, which bounds its memory and time
INPUT_RIDGE, OUTPUT_RIDGE = 1.0, 0.3  # of each input's energy, and of the mean energy of the outputs' gradients
OUTPUT_MOMENT_DECAY = 0.9
MAX_RELATIVE_CHANGE = 0.3  # of the weights in one step; where the loss saturates, Polyak's step has no other bound


def _split_features(matrix: Tensor, dim: int) -> tuple[Tensor, ...]:
    return matrix.tensor_split(math.ceil(matrix.shape[dim] / MAX_BLOCK_WIDTH), dim)


def _invert_input_moment(moment: Tensor) -> Tensor:
    energy = moment.diag()
    scale = (energy + 1e-3 * energy.mean() + 1e-30).rsqrt()  # the inputs' scales differ by orders of magnitude
    correlation = moment * scale * scale[:, None]
    correlation.diagonal().add_(INPUT_RIDGE)
    return torch.cholesky_inverse(torch.linalg.cholesky(correlation)) * scale * scale[:, None]


@torch.no_grad()
def compute_input_moments(
    scorer: SequenceScorer, layers: Sequence[Linear], batches: Iterable[Sequence[Example]]
) -> dict[Linear, list[Tensor]]:
    """Return the diagonal blocks of Σ xxᵀ over the inputs of each layer that runs. The last layer ends each pass."""
    moments: dict[Linear, list[Tensor]] = {}

    def accumulate_moment(layer: Linear, inputs: tuple[Tensor, ...]) -> None:
        blocks = _split_features(inputs[0].flatten(0, -2).float(), 1)
        if layer not in moments:
            moments[layer] = [x.new_zeros(x.shape[1], x.shape[1]) for x in blocks]
        with torch.autocast(scorer.device.type, enabled=False):
            for moment, x in zip(moments[layer], blocks, strict=True):
                moment.addmm_(x.T, x)
        if layer is layers[-1]:
            raise StopForward

    handles = [layer.register_forward_pre_hook(accumulate_moment) for layer in layers]
    for batch in batches:
        with suppress(StopForward):
            scorer.forward(batch)
    for handle in handles:
        handle.remove()
    return moments


class _Preconditioner:
    def __init__(self, input_moments: list[Tensor]) -> None:
        self._input_inverses = list(map(_invert_input_moment, input_moments))
        self._output_moments: dict[int, Tensor] = {}

    def compute_direction(self, gradient: Tensor) -> Tensor:
        """`gradient` and the result are [outputs, inputs]."""
        columns = zip(_split_features(gradient, 1), self._input_inverses, strict=True)
        whitened = torch.cat([block @ inverse for block, inverse in columns], 1)
        directions = []
        for index, (rows, gradient_rows) in enumerate(
            zip(_split_features(whitened, 0), _split_features(gradient, 0), strict=True)
        ):
            moment = rows @ gradient_rows.T
            moment /= moment.trace().clamp_min(1e-30)
            if index in self._output_moments:
                moment.add_(self._output_moments[index], alpha=OUTPUT_MOMENT_DECAY)
            self._output_moments[index] = moment
            damped = moment / moment.diag().mean().clamp_min(1e-30)
            damped.diagonal().add_(OUTPUT_RIDGE)
            directions.append(torch.cholesky_solve(rows, torch.linalg.cholesky(damped)))
        return torch.cat(directions)


class PreconditionedDescent:
    """The optimizer of the layers in `input_moments`, which it consumes."""

    def __init__(self, input_moments: dict[Linear, list[Tensor]]) -> None:
        self._preconditioners = {layer: _Preconditioner(input_moments.pop(layer)) for layer in list(input_moments)}
        self.weights: list[Tensor] = [layer.weight for layer in self._preconditioners]
        self._max_change = MAX_RELATIVE_CHANGE * float(get_total_norm([weight.detach() for weight in self.weights]))

    @torch.no_grad()
    def step(self, loss: float, step_size: float) -> None:
        """Apply the gradients of `loss`, and clear them."""
        if not math.isfinite(loss):
            raise DivergedError(f"Training diverged: the loss of a step was {loss}. No model was kept.")
        directions, slope = {}, 0.0
        for layer, preconditioner in self._preconditioners.items():
            if (gradient := layer.weight.grad) is not None:  # None for an expert that no token was routed to
                gradient = gradient if isinstance(layer, nn.Linear) else gradient.T
                directions[layer] = preconditioner.compute_direction(gradient)
                slope += float((gradient * directions[layer]).sum())
                layer.weight.grad = None
        if slope > 0:
            rate = min(step_size * loss / slope, self._max_change / float(get_total_norm(directions.values())))
            for layer, direction in directions.items():
                get_weight_matrix(layer).sub_(direction, alpha=rate)
