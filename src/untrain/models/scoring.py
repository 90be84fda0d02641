"""Teacher-forced scoring of answer tokens. The output head runs on those tokens only.

Examples are packed into one sequence without padding, and each shared prefix is computed once. Only attention needs
the example boundaries, so a custom attention function gathers each example's tokens into a padded batch.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from untrain.models.causal_lm import LanguageModel, create_model_view, get_vocabulary_size
from untrain.models.encoder_decoder import create_padded_inputs, mask_last_positions
from untrain.models.tokenization import Example
from untrain.parallel.distributed import get_distributed_context
from untrain.stats.intervals import Floats

IGNORED_ATTENTION_ARGUMENTS = {"position_ids", "cache_position", "position_embeddings"}
LOGIT_TOLERANCES = {4: 2e-3, 2: 0.1}  # by the dtype's size in bytes, relative to the logits' standard deviation
PACKED_ATTENTION_NAME = "untrain_packed"
CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 1024, 4096


class UnsupportedAttentionError(Exception):
    """The model uses an attention feature that untrain's attention functions do not implement."""


class StopForward(Exception):
    """A hook raises it to skip the rest of a forward pass."""


def validate_attention_arguments(mask: Any, kwargs: dict[str, Any]) -> None:
    tensors = {name for name, value in {**kwargs, "a mask": mask}.items() if isinstance(value, torch.Tensor)}
    if unknown := tensors - IGNORED_ATTENTION_ARGUMENTS:
        raise UnsupportedAttentionError(f"its attention takes {', '.join(sorted(unknown))}")


