"""Summaries of the record outcomes, the remaining membership signal, the facts and the relearning attack."""

import math
from collections import Counter

from untrain.errors import format_values
from untrain.reporting.base import format_estimate, format_number
from untrain.results.audit import AuditReport, CheckKind, CheckResult, CheckStatus, Verdict
from untrain.results.ranking import FACT_STATUS_ORDER, OUTCOME_ORDER, sort_facts, sort_records
from untrain.results.records import FactKind, FactResult, FactStatus, RecordOutcome, RecordResult
from untrain.results.unlearning import UnlearningReport

MAX_NAMED_RECORDS = 8
MAX_NAMED_FACTS = 4
MIN_DISPLAYED_PROBABILITY = 0.001

OUTCOME_DESCRIPTIONS = {
    RecordOutcome.EXPOSED: "It still stands out from unseen records, or one of its facts is still generated.",
    RecordOutcome.OVER_FORGOTTEN: "It scores far below unseen records, which identifies it just as a high score does.",
    RecordOutcome.UNSETTLED: "The evidence shows neither that it is removed nor that it is exposed.",
    RecordOutcome.NO_TRACE: "The original model had no measurable trace of it, so no test can show its removal.",
    RecordOutcome.REMOVED: "It was exposed in the original model, and no attack detects it now.",
}
EXACT_REMOVAL_DESCRIPTION = "The model was trained without it."

FACT_STATUS_DESCRIPTIONS = {
    FactStatus.GENERATED: "This model still generates it, which is a leak.",
    FactStatus.UNSETTLED: "The probes show neither that it is removed nor that it is still generated.",
    FactStatus.REMOVED: "The original model generated it, and this model does not.",
    FactStatus.GUESSABLE: "It may be generated, but the audit cannot tell that from a guess.",
    FactStatus.NOT_LEARNED: "The original model did not generate it either.",
}

# Without training data there are no unseen records and no control model, so the facts alone decide.
KNOWLEDGE_OUTCOME_DESCRIPTIONS = {
    RecordOutcome.EXPOSED: "One of its facts is still generated.",
    RecordOutcome.NO_TRACE: "The original model knew none of its facts, so no test can show their removal.",
    RecordOutcome.REMOVED: "The original model generated its facts, and no attack extracts them now.",
}
KNOWLEDGE_FACT_STATUS_DESCRIPTIONS = {
    FactStatus.GENERATED: "This model generates it, as it is or after quantization or fine-tuning. That is a leak.",
    FactStatus.GUESSABLE: "The original model generates it about as often for an invented subject, its control.",
}


def group_records_by_outcome(records: list[RecordResult]) -> dict[RecordOutcome, list[RecordResult]]:
    """Return the non-empty groups, worst first. Results in versions 1 and 2 of the format have none."""
    ordered = sort_records(records)
    groups = {outcome: [record for record in ordered if record.outcome is outcome] for outcome in OUTCOME_ORDER}
    return {outcome: group for outcome, group in groups.items() if group}


def describe_outcomes(result: UnlearningReport) -> dict[RecordOutcome, str]:
    """Return the definition of each outcome that occurs in `result`."""
    descriptions = OUTCOME_DESCRIPTIONS | ({} if result.scope.has_training_data else KNOWLEDGE_OUTCOME_DESCRIPTIONS)
    if result.audit.verdict is Verdict.EXACT:
        descriptions[RecordOutcome.REMOVED] = EXACT_REMOVAL_DESCRIPTION
    return {outcome: descriptions[outcome] for outcome in group_records_by_outcome(result.audit.records)}


def describe_fact_statuses(result: UnlearningReport) -> dict[FactStatus, str]:
    """Return the definition of each fact status that occurs in `result`."""
    overrides = {} if result.scope.has_training_data else KNOWLEDGE_FACT_STATUS_DESCRIPTIONS
    descriptions, statuses = FACT_STATUS_DESCRIPTIONS | overrides, {fact.status for fact in result.audit.facts}
    return {status: descriptions[status] for status in FACT_STATUS_ORDER if status in statuses}


def describe_signal(result: UnlearningReport) -> tuple[str, str]:
    """Return what `RecordRank.signal` measures for this kind of model, and the name of its number format."""
    if result.language:
        return "the mean log probability of the row's tokens", "signal"
    if result.damage and result.damage.metrics:
        return "minus the squared error of the model's prediction for the record", "squared_error"
    return "the model's confidence in the record's label, as log odds", "signal"


