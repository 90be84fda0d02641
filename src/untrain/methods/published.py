"""Published methods that use the forget set's gradients, with their authors' losses and the shared optimizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from untrain.data.dataset import Batch
from untrain.methods.base import Job, Outcome, validate_fractions, validate_positive
from untrain.methods.baselines import create_random_label_loss
from untrain.methods.gradients import compute_mean_gradient
from untrain.methods.repair import (
    compute_affordable_steps,
    compute_training_budget,
    rebalance_if_needed,
    train_within_budget,
)
from untrain.models.classifier import Classifier, Criterion
from untrain.training.classifier import FORWARD_COST
from untrain.utils.devices import move_to_device


def _compute_budget(job: Job, epochs: float, step_cost: float = 1.0) -> float:
    """Return the remaining budget in records, or without a budget the cost of `epochs` over the retain set."""
    return epochs * step_cost * len(job.retained) if job.budget is None else compute_training_budget(job)


@dataclass(frozen=True)
class NegGradPlus:
    """NegGrad+ (Kurmanji et al., NeurIPS 2023): minimize alpha · CE(retain set) − (1 − alpha) · CE(forget set).

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
        alpha: The weight of the retain term, above 0 and at most 1.
        epochs: The number of epochs over the retain set, unless there is a `budget`.
    """

    rate: float = 0.01
    alpha: float = 0.95
    epochs: float = 10

    name: ClassVar[str] = "neggrad+"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate, epochs=self.epochs)
        validate_fractions(self, alpha=self.alpha)

    def loss(self, logits: Tensor, labels: Tensor, forgotten: Tensor, criterion: Criterion = cross_entropy) -> Tensor:
        """Return the loss of a batch, in which the mask `forgotten` marks the forget set."""
        # Indexing with a mask on a GPU would wait for the number of its rows.
        retain_rows, forget_rows = (
            move_to_device(mask.nonzero()[:, 0], logits.device) for mask in (~forgotten, forgotten)
        )
        retain_loss = criterion(logits[retain_rows], labels[retain_rows])
        return self.alpha * retain_loss - (1 - self.alpha) * cross_entropy(logits[forget_rows], labels[forget_rows])

    def run(self, job: Job) -> Outcome[Classifier]:
        model, trainer = job.model.trainable_copy(), job.trainer
        forget_batch_size = min(len(job.forgotten), trainer.batch_size // 4)
        cost = 1 + forget_batch_size / trainer.batch_size

        def compute_loss(model: Classifier, batch: Batch) -> Tensor:
            is_forgotten = torch.from_numpy(np.isin(batch.indices, job.forgotten))
            labels = move_to_device(batch.labels, model.device)
            return self.loss(model.logits(batch.inputs), labels, is_forgotten, trainer.objective)

        steps, norm_steps = compute_affordable_steps(job, model, _compute_budget(job, self.epochs, cost), cost)
        retain_batches = trainer.sample_batches(job.retained, steps)
        forget_batches = trainer.sample_batches(job.forgotten, steps, forget_batch_size)
        # One batch has both sets, so that BatchNorm never normalizes the forget set alone.
        batches = [np.concatenate(pair) for pair in zip(retain_batches, forget_batches, strict=True)]
        trainer.train_on_batches(model, batches, self.rate, "Forgetting", compute_loss)
        trainer.update_batch_norm(model, job.retained, norm_steps)
        rebalance_if_needed(job, model)
        return Outcome(model)


@dataclass(frozen=True)
class Scrub:
    """SCRUB (Kurmanji et al., NeurIPS 2023): distill the original on the retain set, and diverge on the forget set.

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
        pushing: The fraction of the epochs that start by maximizing the KL divergence on the forget set.
        temperature: The softmax temperature of the KL divergence.
        epochs: The number of epochs over the retain set, unless there is a `budget`.
    """

    rate: float = 0.01
    pushing: float = 2 / 3
    temperature: float = 4.0
    epochs: float = 3

    name: ClassVar[str] = "scrub"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate, temperature=self.temperature, epochs=self.epochs)
        validate_fractions(self, pushing=self.pushing)

    def loss(
        self, logits: Tensor, original: Tensor, labels: Tensor, *, forgotten: bool, criterion: Criterion = cross_entropy
    ) -> Tensor:
        """Return the loss of a batch, given the `original` model's logits and whether it is from the forget set."""
        student, teacher = ((scores / self.temperature).log_softmax(1) for scores in (logits, original))
        divergence = self.temperature**2 * kl_div(student, teacher, reduction="batchmean", log_target=True)
        return -divergence if forgotten else 0.99 * criterion(logits, labels) + 0.001 * divergence

    def _iterate_batches(self, job: Job, steps: int) -> Iterator[np.ndarray]:
        epochs = max(3, round(steps * job.trainer.batch_size / len(job.retained)))
        forget_batch_size = int(np.clip(len(job.forgotten), 2, job.trainer.batch_size))
        max_forget_steps = min(math.ceil(len(job.forgotten) / forget_batch_size), math.ceil(steps / epochs / 2))
        for epoch, epoch_steps in enumerate(map(len, np.array_split(np.arange(steps), epochs))):
            forget_steps = min(max_forget_steps, epoch_steps) if epoch < self.pushing * epochs - 1e-9 else 0
            yield from job.trainer.sample_batches(job.forgotten, forget_steps, forget_batch_size)
            yield from job.trainer.sample_batches(job.retained, epoch_steps - forget_steps)

    def run(self, job: Job) -> Outcome[Classifier]:
        model, trainer, cost = job.model.trainable_copy(), job.trainer, 1 + FORWARD_COST

        def compute_loss(model: Classifier, batch: Batch) -> Tensor:
            with torch.no_grad():
                original_logits = job.model.logits(batch.inputs)
            trainer.spent += FORWARD_COST * len(batch.indices)
            is_forgotten = bool(batch.indices[0] in job.forgotten)
            logits, labels = model.logits(batch.inputs), move_to_device(batch.labels, model.device)
            return self.loss(logits, original_logits, labels, forgotten=is_forgotten, criterion=trainer.objective)

        steps, norm_steps = compute_affordable_steps(job, model, _compute_budget(job, self.epochs, cost), cost)
        batches = list(self._iterate_batches(job, steps))
        with job.model.use_fastest_precision():
            trainer.train_on_batches(model, batches, self.rate, "Forgetting", compute_loss)
        trainer.update_batch_norm(model, job.retained, norm_steps)
        rebalance_if_needed(job, model)
        return Outcome(model)


