"""The order in which records and facts are displayed: those that need the user's attention come first."""

from untrain.results.records import FactResult, FactStatus, RecordOutcome, RecordRank, RecordResult

OUTCOME_ORDER = (
    RecordOutcome.EXPOSED,
    RecordOutcome.OVER_FORGOTTEN,
    RecordOutcome.UNSETTLED,
    RecordOutcome.NO_TRACE,
    RecordOutcome.REMOVED,
)
FACT_STATUS_ORDER = (
    FactStatus.GENERATED,
    FactStatus.UNSETTLED,
    FactStatus.REMOVED,
    FactStatus.GUESSABLE,
    FactStatus.NOT_LEARNED,
)


def compute_control_distance(rank: RecordRank | None) -> float | None:
    """Return the record's signal, rescaled so that the 95% range of its controls is −1 to 1."""
    if rank is None or rank.low is None or rank.high is None:
        return None
    return (2 * rank.signal - rank.low - rank.high) / max(rank.high - rank.low, 1e-6)


def sort_records(records: list[RecordResult]) -> list[RecordResult]:
    """Sort by outcome, then by retained duplicates, remaining fraction and distance from the controls."""

    def get_sort_key(record: RecordResult) -> tuple[float, ...]:
        return (
            OUTCOME_ORDER.index(record.outcome) if record.outcome else 0,
            not record.retained_copies,
            -abs(record.remaining.value or 0.0),
            -abs(compute_control_distance(record.after) or 0.0),
        )

    return sorted(records, key=get_sort_key)


def sort_facts(facts: list[FactResult]) -> list[FactResult]:
    """Sort by status, then by decreasing probability under the audited model."""
    return sorted(facts, key=lambda fact: (FACT_STATUS_ORDER.index(fact.status), -(fact.after.value or 0.0)))
