"""Write tables, either verbatim for programs or with formulas escaped for spreadsheets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from untrain.errors import InputError, UntrainError, format_values
from untrain.tables.columns import is_scalar_column, to_strings
from untrain.tables.names import format_label
from untrain.tables.readers import JSON_SUFFIXES
from untrain.utils.io import StrPath, atomic_file

WRITABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, ".parquet", ".xlsx")
MAX_ROWS, MAX_COLUMNS, MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767  # of a worksheet, below its header
MAX_DEFAULT_WORKBOOK_ROWS = 20_000  # writing this many takes 1 to 2 seconds
FORMULA_PATTERN = r"^(\s*[=+\-@＝＋－＠]|')"  # noqa: RUF001


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_to_json_value)


def validate_output_file(file: StrPath) -> Path:
    path = Path(file).expanduser()
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"{path.name!r} has no known file format. End it in {format_values(WRITABLE_SUFFIXES)}.")
    if path.exists():
        raise InputError(f"{path} exists, and untrain never overwrites. Name a new file.")
    return path


@contextmanager
def create_output_file(file: StrPath) -> Iterator[Path]:
    """Yield a staging path, and rename it to `file` if the block succeeds."""
    path = validate_output_file(file)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as staging:
            yield staging
    except OSError as error:
        raise UntrainError(f"Cannot write {file}: {error}. No partial output remains.") from error


def _escape_formulas(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    array = to_strings(cells)
    is_negative_number = pc.match_substring_regex(array, r"^-[\d.]+$")
    is_formula = pc.and_not(pc.match_substring_regex(array, FORMULA_PATTERN), is_negative_number)
    return cells.mask(is_formula.to_numpy(zero_copy_only=False), "'" + cells)


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_sheet` added."""
    return cell[1:] if cell.startswith("'") and re.match(FORMULA_PATTERN, cell[1:]) else cell


