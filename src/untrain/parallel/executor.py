"""An ordered parallel map that runs in this process, in local workers, or on a Ray cluster."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import Any

from joblib import Parallel, delayed

from untrain.errors import UntrainError, warn_user
from untrain.parallel.ray import RayCluster, get_current_cluster
from untrain.parallel.serialization import Payload, TaskFunction, deserialize_task, serialize_task

TaskInputs = Sequence[tuple[Any, ...]]
TaskResults = Generator[Any, None, None]

MAX_LOCAL_PAYLOAD_BYTES = 1 << 30  # each local worker has a copy of the payload


def _run_serialized_task(payload: Payload, arguments: tuple[Any, ...]) -> Any:
    return deserialize_task(payload)(*arguments)


@dataclass
class Executor:
    """Applies a task to many inputs, and yields each result exactly once, in order.

    Attributes:
        task: Serialized once, so it should contain the large data. It may be retried, and must write no file.
        workers: The number of local processes if there is no cluster. With 1, tasks run in this process.
        threads, gpu: The resources that each task reserves on a cluster node.
        fingerprint_fn: A worker raises an error unless this returns the same value there as in the driver.
    """

    task: TaskFunction
    workers: int = 1
    threads: int = 1
    gpu: bool = False
    fingerprint_fn: Callable[[], object] | None = None
    cluster: RayCluster | None = field(default_factory=get_current_cluster)

    @property
    def concurrency(self) -> int:
        return max(1, self.cluster.cpu_count // self.threads) if self.cluster else self.workers

    def map(self, inputs: TaskInputs) -> TaskResults:
        if self.cluster and inputs:
            yield from self.cluster.map(self._payload_ref, inputs, self.threads, gpu=self.gpu)
        elif self.workers > 1 and len(inputs) > 1:
            yield from self._map_with_fallback(inputs)
        else:
            yield from starmap(self.task, inputs)

    @cached_property
    def _payload(self) -> Payload:
        try:
            return serialize_task(self.task, self.fingerprint_fn)
        except Exception as error:
            raise UntrainError(
                f"The task cannot be sent to a worker ({error}). Keep open files, locks and connections out of your "
                "functions, dataset and model, and out of the globals that they use."
            ) from error

    @cached_property
    def _payload_ref(self) -> Any:
        assert self.cluster
        reference = self.cluster.put_payload(self._payload)
        del self._payload
        return reference

    def _map_in_processes(self, inputs: TaskInputs) -> Iterator[Any]:
        if len(self._payload) > MAX_LOCAL_PAYLOAD_BYTES:
            raise UntrainError(f"Each worker would need {len(self._payload) / 2**30:.1f} GiB.")
        calls = (delayed(_run_serialized_task)(self._payload, arguments) for arguments in inputs)
        results = Parallel(self.workers, return_as="generator")(calls)  # joblib divides the cores among the workers
        try:
            for result in results:  # noqa: UP028 (`yield from` would close it, with joblib's warning)
                yield result
        finally:
            with warnings.catch_warnings(action="ignore"):  # about cancelled tasks, if the caller stops early
                results.close()

    def _map_with_fallback(self, inputs: TaskInputs) -> TaskResults:
        """After any failure, run the remaining tasks in this process, where an error in the task itself recurs."""
        completed_count = 0
        try:
            for result in self._map_in_processes(inputs):
                completed_count += 1
                yield result
            return
        except Exception as error:
            self.workers, reason = 1, str(error) if isinstance(error, UntrainError) else type(error).__name__
        for index, result in enumerate(starmap(self.task, inputs[completed_count:])):
            if index == 0:
                warn_user(f"The remaining tasks run in one process, since the workers failed: {reason}")
            yield result
