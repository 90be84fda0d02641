"""Load and validate the models of a request: their form, their consistency across ranks, and their memory use."""

import hashlib
import os
from contextlib import suppress
from typing import Any

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from untrain.data.text_dataset import TextRecords
from untrain.errors import InputError, UntrainError, format_values
from untrain.models.adapters import PEFT_PREFIX, get_transformers_model
from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.checkpoints import is_multimodal
from untrain.models.copies import (
    clone_model,
    copy_with_applied_adapters,
    copy_without_adapter,
    get_trainable_names,
    has_adapter,
    to_plain_model,
)
from untrain.models.loading import (
    get_language_model_class,
    load_complete_model,
    load_pretrained,
    resize_vocabulary,
    resolve_device,
)
from untrain.models.training_config import Training
from untrain.models.weights import (
    are_all_finite,
    compute_weights_digest,
    get_free_gpu_memory,
    get_tensor_shapes,
    get_tensor_state,
    has_same_weights,
    unwrap_module,
)
from untrain.parallel import launcher
from untrain.parallel.distributed import get_distributed_context
from untrain.tasks.data_split import DataSplit
from untrain.training.fsdp import validate_shardable

WRAPPER_CLASS_SUFFIXES = ("DataParallel", "DeepSpeedEngine")
TRAINING_BYTES_PER_PARAMETER = 16  # a float32 copy, its gradient and Adam's two moments
MODEL_COPY_COUNT = 3  # the unlearned model, and two auxiliary models of the audit
WEIGHTS_MISMATCH_MESSAGE = (
    "hold different weights for {}, so their gradients and scores cannot be added up. Load the same whole model in "
    "each. With --use_fsdp, that may take --fsdp_cpu_ram_efficient_loading false."
)
ROWS_MISMATCH_MESSAGE = (
    "were given different rows or ids, so they would not forget the same. Give each all of the rows, in one order: "
    "untrain divides them itself. A later request also needs the same UNTRAIN_HOME in each."
)
SETTINGS_MISMATCH_MESSAGE = "were given different {}, so they would not take the same steps. Give each the same."


def validate_rank_devices(model: Any) -> None:
    if get_distributed_context().world_size == 1:
        return
    device = model.device
    if f"{device.type}:" not in dist.get_backend_config() or device.type not in ("cpu", "cuda"):
        raise InputError(
            f"The model is on {device}, and the process group uses {dist.get_backend_config()}, which cannot reduce "
            "its gradients. Move it to this process's GPU, as by model.to(accelerator.device)."
        )
    gpu_uuids = get_distributed_context().all_gather_object(
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    )
    if len(set(gpu_uuids)) < len(gpu_uuids) and any(gpu_uuids):
        raise InputError(
            f"Two processes have the model on one device; here it is on {device}. Each needs a GPU of its own: use "
            "model.to(f\"cuda:{os.environ['LOCAL_RANK']}\"), or leave out --device."
        )
    if get_distributed_context().uses_fsdp:
        validate_shardable(model)


def validate_rank_model(model: Any, role: str) -> None:
    if get_distributed_context().world_size > 1:
        requires_grad = [weight.requires_grad for weight in model.parameters()]
        digest = compute_weights_digest(get_tensor_state(model))
        get_distributed_context().validate_same_on_all_ranks(
            {WEIGHTS_MISMATCH_MESSAGE.format(f"the {role}"): (digest, requires_grad)}
        )


def validate_rank_rows(split: DataSplit, other_sets: list[TextRecords]) -> None:
    if get_distributed_context().world_size > 1:
        split_indices = [indices.tolist() for indices in (split.forget_indices, split.retain_indices)]
        fingerprints = [split.fingerprints, *(records.fingerprints for records in other_sets)]
        get_distributed_context().validate_same_on_all_ranks(
            {ROWS_MISMATCH_MESSAGE: hashlib.sha256(repr((fingerprints, split_indices)).encode()).hexdigest()}
        )


