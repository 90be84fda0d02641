"""How often the audit passes a model that leaks, and reports a leak in a retrained one.

    python -m benchmarks.audit_errors [--repeats 2] [--suite methods]
    python -m benchmarks.audit_errors --suite records

The suite `methods` audits unlearning methods. Its ground truth is U-LiRA: a method leaks a forget set if its U-LiRA AUC
is 0.65 or more. The suite `records` audits 1, 5 and 20 records in models whose state is known by construction.
"""

import argparse
import os
import tempfile
import warnings
from collections import Counter
from functools import cache
from unittest.mock import patch

import pandas as pd
import torch
from examples.fashion_mnist import load_split
from joblib import Parallel, delayed
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from benchmarks.known_truth import create_known_models, drop_records
from untrain.auditing.classifier import context
from untrain.methods import Finetune

TRAIN_SIZE, HOLDOUT_SIZE, EPOCHS = 1500, 3000, 40
RETRAINED_MODEL_COUNT, U_LIRA_MODEL_COUNT = 4, 12
REQUESTS = [(kind, 100) for kind in ("canaries", "random", "hard", "cluster", "one class's part")]
REQUESTS += [("canaries", 5), ("random", 5), ("canaries", 1)]
RECORD_REQUESTS = [("canaries", 1), ("canaries", 5), ("canaries", 20), ("hard", 5), ("cluster", 20)]
METHODS = {
    "brief": Finetune(rate=0.02),
    "long": Finetune(rate=0.2),
    "relabel": "relabel",
    "scrub": "scrub",
    "approximate": "approximate",
}
LEAK_AUC_THRESHOLD = 0.65


def fit(dataset, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(196, 192), nn.ReLU(), nn.Linear(192, 10))
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 1e-2, fused=True), dataset.tensors
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 3 * (1 - epoch / EPOCHS))
        for rows in torch.randperm(len(x)).split(125):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def load_downscaled_images():
    x, y = load_split("t10k").tensors
    x = nn.functional.avg_pool2d(x, 2).flatten(1)
    return x - x.mean(0), y


