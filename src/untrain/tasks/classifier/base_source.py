"""Find the base of a Hugging Face classifier whose user gave none: in its adapter's configuration, or else as a hint.

An adapter names the weights under it, but these may themselves have been fine-tuned on the training records. So they
serve as `base` only if nothing suggests that.
"""

import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from untrain.data.dataset import Records
from untrain.errors import InputError
from untrain.models.checkpoints import read_architectures, read_json_object
from untrain.models.classifier import Classifier, copy_module
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weights import StateDict, get_weights_sources, locate_source

FINE_TUNING_FILES = ("trainer_state.json", "training_args.bin", "receipt.json")
NAME_ENTRIES = {"config.json": "_name_or_path", "tokenizer_config.json": "name_or_path"}
MODEL_CARD_BASE = re.compile(r"^base_model:\s*(?:-\s*)?[\"']?([^\s\"']+)", re.MULTILINE)
MIN_SKILL_SCORE = 3.0  # a z-score above it shows that predictions depend on the labels


def get_adapter_base_name(model: Any) -> str | None:
    """Return the base model that all adapters of `model` name, if it has adapters."""
    configs = getattr(model, "peft_config", {}).values()
    # `add_adapter` leaves the name empty if the model was loaded by another class.
    names = {config.base_model_name_or_path or model.config.name_or_path for config in configs}
    return str(name) if len(names) == 1 and (name := names.pop()) else None


def _predicts_labels(model: Classifier, base: StateDict, sample: Records) -> bool:
    """Return whether `model`, with the tensors of `base`, agrees with the labels more often than by chance."""
    module = copy_module(model.module)
    module.load_state_dict({name: base[name] for name in module.state_dict() if name in base}, strict=False)
    predictions = model.with_module(module).predict_logits(sample).argmax(1).numpy()
    chance = float(np.mean(predictions[:, None] == sample.labels))
    standard_error = math.sqrt(chance * (1 - chance) / len(sample))
    return float(np.mean(predictions == sample.labels)) > chance + MIN_SKILL_SCORE * standard_error


def find_fine_tuning_evidence(name: str, base: StateDict, model: Classifier, sample: Records) -> str | None:
    """Return a clause on why the checkpoint `name` may not be the clean start of `model`, or None.

    `base` has its tensors by their names in `model`, whose adapter is merged. `sample` has some training records.
    """
    directory, parameters = locate_source(name), dict(model.module.named_parameters())
    if directory is not None and any((directory / file).is_file() for file in FINE_TUNING_FILES):
        return "which is itself the result of fine-tuning"
    frozen_names = (key for key, weight in parameters.items() if not weight.requires_grad and key in base)
    if not all(has_equal_values(parameters[key], base[key]) for key in frozen_names):
        return "but the weights under the adapter differ from that model's"
    if parameters.keys() <= base.keys() and _predicts_labels(model, base, sample):
        return "which already predicts the labels"
    return None


def _iterate_recorded_names(model: Any) -> Iterator[str]:
    """Yield the names that `model` or its files record for the model that it was fine-tuned from."""
    for source in get_weights_sources(model):
        if (directory := locate_source(source)) is None or not directory.is_dir():
            continue
        with suppress(InputError, OSError, UnicodeDecodeError):
            if not any("Classification" in name for name in read_architectures(directory)):
                yield source  # the model was loaded from its base, and trained in this process
                continue
            if (card := directory / "README.md").is_file():
                yield from MODEL_CARD_BASE.findall(card.read_text(encoding="utf-8"))
            for file, key in NAME_ENTRIES.items():
                name = read_json_object(directory / file).get(key) if (directory / file).is_file() else None
                if isinstance(name, str) and name and Path(name).resolve() != directory.resolve() and name != source:
                    yield name


def format_base_option(name: str) -> str:
    return f"base={name!r} (--base {shlex.quote(name)})"


def suggest_base_option(model: Any) -> str:
    """Return a sentence with the option to add for `model`, which has no adapter."""
    if (name := next(_iterate_recorded_names(model), None)) is None:
        return (
            "Pass the Hugging Face name or the directory of the model that fine-tuning started from, as "
            f"{format_base_option('NAME')}."
        )
    return f"If fine-tuning started from {name}, and that never saw these records, pass {format_base_option(name)}."
