"""`untrain.compare`: align the rows of two runs, and report what changed between them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.evaluation.api import (
    GROUP_COLUMN_PREFIX,
    ROWS_FILE,
    Evaluation,
    build_excerpt,
    create_slice_finder,
    format_row_numbers,
)
from untrain.evaluation.inputs import (
    PredictionTable,
    read_group_columns,
    read_prediction_table,
    resolve_columns,
    select_input_columns,
)
from untrain.evaluation.labels import merge_classes
from untrain.evaluation.paired import PairedPredictions
from untrain.evaluation.predictions import collect_label_warnings, parse_predictions
from untrain.reporting.evaluation import render_comparison, summarize_accuracy_change
from untrain.results import ExtendedResult, get_versions
from untrain.results.evaluation import COMPARISON_FORMAT, EVALUATION_FORMAT, ComparisonResult, EvaluationResult
from untrain.stats.intervals import compute_mcnemar_p_value
from untrain.tables.columns import is_prose
from untrain.tables.duplicates import compute_duplicate_keys
from untrain.tables.names import Indices, match_column_name, validate_exact_ids
from untrain.tables.readers import describe_row_lowercase, find_column, get_source_name, read_table
from untrain.tables.writers import choose_sheet_suffix, write_sheet
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, read_json, write_json

MIN_DISTINCT_FRACTION = 0.8  # of the rows must have distinct keys, to align by key
MIN_POSITIONAL_AGREEMENT = 0.8  # chance-corrected (Cohen's kappa), to align by index


def _index_occurrences(keys: Indices) -> "pd.MultiIndex":
    """Number the occurrences of each key, so that equal rows are paired in order."""
    return pd.MultiIndex.from_arrays([keys, pd.Series(keys).groupby(keys).cumcount()])


def _match_rows(keys: list[Indices], labels: list[Indices]) -> tuple[Indices, Indices] | None:
    """Return each run's indices of the rows with the same key and label in both, or None if that is ambiguous."""
    label_count = max(codes.max() for codes in labels) + 2
    first, second = (run_keys * label_count + codes + 1 for run_keys, codes in zip(keys, labels, strict=True))
    same = np.flatnonzero(first == second) if len(first) == len(second) else np.zeros(0, np.intp)
    if len(same) < len(first) and all(len(pd.unique(k)) > max(1, MIN_DISTINCT_FRACTION * len(k)) for k in keys):
        indices = _index_occurrences(second).get_indexer(_index_occurrences(first))
        return np.flatnonzero(indices >= 0), indices[indices >= 0]
    chance = (pd.Series(first).value_counts(normalize=True) * pd.Series(second).value_counts(normalize=True)).sum()
    return (same, same) if len(same) >= (chance + MIN_POSITIONAL_AGREEMENT * (1 - chance)) * len(first) - 1e-9 else None


def _describe_mismatch(runs: list[PredictionTable], columns: list[str], labels: list[Indices]) -> str:
    if len(labels[0]) != len(labels[1]):
        return f"one has {format_count(len(labels[0]), 'row')} and the other {len(labels[1]):,}"
    tables = [run.metadata for run in runs]
    keys = {repr(name): compute_duplicate_keys(tables, [name], normalize=False) for name in columns}
    keys["its label"] = labels
    first_mismatch = {name: rows[0] for name, pair in keys.items() if len(rows := np.flatnonzero(pair[0] != pair[1]))}
    name = min(first_mismatch, key=first_mismatch.__getitem__)
    return f"{describe_row_lowercase(runs[1].table, first_mismatch[name])} differs in {name}"


