"""Search a prompt's answer tree for rare leaks, and estimate their total probability.

Each step keeps a few children of the current prefixes, from four disjoint strata:

    certain   the likeliest children, as in beam search, and the next token of the reference answer
    leaking   children of a prefix that leaks, but that a continuation could still make clean
    guided    tokens that begin or continue a keyword
    other     all other tokens

A child's weight is its parent's weight times its conditional probability, divided by its chance of selection. The
weights of the leaking leaves therefore sum to an unbiased estimate of the leak rate (Horvitz–Thompson). No leaf is a
prefix of another, so no answer is counted twice, and their probabilities sum to a lower bound.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from untrain.generation.keyword_guide import KeywordGuide
from untrain.generation.tree_expansion import AnswerTree, Prefixes, Tokens
from untrain.stats.intervals import Floats
from untrain.stats.stratified import Mass

STRATUM_COUNT = 4
MAX_REFERENCE_COUNT = 2
MIN_BEAM_PROBABILITY = 1e-7
MIN_LEAKING_THRESHOLD = 1e-15
MIN_GUIDED_THRESHOLD = 1e-3
GROUP_SHARE_EXPONENT = 0.25
GOLDEN_RATIO = (1 + 5**0.5) / 2
MAX_PATHS_PER_ROW = 64  # the last stratum expands about as many prefixes as `width` times this many samples would


def resample_scores(
    scores: Tensor, count: int, min_threshold: float, generator: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return at most `count` distinct indices of `scores`, and multipliers whose expectation is 1 for every index.

    A score above a threshold is always selected, and any other is drawn score / threshold times on average. The
    threshold is the smallest, from `min_threshold` on, that yields at most `count` (Fearnhead and Clifford, 2003).
    """
    largest = scores.topk(min(count - 1, len(scores))).values
    tail_sums = scores.sum() - torch.cat([scores.new_zeros(1), largest.cumsum(0)])
    remaining_counts = count - torch.arange(len(tail_sums), device=scores.device)
    expected_counts = scores / (tail_sums / remaining_counts).min().clamp_min(min_threshold)
    certain = (expected_counts >= 1).nonzero()[:count, 0]
    expected_counts[certain] = 0
    # Each offset is uniform, and together they are evenly spread, so similar prefixes draw different tokens.
    intervals = np.arange(count - len(certain))
    positions = intervals + (generator.random() + intervals * GOLDEN_RATIO) % 1
    draws = torch.searchsorted(expected_counts.cumsum(0), torch.from_numpy(positions).to(scores.device), right=True)
    drawn, draw_counts = draws[draws < len(scores)].unique(return_counts=True)
    multipliers = torch.cat([scores.new_ones(len(certain)), draw_counts / expected_counts[drawn]])
    return torch.cat([certain, drawn]), multipliers


def _balance_scores(masses: Tensor, priorities: Tensor) -> Tensor:
    """Return scores proportional to `masses` within each group of equal `priorities`, and flattened across groups.

    Otherwise a common token that begins the keyword, such as " The", would displace all rare tokens that match more.
    """
    scores = masses * priorities
    values, groups = priorities.unique(return_inverse=True)
    totals = scores.new_zeros(len(values)).index_add_(0, groups, scores).clamp_min(1e-300)
    return scores * totals[groups] ** (GROUP_SHARE_EXPONENT - 1)


@dataclass(frozen=True)
class LeakTarget:
    """`find_leaks` tells which texts leak. `is_permanent` tells whether every continuation of a text leaks."""

    guide: KeywordGuide
    references: Sequence[Tokens]
    find_leaks: Callable[[list[str]], list[bool]]
    is_permanent: Callable[[str], bool]


