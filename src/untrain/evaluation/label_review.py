"""Export rows to a review sheet, and import its edited labels into a copy of the data (`untrain.correct`)."""

import difflib
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.evaluation.inputs import DEFAULT_LABEL_COLUMNS, PredictionTable, select_input_columns
from untrain.evaluation.labels import factorize_labels, find_class_indices, merge_classes
from untrain.results import Document
from untrain.tables.columns import MISSING_CODE, is_free_text, parse_numbers, to_strings
from untrain.tables.names import Indices, match_column_name, normalize_value
from untrain.tables.readers import describe_row, find_column, get_source_name, read_table
from untrain.tables.writers import create_output_file, unescape_formula, write_sheet, write_table
from untrain.utils.io import StrPath

ROW_COLUMN, PREDICTION_COLUMN, CHECKSUM_COLUMN = "untrain row", "untrain prediction", "untrain check"
CONFIDENCE_COLUMN = "untrain confidence"
CORRECTION_PREFIX = "corrected "
# A workbook stores a column as text if a value has more significant digits than a numeric cell keeps.
SCORE_FORMAT = "{:.15g}"


def get_correction_column(label_column: str) -> str:
    return CORRECTION_PREFIX + label_column


def _compute_row_digests(table: pd.DataFrame, labels: Sequence[str], rows: Indices) -> list[str]:
    """Hash each row's label and inputs. Spreadsheets reformat numbers and dates, but not these digests."""
    columns = [to_strings(table[name].iloc[rows]).to_pylist() for name in sorted(select_input_columns(table.columns))]
    normalize = cache(normalize_value)
    payloads = ("\0".join(map(normalize, row)).casefold().encode() for row in zip(labels, *columns, strict=True))
    return [hashlib.blake2b(payload, digest_size=5).hexdigest() for payload in payloads]


def _round_scores(scores: NDArray[np.floating[Any]]) -> list[float]:
    return [float(SCORE_FORMAT.format(score)) for score in scores.tolist()]


def _convert_model_output(column: "pd.Series[Any]") -> Any:
    """Return a column of fractional numbers as floats, so that a spreadsheet sorts it. Return any other unchanged."""
    numbers, is_empty = parse_numbers(column), np.array([not cell for cell in _read_cells(column)], bool)
    is_score = (np.isfinite(numbers) | is_empty).all() and (numbers[~is_empty] % 1).any()
    return _round_scores(numbers) if is_score else column.array


def build_review_sheet(table: PredictionTable, confidences: NDArray[np.float64] | None) -> pd.DataFrame:
    """`confidences` has one value per row of `table`. `correct` compares no model output, so those may be rounded."""
    run, label_column = table.predictions, table.label_column
    rows = np.flatnonzero(run.is_wrong | ~run.is_labeled)
    metadata, labels = table.metadata[table.display_columns].iloc[rows], run.decode_classes(run.y_true[rows])
    sheet: dict[str, Any] = {ROW_COLUMN: metadata.index, label_column: labels}
    sheet |= {PREDICTION_COLUMN: run.decode_classes(run.y_pred[rows]), get_correction_column(label_column): ""}
    input_columns = select_input_columns(metadata.columns)
    for name in metadata.columns:
        sheet[name] = metadata[name].array if name in input_columns else _convert_model_output(metadata[name])
    if confidences is not None:
        sheet[CONFIDENCE_COLUMN] = _round_scores(confidences[rows])
    digests = _compute_row_digests(table.metadata, labels.tolist(), rows)
    return pd.DataFrame(sheet | {CHECKSUM_COLUMN: list(map("r{}x{}".format, rows, digests))})


def _read_cells(column: "pd.Series[Any]") -> list[str]:
    return [unescape_formula(cell).strip() for cell in to_strings(column).to_pylist()]


def _normalize_cell(cell: str) -> str:
    """Keep the letters and digits, which survive a spreadsheet that saves in a legacy encoding."""
    return re.sub(r"[\W_]", "", normalize_value(cell)).casefold()


def _find_edited_cells(column: "pd.Series[Any]", original: "pd.Series[Any]", *, is_text: bool) -> Iterator[int]:
    """Ignore what a spreadsheet does by itself: rounding numbers, and reformatting dates and codes with digits."""
    new, old = parse_numbers(column), parse_numbers(original)
    is_different = np.isfinite(new) & np.isfinite(old) & ~np.isclose(new, old, rtol=0.01, atol=0.005)
    for row, (cell, old_cell) in enumerate(zip(_read_cells(column), _read_cells(original), strict=True)):
        if cell != old_cell:
            is_comparable = (is_text or not re.search(r"\d", old_cell)) and np.isnan(old[row])
            if is_different[row] or (is_comparable and _normalize_cell(cell) != _normalize_cell(old_cell)):
                yield row


