"""The audit's one driver: create the task's context, run its checks, and have `decision` decide the verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from untrain.auditing.base import AuditCheck, AuditContext, FunctionCheck, TaskSummary
from untrain.auditing.classifier import suite as classifier_suite
from untrain.auditing.classifier.context import ClassifierAuditContext
from untrain.auditing.custom_checks import CustomCheck
from untrain.auditing.decision import (
    EXACT_REMEDY,
    FORWARD_ONLY_REASON,
    CheckOutcomes,
    ExactTraining,
    create_skipped_outcome,
    decide_verdict,
    select_decisive_checks,
)
from untrain.auditing.record_outcomes import assign_record_outcomes
from untrain.auditing.tensor_accounting import mark_as_contaminated
from untrain.results import UNDEFINED
from untrain.results.audit import AuditReport, CausalLMReport, CheckKind, Verdict
from untrain.results.damage import UtilityReport
from untrain.results.exactness import TensorSource
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.data_split import DataSplit
from untrain.training.retraining.base import Retraining

if TYPE_CHECKING:
    from untrain.tasks.causal_lm.request import CausalLMRequest

# They read the weights and the training, and so can veto a request whose rows are all erased.
PROVENANCE_CHECKS = (CheckKind.BASE, CheckKind.FIT, CheckKind.TRAINING, CheckKind.CARRIED_TENSORS)
ERASED_ROWS_REASON = "The rows were erased from the training data, so no attack or custom check can score them."
BASE_PREMISE = "This holds if `base` never saw the records, which the audit can test but not prove."
OBSTACLE_REMEDY = "For an exact result, remove the obstacle that ruled it out, or pass `fit`, your own training."
PREPROCESSING_NOTE = (
    "The verdict covers the model's tensors, and not preprocessing outside them. Fit any scaler, vocabulary or "
    "category encoder again without the forget set."
)


@dataclass(frozen=True, kw_only=True)
class AuditOutcome:
    """What an audit contributes to a result. `retrained_model` is a reference model that is an exact answer."""

    audit: AuditReport
    damage: UtilityReport | None
    language: CausalLMReport | None
    notes: list[str]
    residual_artifacts: list[ResidualArtifact]
    retrained_model: nn.Module | None
    original_digest: str | None
    model_digest: str
    retrained_digest: str | None
    tensor_sources: dict[str, TensorSource]


def run_audit(
    request: "ClassifierRequest | CausalLMRequest",
    model: Any,
    *,
    original: Any,
    is_exact: bool,
    retraining: Retraining | None = None,
    is_retraining_ruled_out: bool = False,
) -> AuditOutcome:
    """Audit `model`. The models have the task's own type: a `Classifier`, or a Hugging Face module.

    `is_exact` is the claim that `model` never saw the forget set, and `retraining` says how `retrain` trained it.
    `is_retraining_ruled_out` means that `auto` rejected the built-in retraining, so advising it would settle nothing.
    """
    run_suite = partial(_run_suite, substitute=OBSTACLE_REMEDY if is_retraining_ruled_out else None)
    if isinstance(request, ClassifierRequest):
        context = ClassifierAuditContext(request, model, original, is_retrained=is_exact, retraining=retraining)
        return run_suite(context, classifier_suite.CHECKS, classifier_suite.summarize_audit)
    from untrain.auditing.causal_lm import knowledge_suite, suite  # imports transformers
    from untrain.auditing.causal_lm.context import CausalLMAuditContext
    from untrain.auditing.causal_lm.knowledge_checks import KnowledgeAuditContext
    from untrain.tasks.causal_lm.knowledge_request import KnowledgeRequest

    if isinstance(request, KnowledgeRequest):
        knowledge_context = KnowledgeAuditContext(request, model)
        return run_suite(knowledge_context, knowledge_suite.CHECKS, knowledge_suite.summarize_audit)
    language_context = CausalLMAuditContext(request, model, is_retrained=is_exact, retraining=retraining)
    return run_suite(language_context, suite.CHECKS, suite.summarize_audit)


def create_audit_report(
    split: DataSplit,
    outcomes: CheckOutcomes,
    summary: TaskSummary,
    *,
    training: ExactTraining | None,
    has_base: bool,
    reference_count: int = 0,
) -> AuditReport:
    """Decide the verdict and each record's outcome from the checks, for every kind of model."""
    verdict, reason, next_steps = decide_verdict(
        outcomes,
        training=training,
        duplicated_count=split.copied_record_count,
        collapse_reason=summary.collapse_reason,
    )
    if verdict is Verdict.EXACT and has_base:
        reason = f"{reason} {BASE_PREMISE}"
    if verdict is Verdict.NO_LEAK_FOUND:
        reason = summary.pass_reason or reason
    if substitute := summary.retraining_substitute:
        next_steps = list(dict.fromkeys(substitute if step == EXACT_REMEDY else step for step in next_steps))
    all_checks = [outcome.check for outcome in outcomes.decisive + outcomes.informational]
    return AuditReport(
        verdict=verdict,
        reason=reason,
        next_steps=next_steps,
        tolerance=float(split.settings.tolerance),
        control=summary.control,
        reference_models=reference_count or outcomes.proxy_reference_count,
        checks=[outcome.check for outcome in outcomes.decisive],
        further=[outcome.check for outcome in outcomes.informational],
        attacks=outcomes.attacks,
        records=assign_record_outcomes(outcomes, verdict, is_collapsed=summary.collapse_reason is not None),
        pictures=outcomes.pictures,
        remaining=next((check.after for check in all_checks if check.kind is CheckKind.REMAINING_SIGNAL), UNDEFINED),
        facts=outcomes.facts,
    )


