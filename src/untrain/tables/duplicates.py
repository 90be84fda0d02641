"""Detect duplicate rows within a table or across tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from untrain.errors import InputError
from untrain.tables.columns import is_prose, parse_numbers, to_strings
from untrain.tables.names import FLOAT64_INTEGER_LIMIT, UNSPACED_SCRIPTS, Indices, is_id_column_name
from untrain.tables.readers import find_column


@dataclass(frozen=True)
class InputColumns:
    """The model's input columns. Rows are compared by `columns`, or by `fallback_columns` if those are empty."""

    columns: list[str]
    fallback_columns: list[str]

    @classmethod
    def from_table(
        cls, table: pd.DataFrame, candidate_columns: Sequence[str], requested_columns: Sequence[str] | None = None
    ) -> "InputColumns":
        """Use `requested_columns`, or else the text columns, or else all columns except ids."""
        if requested_columns:
            return cls([find_column(table, name) for name in requested_columns], [])
        if not candidate_columns:
            raise InputError(
                "There is no column beside the label to identify duplicates. Add the text or the features."
            )
        non_ids = [name for name in candidate_columns if not is_id_column_name(name)] or list(candidate_columns)
        prose = [name for name in non_ids if is_prose(table[name])]
        return cls(prose, [name for name in non_ids if name not in prose]) if prose else cls(non_ids, [])

    def compute_keys(self, tables: Sequence[pd.DataFrame], *, normalize: bool) -> list[Indices]:
        keys = compute_duplicate_keys(tables, self.columns, normalize=normalize)
        blank_masks = [
            np.all([np.asarray(pc.equal(to_strings(table[find_column(table, name)]), "")) for name in self.columns], 0)
            for table in tables
        ]
        if not (self.fallback_columns and any(map(np.any, blank_masks))):
            return keys
        fallback_keys = compute_duplicate_keys(tables, self.fallback_columns, normalize=normalize)
        offset = sum(map(len, tables))  # keeps the two ranges of keys disjoint
        return [np.where(blank_masks[i], offset + fallback_keys[i], keys[i]) for i in range(len(tables))]


def _parse_quantities(column: "pd.Series[Any]") -> NDArray[np.float64] | None:
    """Return the column as floats, if that distinguishes all its values. Codes such as 007 and long ids give None."""
    cells = to_strings(column)
    is_empty = np.asarray(pc.equal(cells, ""))
    if not (np.isfinite(parse_numbers(column.iloc[:1])) | is_empty[:1]).all():
        return None  # the first cell rules out most text columns cheaply
    values = parse_numbers(column)
    is_exact = (is_empty | (abs(values) < FLOAT64_INTEGER_LIMIT)).all()
    if not is_exact or pc.match_substring_regex(cells, r"^0\d").true_count:
        return None
    return values if len(pd.unique(values)) == len(cells.unique()) else None


def _compute_cell_keys(columns: Sequence["pd.Series[Any]"], *, normalize: bool) -> Indices:
    if len({column.dtype for column in columns}) == 1 and columns[0].dtype.kind in "iuf":
        return np.asarray(pd.factorize(pd.concat(columns), use_na_sentinel=False)[0])
    if len(columns) > 1:  # each file may have its own number format
        quantities = [values for values in map(_parse_quantities, columns) if values is not None]
        if len(quantities) == len(columns):
            return np.asarray(pd.factorize(np.concatenate(quantities), use_na_sentinel=False)[0])
    encoded = pa.concat_arrays(list(map(to_strings, columns))).dictionary_encode()
    cells = pc.replace_substring_regex(pc.utf8_normalize(encoded.dictionary, "NFC"), r"^(-?\d+)[.,]0$", r"\1")
    cells = pc.if_else(pc.match_substring_regex(cells, "(?i)^(true|false)$"), pc.utf8_lower(cells), cells)
    if normalize:
        cells = pc.replace_substring_regex(pc.utf8_lower(cells), r"[\s\pZ]{2,}|[\t\n\xa0]", " ")
        cells = pc.replace_substring_regex(cells, rf"[\s\pZ]*([{UNSPACED_SCRIPTS}]+)[\s\pZ]*", r"\1")
        cells = pc.utf8_rtrim(cells, " .?!。．？！។။")  # noqa: RUF001
    return np.asarray(pc.utf8_trim_whitespace(cells).dictionary_encode().indices.take(encoded.indices))


def compute_duplicate_keys(tables: Sequence[pd.DataFrame], columns: Sequence[str], *, normalize: bool) -> list[Indices]:
    """Return an integer key for each row, equal for rows that are equal in `columns`.

    `normalize` also ignores case, repeated whitespace and sentence-final punctuation.
    """
    keys = np.zeros(sum(map(len, tables)), np.intp)
    for cells in [[table[find_column(table, name)] for table in tables] for name in columns]:
        codes = _compute_cell_keys(cells, normalize=normalize)
        keys, distinct = pd.factorize(keys * len(keys) + codes)
        if len(distinct) == len(keys):  # no further column can change anything
            break
    return np.split(keys, np.cumsum([len(table) for table in tables[:-1]]).astype(int))


def compute_duplicate_group_ids(*arrays: NDArray[Any]) -> Indices:
    """Return a group id for each row, equal for equal rows and independent of the row order."""
    frame = pd.DataFrame(dict(enumerate(column + 0 for array in arrays for column in array.reshape(len(array), -1).T)))
    return np.unique(pd.util.hash_pandas_object(frame, index=False).to_numpy(), return_inverse=True)[1]