def _match_by_digest(checksums: list[tuple[int, str]], digests: list[str]) -> list[int]:
    """Pair equal rows in order if the sheet has all of them. An ambiguous or absent row gets MISSING_CODE."""
    in_data, in_sheet = defaultdict(list), defaultdict(list)
    for row, digest in enumerate(digests):
        in_data[digest].append(row)
    for checksum in sorted(set(checksums)):
        in_sheet[checksum[1]].append(checksum)
    complete = (digest for digest in in_sheet if len(in_sheet[digest]) == len(in_data[digest]))
    rows = dict(pair for digest in complete for pair in zip(in_sheet[digest], in_data[digest], strict=True))
    return [rows.get(checksum, MISSING_CODE) for checksum in checksums]


def _parse_checksums(sheet: pd.DataFrame, source: str) -> Iterator[tuple[int, str]]:
    """Yield the index and digest that each row had when it was exported."""
    for row, cell in enumerate(_read_cells(sheet[CHECKSUM_COLUMN])):
        if not (match := re.fullmatch(r"r(\d{1,12})x(\w{10})", cell)):
            raise InputError(
                f"{describe_row(sheet, row)} has {cell!r} under {CHECKSUM_COLUMN!r}, so it cannot be matched to a row "
                f"of {source}. Do not edit that column or add rows."
            )
        yield int(match[1]), match[2]


def _locate_sheet_rows(
    sheet: pd.DataFrame, data: pd.DataFrame, label_column: str, shared_columns: list[str], *, any_order: bool
) -> Indices:
    """Return the index in `data` of each sheet row, after verifying that its content is unchanged."""
    checksums = list(_parse_checksums(sheet, source := get_source_name(data)))
    rows = np.arange(len(data)) if any_order else np.array([min(row, len(data) - 1) for row, _ in checksums], np.intp)
    digests = _compute_row_digests(data[shared_columns], to_strings(data[label_column].iloc[rows]).to_pylist(), rows)
    if any_order:
        rows = np.array(_match_by_digest(checksums, digests), np.intp)
        stale = np.flatnonzero(rows == MISSING_CODE).tolist()
        cause = "it was deleted, changed or corrected there, or has a twin (a duplicate) that is not in the sheet"
        fix = "Pass the rows that were evaluated, with a column that identifies them."
    else:
        stale = [i for i, checksum in enumerate(zip(rows.tolist(), digests, strict=True)) if checksum != checksums[i]]
        cause = "rows were moved, changed or corrected there since the export"
        fix = "Pass the file that was evaluated; or, for the same rows in another order, any_order=True or --any-order."
    if stale:
        raise InputError(
            f"{describe_row(sheet, stale[0])} no longer matches its row in {source} "
            f"({format_count(len(stale), 'row')} in all): {cause}, or a column was removed from the sheet. {fix}"
        )
    for name in select_input_columns(shared_columns):
        if edited := list(_find_edited_cells(sheet[name], data[name].iloc[rows], is_text=is_free_text(data[name]))):
            raise InputError(
                f"{describe_row(sheet, edited[0])} has another {name!r} than its row in {source}. Only labels are "
                "imported: undo edits to other cells, and sort whole rows, never single columns."
            )
    return rows


@dataclass(frozen=True)
class LabelChange(Document):
    """One changed label. `row` is its row number in the data, and `sheet_row` that in the review sheet."""

    row: int
    before: str
    after: str
    sheet_row: int


@dataclass(frozen=True, eq=False)
class Corrections:
    """The result of `correct`.

    Attributes:
        table: A copy of the data with the corrected labels.
        changes: One entry per changed label.
        reviewed: The number of rows in the review sheet.
    """

    table: pd.DataFrame
    changes: list[LabelChange]
    reviewed: int

    def to_dict(self) -> dict[str, Any]:
        """Return the row counts and the changes as JSON-compatible values."""
        changes = [change.to_dict() for change in self.changes]
        return {"rows": len(self.table), "reviewed": self.reviewed, "changes": changes}

    def to_frame(self) -> pd.DataFrame:
        """Return one row per changed label."""
        return pd.DataFrame(self.changes, columns=list(LabelChange.__annotations__))

    def __repr__(self) -> str:
        return f"<correct: {len(self.changes):,} of {self.reviewed:,} reviewed labels changed>"

    def save(self, file: StrPath) -> Path:
        """Write the corrected table, and a change log beside it.

        Args:
            file: A new file. Its suffix selects the format.

        Returns:
            The path of the change log, `<file>.changes.csv`.

        Raises:
            InputError: Either file exists or cannot be written.
        """
        log_path = Path(f"{file}.changes.csv")
        with create_output_file(file) as staged_data, create_output_file(log_path) as staged_log:
            write_table(self.table, staged_data, Path(file).suffix.lower())
            write_sheet(self.to_frame(), staged_log, ".csv")
        return log_path


