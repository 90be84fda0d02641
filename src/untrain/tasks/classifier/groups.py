"""The holdout groups of `Options(by=...)`. No reported group name may identify someone in the forget set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from untrain.data.dataset import RecordIndices, Records
from untrain.data.selection import to_list
from untrain.errors import InputError, format_values
from untrain.evaluation.metrics import iterate_groups
from untrain.tables.columns import encode_categories
from untrain.tables.names import Mask, match_column_name, normalize_column_name, normalize_value
from untrain.tables.readers import read_table
from untrain.tasks.data_split import DataSplit

REDACTED_VALUE = "(a value in the request)"


@dataclass(frozen=True)
class HoldoutGroups:
    """`is_reported` is False for the rows of a group that was removed entirely, whose accuracy is meant to change."""

    columns: pd.DataFrame
    is_reported: Mask


def parse_group_columns(by: Any) -> list[str] | pd.DataFrame:
    """Return the names of holdout columns, or the columns themselves. Iterating over either gives names."""
    if by is None or isinstance(by, str | list | tuple):
        return [by] if isinstance(by, str) else list(by or ())
    return read_table({by.name or "group": by} if hasattr(by, "name") and not hasattr(by, "columns") else by)


def _normalize_values(values: Any) -> list[str]:
    return [normalize_value(value).casefold() for value in values]


def _get_training_values(name: str, train: Records, table: Any) -> list[str] | None:
    table_column = None if table is None else match_column_name(list(table), name)
    values = train.get_column(name) if table_column is None else to_list(table[table_column])
    return _normalize_values(values) if values is not None and len(values) == len(train) else None


def _read_group_table(holdout: Records, by: Any) -> pd.DataFrame:
    table = parse_group_columns(by)
    if isinstance(table, list):
        if missing_names := [name for name in table if holdout.get_column(name) is None]:
            raise InputError(
                f"The holdout has no column {format_values(missing_names)} to measure damage by. It has "
                f"{format_values(holdout.column_names)}. Columns can also be given as Options(by={{name: values}})."
            )
        table = read_table({name: list(map(normalize_value, holdout.get_column(name) or ())) for name in table})
    if len(table) != len(holdout):
        raise InputError(f"`by` has {len(table):,} rows and the holdout {len(holdout):,}. Give one for each record.")
    next(iterate_groups(table, []))  # raises now, rather than after the training
    return table


def read_holdout_groups(
    holdout: Records, holdout_indices: RecordIndices, train: Records, ids: Any, split: DataSplit
) -> tuple[HoldoutGroups, list[str]]:
    """Return the groups of `holdout[holdout_indices]`, and a note for each column that cannot be redacted."""
    table = _read_group_table(holdout, split.settings.options.by)
    selection = ids if isinstance(ids, Mapping) else {}
    selected_by_column = {normalize_column_name(key): _normalize_values(to_list(selection[key])) for key in selection}
    selected_words = {value for values in selected_by_column.values() for value in values if not value.isdecimal()}
    columns, is_reported, notes = table.copy(), np.ones(len(table), bool), []
    for name in table.columns:
        codes, categories = encode_categories(table[name])
        keys, training_values = (
            _normalize_values(categories),
            _get_training_values(name, train, split.settings.schema.table),
        )
        selected = selected_words.union(selected_by_column.get(normalize_column_name(name), ()))
        retained = {training_values[index] for index in split.retain_indices} if training_values else set()
        removed = selected.union(training_values or ()) - retained
        is_reported &= ~np.array([key in removed for key in keys])[codes]
        if selected & retained:
            is_selected = np.array([key in selected for key in keys])[codes]
            columns[name] = table[name].astype(object).mask(is_selected, REDACTED_VALUE)
        if training_values is None:
            notes.append(f"The training data has no {name!r}, so its groups may name someone who was forgotten.")
    return HoldoutGroups(columns.iloc[holdout_indices], is_reported[holdout_indices]), notes
