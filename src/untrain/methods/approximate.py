"""Approximate unlearning. For a classifier: shrink and perturb within `max_damage`, then train on the retain set.

A weight's sensitivity to a set of records is the sum of its squared margin gradients on them. With f on the forget set
F and r on the retain set R, the weight is salient, and is reinitialized, if f / (f + r) > min(0.5, 3|F| / |R|).
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import Batch, RecordIndices
from untrain.errors import DivergedError, format_values
from untrain.methods.base import Job, Outcome
from untrain.methods.gradients import accumulate_gradients
from untrain.methods.repair import (
    COLLAPSE_ACCURACY_DROP,
    train_until_restored,
    train_within_budget,
)
from untrain.models.classifier import Classifier, compute_margins, repeat_single_index
from untrain.utils.devices import move_to_device

if TYPE_CHECKING:
    from untrain.methods.causal_lm.base import CausalLMJob

MAX_SENSITIVITY_EPOCHS = 8
RETAIN_SAMPLE_FRACTION = 0.25
SENSITIVITY_BUDGET_FRACTION = 0.02  # for each of f and r


@dataclass(frozen=True)
class ResetConfig:
    keep_fraction: float  # of each weight
    replaces_salient_weights: bool
    rate: float
    budget_fraction: float  # of the remaining budget


FALLBACK_CONFIGS = (
    ResetConfig(keep_fraction=0.1, replaces_salient_weights=True, rate=0.1, budget_fraction=0.92),
    ResetConfig(keep_fraction=0.6, replaces_salient_weights=True, rate=0.05, budget_fraction=0.45),
    ResetConfig(keep_fraction=1.0, replaces_salient_weights=False, rate=0.01, budget_fraction=0.6),
    ResetConfig(keep_fraction=1.0, replaces_salient_weights=False, rate=0.001, budget_fraction=1.0),
)


@dataclass(frozen=True)
class Approximate:
    """The best inexact method for the kind of model. It has no settings.

    A classifier gets shrink and perturb, then training on the retain set. A language model gets low-rank edits.
    """

    name: ClassVar[str] = "approximate"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def run(self, job: "Job | CausalLMJob") -> Outcome[Any]:
        if not isinstance(job, Job):
            from untrain.methods.causal_lm.approximate import run_margin_editing  # it needs the llm extra
            from untrain.methods.causal_lm.knowledge.editing import run_knowledge_removal
            from untrain.methods.causal_lm.knowledge.job import KnowledgeJob

            return run_knowledge_removal(job) if isinstance(job, KnowledgeJob) else run_margin_editing(job)
        return _reset_and_repair(job)


@dataclass(frozen=True)
class Auto(Approximate):
    """The default, which has no settings. `forget` replaces it with an exact method wherever one is within reach."""

    name: ClassVar[str] = "auto"


def _reset_and_repair(job: Job) -> Outcome[Classifier]:
    evaluation_cost, min_allowance = job.guard.reserve_evaluation(), 2 * job.trainer.batch_size
    saliency_mask, untrained = compute_saliency_mask(job), job.origin.create_untrained_copy(job.model)
    attempts: list[dict[str, Any]] = []
    for config in FALLBACK_CONFIGS:
        allowance = config.budget_fraction * job.allowance - evaluation_cost
        # A model that collapses after one reset depends on its pretraining, and would collapse after a weaker one too.
        has_collapsed = any((attempt["accuracy_lost"] or 0) > COLLAPSE_ACCURACY_DROP for attempt in attempts)
        if (has_collapsed and config.keep_fraction < 1) or (attempts and allowance < min_allowance):
            continue
        mask = saliency_mask if config.replaces_salient_weights else None
        model, is_first = shrink_and_perturb(job.model, untrained, config.keep_fraction, mask), not attempts
        attempts.append({"keep": config.keep_fraction, "rate": config.rate, "accuracy_lost": None})
        try:
            if job.budget is None:
                estimate = train_until_restored(job, model, config.rate)
            else:
                train_within_budget(job, model, config.rate, allowance)
                estimate = job.guard.rebalance(model)
        except DivergedError:
            continue
        # Under a budget, whatever follows the first or the last affordable attempt forgets far less, so sampling
        # error alone must not reject either.
        is_lenient = job.budget is not None and (is_first or job.allowance - evaluation_cost < min_allowance)
        attempts[-1]["accuracy_lost"] = drop = estimate.lower_bound if is_lenient else estimate.upper_bound
        if estimate.damaged_classes:
            attempts[-1]["damaged_classes"] = estimate.damaged_classes
        elif drop <= job.guard.max_damage:
            notes = () if is_first else (_format_fallback_note(job, attempts, "a weaker setting, which forgets less"),)
            return Outcome(model, {"attempts": attempts}, notes)
    if all(attempt["accuracy_lost"] is None for attempt in attempts):
        raise DivergedError("Training diverged at every learning rate. No model was kept. Check the records for NaN.")
    return Outcome(job.model, {"attempts": attempts}, (_format_fallback_note(job, attempts, "the original model"),))


def _format_fallback_note(job: Job, attempts: list[dict[str, Any]], fallback: str) -> str:
    drop = attempts[0]["accuracy_lost"]
    failure = "diverged" if drop is None else f"cost {100 * drop:.1f} points of accuracy"
    if drop is not None and drop <= job.guard.max_damage:
        failure = f"cost too much recall in class {format_values(attempts[0]['damaged_classes'])}"
    base_advice = "" if job.origin.base else ", or pass `base` if the model was pretrained"
    return (
        f"The full reset {failure}, and `max_damage` allows {100 * job.guard.max_damage:g} points, so the method "
        f"backed off to {fallback}. To forget more, raise `budget` or `max_damage`{base_advice}."
    )


@torch.no_grad()
def shrink_and_perturb(
    original: Classifier, untrained: Classifier, keep_fraction: float, mask: dict[str, Tensor] | None
) -> Classifier:
    """Return a copy of `original` that is interpolated toward `untrained`, and equals it where `mask` is set."""
    model, targets = original.trainable_copy(), untrained.trainable()
    for name, weight in model.trainable().items():
        weight.lerp_(targets[name], 1 - keep_fraction)
        if mask is not None:
            weight.copy_(torch.where(mask[name], targets[name], weight))
    return replace(model, was_reset=keep_fraction < 1)


def compute_saliency_mask(job: Job) -> dict[str, Tensor]:
    model = job.model.trainable_copy()
    retain_sample_size = min(RETAIN_SAMPLE_FRACTION * len(job.retained), SENSITIVITY_BUDGET_FRACTION * job.allowance)
    forget_sample_size = min(MAX_SENSITIVITY_EPOCHS * len(job.forgotten), retain_sample_size)
    forget = _estimate_sensitivity(job, model, job.forgotten, max(1, int(forget_sample_size)))
    retain = _estimate_sensitivity(job, model, job.retained, max(1, int(retain_sample_size)))
    threshold = min(0.5, 3 * len(job.forgotten) / len(job.retained))
    totals = {name: forget[name] + retain[name] for name in forget}
    # Training never overwrites a tensor that the logits do not depend on, such as an unused head, so it is fully reset.
    return {name: (forget[name] > threshold * total) | ~total.any() for name, total in totals.items()}


def _estimate_sensitivity(job: Job, model: Classifier, indices: RecordIndices, sample_size: int) -> dict[str, Tensor]:
    epoch_count, batch_size = max(1, sample_size // len(indices)), job.trainer.batch_size
    epochs = [repeat_single_index(np.random.permutation(indices)[:sample_size]) for _ in range(epoch_count)]
    batches = (batch for epoch in epochs for batch in np.array_split(epoch, math.ceil(len(epoch) / batch_size)))
    totals = accumulate_gradients(job, model, batches, _sum_signed_margins, torch.square)
    return {name: total * (len(indices) / sum(map(len, epochs))) for name, total in totals.items()}


def _sum_signed_margins(model: Classifier, batch: Batch) -> Tensor:
    """Random signs cancel the cross terms of the squared gradient in expectation, so one backward pass is enough."""
    margins = compute_margins(model.logits(batch.inputs), batch.labels)  # [batch]
    if not margins.requires_grad:  # in eval mode the logits come from a frozen copy, such as an EMA teacher
        margins = margins + 0 * next(iter(model.trainable().values())).sum()
    return margins @ move_to_device(torch.randint(2, margins.shape) * 2 - 1, margins.device, margins.dtype)
