"""The metrics of each kind of target, with paired 95% confidence intervals.

Each metric is a smooth function of means over rows. So it has an influence value for each row, whose mean is the
first-order error of the estimate (the delta method). The paired interval of a change uses the differences of those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untrain.results import Change, Estimate
from untrain.stats.intervals import Z_95, Floats, count_below

# From targets and predictions to the metric and its influence values, or None if it is undefined.
type Linearization = tuple[float, Floats]
type MetricFunction = Callable[[NDArray[Any], Floats], Linearization | None]


class TargetKind(Enum):
    CLASS = "one class for each row"
    REGRESSION = "one or more numbers for each row"
    MULTI_LABEL = "several binary labels for each row"


def _linearize_mean(values: NDArray[Any]) -> Linearization:
    return float(values.mean()), values - values.mean()


def _linearize_ratio(numerators: NDArray[Any], denominators: NDArray[Any]) -> Linearization | None:
    """Return the mean, over the columns with a positive denominator, of the ratio of the two sums."""
    scales = denominators.mean(0)
    if not (is_defined := scales > 0).any():
        return None
    numerators, denominators, scales = numerators[:, is_defined], denominators[:, is_defined], scales[is_defined]
    ratios = numerators.mean(0) / scales
    return float(ratios.mean()), ((numerators - ratios * denominators) / scales).mean(1)


def _compute_accuracy(labels: NDArray[Any], probabilities: Floats) -> Linearization:
    return _linearize_mean(probabilities.argmax(1) == labels)


def _compute_balanced_accuracy(labels: NDArray[Any], probabilities: Floats) -> Linearization:
    is_correct = probabilities.argmax(1) == labels
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(codes, is_correct) / counts
    return float(recalls.mean()), (is_correct - recalls[codes]) * len(labels) / (counts[codes] * len(counts))


def _compute_roc_auc(labels: NDArray[Any], probabilities: Floats) -> Linearization | None:
    """For two classes only. The influence values are DeLong's placements."""
    if len(classes := np.unique(labels)) != 2:
        return None
    is_positive, scores = labels == classes[1], probabilities[:, classes[1]]
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    placements = np.where(
        is_positive,
        count_below(scores, negatives) / len(negatives),
        1 - count_below(scores, positives) / len(positives),
    )
    auc = float(placements[is_positive].mean())
    return auc, (placements - auc) * len(labels) / np.where(is_positive, len(positives), len(negatives))


def _compute_r2(targets: NDArray[Any], predictions: Floats) -> Linearization | None:
    deviations = np.where(np.ptp(targets, axis=0) > 0, targets - targets.mean(0), 0.0)
    ratio = _linearize_ratio((predictions - targets) ** 2, deviations**2)
    return None if ratio is None else (1 - ratio[0], -ratio[1])


def _compute_rmse(targets: NDArray[Any], predictions: Floats) -> Linearization:
    mse, influence = _linearize_mean(((predictions - targets) ** 2).mean(1))
    return math.sqrt(mse), influence / (2 * math.sqrt(mse) or 1)


def _compute_mae(targets: NDArray[Any], predictions: Floats) -> Linearization:
    return _linearize_mean(np.abs(predictions - targets).mean(1))


def _compute_macro_f1(labels: NDArray[Any], probabilities: Floats) -> Linearization | None:
    return _linearize_ratio(2 * labels * (probabilities > 0.5), labels + (probabilities > 0.5))


def _compute_micro_f1(labels: NDArray[Any], probabilities: Floats) -> Linearization | None:
    numerators, denominators = 2 * labels * (probabilities > 0.5), labels + (probabilities > 0.5)
    return _linearize_ratio(numerators.sum(1, keepdims=True), denominators.sum(1, keepdims=True))


def _compute_label_accuracy(labels: NDArray[Any], probabilities: Floats) -> Linearization:
    return _linearize_mean(((probabilities > 0.5) == labels).mean(1))


def _to_estimate(value: float, influence: Floats, minimum: float, maximum: float) -> Estimate:
    if (row_count := len(influence)) < 2:
        return Estimate(value, None, None, row_count)
    half_width = Z_95 * float(influence.std(ddof=1)) / math.sqrt(row_count)
    return Estimate(value, max(minimum, value - half_width), min(maximum, value + half_width), row_count)


@dataclass(frozen=True)
class Metric:
    """A score is at most 1, which is best. Any other metric is an error, in the unit of the target."""

    name: str
    compute: MetricFunction
    is_score: bool = True
    minimum: float = 0.0

    def compare(self, targets: NDArray[Any], before: Floats, after: Floats) -> Change | None:
        first, second = self.compute(targets, before), self.compute(targets, after)
        if first is None or second is None:
            return None
        limits = self.minimum, 1.0 if self.is_score else math.inf
        change = _to_estimate(second[0] - first[0], second[1] - first[1], -math.inf, math.inf)
        return Change(_to_estimate(*first, *limits), _to_estimate(*second, *limits), change)


METRICS = {
    TargetKind.CLASS: (
        Metric("accuracy", _compute_accuracy),
        Metric("balanced accuracy", _compute_balanced_accuracy),
        Metric("ROC AUC", _compute_roc_auc),
    ),
    TargetKind.REGRESSION: (
        Metric("R²", _compute_r2, minimum=-math.inf),
        Metric("RMSE", _compute_rmse, is_score=False),
        Metric("MAE", _compute_mae, is_score=False),
    ),
    TargetKind.MULTI_LABEL: (
        Metric("micro F1", _compute_micro_f1),
        Metric("macro F1", _compute_macro_f1),
        Metric("label accuracy", _compute_label_accuracy),
    ),
}


def compute_squared_errors(target_kind: TargetKind, targets: NDArray[Any], predictions: Floats) -> Floats:
    """Return each row's loss. For classes it is the Brier score, which stays finite for a probability of 0."""
    if target_kind is TargetKind.CLASS:
        targets = targets[:, None] == np.arange(predictions.shape[1])
    errors: Floats = ((predictions - targets) ** 2).sum(1)
    return errors
