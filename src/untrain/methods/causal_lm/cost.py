"""Estimates, before any training, of what the built-in retraining and `approximate` cost in tokens trained on."""

import numpy as np

from untrain.methods.causal_lm import editor
from untrain.methods.causal_lm.base import CausalLMJob, compute_mean_length, count_anchor_tokens
from untrain.models.tokenization import count_tokens

EXPECTED_EPOCHS = 2.5  # two rounds, with the forward passes for the preconditioner and the recipe's selection
EDITING_ROUNDS, EDITING_EXAMPLES_PER_STEP = 2, 9 / 8  # the latter as a multiple of `Training.batch_size`
MIN_EDITING_STEPS, EDITING_OVERHEAD = 4, 2.5  # the latter covers the targets, the directions and the probes
# The audit of a small forget set costs as much as training on a fixed number of rows, and some for each forgotten one.
MAX_REDUCED_AUDIT_ROWS, REDUCED_AUDIT_FIXED_ROWS, REDUCED_AUDIT_ROWS_PER_ROW = 130, 350, 7
# That of a larger one trains a proxy model and a relearned model, scores six models, and samples from three.
AUDIT_EPOCHS, AUDIT_STEP_RANGE = 2, (46, 264)
SCORED_MODEL_COUNT, SAMPLED_MODEL_COUNT = 6, 3
MAX_SAMPLE_COUNT, UTILITY_SAMPLE_COUNT, MAX_SAMPLE_TOKENS = 1024, 640, 64


def count_retained_tokens(job: CausalLMJob) -> float:
    """Extrapolate from `job.retained`, which may be a sample."""
    return count_tokens(job.retained) / job.retained_fraction


def estimate_retraining_cost(job: CausalLMJob) -> float:
    return EXPECTED_EPOCHS * count_retained_tokens(job)


def estimate_min_editing_cost(job: CausalLMJob) -> float:
    """Return the least allowance with which `approximate` runs at all."""
    example_length = max(map(compute_mean_length, (job.forgotten, job.retained)))
    step_cost = EDITING_EXAMPLES_PER_STEP * job.trainer.config.batch_size * example_length + count_anchor_tokens(job)
    return EDITING_OVERHEAD * (MIN_EDITING_STEPS * step_cost + count_tokens(job.forgotten))


def _estimate_editing_cost(job: CausalLMJob) -> float:
    batch_tokens = job.trainer.config.batch_size * compute_mean_length(job.retained)
    forget_token_count = count_tokens(job.forgotten)
    round_cost = max(
        editor.MIN_STEPS * EDITING_EXAMPLES_PER_STEP * batch_tokens,
        editor.FIRST_ROUND_EPOCHS * 1.5 * forget_token_count,  # two forgotten examples for each retained one
    )
    probing_cost = 2 * forget_token_count / 3  # each round scores every answer, and generates one
    return EDITING_ROUNDS * (round_cost + probing_cost) + editor.MOMENT_TOKEN_RANGE[0]


def _estimate_audit_cost(job: CausalLMJob) -> float:
    example_length, row_count = compute_mean_length(job.retained), len(job.forget_records)
    if row_count < MAX_REDUCED_AUDIT_ROWS:
        return (REDUCED_AUDIT_FIXED_ROWS + REDUCED_AUDIT_ROWS_PER_ROW * row_count) * example_length
    batch_size = job.trainer.config.batch_size
    step_count = float(np.clip(AUDIT_EPOCHS * len(job.retained) / batch_size, *AUDIT_STEP_RANGE))
    sample_count = SAMPLED_MODEL_COUNT * MAX_SAMPLE_COUNT + UTILITY_SAMPLE_COUNT
    answer_length = float(np.mean([min(MAX_SAMPLE_TOKENS, len(example.answer)) for example in job.retained]))
    scored_token_count = SCORED_MODEL_COUNT * count_tokens([*job.forgotten, *job.holdout])
    return step_count * batch_size * example_length + (scored_token_count + sample_count * answer_length) / 3


def estimate_approximate_cost(job: CausalLMJob) -> float:
    """Include the default audit. The estimate is the same on every device, so that `auto` chooses alike on all."""
    return _estimate_editing_cost(job) + _estimate_audit_cost(job)
