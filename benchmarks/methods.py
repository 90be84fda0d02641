"""Every method for classifiers against retraining, with a budget of a fifth of the training cost.

    python -m benchmarks.methods mlp|cnn|text|digits [--banking77 DIR] [--mnist FILE] [--requests …] [--methods …]

Models and finished runs are stored in the user's cache directory, so an interrupted run resumes.
"""

import argparse
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path
from torch.utils.data import Subset

import untrain
from benchmarks.settings import FORGET_CLASS, create_banking_setting, create_image_setting, fit_cnn, fit_mlp
from untrain.methods import resolve_method

LEARNING_RATES = (0.02, 0.05, 0.15, 0.4)
# For each baseline, the hyperparameter that is searched on the MLP, and its values.
GRIDS = {
    "finetune": ("rate", LEARNING_RATES),
    "relabel": ("rate", LEARNING_RATES),
    "neggrad+": ("alpha", (0.95, 0.99, 0.999)),
    "scrub": ("rate", LEARNING_RATES),
    "salun": ("rate", LEARNING_RATES),
    "ssd": ("alpha", (3, 10, 50)),
    "rewind": ("rate", LEARNING_RATES),
}
REQUESTS = ("canaries", "random", "class", "backdoor")
CACHE_DIRECTORY = user_cache_path("untrain") / "methods"


def compute_retraining_gap(table, row):
    """Return the distance from retraining: on the probe set if there is one, else in AUC before or after relearning."""
    retrained = table["retrain"]
    if retrained.probe.n:
        return abs(row.probe.value - retrained.probe.value)
    pairs = ((row.auc, retrained.auc), (row.relapse, retrained.relapse))
    return max(abs(actual.value - expected.value) for actual, expected in pairs if actual.n and expected.n)


def tune_baselines(compare, baselines):
    """Select, on a separate seed, each grid's value that minimizes the retraining gap minus twice the accuracy."""
    grids = {
        name: {
            f"{name}, {GRIDS[name][0]} {value}": replace(resolve_method(name), **{GRIDS[name][0]: value})
            for value in GRIDS[name][1]
        }
        for name in baselines
    }
    table = compare(methods={row: method for grid in grids.values() for row, method in grid.items()}, seeds=1, seed=1)

    def compute_cost(row):
        return compute_retraining_gap(table, table[row]) - 2 * table[row].accuracy.value if table[row].accuracy.n else 9

    return {(best := min(grid, key=compute_cost)): grid[best] for grid in grids.values()}


def summarize_comparison(table):
    approximate, retrained = table["approximate"], table["retrain"]
    baselines = [row for row in table.rows if row.name not in ("original", "retrain", "approximate") and row.accuracy.n]
    better = [
        row.name
        for row in baselines
        if compute_retraining_gap(table, row) < compute_retraining_gap(table, approximate)
        and row.accuracy.value > approximate.accuracy.value
    ]
    points = 100 * (approximate.accuracy.value - retrained.accuracy.value)
    time_fraction = approximate.seconds.value / retrained.seconds.value
    return (
        f"approximate: {compute_retraining_gap(table, approximate):.3f} from retraining, "
        f"{points:+.1f} points of accuracy, {time_fraction:.0%} of its time. "
        f"Better on both: {'; '.join(better) or 'none'}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=("mlp", "cnn", "text", "digits"))
    parser.add_argument("--mnist", type=Path, default=Path("mnist.npz"))
    parser.add_argument("--banking77", type=Path, default=Path("banking77"), help="its train.csv and test.csv")
    parser.add_argument("--requests", nargs="+", default=REQUESTS, choices=REQUESTS)
    parser.add_argument("--methods", nargs="+", default=("approximate", *GRIDS), choices=("approximate", *GRIDS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    kind, baselines = arguments.setting, [name for name in arguments.methods if name != "approximate"]
    if kind == "text":
        setting = create_banking_setting(arguments.banking77)
    else:
        mnist_path = arguments.mnist if kind == "digits" else None
        setting = create_image_setting(
            fit_cnn if kind == "cnn" else fit_mlp, rotate=kind != "mlp", mnist_path=mnist_path
        )
    class_subset = Subset(
        setting.test, [index for index in range(len(setting.test)) if setting.test[index][1] == FORGET_CLASS]
    )
    for request in arguments.requests:
        compare = partial(
            untrain.compare_methods,
            *(setting.model, setting.train, setting.requests[request]),
            fit=setting.fit,
            holdout=setting.holdout,
            test=setting.test,
            probe={"class": class_subset, "backdoor": setting.triggered}.get(request),
            workspace=CACHE_DIRECTORY / kind,
            u_lira=0,
            **setting.extra_arguments,
        )
        methods = (
            tune_baselines(compare, baselines) if kind == "mlp" and baselines else {name: name for name in baselines}
        )
        u_lira = 8 if kind == "mlp" and request in ("canaries", "random") else 0
        table = compare(methods={"approximate": "approximate", **methods}, seeds=arguments.seeds, u_lira=u_lira)
        shutil.rmtree(report_directory := CACHE_DIRECTORY / f"{kind}-{request}", ignore_errors=True)
        print(
            f"{kind}, {request}: {table.save(report_directory)}\n\n{table}\n\n{summarize_comparison(table)}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
