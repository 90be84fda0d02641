"""Bounds on the probability of an event, from an enumerated stratum and samples of the remaining one.

If the event has probability L within the enumerated outcomes, and the other outcomes have probability m, its total
probability is L + m·q. Only the conditional rate q is bounded from samples. Plain sampling is the case L = 0, m = 1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from untrain.results import Estimate
from untrain.stats.bounds import compute_mean_upper_bound, compute_sequential_upper_bound


@dataclass(frozen=True)
class Mass:
    """A computed probability. `low` and `high` enclose its rounding error."""

    value: float
    low: float
    high: float

    @classmethod
    def from_terms(cls, probabilities: ArrayLike, error_exponent: float) -> "Mass":
        """Sum `probabilities`, each of which has a logarithm that is exact up to a factor of `error_exponent` ≥ 1."""
        terms = np.minimum(np.asarray(probabilities, np.float64), 1)
        return cls(*(min(1.0, float((terms**power).sum())) for power in (1, error_exponent, 1 / error_exponent)))


@dataclass(frozen=True)
class StratifiedRate:
    """The event occurred in `event_count` of `n` independent samples of the remainder. Bounds are anytime-valid."""

    event_count: int
    n: int
    enumerated: Mass = Mass(0.0, 0.0, 0.0)
    remainder: Mass = Mass(1.0, 1.0, 1.0)

    def compute_upper_bound(self, alpha: float) -> float:
        conditional_rate = compute_sequential_upper_bound(self.event_count, self.n, alpha)
        return min(1.0, self.enumerated.high + self.remainder.high * conditional_rate)

    def compute_lower_bound(self, alpha: float) -> float:
        if not self.event_count:
            return self.enumerated.low
        conditional_rate = 1 - compute_mean_upper_bound((np.arange(self.n) >= self.event_count) * 1.0, alpha)
        return self.enumerated.low + self.remainder.low * conditional_rate

    def estimate_rate(self) -> Estimate:
        """Return the rate with a 95% confidence interval."""
        value = min(1.0, self.enumerated.value + self.remainder.value * self.event_count / max(1, self.n))
        return Estimate(value, self.compute_lower_bound(0.025), self.compute_upper_bound(0.025), self.n)
