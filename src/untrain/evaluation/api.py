"""`untrain.evaluate`: error analysis of a classifier, and the row excerpts that its report displays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from untrain.errors import InputError, format_values, validate_seed
from untrain.evaluation.inputs import PredictionTable, read_prediction_table, resolve_columns, select_input_columns
from untrain.evaluation.label_review import build_review_sheet, get_correction_column
from untrain.evaluation.metrics import compute_group_metrics, compute_metrics
from untrain.evaluation.predictions import Predictions, collect_label_warnings
from untrain.evaluation.slices import SliceFinder, read_embeddings
from untrain.reporting.evaluation import format_headline, render_evaluation, select_matrix_classes
from untrain.results import ExtendedResult, get_versions
from untrain.results.evaluation import EVALUATION_FORMAT, EvaluationResult, RowExcerpt, TrainingOverlap
from untrain.stats.intervals import estimate_proportion
from untrain.tables.columns import is_prose, to_strings
from untrain.tables.duplicates import InputColumns
from untrain.tables.names import Indices, match_column_name
from untrain.tables.readers import find_column, read_table
from untrain.tables.writers import choose_sheet_suffix, create_output_file, write_sheet
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json

ROWS_FILE = "rows.parquet"
GROUP_COLUMN_PREFIX = "untrain by "
REVIEW_SHEET_STEM = "wrong"
MAX_CLASSES = 100_000
MAX_EXCERPT_ROWS, MAX_SECTION_ROWS, MAX_EXCERPT_COLUMNS, MAX_CELL_LENGTH = 20_000, 200, 6, 300


def format_row_numbers(table: PredictionTable, rows: Indices) -> list[str]:
    """Return spreadsheet row numbers for a file, and otherwise 0-based indices."""
    return list(map(str, table.metadata.index[rows].tolist()))


def build_position_column(table: PredictionTable) -> dict[str, Indices]:
    """Id lists are 0-based, so the rows of a file need their indices beside their spreadsheet row numbers."""
    return {"Position": np.arange(len(table.predictions))} if table.source_path else {}


def build_excerpt(
    table: PredictionTable, sections: Mapping[object, Indices], leading_columns: Mapping[str, NDArray[Any]]
) -> RowExcerpt:
    """Format the first rows of each section, with about MAX_EXCERPT_ROWS at most in total."""
    sizes = np.array([len(rows) for rows in sections.values()], int)
    limit = max(n for n in range(1, MAX_SECTION_ROWS + 1) if n == 1 or np.minimum(sizes, n).sum() <= MAX_EXCERPT_ROWS)
    sections = {key: section[:limit] for key, section in sections.items()}
    rows = np.concatenate([np.zeros(0, np.intp), *sections.values()])
    columns, names = [format_row_numbers(table, rows)], table.display_columns[:MAX_EXCERPT_COLUMNS]
    for values in leading_columns.values():
        columns.append([f"{cell:.3g}" if isinstance(cell, float) else cell for cell in values[rows].tolist()])
    for name in names:
        strings = to_strings(table.metadata[name].iloc[rows])
        columns.append(pc.utf8_slice_codeunits(strings, 0, MAX_CELL_LENGTH).to_pylist())
    cells = map(list, zip(*columns, strict=True))
    cells_by_section = {key: [next(cells) for _ in section] for key, section in sections.items()}
    return RowExcerpt(["Row", *leading_columns, *names], cells_by_section)


def _group_by_confusion_cell(run: Predictions, classes: list[str]) -> dict[object, Indices]:
    """Map each (label, prediction) pair among `classes` to its rows, by descending confidence."""
    is_listed = np.isin(np.array([*run.classes, None], object), classes)
    rows = np.flatnonzero(is_listed[run.y_true] & is_listed[run.y_pred])
    if (confidences := run.compute_confidences()) is not None:
        rows = rows[np.argsort(-confidences[rows])]
    indices = np.cumsum(is_listed) - 1
    cells = (indices[run.y_true[rows]] * len(classes) + indices[run.y_pred[rows]]).astype(np.uint16)  # for radix sort
    order = cells.argsort(kind="stable")
    groups = np.split(rows[order], np.flatnonzero(np.diff(cells[order])) + 1)
    return {(run.classes[run.y_true[cell[0]]], run.classes[run.y_pred[cell[0]]]): cell for cell in groups if len(cell)}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(ExtendedResult[EvaluationResult], EvaluationResult):
    """The result of `evaluate`: all fields of `EvaluationResult`, with the rows that they were computed from."""

    prediction_table: PredictionTable = field(repr=False)

    @property
    def matrix(self) -> NDArray[np.int64]:
        """The confusion matrix, as [label, prediction] in the order of `classes`."""
        indices = {name: index for index, name in enumerate(self.classes)}
        counts = np.zeros((len(indices), len(indices)), np.int64)
        for label, row in self.confusion.items():
            counts[indices[label], [indices[prediction] for prediction in row]] = list(row.values())
        return counts

    @property
    def wrong(self) -> pd.DataFrame:
        """The review sheet: the misclassified and unlabeled rows, with a column for corrected labels."""
        return build_review_sheet(self.prediction_table, self.prediction_table.predictions.compute_confidences())

    def _write_review_sheet(self, sheet: pd.DataFrame, path: Path, suffix: str) -> None:
        choices = {get_correction_column(self.prediction_table.label_column): list(self.classes)}
        write_sheet(sheet, path, suffix, choices)

    def export_wrong(self, file: StrPath) -> Path:
        """Write the review sheet, which `untrain.correct` imports after editing.

        Args:
            file: A new .xlsx or .csv file.

        Returns:
            The path of the file.

        Raises:
            InputError: The file exists or cannot be written.
        """
        with create_output_file(file) as staging:
            self._write_review_sheet(self.wrong, staging, Path(file).suffix.lower())
        return Path(file)

    def _render_report(self) -> str:
        table, run = self.prediction_table, self.prediction_table.predictions
        sections = _group_by_confusion_cell(run, select_matrix_classes(self))
        sections |= {index: np.array(finding.examples, np.intp) for index, finding in enumerate(self.slices or [])}
        sections["unlabelled"] = np.flatnonzero(~run.is_labeled)
        columns = {"Label": run.decode_classes(run.y_true), "Prediction": run.decode_classes(run.y_pred)}
        if (confidences := run.compute_confidences()) is not None:
            columns["Confidence"] = np.where(np.isnan(confidences), "", confidences.astype(object))
        return render_evaluation(self, build_excerpt(table, sections, columns), table.source_path)

    def save(self, folder: StrPath) -> Path:
        """Write report.html, result.json, the review sheet, and rows.parquet for `compare`.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        table, run = self.prediction_table, self.prediction_table.predictions
        stored: dict[str, Any] = {f"untrain {table.label_column}": run.decode_classes(run.y_true)}
        stored["untrain prediction"] = run.decode_classes(run.y_pred)
        groups = () if table.by is None else table.by.items()
        stored |= {f"{GROUP_COLUMN_PREFIX}{name}": to_strings(column).to_pandas() for name, column in groups}
        stored |= {name: to_strings(table.metadata[name]).to_pandas() for name in table.metadata.columns}
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self.result)
            (staging / REPORT_FILE).write_text(self._render_report(), encoding="utf-8")
            suffix = choose_sheet_suffix(sheet := self.wrong)
            self._write_review_sheet(sheet, staging / (REVIEW_SHEET_STEM + suffix), suffix)
            pd.DataFrame(stored).to_parquet(staging / ROWS_FILE)
        return Path(folder)

    def __repr__(self) -> str:
        return f"<evaluate: {format_headline(self)}>"


