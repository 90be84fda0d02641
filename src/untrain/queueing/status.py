"""`untrain.get_queue_status`, and the report that a run returns."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path

from untrain.errors import InputError, format_values
from untrain.queueing.state import STATEMENTS_DIRECTORY, read_model_receipt, read_state
from untrain.queueing.successors import find_superseding_directories
from untrain.results.requests import DeletionRequest, QueueReport, QueueState, RequestOutcome, RequestStatus
from untrain.utils.io import StrPath

NEXT_STEPS = {
    RequestOutcome.NOT_FOUND: (
        "The id is in no training data that the queue has read, so nothing was removed. If it is mistyped, list the "
        "ticket again with the right id. If its rows were erased before the first run, list it again with --erased."
    ),
    RequestOutcome.PENDING: "No run has finished. Run the queue again.",
    RequestOutcome.SIMILAR_ID: (
        "The training data has the id in another spelling, so nothing was removed. Correct the id, or add a ticket for "
        "the other spelling. If that is another subject, run again with --confirm-id TICKET."
    ),
    RequestOutcome.ROWS_ERASED: (
        "The model may hold rows that the training data no longer has. Run again with --erased, which retrains exactly."
    ),
    RequestOutcome.UNCONFIRMED_ID: (
        "The model was retrained on data without this id. But the id may be mistyped, and the subject still in the "
        "data. Give --trained-ids FILE: an earlier export of the training data, or the log of erased ids."
    ),
    RequestOutcome.AUDIT_FAILED: "The audit did not show the removal. Follow its report, and run the queue again.",
}


def _describe_request(request: DeletionRequest, directory: Path) -> RequestStatus:
    return RequestStatus(
        ticket=request.ticket,
        outcome=request.outcome,
        received=request.received,
        closed=request.closed,
        age_days=max(0, ((request.closed or date.today()) - request.received).days),
        row_count=request.row_count,
        result=None if request.result is None else str(directory / request.result),
    )


def _list_lineage_notes(directory: Path, state: QueueState) -> list[str]:
    if state.current is None:
        return []
    try:
        superseding = find_superseding_directories(read_model_receipt(directory, state.current))
    except InputError as error:
        return [str(error)]
    return [
        f"The result in {other} removed records that the queue's current model may still hold. The next run continues "
        "from that result if it covers this one; otherwise the next batch removes those records too."
        for other in superseding
    ]


def create_report(directory: Path, state: QueueState, requests: Iterable[DeletionRequest]) -> QueueReport:
    statuses = [_describe_request(request, directory) for request in requests]
    notes = [
        f"{outcome}: {format_values(tickets, 5)}. {next_step}"
        for outcome, next_step in NEXT_STEPS.items()
        if (tickets := [status.ticket for status in statuses if status.outcome is outcome])
    ]
    return QueueReport(
        requests=statuses,
        current_model=None if state.current is None else str(directory / state.current.directory),
        statements=str(directory / STATEMENTS_DIRECTORY),
        notes=[*notes, *_list_lineage_notes(directory, state)],
    )


def get_queue_status(directory: StrPath) -> QueueReport:
    """Return a queue's current model, and each request with its age and outcome. It does not wait for a run.

    Args:
        directory: The queue's directory.

    Returns:
        All requests, in the order in which they were recorded.

    Raises:
        InputError: `directory` has no readable queue.
    """
    path = Path(directory).expanduser().resolve()
    state = read_state(path)
    return create_report(path, state, state.requests)