def validate_rank_settings(**settings: Any) -> None:
    get_distributed_context().validate_same_on_all_ranks(
        {SETTINGS_MISMATCH_MESSAGE.format(f"`{name}`"): value for name, value in settings.items()}
    )


def compute_model_digest(module: Any) -> str:
    """A model with an adapter has the same digest with or without its PeftModel wrapper."""
    prefix = PEFT_PREFIX if has_adapter(module) else ""
    return compute_weights_digest(
        {prefix + name: tensor for name, tensor in get_tensor_state(get_transformers_model(module)).items()}
    )


def _validate_unwrapped(model: Any, role: str) -> None:
    if not isinstance(model, torch.nn.Module):
        return
    class_names = [type(module).__name__ for module in model.modules()]
    if any(isinstance(weight, DTensor) for weight in model.parameters()) or "FullyShardedDataParallel" in class_names:
        raise InputError(
            f"The {role} is already sharded, so no process has its whole weights. Load it whole, and leave out "
            "accelerator.prepare: under --use_fsdp, untrain shards the copy that it trains."
        )
    if wrappers := [name for name in class_names if name.endswith(WRAPPER_CLASS_SUFFIXES)]:
        raise InputError(
            f"The {role} is wrapped in {wrappers[0]}, and untrain divides the work itself. Pass the model inside: "
            "accelerator.unwrap_model(model), or model.module."
        )


def prepare_model(
    model: Any, tokenizer: Any, role: str, device: torch.device | None = None, comparison_model: Any = None
) -> Any:
    """Load and validate `model`. A name or path is loaded without its towers if `comparison_model` is text-only."""
    if isinstance(model, str | os.PathLike):
        text_only = comparison_model is not None and not is_multimodal(comparison_model.config)
        device_name = str(device) if device else None
        model = load_complete_model(os.fspath(model), "AutoModelForCausalLM", "auto", device_name, text_only=text_only)
    _validate_unwrapped(model, role)
    LanguageModel.from_model(model, tokenizer)
    if getattr(model, "is_quantized", False) or not all(weight.is_floating_point() for weight in model.parameters()):
        raise InputError(f"The {role} is quantised, so its weights cannot be changed. Load it in bfloat16 or float32.")
    if (
        any(weight.is_meta for weight in model.parameters())
        or len({weight.device for weight in model.parameters()}) > 1
    ):
        raise InputError(f"The {role} is offloaded, or split across several devices. Load it whole onto one.")
    if not are_all_finite(model.parameters()):
        raise InputError(f"The {role} has weights that are not finite, so its scores are undefined. Check the files.")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError(f"The {role} has a learned prompt, which cannot be merged. Remove it, or retrain it.")
    module = copy_with_applied_adapters(unwrap_module(model))
    return (
        module
        if device is None or module.device == device
        else clone_model(module, lambda weight: weight.to(device)).to(device)
    )


def _get_comparable_shapes(module: Any) -> dict[str, Any]:
    """Return the tensor shapes without the vocabulary dimension, since fine-tuning may add tokens."""
    plain = copy_without_adapter(module) if has_adapter(module) else module
    size = get_vocabulary_size(plain)
    return {name: shape[1:] if shape[:1] == (size,) else shape for name, shape in get_tensor_shapes(plain).items()}


def validate_same_architecture(other: Any, model: Any, role: str) -> None:
    expected, actual = _get_comparable_shapes(model), _get_comparable_shapes(other)
    if different_names := [name for name in {**expected, **actual} if expected.get(name) != actual.get(name)]:
        raise InputError(
            f"{role} is another architecture: it differs from the model in {format_values(different_names, 3)}. "
            "Its scores could not be compared, so give one of the same kind."
        )


def match_vocabulary_size(base: Any, model: Any) -> Any:
    """Return `base` with the mean embedding for each token that fine-tuning added."""
    size = get_vocabulary_size(model)
    if get_vocabulary_size(base) == size:
        return base
    resized = clone_model(to_plain_model(base), torch.clone)
    resize_vocabulary(resized, size)
    return resized


