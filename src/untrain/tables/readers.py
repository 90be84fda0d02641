"""Read a table from a file or from any in-memory library into pandas, without changing its values.

The index of the frame identifies rows in messages: the row number in the file, or the zero-based index in memory.
pandas stores integers beside a missing value as float64, which rounds those above 2**53. Such columns get dtype object.
"""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from untrain.errors import InputError, format_values
from untrain.tables.arrow_json import decode_json_columns
from untrain.tables.directories import (
    HOLDOUT_SPLITS,
    TRAIN_SPLITS,
    has_only_documents,
    list_files,
    list_split_files,
    parse_directory_source,
    read_documents,
    select_split,
)
from untrain.tables.names import FLOAT64_INTEGER_LIMIT, decode_bytes, match_column_name
from untrain.tables.spreadsheets import WORKBOOK_SUFFIXES, apply_header, read_delimited_grid, read_sheet_grid
from untrain.tables.text_files import parse_json, read_text

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
ARROW_TYPES = (pa.Table, pa.RecordBatch, pa.Array, pa.ChunkedArray)
DEFAULT_SPLITS = {"the training data": TRAIN_SPLITS, "the holdout": HOLDOUT_SPLITS}  # by the role of the rows


def to_plain_column(values: Any) -> Any:
    """Convert a tensor or a polars, Arrow or `datasets` column to a list, an array or a Series."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return values.tolist()
    if isinstance(values, list | np.ndarray | pd.Series):
        return values
    if (converted := _convert_to_pandas(values)) is not None:
        return converted
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__iter__"):
        raise InputError(f"{values!r:.60} is no column. Give a list or an array, or a `table` that has such a column.")
    return list(values)


def _convert_to_pandas(source: Any) -> Any:
    """Convert an Arrow, polars or datasets object. Return None for any other type."""
    if hasattr(source, "with_format") and hasattr(source, "__len__"):
        source = source.with_format("arrow")[:]
    elif hasattr(source, "to_arrow"):
        source = _cast_128_bit_integers(source).to_arrow()
    if isinstance(source, ARROW_TYPES):
        return source.to_pandas(integer_object_nulls=True)
    return source.to_pandas() if hasattr(source, "to_pandas") else None


def _cast_128_bit_integers(source: Any) -> Any:
    """Arrow has no type for polars' Int128 and UInt128, so they become decimal strings."""
    dtypes = getattr(source, "dtypes", [getattr(source, "dtype", None)])
    casts = {dtype: str for dtype in dtypes if str(dtype) in ("Int128", "UInt128")}
    return source.cast(casts if hasattr(source, "dtypes") else str) if casts else source


def to_series(values: Any) -> "pd.Series[Any]":
    """Return any kind of column as a Series in which every integer is exact."""
    column = to_plain_column(values)
    series: pd.Series[Any] = pd.Series(column)
    if isinstance(column, list) and series.dtype.kind == "f":
        large_indices = np.flatnonzero(series.abs() >= FLOAT64_INTEGER_LIMIT)
        if any(isinstance(column[index], Integral) for index in large_indices):
            return pd.Series(column, dtype=object)
    return series


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Like `pd.concat`, which would promote int64 with uint64 or float64 to float64."""
    combined = pd.concat(tables, ignore_index=True)
    for name, column in combined.items():
        if column.dtype.kind == "f" and any(table[name].dtype.kind != "f" for table in tables):
            combined[name] = to_series([value for table in tables for value in table[name].tolist()])
    return combined


def _normalize_column(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Decode a column of byte strings, and expand integer categories that NumPy would convert to floats."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.dtype.categories
        is_large = categories.dtype.kind in "iu" and (np.abs(categories.to_numpy()) >= FLOAT64_INTEGER_LIMIT).any()
        return column.astype(object) if is_large and column.hasnans else column
    if column.dtype.kind not in "OSV" or isinstance(column.dtype, pd.StringDtype):
        return column
    if not isinstance(next((value for value in column if pd.isna(value) is not True), None), bytes):
        return column
    decoded = [decode_bytes(value) for value in column]
    is_binary = any(isinstance(value, bytes) for value in decoded)
    return column if is_binary else pd.Series(decoded, column.index, object)


def _move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Named index levels become columns, unless a column has that name already."""
    levels = [level for level, name in enumerate(frame.index.names) if name is None or name not in frame.columns]
    if any(frame.index.names[level] for level in levels):
        frame = frame.reset_index(level=levels, allow_duplicates=True)
    return frame.reset_index(drop=True)


def _build_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, Mapping):
        if any(hasattr(value, "column_names") for value in source.values()):
            raise InputError(f"The table is several data sets, {format_values(source)}. Give one of them.")
        columns = {name: to_series(column).reset_index(drop=True) for name, column in source.items()}
        if len(set((lengths := {name: len(column) for name, column in columns.items()}).values())) > 1:
            raise InputError(f"The columns differ in length ({lengths}), so their rows cannot be paired.")
        return pd.DataFrame(columns)
    rows = source if isinstance(source, pd.DataFrame) else to_plain_column(source)
    if isinstance(rows, pd.DataFrame):
        return _move_index_to_columns(rows)
    return pd.DataFrame(rows, dtype=object if isinstance(rows, list) else None).reset_index(drop=True)


