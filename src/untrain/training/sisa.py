"""SISA (Bourtoule et al., 2021): a voting ensemble with one model for each shard, trained on cumulative slices.

A hash of a record's inputs determines its shard, slice and order, so that removing one record moves no other. A
checkpoint's file name is a hash of all records that it was trained on. Unlearning is therefore the same operation as
training: each shard resumes from the last planned checkpoint that exists.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices, Records
from untrain.errors import InputError
from untrain.models.classifier import Classifier, copy_module
from untrain.models.weights import StateDict, get_tensor_state, load_weights, save_weights
from untrain.training.user_fit import FitRunner, call_fit
from untrain.training.workers import create_training_executor, divide_threads, should_use_processes
from untrain.utils.progress import track_progress
from untrain.utils.seeding import derive_seed

SHARDS_FORMAT = "untrain.shards/1"
MANIFEST_FILE = "shards.json"


@dataclass(frozen=True)
class ShardLayout:
    """`classes`, `probabilities` and `scores_at` describe a member's output. `threads` affects rounding."""

    shards: int
    slices: int
    seed: int
    threads: int
    classes: int
    probabilities: bool
    scores_at: int


@dataclass(frozen=True)
class ShardManifest:
    format: str
    layout: ShardLayout
    members: list[str]  # the final checkpoint of each shard in the first training


@dataclass(frozen=True)
class ShardCheckpoint:
    slice_index: int
    indices: RecordIndices  # of this slice and all earlier ones
    path: Path


ShardJob = tuple[int, Path | None, ShardCheckpoint]  # the shard, the checkpoint to resume from, and the one to write


def build_member(build: Callable[[int], nn.Module], seed: int, shard: int) -> nn.Module:
    return copy_module(call_fit(lambda _, seed: build(seed), None, derive_seed(seed, 7, shard), "`build`")[0])


@dataclass(frozen=True)
class ShardTrainer:
    build: Callable[[int], nn.Module]
    update: Callable[[nn.Module, Any, int], Any]
    directory: Path
    layout: ShardLayout

    def plan_checkpoints(self, records: Records, indices: RecordIndices) -> list[list[ShardCheckpoint]]:
        """Return each shard's checkpoints for a training on `indices`."""
        layout, salt = self.layout, f"{self.layout.seed}:".encode()
        keys = [records.fingerprints[index] + f"{records.labels[index]}:".encode() for index in indices]
        hashes = np.array([int.from_bytes(hashlib.sha256(salt + key[:32]).digest()[:7]) for key in keys])
        order = np.lexsort((records.labels[indices], hashes))
        shards, slices = hashes[order] % layout.shards, hashes[order] // layout.shards % layout.slices
        plan = []
        for shard in range(layout.shards):
            hasher, checkpoints, is_in_shard = hashlib.sha256(salt), list[ShardCheckpoint](), shards == shard
            for slice_index in np.unique(slices[is_in_shard]).tolist():
                hasher.update(b"".join(keys[index] for index in order[is_in_shard & (slices == slice_index)]))
                trained_indices = indices[order[is_in_shard & (slices <= slice_index)]]
                path = self.directory / f"{shard}-{slice_index}-{hasher.hexdigest()[:32]}.safetensors"
                checkpoints.append(ShardCheckpoint(slice_index, trained_indices, path))
            if not checkpoints:
                raise InputError(
                    f"With {len(indices):,} records, one of the {layout.shards} shards is empty, and its model would "
                    "be untrained. Train with fewer shards."
                )
            plan.append(checkpoints)
        return plan

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoints of every plan so far, without any other file in the directory."""
        return sorted(self.directory.glob(f"[0-9]*-[0-9]*-{'[0-9a-f]' * 32}.safetensors"))

    def load_member(self, shard: int, path: Path | None) -> nn.Module:
        module = build_member(self.build, self.layout.seed, shard)
        return module if path is None else load_weights(module, path)

    def _train_slice(
        self, records: Records, shard: int, initial_state: StateDict | None, slice_index: int, indices: RecordIndices
    ) -> StateDict:
        def update(dataset: Any, seed: int) -> nn.Module:
            module = self.load_member(shard, None).train()
            if initial_state is not None:
                module.load_state_dict(initial_state)
            returned = self.update(module, dataset, seed)
            return returned if isinstance(returned, nn.Module) else module

        template = Classifier(self.load_member(shard, None), self.layout.classes)
        runner = FitRunner(update, template, records, (), original_digest=None, name="`update`")
        return get_tensor_state(runner(indices, derive_seed(self.layout.seed, 8, shard, slice_index)).module)

    def _train_slices(self, records: Records, jobs: list[ShardJob]) -> Iterator[tuple[ShardCheckpoint, StateDict]]:
        """Train one slice of all shards at a time. The caller must write each checkpoint before it takes the next."""
        template, threads = self.load_member(0, None), self.layout.threads
        is_parallel = should_use_processes(template, len(records))
        workers = min(divide_threads(threads), self.layout.shards) if is_parallel else 1
        task, user_code = partial(self._train_slice, records), (self.build, self.update)
        executor = create_training_executor(task, user_code, records, template, workers, threads)
        for slice_index in range(self.layout.slices):
            slice_jobs = [job for job in jobs if job[2].slice_index == slice_index]
            inputs = [
                (shard, source and get_tensor_state(self.load_member(shard, source)), slice_index, target.indices)
                for shard, source, target in slice_jobs
            ]
            yield from zip((target for _, _, target in slice_jobs), executor.map(inputs), strict=True)

    def train_ensemble(self, records: Records, plan: list[list[ShardCheckpoint]]) -> tuple["Ensemble", int]:
        """Train the missing checkpoints of `plan`. Return the ensemble, and the number of slices trained."""
        jobs: list[ShardJob] = []
        for shard, targets in enumerate(plan):
            start = max((index + 1 for index, target in enumerate(targets) if target.path.exists()), default=0)
            sources = [None, *(target.path for target in targets)]
            jobs += [(shard, sources[index], targets[index]) for index in range(start, len(targets))]
        for checkpoint, state in track_progress(self._train_slices(records, jobs), "Training the shards", len(jobs)):
            save_weights(state, checkpoint.path)
        members = [self.load_member(shard, targets[-1].path) for shard, targets in enumerate(plan)]
        return Ensemble(self, members), len(jobs)


class Ensemble(nn.Module):
    """A SISA ensemble, which returns log-probabilities. Classes rank by votes, and then by mean probability.

    Attributes:
        members: One model for each shard.
        shard_trainer: The user's `build` and `update`, and the checkpoint directory, which `forget` uses.
    """

    def __init__(self, shard_trainer: ShardTrainer, members: list[nn.Module]) -> None:
        super().__init__()
        self.shard_trainer, self.members = shard_trainer, nn.ModuleList(members)
        self.eval()

    @property
    def _orig_mod(self) -> nn.Module:
        """As in a compiled model: the module whose `forward` signature names the inputs."""
        return self.members[0]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        layout = self.shard_trainer.layout
        members = (
            Classifier(member, layout.classes, layout.probabilities, False, layout.scores_at) for member in self.members
        )
        # [shards, batch, classes]
        scores = torch.stack([member.logits((args, kwargs)).log_softmax(1) for member in members])
        votes = nn.functional.one_hot(scores.argmax(2), layout.classes).sum(0)
        log_mean_probabilities = scores.logsumexp(0) - np.log(len(scores))
        return torch.logaddexp(votes.log(), log_mean_probabilities).log_softmax(1)
