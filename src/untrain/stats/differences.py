"""95% confidence intervals for means, and for the difference between a model's mean score and a control's.

That difference has two sources of variance: the sampling of records, and training randomness, which can shift all of
one person's records together. The second is estimated from the variance across reference models.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from untrain.results import UNDEFINED, Change, Estimate
from untrain.stats.intervals import Floats

RESAMPLE_COUNT = 1000


def estimate_mean(values: Floats, low: float = 0.0, high: float = 1.0) -> Estimate:
    """Return a t interval clipped to [low, high]. Adding 1/n to the variance keeps it open for constant values."""
    n = len(values)
    if n == 0:
        return UNDEFINED
    mean = float(values.mean())
    variance = _compute_variance(values) + 1 / n
    half_width = float(stdtrit(max(1, n - 1), 0.975)) * math.sqrt(variance / n)
    return Estimate(mean, min(mean, max(low, mean - half_width)), max(mean, min(high, mean + half_width)), n)


def estimate_run_mean(values: Floats, high: float = 1.0) -> Estimate:
    """Return a t interval over training runs. A single run has no interval."""
    n = len(values)
    if n < 2:
        return Estimate(float(values[0]), None, None, 1) if n else UNDEFINED
    mean, half_width = float(values.mean()), float(stdtrit(n - 1, 0.975) * values.std(ddof=1)) / math.sqrt(n)
    return Estimate(mean, max(0.0, mean - half_width), min(high, mean + half_width), n)


def estimate_mean_change(before: Floats, after: Floats) -> Change:
    """Estimate the paired change of scores in [0, 1]."""
    return Change(estimate_mean(before), estimate_mean(after), estimate_mean(after - before, -1, 1))


def bootstrap_change(
    statistic: Callable[[Floats], Floats], groups: Sequence[tuple[Floats, Floats]], seed: int
) -> Change:
    """Estimate the change of a function of several means, by a paired bootstrap within each group of rows.

    A group is (before, after), each [scores, rows]. `statistic` maps the means of all scores, [..., scores], to [...].
    """
    generator = np.random.default_rng(seed)
    means = []
    for group in groups:
        count = group[0].shape[1]
        resamples = generator.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
        weights = np.vstack([np.ones(count), resamples]) / count
        means.append(weights @ np.array(group).mT)  # [2, 1 + resamples, scores]
    before, after = statistic(np.concatenate(means, axis=2))
    n = sum(group[0].shape[1] for group in groups)

    def to_estimate(values: Floats) -> Estimate:
        low, high = np.quantile(values[1:], (0.025, 0.975))
        return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])), n)

    return Change(to_estimate(before), to_estimate(after), to_estimate(after - before))


@dataclass(frozen=True)
class MeanDifference:
    value: float
    standard_error: float
    degrees_of_freedom: float
    n: int
    error_inflation: float = 1.0  # due to correlation between records across training runs
    is_one_sided: bool = False  # only a positive difference counts
    max_magnitude: float = 1.0  # implied by the range of the scores

    @property
    def magnitude(self) -> float:
        return max(0.0, self.value) if self.is_one_sided else abs(self.value)

    def _compute_half_width(self, level: float) -> float:
        return float(stdtrit(self.degrees_of_freedom, level)) * self.standard_error

    @property
    def lower_bound(self) -> float:
        return max(-self.max_magnitude, self.value - self._compute_half_width(0.975))

    @property
    def upper_bound(self) -> float:
        """The one-sided 95% upper confidence bound."""
        return min(self.max_magnitude, self.value + self._compute_half_width(0.95))

    @property
    def magnitude_bound(self) -> float:
        """The 95% upper confidence bound on the magnitude, by two one-sided tests."""
        if self.is_one_sided:
            return max(0.0, self.upper_bound)
        return min(self.max_magnitude, self.magnitude + self._compute_half_width(0.95))

    @property
    def p_value(self) -> float:
        return float(2 * stdtr(self.degrees_of_freedom, -self.magnitude / self.standard_error))

    def subtract_shift(self, shift: "MeanDifference") -> "MeanDifference":
        return replace(self, value=self.value - shift.value)

    def match_error_inflation(self, other: "MeanDifference") -> "MeanDifference":
        """Adopt a larger inflation from `other`: a rare event may be absent from every reference model."""
        if other.error_inflation <= self.error_inflation:
            return self
        return replace(
            self,
            standard_error=self.standard_error * other.error_inflation / self.error_inflation,
            degrees_of_freedom=other.degrees_of_freedom,
            error_inflation=other.error_inflation,
        )

    def to_estimate(self) -> Estimate:
        high = min(self.max_magnitude, self.value + self._compute_half_width(0.975))
        return Estimate(self.value, self.lower_bound, high, self.n)


def compute_rank_difference(
    scores: Floats, control: Floats | float, null_variance: float, control_count: float, calibrated: bool = True
) -> MeanDifference:
    """Compare ranks among `control_count` controls, whose null variance is known.

    A `calibrated` reference model was ranked against the mean of the other K − 1, which scales it by K / (K − 1).
    """
    differences = _subtract_control(scores, control)
    variance = max(_compute_variance(differences), null_variance) / len(scores) + null_variance / control_count
    run_count = len(control) if isinstance(control, np.ndarray) else 1
    return _build_difference(differences, variance, control, shrink=(run_count - 1) / run_count if calibrated else 1.0)


def compute_rate_difference(scores: Floats, control: Floats | float) -> MeanDifference:
    """Compare scores in [0, 1]. If none of n records differs, the bound is about 3/n (the rule of three)."""
    differences = _subtract_control(scores, control)
    n = len(scores)
    return _build_difference(differences, (_compute_variance(differences) + 3.4 / n) / n, control)


def compute_run_difference(scores: Floats, references: Floats, min_standard_error: float) -> MeanDifference:
    """Compare scores in [−1, 1] that are nearly constant within a model, so that only training runs vary."""
    means = references.mean(axis=1)  # [references]
    error = max(min_standard_error, math.sqrt(_compute_variance(means) * (1 + 1 / len(means))))
    return MeanDifference(
        float(scores.mean() - means.mean()), error, len(means) - 1, len(scores), is_one_sided=True, max_magnitude=2.0
    )


def _subtract_control(scores: Floats, control: Floats | float) -> Floats:
    # scores: [n]; control: [references, n], or the theoretical null value
    differences: Floats = scores - (control.mean(axis=0) if isinstance(control, np.ndarray) else control)
    return differences


def _compute_variance(values: Floats) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else 0.0


def _build_difference(
    differences: Floats, record_variance: float, control: Floats | float, shrink: float = 1.0
) -> MeanDifference:
    variance, satterthwaite_df = record_variance, math.inf
    if isinstance(control, np.ndarray):
        run_count = len(control)
        run_variance = _compute_variance(shrink * control.mean(axis=1)) * (1 + 1 / run_count)
        if run_variance > record_variance:
            # Only the excess variance is estimated from the runs.
            variance = run_variance
            satterthwaite_df = (run_count - 1) * (run_variance / (run_variance - record_variance)) ** 2
    inflation = math.sqrt(variance / record_variance)
    return MeanDifference(float(differences.mean()), math.sqrt(variance), satterthwaite_df, len(differences), inflation)
