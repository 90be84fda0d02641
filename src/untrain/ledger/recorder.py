"""Optimizer hooks that write each training step to a ledger."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError, warn_user
from untrain.ledger.format import OptimizerGroup, RunStatus
from untrain.ledger.identity import MISSING_ID, WatchList
from untrain.ledger.steps import NO_SUM, Step
from untrain.ledger.writer import LedgerWriter, Units, estimate_file_bytes
from untrain.models.weights import unwrap_module
from untrain.parallel.distributed import SINGLE_PROCESS, DistributedContext

MAX_STEPS_PER_BATCH = 16  # after the first
# These reasons are stored in the manifest's `doubt`, and compared when a run resumes.
WEIGHTS_DRIFTED_REASON = (
    "The weights also changed outside the ledger's steps, as when a second optimizer runs or an earlier epoch is "
    "loaded back."
)
PREFETCHED_REASON = "The loop fetched batches from run.loader ahead of its steps, so the ledger lists them too early."
UNTRACKED_STEPS_REASON = "The loop took many steps after one batch from run.loader, so their records are in doubt."
RANKS_DIVERGED_REASON = (
    "The run's processes ended with different weights, so its steps were not shared as the ledger has them."
)


def _sample_weight(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // 64)].clone()


def sample_weights(model: nn.Module) -> bytes:
    return b"".join(_sample_weight(weight).cpu().view(torch.uint8).numpy().tobytes() for weight in model.parameters())


class DriftDetector:
    """Detects weight changes outside the optimizer's steps, from samples of one `optimized` weight and all others."""

    def __init__(self, model: nn.Module, optimized: Collection[str]) -> None:
        self._model, self._sentinel = model, list(optimized)[-1]
        parameters = model.named_parameters()
        self._samples = {name: _sample_weight(weight) for name, weight in parameters if name not in optimized}
        self._samples[self._sentinel] = self._sample_parameter(self._sentinel)
        self._has_drifted: Tensor | bool = False  # kept on the device, to avoid a synchronization in each step

    def _sample_parameter(self, name: str) -> Tensor:
        return _sample_weight(self._model.get_parameter(name))

    def before_step(self) -> None:
        current = self._sample_parameter(self._sentinel)
        self._has_drifted = (current != self._samples[self._sentinel].to(current)).any() | self._has_drifted

    def after_step(self) -> None:
        self._samples[self._sentinel] = self._sample_parameter(self._sentinel)

    def has_drifted(self, optimized: Collection[str | None]) -> bool:
        """Ignore the weights that are `optimized` by now, since they may have been unfrozen during the run."""
        names = (name for name in self._samples if name == self._sentinel or name not in optimized)
        is_unchanged = (self._sample_parameter(name).cpu().equal(self._samples[name].cpu()) for name in names)
        return bool(self._has_drifted) or not all(is_unchanged)


def _validate_recordable(weights: dict[nn.Parameter, str], model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, weights)):
        raise InputError("The model has uninitialized lazy layers. Run one batch through it first.")
    is_fsdp = any(type(layer).__name__ == "FullyShardedDataParallel" for layer in model.modules())
    if is_fsdp or any(hasattr(weight, "device_mesh") for weight in weights):
        raise InputError(
            "The model's weights are sharded, so no process has a step's whole update. Record with "
            "DistributedDataParallel, or train without a ledger: the method auto needs none."
        )


def _unwrap_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Return the optimizer inside the wrappers of Accelerate, Fabric and Opacus, which take no hooks."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "original_optimizer", None)
    return optimizer if inner is None else _unwrap_optimizer(inner)


