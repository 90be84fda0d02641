"""Give the cells of a text file the types that a model was trained on, and hash rows whatever their types."""

import hashlib
from collections.abc import Callable, Set
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.tables.columns import parse_numbers
from untrain.tables.names import MISSING_VALUE_STRINGS, normalize_value

BOOLEANS = {"true": True, "false": False}
PLACEHOLDERS = ("?", "-")  # missing values that pandas.read_csv keeps as text by default
INTEGER_PATTERN = r"[-+]?\d{1,18}"


def parse_text_column(column: "pd.Series[Any]", known_strings: Set[str]) -> "pd.Series[Any]":
    """Infer numbers, booleans and missing values as pandas.read_csv does, unless the model knows the cells as text.

    `known_strings` are the model's categories. Their spelling is restored, such as a space after a delimiter.
    """
    codes, uniques = pd.factorize(column.fillna("").astype(str))
    cells, spellings = pd.Series(uniques).str.strip(), {text.strip(): text for text in sorted(known_strings)}
    is_known = cells.isin(spellings) & (cells != "")
    is_missing = cells.str.lower().isin(MISSING_VALUE_STRINGS)
    present = cells[~is_missing]
    is_categorical = is_known[~is_missing].mean() > 0.5
    values: pd.Series[Any]
    if not is_categorical and len(present) and present.str.lower().isin(BOOLEANS).all():
        values = cells.str.lower().map(BOOLEANS)
    elif not is_categorical and not is_missing.any() and present.str.fullmatch(INTEGER_PATTERN).all():
        values = cells.astype(np.int64)
    elif not (is_categorical or present.str.endswith("%").any() or np.isnan(parse_numbers(present)).any()):
        values = pd.Series(parse_numbers(present), present.index).reindex(cells.index)
    else:
        is_text = is_known | (cells.isin(PLACEHOLDERS) & (not is_categorical))
        values = cells.map(spellings).where(is_known, pd.Series(uniques)).mask(is_missing & ~is_text).astype("str")
    return values.iloc[codes].set_axis(column.index)


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8])


def _encode_numbers(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Fractions are rounded to float32, since parsers differ in the last bit of a float64."""
    with np.errstate(over="ignore"):
        rounded = np.where(values == np.round(values), values, values.astype(np.float32)) + 0.0
    return np.where(np.isnan(rounded), np.nan, rounded).astype("<f8").view("<u8")


def _encode_cell(value: Any) -> int:
    text = "" if pd.isna(value) is True else str(value).strip()
    try:
        number = np.nan if text.lower() in MISSING_VALUE_STRINGS else float(BOOLEANS.get(text.lower(), text))
    except ValueError:
        return _hash_text(text)
    return int(_encode_numbers(np.array([number]))[0])


def _encode_values(column: "pd.Series[Any]", encode: Callable[[Any], int]) -> NDArray[np.uint64]:
    hashable = column.map(lambda cell: str(list(cell)) if np.ndim(cell) else cell) if column.dtype == object else column
    codes, uniques = pd.factorize(hashable, use_na_sentinel=False)
    return np.array(list(map(encode, uniques)), "<u8")[codes]


def encode_column(column: "pd.Series[Any]") -> NDArray[np.uint64]:
    """Return 64 bits for each cell, which depend neither on the column's dtype nor on its other cells."""
    if pd.api.types.is_numeric_dtype(column.dtype):
        return _encode_numbers(column.to_numpy(np.float64, na_value=np.nan))
    return _encode_values(column, _encode_cell)


def encode_ids(column: "pd.Series[Any]") -> NDArray[np.uint64]:
    return _encode_values(column, lambda value: _hash_text(normalize_value(value)))


def hash_rows(columns: list[NDArray[np.uint64]]) -> list[bytes]:
    return [hashlib.sha256(row).digest() for row in np.ascontiguousarray(np.column_stack(columns))]
