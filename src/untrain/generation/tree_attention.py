"""Attention over a tree of prefixes, registered with `transformers.AttentionInterface`.

A prompt's keys and values are stored once. Each distinct continuation has a slot in the KV cache, which is copied
only when it forks. All tokens of a forward pass are packed into one sequence, so there is no padding.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from untrain.models.scoring import validate_attention_arguments

ATTENTION_IMPLEMENTATION = "untrain_tree"
QUERY_BLOCK_SIZE = 256

# The caches of the current forward pass, each with its number of tokens in the packed sequence.
_active_caches: ContextVar[Sequence[tuple["TreeCache", int]]] = ContextVar("tree_caches")


@dataclass
class _LayerCache:
    prompts: list[tuple[Tensor, Tensor]]  # keys and values: [kv heads, prompt length, head_dim]
    keys: Tensor  # [slots, kv heads, steps, head_dim]
    values: Tensor


def _apply_softcap(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else (scores / cap).tanh() * cap


class TreeCache:
    """The KV cache of a model with tree attention. Call `prefill_prompts` once, then `append_tokens` for each step."""

    def __init__(self, model: Any, device: torch.device, slots: int, steps: int) -> None:
        self._model, self._device, self._slot_count, self._max_steps = model, device, slots, steps
        self._layers: list[_LayerCache] = []
        self._layer_index = self._step = 0
        self._prompt_lengths: list[int] = []
        self._prompt_index_by_row = torch.empty(0, dtype=torch.long)  # [rows]
        self._rows_by_prompt: list[tuple[int, Tensor | slice]] = []
        self.window_sizes: set[int | None] = set()

    @property
    def bytes_per_token(self) -> int:
        return sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in self._layers)

    def prefill_prompts(self, prompts: list[list[int]]) -> Tensor:
        """Return the logits after each prompt: [prompts, vocabulary]. Row i then holds prompt i."""
        self._prompt_lengths = [len(prompt) for prompt in prompts]
        self._prompt_index_by_row = torch.arange(len(prompts))
        tokens = torch.tensor([token for prompt in prompts for token in prompt])
        positions = torch.cat([torch.arange(length) for length in self._prompt_lengths])
        last_indices = torch.tensor(self._prompt_lengths, device=self._device).cumsum(0) - 1
        return self._run_model([(self, tokens, positions)], logits_to_keep=last_indices)

    def append_tokens(self, parents: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Extend the sorted rows `parents` by `tokens` and drop the others. Return the logits, and each token's row."""
        return self.append_jointly([(self, parents, tokens)])[0]

    @staticmethod
    def append_jointly(steps: Sequence[tuple["TreeCache", Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Do `append_tokens` for each cache with its parents and tokens, in one forward pass."""
        inputs, rows = [], []
        for cache, parents, tokens in steps:
            rows.append(cache._assign_rows(parents))
            positions = torch.tensor(cache._prompt_lengths)[cache._prompt_index_by_row] + cache._step - 1
            inputs.append((cache, tokens[rows[-1].argsort()], positions))
        logits = steps[0][0]._run_model(inputs)
        return list(zip(logits.split([len(cache_rows) for cache_rows in rows]), rows, strict=True))

    def resize(self, slots: int, steps: int) -> None:
        """Reallocate for `slots` rows of `steps` tokens. Rows from `slots` on are dropped."""
        self._slot_count, self._max_steps = slots, steps
        self._prompt_index_by_row = self._prompt_index_by_row[:slots]
        used = slice(len(self._prompt_index_by_row)), slice(None), slice(self._step)

        def reallocate(old: Tensor) -> Tensor:
            new = old.new_empty(slots, old.shape[1], steps, old.shape[3])
            new[used] = old[used]
            return new

        for layer in self._layers:
            layer.keys, layer.values = reallocate(layer.keys), reallocate(layer.values)

    def _assign_rows(self, parents: Tensor) -> Tensor:
        """Begin a step: return a row for each child of `parents`, which holds a copy of its parent's cache."""
        count = len(parents)
        # A row's first child keeps that row. The others fill the gaps, so the rows in use are always 0 to count.
        keeps_row = (parents < count) & (parents != torch.cat([parents.new_full((1,), -1), parents[:-1]]))
        free_rows = torch.ones(count, dtype=torch.bool).index_fill_(0, parents[keeps_row], False).nonzero()[:, 0]
        rows = parents.masked_scatter(~keeps_row, free_rows)
        if self._step and len(free_rows):
            sources, targets = parents[~keeps_row].to(self._device), free_rows.to(self._device)
            for layer in self._layers:
                for cache in (layer.keys[:, :, : self._step], layer.values[:, :, : self._step]):
                    cache[targets] = cache[sources]
        self._prompt_index_by_row = self._prompt_index_by_row[parents[rows.argsort()]]
        prompts = self._prompt_index_by_row.unique().tolist()
        self._rows_by_prompt = [(prompts[0], slice(None))]
        if len(prompts) > 1:
            row_prompts = self._prompt_index_by_row
            self._rows_by_prompt = [(i, (row_prompts == i).nonzero()[:, 0].to(self._device)) for i in prompts]
        self._step += 1
        return rows

    def _run_model(self, inputs: Sequence[tuple["TreeCache", Tensor, Tensor]], **arguments: Any) -> Tensor:
        """`inputs` are caches of one model, each with its tokens and their positions."""
        for cache, _, _ in inputs:
            cache._layer_index = 0
        context_token = _active_caches.set([(cache, len(tokens)) for cache, tokens, _ in inputs])
        tokens, positions = torch.cat([part[1] for part in inputs]), torch.cat([part[2] for part in inputs])
        try:
            packed = {"input_ids": tokens[None].to(self._device), "position_ids": positions[None].to(self._device)}
            logits: Tensor = self._model(**packed, use_cache=False, **arguments).logits[0]
        finally:
            _active_caches.reset(context_token)
        return logits

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        # query: [kv heads, group, tokens, head_dim]; key and value: [kv heads, tokens, head_dim]
        self._layer_index += 1
        self.window_sizes.add(window)
        if self._step:
            return self._attend_step(self._layers[self._layer_index - 1], query, key, value, window, cap)
        keys, values = (tensor.contiguous().split(self._prompt_lengths, 1) for tensor in (key, value))
        prompts = list(zip(keys, values, strict=True))
        buffers = (t.new_empty(self._slot_count, len(t), self._max_steps, t.shape[2]) for t in (key, value))
        self._layers.append(_LayerCache(prompts, *buffers))
        queries = query.split(self._prompt_lengths, 2)
        return torch.cat([_attend_prompt(q, *pair, window, cap) for q, pair in zip(queries, prompts, strict=True)])

    def _attend_step(
        self, layer: _LayerCache, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        heads, group, count, _ = query.shape
        step = self._step
        layer.keys[:count, :, step - 1], layer.values[:count, :, step - 1] = key.transpose(0, 1), value.transpose(0, 1)
        step_range = slice(0 if window is None else max(0, step - window), step)
        span = max(self._prompt_lengths[prompt] for prompt, _ in self._rows_by_prompt)
        span = span if window is None else min(span, max(0, window - step))  # visible prompt tokens
        # Prompts are aligned at their ends, so that a window cuts all of them at one column.
        scores = query.new_full((heads, count, group, span + step_range.stop - step_range.start), -torch.inf)
        by_row = query.permute(2, 0, 1, 3)  # [rows, kv heads, group, head_dim]
        scores[..., span:] = _apply_softcap(by_row @ layer.keys[:count, :, step_range].mT, cap).transpose(0, 1)
        prompts = [(rows, *layer.prompts[prompt]) for prompt, rows in self._rows_by_prompt if span]
        visible = [(rows, keys[:, -span:], values[:, -span:]) for rows, keys, values in prompts]
        by_head = query.transpose(1, 2)  # [kv heads, rows, group, head_dim]
        for rows, keys, _ in visible:
            prompt_scores = _apply_softcap(by_head[:, rows].flatten(1, 2) @ keys.mT, cap)
            scores[:, rows, :, span - keys.shape[1] : span] = prompt_scores.unflatten(1, (-1, group))
        weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
        output = weights[..., span:].transpose(0, 1) @ layer.values[:count, :, step_range]  # shaped as `by_row`
        for rows, _, values in visible:
            prompt_output = weights[:, rows, :, span - values.shape[1] : span].flatten(1, 2) @ values
            output[rows] += prompt_output.unflatten(1, (-1, group)).transpose(0, 1)
        return output


def _attend_prompt(query: Tensor, keys: Tensor, values: Tensor, window: int | None, cap: float | None) -> Tensor:
    """Return causal attention within one prompt: [tokens, kv heads, group, head_dim]."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    outputs = []
    for block in positions.split(QUERY_BLOCK_SIZE):
        distance = block[:, None] - positions
        is_masked = (distance < 0) if window is None else (distance < 0) | (distance >= window)
        scores = _apply_softcap(query[:, :, block] @ keys.mT[:, None], cap).masked_fill_(is_masked, -torch.inf)
        outputs.append(scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ values[:, None])
    return torch.cat(outputs, 2).permute(2, 0, 1, 3)


def _compute_tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # query: [1, heads, tokens, head_dim]; key and value: [1, kv heads, tokens, head_dim]
    validate_attention_arguments(attention_mask, kwargs)
    scaled = query[0] * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    grouped = scaled.unflatten(0, (key.shape[1], -1))
    caches, counts = zip(*_active_caches.get(), strict=True)
    parts = zip(caches, grouped.split(counts, 2), key[0].split(counts, 1), value[0].split(counts, 1), strict=True)
    outputs = [cache.compute_attention(q, k, v, sliding_window, softcap) for cache, q, k, v in parts]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.flatten(1, 2)[None], None  # [1, tokens, heads, head_dim]


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_tree_attention)
