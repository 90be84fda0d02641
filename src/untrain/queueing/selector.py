"""The `ids` that a queue passes to `forget`. It selects a batch once the task has read the data and the lineage."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from untrain.data.selection import SelectedRecords, read_exact_ids
from untrain.errors import InputError, format_values
from untrain.provenance.store import find_saved_directories
from untrain.provenance.supersession import KeyedRows
from untrain.queueing.roster import create_roster, merge_rosters, read_roster, write_roster
from untrain.queueing.state import QueueStore
from untrain.queueing.triage import PlannedRemoval, Triage, collect_removed_rows
from untrain.results.receipt import PreviousRequest
from untrain.results.requests import DeletionRequest, RequestOutcome
from untrain.tables.names import normalize_column_name
from untrain.tasks.data_split import RecordSelector

MAX_SUGGESTION_COUNT = 20


class EmptyBatchError(Exception):
    """No request needs a removal. It ends the call of `forget` before any training."""


@dataclass(kw_only=True)
class BatchSelector(RecordSelector):
    """`select` stores the outcome of each request that needs no removal, and leaves the others in `removals`.

    Attributes:
        tickets: The requests to assess.
        erased, trained_ids: As in `run_queue`.
        command: Stored once the data has proved readable, so that a wrong option is not remembered.
    """

    store: QueueStore
    erased: bool
    command: dict[str, Any] | None
    tickets: set[str] = field(default_factory=set)
    trained_ids: list[str] | None = None
    removals: list[PlannedRemoval] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def _update_roster(self, table: pd.DataFrame, id_column: str) -> pd.DataFrame:
        store, state = self.store, self.store.state
        is_same_column = normalize_column_name(state.id_column) == normalize_column_name(id_column)
        if state.current is not None and not is_same_column:
            raise InputError(
                f"The queue's subject ids are values of the column {state.id_column!r}, and this run has the id column "
                f"{id_column!r}. Earlier subjects would not be recognized, so use {state.id_column!r}."
            )
        stored = [read_roster(store.directory)] if state.id_column is not None and is_same_column else []
        roster = merge_rosters([*stored, table], create_roster(self.trained_ids or [], None, store.key))
        if not (stored and roster.equals(stored[0])):
            if not stored:  # the file must never be read as another column's
                store.update(id_column=None, has_trained_ids=False)
            write_roster(store.directory, roster)
        store.update(
            id_column=id_column,
            has_erased_rows=state.has_erased_rows or self.erased,
            has_trained_ids=store.state.has_trained_ids or self.trained_ids is not None,
            command=state.command if self.command is None else self.command,
        )
        return roster

    def _find_current_directory(self, chain: list[PreviousRequest]) -> str | None:
        if (current := self.store.state.current) is not None:
            return current.directory
        return next(map(str, find_saved_directories(chain[-1].model_after)), None) if chain else None

    def _list_notes(self, triage: Triage, subject_ids: list[str]) -> list[str]:
        notes, requests = [], self.store.state.requests
        similar = [request for request in requests if request.outcome is RequestOutcome.SIMILAR_ID]
        for request in similar[:MAX_SUGGESTION_COUNT]:
            indices = np.flatnonzero(triage.table["exact"].isin(triage.find_similar_subjects(request.subject)))
            if spellings := sorted({subject_ids[index] for index in indices}):
                notes.append(f"The id of the ticket {request.ticket!r} resembles {format_values(spellings, 3)}.")
        not_found = (request for request in requests if request.outcome is RequestOutcome.NOT_FOUND)
        if tickets := [request.ticket for request in not_found if triage.has_rows(request.subject)]:
            notes.append(
                f"The training data now has rows with the id of {format_values(tickets)}, which was not found earlier. "
                "They are trained on. If they are that subject's, list the ticket again."
            )
        return notes

    def select(self, rows: KeyedRows, chain: list[PreviousRequest]) -> SelectedRecords:
        store, id_column = self.store, str(rows.schema.id)
        subject_ids = read_exact_ids(rows.train, rows.schema)
        table = create_roster(subject_ids, rows, store.key)
        roster, current_directory = self._update_roster(table, id_column), self._find_current_directory(chain)
        triage = Triage(
            requests=store.state.requests,
            table=table,
            roster=roster,
            removed=collect_removed_rows(chain, id_column, is_saved=current_directory is not None),
            current_directory=current_directory,
            is_erased_allowed=self.erased,
            is_roster_complete=store.state.has_trained_ids or not store.state.has_erased_rows,
            key=store.key,
        )
        assessed = [triage.assess_request(request) for request in triage.requests if request.ticket in self.tickets]
        self.removals = [item for item in assessed if isinstance(item, PlannedRemoval)]
        store.update(item if isinstance(item, DeletionRequest) else item.request for item in assessed)
        self.notes = self._list_notes(triage, subject_ids)
        if not self.removals:
            raise EmptyBatchError
        return SelectedRecords(
            indices=np.unique(np.array([index for removal in self.removals for index in removal.indices], np.int64)),
            description=f"id, in the column {id_column!r}",
            erased_ids=sorted({removal.erased_id for removal in self.removals if removal.erased_id}),
        )
