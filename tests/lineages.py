"""Data and requests that the tests of lineages share. `retrain` reports the rows that training never received."""

import copy
from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import support
import untrain

ROW_COUNT = 120
INPUTS, LABELS = support.create_blobs(ROW_COUNT, 1)
INPUTS[:, 0] = torch.arange(ROW_COUNT) / 128  # tells `fit` which rows it was given
TRAIN = TensorDataset(INPUTS, LABELS)
BRANCH = untrain.Options(branch=True)


def fit(dataset, seed):
    return support.fit(dataset, seed, epochs=3, width=16)


def retrain(model, ids, rows=range(ROW_COUNT), **arguments):
    """Return the result of forgetting `ids` from `rows` of TRAIN, and those of `rows` that `fit` never received."""
    rows, seen_rows = list(rows), set()
    rename_layers = isinstance(model, nn.Sequential) and hasattr(model, "hidden")

    def fit_and_record(dataset, seed):
        seen_rows.update((dataset.tensors[0][:, 0] * 128).round().int().tolist())
        return rename_keys(fit(dataset, seed)) if rename_layers else fit(dataset, seed)

    train, mask = TensorDataset(*TRAIN[rows]), np.isin(rows, ids)
    result = untrain.forget(model, train, mask, method="retrain", fit=fit_and_record, **arguments)
    return result, sorted(set(rows) - seen_rows)


def list_excluded_rows(*positional, **arguments):
    return retrain(*positional, **arguments)[1]


def cast_round_trip(model, *dtypes):
    model = copy.deepcopy(model)
    for dtype in dtypes:
        model.to(dtype)
    return model.float()


def quantize(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        scale = weight.data.abs().max() / 127
        weight.data = (weight.data / scale).round() * scale
    return model


def rename_keys(model):
    return nn.Sequential(OrderedDict(zip(("hidden", "activation", "head"), copy.deepcopy(model), strict=True)))
