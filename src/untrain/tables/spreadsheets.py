"""Parse delimited text and workbooks into a grid of strings, and locate its sheet and header row.

A grid's index holds the row numbers that a spreadsheet shows. The dialect is detected here because csv.Sniffer,
CleverCSV and DuckDB each misread or reject files that this module reads (see docs/tables.md).
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import python_calamine as calamine

from untrain.errors import InputError, format_count, format_values, warn_user
from untrain.tables.names import UNNAMED_COLUMN_FORMAT, format_label, normalize_column_name
from untrain.tables.text_files import read_text

DELIMITERS = "\t;,|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SNIFF_ROW_COUNT = 50  # rows used to detect the delimiter and the header
EXCEL_INTEGER_LIMIT = 10**15  # Excel replaces every digit after the fifteenth with 0
KNOWN_HEADER_KEYS = {"label", "prediction", "ytrue", "ypred", "정답", "예측"}  # unlikely in a title or a data row


@contextmanager
def _allow_long_fields() -> Iterator[None]:
    """Lift the csv module's process-wide limit of 131,072 characters for each field, and restore it afterwards."""
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _columns_to_grid(columns: list[Any]) -> pd.DataFrame:
    """Trim the whitespace around each cell, and drop empty rows."""
    cells = [pc.utf8_trim_whitespace(column) for column in columns]
    is_filled = np.any([pc.binary_length(column).to_numpy() > 0 for column in cells], axis=0)
    grid: pd.DataFrame = pa.table(cells, names=list(map(str, range(len(cells))))).to_pandas()
    return grid.set_axis(grid.index + 1)[is_filled] if cells else grid


def _rows_to_grid(rows: list[list[str]]) -> pd.DataFrame:
    return _columns_to_grid([pa.array(column, pa.large_string()) for column in zip_longest(*rows, fillvalue="")])


def _detect_delimiter(text: str) -> tuple[str, int]:
    """Return the delimiter that splits the most rows into the same number of cells, and that number."""

    def score_delimiter(delimiter: str) -> tuple[float, int]:
        lines = (match[0] for match in re.finditer(r".*\n|.+", text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(filter(None, reader), SNIFF_ROW_COUNT))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # A fraction, since the wrong delimiter reads each line of a quoted multi-line cell as a row.
        return max(((count / len(rows), width) for width, count in widths.items()), default=(0, 1))

    scores = {delimiter: score_delimiter(delimiter) for delimiter in DELIMITERS}
    best = max(scores, key=lambda delimiter: scores[delimiter][0])
    return best if scores[best][0] else ",", scores[best][1]


def _has_strict_quoting(content: Any, delimiter: str) -> bool:
    """Return whether every quoted cell has its quotes exactly at its start and end."""
    escaped = re.escape(delimiter)
    cell_pattern = f'(?:"(?:[^"]|"")*"| *(?:[^" {escaped}\\n][^{escaped}\\n]*)?)'
    file_pattern = f"^{cell_pattern}(?:[{escaped}\\n]{cell_pattern})*$"
    return bool(pc.match_substring_regex(content, file_pattern).as_py())


def _is_unquoted_tsv(lines: list[str], width: int) -> bool:
    """Return whether every line has `width` cells although some line has an unbalanced quote."""
    return any(line.count('"') % 2 for line in lines) and all(line.count("\t") == width - 1 for line in lines if line)


def _parse_irregular_rows(text: str, delimiter: str, path: Path) -> list[list[str]]:
    """Parse rows of unequal length or with irregular quoting. An unclosed quote never merges rows."""
    escaped = re.escape(delimiter)
    trimmed = re.sub(f'((?:^|{escaped}) *"(?:[^"]++|"")*+") +(?={escaped}|$)', r"\1", text, flags=re.MULTILINE)
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(trimmed), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if delimiter == "\t":  # such files are often written with no quoting at all
            return [line.split("\t") for line in text.split("\n")]
        raise InputError(
            f"Row {len(rows) + 1} of {path} cannot be split into cells ({error}). Check for a quote that is never "
            "closed, and double any quote inside a quoted cell."
        ) from error
    return rows


@_allow_long_fields()
def read_delimited_grid(path: Path, encoding: str | None = None) -> pd.DataFrame:
    text = read_text(path, encoding)
    delimiter, width = _detect_delimiter(text)
    if delimiter == "\t" and '"' in text and _is_unquoted_tsv(lines := text.split("\n"), width):
        return _rows_to_grid([line.split("\t") for line in lines])
    # Copy into Arrow's memory: an Arrow thread that releases a Python buffer at shutdown aborts the process.
    content = pa.scalar(text.encode(), pa.large_binary())
    if '"' not in text or _has_strict_quoting(content, delimiter):
        with suppress(pa.ArrowInvalid):  # Arrow is ten times as fast, but requires rows of equal length
            names = list(map(str, range(width)))
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content.as_buffer()),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            return _columns_to_grid(table.columns)
    return _rows_to_grid(_parse_irregular_rows(text, delimiter, path))