def _run_check[Context: AuditContext[Any]](context: Context, check: AuditCheck[Context]) -> CheckOutcomes:
    if context.is_forward_only and isinstance(check, FunctionCheck) and check.skipped_measure:
        skipped = create_skipped_outcome(check.name, check.skipped_measure, FORWARD_ONLY_REASON)
        return CheckOutcomes(informational=[skipped])
    with context.use_seed_stream(check.name):
        return check.run(context)


def _run_suite[Context: AuditContext[Any]](
    context: Context,
    checks: Sequence[AuditCheck[Context]],
    summarize_audit: Callable[[Context, CheckOutcomes], TaskSummary],
    substitute: str | None,
) -> AuditOutcome:
    def run_checks(selected: Iterable[AuditCheck[Context]]) -> CheckOutcomes:
        return sum((_run_check(context, check) for check in selected), CheckOutcomes())

    split = context.split
    if len(split.forget_indices):
        outcomes, custom_outcomes = run_checks(checks), run_checks(map(CustomCheck, split.settings.options.checks))
    else:
        outcomes = run_checks(check for check in checks if check.name in PROVENANCE_CHECKS)
        outcomes.decisive.append(create_skipped_outcome(CheckKind.MEMBERSHIP, "AUC", ERASED_ROWS_REASON))
        custom_outcomes = CheckOutcomes()
    outcomes = select_decisive_checks(outcomes + custom_outcomes)
    with context.use_seed_stream("summary"):
        summary = summarize_audit(context, outcomes)
    summary = replace(summary, retraining_substitute=summary.retraining_substitute or substitute)
    audit = create_audit_report(
        split,
        outcomes,
        summary,
        training=context.exact_training,
        has_base=context.has_base,
        reference_count=len(context.reference_models),
    )
    # The custom checks did not run on the retrained model, and one that vetoes this model might veto that one too.
    has_base_veto = any(outcome.check.kind is CheckKind.BASE for outcome in outcomes.decisive)
    # `fit` starts from its own weights, which may have what an earlier request by `forget_set` removed.
    has_knowledge_request = split.history.list_models_without_knowledge() is not None
    retrained = None if custom_outcomes.decisive or has_base_veto or has_knowledge_request else summary.retrained_model
    sources = context.tensor_sources
    return AuditOutcome(
        audit=audit,
        damage=summary.damage,
        language=summary.language,
        notes=[*context.notes, PREPROCESSING_NOTE] if context.is_exact else context.notes,
        residual_artifacts=outcomes.residual_artifacts + summary.residual_artifacts,
        retrained_model=retrained.module if retrained else None,
        original_digest=context.original.weights_digest if context.original else None,
        model_digest=context.unlearned.weights_digest,
        retrained_digest=retrained.weights_digest if retrained else None,
        tensor_sources=mark_as_contaminated(sources) if outcomes.is_reference_contaminated else sources,
    )