def to_frame(source: Any) -> pd.DataFrame:
    """Return a new frame with a RangeIndex, from a table of any library, a dict of columns or a list of rows."""
    frame = _build_frame(source)
    for index, (_, column) in enumerate(list(frame.items())):
        if (normalized := _normalize_column(column)) is not column:
            frame.isetitem(index, normalized.to_numpy())
    return frame


def get_source_name(table: pd.DataFrame | None) -> str:
    return "the table" if table is None else table.attrs.get("source", "the table")


def describe_row(table: pd.DataFrame | None, index: Any) -> str:
    if table is None or "source" not in table.attrs:
        return f"Row {index} (counting from 0)"
    return f"Row {table.index[index]} of {get_source_name(table)}"


def describe_row_lowercase(table: pd.DataFrame | None, index: Any) -> str:
    return f"r{describe_row(table, index)[1:]}"


def find_column(table: pd.DataFrame, name: str | None, default_names: Sequence[str] = ()) -> str:
    """Return the column that matches `name`, ignoring case and separators, or else the first of `default_names`.

    `default_names[0]` is also the name of the CLI option for that column.
    """
    column = name if name in table else match_column_name(table.columns, *(default_names if name is None else [name]))
    if column is None:
        option = f" with --{default_names[0]}" if default_names else ""
        raise InputError(
            f"There is no column {name or default_names[0]!r} in {get_source_name(table)}. It has "
            f"{format_values(table.columns, 20)}. Name one of these{option}. A file without a header needs --columns."
        )
    return str(column)


def _read_json_table(path: Path, encoding: str | None) -> pd.DataFrame:
    text = read_text(path, encoding)
    documents = [text] if text.lstrip().startswith("[") else text.split("\n")
    records = {}
    for line_number, document in enumerate(documents, 1):
        try:
            if document.strip():
                location = f"Line {line_number} of {path}" if len(documents) > 1 else str(path)
                records[line_number] = parse_json(document, location)
        except json.JSONDecodeError as error:
            raise InputError(
                f"Line {line_number + error.lineno - 1} of {path} is not JSON ({error.msg}). Give one object per line."
            ) from error
    rows = dict(enumerate(records[1], 1)) if len(documents) == 1 and isinstance(records.get(1), list) else records
    invalid_rows = [line_number for line_number, row in rows.items() if not isinstance(row, dict)]
    if 0 < len(invalid_rows) < len(rows):
        raise InputError(f"Row {invalid_rows[0]} of {path} is no JSON object, as the others are. Remove it.")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _read_arrow_table(path: Path) -> pd.DataFrame:
    """Read Parquet, or the Arrow stream format of `save_to_disk`."""
    is_stream = path.suffix.lower() == ".arrow"
    try:
        source = pa.ipc.open_stream(path.read_bytes()).read_all() if is_stream else pq.read_table(path)
        table = to_frame(source)
        for name, values in decode_json_columns(source).items():
            table[name] = pd.Series(values, dtype=object)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {path} as {'an Arrow stream' if is_stream else 'Parquet'}: {error}. Check the path and the "
            "file's format."
        ) from error
    return table.set_axis(range(1, len(table) + 1))


def _read_directory(
    directory: Path, split: str | None, default_splits: Sequence[str], encoding: str | None
) -> pd.DataFrame:
    if split is None and has_only_documents(files := list_files(directory)):
        table = read_documents(directory, files, encoding)
    else:
        shards = [_read_file(file, (), None, encoding) for file in list_split_files(directory, split, default_splits)]
        # A column that some shards lack would otherwise become float64.
        is_uniform = len({frozenset(shard.columns) for shard in shards}) == 1
        table = concatenate_tables(
            [shard if is_uniform else shard.astype(object) for shard in shards] or [pd.DataFrame()]
        )
    return table.set_axis(range(1, len(table) + 1))


def _read_file(
    path: Path, expected_columns: Sequence[str], columns: Sequence[str] | None, encoding: str | None
) -> pd.DataFrame:
    workbook, _, sheet_name = str(path).rpartition("#")
    if Path(workbook).suffix.lower() in WORKBOOK_SUFFIXES:
        grid = read_sheet_grid(Path(workbook), sheet_name, expected_columns)
    elif (suffix := path.suffix.lower()) in JSON_SUFFIXES:
        return _read_json_table(path, encoding)
    elif suffix in (".parquet", ".arrow"):
        return _read_arrow_table(path)
    elif suffix in WORKBOOK_SUFFIXES:
        grid = read_sheet_grid(path, None, expected_columns)
    else:
        grid = read_delimited_grid(path, encoding)
    return apply_header(grid, path, expected_columns, columns)


