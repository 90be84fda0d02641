"""A user's collate function, and the permutation that it applies to the rows of a batch.

A collate function that reorders inputs reorders their labels with them. So each row's label is replaced with its index
in the batch, and the collated label column is the permutation. Where the function maps its labels, as from names to
numbers, each bit of the index is encoded by one of two real labels, in a call of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from untrain.data.fingerprints import compute_digest
from untrain.data.schema import ColumnKey, ModelInputs, RecordFields, get_record_keys
from untrain.errors import InputError
from untrain.utils.seeding import use_seed

Indices = NDArray[np.int64]
Collate = Callable[[list[Any]], Any]

PROBE_INDICES = (0, 4097)  # the second is exact in no 8-bit or 16-bit float type
PROBE_BATCH_SIZES = (8, 31, 64)


def call_collate(collate: Collate, rows: Sequence[Any]) -> Any:
    """Pass shallow copies, since collate functions sort their list and pop labels from its rows."""
    return collate([row.copy() if isinstance(row, dict | list) else row for row in rows])


def _replace_field(row: Any, key: ColumnKey, value: Any) -> Any:
    if isinstance(row, Mapping):
        return {**row, key: value}
    values = [value if index == key else field for index, field in enumerate(row)]
    return row._make(values) if hasattr(row, "_make") else type(row)(values)


def _replace_label(row: Any, key: ColumnKey, index: int) -> Any:
    """Put `index` in the label's container type."""
    label = row[key]
    if isinstance(label, torch.Tensor):
        return _replace_field(row, key, torch.full(label.shape, index))
    return _replace_field(row, key, np.full(label.shape, index) if isinstance(label, np.ndarray) else index)


class Collator:
    """Collates rows, and determines which row is at each index of the batch.

    Args:
        read_row: Returns the dataset's row at an index.
        labels: The class index of each row of the dataset.
        parse_labels: Converts a collated label column to class indices.
    """

    def __init__(
        self,
        collate: Collate,
        fields: RecordFields,
        read_row: Callable[[int], Any],
        labels: Indices,
        parse_labels: Callable[[Any], Indices],
    ) -> None:
        self._collate, self._fields, self._parse_labels = collate, fields, parse_labels
        self._index_key = self._find_index_key(read_row(0))
        self._is_reordering = False
        self._bit_key: ColumnKey | None = None
        self._bit_labels: list[Any] = []  # the raw labels that encode 0 and 1
        self._one_bit_class = 0
        if self._index_key is None:
            self._is_reordering = self._detect_reordering(read_row, labels)
            classes, indices = np.unique(labels, return_index=True)
            if len(classes) > 1:
                self._find_bit_encoding(read_row(int(indices[0])), read_row(int(indices[1])), int(classes[1]))

    def _run_collate(self, rows: Sequence[Any], seed: int | None = None) -> tuple[ModelInputs, Indices]:
        if seed is not None:
            with use_seed(seed):
                return self._run_collate(rows)
        batch = call_collate(self._collate, rows)
        return self._fields.get_inputs(batch), self._parse_labels(batch[self._fields.label])

    def _changes_only_label(self, row: Any, changed_row: Any, expected_label: int) -> bool:
        inputs, labels = self._run_collate([changed_row], seed=0)
        return labels.tolist() == [expected_label] and compute_digest(inputs) == compute_digest(
            self._run_collate([row], seed=0)[0]
        )

    def _find_index_key(self, row: Any) -> ColumnKey | None:
        """Return the field of a row that reaches the label column unchanged, if there is one."""
        for key in reversed(get_record_keys(row)):
            with suppress(Exception):  # the collate function may reject an integer in this field in any way
                if all(self._changes_only_label(row, _replace_label(row, key, tag), tag) for tag in PROBE_INDICES):
                    return key
        return None

    def _find_bit_encoding(self, zero_row: Any, one_row: Any, one_class: int) -> None:
        for key in get_record_keys(zero_row):
            with suppress(Exception):
                if self._changes_only_label(zero_row, _replace_field(zero_row, key, one_row[key]), one_class):
                    self._bit_key, self._bit_labels, self._one_bit_class = key, [zero_row[key], one_row[key]], one_class
                    return

    def _detect_reordering(self, read_row: Callable[[int], Any], labels: Indices) -> bool:
        """Collate class-balanced batches, in which a permutation changes the label column."""
        generator, weights = np.random.default_rng(0), 1 / np.unique(labels, return_counts=True)[1]
        weights = weights[np.unique(labels, return_inverse=True)[1]]
        for batch_size in PROBE_BATCH_SIZES:
            indices = generator.choice(len(labels), batch_size, p=weights / weights.sum())
            if not np.array_equal(self._run_collate(list(map(read_row, indices.tolist())))[1], labels[indices]):
                return True
        # With one class the labels show nothing, but sorting gives the same batch for both orders of two rows.
        pair = [read_row(0), read_row(len(labels) - 1)]
        first, second, in_order, in_reverse = (
            compute_digest(self._run_collate(rows, seed=0)[0]) for rows in (pair[:1], pair[1:], pair, pair[::-1])
        )
        return first != second and in_order == in_reverse

    def _collate_by_bits(self, rows: Sequence[Any], labels: Indices) -> tuple[ModelInputs, Indices | None]:
        seed = int(np.random.randint(2**31))  # every call must draw the same shuffle
        inputs, collated_labels = self._run_collate(rows, seed)
        if self._bit_key is None or len(collated_labels) != len(rows):
            return inputs, None
        permutation, expected_digest = np.zeros(len(rows), np.int64), compute_digest(inputs)
        for bit in range((len(rows) - 1).bit_length()):
            bit_labels = (self._bit_labels[index >> bit & 1] for index in range(len(rows)))
            encoded = [_replace_field(row, self._bit_key, label) for row, label in zip(rows, bit_labels, strict=True)]
            encoded_inputs, bits = self._run_collate(encoded, seed)
            if compute_digest(encoded_inputs) != expected_digest:
                return inputs, None
            permutation |= (bits == self._one_bit_class).astype(np.int64) << bit
        is_consistent = permutation.max() < len(rows) and np.array_equal(labels[permutation], collated_labels)
        return inputs, permutation if is_consistent else None

    def collate_rows(self, rows: Sequence[Any], labels: Indices) -> tuple[ModelInputs, Indices]:
        """Return the inputs and the permutation: row `i` of the inputs is `rows[permutation[i]]`."""
        identity = np.arange(len(rows))
        permutation: Indices | None = None
        if (key := self._index_key) is not None:
            inputs, permutation = self._run_collate([_replace_label(row, key, index) for index, row in enumerate(rows)])
        elif not self._is_reordering:
            inputs, collated_labels = self._run_collate(rows)
            permutation = identity if np.array_equal(collated_labels, labels) else None
        if permutation is None:
            inputs, permutation = self._collate_by_bits(rows, labels)
        if permutation is None or not np.array_equal(np.sort(permutation), identity):
            raise InputError(
                f"The collate function {get_collate_name(self._collate)} drops, repeats, mixes or irreproducibly "
                f"reorders the rows of a batch of {len(rows)}, so outputs cannot be paired with records. Pass one that "
                "returns each row once, in the given order, as untrain.Schema(collate=...)."
            )
        return inputs, permutation


def get_collate_name(collate: Collate) -> str:
    return repr(getattr(collate, "__name__", type(collate).__name__))
