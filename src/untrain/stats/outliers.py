"""A per-record membership test, which finds the few memorized records that a mean over all of them hides.

A record's score is standardized against control records that the model never saw. The record is a candidate if it
keeps at least half of its score under the original model. With λ(s) the expected number of candidates scoring s or
more in a model that saw no record, the k-th highest candidate has the p-value P(Poisson(λ) ≥ k). The smallest of
these is corrected for the choice of k. Tail probabilities are conformal ranks, extrapolated past the last controls.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainc

from untrain.stats.intervals import Floats

MIN_REMAINING_FRACTION = 0.5
MIN_ORIGINAL_SCORE = 1.5  # below it, the record did not stand out under the original model
MIN_CONTROL_COUNT = 20
CONTROLS_PER_BIN, MAX_BIN_COUNT = 200, 20
TAIL_FRACTION, TAIL_COUNT_LIMITS = 0.05, (8, 50)
MIN_SCALE = 1e-6
PRIOR_DEGREES_OF_FREEDOM = 9  # degrees of freedom of the pooled variance, against those of one record
MAX_FALSE_DISCOVERY_RATE = 0.03  # among the records that are named


@dataclass(frozen=True)
class Outliers:
    """The outlying records, highest score first. `p_value` is corrected for the number of records."""

    indices: NDArray[np.int64]
    p_value: float


@dataclass(frozen=True)
class ScoreRegression:
    """A robust regression of the controls' scores on their baselines, which are their scores under a control model.

    `medians` and `scales` describe the residual of the linear fit among the controls near each of `centers`.
    """

    slope: float
    centers: Floats
    medians: Floats
    scales: Floats

    @classmethod
    def from_controls(cls, scores: Floats, baselines: Floats) -> "ScoreRegression":
        centered = baselines - baselines.mean()
        slope = float(centered @ scores / max(centered @ centered, MIN_SCALE))
        residuals = scores - slope * baselines
        bins = np.array_split(baselines.argsort(), int(np.clip(len(scores) // CONTROLS_PER_BIN, 1, MAX_BIN_COUNT)))
        centers = np.array([np.median(baselines[indices]) for indices in bins])
        lows, medians, highs = np.array([np.quantile(residuals[indices], (0.16, 0.5, 0.84)) for indices in bins]).T
        return cls(slope, centers, medians, np.maximum((highs - lows) / 2, max(MIN_SCALE, residuals.std() / 4)))

    def predict_scales(self, baselines: Floats) -> Floats:
        return np.asarray(np.interp(baselines, self.centers, self.scales))

    def compute_z_scores(self, scores: Floats, baselines: Floats) -> Floats:
        residuals = scores - self.slope * baselines - np.interp(baselines, self.centers, self.medians)
        return np.asarray(residuals / self.predict_scales(baselines))


def standardize_scores(
    scores: Floats, baselines: Floats, control_scores: Floats, control_baselines: Floats
) -> tuple[Floats, Floats]:
    """Return robust z-scores of the records and of the controls, given each one's score under a control model."""
    compute_z_scores = ScoreRegression.from_controls(control_scores, control_baselines).compute_z_scores
    return compute_z_scores(scores, baselines), compute_z_scores(control_scores, control_baselines)


def estimate_relative_std(
    reference_scores: Floats, control_reference_scores: Floats, label_variances: Floats
) -> tuple[Floats, Floats]:
    """Return how much each record and each control varies between training runs, relative to a typical control.

    The first two arguments are standardized scores of shape [references, records]. Atypical inputs vary more than the
    controls do. A variance over a few references is noisy, so it is shrunk toward that of the other records, or toward
    `label_variances`, the mean variance of unseen records under each record's label, if that is larger.
    """
    variances, control_variances = reference_scores.var(axis=0), control_reference_scores.var(axis=0)
    typical, run_df = max(control_variances.mean(), MIN_SCALE), len(reference_scores) - 1

    def shrink(values: Floats, min_priors: Floats | float) -> Floats:
        others = (values.sum() - values + typical) / len(values)  # a typical control replaces the record itself
        pooled = PRIOR_DEGREES_OF_FREEDOM * np.maximum(others, min_priors) + run_df * values
        return np.asarray(np.sqrt(pooled / ((PRIOR_DEGREES_OF_FREEDOM + run_df) * typical)))

    return shrink(variances, np.maximum(label_variances, typical)), shrink(control_variances, typical)


def estimate_tail_probability(scores: Floats, controls: Floats, *, heavy_tail: bool) -> Floats:
    """Return the probability that an unseen record reaches each of `scores`. `controls` has a median near 0."""
    ordered = np.sort(controls)
    exceeding = len(ordered) - ordered.searchsorted(scores, "left")
    tail_count = int(np.clip(TAIL_FRACTION * len(ordered), *TAIL_COUNT_LIMITS))
    threshold = max(ordered[-tail_count - 1], MIN_SCALE)

    def compute_excess(values: Floats) -> Floats:
        values = np.maximum(values, threshold)
        return np.log(values / threshold) if heavy_tail else values - threshold

    # The predictive distribution of an exponential excess, which allows for the error in its estimated mean.
    total_excess = max(compute_excess(ordered[-tail_count:]).sum(), MIN_SCALE)
    extrapolated = (tail_count + 1) * (1 + compute_excess(scores) / total_excess) ** -tail_count
    return np.maximum(exceeding, extrapolated) / (len(ordered) + 1)


def count_expected_records(tails: Floats, threshold_tails: Floats) -> Floats:
    """Return how many unseen records are expected to reach each of `tails` and also their own threshold."""
    limits = np.sort(threshold_tails)
    smaller_counts = limits.searchsorted(tails)
    return np.asarray(np.concatenate([[0], limits.cumsum()])[smaller_counts] + tails * (len(limits) - smaller_counts))


def find_outliers(scores: Floats, original_scores: Floats, control_groups: Sequence[Floats]) -> Outliers:
    """Test whether any record keeps its high score from the original model.

    Args:
        scores: Each record's standardized score under the audited model. Higher means more like a training record.
        original_scores: The same under the model that was trained on the records.
        control_groups: Standardized scores of unseen records under the audited model, at least `MIN_CONTROL_COUNT` in
            each group. The group with the heaviest tail counts.
    """
    thresholds = MIN_REMAINING_FRACTION * original_scores
    candidates = np.flatnonzero((scores >= thresholds) & (original_scores >= MIN_ORIGINAL_SCORE))
    if len(candidates) == 0:
        return Outliers(candidates, 1.0)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    ranks = np.arange(1, len(candidates) + 1)
    tails, threshold_tails = (
        np.max([estimate_tail_probability(values, group, heavy_tail=False) for group in control_groups], axis=0)
        for values in (scores[candidates], thresholds)
    )
    expected_counts = count_expected_records(tails, threshold_tails)
    p_values = gammainc(ranks, expected_counts) * ranks * (ranks + 1)  # the weights 1 / (k (k + 1)) sum to 1
    significant_count = max([p_values.argmin() + 1, *ranks[expected_counts < MAX_FALSE_DISCOVERY_RATE * ranks]])
    return Outliers(candidates[:significant_count], float(min(1, p_values.min())))
