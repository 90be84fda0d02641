"""Twenty deletion requests in sequence, each on the previous result, against retraining without all their records.

python -m benchmarks.repeated [--budget PASSES]
"""

import argparse
import os
import tempfile
import warnings

import numpy as np
import torch
from examples.fashion_mnist import load_split
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from benchmarks.settings import fit_mlp

RECORD_COUNT, REQUEST_COUNT = 10_000, 20
CANARIES_PER_REQUEST, ORDINARY_PER_REQUEST = 20, 30


def corrupt_labels(labels, seed):
    return (labels + torch.randint(1, 10, labels.shape, generator=torch.Generator().manual_seed(seed))) % 10


@torch.no_grad()
def compute_losses(model, x, y):
    return nn.functional.cross_entropy(model.eval()(x).double(), y, reduction="none").numpy()


@torch.no_grad()
def compute_accuracy(model, x, y):
    return float((model.eval()(x).argmax(1) == y).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float)
    budget = parser.parse_args().budget
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    (x, y), (test_x, test_y) = load_split("train")[: RECORD_COUNT + 2000], load_split("t10k").tensors
    requests = np.arange(REQUEST_COUNT * (CANARIES_PER_REQUEST + ORDINARY_PER_REQUEST)).reshape(REQUEST_COUNT, -1)
    canaries, y = requests[:, :CANARIES_PER_REQUEST], y.clone()
    y[canaries.ravel()] = corrupt_labels(y[canaries.ravel()], 0)
    holdout_canaries, test = (x[RECORD_COUNT:], corrupt_labels(y[RECORD_COUNT:], 1)), (test_x[5000:], test_y[5000:])

    def compute_auc(model, rows):
        """Return the loss attack's AUC against holdout canaries."""
        scores = np.concatenate(
            [compute_losses(model, x[rows.ravel()], y[rows.ravel()]), compute_losses(model, *holdout_canaries)]
        )
        return roc_auc_score(np.arange(len(scores)) < rows.size, -scores)

    rows, rng = np.arange(RECORD_COUNT), np.random.default_rng(0)
    model = original = fit_mlp(TensorDataset(x[rows], y[rows]), 0)
    print("| Request | Accuracy | AUC, its canaries | AUC, earlier ones | The audit on earlier records |")
    for request_index, forget_ids in enumerate(requests):
        train, holdout = TensorDataset(x[rows], y[rows]), TensorDataset(test_x[:5000], test_y[:5000])
        result = untrain.forget(
            model,
            train,
            np.isin(rows, forget_ids),
            holdout=holdout,
            method="approximate",
            budget=budget,
            seed=request_index,
        )
        model, checks = result.model, (*result.audit.checks, *result.audit.further)
        previous_auc = f"{compute_auc(model, canaries[:request_index]):.2f}" if request_index else ""
        previous_status = next((check.status for check in checks if check.name == "earlier records"), "")
        request_auc = compute_auc(model, canaries[request_index])
        print(
            f"| {request_index + 1} | {compute_accuracy(model, *test):.1%} | "
            f"{request_auc:.2f} | {previous_auc} | {previous_status} |"
        )
        # The data is shuffled after each request, and the rows of every second request are deleted from it.
        rows = rng.permutation(np.setdiff1d(rows, forget_ids) if request_index % 2 else rows)
    retain_indices = np.arange(requests.size, RECORD_COUNT)
    retrained = [fit_mlp(TensorDataset(x[retain_indices], y[retain_indices]), seed) for seed in (1, 2)]
    for name, candidate in (
        ("Original", original),
        ("After all", model),
        *(("Retrained", candidate) for candidate in retrained),
    ):
        request_aucs = [compute_auc(candidate, ids) for ids in canaries]
        auc_range = f"from {min(request_aucs):.2f} to {max(request_aucs):.2f} by request"
        summary = f"AUC {compute_auc(candidate, canaries):.2f}, {auc_range}"
        print(f"{name}: accuracy {compute_accuracy(candidate, *test):.1%}; {summary}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["UNTRAIN_HOME"] = home
        main()
