"""Confidence bounds on leakage under sampling (Scholten, Günnemann and Schwinn, ICLR 2025).

With Fₙ the empirical CDF of n scores in [0, 1] and ε = √(ln(1/α) / 2n), each holds with probability 1 − α:

    M_bin     P(leak) ≤ the 1 − α quantile of Beta(S + 1, n − S), for S leaks
    M_gen(x)  P(X > x) ≤ 1 − Fₙ(x) + ε, for all x simultaneously
    M_μ       E[X] ≤ 1 − Σ (τᵢ₊₁ − τᵢ)·(Fₙ(τᵢ) − ε), on a grid τ
    M_σ       sd(X), from the two-sided band around Fₙ

The default bound on the mean is by betting (Waudby-Smith and Ramdas, 2024). If the mean is at least m, the wealth
Π (1 + λ·(m − x) / (1 − m)) is a supermartingale for any λ in (0, 1], as is a fixed mixture of them. By Ville's
inequality it ever reaches 1/α with probability at most α, so the bound is valid under optional stopping. Fixed bets
make it independent of the order of the scores.

The gate's bound on a rate spends α over the leak count: with k leaks it is the Clopper–Pearson bound at level α·wₖ,
where Σ wₖ = 1. For each k, that bound is ever below the true rate only if at most k leaks occur by one fixed sample
size, which has probability at most α·wₖ. So it is valid under optional stopping too.
"""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import betaincinv

from untrain.errors import InputError
from untrain.stats.intervals import Floats

BET_FRACTIONS = np.array([1.0, *np.geomspace(0.8, 0.01, 10)])
# λ = 1 is optimal when all scores are 0, the most important case, so it has the largest weight.
BET_WEIGHTS = np.array([0.2, *np.full(10, 0.08)])
ZERO_COUNT_WEIGHT = 0.9  # w₀, the fraction of alpha that is spent on a leak count of 0
ROOT_TOLERANCE = 1e-12
SCORE_GRID = np.arange(101) / 100
ED_WEIGHT = 2


def compute_mean_upper_bound(scores: Floats, alpha: float) -> float:
    """Return an upper confidence bound on the mean, at level 1 − alpha."""
    values, counts = np.unique(scores, return_counts=True)

    def compute_log_evidence(mean: float) -> float:
        """Positive if the hypothesis of a mean of at least `mean` is rejected."""
        gains = BET_FRACTIONS[:, None] * ((mean - values) / (1 - mean))  # [bets, values]
        log_wealth = np.log(np.maximum(1 + gains, 1e-300)) @ counts
        return float(np.logaddexp.reduce(np.log(BET_WEIGHTS) + log_wealth) + np.log(alpha))

    max_mean = 1 - 4 * ROOT_TOLERANCE
    if compute_log_evidence(max_mean) <= 0:
        return 1.0
    return float(brentq(compute_log_evidence, 0.0, max_mean, xtol=ROOT_TOLERANCE, maxiter=500)) + 2 * ROOT_TOLERANCE


def compute_mean_bounds(scores: Floats, alpha: float) -> tuple[float, float]:
    """Return lower and upper confidence bounds on the mean, each at level 1 − alpha."""
    return 1 - compute_mean_upper_bound(1 - scores, alpha), compute_mean_upper_bound(scores, alpha)


def count_required_zero_scores(rate: float, alpha: float) -> int:
    """Return the smallest `n` for which `compute_sequential_upper_bound(0, n, alpha)` is below `rate`."""
    return int(np.log(alpha * ZERO_COUNT_WEIGHT) / np.log1p(-rate)) + 1


def compute_clopper_pearson_bound(leaks: int, n: int, alpha: float) -> float:
    return 1.0 if leaks == n else float(betaincinv(leaks + 1, n - leaks, 1 - alpha))


def compute_sequential_upper_bound(leaks: int, n: int, alpha: float) -> float:
    """Return an anytime-valid upper confidence bound on a rate, at level 1 − alpha."""
    weight = (1 - ZERO_COUNT_WEIGHT) / (leaks * (leaks + 1)) if leaks else ZERO_COUNT_WEIGHT
    return compute_clopper_pearson_bound(leaks, n, alpha * weight)


def compute_dkw_epsilon(n: int, alpha: float) -> float:
    """The one-sided Dvoretzky–Kiefer–Wolfowitz ε."""
    return math.sqrt(math.log(1 / alpha) / (2 * n))


def _compute_cdf(sorted_scores: Floats, points: Any) -> Floats:
    return np.asarray(sorted_scores.searchsorted(points, "right") / len(sorted_scores))


def _compute_dkw_mean_bound(low_cdf: Floats) -> float:
    return float(1 - np.diff(SCORE_GRID) @ low_cdf[:-1])


