"""The check of the remaining signal, and the reconciliation of each record's outcome with the verdict."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from untrain.auditing.decision import (
    BEFORE_REMEDY,
    CONFIDENT_PROBABILITY,
    EXACT_REMEDY,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    RecordFinding,
    create_skipped_outcome,
)
from untrain.data.dataset import RecordIndices
from untrain.errors import format_count, format_values
from untrain.results import UNDEFINED
from untrain.results.audit import CheckKind, CheckResult, CheckStatus, Verdict
from untrain.results.records import FactResult, FactStatus, RecordOutcome, RecordResult
from untrain.stats.outliers import MIN_REMAINING_FRACTION
from untrain.stats.record_signals import Groups, RecordSignals
from untrain.stats.remaining_signal import (
    MAX_REMAINING_FRACTION,
    RecordAssessment,
    SetFraction,
    assess_records,
    describe_small_holdout,
)

FRACTION_PER_TOLERANCE = 2.5  # a tolerance below the default lowers the limit of the remaining fraction too
LEAKING_OUTCOMES = (RecordOutcome.EXPOSED, RecordOutcome.OVER_FORGOTTEN)
# These checks concern only the records that they name, so they leave the outcomes of the others valid.
PER_RECORD_KINDS = (CheckKind.SINGLE_ROWS, CheckKind.FACTS, CheckKind.UNMATCHED_RECORDS)
NO_TRACE_FINDING = (
    "The original model never knew these records measurably better than unseen ones, so no test can show their removal."
)
VALID_CONTROL = ControlValidity()


def skip_remaining_signal(reason: str, remedy: str) -> CheckOutcomes:
    """Return the check as `not-run`, which blocks a pass. Its records become `unsettled`."""
    return CheckOutcomes([create_skipped_outcome(CheckKind.REMAINING_SIGNAL, "fraction", reason, remedy)])


def _describe_fraction(fraction: SetFraction) -> str:
    estimate = fraction.estimate
    return (
        f"{estimate.value:.0%} of the membership signal remains in {fraction.attack} "
        f"(95% interval {estimate.low:.0%} to {estimate.high:.0%})"
    )


def _describe_records(assessment: RecordAssessment, positions: RecordIndices, rows: list[int], predicate: str) -> str:
    attack = assessment.attacks[rows[0]]
    return (
        f"{attack[:1].upper()}{attack[1:]} {predicate.format(records=format_count(len(rows), 'record'))}: "
        f"at {format_values(sorted(positions[rows].tolist()), 10)}."
    )


def _describe_leak(assessment: RecordAssessment, positions: RecordIndices) -> str | None:
    predicates = {
        RecordOutcome.EXPOSED: "still scores {records} far above equally difficult unseen ones",
        RecordOutcome.OVER_FORGOTTEN: "scores {records} far below equally difficult unseen ones, which is detectable",
    }
    sentences = [
        _describe_records(assessment, positions, rows, predicate)
        for outcome, predicate in predicates.items()
        if (rows := [row for row, actual in enumerate(assessment.outcomes) if actual is outcome])
    ]
    if not sentences and assessment.leak:
        is_negative = (assessment.leak.estimate.value or 0.0) < 0
        effect = "forgetting too hard has made the set detectable" if is_negative else "the set is still detectable"
        return f"{_describe_fraction(assessment.leak)}: {effect}."
    return " ".join(sentences) or None


def _evaluate_assessment(assessment: RecordAssessment, positions: RecordIndices, remedy: str) -> CheckOutcome:
    """Assign a status, assuming a valid control."""
    fractions, main = assessment.fractions, next(iter(assessment.fractions), None)

    def create_outcome(status: CheckStatus, finding: str, remedy: str | None, *, is_significant: bool) -> CheckOutcome:
        estimate, bound, p_value = (main.estimate, main.bound, main.p_value) if main else (UNDEFINED, None, None)
        name = str(CheckKind.REMAINING_SIGNAL)
        check = CheckResult(name, status, finding, "fraction", after=estimate, bound=bound, p_value=p_value)
        is_underpowered = not is_significant and status is not CheckStatus.CLEAR
        return CheckOutcome(check, remedy, is_significant, is_underpowered=is_underpowered)

    if finding := _describe_leak(assessment, positions):
        return create_outcome(CheckStatus.LEAK, finding, EXACT_REMEDY, is_significant=True)
    if rows := np.flatnonzero(assessment.is_suspect).tolist():
        predicate = "scores {records} outside the usual range of unseen ones, though chance could explain it"
        finding = _describe_records(assessment, positions, rows, predicate)
        return create_outcome(CheckStatus.UNSETTLED, finding, remedy, is_significant=True)
    if not assessment.has_original:
        finding = "Without the original model, there is no signal to compare the remaining one with."
        return create_outcome(CheckStatus.NO_POWER, finding, BEFORE_REMEDY, is_significant=False)
    if main is None:
        return create_outcome(CheckStatus.NO_POWER, NO_TRACE_FINDING, remedy, is_significant=False)
    if significant := next((fraction for fraction in fractions if fraction.is_significant), None):
        finding = f"{_describe_fraction(significant)}, which differs significantly from 0."
        return create_outcome(CheckStatus.UNSETTLED, finding, remedy, is_significant=assessment.is_set_suspect)
    if assessment.has_excess_doubt:
        rows = np.flatnonzero(assessment.is_doubtful).tolist()
        finding = _describe_records(assessment, positions, rows, "may keep most of the weak signal of {records}")
        return create_outcome(CheckStatus.UNSETTLED, finding, remedy, is_significant=False)
    if wide := next((fraction for fraction in fractions if not fraction.is_clear), None):
        finding = f"{_describe_fraction(wide)}, which is too imprecise to place it within {wide.limit:.0%} of 0."
        return create_outcome(CheckStatus.UNSETTLED, finding, remedy, is_significant=False)
    finding = f"No record stands out. {_describe_fraction(main)}, and its 95% bound is {main.bound:.0%}."
    if count := assessment.outcomes.count(RecordOutcome.NO_TRACE):
        finding += f" This does not cover {format_count(count, 'record')} without a trace in the original model."
    return create_outcome(CheckStatus.CLEAR, finding, None, is_significant=False)


def evaluate_remaining_signal(
    before: RecordSignals | None,
    attacks: Mapping[str, RecordSignals],
    positions: RecordIndices,
    tolerance: float,
    *,
    validity: ControlValidity = VALID_CONTROL,
    no_leak_reason: str | None = None,
    precision_remedy: str | None = None,
    weak_attacks: Collection[str] = (),
    groups: Groups | None = None,
    holdout_groups: Groups | None = None,
) -> CheckOutcomes:
    """Return the check "remaining signal" and a finding for each record. See `assess_records` for the arguments.

    Args:
        attacks: Each key is a noun phrase for the findings, such as "the model" or "the quantized model".
        positions: Each record's index in the training data.
        validity: `invalid_reason` makes every record `unsettled`, and `no_pass_reason` those that would be `removed`.
        no_leak_reason: Why the control's bias could explain a leak, which is then `unsettled`.
        precision_remedy: What would narrow the intervals, if the holdout set is large enough.
    """
    max_fraction = min(MAX_REMAINING_FRACTION, FRACTION_PER_TOLERANCE * tolerance)
    assessment = assess_records(
        before,
        attacks,
        groups=groups,
        holdout_groups=holdout_groups,
        max_fraction=max_fraction,
        weak_attacks=weak_attacks,
    )
    holdout_remedy = describe_small_holdout(len(positions), len(next(iter(attacks.values())).holdout))
    outcome = _evaluate_assessment(assessment, positions, holdout_remedy or precision_remedy or EXACT_REMEDY)
    reasons = {CheckStatus.CLEAR: validity.no_pass_reason, CheckStatus.LEAK: no_leak_reason}
    if reason := validity.invalid_reason or reasons.get(outcome.check.status):
        finding = f"{outcome.check.finding} {reason}" if outcome.is_significant else reason
        check = replace(outcome.check, status=CheckStatus.UNSETTLED, finding=finding)
        outcome = CheckOutcome(
            check, validity.remedy, outcome.is_significant, is_underpowered=not outcome.is_significant
        )
    unsupported = set(RecordOutcome) if validity.invalid_reason else set()
    if validity.no_pass_reason:
        unsupported.add(RecordOutcome.REMOVED)
    if no_leak_reason:
        unsupported.update(LEAKING_OUTCOMES)
    record_outcomes = [RecordOutcome.UNSETTLED if item in unsupported else item for item in assessment.outcomes]
    findings = zip(positions.tolist(), record_outcomes, assessment.remaining, strict=True)
    return CheckOutcomes([outcome], record_findings=[RecordFinding(*finding) for finding in findings])


def _combine_with_facts(outcome: RecordOutcome | None, facts: list[FactResult]) -> RecordOutcome | None:
    """Return a record's outcome, given that of its signal and its facts. None means that it follows the verdict."""
    statuses = {fact.status for fact in facts}
    if FactStatus.GENERATED in statuses:
        return RecordOutcome.EXPOSED
    if outcome in LEAKING_OUTCOMES:
        return outcome
    if FactStatus.UNSETTLED in statuses:
        return RecordOutcome.UNSETTLED
    # A rarer fact is no trace of a record, since the original model may have guessed it.
    probabilities = [fact.before.value or 0.0 for fact in facts if fact.status is FactStatus.REMOVED]
    if outcome is RecordOutcome.NO_TRACE and max(probabilities, default=0.0) >= CONFIDENT_PROBABILITY:
        return None
    if outcome is None and statuses and FactStatus.REMOVED not in statuses:
        return RecordOutcome.NO_TRACE
    return outcome


