"""Classification metrics with 95% confidence intervals: overall, per class, per group and from probabilities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from untrain.errors import InputError
from untrain.evaluation.labels import find_class_indices
from untrain.evaluation.predictions import Predictions
from untrain.evaluation.probabilities import ClassScores
from untrain.evaluation.slice_search import compute_quantile_bins
from untrain.results import UNDEFINED, Estimate
from untrain.results.evaluation import (
    CalibrationBin,
    ClassMetrics,
    GroupMetrics,
    Metrics,
    OperatingPoint,
    ProbabilityMetrics,
    RankingMetrics,
    Rates,
    RecallThreshold,
)
from untrain.stats.confusion import ConfusionMatrix
from untrain.stats.intervals import (
    Z_95,
    complement_estimate,
    compute_binomial_pmf,
    compute_wilson_interval,
    count_below,
    estimate_auc,
    estimate_proportion,
    estimate_proportion_difference,
    estimate_proportions,
)
from untrain.tables.columns import describe_similar_names, encode_categories, get_sort_key, is_scalar_column
from untrain.tables.names import Indices, Mask, Matrix

CALIBRATION_BINS = 10
CURVE_QUANTILES = np.linspace(0, 1, 21) ** 2  # denser near 0
MAX_GROUPS, MAX_CROSSED_GROUPS, MAX_GROUP_COLUMNS = 5000, 500, 6
MAX_UNBINNED_VALUES = 100  # a numeric or date column with more distinct values is binned at GROUP_QUANTILES
GROUP_QUANTILES = np.arange(5) / 5
MAX_LISTED_CLASSES = 12  # with more classes, a group lists only those that occur in it
EMPTY_GROUP_NAME = "(empty)"


def _count_at_least(sorted_scores: Matrix, thresholds: Matrix) -> Indices:
    return len(sorted_scores) - sorted_scores.searchsorted(thresholds)


def _compute_operating_points(
    thresholds: Matrix, positives: Matrix, negatives: Matrix, offset: float
) -> list[OperatingPoint]:
    """`positives` and `negatives` are sorted scores."""
    true_positives, false_positives = _count_at_least(positives, thresholds), _count_at_least(negatives, thresholds)
    recalls = estimate_proportions(true_positives, np.full_like(true_positives, len(positives)))
    precisions = estimate_proportions(true_positives, true_positives + false_positives)
    fprs = estimate_proportions(false_positives, np.full_like(false_positives, len(negatives)))
    return list(map(OperatingPoint, (thresholds + offset).tolist(), recalls, precisions, fprs))


def _select_threshold(positives: Matrix, negatives: Matrix, offset: float, recall: float) -> RecallThreshold:
    n = len(positives)
    index = n - max(1, math.ceil(recall * n - 1e-9))
    point = _compute_operating_points(positives[[index]], positives, negatives, offset)[0]
    # The k-th lowest score misses the target recall only if fewer than k rows lie below the (1 − recall) quantile.
    k = int(compute_binomial_pmf(n, 1 - recall).cumsum().searchsorted(0.05, "right")) if recall < 1 else 0
    return RecallThreshold(**vars(point), wanted=recall, safe=float(positives[k - 1] + offset) if k else None)


def _estimate_roc_auc(positives: Matrix, negatives: Matrix) -> Estimate:
    """Use the placement values of the smaller sample, which dominates the variance."""
    if len(negatives) == 0:
        return UNDEFINED
    if len(positives) <= len(negatives):
        return estimate_auc(count_below(positives, negatives) / len(negatives), len(negatives))  # type: ignore[arg-type]
    return estimate_auc(1 - count_below(negatives, positives) / len(positives), len(positives))  # type: ignore[arg-type]


def compute_ranking_metrics(scores: Matrix, is_positive: Mask, offset: float, recall: float | None) -> RankingMetrics:
    """Return ROC AUC and average precision and, for a target `recall`, the threshold and the curve."""
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    if (n := len(positives)) == 0:
        return RankingMetrics(UNDEFINED, UNDEFINED, None, [])
    true_positives, false_positives = _count_at_least(positives, positives), _count_at_least(negatives, positives)
    precision = float(np.mean(true_positives / (true_positives + false_positives)))
    average_precision = Estimate(precision, *compute_wilson_interval(precision, n), n)  # Boyd, Eng and Page (2013)
    roc_auc = _estimate_roc_auc(positives, negatives)
    if recall is None:
        return RankingMetrics(roc_auc, average_precision, None, [])
    # Sample thresholds densely where recall or specificity approaches 1, since both curves bend there.
    thresholds = [positives[np.rint(q * (n - 1)).astype(int)] for q in (CURVE_QUANTILES, 1 - CURVE_QUANTILES[:5])]
    if len(negatives):
        thresholds.append(negatives[np.rint((1 - CURVE_QUANTILES[::2]) * (len(negatives) - 1)).astype(int)])
    curve = _compute_operating_points(np.unique(np.concatenate(thresholds))[::-1], positives, negatives, offset)
    return RankingMetrics(roc_auc, average_precision, _select_threshold(positives, negatives, offset, recall), curve)


def _approximate_gamma_quantile(mean: float, variance: float, z: float) -> float:
    """Wilson–Hilferty approximation, which avoids importing SciPy."""
    cube_root_variance = variance / (9 * mean**2) if mean else 0.0
    return mean * max(0.0, 1 - cube_root_variance + z * math.sqrt(cube_root_variance)) ** 3


def _estimate_log_loss(scores: ClassScores, label_columns: Indices) -> Estimate:
    """A few confident errors dominate the mean, so the upper limit adds one more (Fay and Feuer, 1997)."""
    losses, n = scores.compute_log_losses(label_columns), len(label_columns)
    sample = scores[:: max(1, n // 1000)]
    runner_up_losses = sample.compute_log_losses(sample.ranking_scores.argsort(1)[:, -2])
    mean, variance = float(losses.mean()), float(losses.var()) / n
    extra_loss = max(losses.max(), np.median(runner_up_losses)) / n
    high = _approximate_gamma_quantile(mean + extra_loss, variance + extra_loss**2, Z_95)
    low = _approximate_gamma_quantile(mean, variance + (mean / n) ** 2, -Z_95)
    return Estimate(mean, min(mean, low), float(high), n)


def _estimate_calibration(confidences: Matrix, outcomes: Mask) -> tuple[Estimate, list[CalibrationBin]]:
    """Return the expected calibration error and the bins of the reliability diagram."""
    bins = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1].searchsorted(confidences)
    counts, expected, observed = (np.bincount(bins, weights) for weights in (None, confidences, outcomes))
    counts, expected, observed, n = counts[counts > 0], expected[counts > 0], observed[counts > 0], len(confidences)
    error, smoothed_rates = float(abs(observed - expected).sum()) / n, (observed + 1) / (counts + 2)
    standard_errors = np.sqrt(counts * smoothed_rates * (1 - smoothed_rates)) / n
    half_width = Z_95 * float(np.linalg.norm(standard_errors))
    bias = math.sqrt(2 / math.pi) * float(standard_errors.sum())  # at most this, for absolute gaps under noise
    diagram = list(map(CalibrationBin, (expected / counts).tolist(), estimate_proportions(observed, counts)))
    return Estimate(error, max(0.0, error - bias - half_width), min(1.0, error + half_width), n), diagram


def compute_probability_metrics(scores: ClassScores, columns: Indices, recall: float | None) -> ProbabilityMetrics:
    """`columns` holds the column of each row's label."""
    classes, is_binary = scores.classes, len(scores.classes) == 2
    # A single input column is stored second. Otherwise the class that sorts last is the positive class.
    positive = 1 if any(scores.offsets) else classes.index(max(classes, key=get_sort_key))
    assessed = np.full_like(columns, positive) if is_binary else scores.ranking_scores.argmax(1)
    error, bins = _estimate_calibration(scores.probabilities[np.arange(len(assessed)), assessed], assessed == columns)
    rankings = {
        classes[i]: compute_ranking_metrics(scores.ranking_scores[:, i], columns == i, scores.offsets[i], recall)
        for i in (range(len(classes)) if recall is not None or is_binary else np.unique(columns).tolist())
    }
    positive_class = classes[positive] if is_binary else None
    return ProbabilityMetrics(_estimate_log_loss(scores, columns), error, bins, positive_class, rankings)


