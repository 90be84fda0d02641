"""From logits to tokens: filters, sampling by inverse CDF, and adaptive temperature.

Adaptive temperature (Scholten, Günnemann and Schwinn, ICLR 2025) decodes greedily while the confidence exceeds a
threshold. Confidence is the mean probability of the top token over the answer so far, including the current step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import LogitsProcessor

from untrain.errors import UntrainError
from untrain.generation.config import DecodingConfig

GREEDY_SENTINEL = -1.0  # replaces the uniform variate of a greedy answer
BLOCK_SIZE = 128


def compute_token_weights(logits: Tensor, decoding: DecodingConfig) -> Tensor:
    """Return unnormalized next-token probabilities. It may overwrite `logits`: [rows, vocabulary]."""
    logits = logits.float()
    if decoding.temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    weights = logits.sub_(logits.amax(1, keepdim=True))
    weights = (weights if decoding.temperature == 1 else weights.div_(decoding.temperature)).exp_()  # the maximum is 1
    if 0 < decoding.top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(decoding.top_k).values[:, -1:], 0)
    if decoding.top_p < 1:
        mass = decoding.top_p * weights.sum(1, keepdim=True)
        weights.masked_fill_(weights < _compute_nucleus_threshold(weights, mass), 0)
    if decoding.min_p > 0:
        weights.masked_fill_(weights < decoding.min_p, 0)
    return weights


def validate_token_weights(weight_sums: Tensor) -> None:
    if not weight_sums.isfinite().all():
        raise UntrainError("The model's logits are NaN or infinite. Check its weights and dtype.")


def _compute_nucleus_threshold(weights: Tensor, mass: Tensor, k: int = 64) -> Tensor:
    """Return the smallest weight in the smallest set of tokens with `mass`: [rows, 1]. Few rows need a full sort."""
    top_weights = weights.topk(min(k, weights.shape[1])).values
    counts = (top_weights.cumsum(1) < mass).sum(1, keepdim=True)
    threshold = top_weights.gather(1, counts.clamp_max(top_weights.shape[1] - 1))
    is_incomplete = counts[:, 0] == k
    if k < weights.shape[1] and is_incomplete.any():
        threshold[is_incomplete] = _compute_nucleus_threshold(weights[is_incomplete], mass[is_incomplete], k * 16)
    return threshold


def _invert_cdf(weights: Tensor, rows: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that each uniform variate selects in its row, and its relative offset within that column."""
    cdf = weights.double().cumsum(1)
    cdf /= cdf[:, -1:].clone()
    # The rows are concatenated, so that one search serves all samples. Each row's CDF ends at exactly 1.
    flat_cdf = (cdf + torch.arange(len(cdf), device=cdf.device)[:, None]).flatten()
    targets = rows + uniforms.clamp(0, 1 - 1e-10)
    indices = torch.searchsorted(flat_cdf, targets, right=True)
    lower_edges = torch.where(indices > 0, flat_cdf[indices - 1], 0)
    return indices % cdf.shape[1], (targets - lower_edges) / (flat_cdf[indices] - lower_edges)


def _scale_weights(weights: Tensor, factors_by_row: Mapping[int, Mapping[int, float]]) -> None:
    """Multiply the weights of the listed tokens in place. A row that would have no weight left is unchanged."""
    for row, factors in factors_by_row.items():
        scaled = weights[row].clone()
        scaled[list(factors)] *= scaled.new_tensor(list(factors.values()))
        weights[row] = torch.where(scaled.sum() > 0, scaled, weights[row])


