"""Write a ledger within its size limit and in bounded memory, so that a killed process leaves a valid one."""

import math
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from untrain.errors import warn_user
from untrain.ledger.format import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    WATCHED_FILE,
    Checkpoint,
    Manifest,
    RunStatus,
    SumFile,
    write_manifest,
)
from untrain.ledger.reader import Ledger
from untrain.ledger.steps import Step, StepSegment, WeightsDigestEntry, encode_journal_line
from untrain.ledger.storage import format_file_name, list_ledger_files
from untrain.models.weights import compute_module_digests, get_tensor_state, save_weights
from untrain.utils.io import atomic_file, compute_file_digest, digest_to_int, sync_file

Units = frozenset[int] | None  # the watch list's units in a step; None for all
MAX_BUFFER_BYTES = 256 << 20
HEADER_BYTES = 128  # per tensor in a safetensors file, excluding its name
TENSOR_OVERHEAD_BYTES, UNIT_OVERHEAD_BYTES = 512, 100  # in memory
FIRST_FORECAST_STEP = 8  # the forecast is repeated at each power of two
DEFAULT_EPOCH_COUNT = 10  # assumed if the run's length is unknown
MAX_JOURNAL_BYTES = 4 << 20
MANIFEST_ENTRY_BYTES = 300  # per listed file, in the manifest and its temporary copy
RETAINED_SAVE_COUNT = 2  # resume points whose sums are kept, since a run may be killed while it saves the latest
SIZE_LIMIT_ADVICE = "Watch fewer records, group them, or raise max_bytes."


class LedgerStore:
    """A locked ledger directory. `listed_step_count` is the number of steps in the manifest's segments."""

    def __init__(self, directory: Path, manifest: Manifest, listed_step_count: int) -> None:
        self.directory, self.manifest, self.listed_step_count = directory, manifest, listed_step_count
        self.file_sizes: dict[str, int] = {}
        self.journal_bytes = 0

    def allocate_file_name(self, kind: str) -> str:
        self.manifest = replace(self.manifest, named=self.manifest.named + 1)
        return format_file_name(kind, self.manifest.named, self.manifest.id)

    def commit(self, **changes: Any) -> None:
        """Write the manifest with `changes`, and delete the files that it no longer lists. Listed files must exist."""
        manifest = replace(self.manifest, **changes)
        names = [WATCHED_FILE, *manifest.stretches]
        names += [file.file for file in manifest.sums] + [checkpoint.file for checkpoint in manifest.checkpoints]
        files = {name: manifest.files.get(name) or compute_file_digest(self.directory / name) for name in names}
        write_manifest(self.directory, manifest := replace(manifest, files=files))
        self.manifest, self.file_sizes = manifest, {}
        for path in list_ledger_files(self.directory, manifest.id):
            if path.name in files or path.name == MANIFEST_FILE:
                self.file_sizes[path.name] = path.stat().st_size
            elif path.name != JOURNAL_FILE:
                path.unlink()

    def save_segment(self, segment: StepSegment) -> list[str]:
        """Write `segment` unless it is empty, and return the names of the files written."""
        if not (len(segment) or len(segment.marks)):
            return []
        segment.save(self.directory / (name := self.allocate_file_name("steps")))
        return [name]

    def restart_journal(self, **changes: Any) -> None:
        self.commit(**changes)
        (self.directory / JOURNAL_FILE).unlink(missing_ok=True)
        self.journal_bytes = 0

    def compact_journal(self, *digests: WeightsDigestEntry, **changes: Any) -> None:
        """Convert the journal and the additional `digests` into a segment."""
        path = self.directory / JOURNAL_FILE
        segment = StepSegment.from_journal(path, self.listed_step_count, self.manifest.rates, digests)
        self.restart_journal(stretches=[*self.manifest.stretches, *self.save_segment(segment)], **changes)
        self.listed_step_count += len(segment)

    def append_entry(self, entry: Step | WeightsDigestEntry) -> None:
        # Reopened for each entry, so that no forked worker inherits the handle and a kill loses no buffered data.
        with (self.directory / JOURNAL_FILE).open("ab") as journal:
            self.journal_bytes += journal.write(encode_journal_line(entry))

    def flush_journal(self) -> None:
        if self.journal_bytes:
            sync_file(self.directory / JOURNAL_FILE)


