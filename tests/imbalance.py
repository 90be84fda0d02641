"""Imbalanced Gaussian data, and classifiers trained on it with plain torch."""

import numpy as np
import torch
from sklearn.metrics import recall_score
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.request import prepare_classifier_request
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.utils.seeding import use_seed

RARE = (0.96, 0.04)
LONG_TAIL = tuple(0.5**index for index in range(6))


def create_dataset(row_count, priors, seed):
    """With two classes, the means are 0 and 0.7 in each of 8 features."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor(priors, dtype=torch.float), row_count, True, generator=generator)
    means = torch.tensor([[0.0], [0.7]]) if len(priors) == 2 else 2.2 * torch.eye(8)
    return TensorDataset(means[labels] + torch.randn(row_count, 8, generator=generator), labels)


def create_network(output_count, bias=True):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, output_count, bias=bias))


def compute_logits(model, inputs):
    logits = model(inputs)
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def train_classifier(dataset, training, seed=0, epochs=5, output_count=None, bias=True):
    """`training` is "plain", "sampler", "weights", "focal" or "shifted"."""
    torch.manual_seed(seed)
    inputs, labels = dataset.tensors
    sample_weights = (len(labels) / labels.bincount())[labels]
    model = create_network(output_count or int(labels.max()) + 1, bias)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    for _ in range(epochs):
        order = (
            torch.multinomial(sample_weights, len(labels), True)
            if training == "sampler"
            else torch.randperm(len(labels))
        )
        for batch_indices in order.split(100):
            losses = nn.functional.cross_entropy(
                compute_logits(model, inputs[batch_indices]), labels[batch_indices], reduction="none"
            )
            if training == "weights":
                losses = losses * sample_weights[batch_indices]
            if training == "focal":
                losses = losses * (1 - (-losses).exp()) ** 2 * sample_weights[batch_indices].sqrt()
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
    if training == "shifted":
        model[-1].bias.data[-1] += 2.5
    return model.eval()


@torch.no_grad()
def compute_recall(model, dataset):
    inputs, labels = dataset.tensors
    return np.asarray(recall_score(labels, compute_logits(model, inputs).argmax(1), average=None))


def create_request(model, train, ids, holdout, base=None, **options):
    settings = RequestConfig.from_arguments(TaskKind.CLASSIFIER, options=untrain.Options(**options))
    with use_seed(0):
        return prepare_classifier_request(
            RequestInputs(model, train, ids, settings, holdout=holdout, before=model, base=base)
        )
