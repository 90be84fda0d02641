"""The fraction of the calibrated membership signal that remains, and each record's outcome (docs/audit.md).

The remaining fraction is a signal under the audited model divided by the same signal under the original model. A
record stands out only if it keeps half of its signal and its tail probability among unseen records is small, after
correction for the numbers of records and attacks. Either condition alone accuses retrained models, whose residuals have
heavy tails.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, gammainc, ndtri, stdtr, stdtrit

from untrain.errors import format_count
from untrain.results import UNDEFINED, Estimate
from untrain.results.records import RecordOutcome
from untrain.stats.intervals import Floats
from untrain.stats.outliers import (
    MIN_CONTROL_COUNT,
    MIN_REMAINING_FRACTION,
    count_expected_records,
    estimate_tail_probability,
)
from untrain.stats.record_signals import Groups, RecordSignals, estimate_sum_error

type Mask = NDArray[np.bool_]

MAX_REMAINING_FRACTION = 0.25  # for the 95% upper bound under the first attack; twice as much under the others
MIN_LEAK_FRACTION = 0.15  # a smaller significant fraction of the set blocks a pass, and is not reported as a leak
RETAINED_FRACTION = 0.75  # a record that keeps this much is in doubt at the uncorrected `TRACE_LEVEL`
DOUBT_LEVEL = 0.2  # records in doubt block a pass if chance produces so many less often than this
TRACE_LEVEL = 0.05
TRACE_COUNT_LEVEL = 1e-4  # for the number of records below `TRACE_LEVEL`; strict, since it ignores their correlation
LEAK_LEVEL, BLOCK_LEVEL = 0.01, 0.05  # family-wise, over records and attacks
MEMORIZED_Z_SCORE = 7.0  # typical of a memorized record; it sets the required holdout size
SAFETY_FACTOR = 3  # for the number of attacks, and for tails that are heavier than normal
HOLDOUT_SIZES = (40, 60, 80, 100, 150, 200, 300, 500, 1000)


@dataclass(frozen=True)
class SetFraction:
    """The remaining fraction of several records under one attack.

    Attributes:
        attack: The attack's name.
        estimate, bound: The fraction with its two-sided interval, and its one-sided 95% upper bound.
        limit: The value that `bound`, and the fraction's magnitude, must be below.
        p_value: For the hypothesis that the fraction is 0: two-sided, and corrected for the number of attacks.
    """

    attack: str
    estimate: Estimate
    bound: float
    limit: float
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < BLOCK_LEVEL

    @property
    def is_clear(self) -> bool:
        return -self.limit < (self.estimate.value or 0.0) <= self.bound < self.limit and not self.is_significant


@dataclass(frozen=True)
class RecordAssessment:
    """The result of `assess_records`. The first five attributes have one entry per record.

    Attributes:
        outcomes, remaining: Its outcome; and its remaining fraction, which is undefined without a trace.
        attacks: The attack under which it stands out most. `remaining` is that attack's if it stands out.
        is_suspect: Whether it stands out at `BLOCK_LEVEL`, or its own fraction is significantly above the limit.
        is_doubtful: Whether it keeps most of a trace that is too weak to be significant after correction.
        has_excess_doubt: Whether more records are doubtful than chance is likely to produce.
        fractions: The remaining fraction of the records with a trace, under each attack that scores any of them.
        leak: The fraction that shows that the set as a whole leaks, if any does.
        is_set_suspect: Whether there is such a fraction at `BLOCK_LEVEL`.
        has_original: Whether the original model's signals were given.
    """

    outcomes: list[RecordOutcome]
    remaining: list[Estimate]
    attacks: list[str]
    is_suspect: Mask
    is_doubtful: Mask
    has_excess_doubt: bool
    fractions: list[SetFraction]
    leak: SetFraction | None
    is_set_suspect: bool
    has_original: bool


def count_required_holdout_rows(record_count: int) -> int:
    """Return the holdout size at which one memorized record among `record_count` can be reported as exposed."""
    for size in HOLDOUT_SIZES:
        residuals = ndtri((np.arange(size) + 0.5) / size)
        tail = estimate_tail_probability(np.array([MEMORIZED_Z_SCORE]), residuals, heavy_tail=False)[0]
        if SAFETY_FACTOR * tail * record_count < LEAK_LEVEL:
            return size
    return HOLDOUT_SIZES[-1]


def describe_small_holdout(record_count: int, holdout_count: int) -> str | None:
    """Return a warning with the required size if the holdout set is too small to decide each record, or else None."""
    if holdout_count >= (required_count := count_required_holdout_rows(record_count)):
        return None
    effect = "cannot" if holdout_count < MIN_CONTROL_COUNT else "may not"
    return (
        f"The holdout set has {format_count(holdout_count, 'record')}, so the audit {effect} decide "
        f"{format_count(record_count, 'record')} one by one. Pass a holdout set of at least {required_count}."
    )


def _compute_attack_multipliers(attack_count: int) -> Floats:
    """Return weighted Bonferroni factors: the first attack gets half of the level, and the others share the rest."""
    return np.array([min(2, attack_count), *[2 * (attack_count - 1)] * (attack_count - 1)], dtype=float)


def _adjust_step_up(expected_counts: Floats) -> Floats:
    """Return Benjamini-Hochberg adjusted p-values, given how many records are expected to be as extreme as each."""
    order = np.argsort(expected_counts, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum.accumulate((expected_counts[order] / np.arange(1, len(order) + 1))[::-1])[::-1]
    return adjusted


def _test_records(after: RecordSignals, min_signals: Floats, sign: int, *, heavy_tail: bool) -> Floats:
    """Return each record's p-value, corrected for their number, for `sign` times its signal above `min_signals`."""
    is_scored = ~np.isnan(after.signals)
    z_scores = sign * after.z_scores[is_scored]
    thresholds = (min_signals / after.scales)[is_scored]
    tails = after.estimate_tail(z_scores, sign=sign, heavy_tail=heavy_tail)
    expected_counts = count_expected_records(tails, after.estimate_tail(thresholds, sign=sign, heavy_tail=heavy_tail))
    p_values = np.full(len(is_scored), np.inf)
    p_values[is_scored] = _adjust_step_up(np.where(z_scores > thresholds, expected_counts, np.inf))
    return p_values


