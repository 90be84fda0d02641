"""The decision rules: from measurements to each check's status, and from those to the verdict (docs/audit.md)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Enum

from untrain.attacks.membership import Measurement
from untrain.errors import format_count
from untrain.results import UNDEFINED, Estimate
from untrain.results.audit import AttackResult, CheckKind, CheckResult, CheckStatus, InversionImage, Measure, Verdict
from untrain.results.records import FactResult, FactStatus, RecordOutcome, RecordResult
from untrain.results.unlearning import ResidualArtifact

SIGNIFICANCE_LEVEL = 0.01 / 4  # two tests in each of two checks
ADDITIONAL_ATTACKS_LEVEL = 0.01  # for all additional attacks together
MAX_ERROR_INFLATION = 1.5  # relative to independent records; above it, more reference models help
CONFIDENT_PROBABILITY = 0.5  # from it on, most samples state a fact

EXACT_REMEDY = 'Retrain without the forget set, which is exact: method="retrain" or --method retrain.'
FIT_REMEDY = "Pass `fit`, your training function, so that reference models can serve as a valid control."
HOLDOUT_REMEDY = "Pass a holdout set: records from the same source, of all classes, that the model was not trained on."
MORE_REFERENCES_REMEDY = "Train more reference models, with Options(references=12) or --references 12."
CLEAN_FIT_REMEDY = "Make sure that `fit` starts from untrained weights, and reads only its dataset."
CLEAN_BASE_REMEDY = "Pass as `base` or --base a pretrained or untrained model that never saw the training data."
CLEAN_INPUTS_REMEDY = "Make sure that `base` never saw the forget set, and that no retained record repeats its content."
BEFORE_REMEDY = "Pass the original model as `before`, to show that the checks can detect the forget set."
COPIES_REMEDY = "Forget the copies too, with Options(take_copies=True) or --take-copies."
NO_HOLDOUT_REASON = "There is no holdout set to compare the records with."
NO_RELEARNING_REASON = "Fine-tuning on the retain set collapsed the model at every learning rate."
PREVIOUS_ROWS_MISSING_REASON = "Their rows are no longer in the training data."
FORWARD_ONLY_REASON = (
    'An exact result gets forward passes only. To run this, pass Options(audit="full") or --audit full.'
)
NO_CONTROL_MODEL_REASON = "An exact result gets no control model, so a gap may be a difference between the two sets."
TOO_FEW_RECORDS_REASON = "With so few records and controls, no score could show a leak or pass."


class ExactTraining(Enum):
    """What trained a model without the forget set. The value is the reason for the verdict `exact`."""

    BUILT_IN = "Every tensor was trained on the retain set alone, freshly initialized, or taken from `base`."
    FIT = "These weights come from your own training, run again without the forget set."
    SHARDS = "The shards that held the forget set were trained again without it, and the others never saw it."

    @property
    def leak_remedy(self) -> str:
        return CLEAN_INPUTS_REMEDY if self is ExactTraining.BUILT_IN else CLEAN_FIT_REMEDY


@dataclass(frozen=True)
class ControlValidity:
    """What a control can support. The default is a valid control, which supports both `leak` and `clear`."""

    invalid_reason: str | None = None  # it supports neither
    no_pass_reason: str | None = None  # it supports only `leak`
    bias_interval: tuple[float, float] | None = None  # a gap within it may be the control's bias, and is no leak
    remedy: str = FIT_REMEDY
    shifts: tuple[Measurement, ...] = ()  # alternative null values, under which the status must hold too


@dataclass(frozen=True)
class CheckOutcome:
    check: CheckResult
    remedy: str | None = None
    is_significant: bool = False  # also if the control's bias may explain the gap
    blocks_exact: bool = False  # unless its status is `clear`, it rules out `exact` as well as `no-leak-found`
    is_underpowered: bool = False  # it found nothing, and lacks the sample size or the power to be `clear`

    def mark_uncontrolled(self, reason: str) -> "CheckOutcome":
        """Return the scores alone, as `unsettled`, since there is no control to compare them with."""
        check = self.check
        result = CheckResult(check.name, CheckStatus.UNSETTLED, reason, check.measure, check.before, check.after)
        return CheckOutcome(result, FIT_REMEDY)


@dataclass(frozen=True)
class RecordFinding:
    """A check's outcome for the record at `position` in the training data, before the verdict is known."""

    position: int
    outcome: RecordOutcome
    remaining: Estimate = UNDEFINED


