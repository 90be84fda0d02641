"""Data-parallel execution of one request (SPMD), with errors propagated to all ranks.

An all-gather of Python objects over gloo precedes every tensor collective. A rank that fails sends its error in the
next all-gather, so every other rank receives it instead of blocking in a collective.
"""

import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from untrain.errors import InputError, UntrainError, UntrainWarning, validate_llm_extra
from untrain.parallel import launcher
from untrain.parallel.launcher import LostContactError
from untrain.utils.progress import track_progress

RENDEZVOUS_TIMEOUT, COLLECTIVE_TIMEOUT, ERROR_TIMEOUT = timedelta(minutes=10), timedelta(days=7), timedelta(minutes=1)


@dataclass(frozen=True)
class _Failure:
    message: str


def _format_error(error: BaseException) -> str:
    return str(error) if isinstance(error, UntrainError) else repr(error)


@dataclass(eq=False)
class DistributedContext:
    """The ranks that share a request. `store` is a key-value store that outlives the gloo `group`."""

    rank: int = 0
    world_size: int = 1
    uses_fsdp: bool = False
    group: Any = None
    store: Any = None
    is_aborted: bool = False  # an error was already propagated, or cannot be
    save_counts: Counter[str] = field(default_factory=Counter)  # by directory: rank 0 may save some on its own

    def _exchange(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            self.is_aborted = True
            raise LostContactError(
                f"Process {self.rank} lost contact with the others, so no model was kept. One of them may have been "
                "killed, for example when out of memory: see its output."
            ) from error
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return each rank's `value`, which must contain no GPU tensor. Raise UntrainError if a rank has failed."""
        if self.world_size == 1:
            return [value]
        values = self._exchange(value)
        for rank, item in enumerate(values):
            if isinstance(item, _Failure):
                self.is_aborted = True
                raise UntrainError(f"Process {rank} of {self.world_size} failed, so all have stopped: {item.message}")
        return values

    def propagate_error(self, error: Exception) -> None:
        self.group.set_timeout(ERROR_TIMEOUT)
        try:
            self._exchange(_Failure(_format_error(error)))
        except LostContactError:
            raise LostContactError(f"Process {self.rank} failed: {_format_error(error)}") from error
        self.is_aborted = True

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value`. Devices may round differently, so any value that affects control flow needs this."""
        return self.all_gather_object(None if self.rank else value)[0]  # type: ignore[return-value]

    def map_across_ranks[T, U](self, task: Callable[[T], U], items: Sequence[T], title: str | None = None) -> list[U]:
        """Apply `task` to each item on one rank, and return all results in order on every rank."""
        local_items = items[self.rank :: self.world_size]
        tracked_items = track_progress(local_items, title, len(local_items)) if title else local_items
        results = self.all_gather_object([task(item) for item in tracked_items])
        return [results[index % self.world_size][index // self.world_size] for index in range(len(items))]

    def validate_same_on_all_ranks(self, values: dict[str, object]) -> None:
        """Raise InputError if one of `values` differs between ranks. Its key completes the error message."""
        gathered = self.all_gather_object(values)
        for message, value in gathered[0].items():
            if ranks := [rank for rank in range(1, self.world_size) if gathered[rank].get(message) != value]:
                raise InputError(f"Processes 0 and {ranks[0]} {message}")

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size == 1:
            return
        self.all_gather_object(None)
        for tensor in tensors:
            dist.broadcast(dense := tensor.detach().contiguous(), 0)
            tensor.copy_(dense)

    def all_reduce_gradients(self, weights: Collection[Tensor]) -> None:
        """Sum the gradients over the ranks. A weight that no rank used keeps `grad` None, as in a single process."""
        if self.world_size == 1:
            return
        used = zip(*self.all_gather_object([weight.grad is not None for weight in weights]), strict=True)
        summed = [weight for weight, flags in zip(weights, used, strict=True) if any(flags)]
        for weight in summed:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
        self.all_gather_object(None)
        gradients: list[Any] = [weight.grad for weight in summed]
        handles: list[Any] = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
        for handle in handles:
            handle.wait()

    def save_on_rank_zero(self, directory: str, save: Callable[[], object]) -> None:
        """Call `save` on rank 0 while the other ranks wait. Rank 0 never waits, so it may be the only caller."""
        if self.world_size == 1:
            save()
            return
        self.save_counts[directory] += 1
        start_key, result_key = (f"{event}/{self.save_counts[directory]}/{directory}" for event in ("begun", "outcome"))
        if self.rank == 0:
            self.store.set(start_key, "")
            try:
                save()
            except Exception as error:
                self.store.set(result_key, _format_error(error))
                raise
            self.store.set(result_key, "")
            return
        try:
            self.store.wait([start_key], RENDEZVOUS_TIMEOUT)
            self.store.wait([result_key], COLLECTIVE_TIMEOUT)
            message = self.store.get(result_key).decode()
        except RuntimeError as error:
            raise LostContactError(
                f"Only process 0 saves, and it did not save {directory}. Call `save` there too, with the same path."
            ) from error
        if message:
            raise UntrainError(f"Process 0 could not save: {message}")


SINGLE_PROCESS = DistributedContext()
_current_context: ContextVar[DistributedContext] = ContextVar("distributed_context", default=SINGLE_PROCESS)
_rendezvous_counter = count()


def get_distributed_context() -> DistributedContext:
    return _current_context.get()


def get_process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else launcher.get_world_size()


def create_training_context() -> DistributedContext:
    """Return a context for the caller's ranks, with a new gloo group that cannot interfere with their collectives."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return SINGLE_PROCESS
    return DistributedContext(dist.get_rank(), dist.get_world_size(), group=dist.new_group(backend="gloo"))


def _join_process_group(stack: ExitStack) -> DistributedContext:
    """Use the caller's default process group, or create one that is destroyed when `stack` closes."""
    try:
        if not dist.is_initialized():
            store, rank, world_size = next(rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))
            # The launcher's store still has the addresses of earlier groups, under the keys that a new group uses.
            store = PrefixStore(f"untrain/{next(_rendezvous_counter)}", store)
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=RENDEZVOUS_TIMEOUT)
            stack.callback(dist.destroy_process_group)
        group: Any = dist.new_group(backend="gloo", timeout=RENDEZVOUS_TIMEOUT)
    except RuntimeError as error:
        raise LostContactError(
            f"The rendezvous of the {get_process_count()} processes failed ({str(error).splitlines()[0]}). They share "
            "the work, so call untrain on every one of them, not only on the main process."
        ) from error
    stack.callback(dist.destroy_process_group, group)
    group.set_timeout(COLLECTIVE_TIMEOUT)
    context = DistributedContext(dist.get_rank(), dist.get_world_size(), launcher.is_fsdp_requested(), group)
    stack.callback(setattr, context, "group", None)
    context.store = PrefixStore(context.broadcast_object(uuid.uuid4().hex), group.get_group_store())
    return context


@contextmanager
def distributed_context() -> Iterator[DistributedContext]:
    """Make all launched processes the current context. An error on one rank is raised on all of them."""
    if get_distributed_context() is not SINGLE_PROCESS or get_process_count() == 1:
        yield get_distributed_context()
        get_distributed_context().all_gather_object(None)
        return
    validate_llm_extra()
    from accelerate.utils import patch_environment  # type: ignore[import-untyped]

    with ExitStack() as stack:
        context = _join_process_group(stack)
        stack.callback(_current_context.reset, _current_context.set(context))
        # With this flag, transformers skips device placement and initialization on all but the first local rank.
        stack.enter_context(patch_environment(fsdp_cpu_ram_efficient_loading="false"))
        if context.rank:
            stack.enter_context(warnings.catch_warnings(action="ignore", category=UntrainWarning))
        try:
            launcher.validate_launch_config()
            yield context
            context.all_gather_object(None)
        except Exception as error:
            if not context.is_aborted:
                context.propagate_error(error)
            raise