def _format_workbook_cell(cell: Any) -> str:
    if isinstance(cell, float | int) and abs(cell) >= EXCEL_INTEGER_LIMIT and cell % 10 == 0:
        return np.format_float_scientific(float(cell), trim="-")  # may be rounded, so it must not equal an exact id
    is_midnight = isinstance(cell, datetime) and cell.time() == time()
    return date.isoformat(cell) if is_midnight else format_label(cell)


def _read_sheet_rows(sheet: calamine.CalamineSheet) -> list[list[str]]:
    """Return the cells as strings. A vertically merged cell is repeated in each of its rows."""
    rows = [list(map(_format_workbook_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def read_workbook_grids(path: Path) -> dict[str, pd.DataFrame]:
    """Return the grid of each visible, non-empty sheet."""
    load_merged = path.suffix.lower() != ".ods"  # calamine cannot read merged cells there
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                sheet.name: _read_sheet_rows(workbook.get_sheet_by_name(sheet.name, load_merged_cells=load_merged))
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            }
    except (OSError, calamine.CalamineError) as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}. Check the path, or save it again.") from error
    return {name: _rows_to_grid(rows) for name, rows in sheets.items() if rows}


def _has_header_names(cells: Iterable[str], expected_columns: Sequence[str]) -> bool:
    """Return whether `cells` has all of `expected_columns` or, if none is given, a known header name."""
    keys, expected_keys = set(map(normalize_column_name, cells)), set(map(normalize_column_name, expected_columns))
    return expected_keys <= keys if expected_keys else bool(KNOWN_HEADER_KEYS & keys)


def _find_header_index(rows: list[list[str]], expected_columns: Sequence[str]) -> int:
    """Return the first row with the expected or known names, or else the first that is wider than a title."""
    for index, row in enumerate(rows):
        if (expected_columns or (index < 10 and any(row[1:]))) and _has_header_names(row, expected_columns):
            return index
    extents = [max(index for index, cell in enumerate(row, 1) if cell) for row in rows]
    width = max(Counter(extents).items(), key=lambda pair: pair[::-1])[0]
    left_margin = min(next(index for index, cell in enumerate(row) if cell) for row in rows)
    is_mostly_filled = [2 * sum(map(bool, row)) > width - left_margin for row in rows]
    return next(index for index, extent in enumerate(extents) if extent >= width or is_mostly_filled[index])


def _is_informative_column(cells: "pd.Series[str]") -> bool:
    """Return whether `cells` is neither empty nor a zero-based row index, as pandas writes it."""
    return bool(cells.ne("").any()) and cells.tolist() != list(map(str, range(len(cells))))


def apply_header(
    grid: pd.DataFrame, path: Path, expected_columns: Sequence[str], columns: Sequence[str] | None
) -> pd.DataFrame:
    if grid.empty:
        return grid
    first_rows = grid[:SNIFF_ROW_COUNT].to_numpy().tolist()
    first_row_keys = list(map(normalize_column_name, first_rows[0]))
    has_header = not columns or list(map(normalize_column_name, columns)) == first_row_keys
    index = _find_header_index(first_rows, columns or expected_columns) if has_header else -1
    header, body = list(columns or first_rows[index]), grid[index + 1 :]
    while not header[-1]:
        header.pop()
    if duplicate_names := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path} has two columns named {format_values(duplicate_names)}. Rename one.")
    if len(header) > body.shape[1]:
        raise InputError(
            f"{path} has {format_count(body.shape[1], 'column')}, but {format_values(header)} were named. Name each."
        )
    if len(long_rows := body.index[body.iloc[:, len(header) :].ne("").any(axis=1)]):
        raise InputError(
            f"Row {long_rows[0]} of {path} has more cells than the {len(header)} of its header "
            f"({format_values(header, 4)}). Give each column a name, and quote cells that hold the delimiter."
        )
    body = body.iloc[:, : len(header)]
    candidates = body[body.iloc[:, -1] == header[-1]]
    repeated_headers = candidates.index[(candidates == header).all(axis=1) & (len(header) > 1)]
    table = body.set_axis([name or UNNAMED_COLUMN_FORMAT.format(index) for index, name in enumerate(header, 1)], axis=1)
    is_kept = [bool(name) or _is_informative_column(body.iloc[:, index]) for index, name in enumerate(header)]
    table = table.iloc[:, np.flatnonzero(is_kept)]
    if len(repeated_headers):
        warn_user(f"{path} repeats its header in row {format_values(repeated_headers.tolist())}, which was left out.")
        table = table.drop(repeated_headers)
    return table


def read_sheet_grid(path: Path, sheet_name: str | None, expected_columns: Sequence[str]) -> pd.DataFrame:
    grids = read_workbook_grids(path)
    first_cells = {name: grid[:SNIFF_ROW_COUNT].to_numpy().flat for name, grid in grids.items()}
    matches = [name for name, cells in first_cells.items() if _has_header_names(cells, expected_columns)]
    candidates = (matches or list(grids)) if sheet_name is None else [name for name in grids if name == sheet_name]
    if grids and len(candidates) != 1:
        largest = max(candidates or grids, key=lambda name: grids[name].size)
        raise InputError(f"{path} has the sheets {format_values(grids)}. Name one, as in '{path}#{largest}'.")
    return grids[candidates[0]] if grids else pd.DataFrame()
