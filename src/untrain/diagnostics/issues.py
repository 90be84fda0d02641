"""Detect label errors, outliers, duplicates and confusable classes in a training set, and explain prediction errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from untrain.diagnostics.label_noise import (
    LabelNoiseModel,
    Projection,
    find_nearest_neighbors,
    fit_boosted_trees,
    fit_kernel_ridge,
    fit_noise_model,
)
from untrain.errors import InputError
from untrain.evaluation.predictions import Predictions
from untrain.results.valuation import ConfusedClassPair, ErrorExplanation, ErrorReason, LabelError
from untrain.stats.intervals import count_below, estimate_auc
from untrain.tables.duplicates import compute_duplicate_group_ids
from untrain.tables.names import Indices, Mask, Matrix

MAX_CLASSES, MAX_PROBABILITY_CELLS = 2000, 200_000_000
VOTING_NEIGHBORS, OUTLIER_NEIGHBORS, EXPLANATION_NEIGHBORS, BENEFIT_NEIGHBORS = 20, 10, 3, 5
LANDMARK_COUNTS = 1500, 800  # Nyström landmarks without, and with, the user's probabilities
OUTLIER_Z_SCORE, MIN_OUTLIER_DISTANCE_RATIO = 4.5, 1.3
MAX_DUPLICATE_DISTANCE_RATIO = 0.2  # of the median nearest-neighbor distance
MAX_MIXED_PURITY, MIN_MEDIAN_PURITY = 0.45, 0.7  # purity is the majority label's fraction of a row's neighbor votes
MIN_MIXED_NEIGHBOR_FRACTION = 0.75
MIN_COHEN_KAPPA = 0.25
RARE_CLASS_RATIO = 5  # the largest class has at least this many times as many rows
MAX_MIXED_PAIR_AUC, MIN_PAIR_VS_REST_AUC, MIN_MIXED_CLASS_ROWS = 0.75, 0.75, 20

REMEDIES: dict[ErrorReason, str] = {
    "wrong-label": "Correct its label.",
    "no-class": "Add an 'other' class for rows like it, or leave them out.",
    "outlier": "Collect training rows like it; or, if it will not occur in use, leave it out.",
    "weak-model": "Try a stronger model or better features. Up-weighting the row shows whether this one can learn it.",
    "conflict": "Settle which label such rows have, merge the classes, or add a feature that tells them apart.",
}
TRAINING_LABEL_REMEDY = "Correct the label of the first of these training rows, or forget that row."


def _compute_smoothed_log(probabilities: Matrix, floor: float) -> Matrix:
    return np.log(np.maximum(probabilities, 0) + floor).astype(np.float32)


@dataclass(frozen=True)
class RowDiagnostics:
    posterior: Matrix  # [rows, classes]: the distribution of the true class, given the features and the label
    class_probabilities: Matrix  # the same, given only the features
    neighbors: Indices  # training rows, nearest first; never the row itself
    distances: Matrix
    is_outlier: Mask
    is_in_mixed_region: Mask


class LabelQualityEstimator:
    """Equal rows are merged into one point, so that a duplicate cannot confirm a row's label or hide an outlier."""

    def __init__(self, x: Matrix, y: Indices, class_count: int, user_probabilities: Matrix | None, seed: int) -> None:
        if class_count > MAX_CLASSES or len(y) * class_count > MAX_PROBABILITY_CELLS:
            raise InputError(
                f"{len(y):,} rows × {class_count:,} classes need too much memory. The limits are {MAX_CLASSES:,} "
                f"classes and {MAX_PROBABILITY_CELLS:,} rows × classes. Run on subsets of similar classes."
            )
        self._x, self._y, self._class_count, self._user_probabilities = x, y, class_count, user_probabilities
        self._rng, self._projection = np.random.default_rng(seed), Projection.from_data(x)
        self._point_ids = compute_duplicate_group_ids(x)
        self._first_rows = np.unique(self._point_ids, return_index=True)[1]
        self._points = self._projection(x)[self._first_rows]
        self._label_counts = np.zeros((len(self._points), class_count), np.float32)
        np.add.at(self._label_counts, (self._point_ids, y), 1)
        self._label_fractions = self._label_counts / self._label_counts.sum(1, keepdims=True)
        self._neighbors, self._distances = find_nearest_neighbors(self._points, VOTING_NEIGHBORS)
        landmark_count = LANDMARK_COUNTS[user_probabilities is not None]
        self._kernel = fit_kernel_ridge(self._points, self._label_fractions, landmark_count, self._rng)
        self._trees = fit_boosted_trees(x[self._first_rows], self._label_fractions.argmax(1), class_count, self._rng)

    def _compute_votes(self, neighbors: Indices) -> Any:
        weights = 1 / np.sqrt(np.arange(1, neighbors.shape[1] + 1))
        weights /= weights.sum()
        return sum(weight * self._label_fractions[points] for weight, points in zip(weights, neighbors.T, strict=True))

    def _stack_evidence(self, neighbors: Indices, kernel_scores: Matrix, tree_scores: Matrix | None) -> Matrix:
        votes = self._compute_votes(neighbors)
        sources = [_compute_smoothed_log(votes, 0.02), 5 * kernel_scores, _compute_smoothed_log(kernel_scores, 0.02)]
        if tree_scores is not None:
            sources.append(_compute_smoothed_log(tree_scores, 0.01))
        return np.array(sources, np.float32)

    @cached_property
    def _train_evidence(self) -> Matrix:
        tree_scores = self._trees.scores if self._trees else None
        evidence = self._stack_evidence(self._neighbors, self._kernel.scores, tree_scores)
        duplicate_labels = self._label_counts[self._point_ids] - np.eye(self._class_count, dtype=np.float32)[self._y]
        return np.concatenate([evidence[:, self._point_ids], np.log1p(duplicate_labels)[None]])

    @cached_property
    def _noise_model(self) -> LabelNoiseModel:
        return fit_noise_model(self._train_evidence, self._y, self._rng)

    def _detect_outliers(self, distances: Matrix, labels: Indices) -> Mask:
        """Compare the log k-NN distance with both the overall and the class median. Classes of 2 rows are exempt."""
        point_scores, scores = (np.log(d[:, :OUTLIER_NEIGHBORS].mean(1) + 1e-30) for d in (self._distances, distances))
        train_scores = point_scores[self._point_ids]
        medians = pd.Series(train_scores).groupby(self._y).median().reindex(range(self._class_count)).to_numpy()
        robust_std = 1.4826 * np.median(abs(train_scores - medians[self._y]))
        excess = scores - np.fmax(medians[labels], np.median(point_scores))
        has_class_median = np.bincount(self._y, minlength=self._class_count)[labels] > 2
        return (excess > max(OUTLIER_Z_SCORE * robust_std, np.log(MIN_OUTLIER_DISTANCE_RATIO))) & has_class_median

    def _detect_mixed_regions(self, neighbors: Indices) -> Mask:
        """Mark rows surrounded by labels of many classes, in otherwise pure data. A class boundary is too thin."""
        votes = np.sort(self._compute_votes(self._neighbors))
        if self._class_count < 3 or np.median(votes[:, -1]) < MIN_MEDIAN_PURITY:
            return np.zeros(len(neighbors), bool)
        is_mixed = (votes[:, -1] < MAX_MIXED_PURITY + 0.5 / self._class_count) & (votes[:, -2:].sum(1) < 0.9)
        return is_mixed[neighbors].mean(1) >= MIN_MIXED_NEIGHBOR_FRACTION

    def _select_rows(self, points: Indices, labels: Indices) -> Indices:
        """Map points to training rows. Among duplicates, prefer a row whose label differs from `labels`."""
        order, ends = np.lexsort((self._y, self._point_ids)), np.bincount(self._point_ids).cumsum()
        lowest, highest = order[np.append(0, ends[:-1])][points], order[ends - 1][points]
        return np.where(self._y[lowest] != labels[:, None], lowest, highest)

    @cached_property
    def has_predictive_features(self) -> bool:
        """If the features do not predict the labels, the noise rate is not identifiable."""
        from sklearn.metrics import cohen_kappa_score

        user_predictions = [] if self._user_probabilities is None else [self._user_probabilities.argmax(1)]
        return any(cohen_kappa_score(y, self._y) > MIN_COHEN_KAPPA for y in (self._predictions, *user_predictions))

    def _compute_posterior(self, model: LabelNoiseModel, evidence: Matrix, y: Indices) -> Matrix:
        return model.compute_posterior(evidence, y) if self.has_predictive_features else np.eye(self._class_count)[y]

    @cached_property
    def train_diagnostics(self) -> RowDiagnostics:
        evidence, ids = self._train_evidence, self._point_ids
        if self._user_probabilities is None:
            model = self._noise_model
        else:
            user_evidence = [_compute_smoothed_log(self._user_probabilities, floor) for floor in (1e-4, 0.02)]
            evidence = np.concatenate([evidence, user_evidence])
            model = fit_noise_model(evidence, self._y, self._rng)
        neighbors, distances = self._neighbors[ids], self._distances[ids]
        # A duplicate with another label becomes the row's nearest neighbor, at distance 0.
        has_conflict = (np.count_nonzero(self._label_counts, axis=1) > 1)[ids, None]
        neighbors = np.where(has_conflict, np.column_stack([ids, neighbors[:, :-1]]), neighbors)
        return RowDiagnostics(
            posterior=self._compute_posterior(model, evidence, self._y),
            class_probabilities=model.compute_class_probabilities(evidence),
            neighbors=self._select_rows(neighbors, self._y),
            distances=np.where(has_conflict, np.pad(distances[:, :-1], ((0, 0), (1, 0))), distances),
            is_outlier=self._detect_outliers(distances, self._y),
            is_in_mixed_region=self._detect_mixed_regions(self._neighbors)[ids],
        )

    def diagnose_rows(self, x: Matrix, labels: Indices) -> RowDiagnostics:
        points = self._projection(x)
        neighbors, distances = find_nearest_neighbors(self._points, VOTING_NEIGHBORS, points)
        tree_scores = self._trees.predict(x) if self._trees else None
        evidence = self._stack_evidence(neighbors, self._kernel.predict(points), tree_scores)
        duplicate_labels = self._label_counts[neighbors[:, 0]] * (distances[:, :1] == 0)
        evidence = np.concatenate([evidence, np.log1p(duplicate_labels)[None]])
        return RowDiagnostics(
            posterior=self._compute_posterior(self._noise_model, evidence, labels),
            class_probabilities=self._noise_model.compute_class_probabilities(evidence),
            neighbors=self._select_rows(neighbors, labels),
            distances=distances,
            is_outlier=self._detect_outliers(distances, labels),
            is_in_mixed_region=self._detect_mixed_regions(neighbors),
        )

    @cached_property
    def _predictions(self) -> Indices:
        return np.mean([model.scores for model in (self._kernel, self._trees) if model], 0).argmax(1)[self._point_ids]

    @property
    def out_of_fold_accuracy(self) -> float:
        return float(np.mean(self._predictions == self._y))

    @property
    def plot_coordinates(self) -> Matrix:
        coordinates = Projection.from_data(self._points, 2)(self._points)
        return np.pad(coordinates, ((0, 0), (0, 2 - coordinates.shape[1])))[self._point_ids]

    @cached_property
    def duplicate_radius(self) -> float:
        """The near-duplicate distance: so small that independent rows rarely reach it at this intrinsic dimension."""
        if self._distances.shape[1] < 2:
            return 0.0
        first, last = np.maximum(self._distances[:, [0, -1]].T, 1e-30)
        dimension = np.log(self._distances.shape[1] / np.log(2)) / max(1e-3, float(np.median(np.log(last / first))))
        return float(np.median(first)) * min(MAX_DUPLICATE_DISTANCE_RATIO, (0.1 / len(first)) ** (1 / dimension))

    @cached_property
    def duplicate_group_ids(self) -> Indices:
        points, ranks = np.nonzero(self._distances <= self.duplicate_radius)
        others = self._neighbors[points, ranks]
        # Verify in the original space, since the projection may have dropped what distinguishes two rows.
        differences = self._x[self._first_rows[points]] - self._x[self._first_rows[others]]
        is_close = np.linalg.norm(differences, axis=1) <= 3 * self.duplicate_radius
        edges = coo_array((np.ones(is_close.sum()), (points[is_close], others[is_close])), (len(self._points),) * 2)
        return connected_components(edges, directed=False)[1][self._point_ids]


