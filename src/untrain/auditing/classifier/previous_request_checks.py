"""Whether this request brought back records that previous requests removed (docs/audit.md)."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from untrain.attacks.calibration import MarginSignals, SplitLogits
from untrain.attacks.class_level import measure_recall
from untrain.attacks.membership import Measurement, MembershipAttack
from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.membership_checks import PROXY_CONTROL_VALIDITY
from untrain.auditing.decision import (
    EXACT_REMEDY,
    FORWARD_ONLY_REASON,
    NO_HOLDOUT_REASON,
    PREVIOUS_ROWS_MISSING_REASON,
    SIGNIFICANCE_LEVEL,
    CheckOutcome,
    CheckOutcomes,
    create_measured_check,
    create_skipped_outcome,
)
from untrain.data.dataset import RecordIndices
from untrain.results.audit import CheckKind, CheckStatus, Measure
from untrain.stats.intervals import Floats

MAX_RECORDS = 5000

MeasureFunction = Callable[[list[ClassifierScorer]], Measurement]  # measures the audited model against control models


def _has_significant_increase(measured: Measurement, threshold: float) -> bool:
    """Return whether the mean score or the flagged fraction exceeds the control's by more than `threshold`."""
    gap, flagged = measured.gap, measured.flagged_gap
    if flagged and flagged.p_value < SIGNIFICANCE_LEVEL and flagged.value > threshold and gap.lower_bound > 0:
        return True
    return measured.test_gap.p_value < SIGNIFICANCE_LEVEL and gap.value > threshold


def _evaluate_previous_records(
    context: ClassifierAuditContext, kind: CheckKind, measure: Measure, measure_against: MeasureFunction
) -> CheckOutcomes:
    """Without reference models the control is the original model, and a proxy model must confirm an increase."""
    tolerance, references = context.tolerance, context.reference_models
    # An attack requires two controls, so a single model is given twice.
    measured = measure_against(references or ([context.original] * 2 if context.original else []))
    control = "the reference models" if references else "the original model"

    def create_outcome(status: CheckStatus, finding: str, remedy: str | None = None) -> CheckOutcome:
        return CheckOutcome(create_measured_check(kind, status, finding, measure, None, measured), remedy)

    if not _has_significant_increase(measured, tolerance):
        status = CheckStatus.CLEAR if measured.gap.upper_bound < tolerance else CheckStatus.UNSETTLED
        finding = f"They score at most {max(0, measured.gap.upper_bound):.2f} higher than under {control}."
        return CheckOutcomes(informational=[create_outcome(status, finding)])
    increase = f"They score {measured.gap.value:.2f} higher than under {control}"
    validity, is_unconfirmed = context.reference_validity, False
    if not references and measure == "AUC":
        # A previous request may have over-forgotten them, and then a correct model raises their scores.
        validity, is_unconfirmed = PROXY_CONTROL_VALIDITY, context.proxy_model is None
        if context.proxy_model:
            measured = measure_against([context.proxy_model, context.proxy_model])
            if not _has_significant_increase(measured, tolerance):
                finding = f"{increase}, but no higher than under a proxy model."
                return CheckOutcomes(informational=[create_outcome(CheckStatus.UNSETTLED, finding)])
    bias_interval = validity.bias_interval
    if is_unconfirmed or (bias_interval and not _has_significant_increase(measured, bias_interval[1])):
        finding = f"{increase}, and may have come back."
        return CheckOutcomes([create_outcome(CheckStatus.UNSETTLED, finding, validity.remedy)])
    return CheckOutcomes([create_outcome(CheckStatus.LEAK, f"{increase}: the model knows them.", EXACT_REMEDY)])


def _check_previous_records(context: ClassifierAuditContext, indices: RecordIndices) -> CheckOutcomes:
    train, holdout = context.request.train, context.request.holdout
    assert holdout is not None
    labels = train.labels[indices], holdout.labels

    @cache
    def compute_signals(scorer: ClassifierScorer) -> MarginSignals:
        logits = SplitLogits(scorer.model.predict_logits(train, indices), scorer.holdout_logits)
        return MarginSignals.from_logits(logits, *labels)

    def measure_against(controls: list[ClassifierScorer]) -> Measurement:
        attack = MembershipAttack(*labels, list(map(compute_signals, controls)))
        return attack.attack_model(compute_signals(context.unlearned)).to_measurement()

    return _evaluate_previous_records(context, CheckKind.PREVIOUS_RECORDS, "AUC", measure_against)


def _check_previous_classes(context: ClassifierAuditContext, indices: RecordIndices) -> CheckOutcomes:
    train = context.request.train

    @cache
    def compute_hits(scorer: ClassifierScorer) -> Floats:
        return np.asarray(scorer.model.predict_logits(train, indices).argmax(1).numpy() == train.labels[indices], float)

    def measure_against(controls: list[ClassifierScorer]) -> Measurement:
        return measure_recall(compute_hits(context.unlearned), list(map(compute_hits, controls)))

    return _evaluate_previous_records(context, CheckKind.PREVIOUS_CLASSES, "recall", measure_against)


def check_previous_requests(context: ClassifierAuditContext) -> CheckOutcomes:
    request, outcomes = context.request, CheckOutcomes()
    labels = request.train.labels
    if not request.split.history.chain:
        return outcomes
    indices = request.split.previous_forget_indices
    indices = indices[:: max(1, math.ceil(len(indices) / MAX_RECORDS))]
    has_retained_class = np.isin(labels[indices], labels[request.retain_indices])
    reason = None
    if context.is_forward_only:
        reason = FORWARD_ONLY_REASON
    elif len(indices) == 0:
        reason = PREVIOUS_ROWS_MISSING_REASON
    elif not (context.reference_models or context.original):
        reason = "It requires the original model, or `fit`."
    elif has_retained_class.any() and request.holdout is None:
        reason = NO_HOLDOUT_REASON
    if reason:
        return CheckOutcomes(informational=[create_skipped_outcome(CheckKind.PREVIOUS_RECORDS, "AUC", reason)])
    if has_retained_class.any():
        outcomes += _check_previous_records(context, indices[has_retained_class])
    if not has_retained_class.all():
        outcomes += _check_previous_classes(context, indices[~has_retained_class])
    return outcomes
