"""How a ledger identifies records: integer ids, the watch list, and a digest of the dataset."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import (
    Determinism,
    compute_record_digests,
    detect_determinism,
    select_evenly_spaced_indices,
)
from untrain.data.schema import ColumnKey
from untrain.data.selection import parse_indices, to_list
from untrain.errors import InputError
from untrain.ledger.format import DataSource
from untrain.tables.names import normalize_value

IdGetter = ColumnKey | Callable[[Any], Any]  # a record's field, or a function of the record
WatchArgument = Literal["all"] | Iterable[Any] | Mapping[Any, Iterable[Any]] | None  # "all", ids, or ids by group
MISSING_ID = int(np.iinfo(np.int64).min)  # for a record with no id, or one that a ledger does not know
IdMapper = Callable[[RecordIndices], RecordIndices]  # from indices in the current dataset to the ledger's ids


def _encode_id(record_id: Any) -> int:
    text = normalize_value(record_id)
    if record_id is None or text in ("", "nan"):
        return MISSING_ID
    if text.isdecimal() and len(text) < 19 and str(int(text)) == text:
        return int(text)
    return -1 - (int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1)


def encode_ids(ids: Iterable[Any]) -> RecordIndices:
    """Encode ids as int64: a non-negative integer as itself, and any other id as a negative hash."""
    return np.array([id_ if type(id_) is int and 0 <= id_ < 10**18 else _encode_id(id_) for id_ in ids], np.int64)


def _get_record_ids(record: Any, id_getter: IdGetter) -> list[Any]:
    with suppress(LookupError, TypeError):
        return to_list(id_getter(record) if callable(id_getter) else record[id_getter]) or [None]
    return [None]


def extract_batch_ids(records: list[Any], id_getter: IdGetter) -> RecordIndices:
    """Return the ids as [records, ids per record]. A record with fewer ids than others is padded by repetition."""
    if not records:  # Poisson sampling draws empty batches
        return np.empty((0, 1), np.int64)
    id_arrays = [encode_ids(_get_record_ids(record, id_getter)) for record in records]
    width = max(map(len, id_arrays))
    return np.stack([ids if len(ids) == width else np.resize(ids, width) for ids in id_arrays])


def to_ledger_ids(ids: Any, record_count: int | None) -> RecordIndices:
    """Return `ids` as indices into `record_count` records, or as encoded ids if `record_count` is None."""
    if record_count is not None:
        return parse_indices(ids, record_count)
    return np.unique(encode_ids([] if ids is None else to_list(ids)))


@dataclass
class WatchList:
    """The records whose steps store deltas. A unit is what can be removed: one of `record_ids`, or one of `groups`."""

    watches_all: bool
    record_ids: list[int]
    groups: dict[str, list[int]]

    @classmethod
    def from_argument(cls, watch: WatchArgument, record_count: int | None) -> "WatchList":
        if isinstance(watch, str):
            if watch != "all":
                raise InputError(f'watch={watch!r} names no records. Pass a list of ids, a dict of groups, or "all".')
            return cls(True, [], {})
        if isinstance(watch, Mapping):
            return cls(False, [], {str(name): to_ledger_ids(ids, record_count).tolist() for name, ids in watch.items()})
        return cls(False, to_ledger_ids(watch, record_count).tolist(), {})

    @cached_property
    def units_by_record(self) -> dict[int, list[int]]:
        units: dict[int, list[int]] = {}
        for unit, members in enumerate([*([record_id] for record_id in self.record_ids), *self.groups.values()]):
            for record_id in members:
                units.setdefault(record_id, []).append(unit)
        return units

    def get_units(self, records: list[int] | None) -> frozenset[int] | None:
        """Return the units in a step, or None for all. Steps with the same units can share one sum of deltas."""
        if records is None:
            return None if self.watches_all or self.units_by_record else frozenset()
        if self.watches_all:
            return frozenset(records)
        return frozenset(unit for record_id in records for unit in self.units_by_record.get(record_id, ()))

    def is_watched(self, ids: RecordIndices) -> np.typing.NDArray[np.bool_]:
        return np.isin(ids, list(self.units_by_record)) | self.watches_all

    def find_partial_groups(self, ids: RecordIndices) -> list[str]:
        """Return the groups that `ids` covers only in part."""
        requested = set(ids.tolist())
        return [name for name, group in self.groups.items() if 0 < len(requested.intersection(group)) < len(group)]


def describe_dataset(
    dataset: Any, watch: WatchList, *, augmented: bool | None = None
) -> tuple[DataSource, RecordIndices]:
    """Hash the watched records and an evenly spaced sample, and also return the watched indices and digests: [2, n].

    `dataset` is None if ids are read from the records.
    """
    watch_fields = watch.watches_all, watch.record_ids, watch.groups
    if dataset is None:
        return DataSource(None, None, False, *watch_fields), np.empty((2, 0), np.int64)
    record_count = len(dataset)
    augmented = detect_determinism(dataset) is not Determinism.FIXED if augmented is None else augmented
    watched = np.flatnonzero(watch.is_watched(np.arange(record_count)))
    indices = np.union1d(select_evenly_spaced_indices(record_count), watched)
    digests = compute_record_digests(dataset, indices, labels_only=augmented)
    findable = watched[:0] if augmented else watched  # an augmented record's digest covers only its label
    rows = np.stack([findable, digests[indices.searchsorted(findable)]])
    return DataSource(record_count, hashlib.sha256(digests.tobytes()).hexdigest(), augmented, *watch_fields), rows


def is_same_dataset(source: DataSource, dataset: Any, watch: WatchList) -> bool:
    return len(dataset) == source.records and describe_dataset(dataset, watch, augmented=source.augmented)[0] == source


def create_content_mapper(dataset: Any, watched: RecordIndices) -> IdMapper:
    """Map reordered rows by their digests. Only watched records are found, each with its watched duplicates."""

    def map_indices(indices: RecordIndices) -> RecordIndices:
        digests = compute_record_digests(dataset, indices, labels_only=False)
        missing_ids = np.full(np.count_nonzero(~np.isin(digests, watched[1])), MISSING_ID)
        return np.concatenate([watched[0, np.isin(watched[1], digests)], missing_ids])

    return map_indices