def _read_new_labels(sheet: pd.DataFrame, label_column: str, old_labels: list[str]) -> Iterator[str]:
    """Yield the correction, or else the overwritten label, of each row. "" means unchanged."""
    labels = _read_cells(sheet[label_column]) if label_column in sheet else old_labels
    corrections = _read_cells(sheet[get_correction_column(label_column)])
    is_same_number = parse_numbers(pd.Series(labels, dtype=str)) == parse_numbers(pd.Series(old_labels, dtype=str))
    for row, (correction, label, old) in enumerate(zip(corrections, labels, old_labels, strict=True)):
        is_edited = not is_same_number[row] and merge_classes([old], [label]) != merge_classes([old])  # 007 becomes 7
        if correction and is_edited and len(merge_classes([correction], [label])) > 1:
            raise InputError(f"{describe_row(sheet, row)} has two new labels, {label!r} and {correction!r}. Keep one.")
        if old and not (label or correction):
            raise InputError(f"{describe_row(sheet, row)} has lost its label, {old!r}. Restore it, or enter a new one.")
        yield correction or (label if is_edited else "")


def _replace_labels(
    column: "pd.Series[Any]", codes: Indices, names: list[str], new: dict[int, str]
) -> "pd.Series[Any]":
    """Preserve the type that each class has in the data, which matters for Parquet and JSON."""
    values = column.to_numpy(object, copy=True)
    value_by_name = {names[code]: values[row] for code, row in zip(*np.unique(codes, return_index=True), strict=True)}
    is_numeric = not any(isinstance(value, str) for value in value_by_name.values())
    for row, name in new.items():
        values[row] = value_by_name.get(name, int(name) if is_numeric and name.isdecimal() else name)
    updated = pd.Series(values, column.index, object)
    return updated.infer_objects() if updated.notna().all() else updated


def correct(data: Any, sheet: Any, *, new_classes: bool = False, any_order: bool = False) -> Corrections:
    """Import the labels of an edited review sheet into a copy of the data.

    Args:
        data: The evaluated table, or the same rows without the predictions.
        sheet: The sheet from `evaluate` or `diagnose`, with new labels in its correction column or its label column.
        new_classes: Accept labels that do not occur in the data. Otherwise they are rejected as typing errors.
        any_order: Match rows by content instead of by index, as for another run on the same rows.

    Returns:
        The corrected table and the list of changes.

    Raises:
        InputError: A sheet row does not match the data, or its new label is unknown or contradictory.
    """
    review = read_table(sheet, wanted=[CHECKSUM_COLUMN])
    correction_columns = [name for name in review.columns if name.casefold().startswith(CORRECTION_PREFIX)]
    sheet_label = correction_columns[0][len(CORRECTION_PREFIX) :] if correction_columns else "label"
    table = read_table(data, wanted=[sheet_label])
    data_label = match_column_name(table.columns, sheet_label, *DEFAULT_LABEL_COLUMNS)
    data_label = data_label or find_column(table, sheet_label)
    # The sheet's headers may have been retyped in another case.
    required = {find_column(review, name): name for name in (CHECKSUM_COLUMN, get_correction_column(sheet_label))}
    headers = (*(name for name in table.columns if name != data_label), sheet_label, PREDICTION_COLUMN)
    renames = {name: match_column_name(headers, name) or name for name in review.columns}
    review = review.rename(columns=renames | required)
    shared_columns = [name for name in table.columns if name in review and name not in (data_label, sheet_label)]
    rows = _locate_sheet_rows(review, table, data_label, shared_columns, any_order=any_order)
    codes, spellings = factorize_labels(table[data_label], "labels")
    old = [spellings[code].strip() for code in codes[rows]]
    new = list(_read_new_labels(review, sheet_label, old))
    classes = merge_classes(spellings, _read_cells(review[PREDICTION_COLUMN]) if PREDICTION_COLUMN in review else [])
    new_codes = find_class_indices(classes, new)
    if not new_classes and (unknown := [i for i, label in enumerate(new) if label and new_codes[i] == MISSING_CODE]):
        suggestions = difflib.get_close_matches(new[unknown[0]], classes, 3, 0.4) or classes
        raise InputError(
            f"{describe_row(review, unknown[0])} has the label {new[unknown[0]]!r}, which is not a class of the data, "
            f"such as {format_values(suggestions, 3)}. Correct it, or allow it with new_classes=True or --new-classes."
        )
    changes: dict[int, LabelChange] = {}
    for i, row in enumerate(rows.tolist()):
        before, after = old[i], new[i] if new_codes[i] == MISSING_CODE else classes[new_codes[i]]
        if after and len(merge_classes([before], [after])) > (1 if before else 0):
            change = changes.setdefault(row, LabelChange(int(table.index[row]), before, after, int(review.index[i])))
            if change.after != after:
                raise InputError(
                    f"{describe_row(review, i)} repeats row {change.sheet_row} with another label. Keep one."
                )
    labels = _replace_labels(table[data_label], codes, spellings, {row: changes[row].after for row in changes})
    return Corrections(table.assign(**{data_label: labels}), list(changes.values()), len(review))
