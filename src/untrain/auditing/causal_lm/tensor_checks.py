"""The tensors of a language model that may hold the forget set where no attack reaches them."""

import re
from typing import Any

import torch

from untrain.auditing.causal_lm.context import CausalLMAuditContext, read_all_tensors
from untrain.auditing.decision import CheckOutcomes
from untrain.auditing.tensor_accounting import create_tensor_veto, list_carried_over_tensors
from untrain.models.copies import copy_for_inference, to_plain_model
from untrain.models.encoder_decoder import compute_probe_logits
from untrain.models.tensor_sources import find_unexplained_tensors, has_equal_values
from untrain.models.unused_tensors import find_unused_tensors
from untrain.tasks.causal_lm.request import CausalLMRequest

PROBE_TOKEN_COUNT = 32
EXPERT_INDEX = re.compile(r"(?<=\.experts\.)[a-z_]*\d+")


def _find_unreached_tensors(model: Any, names: list[str], request: CausalLMRequest) -> list[str]:
    """Return those of `names` that the logits of a forget row do not depend on."""
    copy = copy_for_inference(model)
    token_ids = torch.tensor([request.forget_set.flat_examples[0].tokens[:PROBE_TOKEN_COUNT]], device=copy.device)
    unused_names = find_unused_tensors(copy, names, lambda: compute_probe_logits(copy, token_ids))
    # An expert that these tokens are not routed to is reached by others.
    used_patterns = {EXPERT_INDEX.sub("", name) for name in set(names) - set(unused_names)}
    return [name for name in unused_names if EXPERT_INDEX.sub("", name) not in used_patterns]


def _find_unaudited_tensors(context: CausalLMAuditContext, names: list[str]) -> list[str]:
    """Return those of `names` that equal no reference model's, and that no audited output depends on.

    Examples are a fine-tuned vision tower, a frozen copy and an MTP head.
    """
    model = to_plain_model(context.unlearned.module)
    tensors, loaded_names = read_all_tensors(model), model.state_dict().keys()
    for reference in (read_all_tensors(scorer.module) for scorer in context.reference_models):
        names = [name for name in names if not has_equal_values(tensors[name], reference.get(name))]
    unloaded = [name for name in names if name not in loaded_names]
    loaded = find_unexplained_tensors(model, [name for name in names if name in loaded_names], {})
    return (_find_unreached_tensors(model, loaded, context.request) if loaded else []) + unloaded


def check_tensors(context: CausalLMAuditContext) -> CheckOutcomes:
    names = list_carried_over_tensors(context.tensor_sources)
    return create_tensor_veto(names if context.is_exact else _find_unaudited_tensors(context, names))
