"""A classifier's dataset: loaded from a file or table, scanned once for labels and fingerprints, and batched."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset, default_collate

from untrain.data.arrays import read_arrays
from untrain.data.collation import Collate, Collator, call_collate, get_collate_name
from untrain.data.fingerprints import (
    Determinism,
    compute_digest,
    compute_row_digests,
    detect_determinism,
    get_dataset_size,
    is_table,
    iterate_leaves,
    map_tensors,
    read_fixed_record,
)
from untrain.data.schema import ColumnKey, ModelInputs, Schema, get_record_keys, resolve_fields
from untrain.errors import InputError
from untrain.tables.columns import is_mostly_numeric, parse_finite_numbers
from untrain.tables.names import LABEL_NAMES, format_label
from untrain.tables.readers import find_column, get_source_name, read_table
from untrain.utils.devices import move_to_device
from untrain.utils.progress import track_progress
from untrain.utils.seeding import use_seed

RecordIndices = NDArray[np.int64]

MAX_CACHE_BYTES = 2 << 30
SCAN_BATCH_SIZE = 256


@dataclass(frozen=True)
class Batch:
    """`indices` and `labels` are in the order of `inputs`, which a collate function may have permuted."""

    indices: RecordIndices
    inputs: ModelInputs
    labels: torch.Tensor  # [batch]
    permutation: RecordIndices | None = None  # row `i` is the requested record `permutation[i]`

    def restore_order(self, values: torch.Tensor) -> torch.Tensor:
        """Return the rows of `values`, one for each row of this batch, in the order that was requested."""
        return values if self.permutation is None else values[torch.from_numpy(self.permutation.argsort())]


def _get_dataset_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Return the tensors of a TensorDataset or a Subset of one, which can be read without a Python loop."""
    if type(dataset) is TensorDataset:
        return tuple(tensor.detach() for tensor in dataset.tensors)
    if type(dataset) is Subset and (columns := _get_dataset_tensors(dataset.dataset)):
        rows = torch.as_tensor(dataset.indices, dtype=torch.long)
        return tuple(column[rows] for column in columns)
    return None


