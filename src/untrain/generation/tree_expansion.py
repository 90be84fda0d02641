"""Breadth-first expansion of the answer trees of several prompts, in shared forward passes.

A `TreeVisitor` receives the next-token probabilities of its prefixes, and selects the children to expand.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from untrain.generation.config import DecodingConfig
from untrain.generation.logits import compute_token_weights, validate_token_weights
from untrain.generation.prefix_tree import create_tree_cache
from untrain.generation.sample_buffer import BoolArray, IntArray, StopCriterion
from untrain.models.causal_lm import LanguageModel
from untrain.stats.intervals import Floats

MAX_DEPTH = 128  # tokens
LOGIT_ERRORS = {4: 1e-3, 2: 1 / 16}  # the assumed maximum rounding error of a logit, by the dtype's size in bytes

Tokens = tuple[int, ...]


def compute_error_exponent(dtype: torch.dtype, temperature: float) -> float:
    """Return the factor by which rounding can change the log-probability of a prefix.

    An error of δ in every logit changes a token's odds by a factor of at most c = exp(2δ / temperature). Its
    probability p is then at least p / (p + c·(1 − p)), which is at least pᶜ.
    """
    logit_error = LOGIT_ERRORS[2 if dtype.itemsize < 4 else 4]
    return math.exp(min(2 * logit_error / temperature, 100)) if temperature else 1.0


@dataclass(frozen=True)
class AnswerTree:
    """The answers to one prompt. `decode_answers` returns their texts, and whether each is truncated."""

    prompt: list[int]
    token_limit: int
    error_exponent: float
    stop_criterion: StopCriterion
    decode_answers: Callable[[Sequence[Tokens], Sequence[bool]], tuple[list[str], list[bool]]]

    @property
    def depth(self) -> int:
        return min(self.token_limit, MAX_DEPTH)


@dataclass(frozen=True)
class Prefixes:
    """Distinct answer prefixes of one length. `parents` are their indices among the prefixes of the previous step."""

    tokens: IntArray  # [prefixes, length]
    probabilities: Floats
    parents: IntArray

    @classmethod
    def create_root(cls) -> "Prefixes":
        return cls(np.zeros((1, 0), np.int64), np.ones(1), np.zeros(1, np.int64))

    def create_children(self, next_probabilities: Tensor, flat_indices: Tensor) -> "Prefixes":
        """Return the children at `flat_indices` of `next_probabilities`: [prefixes, vocabulary]."""
        parents, tokens = np.divmod(flat_indices.cpu().numpy(), next_probabilities.shape[1])
        probabilities = self.probabilities[parents] * next_probabilities.flatten()[flat_indices].cpu().numpy()
        return Prefixes(np.column_stack([self.tokens[parents], tokens]), probabilities, parents)

    def select_rows(self, mask: BoolArray) -> "Prefixes":
        return Prefixes(self.tokens[mask], self.probabilities[mask], self.parents[mask])

    def list_tokens(self) -> list[Tokens]:
        return list(map(tuple, self.tokens.tolist()))


class TreeVisitor(Protocol):
    tree: AnswerTree
    max_rows: int

    def select_children(self, next_probabilities: Tensor) -> Prefixes:
        """Return at most `max_rows` unfinished children of the previous result, and none at `tree.depth`."""


@dataclass(frozen=True)
class TreeExpander:
    """`model` has tree attention. `max_rows` prefixes of `MAX_DEPTH` tokens fit in memory."""

    model: LanguageModel
    decoding: DecodingConfig
    max_rows: int
    max_prompt_tokens: int
    create_tree: Callable[[int, int], AnswerTree]  # from the prompt's index and the token limit

    def expand_trees(self, visitors: Sequence[TreeVisitor]) -> Iterator[int]:
        """Run each visitor until it selects no child, and then yield its index."""
        start = 0
        while start < len(visitors):
            costs = np.cumsum([(visitor.max_rows, len(visitor.tree.prompt)) for visitor in visitors[start:]], 0)
            stop = start + max(1, int((costs <= (self.max_rows, self.max_prompt_tokens)).all(1).sum()))
            self._expand_batch(visitors[start:stop])
            yield from range(start, stop)
            start = stop

    @torch.inference_mode()
    def _expand_batch(self, visitors: Sequence[TreeVisitor]) -> None:
        depth = max(visitor.tree.depth for visitor in visitors)
        cache = create_tree_cache(self.model, sum(visitor.max_rows for visitor in visitors), depth)
        logits = cache.prefill_prompts([visitor.tree.prompt for visitor in visitors])
        active = [(visitor, torch.tensor([row])) for row, visitor in enumerate(visitors)]
        while True:
            weights = compute_token_weights(logits.cpu() if logits.is_mps else logits, self.decoding)
            validate_token_weights(weights.sum(1))
            selections = []
            for visitor, rows in active:
                probabilities = weights[rows].double()
                children = visitor.select_children(probabilities.div_(probabilities.sum(1, keepdim=True)))
                if len(children.parents):
                    selections.append((visitor, rows[children.parents], torch.from_numpy(children.tokens[:, -1])))
            if not selections:
                return
            remaining_visitors, parents, tokens = zip(*selections, strict=True)
            sorted_parents, order = torch.cat(parents).sort(stable=True)
            logits, sorted_rows = cache.append_tokens(sorted_parents, torch.cat(tokens)[order])
            child_rows = sorted_rows[order.argsort()].split(list(map(len, parents)))
            active = list(zip(remaining_visitors, child_rows, strict=True))
