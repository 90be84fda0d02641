"""Canonical forms of labels, ids and column names, and the splitting of text into terms.

A term is a word, or a character n-gram in scripts that have no spaces between words.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from untrain.errors import InputError

Indices = NDArray[np.intp]  # row indices or category codes
Mask = NDArray[np.bool_]
Matrix = NDArray[np.floating[Any]]

LABEL_NAMES = ("label", "labels", "y", "target")
LABEL_COLUMNS = (*LABEL_NAMES, "class", "category", "intent", "정답")
TEXT_COLUMNS = ("text", "sentence", "content", "question", "utterance", "review", "문장")
INDEX_COLUMNS = ("id", "ids", "position", "positions", "index")
ROW_ID_COLUMNS = (*INDEX_COLUMNS, "idx", "row", "rowid", "uid", "uuid", "번호")
MISSING_VALUE_STRINGS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
UNNAMED_COLUMN_FORMAT = "(unnamed {})"  # for an empty header cell
FLOAT64_INTEGER_LIMIT = 2**53  # from here on, several integers round to the same float
# How pandas and Excel write an integer that they have rounded: 9007199254740992.0, 1.3448e+18 or 1,23457E+11.
ROUNDED_INTEGER_PATTERN = re.compile(r"\s*-?(\d{16,}[.,]0|\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d))\s*")
EMAIL_PATTERN = re.compile(r"[^@\s]+@[^@\s]+\.[^@\s]+")
CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def decode_bytes(value: Any) -> Any:
    """Return a byte string of UTF-8 text as str. Binary data and other types are returned unchanged."""
    if isinstance(value, bytes) and not CONTROL_BYTE_PATTERN.search(value):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value


def format_label(label: Any) -> str:
    """1, 1.0, "1" and b"1" are one label. A float that may have been rounded never equals an integer."""
    if isinstance(label, bool) or not isinstance(label, Real):
        return str(decode_bytes(label))
    if isinstance(label, Integral):
        return str(int(label))
    if abs(float(label)) >= FLOAT64_INTEGER_LIMIT:
        return np.format_float_scientific(float(label), trim="-")
    return str(int(float(label))) if float(label).is_integer() else str(label)


def _is_rounded(value: Any, float_limit: int) -> bool:
    if isinstance(value, float | np.floating):
        limit = float_limit if isinstance(value, float) else 2 ** (np.finfo(type(value)).nmant + 1)
        return limit <= abs(float(value)) < float("inf")
    text = decode_bytes(value)
    if not isinstance(text, str) or not ROUNDED_INTEGER_PATTERN.fullmatch(text):
        return False
    return "+" in text or abs(float(text.replace(",", "."))) >= FLOAT64_INTEGER_LIMIT


def validate_exact_ids(values: Iterable[Any], source: str) -> None:
    """Raise InputError if an id has lost digits to floating point, so that it could stand for several ids.

    Args:
        values: A list, array, Series or tensor. Pass it before `tolist()`, which hides a dtype such as float32.
        source: Starts the error message, as in "The column 'user'".
    """
    dtype_name = str(getattr(values, "dtype", "")).lower().removeprefix("torch.")
    float_limit = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}.get(dtype_name, FLOAT64_INTEGER_LIMIT)
    for value in values.tolist() if hasattr(values, "tolist") else values:
        if _is_rounded(value, float_limit):
            raise InputError(
                f"{source} has the id {value!r}, a floating-point number that has lost its last digits and could "
                "match other records. Export the ids again as integers or text: dtype=str in pandas, or the cell "
                "format Text in Excel."
            )


def format_cell(value: Any) -> str:
    return "" if pd.isna(value) is True else format_label(value)


def normalize_column_name(name: Any) -> str:
    """Return `name` case-folded, without whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", str(decode_bytes(name))).casefold())


def match_column_name(columns: Iterable[str], *names: str) -> str | None:
    """Return the column that matches the earliest of `names` after normalization, or None."""
    column_names = list(columns)
    columns_by_key = {normalize_column_name(name): name for name in column_names}
    for name in names:
        if (key := normalize_column_name(name)) in columns_by_key:
            return name if name in column_names else columns_by_key[key]
    return None


def is_unnamed(name: str) -> bool:
    """Return whether `name` replaces an empty header, as that of an index written by pandas."""
    return normalize_column_name(name).startswith(("(unnamed", "unnamed:"))


def is_row_id_column(name: str) -> bool:
    """Return whether `name` denotes a column that identifies rows."""
    return is_unnamed(name) or normalize_column_name(name) in ROW_ID_COLUMNS


def is_id_column_name(name: str) -> bool:
    """Return whether `name` denotes any id, including one that many rows share, such as a customer id."""
    return is_row_id_column(name) or bool(re.search(r"[\s_-](?i:id|no)$|[a-z]I[dD]$", name))


