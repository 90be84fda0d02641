"""`untrain.record`: create or resume a ledger, and attach a recorder to a training loop."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.numpy import save_file
from torch import nn
from torch.utils.data import DataLoader

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError, UntrainError, format_count, warn_user
from untrain.ledger.dataloader import RecordedLoader, create_tagged_loader, get_record_count
from untrain.ledger.format import (
    JOURNAL_FILE,
    LEDGER_FORMAT,
    MANIFEST_FILE,
    WATCHED_FILE,
    DataSource,
    Manifest,
    OptimizerGroup,
    RunStatus,
    write_manifest,
)
from untrain.ledger.identity import IdGetter, WatchArgument, WatchList, describe_dataset
from untrain.ledger.reader import Ledger
from untrain.ledger.recorder import Recorder, sample_weights
from untrain.ledger.storage import acquire_lock
from untrain.ledger.writer import LedgerLimits, LedgerStore, LedgerWriter, SizeForecast
from untrain.models.weights import compute_module_digests
from untrain.parallel.distributed import DistributedContext, create_training_context, get_process_count
from untrain.results import get_versions
from untrain.utils.io import StrPath, atomic_directory, compute_file_digest

DEFAULT_CHECKPOINT_COUNT, DEFAULT_MAX_BYTES = 4, 8 << 30
MIN_LEDGER_BYTES, BYTES_PER_WATCHED_RECORD = 32 << 10, 64  # for the manifest and the watched records' digests


@dataclass(frozen=True)
class RunStart:
    """A run at the start of recording. `digests` are of its weights, and `is_resumed` means that it has taken steps."""

    source: DataSource
    watched: RecordIndices
    optimizer: list[OptimizerGroup]
    group_count: int
    digests: list[str]
    is_resumed: bool


def _write_initial_files(directory: Path, run: RunStart, ledger_id: str) -> None:
    manifest = Manifest(LEDGER_FORMAT, ledger_id, run.source, run.optimizer, run.group_count, get_versions())
    save_file({"rows": run.watched.copy()}, directory / WATCHED_FILE)
    write_manifest(directory, replace(manifest, files={WATCHED_FILE: compute_file_digest(directory / WATCHED_FILE)}))


def _validate_new_run(directory: Path, run: RunStart) -> None:
    if run.is_resumed:
        raise InputError(
            f"This training run resumes from earlier steps, but their ledger is not at {directory}. Pass the directory "
            "of that ledger, or record a run from its start, with a new optimizer."
        )


def _find_resume_step(ledger: Ledger, run: RunStart) -> int:
    manifest, steps = ledger.manifest, ledger.find_step_count(run.digests)
    if manifest.ending is RunStatus.FINISHED:
        expected, is_known = "weights that its run ended with", steps == ledger.steps
    else:
        # If a run was killed before it stored a digest of trained weights, no model can depend on its steps.
        starts_over = steps == 0 and not run.is_resumed and not ledger.find_step_count(None)
        expected = "weights that were saved with the optimizer's state, or at the end of an epoch"
        is_known = bool(steps) or starts_over
    if not is_known:
        raise InputError(
            f"{ledger.path} is in use by a ledger of {format_count(ledger.steps, 'step')}, and untrain never "
            f"overwrites one. To resume it, first load the {expected}. For another run, pass a new directory, or "
            "delete this one if you kept no model of that run."
        )
    stored, current = ([group.parameters for group in groups] for groups in (manifest.optimizer, run.optimizer))
    if manifest.source != run.source or manifest.rates != run.group_count or stored != current:
        raise InputError(
            f"The ledger at {ledger.path} was recorded with other data, another `watch` or other parameter groups, so "
            "the new steps would be inconsistent with it. Resume with the same arguments."
        )
    return steps or 0


def open_store(path: StrPath, run: RunStart, stack: ExitStack) -> tuple[LedgerStore, Ledger]:
    """Return the store, locked until `stack` closes, and the ledger of the steps that led to the current weights."""
    directory = Path(path).expanduser().resolve()
    if not (directory / MANIFEST_FILE).exists():
        _validate_new_run(directory, run)
        with atomic_directory(directory, private=True) as staging_directory:  # records can be reconstructed from deltas
            _write_initial_files(staging_directory, run, uuid.uuid4().hex)
    stack.callback(acquire_lock(directory).release)
    if (ledger := Ledger(directory)).steps == 0:
        _validate_new_run(directory, run)
        (directory / JOURNAL_FILE).unlink(missing_ok=True)
        _write_initial_files(directory, run, ledger.manifest.id)
        ledger = Ledger(directory)
        store = LedgerStore(directory, ledger.manifest, 0)
        store.commit()
        return store, ledger
    ledger.verify()
    history = ledger.truncate(steps := _find_resume_step(ledger, run))
    if discarded := ledger.steps - steps:
        warn_user(f"The ledger resumes from step {steps:,}, and discards the {discarded:,} steps after these weights.")
    manifest = history.manifest
    store, names = LedgerStore(directory, manifest, steps - manifest.unlisted), []
    for index, (segment, original) in enumerate(zip(history.segments if steps else (), ledger.segments, strict=False)):
        has_file = index < len(manifest.stretches)
        if has_file and (len(segment), len(segment.marks)) == (len(original), len(original.marks)):
            names.append(manifest.stretches[index])
        elif has_file or not ledger.manifest.late_marks:
            names += store.save_segment(segment)
    # The final checkpoint is written again when the resumed run ends.
    checkpoints = [checkpoint for checkpoint in manifest.checkpoints if checkpoint.step < steps]
    store.restart_journal(ending=RunStatus.OPEN, stretches=names, checkpoints=checkpoints)
    return store, history


@dataclass(frozen=True)
class RecordedRun:
    """A training run that is being recorded.

    Attributes:
        loader: Yields the same batches as the loader passed to `record`. The training loop must iterate over this one.
    """

    loader: RecordedLoader


def _validate_ranks_match(context: DistributedContext, recorder: Recorder, source: DataSource) -> None:
    if context.world_size == 1 and get_process_count() > 1:
        reason = "Several processes were launched, but the process group is not initialized"
    elif len(set(context.all_gather_object(sample_weights(recorder.model)))) > 1:
        reason = "The processes have different weights"
    elif len({(other.records, other.digest) for other in context.all_gather_object(source)}) > 1:
        raise InputError(
            "The processes have different datasets, so an index would refer to several records. Give each the whole "
            "dataset with a DistributedSampler, or pass `ids`."
        )
    else:
        return
    raise InputError(
        f"{reason}, so one ledger cannot describe the run. Begin recording after the model is wrapped in "
        "DistributedDataParallel."
    )


class RecordingSession(ExitStack):
    """The lifetime of a recording: `begin` starts it once the optimizer exists, and `__exit__` finishes it."""

    def __init__(
        self, path: StrPath, watch: WatchArgument, ids: IdGetter | None, checkpoints: int, max_bytes: int
    ) -> None:
        super().__init__()
        if checkpoints < 0 or max_bytes <= 0:
            raise InputError(f"checkpoints={checkpoints} or max_bytes={max_bytes} is invalid. Pass positive numbers.")
        self.ids, self._path, self._watch, self._limits = ids, path, watch, LedgerLimits(checkpoints, int(max_bytes))
        self._recorder: Recorder | None = None

    @property
    def recorder(self) -> Recorder:
        assert self._recorder is not None
        return self._recorder

    def _validate_size_limit(self, watch: WatchList, record_count: int | None) -> None:
        named_count = len(watch.record_ids) + sum(map(len, watch.groups.values()))
        watched_count = (record_count or 0) if watch.watches_all else named_count
        max_bytes, min_bytes = self._limits.max_bytes, MIN_LEDGER_BYTES + BYTES_PER_WATCHED_RECORD * watched_count
        if max_bytes < min_bytes:
            raise InputError(f"max_bytes={max_bytes} cannot hold even an empty ledger. Pass at least {min_bytes:,}.")

    def begin(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        *,
        steps_done: int = 0,
        steps_planned: int | None = None,
    ) -> Recorder:
        if self._recorder:
            raise InputError("A second training run began inside one `with` block. Use one block for each run.")
        record_count = get_record_count(dataset, self.ids)
        watch, context = WatchList.from_argument(self._watch, record_count), create_training_context()
        self._validate_size_limit(watch, record_count)
        self._recorder = recorder = Recorder(model, optimizer, watch, context)
        source, watched = describe_dataset(None if record_count is None else dataset, watch)
        _validate_ranks_match(context, recorder, source)
        writer, epochs, failure = None, 0, None
        try:
            if context.rank == 0:
                groups, digests = recorder.describe_optimizer_groups(), compute_module_digests(model)
                is_resumed = steps_done > 0 or recorder.has_stepped
                run = RunStart(source, watched, groups, recorder.group_count, digests, is_resumed)
                store, history = open_store(self._path, run, self)
                unit_count = None if watch.watches_all else len(watch.record_ids) + len(watch.groups)
                forecast = SizeForecast(unit_count, steps_planned and steps_planned - steps_done, record_count)
                writer, epochs = LedgerWriter(store, history, recorder.model, self._limits, forecast), history.epochs
        except UntrainError as error:
            failure = error
        except (OSError, SafetensorError) as error:
            failure = UntrainError(f"Cannot write a ledger at {self._path}: {error}. Pass another directory.")
        if failure := context.broadcast_object(failure):
            raise failure
        self.enter_context(recorder.attach_hooks(writer, epochs))
        return recorder


@contextmanager
def record(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: DataLoader[Any],
    path: StrPath,
    *,
    watch: WatchArgument = None,
    ids: IdGetter | None = None,
    checkpoints: int = DEFAULT_CHECKPOINT_COUNT,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Iterator[RecordedRun]:
    """Record a ledger of a PyTorch training loop, without changing the weights that it produces.

    Args:
        model: The model to train. It may be compiled, or wrapped by DistributedDataParallel or Opacus.
        optimizer: The optimizer of `model`.
        loader: The training `DataLoader`.
        path: A new directory for the ledger, or the ledger of the run that is being resumed.
        watch: The records whose steps store their weight deltas for `amnesiac`: ids that can each be removed
            individually, a dict of named groups that are each removed as a whole, or "all".
        ids: Where a record contains its id: a field name, a tuple index, or a function of the record. An
            `IterableDataset` requires it. By default, ids are indices into `loader.dataset`.
        checkpoints: The maximum number of checkpoints to keep.
        max_bytes: The ledger's size limit in bytes.

    Returns:
        A context manager for the training loop, which must draw its batches from the yielded `run.loader`.

    Raises:
        InputError: If the loader or model cannot be recorded, or `path` contains another run.
        UntrainError: If the ledger cannot be created.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"record() got a {type(model).__name__} and a {type(optimizer).__name__}. "
            "Call it as record(model, optimizer, loader, path)."
        )
    tagged_loader = create_tagged_loader(loader, ids)
    with RecordingSession(path, watch, ids, checkpoints, max_bytes) as recording:
        recorded_loader = RecordedLoader(loader, tagged_loader, recording.begin(model, optimizer, loader.dataset))
        recording.callback(recorded_loader.close)
        yield RecordedRun(recorded_loader)
