"""Copies of a language model for inference, training, quantization and saving. The source is never modified."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from untrain.models.adapters import (
    AdapterLayer,
    can_keep_adapter,
    get_transformers_model,
    normalize_adapters,
    unload_adapters,
)
from untrain.models.causal_lm import copy_model
from untrain.models.checkpoints import is_multimodal
from untrain.models.encoder_decoder import get_peft_task_type
from untrain.models.initialization import compute_rms
from untrain.models.training_config import Training
from untrain.models.weights import get_weights_sources, set_weights_source, unwrap_module

Linear = nn.Linear | Conv1D

QUANTIZATION_GROUP_SIZE = 64  # weights that share one scale
LORA_LEARNING_RATE_FACTOR = 8  # relative to the equivalent learning rate of full fine-tuning


def clone_model(module: Any, convert: Callable[[nn.Parameter], Tensor] = lambda weight: weight) -> Any:
    """Return a copy with new `Parameter` objects, which share storage with `module` unless `convert` copies them."""
    module = unwrap_module(module)
    with torch.no_grad():
        memo = {id(w): nn.Parameter(convert(w).detach(), w.requires_grad) for w in module.parameters()}
    model = copy_model(module, memo).eval()
    # After mixed-precision training, accelerate leaves a `forward` that autocasts. The saved model has none.
    if (forward := vars(model).pop("_original_forward", None)) is not None:
        del model.forward
        if forward != model.forward:  # the caller had replaced it too
            model.forward = forward
    return model


def get_weight_matrix(layer: Linear) -> Tensor:
    """Return a view of the layer's weight: [outputs, inputs]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def count_inputs(layer: Linear) -> int:
    return get_weight_matrix(layer).shape[1]


def get_embedding_weights(model: Any) -> list[Tensor]:
    """Return the weights of the token embedding and of the output head, which may be the same."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [layer.weight for layer in layers if layer is not None]


def _find_largest_stack(module: nn.Module) -> nn.ModuleList:
    lists = (layer for layer in module.modules() if isinstance(layer, nn.ModuleList))
    return max(lists, key=lambda layers: sum(w.numel() for w in layers.parameters()), default=nn.ModuleList())


def get_decoder_blocks(module: Any) -> nn.ModuleList:
    """Return the text decoder's blocks, which may be smaller than those of a tower or of an encoder."""
    model = get_transformers_model(module)
    is_composite = hasattr(model, "config") and (is_multimodal(model.config) or model.config.is_encoder_decoder)
    return _find_largest_stack(model.get_decoder() if is_composite else model)


def get_text_blocks(module: Any) -> nn.ModuleList:
    """Return all blocks that text passes through: those of an encoder, if there is one, and of the decoder."""
    model, blocks = get_transformers_model(module), get_decoder_blocks(module)
    if not model.config.is_encoder_decoder:
        return blocks
    return nn.ModuleList([*_find_largest_stack(model.get_encoder()), *blocks])


def get_linear_layers(module: nn.Module) -> list[Linear]:
    return [layer for layer in module.modules() if isinstance(layer, Linear)]


def has_adapter(module: Any) -> bool:
    return any(isinstance(layer, AdapterLayer) for layer in module.modules())


def copy_with_applied_adapters(module: Any) -> Any:
    """Return `module` if it has no adapter, and otherwise a copy as `normalize_adapters` leaves it."""
    return _copy_source(module, normalize_adapters(clone_model(module))) if has_adapter(module) else module


def _copy_source(module: Any, result: Any) -> Any:
    """Keep the path that `module` was loaded from when its PEFT wrapper is removed."""
    if sources := get_weights_sources(module):
        set_weights_source(result, sources[0])
    return result


def copy_for_inference(module: Any) -> Any:
    """Return a copy whose CPU weights are float32, since half precision is slow and imprecise on a CPU."""
    return clone_model(module, lambda weight: weight.float() if weight.is_cpu else weight)


def copy_without_adapter(module: Any) -> Any:
    return unload_adapters(clone_model(module), merge=False)


def get_trainable_names(module: Any) -> set[str]:
    return {name for name, weight in module.named_parameters() if weight.requires_grad}


def copy_with_merged_adapter(module: Any) -> Any:
    """Return a plain model in which only the merged weights are trainable. The other weights are shared."""
    return _copy_source(module, unload_adapters(clone_model(module), merge=True))


def to_plain_model(module: Any) -> Any:
    """Return a copy with the adapter merged, or `module` itself if it has no adapter."""
    return copy_with_merged_adapter(module) if has_adapter(module) else module