@dataclass(frozen=True)
class SalUn:
    """Saliency unlearning (Fan et al., ICLR 2024): random labeling that trains only the salient weights.

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
        share: The fraction of weights that are salient: those with the largest gradient on the forget set.
        epochs: The number of epochs over the retain set, unless there is a `budget`.
    """

    rate: float = 0.05
    share: float = 0.5
    epochs: float = 10

    name: ClassVar[str] = "salun"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate, epochs=self.epochs)
        validate_fractions(self, share=self.share)

    def run(self, job: Job) -> Outcome[Classifier]:
        model = job.model.trainable_copy()
        gradients = compute_mean_gradient(job, model, job.forgotten, budget_fraction=0.25)
        magnitudes = torch.cat([gradient.abs().flatten() for gradient in gradients.values()])
        threshold = magnitudes.kthvalue(max(1, round((1 - self.share) * len(magnitudes)))).values
        # The shared optimizer has no weight decay, so a weight whose gradient is always 0 does not change.
        for name, weight in model.trainable().items():
            mask = (gradients[name].abs() > threshold).to(weight.dtype)
            weight.register_hook(lambda gradient, mask=mask: gradient * mask)  # keeps a sparse layout
        indices, allowance = np.concatenate([job.retained, job.forgotten]), _compute_budget(job, self.epochs)
        loss = create_random_label_loss(job, resample_labels=True)
        train_within_budget(job, model, self.rate, allowance, indices, loss)
        rebalance_if_needed(job, model)
        return Outcome(model)


@dataclass(frozen=True)
class SSD:
    """Selective synaptic dampening (Foster et al., AAAI 2024): shrink the weights that are specific to the forget set.

    Attributes:
        alpha: A weight is selected if its mean squared gradient on the forget set is this many times that on all data.
        dampening: A selected weight is multiplied by this value divided by that ratio, or by 1 if that is less.
    """

    alpha: float = 10.0
    dampening: float = 1.0

    name: ClassVar[str] = "ssd"
    needs: ClassVar[tuple[str, ...]] = ()
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, alpha=self.alpha, dampening=self.dampening)

    def run(self, job: Job) -> Outcome[Classifier]:
        model, dampened_count = job.model.trainable_copy(), 0
        forget_fisher = compute_mean_gradient(job, model, job.forgotten, 0.4, power=2)
        fisher = compute_mean_gradient(job, model, np.concatenate([job.retained, job.forgotten]), 0.9, power=2)
        with torch.no_grad():
            for name, weight in model.trainable().items():
                mask = forget_fisher[name] > self.alpha * fisher[name]
                weight.mul_(torch.where(mask, (self.dampening * fisher[name] / forget_fisher[name]).clamp_max(1), 1))
                dampened_count += int(mask.sum())
        if norm_steps := job.trainer.count_batch_norm_steps(model, job.allowance):
            job.trainer.update_batch_norm(model, job.retained, norm_steps)
        return Outcome(model, {"weights_dampened": dampened_count})
