"""Small models and data that the tests train themselves, with plain torch."""

import copy
import functools

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import untrain

FEATURE_COUNT, CLASS_COUNT = 32, 4


def create_blobs(n, seed, separation=0.6):
    centroids = separation * torch.randn(CLASS_COUNT, FEATURE_COUNT, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASS_COUNT, (n,), generator=generator)
    return centroids[y] + torch.randn(n, FEATURE_COUNT, generator=generator), y


def corrupt_labels(y, seed):
    return (y + torch.randint(1, CLASS_COUNT, y.shape, generator=torch.Generator().manual_seed(seed))) % CLASS_COUNT


def create_mlp(width=128, norm=False):
    norm_layers = [nn.BatchNorm1d(width)] if norm else []
    return nn.Sequential(nn.Linear(FEATURE_COUNT, width), *norm_layers, nn.ReLU(), nn.Linear(width, CLASS_COUNT))


def train_in_place(model, x, y, epochs, learning_rate=1e-2):
    optimizer = torch.optim.Adam(
        [weight for weight in model.parameters() if weight.requires_grad], learning_rate, fused=True
    )
    model.train()
    for _ in range(epochs):
        for batch_indices in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch_indices]), y[batch_indices]).backward()
            optimizer.step()
    return model.eval()


def fit(dataset, seed, epochs=60, **shape):
    torch.manual_seed(seed)
    return train_in_place(create_mlp(**shape), *dataset.tensors, epochs)


def drop_records(dataset, ids):
    retain_indices = np.setdiff1d(np.arange(len(dataset)), ids)
    return TensorDataset(*(tensor[retain_indices] for tensor in dataset.tensors))


def run_gradient_ascent(model, x, y, steps, learning_rate=1e-3):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for _ in range(steps):
        optimizer.zero_grad()
        (-nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
    return model


@torch.no_grad()
def compute_accuracy(model, dataset):
    x, y = dataset.tensors
    return (copy.deepcopy(model).eval()(x).argmax(1) == y).float().mean().item()


def have_equal_weights(first, second):
    first_state, second_state = first.state_dict(), second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def train_epochs(model, optimizer, loader, epochs):
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


def train_with_ledger(model, train, path, watch, epochs=3, **settings):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with untrain.record(model, optimizer, DataLoader(train, 20, shuffle=True), path, watch=watch, **settings) as run:
        train_epochs(model, optimizer, run.loader, epochs)
    return model


class SmallClassifierSetup:
    """A quickly trained model, for tests that do not depend on memorization."""

    def __init__(self):
        self.train, self.holdout = TensorDataset(*create_blobs(400, 1)), TensorDataset(*create_blobs(300, 2))
        self.fit = functools.partial(fit, epochs=5, width=32)
        self.model = self.fit(self.train, 0)


class CanarySetup:
    """A model that memorized 200 mislabeled records, and holdout records that are mislabeled in the same way."""

    def __init__(self):
        x, y = create_blobs(2000, 3)
        self.ids = np.arange(200)
        y[self.ids] = corrupt_labels(y[self.ids], 4)
        self.train, self.holdout = TensorDataset(x, y), TensorDataset(*create_blobs(3000, 5))
        unseen_x, unseen_y = create_blobs(1000, 6)
        self.unseen = unseen_x, corrupt_labels(unseen_y, 7)
        self.model = fit(self.train, 0)
        self.retrained = fit(drop_records(self.train, self.ids), 1)
        self._fitted = {}

    def fit(self, dataset, seed):
        """Train a reference model. The result is cached, since many audits need the same ones."""
        key = seed, len(dataset), float(dataset.tensors[0].sum())
        if key not in self._fitted:
            self._fitted[key] = fit(dataset, seed)
        return self._fitted[key]

    @torch.no_grad()
    def auc(self, model):
        """Return the loss attack's AUC against the holdout canaries, computed without untrain."""
        losses = [
            nn.functional.cross_entropy(model(x).double(), y, reduction="none")
            for x, y in (self.train[self.ids], self.unseen)
        ]
        return roc_auc_score([1] * len(losses[0]) + [0] * len(losses[1]), -torch.cat(losses))


class AugmentedDataset(Dataset):
    def __init__(self, dataset, noise):
        self.dataset, self.noise = dataset, noise

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return x + 0.1 * self.noise(), y
