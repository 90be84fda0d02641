"""Save a batch, give its requests their outcomes, and write the statements."""

from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from untrain.provenance.receipts import RECEIPT_FILE, read_receipt
from untrain.provenance.statements import get_statement_name, write_statements
from untrain.queueing.state import STATEMENTS_DIRECTORY, QueueStore
from untrain.queueing.triage import PlannedRemoval, set_outcome
from untrain.results.audit import Verdict
from untrain.results.receipt import Receipt
from untrain.results.records import RecordOutcome
from untrain.results.requests import DeletionRequest, PendingBatch, RequestOutcome, SavedModel
from untrain.results.statement import OpenReason, StatementInput, StatementOutcome
from untrain.unlearning.api import ForgetResult

OPEN_REASONS = {
    RequestOutcome.SIMILAR_ID: OpenReason.UNCONFIRMED_ID,
    RequestOutcome.UNCONFIRMED_ID: OpenReason.UNCONFIRMED_ID,
    RequestOutcome.ROWS_ERASED: OpenReason.ROWS_ERASED,
}
FAILURES = {Verdict.LEAKS: OpenReason.LEAKS, Verdict.INCONCLUSIVE: OpenReason.INCONCLUSIVE}
FAILED_SUFFIX = "-failed"


def _settle_requests(removals: list[PlannedRemoval], result: ForgetResult, name: str) -> list[DeletionRequest]:
    """Return the requests of a batch that passed. Under an approximate method, each needs evidence of its own."""
    if (verdict := result.audit.verdict) is Verdict.EXACT:
        return [set_outcome(replace(removal.request, verdict=verdict), removal.outcome, name) for removal in removals]
    outcome_by_index, requests = {record.position: record.outcome for record in result.audit.records}, []
    for removal in removals:
        outcomes = [outcome_by_index.get(index) for index in removal.indices]
        removed_count = outcomes.count(RecordOutcome.REMOVED)
        is_settled = removed_count and removed_count + outcomes.count(RecordOutcome.NO_TRACE) == len(outcomes)
        if is_settled and removal.erased_id is None:
            request = replace(removal.request, verdict=verdict, unconfirmed_row_count=len(outcomes) - removed_count)
            requests.append(set_outcome(request, RequestOutcome.REMOVED, name))
        else:
            requests.append(set_outcome(removal.request, RequestOutcome.AUDIT_FAILED, name, OpenReason.INCONCLUSIVE))
    return requests


def _list_batch_paths(store: QueueStore, number: int) -> list[Path]:
    return [store.directory / f"batch-{number}{suffix}" for suffix in ("", FAILED_SUFFIX)]


def commit_batch(store: QueueStore, removals: list[PlannedRemoval], result: ForgetResult) -> Path:
    """Return the directory of the batch. One that did not pass has only its report, and supersedes no model."""
    # A queue.json that was restored from a backup does not count the later directories.
    numbers = count(store.state.batch_count + 1)
    number = next(number for number in numbers if not any(map(Path.exists, _list_batch_paths(store, number))))
    if result.result.exit_code:
        name = f"batch-{number}{FAILED_SUFFIX}"
        store.update(batch_count=number)
        result.audit.save(store.directory / name)
        failure = FAILURES.get(result.audit.verdict, OpenReason.DAMAGED)
        store.update(set_outcome(removal.request, RequestOutcome.AUDIT_FAILED, name, failure) for removal in removals)
        return store.directory / name
    name = f"batch-{number}"
    model = SavedModel(name, result.receipt.model_after)
    store.update(batch_count=number, pending=PendingBatch(model, _settle_requests(removals, result, name)))
    try:
        return result.save(store.directory / name)
    finally:
        store.resolve_pending_batch()


def write_stale_statements(store: QueueStore, tickets: set[str]) -> None:
    """Write the statement of each request that has changed, and of each of `tickets` whose page is missing."""
    directory, current_directory = store.directory / STATEMENTS_DIRECTORY, store.get_current_directory()

    @cache
    def read_result_receipt(result: str) -> Receipt:
        """An earlier model may have been deleted, since it holds later subjects. The current receipt lists it."""
        path = store.directory / result / RECEIPT_FILE
        return read_receipt(path if path.exists() or current_directory is None else current_directory / RECEIPT_FILE)

    def describe_request(request: DeletionRequest) -> StatementInput:
        outcome = StatementOutcome.OPEN if request.outcome.is_open else StatementOutcome(request.outcome.value)
        if not request.outcome.is_done or request.result is None:
            reason = request.failure or OPEN_REASONS.get(request.outcome, OpenReason.PENDING)
            return StatementInput(request.ticket, request.received.isoformat(), outcome, open_reason=reason)
        return StatementInput(
            ticket=request.ticket,
            received=request.received.isoformat(),
            outcome=outcome,
            row_count=request.row_count,
            receipt=read_result_receipt(request.result),
            unconfirmed_row_count=request.unconfirmed_row_count,
            verdict=request.verdict,
        )

    stale = set(store.state.stale_statements)
    stale |= {ticket for ticket in tickets - stale if not (directory / f"{get_statement_name(ticket)}.html").exists()}
    if stale:
        write_statements(directory, [describe_request(item) for item in store.state.requests if item.ticket in stale])
        store.update(stale_statements=[])
