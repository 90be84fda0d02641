"""Resolve the arguments of `evaluate` (values, or column names of a table) to predictions and row metadata."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from untrain.errors import InputError, format_values
from untrain.evaluation.labels import factorize_labels, merge_classes
from untrain.evaluation.predictions import Predictions, parse_predictions
from untrain.evaluation.probabilities import match_column_class
from untrain.tables.columns import is_free_text, is_scalar_column, parse_finite_numbers, to_strings
from untrain.tables.names import LABEL_COLUMNS, match_column_name
from untrain.tables.readers import find_column, get_source_name, read_table, to_plain_column, to_series

DEFAULT_LABEL_COLUMNS = ("label", "y_true", "true label", "truth", "gold", "actual", "expected", *LABEL_COLUMNS)
DEFAULT_PREDICTION_COLUMNS = ("prediction", "predictions", "predicted", "predicted label", "pred", "y_pred", "예측")
PROBABILITY_PATTERNS = ("probability_*", "proba_*", "prob_*", "p_*", "p *")
# Columns that a model writes, which therefore differ between two runs on the same rows.
MODEL_OUTPUT_PATTERN = re.compile(r"(?:^|[\W_])(?:pred|predict\w+|conf|confidence|proba?|probabilit\w+|logits?|loss|correct|latency)(?:$|[\W_\d])|^p_|^(?:(?:y_)?scores?|model|run)$", re.IGNORECASE)  # fmt: skip  # noqa: E501


def select_input_columns(names: Iterable[str]) -> list[str]:
    """Return the names that are not model outputs."""
    names = (name for name in names if not MODEL_OUTPUT_PATTERN.search(name))
    return [name for name in names if match_column_name([name], *DEFAULT_PREDICTION_COLUMNS) is None]


@dataclass(frozen=True, eq=False)
class PredictionTable:
    """`table` and `by` have one row per prediction. `table` omits the labels, predictions and probabilities."""

    predictions: Predictions
    table: pd.DataFrame | None
    by: pd.DataFrame | None
    label_column: str = "label"
    notes: tuple[str, ...] = ()

    @cached_property
    def metadata(self) -> pd.DataFrame:
        """The columns of `table` and `by` together."""
        table = pd.DataFrame(index=pd.RangeIndex(len(self.predictions))) if self.table is None else self.table
        groups = pd.DataFrame() if self.by is None else self.by
        names = [name for name in groups.columns if name not in (*table.columns, self.label_column)]
        return table.assign(**{name: groups[name].array for name in names})

    @property
    def source_path(self) -> Path | None:
        return Path(self.metadata.attrs["source"]) if "source" in self.metadata.attrs else None

    @cached_property
    def display_columns(self) -> list[str]:
        """The metadata columns, with free text first."""
        return [str(name) for name, _ in sorted(self.metadata.items(), key=lambda item: not is_free_text(item[1]))]


def _is_column_names(value: object) -> TypeGuard[Sequence[str]]:
    return isinstance(value, str) or (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value))


def resolve_columns(table: pd.DataFrame, names: str | Sequence[str]) -> list[str]:
    """Split each name at commas, unless a column has exactly that name, and look up the columns."""
    items = [names] if isinstance(names, str) else names
    split_names = (name for item in items for name in ([item] if item in table else item.split(",")))
    return list(dict.fromkeys(find_column(table, name.strip()) for name in split_names))


def read_group_columns(by: Any, table: pd.DataFrame | None, row_count: int) -> pd.DataFrame | None:
    if by is None or (isinstance(by, Mapping | list | tuple) and not by):
        return None
    if table is not None and _is_column_names(by) and (isinstance(by, str) or len(by) != row_count or by[0] in table):
        return table[resolve_columns(table, by)]
    if isinstance(by, Mapping) and table is not None:
        by = {name: table[find_column(table, value)] if isinstance(value, str) else value for name, value in by.items()}
    elif not isinstance(by, Mapping) and not hasattr(by, "columns") and not hasattr(by, "column_names"):
        by = {getattr(by, "name", None) or "group": to_plain_column(by)}
    if len(groups := read_table(by)) != row_count:
        raise InputError(
            f"`by` has {len(groups):,} rows in {format_values(groups.columns)}, and there are {row_count:,} labels. "
            "Pass one value per row, or column names together with `table`."
        )
    return groups


def _match_columns(table: pd.DataFrame, pattern: str) -> dict[str, str]:
    """Map each column that matches the wildcard `pattern` to the text that `*` matched."""
    regex = re.compile(re.escape(pattern).replace(r"\*", "(.+)", 1), re.IGNORECASE)
    return {name: match[1] for name in table.columns if (match := regex.fullmatch(name))}


def _detect_probability_pattern(table: pd.DataFrame, labels: Any) -> str | None:
    """Return the first default pattern whose columns cover every class."""
    classes = merge_classes(factorize_labels(labels, "labels")[1])
    for pattern in PROBABILITY_PATTERNS:
        suffixes = _match_columns(table, pattern).values()
        if len(suffixes) > 1 and set(classes) <= {match_column_class(suffix, classes) for suffix in suffixes}:
            return pattern
    return None


def read_probability_columns(table: pd.DataFrame, names: str | Sequence[str]) -> tuple[list[str], Any]:
    """Return the selected column names, and their values under the part of each name that identifies the class."""
    if not (isinstance(names, str) and "*" in names):
        headers = {name: name for name in resolve_columns(table, names)}
    elif not (headers := _match_columns(table, names)):
        available = format_values(table.columns, 20)
        raise InputError(f"No column of {get_source_name(table)} matches {names!r}. It has {available}.")
    if not is_scalar_column(first_column := table[next(iter(headers))]):  # a list in each cell
        return list(headers), first_column.to_numpy()
    return list(headers), pd.DataFrame({header: parse_finite_numbers(table, name) for name, header in headers.items()})


def _resolve_series_name(table: pd.DataFrame, values: Any) -> Any:
    """Return the column name if `values` is a column of `table`, and otherwise `values`."""
    name = getattr(values, "name", None)
    is_candidate = isinstance(name, str) and name in table and len(values) == len(table)
    return name if is_candidate and to_strings(table[name]).equals(to_strings(to_series(values))) else values


def read_prediction_table(
    labels: Any, predictions: Any, probabilities: Any, classes: Any, by: Any, source: Any, *, logits: bool
) -> PredictionTable:
    """With `probabilities=False`, probability columns are read only if the table has no predictions."""
    if source is None:
        if labels is None:
            raise InputError("There are no labels. Pass `labels`, or a `table` that contains them.")
        run = parse_predictions(labels, predictions, probabilities, classes, logits=logits)
        return PredictionTable(run, None, read_group_columns(by, None, len(run)))
    table = read_table(source, wanted=[name for name in (labels, predictions) if isinstance(name, str)])
    labels, predictions = _resolve_series_name(table, labels), _resolve_series_name(table, predictions)
    label_column, used_columns, notes = "label", [], []
    if labels is None or isinstance(labels, str):
        used_columns.append(label_column := find_column(table, labels, DEFAULT_LABEL_COLUMNS))
        labels = table[label_column]
    if len(to_plain_column(labels)) != len(table):
        raise InputError(f"There are {len(labels):,} labels for the table's {len(table):,} rows. Pass one per row.")
    is_explicit = not (probabilities is None or probabilities is False)
    pattern = None if is_explicit else _detect_probability_pattern(table, labels)
    uses_argmax = (pattern or is_explicit) and not match_column_name(table.columns, *DEFAULT_PREDICTION_COLUMNS)
    if isinstance(predictions, str) or (predictions is None and not uses_argmax):
        if (prediction_column := find_column(table, predictions, DEFAULT_PREDICTION_COLUMNS)) in used_columns:
            raise InputError(f"The column {prediction_column!r} was named twice, as the labels and the predictions.")
        used_columns.append(prediction_column)
        predictions = table[prediction_column]
    scores: Any = probabilities if is_explicit else pattern
    if probabilities is False and predictions is not None:
        scores = None
    try:
        if _is_column_names(scores):
            score_columns, scores = read_probability_columns(table, scores)
            used_columns += score_columns
        run = parse_predictions(labels, predictions, scores, classes, table, logits=logits)
    except InputError as error:
        if not pattern or predictions is None:
            raise
        run = parse_predictions(labels, predictions, None, classes, table, logits=logits)
        notes.append(f"The columns {pattern} were not used. {error}")
    used_columns.append(label_column)
    names = [name for name in table.columns if name not in used_columns and is_scalar_column(table[name])]
    return PredictionTable(run, table[names], read_group_columns(by, table, len(run)), label_column, tuple(notes))
