"""One kind of utility loss, and the rule by which it counts as damage."""

from collections.abc import Iterable
from dataclasses import dataclass

from untrain.results import Change
from untrain.stats.answer_loss import compute_relative_drop
from untrain.stats.differences import bootstrap_change
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.scorer import CausalLMScorer

ESCALATION_FACTOR = 4  # of the scored rows, if a loss is undecided

ModelPair = tuple[CausalLMScorer, CausalLMScorer]  # the original model, and the audited model


@dataclass(frozen=True)
class UtilityLoss:
    """The `size` of a loss, in the unit of its `limit`. `upper_bound` is its upper confidence limit, if it has one."""

    size: float
    limit: float
    finding: str
    is_significant: bool = True
    upper_bound: float = 0.0

    @property
    def exceeds_limit(self) -> bool:
        return self.size > self.limit + 1e-12

    @property
    def is_damage(self) -> bool:
        return self.exceeds_limit and self.is_significant

    @property
    def is_undecided(self) -> bool:
        return self.exceeds_limit and not self.is_significant

    @property
    def is_near_limit(self) -> bool:
        """Whether the loss is within its limit, but past half of it and with a confidence interval that includes it."""
        return not self.exceeds_limit and self.size > self.limit / 2 and self.upper_bound > self.limit


def needs_more_rows(losses: Iterable[UtilityLoss], *, is_exact: bool) -> bool:
    """Return whether a larger sample could change whether any of `losses` is damage."""
    return any(loss.is_undecided or (loss.is_near_limit and not is_exact) for loss in losses)


def get_levels(change: Change) -> tuple[float, float]:
    assert change.before.value is not None
    assert change.after.value is not None
    return change.before.value, change.after.value


def bootstrap_mean_change(before: Floats, after: Floats, seed: int) -> Change:
    return bootstrap_change(lambda means: means[..., 0], [(before[None], after[None])], seed)


def create_loss(change: Change, limit: float, subject: str, *, is_relative: bool, margin: float = 0.0) -> UtilityLoss:
    """Return the drop in `change`, which is significant if its lower confidence limit exceeds `margin`."""
    before, after = get_levels(change)
    scale = (before or 1.0) if is_relative else 1.0
    digits = 2 if before >= 0.1 else 3
    return UtilityLoss(
        size=compute_relative_drop(before, after) if is_relative else before - after,
        limit=limit,
        finding=f"{subject} fell from {before:.{digits}f} to {after:.{digits}f}.",
        is_significant=-(change.change.high or 0.0) / scale > margin,
        upper_bound=-(change.change.low or 0.0) / scale,
    )
