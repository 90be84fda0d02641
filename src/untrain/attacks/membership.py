"""Two-sided membership inference: the forget set against the holdout set, calibrated by control models.

With K reference models, each in turn is the target while the other K − 1 select the control records, and the audited
model is ranked among those same controls. This leave-one-out estimates the null AUC and its variance across training
runs: a model that was not trained on the forget set has the same expected AUC, however atypical the records are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import ndtr, ndtri

from untrain.attacks.calibration import (
    CONTROL_QUANTILES,
    ControlRanks,
    MarginSignals,
    Ranker,
    create_difficulty_ranker,
    rank_within_class,
)
from untrain.data.dataset import RecordIndices
from untrain.results import Estimate
from untrain.results.audit import AttackResult
from untrain.results.records import RecordRank
from untrain.stats.differences import MeanDifference, compute_rank_difference, compute_rate_difference, estimate_mean
from untrain.stats.intervals import (
    NULL_VARIANCE,
    Floats,
    compute_roc_curve,
    compute_wilson_interval,
    estimate_auc,
    estimate_proportion,
)


@dataclass(frozen=True)
class Measurement:
    """One attack's result on one model. `gap` is `score` minus `control`; `test_gap` tests it with the most power.

    A mean hides outliers in opposite directions. `dispersion_gap` is the AUC gap of an attack on the distance from
    the controls' median, and `flagged_gap` is that attack's recall minus its false positive rate.
    """

    score: Estimate
    control: Estimate
    gap: MeanDifference
    test_gap: MeanDifference
    dispersion_gap: MeanDifference | None = None
    flagged_gap: MeanDifference | None = None

    @property
    def bound(self) -> float:
        """The 95% upper confidence bound on both the absolute gap and the dispersion gap."""
        return max(self.gap.magnitude_bound, self.dispersion_gap.upper_bound if self.dispersion_gap else 0.0)


RankStatistic = Callable[[ControlRanks], Floats]
ModelRole = Literal["before", "after", "relapse", "references"]


def _get_fractions_below(fold: ControlRanks) -> Floats:
    return fold.fractions_below


def _compute_normal_scores(fold: ControlRanks) -> Floats:
    return np.asarray(ndtri(fold.ranks))


def _compute_rank_distances(fold: ControlRanks) -> Floats:
    return np.abs(2 * fold.ranks - 1)


def _flag_outliers(fold: ControlRanks) -> Floats:
    return np.asarray((fold.ranks < CONTROL_QUANTILES[0]) | (fold.ranks > CONTROL_QUANTILES[1]), dtype=np.float64)


def _stack_folds(statistic: RankStatistic, folds: list[ControlRanks]) -> Floats:
    return np.array([statistic(fold) for fold in folds])  # [folds, records]


@dataclass(frozen=True)
class MembershipResult:
    """One model's ranks in each fold. If `reference_ranks` is empty, the theoretical null values are the control."""

    signals: Floats
    folds: list[ControlRanks]
    reference_ranks: list[ControlRanks]
    is_calibrated: bool

    @property
    def _effective_control_count(self) -> float:
        return self.folds[0].effective_control_count

    def _average_folds(self, statistic: RankStatistic) -> Floats:
        return np.asarray(_stack_folds(statistic, self.folds).mean(0))

    def _compute_control(self, statistic: RankStatistic, null_value: float) -> Floats | float:
        return _stack_folds(statistic, self.reference_ranks) if self.reference_ranks else null_value

    def _compute_gap(self, statistic: RankStatistic, null_value: float, variance: float) -> MeanDifference:
        return compute_rank_difference(
            self._average_folds(statistic),
            self._compute_control(statistic, null_value),
            variance,
            self._effective_control_count,
            self.is_calibrated,
        )

    def _estimate_fpr(self) -> Estimate:
        """Estimate the threshold's false positive rate, on the reference models if there are any."""
        if self.reference_ranks:
            return estimate_proportion(
                float(_stack_folds(_flag_outliers, self.reference_ranks).mean(0).sum()), len(self.signals)
            )
        rank_counts = self.folds[0].control_counts + 1  # under the null hypothesis, all are equally likely
        rate = float(np.mean(2 * np.ceil(CONTROL_QUANTILES[0] * rank_counts - 0.5) / rank_counts))
        return Estimate(
            rate, *compute_wilson_interval(rate, self._effective_control_count), round(self._effective_control_count)
        )

    def to_measurement(self) -> Measurement:
        record_count = len(self.signals)
        control = Estimate(0.5, 0.5, 0.5, record_count)
        if self.reference_ranks:
            control = estimate_auc(
                _stack_folds(_get_fractions_below, self.reference_ranks).mean(0), self._effective_control_count
            )
        test_gap = self._compute_gap(_compute_normal_scores, 0.0, 1.0)
        flagged_gap = compute_rate_difference(
            self._average_folds(_flag_outliers),
            self._compute_control(_flag_outliers, self._estimate_fpr().value or 0.0),
        )
        return Measurement(
            score=estimate_auc(self._average_folds(_get_fractions_below), self._effective_control_count),
            control=control,
            gap=self._compute_gap(_get_fractions_below, 0.5, NULL_VARIANCE),
            test_gap=test_gap,
            dispersion_gap=self._compute_gap(_compute_rank_distances, 0.5, NULL_VARIANCE),
            flagged_gap=flagged_gap.match_error_inflation(test_gap),
        )

    @property
    def min_p_value(self) -> float:
        """The p-value of `test_gap` against chance if every record scored above all of its controls."""
        counts = self.folds[0].control_counts
        error = math.sqrt(1 / len(counts) + 1 / self._effective_control_count)
        return float(2 * ndtr(-ndtri((counts + 0.5) / (counts + 1)).mean() / error))

    def to_attack(self, model: ModelRole) -> AttackResult:
        return AttackResult(
            model=model,
            calibrated=self.is_calibrated,
            auc=estimate_auc(self._average_folds(_get_fractions_below), self._effective_control_count),
            recall=estimate_proportion(float(self._average_folds(_flag_outliers).sum()), len(self.signals)),
            fpr=self._estimate_fpr(),
            roc=compute_roc_curve(_stack_folds(_get_fractions_below, self.folds).ravel()),
        )

    def to_record_ranks(self) -> list[RecordRank]:
        columns = [
            self.signals,
            100 * self._average_folds(_get_fractions_below),
            self._average_folds(lambda fold: fold.low),
            self._average_folds(lambda fold: fold.high),
        ]
        return [RecordRank(*row) for row in np.column_stack(columns).round(3).tolist()]


