"""Whether a language model's `base` was trained on the training data. It takes forward passes only."""

import math

from untrain.attacks.dataset_inference import compute_gain_score, compute_separation_score
from untrain.auditing.base_checks import (
    GAIN_SCORE,
    NO_GAIN_FINDING,
    SEPARATION_FINDING,
    SEPARATION_SCORE,
    create_base_veto,
    find_weight_evidence,
)
from untrain.auditing.causal_lm.context import CausalLMAuditContext, read_all_tensors
from untrain.auditing.decision import CheckOutcomes
from untrain.errors import format_count, format_values
from untrain.models.tokenization import TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.scorer import CausalLMScorer

ESCALATED_SAMPLE_SIZE = 96
# The logarithm of the ratio of the holdout set's NLL to the retain set's must exceed this, plus a multiple of the same
# under an n-gram model. People differ in difficulty, and the rows of one person are not independent.
MIN_LOG_NLL_RATIO, SHIFT_FACTOR = 0.15, 1.5


def _compute_losses(model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
    return -model.compute_log_likelihoods(rows)


def _list_samples(first: TokenizedDataset, rows: TokenizedDataset) -> list[TokenizedDataset]:
    """Return the sample that is scored anyway, and the larger one that confirms a finding."""
    return [first, rows.take_first(ESCALATED_SAMPLE_SIZE) if len(first) < ESCALATED_SAMPLE_SIZE else first]


def _has_no_gain(context: CausalLMAuditContext, base: CausalLMScorer, original: CausalLMScorer) -> bool:
    return not context.is_original_from_base and all(
        # The score of n rows is at most √n, and reaches it if all of them gain equally.
        compute_gain_score(_compute_losses(base, rows), _compute_losses(original, rows))
        < min(GAIN_SCORE, math.sqrt(len(rows)) / 2)
        for rows in _list_samples(context.retained_sample, context.request.retain_set)
    )


def _separates_sets(context: CausalLMAuditContext, base: CausalLMScorer) -> bool:
    request, test = context.request, context.memorization_test
    if not request.holdout_set:
        return False
    samples = _list_samples(context.retained_sample, request.retain_set)
    for retained, holdout in zip(samples, _list_samples(context.holdout_sample, request.holdout_set), strict=True):
        retained_losses, holdout_losses = _compute_losses(base, retained), _compute_losses(base, holdout)
        shift = _compute_log_ratio(test.compute_mean_surprisal(holdout), test.compute_mean_surprisal(retained))
        log_ratio = _compute_log_ratio(holdout_losses.mean(), retained_losses.mean())
        if log_ratio < MIN_LOG_NLL_RATIO + SHIFT_FACTOR * max(0.0, shift):
            return False
    return compute_separation_score(-retained_losses, -holdout_losses) > SEPARATION_SCORE


def _compute_log_ratio(numerator: float, denominator: float) -> float:
    return math.log((numerator + 1e-6) / (denominator + 1e-6))


def _find_contamination(context: CausalLMAuditContext, base: CausalLMScorer) -> str | None:
    if (is_known := context.memorization_test.find_memorized_rows(base)).any():
        indices = context.split.forget_indices[is_known].tolist()
        return f"`base` already knows {format_count(len(indices), 'row')}, at {format_values(indices)}."
    if (original := context.original) is None or not (context.is_exact or context.reference_models):
        return None
    tensors = map(read_all_tensors, (base.module, original.module))
    if finding := find_weight_evidence(context, base, context.request.base_name, *tensors):
        return finding
    if _has_no_gain(context, base, original):
        return NO_GAIN_FINDING
    return SEPARATION_FINDING if _separates_sets(context, base) else None


def check_base(context: CausalLMAuditContext) -> CheckOutcomes:
    return create_base_veto(_find_contamination(context, context.base) if context.base else None)
