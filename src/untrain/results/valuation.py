"""The results of `value`, `influence`, `diagnose` and `improve`. A row's `position` is its index, from 0."""

from dataclasses import dataclass
from typing import Literal

from untrain.results import Change, Document, Estimate, TabularDocument

VALUES_FORMAT = "untrain.values/1"
DIAGNOSIS_FORMAT = "untrain.diagnosis/1"
IMPROVEMENT_FORMAT = "untrain.improvement/1"
DRAWS_FORMAT = "untrain.draws/1"

ErrorReason = Literal["wrong-label", "no-class", "outlier", "weak-model", "conflict"]


@dataclass(frozen=True)
class GroupValue(Document):
    """The value of a group with `rows` rows. `standard_error` is None if the value was not sampled."""

    value: float
    standard_error: float | None
    rows: int


@dataclass(frozen=True)
class RowValue(Document):
    position: int
    value: float
    standard_error: float | None


@dataclass(frozen=True)
class ValuesResult(TabularDocument):
    """result.json of `value` and `influence`.

    Attributes:
        method, how, metric: The valuation method, the algorithm that computed it, and its utility metric.
        rows, validation_rows, undefined: The sizes of both sets, and the number of rows without a value.
        whole, nothing: The utility of the full and of the empty training set.
        draws, precision: The number of Monte Carlo samples, and the relative standard error that they reached.
        listed, worst: The number of suspect rows, and the first of them.
        groups: The value of each group, worst first.
    """

    MAIN_TABLE = "worst"

    format: str
    method: str
    how: str
    metric: str | None
    rows: int
    validation_rows: int
    undefined: int
    whole: float | None
    nothing: float | None
    draws: int | None
    precision: float | None
    listed: int
    worst: list[RowValue]
    groups: dict[str, GroupValue]
    notes: list[str]
    seed: int
    versions: dict[str, str]


@dataclass(frozen=True)
class LabelError(Document):
    """A likely label error.

    Attributes:
        position, label, suggestion: The row's index, its label, and the predicted label.
        chance, benefit: The probability of an error, and the expected number of neighbours that a fix corrects.
    """

    position: int
    label: str
    suggestion: str
    chance: float
    benefit: float


@dataclass(frozen=True)
class ConfusedClassPair(Document):
    """Two classes, and the `auc` with which the features separate them; 0.5 is chance."""

    first: str
    second: str
    auc: Estimate


@dataclass(frozen=True)
class ErrorExplanation(Document):
    """The likeliest `reason` for a misclassification. `nearest` has the indices of training rows."""

    position: int
    label: str
    prediction: str
    reason: ErrorReason
    nearest: list[int]
    remedy: str


@dataclass(frozen=True)
class DiagnosisResult(TabularDocument):
    """result.json of `diagnose`.

    Attributes:
        rows, classes: The number of rows, in total and per class.
        suspects: The likely label errors, the most useful to fix first.
        outlier_rows, other_rows: The indices of outliers, and of rows that may belong to no class.
        duplicate_sets, conflict_sets: The groups of duplicates, and those among them with several labels.
        rare_classes, merge: The minority classes, and the pairs of classes that are barely separable.
        out_of_scale, constant: Features whose spread is atypical, with its ratio; and constant features.
        sorted_by_label: Whether the rows are ordered by label.
        explained, explanations: The dataset whose misclassifications are explained, and the explanations.
    """

    MAIN_TABLE = "suspects"

    format: str
    rows: int
    classes: dict[str, int]
    suspects: list[LabelError]
    outlier_rows: list[int]
    duplicate_sets: list[list[int]]
    conflict_sets: list[list[int]]
    rare_classes: list[str]
    out_of_scale: dict[str, float]
    constant: list[str]
    sorted_by_label: bool
    merge: list[ConfusedClassPair]
    other_rows: list[int]
    explained: Literal["training", "validation"]
    explanations: list[ErrorExplanation]
    notes: list[str]
    seed: int
    versions: dict[str, str]


@dataclass(frozen=True)
class FixTrial(Document):
    """One fix, tried on top of those that earlier rounds `kept`. `gain` is paired over rows and seeds."""

    name: str
    round: int
    gain: Estimate
    kept: bool


@dataclass(frozen=True)
class LearningCurve(Document):
    """A slice's accuracy with each fraction (`shares`) of its rows. `gain` is from the last doubling."""

    name: str
    rows: int
    shares: list[float]
    accuracies: list[Estimate]
    gain: Estimate
    more_data: Literal["helps", "unlikely to help", "unclear"]


@dataclass(frozen=True)
class ImprovementResult(TabularDocument):
    """result.json of `improve`.

    Attributes:
        metric, estimator: The score, and the model that was trained to measure it.
        rows_before, rows_after: The size of the training set.
        validation, test: The change in the score. `validation` selected the fixes, so it is optimistically biased.
        steps, curves: Every trial, and the learning curves of weak slices.
        scaled, dropped: The columns to transform in new rows: by (x − center) / scale, and by removal.
    """

    MAIN_TABLE = "steps"

    format: str
    metric: str
    estimator: str
    rows_before: int
    rows_after: int
    validation: Change
    test: Change | None
    steps: list[FixTrial]
    scaled: dict[str, tuple[float, float]]
    dropped: list[str]
    curves: list[LearningCurve]
    notes: list[str]
    seed: int
    versions: dict[str, str]
