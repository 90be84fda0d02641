"""`untrain.record_lightning`.

Lightning replaces samplers and prefetches from streams. Ids are therefore attached to its final loader, and removed in
`convert_input`, the first hook that receives a step's batch.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from untrain.errors import InputError, format_count
from untrain.ledger.api import DEFAULT_CHECKPOINT_COUNT, DEFAULT_MAX_BYTES, RecordingSession
from untrain.ledger.dataloader import TaggedBatch, create_tagged_loader
from untrain.ledger.identity import IdGetter, WatchArgument
from untrain.utils.io import StrPath

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _import_trainer_package(trainer: Any) -> Any:
    modules = [base_class.__module__ for base_class in type(trainer).__mro__]
    name = next((name for name in LIGHTNING_PACKAGES if any(module.startswith(name) for module in modules)), None)
    if name is None:
        raise InputError(f"record_lightning() got a {type(trainer).__name__}. Pass a lightning.Trainer.")
    return import_module(name)


def _validate_recordable(trainer: Any, strategies: Any) -> None:
    strategy = trainer.strategy
    is_replicated = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not is_replicated or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise InputError(f'Under {type(strategy).__name__} no process has a whole update. Use strategy="ddp".')
    if isinstance(strategy.launcher, strategies.launchers._MultiProcessingLauncher):
        raise InputError('A spawned or forked process trains outside this `with` block. Use strategy="ddp".')
    if trainer.reload_dataloaders_every_n_epochs:
        raise InputError(
            "With reloaded data an id could refer to another row. Unset reload_dataloaders_every_n_epochs."
        )


def _get_planned_steps(trainer: Any) -> int | None:
    steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    limits = [
        limit for limit in (trainer.max_steps, steps_per_epoch * (trainer.max_epochs or -1)) if 0 < limit < math.inf
    ]
    return math.ceil(min(limits)) if limits else None


@contextmanager
def record_lightning(
    trainer: Any,
    path: StrPath,
    *,
    watch: WatchArgument = None,
    ids: IdGetter | None = None,
    checkpoints: int = DEFAULT_CHECKPOINT_COUNT,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Iterator[None]:
    """Record a ledger of a Lightning training run.

    Args:
        trainer: A `lightning.Trainer` with a single-device or DDP strategy.
        path: A new directory for the ledger, or the ledger of the run that is being resumed.
        watch: The records whose steps store their weight deltas for `amnesiac`: ids that can each be removed
            individually, a dict of named groups that are each removed as a whole, or "all".
        ids: Where a record contains its id: a field name, a tuple index, or a function of the record. An
            `IterableDataset` requires it. By default, ids are indices into the training dataset.
        checkpoints: The maximum number of checkpoints to keep.
        max_bytes: The ledger's size limit in bytes.

    Returns:
        A context manager for one call of `trainer.fit`.

    Raises:
        InputError: If the trainer has an unsupported strategy, loader or optimizer, or `path` contains another run.
    """
    package, loaders = _import_trainer_package(trainer), list[Any]()
    _validate_recordable(trainer, package.strategies)
    process, convert = trainer.strategy.process_dataloader, trainer.precision_plugin.convert_input

    def process_dataloader(loader: Any) -> Any:
        if not trainer.training:
            return process(loader)
        tagged_loader = create_tagged_loader(loader, ids)
        loaders.append(loader)
        return process(tagged_loader)

    def convert_input(batch: Any) -> Any:
        if isinstance(batch, TaggedBatch):
            recording.recorder.on_batch(batch.ids)
            return convert(batch.batch)
        return convert(batch)

    class RecordingCallback(package.Callback):  # type: ignore[misc,name-defined]
        def on_train_start(self, _: Any, module: Any) -> None:
            if len(loaders) != 1 or len(trainer.optimizers) != 1:
                raise InputError(
                    f"The training run has {format_count(len(loaders), 'loader')} and "
                    f"{format_count(len(trainer.optimizers), 'optimizer')}, but a ledger supports only one of each."
                )
            if "dataloader_iter" in inspect.signature(module.training_step).parameters:
                raise InputError("training_step takes `dataloader_iter`, so batches cannot be assigned to steps.")
            steps = {"steps_done": trainer.global_step, "steps_planned": _get_planned_steps(trainer)}
            recording.begin(module, trainer.optimizers[0], loaders[0].dataset, **steps)
            # Callbacks read trainer.train_dataloader from here. The loop has its own list.
            trainer.fit_loop._combined_loader._iterables = loaders[0]

        def on_train_epoch_start(self, *_: Any) -> None:
            recording.recorder.begin_epoch()

        def on_train_epoch_end(self, *_: Any) -> None:
            recording.recorder.end_epoch()

    with (
        RecordingSession(path, watch, ids, checkpoints, max_bytes) as recording,
        patch.object(trainer.strategy, "process_dataloader", process_dataloader),
        patch.object(trainer.precision_plugin, "convert_input", convert_input),
    ):
        trainer.callbacks.append(callback := RecordingCallback())
        try:
            yield
        finally:
            trainer.callbacks.remove(callback)
