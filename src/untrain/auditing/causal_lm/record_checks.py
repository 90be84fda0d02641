"""The record-by-record audit of a language model: its remaining signal, and the report of relearning."""

from dataclasses import dataclass, replace

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.record_signals import (
    MODEL_ATTACK,
    PARTIAL_RELEARNING_ATTACK,
    SharedPhrases,
    SignalCalibrator,
    TokenAssociations,
)
from untrain.auditing.decision import (
    EXACT_REMEDY,
    NO_HOLDOUT_REASON,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    create_skipped_outcome,
)
from untrain.auditing.record_outcomes import FRACTION_PER_TOLERANCE, evaluate_remaining_signal, skip_remaining_signal
from untrain.errors import format_count
from untrain.results import UNDEFINED, Estimate
from untrain.results.audit import CheckKind, CheckResult, CheckStatus
from untrain.results.records import RecordOutcome
from untrain.stats.differences import estimate_mean
from untrain.stats.remaining_signal import MAX_REMAINING_FRACTION, MIN_LEAK_FRACTION, SetFraction, assess_records
from untrain.tasks.causal_lm.limitations import describe_required_holdout
from untrain.tasks.causal_lm.scorer import CausalLMScorer

KEPT_FRACTION = 0.75  # a record that keeps this much of its signal can account for the phrases that others share
COLLAPSE_REASON = "Fine-tuning on half of the forget set collapsed the model at every learning rate."
NO_PROMPTS_REASON = "The fine-tuning trained on the prompts, and too few holdout rows have a prompt to test them."
ASSOCIATION_REASON = (
    "Retained rows with similar prompts have the tokens that stand out, and the proxy model may not have learned them."
)


def _evaluate_signals(
    calibrator: SignalCalibrator, validity: ControlValidity, no_leak_reason: str | None = None
) -> CheckOutcomes:
    context = calibrator.context
    return evaluate_remaining_signal(
        calibrator.before,
        calibrator.attacks,
        context.split.forget_indices,
        context.tolerance,
        validity=validity,
        no_leak_reason=no_leak_reason,
    )


def _get_status(outcomes: CheckOutcomes) -> CheckStatus:
    return outcomes.decisive[0].check.status


def _explain_leak(calibrator: SignalCalibrator, outcomes: CheckOutcomes, validity: ControlValidity) -> str | None:
    """Return why a model that never saw the forget set could show the leak in `outcomes`, or None if it could not."""
    has_exposed_record = any(finding.outcome is RecordOutcome.EXPOSED for finding in outcomes.record_findings)
    if validity.no_pass_reason and not has_exposed_record:  # a biased calibration can shift the whole set
        return validity.no_pass_reason
    context = calibrator.context
    if context.reference_models:
        return None
    calibrator = replace(calibrator, token_filter=TokenAssociations(context.request.retain_set.flat_examples))
    return None if _evaluate_signals(calibrator, validity).decisive[0].is_significant else ASSOCIATION_REASON


def _list_exposed_rows(outcomes: CheckOutcomes) -> list[int]:
    return [row for row, finding in enumerate(outcomes.record_findings) if finding.outcome is RecordOutcome.EXPOSED]


def _attribute_shared_phrases(
    calibrator: SignalCalibrator, outcomes: CheckOutcomes, validity: ControlValidity
) -> CheckOutcomes:
    """Make `unsettled` the records that are exposed only by phrases of a kept record. The check stays a leak."""
    if (before := calibrator.before) is None:
        return outcomes
    exposed_rows, signals = _list_exposed_rows(outcomes), calibrator.attacks[MODEL_ATTACK].signals
    kept_rows = [row for row in exposed_rows if signals[row] >= KEPT_FRACTION * before.signals[row]]
    if not 0 < len(kept_rows) < len(exposed_rows):
        return outcomes
    phrases = SharedPhrases(calibrator.context.request.forget_set.select(kept_rows).flat_examples)
    filtered = _evaluate_signals(replace(calibrator, token_filter=phrases), validity)
    derived_rows = set(exposed_rows).difference(kept_rows, _list_exposed_rows(filtered))
    if not derived_rows or not set(kept_rows).issubset(_list_exposed_rows(filtered)):
        return outcomes
    (outcome,) = outcomes.decisive
    finding = (
        f"{filtered.decisive[0].check.finding} What stands out in {format_count(len(derived_rows), 'other record')} "
        "is text in common with these, such as a name."
    )
    findings = [
        replace(item, outcome=RecordOutcome.UNSETTLED) if row in derived_rows else item
        for row, item in enumerate(outcomes.record_findings)
    ]
    outcome = replace(outcome, check=replace(outcome.check, finding=finding))
    return replace(outcomes, decisive=[outcome], record_findings=findings)


@dataclass(frozen=True)
class _RelearningAssessment:
    """The effect of relearning on the other half of the forget set.

    Attributes:
        fraction: The remaining fraction after it, or None if no record has a trace.
        has_outlier: Whether a record stands out most under this attack.
        has_recovered: Whether it raises the fraction by more than the limit. Both fractions share the control's error,
            so their difference is more precise than either.
    """

    fraction: SetFraction | None
    has_outlier: bool
    has_recovered: bool