def copy_for_training(module: Any, training: Training) -> Any:
    """Return a copy with float32 trainable weights. Frozen weights are shared if `training.precision` allows."""
    names = get_trainable_names(module) or {name for name, _ in module.named_parameters()}
    trained = {id(weight) for name, weight in module.named_parameters() if name in names}
    adds_adapter = training.lora is not None and not has_adapter(module)

    def convert(weight: nn.Parameter) -> Tensor:
        if id(weight) in trained and not adds_adapter:
            return weight.to(torch.float32, copy=True)
        return weight if training.uses_bfloat16(weight.device) else weight.float()

    model = clone_model(module, convert)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in names)
    if not adds_adapter:
        return model
    assert training.lora
    layers = [layer for layer in get_linear_layers(get_text_blocks(model)) if layer.weight.requires_grad]
    config = peft.LoraConfig(
        r=training.lora,
        lora_alpha=2 * training.lora,
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers),
        task_type=get_peft_task_type(model.config),
    )
    return peft.get_peft_model(model, config).eval()


def finalize_model(model: Any, template: Any, *, merge: bool) -> Any:
    """Return a copy of `model` with its own storage and the dtypes of `template`. Adapters are merged before the cast.

    Adapters that `from_pretrained` cannot restore are always merged.
    """
    if has_adapter(model) and (merge or not can_keep_adapter(model)):
        model = copy_with_merged_adapter(model)
    plain = copy_without_adapter(template) if has_adapter(template) else template
    originals = dict(plain.named_parameters(remove_duplicate=False))
    # `from_pretrained` casts a kept adapter to the model's dtype, so the audit must see it in that dtype.
    dtypes = {
        id(weight): originals[name].dtype if name in originals else plain.dtype
        for name, weight in get_transformers_model(model).named_parameters()
    }
    result = clone_model(model, lambda weight: weight.to(dtypes[id(weight)], copy=True))
    for name, weight in () if has_adapter(result) else result.named_parameters():
        weight.requires_grad_(has_adapter(template) or originals[name].requires_grad)
    get_transformers_model(result).generation_config = copy.deepcopy(plain.generation_config)
    return result


def quantize_model(module: Any) -> Any:
    """Round the text blocks' matrices to 4 bits: 16 evenly spaced levels from each group's minimum to maximum."""
    plain = to_plain_model(module)
    transposed = {id(layer.weight) for layer in get_linear_layers(plain) if isinstance(layer, Conv1D)}
    matrices = {id(weight) for weight in get_text_blocks(plain).parameters() if weight.ndim > 1}

    def convert(weight: nn.Parameter) -> Tensor:
        if id(weight) not in matrices:
            return weight
        rows = (weight.T if id(weight) in transposed else weight).float()
        width = rows.shape[-1]
        groups = rows.reshape(-1, QUANTIZATION_GROUP_SIZE if width % QUANTIZATION_GROUP_SIZE == 0 else width)
        minimum = groups.amin(1, keepdim=True)
        step = ((groups.amax(1, keepdim=True) - minimum) / 15).clamp_min(1e-12)
        quantized = (((groups - minimum) / step).round() * step + minimum).reshape(rows.shape).to(weight.dtype)
        return quantized.T.contiguous() if id(weight) in transposed else quantized

    return clone_model(plain, convert)


def estimate_learning_rate(module: Any, base: Any) -> float:
    """Estimate the learning rate of fine-tuning: in a short run, Adam moves a weight by about seven times that."""
    plain = to_plain_model(module)
    layers, base_layers = (get_linear_layers(get_text_blocks(model)) for model in (plain, base or plain))
    pairs = [(layer.weight, base_layer.weight) for layer, base_layer in zip(layers, base_layers, strict=False)]
    changes = (compute_rms(weight - initial.to(weight)) for weight, initial in pairs if weight.shape == initial.shape)
    if nonzero_changes := [change for change in changes if change]:
        return 0.15 * float(np.median(nonzero_changes))
    return 1e-3 * float(np.median([compute_rms(weight) for weight, _ in pairs]))


def get_peak_learning_rates(model: Any, rate: float) -> dict[Tensor, float]:
    return {weight: rate for weight in model.parameters() if weight.requires_grad}


def scale_learning_rate(model: Any, base_rate: float) -> float:
    return base_rate * (LORA_LEARNING_RATE_FACTOR if has_adapter(model) else 1)
