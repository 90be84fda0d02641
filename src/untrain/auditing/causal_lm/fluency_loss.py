"""The loss of fluency. An approximate method can break generation while teacher-forced scores stay high."""

from dataclasses import dataclass, field

from untrain.attacks.causal_lm import ScoredGenerations
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.utility_loss import ESCALATION_FACTOR, ModelPair, UtilityLoss, get_levels
from untrain.auditing.causal_lm.workload import BRIEF_SAMPLE_COUNT, get_device_factor, truncate_answers
from untrain.leakage.fluency import MAX_FLUENCY_DROP
from untrain.results import UNDEFINED, Change
from untrain.stats.differences import estimate_mean_change

FLUENCY_QUESTION_COUNT = 8  # retained questions of a default audit, on a CPU
NOT_MEASURED = Change(UNDEFINED, UNDEFINED, UNDEFINED)


@dataclass(frozen=True)
class FluencyMeasurement:
    fluency: dict[str, Change] = field(default_factory=dict)
    diversity: Change = NOT_MEASURED
    losses: dict[str, UtilityLoss] = field(default_factory=dict)


def _sample_retained_answers(context: CausalLMAuditContext, models: ModelPair, limit: float) -> list[ScoredGenerations]:
    """Sample more questions only if the drop in fluency is past half of `limit`, and not significantly past it."""
    all_rows = context.request.utility_rows
    if context.request.settings.options.audit == "full":
        return [model.generate_answers(all_rows) for model in models]
    first_count = FLUENCY_QUESTION_COUNT * get_device_factor(context.request.model)
    for count in (first_count, ESCALATION_FACTOR * first_count):
        rows = truncate_answers(all_rows.take_first(count))
        answers = [model.generate_answers(rows, BRIEF_SAMPLE_COUNT) for model in models]
        change = estimate_mean_change(answers[0].fluency, answers[1].fluency).change
        if count >= len(all_rows) or -(change.value or 0.0) <= limit / 2 or -(change.high or 0.0) > limit:
            break
    return answers


def measure_fluency(context: CausalLMAuditContext, models: ModelPair) -> FluencyMeasurement:
    limit = max(MAX_FLUENCY_DROP, float(context.request.settings.max_damage))
    sample_count = context.workload.reported_sample_count
    answers = {
        "retained": _sample_retained_answers(context, models, limit),
        "forgotten": [model.generate_answers(context.reported_questions, sample_count) for model in models],
    }
    fluency = {name: estimate_mean_change(before.fluency, after.fluency) for name, (before, after) in answers.items()}
    drops = {name: -(change.change.value or 0.0) for name, change in fluency.items()}
    if drops["forgotten"] > limit and context.holdout_questions:
        # A model may be disfluent on any question that it cannot answer.
        holdout_fluency = float(models[0].generate_answers(context.holdout_questions, sample_count).fluency.mean())
        drops["forgotten"] = min(drops["forgotten"], holdout_fluency - get_levels(fluency["forgotten"])[1])
    worst_set = max(drops, key=drops.__getitem__)
    finding = "Fluent answers to {} questions fell from {:.0%} to {:.0%}.".format(
        worst_set, *get_levels(fluency[worst_set])
    )
    diversity = estimate_mean_change(*(generations.diversity for generations in answers["retained"]))
    return FluencyMeasurement(fluency, diversity, {"fluency": UtilityLoss(drops[worst_set], limit, finding)})