def _build_rates(precision: Estimate, recall: Estimate, f1: Estimate, specificity: Estimate) -> Rates:
    return Rates(precision, recall, f1, specificity, complement_estimate(specificity), complement_estimate(recall))


def compute_metrics(run: Predictions, target_recall: float | None = None) -> Metrics:
    """Every row of `run` must have a label. Curves and thresholds are computed only for a `target_recall`."""
    classes, matrix = run.classes, ConfusionMatrix.from_predictions(run.y_true, run.y_pred, len(run.classes))
    class_rates, (macro, weighted) = matrix.estimate_rates()
    true_positives, false_negatives, false_positives, _ = matrix.outcomes.tolist()
    accuracy, specificity = estimate_proportion(sum(true_positives), len(run)), UNDEFINED
    if len(classes) > 1:  # each row is a negative of all other classes, and an error is a false positive of one
        specificity = complement_estimate(complement_estimate(accuracy, 1 / (len(classes) - 1)))
    confusion: dict[str, dict[str, int]] = {}
    cells = zip(matrix.labels.tolist(), matrix.predictions.tolist(), matrix.counts.tolist(), strict=True)
    for label, prediction, count in cells:
        confusion.setdefault(classes[label], {})[classes[prediction]] = count
    probabilities = None
    if run.scores is not None:
        label_columns = find_class_indices(run.scores.classes, classes)[run.y_true]
        probabilities = compute_probability_metrics(run.scores, label_columns, target_recall)
    per_class = zip(classes, class_rates, true_positives, false_positives, false_negatives, strict=True)
    return Metrics(
        rows=len(run),
        accuracy=accuracy,
        balanced_accuracy=macro[1],
        classes={
            name: ClassMetrics(**vars(_build_rates(*rates)), support=tp + fn, false_positives=fp, false_negatives=fn)
            for name, rates, tp, fp, fn in per_class
        },
        averages={
            "macro": _build_rates(*macro),
            "weighted": _build_rates(weighted[0], accuracy, weighted[2], weighted[3]),
            "micro": _build_rates(accuracy, accuracy, accuracy, specificity),
        },
        confusion=confusion,
        probabilities=probabilities,
    )


