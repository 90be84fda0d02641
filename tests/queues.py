"""A small table of customers with a model trained on it, and a queue that is run on them."""

import functools
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from torch import nn

import untrain

FEATURES = [f"x{index}" for index in range(6)]
SCHEMA = untrain.Schema(id="customer")
RECEIVED = "2026-11-02"


def create_rows(customers, seed):
    """Return one row for each of `customers`. The first feature decides the label."""
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(len(customers), len(FEATURES))), columns=FEATURES)
    return table.assign(customer=list(customers), label=(table["x0"] > 0).astype(int))


TABLE = create_rows([f"C{index // 3:03}" for index in range(120)], 0)
HOLDOUT = create_rows(["holdout"] * 60, 1)


def create_model():
    return nn.Linear(len(FEATURES), 2)


def fit(dataset, seed):
    """Least squares, so that any retain set has one right answer."""
    x, y = (tensor.double() for tensor in next(iter(torch.utils.data.DataLoader(dataset, len(dataset)))))
    model, targets = create_model(), torch.stack([1 - y, y], 1)
    solution = torch.linalg.pinv(torch.cat([x, torch.ones(len(x), 1)], 1)) @ targets
    model.load_state_dict({"weight": solution[:-1].T.float(), "bias": solution[-1].float()})
    return model


def to_tensors(table):
    return torch.tensor(table[FEATURES].to_numpy()).float(), torch.tensor(table["label"].to_numpy())


def fit_table(table):
    return fit(torch.utils.data.TensorDataset(*to_tensors(table)), 0)


@functools.cache
def get_model():
    return fit_table(TABLE)


def drop_customers(table, *customers):
    return table[~table["customer"].isin(customers)]


def assert_trained_on(directory, table):
    """Assert that the result in `directory` has the weights that `table` alone gives."""
    actual = load_file(Path(directory) / "model.safetensors")
    torch.testing.assert_close(actual, dict(fit_table(table).state_dict()), atol=1e-6, rtol=0)


def get_outcomes(report):
    return {request.ticket: str(request.outcome) for request in report.requests}


@dataclass
class Queue:
    directory: Path
    arguments: dict = field(default_factory=lambda: {"fit": fit, "holdout": HOLDOUT, "max_damage": 0.2})

    def run(self, customers_by_ticket=None, table=TABLE, **arguments):
        rows = [
            {"ticket": ticket, "customer": customer, "received": RECEIVED}
            for ticket, customer in (customers_by_ticket or {}).items()
        ]
        arguments = {"model": get_model(), "schema": SCHEMA, **self.arguments, **arguments}
        with warnings.catch_warnings(action="ignore", category=untrain.UntrainWarning):
            return untrain.run_queue(self.directory, rows or None, train=table, **arguments)

    def get_status(self):
        return untrain.get_queue_status(self.directory)