def estimate_file_bytes(sizes: Mapping[str, int]) -> int:
    """Return an upper bound on the size of a safetensors file, given each tensor's name and size in bytes."""
    return sum(size + len(name.encode()) + HEADER_BYTES for name, size in sizes.items())


class DeltaBuffer:
    """In-memory sums of weight deltas, one for each set of units, indexed by `range(first, stop)`."""

    def __init__(self, first: int) -> None:
        self.first, self.file_bytes, self.is_dirty = first, 0, False
        self._sums: dict[Units, tuple[int, dict[str, Tensor]]] = {}
        self._overhead = 0

    def __contains__(self, units: Units) -> bool:
        return units in self._sums

    @property
    def stop(self) -> int:
        return self.first + len(self._sums)

    @property
    def is_full(self) -> bool:
        return self.file_bytes + self._overhead >= MAX_BUFFER_BYTES

    def add(self, units: Units, delta: dict[str, Tensor]) -> int:
        """Add `delta` to the sum for `units`, and return that sum's index. The buffer takes ownership of `delta`."""
        if units not in self._sums:
            self._sums[units] = self.stop, {}
            self._overhead += UNIT_OVERHEAD_BYTES * len(units or ()) + TENSOR_OVERHEAD_BYTES * len(delta)
        index, total = self._sums[units]
        for name, change in delta.items():
            if name in total:
                total[name] += change.to(total[name].device)
            else:
                total[name] = change
                self.file_bytes += estimate_file_bytes({name: change.nbytes})
        self.is_dirty = True
        return index

    def write(self, path: Path, step: int) -> SumFile:
        tensors = {f"{index}/{name}": total[name] for index, total in self._sums.values() for name in total}
        with atomic_file(path) as staging_file:
            save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, staging_file)
        self.is_dirty = False
        return SumFile(step, self.first, self.stop, path.name)


def select_live_sum_files(files: list[SumFile], steps: Iterable[float]) -> list[SumFile]:
    """Return the files that contain the latest version of some sums as of one of `steps`."""
    latest = ({file.first: file for file in files if file.step <= step} for step in steps)
    live_files = {file for versions in latest for file in versions.values()}
    return [file for file in files if file in live_files]


@dataclass
class SizeForecast:
    """Extrapolates the ledger's size from its first steps. `unit_count` is None if every record is watched."""

    unit_count: int | None
    planned_steps: int | None
    record_count: int | None
    step_count: int = 0
    seen_record_count: int = 0
    single_unit_sums: int = 0
    multi_unit_sums: int = 0
    sum_bytes: int = 0  # the size of one sum

    def add_sum(self, units: Units, size: int) -> None:
        self.sum_bytes = size
        if units is not None and len(units) == 1:
            self.single_unit_sums += 1
        else:
            self.multi_unit_sums += 1

    def add_step(self, record_count: int) -> bool:
        """Count a step, and return whether a forecast is due."""
        self.step_count, self.seen_record_count = self.step_count + 1, self.seen_record_count + record_count
        return self.step_count >= FIRST_FORECAST_STEP and self.step_count.bit_count() == 1

    @property
    def horizon(self) -> int:
        """The expected total number of steps."""
        passes = self.seen_record_count / self.record_count if self.record_count and self.seen_record_count else 1.0
        return max(self.step_count, self.planned_steps or round(self.step_count * max(2, DEFAULT_EPOCH_COUNT / passes)))

    def estimate_remaining_sum_bytes(self) -> float:
        """Return the size of the sums to come. Steps with the same units share a sum only while it is buffered."""
        scale, current_count = self.horizon / self.step_count, self.single_unit_sums + self.multi_unit_sums
        final_count = current_count * scale
        if self.unit_count is not None:
            shared_count = min(self.unit_count, self.single_unit_sums * scale)
            shared_count += min(2 ** min(self.unit_count, 62), self.multi_unit_sums * scale)
            final_count = shared_count if (shared_count - 1) * self.sum_bytes < MAX_BUFFER_BYTES else final_count
        return final_count * self.sum_bytes - current_count * self.sum_bytes


@dataclass(frozen=True)
class LedgerLimits:
    max_checkpoints: int
    max_bytes: int


