"""Parse and validate one model's labels, predictions and class scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.evaluation.labels import encode_labels, factorize_labels, find_class_indices, merge_classes
from untrain.evaluation.probabilities import ClassScores, read_scores, validate_column_classes, validate_column_order
from untrain.tables.columns import MISSING_CODE, describe_similar_names
from untrain.tables.names import MISSING_VALUE_STRINGS, Indices, Mask
from untrain.tables.readers import describe_row, to_plain_column


@dataclass(frozen=True, eq=False)
class Predictions:
    """`y_true` and `y_pred` index `classes`. They are MISSING_CODE only in unlabeled rows."""

    y_true: Indices
    y_pred: Indices
    classes: list[str]
    scores: ClassScores | None = None

    def __len__(self) -> int:
        return len(self.y_true)

    def __getitem__(self, rows: Indices | Mask) -> "Predictions":
        return Predictions(self.y_true[rows], self.y_pred[rows], self.classes, self.scores and self.scores[rows])

    @cached_property
    def is_labeled(self) -> Mask:
        return self.y_true != MISSING_CODE

    @cached_property
    def is_wrong(self) -> Mask:
        return self.is_labeled & (self.y_true != self.y_pred)

    def compute_confidences(self) -> NDArray[np.float64] | None:
        """Return the probability of each predicted class, which is NaN if it has none. None without `scores`."""
        if self.scores is None:
            return None
        columns = find_class_indices(self.scores.classes, self.classes)[self.y_pred]
        probabilities = self.scores.probabilities[np.arange(len(self)), columns].astype(np.float64)
        return np.where(columns == MISSING_CODE, np.nan, probabilities)

    @property
    def labeled_subset(self) -> "Predictions":
        return self if self.is_labeled.all() else self[self.is_labeled]

    def decode_classes(self, codes: Indices) -> NDArray[Any]:
        return np.array([*self.classes, ""], object)[codes]

    def remap_classes(self, classes: list[str]) -> "Predictions":
        indices = find_class_indices(classes, self.classes)
        return replace(self, y_true=indices[self.y_true], y_pred=indices[self.y_pred], classes=classes)


def parse_predictions(
    labels: Any,
    predictions: Any,
    probabilities: Any = None,
    classes: Sequence[Any] | None = None,
    table: pd.DataFrame | None = None,
    *,
    logits: bool = False,
) -> Predictions:
    """`predictions` defaults to the argmax of `probabilities`. `table` only identifies rows in error messages."""
    if probabilities is None and (predictions is None or classes is not None or logits):
        raise InputError("`probabilities` is required with `classes`, with `logits`, and without `predictions`.")
    # scikit-learn sorts string labels as text, even if they spell numbers.
    is_text = any(isinstance(label, str | bytes) for label in islice(to_plain_column(labels), 100))
    parse_scores = partial(read_scores, probabilities, classes, table=table, logits=logits, has_text_labels=is_text)
    scores = None
    if predictions is None:
        codes, label_names = factorize_labels(labels, "labels")
        scores = parse_scores(merge_classes(label_names), len(codes))
        validate_column_order(scores, label_names, codes, None)
        predictions = np.array(scores.classes, object)[scores.probabilities.argmax(1)]
    run = Predictions(*encode_labels(labels, predictions))
    if not run.is_labeled.any():
        raise InputError("No row has a label, so no metric can be computed. Check `labels`.")
    if len(unpredicted := np.flatnonzero(run.is_wrong & (run.y_pred == MISSING_CODE))):
        raise InputError(
            f"{describe_row(table, unpredicted[0])} has a label but no prediction "
            f"({format_count(len(unpredicted), 'row')} in all). Skipping such rows would bias the metrics: add their "
            "predictions, or remove them."
        )
    _reject_score_predictions(run, table)
    if probabilities is not None:
        if scores is None:
            scores = parse_scores(run.classes, len(run))
            validate_column_order(scores, run.classes, run.y_true, run.y_pred)
        validate_column_classes(scores, run.classes, run.y_true, run.y_pred, table)
    return replace(run, scores=scores)


def _find_one_sided_classes(run: Predictions) -> tuple[list[str], list[str]]:
    """Return the classes that occur only as labels, and those that occur only as predictions."""
    is_label, is_predicted = (np.bincount(y + 1, None, len(run.classes) + 1)[1:] > 0 for y in (run.y_true, run.y_pred))
    return list(compress(run.classes, is_label & ~is_predicted)), list(compress(run.classes, is_predicted & ~is_label))


def _reject_score_predictions(run: Predictions, table: pd.DataFrame | None) -> None:
    def is_fraction(name: str) -> bool:
        integer_digits, point, decimal_digits = name.removeprefix("-").replace(",", ".").partition(".")
        return bool(point) and (integer_digits + decimal_digits).isdecimal()

    fractions = list(filter(is_fraction, run.classes))
    if len(fractions) > 1 and set(fractions) <= set(_find_one_sided_classes(run)[1]):
        row = np.flatnonzero(run.y_pred == run.classes.index(fractions[0]))[0]
        raise InputError(
            f"{describe_row(table, row)} has the prediction {fractions[0]!r}, which looks like a score and matches no "
            "label. Pass scores as `probabilities` or --probabilities, and classes as predictions."
        )


def collect_label_warnings(run: Predictions) -> list[str]:
    """Return notes on unlabeled rows, and on signs that labels and predictions are spelled differently."""
    notes = []
    if unlabeled_count := len(run) - int(run.is_labeled.sum()):
        notes.append(f"Excluded because the label is missing: {format_count(unlabeled_count, 'row')}.")
    if not (run.y_true == run.y_pred).all():
        label_only, prediction_only = _find_one_sided_classes(run)
        if len(label_only) + len(prediction_only) == len(run.classes):
            labels, predictions = format_values(label_only, 3), format_values(prediction_only, 3)
            notes.append(f"No class is both a label, {labels}, and a prediction, {predictions}.")
        if markers := [name for name in label_only if name.casefold() in (*MISSING_VALUE_STRINGS, "-1")]:
            notes.append(f"The label {format_values(markers)} counts as a class. If it means missing, clear its cells.")
    return notes + describe_similar_names(run.classes, "classes")