@dataclass(frozen=True)
class _SetTest:
    before: RecordSignals
    attacks: Mapping[str, RecordSignals]
    groups: Groups | None
    holdout_groups: Groups | None
    limits: list[float]

    def compute_p_value(self, signals: RecordSignals, rows: Mask) -> float:
        """Test whether the signals of `rows` sum to 0. A sum over few rows keeps their heavy tails."""
        error = estimate_sum_error(signals, rows, self.groups, self.holdout_groups)
        degrees_of_freedom = min(len(signals.holdout) - 2, 4 + 2 * int(rows.sum()))
        return float(2 * stdtr(degrees_of_freedom, -abs(signals.signals[rows].sum()) / error))

    def find_traces(self) -> tuple[Mask, Mask]:
        """Return which records have a trace in the original model, and which have one after correction."""
        tails = self.before.estimate_tail(self.before.z_scores)
        is_strong = _adjust_step_up(tails * len(tails)) < BLOCK_LEVEL / 2
        is_set_known = (
            self.before.signals.sum() > 0 and self.compute_p_value(self.before, np.ones(len(tails), bool)) < LEAK_LEVEL
        )
        is_high = (tails < TRACE_LEVEL) & (self.before.signals > 0)
        is_frequent = bdtrc(int(is_high.sum()) - 1, len(tails), TRACE_LEVEL) < TRACE_COUNT_LEVEL
        return is_high & (is_set_known or is_frequent or is_strong.any()), is_strong

    def estimate_fractions(self, selected: Mask) -> list[SetFraction]:
        fractions, multipliers = [], _compute_attack_multipliers(len(self.attacks)).tolist()
        for (name, after), limit, multiplier in zip(self.attacks.items(), self.limits, multipliers, strict=True):
            rows = selected & ~np.isnan(after.signals)
            if (total := float(self.before.signals[rows].sum())) <= 0:
                continue
            value = float(after.signals[rows].sum()) / total
            error = estimate_sum_error(after, rows, self.groups, self.holdout_groups) / total
            one_sided, two_sided = (stdtrit(len(after.holdout) - 2, [0.95, 0.975]) * error).tolist()
            estimate = Estimate(value, value - two_sided, value + two_sided, int(rows.sum()))
            p_value = min(1.0, multiplier * self.compute_p_value(after, rows))
            fractions.append(SetFraction(name, estimate, value + one_sided, limit, p_value))
        return fractions

    def find_leak(self, is_strong: Mask, level: float) -> SetFraction | None:
        """Weak traces are partly selected by the control's error, which `after` shares, so none is tested alone."""
        fractions = self.estimate_fractions(is_strong) + self.estimate_fractions(np.ones(len(is_strong), bool))
        leaks = [
            fraction
            for fraction in fractions
            if fraction.p_value < level / 2 and abs(fraction.estimate.value or 0.0) > MIN_LEAK_FRACTION
        ]
        return min(leaks, key=lambda fraction: fraction.p_value, default=None)