def assign_record_outcomes(outcomes: CheckOutcomes, verdict: Verdict, *, is_collapsed: bool) -> list[RecordResult]:
    """Return `outcomes.records`, each with an outcome that agrees with `verdict`."""
    findings = {finding.position: finding for finding in outcomes.record_findings}
    facts: dict[int, list[FactResult]] = defaultdict(list)
    for fact in outcomes.facts:
        facts[fact.position].append(fact)
    is_passed = verdict is Verdict.NO_LEAK_FOUND

    def assign_outcome(record: RecordResult) -> RecordResult:
        finding = findings.get(record.position)
        remaining = finding.remaining if finding else record.remaining
        outcome = _combine_with_facts(finding.outcome if finding else record.outcome, facts[record.position])
        if verdict is Verdict.EXACT:
            outcome = RecordOutcome.REMOVED
        elif record.position in outcomes.vetoed_positions and outcome not in LEAKING_OUTCOMES:
            outcome = RecordOutcome.UNSETTLED
        elif outcome is None:  # only checks of the whole set, such as those of a removed class, cover it
            outcome = RecordOutcome.REMOVED if is_passed else RecordOutcome.UNSETTLED
        elif is_passed and outcome is RecordOutcome.UNSETTLED and remaining.value is not None:
            # The AUC checks have bounded what the remaining fraction could not.
            outcome = RecordOutcome.REMOVED if remaining.value < MIN_REMAINING_FRACTION else outcome
        elif outcome is RecordOutcome.REMOVED and record.retained_copies:
            outcome = RecordOutcome.UNSETTLED
        return replace(record, outcome=outcome, remaining=remaining)

    records = [assign_outcome(record) for record in outcomes.records]
    if is_passed or verdict is Verdict.EXACT:
        return records
    # `removed` stands only if other records explain the verdict, and nothing casts doubt on the whole model.
    assigned = {record.outcome for record in records}
    explanations = {*LEAKING_OUTCOMES, RecordOutcome.UNSETTLED} if verdict is Verdict.INCONCLUSIVE else LEAKING_OUTCOMES
    has_veto = any(
        (item.blocks_exact or item.check.status is CheckStatus.NOT_RUN)
        and item.check.status is not CheckStatus.CLEAR
        and item.check.kind not in PER_RECORD_KINDS
        for item in outcomes.decisive
    )
    if assigned.intersection(explanations) and not (has_veto or is_collapsed or outcomes.is_reference_contaminated):
        return records
    unsupported = {RecordOutcome.REMOVED}
    if verdict is Verdict.LEAKS and not assigned.intersection(LEAKING_OUTCOMES):  # the set as a whole has a trace
        unsupported.add(RecordOutcome.NO_TRACE)
    return [
        replace(record, outcome=RecordOutcome.UNSETTLED) if record.outcome in unsupported else record
        for record in records
    ]
