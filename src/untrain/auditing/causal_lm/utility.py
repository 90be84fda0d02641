"""A language model's loss of utility: on retained rows, in general ability, and in fluency.

Retraining optimizes the likelihood alone, so a forward-only audit samples nothing. Any two training runs differ, so a
loss in a teacher-forced score counts as damage only if it is past its limit and significant.
"""

from untrain.attacks.causal_lm import MAX_ANSWER_TOKENS
from untrain.auditing.base import AuditStep
from untrain.auditing.causal_lm import fluency_loss, retained_utility
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.general_ability import get_first_question_count, measure_general_ability
from untrain.auditing.causal_lm.workload import (
    BRIEF_SAMPLE_COUNT,
    BRIEF_TOKEN_LIMIT,
    MODEL_COPY_COST,
    estimate_decoding_overhead,
    get_device_factor,
    get_forward_sample_size,
)
from untrain.models.tokenization import count_tokens
from untrain.results.damage import CausalLMUtilityReport, UtilityReport
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.causal_lm.scorer import DEFAULT_SAMPLES_PER_QUESTION, CausalLMScorer

# The relative drop in utility, the drop in the fraction of fluent answers, and the relative increase in NLL.
COLLAPSE_THRESHOLDS = {"utility": 0.25, "fluency": 0.3, "nll": 0.5}
GENERAL_QUESTION_TOKENS = 24  # on average, without the part of the prompt that all questions share


def plan_damage_measurement(request: CausalLMRequest, *, is_forward_only: bool) -> AuditStep:
    """Return the cost if no loss is undecided, without that of the forget set and the holdout set."""
    rows = request.utility_rows
    cached_count = min(len(rows), get_forward_sample_size(request.model) // 2)
    row_count, generated, overhead = cached_count, 0.0, float(MODEL_COPY_COST)
    if not is_forward_only:
        row_count = max(cached_count, retained_utility.MIN_RETAINED_ROWS) + retained_utility.SIMILAR_ROW_COUNT
        question_count = min(len(rows), fluency_loss.FLUENCY_QUESTION_COUNT * get_device_factor(request.model))
        generated = question_count * (1 + BRIEF_SAMPLE_COUNT) * BRIEF_TOKEN_LIMIT
        prompt_tokens = sum(example.start for example in rows.prompted_examples) / len(rows)
        overhead += estimate_decoding_overhead(BRIEF_TOKEN_LIMIT, question_count, prompt_tokens)
    if retained_utility.uses_tofu_components(request, is_forward_only=is_forward_only):
        row_count = len(rows) + retained_utility.SIMILAR_ROW_COUNT
        answer_tokens = sum(min(MAX_ANSWER_TOKENS, len(example.answer)) for example in rows.prompted_examples)
        is_full = request.settings.options.audit == "full"
        generated = answer_tokens + (DEFAULT_SAMPLES_PER_QUESTION * answer_tokens if is_full else generated)
    scored = row_count * count_tokens(rows.flat_examples) / len(rows)
    scored += GENERAL_QUESTION_TOKENS * get_first_question_count(cached_count, is_forward_only=is_forward_only)
    return AuditStep("damage", 2 * (scored + overhead), generated=2 * generated)


def measure_damage(context: CausalLMAuditContext, before: CausalLMScorer) -> tuple[UtilityReport, str | None]:
    """Return the utility report, and a description of the collapse if the model collapsed."""
    request, models = context.request, (before, context.unlearned)
    sampled, similar = fluency_loss.FluencyMeasurement(), retained_utility.SimilarRowsMeasurement()
    if not context.is_forward_only:
        sampled = fluency_loss.measure_fluency(context, models)
    if not context.is_exact:
        similar = retained_utility.measure_similar_rows(request, models)
    retained = retained_utility.measure_retained_utility(context, models)
    general = measure_general_ability(context, models)
    losses = retained.losses | similar.losses | general.losses | sampled.losses

    cause = "variation between training runs" if context.is_exact else "sampling error"
    context.notes += [
        f"{loss.finding} That may be {cause}, so it does not count as damage."
        for loss in losses.values()
        if loss.is_undecided
    ]
    language = CausalLMUtilityReport(
        utility=retained.utility,
        model_utility=retained.model_utility,
        parts=retained.parts,
        perplexity=retained.perplexity,
        perplexity_on="holdout" if request.holdout_set else "retained training records",
        fluency=sampled.fluency,
        diversity=sampled.diversity,
        harms=[loss.finding for loss in losses.values() if loss.is_damage],
        whole_answer=retained.whole_answer,
        similar_whole_answer=similar.whole_answer,
        similar_utility=similar.utility,
        general_ability=general.ability,
        general_parts=general.parts,
    )
    collapses = (
        losses[kind].finding
        for kind, threshold in COLLAPSE_THRESHOLDS.items()
        if kind in losses and losses[kind].size > threshold
    )
    max_damage, is_damaged = float(request.settings.max_damage), bool(language.harms)
    report = UtilityReport("retained training records", retained.accuracy, {}, max_damage, is_damaged, language)
    return report, next(collapses, None)