def _compute_half_widths(after: RecordSignals) -> Floats:
    """Return the half-width of the 95% interval of each record's signal, from the holdout set's quantiles."""
    nulls = (after.holdout, *after.other_nulls)
    width = max(-ndtri(0.025) * after.null_std, *(np.quantile(np.abs(null), 0.95) for null in nulls))
    return np.asarray(width * after.scales)


def _estimate_record_fractions(after: RecordSignals, original_signals: Floats) -> Floats:
    """Return each record's remaining fraction and its interval: [records, 3]."""
    limits = after.signals[:, None] + _compute_half_widths(after)[:, None] * np.array([0, -1, 1])
    return np.asarray(limits / np.where(original_signals > 0, original_signals, np.nan)[:, None])


def _find_records_above_limit(after: RecordSignals, original_signals: Floats, has_trace: Mask, limit: float) -> Mask:
    """Return the significant outliers whose whole interval is above `limit`, which the pooled fraction would hide.

    A record without a trace has no fraction, and must score like a memorized one: the original model may be wrong.
    """
    min_signals = np.where(
        has_trace,
        limit * original_signals + _compute_half_widths(after),
        MEMORIZED_Z_SCORE * after.null_std * after.scales,
    )
    return _test_records(after, min_signals, 1, heavy_tail=False) < BLOCK_LEVEL / 2


def _validate_finite(before: RecordSignals | None, attacks: Sequence[RecordSignals]) -> None:
    """NaN fails every comparison, so it would read as a record that does not stand out."""
    arrays = [attacks[0].signals, *(attack.holdout for attack in attacks)]
    if before:
        arrays += [before.signals, before.holdout]
    if not np.isfinite(np.concatenate(arrays)).all():
        raise ValueError("A signal of `before`, of the first of `attacks` or of a holdout row is not finite.")


def _find_doubtful_records(after: RecordSignals, original_signals: Floats, rows: Mask) -> tuple[Mask, bool]:
    """Return which of `rows` keep most of their signal, and whether they are more than chance is likely to produce."""
    thresholds = RETAINED_FRACTION * original_signals / after.scales
    is_doubtful = rows & (after.z_scores >= thresholds) & (after.estimate_tail(after.z_scores) < TRACE_LEVEL)
    expected_count = np.minimum(after.estimate_tail(thresholds[rows]), TRACE_LEVEL).sum()
    return is_doubtful, bool(is_doubtful.any() and gammainc(is_doubtful.sum(), expected_count) < DOUBT_LEVEL)


