"""Per-class and averaged rates of a confusion matrix with 95% confidence intervals, and a test for a drop in recall.

Each rate is a proportion, or for F1 a function of one: F1 = 2J / (1 + J), where J = TP / (TP + FP + FN). An average
takes the wider of two intervals. MOVER is valid for a few classes of any size; the jackknife is valid for many small
classes, and accounts for their bias and for errors that two classes share.

The recall test uses Tango's score statistic for a difference of paired proportions (Statistics in Medicine, 1998). Two
training runs differ in a class's recall r by more than sampling error, so the variance has a second term,
(run_noise · r(1 − r))², where `run_noise` is the standard deviation of the change in logit(r) between runs.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untrain.results import UNDEFINED, Estimate
from untrain.stats.intervals import Z_95, Floats, build_estimates, compute_proportion_limits

Counts = NDArray[np.int64]

# For precision, recall, F1 and specificity: which of (TP, FN, FP, TN) enter each sum.
NUMERATOR_CELLS = np.array([[1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
DENOMINATOR_CELLS = np.array([[1, 0, 1, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 1, 1]])
IS_F1 = np.array([[0], [0], [1], [0]])
TP, FN, FP, TN = range(4)


def _proportions_to_rates(proportions: Floats) -> Floats:
    return proportions * (1 + IS_F1) / (1 + IS_F1 * proportions)


def _compute_average_weights(outcomes: Counts) -> Floats:
    """[..., 4 outcomes, classes] to [..., macro and weighted, 4 rates, classes]. An undefined rate has no weight."""
    is_defined, support = DENOMINATOR_CELLS @ outcomes > 0, outcomes[..., [TP], :] + outcomes[..., [FN], :]
    return np.stack([is_defined, is_defined * support], -3).astype(float)


def _compute_proportions(outcomes: Counts) -> tuple[Floats, Counts]:
    trials = np.maximum(1, DENOMINATOR_CELLS @ outcomes)
    return NUMERATOR_CELLS @ outcomes / trials, trials


@dataclass(frozen=True)
class ConfusionMatrix:
    """A sparse confusion matrix: the label, prediction and count of each non-empty cell."""

    labels: NDArray[Any]
    predictions: NDArray[Any]
    counts: Counts
    class_count: int

    @classmethod
    def from_predictions(
        cls, y_true: NDArray[np.intp], y_pred: NDArray[np.intp], class_count: int
    ) -> "ConfusionMatrix":
        cells = y_true * class_count + y_pred
        if class_count**2 > 4 * len(cells):
            cells, counts = np.unique(cells, return_counts=True)
        else:
            dense = np.bincount(cells)
            cells, counts = np.flatnonzero(dense), dense[dense > 0]
        return cls(*np.divmod(cells, class_count), counts, class_count)

    @cached_property
    def outcomes(self) -> Counts:
        """[4, classes]: TP, FN, FP and TN."""
        is_correct = self.labels == self.predictions
        selections = ((self.labels, is_correct), (self.labels, ~is_correct), (self.predictions, ~is_correct))
        sums = [np.bincount(codes, self.counts * mask, self.class_count) for codes, mask in selections]
        counts = np.array(sums, np.int64)
        return np.vstack([counts, self.counts.sum() - counts.sum(0)])

    def _compute_jackknife_sums(self) -> tuple[Floats, Floats]:
        """Return the averages' sums and weights, each [2, 4, cells], leaving out one row of each cell."""
        reduced = np.maximum(0, self.outcomes - np.eye(4, dtype=np.int64)[:, :, None])  # [left out, 4, classes]
        weights = _compute_average_weights(reduced)
        rates = _proportions_to_rates(_compute_proportions(reduced)[0])
        terms = np.stack([weights * rates[:, None], weights], 1)  # [left out, 2, 2, 4, classes]
        # The row is a true negative for all classes but its label and its prediction.
        change, is_error = terms - terms[TN], self.labels != self.predictions
        error_change = change[FN][..., self.labels] + change[FP][..., self.predictions]
        sums, total = terms[TN].sum(-1, keepdims=True) + np.where(is_error, error_change, change[TP][..., self.labels])
        return sums, total

    def estimate_rates(self) -> tuple[list[list[Estimate]], list[list[Estimate]]]:
        """Return precision, recall, F1 and specificity for each class, and their macro and weighted averages."""
        outcomes, row_count = self.outcomes, int(self.counts.sum())
        proportions, trials = _compute_proportions(outcomes)
        limits = compute_proportion_limits(proportions, trials)
        value, low, high = map(_proportions_to_rates, (proportions, *limits))  # [4, classes]
        per_class = build_estimates(*(array.T.ravel() for array in (value, low, high, DENOMINATOR_CELLS @ outcomes)))
        weights = _compute_average_weights(outcomes)
        total = weights.sum(-1, keepdims=True)
        weights = weights / np.maximum(1, total)
        mean = (weights * value).sum(-1)  # [2, 4]
        below, above = (np.linalg.norm(weights * half_width, axis=-1) for half_width in (value - low, high - value))
        sums, remaining_weights = self._compute_jackknife_sums()
        shifts = np.where(remaining_weights > 0, sums / np.maximum(1, remaining_weights) - mean[..., None], 0)
        mean_shift = shifts @ self.counts / row_count
        variance = (shifts - mean_shift[..., None]) ** 2 @ self.counts * (row_count - 1) / row_count
        bias, half_width = (row_count - 1) * mean_shift, Z_95 * np.sqrt(variance)
        lower = mean - np.maximum(below, half_width + np.maximum(0, bias))
        upper = mean + np.maximum(above, half_width + np.maximum(0, -bias))
        arrays = (np.clip(array, 0, 1).ravel() for array in (mean, lower, upper))
        averages = build_estimates(*arrays, row_count * (total.ravel() > 0)) if row_count else [UNDEFINED] * 8
        return [per_class[start : start + 4] for start in range(0, len(per_class), 4)], [averages[:4], averages[4:]]


def find_significant_losses(
    labels: NDArray[np.int64],
    correct_before: NDArray[np.bool_],
    correct_after: NDArray[np.bool_],
    margins: Floats,
    run_noise: float | Floats,
    alpha: float,
) -> NDArray[np.bool_]:
    """Return, for each class, whether its recall fell by significantly more than its entry in `margins`.

    `alpha` is the one-sided error rate over all classes together.
    """
    class_count = len(margins)
    support = np.bincount(labels, minlength=class_count)
    row_count, margins = np.maximum(support, 1), np.clip(margins, 0, 1)
    lost, gained, retained = (
        np.bincount(labels[rows], minlength=class_count) / row_count
        for rows in (correct_before & ~correct_after, ~correct_before & correct_after, correct_before & correct_after)
    )
    # The maximum-likelihood fraction of gained rows, given that lost − gained equals the margin.
    linear_term = (2 - lost + gained) * margins - lost - gained
    null_gained = (np.sqrt(linear_term**2 + 8 * gained * margins * (1 - margins)) - linear_term) / 4
    mean_recall = retained + (lost + gained) / 2
    variance = (2 * null_gained + margins * (1 - margins)) / row_count
    variance += (run_noise * mean_recall * (1 - mean_recall)) ** 2
    critical_value = NormalDist().inv_cdf(1 - alpha / max(1, int(np.count_nonzero(support))))
    return np.asarray(lost - gained - margins > critical_value * np.sqrt(variance))
