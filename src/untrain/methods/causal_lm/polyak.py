"""Gradient descent with the stochastic Polyak step size: the step that would remove a batch's loss if it were linear.

It needs no learning rate. An edit's inputs and outputs are whitened, so its gradient is a natural gradient, whose
direction Adam's normalization of each coordinate would distort.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from untrain.errors import DivergedError
from untrain.models.scoring import SequenceScorer
from untrain.training.causal_lm import CausalLMTrainer, LossTerm
from untrain.utils.progress import track_progress

DECAY_FRACTION = 0.5  # of the steps, over which the step size falls linearly
MAX_STEP_GROWTH = 2.0  # over the largest earlier step size; a loss that cannot reach 0 has a vanishing gradient


@torch.enable_grad()
def run_polyak_steps(
    trainer: CausalLMTrainer,
    scorer: SequenceScorer,
    scales: Mapping[Tensor, float],
    steps: Iterable[Sequence[LossTerm]],
    step_count: int,
) -> None:
    """Train the keys of `scales`, each in the unit of its value. All ranks take the same steps."""
    max_step_size = 0.0
    for index, terms in enumerate(track_progress(steps, "Forgetting", step_count)):
        loss = trainer.compute_gradients(scorer, terms, scales)
        gradients = {weight: weight.grad for weight in scales if weight.grad is not None}
        slope = sum(scales[weight] ** 2 * float(gradient.square().sum()) for weight, gradient in gradients.items())
        if not math.isfinite(loss + slope):
            raise DivergedError(
                f"Training diverged: at step {index + 1} of {step_count} the loss was {loss:.3g} and the squared "
                f"gradient norm {slope:.3g}. No model was kept. Check the model's weights for NaN."
            )
        step_size = min(loss / slope, MAX_STEP_GROWTH * max_step_size or math.inf) if slope else 0.0
        max_step_size = max(max_step_size, step_size)
        decay = min(1.0, (1 - index / step_count) / DECAY_FRACTION)
        for weight, gradient in gradients.items():
            weight.detach().sub_(gradient, alpha=decay * step_size * scales[weight] ** 2)
            weight.grad = None
