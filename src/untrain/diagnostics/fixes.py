"""Transformations of a training set. Each is fitted on the training rows of a fold only, to prevent leakage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from untrain.diagnostics.issues import LabelQualityEstimator, detect_label_errors
from untrain.tables.names import Indices, Mask, Matrix

FixKind = Literal["scale", "drop", "outliers", "suspects", "relabel", "up-sample", "reweight", "shuffle"]
MAX_ROW_MULTIPLIER = 50


@dataclass(frozen=True)
class Fix:
    """`columns` indexes the matrix. Each of `row_masks` is upweighted to its target fraction of the training set."""

    name: str
    kind: FixKind
    columns: tuple[int, ...] = ()
    row_masks: tuple[Mask, ...] = field(default=(), compare=False)
    target_fractions: tuple[float, ...] = ()


@dataclass(frozen=True)
class RowIssues:
    is_outlier: Mask
    is_label_error: Mask
    suggested_labels: Indices

    @classmethod
    def from_data(cls, x: Matrix, y: Indices, class_count: int, seed: int) -> "RowIssues":
        diagnostics = LabelQualityEstimator(x, y, class_count, None, seed).train_diagnostics
        is_error = detect_label_errors(diagnostics, y)
        return cls(diagnostics.is_outlier, is_error, np.where(is_error, diagnostics.posterior.argmax(1), y))


@dataclass(frozen=True)
class TransformedData:
    """Training row indices, which may repeat, with their labels and weights; and the feature transformation."""

    rows: Indices
    labels: Indices
    weights: Matrix | None
    means: Matrix
    scales: Matrix
    column_mask: Mask

    def transform_features(self, x: Matrix) -> Matrix:
        return ((x - self.means) / self.scales)[:, self.column_mask]


@dataclass
class TrainingFold:
    """The training rows of one fold. Their issues are detected once, and only if a fix needs them."""

    x: Matrix
    y: Indices
    rows: Indices
    detect_issues: Callable[[Indices], RowIssues]

    @cached_property
    def issues(self) -> RowIssues:
        return self.detect_issues(self.rows)

    def _clean_rows(self, kinds: set[FixKind]) -> tuple[Indices, Indices]:
        mask = np.ones(len(self.rows), bool)
        mask &= ~self.issues.is_outlier if "outliers" in kinds else True
        mask &= ~self.issues.is_label_error if "suspects" in kinds else True
        return self.rows[mask], (self.issues.suggested_labels if "relabel" in kinds else self.y[self.rows])[mask]

    def apply_fixes(self, fixes: Sequence[Fix], seed: int) -> TransformedData:
        width, rng = self.x.shape[1], np.random.default_rng(seed)
        rows, labels = self._clean_rows(kinds := {fix.kind for fix in fixes})
        means, scales, column_mask = np.zeros(width), np.ones(width), np.ones(width, bool)
        factors = {"up-sample": np.ones(len(rows)), "reweight": np.ones(len(rows))}
        for fix in fixes:
            columns = list(fix.columns)
            if fix.kind == "scale":
                values = self.x[rows][:, columns]
                means[columns], scales[columns] = values.mean(0), np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
            column_mask[columns] &= fix.kind != "drop"
            for mask, fraction in zip(fix.row_masks, fix.target_fractions, strict=True):
                multiplier = np.clip(fraction * len(rows) / max(1, int(mask[rows].sum())), 1, MAX_ROW_MULTIPLIER)
                factors[fix.kind] = np.maximum(factors[fix.kind], np.where(mask[rows], multiplier, 1))
        indices = np.repeat(np.arange(len(rows)), (factors["up-sample"] + rng.random(len(rows))).astype(int))
        indices = rng.permutation(indices) if kinds & {"up-sample", "shuffle"} else indices
        weights = factors["reweight"][indices] if "reweight" in kinds else None
        return TransformedData(rows[indices], labels[indices], weights, means, scales, column_mask)
