"""Infer a column's type (categorical, numeric, date or text) and parse its values."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from untrain.errors import InputError, format_values
from untrain.tables.names import (
    TEXT_COLUMNS,
    UNSPACED_SCRIPTS,
    Indices,
    estimate_word_counts,
    format_cell,
    normalize_column_name,
    normalize_value,
)
from untrain.tables.readers import describe_row, to_plain_column

MISSING_CODE = -1
TYPE_SAMPLE_SIZE = 2000  # rows used to infer a column's type

NUMBER_PATTERN = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf)$"
DATE_PATTERN = r"^(\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./ ](\d\d?|\pL{3})[-./ ]\d{4})([ T]\d\d?:.*)?$"
THOUSANDS_PATTERN = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
MULTIWORD_PATTERN = rf"\pL\S*\s+\S*\pL|[\p{{Hangul}}{UNSPACED_SCRIPTS}]{{2}}"


def factorize_column(values: Any) -> tuple[Indices, list[Any]]:
    """Return each row's code and the distinct values, with a fast path for each container type."""
    column = to_plain_column(values)
    if np.ndim(column[:1] if isinstance(column, list) else column) != 1:
        raise TypeError("not one value for each row")
    if isinstance(column, np.ndarray) and column.dtype.kind == "U" and len(column):
        buffer = pa.py_buffer(np.ascontiguousarray(column).view(np.uint8))
        encoded = pa.Array.from_buffers(pa.binary(column.itemsize), len(column), [None, buffer]).dictionary_encode()
        distinct = np.frombuffer(b"".join(encoded.dictionary.to_pylist()), column.dtype)
        return encoded.indices.to_numpy().astype(np.intp), distinct.tolist()
    if isinstance(column, list) and column and isinstance(column[0], str):
        code_by_value: dict[Any, int] = defaultdict(count().__next__)
        with suppress(ValueError):  # more than 256 distinct values
            byte_codes = bytes(map(code_by_value.__getitem__, column))
            return np.frombuffer(byte_codes, np.uint8).astype(np.intp), list(code_by_value)
    if isinstance(column, list):
        scalars = [value.item() for value in column] if column and hasattr(column[0], "detach") else column
        column = np.fromiter(scalars, object, len(scalars))
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return codes, distinct.tolist()


def get_sort_key(name: str) -> tuple[bool, float, str]:
    """Sort numbers by value, before text."""
    is_number = name.removeprefix("-").replace(".", "", 1).isdecimal()
    return not is_number, float(name) if is_number else 0, name


def encode_categories(values: Any) -> tuple[Indices, list[str]]:
    """Return each row's code and the sorted category names. A missing value has an empty name."""
    codes, distinct = factorize_column(values)
    keys = [normalize_value(format_cell(value)) for value in distinct]
    code_by_key = {key: code for code, key in enumerate(sorted(set(keys), key=get_sort_key))}
    return np.array([code_by_key[key] for key in keys], np.intp)[codes], list(code_by_key)


def describe_similar_names(names: Sequence[str], noun: str) -> list[str]:
    """Return a note on names that differ only in case, width, leading zeros or a final period, if any."""
    keys = [unicodedata.normalize("NFKC", name).casefold().rstrip(".").lstrip("0") for name in names]
    counts = Counter(key for key, name in zip(keys, names, strict=True) if name)
    similar = [name for key, name in sorted(zip(keys, names, strict=True)) if name and counts[key] > 1]
    note = f"These count as different {noun}: {format_values(similar)}. If they are the same, unify the spelling."
    return [note] if similar else []


