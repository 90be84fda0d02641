"""The commands `queue run` and `queue status`."""

from collections import Counter
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import declare_command
from untrain.cli.terminal import print_fields, print_table
from untrain.cli.unlearning import ForgetFlags, RequestFlags
from untrain.cli.unlearning_summary import print_unlearning_report

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.results.requests import QueueReport
    from untrain.results.unlearning import UnlearningReport

DEFAULT_DIRECTORY = "untrain-queue"
MAX_PRINTED_ROWS = 20

commands = typer.Typer(
    help="Run a queue of deletion requests, and show its state.", no_args_is_help=True, rich_markup_mode=None
)

QueueDirectory = Annotated[str, Option("--queue", "-q", metavar="DIR", help="The queue's directory.")]
# The options of `forget`, except those that select the forget set.
BatchFlags = make_dataclass(
    "BatchFlags",
    [
        (flag.name, flag.type, flag.default)
        for flag in (*fields(RequestFlags), *fields(ForgetFlags))
        if flag.name not in ("ids", "where", "forget_set", "retain_set")
    ],
)


def _print_requests(console: "Console", report: "QueueReport", max_rows: int | None) -> None:
    """The requests that are not done come first, the oldest at the top."""
    requests = sorted(report.requests, key=lambda request: (request.outcome.is_done, request.received))
    rows = [
        (
            request.ticket,
            str(request.outcome),
            str(request.received),
            f"{request.age_days:,}",
            "–" if request.row_count is None else f"{request.row_count:,}",
            "–" if request.result is None else Path(request.result).name,
        )
        for request in requests
    ]
    print_table(console, ("Ticket", "Outcome", "Received", "Days", "Rows", "Result"), rows, max_rows)
    counts = Counter(request.outcome for request in requests)
    lines = [
        ("Tickets", ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common()) or "None is open."),
        ("Model", report.current_model or "The one that was given, since no batch has passed."),
        ("Statements", report.statements),
    ]
    print_fields(console, lines, report.notes)


def _print_run(console: "Console", report: "QueueReport", batch: "UnlearningReport | None") -> None:
    if batch is None or report.batch is None:
        console.print("No batch was run, so no model changed.")
    else:
        # A batch that failed has no model that could be verified.
        print_unlearning_report(console, batch, None if batch.exit_code else Path(report.batch))
    _print_requests(console, report, MAX_PRINTED_ROWS)


def _print_status(console: "Console", report: "QueueReport", sheet: Path | None) -> None:
    _print_requests(console, report, None if sheet is None else MAX_PRINTED_ROWS)
    print_fields(console, [] if sheet is None else [("Sheet", str(sheet))])


@declare_command(commands, _print_run, supports_ray=True)
def run(
    requests: Annotated[
        str | None,
        Argument(metavar="[REQUESTS]", help="A table with a ticket, a subject id and the date received in each row."),
    ] = None,
    model: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="As in forget. Without it, MODEL and the options are those of the last run."),
    ] = None,
    *,
    queue: QueueDirectory = DEFAULT_DIRECTORY,
    erased: Annotated[
        bool, Option("--erased", help="Rows may have been erased from the training data, so retrain exactly.")
    ] = False,
    trained_ids: Annotated[
        str | None,
        Option(metavar="FILE", help="The ids that the first model was trained on, or those that were erased since."),
    ] = None,
    confirm_id: Annotated[
        list[str] | None, Option(metavar="TICKET", help="Similar ids belong to other subjects. Repeatable.")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(help="How to read a date such as 03/04/2026.")
    ] = None,
    flags: BatchFlags,  # type: ignore[valid-type]
) -> "tuple[QueueReport, UnlearningReport | None]":
    """Record deletion requests, remove all open ones in one batch, and write a statement for each."""
    from untrain.cli.queue_arguments import QueueCommand
    from untrain.queueing.api import QueueInputs, process_queue
    from untrain.queueing.state import open_queue

    given_flags: dict[str, Any] = vars(flags) | {"date_order": date_order}
    with open_queue(queue) as store:
        command = QueueCommand.from_flags(model, given_flags, store.state)
        inputs = QueueInputs(
            requests=requests,
            id_column=command.flags.get("id_column") or store.state.id_column,
            erased=erased,
            trained_ids=trained_ids,
            confirmed_tickets=confirm_id or (),
            date_order=command.flags.get("date_order"),
            successor=command.successor,
            command=command.to_dict(),
        )
        return process_queue(store, inputs, command.load_arguments)


@declare_command(commands, _print_status, reads_text_files=False)
def status(
    queue: QueueDirectory = DEFAULT_DIRECTORY,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write the requests to a new .xlsx or .csv file."),
    ] = None,
) -> "tuple[QueueReport, Path | None]":
    """Show the queue's current model, and each request with its age and outcome."""
    report = untrain.get_queue_status(queue)
    if output is None:
        return report, None
    from untrain.tables.writers import create_output_file, write_sheet

    with create_output_file(output) as staging:
        write_sheet(report.to_frame().convert_dtypes(), staging, Path(output).suffix.lower())
    return report, Path(output)