def detect_label_errors(diagnostics: RowDiagnostics, y: Indices) -> Mask:
    """Mark labels with a posterior below 0.5. Outliers and classes of at most 2 rows cannot be assessed."""
    return (diagnostics.posterior[np.arange(len(y)), y] < 0.5) & (np.bincount(y)[y] > 2) & ~diagnostics.is_outlier


def rank_label_errors(diagnostics: RowDiagnostics, y: Indices, classes: list[str]) -> list[LabelError]:
    """Sort by the expected number of k-NN predictions that correcting each label would fix."""
    rows, posterior = np.flatnonzero(detect_label_errors(diagnostics, y)), diagnostics.posterior
    p_wrong = 1 - posterior[np.arange(len(y)), y]
    suggested = np.where(np.eye(len(classes), dtype=bool)[y], -1, posterior).argmax(1)
    neighbors = diagnostics.neighbors[:, :BENEFIT_NEIGHBORS]
    votes = softmax(sum(np.eye(len(classes), dtype=np.float32)[y[column]] for column in neighbors.T), axis=1)
    slopes = votes * (posterior - np.sum(votes * posterior, 1, keepdims=True))  # ∂ expected accuracy / ∂ class votes
    gains = np.take_along_axis(slopes, suggested[neighbors], 1) - np.take_along_axis(slopes, y[neighbors], 1)
    benefits = p_wrong * np.maximum(0, np.bincount(neighbors.ravel(), gains.ravel(), len(y)))
    return [
        LabelError(row, classes[y[row]], classes[suggested[row]], float(p_wrong[row]), float(benefits[row]))
        for row in rows[np.lexsort((-p_wrong[rows], -benefits[rows]))].tolist()
    ]


