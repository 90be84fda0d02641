"""Moves the embeddings of tokens that occur mostly in the forget set back to `base`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.models.tokenization import Example


def _count_token_occurrences(examples: Sequence[Example], size: int, *, answers_only: bool) -> Tensor:
    tokens = [token for example in examples for token in (example.answer if answers_only else example.tokens)]
    return torch.bincount(torch.tensor(tokens), minlength=size).double()[:size]


@torch.no_grad()
def compute_embedding_updates(job: CausalLMJob, model: Any) -> dict[nn.Parameter, tuple[Tensor, Tensor]]:
    """Return, for each embedding matrix, the forget set's token ids and the updates that move their rows to `base`.

    Training also gives all unused tokens a common drift, which the target includes.
    """
    inputs = model.get_input_embeddings(), job.base.get_input_embeddings(), False
    outputs = model.get_output_embeddings(), job.base.get_output_embeddings(), True
    updates = {}
    for layer, base_layer, is_output in (inputs, outputs):  # the latter takes precedence if they are tied
        if layer is None or not layer.weight.requires_grad or layer.weight.shape[1] != base_layer.weight.shape[1]:
            continue
        weight, base_weight = layer.weight, base_layer.weight
        count = partial(_count_token_occurrences, size=min(len(weight), len(base_weight)), answers_only=is_output)
        forget_counts, retain_counts = count(job.forgotten), count(job.retained)
        token_ids, unused_ids = forget_counts.nonzero()[:, 0], (forget_counts + retain_counts == 0).nonzero()[:4096, 0]
        # A token that a sample of the retain set lacks may occur in the rest of it.
        retain_counts = (retain_counts + 0.5) * max(1.0, len(job.retain_indices) / len(job.retained)) - 0.5
        change, drift = (
            weight[ids].float() - base_weight[ids].to(weight.device).float() for ids in (token_ids, unused_ids)
        )
        fractions = (forget_counts / (forget_counts + retain_counts))[token_ids, None].square().to(change)
        updates[weight] = (token_ids, -fractions * (change - (drift.mean(0) if len(unused_ids) else 0)))
    return updates
