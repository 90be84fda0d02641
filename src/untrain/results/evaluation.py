"""The results of `evaluate`, `find_slices`, `compare` and `split`."""

from dataclasses import dataclass
from typing import Literal

from untrain.results import Change, Document, Estimate, TabularDocument

EVALUATION_FORMAT = "untrain.evaluation/1"
COMPARISON_FORMAT = "untrain.comparison/1"
SPLIT_FORMAT = "untrain.split/1"
_CLASS_SLICE_PREFIX = "recall of "  # part of the stored format


@dataclass(frozen=True)
class Rates(Document):
    precision: Estimate
    recall: Estimate
    f1: Estimate
    specificity: Estimate
    fpr: Estimate
    fnr: Estimate


@dataclass(frozen=True)
class ClassMetrics(Rates):
    """The metrics of one class. `support` is the number of rows with its label."""

    support: int
    false_positives: int
    false_negatives: int


@dataclass(frozen=True)
class OperatingPoint(Document):
    """The metrics of predicting a class wherever its score is at least `threshold`."""

    threshold: float
    recall: Estimate
    precision: Estimate
    fpr: Estimate


@dataclass(frozen=True)
class RecallThreshold(OperatingPoint):
    """The highest threshold that reaches a target recall on these rows.

    Attributes:
        wanted: The target recall.
        safe: A threshold that reaches it on new rows with 95% confidence. None if the class has too few rows.
    """

    wanted: float
    safe: float | None


@dataclass(frozen=True)
class RankingMetrics(Document):
    """One-vs-rest metrics. `curve` has the points of the ROC and PR curves, and is empty for a group."""

    roc_auc: Estimate
    average_precision: Estimate
    threshold: RecallThreshold | None
    curve: list[OperatingPoint]


@dataclass(frozen=True)
class CalibrationBin(Document):
    """The mean predicted probability (`stated`) of a bin, and its `observed` frequency."""

    stated: float
    observed: Estimate


@dataclass(frozen=True)
class ProbabilityMetrics(Document):
    """`calibration` is for the `positive` class of a binary task, and otherwise for the top class."""

    log_loss: Estimate
    calibration_error: Estimate
    calibration: list[CalibrationBin]
    positive: str | None
    classes: dict[str, RankingMetrics]


@dataclass(frozen=True)
class Metrics(Document):
    """Classification metrics. `confusion[label][prediction]` is a row count; empty cells are omitted."""

    rows: int
    accuracy: Estimate
    balanced_accuracy: Estimate
    classes: dict[str, ClassMetrics]
    averages: dict[Literal["macro", "weighted", "micro"], Rates]
    confusion: dict[str, dict[str, int]]
    probabilities: ProbabilityMetrics | None


@dataclass(frozen=True)
class GroupMetrics(Metrics):
    """The metrics of the rows with the values `by`. `gap` is their accuracy minus that of all other rows."""

    name: str
    by: dict[str, str]
    gap: Estimate


@dataclass(frozen=True)
class SliceFinding(Document):
    """A slice with a significantly higher error rate.

    Attributes:
        description, size: The slice's condition, and its total row count.
        error_rate, elsewhere: The error rates of the slice and of its complement, on rows held out from the search.
        p_value: Corrected for the number of slices that were tested on those rows.
        examples: The indices of some misclassified rows.
    """

    description: str
    size: int
    error_rate: Estimate
    elsewhere: Estimate
    p_value: float
    examples: list[int]


@dataclass(frozen=True)
class TrainingOverlap(Document):
    """The evaluated rows that also occur in the training data.

    Attributes:
        columns, rows: The compared columns, and the number of exact duplicates.
        near: The number of rows that differ only in case, spaces or final punctuation.
        accuracy, accuracy_elsewhere: The accuracy on both kinds of duplicate, and on all other rows.
    """

    columns: list[str]
    rows: int
    near: int
    accuracy: Estimate
    accuracy_elsewhere: Estimate