def _assess_relearning(calibrator: SignalCalibrator) -> _RelearningAssessment:
    max_fraction = min(MAX_REMAINING_FRACTION, FRACTION_PER_TOLERANCE * calibrator.context.tolerance)
    assessment = assess_records(calibrator.before, calibrator.attacks, max_fraction=max_fraction)
    fractions = {item.attack: item for item in assessment.fractions}
    has_outlier = bool((assessment.is_suspect & (np.array(assessment.attacks) == PARTIAL_RELEARNING_ATTACK)).any())
    if (fraction := fractions.get(PARTIAL_RELEARNING_ATTACK)) is None:
        return _RelearningAssessment(None, has_outlier, has_recovered=False)
    value, initial = (item.estimate.value or 0.0 for item in (fraction, fractions[MODEL_ATTACK]))
    return _RelearningAssessment(
        fraction, has_outlier, value > max(MIN_LEAK_FRACTION, initial + MAX_REMAINING_FRACTION)
    )


def _needs_relearned_control(calibrator: SignalCalibrator, outcomes: CheckOutcomes) -> bool:
    """Return whether the result may rest on what one half of the forget set teaches any model about the other."""
    if PARTIAL_RELEARNING_ATTACK not in calibrator.attacks:
        return False
    relearning = _assess_relearning(calibrator)
    is_unclear = relearning.fraction is not None and not relearning.fraction.is_clear
    return is_unclear or relearning.has_outlier or relearning.has_recovered or _get_status(outcomes) is CheckStatus.LEAK


def _report_partial_relearning(calibrator: SignalCalibrator, signal_status: CheckStatus) -> CheckOutcomes:
    """Report the answer probabilities of the attack, whose signals have decided `signal_status` with the others."""
    context, kind = calibrator.context, CheckKind.PARTIAL_RELEARNING
    if (relearned := context.partially_relearned_model) is None:
        return CheckOutcomes([create_skipped_outcome(kind, "probability", COLLAPSE_REASON, EXACT_REMEDY)])

    def estimate_probability(model: CausalLMScorer | None) -> Estimate:
        return estimate_mean(np.exp(model.compute_log_likelihoods(context.request.forget_set))) if model else UNDEFINED

    models = context.unlearned, relearned.audited, calibrator.relearned_control
    initial, after, control = map(estimate_probability, models)
    finding = (
        "Fine-tuning on half of the forget set moves the answer probability of the other half from "
        f"{initial.value:.2f} to {after.value:.2f}."
    )
    if calibrator.relearned_control:
        finding += f" The control model reaches {control.value:.2f}."
    relearning = _assess_relearning(calibrator)
    fraction = relearning.fraction
    status, p_value = CheckStatus.NO_POWER, None
    if fraction:
        finding += f" After calibration, {fraction.estimate.value:.0%} of the membership signal is back."
        status, p_value = CheckStatus.CLEAR if fraction.is_clear else CheckStatus.UNSETTLED, fraction.p_value
    if relearning.has_outlier or relearning.has_recovered or (fraction and fraction.is_significant):
        status = CheckStatus.LEAK if signal_status is CheckStatus.LEAK else CheckStatus.UNSETTLED
    before = estimate_probability(context.original)
    check = CheckResult(str(kind), status, finding, "probability", before, after, control, p_value=p_value)
    if relearning.has_recovered and signal_status is not CheckStatus.LEAK:
        return CheckOutcomes([CheckOutcome(check, EXACT_REMEDY)])
    outcome = CheckOutcome(check)
    is_decisive = status is signal_status and status in (CheckStatus.CLEAR, CheckStatus.LEAK)
    return CheckOutcomes([outcome]) if is_decisive else CheckOutcomes(informational=[outcome])


def check_remaining_signal(context: CausalLMAuditContext) -> CheckOutcomes:
    """Decide each record by the fraction of its calibrated signal that remains under any attack."""
    request = context.request
    if not context.workload.can_calibrate:
        reason = f"The holdout set has {format_count(len(request.holdout_set), 'row')}, too few to calibrate on."
        remedy = describe_required_holdout(request)
        return skip_remaining_signal(reason if request.holdout_set else NO_HOLDOUT_REASON, remedy)
    calibrator = SignalCalibrator(context, context.holdout_sample, relearns_control=not context.is_reduced)
    validity = context.holdout_validity or context.weak_control_validity or ControlValidity()
    if calibrator.lacks_holdout_prompts and validity == ControlValidity():
        validity = ControlValidity(no_pass_reason=NO_PROMPTS_REASON, remedy=describe_required_holdout(request))
    outcomes = _evaluate_signals(calibrator, validity)
    if not calibrator.relearns_control and _needs_relearned_control(calibrator, outcomes):
        calibrator = replace(calibrator, relearns_control=True)
        outcomes = _evaluate_signals(calibrator, validity)
    row_count = context.workload.escalated_holdout_row_count
    if _get_status(outcomes) in (CheckStatus.UNSETTLED, CheckStatus.NO_POWER) and row_count > len(calibrator.holdout):
        calibrator = replace(calibrator, holdout=request.holdout_set.take_first(row_count))
        outcomes = _evaluate_signals(calibrator, validity)
    if _get_status(outcomes) is CheckStatus.LEAK and (cause := _explain_leak(calibrator, outcomes, validity)):
        outcomes = _evaluate_signals(calibrator, validity, cause)
    outcomes = _attribute_shared_phrases(calibrator, outcomes, validity)
    if context.workload.has_partial_relearning:
        outcomes += _report_partial_relearning(calibrator, _get_status(outcomes))
    return outcomes
