"""Replace a language model's output layer, which undoes a logit bias or any other edit of that layer."""

from typing import Any

import torch
from torch import Tensor

from untrain.models.copies import clone_model, to_plain_model


def _get_output_tensors(module: Any) -> dict[str, Tensor]:
    layer = module.get_output_embeddings()
    return {} if layer is None else dict(layer.named_parameters())


def has_same_output_layer(module: Any, other: Any) -> bool:
    tensors, other_tensors = (_get_output_tensors(to_plain_model(model)) for model in (module, other))
    return tensors.keys() == other_tensors.keys() and all(
        torch.equal(tensor, other_tensors[name].to(tensor)) for name, tensor in tensors.items()
    )


def copy_with_output_layer(module: Any, source: Any) -> Any:
    """Return a copy of `module` with the output layer of `source`. Tied input embeddings change with it.

    A bias that `source` lacks becomes 0.
    """
    copy, source_tensors = clone_model(to_plain_model(module)), _get_output_tensors(to_plain_model(source))
    for name, tensor in _get_output_tensors(copy).items():
        replacement = source_tensors.get(name, torch.zeros_like(tensor))
        if replacement.shape == tensor.shape:
            tensor.data = replacement.detach().to(tensor)
    return copy
