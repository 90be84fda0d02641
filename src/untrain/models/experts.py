"""The experts of a mixture-of-experts layer, which transformers stores as fused 3D parameters of one module."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def has_replicated_input(experts: nn.Module) -> bool:
    """Return whether `experts` receives a copy of all tokens for each expert, times the routing weights, as in Llama 4.

    Its input and its output are [experts × tokens, hidden size], with zeros where a token is not routed to an expert.
    """
    return type(experts).__name__ == "Llama4TextExperts"


def is_fused_experts(module: nn.Module) -> bool:
    """Return whether `module` has an experts interface of transformers, and is linear in its `down_proj`."""
    weight = getattr(module, "down_proj", None)
    return (
        isinstance(weight, nn.Parameter)
        and weight.ndim == 3
        and weight.is_floating_point()
        and (hasattr(module, "is_transposed") or has_replicated_input(module))
        and not getattr(module, "has_post_expert_norm", False)
    )


def get_expert_matrices(experts: Any, weight: Tensor) -> Tensor:
    """Return a view of `weight`, a parameter of `experts`: [experts, outputs, inputs]."""
    return weight.mT if has_replicated_input(experts) or experts.is_transposed else weight


def _iterate_replicated_activations(experts: Any, hidden: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    is_routed = hidden.any(1).view(len(experts.down_proj), -1)
    for index in is_routed.any(1).nonzero()[:, 0].tolist():
        rows = index * is_routed.shape[1] + is_routed[index].nonzero()[:, 0]
        gate, up = (hidden[rows] @ experts.gate_up_proj[index]).chunk(2, dim=1)
        yield index, rows, up * experts.act_fn(gate)


def _iterate_indexed_activations(
    experts: Any, hidden: Tensor, expert_indices: Tensor, routing_weights: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """`hidden` is [tokens, hidden size]. `expert_indices` and `routing_weights` are [tokens, top k]."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    matrices = get_expert_matrices(experts, getattr(experts, name))
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    for index in expert_indices.unique().tolist():
        if index < len(matrices):  # a larger index marks an empty slot
            tokens, slots = (expert_indices == index).nonzero(as_tuple=True)
            bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
            activations = activate(nn.functional.linear(hidden[tokens], matrices[index], bias))
            yield index, tokens, activations * routing_weights[tokens, slots, None]


def iterate_expert_activations(experts: Any, *arguments: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each selected expert's index, the rows of `experts(*arguments)` that it adds to, and its `down_proj` input.

    That input includes the routing weights.
    """
    if has_replicated_input(experts):
        return _iterate_replicated_activations(experts, *arguments)
    return _iterate_indexed_activations(experts, *arguments)
