"""Decide what each request needs, from the training data, the roster and the lineage. Nothing is trained here."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import pandas as pd

from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.settlement import compute_current_verdict
from untrain.queueing.roster import UNKNOWN_ROW
from untrain.queueing.subjects import hash_unconfirmed_subject
from untrain.results.audit import Verdict
from untrain.results.receipt import PreviousRequest
from untrain.results.requests import DeletionRequest, RequestOutcome, SubjectKeys
from untrain.results.statement import OpenReason
from untrain.utils.io import digest_to_int

type RowKey = tuple[int, int]  # the `id` and the `row` of a roster entry


@dataclass
class RemovedRows:
    """What a lineage has removed from its last model. All digests are as in the roster.

    Attributes:
        exact, approximate: The rows of the requests that passed with each kind of verdict.
        erased: The subjects that an exact retraining removed without their rows.
        exact_ids: The ids of which an exact request left no row.
        named_ids: The ids that any request named, whatever its verdict.
    """

    exact: set[RowKey] = field(default_factory=set)
    approximate: set[RowKey] = field(default_factory=set)
    erased: set[int] = field(default_factory=set)
    exact_ids: set[int] = field(default_factory=set)
    named_ids: set[int] = field(default_factory=set)


def collect_removed_rows(chain: list[PreviousRequest], id_column: str, *, is_saved: bool) -> RemovedRows:
    """`is_saved` is whether a result directory has the last model. Without one, no removal can be cited."""
    removed = RemovedRows()
    for index, link in enumerate(chain):
        if link.id_column != id_column:
            continue
        erased = {digest_to_int(item.id) for item in link.subjects if item.column == id_column and not item.records}
        removed.named_ids.update(erased, (digest_to_int(record.id) for record in link.records))
        records = (record for record in link.records if not record.copy_retained)
        rows = ((digest_to_int(record.id), digest_to_int(record.row)) for record in records)
        verdict = compute_current_verdict(chain, index) if is_saved and not chain[-1].changed_since else None
        if verdict is Verdict.NO_LEAK_FOUND:
            removed.approximate.update(rows)
        elif verdict is Verdict.EXACT:
            removed.exact.update(rows)
            # Only a request with this id column excludes the subject's later rows.
            if all(later.id_column == id_column for later in chain[index:]):
                removed.erased.update(erased)
                whole = (record for record in link.records if not (record.id_retained or record.copy_retained))
                removed.exact_ids.update(digest_to_int(record.id) for record in whole)
    return removed


@dataclass(frozen=True)
class PlannedRemoval:
    """A request of a batch.

    Attributes:
        indices: Its rows in the training data, except those that are already removed; and those that have another
            id now.
        erased_id: What the receipt stores for its rows that have left the training data, if any have.
        outcome: Its outcome if the batch passes.
    """

    request: DeletionRequest
    indices: list[int]
    erased_id: str | None = None
    outcome: RequestOutcome = RequestOutcome.REMOVED


def _group_by(frame: pd.DataFrame, column: str, keys: Iterable[int]) -> dict[int, list[Any]]:
    groups = defaultdict(list)
    for entry in frame[frame[column].isin(list(keys))].itertuples():
        groups[getattr(entry, column)].append(entry)
    return groups


@dataclass(kw_only=True)
class Triage:
    """Matches requests to rows.

    Attributes:
        requests: All requests of the queue.
        table, roster: The roster of this run's training data, with its row indices, and that of all runs.
        current_directory: The result that has the lineage's last model.
        is_erased_allowed: Whether this run retrains exactly, and so needs no rows.
        is_roster_complete: Whether every subject that the first model was trained on is in the roster.
    """

    requests: list[DeletionRequest]
    table: pd.DataFrame
    roster: pd.DataFrame
    removed: RemovedRows
    current_directory: str | None
    is_erased_allowed: bool
    is_roster_complete: bool
    key: ReceiptKey

    def __post_init__(self) -> None:
        subjects_by_outcome = defaultdict(set)
        for request in self.requests:
            subjects_by_outcome[request.outcome].add(digest_to_int(request.subject.exact))
        self._requested = set[int]().union(*subjects_by_outcome.values())
        self._done = subjects_by_outcome[RequestOutcome.REMOVED] | subjects_by_outcome[RequestOutcome.ALREADY_REMOVED]
        # A batch can pass while its audit has no evidence for one subject, so the verdict alone settles nobody.
        self._audited = subjects_by_outcome[RequestOutcome.REMOVED] - subjects_by_outcome[RequestOutcome.AUDIT_FAILED]
        removals = (request for request in self.requests if request.outcome is RequestOutcome.REMOVED)
        self._removals = {digest_to_int(request.subject.exact): request for request in removals}
        self._table_entries = _group_by(self.table, "exact", self._requested)
        self._roster_entries = _group_by(self.roster, "exact", self._requested)
        subjects = [request.subject for request in self.requests]
        forms = {digest_to_int(digest) for subject in subjects for digest in (subject.folded, subject.loose)}
        self._entries_by_folded = _group_by(self.roster, "folded", forms)
        self._entries_by_loose = _group_by(self.roster, "loose", forms)

    def has_rows(self, subject: SubjectKeys) -> bool:
        return digest_to_int(subject.exact) in self._table_entries

    def _is_known(self, exact: int) -> bool:
        return exact in self._roster_entries or exact in self.removed.named_ids or exact in self._done

    def find_similar_subjects(self, subject: SubjectKeys) -> set[int]:
        """Return the subjects that `subject` may stand for. If it is known itself, those that no request names.

        An id that only a list of trained ids has may lack the prefix that the training data gives it.
        """
        exact, folded, loose = map(digest_to_int, (subject.exact, subject.folded, subject.loose))
        entries = self._entries_by_folded.get(folded, [])
        own_rows = {entry.row for entry in self._roster_entries.get(exact, ())}
        if not self._is_known(exact) or own_rows == {UNKNOWN_ROW}:
            entries = [*entries, *self._entries_by_folded.get(loose, ()), *self._entries_by_loose.get(folded, ())]
        subjects = {entry.exact for entry in entries}
        return subjects - self._requested if self._is_known(exact) else subjects

    def _is_removed(self, entry: Any) -> bool:
        row = entry.id, entry.row
        return row in self.removed.exact or (entry.exact in self._audited and row in self.removed.approximate)

    def _list_missing_rows(self, exact: int) -> list[int]:
        """Return the digests of the subject's rows that a model may hold, and that the training data lacks."""
        if exact in self.removed.erased:
            return []
        if not (entries := self._roster_entries.get(exact)):  # it is known from the lineage alone
            return [] if exact in self.removed.exact_ids else [UNKNOWN_ROW]
        present = {entry.row for entry in self._table_entries.get(exact, ())}
        if exact in self.removed.exact_ids:  # a list of trained ids may be older than that removal
            present.add(UNKNOWN_ROW)
        missing = (entry for entry in entries if entry.row not in present and not self._is_removed(entry))
        return [row for _, row in {(entry.id, entry.row) for entry in missing}]

    @cached_property
    def _table_entries_by_rare_content(self) -> dict[int, list[Any]]:
        """Group the rows whose content a requested subject has had, and at most one other subject."""
        owners = self.roster[["content", "exact"]].drop_duplicates()
        rare = owners[owners["content"].map(owners["content"].value_counts()) <= 2]
        return _group_by(self.table, "content", rare["content"][rare["exact"].isin(list(self._requested))])

    def _find_renamed_rows(self, exact: int, missing_rows: list[int]) -> set[int]:
        """Return the indices of `missing_rows` under another id, as when a database erases only the id of a row."""
        contents = {entry.content for entry in self._roster_entries.get(exact, ()) if entry.row in missing_rows}
        entries = (entry for content in contents for entry in self._table_entries_by_rare_content.get(content, ()))
        return {entry.Index for entry in entries if not self._is_removed(entry)}

    def _assess_unknown(self, request: DeletionRequest) -> DeletionRequest | PlannedRemoval:
        request = replace(request, row_count=None)
        if self.is_roster_complete:
            return set_outcome(request, RequestOutcome.NOT_FOUND)
        erased_id = hash_unconfirmed_subject(request.subject, self.key)
        if digest_to_int(erased_id) in self.removed.erased:
            return set_outcome(request, RequestOutcome.UNCONFIRMED_ID, self.current_directory)
        if not self.is_erased_allowed:
            return set_outcome(request, RequestOutcome.ROWS_ERASED)
        return PlannedRemoval(_mark_as_planned(request), [], erased_id, RequestOutcome.UNCONFIRMED_ID)

    def _mark_as_already_removed(self, request: DeletionRequest) -> DeletionRequest:
        """After an approximate removal, it cites the audit of that removal, with the rows that had no evidence."""
        exact, request = digest_to_int(request.subject.exact), replace(request, row_count=None)
        removed_entries = filter(self._is_removed, self._roster_entries.get(exact, ()))
        if all((entry.id, entry.row) in self.removed.exact for entry in removed_entries):
            request = replace(request, verdict=Verdict.EXACT)
            return set_outcome(request, RequestOutcome.ALREADY_REMOVED, self.current_directory)
        removal = self._removals[exact]
        request = replace(request, verdict=removal.verdict, unconfirmed_row_count=removal.unconfirmed_row_count)
        return set_outcome(request, RequestOutcome.ALREADY_REMOVED, removal.result)

    def assess_request(self, request: DeletionRequest) -> DeletionRequest | PlannedRemoval:
        """Return the request with its outcome if it takes no part in a batch, and otherwise its part."""
        exact = digest_to_int(request.subject.exact)
        if not request.is_id_confirmed and self.find_similar_subjects(request.subject):
            return set_outcome(replace(request, row_count=None), RequestOutcome.SIMILAR_ID)
        if not self._is_known(exact):
            return self._assess_unknown(request)
        indices = [entry.Index for entry in self._table_entries.get(exact, ()) if not self._is_removed(entry)]
        missing_rows = self._list_missing_rows(exact)
        if not indices and not missing_rows:
            return self._mark_as_already_removed(request)
        request = replace(request, row_count=None if UNKNOWN_ROW in missing_rows else len(indices) + len(missing_rows))
        if missing_rows and not self.is_erased_allowed:
            return set_outcome(request, RequestOutcome.ROWS_ERASED)
        indices = sorted({*indices, *self._find_renamed_rows(exact, missing_rows)})
        return PlannedRemoval(_mark_as_planned(request), indices, request.subject.exact if missing_rows else None)


def set_outcome(
    request: DeletionRequest, outcome: RequestOutcome, result: str | None = None, failure: OpenReason | None = None
) -> DeletionRequest:
    """A request that keeps its outcome keeps its date of closing."""
    closed = None if outcome.is_open else request.closed if outcome is request.outcome else date.today()
    return replace(request, outcome=outcome, closed=closed, result=result, failure=failure)


def _mark_as_planned(request: DeletionRequest) -> DeletionRequest:
    return request if request.outcome is RequestOutcome.AUDIT_FAILED else set_outcome(request, RequestOutcome.PENDING)
