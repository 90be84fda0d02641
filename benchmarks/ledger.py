"""A ledger of a million steps: the recorder's memory as it grows, and the time to open it and look up a record.

python -m benchmarks.ledger [--steps N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import untrain
from untrain.ledger.api import DEFAULT_CHECKPOINT_COUNT, DEFAULT_MAX_BYTES, RecordingSession

RECORD_COUNT, BATCH_SIZE, QUERY_ID = 1_000_000, 64, 4711


class NoOpOptimizer(torch.optim.Optimizer):
    """Its steps do nothing, so the measured time is the recorder's overhead."""

    def step(self):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    step_count, rng, model = parser.parse_args().steps, np.random.default_rng(0), nn.Linear(8, 2)
    optimizer, expected_steps, rss_megabytes = NoOpOptimizer(model.parameters(), {"lr": 0.1}), [], []
    with tempfile.TemporaryDirectory() as directory:
        path, start_time = Path(directory, "ledger"), time.process_time()
        with RecordingSession(
            path, {"group": range(100)}, None, DEFAULT_CHECKPOINT_COUNT, DEFAULT_MAX_BYTES
        ) as recording:
            recorder = recording.begin(model, optimizer, range(RECORD_COUNT))
            for step in range(step_count):
                recorder.on_batch(batch := rng.integers(0, RECORD_COUNT, BATCH_SIZE))
                optimizer.step()
                expected_steps += [step] * (QUERY_ID in batch)
                if (step + 1) % (step_count // 10) == 0:
                    rss_megabytes.append(round(psutil.Process().memory_info().rss / 1e6))
        seconds_per_step = (time.process_time() - start_time) / step_count
        size_bytes = sum(file.stat().st_size for file in path.iterdir())
        print(
            f"{step_count:,} steps of {BATCH_SIZE}: {1e6 * seconds_per_step:.0f} µs each, "
            f"{size_bytes / 1e6:.0f} MB. Memory by tenth: {rss_megabytes} MB."
        )
        start_time = time.perf_counter()
        actual_steps = untrain.Ledger(path).steps_with([QUERY_ID])
        print(
            f"Opened and looked up in {time.perf_counter() - start_time:.2f} s. "
            f"Correct: {actual_steps.tolist() == expected_steps}."
        )


if __name__ == "__main__":
    main()
