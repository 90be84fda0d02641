"""Lists of record ids: plain ones from a text, JSON or table file, and row indices with their fingerprints."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.tables.columns import is_scalar_column, parse_numbers, to_strings
from untrain.tables.names import (
    INDEX_COLUMNS,
    format_cell,
    is_id_column_name,
    is_unnamed,
    normalize_column_name,
    normalize_value,
)
from untrain.tables.readers import JSON_SUFFIXES, describe_row, read_table
from untrain.tables.spreadsheets import WORKBOOK_SUFFIXES, read_delimited_grid, read_sheet_grid
from untrain.tables.text_files import parse_json, read_text

FINGERPRINT_HEADER = "untrain fingerprint"
FINGERPRINT_BYTES = 8


def format_fingerprint(digest: bytes) -> str:
    """Prefix a letter, so that a spreadsheet never parses the fingerprint as a number."""
    return "f" + digest[:FINGERPRINT_BYTES].hex()


def compute_array_fingerprints(rows: NDArray[Any]) -> list[str]:
    """Return fingerprints equal to those of dataset records with the same values."""
    values = np.ascontiguousarray(rows, np.float32)
    return [format_fingerprint(hashlib.sha256(row.tobytes()).digest()) for row in values]


def _encode_cell(value: np.float32, cell: str) -> bytes:
    key = normalize_value(cell)
    value = np.float32({"true": 1, "false": 0}.get(key.casefold(), value))
    return key.encode() + b"\0" if np.isnan(value) and key else value.tobytes()


def compute_table_fingerprints(table: pd.DataFrame, indices: NDArray[Any]) -> list[str]:
    """Hash numbers as float32, so that a numeric row has the fingerprint of the record built from it."""
    columns = []
    for _, column in table.items():
        if is_scalar_column(column):
            cells = to_strings(column.iloc[indices]).to_pylist()
            columns.append(list(map(_encode_cell, parse_numbers(column)[indices], cells)))
        else:
            columns.append([np.asarray(cell, np.float32).tobytes() for cell in column.iloc[indices]])
    return [format_fingerprint(hashlib.sha256(b"".join(row)).digest()) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class FingerprintedIds:
    """Row indices with fingerprints, which detect rows that have moved or changed. Pass it as `ids`.

    Attributes:
        positions: The zero-based row indices.
        fingerprints: The fingerprint of each row.
        columns: The columns that the fingerprints cover. If empty, they cover a record's inputs.
    """

    positions: list[int]
    fingerprints: list[str]
    columns: list[str]

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[int]:
        return iter(self.positions)

    def __getitem__(self, selection: slice) -> "FingerprintedIds":
        return FingerprintedIds(self.positions[selection], self.fingerprints[selection], self.columns)

    def table(self, **extra_columns: Sequence[Any]) -> pd.DataFrame:
        """Return the columns `id`, `extra_columns` and the fingerprints, in the format that `--ids` reads."""
        header = FINGERPRINT_HEADER + (f" of {json.dumps(self.columns, ensure_ascii=False)}" if self.columns else "")
        return pd.DataFrame({"id": self.positions, **extra_columns, header: self.fingerprints})

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> "FingerprintedIds | None":
        header = next((name for name in table.columns if name.startswith(FINGERPRINT_HEADER)), None)
        if header is None:
            return None
        try:
            columns = parse_json(header.removeprefix(FINGERPRINT_HEADER).removeprefix(" of ") or "[]", "the header")
            indices = [int(normalize_value(cell)) for cell in table["id"]]
            return cls(indices, to_strings(table[header]).to_pylist(), columns)
        except (KeyError, ValueError) as error:
            raise InputError(
                f"The list of ids was changed in its header or its column 'id' ({error}). Delete whole rows only."
            ) from error

    def validate_fingerprints(self, indices: NDArray[Any], actual_fingerprints: Sequence[Sequence[str]]) -> None:
        """Raise InputError unless each row has its fingerprint under one of the encodings in `actual_fingerprints`."""
        rows = zip(self.positions, indices, self.fingerprints, *actual_fingerprints, strict=True)
        changed = [listed for listed, index, expected, *actual in rows if listed != index or expected not in actual]
        if changed:
            raise InputError(
                f"The training record at position {changed[0]} is not the one that the list of ids was made from "
                f"({format_count(len(changed), 'row')} of {len(self):,} in all), so the wrong records would be "
                "forgotten. The rows have moved, changed or been re-encoded. Create the list again from this data."
            )


class IdList(list[Any]):
    """Ids with the header of their column in the file at `path`, and that file's other columns by name."""

    def __init__(
        self,
        ids: Iterable[Any],
        path: Path,
        header: str | None = None,
        other_columns: dict[str, list[Any]] | None = None,
    ) -> None:
        super().__init__(ids)
        self.path, self.header, self.other_columns = path, header, other_columns or {}