def load_control_model(source: Any, role: str, model: Any, tokenizer: Any, trained_models: list[Any]) -> Any:
    """Load and validate a model that never saw the forget set. Its weights must differ from all `trained_models`."""
    control = prepare_model(source, tokenizer, f"model given as {role}", model.device, comparison_model=model)
    validate_rank_model(control, f"model given as {role}")
    validate_same_architecture(control, model, role)
    # `get_peft_model` injects the adapter into its argument, which then lacks only the wrapper.
    if any(has_same_weights(*map(get_transformers_model, (control, trained))) for trained in trained_models):
        raise InputError(
            f"{role} has the same weights as the model that it is to be compared with, so it is no control. "
            "Fine-tuning changes a model in place: load the other weights again, and pass those."
        )
    return control


def prepare_control_model(source: Any, role: str, model: Any, tokenizer: Any, trained_models: list[Any]) -> Any:
    """Return the result of `load_control_model` with the vocabulary size of `model`, or None without a `source`."""
    if source is None:
        return None
    return match_vocabulary_size(load_control_model(source, role, model, tokenizer, trained_models), model)


def describe_memory_shortfall(
    parameter_count: int,
    trainable_count: int,
    itemsize: int,
    device: torch.device,
    training: Training,
    unloaded_bytes: int = 0,
) -> str | None:
    """Return an error message if memory is insufficient. `unloaded_bytes` is the size of a model not yet loaded."""
    distributed, process_count, is_gpu = (
        get_distributed_context(),
        launcher.get_local_world_size(),
        device.type == "cuda",
    )
    free_bytes = get_free_gpu_memory(device) if is_gpu else psutil.virtual_memory().available / process_count
    model_bytes = unloaded_bytes + MODEL_COPY_COUNT * parameter_count * (itemsize if is_gpu else 4)
    bytes_per_parameter: float = TRAINING_BYTES_PER_PARAMETER
    if distributed.uses_fsdp:  # it shards the training state, but the trained weights are whole before and after
        bytes_per_parameter = max(bytes_per_parameter / distributed.world_size, 4 + 4 / distributed.world_size)
    required_bytes = model_bytes + (0 if training.lora else bytes_per_parameter * trainable_count)
    if required_bytes <= free_bytes:
        return None
    remedy = (
        "Train an adapter, with Training(lora=16) or --lora 16."
        if model_bytes < free_bytes
        else "Use a larger machine."
    )
    location = "on the GPU" if is_gpu else "for each process" if process_count > 1 else "on the machine"
    return (
        f"A model of {parameter_count / 1e6:,.0f} million weights needs about {required_bytes / 2**30:,.1f} GiB to be "
        f"trained and audited, and {free_bytes / 2**30:,.1f} GiB is free {location}. {remedy}"
    )


def validate_memory(model: Any, training: Training) -> None:
    names = get_trainable_names(model)
    trainable_count = sum(weight.numel() for name, weight in model.named_parameters() if not names or name in names)
    parameter_count = sum(weight.numel() for weight in model.parameters())
    if message := describe_memory_shortfall(
        parameter_count, trainable_count, model.dtype.itemsize, model.device, training
    ):
        raise UntrainError(message)


def load_for_training(name: str, device: str | None, training: Training) -> tuple[Any, Any]:
    """Return the model in its saved dtype, and its tokenizer. The memory is checked before the weights are read."""
    target_device = resolve_device(device)
    with suppress(OSError, ValueError, KeyError):  # an adapter has no configuration; loading reports other errors
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            meta_model = get_language_model_class(config).from_config(config, trust_remote_code=False)
        count = meta_model.num_parameters()
        itemsize = meta_model.dtype.itemsize
        if message := describe_memory_shortfall(count, count, itemsize, target_device, training, count * itemsize):
            raise UntrainError(message)
    return load_pretrained(name, "AutoModelForCausalLM", "auto", str(target_device))
