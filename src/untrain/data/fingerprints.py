"""Digests of record contents, which identify duplicates and datasets, and cheap 64-bit row keys for training steps.

Receipts and ledgers store these digests, so neither their encoding nor the order of `iterate_leaves` may change.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from untrain.data.schema import ModelInputs
from untrain.errors import InputError
from untrain.utils.seeding import seed_global_generators, use_seed

DATASET_SAMPLE_SIZE = 4096
MAX_COLUMNS = 16_384
AUXILIARY_INPUTS = ("mask", "token_type_ids", "position_ids", "label")


def map_tensors(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply `function` to corresponding tensors in nested tuples, lists and dicts of the same structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, Mapping):
        return {key: map_tensors(function, first[key], *(other[key] for other in others)) for key in first}
    if type(first) in (tuple, list):
        return type(first)(map_tensors(function, *group) for group in zip(first, *others, strict=True))
    return first


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of a nested structure, with dict keys sorted. A list of scalars is one leaf."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from iterate_leaves(value[key])
    elif isinstance(value, tuple | list) and not (value and all(isinstance(item, str | int | float) for item in value)):
        for child in value:
            yield from iterate_leaves(child)
    else:
        yield value


class Determinism(Enum):
    """How a dataset's records vary between reads."""

    FIXED = "deterministic"
    AUGMENTED = "random, but reproducible by seeding the global generators"
    UNREPEATABLE = "random, from a generator that cannot be seeded from outside"


def is_table(dataset: Any) -> bool:
    """Return whether `dataset` is a pandas, polars or Arrow table."""
    return isinstance(dataset, pd.DataFrame | pa.Table | pa.RecordBatch) or hasattr(dataset, "to_arrow")


def get_dataset_size(dataset: Any, role: str) -> int:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise InputError(f"The {role} is a DataLoader, which has no record indices. Pass its `.dataset`.")
    if is_table(dataset):
        raise InputError(
            f"The {role} is a {type(dataset).__name__}, which is indexed by column and not by record. Pass a "
            "TensorDataset of the model's inputs and the labels, and other columns as untrain.Schema(table=...)."
        )
    is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_map_style or isinstance(dataset, torch.utils.data.IterableDataset | str | dict):
        raise InputError(
            f"The {role} is a {type(dataset).__name__}, which has no records to address by position. "
            "Pass a map-style dataset, such as a TensorDataset or a list of (x, y) pairs."
        )
    return len(dataset)


def _to_canonical_array(leaf: Any) -> NDArray[Any]:
    """Cast to float32 or int64, so that equal values have equal bytes whatever their dtype."""
    if isinstance(leaf, torch.Tensor):
        dense = leaf.detach().to_dense().cpu()
        leaf = (dense.float() if dense.is_floating_point() else dense).numpy()
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf":
        return array.astype(object)
    return np.asarray(array, np.float32 if array.dtype.kind == "f" else np.int64, order="C")


def _hash_arrays(arrays: Iterable[Any]) -> bytes:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else array)
    return hasher.digest()


def compute_digest(value: Any) -> bytes:
    return _hash_arrays(map(_to_canonical_array, iterate_leaves(value)))


def compute_row_digests(batch: Any, row_count: int) -> list[bytes]:
    columns = [_to_canonical_array(leaf) for leaf in iterate_leaves(batch)]
    if len(columns) == 1 and columns[0].dtype != object and columns[0].shape[:1] == (row_count,):
        # The same digests, without a generator for each row.
        return [hashlib.sha256(row).digest() for row in columns[0].reshape(row_count, columns[0].size // row_count)]
    return [_hash_arrays(column[row : row + 1] for column in columns) for row in range(row_count)]


def _draw_random_values() -> tuple[float, ...]:
    return random.random(), np.random.random(), float(torch.rand((), device="cpu"))


def detect_determinism(dataset: Any) -> Determinism:
    indices = range(0, len(dataset), max(1, len(dataset) // 16))
    with use_seed(0):
        initial_draws = _draw_random_values()
    with use_seed(0):
        first = [compute_digest(dataset[index]) for index in indices]
        uses_generators = _draw_random_values() != initial_draws
    with use_seed(0):
        second = [compute_digest(dataset[index]) for index in indices]
    if first != second:
        return Determinism.UNREPEATABLE
    return Determinism.AUGMENTED if uses_generators else Determinism.FIXED


def read_fixed_record(dataset: Any, index: int, determinism: Determinism) -> Any:
    """Read a record under a fixed augmentation seed, so that duplicates stay equal. Call it inside `use_seed`."""
    if determinism is Determinism.AUGMENTED:
        seed_global_generators(0)
    return dataset[index]


def compute_record_digests(dataset: Any, indices: NDArray[np.int64], *, labels_only: bool) -> NDArray[np.int64]:
    """Return a 64-bit digest of each record.

    `labels_only` covers only integer scalars, for datasets whose augmented inputs differ between reads.
    """

    def is_label(leaf: NDArray[Any]) -> bool:
        return leaf.size == 1 and leaf.dtype == np.int64

    with use_seed(0):
        records = (map(_to_canonical_array, iterate_leaves(dataset[index])) for index in indices.tolist())
        digests = b"".join(_hash_arrays(filter(is_label, arrays) if labels_only else arrays)[:8] for arrays in records)
    return np.frombuffer(digests, "<i8")


def select_evenly_spaced_indices(size: int) -> NDArray[np.int64]:
    return np.linspace(0, size - 1, min(size, DATASET_SAMPLE_SIZE)).round().astype(np.int64)


def compute_dataset_digest(dataset: Any, *, labels_only: bool) -> str:
    """Return a digest of an evenly spaced sample of the records."""
    digests = compute_record_digests(dataset, select_evenly_spaced_indices(len(dataset)), labels_only=labels_only)
    return hashlib.sha256(digests.tobytes()).hexdigest()


def get_main_input(inputs: ModelInputs) -> Tensor | None:
    """Return the largest dense tensor of a batch that is not a mask or another auxiliary input."""
    args, kwargs = inputs
    values = [value for name, value in kwargs.items() if not any(marker in name for marker in AUXILIARY_INPUTS)]
    tensors = (leaf for leaf in iterate_leaves([*args, *values]) if isinstance(leaf, Tensor))
    dense = (tensor for tensor in tensors if tensor.ndim and tensor.layout is torch.strided)
    return max(dense, key=Tensor.numel, default=None)


def flatten_rows(values: Tensor, max_columns: int) -> Tensor:
    """Return [rows, columns], with at most `max_columns` evenly spaced columns."""
    rows = values.detach().reshape(len(values), -1)
    return rows[:, :: max(1, math.ceil(rows.shape[1] / max_columns))]


@lru_cache
def _get_multipliers(device: torch.device) -> Tensor:
    return torch.randint(2**40, (MAX_COLUMNS,), generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def compute_row_keys(inputs: ModelInputs) -> Tensor:
    """Return keys that do not depend on the batch, on masked or zero padding, or on the floating-point width."""
    values = get_main_input(inputs)
    if values is None:
        return torch.empty(0, dtype=torch.long)
    rows, multipliers = flatten_rows(values, MAX_COLUMNS), _get_multipliers(values.device)
    if rows.is_floating_point():
        rows = rows.bfloat16().view(torch.int16)
    elif isinstance(mask := inputs[1].get("attention_mask"), Tensor) and mask.shape == rows.shape:
        return (rows * mask.long() * multipliers[mask.long().cumsum(1) - 1]).sum(1)
    return (rows * multipliers[: rows.shape[1]]).sum(1)
