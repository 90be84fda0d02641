"""The rank of each record's membership score among control records that the model was not trained on.

Without reference models, a record's controls are the holdout records of its class. With them, they are the holdout
records of equal difficulty: those whose mean margin in the reference models, under the record's label, is nearest to
its own. A mislabelled record is then compared with other mislabelled ones, and can be an outlier in either direction,
whereas among the clean records of its class it would rank last under any model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import RecordIndices
from untrain.models.classifier import compute_margins
from untrain.stats.intervals import Floats, count_below

CONTROL_QUANTILES = (0.025, 0.975)
QUANTILE_LEVELS = np.linspace(0, 1, 257)
WINDOW_FRACTION = 0.1  # of the holdout set
WINDOW_SIZE_RANGE = (40, 500)
BLOCK_SIZE = 256


@dataclass(frozen=True)
class SplitLogits:
    """One model's logits on the forget set and the holdout set."""

    forget: Tensor  # [records, classes]
    holdout: Tensor  # [holdout, classes]


def compute_label_margins(logits: Tensor, labels: Tensor) -> Floats:
    """Return the margin of each row of `logits` under each of its `labels`: [rows, labels]."""
    predictions = logits.argmax(1)
    # At most log ½ unless the label is the argmax, so 1 − p is exact.
    log_p = logits.gather(1, labels) - logits.logsumexp(1, keepdim=True)
    top_margins = compute_margins(logits, predictions)[:, None]
    return (
        torch.where(predictions[:, None] == labels, top_margins, log_p - (-log_p.exp()).log1p())
        .float()
        .double()
        .numpy()
    )


@dataclass(frozen=True)
class MarginSignals:
    """One model's margins on the forget set, and on the holdout set under each forget label and under its own."""

    forget: Floats
    holdout_by_label: dict[int, Floats]
    holdout_margins: Floats
    logits: SplitLogits | None = None

    @cached_property
    def quantiles(self) -> Floats:
        """The quantiles of the holdout margins, under the true labels and equally many forget labels."""
        relabelled = np.random.default_rng(0).choice(
            np.concatenate(list(self.holdout_by_label.values())), len(self.holdout_margins)
        )
        sorted_margins = np.sort(np.concatenate([self.holdout_margins, relabelled]))  # for speed
        return np.asarray(np.quantile(sorted_margins, QUANTILE_LEVELS))

    @classmethod
    def from_logits(cls, logits: SplitLogits, labels: RecordIndices, holdout_labels: RecordIndices) -> "MarginSignals":
        holdout, distinct_labels = logits.holdout.double(), np.unique(labels)
        # Rounding to float32 makes equal rows tie.
        forget_margins = compute_margins(logits.forget.double(), torch.from_numpy(labels)).float().double().numpy()
        holdout_margins = compute_margins(holdout, torch.from_numpy(holdout_labels)).float().double().numpy()
        label_margins = compute_label_margins(holdout, torch.from_numpy(distinct_labels).expand(len(holdout), -1))
        by_label = {int(label): label_margins[:, index].copy() for index, label in enumerate(distinct_labels)}
        return cls(forget_margins, by_label, holdout_margins, logits)

    @classmethod
    def from_average(cls, models: list["MarginSignals"]) -> "MarginSignals":
        labels = models[0].holdout_by_label
        return cls(
            np.mean([model.forget for model in models], axis=0),
            {label: np.mean([model.holdout_by_label[label] for model in models], axis=0) for label in labels},
            np.mean([model.holdout_margins for model in models], axis=0),
        )


@dataclass(frozen=True)
class ControlRanks:
    """For each record: its number of controls, how many score below it, and their central 95% interval."""

    below_counts: Floats
    control_counts: Floats
    low: Floats
    high: Floats
    effective_control_count: float  # the number of independent, shared controls with the same variance

    @property
    def fractions_below(self) -> Floats:
        """The fraction of controls below each record. The mean is the AUC."""
        return self.below_counts / self.control_counts

    @property
    def ranks(self) -> Floats:
        """The same fractions with the record counted among its controls, so that none is 0 or 1."""
        return (self.below_counts + 0.5) / (self.control_counts + 1)