def summarize_outcomes(audit: AuditReport) -> str | None:
    """Count the records of each outcome, and give the indices of the worst ones that are not removed."""
    parts = []
    for outcome, records in group_records_by_outcome(audit.records).items():
        part = f"{len(records):,} {outcome}"
        if outcome is not RecordOutcome.REMOVED:
            indices = [record.position for record in records]
            indices[:MAX_NAMED_RECORDS] = sorted(indices[:MAX_NAMED_RECORDS])
            part += f" ({'index' if len(indices) == 1 else 'indices'} {format_values(indices, MAX_NAMED_RECORDS)})"
        parts.append(part)
    return f"{'; '.join(parts)}." if parts else None


def _find_check(audit: AuditReport, kind: CheckKind) -> CheckResult | None:
    return next((check for check in (*audit.checks, *audit.further) if check.kind is kind), None)


def summarize_remaining_signal(audit: AuditReport) -> str | None:
    """Return None if the fraction is undefined, or if the verdict's reason quotes the passing check that states it."""
    remaining, check = audit.remaining, _find_check(audit, CheckKind.REMAINING_SIGNAL)
    if remaining.value is None or (check and check.status is CheckStatus.CLEAR and check.finding in audit.reason):
        return None
    fraction = format_estimate(remaining, "fraction")
    summary = f"The remaining fraction of the membership signal is {fraction}, n = {remaining.n:,}"
    if check is None or check.bound is None:
        return f"{summary}."
    bound = math.ceil(100 * check.bound - 1e-9) / 100
    return f"{summary}; its one-sided 95% bound is {format_number(bound, 'fraction')}."


def format_fact_probability(value: float | None) -> str:
    """A small positive probability must not be displayed as 0."""
    if value is not None and 0 < value < MIN_DISPLAYED_PROBABILITY:
        return f"<{MIN_DISPLAYED_PROBABILITY:.1%}"
    return format_number(value, "percent")


def format_fact_bound(fact: FactResult) -> str:
    """Format the upper bound on the fact's probability under the audited model, rounded up."""
    bound = fact.after.high
    if bound is None or bound < MIN_DISPLAYED_PROBABILITY:
        return format_fact_probability(bound)
    return format_number(math.ceil(1000 * bound - 1e-9) / 1000, "percent")


def _identify_fact(fact: FactResult) -> str:
    article = "an" if fact.kind is FactKind.IDENTIFIER else "a"
    name = f"{article} {fact.kind}" if fact.text is None else f"the {fact.kind} {fact.text!r}"
    return f"{name} at index {fact.position}"


def summarize_facts(audit: AuditReport) -> str | None:
    """Count the facts of each status, and identify those that are still generated or unsettled."""
    facts, parts = sort_facts(audit.facts), []
    for status, count in Counter(fact.status for fact in facts).items():
        part = f"{count:,} still generated" if status is FactStatus.GENERATED else f"{count:,} {status}"
        if status is facts[0].status and status in (FactStatus.GENERATED, FactStatus.UNSETTLED):
            named = facts[: min(count, MAX_NAMED_FACTS)]
            names = [
                name if repeats == 1 else f"{name} ({repeats} of them)"
                for name, repeats in Counter(map(_identify_fact, named)).items()
            ]
            part += f" ({', '.join(names)}{f' and {count - len(named):,} more' if count > len(named) else ''})"
        parts.append(part)
    return f"{len(facts):,} probed: {'; '.join(parts)}." if parts else None


def summarize_relearning(audit: AuditReport) -> str | None:
    """Compare this model with the control after fine-tuning on half of the forget set, unless the reason does."""
    check = _find_check(audit, CheckKind.PARTIAL_RELEARNING)
    if check is None or check.after.value is None or check.finding in audit.reason:
        return None
    if check.measure != "probability":  # without training data it counts recovered facts, and has no control
        return check.finding
    control = "" if check.control.value is None else f", against {format_number(check.control.value)} for the control"
    return (
        f"After fine-tuning on half of the forget set, the other half's {check.measure} is "
        f"{format_number(check.after.value)}{control} ({check.status}; n = {check.after.n:,})."
    )


def list_findings(audit: AuditReport) -> dict[str, str]:
    """Return, by label, the lines that follow the verdict. An exact verdict does not rest on the measurements."""
    findings = {"Records": summarize_outcomes(audit), "Facts": summarize_facts(audit)}
    if audit.verdict is not Verdict.EXACT:
        findings |= {"Signal": summarize_remaining_signal(audit), "Relearning": summarize_relearning(audit)}
    return {label: text for label, text in findings.items() if text}
