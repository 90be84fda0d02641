"""The data and models from which the files in `fixtures` were generated."""

import torch
from torch.utils.data import TensorDataset

import support

# Integer arithmetic, so that every machine generates the same records.
_VALUES = (torch.arange(60 * support.FEATURE_COUNT) ** 2 % 1009 % 17 - 8).view(60, -1) / 8
_LABELS = _VALUES[:, : support.CLASS_COUNT].argmax(1)
TRAIN, HOLDOUT = TensorDataset(_VALUES[:40], _LABELS[:40]), TensorDataset(_VALUES[40:], _LABELS[40:])
BATCHES = [[(7 * index) % 40 for index in range(start, start + 10)] for start in range(0, 80, 10)]
WATCH = {"a": [1, 2], "b": [9]}


def create_model():
    torch.manual_seed(0)
    return support.create_mlp(4)


def build_member(seed):
    return support.create_mlp(2)


def update_member(member, dataset, seed):
    support.train_in_place(member, *dataset.tensors, 1)