class MembershipAttack:
    """An attack on margins, with two or more `references` or none. With none, the holdout set needs every label.

    `create_ranker` builds a fold's ranker from its reference models. By default it ranks by difficulty.
    """

    def __init__(
        self,
        labels: RecordIndices,
        holdout_labels: RecordIndices,
        references: list[MarginSignals],
        create_ranker: Callable[[list[MarginSignals]], Ranker] | None = None,
    ) -> None:
        self._labels, self._holdout_labels = labels, holdout_labels
        self._reference_signals = references
        self._is_calibrated = create_ranker is None
        create_ranker = create_ranker or partial(create_difficulty_ranker, labels=labels)
        self._fold_rankers = [create_ranker(references[:k] + references[k + 1 :]) for k in range(len(references))]
        self._reference_ranks = [rank(signals) for rank, signals in zip(self._fold_rankers, references, strict=True)]

    def attack_model(self, signals: MarginSignals) -> MembershipResult:
        if not self._reference_signals:
            ranks = rank_within_class(signals, self._labels, self._holdout_labels)
            return MembershipResult(signals.forget, [ranks], [], is_calibrated=False)
        folds = [rank(signals) for rank in self._fold_rankers]
        return MembershipResult(signals.forget, folds, self._reference_ranks, self._is_calibrated)

    def attack_references(self, references: list[MarginSignals]) -> MembershipResult:
        """Attack the reference models themselves, and pool their ranks."""
        if self._reference_ranks:
            margins = MarginSignals.from_average(self._reference_signals).forget
            return MembershipResult(margins, self._reference_ranks, self._reference_ranks, is_calibrated=True)
        folds = [self.attack_model(signals).folds[0] for signals in references]
        return MembershipResult(references[0].forget, folds, [], is_calibrated=False)


@dataclass(frozen=True)
class SplitScores:
    """One model's per-record scores. `holdout` is empty without a holdout set."""

    forget: Floats
    holdout: Floats

    def rank_against_holdout(self) -> ControlRanks:
        classes = (np.zeros(len(scores), np.int64) for scores in (self.forget, self.holdout))
        return rank_within_class(MarginSignals(self.forget, {0: self.holdout}, self.holdout), *classes)


def rank_membership_scores(scores: SplitScores, controls: Sequence[SplitScores]) -> MembershipResult:
    """Rank the forget set in the holdout set. `controls` give the null AUC, which need not be 0.5."""
    control_ranks = [control.rank_against_holdout() for control in controls]
    return MembershipResult(scores.forget, [scores.rank_against_holdout()], control_ranks, is_calibrated=False)


def measure_excess_score(scores: SplitScores, controls: Sequence[SplitScores]) -> Measurement:
    """Measure how far scores from 0 to 1 exceed a baseline. It requires `controls` or holdout scores.

    The baseline is the controls' score on the same records, plus any advantage over them on the holdout set.
    """
    if controls:
        baselines = np.array([control.forget for control in controls])
        advantages = scores.holdout - np.mean([control.holdout for control in controls], axis=0)
    else:
        baselines, advantages = np.zeros((1, len(scores.forget))), scores.holdout
    advantage = estimate_mean(advantages).value or 0.0
    baselines = baselines + max(0.0, advantage)
    gap = compute_rate_difference(scores.forget, baselines)
    advantage_error = compute_rate_difference(advantages, 0.0).standard_error if len(advantages) else 0.0
    gap = replace(gap, standard_error=math.hypot(gap.standard_error, advantage_error), is_one_sided=True)
    return Measurement(estimate_mean(scores.forget), estimate_mean(baselines.mean(0).clip(0, 1)), gap, gap)
