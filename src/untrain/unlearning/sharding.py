"""`untrain.train_shards` and `untrain.load_shards`: SISA ensembles, which unlearn exactly by retraining one shard."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from untrain.data.dataset import Records
from untrain.data.schema import Schema
from untrain.errors import validate_integer
from untrain.models.classifier import get_forward_method
from untrain.models.classifier_inspection import inspect_model
from untrain.models.weights import load_weights
from untrain.tasks.model_format import resolve_weights_file
from untrain.training.sisa import (
    MANIFEST_FILE,
    SHARDS_FORMAT,
    Ensemble,
    ShardLayout,
    ShardManifest,
    ShardTrainer,
    build_member,
)
from untrain.training.workers import MAX_WORKERS, divide_threads, should_use_processes
from untrain.utils.io import StrPath, atomic_directory, read_json, write_json
from untrain.utils.seeding import use_seed

BuildFunction = Callable[[int], nn.Module]
UpdateFunction = Callable[[Any, Any, int], Any]


def train_shards(
    build: BuildFunction,
    update: UpdateFunction,
    train: Any,
    path: StrPath,
    *,
    shards: int = 5,
    slices: int = 4,
    seed: int = 0,
    schema: Schema | None = None,
    threads: int | None = None,
) -> Ensemble:
    """Train a SISA ensemble, from which `untrain.forget` removes records exactly.

    Args:
        build: build(seed) -> a new model that has seen none of the records.
        update: update(model, dataset, seed) trains the model further, in place, on that dataset alone.
        train: The training data: a map-style dataset of (x, y) or of dicts.
        path: A new directory for the checkpoints: one for each slice of each shard.
        shards: The number of disjoint shards, each with its own member model.
        slices: The number of slices in each shard. A request retrains from the first slice that it affects.
        seed: The seed of the partition and of each `build` and `update` call.
        schema: The label and input columns, where the defaults do not fit.
        threads: The torch threads of each `update`, now and in every later request, wherever it runs. By default
            all of them, or a fraction if the model is large enough for shards to train in parallel.

    Returns:
        The ensemble, which is a torch module.

    Raises:
        InputError: An argument is invalid, or `path` is in use.
    """
    for name, value, minimum in (("shards", shards, 1), ("slices", slices, 1), ("seed", seed, 0)):
        validate_integer(name, value, minimum)
    if threads is not None:
        validate_integer("threads", threads, 1)
    with use_seed(seed), atomic_directory(path, private=True) as staging:
        module = build_member(build, seed, 0)
        records = Records(train, "training data", schema or Schema(), get_forward_method(module))
        member = inspect_model(module, records, "model from `build`")
        worker_count = min(shards, MAX_WORKERS) if should_use_processes(module, len(records)) else 1
        # An untrained model's single logit can pass for a probability, so a trained member is inspected again.
        layout = ShardLayout(
            shards=int(shards),
            slices=int(slices),
            seed=int(seed),
            threads=int(threads or divide_threads(worker_count)),
            classes=member.class_count,
            probabilities=member.outputs_probabilities,
            scores_at=member.output_index,
        )
        trainer = ShardTrainer(build, update, staging, layout)
        plan = trainer.plan_checkpoints(records, np.arange(len(records)))
        ensemble, _ = trainer.train_ensemble(records, plan)
        member = inspect_model(ensemble.members[0], records, "model from `build`")
        layout = replace(
            layout,
            classes=member.class_count,
            probabilities=member.outputs_probabilities,
            scores_at=member.output_index,
        )
        write_json(
            staging / MANIFEST_FILE, ShardManifest(SHARDS_FORMAT, layout, [stages[-1].path.name for stages in plan])
        )
    return load_shards(build, update, path)


def load_shards(
    build: BuildFunction, update: UpdateFunction, path: StrPath, *, weights: StrPath | None = None
) -> Ensemble:
    """Load a SISA ensemble that `train_shards` wrote.

    Args:
        build: The function that was given to `train_shards`.
        update: The function that was given to `train_shards`.
        path: The directory of the checkpoints.
        weights: The result directory or weights file of a later request. By default the first trained weights.

    Returns:
        The ensemble, which is a torch module.

    Raises:
        InputError: The manifest or the weights cannot be read.
    """
    directory = Path(path).expanduser().resolve()
    manifest = read_json(directory / MANIFEST_FILE, ShardManifest, SHARDS_FORMAT)
    trainer = ShardTrainer(build, update, directory, manifest.layout)
    files = [None if weights else directory / Path(name).name for name in manifest.members]
    ensemble = Ensemble(trainer, [trainer.load_member(shard, file) for shard, file in enumerate(files)])
    if weights:
        load_weights(ensemble, resolve_weights_file(weights))
    return ensemble