def group_rows(group_ids: Indices, is_included: Mask) -> list[list[int]]:
    """Return the included rows of each group, largest group first."""
    rows = np.flatnonzero(is_included)
    groups = (rows[indices].tolist() for indices in pd.Series(rows).groupby(group_ids[rows]).indices.values())
    return sorted(groups, key=lambda group: (-len(group), group))


def detect_label_conflicts(group_ids: Indices, y: Indices) -> Mask:
    return pd.Series(y).groupby(group_ids).transform("nunique").to_numpy() > 1


def find_rare_classes(y: Indices) -> Indices:
    counts = np.bincount(y)
    return np.flatnonzero((counts > 0) & (RARE_CLASS_RATIO * counts <= counts.max()))


def is_sorted_by_label(y: Indices) -> bool:
    """Runs test: return whether the label changes between rows far less often than in a random order."""
    changes, expected = np.count_nonzero(np.diff(y)), (len(y) - 1) * (1 - np.sum((np.bincount(y) / len(y)) ** 2))
    return bool(changes < min(expected / 2, expected - 3 * np.sqrt(expected)))


def find_mixed_class_pairs(probabilities: Matrix, y: Indices, classes: list[str]) -> list[ConfusedClassPair]:
    """Return the pairs of classes that the features separate from the other classes, but not from each other."""
    counts, pairs = np.bincount(y, minlength=len(classes)), []
    confusion = np.eye(len(classes), dtype=np.float32)[y].T @ probabilities / np.maximum(1, counts)[:, None]
    for a, b in combinations(np.flatnonzero(counts >= MIN_MIXED_CLASS_ROWS).tolist(), 2):
        if confusion[a, b] + confusion[b, a] < 0.2 * (confusion[a, a] + confusion[b, b]):
            continue
        log_odds = np.log(probabilities[:, a] + 1e-30) - np.log(probabilities[:, b] + 1e-30)
        auc = estimate_auc(count_below(log_odds[y == a], np.sort(log_odds[y == b])) / counts[b], int(counts[b]))
        p_pair, in_pair = probabilities[:, [a, b]].sum(1, dtype=np.float64), np.isin(y, (a, b))
        rest = np.sort(p_pair[~in_pair])
        rest_auc = count_below(p_pair[in_pair], rest).mean() / len(rest) if len(rest) else 1.0
        if auc.high is not None and auc.high < MAX_MIXED_PAIR_AUC and rest_auc > MIN_PAIR_VS_REST_AUC:
            pairs.append(ConfusedClassPair(classes[a], classes[b], auc))
    return pairs


