"""Write a Hugging Face model to a directory that `from_pretrained` loads with the same tensors."""

import copy
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from untrain.models.adapters import PEFT_PREFIX, delete_adapter_state, get_applied_adapters, get_transformers_model
from untrain.models.checkpoints import copy_processor_files, is_multimodal, read_unloaded_tensors, restore_stored_dtypes
from untrain.models.copies import clone_model, copy_without_adapter, has_adapter
from untrain.models.encoder_decoder import get_peft_task_type
from untrain.models.weights import get_weights_sources, has_same_weights, locate_source

MAX_SHARD_SIZE = "5GB"  # bounds the host memory that saving a model from a GPU needs
IRRELEVANT_SETTING = re.compile(r"^_|_token_id$|^(use_cache|architectures|pretraining_tp|transformers_version)$")


def _loses_precision_on_load(model: Any) -> bool:
    """Return whether `from_pretrained` would round a parameter by casting it to `model.dtype`."""
    float32_patterns = model._get_dtype_plan(model.dtype)
    return any(
        not torch.equal(weight.to(model.dtype).to(weight.dtype), weight)
        for name, weight in model.named_parameters()
        if weight.dtype != model.dtype and not any(re.search(pattern, name) for pattern in float32_patterns)
    )


def _clone_undeclared_ties(model: Any) -> dict[str, torch.Tensor]:
    """Return the state_dict. A tensor with several names is cloned, unless `from_pretrained` ties them again."""
    state, seen_addresses = dict(model.state_dict()), set()
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and name not in model.all_tied_weights_keys:
            if tensor.data_ptr() in seen_addresses:
                state[name] = tensor.clone()
            seen_addresses.add(tensor.data_ptr())
    return state


def _write_full_model(model: Any, directory: Path) -> None:
    model = clone_model(model)  # `save_pretrained` modifies the config
    if model._hf_peft_config_loaded:  # the caller merged an adapter that transformers had loaded
        delete_adapter_state(model)
    if model.can_generate():
        # `save_pretrained` rejects settings that `from_pretrained` accepts, such as `temperature` without `do_sample`.
        model.generation_config = transformers.GenerationConfig()
    state = _clone_undeclared_ties(model) | read_unloaded_tensors(model)
    model.save_pretrained(directory, state_dict=state, max_shard_size=MAX_SHARD_SIZE)
    if _loses_precision_on_load(model):
        model.config.dtype = torch.promote_types(model.dtype, torch.float32)
        model.config.save_pretrained(directory)
    else:
        restore_stored_dtypes(directory, model.name_or_path)


def _get_settings(model: Any) -> dict[str, Any]:
    """Return the dtype and the config entries that can affect the logits."""
    entries = model.config.get_text_config().to_dict()
    return {key: value for key, value in entries.items() if not IRRELEVANT_SETTING.search(key)} | {"dtype": model.dtype}


def _find_stored_base(base: Any) -> str | None:
    """Return the Hub name or absolute path from which `from_pretrained` gives exactly `base`, if there is one."""
    name = base.name_or_path
    directory = locate_source(name)
    if directory is None or (directory / ADAPTER_CONFIG_NAME).exists():
        return None
    with suppress(OSError, RuntimeError, ValueError):
        stored = type(base).from_pretrained(name)
        has_same_settings = _get_settings(stored) == _get_settings(base)
        if has_same_settings and has_same_weights(stored, base) and has_same_weights(base, stored):
            return str(directory.resolve()) if Path(name).is_dir() else str(name)
    return None


def _write_adapter(model: Any, directory: Path, final_directory: Path) -> None:
    """Write the adapter, and beside it the weights under it unless an existing checkpoint has exactly those."""
    [adapter_name] = get_applied_adapters(model)
    config, base = copy.deepcopy(model.peft_config[adapter_name]), copy_without_adapter(model)
    stored_base = _find_stored_base(base)
    if stored_base is None:
        _write_full_model(base, directory)
    config.base_model_name_or_path = stored_base or str(final_directory)
    config.task_type, config.inference_mode = get_peft_task_type(model.config), True
    if isinstance(getattr(config, "init_lora_weights", None), str):
        config.init_lora_weights = True  # PiSSA and OLoRA would modify the base weights again on load
    config.save_pretrained(directory)
    state = peft.get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False)
    # PEFT writes a DoRA magnitude without ".weight" and reads either name, but transformers reads only the full one.
    tensors = {
        PEFT_PREFIX + re.sub("(?<=lora_magnitude_vector)$", ".weight", name): tensor.cpu().contiguous().clone()
        for name, tensor in state.items()
    }
    save_file(tensors, directory / ADAPTER_SAFE_WEIGHTS_NAME, metadata={"format": "pt"})


def export_pretrained(module: Any, preprocessor: Any, directory: Path, final_directory: Path) -> None:
    """Write `module` and its tokenizer or processor to `directory`, which will be renamed to `final_directory`."""
    model = get_transformers_model(module)
    directory.mkdir(exist_ok=True)
    if has_adapter(model):
        _write_adapter(model, directory, final_directory)
    else:
        _write_full_model(model, directory)
    if model.can_generate():
        model.generation_config.to_json_file(directory / GENERATION_CONFIG_NAME)
    preprocessor.save_pretrained(directory)
    if is_multimodal(model.config) and isinstance(preprocessor, transformers.PreTrainedTokenizerBase):
        # The last source is the base model of an adapter or of `fit`, whose settings the fine-tuning may override.
        sources = get_weights_sources(module)
        copy_processor_files([*sources[:-1], preprocessor.name_or_path, *sources[-1:]], directory)