@dataclass(frozen=True)
class CheckOutcomes:
    """What `AuditCheck.run` returns. A custom check gets it from its `CheckContext`, and `+` combines two.

    Attributes:
        decisive: The outcomes that the verdict depends on. They become `audit.checks`.
        informational: The outcomes that are only reported. They become `audit.further`.
        residual_artifacts: Entries for `still_held_by`.
        attacks: Entries for `audit.attacks`.
        records: Entries for `audit.records`.
        record_findings: The outcomes of those records, before they are reconciled with the facts and the verdict.
        vetoed_positions: The indices in the training data of the records that a veto names.
        facts: Entries for `audit.facts`.
        pictures: Entries for `audit.pictures`.
        is_reference_contaminated: Whether `fit` appears to have used the forget set.
        proxy_reference_count: The number of proxy models that replaced reference models.
    """

    decisive: list[CheckOutcome] = field(default_factory=list)
    informational: list[CheckOutcome] = field(default_factory=list)
    residual_artifacts: list[ResidualArtifact] = field(default_factory=list)
    attacks: list[AttackResult] = field(default_factory=list)
    records: list[RecordResult] = field(default_factory=list)
    record_findings: list[RecordFinding] = field(default_factory=list)
    vetoed_positions: list[int] = field(default_factory=list)
    facts: list[FactResult] = field(default_factory=list)
    pictures: list[InversionImage] = field(default_factory=list)
    is_reference_contaminated: bool = False
    proxy_reference_count: int = 0

    def __add__(self, other: "CheckOutcomes") -> "CheckOutcomes":
        sums = {entry.name: getattr(self, entry.name) + getattr(other, entry.name) for entry in fields(self)}
        return replace(CheckOutcomes(**sums), is_reference_contaminated=bool(sums["is_reference_contaminated"]))


def create_skipped_outcome(name: str, measure: Measure, reason: str, remedy: str | None = None) -> CheckOutcome:
    return CheckOutcome(CheckResult(str(name), CheckStatus.NOT_RUN, reason, measure), remedy)


def create_veto(name: str, finding: str, remedy: str, status: CheckStatus = CheckStatus.UNSETTLED) -> CheckOutcome:
    """Return an outcome that rules out both `exact` and `no-leak-found`, and that the verdict's reason quotes."""
    check = CheckResult(str(name), status, finding, "likeness")
    return CheckOutcome(check, remedy, is_significant=True, blocks_exact=True)


def create_trained_holdout_veto(evidence: str) -> CheckOutcome:
    """Return the veto of a model that was trained on the holdout set, among whose records no member stands out."""
    finding = f"{evidence} It may have been trained on the holdout set, which is then no valid control."
    return create_veto(CheckKind.HOLDOUT_OVERLAP, finding, "Pass a holdout set that the unlearning did not train on.")


def create_measured_check(
    name: str, status: CheckStatus, finding: str, measure: Measure, before: Measurement | None, after: Measurement
) -> CheckResult:
    return CheckResult(
        name=str(name),
        status=status,
        finding=finding,
        measure=measure,
        before=before.score if before else UNDEFINED,
        after=after.score,
        control=after.control,
        gap=after.gap.to_estimate(),
        bound=after.gap.magnitude_bound,
        p_value=after.test_gap.p_value,
    )