def explain_errors(
    rows: RowDiagnostics, run: Predictions, train_y: Indices, is_train_label_error: Mask, duplicate_radius: float
) -> Iterator[ErrorExplanation]:
    """Yield the first reason that applies to each wrong prediction, or "weak-model" if none does."""
    for row in np.flatnonzero(run.is_wrong).tolist():
        neighbors, label, prediction = rows.neighbors[row, :EXPLANATION_NEIGHBORS], run.y_true[row], run.y_pred[row]
        is_suspect = is_train_label_error[neighbors]
        is_misleading = is_suspect & (train_y[neighbors] == prediction)
        is_duplicate = rows.distances[row, :EXPLANATION_NEIGHBORS] <= duplicate_radius
        conditions: dict[ErrorReason, bool] = {
            "conflict": bool(np.any(is_duplicate & (train_y[neighbors] != label) & ~is_suspect)),
            "outlier": bool(rows.is_outlier[row]),
            "no-class": bool(rows.is_in_mixed_region[row]),
            "wrong-label": bool(rows.posterior[row, label] < 0.5 or is_misleading.any()),
        }
        reason: ErrorReason = next((name for name, applies in conditions.items() if applies), "weak-model")
        remedy = REMEDIES[reason]
        if reason == "wrong-label" and rows.posterior[row, label] >= 0.5:  # the wrong label is a neighbor's
            neighbors, remedy = neighbors[np.argsort(~is_misleading, kind="stable")], TRAINING_LABEL_REMEDY
        yield ErrorExplanation(row, run.classes[label], run.classes[prediction], reason, neighbors.tolist(), remedy)
