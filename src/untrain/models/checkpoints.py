"""The files that a transformers model was loaded from, and what `from_pretrained` does not read from them."""

import filecmp
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from untrain.errors import InputError
from untrain.models.weights import locate_source
from untrain.tables.text_files import parse_json
from untrain.utils.io import atomic_file

# An allowlist: any other file in a model directory could hold training records or the original weights.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
LEGACY_BUFFER = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids)$")


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_text(encoding="utf-8"), str(path))
    except (OSError, UnicodeDecodeError, JSONDecodeError) as error:
        raise InputError(f"Cannot read {path}, which belongs to the model: {error}. Restore the file.") from error
    return value if isinstance(value, dict) else {}


def read_architectures(directory: Path) -> list[str]:
    """Return the class names in the config.json of `directory`."""
    return read_json_object(directory / "config.json").get("architectures") or []


def _index_tensor_files(directory: Path | None) -> dict[str, Path]:
    """Return the safetensors file of each tensor name in a checkpoint."""
    if directory is not None and (directory / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(directory / SAFE_WEIGHTS_NAME, "pt") as file:
            return dict.fromkeys(file.keys(), directory / SAFE_WEIGHTS_NAME)
    if directory is not None and (directory / SAFE_WEIGHTS_INDEX_NAME).is_file():
        weight_map = read_json_object(directory / SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {})
        return {name: directory / file for name, file in weight_map.items() if (directory / file).is_file()}
    return {}


def _read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _read_dtypes(tensor_files: dict[str, Path]) -> dict[str, str]:
    dtypes: dict[str, str] = {}
    for path in set(tensor_files.values()):
        with safe_open(path, "pt") as file:
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return dtypes


def holds_weights(directory: Path, model: nn.Module) -> bool:
    """Return whether the checkpoint in `directory` has every parameter of `model`, under any name and up to a cast.

    Only the middle row of each tensor is compared, so that a large checkpoint is not read in full.
    """
    rows = defaultdict[tuple[int, ...], list[Tensor]](list)
    try:
        for path in set(_index_tensor_files(directory).values()):
            with safe_open(path, "pt") as file:
                for stored in map(file.get_slice, file.keys()):
                    if (shape := tuple(stored.get_shape())) and all(shape):
                        rows[shape].append(stored[_get_sample_slice(shape)].clone())
    except (OSError, SafetensorError):
        return False
    weights = (weight.detach() for weight in model.parameters() if weight.ndim and weight.numel())
    samples = ((tuple(weight.shape), weight[_get_sample_slice(weight.shape)].cpu()) for weight in weights)
    return all(any(torch.equal(row.to(sample), sample) for row in rows[shape]) for shape, sample in samples)


def _get_sample_slice(shape: Sequence[int]) -> slice:
    return slice(None) if len(shape) == 1 else slice(shape[0] // 2, shape[0] // 2 + 1)


def has_same_adapter(first: Path, second: Path) -> bool:
    """Return whether both directories hold an adapter, with identical weights."""
    paths = first / ADAPTER_SAFE_WEIGHTS_NAME, second / ADAPTER_SAFE_WEIGHTS_NAME
    return all(path.is_file() for path in paths) and filecmp.cmp(*paths, shallow=False)


def read_unloaded_tensors(model: Any) -> dict[str, Tensor]:
    """Return the checkpoint tensors of a language model that only other runtimes use, such as an MTP head."""
    directory = locate_source(model.name_or_path)
    patterns = model._keys_to_ignore_on_load_unexpected
    if directory is None or not patterns or not model.can_generate() or not (directory / "config.json").is_file():
        return {}
    # A text-only class also ignores the towers of a multimodal checkpoint, for which its config has no settings.
    if read_architectures(directory) != [type(model).__name__]:
        return {}
    # GPT-2's published checkpoint omits the prefix, and its pattern "attn.bias" also matches "c_attn.bias".
    prefix = f"{model.base_model_prefix}."
    loaded_names = {name.removeprefix(prefix) for name in model.state_dict()}
    return {
        name: _read_tensor(path, name)
        for name, path in _index_tensor_files(directory).items()
        if name.removeprefix(prefix) not in loaded_names and not LEGACY_BUFFER.search(name)
        if any(re.search(pattern, name) for pattern in patterns)
    }


def restore_stored_dtypes(output_directory: Path, source_name: str) -> None:
    """Undo the cast that `from_pretrained` applies to a checkpoint of mixed dtypes. The loaded values stay the same."""
    source_files = _index_tensor_files(locate_source(source_name))
    output_files = _index_tensor_files(output_directory)
    source_dtypes, output_dtypes = _read_dtypes(source_files), _read_dtypes(output_files)
    if not set(output_dtypes.values()) <= set(source_dtypes.values()):
        return  # the caller cast the model
    cast_names = [name for name, dtype in output_dtypes.items() if source_dtypes.get(name, dtype) != dtype]
    for path in {output_files[name] for name in cast_names}:
        tensors = load_file(path)
        for name in tensors.keys() & cast_names:
            tensor, source = tensors[name], _read_tensor(source_files[name], name)
            candidates = (source, tensor.to(source.dtype), tensor)
            tensors[name] = next((value for value in candidates if torch.equal(value.to(tensor.dtype), tensor)), tensor)
        with atomic_file(path) as staging_file:
            save_file(tensors, staging_file, metadata={"format": "pt"})


def copy_processor_files(source_names: list[str], output_directory: Path) -> None:
    """Copy each of PROCESSOR_FILES that `output_directory` lacks from the first source that has it."""
    for source_name in filter(locate_source, source_names):
        for file_name in PROCESSOR_FILES:
            if (output_directory / file_name).exists():
                continue
            source_file = cached_file(
                source_name,
                file_name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
            if source_file is not None:
                shutil.copyfile(source_file, output_directory / file_name)
