"""Read a ledger: the steps that contained a record, and their weight deltas."""

import copy
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as arrays
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices, Records
from untrain.data.schema import Schema
from untrain.data.selection import get_record_ids
from untrain.errors import InputError, format_count, format_values
from untrain.ledger.format import JOURNAL_FILE, WATCHED_FILE, RunStatus, create_modified_file_error, read_manifest
from untrain.ledger.identity import (
    MISSING_ID,
    IdMapper,
    WatchList,
    create_content_mapper,
    encode_ids,
    is_same_dataset,
    to_ledger_ids,
)
from untrain.ledger.steps import NO_SUM, UNKNOWN_SIZE, StepSegment
from untrain.models.classifier import Classifier
from untrain.models.weights import compute_module_digests, unwrap_module
from untrain.results.unlearning import LedgerReference, ResidualArtifact
from untrain.stats.intervals import Floats
from untrain.utils.io import StrPath, compute_file_digest, digest_to_int


class Ledger:
    """A ledger that `untrain.record` wrote, opened for reading. Steps are numbered from 0.

    Args:
        path: The ledger's directory.

    Attributes:
        path: The resolved directory.
        manifest: The contents of `ledger.json`.
        cut_short: Whether the run was stopped or is still running. The ledger then ends at its last complete step.

    Raises:
        InputError: If the manifest or the step log is missing, modified, or in a newer format.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().resolve()
        self.manifest = manifest = read_manifest(self.path)
        self.cut_short = manifest.ending is not RunStatus.FINISHED
        self._watch = WatchList(manifest.source.watch_all, manifest.source.watched, manifest.source.groups)
        self._id_mapper: IdMapper | None = None
        self._record_count = manifest.source.records
        with ThreadPoolExecutor() as pool:
            self.segments = list(pool.map(lambda file: StepSegment.load(self._verify_file(file)), manifest.stretches))
        if manifest.late_marks:
            tail = StepSegment.from_unlisted_steps(manifest.unlisted, self.epochs, manifest.rates, manifest.late_marks)
            self.segments.append(tail)
        elif manifest.ending is RunStatus.OPEN:
            self.segments.append(StepSegment.from_journal(self.path / JOURNAL_FILE, self.steps, manifest.rates))

    def __repr__(self) -> str:
        return f"<ledger at {self.path}: {format_count(self.steps, 'step')}{', cut short' if self.cut_short else ''}>"

    @property
    def steps(self) -> int:
        """The number of optimizer steps."""
        return sum(map(len, self.segments))

    def _get_column(self, name: str) -> NDArray[Any]:
        segments = self.segments or [StepSegment.from_steps([], [], self.manifest.rates)]
        return np.concatenate([getattr(segment, name) for segment in segments])

    def _enumerate_segments(self) -> Iterator[tuple[int, StepSegment]]:
        return zip(np.cumsum([0, *map(len, self.segments)]).tolist(), self.segments, strict=False)

    def _verify_file(self, file: str) -> Path:
        path = self.path / file
        if not path.is_file() or compute_file_digest(path) != self.manifest.files[file]:
            raise create_modified_file_error(path)
        return path

    def verify(self) -> None:
        """Raise InputError if a file was modified. Opening a ledger verifies only the manifest and the step log."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._verify_file, sorted(set(self.manifest.files) - set(self.manifest.stretches))))

    def _to_ledger_ids(self, ids: Any) -> RecordIndices:
        ledger_ids = to_ledger_ids(ids, self._record_count)
        return self._id_mapper(ledger_ids) if self._id_mapper else ledger_ids

    @property
    def passes(self) -> float:
        """The number of passes over the data. A step counts at most the median batch size, to exclude evaluation."""
        sizes = self._get_column("sizes")
        if len(known_sizes := sizes[sizes != UNKNOWN_SIZE]) == 0:
            return 0.0
        median_size = np.quantile(known_sizes, 0.5, method="higher")
        seen_count = float(np.minimum(known_sizes, median_size).sum() + median_size * self.manifest.unlisted)
        return seen_count / (self.manifest.source.records or len(np.unique(self._get_column("records"))))

    @property
    def epochs(self) -> int:
        """The number of epochs that were begun."""
        return int(self._get_column("epochs").max(initial=-1)) + 1

    @property
    def next_sum_index(self) -> int:
        return max([int(self._get_column("sums").max(initial=NO_SUM)) + 1, *(file.stop for file in self.manifest.sums)])

    def records_in(self, step: int) -> list[int] | None:
        """Return the record ids of one step.

        Args:
            step: The step's index. A negative index counts from the end.

        Returns:
            The ids, or None if they are unknown. An id that is not a non-negative integer appears as a negative hash.
        """
        step = range(self.steps)[step]
        start, segment = next(pair for pair in self._enumerate_segments() if step < pair[0] + len(pair[1]))
        return segment.get_record_ids(step - start)

    def checkpoint(self, index: int) -> dict[str, Tensor]:
        """Load a checkpoint.

        Args:
            index: The index into `manifest.checkpoints`; -1 is the last.

        Returns:
            The model's state_dict.
        """
        return load_file(self._verify_file(self.manifest.checkpoints[index].file))

    def load_checkpoint_model(self, index: int, model: Classifier) -> Classifier:
        """Return a trainable copy of `model` with the weights of checkpoint `index`."""
        copied = model.trainable_copy()
        unwrap_module(copied.module).load_state_dict(self.checkpoint(index), strict=False)
        return copied

    def _find_occurrences(self, ids: RecordIndices) -> RecordIndices:
        steps = (start + segment.find_occurrences(ids) for start, segment in self._enumerate_segments())
        return np.concatenate([np.empty(0, np.int64), *steps])

    def steps_with(self, ids: Any, *, without: Collection[int] = ()) -> RecordIndices:
        """Find the steps whose batches contained any of `ids`.

        Args:
            ids: Indices into the training dataset, or the records' ids if the run was recorded with `ids`.
            without: Indices of sums that were already subtracted. Their steps are excluded.

        Returns:
            The sorted step indices, including those of steps whose records are unknown.
        """
        if len(ledger_ids := self._to_ledger_ids(ids)) == 0:
            return ledger_ids
        steps = np.union1d(
            self._find_occurrences(ledger_ids), np.flatnonzero(self._get_column("sizes") == UNKNOWN_SIZE)
        )
        return steps[~np.isin(self._get_column("sums")[steps], list(without))] if without else steps

    def get_learning_rates(self) -> Floats:
        """Return the learning rates: [steps, parameter groups at the start of the run]."""
        return self._get_column("rates").astype(np.float64)

    def get_record_exposure(self, ids: Any) -> tuple[RecordIndices, Floats, Floats, Floats]:
        """Return the steps that contained `ids`, and for each the batch fraction, batch size and learning rates."""
        steps, counts = np.unique(self._find_occurrences(self._to_ledger_ids(ids)), return_counts=True)
        sizes = self._get_column("sizes")[steps].astype(np.float64)
        return steps, counts / sizes, sizes, self.get_learning_rates()[steps]

    def find_sums(self, ids: Any, *, without: Collection[int] = ()) -> list[int]:
        """Return the indices of the sums that contain exactly the deltas of `steps_with(ids)`, or raise InputError."""
        ledger_ids, sums = self._to_ledger_ids(ids), self._get_column("sums")
        if self.manifest.doubt:
            raise InputError(f"{self.manifest.doubt} Its weight deltas cannot be subtracted. Use the method auto.")
        if unwatched_count := int(np.sum(~self._watch.is_watched(ledger_ids) | (ledger_ids == MISSING_ID))):
            raise InputError(
                f"The ledger did not watch {format_count(unwatched_count, 'record')} of the request, or can no longer "
                "identify them, so it has no weight deltas to subtract. Use the method auto, which needs none."
            )
        has_missing_ids = len(self._find_occurrences(np.array([MISSING_ID]))) > 0
        if has_missing_ids and not np.isin(ledger_ids, self._get_column("records")).all():
            raise InputError(
                "Some requested records are in no step, but the ledger could not read the id of some training records, "
                "which may be the same ones. Use the method auto."
            )
        steps = self.steps_with(ids, without=without)
        if missing_count := int(np.sum(steps >= self._get_last_written_steps(sums[steps]))):
            raise InputError(
                f"The ledger lacks the weight deltas of {format_count(missing_count, 'step')} with these records, so "
                "the subtraction would be incomplete. It reached its size limit or was cut short, or these weights "
                "precede the last two calls of optimizer.state_dict(). Use the method auto."
            )
        if np.count_nonzero(np.isin(sums, sums[steps])) > len(steps):
            groups = format_values(self._watch.find_partial_groups(ledger_ids))
            raise InputError(
                f"The request covers only part of the watched group {groups}, whose deltas were summed together. "
                "Forget the whole group, or use the method auto."
            )
        sum_indices: list[int] = np.unique(sums[steps]).tolist()
        return sum_indices

    def _get_last_written_steps(self, sum_indices: NDArray[Any]) -> RecordIndices:
        """Return the step count at which each sum was last written, or 0 if it never was."""
        step_counts = np.zeros(len(sum_indices), np.int64)
        for file in self.manifest.sums:
            step_counts[(file.first <= sum_indices) & (sum_indices < file.stop) & (sum_indices != NO_SUM)] = file.step
        return step_counts

    def summed_delta(self, ids: Any, *, without: Collection[int] = ()) -> dict[str, Tensor]:
        """Sum the weight deltas of `steps_with(ids)`. Amnesiac unlearning subtracts this sum.

        Args:
            ids: Indices into the training dataset, or the records' ids if the run was recorded with `ids`.
            without: Indices of sums that were already subtracted. Their steps are excluded.

        Returns:
            A float64 tensor for each parameter name.

        Raises:
            InputError: If a record was not watched, `ids` covers a part of a group, or a delta is missing or invalid.
        """
        remaining, total = set(self.find_sums(ids, without=without)), dict[str, Tensor]()
        for file in reversed(self.manifest.sums):  # the latest version of a sum comes last
            if sum_indices := {index for index in remaining if file.first <= index < file.stop}:
                remaining -= sum_indices
                with safe_open(self._verify_file(file.file), "pt") as sums:
                    for key in sums.keys():  # noqa: SIM118 (not a dict)
                        index, name = key.split("/", 1)
                        if int(index) in sum_indices:
                            total[name] = total.get(name, 0) + sums.get_tensor(key).double()
        return total

    def find_step_count(self, digests: Sequence[str] | None) -> int | None:
        """Return the last step count at which the weights had one of `digests`, or any stored digest for None."""
        entries = self._get_column("marks")
        matches = entries if digests is None else entries[np.isin(entries[:, 1], list(map(digest_to_int, digests)))]
        return max(matches[:, 0].tolist(), default=None)

    def truncate(self, steps: int) -> "Ledger":
        """Return the ledger as of `steps` steps."""
        truncated, manifest = copy.copy(self), self.manifest
        unlisted = max(0, manifest.unlisted - (self.steps - steps))
        segments = self._enumerate_segments()
        truncated.segments = [segment.truncate(steps - start, steps) for start, segment in segments if start <= steps]
        truncated.manifest = replace(
            manifest,
            unlisted=unlisted,
            late_marks=[entry for entry in manifest.late_marks if entry[0] <= steps],
            checkpoints=[checkpoint for checkpoint in manifest.checkpoints if checkpoint.step <= steps],
            sums=[file for file in manifest.sums if file.step <= steps],
        )
        return truncated

    def bind_to_model(self, model: nn.Module, ancestors: list[str], dataset: Any, ids: list[str] | None) -> "Ledger":
        """Return the ledger up to `model` or one of its `ancestors`, with indices into `dataset` as its ids.

        `ancestors` are weight digests. `ids` is the dataset's id column, if it has one.
        """
        if not (steps := self.find_step_count([*compute_module_digests(model), *ancestors])):
            problem = "is cut short" if self.cut_short else "belongs to another model"
            raise InputError(
                f"The ledger at {self.path} {problem}: it has no digest of these weights. Pass the final model of its "
                "run or one of its checkpoints, or omit the ledger."
            )
        self.verify()
        bound, source = self.truncate(steps), self.manifest.source
        bound._record_count = len(dataset)
        if source.records is None:
            bound._id_mapper = self._create_id_mapper(ids)
        elif not is_same_dataset(source, dataset, self._watch):
            if not ancestors:  # after an earlier request, rows may legitimately have been deleted
                raise InputError(
                    f"The ledger at {self.path} belongs to other data ({source.records:,} records then, "
                    f"{len(dataset):,} now), so its ids would refer to other rows. Pass the loader's dataset, with "
                    "the same order and transforms."
                )
            bound._id_mapper = create_content_mapper(dataset, arrays.load_file(self.path / WATCHED_FILE)["rows"])
        return bound

    def _create_id_mapper(self, ids: list[str] | None) -> IdMapper:
        if ids is None:
            raise InputError(
                f"The ledger at {self.path} identifies records by their own ids. Name the id column with "
                "untrain.Schema(id=...) or --id-column."
            )
        encoded_ids, ledger_ids = encode_ids(ids), np.unique(self._get_column("records"))
        if 2 * len(np.intersect1d(encoded_ids, ledger_ids)) < min(len(np.unique(encoded_ids)), len(ledger_ids)):
            raise InputError(
                f"The ledger at {self.path} belongs to other data: most ids, such as {format_values(ids[:3])}, "
                "occur in none of its steps. Name the id column that the run was recorded with."
            )
        return lambda indices: np.unique(encoded_ids[indices])


def open_matching_ledger(
    ledger: StrPath | Ledger, model: nn.Module, ancestors: list[str], train: Records, schema: Schema | None
) -> Ledger:
    ids = None if schema is None or schema.id is None else get_record_ids(np.arange(len(train)), train, schema)
    ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
    return ledger.bind_to_model(model, ancestors, train.dataset, ids)


def describe_ledger_artifact(ledger: Ledger, model: nn.Module, ancestors: list[str]) -> ResidualArtifact:
    manifest, digests = ledger.manifest, [*compute_module_digests(model), *ancestors]
    latest_digest = max(digests, key=lambda digest: ledger.find_step_count([digest]) or 0)
    checkpoints = format_count(sum(checkpoint.step > 0 for checkpoint in manifest.checkpoints), "checkpoint")
    files = format_count(len(manifest.sums), "file")
    description = f"A ledger, with the records of each step, {checkpoints} and {files} of updates"
    return ResidualArtifact(description, str(ledger.path), LedgerReference(manifest.id, latest_digest))
