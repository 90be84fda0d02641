"""Training in worker processes: when it is faster, and how it stays reproducible."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from untrain.data.dataset import Records
from untrain.data.fingerprints import Determinism, compute_dataset_digest
from untrain.parallel.executor import Executor
from untrain.parallel.serialization import TaskFunction
from untrain.training.fit_fingerprint import compute_code_fingerprint

MIN_MULTIPROCESS_WORK = 2e9  # weights × records; below it, starting a process takes longer than the training
MAX_WORKERS = 4


def is_on_gpu(module: nn.Module) -> bool:
    return any(weight.is_cuda for weight in module.parameters())


def should_use_processes(module: nn.Module, record_count: int) -> bool:
    weight_count = sum(map(torch.numel, module.parameters()))
    return all(weight.is_cpu for weight in module.parameters()) and weight_count * record_count >= MIN_MULTIPROCESS_WORK


def divide_threads(workers: int) -> int:
    return max(1, torch.get_num_threads() // workers)


@dataclass(frozen=True)
class FixedThreadTask:
    """Runs `task` with a fixed thread count and default dtype, since both change the rounding of its results."""

    task: TaskFunction
    thread_count: int
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def __call__(self, *arguments: Any) -> Any:
        previous_thread_count, previous_dtype = torch.get_num_threads(), torch.get_default_dtype()
        torch.set_num_threads(self.thread_count)
        torch.set_default_dtype(self.dtype)
        try:
            return self.task(*arguments)
        finally:
            torch.set_num_threads(previous_thread_count)
            torch.set_default_dtype(previous_dtype)


def _compute_worker_fingerprint(user_code: Any, records: Records) -> tuple[str | None, str]:
    """A dataset that opens files may read other rows on another machine, such as the forget set."""
    is_random = records.determinism is not Determinism.FIXED
    return compute_code_fingerprint(user_code), compute_dataset_digest(records.dataset, labels_only=is_random)


def create_training_executor(
    task: TaskFunction, user_code: Any, records: Records, template: nn.Module, workers: int, threads: int
) -> Executor:
    """Return an executor that verifies that each worker has the same `user_code` and `records`."""
    fingerprint_fn = partial(_compute_worker_fingerprint, user_code, records)
    return Executor(FixedThreadTask(task, threads), workers, threads, is_on_gpu(template), fingerprint_fn)
