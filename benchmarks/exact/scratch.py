"""Classifiers that are trained from scratch, each with its usual recipe.

The two Fashion-MNIST settings have the models and recipes of `benchmarks.settings`, and were used to tune the built-in
retraining. Adult and MNIST were kept out of all tuning.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from examples.fashion_mnist import load_split
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.exact.setting import Setting
from benchmarks.settings import BatchIndexedDataset, fit_cnn, fit_mlp, load_mnist, train_model

HOLDOUT_SIZE = 2000
ADULT_TRAIN_SIZE = 24_000


def fit_adult_mlp(dataset, seed, epochs=30):
    torch.manual_seed(seed)
    blocks = (
        (nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.2))
        for inputs, outputs in ((dataset.tensors[0].shape[1], 256), (256, 128))
    )
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(128, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    return train_model(model, optimizer, BatchIndexedDataset(*dataset.tensors), epochs, 128, None, tuple)


def fit_mnist_cnn(dataset, seed, epochs=15):
    torch.manual_seed(seed)
    blocks = (
        (nn.Conv2d(inputs, outputs, 5, stride=2, padding=2), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in ((1, 16), (16, 48))
    )
    head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(2352, 64), nn.ReLU(), nn.Linear(64, 10)
    model = nn.Sequential(*(layer for block in blocks for layer in block), *head).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    return train_model(model, optimizer, BatchIndexedDataset(*dataset.tensors), epochs, 64, None, tuple)


def split_images(train, test, train_size):
    """Return the training set, the holdout and the test set."""
    parts = train[:train_size], test[:HOLDOUT_SIZE], test[HOLDOUT_SIZE:]
    return tuple(TensorDataset(*(tensor.clone() for tensor in part)) for part in parts)


def load_fashion_mnist(train_size):
    return split_images(load_split("train"), load_split("t10k"), train_size)


def load_digits(data_directory):
    path = data_directory / "mnist" / "mnist.npz"
    return split_images(load_mnist(path, "train"), load_mnist(path, "test"), 10_000)


def load_adult(data_directory):
    """Standardize the numeric columns and one-hot encode the others."""
    table = pd.read_csv(data_directory / "adult" / "adult.data", header=None, skipinitialspace=True)
    table = table.drop_duplicates(list(range(14))).sample(frac=1, random_state=0)
    labels, numbers = table[14] == ">50K", table.select_dtypes("number")
    categories = pd.get_dummies(table.drop(columns=[*numbers.columns, 14]))
    features = np.hstack([(numbers - numbers.mean()) / numbers.std(), categories]).astype(np.float32)
    sizes = [ADULT_TRAIN_SIZE, HOLDOUT_SIZE, len(table) - ADULT_TRAIN_SIZE - HOLDOUT_SIZE]
    columns = torch.tensor(features).split(sizes), torch.tensor(labels.to_numpy()).long().split(sizes)
    return tuple(TensorDataset(*part) for part in zip(*columns, strict=True))


def create_setting(fit, train, holdout, test):
    @torch.no_grad()
    def measure_quality(model):
        inputs, labels = test.tensors
        logits = torch.cat([model.eval()(batch) for batch in inputs.split(256)])
        return {"accuracy": round(float((logits.argmax(1) == labels).float().mean()), 4)}

    return Setting(len(train), partial(fit, train), lambda: {"train": train, "holdout": holdout}, measure_quality)


SETTINGS = {
    "fashion-mlp": lambda _: create_setting(fit_mlp, *load_fashion_mnist(20_000)),
    "fashion-cnn": lambda _: create_setting(fit_cnn, *load_fashion_mnist(10_000)),
    "adult-mlp": lambda directory: create_setting(fit_adult_mlp, *load_adult(directory)),
    "mnist-cnn": lambda directory: create_setting(fit_mnist_cnn, *load_digits(directory)),
}
