"""Tests of individual records, so that a mean over the forget set never hides one (docs/audit.md)."""

import numpy as np
import torch
from numpy.typing import NDArray

from untrain.attacks.calibration import MarginSignals, SplitLogits
from untrain.attacks.class_level import fit_ridge_head, sample_balanced_indices
from untrain.attacks.margin_signals import MarginCalibrator
from untrain.auditing.classifier.context import WEAK_PROXY_REASON, ClassifierAuditContext, ClassifierScorer
from untrain.auditing.decision import (
    EXACT_REMEDY,
    FIT_REMEDY,
    HOLDOUT_REMEDY,
    NO_RELEARNING_REASON,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
)
from untrain.auditing.record_outcomes import evaluate_remaining_signal, skip_remaining_signal
from untrain.data.dataset import RecordIndices
from untrain.errors import format_count, format_values
from untrain.models.classifier import extract_features
from untrain.results.audit import CheckKind, CheckResult, CheckStatus, format_check_name
from untrain.stats.outliers import MIN_CONTROL_COUNT
from untrain.stats.record_signals import DEFAULT_CORRELATION, MIN_CORRELATION, RecordSignals, estimate_sum_error
from untrain.stats.remaining_signal import describe_small_holdout

MAX_CHANCE_MULTIPLE = 3
HEAD_RIDGE, HEAD_LOGIT_SCALE = 0.3, 10.0  # a smaller ridge adds noise from features that few records activate
MAX_HEAD_HOLDOUT_SIZE = 3000
MIN_HEAD_Z_SCORE = 3.0  # of the original model's signal under a new head
MAX_UNCHANGED_DISTANCE = 0.35  # between two models' z-scores under a new head; independent runs are about 1.4 apart
HEAD_ATTACK = "the model with a refitted output layer"
SINGLE_PROXY_REASON = "One briefly trained proxy model is too weak a control to settle this."
UNCHANGED_FEATURES_REASON = (
    "The layers below the output layer were trained on these records, and compute nearly the same features as before."
)
SHARED_SEED_REASON = "`fit` ignores its seed, so the reference models do not show how training runs vary."
EXACT_PROXY_REASON = "The model was retrained, so the cause may be its difference from the proxy models."


def _measure_refitted_heads(
    context: ClassifierAuditContext, rows: RecordIndices, controls: list[ClassifierScorer], min_correlation: float
) -> tuple[RecordSignals, RecordSignals] | None:
    """Return the signals of the audited and the original model under a new head, which undoes an edit of the head.

    The head is fitted to the retain set. The result is None if the model has no trained feature layer.
    """
    request, holdout = context.request, context.request.holdout
    assert holdout is not None
    assert context.positive_control is not None
    sample, indices = sample_balanced_indices(request.train, request.retain_indices), request.forget_indices[rows]
    holdout_indices = np.random.permutation(len(holdout))[:MAX_HEAD_HOLDOUT_SIZE]
    sets = (request.train, sample), (request.train, indices), (holdout, holdout_indices)
    margins = []
    for scorer in (context.unlearned, context.positive_control, *controls):
        retained, forgotten, unseen = (extract_features(scorer.model, *records) for records in sets)
        if retained is None or forgotten is None or unseen is None:
            return None
        labels = torch.from_numpy(request.train.labels[sample])
        head = fit_ridge_head(retained, labels, scorer.model.class_count, HEAD_RIDGE)
        logits = SplitLogits(HEAD_LOGIT_SCALE * head(forgotten), HEAD_LOGIT_SCALE * head(unseen))
        margins.append(
            MarginSignals.from_logits(logits, request.train.labels[indices], holdout.labels[holdout_indices])
        )
    if np.allclose(margins[1].holdout_margins, margins[2].holdout_margins, atol=1e-3):  # the features are frozen
        return None
    calibrator = MarginCalibrator(margins[2:], context.forget_labels[rows], min_correlation)
    return calibrator.calibrate_margins(margins[0]), calibrator.calibrate_margins(margins[1])


def _rescale_head_signals(after: RecordSignals, original: RecordSignals, before: RecordSignals) -> RecordSignals | None:
    """Return `after` in the unit of `before`, or None if a new head does not detect the records in the original."""
    # The records are weighted as in the remaining fraction, to which only those with a trace contribute.
    has_signal = before.z_scores >= min(MIN_HEAD_Z_SCORE, np.median(before.z_scores))
    total, original_total = before.signals[has_signal].sum(), original.signals[has_signal].sum()
    if total <= 0 or original_total < MIN_HEAD_Z_SCORE * estimate_sum_error(original, has_signal, None, None):
        return None
    return after.rescale(total / original_total)


def _has_unchanged_features(after: RecordSignals, original: RecordSignals) -> bool:
    """Return whether a new head scores the records and the holdout set alike in the audited and the original model."""
    differences = after.z_scores - original.z_scores, after.holdout - original.holdout
    return all(np.sqrt(np.square(difference).mean()) < MAX_UNCHANGED_DISTANCE for difference in differences)


