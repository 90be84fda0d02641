"""Validate a model's probabilities or logits, and assign their columns to classes."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.evaluation.labels import find_class_indices, is_order_confirmed, merge_classes
from untrain.tables.columns import MISSING_CODE, get_sort_key
from untrain.tables.names import Indices, Mask, Matrix, format_cell
from untrain.tables.readers import describe_row, read_table, to_plain_column

ROUNDING_TOLERANCE = 0.005  # of a probability written with two decimals
CLASSES_HINT = "Name the class of each column, in order, with `classes` or --classes."


@dataclass(frozen=True)
class ClassScores:
    """`ranking_scores` orders the rows for each class as `probabilities` would without rounding to 0 or 1.

    A ranking score plus its column's offset is a threshold in the user's unit: a probability, or log-odds for logits.
    """

    classes: list[str]
    probabilities: Matrix  # [rows, classes]
    ranking_scores: Matrix
    offsets: tuple[float, ...]
    are_logits: bool
    is_order_assumed: bool = False  # the columns are unnamed, and another class order is plausible

    def __getitem__(self, rows: Indices | Mask | slice) -> "ClassScores":
        probabilities = self.probabilities[rows]
        ranking_scores = probabilities if self.ranking_scores is self.probabilities else self.ranking_scores[rows]
        return replace(self, probabilities=probabilities, ranking_scores=ranking_scores)

    def compute_log_losses(self, columns: Indices) -> NDArray[np.float64]:
        """Return −log p of one column per row. As in scikit-learn, p is clipped to [eps, 1 − eps]."""
        rows = np.arange(len(columns))
        if self.are_logits:
            return np.logaddexp(0, -self.ranking_scores[rows, columns].astype(float))
        epsilon = np.finfo(self.probabilities.dtype).eps
        return -np.log(np.clip(self.probabilities[rows, columns], epsilon, 1 - epsilon).astype(float))


def _compute_log_odds(logits: Matrix) -> tuple[Matrix, Matrix]:
    """Return the one-vs-rest log-odds of each class, and the probabilities."""
    rows, top = np.arange(len(logits)), logits.argmax(1)
    rest = logits.astype(float)
    rest[rows, top] = -np.inf
    second = rest.max(1)
    top_odds = logits[rows, top] - second - np.log(np.exp(rest - second[:, None]).sum(1))
    odds = rest - (logits[rows, top] + np.logaddexp(0, -top_odds))[:, None]  # log p of all but the top class
    probabilities = np.exp(odds)
    odds -= np.log1p(-probabilities)
    odds[rows, top], probabilities[rows, top] = top_odds, np.exp(-np.logaddexp(0, -top_odds))
    return odds, probabilities


def _read_matrix(source: Any) -> tuple[Matrix, list[str] | None]:
    """Return the values as [rows, columns], and the column names if there are any."""
    first_row = source[0] if isinstance(source, list) and source else source
    has_names = isinstance(first_row, Mapping) or hasattr(source, "columns") or hasattr(source, "column_names")
    table = read_table(source) if has_names else None
    try:
        values = np.asarray(to_plain_column(source) if table is None else table)
        values = np.stack(list(values)) if values.dtype == object and np.ndim(values[0]) else values
        values = values if values.dtype == np.float32 else values.astype(float, copy=False)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"`probabilities` is not a numeric matrix ({error}). Pass one column per class.") from error
    if values.ndim not in (1, 2) or values.size == 0:
        raise InputError(f"`probabilities` has the shape {values.shape}. Pass one column per class.")
    if table is not None:
        return values, None if isinstance(getattr(source, "columns", None), pd.RangeIndex) else list(table.columns)
    name = getattr(source, "name", None)
    return values.reshape(len(values), -1), [name] if isinstance(name, str) and values.ndim == 1 else None


def match_column_class(column: str, classes: Sequence[str]) -> str | None:
    """Return the longest class that occurs in a column name such as "p(fraud)"."""
    if (index := find_class_indices(classes, [column])[0]) != MISSING_CODE:
        return classes[index]
    pattern = r"(?<![^\W_])(?<!no[nt].){}(?![^\W_])"
    matches = (name for name in classes if re.search(pattern.format(re.escape(name)), column, re.IGNORECASE))
    return max(sorted(matches, key=column.__contains__, reverse=True), key=len, default=None)


def _resolve_column_classes(
    columns: list[str] | None, classes: Sequence[Any] | None, observed: list[str], width: int
) -> list[str] | None:
    """Return the class of each column, from `classes` or the column names; None if neither identifies them."""
    if isinstance(classes, Set | Mapping):
        raise InputError(f"`classes` is a {type(classes).__name__}. Pass a list, in the order of the columns.")
    declared = None if classes is None else list(map(format_cell, np.ravel(np.array(classes, object))))
    if columns is None or (columns == list(map(str, range(width))) and (declared or not set(columns) & set(observed))):
        return declared
    matches = [match_column_class(column, declared or observed) for column in columns]
    if declared:
        if width > 1 and matches != declared and set(matches) == set(declared):
            raise InputError(
                f"The columns {format_values(columns)} are in another order than `classes`, "
                f"{format_values(declared)}. Omit `classes`."
            )
        return declared
    if not any(matches):
        if width > 1:
            raise InputError(
                f"The probability columns {format_values(columns)} are not named after the classes "
                f"{format_values(observed)}. {CLASSES_HINT}"
            )
        return None
    # A column keeps its own name if it matches no observed class, or if a shorter name matches the same class.
    pairs = list(zip(columns, matches, strict=True))
    shortest = {name: min((column for column, match in pairs if match == name), key=len) for name in matches}
    return [match if match and shortest[match] == column else column for column, match in pairs]


def _get_conventional_classes(width: int, observed: list[str], *, has_text_labels: bool) -> tuple[list[str], bool]:
    """Return the classes of unnamed columns in ascending order, and whether that order is only an assumption.

    Class indices and booleans have one order. Names may be sorted, or in the order of a model's own label map.
    """
    index_names = list(map(str, range(max(2, width))))
    indices = find_class_indices(index_names, observed)[:-1]
    if (indices != MISSING_CODE).all() and (width <= 2 or 0 in indices):  # otherwise they might count from 1
        return index_names[-width:], has_text_labels and index_names != sorted(index_names)
    is_numeric = not any(get_sort_key(name)[0] for name in observed)
    if len(observed) == max(2, width) and (observed == sorted(observed) or not has_text_labels):
        return observed[-width:], not is_numeric or (width == 1 and observed[-1] != "1")
    cause = "sort in one order as text and in another by value" if len(observed) == width else "cannot be matched"
    raise InputError(
        f"The probabilities have {format_count(width, 'column')}, and there are {len(observed):,} classes "
        f"({format_values(observed)}), which {cause}. {CLASSES_HINT}"
    )


def _resolve_binary_classes(positive: str, observed: list[str]) -> list[str]:
    negatives = list(compress(observed, find_class_indices([positive], observed) == MISSING_CODE))
    if len(negatives) > 1:
        raise InputError(
            f"There is one probability column, for {positive!r}, but the classes are {format_values(observed)}. "
            "Pass one column per class; for two classes, name the positive class with `classes` or --classes."
        )
    return [negatives[0] if negatives else f"not {positive}", positive]


def _validate_probabilities(values: Matrix, table: pd.DataFrame | None) -> None:
    if values.min() < 0 or values.max() > 1:
        row, column = np.argwhere((values < 0) | (values > 1))[0]
        raise InputError(
            f"{describe_row(table, row)} has the probability {values[row, column]:g}, which is outside [0, 1]. "
            "Divide percentages by 100. For logits, pass logits=True or --logits."
        )
    sums, tolerance = values.sum(1), min(0.05, 1e-6 + ROUNDING_TOLERANCE * values.shape[1])
    if values.shape[1] > 1 and len(invalid_rows := np.flatnonzero(abs(sums - 1) > tolerance)):
        raise InputError(
            f"{describe_row(table, invalid_rows[0])} has probabilities that sum to {sums[invalid_rows[0]]:.3g}, not 1. "
            "Pass exactly one column for each of the model's classes."
        )


def read_scores(
    source: Any,
    classes: Sequence[Any] | None,
    observed: list[str],
    row_count: int,
    table: pd.DataFrame | None,
    *,
    logits: bool,
    has_text_labels: bool,
) -> ClassScores:
    """`observed` lists the classes of the labels and predictions. A single column scores the second of two classes."""
    values, columns = _read_matrix(source)
    if len(values) != row_count:
        raise InputError(f"There are {row_count:,} labels and {len(values):,} rows of probabilities. Pass one per row.")
    width = values.shape[1]
    names, is_assumed = _resolve_column_classes(columns, classes, observed, width), False
    if not names:
        sorted_classes = sorted(observed, key=get_sort_key)
        names, is_assumed = _get_conventional_classes(width, sorted_classes, has_text_labels=has_text_labels)
    names = _resolve_binary_classes(names[0], observed) if width == len(names) == 1 else names
    if len(names) != max(2, width) or len(merge_classes(names)) != len(names):
        raise InputError(
            f"There are {format_count(width, 'column')} of probabilities, and `classes` has {format_values(names)}. "
            "Name each column's class once."
        )
    if not np.isfinite(values.sum()):
        row = describe_row(table, np.flatnonzero(~np.isfinite(values.sum(1)))[0])
        raise InputError(f"{row} has a missing or infinite probability. Correct it, or remove the row.")
    probabilities, ranking_scores, offsets = values, values, (0.0,) * len(names)
    if logits:
        ranking_scores, probabilities = _compute_log_odds(values if width > 1 else np.hstack([0 * values, values]))
    else:
        _validate_probabilities(values, table)
        if width == 1:
            probabilities, ranking_scores = np.hstack([1 - values, values]), np.hstack([-values, values])
            offsets = (1.0, 0.0)
    return ClassScores(names, probabilities, ranking_scores, offsets, bool(logits), is_assumed)


def validate_column_order(scores: ClassScores, classes: list[str], y_true: Indices, y_pred: Indices | None) -> None:
    """Raise InputError if the order of the columns is an assumption that the data does not confirm."""
    if not scores.is_order_assumed:
        return
    columns = find_class_indices(scores.classes, classes)
    if not is_order_confirmed(scores.probabilities, columns[y_true], None if y_pred is None else columns[y_pred]):
        raise InputError(
            "The probability columns are unnamed, and the data does not confirm the order "
            f"{format_values(scores.classes)}. {CLASSES_HINT} For scikit-learn, pass classes=model.classes_."
        )


def validate_column_classes(
    scores: ClassScores, classes: list[str], y_true: Indices, y_pred: Indices, table: pd.DataFrame | None
) -> None:
    """Raise InputError if a label has no column, or if a class is never predicted where its column is the argmax."""
    columns = find_class_indices(scores.classes, classes)
    if len(rows := np.flatnonzero((y_true != MISSING_CODE) & (columns[y_true] == MISSING_CODE))):
        raise InputError(
            f"{describe_row(table, rows[0])} has the label {classes[y_true[rows[0]]]!r}, which has no column of "
            f"probabilities. The columns are for {format_values(scores.classes)}. Add its column, or correct `classes`."
        )
    top, predicted, width = scores.ranking_scores.argmax(1), columns[y_pred], len(scores.classes)
    agreements = np.bincount(top[top == predicted], minlength=width)
    expected = np.bincount(top, minlength=width) * np.bincount(predicted[predicted >= 0], minlength=width) / len(top)
    # Require 6 agreements expected by chance for the class; 1.5 suffice if no row of any class agrees.
    if len(swapped := np.flatnonzero((agreements == 0) & (expected >= (6 if agreements.any() else 1.5)))):
        row = np.flatnonzero((top == swapped[0]) & (y_pred != MISSING_CODE))[0]
        raise InputError(
            f"{describe_row(table, row)} is predicted as {classes[y_pred[row]]!r}, but its highest probability is for "
            f"{scores.classes[swapped[0]]!r}, and the two never agree on that class. The columns appear to be in "
            f"another order. {CLASSES_HINT}"
        )
