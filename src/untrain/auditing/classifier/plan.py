"""The steps of a classifier's audit, with their costs in records."""

import numpy as np

from untrain.attacks.class_level import PROBE_RECORD_COUNT
from untrain.auditing.base import AuditStep, is_forward_only
from untrain.auditing.classifier.record_checks import MAX_HEAD_HOLDOUT_SIZE
from untrain.errors import format_count
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.classifier.training import PROXY_STEP_RANGE, RELEARNING_STEP_RANGE

STEPS_PER_EPOCH, BATCH_SIZE_RANGE = 32, (16, 128)  # of the trainer
PROXY_REFERENCE_EPOCHS = (2, 1, 2)


def plan_classifier_audit(request: ClassifierRequest, *, is_exact: bool) -> list[AuditStep]:
    options, has_holdout = request.settings.options, request.holdout is not None
    scored = len(request.forget_indices) + (request.holdout_size or len(request.utility_rows[1]))
    batch_size = np.clip(len(request.train) // STEPS_PER_EPOCH, *BATCH_SIZE_RANGE)

    def count_trained(step_range: tuple[int, int]) -> float:
        return float(batch_size * np.clip(len(request.retain_indices) // batch_size, *step_range))

    steps = [AuditStep("forward passes", forward=scored * (2 if request.original_model else 1))]
    proxy = AuditStep("a proxy model", scored, count_trained(PROXY_STEP_RANGE), is_conditional=True)
    if is_forward_only(options, is_exact=is_exact):
        return [*steps, proxy] if options.checks and has_holdout else steps

    has_references = request.fit is not None and has_holdout
    has_records = (
        has_holdout and not np.isin(request.train.labels[request.forget_indices], request.removed_classes).all()
    )
    if has_references:
        count = options.references + (request.original_model is None)
        steps.append(AuditStep(format_count(count, "reference model"), count * scored, fit_calls=count))
    if has_references and has_records and options.shadows:
        description = format_count(options.shadows, "shadow model")
        steps.append(AuditStep(description, options.shadows * len(request.train), fit_calls=options.shadows))
    if has_records or request.removed_classes:
        may_skip = len(request.forget_indices) == 1 and not (has_references or request.removed_classes)
        steps.append(AuditStep("relearning", scored, count_trained(RELEARNING_STEP_RANGE), is_conditional=may_skip))
    if has_records:
        row_count = min(PROBE_RECORD_COUNT, len(request.train)) + min(MAX_HEAD_HOLDOUT_SIZE, request.holdout_size)
        model_count = 2 + (options.references if has_references else 1 + len(PROXY_REFERENCE_EPOCHS))
        steps.append(AuditStep("refitted output layers", model_count * row_count, is_conditional=True))
    if has_records and not has_references:
        count, trained = len(PROXY_REFERENCE_EPOCHS), sum(PROXY_REFERENCE_EPOCHS) * proxy.trained
        steps += [proxy, AuditStep(f"{count} more proxy models", count * scored, trained, is_conditional=True)]
    if request.removed_classes and has_holdout:
        model_count = 2 + options.references * has_references
        steps.append(AuditStep("linear probes", model_count * min(PROBE_RECORD_COUNT, len(request.train))))
    return steps
