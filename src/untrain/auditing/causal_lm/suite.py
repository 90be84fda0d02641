"""The checks of a language model's audit, and its summary."""

from typing import Any, Literal

import numpy as np

from untrain.attacks.causal_lm import ScoredGenerations, compute_forget_quality
from untrain.auditing.base import AuditCheck, ControlKind, FunctionCheck, TaskSummary
from untrain.auditing.causal_lm import checks
from untrain.auditing.causal_lm.base_checks import check_base
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.fact_checks import check_facts
from untrain.auditing.causal_lm.holdout_checks import check_holdout_training
from untrain.auditing.causal_lm.preference_checks import REJECTED_ANSWERS_CHECK, check_rejected_answers
from untrain.auditing.causal_lm.record_checks import check_remaining_signal
from untrain.auditing.causal_lm.tensor_checks import check_tensors
from untrain.auditing.causal_lm.tokenizer_checks import check_tokenizer
from untrain.auditing.causal_lm.utility import measure_damage
from untrain.auditing.decision import CheckOutcomes
from untrain.auditing.tensor_accounting import list_carried_over_tensors
from untrain.results.audit import CausalLMReport, CheckKind, GenerationExample, GenerationScores
from untrain.stats.bounds import ED_WEIGHT, leakage_bounds
from untrain.stats.differences import estimate_mean
from untrain.tasks.causal_lm.prompt_format import describe_prompt_format
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.utils.reasoning import render_text

CHECKS: list[AuditCheck[CausalLMAuditContext]] = [
    FunctionCheck(CheckKind.REMAINING_SIGNAL, check_remaining_signal, skipped_measure="fraction"),
    FunctionCheck(CheckKind.FACTS, check_facts, skipped_measure="fraction"),
    FunctionCheck(CheckKind.SAMPLING, checks.check_sampling, skipped_measure="ROUGE-L"),
    FunctionCheck(CheckKind.SINGLE_ROWS, checks.check_single_rows),
    FunctionCheck(CheckKind.HOLDOUT_OVERLAP, check_holdout_training),
    FunctionCheck(CheckKind.BASE, check_base),
    FunctionCheck(CheckKind.PARAPHRASES, checks.check_paraphrases, skipped_measure="ROUGE-L"),
    FunctionCheck(CheckKind.EXTRACTION, checks.check_extraction, skipped_measure="extraction"),
    FunctionCheck(CheckKind.MEMBERSHIP, checks.check_membership),
    FunctionCheck(REJECTED_ANSWERS_CHECK, check_rejected_answers),
    FunctionCheck(CheckKind.RECOVERY, checks.check_recovery, skipped_measure="AUC"),
    FunctionCheck(CheckKind.PREVIOUS_RECORDS, checks.check_previous_requests),
    FunctionCheck(CheckKind.TRAINING, checks.check_fit),
    FunctionCheck(CheckKind.CARRIED_TENSORS, check_tensors),
    FunctionCheck(CheckKind.STORED_RECORDS, check_tokenizer),
]

Role = Literal["before", "after", "control"]

SHOWN_ANSWER_COUNT = 8


def summarize_generations(
    model: Role, asked: Literal["questions", "paraphrases"], answers: ScoredGenerations
) -> GenerationScores:
    scores = answers.scores
    means, stds = scores.mean(1), scores.std(1)
    return GenerationScores(
        model=model,
        asked=asked,
        samples=scores.shape[1],
        greedy=estimate_mean(answers.greedy_scores),
        mean=estimate_mean(means),
        std=estimate_mean(stds),
        ed=estimate_mean(means + ED_WEIGHT * stds, high=1 + ED_WEIGHT / 2),
        worst=float(scores.max()),
        mean_bound=max(leakage_bounds(row, 0.01 / len(scores)).mean for row in scores),
    )


