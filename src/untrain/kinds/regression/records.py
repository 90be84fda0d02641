"""A dataset whose label is a vector of numbers."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from untrain.data.dataset import RecordIndices, Records, convert_tables, read_dataset_by_schema
from untrain.data.fingerprints import is_table
from untrain.data.schema import ColumnKey, Schema
from untrain.errors import InputError, format_values
from untrain.tables.readers import read_table

Targets = NDArray[np.float32]  # [records, outputs]

DIGEST_BYTES = 7  # so that a digest is a non-negative int64


def parse_targets(labels: Any, role: str) -> Targets:
    try:
        values = torch.as_tensor(labels).detach().cpu().float().reshape(len(labels), -1)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {role} has the target {labels[0]!r}, which is not numeric. Give one number for each output."
        ) from error
    return (values + 0.0).numpy()  # the sum turns -0.0 into 0.0


class TargetRecords(Records):
    """Each of `labels` is a digest of the record's target vector.

    Batching, collation and the order of training then treat targets as they treat classes, and no label depends on
    the other records.
    """

    def __init__(
        self, dataset: Any, role: str, schema: Schema, forward: Callable[..., Any], columns: Sequence[ColumnKey] = ()
    ) -> None:
        self._targets_by_label: dict[int, Targets] = {}
        super().__init__(dataset, role, schema, forward, columns)

    def _parse_labels(self, labels: Any) -> RecordIndices:
        targets = parse_targets(labels, self.role)
        digests = [int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=DIGEST_BYTES).digest()) for row in targets]
        self._targets_by_label.update(zip(digests, targets, strict=True))
        return np.array(digests, np.int64)

    def _look_up_targets(self, labels: list[int]) -> Targets:
        rows = [self._targets_by_label[label] for label in labels]
        if len(lengths := {len(row) for row in rows}) > 1:
            raise InputError(
                f"The targets of the {self.role} have from {min(lengths)} to {max(lengths)} values. Give one value for "
                "each output of the model; for a multi-label model, 0 or 1 for each label."
            )
        return np.array(rows)

    @cached_property
    def targets(self) -> Targets:
        return self._look_up_targets(self.labels.tolist())

    @property
    def strata(self) -> RecordIndices:
        return np.zeros(len(self), np.int64)

    def validate_targets(self) -> None:
        if len(indices := np.flatnonzero(~np.isfinite(self.targets).all(1))):
            raise InputError(
                f"The {self.role} has missing or infinite targets at the indices {format_values(indices.tolist())}, on "
                "which no loss is defined. Fill them in, or remove those records."
            )

    def decode_labels(self, labels: Tensor) -> Tensor:
        """Return the targets of a batch's `labels`: [batch, outputs]."""
        return torch.from_numpy(self._look_up_targets(labels.tolist())).to(labels.device)

    def get_column(self, key: ColumnKey) -> list[Any] | None:
        if key != self.label_key:
            return super().get_column(key)
        raise InputError(
            f"The column {key!r} has the model's targets, which do not identify records. Select them by index, or by "
            "another column."
        )


def list_label_columns(schema: Schema) -> list[str]:
    """Return the target columns if `schema.label` is a list of them, and otherwise an empty list."""
    label = schema.label
    return list(map(str, label)) if isinstance(label, Sequence) and not isinstance(label, str) else []


def _cast_targets(dataset: Any) -> Any:
    return TensorDataset(*dataset.tensors[:-1], dataset.tensors[-1].float())


def _is_array_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"


def load_datasets(train: Any, holdout: Any, schema: Schema) -> tuple[Any, Any, Schema]:
    """Convert files and tables to datasets with float targets, and return them with the schema that reads those."""
    if _is_array_file(train):
        dataset, columns = read_dataset_by_schema(Path(train).expanduser(), schema, "_train")
        if _is_array_file(holdout):
            holdout = _cast_targets(read_dataset_by_schema(Path(holdout).expanduser(), schema, "_test")[0])
        columns |= {} if schema.table is None else dict(schema.table)
        return _cast_targets(dataset), holdout, replace(schema, label=None, inputs=None, table=columns)
    labels = list_label_columns(schema) or ([] if schema.label is None else [str(schema.label)])
    tables = [
        read_table(data, wanted=labels) if isinstance(data, str | os.PathLike) else data for data in (train, holdout)
    ]
    *datasets, schema = convert_tables(tables[0], tables[1], schema)
    train, holdout = (
        _cast_targets(dataset) if is_table(table) and isinstance(dataset, TensorDataset) else dataset
        for table, dataset in zip(tables, datasets, strict=True)
    )
    return train, holdout, schema
