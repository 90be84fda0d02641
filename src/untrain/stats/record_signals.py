"""The calibrated membership signal of each record, and the noise in it.

A control model saw neither the forget set nor the holdout set. On the holdout set, a model's scores are regressed on
the control's. A record's signal is its score minus the score that this regression predicts for it, and the holdout
set's residuals show what signals occur by chance.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_CONTROL_COUNT, MIN_SCALE, estimate_tail_probability

type Groups = NDArray[np.int64]

LENGTH_VARIANCE_SHARE = 0.5  # of a typical row's variance: the part that is inversely proportional to its length
MAX_LEVERAGE = 0.9
DEFAULT_CORRELATION, MIN_CORRELATION, MAX_CORRELATION = 0.15, 0.05, 0.9  # between the residuals of one person's rows
ASSUMED_GROUP_SIZE = 20  # holdout rows per person, if the groups are unknown


@dataclass(frozen=True)
class RecordSignals:
    """One model's calibrated signals. A higher signal is more like that of a training record.

    Attributes:
        signals: Each forget record's signal, in the unit of the scores. NaN if the record was not scored.
        scales: The scale of each signal's noise, in the same unit.
        holdout: The signals of the holdout rows, each divided by its scale.
        other_nulls: More such samples of unseen records. The sample with the heaviest tail counts.
        correlation: The correlation between the forget records' noise, where the holdout rows are independent. By
            default, it is estimated from the holdout set.
    """

    signals: Floats
    scales: Floats
    holdout: Floats
    other_nulls: tuple[Floats, ...] = ()
    correlation: float | None = None

    def rescale(self, factor: float) -> "RecordSignals":
        """Return the same signals in another unit."""
        return replace(self, signals=factor * self.signals, scales=factor * self.scales)

    @property
    def z_scores(self) -> Floats:
        return self.signals / self.scales

    @property
    def null_std(self) -> float:
        """The standard deviation of `z_scores` for unseen records."""
        return max(MIN_SCALE, *(float(np.sqrt(np.square(null).mean())) for null in (self.holdout, *self.other_nulls)))

    def estimate_tail(self, z_scores: Floats, *, sign: int = 1, heavy_tail: bool = False) -> Floats:
        """Return the probability that `sign` times an unseen record's z-score reaches each of `z_scores`."""
        nulls = (self.holdout, *self.other_nulls)
        tails = [estimate_tail_probability(z_scores, sign * null, heavy_tail=heavy_tail) for null in nulls]
        return np.asarray(np.max(tails, axis=0))


def calibrate_scores(
    scores: tuple[Floats, Floats],
    control_scores: tuple[Floats, Floats] | None = None,
    lengths: tuple[Floats, Floats] | None = None,
) -> RecordSignals:
    """Return a model's calibrated signals. Each argument is a pair of arrays: the forget set's, then the holdout's.

    Args:
        scores: The model's score of each row. Higher means more like a training record, as for a mean log-likelihood.
            NaN marks a forget record that an attack does not score.
        control_scores: The same under the control model. Without one, the holdout set's mean is the prediction.
        lengths: The number of tokens that each score averages over. A shorter row has a noisier score.

    Raises:
        ValueError: If the holdout set has fewer than `MIN_CONTROL_COUNT` rows.
    """
    record_count, holdout_count = len(scores[0]), len(scores[1])
    if holdout_count < MIN_CONTROL_COUNT:
        raise ValueError(f"Calibration requires {MIN_CONTROL_COUNT} holdout rows, and `scores` has {holdout_count}.")
    values, holdout = np.concatenate(scores, dtype=float), slice(record_count, None)
    columns = [np.ones(len(values))]
    if control_scores is not None:
        columns.append(np.concatenate(control_scores, dtype=float) - np.mean(control_scores[1]))
    relative_stds = np.ones(len(values))
    if lengths is not None:
        inverse_lengths = 1 / np.maximum(np.concatenate(lengths, dtype=float), 1)
        relative_stds = np.sqrt(1 + LENGTH_VARIANCE_SHARE * (inverse_lengths / inverse_lengths[holdout].mean() - 1))

    design = np.column_stack(columns) / relative_stds[:, None]  # weighted least squares
    covariance = np.linalg.pinv(design[holdout].T @ design[holdout])
    coefficients = covariance @ design[holdout].T @ (values / relative_stds)[holdout]
    residuals = values / relative_stds - design @ coefficients
    leverages = np.einsum("ij,jk,ik->i", design, covariance, design)
    studentized = residuals[holdout] / np.sqrt(1 - np.minimum(leverages[holdout], MAX_LEVERAGE))
    std = max(float(np.sqrt(np.square(studentized).mean())), MIN_SCALE)
    return RecordSignals(
        signals=(residuals * relative_stds)[:record_count],
        scales=(std * relative_stds * np.sqrt(1 + leverages))[:record_count],
        holdout=studentized / std,
    )


def estimate_correlation(residuals: Floats, groups: Groups | None) -> float:
    """Return a conservative estimate of the correlation between the holdout `residuals` of one person's rows.

    Without `groups` it is at least `DEFAULT_CORRELATION`, and more if adjacent rows correlate more, since a person's
    rows are usually stored together.
    """
    centered = residuals - residuals.mean()
    variance = max(float(np.square(centered).mean()), MIN_SCALE)
    if groups is not None:
        _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        pair_count = float((sizes * (sizes - 1)).sum())
        if len(sizes) > 1 and pair_count:
            products = np.square(np.bincount(inverse, centered)).sum() - np.square(centered).sum()
            group_size = len(residuals) / len(sizes)
            mean_variance = max(0.0, products / pair_count / variance) + 1 / group_size
            # Centering biases the estimate down by 1 / groups; add that and one standard error.
            margin = mean_variance * (1 / len(sizes) + np.sqrt(2 / (len(sizes) - 1)))
            return float(np.clip(products / pair_count / variance + margin, MIN_CORRELATION, MAX_CORRELATION))
    return float(np.clip((centered[1:] * centered[:-1]).mean() / variance, DEFAULT_CORRELATION, MAX_CORRELATION))


def estimate_run_correlation(z_scores: Floats, minimum: float) -> float:
    """Return how much records vary together between training runs. `z_scores` has the shape [runs, records]."""
    run_count, record_count = z_scores.shape
    if run_count < 2 or record_count < 2:
        return minimum
    variance_ratio = z_scores.sum(1).var() / max(z_scores.var(0).sum(), MIN_SCALE)
    return float(np.clip((variance_ratio - 1) / (record_count - 1), minimum, MAX_CORRELATION))


def estimate_sum_error(
    signals: RecordSignals, rows: NDArray[np.bool_], groups: Groups | None, holdout_groups: Groups | None
) -> float:
    """Return the standard error of the sum of the signals of `rows`. Without `groups`, they are one person's."""
    scales, holdout_count = signals.scales[rows], len(signals.holdout)
    correlation = signals.correlation or estimate_correlation(signals.holdout, holdout_groups)
    group_sums = scales.sum() if groups is None else np.bincount(np.unique_inverse(groups[rows])[1], scales)
    variance = (1 - correlation) * np.square(scales).sum() + correlation * np.square(group_sums).sum()
    # The error of the regression's intercept is shared by all records.
    group_size = 1.0 if signals.correlation else min(ASSUMED_GROUP_SIZE, holdout_count)
    if holdout_groups is not None:
        group_size = np.square(np.unique_counts(holdout_groups)[1]).sum() / holdout_count
    variance += scales.sum() ** 2 * (1 + (group_size - 1) * correlation) / holdout_count
    return signals.null_std * float(np.sqrt(variance))