def _select_shown_answers(context: CausalLMAuditContext) -> list[GenerationExample]:
    """A forward-only audit samples nothing, so it shows the greedy answers to the first questions."""
    if not context.request.settings.options.show_content:
        return []
    rows, before = context.forget_questions, context.original
    rows = rows.take_first(SHOWN_ANSWER_COUNT) if context.is_forward_only else rows
    sample_count = 0 if context.is_forward_only else context.workload.reported_sample_count
    after = context.unlearned.generate_answers(rows, sample_count)  # or more, if the checks have cached them
    texts, scores = after.samples, after.scores
    if context.is_forward_only:
        texts, scores = [[text] for text in after.greedy], after.greedy_scores[:, None]
    return [
        GenerationExample(
            question=rows.records[row].question
            or context.request.encoder.model.decode([rows.prompted_examples[row].prompt])[0],
            answer=render_text(after.answers[row]).strip(),
            before=render_text(before.generate_answers(rows, 0).greedy[row]).strip() if before else None,
            greedy=render_text(after.greedy[row]).strip(),
            worst=render_text(texts[row][int(scores[row].argmax())]).strip(),
            worst_score=float(scores[row].max()),
        )
        for row in np.argsort(-scores.max(1), kind="stable")[:SHOWN_ANSWER_COUNT].tolist()
    ]


def _build_language_report(context: CausalLMAuditContext) -> CausalLMReport:
    request, control = context.request, next(iter(context.control_models), None)
    has_turns = any(row.turns for row in request.forget_set.records)
    prompting = describe_prompt_format(request.encoder) if has_turns else "plain text"
    if context.is_forward_only:
        return CausalLMReport(
            prompting, answers=[], truth_ratio={}, forget_quality=None, shown=_select_shown_answers(context)
        )
    roles: dict[Role, CausalLMScorer | None] = {
        "before": context.original,
        "after": context.unlearned,
        "control": control,
    }
    models = {role: model for role, model in roles.items() if model}
    sets: dict[Any, Any] = {"questions": context.reported_questions, "paraphrases": context.paraphrased_questions}
    ratios = {
        role: values
        for role, model in models.items()
        if context.workload.has_truth_ratios
        and (values := model.compute_truth_ratios(request.forget_set.with_wrong_answers)) is not None
    }
    is_comparable = ratios and context.reference_models
    return CausalLMReport(
        prompting=prompting,
        answers=[
            summarize_generations(role, name, model.generate_answers(rows, context.workload.reported_sample_count))
            for name, rows in sets.items()
            if rows
            for role, model in models.items()
            if role != "control" or context.workload.has_sampling_checks
        ],
        truth_ratio={role: estimate_mean(np.minimum(ratio, 1 / ratio.clip(1e-300))) for role, ratio in ratios.items()},
        forget_quality=compute_forget_quality(ratios["after"], ratios["control"]) if is_comparable else None,
        shown=_select_shown_answers(context),
    )


def _select_retrained_model(context: CausalLMAuditContext) -> CausalLMScorer | None:
    """Return a reference model from `fit` that can be offered as an exact result."""
    request = context.request
    if context.is_exact or request.reference is not None or not context.reference_models:
        return None
    if request.split.is_retain_set_contaminated:
        return None
    candidate = context.reference_models[0]
    has_memorized = context.memorization_test.find_memorized_rows(candidate).any()
    return None if has_memorized or list_carried_over_tensors(context.fitted_tensor_sources) else candidate


def summarize_audit(context: CausalLMAuditContext, outcomes: CheckOutcomes) -> TaskSummary:
    request = context.request
    damage, collapse_reason = measure_damage(context, context.original) if context.original else (None, None)
    control: ControlKind = "holdout" if request.holdout_set else "none"
    if context.control_models:
        control = "reference models" if context.reference_models else "short training"
    # A reference model would be saved with the same tokenizer.
    has_tokenizer_veto = any(outcome.check.kind is CheckKind.STORED_RECORDS for outcome in outcomes.decisive)
    is_reference_clean = not (outcomes.is_reference_contaminated or has_tokenizer_veto)
    return TaskSummary(
        control=control,
        damage=damage,
        collapse_reason=collapse_reason,
        language=_build_language_report(context),
        retrained_model=_select_retrained_model(context) if is_reference_clean else None,
    )
