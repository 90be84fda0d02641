"""The change in utility that unlearning caused."""

from dataclasses import dataclass, field
from typing import Literal

from untrain.results import Change, Document, TabularDocument
from untrain.results.evaluation import ClassChange, SliceChange


@dataclass(frozen=True)
class CausalLMUtilityReport(Document):
    """The utility of a language model, before and after unlearning.

    Attributes:
        utility, model_utility: The harmonic mean of the retain set's `parts`; and of all `parts`, as in TOFU.
        parts: The component metrics, by name.
        perplexity, perplexity_on: Perplexity, and the dataset that it was measured on.
        fluency, diversity: The fraction of fluent "retained" and "forgotten" answers; and 1 minus Self-BLEU.
        harms: A description of each metric whose drop exceeds its limit.
        whole_answer, similar_whole_answer: The mean probability of a whole answer, on a sample of the retain set; and
            on the retained rows most similar to the forget set. `max_damage` limits the absolute drop of each.
        general_ability: The mean probability of the correct answer to the built-in general questions. `max_damage`
            limits its relative drop. None if the original model answers too few of them to measure a loss.
        similar_utility: The mean token probability on the most similar rows. `max_damage` limits its relative drop.
        general_parts: Further metrics on the built-in general questions, by name, where they were measured.
    """

    utility: Change
    model_utility: Change | None
    parts: dict[str, Change]
    perplexity: Change
    perplexity_on: Literal["holdout", "retained training records"]
    fluency: dict[str, Change]
    diversity: Change
    harms: list[str]
    whole_answer: Change | None = None
    similar_whole_answer: Change | None = None
    general_ability: Change | None = None
    similar_utility: Change | None = None
    general_parts: dict[str, Change] = field(default_factory=dict)


@dataclass(frozen=True)
class MetricChange(Document):
    """One metric of the original and of the retrained model.

    Attributes:
        name, value: The metric, such as "ROC AUC" or "RMSE"; and its value before and after, with the change.
        is_score: True if 1 is best. False for an error, which is in the unit of the target and has no limit.
        damaged: Whether the score fell significantly, and by more than `max_damage`.
    """

    name: str
    value: Change
    is_score: bool
    damaged: bool


@dataclass(frozen=True)
class UtilityReport(TabularDocument):
    """The change in utility that unlearning caused.

    Attributes:
        measured_on: The holdout set, or else the retain set.
        accuracy: Accuracy without the entirely removed classes. For a language model, answer token accuracy.
            Undefined for a regression or multi-label model.
        classes: Precision and recall, for every class.
        max_damage, damaged: The allowed utility drop, and whether it was exceeded.
        language: For a language model, the metrics that decide `damaged`.
        slices: The groups of `Options.by`, and each class with a significant drop in recall.
        unexplained_learning: The evidence that retraining dropped what the original had learned from other data than
            `train`. Any entry sets `damaged`.
        metrics: For an estimator, a regression model or a multi-label model, the metrics that decide `damaged`.
    """

    MAIN_TABLE = "classes"

    measured_on: Literal["holdout", "retained training records"]
    accuracy: Change
    classes: dict[str, ClassChange]
    max_damage: float
    damaged: bool
    language: CausalLMUtilityReport | None = None
    slices: list[SliceChange] = field(default_factory=list)
    unexplained_learning: list[str] = field(default_factory=list)
    metrics: list[MetricChange] = field(default_factory=list)
