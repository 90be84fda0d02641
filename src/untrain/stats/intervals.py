"""95% confidence intervals for proportions, their differences and AUCs, and exact tests on counts.

A proportion has Wilson's score interval, with the Poisson limits of Brown, Cai and DasGupta (2001) for up to three
successes or failures, where Wilson's is too short. Differences combine those limits by the method of variance
estimates recovery (MOVER), which keeps their asymmetry near 0 and 1. An AUC is the mean of placements: for each case,
the fraction of its controls that score lower.

This module avoids SciPy, whose import would add 0.3 s (special, optimize) or 0.9 s (stats) to `untrain evaluate`.
"""

import math
from bisect import bisect_left
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untrain.results import UNDEFINED, Estimate

Floats = NDArray[np.float64]

Z_95 = NormalDist().inv_cdf(0.975)
NULL_VARIANCE = 1 / 12  # of a placement, which is uniform under the null hypothesis
POISSON_LIMITS = np.array([0.0, 0.0513, 0.3554, 0.8177, np.inf])  # the 5% quantile of a gamma of shape 0, 1, 2, 3


def compute_proportion_limits(fraction: Any, n: Any) -> tuple[Floats, Floats]:
    """Return the lower and upper confidence limits, for scalars or arrays with n > 0."""

    def compute_lower_limit(rate: Any) -> Floats:
        half_width = Z_95 * np.sqrt(rate * (1 - rate) / n + Z_95**2 / (4 * n**2))
        wilson = (rate + Z_95**2 / (2 * n) - half_width) / (1 + Z_95**2 / n)
        poisson = POISSON_LIMITS[np.minimum(np.rint(rate * n), 4).astype(int)] / n
        return np.maximum(0.0, np.minimum(np.minimum(wilson, poisson), rate))

    return compute_lower_limit(fraction), np.maximum(fraction, 1 - compute_lower_limit(1 - fraction))


def compute_wilson_interval(fraction: float, n: float) -> tuple[float, float]:
    low, high = compute_proportion_limits(fraction, n)
    return float(low), float(high)


def estimate_proportion(successes: float, n: int) -> Estimate:
    if n == 0:
        return UNDEFINED
    fraction = float(successes / n)
    return Estimate(fraction, *compute_wilson_interval(fraction, n), int(n))


def build_estimates(*columns: NDArray[Any]) -> list[Estimate]:
    """Build estimates from arrays of values, lower limits, upper limits and sample sizes."""
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [Estimate(*row) if row[3] else UNDEFINED for row in rows]


def estimate_proportions(successes: NDArray[Any], n: NDArray[Any]) -> list[Estimate]:
    trials = np.maximum(n, 1)
    return build_estimates(successes / trials, *compute_proportion_limits(successes / trials, trials), n)


def complement_estimate(estimate: Estimate, scale: float = 1.0) -> Estimate:
    """Return (1 − estimate) × scale."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return UNDEFINED
    return Estimate(scale * (1 - estimate.value), scale * (1 - estimate.high), scale * (1 - estimate.low), estimate.n)


def estimate_proportion_difference(
    before: Estimate, after: Estimate, shared_count: int = 0, co_deviation: float = 0.0
) -> Estimate:
    """Estimate after − before, for two proportions with `shared_count` rows in common.

    `co_deviation` is Σ (outcome before − its mean)·(outcome after − its mean) over the shared rows. All rows are
    shared for accuracy and recall; for precision, only those that both models assign to the class.
    """
    if before.value is None or after.value is None:
        return UNDEFINED
    first, second = before.value, after.value
    scale = math.sqrt(before.n * first * (1 - first) * after.n * second * (1 - second))
    # The continuity correction keeps the interval's width positive for two models that never differ.
    corrected = max(co_deviation - 1, 0) if co_deviation > 0 else co_deviation
    correlation = corrected / scale if scale else 0.0
    first_low, first_high = compute_wilson_interval(first, before.n)
    second_low, second_high = compute_wilson_interval(second, after.n)

    def combine_half_widths(a: float, b: float) -> float:
        return math.sqrt(max(0.0, a * a + b * b - 2 * correlation * a * b))

    change = second - first
    return Estimate(
        change,
        change - combine_half_widths(second - second_low, first_high - first),
        change + combine_half_widths(second_high - second, first - first_low),
        before.n + after.n - shared_count,
    )


def count_below(cases: Floats, sorted_controls: Floats) -> Floats:
    """Return the number of controls below each case. Ties count half."""
    return (sorted_controls.searchsorted(cases, "left") + sorted_controls.searchsorted(cases, "right")) / 2


def _compute_placement_variance(auc: float) -> float:
    """Hanley and McNeil's model, averaged over its two sides. It is 1/12 at an AUC of 0.5."""
    return auc * (1 - auc) * ((1 - auc) / (2 - auc) + auc / (1 + auc)) / 2


def estimate_auc(placements: Floats, control_count: float) -> Estimate:
    """Return a score interval, of positive width even at an AUC of 0 or 1. `control_count` is the effective n."""
    n = len(placements)
    if n == 0:
        return UNDEFINED
    value = float(placements.mean())
    # A mixture of memorized and unmemorized cases has more variance than the model predicts.
    sample_variance = float(placements.var(ddof=1)) if n > 1 else 0.0

    def compute_excess(auc: float) -> float:
        model_variance = _compute_placement_variance(auc)
        variance = max(model_variance, sample_variance) / n + model_variance / control_count
        return (value - auc) ** 2 - Z_95**2 * variance

    def bisect_limit(edge: float) -> float:
        step = (edge - value) / 2**30
        return edge - step * bisect_left(range(2**30), True, key=lambda index: compute_excess(edge - step * index) <= 0)

    return Estimate(value, bisect_limit(0.0), bisect_limit(1.0), n)


def compute_roc_curve(placements: Floats, point_count: int = 51) -> list[tuple[float, float]]:
    fprs = np.linspace(0, 1, point_count)
    recalls = 1 - np.sort(placements).searchsorted(1 - fprs - 1e-12) / len(placements)
    return [(round(fpr, 4), round(recall, 4)) for fpr, recall in zip(fprs.tolist(), recalls.tolist(), strict=True)]


def _compute_pmf(ratios: Floats) -> Floats:
    """Return a probability mass function over consecutive counts, from the ratios of successive masses."""
    logs = np.concatenate([[0], np.cumsum(np.log(ratios))])
    masses = np.exp(logs - logs.max())
    return masses / masses.sum()


def compute_binomial_pmf(n: int, probability: float) -> Floats:
    """Return the probabilities of 0 to n successes, for 0 < probability < 1."""
    counts = np.arange(n)
    return _compute_pmf((n - counts) / (counts + 1) * probability / (1 - probability))


def compute_mcnemar_p_value(losses: int, gains: int) -> float:
    """Return the two-sided exact p-value for the two counts of discordant pairs."""
    return min(1.0, 2 * float(compute_binomial_pmf(losses + gains, 0.5)[: min(losses, gains) + 1].sum()))


def compute_fisher_p_value(successes: int, sample_size: int, total_successes: int, total_size: int) -> float:
    """Return the one-sided p-value: the hypergeometric probability of at least `successes`."""
    min_successes = max(0, sample_size + total_successes - total_size)
    k = np.arange(min_successes, min(sample_size, total_successes), dtype=float)
    total_failures = total_size - total_successes
    ratios = (total_successes - k) * (sample_size - k) / ((k + 1) * (total_failures - sample_size + k + 1))
    return min(1.0, float(_compute_pmf(ratios)[successes - min_successes :].sum()))
