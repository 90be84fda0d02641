"""The cost of `untrain queue run` on Adult, for a batch of 1,000 requests and for a batch of one.

python -m benchmarks.queue_batch DATA. Each run is a new process with a new queue, and includes its statements.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from examples import adult_customers

BATCH_SIZES = (1, 1000)
MODEL_ARGUMENTS = {
    "boosting": "boosting.skops --train customers-1.csv --holdout holdout.csv",
    "mlp": "mlp.py:create --weights mlp.safetensors --train customers-1.parquet --holdout holdout.parquet "
    "--take-copies",
}


def write_requests(size):
    customers = pd.read_csv("customers-1.csv")["customer"].drop_duplicates().sample(size, random_state=0)
    dates = pd.Timestamp("2026-11-01") + pd.to_timedelta(np.arange(size), "min")
    requests = pd.DataFrame({"ticket": [f"T-{index}" for index in range(size)], "customer": customers.to_numpy()})
    requests.assign(received=dates).to_csv(f"requests-{size}.csv", index=False)


def list_arguments(model, size, queue_directory):
    command = f"queue run requests-{size}.csv {MODEL_ARGUMENTS[model]} --label income --id-column customer --json"
    return [*command.split(), "--queue", str(queue_directory)]


def get_child_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(model, size):
    """Return the CPU time and the wall-clock time of one run."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "untrain", *list_arguments(model, size, Path(directory) / "queue")]
        environment = os.environ | {"UNTRAIN_HOME": str(Path(directory) / "home")}
        start = np.array([get_child_seconds(), time.perf_counter()])
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = np.array([get_child_seconds(), time.perf_counter()]) - start
        assert process.returncode == 0, process.stderr
        report = json.loads(process.stdout)
        assert [request["outcome"] for request in report["requests"]] == ["removed"] * size
        assert len(list(Path(report["statements"]).glob("*.html"))) == size
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with adult/adult.data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODEL_ARGUMENTS, default=list(MODEL_ARGUMENTS))
    arguments = parser.parse_args()
    data_file = (arguments.data / "adult" / "adult.data").resolve()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        adult_customers.main(data_file)
        for size in BATCH_SIZES:
            write_requests(size)
        for model in arguments.models:
            seconds = [[time_command(model, size) for size in BATCH_SIZES] for _ in range(arguments.repeats)]
            for clock, (small, large) in zip(("CPU", "wall clock"), np.median(seconds, 0).T, strict=True):
                print(f"{model}, {clock}: {small:.1f} s for 1, {large:.1f} s for 1,000, ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
