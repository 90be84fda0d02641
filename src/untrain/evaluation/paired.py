"""Compare two models' predictions on the same rows, with paired confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from untrain.evaluation.metrics import iterate_groups
from untrain.evaluation.predictions import Predictions
from untrain.evaluation.slices import SIGNIFICANCE_LEVEL, SliceFinder
from untrain.results import Change, Estimate
from untrain.results.evaluation import ClassChange, SliceChange
from untrain.stats.intervals import Z_95, compute_mcnemar_p_value, estimate_proportion, estimate_proportion_difference
from untrain.tables.names import Indices, Mask


def _estimate_paired_change(before: Estimate, after: Estimate, shared_count: int, correct: Sequence[int]) -> Change:
    """`correct` counts the shared rows that are correct before, after, and in both runs."""
    rate_before, rate_after = before.value or 0.0, after.value or 0.0
    correct_before, correct_after, correct_both = correct
    cross_product = correct_both - rate_after * correct_before - rate_before * correct_after
    co_deviation = cross_product + shared_count * rate_before * rate_after
    return Change(before, after, estimate_proportion_difference(before, after, shared_count, co_deviation))


def _estimate_proportion_change(n: int, correct: Sequence[int]) -> Change:
    return _estimate_paired_change(estimate_proportion(correct[0], n), estimate_proportion(correct[1], n), n, correct)


def is_significant_drop(change: Estimate, max_drop: float, slice_count: int) -> bool:
    """Return whether the drop exceeds `max_drop` at 95% confidence, Bonferroni-corrected for `slice_count` tests."""
    assert change.value is not None
    assert change.high is not None
    z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / slice_count)
    return change.value + (change.high - change.value) * z / Z_95 < -max_drop


@dataclass(frozen=True)
class PairedPredictions:
    """Both runs have the same classes and labels, and every row has a label."""

    before: Predictions
    after: Predictions

    @property
    def is_broken(self) -> Mask:
        return self.after.is_wrong & ~self.before.is_wrong

    @property
    def is_fixed(self) -> Mask:
        return self.before.is_wrong & ~self.after.is_wrong

    def compare_accuracy(self, rows: Indices | Mask | slice = slice(None)) -> Change:
        before, after = ~self.before.is_wrong[rows], ~self.after.is_wrong[rows]
        return _estimate_proportion_change(len(before), [int(mask.sum()) for mask in (before, after, before & after)])

    def has_accuracy_drop(self, max_drop: float) -> bool:
        return bool(self.is_broken.sum() - self.is_fixed.sum() > (max_drop + 1e-12) * len(self.before))

    def compare_classes(self) -> dict[str, ClassChange]:
        classes, y_true, old, new = self.before.classes, self.before.y_true, self.before.y_pred, self.after.y_pred
        true_positives = old[old == y_true], new[new == y_true], new[(old == y_true) & (old == new)]
        subsets = (y_true, old, new, old[old == new], *true_positives)
        counts = [np.bincount(codes, minlength=len(classes)).tolist() for codes in subsets]
        changes = {}
        for name, support, old_count, new_count, shared_count, *correct in zip(classes, *counts, strict=True):
            before, after = estimate_proportion(correct[0], old_count), estimate_proportion(correct[1], new_count)
            precision = _estimate_paired_change(before, after, shared_count, [correct[2]] * 3)
            changes[name] = ClassChange(precision, _estimate_proportion_change(support, correct), support)
        return changes

    def compare_slices(
        self, by: pd.DataFrame | None, finder: SliceFinder | None, max_drop: float | None, notes: list[str]
    ) -> list[SliceChange]:
        """Compare the groups of `by`, and the discovered slices with significantly more broken than fixed rows."""
        groups = [] if by is None else list(iterate_groups(by, notes))
        entries = [(group.name, False, len(group.rows), self.compare_accuracy(group.rows)) for group in groups]
        if finder:
            slices, is_held_out = finder.find_confirmed_slices(self.is_broken, self.before.is_labeled)
            for candidate in slices:
                rows = candidate.rows & is_held_out
                broken, fixed = int(self.is_broken[rows].sum()), int(self.is_fixed[rows].sum())
                is_group = any(np.array_equal(np.flatnonzero(candidate.rows), group.rows) for group in groups)
                level = 2 * SIGNIFICANCE_LEVEL / len(slices)  # one-sided
                if broken > fixed and compute_mcnemar_p_value(broken, fixed) < level and not is_group:
                    entries.append((candidate.description, True, candidate.size, self.compare_accuracy(rows)))
        changes = []
        for name, is_discovered, size, accuracy in entries:
            is_damaged = max_drop is not None and is_significant_drop(accuracy.change, max_drop, len(entries))
            changes.append(SliceChange(name, is_discovered, size, accuracy, is_damaged))
        return sorted(changes, key=lambda entry: entry.accuracy.change.high or 0)