class Recorder:
    """Assigns batches to optimizer steps. The loop calls `begin_epoch`, `on_batch` before training, and `end_epoch`."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, watch: WatchList, context: DistributedContext
    ) -> None:
        self.model, self._wrapper, self._watch, self._distributed = unwrap_module(model), model, watch, context
        self._optimizer: torch.optim.Optimizer = _unwrap_optimizer(optimizer)
        self._names = {weight: name for name, weight in self.model.named_parameters()}  # a tied weight occurs once
        _validate_recordable(self._names, self.model)
        if not (optimized := self._get_optimized_weights()):
            raise InputError(
                "The optimizer has none of this model's trainable weights, so its steps do not update "
                "the model. Pass the model that the optimizer was built from."
            )
        self.group_count = len(self._get_learning_rates())
        self._writer: LedgerWriter | None = None
        self._pending: list[RecordIndices] = []
        self._local_ids: RecordIndices | None = None  # this rank's records in the current step
        self._step_ids: list[int] | None = None
        self._units: Units = frozenset()
        self._weights_before: dict[str, Tensor] = {}
        self._drift = DriftDetector(self.model, optimized)
        self._epoch = -1
        self._hook_depth = self._open_epochs = self._untracked_steps = self._repeats = 0
        self._first_step_batches: int | None = None  # the batch count of this epoch's first step
        self._is_new_epoch = False

    def _get_optimized_weights(self) -> dict[str, Tensor]:
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
        # A weight that is frozen during the run is still updated while it has a gradient.
        updated = (weight for weight in weights if weight.requires_grad or weight.grad is not None)
        return {self._names[weight]: weight.detach() for weight in updated if weight in self._names}

    def _get_learning_rates(self) -> list[float | None]:
        return [float(group.get("lr") or 0.0) for group in self._optimizer.param_groups]

    @property
    def has_stepped(self) -> bool:
        """Whether the optimizer has taken a step. Some optimizers initialize their state with a step count of 0."""
        return any(float(state.get("step", 1)) > 0 for state in self._optimizer.state.values() if state)

    def describe_optimizer_groups(self) -> list[OptimizerGroup]:
        groups = self._optimizer.param_groups
        if not (isinstance(self._optimizer, torch.optim.SGD) or all("betas" in group for group in groups)):
            return []
        return [
            OptimizerGroup(
                [self._names[weight] for weight in group["params"] if weight in self._names],
                "betas" in group,
                float(group.get("momentum", 0.0)),
            )
            for group in groups
        ]

    def _check_drift(self, writer: LedgerWriter) -> LedgerWriter:
        names = {self._names.get(weight) for group in self._optimizer.param_groups for weight in group["params"]}
        if self._drift.has_drifted(names):
            writer.invalid_reason = writer.invalid_reason or WEIGHTS_DRIFTED_REASON
        return writer

    def _stop(self, reason: object) -> None:
        if self._writer is not None:
            self._writer, self._weights_before = None, {}
            warn_user(f"Recording stopped, and the ledger is cut short: {reason}. Training continues.")

    def _run_guarded(self, action: Callable[[LedgerWriter], None]) -> None:
        """Call `action`. An error, such as a full disk or device, stops the recording but not the training."""
        try:
            if self._writer is not None:
                action(self._writer)
        except Warning:  # the user's warning filter raised it
            raise
        except Exception as error:
            self._stop(error)

    def begin_epoch(self) -> None:
        self._open_epochs, self._is_new_epoch = self._open_epochs + 1, True

    def end_epoch(self) -> None:
        self._open_epochs -= 1
        self._run_guarded(lambda writer: self._check_drift(writer).record_weights_digest())

    def on_batch(self, ids: RecordIndices) -> None:
        is_first = self._first_step_batches is None and self._local_ids is None and not self._pending
        if is_first and ids.size and (ids == MISSING_ID).all():
            raise InputError(
                "`ids` finds no id in the records of the first batch. Pass the field name or tuple index of the id, "
                "or a function of the record."
            )
        self._pending.append(ids.reshape(-1))
        self._hook_depth = 0  # a step that raised skipped its post-hook
        if self._is_new_epoch:
            self._epoch, self._is_new_epoch, self._first_step_batches = self._epoch + 1, False, None
            self._run_guarded(lambda writer: writer.write_checkpoint(self._epoch))

    def _take_pending(self) -> None:
        self._repeats = 0 if self._pending else self._repeats + 1
        if self._pending:
            self._local_ids = np.concatenate(self._pending)
            self._first_step_batches = self._first_step_batches or len(self._pending)
        elif not self._open_epochs or self._repeats > MAX_STEPS_PER_BATCH:  # else the last batch is being reused
            if self._local_ids is not None and self._writer:
                if self._open_epochs:
                    self._writer.invalid_reason = UNTRACKED_STEPS_REASON
                elif (self._first_step_batches or 0) > 1:
                    self._writer.invalid_reason = PREFETCHED_REASON
            self._local_ids = None

    def _before_step(self, *_: Any) -> None:
        self._hook_depth += 1  # a subclass that calls super().step() fires the hooks twice
        if self._hook_depth > 1:
            return
        self._take_pending()
        if any(getattr(getattr(layer, "_join_config", None), "enable", False) for layer in self._get_wrappers()):
            self._stop("under `Join`, a process that has run out of data takes no steps")
            return
        ids_by_rank = self._distributed.all_gather_object(self._local_ids)
        if self._writer is not None:
            known_ids = [ids for ids in ids_by_rank if ids is not None]
            self._step_ids = (
                np.unique(np.concatenate(known_ids)).tolist() if len(known_ids) == len(ids_by_rank) else None
            )
            self._run_guarded(self._copy_weights)

    def _get_wrappers(self) -> list[Any]:
        return [self._wrapper, self._wrapper._modules.get("_orig_mod")] if self._distributed.world_size > 1 else []

    def _copy_weights(self, writer: LedgerWriter) -> None:
        self._drift.before_step()
        self._units, self._weights_before = self._watch.get_units(self._step_ids), {}
        if self._units != frozenset():
            weights = self._get_optimized_weights()
            dtypes = {name: torch.promote_types(weight.dtype, torch.float32) for name, weight in weights.items()}
            sizes = {name: weight.numel() * dtypes[name].itemsize for name, weight in weights.items()}
            if writer.has_capacity_for(self._units, estimate_file_bytes(sizes)):
                self._weights_before = {name: weight.to(dtypes[name], copy=True) for name, weight in weights.items()}

    def _after_step(self, *_: Any) -> None:
        self._hook_depth -= 1
        if self._hook_depth <= 0:
            self._run_guarded(self._commit)
            self._pending, self._weights_before = [], {}

    def _commit(self, writer: LedgerWriter) -> None:
        sum_index = NO_SUM
        if self._weights_before:
            weights = self._get_optimized_weights()
            delta = {name: torch.sub(weights[name], old, out=old) for name, old in self._weights_before.items()}
            sum_index = writer.add_delta(self._units, delta)
        self._drift.after_step()
        self._untracked_steps += self._step_ids is None
        if self._step_ids and self._step_ids[0] == MISSING_ID:  # the ids are sorted, and this is the minimum
            writer.warn_once("ids", f"A record in step {writer.step_count + 1:,} has no id, so it cannot be logged.")
        learning_rates = self._get_learning_rates()[: self.group_count]
        writer.add_step(Step(writer.step_count, max(0, self._epoch), learning_rates, self._step_ids, sum_index))

    def _on_save(self, *_: Any) -> None:
        if self._hook_depth <= 0:
            shares_sums = not self._watch.watches_all
            self._run_guarded(lambda writer: self._check_drift(writer).save_resume_point(shares_sums=shares_sums))

    def _finish(self, status: RunStatus) -> None:
        # After Ctrl-C between two steps, the ledger is still consistent with the model.
        if self._hook_depth <= 0:
            self._run_guarded(lambda writer: self._check_drift(writer).finish(self._epoch + 1, status))
        self._writer = None

    @contextmanager
    def attach_hooks(self, writer: LedgerWriter | None, epochs: int) -> Iterator[None]:
        """Record inside this block, after `epochs` earlier epochs. Only rank 0 has a `writer`."""
        self._writer, self._epoch, optimizer = writer, epochs - 1, self._optimizer
        uncompiled: Callable[[Any], Any] = torch.compiler.disable  # a compiled step would trace its hooks
        self._run_guarded(LedgerWriter.record_weights_digest)
        self._run_guarded(lambda writer: writer.write_checkpoint(epochs))
        try:
            with (
                optimizer.register_step_pre_hook(uncompiled(self._before_step)),
                optimizer.register_step_post_hook(uncompiled(self._after_step)),
                optimizer.register_state_dict_pre_hook(self._on_save),
            ):
                yield
        except BaseException:
            self._finish(RunStatus.INTERRUPTED)
            raise
        is_distributed = self._distributed.world_size > 1 and torch.distributed.is_initialized()
        context = self._distributed if is_distributed else SINGLE_PROCESS
        if len(set(context.all_gather_object(sample_weights(self.model)))) > 1 and writer:
            writer.invalid_reason = RANKS_DIVERGED_REASON
        self._finish(RunStatus.FINISHED)
        context.all_gather_object(None)  # a barrier, so that every rank can open the finished ledger
        if writer and writer.invalid_reason == PREFETCHED_REASON:
            warn_user(f"{PREFETCHED_REASON} amnesiac will reject it. Do not wrap run.loader in a prefetcher.")
        elif self._untracked_steps:
            warn_user(
                f"{self._untracked_steps:,} optimizer steps had no batch from run.loader, so they count as "
                "containing every record. Draw all batches from run.loader, not from the original loader."
            )