def align_rows(
    runs: list[PredictionTable], id_column: str | Sequence[str] | None, notes: list[str], *, shared: bool
) -> tuple[Indices, Indices]:
    """Return each run's indices of the labeled rows that both have. Unless `shared`, all of them must match."""
    first, second = tables = [run.metadata for run in runs]
    if id_column:
        columns = resolve_columns(first, id_column)
        for name, table in product(columns, tables):
            validate_exact_ids(table[find_column(table, name)], f"The column {name!r} of {get_source_name(table)}")
    else:
        columns = [name for name in select_input_columns(first.columns) if match_column_name(second.columns, name)]
        prose = [[name for name in table.columns if is_prose(table[name])] for table in tables]
        if all(prose) and not set(prose[0]) & set(columns):
            raise InputError(
                f"One run has its text in {format_values(prose[0])} and the other in {format_values(prose[1])}, so "
                "their rows cannot be matched. Use the same column name, or identify the rows with --id-column."
            )
    labels, keys = [run.predictions.y_true for run in runs], compute_duplicate_keys(tables, columns, normalize=False)
    matches = _match_rows(keys, labels)
    shared_count = 0 if matches is None else int(np.count_nonzero(labels[0][matches[0]] >= 0))
    totals = [int(run.predictions.is_labeled.sum()) for run in runs]
    if matches is None or not shared_count or (not shared and shared_count < max(totals)):
        hint = f"They share {format_count(shared_count, 'row')}: compare only those with shared=True or --shared."
        if not shared_count:
            hint = "No rows can be matched. Run both models on the same rows."
        elif matches is not None and np.array_equal(np.sort(keys[0]), np.sort(keys[1])):
            row = describe_row_lowercase(runs[1].table, np.setdiff1d(np.arange(len(second)), matches[1])[0])
            raise InputError(
                f"The runs cannot be compared, though they have the same rows: {row} differs in its label. If one was "
                f"corrected, apply the same sheet to the other with `untrain data correct`. {hint}"
            )
        raise InputError(
            "The runs cannot be compared, as they have different rows or labels: "
            f"{_describe_mismatch(runs, columns, labels)}. A change could come from the data instead of the model. "
            f"{hint} If only some columns identify a row, name them with --id-column."
        )
    if shared_count < max(totals):
        excluded = " and ".join(f"{total - shared_count:,}" for total in totals)
        notes.append(f"Only the {shared_count:,} shared rows with equal labels are compared; {excluded} are excluded.")
    is_labeled = labels[0][matches[0]] >= 0
    return matches[0][is_labeled], matches[1][is_labeled]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ExtendedResult[ComparisonResult], ComparisonResult):
    """The result of `compare`: all fields of `ComparisonResult`, with the rows that they were computed from."""

    prediction_table: PredictionTable = field(repr=False)  # the compared rows of the earlier run
    pair: PairedPredictions = field(repr=False)
    source_paths: tuple[Path | None, Path | None] = field(repr=False)

    def _decode_class_columns(self) -> dict[str, NDArray[Any]]:
        before, after = self.pair.before, self.pair.after
        columns = {"Label": before.y_true, "Before": before.y_pred, "After": after.y_pred}
        return {name: before.decode_classes(codes) for name, codes in columns.items()}

    @property
    def flipped(self) -> pd.DataFrame:
        """The broken rows (correct before, wrong after), then the fixed rows, numbered as in `before`."""
        table, is_broken = self.prediction_table, self.pair.is_broken
        rows = np.concatenate([np.flatnonzero(is_broken), np.flatnonzero(self.pair.is_fixed)])
        metadata = table.metadata[table.display_columns].iloc[rows]
        columns = {"Row": format_row_numbers(table, rows), "Change": np.where(is_broken[rows], "broken", "fixed")}
        columns |= {name: values[rows] for name, values in self._decode_class_columns().items()}
        extras = {f"{name} " if name in columns else name: metadata[name].array for name in metadata.columns}
        return pd.DataFrame(columns | extras)

    def save(self, folder: StrPath) -> Path:
        """Write report.html, result.json and a sheet of the flipped rows.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        broken, fixed = np.flatnonzero(self.pair.is_broken), np.flatnonzero(self.pair.is_fixed)
        excerpt = build_excerpt(self.prediction_table, {"broken": broken, "fixed": fixed}, self._decode_class_columns())
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self.result)
            html = render_comparison(self, excerpt, _format_run_names(self.source_paths))
            (staging / REPORT_FILE).write_text(html, encoding="utf-8")
            suffix = choose_sheet_suffix(flipped := self.flipped)
            write_sheet(flipped, staging / f"flipped{suffix}", suffix)
        return Path(folder)

    def __repr__(self) -> str:
        return f"<compare: {summarize_accuracy_change(self)}>"


def _format_run_names(paths: Sequence[Path | None]) -> list[str]:
    """Return only as much of each path as distinguishes the runs, since the report may be shared."""
    runs = [(path.parent if path.name == ROWS_FILE else path).resolve() for path in paths if path]
    if len(runs) < len(paths):
        return []
    return [run.name if runs[0].name != runs[1].name else f"{run.parent.name}/{run.name}" for run in runs]


def _load_run(source: Any) -> PredictionTable:
    if isinstance(source, PredictionTable | Evaluation):
        return source if isinstance(source, PredictionTable) else source.prediction_table
    if not (isinstance(source, str | os.PathLike) and (directory := Path(source).expanduser()).is_dir()):
        return read_prediction_table(None, None, False, None, None, source, logits=False)
    read_json(directory / RESULT_FILE, EvaluationResult, EVALUATION_FORMAT)  # validates the format
    table = read_table(directory / ROWS_FILE)
    by = {
        name: name.removeprefix(GROUP_COLUMN_PREFIX) for name in table.columns if name.startswith(GROUP_COLUMN_PREFIX)
    }
    run = parse_predictions(table.iloc[:, 0], table.iloc[:, 1])
    groups = table[list(by)].rename(columns=by) if by else None
    return PredictionTable(run, table.iloc[:, 2 + len(by) :], groups, table.columns[0].removeprefix("untrain "))


def compare(
    before: Any,
    after: Any,
    *,
    by: Any = None,
    max_damage: float | None = None,
    shared: bool = False,
    id_column: str | Sequence[str] | None = None,
    search: bool | Sequence[str] = True,
    text: str | None = None,
    seed: int = 0,
) -> Comparison:
    """Run a paired comparison of two models on the same rows: overall, per class and per slice.

    Args:
        before: A result of `evaluate`, the directory that it was saved to, or a table with default column names.
        after: The later run, in the same forms. Its rows may be reordered if their columns identify them.
        by: Grouping columns for the rows of `before`, as in `evaluate`. Defaults to the runs' own.
        max_damage: The maximum accuracy drop, overall and in any slice. A larger drop sets `damaged`.
        shared: If rows or labels differ, compare the rows that both runs have instead of raising an error.
        id_column: The columns that identify a row. Defaults to all common columns except model outputs.
        search: The columns to search for slices of broken rows. True selects all input columns, and False none.
        text: A text column to embed and search with Domino.
        seed: The seed of the slice search.

    Returns:
        The paired changes with 95% confidence intervals, McNemar's test, and the flipped rows.

    Raises:
        InputError: A run cannot be read, the rows cannot be aligned, or `max_damage` is outside [0, 1].
    """
    if max_damage is not None and not (isinstance(max_damage, Real) and 0 <= max_damage <= 1):
        raise InputError(f"max_damage={max_damage!r} must be an accuracy drop in [0, 1]. For 2 points, pass 0.02.")
    runs = [_load_run(before), _load_run(after)]
    classes = merge_classes(*(run.predictions.classes for run in runs))
    notes = list(dict.fromkeys(note for run in runs for note in collect_label_warnings(run.predictions)))
    runs = [replace(run, predictions=replace(run.predictions.remap_classes(classes), scores=None)) for run in runs]
    first, second = runs
    if first.source_path and first.source_path.name == ROWS_FILE:
        notes.append(f"Rows are numbered from 1, as in the earlier run's {ROWS_FILE}, not as in its original file.")
    first_rows, second_rows = align_rows(runs, id_column, notes, shared=shared)
    groups = first.by
    if by is not None:
        labels = first.predictions.decode_classes(first.predictions.y_true)
        groups = read_group_columns(by, first.metadata.assign(**{first.label_column: labels}), len(labels))
    if groups is not None:
        groups = groups.iloc[first_rows]
    elif second.by is not None:
        groups = second.by.iloc[second_rows]
    pair = PairedPredictions(first.predictions[first_rows], second.predictions[second_rows])
    table = PredictionTable(pair.before, first.metadata.iloc[first_rows], groups, first.label_column)
    slices = pair.compare_slices(groups, create_slice_finder(table, search, text, None, seed), max_damage, notes)
    broken, fixed = int(pair.is_broken.sum()), int(pair.is_fixed.sum())
    return Comparison(
        format=COMPARISON_FORMAT,
        rows=len(first_rows),
        left_out=(len(first.predictions) - len(first_rows), len(second.predictions) - len(first_rows)),
        accuracy=pair.compare_accuracy(),
        broken=broken,
        fixed=fixed,
        p_value=compute_mcnemar_p_value(broken, fixed),
        classes=pair.compare_classes(),
        slices=slices,
        max_damage=max_damage,
        damaged=max_damage is not None and (pair.has_accuracy_drop(max_damage) or any(s.damaged for s in slices)),
        notes=notes,
        seed=int(seed),
        versions=get_versions(torch=False),
        prediction_table=table,
        pair=pair,
        source_paths=(first.source_path, second.source_path),
    )
