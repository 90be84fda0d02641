"""Encode labels of any type as indices into one list of classes, and verify the class order of probability columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from untrain.errors import InputError
from untrain.tables.columns import MISSING_CODE, factorize_column, get_sort_key
from untrain.tables.names import Indices, Mask, Matrix, format_cell, normalize_value

BOOLEAN_KEYS = {"true": "1", "false": "0"}
MIN_CLASS_ROWS = 5
MIN_Z_SCORE = 2.5


def compute_class_keys(spellings: Iterable[str]) -> dict[str, str]:
    """Map each spelling to its class key. Booleans ignore case, and equal 0 and 1 if there is no other class."""
    keys = {name: normalize_value(name) for name in spellings}
    keys = {name: key.casefold() if key.casefold() in BOOLEAN_KEYS else key for name, key in keys.items()}
    if set(keys.values()) <= {*BOOLEAN_KEYS, *BOOLEAN_KEYS.values(), ""}:
        return {name: BOOLEAN_KEYS.get(key, key) for name, key in keys.items()}
    return keys


def find_class_indices(classes: Sequence[str], names: Sequence[str]) -> Indices:
    """Return each name's index in `classes`, plus a last entry that maps the index MISSING_CODE (-1) to itself."""
    keys = compute_class_keys([*classes, *names])
    index_by_key = {keys[name]: index for index, name in enumerate(classes)}
    return np.array([*(index_by_key.get(keys[name], MISSING_CODE) for name in names), MISSING_CODE], np.intp)


def merge_classes(*spellings: Sequence[str]) -> list[str]:
    """Return the sorted union of the classes, each under its first spelling."""
    keys = compute_class_keys(name for names in spellings for name in names)
    first_spellings = {key: name.strip() for name, key in reversed(keys.items()) if key}
    return sorted(first_spellings.values(), key=get_sort_key)


def factorize_labels(values: Any, role: str) -> tuple[Indices, list[str]]:
    try:
        codes, distinct_values = factorize_column(values)
    except TypeError as error:
        raise InputError(
            f"The {role} must be one class per row. For scores or one-hot rows, pass their argmax, "
            "or pass the scores as `probabilities`."
        ) from error
    return codes, list(map(format_cell, distinct_values))


def encode_labels(labels: Any, predictions: Any) -> tuple[Indices, Indices, list[str]]:
    """Return `y_true`, `y_pred` and the classes that both index."""
    y_true, true_names = factorize_labels(labels, "labels")
    y_pred, predicted_names = factorize_labels(predictions, "predictions")
    if len(y_true) != len(y_pred):
        raise InputError(
            f"There are {len(y_true):,} labels and {len(y_pred):,} predictions, so the rows from index "
            f"{min(len(y_true), len(y_pred)):,} cannot be paired. Pass one of each per row."
        )
    classes = merge_classes(true_names, predicted_names)
    y_true = find_class_indices(classes, true_names)[y_true]
    return y_true, find_class_indices(classes, predicted_names)[y_pred], classes


def _find_confirmed_columns(probabilities: Matrix, columns: Indices) -> Mask:
    """Return whether each column's mean is significantly higher in the rows of its own class than in any other's."""
    class_count = probabilities.shape[1]
    is_known = columns >= 0
    columns = columns[is_known]
    row_counts = np.bincount(columns, minlength=class_count)
    divisors = np.maximum(row_counts, 1)
    confirmed = np.zeros(class_count, bool)
    for index in np.flatnonzero(row_counts >= MIN_CLASS_ROWS):
        values = probabilities[is_known, index].astype(float)
        means = np.bincount(columns, values, class_count) / divisors
        variances = np.bincount(columns, (values - means[columns]) ** 2, class_count) / divisors**2  # of the means
        is_higher = means[index] - means > MIN_Z_SCORE * np.sqrt(variances[index] + variances) + 1e-12
        is_other = (row_counts > 0) & (np.arange(class_count) != index)
        confirmed[index] = is_other.any() and is_higher[is_other].all()
    return confirmed


def is_order_confirmed(probabilities: Matrix, label_columns: Indices, predicted_columns: Indices | None) -> bool:
    """Return whether the data rules out every other assignment of classes to columns.

    Args:
        probabilities: Shape [rows, classes].
        label_columns: The assumed column of each row's label, or -1 where it is missing.
        predicted_columns: The same for the user's predictions, if there are any.
    """
    class_count = probabilities.shape[1]
    confirmed = _find_confirmed_columns(probabilities, label_columns)
    if predicted_columns is not None:
        confirmed |= _find_confirmed_columns(probabilities, predicted_columns)
        rows = np.flatnonzero(predicted_columns >= 0)
        is_maximum = probabilities[rows] == probabilities[rows].max(axis=1, keepdims=True)
        if is_maximum[np.arange(len(rows)), predicted_columns[rows]].all():
            confirmed[predicted_columns[rows][is_maximum.sum(axis=1) == 1]] = True
    return bool(confirmed.sum() >= class_count - 1)
