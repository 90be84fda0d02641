"""`untrain.on_ray`, and the executor's Ray backend.

joblib's Ray backend is unsuitable: its actor pool resends the task with each batch, and fails when an actor dies.
"""

import logging
import os
import pickle
import random
import re
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any
from unittest import mock

from threadpoolctl import threadpool_limits

from untrain.errors import InputError, UntrainError, warn_user
from untrain.parallel.serialization import Payload, TaskFunction, deserialize_task

QUEUED_TASKS_PER_SLOT = 2
MAX_TASK_RETRIES = 3  # after a worker or node dies
# Ray would retry a wrong address for over ten minutes. It reads some of these when it is imported.
FAIL_FAST_ENVIRONMENT = {
    "RAY_gcs_server_port_wait_time_s": "1",
    "RAY_gcs_rpc_server_connect_timeout_s": "1",
    "RAY_py_gcs_connect_timeout_s": "4",
}

_current_cluster: ContextVar["RayCluster | None"] = ContextVar("cluster", default=None)
_task_cache: dict[str, TaskFunction] = {}  # a worker's most recently deserialized task


def _wrap_task_error(error: Exception) -> UntrainError:
    if isinstance(error, UntrainError):
        return error
    return UntrainError(
        f"A task failed on the Ray cluster with {type(error).__name__}: {str(error).rstrip('.')}. Each node "
        "needs the packages of this machine, the files that your code opens, and memory for a task."
    )


def _run_task(payload_id: str, payload: Payload, threads: int, arguments: bytes) -> bytes | UntrainError:
    """Pass arguments and results as bytes, since Ray would make their arrays read-only.

    An error is returned, not raised, since Ray would log the errors of all later tasks as unhandled.
    """
    try:
        if payload_id not in _task_cache:
            _task_cache.clear()
            _task_cache[payload_id] = deserialize_task(payload)
        with threadpool_limits(threads):
            return pickle.dumps(_task_cache[payload_id](*pickle.loads(arguments)))
    except Exception as error:
        failure = _wrap_task_error(error)
        failure.add_note(traceback.format_exc())
        return failure


@dataclass
class RayCluster:
    was_used: bool = False

    @property
    def cpu_count(self) -> int:
        import ray

        return int(ray.cluster_resources().get("CPU", 0))

    def put_payload(self, payload: Payload) -> Any:
        """Put `payload` in the object store, from which each node fetches it once."""
        import ray

        return ray.put(payload)

    def _get_task_resources(self, threads: int, *, gpu: bool) -> dict[str, int]:
        """Request only what some node has, since Ray waits indefinitely for an infeasible task."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        max_cpus = max((int(node.get("CPU", 0)) for node in nodes if node.get("GPU", 0) >= gpu), default=0)
        if not max_cpus:
            raise UntrainError(
                f"No node of the Ray cluster offers {'a GPU, as this model needs' if gpu else 'a CPU'}. Start one."
            )
        return {"num_cpus": min(threads, max_cpus), "num_gpus": int(gpu)}

    def map(self, payload_ref: Any, inputs: Sequence[tuple[Any, ...]], threads: int, *, gpu: bool) -> Iterator[Any]:
        """Queue only a few tasks and never cancel one: cancelling a task that is finishing aborts the driver."""
        import ray
        from ray.exceptions import RayError

        self.was_used = True
        resources = self._get_task_resources(threads, gpu=gpu)
        task = ray.remote(_run_task).options(**resources, max_retries=MAX_TASK_RETRIES, scheduling_strategy="SPREAD")
        submissions = (task.remote(payload_ref.hex(), payload_ref, threads, pickle.dumps(args)) for args in inputs)
        pending = deque(islice(submissions, QUEUED_TASKS_PER_SLOT * self.cpu_count // resources["num_cpus"]))
        while pending:
            try:
                result = ray.get(pending.popleft())
            except RayError as error:
                raise _wrap_task_error(error) from error
            if isinstance(result, UntrainError):
                raise result
            pending.extend(islice(submissions, 1))
            yield pickle.loads(result)


def get_current_cluster() -> RayCluster | None:
    return _current_cluster.get()


@contextmanager
def _connect(address: str) -> Iterator[None]:
    if not (isinstance(address, str) and re.fullmatch(r"auto|[^/\s]+:\d+", address)):
        raise InputError(
            f"{address!r} is not a Ray cluster address. Pass HOST:PORT as `ray start --head` prints it, or auto."
        )
    if find_spec("ray") is None:
        raise UntrainError("Running on a cluster needs Ray. Install untrain with its extra: '.[ray]'.")
    with mock.patch.dict(os.environ, FAIL_FAST_ENVIRONMENT):
        import ray

    if ray.is_initialized():
        if address != "auto":
            raise InputError(
                f"Ray is already connected, so {address!r} would be ignored. Omit the address to use that cluster."
            )
        yield
        return
    state = random.getstate()  # Ray draws a port from the global generator
    try:
        with mock.patch.dict(os.environ, FAIL_FAST_ENVIRONMENT):
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        reason = str(error.__cause__ or error).strip().rpartition("\n")[2].rstrip(".")  # may be a traceback
        raise UntrainError(
            f"Cannot join the Ray cluster at {address!r}, so nothing was run. Check that it is up, and that this "
            f"machine is one of its nodes (`ray start --address HOST:PORT --num-cpus 0`). Ray reports: {reason}."
        ) from error
    finally:
        random.setstate(state)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def on_ray(address: str = "auto") -> Iterator[None]:
    """Run reference and shadow models, SISA shards, data valuation fits and leakage sampling on a Ray cluster.

    Your code, models, prompts and training data, including the forget set, are sent to its nodes.

    Args:
        address: HOST:PORT of the head node. "auto" selects the cluster of an earlier `ray.init`, or of this machine.

    Returns:
        A context manager, inside which untrain's calls use the cluster.

    Raises:
        InputError: If `address` is malformed, or is not "auto" while Ray is already connected.
        UntrainError: If Ray is not installed, or the cluster is unreachable.
    """
    cluster = RayCluster()
    with _connect(address):
        token = _current_cluster.set(cluster)
        try:
            yield
        finally:
            _current_cluster.reset(token)
    if not cluster.was_used:
        warn_user("Nothing was sent to the Ray cluster: the call had no parallel workload, or its results were cached.")
