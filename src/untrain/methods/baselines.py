"""Exact retraining, and the baselines of Graves, Nagisetty and Ganesh, "Amnesiac Machine Learning" (2021)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from untrain.data.dataset import Batch
from untrain.errors import InputError
from untrain.methods.base import Job, Outcome, validate_positive
from untrain.methods.repair import repair_model
from untrain.methods.retraining import restart_classifier, retrain_classifier
from untrain.models.classifier import Classifier
from untrain.results.receipt import STALE_SHARD_DESCRIPTION
from untrain.results.unlearning import ResidualArtifact
from untrain.training.classifier import Loss
from untrain.training.retraining.base import Retraining
from untrain.training.sisa import Ensemble

if TYPE_CHECKING:
    from untrain.methods.causal_lm.base import CausalLMJob


@dataclass(frozen=True)
class Retrain:
    """Exact unlearning: train on the retain set alone, with the user's `fit`, or else with the built-in training.

    Attributes:
        recipe: The settings of the built-in training, as in a receipt's `recipe.settings`. Selected by default.
    """

    recipe: Mapping[str, Any] | None = None

    name: ClassVar[str] = "retrain"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = True

    def run(self, job: "Job | CausalLMJob") -> Outcome[Any]:
        if job.fit is not None:
            if self.recipe is not None:
                raise InputError("`recipe` is for the built-in training, and `fit` would ignore it. Omit one of them.")
            model = job.fit(job.retained if isinstance(job, Job) else job.retain_indices, job.seed)
            return Outcome(model, retraining=Retraining("fit"))
        if isinstance(job, Job):
            return retrain_classifier(job, self.recipe)
        from untrain.methods.causal_lm.retraining import retrain_causal_lm  # it needs the llm extra

        return retrain_causal_lm(job, self.recipe)


@dataclass(frozen=True)
class Finetune:
    """Fine-tune on the retain set.

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
    """

    rate: float = 0.05

    name: ClassVar[str] = "finetune"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate)

    def run(self, job: Job) -> Outcome[Classifier]:
        model = job.model.trainable_copy()
        repair_model(job, model, self.rate)
        return Outcome(model)


@dataclass(frozen=True)
class Restart:
    """Train as `retrain` does without `fit`, with the whole budget and the full audit: the baseline for any method.

    Attributes:
        rate: The peak learning rate of newly initialized weights, relative to their scale.
    """

    rate: float = 0.1

    name: ClassVar[str] = "restart"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False  # it also runs where frozen weights and buffers have no source

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate)

    def run(self, job: Job) -> Outcome[Classifier]:
        return Outcome(restart_classifier(job, self.rate))


def create_random_label_loss(job: Job, *, resample_labels: bool) -> Loss:
    """Return a loss with random wrong labels on the forget set: fixed, or new in each batch if `resample_labels`."""
    labels, class_count = job.trainer.records.labels, job.model.class_count
    shifts = np.zeros_like(labels)
    shifts[job.forgotten] = np.random.randint(1, class_count, len(job.forgotten))

    def compute_loss(model: Classifier, batch: Batch) -> torch.Tensor:
        batch_shifts = shifts[batch.indices]
        if resample_labels:
            batch_shifts = np.where(batch_shifts > 0, np.random.randint(1, class_count, len(batch_shifts)), 0)
        random_labels = torch.from_numpy((labels[batch.indices] + batch_shifts) % class_count)
        return job.trainer.compute_loss(model, replace(batch, labels=random_labels))

    return compute_loss


@dataclass(frozen=True)
class Relabel:
    """Random labeling: fine-tune on all records, with one random wrong label for each record of the forget set.

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
        repeats: A small forget set is repeated up to this many times, to make up 5% of an epoch.
    """

    rate: float = 0.05
    repeats: int = 5

    name: ClassVar[str] = "relabel"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate, repeats=self.repeats)

    def run(self, job: Job) -> Outcome[Classifier]:
        model = job.model.trainable_copy()
        repeats = int(np.clip(len(job.retained) // (20 * len(job.forgotten)), 1, self.repeats))
        indices = np.concatenate([job.retained, np.tile(job.forgotten, repeats)])
        repair_model(job, model, self.rate, indices, create_random_label_loss(job, resample_labels=False))
        return Outcome(model, {"repeats": repeats})


@dataclass(frozen=True)
class SISA:
    """Exact unlearning for an ensemble from `train_shards`: retrain the affected slices. It has no settings."""

    name: ClassVar[str] = "sisa"
    needs: ClassVar[tuple[str, ...]] = ("shards",)
    exact: ClassVar[bool] = True

    def run(self, job: Job) -> Outcome[Classifier]:
        assert isinstance(job.model.module, Ensemble)
        trainer, records = job.model.module.shard_trainer, job.trainer.records
        if not trainer.directory.is_dir():
            raise InputError(f"The checkpoints are no longer at {trainer.directory}. Call `load_shards` on them.")
        plan = trainer.plan_checkpoints(records, job.retained)
        ensemble, trained_count = trainer.train_ensemble(records, plan)
        current_paths = {checkpoint.path for checkpoints in plan for checkpoint in checkpoints}
        stale_paths = sorted(set(trainer.list_checkpoints()) - current_paths)
        return Outcome(
            job.model.with_module(ensemble),
            {"slices_trained": trained_count, "slices": len(current_paths)},
            holders=tuple(ResidualArtifact(STALE_SHARD_DESCRIPTION, str(path)) for path in stale_paths),
        )
