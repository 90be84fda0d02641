"""The demo: scikit-learn's handwritten digits (Alpaydin and Kaynak), with simulated contributors."""

import inspect
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from untrain.cli.demo_request import run_demo_request
from untrain.models.weights import get_tensor_state, save_weights
from untrain.unlearning.api import ForgetResult
from untrain.utils.io import atomic_directory
from untrain.utils.progress import track_progress
from untrain.utils.seeding import use_seed

HOLDOUT_SIZE = 500
RECORDS_PER_CONTRIBUTOR = 5
CONTRIBUTOR = 17
EPOCHS = 50


def create_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def _train_model(x: Tensor, y: Tensor, seed: int) -> tuple[nn.Module, float]:
    """Return the trained model and the seconds of its training loop."""
    with use_seed(seed):
        model = create_model()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        start_time = time.perf_counter()  # after the first optimizer, whose imports take seconds
        for _ in track_progress(range(EPOCHS), "Training", EPOCHS):
            for batch in torch.randperm(len(x)).split(64):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
    return model, time.perf_counter() - start_time


def forget_contributor(input_directory: Path, seed: int = 0, method: str = "auto") -> ForgetResult:
    """Train a classifier, write it and its data to `input_directory`, and forget one contributor's records."""
    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(digits))
    holdout_x, x = np.split((pixels[order] / 16).astype(np.float32), [HOLDOUT_SIZE])
    holdout_y, y = np.split(digits[order], [HOLDOUT_SIZE])
    model, seconds = _train_model(torch.from_numpy(x), torch.from_numpy(y), seed)
    with atomic_directory(input_directory) as staging:
        (staging / "model.py").write_text(f"from torch import nn\n\n\n{inspect.getsource(create_model)}", "utf-8")
        save_weights(get_tensor_state(model), staging / "original.safetensors")
        np.savez(staging / "train.npz", x=x, y=y, contributor=np.arange(len(y)) // RECORDS_PER_CONTRIBUTOR)
        np.savez(staging / "holdout.npz", x=holdout_x, y=holdout_y)
    flags = {
        "weights": str(input_directory / "original.safetensors"),
        "train": str(input_directory / "train.npz"),
        "holdout": str(input_directory / "holdout.npz"),
        "where": [f"contributor={CONTRIBUTOR}"],
        "method": method,
        "seed": seed,
    }
    note = f"This demo uses real handwritten digits and simulated contributors. Its inputs are in {input_directory}."
    model_function = f"{input_directory / 'model.py'}:{create_model.__name__}"
    return run_demo_request(model_function, flags, epochs=EPOCHS, seconds=seconds, note=note)