def normalize_value(value: Any) -> str:
    """Return the key for matching ids. Stray whitespace or invisible characters must not prevent a match."""
    if type(value) is int or (type(value) is str and value.isascii() and value.isalnum()):
        return str(value)  # most ids, which the steps below leave unchanged
    scalar = value.item() if getattr(value, "ndim", None) == 0 else value
    text = format_label(scalar)
    if not text.isprintable():
        text = "".join(character for character in text if character.isprintable() or character.isspace())
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return text[:-2] if re.fullmatch(r"-?\d+[.,]0", text) else text  # pandas writes integers as 1.0


def contains_text(text: str, substring: str) -> bool:
    """Return whether `text` contains `substring`, ignoring differences in whitespace."""
    return substring in text or normalize_value(substring) in normalize_value(text)


PUNCTUATION = ".,;:!?\"'()[]{}<>…。、“”‘’*，．；：！？（）［］「」『』《》〈〉【】・～"  # noqa: RUF001
# Bodies of RE2 character classes. Chinese and Japanese have about 2 code points in a word, and the abugidas about 5.
HAN = r"\p{Han}"
HAN_AND_KANA = HAN + r"\p{Hiragana}\p{Katakana}ー"
ABUGIDAS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
UNSPACED_SCRIPTS = HAN_AND_KANA + ABUGIDAS
NGRAM_LENGTHS = {HAN: 1, HAN_AND_KANA: 2, ABUGIDAS: 4}


def estimate_word_counts(cells: Any) -> Any:
    """Return the approximate number of words in each string of an Arrow array, as a NumPy array."""

    def count_matches(pattern: str) -> Any:
        return pc.count_substring_regex(cells, pattern).to_numpy()

    unspaced_counts = count_matches(f"[{HAN_AND_KANA}]") / 2 + count_matches(f"[{ABUGIDAS}]") / 5
    return np.maximum(count_matches(r"\s+") + 1, unspaced_counts + (unspaced_counts > 0) * count_matches(r"\w+"))


def _extract_ngrams(cells: Any, script: str, length: int) -> tuple[Indices, Any]:
    """Return the row index and the text of each n-gram that consists only of characters of `script`."""
    runs = pc.replace_substring_regex(cells, f"[^{script}]+", " ")
    code_points = np.frombuffer(" ".join([*runs.to_pylist(), " " * length]).encode("utf-32-le"), "<u4")
    windows = np.lib.stride_tricks.sliding_window_view(code_points, length)
    starts = np.flatnonzero((windows != ord(" ")).all(axis=1))
    row_ends = np.cumsum(pc.utf8_length(runs).to_numpy() + 1)
    ngrams = np.ascontiguousarray(windows[starts]).view(f"<U{length}").ravel()
    return row_ends.searchsorted(starts, "right"), pa.array(ngrams, pa.string()).cast(pa.large_string())


def _iterate_terms(cells: Any) -> Iterator[tuple[Indices, Any]]:
    if pc.match_substring_regex(cells, f"[{UNSPACED_SCRIPTS}]").true_count:
        yield from (_extract_ngrams(cells, script, length) for script, length in NGRAM_LENGTHS.items())
        cells = pc.replace_substring_regex(cells, f"[{UNSPACED_SCRIPTS}]+", " ")
    words = pc.utf8_split_whitespace(cells)
    yield pc.list_parent_indices(words).to_numpy(), pc.utf8_trim(pc.list_flatten(words), PUNCTUATION)


def extract_terms(cells: Any) -> tuple[Indices, Any]:
    """Return the row index of each term occurrence in an Arrow string array, and the lowercase terms."""
    row_indices, terms = zip(*_iterate_terms(pc.utf8_lower(cells)), strict=True)
    chunks = [chunk for array in terms for chunk in getattr(array, "chunks", [array])]
    return np.concatenate(row_indices), pa.concat_arrays(chunks)


def extend_ngram(term: str, cells: Any, max_length: int = 16) -> str:
    """Extend an n-gram to the longest phrase around it that all `cells` contain. A word is returned unchanged."""

    def is_unspaced(text: str) -> bool:
        return bool(pc.match_substring_regex(text, f"^[{UNSPACED_SCRIPTS}]+$").as_py())

    if not is_unspaced(term):
        return term
    example = cells[0].as_py()
    start = example.index(term)
    stop = start + len(term)
    for start_step, stop_step in ((0, 1), (-1, 0)):
        while stop - start < max_length and start + start_step >= 0 and stop + stop_step <= len(example):
            phrase = example[start + start_step : stop + stop_step]
            if not is_unspaced(phrase) or pc.match_substring(cells, phrase).false_count:
                break
            start, stop = start + start_step, stop + stop_step
    return str(example[start:stop])
