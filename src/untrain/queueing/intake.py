"""Read a table of deletion requests, and merge it into those that a queue already has."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

import pandas as pd

from untrain.errors import InputError, format_values, warn_user
from untrain.provenance.receipts import ReceiptKey
from untrain.queueing.subjects import hash_subject
from untrain.results.requests import DeletionRequest, RequestOutcome
from untrain.tables.dates import DateOrder, parse_date
from untrain.tables.names import (
    format_cell,
    is_id_column_name,
    is_unnamed,
    match_column_name,
    normalize_column_name,
    normalize_value,
    validate_exact_ids,
)
from untrain.tables.readers import describe_row, get_source_name, read_table

ID_SUFFIXES = ("", "id", "no", "number", "#")
TICKET_STEMS = ("ticket", "request", "case", "reference", "ref", "issuekey")
SUBJECT_STEMS = ("subject", "datasubject")
DATE_COLUMNS = (
    "received",
    "datereceived",
    "receiveddate",
    "receivedon",
    "receivedat",
    "requestdate",
    "date",
    "created",
)
MAX_TIME_ZONE_LEAD = timedelta(days=1)


@dataclass(frozen=True)
class ListedRequest:
    """A request, with the `location` of its row for messages."""

    request: DeletionRequest
    location: str


def _find_named_columns(names: Iterable[str], stems: Iterable[str]) -> list[str]:
    keys = {stem + suffix for stem in stems for suffix in ID_SUFFIXES}
    return [name for name in names if normalize_column_name(name).rstrip(".") in keys]


def _select_column(table: pd.DataFrame, candidates: list[str], content: str, expected_name: str) -> str:
    source = get_source_name(table)
    if not candidates:
        raise InputError(
            f"There is no column of {content} in {source}. It has {format_values(table.columns, 20)}. "
            f"Name that column {expected_name!r}."
        )
    if len(candidates) > 1:
        raise InputError(
            f"The {content} in {source} could be in any of the columns {format_values(candidates)}. "
            f"Name the right one {expected_name!r}, and delete any other with a similar name."
        )
    return candidates[0]


def _list_subject_columns(names: list[str], id_column: str) -> list[str]:
    """Return the candidates among `names`. A column `id` may number the tickets, and would select other subjects."""
    id_key, names = normalize_column_name(id_column), [name for name in names if not is_unnamed(name)]
    if matches := [name for name in names if normalize_column_name(name) == id_key]:
        return list(filter(is_id_column_name, names)) if id_key == "id" else matches
    matches = _find_named_columns(names, filter(None, [id_key.removesuffix("id"), *SUBJECT_STEMS]))
    return names if not matches and match_column_name(names, "id") else matches


def _find_columns(table: pd.DataFrame, id_column: str) -> tuple[str, str, str]:
    """Return the columns of the tickets, the subject ids and the dates."""
    names = list(table.columns)
    ticket_columns = _find_named_columns(names, TICKET_STEMS[:1]) or _find_named_columns(names, TICKET_STEMS)
    ticket_column = _select_column(table, ticket_columns, "tickets", "ticket")
    names.remove(ticket_column)
    date_column = match_column_name(names, *DATE_COLUMNS)
    date_column = _select_column(table, [date_column] if date_column else [], "dates", "received")
    names.remove(date_column)
    subject_column = _select_column(table, _list_subject_columns(names, id_column), "subject ids", id_column)
    return ticket_column, subject_column, date_column


def _read_cells(table: pd.DataFrame, column: str) -> list[str]:
    validate_exact_ids(table[column], f"The column {column!r} of {get_source_name(table)}")
    cells = [normalize_value(format_cell(value)) for value in table[column]]
    if "" in cells:
        raise InputError(
            f"{describe_row(table, cells.index(''))} has no value in the column {column!r}, so that request cannot be "
            "answered. Fill it in, or delete the row."
        )
    return cells


def read_requests(source: Any, id_column: str, date_order: DateOrder | None, key: ReceiptKey) -> list[ListedRequest]:
    """Return one request for each ticket. Of rows that repeat a ticket and its id, the earliest date counts."""
    table = read_table(source, wanted=[id_column])
    columns = [_read_cells(table, column) for column in _find_columns(table, id_column)]
    listed: dict[str, ListedRequest] = {}
    dates: dict[str, date] = {}
    for index, (ticket, subject_id, cell) in enumerate(zip(*columns, strict=True)):
        location = describe_row(table, index)
        received = dates[cell] = dates.get(cell) or parse_date(cell, date_order, location)
        if received > date.today() + MAX_TIME_ZONE_LEAD:
            raise InputError(f"{location} has the date {cell!r}, and {received} is in the future. Correct it.")
        request = DeletionRequest(ticket, hash_subject(subject_id, key), received)
        first = listed.setdefault(ticket, ListedRequest(request, location))
        if first.request.subject != request.subject:
            raise InputError(
                f"{location} repeats the ticket {ticket!r} with another id than r{first.location[1:]}. A ticket has "
                "one outcome, so give each id its own ticket."
            )
        if received < first.request.received:
            listed[ticket] = ListedRequest(request, location)
    return list(listed.values())


def _merge_request(stored: DeletionRequest, listed: ListedRequest) -> DeletionRequest:
    """An id can be corrected until it has matched rows. Replacing it after that would lose a request."""
    request, is_done = listed.request, stored.outcome.is_done
    if request.subject.exact == stored.subject.exact:
        if is_done and request.received != stored.received:
            raise InputError(
                f"{listed.location} dates the ticket {request.ticket!r} {request.received}, and the queue has closed "
                f"that ticket, received on {stored.received}. Correct the date, or give a new request a new ticket."
            )
        return replace(stored, received=request.received)
    if is_done or (stored.row_count and stored.outcome is not RequestOutcome.SIMILAR_ID):
        raise InputError(
            f"{listed.location} has the ticket {request.ticket!r}, which the queue already has for another id, with "
            f"the outcome {stored.outcome}. A ticket has one outcome, so give this request a new ticket."
        )
    warn_user(f"{listed.location} replaces the id of the ticket {request.ticket!r}, which was {stored.outcome}.")
    return request


def merge_requests(
    stored: list[DeletionRequest], listed: list[ListedRequest], confirmed_tickets: list[str]
) -> list[DeletionRequest]:
    """Return `stored` with the new and the corrected tickets of `listed`."""
    merged = {request.ticket: request for request in stored}
    for entry in listed:
        ticket = entry.request.ticket
        merged[ticket] = _merge_request(merged[ticket], entry) if ticket in merged else entry.request
    for ticket in confirmed_tickets:
        if ticket not in merged:
            raise InputError(f"The queue has no ticket {ticket!r} whose id could be confirmed. Check its spelling.")
        merged[ticket] = replace(merged[ticket], is_id_confirmed=True)
    return list(merged.values())
