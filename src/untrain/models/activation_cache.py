"""A scorer that runs the frozen blocks below the trained ones once for each micro-batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import get_decoder_blocks
from untrain.models.scoring import SequenceScorer, get_probe_tokens
from untrain.models.tokenization import Example

MAX_CACHE_BYTES = 2 << 30


@dataclass
class _BlockOutputs:
    """The output of the last frozen block, by micro-batch. `key` is the micro-batch of the current forward pass."""

    free_bytes: int
    key: tuple[Example, ...] = ()
    outputs: dict[tuple[Example, ...], Any] = field(default_factory=dict)

    @torch.no_grad()
    def call_block(self, forward: Callable[..., Any], is_last: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self.key in self.outputs:
            return self.outputs[self.key]
        output = forward(*args, **kwargs)
        size = sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        if is_last and size <= self.free_bytes:
            self.outputs[self.key], self.free_bytes = output, self.free_bytes - size
        return output

    def disable(self) -> None:
        self.outputs.clear()
        self.free_bytes = 0


class CachingScorer(SequenceScorer):
    """Its logits equal those of `SequenceScorer` bit for bit, while the first `frozen_count` blocks are unchanged.

    A probe disables the cache for a model whose later blocks need more from the frozen ones than their output.
    """

    def __init__(self, model: LanguageModel, max_length: int, frozen_count: int, *, checkpointing: bool) -> None:
        super().__init__(model, max_length, checkpointing=checkpointing)
        self._cache = _BlockOutputs(MAX_CACHE_BYTES)
        for index, block in enumerate(get_decoder_blocks(self.module)[:frozen_count]):
            block.forward = partial(self._cache.call_block, block.forward, index == frozen_count - 1)
        if not self._reproduces_logits():
            self.release_cache()

    @torch.no_grad()
    def _reproduces_logits(self) -> bool:
        tokens = tuple(get_probe_tokens(self.module))
        probe = [Example(tokens, 1)]
        expected = self.forward(probe)[0]
        self.forward([Example(tokens[::-1], 1)])  # overwrites any state that the blocks keep between passes
        with suppress(Exception):
            return torch.equal(self.forward(probe)[0], expected)
        return False

    def forward(self, examples: Sequence[Example], layer: int | None = None) -> tuple[Tensor, Tensor | None]:
        self._cache.key = tuple(examples)
        return super().forward(examples, layer)

    def release_cache(self) -> None:
        self._cache.disable()