def read_ids(path: Path, id_column: str | None) -> IdList | FingerprintedIds:
    """Read the file's column named `id_column`, or else its only column with a name in INDEX_COLUMNS."""
    if not (ids := _read_id_file(path, id_column)):
        raise InputError(f"{path} lists no id, so there is nothing to act on. Check how it was exported.")
    return ids


def _read_id_file(path: Path, id_column: str | None) -> IdList | FingerprintedIds:
    suffix = path.suffix.lower()
    if suffix == ".json":
        values = _read_json_list(path)
        if not any(isinstance(value, dict) for value in values):
            if None in values:
                raise InputError(f"{path} lists null, which identifies no record. Replace it by the id, or remove it.")
            return IdList(values, path)
    elif suffix not in (".parquet", *JSON_SUFFIXES):
        grid = read_sheet_grid(path, None, ()) if suffix in WORKBOOK_SUFFIXES else read_delimited_grid(path)
        rows = grid.to_numpy().tolist()
        # A first line is a header only if it has a known name, so that no id is skipped as a header.
        header_keys = set(map(normalize_column_name, (*INDEX_COLUMNS, id_column or "id")))
        has_header = bool(rows) and normalize_column_name(rows[0][0]) in header_keys
        if not any(any(row[1:]) for row in rows):
            ids = [row[0] for row in rows]
            return IdList(ids[1:], path, ids[0]) if has_header else IdList(ids, path)
        if len(rows) == 1 and has_header:
            return IdList([], path)
        if len(rows) == 1:
            raise InputError(f"{path} has {len(rows[0])} values on its only line. Give one id on each line.")
    table = read_table(path, wanted=[id_column or "id"])
    if (fingerprinted := FingerprintedIds.from_table(table)) is not None:
        return fingerprinted
    header = _find_id_header(table, path, id_column)
    ids = table[header].tolist()
    if empty_indices := [index for index, value in enumerate(ids) if not format_cell(value).strip()]:
        raise InputError(
            f"{describe_row(table, empty_indices[0])} has no value in the column {header!r}, so its records would stay "
            "in the model. Fill in the id, or delete the row."
        )
    other_names = [name for name in table.columns if name != header and not is_unnamed(name)]
    return IdList(ids, path, header, {name: table[name].tolist() for name in other_names})


def _find_id_header(table: pd.DataFrame, path: Path, id_column: str | None) -> str:
    names = list(table.columns)
    requested_key = None if id_column is None else normalize_column_name(id_column)
    candidates = [name for name in names if name == id_column]
    candidates = candidates or [name for name in names if normalize_column_name(name) == requested_key]
    if not candidates:
        candidates = [name for name in names if normalize_column_name(name) in INDEX_COLUMNS]
        if candidates and requested_key:  # `id` stands in for the id column only where no other column could
            candidates += [name for name in names if name not in candidates and _could_hold_ids(name, requested_key)]
    if not candidates:
        raise InputError(
            f"{path} has the columns {format_values(names)}, and none is named {id_column or 'id'!r}. "
            "Give one id on each line, or put that name above their column."
        )
    if len(candidates) > 1:
        raise InputError(
            f"The ids in {path} could be in any of the columns {format_values(candidates)}, and the wrong one would "
            f"select other records. Name the right column {id_column or 'id'!r}, and delete the others."
        )
    return str(candidates[0])


def _could_hold_ids(name: str, requested_key: str) -> bool:
    """Return whether the column `name` is named like an id column, or like the requested one."""
    key = normalize_column_name(name)
    return not is_unnamed(name) and (is_id_column_name(name) or requested_key in key or requested_key.startswith(key))


def _read_json_list(path: Path) -> list[Any]:
    try:
        ids = parse_json(read_text(path), str(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}. Write the ids as a list, such as [3, 17].") from error
    if not isinstance(ids, list):
        raise InputError(f"{path} holds a {type(ids).__name__}. Write the ids as a list, such as [3, 17].")
    return ids