Ranker = Callable[[MarginSignals], ControlRanks]


def rank_among_controls(scores: Floats, controls: Floats) -> ControlRanks:
    """Rank `scores` among `controls` that all records share."""
    controls, ones = np.sort(controls), np.ones(len(scores))
    low, high = np.quantile(controls, CONTROL_QUANTILES)
    return ControlRanks(count_below(scores, controls), len(controls) * ones, low * ones, high * ones, len(controls))


def rank_within_class(signals: MarginSignals, labels: RecordIndices, holdout_labels: RecordIndices) -> ControlRanks:
    """Rank each record among the holdout records of its class. Every label must occur in `holdout_labels`."""
    below_counts, counts, bounds = np.zeros(len(labels)), np.zeros(len(labels)), np.zeros((len(labels), 2))
    squared_weights = 0.0
    for label, holdout in signals.holdout_by_label.items():
        rows, controls = labels == label, np.sort(holdout[holdout_labels == label])
        below_counts[rows], counts[rows] = count_below(signals.forget[rows], controls), len(controls)
        bounds[rows] = np.quantile(controls, CONTROL_QUANTILES)
        squared_weights += rows.mean() ** 2 / len(controls)
    return ControlRanks(below_counts, counts, bounds[:, 0], bounds[:, 1], 1 / squared_weights)


def rank_by_difficulty(signals: MarginSignals, labels: RecordIndices, difficulty: MarginSignals) -> ControlRanks:
    below_counts, bounds = np.zeros(len(labels)), np.zeros((len(labels), 2))
    holdout_size = len(next(iter(signals.holdout_by_label.values())))
    window = min(holdout_size, int(np.clip(WINDOW_FRACTION * holdout_size, *WINDOW_SIZE_RANGE)))
    squared_weights = 0.0
    for label, holdout in signals.holdout_by_label.items():
        order = difficulty.holdout_by_label[label].argsort()
        expected, observed = difficulty.holdout_by_label[label][order], holdout[order]
        records = np.flatnonzero(labels == label)
        use_counts = np.zeros(holdout_size)
        for rows in np.array_split(records, math.ceil(len(records) / BLOCK_SIZE)):
            starts = np.clip(expected.searchsorted(difficulty.forget[rows]) - window // 2, 0, holdout_size - window)
            neighbors = starts[:, None] + np.arange(window)  # [rows, window]
            use_counts += np.bincount(neighbors.ravel(), minlength=holdout_size)
            residuals = _compute_residuals(
                np.column_stack([difficulty.forget[rows], expected[neighbors]]),
                np.column_stack([signals.forget[rows], observed[neighbors]]),
            )
            targets, controls = residuals[:, :1], np.sort(residuals[:, 1:])
            below_counts[rows] = (controls < targets).sum(1) + (controls == targets).sum(1) / 2
            bounds[rows] = signals.forget[rows, None] - targets + np.quantile(controls, CONTROL_QUANTILES, axis=1).T
        squared_weights += float(np.square(use_counts / (window * len(labels))).sum())
    return ControlRanks(
        below_counts, np.full(len(labels), float(window)), bounds[:, 0], bounds[:, 1], 1 / squared_weights
    )


def create_difficulty_ranker(references: list[MarginSignals], labels: RecordIndices) -> Ranker:
    return partial(rank_by_difficulty, labels=labels, difficulty=MarginSignals.from_average(references))


def _compute_residuals(x: Floats, y: Floats) -> Floats:
    """Regress each row of `y` on `x`, so that a model's overall confidence is not a membership signal."""
    x, y = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    slopes = (x * y).sum(1, keepdims=True) / np.maximum(np.square(x).sum(1, keepdims=True), 1e-12)
    residuals: Floats = (y - slopes * x).round(6)  # rounding noise is a tie
    return residuals