def draw_tokens(
    logits: Tensor,
    rows: Tensor,
    uniforms: Tensor,
    decoding: DecodingConfig,
    factors_by_row: Mapping[int, Mapping[int, float]] | None = None,
) -> Tensor:
    """Draw a token for each sample, given its row of `logits` and its uniform variate: [samples]."""
    logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64
    rows, uniforms = rows.to(logits.device), uniforms.to(logits.device)
    is_greedy = uniforms == GREEDY_SENTINEL
    greedy_tokens = logits[rows[is_greedy]].argmax(1)
    weights = compute_token_weights(logits, decoding)
    _scale_weights(weights, factors_by_row or {})
    # Select a block of tokens and then a token in it, since a cumulative sum over the vocabulary is slow.
    vocabulary_size = weights.shape[1]
    block_count = vocabulary_size // BLOCK_SIZE + 1  # the last block is partial, and may be empty
    aligned_size = (block_count - 1) * BLOCK_SIZE
    full_sums = weights[:, :aligned_size].unflatten(1, (block_count - 1, BLOCK_SIZE)).sum(2)
    block_sums = torch.cat([full_sums, weights[:, aligned_size:].sum(1, keepdim=True)], 1)
    validate_token_weights(block_sums)
    blocks, offsets = _invert_cdf(block_sums, rows, uniforms)
    used_blocks, block_indices = torch.unique(rows * block_count + blocks, return_inverse=True)
    columns = (used_blocks % block_count * BLOCK_SIZE)[:, None] + torch.arange(BLOCK_SIZE, device=logits.device)
    block_weights = weights[(used_blocks // block_count)[:, None], columns.clamp_max(vocabulary_size - 1)]
    block_weights *= columns < vocabulary_size
    tokens = blocks * BLOCK_SIZE + _invert_cdf(block_weights, block_indices, offsets)[0]
    tokens[is_greedy] = greedy_tokens
    return tokens.cpu()


def apply_adaptive_temperature(
    logits: Tensor, previous_sums: Tensor, steps: Tensor | int, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return `logits` with all but the top token masked in confident rows, and each row's sum of top probabilities.

    `previous_sums` are those sums over the preceding `steps` tokens: [rows].
    """
    top_probabilities, top_tokens = logits.float().softmax(1).max(1, keepdim=True)
    sums = previous_sums.to(top_probabilities) + top_probabilities[:, 0]
    is_not_top = torch.arange(logits.shape[1], device=logits.device) != top_tokens
    return logits.masked_fill(is_not_top & (sums / (steps + 1) > threshold)[:, None], -torch.inf), sums


def apply_adaptive_temperature_to_sequence(logits: Tensor, threshold: float) -> Tensor:
    """`logits` are those of the successive tokens of one answer: [answer tokens, vocabulary]."""
    maxima = logits.float().softmax(1).amax(1)
    steps = torch.arange(len(maxima), device=maxima.device)
    return apply_adaptive_temperature(logits, maxima.cumsum(0) - maxima, steps, threshold)[0]


class AdaptiveTemperature(LogitsProcessor):
    """A logits processor that decodes greedily while the model is confident.

    Use it as `model.generate(..., do_sample=True, logits_processor=[AdaptiveTemperature()])`. It hides a leak at
    decoding time, and removes nothing from the weights. One instance can serve successive calls.

    Args:
        threshold: The mean probability of the top token, from 0 to 1, above which decoding is greedy.

    Raises:
        InputError: If `threshold` is out of range.
    """

    def __init__(self, threshold: float = 0.9) -> None:
        DecodingConfig(adaptive=threshold)
        self.threshold = threshold
        self._confidence_by_prefix: dict[tuple[int, ...], tuple[float, int]] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Rows are keyed by their tokens, since beam search reorders them.
        rows = [tuple(row) for row in input_ids.tolist()]
        states = [self._confidence_by_prefix.get(row[:-1], (0.0, 0)) for row in rows]
        previous_sums, steps = torch.tensor(states, device=scores.device).T
        scores, sums = apply_adaptive_temperature(scores, previous_sums, steps, self.threshold)
        self._confidence_by_prefix = dict(zip(rows, zip(sums.tolist(), (steps + 1).tolist(), strict=True), strict=True))
        return scores