def get_unsupported_attention_reason(module: Any, windows: set[int | None], max_length: int) -> str | None:
    """Return why attention that supports the sliding `windows` cannot replace the model's, if a probe would miss it."""
    if not module._supports_attention_backend:
        return "its attention cannot be replaced"
    if any(getattr(config, "alora_invocation_tokens", None) for config in getattr(module, "peft_config", {}).values()):
        return "its adapter is activated by invocation tokens"
    config = module.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    if unsupported := set(layer_types or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers with {', '.join(sorted(unsupported))}"
    window = getattr(config, "sliding_window", None)
    is_sliding = window and window < max_length and (layer_types is None or "sliding_attention" in layer_types)
    if is_sliding and window not in windows:
        return "its sliding window is applied through a mask"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope" and max_length > settings.get("original_max_position_embeddings", 0):
            return "its position encoding changes with the length of a batch"
    return None


def get_probe_tokens(module: Any) -> list[int]:
    """Return four token ids, evenly spaced in the vocabulary."""
    return [get_vocabulary_size(module) * index // 5 for index in range(1, 5)]


def are_logits_close(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether two [rows, vocabulary] tensors are equal up to the rounding error of `dtype`."""
    tolerance = LOGIT_TOLERANCES[2 if dtype.itemsize < 4 else 4]
    return bool((logits.float() - expected.float()).std(1).max() <= tolerance * expected.float().std(1).min())


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor  # [nodes]
    position_ids: Tensor  # [nodes]
    node_indices: Tensor  # [examples, max length]: the node of each token
    padded_indices: Tensor  # [nodes]: one index of each node in the flattened `node_indices`
    scored_nodes: Tensor  # [answer tokens]: the nodes that predict them

    @classmethod
    def from_examples(cls, examples: Sequence[Example], device: torch.device) -> "PackedBatch":
        width = max(len(example.tokens) for example in examples) - 1  # a last token predicts nothing
        children: dict[tuple[int, int], int] = {}
        tokens, positions, padded_indices, scored_nodes = (list[int]() for _ in range(4))
        nodes = []
        for row, example in enumerate(examples):
            node, path = -1, []
            for position, token in enumerate(example.tokens[:-1]):
                node = children.setdefault((node, token), len(children))
                path.append(node)
                if node == len(tokens):
                    tokens.append(token)
                    positions.append(position)
                    padded_indices.append(row * width + position)
            scored_nodes += path[example.start - 1 :]
            nodes.append(path + path[-1:] * (width - len(path)))
        columns = tokens, positions, nodes, padded_indices, scored_nodes
        return cls(*(torch.tensor(column, device=device) for column in columns))


def _compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    pack: PackedBatch | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # query: [1, heads, nodes, width]; key and value: [1, kv heads, nodes, width]
    validate_attention_arguments(attention_mask, kwargs)
    if pack is None or softcap is not None:
        raise UnsupportedAttentionError("its attention uses soft-capping, or does not receive the `pack` argument")
    indices = pack.node_indices
    query, key, value = (
        states[0].transpose(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
        for states in (query, key, value)
    )
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    output = output.transpose(1, 2).flatten(0, 1).index_select(0, pack.padded_indices)  # [nodes, heads, width]
    return output[None], None


AttentionInterface.register(PACKED_ATTENTION_NAME, _compute_packed_attention)


@dataclass(frozen=True)
class TokenOutputs:
    """A model's outputs on the answer tokens of one micro-batch. `forget_loss` receives it as `scored`.

    Attributes:
        examples: The examples of this micro-batch.
        logits: The logits that predict the answer tokens: [answer tokens, vocabulary].
        hidden: One layer's hidden states, if they were requested: [answer tokens, hidden size].
        batch: The examples of the whole batch. The means divide by its size, so that micro-batch losses add up.
    """

    examples: Sequence[Example]
    logits: Tensor
    hidden: Tensor | None
    batch: Sequence[Example]

    @cached_property
    def targets(self) -> Tensor:
        return torch.tensor([token for example in self.examples for token in example.answer], device=self.logits.device)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(example.answer) for example in self.examples], device=self.logits.device)

    @cached_property
    def log_probabilities(self) -> Tensor:
        return self.logits.log_softmax(1, dtype=torch.float32)

    @cached_property
    def nll(self) -> Tensor:
        """The negative log-likelihood of each answer token: [answer tokens]."""
        return nn.functional.nll_loss(self.log_probabilities, self.targets, reduction="none")

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of each next-token distribution: [answer tokens]."""
        return -(self.log_probabilities.exp() * self.log_probabilities).sum(1)

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Return the sum of per-token `values` over each answer: [examples]."""
        return torch.stack([answer.sum() for answer in values.split(self.lengths.tolist())])

    def token_mean(self, values: Tensor) -> Tensor:
        """Return the sum of per-token `values`, divided by the number of answer tokens in the whole batch."""
        return values.sum() / sum(len(example.answer) for example in self.batch)

    def example_mean(self, values: Tensor) -> Tensor:
        """Return the sum of per-example `values`, divided by the number of examples in the whole batch."""
        return values.sum() / len(self.batch)


def split_by_token_limit(sizes: Sequence[int], max_tokens: int) -> Iterator[slice]:
    """Yield consecutive slices whose `sizes` sum to at most `max_tokens`. A larger item gets a slice of its own."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > max_tokens:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


class SequenceScorer:
    """Scores examples through a view of `model`, so it sees weight updates. Dropout is disabled.

    Examples are packed if a probe shows that packing leaves the logits unchanged, and padded otherwise.
    """

    def __init__(self, model: LanguageModel, max_length: int, *, checkpointing: bool = False) -> None:
        self.model, self.device = model, model.device
        self.micro_batch_tokens = CPU_MICRO_BATCH_TOKENS if self.device.type == "cpu" else GPU_MICRO_BATCH_TOKENS
        self.module = create_model_view(model.module)
        self.is_packed = self._try_enable_packing(max_length)
        if not self.is_packed:
            self.module = create_model_view(model.module)
        for layer in self.module.modules() if checkpointing else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
                # The layer now refers to itself, which would keep its weights alive until a garbage collection.
                weakref.finalize(self, vars(layer).pop, "forward")

    @torch.no_grad()
    def _try_enable_packing(self, max_length: int) -> bool:
        a, b, c, d = get_probe_tokens(self.module)
        probe = [Example((a, b, c, d, a, b), 2), Example((a, b, d, c), 1), Example((c, a, a, d, b), 3)]
        if self.model.is_encoder_decoder or get_unsupported_attention_reason(self.module, set(), max_length):
            return False
        expected = self._forward_padded(probe, None)[0]
        try:
            self.module.set_attn_implementation(PACKED_ATTENTION_NAME)
            dtype = min(expected.dtype, self.module.dtype, key=lambda dtype: dtype.itemsize)
            return are_logits_close(self._forward_packed(probe, None)[0], expected, dtype)
        except Exception:
            return False

    def _forward_packed(self, examples: Sequence[Example], layer: int | None) -> tuple[Tensor, Tensor | None]:
        pack = PackedBatch.from_examples(examples, self.device)
        inputs = {"input_ids": pack.tokens[None], "position_ids": pack.position_ids[None]}
        output = self._call_module(layer, pack=pack, logits_to_keep=pack.scored_nodes, **inputs)
        hidden = None if layer is None else output.hidden_states[layer + 1][0, pack.scored_nodes]
        return output.logits.squeeze(0), hidden

    def _forward_padded(self, examples: Sequence[Example], layer: int | None) -> tuple[Tensor, Tensor | None]:
        sequences = [example.tokens[:-1] for example in examples]
        inputs, mask = create_padded_inputs(self.module.config, sequences, self.device)
        scored = mask_last_positions(mask, [len(example.answer) for example in examples])
        output = self._call_module(layer, **inputs)
        if layer is None:
            return output.logits[scored], None
        hidden_states = output.decoder_hidden_states if self.model.is_encoder_decoder else output.hidden_states
        return output.logits[scored], hidden_states[layer + 1][scored]

    def _call_module(self, layer: int | None, **inputs: Any) -> Any:
        return self.module(**inputs, use_cache=False, output_hidden_states=layer is not None)

    def forward(self, examples: Sequence[Example], layer: int | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the answer tokens' logits, and their hidden states after `layer` if it is given."""
        return (self._forward_packed if self.is_packed else self._forward_padded)(examples, layer)

    def split_into_micro_batches(self, examples: Sequence[Example]) -> list[slice]:
        return list(split_by_token_limit([len(example.tokens) for example in examples], self.micro_batch_tokens))

    @torch.no_grad()
    def score_micro_batch(self, examples: Sequence[Example], rows: slice) -> TokenOutputs:
        return TokenOutputs(examples[rows], self.forward(examples[rows])[0], None, examples)

    def map_micro_batches[T](
        self, examples: Sequence[Example], function: Callable[[TokenOutputs], T], title: str | None = None
    ) -> list[T]:
        """Apply `function` to each micro-batch's outputs. The ranks share the work, so all of them must call it."""
        context, slices = get_distributed_context(), self.split_into_micro_batches(examples)
        return context.map_across_ranks(lambda rows: function(self.score_micro_batch(examples, rows)), slices, title)

    def compute_answer_nll(self, examples: Sequence[Example]) -> Floats:
        """Return the summed negative log-likelihood of each answer."""
        batches = self.map_micro_batches(examples, lambda outputs: outputs.sum_by_example(outputs.nll).tolist())
        return np.array([nll for batch in batches for nll in batch])
