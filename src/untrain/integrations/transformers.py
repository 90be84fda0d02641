"""`untrain.record_trainer`, for Hugging Face's Trainer.

Its callbacks never receive a batch, and it prefetches the batches of a step. Ids are therefore stored in the batch,
and removed in `training_step`.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import find_batch_size

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.ledger.api import DEFAULT_CHECKPOINT_COUNT, DEFAULT_MAX_BYTES, RecordingSession
from untrain.ledger.dataloader import create_tagged_loader, get_record_count
from untrain.ledger.identity import IdGetter, WatchArgument
from untrain.utils.io import StrPath

IDS_KEY = "untrain_ids"


def _attach_ids(ids: RecordIndices, batch: Any) -> Any:
    if not isinstance(batch, MutableMapping):
        raise InputError(f"The collator returns a {type(batch).__name__}, which cannot store ids. Return a dict.")
    # For a stream, Accelerate truncates all tensors to the length of the first, which a collator may have packed.
    row_count = find_batch_size(batch) or len(ids)
    batch[IDS_KEY] = torch.from_numpy(ids if row_count == len(ids) else np.tile(ids.reshape(-1), (row_count, 1)))
    return batch


class _RecordingCallback(transformers.TrainerCallback):
    def __init__(self, trainer: Any, recording: RecordingSession) -> None:
        self._trainer, self._recording = trainer, recording

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, steps = self._trainer, {"steps_done": state.global_step, "steps_planned": state.max_steps}
        self._recording.begin(trainer.model, trainer.optimizer, trainer.train_dataset, **steps)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._recording.recorder.begin_epoch()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._recording.recorder.end_epoch()


def _validate_recordable(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise InputError(f"record_trainer() got a {type(trainer).__name__}. Pass a transformers.Trainer.")
    features = {
        "DeepSpeed, where no process has a whole update": trainer.is_deepspeed_enabled,
        "FSDP, where no process has a whole update": trainer.is_fsdp_enabled,
        "auto_find_batch_size, which restarts the training": trainer.args.auto_find_batch_size,
    }
    if feature := next((name for name, is_enabled in features.items() if is_enabled), None):
        raise InputError(f"The trainer uses {feature}. Disable it, or train without a ledger: `auto` needs none.")


@contextmanager
def record_trainer(
    trainer: transformers.Trainer,
    path: StrPath,
    *,
    watch: WatchArgument = None,
    ids: IdGetter | None = None,
    checkpoints: int = DEFAULT_CHECKPOINT_COUNT,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Iterator[None]:
    """Record a ledger of a Hugging Face `Trainer` run.

    Args:
        trainer: The `transformers.Trainer`.
        path: A new directory for the ledger, or the ledger of the run that is being resumed.
        watch: The records whose steps store their weight deltas for `amnesiac`: ids that can each be removed
            individually, a dict of named groups that are each removed as a whole, or "all".
        ids: Where a record contains its id: a field name, a tuple index, or a function of the record. It is
            required for an `IterableDataset`, and rejected otherwise: ids are then indices into `train_dataset`.
        checkpoints: The maximum number of checkpoints to keep.
        max_bytes: The ledger's size limit in bytes.

    Returns:
        A context manager for one call of `trainer.train`.

    Raises:
        InputError: If the trainer uses FSDP, DeepSpeed or `auto_find_batch_size`, or `path` contains another run.
    """
    _validate_recordable(trainer)
    get_loader, run_step, prepare = trainer.get_train_dataloader, trainer.training_step, trainer.accelerator.prepare
    if ids is not None and not isinstance(trainer.train_dataset, torch.utils.data.IterableDataset):
        raise InputError("Trainer may remove the `ids` column. Omit `ids`: this dataset's indices are its ids.")
    record_count = get_record_count(trainer.train_dataset, ids)

    def prepare_tagged(loader: Any) -> Any:
        if get_record_count(loader.dataset, ids) != record_count:
            raise InputError("The trainer's loader does not use `train_dataset`, so ids would refer to other rows.")
        return prepare(create_tagged_loader(loader, ids, _attach_ids))

    def get_tagged_loader() -> Any:
        with patch.object(trainer.accelerator, "prepare", prepare_tagged):
            return get_loader()

    def run_recorded_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if IDS_KEY not in inputs:
            raise InputError("The trainer creates its own batches, so their records cannot be identified.")
        recording.recorder.on_batch(inputs.pop(IDS_KEY).cpu().numpy())
        return run_step(model, inputs, *args, **kwargs)

    with (
        RecordingSession(path, watch, ids, checkpoints, max_bytes) as recording,
        patch.object(trainer, "get_train_dataloader", get_tagged_loader),
        patch.object(trainer, "training_step", run_recorded_step),
    ):
        trainer.add_callback(callback := _RecordingCallback(trainer, recording))
        recording.callback(trainer.remove_callback, callback)
        yield
