"""The shared training loop: Adam and Muon, with warm-up, linear decay and a peak learning rate for each tensor."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from untrain.errors import DivergedError
from untrain.models.weights import are_all_finite
from untrain.parallel.distributed import SINGLE_PROCESS, DistributedContext
from untrain.utils.progress import track_progress

MUON_MOMENTUM = 0.8
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 4, (3.4445, -4.775, 2.0315)
WARMUP_FRACTION = 0.1
NEGLIGIBLE_MAGNITUDE = 1e-9  # products of smaller values are subnormal, which slows a CPU's matmul tenfold
DIVERGENCE_FACTOR = 1000  # times the larger of the first step's loss and the chance-level loss


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    x = nn.functional.hardshrink(matrix / matrix.norm().clamp_min(1e-20), NEGLIGIBLE_MAGNITUDE)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def count_muon_flops(weight: Tensor) -> int:
    short_side, long_side = sorted((len(weight), weight[0].numel()))
    return NEWTON_SCHULZ_STEPS * short_side**2 * (4 * long_side + 2 * short_side)


def count_affordable_muon_weights(weights: Iterable[Tensor], max_flops: float) -> int:
    """Return how many of the first `weights` Muon can update with `max_flops` per step."""
    return sum(flops <= max_flops for flops in accumulate(map(count_muon_flops, weights)))


class Muon(Optimizer):
    """Orthogonalized Nesterov momentum (Jordan et al., 2024), scaled so that an update's RMS is about `lr`.

    `torch.optim.Muon` rejects convolutions, and computes in bfloat16, which most CPUs lack.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM), MUON_MOMENTUM)
                update = orthogonalize_matrix(update.reshape(len(weight), -1))  # [outputs, inputs]
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * max(update.shape) ** 0.5)


def _create_optimizers(learning_rates: Mapping[Tensor, float], muon_parameters: set[Tensor]) -> list[Optimizer]:
    """Tensors with the same learning rate share a parameter group, so that Adam can update them in one fused call."""
    weights_by_group = defaultdict[tuple[bool, float], list[Tensor]](list)
    for weight, rate in learning_rates.items():
        weights_by_group[weight in muon_parameters, rate].append(weight)
    muon_groups, adam_groups = list[dict[str, Any]](), list[dict[str, Any]]()
    for (uses_muon, rate), weights in weights_by_group.items():
        (muon_groups if uses_muon else adam_groups).append({"params": weights, "lr": rate})
    optimizers: list[Optimizer] = [Muon(muon_groups, defaults={})] if muon_groups else []
    if adam_groups:
        is_fused = all(weight.device.type in ("cpu", "cuda") and not weight.is_complex() for weight in learning_rates)
        optimizers.append(Adam(adam_groups, fused=is_fused))
    return optimizers


class _LossMonitor:
    """Detects divergence. The losses stay on their device until `check_losses`, since reading one waits for it."""

    def __init__(self, step_count: int, chance_loss: float, distributed: DistributedContext) -> None:
        self._step_count, self._chance_loss, self._distributed = step_count, chance_loss, distributed
        self._checked_count, self._max_loss = 0, math.inf
        self.pending_steps: list[list[Tensor]] = []  # the micro-batch losses of each

    def check_losses(self) -> None:
        """Raise DivergedError for the first pending step whose loss, summed over all ranks, is too large or NaN."""
        losses = [loss for step in self.pending_steps for loss in step]
        values = map(abs, torch.stack(losses).tolist() if losses else [])
        local_totals = [sum(islice(values, len(step))) for step in self.pending_steps]
        self.pending_steps.clear()
        for total in map(sum, zip(*self._distributed.all_gather_object(local_totals), strict=True)):
            self._checked_count += 1
            if not total < self._max_loss:
                step = f"step {self._checked_count} of {self._step_count}"
                raise _create_divergence_error(f"the loss was {total:.3g} at {step}")
            if self._checked_count == 1:
                self._max_loss = DIVERGENCE_FACTOR * max(total, self._chance_loss)


def run_training_loop(
    peak_learning_rates: Mapping[Tensor, float],
    steps: Iterable[Iterable[Tensor]],
    step_count: int,
    title: str,
    chance_loss: float,
    clip: bool = False,
    muon_parameters: Collection[Tensor] = (),
    distributed: DistributedContext = SINGLE_PROCESS,
    loss_check_interval: int = 1,
) -> None:
    """Train the keys of `peak_learning_rates`. Each of `steps` yields this rank's micro-batch losses.

    `clip` limits the gradient norm to 1. Without it, one large gradient keeps Adam's later updates small.
    Under FSDP the keys are sharded parameters, whose gradients FSDP reduces.
    The host waits for the device only to read the losses, once in `loss_check_interval` steps.
    """
    weights, warmup_steps = list(peak_learning_rates), max(1.0, WARMUP_FRACTION * step_count)

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / warmup_steps, (step_count - step) / max(1.0, step_count - warmup_steps), 1.0)

    optimizers = _create_optimizers(peak_learning_rates, set(muon_parameters))
    schedulers = [LambdaLR(optimizer, compute_rate_factor) for optimizer in optimizers]
    monitor = _LossMonitor(step_count, chance_loss, distributed)
    for losses in track_progress(steps, title, step_count):
        monitor.pending_steps.append([])
        with torch.enable_grad():
            for loss in losses:
                loss.backward()
                monitor.pending_steps[-1].append(loss.detach().reshape(()))
        if len(monitor.pending_steps) == loss_check_interval:
            monitor.check_losses()
        for weight in weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        if not distributed.uses_fsdp:
            distributed.all_reduce_gradients(weights)
        if clip:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    monitor.check_losses()
    local_weights = (weight.to_local() if distributed.uses_fsdp else weight for weight in weights)  # type: ignore[attr-defined]
    if not all(distributed.all_gather_object(are_all_finite(local_weights))):
        raise _create_divergence_error("its last step left weights that are not finite")


def _create_divergence_error(symptom: str) -> DivergedError:
    return DivergedError(
        f"Training diverged: {symptom}. No model was kept. Check the records for NaN, or use a lower `rate`."
    )