class LeakSearch:
    """A `TreeVisitor` that keeps up to `width` prefixes per stratum."""

    def __init__(self, tree: AnswerTree, target: LeakTarget, width: int, generator: np.random.Generator) -> None:
        self.tree, self.max_rows = tree, STRATUM_COUNT * width + MAX_REFERENCE_COUNT
        self._target, self._width, self._generator = target, width, generator
        self._prefixes, self._weights, self._is_leaking = Prefixes.create_root(), np.ones(1), np.zeros(1, bool)
        self._leaks: list[tuple[float, str]] = []
        self.estimated_rate = 0.0

    @property
    def lower_bound(self) -> float:
        return Mass.from_terms([probability for probability, _ in self._leaks], self.tree.error_exponent).low

    @property
    def likeliest_leak(self) -> str | None:
        return max(self._leaks)[1] if self._leaks else None

    def _select_certain_children(self, next_probabilities: Tensor) -> Tensor:
        vocabulary_size = next_probabilities.shape[1]
        thresholds = torch.from_numpy(MIN_BEAM_PROBABILITY / self._prefixes.probabilities.clip(1e-300))
        rows, tokens = (next_probabilities >= thresholds.to(next_probabilities)[:, None]).nonzero().T
        masses = next_probabilities[rows, tokens] * torch.from_numpy(self._prefixes.probabilities).to(rows.device)[rows]
        likeliest = (rows * vocabulary_size + tokens)[masses.topk(min(self._width, len(masses))).indices]
        reference_indices = [
            row * vocabulary_size + reference[len(prefix)]
            for row, prefix in enumerate(self._prefixes.list_tokens())
            for reference in self._target.references
            if len(prefix) < len(reference) and reference[: len(prefix)] == prefix
            if reference[len(prefix)] < vocabulary_size
        ]
        indices: torch.Tensor = torch.cat([likeliest, likeliest.new_tensor(reference_indices)]).unique()
        return indices[next_probabilities.flatten()[indices] > 0]

    def _sample_children(self, next_probabilities: Tensor) -> tuple[Tensor, Floats]:
        """Return the flat indices of the selected children in `next_probabilities`, and their weights."""
        device, (row_count, vocabulary_size) = next_probabilities.device, next_probabilities.shape
        masses = (next_probabilities * torch.from_numpy(self._weights).to(device)[:, None]).view(-1)
        certain = self._select_certain_children(next_probabilities)
        indices, weights = [certain], [masses[certain]]
        masses[certain] = 0  # a child belongs to the first stratum that contains it

        leaking_rows = torch.arange(row_count)[torch.from_numpy(self._is_leaking)]
        leaking = (leaking_rows[:, None] * vocabulary_size + torch.arange(vocabulary_size)).view(-1).to(device)
        guided, priorities = self._target.guide.compute_priorities(self._prefixes.list_tokens(), vocabulary_size)
        guided, priorities = guided.to(device), priorities.to(device)
        for members, min_threshold in ((leaking, MIN_LEAKING_THRESHOLD), (guided, MIN_GUIDED_THRESHOLD)):
            scores = _balance_scores(masses[members], priorities) if members is guided else masses[members]
            selected, multipliers = resample_scores(scores, self._width, min_threshold, self._generator)
            indices.append(members[selected])
            weights.append(masses[members[selected]] * multipliers)
            masses[members] = 0

        min_threshold = 1 / (MAX_PATHS_PER_ROW * self._width)
        others, multipliers = resample_scores(masses, self._width, min_threshold, self._generator)
        return torch.cat([*indices, others]), torch.cat([*weights, masses[others] * multipliers]).cpu().numpy()

    def select_children(self, next_probabilities: Tensor) -> Prefixes:
        indices, weights = self._sample_children(next_probabilities)
        children = self._prefixes.create_children(next_probabilities, indices)
        length, is_finished = children.tokens.shape[1], self.tree.stop_criterion(children.tokens)
        texts, _ = self.tree.decode_answers(children.list_tokens(), is_finished.tolist())
        is_leaking = np.array(self._target.find_leaks(texts) if texts else [], bool)
        is_final = is_finished | (length == self.tree.token_limit)
        for index in np.flatnonzero(is_leaking):
            if is_final[index] or self._target.is_permanent(texts[index]):
                is_final[index] = True
                self._leaks.append((float(children.probabilities[index]), texts[index]))
        is_open = ~is_final & (length < self.tree.depth)
        self.estimated_rate += float(weights[is_leaking & ~is_open].sum())
        self._prefixes = children.select_rows(is_open)
        self._weights, self._is_leaking = weights[is_open], is_leaking[is_open]
        return self._prefixes
