"""The step log. Each step is appended to a journal, and a full journal is compacted into a segment of arrays."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from untrain.data.dataset import RecordIndices
from untrain.ledger.format import create_modified_file_error
from untrain.utils.io import atomic_file

UNKNOWN_SIZE = NO_SUM = -1
MAX_LINEAR_SCAN_IDS = 4  # for this few ids, direct comparisons are faster than np.isin


class Step(msgspec.Struct, tag="step"):
    number: int
    epoch: int
    rates: list[float | None]
    records: list[int] | None  # None if unknown; the step then counts as containing every record
    sum: int  # the index of the sum that contains the step's delta


class WeightsDigestEntry(msgspec.Struct, tag="mark"):
    """The digest of the weights after `steps` steps, which identifies a checkpoint of them."""

    steps: int
    weights: int


_DECODER = msgspec.json.Decoder(Step | WeightsDigestEntry)


def encode_journal_line(entry: Step | WeightsDigestEntry) -> bytes:
    body = msgspec.json.encode(entry)
    return b"[%d,%b]\n" % (zlib.crc32(body), body)


def _read_journal(journal: Path) -> list[Step | WeightsDigestEntry]:
    """Ignore an incomplete last line, which a killed process can leave, and verify the checksum of the others."""
    entries = []
    for line in journal.read_bytes().split(b"\n")[:-1] if journal.exists() else ():
        checksum, _, body = line[:-1].partition(b",")
        if checksum != b"[%d" % zlib.crc32(body) or line[-1:] != b"]":
            raise create_modified_file_error(journal)
        entries.append(_DECODER.decode(body))
    return entries


def _downcast_ids(ids: RecordIndices) -> NDArray[np.integer[Any]]:
    low, high = ids.min(initial=0), ids.max(initial=0)
    return ids.astype(np.int64 if low < 0 or high >> 32 else np.uint32 if high >> 16 else np.uint16)


@dataclass(frozen=True)
class StepSegment:
    """Consecutive steps in columnar form. The field names are the keys of its safetensors file."""

    epochs: NDArray[np.int32]  # [steps]
    rates: NDArray[np.float32]  # [steps, groups]
    sums: NDArray[np.int32]  # [steps]
    sizes: NDArray[np.int32]  # [steps]
    records: NDArray[np.integer[Any]]  # the concatenated ids of all steps
    marks: NDArray[np.int64]  # [entries, 2]: the run's step count, and the weights digest

    @classmethod
    def from_steps(cls, steps: list[Step], digests: list[WeightsDigestEntry], group_count: int) -> Self:
        return cls(
            np.array([step.epoch for step in steps], np.int32),
            np.array([step.rates for step in steps], np.float32).reshape(len(steps), group_count),
            np.array([step.sum for step in steps], np.int32),
            np.array([UNKNOWN_SIZE if step.records is None else len(step.records) for step in steps], np.int32),
            _downcast_ids(np.fromiter(chain.from_iterable(step.records or () for step in steps), np.int64)),
            np.array([(entry.steps, entry.weights) for entry in digests], np.int64).reshape(-1, 2),
        )

    @classmethod
    def from_journal(cls, path: Path, start: int, group_count: int, extra: Sequence[WeightsDigestEntry] = ()) -> Self:
        """Read the steps from `start` on. A killed run may have left earlier entries, or those of discarded steps."""
        entries = _read_journal(path)
        steps = [entry for entry in entries if isinstance(entry, Step) and entry.number >= start]
        steps = steps if steps and steps[0].number == start else []
        digests = [entry for entry in entries if isinstance(entry, WeightsDigestEntry)]
        digests = [entry for entry in digests if start <= entry.steps <= start + len(steps)]
        return cls.from_steps(steps, [*digests, *extra], group_count)

    @classmethod
    def from_unlisted_steps(cls, steps: int, epoch: int, group_count: int, digests: list[tuple[int, int]]) -> Self:
        epochs, sums, sizes = (np.full(steps, value, np.int32) for value in (epoch, NO_SUM, UNKNOWN_SIZE))
        empty = cls.from_steps([], [WeightsDigestEntry(*entry) for entry in digests], group_count)
        return replace(empty, epochs=epochs, rates=np.zeros((steps, group_count), np.float32), sums=sums, sizes=sizes)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_file(path))

    def save(self, path: Path) -> None:
        with atomic_file(path) as staging_file:
            save_file({field.name: getattr(self, field.name) for field in fields(self)}, staging_file)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def _offsets(self) -> RecordIndices:
        return np.concatenate([[0], np.maximum(self.sizes, 0).cumsum(dtype=np.int64)])

    def truncate(self, count: int, steps: int) -> "StepSegment":
        """Return the first `count` steps, with the digest entries up to step `steps` of the whole run."""
        records, digests = self.records[: self._offsets[min(count, len(self))]], self.marks[self.marks[:, 0] <= steps]
        epochs, rates, sums, sizes = self.epochs[:count], self.rates[:count], self.sums[:count], self.sizes[:count]
        return StepSegment(epochs, rates, sums, sizes, records, digests)

    def get_record_ids(self, step: int) -> list[int] | None:
        ids: list[int] = self.records[self._offsets[step] : self._offsets[step + 1]].tolist()
        return None if self.sizes[step] == UNKNOWN_SIZE else ids

    def find_occurrences(self, ids: RecordIndices) -> RecordIndices:
        """Return the step index of each occurrence of one of `ids`."""
        if len(ids) <= MAX_LINEAR_SCAN_IDS:
            offsets = [np.flatnonzero(self.records == record_id) for record_id in ids.tolist()]
        else:
            offsets = [np.flatnonzero(np.isin(self.records, ids))]
        return self._offsets.searchsorted(np.concatenate([np.empty(0, np.int64), *offsets]), "right") - 1