def _shift_measurement(measured: Measurement, shift: Measurement) -> Measurement:
    flagged_gap = measured.flagged_gap and shift.flagged_gap and measured.flagged_gap.subtract_shift(shift.flagged_gap)
    gap, test_gap = measured.gap.subtract_shift(shift.gap), measured.test_gap.subtract_shift(shift.test_gap)
    return replace(measured, gap=gap, test_gap=test_gap, flagged_gap=flagged_gap)


def _detect_leak(before: Measurement | None, after: Measurement, tolerance: float, level: float) -> str | None:
    """Return how the attack still distinguishes the forget set from the control, or None if it does not."""
    gap, flagged_gap = after.gap.value, after.flagged_gap
    is_large = after.gap.magnitude > tolerance or (gap > 0 and (before is None or gap > before.gap.value / 2))
    if after.test_gap.p_value < level and is_large:
        if gap > 0:
            return f"The forget set scores {gap:.2f} above the control: the model still knows these records."
        return f"The forget set scores {-gap:.2f} below the control: forgetting too hard has made it detectable."
    if flagged_gap and flagged_gap.p_value < level and flagged_gap.value > tolerance:
        return f"The attack flags {flagged_gap.value:.0%} more of the forget set than its false positive rate explains."
    return None


def _get_inconclusive_reason(
    before: Measurement | None, after: Measurement, tolerance: float
) -> tuple[CheckStatus, str, str] | None:
    """Return the status, the reason and the remedy if the check cannot be `clear`, or else None."""
    if before is None:
        reason = "Without the original model, nothing shows that this check can detect the forget set."
        return CheckStatus.NO_POWER, reason, BEFORE_REMEDY
    if before.gap.lower_bound <= 0:
        reason = "This check did not detect the forget set in the original model either, so it has no power."
        is_inflated = before.gap.error_inflation > MAX_ERROR_INFLATION
        return CheckStatus.NO_POWER, reason, MORE_REFERENCES_REMEDY if is_inflated else EXACT_REMEDY
    gap, flagged_gap = after.gap, after.flagged_gap
    if after.bound >= tolerance:
        reason = f"A gap as large as {after.bound:.2f} cannot be ruled out, and the tolerance is {tolerance:g}."
        if gap.error_inflation > MAX_ERROR_INFLATION:
            reason += " The records' scores vary together between training runs."
            return CheckStatus.UNSETTLED, reason, MORE_REFERENCES_REMEDY
        # The half-width shrinks with sqrt(n), and a pass is likely once it is half of the tolerance.
        required_count = math.ceil(gap.n * (2 * (gap.magnitude_bound - gap.magnitude) / tolerance) ** 2)
        if required_count > 2 * gap.n:
            reason += f" This check needs about {max(100, required_count):,} records, and has {gap.n:,}."
    elif gap.magnitude_bound >= before.gap.lower_bound or gap.magnitude > before.gap.value / 2:
        reason = f"The gap may be {gap.magnitude_bound:.2f}, not clearly below the original {before.gap.value:.2f}."
    elif flagged_gap and flagged_gap.lower_bound > 0 and flagged_gap.value > tolerance / 2:
        reason = (
            f"The mean is within the tolerance, but {flagged_gap.value:.0%} more records are flagged than by chance."
        )
    else:
        return None
    return CheckStatus.UNSETTLED, reason, EXACT_REMEDY


def _is_underpowered(status: CheckStatus, after: Measurement, tolerance: float, level: float) -> bool:
    """Return whether a check that is not `clear` found no significant gap, and could hardly have passed."""
    flagged_gap = after.flagged_gap
    if after.test_gap.p_value < level or (flagged_gap and flagged_gap.p_value < level and flagged_gap.value > 0):
        return False
    # A pass is likely only once the half-width of the interval is below half of the tolerance.
    return status is CheckStatus.NO_POWER or after.gap.magnitude_bound - after.gap.magnitude > tolerance / 2


