"""Requests for 1, 5 and 50 ordinary records with all defaults, beside the user's own training in the same process.

python -m benchmarks.exact SETTING... --data DIRECTORY [--seeds 0 1 2] [--sizes 1 5 50]

The cost of retraining is the time of the original training, times the fraction of its records that is retained.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import untrain
from benchmarks.exact import language, pretrained, scratch

SETTINGS = scratch.SETTINGS | pretrained.SETTINGS | language.SETTINGS


def measure_request(setting, model, ids, seed, *, is_scored):
    with tempfile.TemporaryDirectory() as home:
        os.environ["UNTRAIN_HOME"] = home  # each request starts a lineage, and finds no cache
        start_time = time.perf_counter()
        result = untrain.forget(model, ids=ids, seed=seed, **setting.create_arguments())
        seconds = time.perf_counter() - start_time
    return {
        "verdict": result.audit.verdict,
        "damaged": result.damage.damaged,
        "reason": None if result.audit.verdict == "exact" else result.result.inexact_reason or result.audit.reason,
        "seconds": round(seconds, 2),
        "audit_seconds": round(result.seconds["audit"], 2),
        "passes": round(result.result.method.passes, 2),
        "quality": setting.measure_quality(result.model) if is_scored else None,
    }


def iterate_measurements(setting, seed, sizes, scored_sizes):
    start_time = time.perf_counter()
    model = setting.train_model(seed)
    training_seconds = time.perf_counter() - start_time
    original = {"training_seconds": round(training_seconds, 2), "original_quality": setting.measure_quality(model)}
    for size in sizes:
        ids = np.random.default_rng([seed, size]).choice(
            setting.request_pool or setting.record_count, size, replace=False
        )
        measurement = measure_request(setting, model, ids, seed, is_scored=size in (scored_sizes or sizes))
        cost = measurement["seconds"] / (training_seconds * (1 - size / setting.record_count))
        yield {"seed": seed, "records": size, "cost": round(cost, 3), **measurement, **original}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--data", type=Path, required=True, help="with the directories adult, banking77, tofu, ...")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 5, 50])
    parser.add_argument("--scored-sizes", type=int, nargs="+", help="measure quality only for these, which is faster")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    # Neither side pays for imports: those of the first optimizer, and those of `forget`.
    _ = torch.optim.Adam([torch.zeros(1)]), untrain.forget
    for name in arguments.settings:
        setting = SETTINGS[name](arguments.data)
        for seed in arguments.seeds:
            for measurement in iterate_measurements(setting, seed, arguments.sizes, arguments.scored_sizes):
                print(json.dumps({"setting": name, **measurement}), flush=True)


if __name__ == "__main__":
    main()
