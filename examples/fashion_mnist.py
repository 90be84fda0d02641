"""Train a BatchNorm CNN on Fashion-MNIST while recording, and remove one contributor's records exactly.

    python examples/fashion_mnist.py
    untrain verify runs/fashion/forgotten --reproduce --model examples/fashion_mnist.py:request
    untrain forget examples/fashion_mnist.py:request --where contributor=8 -o runs/fashion/from-cli

Fashion-MNIST (Xiao, Rasul and Vollgraf, MIT licence) is read from the four .gz files in FASHION_MNIST, by
default where Debian's package dataset-fashion-mnist puts them. It names no contributors, so each block
of 5 consecutive images is assigned to one.
"""

import argparse
import gzip
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import untrain

DATA_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
RUN_DIRECTORY = Path("runs/fashion")
EPOCHS = 10
CONTRIBUTOR = 7
RECORDS_PER_CONTRIBUTOR = 5


def load_split(split: str, directory: Path = DATA_DIRECTORY) -> TensorDataset:
    def read_idx(kind: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((directory / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    return TensorDataset(read_idx("images-idx3", 16).view(-1, 1, 28, 28) / 255, read_idx("labels-idx1", 8).long())


def get_contributor_ids(train: TensorDataset) -> np.ndarray:
    return np.arange(len(train)) // RECORDS_PER_CONTRIBUTOR


def create_training_state(dataset: Dataset, seed: int) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return model, torch.optim.Adam(model.parameters(), 1e-3), DataLoader(dataset, 128, shuffle=True)


def train_model(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader, epochs: int = EPOCHS) -> None:
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()


def fit(dataset: Dataset, seed: int) -> nn.Module:
    model, optimizer, loader = create_training_state(dataset, seed)
    train_model(model, optimizer, loader)
    return model


def request() -> dict:
    """Return the arguments of `untrain forget`. `main` must have trained the model first."""
    train = load_split("train")
    model, _, _ = create_training_state(train, seed=0)
    model.load_state_dict(torch.load(RUN_DIRECTORY / "trained.pt", weights_only=True))
    schema = untrain.Schema(table={"contributor": get_contributor_ids(train)})
    return {
        "model": model,
        "train": train,
        "holdout": load_split("t10k"),
        "ledger": RUN_DIRECTORY / "ledger",
        "schema": schema,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--fit", action="store_true", help="retrain by this script's loop, not the built-in one")
    parser.add_argument("--audit", default="auto", choices=["auto", "full"], help="full runs every attack")
    arguments = parser.parse_args()

    train, holdout = load_split("train"), load_split("t10k")
    ids = np.flatnonzero(get_contributor_ids(train) == CONTRIBUTOR)
    model, optimizer, loader = create_training_state(train, seed=0)
    start_time = time.perf_counter()
    with untrain.record(model, optimizer, loader, RUN_DIRECTORY / "ledger", watch={"contributor": ids}) as run:
        train_model(model, optimizer, run.loader)
    training_seconds = time.perf_counter() - start_time
    torch.save(model.state_dict(), RUN_DIRECTORY / "trained.pt")

    result = untrain.forget(
        model,
        train,
        ids,
        holdout=holdout,
        method=arguments.method,
        ledger=RUN_DIRECTORY / "ledger",
        fit=fit if arguments.fit else None,
        options=untrain.Options(audit=arguments.audit),
    )
    print(result)
    print(f"The request took {sum(result.seconds.values()):.0f} s, and the training {training_seconds:.0f} s.")
    print(f"Report: {result.save(RUN_DIRECTORY / 'forgotten') / 'report.html'}")


if __name__ == "__main__":
    main()