@dataclass(frozen=True)
class EvaluationResult(Metrics, TabularDocument):
    """result.json of `evaluate`, with the fields of `Metrics`.

    Attributes:
        unlabelled: The number of rows that were skipped because they have no label.
        groups, slices: The metrics per group of `by`; and the error slices, or None if there was no search.
        overlap: The overlap with `train`, if that was given.
    """

    MAIN_TABLE = "classes"
    DISPLAY_COLUMNS = ("support", "precision", "recall", "f1")

    format: str
    unlabelled: int
    groups: list[GroupMetrics]
    slices: list[SliceFinding] | None
    overlap: TrainingOverlap | None
    notes: list[str]
    seed: int
    versions: dict[str, str]


@dataclass(frozen=True)
class ClassChange(Document):
    precision: Change
    recall: Change
    support: int


@dataclass(frozen=True)
class SliceChange(Document):
    """The change in accuracy on a subset of the rows.

    Attributes:
        name, size: The slice's description and its row count.
        found, accuracy: Whether a search found the slice; `accuracy` is then measured on held-out rows.
        damaged: Whether the drop exceeds `max_damage`, with 95% confidence jointly over all slices.
    """

    name: str
    found: bool
    size: int
    accuracy: Change
    damaged: bool

    @property
    def is_class_recall(self) -> bool:
        """Whether the slice is a class or a group of classes, named by `format_class_slice_name`."""
        return self.name.startswith(_CLASS_SLICE_PREFIX)


def format_class_slice_name(classes: str) -> str:
    """Return the stored slice name for `classes`, such as "class 5" or "the 20 rarest classes"."""
    return _CLASS_SLICE_PREFIX + classes


@dataclass(frozen=True)
class ComparisonResult(TabularDocument):
    """result.json of `compare`.

    Attributes:
        rows, left_out: The number of paired rows, and of each run's rows that the other lacks.
        accuracy, classes, slices: The paired changes overall, per class and per slice.
        broken, fixed, p_value: The rows that became incorrect, and correct; and McNemar's exact test on them.
        max_damage, damaged: The allowed drop in accuracy, and whether it was exceeded.
    """

    MAIN_TABLE = "classes"
    DISPLAY_COLUMNS = ("support", "recall_before", "recall_after", "recall_change", "precision_change")

    format: str
    rows: int
    left_out: tuple[int, int]
    accuracy: Change
    broken: int
    fixed: int
    p_value: float
    classes: dict[str, ClassChange]
    slices: list[SliceChange]
    max_damage: float | None
    damaged: bool
    notes: list[str]
    seed: int
    versions: dict[str, str]

    @property
    def exit_code(self) -> int:
        return int(self.damaged)


@dataclass(frozen=True)
class FileOverlap(Document):
    """The number of rows of `file` that are duplicates (`rows`) or `near` duplicates of rows in `other`."""

    file: str
    other: str
    rows: int
    near: int


@dataclass(frozen=True)
class SplitResult(TabularDocument):
    """result.json of `split`.

    Attributes:
        train, test, classes: The sizes of the two sets, in total and per class.
        unlabelled: The number of rows without a label, which go to the training set.
        compared: The columns that define a duplicate.
        duplicates, conflicts: The number of repeated rows, and of inputs with several labels.
        overlap, shared: The number of test rows that occur in the training set; and the overlaps between files.
    """

    MAIN_TABLE = "classes"

    format: str
    train: int
    test: int
    classes: dict[str, tuple[int, int]]
    unlabelled: int
    compared: list[str]
    duplicates: int
    conflicts: int
    overlap: int
    shared: list[FileOverlap]
    seed: int
    versions: dict[str, str]


@dataclass(frozen=True)
class RowExcerpt:
    """Rows for a report, as text. The keys of `rows` identify a confusion matrix cell, a slice or a list."""

    columns: list[str]
    rows: dict[object, list[list[str]]]