class LedgerWriter:
    """Checkpoints use at most half of the size limit, and a tenth is reserved for the step log."""

    def __init__(
        self, store: LedgerStore, history: Ledger, model: nn.Module, limits: LedgerLimits, forecast: SizeForecast
    ) -> None:
        self.step_count, self.invalid_reason = history.steps, store.manifest.doubt
        self._store, self._model, self._forecast = store, model, forecast
        self._buffer = DeltaBuffer(history.next_sum_index)
        self._save_steps = deque([self.step_count], RETAINED_SAVE_COUNT)
        self._last_digest_step: int | None = None
        self._warned: set[str] = set()
        self._is_listing = not (store.manifest.unlisted or store.manifest.late_marks)
        # Leave half of the free disk space for the user's own checkpoints.
        disk_limit = sum(store.file_sizes.values()) + shutil.disk_usage(store.directory).free // 2
        self._max_bytes = min(limits.max_bytes, disk_limit)
        cause = " (half of the free disk space)" if disk_limit < limits.max_bytes else ""
        self._limit_text = f"size limit of {self._max_bytes:,} bytes{cause}"
        self._max_journal_bytes = min(MAX_JOURNAL_BYTES, self._max_bytes // 100)
        tensors = get_tensor_state(model)
        self._state_bytes = estimate_file_bytes({name: tensor.nbytes for name, tensor in tensors.items()})
        self._max_checkpoints = min(limits.max_checkpoints, self._max_bytes // 2 // self._state_bytes)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn_user(message)

    def _get_free_bytes(self) -> int:
        """Reserve space for the journal, its segment of up to four times that size, and a copy of the manifest."""
        sizes = self._store.file_sizes
        file_bytes = sum(size for name, size in sizes.items() if not name.startswith("checkpoint"))
        checkpoint_bytes = max(self._max_checkpoints, len(self._store.manifest.checkpoints)) * self._state_bytes
        reserved_bytes = self._buffer.file_bytes + 5 * self._max_journal_bytes + sizes[MANIFEST_FILE] + 2048
        return self._max_bytes - file_bytes - checkpoint_bytes - reserved_bytes

    def _get_free_sum_bytes(self) -> int:
        log_bytes = sum(self._store.file_sizes[name] for name in self._store.manifest.stretches)
        return self._get_free_bytes() - max(0, self._max_bytes // 10 - log_bytes)

    def has_capacity_for(self, units: Units, delta_bytes: int) -> bool:
        """Return whether the delta of a step with these `units` can be stored."""
        if self._is_listing and units in self._buffer:
            return True
        self._forecast.add_sum(units, delta_bytes)
        if self._is_listing and delta_bytes <= self._get_free_sum_bytes():
            return True
        self.warn_once(
            "sums",
            f"The ledger reached its {self._limit_text} at step {self.step_count + 1:,}. Training continues, but "
            f"amnesiac will reject the records whose deltas were not stored. {SIZE_LIMIT_ADVICE}",
        )
        return False

    def add_delta(self, units: Units, delta: dict[str, Tensor]) -> int:
        """Return the index of the sum that `delta` was added to."""
        if self._buffer.is_full and units not in self._buffer:
            self._store.commit(sums=self._flush_sums(close=True))
        return self._buffer.add(units, delta)

    def _flush_sums(self, *, close: bool) -> list[SumFile]:
        store, files = self._store, list(self._store.manifest.sums)
        if self._buffer.is_dirty and (close or self._buffer.file_bytes <= self._get_free_sum_bytes()):
            files.append(self._buffer.write(store.directory / store.allocate_file_name("deltas"), self.step_count))
        if close:
            self._buffer = DeltaBuffer(self._buffer.stop)
        return select_live_sum_files(files, [*self._save_steps, math.inf])

    def _will_exceed_limit(self) -> bool:
        forecast, store = self._forecast, self._store
        segment_bytes = sum(store.file_sizes[name] + MANIFEST_ENTRY_BYTES for name in store.manifest.stretches)
        bytes_per_step = (segment_bytes + store.journal_bytes / 3) / self.step_count
        log_bytes = bytes_per_step * (forecast.horizon - forecast.step_count)
        sum_bytes = forecast.estimate_remaining_sum_bytes()
        free_bytes = self._get_free_bytes() - 4 * self._max_journal_bytes
        return sum_bytes > self._get_free_sum_bytes() or sum_bytes + log_bytes > free_bytes

    def add_step(self, step: Step) -> None:
        self.step_count += 1
        if self._is_listing:
            self._append_entries(step)
        if self._forecast.add_step(len(step.records or ())) and self._warned <= {"ids"} and self._will_exceed_limit():
            self.warn_once(
                "forecast",
                f"Extrapolating from its first {self._forecast.step_count:,} steps, the ledger will exceed its "
                f"{self._limit_text} within {self._forecast.horizon:,} steps. {SIZE_LIMIT_ADVICE}",
            )

    def _append_entries(self, *entries: Step | WeightsDigestEntry) -> None:
        for entry in entries:
            self._store.append_entry(entry)
        if self._store.journal_bytes >= self._max_journal_bytes:
            self._store.compact_journal()
            self._is_listing = self._get_free_bytes() >= 4 * self._max_journal_bytes
            if not self._is_listing:
                self.warn_once(
                    "list",
                    f"The ledger's {self._limit_text} leaves no space to log the steps after {self.step_count:,}. "
                    "Training continues, and those steps count as containing every record. Raise max_bytes.",
                )

    def _compute_digest_entries(self) -> list[WeightsDigestEntry]:
        digests = compute_module_digests(self._model)
        return [WeightsDigestEntry(self.step_count, digest_to_int(digest)) for digest in digests]

    def record_weights_digest(self) -> None:
        """Log the digest of the current weights, so that a checkpoint of them can be identified."""
        if self._last_digest_step != self.step_count and self._is_listing:
            self._last_digest_step = self.step_count
            self._append_entries(*self._compute_digest_entries())
        if self.invalid_reason != self._store.manifest.doubt:
            self._store.commit(doubt=self.invalid_reason)

    def _get_unlisted_fields(self) -> dict[str, Any]:
        if self._is_listing:
            return {}
        new_entries = [(entry.steps, entry.weights) for entry in self._compute_digest_entries()]
        entries = [*self._store.manifest.late_marks, *new_entries][-2 * RETAINED_SAVE_COUNT :]
        return {"unlisted": self.step_count - self._store.listed_step_count, "late_marks": entries}

    def save_resume_point(self, *, shares_sums: bool) -> None:
        """Flush the ledger while the user saves a checkpoint, so that a killed run can resume from it."""
        self.record_weights_digest()
        if self._save_steps[-1] != self.step_count:
            self._save_steps.append(self.step_count)
            if self._buffer.is_dirty or not self._is_listing:
                self._store.commit(sums=self._flush_sums(close=not shares_sums), **self._get_unlisted_fields())
        self._store.flush_journal()

    def write_checkpoint(self, epoch: int, *, last: bool = False) -> None:
        """Keep the first, the last, and evenly spaced ones between, without knowing the run's length."""
        store = self._store
        checkpoints, stride = store.manifest.checkpoints, store.manifest.stride
        if checkpoints and checkpoints[-1].step == self.step_count:
            return
        capacity = self._max_checkpoints - (0 if last else 1)
        while len(checkpoints) >= capacity > 1 and (last or epoch % stride == 0):
            stride *= 2
            checkpoints = checkpoints[:1] + [old for old in checkpoints[1:] if old.epoch % stride == 0 and old.epoch]
        if stride != store.manifest.stride:
            store.commit(checkpoints=checkpoints, stride=stride)
        if len(checkpoints) < capacity and (last or epoch % stride == 0):
            file = format_file_name("checkpoint", self.step_count, store.manifest.id)
            save_weights(get_tensor_state(self._model), store.directory / file)
            store.commit(checkpoints=[*checkpoints, Checkpoint(self.step_count, epoch, file)])

    def finish(self, epochs: int, ending: RunStatus) -> None:
        self.write_checkpoint(epochs, last=True)
        changes = {"ending": ending, "doubt": self.invalid_reason, "sums": self._flush_sums(close=True)}
        digests = self._compute_digest_entries() if self._is_listing else []
        self._store.compact_journal(*digests, **changes, **self._get_unlisted_fields())