def _serialize_nested_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Encode each list, array or dict cell as JSON."""
    nested = {
        name: [_JSON_ENCODER.encode(cell).decode() for cell in table[name]]
        for name in table.columns
        if not is_scalar_column(table[name])
    }
    return table.assign(**nested)


def _to_string_table(table: pd.DataFrame) -> pd.DataFrame:
    flat = _serialize_nested_cells(table)
    return pd.DataFrame({name: to_strings(flat[name]).to_pandas() for name in flat.columns})


def _is_number(cell: str) -> bool:
    """Return whether `cell` is unchanged by a round trip through a numeric workbook cell."""
    is_numeric = re.fullmatch(r"-?\d{1,15}(\.\d+)?(e-\d+)?", cell) is not None
    return is_numeric and format_label(float(f"{float(cell):.16g}")) == cell


def _get_max_length(column: "pd.Series[Any]") -> int:
    """Return the length of the longest cell as text."""
    return int(pc.max(pc.utf8_length(to_strings(column))).as_py() or 0)


def _find_exceeded_limit(table: pd.DataFrame) -> str | None:
    """Describe the worksheet limit that `table` exceeds, if any. XlsxWriter would drop the excess without an error."""
    if len(table) > MAX_ROWS:
        return f"The table has {len(table):,} rows, and a worksheet holds {MAX_ROWS:,} below its header"
    if len(table.columns) > MAX_COLUMNS:
        return f"The table has {len(table.columns):,} columns, and a worksheet holds {MAX_COLUMNS:,}"
    for name, column in _serialize_nested_cells(table).items():
        if (length := max(len(str(name)), _get_max_length(column))) > MAX_CELL_LENGTH:
            return f"The column {name!r:.60} has a cell of {length:,} characters, and Excel allows {MAX_CELL_LENGTH:,}"
    return None


def _write_workbook(table: pd.DataFrame, path: Path, choices: Mapping[str, Sequence[str]]) -> None:
    import xlsxwriter

    if exceeded_limit := _find_exceeded_limit(table):
        raise InputError(f"{exceeded_limit}. Write a .csv or .parquet file instead.")
    cells = _to_string_table(table)
    max_lengths = [_get_max_length(column) for _, column in cells.items()]
    is_number = [all(map(_is_number, filter(None, cells[name]))) for name in cells.columns]
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
        sheet, bold = workbook.add_worksheet(), workbook.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(cells), len(max_lengths) - 1)
        text_format = workbook.add_format({"num_format": "@", "bg_color": "#FFF8DC"})  # preserves an entry such as 007
        for column_index, name in enumerate(cells.columns):
            width = min(60, max(max_lengths[column_index], len(name)) + 4)
            sheet.set_column(column_index, column_index, width, text_format if name in choices else None)
            sheet.write_string(0, column_index, name, bold)
        for row_index, values in enumerate(cells.to_numpy().tolist(), 1):
            for column_index, value in enumerate(values):
                if value and is_number[column_index]:
                    sheet.write_number(row_index, column_index, float(value))
                elif value:
                    sheet.write_string(row_index, column_index, value)
        for name, options in choices.items():
            options_sheet, column_index = workbook.add_worksheet(), list(cells.columns).index(name)
            options_sheet.hide()
            for row_index, option in enumerate(options):
                options_sheet.write_string(row_index, 0, option)
            rule = {"validate": "list", "source": f"={options_sheet.name}!$A$1:$A${len(options)}", "show_error": False}
            sheet.data_validation(1, column_index, max(1, len(cells)), column_index, rule)


def _cast_large_integers(table: pd.DataFrame) -> pd.DataFrame:
    """Arrow infers int64 for Python integers. Larger ones are stored as uint64 if they fit, and else as strings."""
    cast_columns: dict[str, Any] = {}
    for name in table.columns:
        if table[name].dtype == object and pd.api.types.infer_dtype(present := table[name].dropna()) == "integer":
            minimum, maximum = present.min(), present.max()
            if minimum < -(2**63) or maximum >= 2**63:
                values = [None if pd.isna(value) else int(value) for value in table[name]]
                dtype: Any = "UInt64" if minimum >= 0 and maximum < 2**64 else "string"
                cast_columns[name] = pd.array(values, dtype)
    return table.assign(**cast_columns)


def write_table(table: pd.DataFrame, path: Path, suffix: str) -> None:
    """Write `table` for programs, with every value unchanged."""
    if suffix == ".xlsx":
        _write_workbook(table, path, {})
    elif suffix == ".parquet":
        try:
            _cast_large_integers(table).to_parquet(path, index=False)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
            raise InputError(f"A column mixes types, which Parquet cannot hold ({error}). Write .jsonl.") from error
    elif suffix in JSON_SUFFIXES:
        records = table.astype(object).where(table.notna(), None).to_dict("records")
        path.write_bytes(_JSON_ENCODER.encode(records) if suffix == ".json" else _JSON_ENCODER.encode_lines(records))
    else:
        cells = _serialize_nested_cells(table)
        cells.to_csv(path, sep="," if suffix == ".csv" else "\t", index=False, lineterminator="\n")


def write_sheet(
    table: pd.DataFrame, path: Path, suffix: str, choices: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Write `table` for a spreadsheet user. `choices` has the drop-down options of a workbook's columns."""
    if suffix == ".xlsx":
        _write_workbook(table, path, choices or {})
    elif suffix in (".csv", ".tsv", ".txt"):
        header = _escape_formulas(pd.Series(list(table.columns)))
        cells = _to_string_table(table).apply(_escape_formulas).set_axis(header, axis=1)
        # Without the byte-order mark, Excel assumes the locale's code page.
        cells.to_csv(path, sep="," if suffix == ".csv" else "\t", index=False, encoding="utf-8-sig")
    else:
        write_table(table, path, suffix)


def choose_data_suffix(source: object) -> str:
    """Return the suffix of `source` if that format is writable, or else the closest writable one."""
    suffix = Path(str(source).partition("#")[0]).suffix.lower()
    if suffix in WRITABLE_SUFFIXES and suffix != ".txt":
        return suffix
    return ".xlsx" if suffix.startswith((".xls", ".ods")) else ".csv"


def choose_sheet_suffix(rows: pd.DataFrame) -> str:
    return ".xlsx" if len(rows) <= MAX_DEFAULT_WORKBOOK_ROWS and _find_exceeded_limit(rows) is None else ".csv"
