"""Gradient statistics of a classifier in eval mode, which measure the importance of each weight to some records."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.methods.base import Job
from untrain.models.classifier import Classifier, enable_eval_gradients, repeat_single_index
from untrain.training.classifier import Loss

GRADIENT_BATCH_SIZE = 64


def accumulate_gradients(
    job: Job, model: Classifier, batches: Iterable[RecordIndices], loss: Loss, transform: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Return, for each trainable tensor, the sum of `transform(gradient)` over `batches`."""
    weights = model.trainable()
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with enable_eval_gradients(model):
        for indices in map(repeat_single_index, batches):
            batch_loss = loss(model, job.trainer.records.batch(indices))
            gradients = torch.autograd.grad(batch_loss, list(weights.values()), allow_unused=True)
            for name, gradient in zip(weights, gradients, strict=True):
                if gradient is not None:
                    totals[name] += transform(gradient.to_dense())
            job.trainer.spent += len(indices)
    return totals


def compute_mean_gradient(
    job: Job, model: Classifier, indices: RecordIndices, budget_fraction: float, power: int = 1
) -> dict[str, Tensor]:
    """Return the mean of gradient**power over batches of as many of `indices` as `budget_fraction` allows."""
    sample_size = int(min(budget_fraction * job.allowance, len(indices) + 1))
    if sample_size < 2:
        raise InputError(f"A budget of {job.budget:g} epochs does not pay for one gradient. Raise or omit `budget`.")
    sample = np.random.permutation(indices)[:sample_size]
    batches = np.array_split(sample, math.ceil(len(sample) / GRADIENT_BATCH_SIZE))
    return accumulate_gradients(job, model, batches, Classifier.loss, lambda gradient: gradient**power / len(batches))