def _parse_class_indices(labels: Any, role: str) -> RecordIndices:
    if not isinstance(labels, torch.Tensor):
        names = [format_label(label) for label in labels]
        if (invalid_name := next((name for name in names if not name.isdecimal()), None)) is not None:
            raise InputError(
                f"The {role} has the label {invalid_name!r}, but the model's logits are indexed by class number. "
                "Map each label to the zero-based index of its logit."
            )
        return np.array([int(name) for name in names], np.int64)
    values = labels.detach().cpu().double().reshape(len(labels), -1)  # [rows, 1], or one-hot [rows, classes]
    if values.shape[1] > 1:
        if not (((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()):
            raise InputError(
                f"A label of the {role} is a vector of {values.shape[1]} numbers that is not one-hot. Each record "
                "needs one class. If another column holds it, name that with untrain.Schema(label=...)."
            )
        return values.argmax(1).numpy()
    if len(invalid := values[~values.isfinite() | (values != values.round())]):
        raise InputError(f"The {role} has the label {invalid[0].item()}, which is no class number. Use 0, 1, 2, …")
    return values[:, 0].long().numpy()


class Records:
    """A scanned dataset. `labels`, `fingerprints` (digests of the inputs) and `columns` have one entry per record.

    `lengths` counts each record's input values if a collate function pads them, and is 0 otherwise.
    """

    def __init__(
        self, dataset: Any, role: str, schema: Schema, forward: Callable[..., Any], columns: Sequence[ColumnKey] = ()
    ) -> None:
        self.dataset, self.role, self._collate = dataset, role, schema.collate
        self._size = get_dataset_size(dataset, role)
        if self._size == 0:
            raise InputError(f"The {role} is empty. Check the dataset that was passed.")
        self.determinism = detect_determinism(dataset)
        if self.determinism is Determinism.UNREPEATABLE:
            raise InputError(
                f"The {role} gives other values each time it is read, even under one seed, so its records cannot "
                "be identified and copies would go unnoticed. Pass it without its random transforms."
            )
        with use_seed(0):
            first_row = dataset[0]
            example = self._collate_single(self._collate, first_row, 0) if self._collate else first_row
            self.fields = resolve_fields(example, schema, forward)
            self.keys = get_record_keys(first_row)
            self.columns: dict[ColumnKey, list[Any]] = {key: [] for key in columns if key in self.keys}
            self.fingerprints: list[bytes] = []
            self.lengths: RecordIndices = np.zeros(self._size, np.int64)
            tensors = None if self._collate else _get_dataset_tensors(dataset)
            self._cache, self.labels = self._scan_dataset() if tensors is None else self._scan_tensors(tensors)
            self._collator = None
            if self._collate:
                self._collator = Collator(self._collate, self.fields, self._read_row, self.labels, self._parse_labels)

    def __len__(self) -> int:
        return self._size

    @property
    def label_key(self) -> ColumnKey:
        return self.fields.label

    @property
    def strata(self) -> RecordIndices:
        """The group of each record, which a sample of the records should keep in proportion."""
        return self.labels

    @property
    def content_keys(self) -> list[bytes]:
        pairs = zip(self.fingerprints, self.labels.tolist(), strict=True)
        return [fingerprint + label.to_bytes(8, "big") for fingerprint, label in pairs]

    @property
    def column_names(self) -> list[str]:
        return ["label", *(name for name in self.keys if isinstance(name, str))]

    def get_column(self, key: ColumnKey) -> list[Any] | None:
        """Return the column, or None. One that was not requested at construction costs a pass over the dataset."""
        if key == self.label_key:
            return list(self.labels.tolist())
        if key in self.keys and key not in self.columns:
            with use_seed(0):
                self.columns[key] = [self._read_row(index)[key] for index in range(self._size)]
        return self.columns.get(key)

    def compute_digest(self, indices: RecordIndices) -> str:
        """Return a digest of the inputs and labels at `indices`, in that order."""
        fingerprints = b"".join(self.fingerprints[index] for index in indices)
        return hashlib.sha256(fingerprints + self.labels[indices].tobytes()).hexdigest()

    def batch(self, positions: RecordIndices, *, augment: bool = False) -> Batch:
        """Collate records into a batch. It may draw from the global generators, which are seeded during `run`.

        Args:
            positions: The indices of the records, as an int64 array.
            augment: Whether to apply the dataset's random transforms. If False, each record has one fixed view.

        Returns:
            A `Batch`, with `inputs` (the arguments of the model's `forward`) and `labels`.

        Raises:
            InputError: The records cannot be collated.
        """
        if self._cache is not None and not (augment and self.determinism is not Determinism.FIXED):
            rows = torch.from_numpy(positions)
            inputs = map_tensors(
                lambda column: column.index_select(0, move_to_device(rows, column.device)), self._cache
            )
            return Batch(positions, inputs, torch.from_numpy(self.labels[positions]))
        if augment or self.determinism is not Determinism.AUGMENTED:
            return self._build_batch(positions, [self.dataset[index] for index in positions.tolist()])
        with use_seed(0):
            return self._build_batch(positions, [self._read_row(index) for index in positions.tolist()])

    def iterate_unpadded_inputs(self, indices: RecordIndices) -> Iterator[tuple[ModelInputs, int]]:
        """Yield the inputs in order, in batches, with their row counts. A collate function gets one row at a time."""
        if self._collate is None:
            for start in range(0, len(indices), SCAN_BATCH_SIZE):
                batch = self.batch(indices[start : start + SCAN_BATCH_SIZE])
                yield batch.inputs, len(batch.indices)
        else:
            for index in indices.tolist():
                yield self.fields.get_inputs(self._collate_single(self._collate, self._read_row(index), index)), 1

    def _parse_labels(self, labels: Any) -> RecordIndices:
        return _parse_class_indices(labels, self.role)

    def _read_row(self, index: int) -> Any:
        return read_fixed_record(self.dataset, index, self.determinism)

    def _build_batch(self, indices: RecordIndices, rows: list[Any]) -> Batch:
        if self._collator is None:
            return Batch(indices, self._stack_rows(rows)[0], torch.from_numpy(self.labels[indices]))
        inputs, permutation = self._collator.collate_rows(rows, self.labels[indices])
        return Batch(indices[permutation], inputs, torch.from_numpy(self.labels[indices[permutation]]), permutation)

    def _create_collate_error(self, collate: Collate, index: int, symptom: str) -> InputError:
        return InputError(
            f"The collate function {get_collate_name(collate)} {symptom} for the record at position {index} of the "
            f"{self.role}, so that record cannot be scored. It must return one row for each record, also in a batch of "
            "one. Remove the records that it filters from the dataset."
        )

    def _collate_single(self, collate: Collate, row: Any, index: int) -> Any:
        try:
            batch = call_collate(collate, [row])
        except Exception as error:
            raise self._create_collate_error(collate, index, f"raises {error!r}") from error
        if batch is None or not any(np.prod(getattr(leaf, "shape", 1)) for leaf in iterate_leaves(batch)):
            raise self._create_collate_error(collate, index, "returns an empty batch")
        return batch

    def _stack_scanned_rows(self, rows: list[Any], start: int) -> tuple[ModelInputs, Any]:
        """Return the inputs and labels of the rows at `start`, of which there is one under a collate function."""
        if self._collate is None:
            return self._stack_rows(rows)
        batch = self._collate_single(self._collate, rows[0], start)
        if (label_count := len(batch[self.fields.label])) != 1:
            raise self._create_collate_error(self._collate, start, f"returns {label_count} labels")
        return self.fields.get_inputs(batch), batch[self.fields.label]

    def _stack_rows(self, rows: list[Any]) -> tuple[ModelInputs, Any]:
        try:
            fields = [_convert_lists_to_tensors((*self.fields.get_inputs(row), row[self.fields.label])) for row in rows]
            args, kwargs, labels = default_collate(fields)
        except (RuntimeError, TypeError, KeyError, ValueError) as error:
            raise InputError(
                f"The records of the {self.role} cannot be stacked into a batch: {error}. Give each the same "
                "fields and shapes, or pass your collate_fn as untrain.Schema(collate=...)."
            ) from error
        return (tuple(args), kwargs), labels

    def _scan_tensors(self, tensors: tuple[torch.Tensor, ...]) -> tuple[ModelInputs, RecordIndices]:
        inputs = self.fields.get_inputs(tensors)
        for start in range(0, self._size, SCAN_BATCH_SIZE):
            rows = slice(start, min(start + SCAN_BATCH_SIZE, self._size))
            self.fingerprints += compute_row_digests([column[rows] for column in inputs[0]], rows.stop - start)
        self.columns = {key: tensors[int(key)].tolist() for key in self.columns}
        return inputs, self._parse_labels(tensors[int(self.fields.label)])

    def _scan_dataset(self) -> tuple[ModelInputs | None, RecordIndices]:
        # A user's collate pads to the longest record, so a fingerprint must come from a batch of one.
        batch_size = 1 if self._collate else SCAN_BATCH_SIZE
        cached_batches: list[ModelInputs] = []
        labels = []
        starts = range(0, self._size, batch_size)
        for start in track_progress(starts, f"Reading the {self.role}", len(starts)):
            stop = min(start + batch_size, self._size)
            rows = [self._read_row(index) for index in range(start, stop)]
            inputs, batch_labels = self._stack_scanned_rows(rows, start)
            self.fingerprints += [compute_digest(inputs)] if self._collate else compute_row_digests(inputs, len(rows))
            if self._collate:
                tensors = (leaf for leaf in iterate_leaves(inputs) if isinstance(leaf, torch.Tensor))
                self.lengths[start] = sum(tensor.numel() for tensor in tensors)
            labels.append(self._parse_labels(batch_labels))
            for key, column in self.columns.items():
                column += [row[key] for row in rows]
            if not self._collate and _count_bytes(inputs) * self._size / len(rows) <= MAX_CACHE_BYTES:
                cached_batches.append(inputs)
        is_cached = len(cached_batches) == len(labels)
        cache = map_tensors(lambda *batches: torch.cat(batches), *cached_batches) if is_cached else None
        return cache, np.concatenate(labels)


def _count_bytes(inputs: ModelInputs) -> float:
    is_dense = (isinstance(leaf, torch.Tensor) and not leaf.is_sparse for leaf in iterate_leaves(inputs))
    return sum(leaf.nbytes for leaf in iterate_leaves(inputs)) if all(is_dense) else math.inf


def _convert_lists_to_tensors(value: Any) -> Any:
    """Convert each list of numbers to one vector, since `default_collate` would transpose it."""
    if isinstance(value, np.bytes_):  # `default_collate` would convert it to a tensor
        return bytes(value)
    if isinstance(value, list) and value and not isinstance(value[0], str | torch.Tensor):
        return torch.as_tensor(np.asarray(value))
    if isinstance(value, dict):
        return {key: _convert_lists_to_tensors(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tensors, value)) if type(value) is tuple else value


def read_dataset(
    path: Path, *, label: str | None, inputs: Sequence[str] | None, id_column: str | None, suffix: str
) -> tuple[TensorDataset, dict[str, Any], list[str]]:
    """Return the dataset, the columns to select records by, and the names of the inputs.

    In an .npz file with both splits, `suffix` selects one: x_train and y_train, or x_test and y_test.
    """
    if path.suffix.lower() == ".npz":
        arrays, label, input_names = read_arrays(path, label, inputs, suffix)
        columns = {
            name: array for name, array in arrays.items() if array.shape == arrays[label].shape[:1] and name != label
        }
        return TensorDataset(*(torch.from_numpy(arrays[name]) for name in (*input_names, label))), columns, input_names
    return _convert_table(read_table(path, wanted=[label] if label else ()), label, inputs, id_column)


def read_dataset_by_schema(path: Path, schema: Schema, suffix: str) -> tuple[TensorDataset, dict[str, Any]]:
    """Return the dataset and the columns of `read_dataset`, for the label, inputs and id column of `schema`."""
    label, id_column = (None if key is None else str(key) for key in (schema.label, schema.id))
    names = [schema.inputs] if isinstance(schema.inputs, str) else [str(key) for key in schema.inputs or ()]
    dataset, columns, _ = read_dataset(path, label=label, inputs=names or None, id_column=id_column, suffix=suffix)
    return dataset, columns


def find_label_columns(table: pd.DataFrame, label: ColumnKey | Sequence[ColumnKey] | None) -> list[str]:
    names = [label] if label is None or isinstance(label, str | int) else label
    return [find_column(table, None if name is None else str(name), LABEL_NAMES) for name in names]


def _convert_table(
    table: pd.DataFrame, label: str | Sequence[str] | None, inputs: Sequence[str] | None, id_column: str | None
) -> tuple[TensorDataset, dict[str, Any], list[str]]:
    label_names = find_label_columns(table, label)
    excluded_names = (*label_names, id_column)
    candidates = (name for name in table.columns if name not in excluded_names and not name.startswith("(unnamed"))
    numeric_names = (name for name in candidates if is_mostly_numeric(table[name]))
    input_names = [find_column(table, name) for name in inputs or numeric_names]
    if not input_names:
        raise InputError(
            f"There is no numeric column for the model's input in {get_source_name(table)}. Name its inputs with "
            "--inputs or untrain.Schema(inputs=...)."
        )
    x = np.column_stack([parse_finite_numbers(table, name) for name in input_names])
    labels = torch.tensor(np.column_stack([parse_finite_numbers(table, name) for name in label_names])).squeeze(1)
    dataset = TensorDataset(torch.tensor(x, dtype=torch.float32), labels if labels.frac().any() else labels.long())
    return dataset, {name: table[name] for name in table.columns if name not in label_names}, input_names


def convert_tables(train: Any, holdout: Any, schema: Schema) -> tuple[Any, Any, Schema]:
    """Convert in-memory tables to datasets, and return them with the schema that reads those.

    Numeric columns form one input vector, as for a file. A table with array cells becomes a list of dicts.
    """
    if not is_table(train):
        return train, holdout, schema
    table, holdout = read_table(train), read_table(holdout) if is_table(holdout) else holdout
    if any(np.ndim(cell) for cell in table.iloc[0]):
        return table.to_dict("records"), holdout.to_dict("records") if is_table(holdout) else holdout, schema
    label = find_label_columns(table, schema.label)
    id_column = None if schema.id is None else find_column(table, str(schema.id))
    inputs = [schema.inputs] if isinstance(schema.inputs, str) else [str(name) for name in schema.inputs or ()]
    train, columns, inputs = _convert_table(table, label, inputs, id_column)
    if is_table(holdout):  # in the column order of the training table
        holdout = _convert_table(holdout, label, inputs, id_column)[0]
    columns |= {name: table[name] for name in label} | ({} if schema.table is None else dict(schema.table))
    return train, holdout, replace(schema, id=id_column, label=None, inputs=None, table=columns)
