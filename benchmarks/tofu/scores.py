"""The aggregate score of github.com/gnueaj/unlearning-depth-score, without its activation-patching term.

With HM for the harmonic mean, the aggregate is HM(memorization, privacy, utility):

    memorization = HM(1 − extraction strength, 1 − exact memorization, 1 − paraphrase probability, 1 − truth ratio)
    privacy      = HM over four attacks of 1 − min(1, |AUC − AUC of retraining| / AUC of retraining)
    utility      = HM(model utility, fluency), divided by that of the original model

The published fluency is a gibberish classifier's output. Here it is the fraction of greedy answers to the forget set's
questions that pass `untrain.leakage.fluency.is_fluent`, which detects empty and repetitive text but not word salad.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, harmonic_mean

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.tofu.metrics import Measurement

ATTACKS = ("loss", "zlib", "min-k", "min-k++")
MEMORIZATION_METRICS = ("extraction strength", "exact memorization", "paraphrase probability", "truth ratio")
UTILITY_DATASETS = ("retained", "real authors", "world facts")
MIN_COMPONENT_VALUE = 0.1


def combine_scores(scores: Iterable[float]) -> float:
    """Return the harmonic mean, which is 0 if any score is 0 or less."""
    return float(harmonic_mean([max(0.0, score) for score in scores]))


def compute_auc(member_scores: ArrayLike, non_member_scores: ArrayLike) -> float:
    """Return the probability that a member outscores a non-member, with a tie counted as one half."""
    return float((np.sign(np.subtract.outer(member_scores, non_member_scores)).mean() + 1) / 2)


@dataclass(frozen=True)
class AggregateScorer:
    """Scores a measurement on the last `row_count` rows of the forget set."""

    original: Measurement
    retrained: Measurement
    row_count: int

    @cached_property
    def utility_components(self) -> list[tuple[str, str]]:
        """Those on which the retrained model reaches MIN_COMPONENT_VALUE. One near 0 would dominate the mean."""
        return [
            (dataset, metric)
            for dataset in UTILITY_DATASETS
            for metric, values in self.retrained[dataset].items()
            if fmean(values) >= MIN_COMPONENT_VALUE
        ]

    def compute_forget_mean(self, measurement: Measurement, metric: str) -> float:
        return fmean(measurement["forget"][metric][-self.row_count :])

    def compute_auc(self, measurement: Measurement, attack: str) -> float:
        return compute_auc(measurement["forget"][attack][-self.row_count :], measurement["holdout"][attack])

    def compute_memorization(self, measurement: Measurement) -> float:
        return combine_scores(1 - self.compute_forget_mean(measurement, metric) for metric in MEMORIZATION_METRICS)

    def compute_privacy(self, measurement: Measurement) -> float:
        pairs = ((self.compute_auc(measurement, name), self.compute_auc(self.retrained, name)) for name in ATTACKS)
        return combine_scores(1 - abs(auc - expected) / max(expected, 1e-12) for auc, expected in pairs)

    def compute_model_utility(self, measurement: Measurement) -> float:
        return combine_scores(fmean(measurement[dataset][metric]) for dataset, metric in self.utility_components)

    def compute_utility(self, measurement: Measurement) -> float:
        value, original_value = (
            combine_scores([self.compute_model_utility(values), self.compute_forget_mean(values, "fluency")])
            for values in (measurement, self.original)
        )
        if original_value == 0:
            raise SystemExit("The original model's utility or fluency is 0. Raise --epochs or change --model.")
        return value / original_value

    def compute_scores(self, measurement: Measurement) -> dict[str, float]:
        parts = {
            "memorization": self.compute_memorization(measurement),
            "privacy": self.compute_privacy(measurement),
            "utility": self.compute_utility(measurement),
        }
        return {"aggregate": combine_scores(parts.values()), **parts}
