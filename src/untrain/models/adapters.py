"""PEFT adapters in a PeftModel or injected into a transformers model. Functions here modify the module in place.

They never write into a tensor's storage, so a result of `clone_model`, which shares storage, is safe to pass.
"""

from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from untrain.errors import InputError

PEFT_PREFIX = "base_model.model."  # of tensor names in a PeftModel and in an adapter file

AdapterLayer = BaseTunerLayer | AuxiliaryTrainingWrapper


def get_transformers_model(module: Any) -> Any:
    """Return the model inside a PEFT wrapper, with its adapter layers, or `module` if it has no wrapper."""
    if isinstance(module, peft.PeftMixedModel):
        return module.base_model.model
    return module.get_base_model() if isinstance(module, peft.PeftModel) else module


def _find_adapter_layers(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost adapter layers with their paths."""
    for name, child in module.named_children():
        if isinstance(child, AdapterLayer):
            yield f"{prefix}{name}", child
        else:
            yield from _find_adapter_layers(child, f"{prefix}{name}.")


def _get_tuner_layers(module: Any) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer)]


def _get_applied_names(layer: Any) -> list[str]:
    """Return the adapters that affect the output of `layer`."""
    if isinstance(layer, TrainableTokensWrapper):
        return _get_applied_names(layer.token_adapter)
    if layer.disable_adapters:
        return []
    if isinstance(layer, ModulesToSaveWrapper):
        return [name for name in layer.active_adapters if name in layer.modules_to_save]
    available = layer._all_available_adapter_names()
    return [name for name in layer.merged_adapters or layer.active_adapters if name in available]


def get_applied_adapters(module: Any) -> list[str]:
    """Return the names of the adapters that affect the output of `module`."""
    layers = (layer for layer in module.modules() if isinstance(layer, AdapterLayer))
    return list(dict.fromkeys(name for layer in layers for name in _get_applied_names(layer)))


def can_keep_adapter(module: Any) -> bool:
    """Return whether `from_pretrained` can restore the adapters: it loads one, and no state outside its layers."""
    configs = [get_transformers_model(module).peft_config[name] for name in get_applied_adapters(module)]
    has_external_state = any(isinstance(config, peft.AdaLoraConfig | peft.VeraConfig) for config in configs)
    return len(configs) <= 1 and not has_external_state


def _clone_base_parameters(layer: Any) -> None:
    """Give the layer under an adapter its own parameters, which unties them from any other layer."""
    for sublayer in layer.get_base_layer().modules():
        for name, weight in list(sublayer.named_parameters(recurse=False)):
            setattr(sublayer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))


def _update_embedding_tie(model: Any) -> None:
    """Tie input and output embeddings again if their values are equal, and otherwise untie them in the config."""
    configs = (model.config, model.config.get_text_config())
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if layers[1] is None:
        return
    # Under an adapter the tie concerns the layers that it wraps.
    source, target = (getattr(layer, "original_module", getattr(layer, "base_layer", layer)) for layer in layers)
    if torch.equal(source.weight, target.weight):
        source.weight.requires_grad_(source.weight.requires_grad or target.weight.requires_grad)
        target.weight = source.weight
        return
    for config in configs:
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _unload_layer(layer: Any, *, merge: bool) -> Any:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge:
        layer.merge()
    return layer.get_base_layer()


def delete_adapter_state(model: Any) -> None:
    """Make `save_pretrained` treat a model without adapter layers as a plain one."""
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False
    # `load_adapter` replaces these renamings with the adapter's, which `save_pretrained` would apply in reverse.
    vars(model).pop("_weight_conversions", None)


@torch.no_grad()
def _merge_layer(layer: Any) -> Any:
    """Return the plain layer with the output of `layer`. The parameters that the adapter modifies are trainable."""
    if isinstance(layer, ModulesToSaveWrapper):
        return _unload_layer(layer, merge=True).requires_grad_()
    tuner_layer = _get_tuner_layers(layer)[0]
    _clone_base_parameters(tuner_layer)
    base_layer = tuner_layer.get_base_layer()
    dtype = next(base_layer.parameters()).dtype
    layer.to(torch.promote_types(dtype, torch.float32))  # round once, after the sum
    is_linear = isinstance(base_layer, nn.Linear | Conv1D)
    if is_linear and len(_get_applied_names(layer)) > 1 and any(getattr(layer, "use_dora", {}).values()):
        # The forward pass normalizes each DoRA adapter against the base weight, but `merge` against the running sum.
        identity = torch.eye(layer.in_features).to(base_layer.weight)
        transposed = layer(identity) - layer(torch.zeros_like(identity[:1]))  # [inputs, outputs]
        base_layer.weight.copy_(transposed if isinstance(base_layer, Conv1D) else transposed.T)
        plain = base_layer
    else:
        plain = _unload_layer(layer, merge=True)
    for name, weight in plain.to(dtype).named_parameters():
        weight.requires_grad_(weight.requires_grad or not name.endswith("bias"))
    return plain


def unload_adapters(module: Any, *, merge: bool) -> Any:
    """Return the plain transformers model, with the adapters merged or discarded. Call `normalize_adapters` first."""
    model = get_transformers_model(module)
    for path, layer in list(_find_adapter_layers(model)):
        try:
            model.set_submodule(path, _merge_layer(layer) if merge else _unload_layer(layer, merge=False))
        except torch.OutOfMemoryError:
            raise
        except (NotImplementedError, RuntimeError) as error:
            raise InputError(
                f"The adapter on {path!r} cannot be merged ({error}), so no plain model has its outputs. "
                "Fine-tune with an adapter type that PEFT can merge, such as LoRA."
            ) from error
    delete_adapter_state(model)
    _update_embedding_tie(model)
    return model


def _unmerge_layers(model: Any) -> None:
    """Undo `merge_adapter`, and keep the output of each layer."""
    layers = [layer for layer in _get_tuner_layers(model) if layer.merged]
    for layer in layers:
        names = list(layer.merged_adapters)
        if layer.disable_adapters:  # its next forward pass would unmerge, for the layers tied to it too
            for weight in layer.get_base_layer().parameters():
                weight.data = weight.data.clone()
        else:
            _clone_base_parameters(layer)
        layer.unmerge()
        layer.set_adapter(names)
    if layers:
        _update_embedding_tie(model)


def normalize_adapters(module: Any) -> Any:
    """Return a model with the same output whose adapters are all enabled, active, unmerged and trainable.

    An adapter that does not affect the output is deleted, since it may hold training records that no audit sees.
    If none remains, the result is a plain, fully trainable transformers model.
    """
    model = get_transformers_model(module)
    _unmerge_layers(model)
    applied = get_applied_adapters(model)
    if not applied:
        return unload_adapters(model, merge=False).requires_grad_()
    for path, layer in list(_find_adapter_layers(model)):
        sublayers = [sublayer for sublayer in layer.modules() if isinstance(sublayer, AdapterLayer)]
        if not any(map(_get_applied_names, sublayers)):
            model.set_submodule(path, _unload_layer(layer, merge=False))
            continue
        for sublayer in sublayers:
            names = _get_applied_names(sublayer)
            if isinstance(sublayer, BaseTunerLayer):
                for name in set(sublayer._all_available_adapter_names()) - set(names):
                    sublayer.delete_adapter(name)
            elif isinstance(sublayer, ModulesToSaveWrapper):
                for name in set(sublayer.modules_to_save) - set(names):
                    sublayer.delete_adapter(name, names)
            sublayer.set_adapter(names)  # an adapter that was loaded for inference is frozen
    for name in set(model.peft_config) - set(applied):
        del model.peft_config[name]
    if module is not model:
        module.active_adapter, module.base_model.active_adapter = applied[0], applied
    bias_modes = {getattr(config, "bias", "none") for config in model.peft_config.values()} - {"none"}
    for layer in model.modules() if "all" in bias_modes else _get_tuner_layers(model) if bias_modes else ():
        if isinstance(bias := getattr(layer, "bias", None), nn.Parameter):
            bias.requires_grad_()
    return module