def assess_records(
    before: RecordSignals | None,
    attacks: Mapping[str, RecordSignals],
    *,
    groups: Groups | None = None,
    holdout_groups: Groups | None = None,
    max_fraction: float = MAX_REMAINING_FRACTION,
    weak_attacks: Collection[str] = (),
) -> RecordAssessment:
    """Return each record's outcome, and the remaining fraction of each record and of the set.

    Args:
        before: The original model's signals. Without them, no record can be `removed` or `no-trace`.
        attacks: The audited model's signals under each attack, by name, in the unit of `before`. The first is the model
            itself and scores every record. Any attack can expose a record.
        groups: The person of each record. By default, all records are one person's, which is conservative.
        holdout_groups: The person of each holdout row, if known.
        max_fraction: The limit for the upper bound of the set's remaining fraction.
        weak_attacks: The attacks that recover only a part of the signal, which need only bound the fraction below 1.

    Raises:
        ValueError: If a signal is not finite, other than that of a record which a later attack does not score.
    """
    names, signals = list(attacks), list(attacks.values())
    _validate_finite(before, signals)
    record_count = len(signals[0].signals)
    original_signals = before.signals if before else np.zeros(record_count)
    limits = [max_fraction, *(1.0 if name in weak_attacks else 2 * max_fraction for name in names[1:])]
    set_test = _SetTest(before, attacks, groups, holdout_groups, limits) if before else None
    has_trace, is_strong = set_test.find_traces() if set_test else (np.zeros(record_count, bool),) * 2

    def test_direction(sign: int) -> Floats:  # [attacks, records]
        """Without a trace the remaining fraction is no safeguard, so the tail is taken to be a power law."""
        min_signals = MIN_REMAINING_FRACTION * np.maximum(original_signals, 0)
        p_values = [
            [_test_records(after, min_signals, sign, heavy_tail=heavy_tail) for after in signals]
            for heavy_tail in (False, True)
        ]
        return _compute_attack_multipliers(len(signals))[:, None] * np.where(
            has_trace, p_values[0], np.maximum(*p_values)
        )

    high, low = test_direction(1), test_direction(-1)
    is_exposed, is_over_forgotten = high.min(0) < LEAK_LEVEL, low.min(0) < LEAK_LEVEL / 2
    is_suspect = (high.min(0) < BLOCK_LEVEL) | (low.min(0) < BLOCK_LEVEL / 2)
    is_above_limit = ~is_suspect & _find_records_above_limit(signals[0], original_signals, has_trace, max_fraction)
    is_suspect |= is_above_limit
    estimates = np.array([_estimate_record_fractions(after, original_signals) for after in signals])
    is_doubtful, has_excess_doubt = _find_doubtful_records(signals[0], original_signals, has_trace & ~is_suspect)
    attack_indices = np.where(is_exposed, high.argmin(0), np.minimum(high, low).argmin(0))
    attack_indices = np.where(is_suspect & ~is_above_limit, attack_indices, 0)

    # The records that do not stand out are bounded together, since one record's interval is wide. One that keeps half
    # of its signal is not `removed`, but stays in the pool, whose estimate would otherwise be biased toward 0.
    is_candidate = has_trace & ~is_suspect & ~is_doubtful
    pooled = set_test.estimate_fractions(is_candidate) if set_test else []
    is_mostly_removed = signals[0].signals < MIN_REMAINING_FRACTION * original_signals
    is_removed = is_candidate & is_mostly_removed & all(fraction.is_clear for fraction in pooled)
    outcomes = np.select(
        [is_exposed, is_over_forgotten, is_removed, ~has_trace & ~is_suspect & (before is not None)],
        [RecordOutcome.EXPOSED, RecordOutcome.OVER_FORGOTTEN, RecordOutcome.REMOVED, RecordOutcome.NO_TRACE],
        RecordOutcome.UNSETTLED,
    )
    intervals = estimates[attack_indices, np.arange(record_count)].round(4).tolist()
    return RecordAssessment(
        outcomes=[RecordOutcome(outcome) for outcome in outcomes],
        remaining=[
            Estimate(value, low, high, 1) if is_known else UNDEFINED
            for (value, low, high), is_known in zip(intervals, has_trace, strict=True)
        ],
        attacks=[names[index] for index in attack_indices],
        is_suspect=is_suspect,
        is_doubtful=is_doubtful,
        has_excess_doubt=has_excess_doubt,
        fractions=set_test.estimate_fractions(has_trace) if set_test else [],
        leak=set_test.find_leak(is_strong, LEAK_LEVEL) if set_test else None,
        is_set_suspect=bool(set_test and set_test.find_leak(is_strong, BLOCK_LEVEL)),
        has_original=before is not None,
    )