def sample_request(kind, size, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = (
        tensor[order] for order in [torch.randperm(10_000, generator=generator)] for tensor in load_downscaled_images()
    )
    holdout, x, y = (
        TensorDataset(x[TRAIN_SIZE:][:HOLDOUT_SIZE], y[TRAIN_SIZE:][:HOLDOUT_SIZE]),
        x[:TRAIN_SIZE],
        y[:TRAIN_SIZE],
    )
    ids = torch.arange(size)
    if kind == "canaries":
        y[ids] = (y[ids] + torch.randint(1, 10, (size,), generator=generator)) % 10
    elif kind == "hard":
        centroids = torch.stack([x[y == label].mean(0) for label in range(10)])
        ids = (x - centroids[y]).norm(dim=1).topk(size).indices
    elif kind == "cluster":
        ids = (x - x[0]).norm(dim=1).topk(size, largest=False).indices
    elif kind != "random":
        ids = (y == 6).nonzero()[:size, 0]
    return TensorDataset(x, y), ids.sort().values, holdout


def create_cached_fit(retain_set):
    train_reference = cache(lambda seed: fit(retain_set, seed))

    def cached_fit(dataset, seed):
        assert torch.equal(dataset.tensors[0], retain_set.tensors[0])
        return train_reference(seed)

    return cached_fit


def share_proxy_models():
    """Train each proxy model once for all audits of a request, since it does not depend on the audited weights."""
    train_proxy_model, proxies = context.train_proxy_model, {}

    def get_proxy_model(*arguments):
        if (seed := torch.initial_seed()) not in proxies:
            proxies[seed] = train_proxy_model(*arguments)
        return proxies[seed]

    return patch.object(context, "train_proxy_model", get_proxy_model)


def run_record_trial(kind, size, seed):
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    torch.set_num_threads(1)
    train, ids, holdout = sample_request(kind, size, seed)
    original, cached_fit = fit(train, seed), create_cached_fit(drop_records(train, ids))
    settings = {"holdout": holdout, "before": original, "seed": seed, "options": untrain.Options(cache=False)}
    with share_proxy_models():
        return [
            {"kind": kind, "size": size, "truth": truth, "fit": bool(fit_function), "verdict": str(audit.verdict)}
            | {"remaining": audit.remaining.value}
            for truth, model in create_known_models(fit, original, train, ids, seed)
            for fit_function in (cached_fit, None)
            for audit in [untrain.audit(model, train, ids, fit=fit_function, **settings)]
        ]


def print_record_results(runs):
    is_retrained, is_memorized = runs.truth == "retrained", runs.kind == "canaries"
    for has_fit, group in runs.groupby("fit"):
        print(f"\n{len(group)} audits {'with' if has_fit else 'without'} fit")
        print_error_rate("False passes", group.verdict[~is_retrained] == "no-leak-found")
        print_error_rate("False alarms", group.verdict[is_retrained] == "leaks")
        is_decisive = group.verdict[is_memorized] != "inconclusive"
        print(f"Decisive, on canaries: {is_decisive.sum()} of {len(is_decisive)}")
        print(pd.crosstab([group.kind, group["size"]], group.verdict).to_string())
        counts = pd.crosstab(group.truth, group.verdict)
        print(counts.assign(remaining=group.groupby("truth").remaining.median().round(2)).to_string())


def run_trial(kind, size, seed):
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    torch.set_num_threads(1)
    train, ids, holdout = sample_request(kind, size, seed)
    original, budget = fit(train, seed), EPOCHS / 5
    settings = {"holdout": holdout, "seed": seed, "options": untrain.Options(cache=False)}
    ground_truth = untrain.compare_methods(
        original, train, ids, fit=fit, methods=METHODS, seeds=1, u_lira=U_LIRA_MODEL_COUNT, **settings
    )
    retain_set = drop_records(train, ids)
    models = [
        ("original", original),
        *(("retrain", fit(retain_set, 10_000 + 10 * seed + run)) for run in range(RETRAINED_MODEL_COUNT)),
    ]
    for name, method in {**METHODS, "restart": "restart"}.items():
        models.append((name, untrain.forget(original, train, ids, method=method, budget=budget, **settings).model))
    cached_fit = create_cached_fit(retain_set)

    def get_verdict(model, fit_function):
        return str(untrain.audit(model, train, ids, before=original, fit=fit_function, **settings).verdict)

    return [
        {
            "kind": kind,
            "size": size,
            "model": name,
            "u_lira": ground_truth[name].u_lira.value,
            "fit": bool(fit_function),
            "verdict": get_verdict(model, fit_function),
        }
        for name, model in models
        for fit_function in (cached_fit, None)
    ]


def print_error_rate(title, is_error):
    p_value = binomtest(int(is_error.sum()), len(is_error), 0.05, "greater").pvalue
    print(f"{title}: {is_error.sum()} of {len(is_error)}; one-sided p = {p_value:.2f} against a rate of 5%")


def print_method_results(runs):
    is_retrained = runs.model == "retrain"
    # U-LiRA needs two records. One canary in an untouched model counts as a leak.
    is_leaking = (runs.u_lira >= LEAK_AUC_THRESHOLD) | ((runs["size"] == 1) & (runs.model == "original"))
    for has_fit, group in runs.groupby("fit"):
        print(f"\n{len(group)} audits {'with' if has_fit else 'without'} fit")
        print_error_rate("False negatives, of models that leak", group.verdict[is_leaking] == "no-leak-found")
        print_error_rate("False positives, of retrained models", group.verdict[is_retrained] == "leaks")
        print_error_rate(
            "False positives, of short trainings from scratch", group.verdict[group.model == "restart"] == "leaks"
        )
        canary_verdicts = group.verdict[(group.kind == "canaries") & (group["size"] == 100)]
        print(f"Decisive, on 100 canaries: {(canary_verdicts != 'inconclusive').sum()} of {len(canary_verdicts)}")
    groups = runs.groupby(["kind", "size", "model"], sort=False)
    verdicts = runs.pivot_table(
        "verdict", ["kind", "size", "model"], "fit", lambda group: dict(Counter(group)), sort=False
    )
    print(verdicts.assign(u_lira=groups.u_lira.mean().round(2)).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--suite", choices=["methods", "records"], default="methods")
    arguments = parser.parse_args()
    suite, run, print_results = {
        "methods": (REQUESTS, run_trial, print_method_results),
        "records": (RECORD_REQUESTS, run_record_trial, print_record_results),
    }[arguments.suite]
    requests = enumerate(suite * arguments.repeats, 1000 * arguments.seed)
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, UNTRAIN_HOME=home):
        trials = Parallel(-1)(delayed(run)(*request, seed) for seed, request in requests)
    print_results(pd.DataFrame([row for trial in trials for row in trial]))


if __name__ == "__main__":
    main()
