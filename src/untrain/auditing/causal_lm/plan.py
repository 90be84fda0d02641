"""The steps of a language model's audit, with their costs in tokens."""

from itertools import chain
from typing import Any

import numpy as np

from untrain.attacks.causal_lm import MAX_ANSWER_TOKENS
from untrain.auditing.base import AuditStep
from untrain.auditing.causal_lm.fact_checks import plan_fact_check
from untrain.auditing.causal_lm.utility import plan_damage_measurement
from untrain.auditing.causal_lm.workload import (
    BRIEF_TOKEN_LIMIT,
    MODEL_COPY_COST,
    AuditWorkload,
    Schedule,
    estimate_decoding_overhead,
)
from untrain.errors import format_count
from untrain.models.tokenization import count_tokens
from untrain.tasks.causal_lm.request import CausalLMRequest


def plan_causal_lm_audit(request: CausalLMRequest, *, is_exact: bool) -> list[AuditStep]:
    workload, options = AuditWorkload(request, is_exact), request.settings.options
    examples = request.get_training_examples(request.retain_set)
    example_tokens = count_tokens(examples) / len(examples)
    row_tokens = count_tokens(request.retain_set.flat_examples) / len(request.retain_set)
    forget_tokens = count_tokens(request.forget_set.flat_examples)
    scored = forget_tokens + workload.holdout_row_count * row_tokens + MODEL_COPY_COST
    compared_count = 2 if request.original_model else 1
    has_base, has_proxy = request.base is not None, request.base is not None and request.reference is None

    def plan_training(description: str, *schedules: Schedule, scored_count: int = 1, **fields: Any) -> AuditStep:
        forward = scored_count * scored + sum(schedule.fixed_cost for schedule in schedules)
        trained = example_tokens * sum(schedule.example_count for schedule in schedules)
        return AuditStep(description, forward, trained, **fields)

    damage = AuditStep("damage")
    if request.original_model:
        damage = plan_damage_measurement(request, is_forward_only=workload.is_forward_only)
    steps = [AuditStep("forward passes", (compared_count + has_base) * scored + damage.forward)]
    if workload.is_forward_only:
        if has_proxy and options.checks and request.holdout_set:
            steps.append(plan_training("a proxy model", workload.proxy_schedule, is_conditional=True))
        return steps

    questions = request.forget_set.prompted_examples
    token_limit = MAX_ANSWER_TOKENS if workload.has_sampling_checks else BRIEF_TOKEN_LIMIT
    answer_tokens = float(np.mean([min(token_limit, len(row.answer)) for row in questions]))
    question_count = workload.forget_question_count + workload.paraphrased_question_count
    answer_cost = (1 + workload.reported_sample_count) * answer_tokens  # with the greedy answer
    generated = answer_cost * (question_count + workload.has_sampling_checks * workload.holdout_question_count)
    sampled = question_count * workload.samples_per_question * answer_tokens if workload.has_sampling_checks else 0.0
    overhead = estimate_decoding_overhead(token_limit, question_count, float(np.mean([row.start for row in questions])))
    facts = plan_fact_check(request)
    sampled += facts.generated + damage.generated + compared_count * generated
    steps.append(AuditStep("sampling", facts.forward + compared_count * overhead, generated=sampled))

    control_generated = generated if workload.has_sampling_checks else 0.0
    if request.fit is not None and request.reference is None:
        count = options.references
        steps.append(
            AuditStep(format_count(count, "reference model"), count * scored, 0, count * control_generated, count)
        )
    elif has_proxy:
        schedule = workload.reduced_proxy_schedule if workload.is_reduced else workload.proxy_schedule
        steps.append(plan_training("a proxy model", schedule, generated=control_generated))
        if workload.is_reduced:
            steps.append(plan_training("a longer training of it", workload.proxy_schedule, is_conditional=True))

    has_control = has_base or request.fit is not None or request.reference is not None
    folds = [workload.fold_schedule] * 2 if workload.has_partial_relearning else []
    attacks = [[workload.retain_relearning_schedule] if workload.has_retain_relearning else [], folds]
    if has_control and not workload.is_reduced:
        attacks.append(folds)
    if any(attacks):
        steps.append(plan_training("relearning", *chain(*attacks), scored_count=sum(map(bool, attacks))))
    if folds and has_control and workload.is_reduced:
        steps.append(plan_training("the same on the control", *folds, is_conditional=True))
    if request.holdout_set:
        quantized_count = 1 if workload.is_reduced else compared_count + has_control
        steps.append(AuditStep("quantization", quantized_count * scored))
    return steps