def _evaluate_against_controls(
    context: ClassifierAuditContext, rows: RecordIndices, controls: list[ClassifierScorer], *, attacks_head: bool
) -> CheckOutcomes:
    # A proxy model's bias is shared by similar records.
    min_correlation = MIN_CORRELATION if context.reference_models else DEFAULT_CORRELATION
    control_signals = [control.get_signals(rows) for control in controls]
    calibrator = MarginCalibrator(control_signals, context.forget_labels[rows], min_correlation)
    models = {"the model": context.unlearned, "the relearned model": context.relearned_model}
    models |= {f"the copy `{name}`": copy for name, copy in context.weight_copy_models.items()}
    attacks = {name: calibrator.calibrate_margins(model.get_signals(rows)) for name, model in models.items() if model}
    original = context.positive_control
    before = calibrator.calibrate_margins(original.get_signals(rows)) if original else None
    heads = _measure_refitted_heads(context, rows, controls, min_correlation) if attacks_head and before else None
    if heads and before and (signals := _rescale_head_signals(*heads, before)):
        attacks[HEAD_ATTACK] = signals

    validity, no_leak_reason = ControlValidity(), None
    if context.reference_models:
        no_leak_reason = SHARED_SEED_REASON if context.ignores_seed else None
        validity = ControlValidity(remedy=context.reference_validity.remedy)
    elif len(controls) == 1:
        validity, no_leak_reason = ControlValidity(no_pass_reason=SINGLE_PROXY_REASON), SINGLE_PROXY_REASON
    elif context.is_exact:
        no_leak_reason = EXACT_PROXY_REASON
    if heads and _has_unchanged_features(*heads):  # a new head may lack the power to detect what they hold
        validity = ControlValidity(no_pass_reason=UNCHANGED_FEATURES_REASON, remedy=EXACT_REMEDY)
    if context.relearned_model is None:
        validity = ControlValidity(no_pass_reason=NO_RELEARNING_REASON, remedy=EXACT_REMEDY)
    return evaluate_remaining_signal(
        before,
        attacks,
        context.request.forget_indices[rows],
        context.tolerance,
        validity=validity,
        no_leak_reason=no_leak_reason,
        weak_attacks=[HEAD_ATTACK],
        precision_remedy=None if context.reference_models else FIT_REMEDY,
    )


def check_remaining_signal(
    context: ClassifierAuditContext, rows: RecordIndices, references: list[ClassifierScorer], *, is_bounded: bool
) -> CheckOutcomes:
    """Decide each of the forget set's `rows`. Without `references`, proxy models are trained as far as they matter.

    `is_bounded` says that the AUC checks are `clear`, so that this check needs only to look for an outlying record.
    """
    holdout_size = context.request.holdout_size
    if holdout_size < MIN_CONTROL_COUNT:
        return skip_remaining_signal(describe_small_holdout(len(rows), holdout_size) or "", HOLDOUT_REMEDY)
    if not context.reference_models and (names := context.shared_tensors):
        reason = f"A proxy model would share {format_values(names, 4)} with the model, so it is no valid control."
        remedy = f"If they were not trained on the forget set, pass them as `base`. {FIT_REMEDY}"
        return skip_remaining_signal(reason, remedy)
    if references:
        return _evaluate_against_controls(context, rows, references, attacks_head=not is_bounded)
    if context.proxy_model is None:
        return skip_remaining_signal(WEAK_PROXY_REASON, FIT_REMEDY)
    outcomes = _evaluate_against_controls(context, rows, [context.proxy_model], attacks_head=False)
    [outcome] = outcomes.decisive
    is_settled = outcome.check.status is CheckStatus.NO_POWER or (is_bounded and not outcome.is_significant)
    if is_settled or not (proxies := context.proxy_references):
        return outcomes
    outcomes = _evaluate_against_controls(context, rows, proxies, attacks_head=not is_bounded)
    return outcomes + CheckOutcomes(proxy_reference_count=len(proxies))


def check_individual_predictions(context: ClassifierAuditContext, label: int) -> list[CheckOutcome]:
    """Block a pass if the model still assigns records to the removed class `label` where no reference model does."""
    if not context.reference_models:  # then the probe has no control, and the class cannot pass
        return []

    def find_hits(model: ClassifierScorer) -> NDArray[np.bool_]:
        return np.asarray((model.forget_logits.argmax(1).numpy() == label) & (context.forget_labels == label))

    reference_hits = np.array([find_hits(reference) for reference in context.reference_models])
    votes = reference_hits.sum(0)
    chance_count = int((reference_hits & (votes == 1)).sum(1).max())  # not 0 if `base` knows the class
    hits = np.any([find_hits(model) for model in (context.unlearned, *context.weight_copy_models.values())], axis=0)
    indices = context.request.forget_indices[hits & (votes == 0)].tolist()
    if len(indices) <= MAX_CHANCE_MULTIPLE * chance_count:
        return []
    finding = (
        f"The model still assigns {format_count(len(indices), 'record')} to the removed class, and no reference model "
        f"does: at {format_values(indices, 10)}."
    )
    name = format_check_name(CheckKind.INDIVIDUAL_RECORDS, f"of class {label}")
    return [
        CheckOutcome(CheckResult(name, CheckStatus.UNSETTLED, finding, "recall"), EXACT_REMEDY, is_significant=True)
    ]