def create_slice_finder(
    rows: PredictionTable, search: bool | Sequence[str], text: str | None, embeddings: Any, seed: int
) -> SliceFinder | None:
    """Return None if there are neither columns nor embeddings to search."""
    table, seed, is_explicit = rows.metadata, validate_seed(seed), not isinstance(search, bool)
    text = text and find_column(table, text)
    defaults = select_input_columns(rows.table.columns) if search and rows.table is not None else []
    names = defaults if isinstance(search, bool) else resolve_columns(table, search)
    if text and text not in names:
        names.append(text)
    if not names and embeddings is None:
        return None
    vectors = None if embeddings is None else read_embeddings(embeddings, len(table))
    return SliceFinder(table[names], text, vectors, rows.predictions, seed=seed, has_explicit_columns=is_explicit)


def _measure_train_overlap(rows: PredictionTable, train: Any, text: str | None) -> TrainingOverlap:
    table, train_table = rows.metadata, read_table(train)
    shared = [name for name in select_input_columns(table.columns) if match_column_name(train_table.columns, name)]
    if not shared and not text:
        raise InputError(
            f"`train` ({format_values(train_table.columns)}) shares no input column with the evaluated rows "
            f"({format_values(table.columns)}), so their overlap cannot be measured. Use the same column names."
        )
    # If `train` lacks the text column, raise an error instead of matching on a low-cardinality column.
    prose = [name for name in table.columns if is_prose(table[name])]
    inputs = InputColumns.from_table(table, shared, [text] if text else None if set(prose) & set(shared) else prose[:1])
    key_pairs = (inputs.compute_keys([table, train_table], normalize=normalize) for normalize in (False, True))
    is_exact, in_train = (np.isin(keys, train_keys)[rows.predictions.is_labeled] for keys, train_keys in key_pairs)
    is_correct = ~rows.predictions.labeled_subset.is_wrong
    inside, outside = (estimate_proportion(int(is_correct[m].sum()), int(m.sum())) for m in (in_train, ~in_train))
    return TrainingOverlap(inputs.columns, int(is_exact.sum()), int(np.sum(in_train & ~is_exact)), inside, outside)


