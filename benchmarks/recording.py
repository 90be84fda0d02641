"""The time and disk overhead of recording the example's CNN, and whether it changes the weights.

python -m benchmarks.recording [--data DIRECTORY]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from examples.fashion_mnist import DATA_DIRECTORY, create_training_state, load_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain

WATCHED_IDS = range(700, 800)
STEPS_PER_TURN = 20


def iterate_training(train: TensorDataset, ledger: Path | None, epochs: int) -> Iterator[nn.Module]:
    """Train, and yield the model every STEPS_PER_TURN steps and once the ledger is closed."""
    model, optimizer, _ = create_training_state(train, seed=0)
    loader = DataLoader(train, 128, shuffle=True, generator=torch.Generator().manual_seed(0))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    with ExitStack() as stack:
        if ledger is not None:
            loader = stack.enter_context(
                untrain.record(model, optimizer, loader, ledger, watch={"group": WATCHED_IDS})
            ).loader
        for step, (x, y) in enumerate(batch for _ in range(epochs) for batch in loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            if step % STEPS_PER_TURN == 0:
                yield model
    yield model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    train = load_split("train", arguments.data)
    list(
        iterate_training(TensorDataset(*train[:5000]), None, 1)
    )  # warms torch up; untrain's own imports stay in the timing
    with tempfile.TemporaryDirectory() as directory:
        ledger = Path(directory, "ledger")
        # The two runs are interleaved, since a machine's speed drifts by more than the overhead being measured.
        runs = [iterate_training(train, path, arguments.epochs) for path in (None, ledger)]
        seconds = [0.0, 0.0]
        models = {}
        is_running = True
        while is_running:
            for run_index, run in enumerate(runs):
                start_time = time.perf_counter()
                model = next(run, None)
                seconds[run_index] += time.perf_counter() - start_time
                is_running = model is not None
                models.setdefault(run_index, model)
        ledger_bytes = sum(file.stat().st_size for file in ledger.iterdir())
        watched_step_count = len(untrain.Ledger(ledger).steps_with(WATCHED_IDS))
    plain, recorded = (model.state_dict() for model in models.values())
    are_equal = all(torch.equal(plain[name], recorded[name]) for name in plain)
    naive_bytes = watched_step_count * sum(weight.nbytes for weight in models[0].parameters())
    print(
        f"Plain {seconds[0]:.1f} s, recorded {seconds[1]:.1f} s: {seconds[1] / seconds[0] - 1:+.1%}. Same: {are_equal}."
    )
    print(
        f"Ledger {ledger_bytes / 1e6:.1f} MB; "
        f"a Δ for each of {watched_step_count} steps {naive_bytes / 1e6:.0f} MB: {naive_bytes / ledger_bytes:.0f}×."
    )


if __name__ == "__main__":
    main()
