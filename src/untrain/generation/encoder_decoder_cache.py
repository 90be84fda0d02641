"""Decoding with an encoder-decoder model: a KV cache with the interface of `TreeCache`, and calls of `generate()`.

The encoder runs once per distinct source, and the decoder once per distinct prefix. Self-attention uses the model's
own cache, whose rows are reordered as prefixes fork. The keys and values of cross-attention are stored once per
prompt, and all rows of that prompt attend to them in one matrix product.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from untrain.models.causal_lm import LanguageModel
from untrain.models.encoder_decoder import create_padded_inputs, join_sequence, split_sequence

SHARED_SOURCE_ATTENTION = "untrain_shared_source"


def _compute_shared_source_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    source_layout: Sequence[tuple[int, int]] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`source_layout` is given in a decoding step. It has the row count and the source length of each prompt."""
    if source_layout is None or module.is_causal:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    # query: [rows, heads, 1, head_dim]; key and value: [prompts, kv heads, padded source length, head_dim]
    queries = query.transpose(0, 2).split([row_count for row_count, _ in source_layout], 2)
    settings: dict[str, Any] = {"scale": kwargs.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    outputs = [
        scaled_dot_product_attention(
            queries[index], key[None, index, :, :length], value[None, index, :, :length], **settings
        )
        for index, (row_count, length) in enumerate(source_layout)
        if row_count
    ]
    return torch.cat(outputs, 2).permute(2, 0, 1, 3).contiguous(), None  # [rows, 1, heads, head_dim]


AttentionInterface.register(SHARED_SOURCE_ATTENTION, _compute_shared_source_attention)
AttentionMaskInterface.register(SHARED_SOURCE_ATTENTION, sdpa_mask)


def group_by_decoder_length(config: Any, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the indices of `prompts` by the length of their decoder input. A decoder batch has one position offset."""
    groups = defaultdict[int, list[int]](list)
    for index, prompt in enumerate(prompts):
        groups[len(split_sequence(config, prompt)[1])].append(index)
    return list(groups.values())


def generate_by_decoder_length(
    model: LanguageModel, prompts: list[list[int]], config: GenerationConfig, **hooks: Any
) -> Tensor:
    """Call `generate()` for each length of decoder input, and return the padded new tokens: [prompts, steps]."""
    module, answers = model.module, dict[int, Tensor]()
    config.decoder_start_token_id = module.config.decoder_start_token_id
    for indices in group_by_decoder_length(module.config, prompts):
        inputs, mask = create_padded_inputs(module.config, [prompts[index] for index in indices], model.device)
        output = module.generate(**inputs, generation_config=config, **hooks)
        answers.update(zip(indices, output[:, mask.shape[1] :].cpu(), strict=True))
    rows = [answers[index] for index in range(len(prompts))]
    return pad_sequence(rows, batch_first=True, padding_value=config.pad_token_id or 0)


def create_trial_prompts(config: Any, prompt: Sequence[int], max_length: int) -> tuple[list[int], list[int]]:
    """Return two prompts for one decoder batch, whose sources differ in their tokens and in their length."""
    source = split_sequence(config, prompt)[0][-max_length:]
    return join_sequence(config, source, [], "A prompt"), join_sequence(config, source[-1:], [], "A prompt")


class _DecoderBatch:
    """The rows of prompts whose decoder inputs have equal length, sorted by prompt."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device

    def prefill_prompts(self, prompts: list[list[int]]) -> Tensor:
        inputs, _ = create_padded_inputs(self._model.config, prompts, self._device)
        mask = inputs["attention_mask"]
        sources, source_indices = torch.stack([inputs.pop("input_ids"), mask], 1).unique(dim=0, return_inverse=True)
        hidden = self._model.get_encoder()(input_ids=sources[:, 0], attention_mask=sources[:, 1]).last_hidden_state
        output = self._model(**inputs, encoder_outputs=BaseModelOutput(hidden[source_indices]), use_cache=True)
        self.cache, self._placeholder = output.cache, hidden[:1, :1].clone()
        self._source_lengths: list[int] = mask.sum(1).tolist()
        self._prompt_index_by_row = torch.arange(len(prompts))
        logits: Tensor = output.logits[:, -1]
        return logits

    def append_tokens(self, parents: Tensor, tokens: Tensor) -> Tensor:
        if not torch.equal(parents, torch.arange(len(self._prompt_index_by_row))):
            self.cache.self_attention_cache.reorder_cache(parents.to(self._device))
            self._prompt_index_by_row = self._prompt_index_by_row[parents]
        row_counts = self._prompt_index_by_row.bincount(minlength=len(self._source_lengths)).tolist()
        output = self._model(
            decoder_input_ids=tokens[:, None].to(self._device),
            # Cross-attention reads the cache, so only the batch size of the encoder's output matters.
            encoder_outputs=BaseModelOutput(self._placeholder.expand(len(tokens), -1, -1)),
            cache=self.cache,
            use_cache=True,
            source_layout=list(zip(row_counts, self._source_lengths, strict=True)),
        )
        logits: Tensor = output.logits[:, 0]
        return logits


class EncoderDecoderTreeCache:
    """`model` uses SHARED_SOURCE_ATTENTION. Call `prefill_prompts` once, then `append_tokens` for each step."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._batches: list[tuple[_DecoderBatch, Tensor]] = []  # each with the sorted indices of its rows

    @property
    def bytes_per_token(self) -> int:
        layers = self._batches[0][0].cache.self_attention_cache.layers
        return sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in layers)

    def prefill_prompts(self, prompts: list[list[int]]) -> Tensor:
        """Return the logits after each prompt: [prompts, vocabulary]. Row i then holds prompt i."""
        groups = group_by_decoder_length(self._model.config, prompts)
        self._batches = [(_DecoderBatch(self._model, self._device), torch.tensor(rows)) for rows in groups]
        return self._merge_logits(
            [batch.prefill_prompts([prompts[row] for row in rows.tolist()]) for batch, rows in self._batches]
        )

    def append_tokens(self, parents: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Extend the sorted rows `parents` by `tokens` and drop the others. Return the logits, and each token's row."""
        batches, logits = [], []
        for batch, rows in self._batches:
            if len(children := torch.isin(parents, rows).nonzero()[:, 0]):
                logits.append(batch.append_tokens(torch.searchsorted(rows, parents[children]), tokens[children]))
                batches.append((batch, children))
        self._batches = batches
        return self._merge_logits(logits), torch.arange(len(parents))

    @staticmethod
    def append_jointly(
        steps: Sequence[tuple["EncoderDecoderTreeCache", Tensor, Tensor]],
    ) -> list[tuple[Tensor, Tensor]]:
        """Do `append_tokens` for each cache. A decoder batch has one position offset, so each runs separately."""
        return [cache.append_tokens(parents, tokens) for cache, parents, tokens in steps]

    def resize(self, slots: int, steps: int) -> None:
        """Do nothing: the cache grows with each step, and drops the rows that have no children."""

    def _merge_logits(self, logits: list[Tensor]) -> Tensor:
        """Return the logits of all batches in row order."""
        if len(logits) == 1:
            return logits[0]
        return torch.cat(logits)[torch.cat([rows for _, rows in self._batches]).argsort().to(self._device)]