def to_strings(column: "pd.Series[Any]") -> Any:
    """Return an Arrow string array, formatted as in a CSV file, with "" for missing values."""
    cells: Any = column
    if column.dtype.kind in "iufM":
        cells = column.astype(str).str.removesuffix(".0").where(column.notna(), "")
    elif not isinstance(column.dtype, pd.StringDtype):
        cells = [cell if type(cell) is str else format_cell(cell) for cell in column.tolist()]
    try:
        array = pa.array(cells, pa.large_string(), from_pandas=True).fill_null("")
    except UnicodeEncodeError as error:
        raise InputError(
            f"The column {column.name!r} has half of a character (a lone surrogate) in {error.object[:60]!r}, as in "
            "a truncated emoji. Remove it."
        ) from error
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def parse_numbers(column: "pd.Series[Any]") -> NDArray[np.float64]:
    """Parse to floats, with NaN for other cells. The decimal separator is inferred from the whole column."""
    if pd.api.types.is_numeric_dtype(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    return _parse_number_strings(to_strings(column))


def _parse_number_strings(cells: Any) -> NDArray[np.float64]:
    with suppress(pa.ArrowInvalid):
        return np.asarray(cells.cast(pa.float64()))
    cells = pc.replace_substring(pc.replace_substring_regex(cells, r"[\s\pZ']", ""), "−", "-")

    def has_match(pattern: str) -> bool:
        return bool(pc.match_substring_regex(cells, pattern).true_count)

    if has_match(r"^[-+]?((0|\d{4,}|\d+(\.\d{3})+),\d+|\d*,(\d{1,2}|\d{4,}|\d+[eE].*))%?$"):
        is_grouped = pc.match_substring_regex(cells, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")
        cells = pc.replace_substring(pc.if_else(is_grouped, pc.replace_substring(cells, ".", ""), cells), ",", ".")
    elif has_match(r"\d\.\d|,\d{3},"):
        is_grouped = pc.match_substring_regex(cells, THOUSANDS_PATTERN)
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, ",", ""), cells)
    scale = np.where(np.asarray(pc.ends_with(cells, "%")), 100, 1)
    cells = pc.utf8_rtrim(cells, "%")
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERN), cells, "nan")
    return np.asarray(cells.cast(pa.float64())) / scale


def parse_finite_numbers(table: pd.DataFrame, name: str) -> NDArray[np.float64]:
    values = parse_numbers(table[name])
    if len(invalid := np.flatnonzero(~np.isfinite(values))):
        raise InputError(
            f"{describe_row(table, invalid[0])} has {table[name].tolist()[invalid[0]]!r} in the column {name!r}, where "
            "a number is needed. Use a format such as 1234.5."
        )
    return values


def is_scalar_column(column: "pd.Series[Any]") -> bool:
    """Return whether the cells are scalars, as opposed to lists, dicts or images."""
    return column.dtype != object or all(map(pd.api.types.is_scalar, column.dropna().iloc[:5]))


def is_string_column(column: "pd.Series[Any]") -> bool:
    return pd.api.types.is_string_dtype(column.dtype) and is_scalar_column(column)


def _sample_rows(column: "pd.Series[Any]") -> "pd.Series[Any]":
    stride = len(column) // TYPE_SAMPLE_SIZE
    return column.iloc[::stride] if stride > 1 else column


def _sample_cells(column: "pd.Series[Any]") -> Any:
    """Return the non-empty cells of `_sample_rows`, as an Arrow array."""
    cells = to_strings(_sample_rows(column))
    return cells.filter(pc.not_equal(cells, ""))


def _are_single_words(cells: Any) -> bool:
    """Return whether all cells are ASCII without spaces. Compiling a Unicode pattern costs 20 times as much."""
    return not (pc.ascii_is_printable(cells).false_count or pc.match_substring(cells, " ").true_count)


def is_mostly_numeric(column: "pd.Series[Any]") -> bool:
    """Return whether most cells are numbers, so that a typo does not change the inferred type."""
    if column.dtype.kind in "iuf":
        numbers = parse_numbers(_sample_rows(column))
        return bool(np.isfinite(numbers).sum() > np.sum(~np.isnan(numbers)) / 2)
    cells = _sample_cells(column)
    return bool(np.isfinite(_parse_number_strings(pc.replace_substring(cells, ",", ""))).sum() > len(cells) / 2)


def is_date_column(column: "pd.Series[Any]") -> bool:
    cells = _sample_cells(column)
    return bool(pc.match_substring_regex(cells, DATE_PATTERN).true_count > len(cells) / 2)


def is_free_text(column: "pd.Series[Any]") -> bool:
    """Return whether cells rarely repeat, and many have several words or use a script without spaces."""
    if not is_string_column(column):
        return False
    cells = _sample_cells(column)
    multiword_count = 0 if _are_single_words(cells) else pc.match_substring_regex(cells, MULTIWORD_PATTERN).true_count
    is_varied_text = multiword_count > len(cells) / 3 and len(cells.unique()) > min(100, len(cells) / 2)
    return bool(is_varied_text) or is_prose(column)


def is_prose(column: "pd.Series[Any]") -> bool:
    """Return whether the column is the row's input text, as opposed to a place name or a sparse comment."""
    if not is_string_column(column):
        return False
    cells = _sample_cells(column)
    if len(cells) <= len(_sample_rows(column)) / 2:
        return False
    if normalize_column_name(column.name) in TEXT_COLUMNS:
        return True
    is_long = not _are_single_words(cells) and estimate_word_counts(cells).mean() > 3
    return bool(is_long and len(cells.unique()) > min(20, len(cells) / 2))
