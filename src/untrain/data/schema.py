"""The mapping from a record's fields to the model's inputs and its label."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from untrain.data.column_mapping import ColumnMapping, normalize_mapping
from untrain.errors import InputError, format_values
from untrain.tables.names import LABEL_NAMES
from untrain.tables.readers import read_table, to_plain_column

ColumnKey = str | int
ModelInputs = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of the model's forward

INPUT_NAMES = ("x", "input", "inputs", "image", "features", "pixel_values")


@dataclass(frozen=True)
class Schema:
    """How to read a dataset whose layout differs from the default. A column is a dict key or a tuple index.

    Attributes:
        id: The column that ids refer to. By default, an id is a record's index in the training set.
        label: The column of labels; or several columns, for a model with several outputs.
        inputs: The columns passed to the model, in order; as one dict if its `forward` takes a single argument.
        table: Additional columns to select records by, with one row per training record: a dict of columns, or a
            pandas, polars, Arrow or `datasets` table.
        collate: The DataLoader's `collate_fn`, for records that cannot be stacked.
        columns: For a language model, the column of each role, such as {"question": "q", "answer": "a"}, where the
            names do not show the format. A dotted path names a nested field.
    """

    id: ColumnKey | None = None
    label: ColumnKey | Sequence[ColumnKey] | None = None
    inputs: Sequence[ColumnKey] | None = None
    table: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    columns: ColumnMapping | None = None

    def __post_init__(self) -> None:
        if self.columns is not None:
            object.__setattr__(self, "columns", normalize_mapping(self.columns) or None)
        if isinstance(self.table, Mapping):
            columns = self.table.items()
            table = {name: to_plain_column(values) if _is_columnar(values) else values for name, values in columns}
            object.__setattr__(self, "table", table)
        elif self.table is not None and not isinstance(self.table, pd.DataFrame):
            object.__setattr__(self, "table", read_table(self.table))


def _is_columnar(values: Any) -> bool:
    """Return whether `values` is a column of Arrow or polars."""
    return hasattr(values, "to_pandas")


def get_record_keys(record: Any) -> list[ColumnKey]:
    if isinstance(record, Mapping):
        return list(record)
    if isinstance(record, tuple | list) and len(record) >= 2:
        return list(range(len(record)))
    raise InputError(
        f"A record is a {type(record).__name__} with no label beside it. Give a dataset of (x, y) pairs or of dicts."
    )


@dataclass(frozen=True)
class RecordFields:
    """A `Schema` resolved against one record and the model's signature. It applies to records and batches."""

    label: ColumnKey
    positional: tuple[ColumnKey, ...]
    named: tuple[str, ...]
    kwargs_field: ColumnKey | None = None  # a field that holds a dict of keyword arguments
    is_single_dict: bool = False  # the named fields form the only argument

    def get_inputs(self, record: Any) -> ModelInputs:
        kwargs = (
            {key: record[key] for key in self.named} if self.kwargs_field is None else dict(record[self.kwargs_field])
        )
        return ((kwargs,), {}) if self.is_single_dict else (tuple(record[key] for key in self.positional), kwargs)


@dataclass(frozen=True)
class _Signature:
    names: list[str]
    required: list[str]
    max_positional_count: int

    @classmethod
    def from_function(cls, forward: Callable[..., Any]) -> "_Signature":
        try:
            parameters = inspect.signature(forward).parameters
        except ValueError:  # a traced module has none
            return cls([], [], 1)
        positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return cls(list(parameters), [p.name for p in positional if p.default is p.empty], max(1, len(positional)))


def _find_default_label(record: Any, keys: list[ColumnKey], min_input_count: int, max_input_count: int) -> ColumnKey:
    if isinstance(record, Mapping):
        return next((name for name in LABEL_NAMES if name in record), "label")
    # A vector after the required inputs is a further input, such as a mask, if a single value follows it.
    candidates = keys[min_input_count : max_input_count + 1] or keys[-1:]
    return next((key for key in candidates if math.prod(np.shape(record[key])) == 1), candidates[0])


def resolve_fields(record: Any, schema: Schema, forward: Callable[..., Any]) -> RecordFields:
    keys, signature = get_record_keys(record), _Signature.from_function(forward)
    requested = [schema.inputs] if isinstance(schema.inputs, str | int) else list(schema.inputs or ())
    label = schema.label
    if isinstance(label, Sequence) and not isinstance(label, str):
        raise InputError(f"`label` names the columns {format_values(label)}, and a classifier has one label. Give one.")
    min_count, max_count = max(1, len(signature.required)), signature.max_positional_count
    if label is None:
        unassigned = [key for key in keys if key != schema.id and key not in requested] or keys
        label = _find_default_label(record, unassigned, 0 if requested else min_count, 0 if requested else max_count)
    if missing := [key for key in (label, *requested) if key not in keys]:
        raise InputError(
            f"The records have no column {format_values(missing)}; they have {format_values(keys)}. "
            "Name the right ones with untrain.Schema(label=..., inputs=...)."
        )
    candidates = [key for key in keys if key not in (label, schema.id)]
    if not isinstance(record, Mapping):
        leading_count = sum(int(key) < int(label) for key in candidates)
        requested = requested or candidates[: max(min_count, min(max_count, leading_count))]
        first_input = record[requested[0]] if requested else None
        if isinstance(first_input, Mapping) and set(signature.required) <= set(first_input):
            return RecordFields(label, (), (), kwargs_field=requested[0])
        return RecordFields(label, tuple(requested), ())
    named = tuple(key for key in requested or candidates if isinstance(key, str) and key in signature.names)
    if named and set(signature.required) <= set(named) and len(named) >= len(requested):
        return RecordFields(label, (), named)
    if len(requested) > max_count == 1:
        return RecordFields(label, (), tuple(map(str, requested)), is_single_dict=True)
    inputs = requested or [key for key in candidates if key in INPUT_NAMES] or candidates
    if len(inputs) != min_count and not requested:
        raise InputError(
            f"Cannot tell which of the columns {format_values(candidates)} the model reads. "
            "Name them with untrain.Schema(inputs=[...])."
        )
    return RecordFields(label, tuple(inputs), ())
