"""Estimates of a candidate's loss of accuracy and per-class recall, for methods that select a candidate by them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import RecordIndices
from untrain.models.classifier import Classifier, Objective
from untrain.models.logit_cache import LogitCache
from untrain.training.class_balance import (
    ValidationSet,
    compute_prior_offsets,
    estimate_logit_offsets,
    find_underpredicted_classes,
    match_prediction_frequencies,
    round_to_prior_exponent,
    select_prior_shift,
    shift_output_bias,
)
from untrain.training.classifier import FORWARD_COST, ClassifierTrainer

MAX_ROWS = 10_000
BUDGET_FRACTION = 0.015  # for one evaluation, or up to twice that to reach PREFERRED_ROWS
PREFERRED_ROWS, MIN_ROWS = 300, 32
WEIGHTED_SAMPLE_FACTOR = 3  # a class-weighted model's accuracy is more sensitive to its thresholds
MAX_ERROR_ALLOWANCE = 0.02  # of accuracy, in the lower bound
MAX_REBALANCED_DROP = 0.1  # of accuracy; a candidate that loses more after rebalancing is undertrained
MAX_OFFSET_FROM_CRITERION = 0.75  # in logits; a larger one would override the user's loss
MAX_SHIFT_FROM_CRITERION = 1.5  # likewise after retraining, which keeps none of the original's balance
NEGLIGIBLE_OFFSET = 0.25  # in logits
MAX_REMOVED_FRACTION = 0.5  # above it, a loss in a class is reported, but causes no fallback
MIN_LONG_TAIL_CLASSES = 4  # with this many rare classes, only the larger sample reveals class weights
PROBE_ROWS = 4
RETRAINING_ROW_FRACTION, MIN_RETRAINING_ROWS = 0.2, 500  # of the training set, for each round's evaluation


@dataclass(frozen=True)
class DamageEstimate:
    """A candidate's utility loss.

    Attributes:
        accuracy_drop: The original model's accuracy minus the candidate's.
        standard_error: That of `accuracy_drop`. It is 0 if all rows were evaluated, except after retraining.
        damaged_classes: The classes that lost significantly more recall than `max_damage`.
        has_pending_offsets: Whether a correction of the class balance only takes effect in further training.
        weakened_classes: After retraining, the rare classes whose loss is significant, but may be due to the seed.
    """

    accuracy_drop: float
    standard_error: float
    damaged_classes: list[int]
    has_pending_offsets: bool = False
    weakened_classes: tuple[int, ...] = ()

    @property
    def lower_bound(self) -> float:
        return self.accuracy_drop - min(self.standard_error, MAX_ERROR_ALLOWANCE)

    @property
    def upper_bound(self) -> float:
        return self.accuracy_drop + self.standard_error

    def is_within(self, max_damage: float) -> bool:
        return self.upper_bound <= max_damage and not self.damaged_classes


@dataclass
class DamageGuard:
    """Compares candidates with `original` on a prefix of the stratified `validation`, and counts that work."""

    original: Classifier
    validation: ValidationSet
    max_damage: float
    trainer: ClassifierTrainer
    budget: float | None
    logit_cache: LogitCache | None = None
    _original_logits: Tensor = field(default_factory=lambda: torch.empty(0), init=False)

    def _select_rows(self, factor: int) -> ValidationSet:
        total = math.inf if self.budget is None else self.budget * len(self.trainer.records)
        count = BUDGET_FRACTION * total / FORWARD_COST
        return self.validation[: int(min(MAX_ROWS, max(MIN_ROWS, factor * count, min(2 * count, PREFERRED_ROWS))))]

    def _score(self, model: Classifier, rows: ValidationSet) -> Tensor:
        self.trainer.spent += FORWARD_COST * len(rows)
        return rows.score(model, cache=self.logit_cache)

    def _score_original(self, rows: ValidationSet) -> Tensor:
        if (cached_count := len(self._original_logits)) < len(rows):
            self._original_logits = torch.cat([self._original_logits, self._score(self.original, rows[cached_count:])])
        return self._original_logits[: len(rows)]

    @property
    def _can_afford_balancing(self) -> bool:
        """Whether the budget covers two training steps and the smallest evaluation of two models."""
        cost = 2 * (self.trainer.batch_size + FORWARD_COST * (MIN_ROWS + PROBE_ROWS))
        return self.budget is None or self.budget * len(self.trainer.records) >= cost

    def estimate_objective(self) -> Objective:
        """Return the loss that reproduces the original's class balance."""
        if not self._can_afford_balancing:
            return Objective()
        larger_rows = self._select_rows(WEIGHTED_SAMPLE_FACTOR)
        rows = larger_rows if self.validation.is_rare.sum() >= MIN_LONG_TAIL_CLASSES else self._select_rows(1)
        offsets = estimate_logit_offsets(rows, self._score_original(rows), self.max_damage)
        if offsets is not None and len(rows) < len(larger_rows):
            offsets = estimate_logit_offsets(larger_rows, self._score_original(larger_rows), self.max_damage)
        return Objective(offsets)

    @cached_property
    def _rows(self) -> ValidationSet:
        return self._select_rows(1 if self.trainer.objective.is_unweighted else WEIGHTED_SAMPLE_FACTOR)

    @property
    def needs_rebalancing(self) -> bool:
        """Whether training is likely enough to shift the class balance to justify an evaluation."""
        is_imbalanced = not self.trainer.objective.is_unweighted or bool(self.validation.is_rare.any())
        return is_imbalanced and self._can_afford_balancing

    def reserve_evaluation(self) -> float:
        """Score the original if necessary, and return the cost of evaluating one candidate, in training records."""
        self._score_original(self._rows)
        return FORWARD_COST * (len(self._rows) + PROBE_ROWS)

    @property
    def has_holdout(self) -> bool:
        return self.validation.records is not self.validation.train

    @cached_property
    def _retraining_rows(self) -> ValidationSet:
        factor = WEIGHTED_SAMPLE_FACTOR if self.validation.is_rare.any() else 1
        row_count = factor * max(MIN_RETRAINING_ROWS, int(RETRAINING_ROW_FRACTION * len(self.trainer.records)))
        return self._select_rows(factor)[:row_count]

    def estimate_prior_exponent(self) -> float:
        """Return the coarse exponent e for which the class weights frequency**-e give the original's class balance."""
        if not self.validation.is_rare.any():
            return 0.0
        rows = self._retraining_rows
        offsets = estimate_logit_offsets(rows, self._score_original(rows), self.max_damage)
        return 0.0 if offsets is None else round_to_prior_exponent(offsets, rows.retained_counts)

    def estimate_comparison_cost(self) -> float:
        """Return the cost of the next `score_retrained` and its comparison, in training records."""
        row_count = len(self._retraining_rows)
        return FORWARD_COST * (2 * PROBE_ROWS + row_count + max(0, row_count - len(self._original_logits)))

    def score_retrained(self, model: Classifier) -> Tensor:
        return self._score(model, self._retraining_rows)

    def compare_retrained(self, logits: Tensor, prior_shift: float = 0.0) -> DamageEstimate:
        """Return the utility loss for the `logits` of `score_retrained`, with the standard error for new records."""
        rows = self._retraining_rows
        logits = logits + compute_prior_offsets(rows.retained_counts, prior_shift)
        before, after = self._score_original(rows).argmax(1).numpy(), logits.argmax(1).numpy()
        is_eligible = rows.is_rare & (rows.removed_fractions < MAX_REMOVED_FRACTION)
        groups = rows.find_damaged_groups(before, after, self.max_damage, sensitive=True) if is_eligible.any() else []
        weakened_classes = tuple({label for group in groups for label in group if is_eligible[label]})
        return replace(self._compare(logits, rows, is_retrained=True), weakened_classes=weakened_classes)

    def fits_training_records(self, model: Classifier, indices: RecordIndices) -> bool:
        """Return whether `model` is as accurate on the training records `indices` as the original is on new ones."""
        rows, records = self._retraining_rows, self.trainer.records
        self.trainer.spent += FORWARD_COST * len(indices)
        accuracy = np.mean(model.predict_logits(records, indices).argmax(1).numpy() == records.labels[indices])
        return bool(accuracy >= rows.accuracy_weights @ (self._score_original(rows).argmax(1).numpy() == rows.labels))

    def select_prior_shift(self, logits: Tensor) -> float:
        """Return the coarse correction of the exponent that gives `logits` the original's class balance."""
        rows = self._retraining_rows
        shift = select_prior_shift(rows, self._score_original(rows), logits)
        if self.trainer.user_class_weighting is None:
            return shift
        # Overfitting weakens the user's weights of rare classes. Any other correction would override them.
        return (
            shift if 0 < compute_prior_offsets(rows.retained_counts, shift).max() <= MAX_SHIFT_FROM_CRITERION else 0.0
        )

    def _compare(self, logits: Tensor, rows: ValidationSet, *, is_retrained: bool = False) -> DamageEstimate:
        before, after = self._score_original(rows).argmax(1).numpy(), logits.argmax(1).numpy()
        weights = rows.accuracy_weights
        losses = (before == rows.labels).astype(float) - (after == rows.labels)
        drop = float(weights @ losses)
        sampled_fractions = rows.count_by_class(~rows.is_supplement) / np.maximum(1, rows.population_counts)
        corrections = 1 - sampled_fractions[rows.labels] * (not is_retrained)  # for a finite population
        # The last term counts one more changed row, so that a sample without changes keeps a positive error.
        variance = (corrections * weights**2) @ ((losses - drop) ** 2 + 1 / len(rows))
        groups = rows.find_damaged_groups(before, after, self.max_damage, is_retrained=is_retrained)
        damaged = {label for group in groups for label in group if rows.removed_fractions[label] < MAX_REMOVED_FRACTION}
        return DamageEstimate(drop, math.sqrt(variance), sorted(damaged))

    def rebalance(self, model: Classifier) -> DamageEstimate:
        """Restore the original's class balance where training shifted it.

        Args:
            model: A trained candidate, whose output bias is corrected in place. If it has no trainable bias, the
                correction goes into the loss of later training.

        Returns:
            The remaining utility loss.
        """
        rows, objective = self._rows, self.trainer.objective
        original, logits = self._score_original(rows), self._score(model, rows)
        estimate = self._compare(logits, rows)
        underpredicted = find_underpredicted_classes(rows, original, logits, self.max_damage)
        if objective.is_unweighted and not underpredicted.any():
            return estimate
        offsets = match_prediction_frequencies(rows, original, logits, underpredicted)
        if not offsets.any() or (objective.criterion is not None and offsets.max() > MAX_OFFSET_FROM_CRITERION):
            return estimate
        corrected = self._compare(logits + offsets, rows)
        is_worse = self._count_violations(corrected) > self._count_violations(estimate)
        if is_worse or corrected.accuracy_drop > MAX_REBALANCED_DROP:
            return estimate
        changes = ((logits + offsets).softmax(1) - logits.softmax(1)).abs().amax(1)
        probe = changes.argsort(descending=True)[:PROBE_ROWS].numpy()
        if shift_output_bias(model, offsets, logits[probe], lambda: self._score(model, rows[probe])):
            return corrected
        previous = 0 if objective.logit_offsets is None else objective.logit_offsets
        self.trainer.objective = Objective(previous + offsets, objective.criterion)
        return replace(estimate, has_pending_offsets=bool(offsets.max() > NEGLIGIBLE_OFFSET))

    def _count_violations(self, estimate: DamageEstimate) -> int:
        return (estimate.accuracy_drop > self.max_damage) + 2 * len(estimate.damaged_classes)