def evaluate(
    labels: ArrayLike | str | None = None,
    predictions: ArrayLike | str | None = None,
    *,
    probabilities: Any = None,
    classes: Sequence[Any] | None = None,
    by: Any = None,
    table: Any = None,
    logits: bool = False,
    recall: float = 0.9,
    search: bool | Sequence[str] = True,
    text: str | None = None,
    embeddings: ArrayLike | None = None,
    train: Any = None,
    seed: int = 0,
) -> Evaluation:
    """Compute classification metrics with 95% confidence intervals, and discover slices with excess errors.

    Args:
        labels: One label per row, or a column of `table`. Unlabeled rows are counted and excluded.
        predictions: One class per row, or a column of `table`. Defaults to the argmax of `probabilities`.
        probabilities: One column per class, or a single column for the second of two classes. May instead name
            columns of `table`; "p_*" selects all columns with that prefix.
        classes: The class of each column of `probabilities`.
        by: Grouping columns: names in `table`, or a mapping from names to values. Each group, and each crossing of
            groups, gets its own metrics.
        table: The rows, in any form that `read_table` accepts. Its other columns are reported and searched for slices.
        logits: Whether `probabilities` contains logits.
        recall: The target recall of each class's decision threshold.
        search: The columns to search for slices. True selects all input columns, and False none.
        text: A text column to embed and search with Domino.
        embeddings: One vector per row, to search with Domino.
        train: The training data as a table. Its overlap with the evaluated rows is reported.
        seed: The seed of the slice search.

    Returns:
        The metrics, groups and slices.

    Raises:
        InputError: A column is missing, the inputs differ in length, or the probabilities are invalid or ambiguous.
    """
    if not (isinstance(recall, Real) and 0 < recall <= 1):
        raise InputError(f"recall={recall!r} must be in (0, 1]. For 90%, pass 0.9.")
    rows = read_prediction_table(labels, predictions, probabilities, classes, by, table, logits=logits)
    run = rows.predictions
    if len(run.classes) > MAX_CLASSES:
        raise InputError(
            f"The labels and predictions have {len(run.classes):,} values, such as {format_values(run.classes, 2)}, "
            f"and the limit is {MAX_CLASSES:,} classes. Check that they are classes."
        )
    labeled, notes = run.labeled_subset, [*rows.notes, *collect_label_warnings(run)]
    is_searchable = table is not None or text is not None or embeddings is not None or not isinstance(search, bool)
    finder = create_slice_finder(rows, search, text, embeddings, seed) if is_searchable else None
    return Evaluation(
        **vars(compute_metrics(labeled, float(recall))),
        format=EVALUATION_FORMAT,
        unlabelled=len(run) - len(labeled),
        groups=[] if rows.by is None else compute_group_metrics(labeled, rows.by[run.is_labeled], notes),
        slices=finder and [finding.result for finding in finder.find_confirmed_slices(run.is_wrong, run.is_labeled)[0]],
        overlap=None if train is None else _measure_train_overlap(rows, train, text),
        notes=notes,
        seed=int(seed),
        versions=get_versions(torch=False),
        prediction_table=rows,
    )
