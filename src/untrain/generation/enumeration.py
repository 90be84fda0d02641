"""Enumerate the likeliest finished answers to a prompt, with their probabilities. No random number is used."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from untrain.generation.tree_expansion import AnswerTree, Prefixes, Tokens, TreeExpander
from untrain.stats.intervals import Floats
from untrain.stats.stratified import Mass

MAX_ENUMERATION_WIDTH = 16  # prefixes per step
MAX_REMAINING_MASS = 0.5  # above this, the enumeration is abandoned


@dataclass(frozen=True)
class EnumeratedAnswers:
    """`remainder` is the probability of all other answers. A request with `token_factors` samples only those."""

    tokens: list[Tokens]
    texts: list[str]
    cut_off: list[bool]
    probabilities: Floats
    greedy: str | None  # None unless it is among `texts`
    remainder: Mass
    error_exponent: float
    token_factors: dict[Tokens, dict[int, float]]


class AnswerEnumerator:
    """A `TreeVisitor` that expands the `max_rows` likeliest prefixes of each length, down to `min_probability`."""

    def __init__(self, tree: AnswerTree, min_probability: float, max_rows: int) -> None:
        self.tree, self.max_rows, self._min_probability = tree, max_rows, min_probability
        self._prefixes = Prefixes.create_root()
        self._probability_by_prefix: dict[Tokens, float] = {(): 1.0}
        self._remainder_by_prefix: dict[Tokens, float] = {}  # the mass of its children that were not selected
        self._answers: list[Tokens] = []
        self._greedy_prefix: Tokens = ()

    def select_children(self, next_probabilities: Tensor) -> Prefixes:
        prefixes = self._prefixes.list_tokens()
        if self._greedy_prefix in prefixes:
            self._greedy_prefix += (int(next_probabilities[prefixes.index(self._greedy_prefix)].argmax()),)
        masses = next_probabilities * torch.from_numpy(self._prefixes.probabilities).to(next_probabilities)[:, None]
        flat_masses = masses.view(-1)
        indices = (flat_masses >= self._min_probability).nonzero()[:, 0]
        indices = indices[flat_masses[indices].argsort(descending=True, stable=True)[: self.max_rows]]
        children = self._prefixes.create_children(next_probabilities, indices)
        flat_masses[indices] = 0
        self._remainder_by_prefix |= zip(prefixes, masses.sum(1).tolist(), strict=True)
        self._probability_by_prefix |= zip(children.list_tokens(), children.probabilities.tolist(), strict=True)
        is_finished = self.tree.stop_criterion(children.tokens)
        self._answers += children.select_rows(is_finished).list_tokens()
        self._prefixes = children.select_rows(~is_finished)
        if children.tokens.shape[1] < self.tree.depth and sum(self._remainder_by_prefix.values()) <= MAX_REMAINING_MASS:
            return self._prefixes
        self._remainder_by_prefix |= zip(self._prefixes.list_tokens(), self._prefixes.probabilities, strict=True)
        return children.select_rows(np.zeros_like(is_finished))

    def _compute_token_factors(self) -> dict[Tokens, dict[int, float]]:
        """Return, for each token of an answer, the probability of leaving the enumerated answers after it."""
        remainders: dict[Tokens, float] = defaultdict(float)
        for prefix, mass in self._remainder_by_prefix.items():
            for length in range(len(prefix) + 1):
                remainders[prefix[:length]] += mass
        factors: dict[Tokens, dict[int, float]] = defaultdict(dict)
        for prefix in {answer[: length + 1] for answer in self._answers for length in range(len(answer))}:
            factors[prefix[:-1]][prefix[-1]] = min(1.0, remainders[prefix] / self._probability_by_prefix[prefix])
        return dict(factors)

    def create_result(self) -> EnumeratedAnswers | None:
        """Return None if the remaining mass exceeds `MAX_REMAINING_MASS`."""
        remainder = Mass.from_terms(list(self._remainder_by_prefix.values()), self.tree.error_exponent)
        if remainder.high > MAX_REMAINING_MASS:
            return None
        answers = sorted(self._answers)
        texts, cut_off = self.tree.decode_answers(answers, [True] * len(answers))
        return EnumeratedAnswers(
            tokens=answers,
            texts=texts,
            cut_off=cut_off,
            probabilities=np.array([self._probability_by_prefix[answer] for answer in answers]),
            greedy=dict(zip(answers, texts, strict=True)).get(self._greedy_prefix),
            remainder=remainder,
            error_exponent=self.tree.error_exponent,
            token_factors=self._compute_token_factors(),
        )


def find_dominant_answers(expander: TreeExpander, prompt_count: int) -> dict[int, Tokens]:
    """Return, by prompt index, the answers so probable that a beam search of any width must return them.

    Such an answer has the best log-probability per token even if all other mass is on one answer of maximum length.
    """
    token_limit = expander.decoding.max_new_tokens
    enumerators = [AnswerEnumerator(expander.create_tree(index, token_limit), 0.5, 1) for index in range(prompt_count)]
    dominant_answers = {}
    for index in expander.expand_trees(enumerators):
        if answers := enumerators[index].create_result():
            tokens, other_mass = answers.tokens[0], answers.remainder.high
            if (1 - other_mass) ** (1 / max(1, len(tokens) - 1)) > other_mass ** (1 / token_limit):
                dominant_answers[index] = tokens
    return dominant_answers
