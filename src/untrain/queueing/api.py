"""`untrain.run_queue`: record deletion requests, and remove their subjects in one call of `forget`."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from untrain.data.schema import Schema
from untrain.data.selection import to_list
from untrain.errors import InputError, format_values
from untrain.methods import resolve_method
from untrain.queueing.batch import commit_batch, write_stale_statements
from untrain.queueing.intake import merge_requests, read_requests
from untrain.queueing.selector import BatchSelector, EmptyBatchError
from untrain.queueing.state import QueueStore, open_queue
from untrain.queueing.status import create_report
from untrain.queueing.successors import update_current_model
from untrain.results.requests import UNMATCHED_EXIT_CODE, QueueReport, RequestOutcome
from untrain.results.unlearning import UnlearningReport
from untrain.tables.dates import DateOrder
from untrain.tables.ids import read_ids
from untrain.tables.names import normalize_value, validate_exact_ids
from untrain.tasks.registry import resolve_task
from untrain.unlearning.api import forget
from untrain.utils.io import StrPath

SELECTION_ARGUMENTS = ("ids", "forget_set", "retain_set")
# Maps the directory of the current model, if there is one, and `ids` to the arguments of `forget`.
ArgumentLoader = Callable[[Path | None, BatchSelector], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class QueueInputs:
    """The arguments of `run_queue` that `forget` does not have.

    Attributes:
        id_column: None if it is known only once the arguments of `forget` are loaded.
        successor: A result that the user names as the current model.
        command: What the command line remembers for its next run.
    """

    requests: Any
    id_column: str | None
    erased: bool
    trained_ids: Any
    confirmed_tickets: Iterable[str]
    date_order: DateOrder | None
    successor: Path | None
    command: dict[str, Any] | None = None


def _get_id_column(schema: Schema | None) -> str:
    if schema is None or schema.id is None:
        raise InputError(
            "A queue needs the column of the training data that has the subject ids, since row indices change as rows "
            "are erased. Give --id-column, or schema=untrain.Schema(id=...)."
        )
    return str(schema.id)


def _read_trained_ids(inputs: QueueInputs, id_column: str) -> list[str] | None:
    source, path_types = inputs.trained_ids, (str, os.PathLike)
    if source is None:
        return None
    if isinstance(source, path_types):
        path = Path(source).expanduser()
        if isinstance(inputs.requests, path_types) and path.resolve() == Path(inputs.requests).expanduser().resolve():
            raise InputError(
                f"The trained ids and the requests are both {source}, which would confirm every mistyped id. Give an "
                "earlier export of the training data, or the log of erased ids."
            )
        source = list(read_ids(path, id_column))
    validate_exact_ids(source, "The list of trained ids")
    return list(map(normalize_value, to_list(source)))


def _record_requests(selector: BatchSelector, inputs: QueueInputs, id_column: str) -> set[str]:
    """Store the listed requests, before anything is trained. Return the tickets that the run reports on."""
    store, confirmed = selector.store, list(map(normalize_value, to_list(inputs.confirmed_tickets)))
    listed = [] if inputs.requests is None else read_requests(inputs.requests, id_column, inputs.date_order, store.key)
    selector.trained_ids = _read_trained_ids(inputs, id_column)
    store.update(merge_requests(store.state.requests, listed, confirmed))
    tickets = {entry.request.ticket for entry in listed}
    tickets.update(request.ticket for request in store.state.requests if request.outcome.is_open)
    done_tickets = {request.ticket for request in store.state.requests if request.outcome.is_done}
    selector.tickets = tickets - done_tickets
    return tickets


def _require_retraining(arguments: dict[str, Any]) -> dict[str, Any]:
    method = resolve_method(arguments.get("method", "auto"))
    if method.name not in ("auto", "retrain"):
        raise InputError(
            f"The method {method.name} needs a subject's rows, and --erased or `erased` is for requests without them. "
            "Use the method retrain."
        )
    if (options := arguments.get("options")) is not None and options.audit == "full":
        raise InputError(
            "A full audit attacks a subject's rows, and --erased or `erased` is for requests without them. Use "
            '--audit auto, or Options(audit="auto").'
        )
    return arguments | {"method": "retrain" if method.name == "auto" else method}


def process_queue(
    store: QueueStore, inputs: QueueInputs, load_arguments: ArgumentLoader
) -> tuple[QueueReport, UnlearningReport | None]:
    """Return the report of the run, and that of its batch if there was one."""
    update_current_model(store, inputs.successor)
    selector, arguments = BatchSelector(store=store, erased=inputs.erased, command=inputs.command), None
    if (id_column := inputs.id_column) is None:
        arguments = load_arguments(store.get_current_directory(), selector)
        id_column = _get_id_column(arguments.get("schema"))
    tickets = _record_requests(selector, inputs, id_column)
    arguments = arguments or load_arguments(store.get_current_directory(), selector)
    _get_id_column(arguments.get("schema"))
    try:
        result = forget(**(_require_retraining(arguments) if inputs.erased else arguments))
    except EmptyBatchError:
        batch = batch_directory = None
    else:
        batch, batch_directory = result.result, str(commit_batch(store, selector.removals, result))
    write_stale_statements(store, tickets)
    requests = [request for request in store.state.requests if request.ticket in tickets]
    outcomes = {request.outcome for request in requests}
    exit_code = 0 if batch is None else batch.exit_code
    if not exit_code and not all(outcome.is_done for outcome in outcomes):
        exit_code = 3 if RequestOutcome.AUDIT_FAILED in outcomes else UNMATCHED_EXIT_CODE
    report = create_report(store.directory, store.state, requests)
    verdict, notes = None if batch is None else batch.audit.verdict, [*report.notes, *selector.notes]
    return replace(report, batch=batch_directory, verdict=verdict, notes=notes, exit_code=exit_code), batch


def load_current_model(arguments: dict[str, Any], directory: Path | None) -> dict[str, Any]:
    """Return `arguments` with the model of the result in `directory`, on the lineage of that result."""
    if directory is None:
        return arguments
    model, tokenizer = arguments["model"], arguments.get("tokenizer")
    if tokenizer is None:
        model = resolve_task(model, None, arguments["train"], arguments["schema"]).load_weights(model, directory)
    else:
        model = directory
    # A branch starts once. Its later requests follow it through `previous`.
    options = None if arguments.get("options") is None else replace(arguments["options"], branch=False)
    return arguments | {"model": model, "previous": directory, "options": options}


def run_queue(
    directory: StrPath,
    requests: Any,
    model: Any,
    train: Any,
    *,
    schema: Schema,
    erased: bool = False,
    trained_ids: Any = None,
    confirmed_tickets: Iterable[str] = (),
    date_order: DateOrder | None = None,
    **forget_arguments: Any,
) -> QueueReport:
    """Record deletion requests, remove all open ones in one batch, and write a statement for each.

    A request is done only once a model that passed its audit is saved. A second run of the queue waits for this one.

    Args:
        directory: The queue's directory, which is created if it is new.
        requests: A file or table with a ticket, a subject id and the date received. None runs only the open requests.
        model: The trained model. Once a batch has passed, the queue's current weights are loaded into a copy of it.
        train: The training data as it is now. Rows may have been added, erased or reordered since the last run.
        schema: As in `forget`. Its `id` is the column of subject ids.
        erased: Whether rows may have been erased from `train`. The batch is then retrained exactly.
        trained_ids: The ids that the first model was trained on, or those erased since, as a list or a file. With
            `erased`, they tell a subject that was erased before the queue's first run from a mistyped id.
        confirmed_tickets: The tickets whose id is right as written, although the data has a similar one.
        date_order: "dmy", "mdy" or "ymd", for dates such as 03/04/2026. By default such a date is an error.
        forget_arguments: Other arguments of `forget`, such as `holdout`, `fit` and `options`. Once a batch has passed,
            `previous` is a later result directory of the lineage to continue from.

    Returns:
        The outcome of each listed or open request, and the directory of the current model.

    Raises:
        InputError: A row of `requests` or an argument is invalid, or another process saved a conflicting result.
            Every request that was recorded stays open.
    """
    accepted = inspect.signature(forget).parameters.keys() - set(SELECTION_ARGUMENTS)
    if unknown := sorted(forget_arguments.keys() - accepted):
        raise InputError(f"A queue has no use for {format_values(unknown)}. Omit it.")
    if date_order not in (None, *get_args(DateOrder)):
        raise InputError(f"date_order={date_order!r} is invalid. Give one of {format_values(get_args(DateOrder))}.")
    arguments = {"model": model, "train": train, "schema": schema, **forget_arguments}
    previous = forget_arguments.get("previous")
    inputs = QueueInputs(
        requests=requests,
        id_column=_get_id_column(schema),
        erased=erased,
        trained_ids=trained_ids,
        confirmed_tickets=confirmed_tickets,
        date_order=date_order,
        successor=Path(previous) if isinstance(previous, str | os.PathLike) else None,
    )

    def load_arguments(current_directory: Path | None, selector: BatchSelector) -> dict[str, Any]:
        return load_current_model(arguments, current_directory) | {"ids": selector}

    with open_queue(directory) as store:
        return process_queue(store, inputs, load_arguments)[0]
