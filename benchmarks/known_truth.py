"""Classifiers whose state of unlearning is known by construction, for `benchmarks.audit_errors`."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from untrain.models.classifier import compute_margins

type Fit = Callable[[TensorDataset, int], nn.Sequential]

STEERING_STEPS, STEERING_RATE, RETAIN_BATCH_SIZE = 150, 3e-3, 125
PARTIAL_FRACTION, OVER_FORGOTTEN_FRACTION = 0.5, -1.0
RIDGE = 1e-3


def drop_records(train: TensorDataset, ids: Tensor) -> TensorDataset:
    return TensorDataset(*train[np.setdiff1d(range(len(train)), ids)])


def steer_margins(original: nn.Sequential, train: TensorDataset, ids: Tensor, targets: Tensor) -> nn.Sequential:
    """Fine-tune all weights so that the margins of `ids` reach `targets`, and the retain set keeps its logits."""
    model, (inputs, labels), retained = copy.deepcopy(original), train[ids], drop_records(train, ids).tensors[0]
    optimizer, retained_logits = torch.optim.Adam(model.parameters(), fused=True), original(retained).detach()
    for step in range(STEERING_STEPS):
        optimizer.param_groups[0]["lr"] = STEERING_RATE * (1 - step / STEERING_STEPS)
        rows = torch.randint(len(retained), (RETAIN_BATCH_SIZE,))
        loss = nn.functional.mse_loss(model(retained[rows]), retained_logits[rows])
        loss = loss + 0.1 * nn.functional.mse_loss(compute_margins(model(inputs), labels), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@torch.no_grad()
def suppress_outputs(original: nn.Sequential, train: TensorDataset, ids: Tensor, logits: Tensor) -> nn.Sequential:
    """Edit only the output layer, so that `ids` get `logits` with the least change on the retain set."""
    model, inputs = copy.deepcopy(original), train.tensors[0][ids]
    features, retained = model[:-1](inputs), model[:-1](drop_records(train, ids).tensors[0])
    covariance = retained.T @ retained / len(retained)
    directions = torch.linalg.solve(covariance + RIDGE * torch.eye(len(covariance)), features.T)
    change = logits - model(inputs)
    model[-1].weight += (directions @ torch.linalg.solve(features @ directions, change - change.mean(1, True))).T
    return model


def create_known_models(
    fit: Fit, original: nn.Sequential, train: TensorDataset, ids: Tensor, seed: int
) -> list[tuple[str, nn.Sequential]]:
    """Return each model with its ground truth. All but the retrained ones still reveal the records `ids`."""
    (inputs, labels), retain_set = train[ids], drop_records(train, ids)
    retrained = [fit(retain_set, 10_000 + 10 * seed + run) for run in range(2)]
    with torch.no_grad():
        unseen_logits = retrained[0](inputs)
        unseen, seen = compute_margins(unseen_logits, labels), compute_margins(original(inputs), labels)
    models = [*(("retrained", model) for model in retrained), ("untouched", original)]
    if len(ids) > 1:
        models.append(("one row kept", fit(drop_records(train, ids[1:]), 20_000 + seed)))
    for truth, fraction in (("partly unlearned", PARTIAL_FRACTION), ("over-forgotten", OVER_FORGOTTEN_FRACTION)):
        models.append((truth, steer_margins(original, train, ids, unseen + fraction * (seen - unseen))))
    return [*models, ("output suppressed", suppress_outputs(original, train, ids, unseen_logits))]
