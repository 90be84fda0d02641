"""Fine-tuning that restores accuracy: within the budget, or without one until accuracy has recovered."""

import math

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.methods.base import Job
from untrain.methods.guard import DamageEstimate
from untrain.models.classifier import Classifier
from untrain.training.classifier import FORWARD_COST, Loss

# The first round is one epoch. On small data it grows toward the target step count, up to the maximum epoch count.
MIN_FIRST_ROUND_STEPS, TARGET_FIRST_ROUND_STEPS = 64, 384
MAX_FIRST_ROUND_EPOCHS, MAX_FIRST_ROUND_EPOCHS_WITH_BASE = 5, 2  # a whole fine-tuning often has at most three
MAX_ROUNDS = 4
TARGET_ACCURACY_DROP, COLLAPSE_ACCURACY_DROP = 0.005, 0.4
BATCH_NORM_BUDGET_FRACTION = 0.05


def compute_affordable_steps(job: Job, model: Classifier, allowance: float, step_cost: float = 1.0) -> tuple[int, int]:
    """Return the training steps and BatchNorm steps that `allowance` records cover. `step_cost` is in batches."""
    batch_size = job.trainer.batch_size
    norm_steps = job.trainer.count_batch_norm_steps(model, BATCH_NORM_BUDGET_FRACTION * allowance)
    # Counting FLOPs for Muon costs 2 records.
    steps = math.floor(((allowance - 2) / batch_size - FORWARD_COST * norm_steps) / step_cost)
    if steps < 1 and job.budget is not None:
        raise InputError(
            f"A budget of {job.budget:g} epochs does not pay for one training step of {batch_size} records, "
            "so nothing would be unlearned. Raise or omit `budget`."
        )
    return max(1, steps), norm_steps


def train_within_budget(
    job: Job,
    model: Classifier,
    rate: float,
    allowance: float,
    indices: RecordIndices | None = None,
    loss: Loss | None = None,
) -> None:
    """Spend `allowance` records on training, by default on the retain set, and then on BatchNorm statistics."""
    steps, norm_steps = compute_affordable_steps(job, model, allowance)
    job.trainer.train(model, job.retained if indices is None else indices, steps, rate, "Forgetting", loss)
    job.trainer.update_batch_norm(model, job.retained, norm_steps)


def train_until_restored(
    job: Job, model: Classifier, rate: float, indices: RecordIndices | None = None, loss: Loss | None = None
) -> DamageEstimate:
    """Train in rounds that each double the total cost, and return the remaining utility loss."""
    batch_size, epoch_cost = job.trainer.batch_size, len(job.retained)
    max_epochs = MAX_FIRST_ROUND_EPOCHS_WITH_BASE if job.origin.base else MAX_FIRST_ROUND_EPOCHS
    target_cost = min(TARGET_FIRST_ROUND_STEPS * batch_size, max_epochs * epoch_cost)
    first_cost, drop = max(epoch_cost, MIN_FIRST_ROUND_STEPS * batch_size, target_cost), math.inf
    for round_index in range(MAX_ROUNDS):
        is_first, cost = round_index == 0, first_cost * 2 ** max(0, round_index - 1)
        train_within_budget(job, model, rate if is_first else rate / 2, cost, indices, loss)
        estimate = job.guard.rebalance(model)
        previous_drop, drop = drop, estimate.upper_bound
        # Gains shrink with each round, so a linear extrapolation bounds what the remaining rounds can reach.
        best_drop = 0.0 if is_first else drop - (MAX_ROUNDS - round_index - 1) * max(0.0, previous_drop - drop)
        is_unrecoverable = drop > COLLAPSE_ACCURACY_DROP or best_drop > 2 * job.guard.max_damage
        is_restored = estimate.is_within(min(TARGET_ACCURACY_DROP, job.guard.max_damage))
        if is_unrecoverable or (is_restored and not (is_first and estimate.has_pending_offsets)):
            break
    return estimate


def compute_training_budget(job: Job) -> float:
    """Return the remaining budget in records, after reserving the cost of `rebalance_if_needed`."""
    reserved = job.guard.reserve_evaluation() if job.guard.needs_rebalancing else 0.0
    return job.allowance - reserved


def rebalance_if_needed(job: Job, model: Classifier) -> None:
    if job.guard.needs_rebalancing:
        job.guard.rebalance(model)


def repair_model(
    job: Job, model: Classifier, rate: float, indices: RecordIndices | None = None, loss: Loss | None = None
) -> None:
    if job.budget is None:
        train_until_restored(job, model, rate, indices, loss)
    else:
        train_within_budget(job, model, rate, compute_training_budget(job), indices, loss)
        rebalance_if_needed(job, model)
