"""What Trainer's trainer_state.json records about the training of a model.

Many published base models ship the log of their own training, and a model keeps the name of the directory that it
was loaded from while it is fine-tuned. So a log is used only if the weights beside it are the model's.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from untrain.errors import InputError
from untrain.models.weights import get_weights_sources, locate_source, unwrap_module

TRAINER_STATE_FILE = "trainer_state.json"
# The metrics of TRL's DPO, CPO, ORPO, KTO, GRPO, RLOO and PPO trainers.
PREFERENCE_METRIC_PREFIXES = ("rewards/", "objective/", "reward_std")
SPEED_ROUNDING_ERROR = 0.0005  # Trainer rounds its speeds to three decimals


def _read_positive_number(entry: dict[str, Any], key: str) -> float | None:
    value = entry.get(key)
    return float(value) if isinstance(value, int | float) and 0 < value <= sys.float_info.max else None


@dataclass(frozen=True)
class TrainingLog:
    """`state` is the content of trainer_state.json, in which any field may be missing or invalid."""

    state: dict[str, Any]

    @property
    def _entries(self) -> list[dict[str, Any]]:
        history = self.state.get("log_history")
        return [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []

    @property
    def _summary(self) -> dict[str, Any]:
        """The entry at the end of training, which the log of a checkpoint lacks."""
        return next((entry for entry in reversed(self._entries) if "train_runtime" in entry), {})

    @property
    def epochs(self) -> float | None:
        """None also for a dataset without a length, where Trainer logs the completed fraction of its steps."""
        is_streamed = self.state.get("num_train_epochs") == sys.maxsize
        return None if is_streamed else _read_positive_number(self.state, "epoch")

    @property
    def seconds(self) -> float | None:
        """None also for a resumed run, whose runtime covers only its last steps."""
        seconds = _read_positive_number(self._summary, "train_runtime")
        step_speed = _read_positive_number(self._summary, "train_steps_per_second")
        steps = _read_positive_number(self.state, "global_step")
        is_resumed = seconds and step_speed and steps and (step_speed + SPEED_ROUNDING_ERROR) * seconds < steps - 1
        return None if is_resumed else seconds

    @property
    def has_preference_metrics(self) -> bool:
        return any(key.startswith(PREFERENCE_METRIC_PREFIXES) for entry in self._entries for key in entry)

    @property
    def _min_batch_size(self) -> float:
        """A lower bound on the mean examples per step. `train_batch_size` omits accumulation and other processes."""
        example_speed = _read_positive_number(self._summary, "train_samples_per_second")
        step_speed = _read_positive_number(self._summary, "train_steps_per_second")
        if example_speed and step_speed:
            return (example_speed - SPEED_ROUNDING_ERROR) / (step_speed + SPEED_ROUNDING_ERROR)
        return _read_positive_number(self.state, "train_batch_size") or 0.0

    @property
    def example_count_range(self) -> tuple[int, int] | None:
        """Estimate the size of the dataset. The first value is a lower bound, since the last batch may be partial."""
        steps = _read_positive_number(self.state, "global_step")
        if not (steps and self.epochs and self._min_batch_size > 0):
            return None
        high = steps / self.epochs * self._min_batch_size
        return (math.floor(high - self._min_batch_size), math.ceil(high)) if math.isfinite(high) else None

    def continues(self, earlier: "TrainingLog", *, shares_directory: bool) -> bool:
        """Return whether `earlier` is from a checkpoint of the same run. One with no entry needs `shares_directory`."""
        steps, earlier_steps = (_read_positive_number(log.state, "global_step") for log in (self, earlier))
        if not (steps and earlier_steps and earlier_steps < steps):
            return False
        entries = [entry for entry in earlier._entries if entry is not earlier._summary]
        return self._entries[: len(entries)] == entries if entries else shares_directory


def _iterate_log_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and then its checkpoints, the latest first, since `save_model` writes no log."""
    checkpoints = sorted(directory.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name), reverse=True)
    return (path for path in (directory, *checkpoints) if (path / TRAINER_STATE_FILE).is_file())


def read_training_log(module: nn.Module) -> TrainingLog | None:
    """Return the log of the training that produced the weights of `module`, or None if there is no readable one."""
    module = unwrap_module(module)
    source = locate_source(next(iter(get_weights_sources(module)), ""))
    if source is None or not source.is_dir() or not hasattr(module, "config"):
        return None
    from untrain.models.checkpoints import has_same_adapter, holds_weights, read_json_object  # imports transformers

    for directory in _iterate_log_directories(source):
        with suppress(InputError):
            if has_same_adapter(directory, source) or holds_weights(directory, module):
                return TrainingLog(read_json_object(directory / TRAINER_STATE_FILE))
    return None


def is_earlier_checkpoint(base_name: str, module: nn.Module) -> bool:
    """Return whether `base_name` is a directory that Trainer saved during the run that produced `module`."""
    directory = locate_source(base_name)
    if directory is None or not (directory / TRAINER_STATE_FILE).is_file() or not (log := read_training_log(module)):
        return False
    from untrain.models.checkpoints import read_json_object  # imports transformers

    source = Path(get_weights_sources(unwrap_module(module))[0]).resolve()
    run_directory = source.parent if source.name.startswith("checkpoint-") else source
    with suppress(InputError):
        base_log = TrainingLog(read_json_object(directory / TRAINER_STATE_FILE))
        return log.continues(base_log, shares_directory=directory.resolve().parent == run_directory)
    return False
