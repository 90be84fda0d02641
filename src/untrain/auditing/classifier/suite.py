"""The checks of a classifier's audit, and its summary."""

from untrain.auditing.base import AuditCheck, ControlKind, FunctionCheck, TaskSummary
from untrain.auditing.classifier.base_checks import check_base
from untrain.auditing.classifier.class_checks import check_class_recall, check_inversions, check_linear_probes
from untrain.auditing.classifier.context import ClassifierAuditContext
from untrain.auditing.classifier.fit_checks import check_fit, find_data_independence
from untrain.auditing.classifier.holdout_checks import check_holdout_training
from untrain.auditing.classifier.membership_checks import check_membership
from untrain.auditing.classifier.previous_request_checks import check_previous_requests
from untrain.auditing.classifier.tensor_checks import check_tensors
from untrain.auditing.classifier.utility import measure_damage
from untrain.auditing.decision import CheckOutcomes
from untrain.auditing.tensor_accounting import list_carried_over_tensors
from untrain.results.audit import CheckKind
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.classifier.cache import evict_reference_models

MAX_CHANCE_SKILL = 0.05  # of balanced accuracy

CHECKS: list[AuditCheck[ClassifierAuditContext]] = [
    FunctionCheck(CheckKind.MEMBERSHIP, check_membership),
    FunctionCheck(CheckKind.CLASS_RECALL, check_class_recall),
    FunctionCheck(CheckKind.LINEAR_PROBE, check_linear_probes, skipped_measure="recall"),
    FunctionCheck(CheckKind.INVERSION, check_inversions, skipped_measure="likeness"),
    FunctionCheck(CheckKind.PREVIOUS_RECORDS, check_previous_requests),
    FunctionCheck(CheckKind.HOLDOUT_OVERLAP, check_holdout_training),
    FunctionCheck(CheckKind.BASE, check_base),
    FunctionCheck(CheckKind.FIT, check_fit),
    FunctionCheck(CheckKind.CARRIED_TENSORS, check_tensors),
]


def summarize_audit(context: ClassifierAuditContext, outcomes: CheckOutcomes) -> TaskSummary:
    request, original, references = context.request, context.original, context.reference_models
    inherited_names = list_carried_over_tensors(context.fitted_tensor_sources)
    is_contaminated = outcomes.is_reference_contaminated or bool(inherited_names)
    if is_contaminated:
        evict_reference_models(None)
    artifacts = []
    if outcomes.is_reference_contaminated and context.is_exact:
        artifacts.append(ResidualArtifact("The new model, whose training may have seen the records", None))
    if (
        original
        and original.accuracy <= request.majority_class_accuracy
        and original.balanced_skill <= MAX_CHANCE_SKILL
    ):
        context.notes.append(
            f"The original model is no better than predicting the majority class ({original.accuracy:.1%}). Check "
            "that its weights are loaded, and that inputs and labels are ordered and scaled as in training."
        )
    is_offered = references and not (
        context.is_exact
        or is_contaminated
        or request.split.is_retain_set_contaminated
        or find_data_independence(context)
    )
    control: ControlKind = "none" if request.holdout is None else "holdout"
    if references or outcomes.proxy_reference_count:
        control = "reference models" if references else "short training"
    return TaskSummary(
        control=control,
        damage=measure_damage(original, context.unlearned, context.notes, is_exact=context.is_exact)
        if original
        else None,
        collapse_reason=context.collapse_reason,
        retrained_model=references[0] if is_offered else None,
        residual_artifacts=artifacts,
    )