def evaluate_check(
    name: str,
    measure: Measure,
    before: Measurement | None,
    after: Measurement,
    tolerance: float,
    assess_control: Callable[[], ControlValidity] = ControlValidity,
    level: float = SIGNIFICANCE_LEVEL,
) -> CheckOutcome:
    """Assign a status. `assess_control` may train a proxy model, so it is called only if it can change the status."""
    leak, inconclusive = (
        _detect_leak(before, after, tolerance, level),
        _get_inconclusive_reason(before, after, tolerance),
    )

    def create_outcome(status: CheckStatus, finding: str, remedy: str | None = None) -> CheckOutcome:
        return CheckOutcome(create_measured_check(name, status, finding, measure, before, after), remedy, bool(leak))

    if inconclusive and not leak:
        is_underpowered = _is_underpowered(inconclusive[0], after, tolerance, level)
        return replace(create_outcome(*inconclusive), is_underpowered=is_underpowered)
    validity = assess_control()
    if validity.invalid_reason:
        return create_outcome(CheckStatus.UNSETTLED, validity.invalid_reason, validity.remedy)
    if leak and validity.bias_interval and validity.bias_interval[0] <= after.gap.value <= validity.bias_interval[1]:
        reason = f"The gap is {after.gap.value:+.2f}, which the bias of this control could explain."
        return create_outcome(CheckStatus.UNSETTLED, reason, validity.remedy)
    shifts = validity.shifts
    pairs = [(before and _shift_measurement(before, shift), _shift_measurement(after, shift)) for shift in shifts]
    shifted_leaks = [_detect_leak(*pair, tolerance, level) for pair in pairs]
    if leak and all(shifted_leaks):
        return create_outcome(CheckStatus.LEAK, leak, EXACT_REMEDY)
    if leak or any(shifted_leaks) or any(_get_inconclusive_reason(*pair, tolerance) for pair in pairs):
        reason = "The status depends on a small distribution shift between the forget set and the holdout set."
        return create_outcome(CheckStatus.UNSETTLED, reason, FIT_REMEDY)
    if validity.no_pass_reason:
        return create_outcome(CheckStatus.UNSETTLED, validity.no_pass_reason, validity.remedy)
    bound = after.gap.magnitude_bound + 0.0005  # rounded up
    finding = f"It detected the forget set in the original model, and now bounds the gap to the control at {bound:.3f}."
    return create_outcome(CheckStatus.CLEAR, finding)


def _quote_findings(*outcomes: CheckOutcome) -> str:
    return " ".join(f"{outcome.check.title}: {outcome.check.finding}" for outcome in outcomes)


def _find_remaining_signal(outcomes: CheckOutcomes) -> CheckOutcome | None:
    return next((item for item in outcomes.decisive if item.check.kind is CheckKind.REMAINING_SIGNAL), None)


def select_decisive_checks(outcomes: CheckOutcomes) -> CheckOutcomes:
    """Return `outcomes` with the underpowered checks that do not decide the verdict made informational.

    A request of any size can pass in two ways: by the remaining signal, or by the AUC and excess checks. The remaining
    signal decides, unless it is underpowered and none of the others is. A significant check always stays decisive.
    """
    signal = _find_remaining_signal(outcomes)
    if signal is None:
        return outcomes
    others = [item for item in outcomes.decisive if item is not signal and item.check.status is not CheckStatus.LEAK]
    # The remaining signal replaces neither a custom check, which has no kind, nor the recall of a removed class.
    demoted = [item for item in others if item.is_underpowered and item.check.kind and item.check.measure != "recall"]
    has_auc_pass = any(item.check.measure == "AUC" and item.check.status is CheckStatus.CLEAR for item in others)
    findings = outcomes.record_findings
    if signal.is_underpowered and has_auc_pass and not demoted:
        demoted = [signal]
        if all(finding.outcome is RecordOutcome.NO_TRACE for finding in findings):
            findings = []  # the AUC checks detected the records as a set, so they share its outcome
    decisive = [item for item in outcomes.decisive if not any(item is other for other in demoted)]
    return replace(
        outcomes, decisive=decisive, informational=[*demoted, *outcomes.informational], record_findings=findings
    )


