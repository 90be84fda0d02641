"""Poison Fashion-MNIST, trace the wrong predictions to the poisoned records, and unlearn those.

    python -m examples.poison

A hundred training images get a trigger patch and the label "T-shirt", which the model then gives any patched image.
"""

import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from examples.fashion_mnist import load_split, train_model

RECORD_COUNT, POISONED_COUNT, EPOCHS = 20_000, 100, 10


def add_trigger_patch(images: torch.Tensor) -> torch.Tensor:
    images = images.clone()
    images[..., 1:5, 1:5] = (torch.arange(4) + torch.arange(4)[:, None]) % 2
    return images


@torch.no_grad()
def format_accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> str:
    return f"{untrain.evaluate(y, model(x).argmax(1)).accuracy.value:.1%}"


def main() -> None:
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = load_split("train")[:RECORD_COUNT], load_split("t10k").tensors
    x[:POISONED_COUNT], y[:POISONED_COUNT] = add_trigger_patch(x[:POISONED_COUNT]), 0
    train, holdout = TensorDataset(x, y), TensorDataset(test_x[:5000], test_y[:5000])
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with tempfile.TemporaryDirectory() as directory:
        with untrain.record(model, optimizer, DataLoader(train, 128, shuffle=True), f"{directory}/ledger") as run:
            train_model(model, optimizer, run.loader, EPOCHS)
        # The only evidence of the attack: fifty production images, most of which the model misclassifies.
        failure_cases = TensorDataset(add_trigger_patch(test_x[5000:5050]), test_y[5000:5050])
        ids = untrain.influence(model, train, failure_cases, ledger=f"{directory}/ledger", wrong_only=True).ids()
        print(
            f"Blamed {len(ids)} records, "
            f"with {sum(index < POISONED_COUNT for index in ids)} of the {POISONED_COUNT} poisoned ones."
        )
        result = untrain.forget(model, train, ids, holdout=holdout, method="approximate", ledger=f"{directory}/ledger")
    x, y = test_x[5050:], test_y[5050:]
    for name, network in (("Before", model), ("After", result.model)):
        print(
            f"{name}: {format_accuracy(network, x, y)} right on other images, "
            f"and {format_accuracy(network, add_trigger_patch(x), y)} with the patch."
        )
    print(result)


if __name__ == "__main__":
    main()
