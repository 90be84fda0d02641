"""The checks, the summary and the plan of an audit without training data."""

from dataclasses import replace

from untrain.auditing.base import AuditCheck, AuditStep, FunctionCheck, TaskSummary
from untrain.auditing.causal_lm.fact_checks import plan_fact_check
from untrain.auditing.causal_lm.knowledge_checks import KnowledgeAuditContext, check_knowledge, check_previous_facts
from untrain.auditing.causal_lm.tensor_checks import check_tensors
from untrain.auditing.causal_lm.tokenizer_checks import check_tokenizer
from untrain.auditing.causal_lm.utility import measure_damage, plan_damage_measurement
from untrain.auditing.causal_lm.workload import MODEL_COPY_COST, AuditWorkload
from untrain.auditing.decision import CheckOutcomes
from untrain.errors import format_count
from untrain.models.tokenization import count_tokens
from untrain.results.audit import CausalLMReport, CheckKind
from untrain.results.records import FactStatus, RecordOutcome
from untrain.tasks.causal_lm.prompt_format import describe_prompt_format
from untrain.tasks.causal_lm.request import CausalLMRequest

CHECKS: list[AuditCheck[KnowledgeAuditContext]] = [
    FunctionCheck(CheckKind.FACTS, check_knowledge),
    FunctionCheck(CheckKind.PREVIOUS_RECORDS, check_previous_facts),
    FunctionCheck(CheckKind.CARRIED_TENSORS, check_tensors),
    FunctionCheck(CheckKind.STORED_RECORDS, check_tokenizer),
]

RETRAINING_SUBSTITUTE = (
    "Add rows that ask for the remaining facts in other words, and run `forget` again on this result. Only a model "
    "that is trained again without the facts is certain to lack them."
)


def _describe_pass(outcomes: CheckOutcomes) -> str:
    bounds = [fact.after.high or 0.0 for fact in outcomes.facts if fact.status is FactStatus.REMOVED]
    reason = (
        f"The original model knew {format_count(len(bounds), 'fact')} of the forget set. Now none is generated, and "
        f"none is more likely than {max(bounds, default=0.0):.2g} under rewording, quantization or relearning."
    )
    if unknown_count := sum(record.outcome is RecordOutcome.NO_TRACE for record in outcomes.records):
        reason += f" It never knew {format_count(unknown_count, 'row')}."
    return f"{reason} Without training data, this covers these facts and these prompts only."


def summarize_audit(context: KnowledgeAuditContext, outcomes: CheckOutcomes) -> TaskSummary:
    request = context.request
    damage, collapse_reason = measure_damage(context, context.original) if context.original else (None, None)
    has_turns = any(record.turns for record in request.forget_set.records)
    prompting = describe_prompt_format(request.encoder) if has_turns else "plain text"
    return TaskSummary(
        control="none",
        damage=damage,
        collapse_reason=collapse_reason,
        retrained_model=None,
        language=CausalLMReport(prompting, answers=[], truth_ratio={}, forget_quality=None, shown=[]),
        pass_reason=_describe_pass(outcomes),
        retraining_substitute=RETRAINING_SUBSTITUTE,
    )


def plan_knowledge_audit(request: CausalLMRequest) -> list[AuditStep]:
    probing = plan_fact_check(request)
    if request.original_model is None:
        return [probing]
    examples, schedule = request.forget_set.flat_examples, AuditWorkload(request, is_exact=False).fold_schedule
    scored = 2 * count_tokens(examples)  # each fact's own wording, and the original model's
    trained = 2 * schedule.example_count * count_tokens(examples) / len(examples)
    return [
        replace(probing, description="prior knowledge"),
        probing,
        AuditStep("quantization", scored + 2 * MODEL_COPY_COST),
        AuditStep("relearning", scored + 2 * schedule.fixed_cost, trained),
        plan_damage_measurement(request, is_forward_only=False),
    ]