def decide_verdict(
    outcomes: CheckOutcomes, *, training: ExactTraining | None, duplicated_count: int, collapse_reason: str | None
) -> tuple[Verdict, str, list[str]]:
    """Return the verdict, its reason and the next steps.

    `training` is None for an approximate result. `duplicated_count` records have copies in the retain set.
    """
    assert outcomes.decisive, "a verdict requires a check"
    unclear = [outcome for outcome in outcomes.decisive if outcome.check.status is not CheckStatus.CLEAR]
    leak = next((outcome for outcome in unclear if outcome.check.status is CheckStatus.LEAK), None)
    vetoes = [outcome for outcome in unclear if outcome.blocks_exact]
    veto_remedies = list(dict.fromkeys(veto.remedy for veto in vetoes if veto.remedy))
    if leak:
        remedy = CLEAN_FIT_REMEDY if outcomes.is_reference_contaminated else EXACT_REMEDY
        remedy = training.leak_remedy if training else remedy
        remedies = [*veto_remedies, COPIES_REMEDY if duplicated_count else remedy]
        reason = _quote_findings(leak, *(veto for veto in vetoes if veto is not leak))
        return Verdict.LEAKS, reason, list(dict.fromkeys(remedies))
    if generated_count := sum(fact.status is FactStatus.GENERATED for fact in outcomes.facts):
        reason = f"The model still generates {format_count(generated_count, 'fact')} of the forget set."
        remedy = training.leak_remedy if training else EXACT_REMEDY
        return Verdict.LEAKS, reason, [*veto_remedies, COPIES_REMEDY if duplicated_count else remedy]
    if duplicated_count:
        reason = f"The retain set has copies of {format_count(duplicated_count, 'record')} of the forget set."
        return Verdict.INCONCLUSIVE, f"{reason} {_quote_findings(*vetoes)}".strip(), [COPIES_REMEDY, *veto_remedies]
    if vetoes:
        return Verdict.INCONCLUSIVE, _quote_findings(*vetoes), veto_remedies
    if outcomes.is_reference_contaminated:
        reason = "A model from `fit` resembles the original and still knows the forget set, so it may have seen it."
        return Verdict.INCONCLUSIVE, reason, [CLEAN_FIT_REMEDY]
    if training:
        return Verdict.EXACT, training.value, []
    if collapse_reason:
        return Verdict.INCONCLUSIVE, f"{collapse_reason} A collapsed model can hide what it knows.", [EXACT_REMEDY]
    if unclear:
        # A significant gap is the most informative, and a check without power the least.
        quoted = min(unclear, key=lambda item: (not item.is_significant, item.check.status != CheckStatus.UNSETTLED))
        remedies = [outcome.remedy for outcome in unclear if outcome.remedy]
        return Verdict.INCONCLUSIVE, _quote_findings(quoted), list(dict.fromkeys([*remedies, EXACT_REMEDY]))
    if unsettled_count := sum(fact.status is FactStatus.UNSETTLED for fact in outcomes.facts):
        reason = f"The model may still generate {format_count(unsettled_count, 'fact')} of the forget set."
        return Verdict.INCONCLUSIVE, reason, [EXACT_REMEDY]
    reason = "Every decisive check detected the forget set in the original, and now bounds the gap below the tolerance."
    if signal := _find_remaining_signal(outcomes):
        reason = f"The original model exposed the forget set, and no attack detects it now. {signal.check.finding}"
    guesses = [fact.after.value or 0.0 for fact in outcomes.facts if fact.status is FactStatus.GUESSABLE]
    if guessed_count := sum(probability >= CONFIDENT_PROBABILITY for probability in guesses):
        reason += f" The model still generates {format_count(guessed_count, 'fact')} that guessing could explain."
    return Verdict.NO_LEAK_FOUND, reason, []
