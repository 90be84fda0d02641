"""A directory from which an interrupted benchmark resumes: training by epoch, and measurements by name."""

import hashlib
import json
import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import untrain
from untrain.utils.io import atomic_file
from untrain.utils.seeding import derive_seed, use_seed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIME_UNIT = "seconds" if DEVICE == "cuda" else "CPU seconds"
DIGEST_LENGTH = 12


def read_clock():
    """Return wall-clock seconds on a GPU, and else CPU seconds, which other processes affect less."""
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def train_epoch(model, optimizer, loader):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        logits = model(x.to(DEVICE, non_blocking=True))
        nn.functional.cross_entropy(logits, y.to(DEVICE, non_blocking=True)).backward()
        optimizer.step()
    model.eval()


@torch.no_grad()
def compute_logits(model, x):
    return torch.cat([model(batch.to(DEVICE)).cpu() for batch in x.split(256)])


def _compute_digest(parts):
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def _save_checkpoint(path, model, optimizer_state, epoch_count, seconds):
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer_state.items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    tensors |= {"progress/epochs": torch.tensor(epoch_count), "progress/seconds": torch.tensor(seconds)}
    with atomic_file(path) as staging:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, staging)


def _load_checkpoint(path, model, optimizer):
    """Return the number of completed epochs, and their seconds."""
    sections = defaultdict(dict)
    for key, tensor in load_file(path).items():
        section, name = key.split("/")
        sections[section][name] = tensor
    model.load_state_dict(sections.pop("model"))
    progress = sections.pop("progress")
    state = {int(index): tensors for index, tensors in sections.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(progress["epochs"]), float(progress["seconds"])


class BenchmarkCache:
    """Each combination of `settings`, `datasets` and device has its own subdirectory of `directory`."""

    def __init__(self, directory, settings, datasets):
        description = json.dumps(settings | {"device": DEVICE}, sort_keys=True)
        arrays = [tensor.numpy() for dataset in datasets for tensor in dataset.tensors]
        self.directory = Path(directory, _compute_digest([description.encode(), *arrays]))
        source_paths = sorted(Path(untrain.__file__).parent.rglob("*.py"))
        self._source_digest = _compute_digest(map(Path.read_bytes, source_paths))
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "settings.json").write_text(description)

    def load_or_measure(self, name, measure, *, runs_untrain=True):
        """Return the JSON value of `measure()`. One that `runs_untrain` is measured again if its source changed."""
        path = self.directory / (f"{name}-{self._source_digest}.json" if runs_untrain else f"{name}.json")
        if not path.exists():
            value = measure()
            with atomic_file(path) as staging:
                staging.write_text(json.dumps(value))
        return json.loads(path.read_text())

    def resume_training(self, name, model, optimizer, loader, learning_rates, seed):
        """Train `model` in place, one epoch for each of `learning_rates`, and return the seconds of all epochs.

        Each epoch has its own random stream, so an interruption does not change the weights.
        """
        path = self.directory / f"{name}.safetensors"
        first_epoch, seconds = _load_checkpoint(path, model, optimizer) if path.exists() else (0, 0.0)
        for epoch in range(first_epoch, len(learning_rates)):
            optimizer.param_groups[0]["lr"] = learning_rates[epoch]
            start_time = read_clock()
            with use_seed(derive_seed(seed, epoch)):
                train_epoch(model, optimizer, loader)
            seconds += read_clock() - start_time
            is_last = epoch + 1 == len(learning_rates)
            _save_checkpoint(path, model, {} if is_last else optimizer.state_dict()["state"], epoch + 1, seconds)
        model.eval()
        return seconds