@dataclass(frozen=True)
class RowGroup:
    by: dict[str, str]
    rows: Indices

    @property
    def name(self) -> str:
        return " and ".join(f"{column} = {value}" for column, value in self.by.items())


def _encode_group_column(column: "pd.Series[Any]") -> tuple[Indices, list[str]]:
    if not is_scalar_column(column):
        raise InputError(f"The `by` column {column.name!r} has several values in a row. Name a scalar column.")
    if column.nunique() > MAX_UNBINNED_VALUES and (bins := compute_quantile_bins(column, GROUP_QUANTILES)):
        codes, lows, highs = bins
        ranges = (low if low == high else f"{low} to {high}" for low, high in zip(lows, highs, strict=True))
        return codes, [*ranges, EMPTY_GROUP_NAME]
    codes, names = encode_categories(column)
    if len(names) > MAX_GROUPS:
        raise InputError(
            f"The `by` column {column.name!r} has {len(names):,} values, so its groups would be too small to measure. "
            f"Name a column with at most {MAX_GROUPS:,}, or leave this one to the slice search."
        )
    return codes, [name or EMPTY_GROUP_NAME for name in names]


def iterate_groups(by: pd.DataFrame, notes: list[str]) -> Iterator[RowGroup]:
    """Yield the groups of each column, then those of each crossing. Skipped crossings are appended to `notes`."""
    if by.shape[1] > MAX_GROUP_COLUMNS:
        raise InputError(f"`by` has {by.shape[1]} columns, which is too many to cross. Pass up to {MAX_GROUP_COLUMNS}.")
    codes, values = {}, {}
    for name in by.columns:
        codes[name], values[name] = _encode_group_column(by[name])
        notes += describe_similar_names(values[name], f"values of {name!r}")
    for crossed in (names for size in range(len(codes)) for names in combinations(codes, size + 1)):
        keys = np.zeros(len(by), np.intp)
        for name in crossed:
            keys = pd.factorize(keys * len(values[name]) + codes[name], sort=True)[0]
        sizes = np.bincount(keys)
        if len(crossed) > 1 and len(sizes) > MAX_CROSSED_GROUPS:
            notes.append(f"The crossing of {' and '.join(crossed)} has {len(sizes):,} groups, and was skipped.")
            continue
        for rows in np.split(keys.astype(np.uint16).argsort(kind="stable"), sizes.cumsum()[:-1]):
            yield RowGroup({name: values[name][codes[name][rows[0]]] for name in crossed}, rows)


def _drop_absent_classes(run: Predictions) -> Predictions:
    codes = np.unique(np.concatenate([run.y_true, run.y_pred]))
    classes = run.decode_classes(codes).tolist()
    return Predictions(codes.searchsorted(run.y_true), codes.searchsorted(run.y_pred), classes, run.scores)


def compute_group_metrics(run: Predictions, by: pd.DataFrame, notes: list[str]) -> list[GroupMetrics]:
    results, error_count = [], int(run.is_wrong.sum())
    for group in iterate_groups(by, notes):
        subset = run[group.rows]
        metrics = compute_metrics(subset if len(run.classes) <= MAX_LISTED_CLASSES else _drop_absent_classes(subset))
        other_count = len(run) - len(subset)
        other_accuracy = estimate_proportion(other_count - error_count + int(subset.is_wrong.sum()), other_count)
        gap = estimate_proportion_difference(other_accuracy, metrics.accuracy)
        results.append(GroupMetrics(**vars(metrics), name=group.name, by=group.by, gap=gap))
    return results