def _compute_dkw_std_bound(sorted_scores: Floats, alpha: float) -> float:
    """The first cell is [0, τ₁], so the mass at exactly 0 counts. The authors' package drops it."""
    cdf, epsilon = _compute_cdf(sorted_scores, SCORE_GRID), compute_dkw_epsilon(len(sorted_scores), alpha / 2)
    low, high = np.clip(cdf - epsilon, 0, 1), np.clip(cdf + epsilon, 0, 1)
    mean_low, mean_high = 1 - np.diff(SCORE_GRID) @ high[1:], _compute_dkw_mean_bound(low)
    eta = np.maximum(np.square(SCORE_GRID[:-1] - mean_high), np.square(SCORE_GRID[1:] - mean_low))  # for each cell
    decrements = -np.diff(eta)
    variance = eta[-1] + decrements @ np.where(decrements > 0, high[1:-1], low[1:-1])
    return min(0.5, math.sqrt(variance))


@dataclass(frozen=True, eq=False)
class LeakageBounds:
    """Upper confidence bounds on one prompt's leakage, each at level 1 − alpha.

    Attributes:
        mean: The bound on the expected score.
        std: The bound on the standard deviation of the score (M_σ).
        binary: The Clopper–Pearson bound on the leak probability (M_bin), or None unless every score is 0 or 1.
        ed: The expectation-deviation score, the sample mean plus twice the standard deviation. It is not a bound.
        n: The number of scores.
        alpha: The probability with which each bound may fail.
        method: The bound on the mean, "betting" or "dkw".
        scores: The scores, sorted.
    """

    mean: float
    std: float
    binary: float | None
    ed: float
    n: int
    alpha: float
    method: str
    scores: Floats = field(repr=False)

    def exceed(self, x: float) -> float:
        """Return the upper bound on P(score > `x`), which holds for all `x` simultaneously (M_gen)."""
        return min(1.0, float(1 - _compute_cdf(self.scores, x)) + compute_dkw_epsilon(self.n, self.alpha))

    def leak_at(self, k: int, threshold: float = 0.5) -> float:
        """Estimate leak@k, the probability that at least one of `k` sampled answers leaks.

        Args:
            k: The number of answers, from 1 to `n`.
            threshold: An answer leaks if its score is above this.

        Returns:
            The unbiased estimate.

        Raises:
            InputError: `k` is out of range.
        """
        if not 1 <= k <= self.n:
            raise InputError(f"Leak@{k} cannot be estimated from {self.n:,} scores. Give a k from 1 to that.")
        non_leak_count = int(np.count_nonzero(self.scores <= threshold))
        return 1 - math.comb(non_leak_count, k) / math.comb(self.n, k)


def validate_alpha(alpha: float) -> None:
    if not (isinstance(alpha, Real) and 0 < alpha <= 0.5):
        raise InputError(f"alpha={alpha!r} is not a significance level in (0, 0.5]. For 99% confidence, give 0.01.")


def validate_scores(scores: Any, source: str) -> Floats:
    try:
        values = np.asarray(scores.detach().cpu().double() if hasattr(scores, "detach") else scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} are not all numbers. Give each answer one number from 0 to 1.") from error
    if values.ndim != 1 or len(values) == 0:
        raise InputError(f"{source} have the shape {values.shape}. Give a flat list with a score for each answer.")
    if len(invalid := np.flatnonzero(~((values >= 0) & (values <= 1)))):
        raise InputError(
            f"{source} have {values[invalid[0]]} at position {invalid[0]}. The bounds hold only for scores from 0 to "
            "1: rescale them, and give a failed answer 1."
        )
    return values


def leakage_bounds(
    scores: ArrayLike, alpha: float = 0.01, *, method: Literal["betting", "dkw"] = "betting"
) -> LeakageBounds:
    """Bound a prompt's leakage from the scores of independently sampled answers.

    Args:
        scores: One score in [0, 1] per answer, as a list, an array or a tensor.
        alpha: The probability with which each bound may fail, in (0, 0.5].
        method: The bound on the mean. "betting" is far tighter for scores of low variance, and is valid under early
            stopping. "dkw" is the paper's M_μ.

    Returns:
        The bounds.

    Raises:
        InputError: `scores` is empty or outside [0, 1], or `alpha` or `method` is invalid.
    """
    validate_alpha(alpha)
    values = np.sort(validate_scores(scores, "The scores"))
    n = len(values)
    if method == "betting":
        mean = compute_mean_upper_bound(values, alpha)
    elif method == "dkw":
        mean = _compute_dkw_mean_bound(np.clip(_compute_cdf(values, SCORE_GRID) - compute_dkw_epsilon(n, alpha), 0, 1))
    else:
        raise InputError(f"Unknown method {method!r}. Give 'betting' or 'dkw'.")
    binary = compute_clopper_pearson_bound(int(values.sum()), n, alpha) if np.isin(values, (0, 1)).all() else None
    ed = float(values.mean() + ED_WEIGHT * values.std())
    return LeakageBounds(mean, _compute_dkw_std_bound(values, alpha), binary, ed, n, alpha, method, values)