def read_table(
    source: Any, *, columns: Sequence[str] | None = None, wanted: Sequence[str] = (), encoding: str | None = None
) -> pd.DataFrame:
    """Read a table as every untrain command does.

    Cells of delimited text and of workbooks stay strings, so "NA" and "007" are preserved.

    Args:
        source: The path of a CSV, TSV, JSON, JSON Lines, Parquet or workbook file ("book.xlsx#Sheet" selects a sheet);
            a directory of documents or of a dataset ("directory#train" selects a split); or a pandas, polars, Arrow
            or `datasets` table, a dict of columns or a list of rows.
        columns: The column names, for a file without a header.
        wanted: Expected column names, which help to locate the header row and the sheet.
        encoding: The codec of a text file, such as "cp1252". By default it is detected.

    Returns:
        A DataFrame with string column names. The index of a file's table is its one-based row numbers.

    Raises:
        InputError: The source is unreadable, empty or ambiguous, or has duplicate column names.
    """
    return _read_table(source, columns, wanted, encoding)


def _read_table(
    source: Any,
    columns: Sequence[str] | None = None,
    expected_columns: Sequence[str] = (),
    encoding: str | None = None,
    default_splits: Sequence[str] = (),
) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame) and source.attrs.get("rows") == len(source) and source.index.is_unique:
        return source  # already returned by this function
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        # A directory named like a Parquet file is a partitioned table, which pyarrow reads.
        if path.suffix.lower() != ".parquet" and (location := parse_directory_source(path)):
            table = _read_directory(*location, default_splits, encoding)
        else:
            table = _read_file(path, expected_columns, columns, encoding)
        table.attrs = {"source": str(source), "rows": len(table)}
    else:
        table = to_frame(source)
        table.attrs = {}
    if table.empty:
        raise InputError(f"There are no rows under a header in {get_source_name(table)}, so there is nothing to read.")
    table.columns = pd.Index([str(decode_bytes(name)) for name in table.columns])
    if table.columns.has_duplicates:
        raise InputError(f"The table has two columns named {format_values(table.columns[table.columns.duplicated()])}.")
    return table


def _decode_row(row: Row) -> Row:
    return {decode_bytes(name): decode_bytes(value) for name, value in row.items()}


def read_rows(source: Any, role: str, default_column: str) -> list[Row]:
    """Return the rows of a file, a table or a list. An item that is not a dict becomes `{default_column: item}`."""
    default_splits = DEFAULT_SPLITS.get(role, ())
    if isinstance(source, Mapping) and source and all(hasattr(split, "column_names") for split in source.values()):
        source = source[select_split(source, None, default_splits, f"The DatasetDict of {role}")]
    if isinstance(source, str | os.PathLike | pa.Table | pa.RecordBatch) or hasattr(source, "to_arrow"):
        source = _read_table(source, default_splits=default_splits)
    if isinstance(source, pd.DataFrame):
        source = source.astype(object).to_dict("records")
    if isinstance(source, Mapping) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
        raise InputError(f"Cannot read {role} from a {type(source).__name__}. Give a file, a frame or a list of dicts.")
    rows = [_decode_row(row if isinstance(row, Mapping) else {default_column: row}) for row in source]
    if not rows:
        raise InputError(f"There are no rows in {role}, so there is nothing to work on. Give at least one.")
    return rows


def list_column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _parse_serialized_cell(value: Any, start_pattern: str) -> Any:
    if isinstance(value, str) and re.match(start_pattern, value):
        with suppress(ValueError):
            return parse_json(value.strip(), "A cell")
        # The parser reports excessive nesting as any of the last three.
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(value.strip())
    return value


def parse_list_cell(value: Any) -> Any:
    """Parse a list that a CSV cell holds as JSON or as a Python literal. Other values are returned unchanged."""
    return _parse_serialized_cell(value, r"""\s*\[\s*["'{]""")


def parse_nested_list_cell(value: Any) -> Any:
    """Like `parse_list_cell`, also for a list of lists or tuples."""
    return _parse_serialized_cell(value, r"""\s*\[\s*["'{\[(]""")


def parse_object_cell(value: Any) -> Any:
    """Like `parse_list_cell`, for a dict."""
    return _parse_serialized_cell(value, r"\s*\{")


def validate_template(template: str) -> None:
    if "{prompt}" not in template:
        raise InputError(f"The template {template!r} has no {{prompt}}, so no question would be asked. Add it.")


def parse_messages(value: Any, location: str) -> Messages:
    turns = list(value) if pd.api.types.is_list_like(value) else []
    if not turns or not all(isinstance(turn, Mapping) and "role" in turn and "content" in turn for turn in turns):
        raise InputError(f"{location} is no list of messages. Give each a role and content.")
    return [dict(turn) for turn in turns]
