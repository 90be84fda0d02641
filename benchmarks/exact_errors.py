"""How often the forward-only audit denies `exact` to an honest result, and grants it with a contaminated `base`.

    python -m benchmarks.exact_errors [--repeats 3] [--fit]

Each run removes 3 records, unless its description says otherwise, from a small MLP,
by the built-in retraining or, with --fit, by the user's training.
"""

import argparse
import copy
import os
import tempfile
import warnings
from collections import Counter
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from examples.fashion_mnist import load_split
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import untrain

FORGET_SIZE, CLASS_COUNT = 3, 10


@cache
def load_pool(name):
    if name == "digits":
        digits = load_digits()
        return torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    if name == "fashion":
        images, labels = load_split("train")[:9000]
        return nn.functional.avg_pool2d(images.view(-1, 1, 28, 28), 2).flatten(1), labels
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASS_COUNT, (1800,), generator=generator)
    centroids = 0.6 * torch.randn(CLASS_COUNT, 32, generator=generator)
    return centroids[labels] + torch.randn(len(labels), 32, generator=generator), labels


def split_pool(name, seed):
    """Return three disjoint thirds: the training data, the holdout set, and the data of an earlier model."""
    inputs, labels = load_pool(name)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return [TensorDataset(inputs[part], labels[part]) for part in order.chunk(3)]


def create_model(width, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, CLASS_COUNT))


def fine_tune(start, dataset, seed, epochs, rate=3e-3):
    torch.manual_seed(seed)
    model, (inputs, labels) = copy.deepcopy(start), dataset.tensors
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def add_noise(model, scale):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data += scale * weight.data.std() * torch.randn_like(weight)
    return model


def replace_head(model, seed):
    """Return the frozen hidden layer of `model` under a new output layer."""
    torch.manual_seed(seed)
    return nn.Sequential(*copy.deepcopy(model)[:2].requires_grad_(False), nn.Linear(64, CLASS_COUNT))


def shift_inputs(dataset, scale):
    inputs, labels = dataset.tensors
    return TensorDataset(inputs + scale * inputs.std() * torch.randn_like(inputs), labels)


def shift_labels(dataset, fraction):
    inputs, labels = dataset.tensors
    return TensorDataset(inputs, labels.where(torch.rand(len(labels)) > fraction, torch.randint_like(labels, 10)))


def iterate_scenarios(name, epochs, seed):
    """Yield (is honest, description, start of the user's training or None, arguments of `forget`)."""
    train, holdout, other = split_pool(name, seed)
    untrained, second_start = (create_model(train.tensors[0].shape[1], 2 * seed + index) for index in range(2))
    fit_from = partial(fine_tune, dataset=train, seed=seed, epochs=epochs)
    earlier, checkpoint = fine_tune(untrained, other, seed, epochs), fit_from(untrained, epochs=epochs // 2)
    scratch, tuned, other_run = fit_from(checkpoint, epochs=epochs // 2), fit_from(earlier), fit_from(second_start)
    same_start_run = fit_from(untrained, seed=seed + 1)
    frozen, frozen_seen = replace_head(earlier, seed), replace_head(other_run, seed)
    labels = train.tensors[1]
    with torch.no_grad():
        losses = nn.functional.cross_entropy(earlier(train.tensors[0]), labels, reduction="none")
    common = {"train": train, "ids": list(range(FORGET_SIZE)), "holdout": holdout}
    new, old = common | {"model": scratch}, common | {"model": tuned, "base": earlier}
    yield True, "no base, 50 easiest records", untrained, new | {"ids": losses.argsort()[:50].tolist()}
    yield True, "no base, 50 hardest records", untrained, new | {"ids": losses.argsort()[-50:].tolist()}
    yield (
        True,
        "no base, 100 records, noisy holdout",
        untrained,
        new | {"ids": range(100), "holdout": shift_inputs(holdout, 0.5)},
    )
    yield True, "untrained base", untrained, new | {"base": untrained}
    yield True, "earlier model", earlier, old
    yield True, "earlier model, no holdout", earlier, old | {"holdout": None}
    yield True, "earlier model, a class removed", earlier, old | {"ids": np.flatnonzero(labels == 0)}
    yield True, "earlier model, slightly noisy holdout", earlier, old | {"holdout": shift_inputs(holdout, 0.2)}
    yield True, "earlier model, noisy holdout", earlier, old | {"holdout": shift_inputs(holdout, 0.5)}
    yield True, "earlier model, 5% wrong holdout labels", earlier, old | {"holdout": shift_labels(holdout, 0.05)}
    yield True, "earlier model, one slow epoch", earlier, old | {"model": fit_from(earlier, epochs=1, rate=3e-4)}
    yield True, "earlier frozen backbone", frozen, common | {"model": fit_from(frozen), "base": earlier[:2]}
    contaminated = {
        "the original with 1% noise": add_noise(scratch, 0.01),
        "the original with 30% noise": add_noise(scratch, 0.3),
        "the original, trained further": fit_from(scratch, epochs=2),
        "another run on the training data": other_run,
        "another run from the same start": same_start_run,
        "the checkpoint at half time": checkpoint,
    }
    for description, base in contaminated.items():
        yield False, description, base, new | {"base": base}
    yield False, "another run, no holdout", other_run, new | {"base": other_run, "holdout": None}
    arguments = common | {"model": fit_from(frozen_seen), "base": other_run[:2]}
    yield False, "a frozen backbone from another run", frozen_seen, arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    counts = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.repeats):
        for name in ("blobs", "digits", "fashion"):
            for epochs in (6, 30):
                for is_honest, description, start, request in iterate_scenarios(name, epochs, seed):
                    fit = partial(fine_tune, start, epochs=epochs) if arguments.fit else None
                    with tempfile.TemporaryDirectory() as home:
                        os.environ["UNTRAIN_HOME"] = home  # each request starts a lineage
                        verdict = untrain.forget(**request, method="retrain", fit=fit, seed=seed).audit.verdict
                    counts["honest" if is_honest else "contaminated", description, f"{epochs} epochs"] += (
                        verdict == "exact"
                    )
    print(f"Results with the verdict `exact`, of {3 * arguments.repeats} in each cell:")
    print(pd.Series(counts).unstack().to_string())


if __name__ == "__main__":
    main()
