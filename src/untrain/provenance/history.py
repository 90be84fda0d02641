"""The history of earlier requests, whose forget sets must be excluded from all later training."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.data.selection import SelectedRecords
from untrain.errors import InputError, format_count, warn_user
from untrain.models.weights import compute_weights_digest, get_tensor_state
from untrain.provenance.discovery import LineageQuery, find_lineages
from untrain.provenance.lineage import BRANCH_NOTE, Lineage
from untrain.provenance.receipts import RECEIPT_FILE, read_receipt, shorten_digest
from untrain.provenance.saved_index import collect_row_digests, read_index
from untrain.provenance.store import resolve_fingerprint
from untrain.provenance.subjects import find_subject_rows
from untrain.provenance.supersession import BRANCH_HINT, KeyedRows, LineagePosition, find_unmet_requests
from untrain.results.receipt import PreviousRequest
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import compute_document_digest

WEIGHTS_CHANGED_NOTE = (
    "The weights changed since the previous request, so its verdict may no longer hold. Its records stay out."
)


def find_result_directory(model: nn.Module, source: Path) -> Path | None:
    """Return the directory of `source` if its receipt is for the weights of `model`."""
    directory = source if source.is_dir() else source.parent
    if not (directory / RECEIPT_FILE).exists():
        return None
    receipt = read_receipt(directory / RECEIPT_FILE)
    return directory if compute_weights_digest(get_tensor_state(model)) in receipt.output_model_digests else None


@dataclass(frozen=True)
class RequestHistory:
    """The earlier requests that apply to a model.

    Attributes:
        removed_indices: The rows that they removed, and copies of those rows.
        unreadable_reason: Why those rows cannot be identified, if so. No model may then be released.
        added_indices: The rows of saved requests outside the chain, which `forget` removes too.
        checked_entries: The entries of the saved index that existed when the request was read.
        has_new_base: Whether the previous request retrained from other weights than this request's `base`.
        is_base_rejected: Whether it retrained from the same `base`, and its audit vetoed that.
        is_retain_set_unchanged: Whether the model is an exact retraining on this request's retain set, which `fit`
            may then reproduce.
        retained_sample: Digests of rows that the last request with training data retained.
    """

    chain: list[PreviousRequest] = field(default_factory=list)
    removed_indices: RecordIndices = field(default_factory=lambda: np.empty(0, np.int64))
    ledgers: tuple[ResidualArtifact, ...] = ()
    unreadable_reason: str | None = None
    notes: tuple[str, ...] = ()
    branch: str | None = None
    added_indices: RecordIndices = field(default_factory=lambda: np.empty(0, np.int64))
    lineage_position: LineagePosition = field(default_factory=LineagePosition)
    checked_entries: frozenset[str] = frozenset()
    has_new_base: bool = False
    is_base_rejected: bool = False
    is_retain_set_unchanged: bool = False
    retained_sample: tuple[str, ...] = ()

    @property
    def model_digests(self) -> list[str]:
        """The digests of the ancestor weights, oldest first."""
        ledger_digests = (artifact.ledger.weights for artifact in self.ledgers if artifact.ledger)
        return [*(request.model_before for request in self.chain), *ledger_digests]

    @property
    def method_names(self) -> tuple[str, ...]:
        """The names of the methods that changed the weights."""
        links = (link for link in self.chain if link.changed_since or link.model_after != link.model_before)
        return tuple("other training" if link.changed_since else link.method for link in links)

    def list_models_without_knowledge(self) -> list[str] | None:
        """Return the digests of the results that follow every request by `forget_set`, or None if there was none."""
        indices = [
            index
            for index, link in enumerate(self.chain)
            if not link.has_training_data and link.model_after != link.model_before
        ]
        return [link.model_after for link in self.chain[indices[-1] :]] if indices else None

    @property
    def subtracted_sums(self) -> dict[str, set[int]]:
        sums: dict[str, set[int]] = {}
        for ledger_id, indices in (pair for request in self.chain for pair in request.subtracted.items()):
            sums.setdefault(ledger_id, set()).update(indices)
        return sums


def _join_chains(lineages: list[Lineage], model_digests: list[str]) -> list[PreviousRequest]:
    """A request that is in two chains counts once, as the later chain has it."""
    links = []
    for lineage in lineages:
        *earlier, last = lineage.chain
        links += [*earlier, replace(last, changed_since=last.model_after not in model_digests)]
    return list(
        {
            (link.model_before, link.model_after, *link.records, *link.list_removed_ids()): link for link in links
        }.values()
    )


def _explain_unreadable(lineage: Lineage, rows: KeyedRows, *, has_training_data: bool) -> str | None:
    """Return why the records of `lineage` cannot be found in the data, and the fix; or None if they can."""
    if lineage.key_id != rows.key.id:
        return (
            f"Its receipt was made with the key {lineage.key_id}, not {rows.key.id}. Copy the file `key` from the "
            "machine that ran it into an empty directory, and point UNTRAIN_HOME at that."
        )
    if not lineage.chain:
        return "They are too many for the weights' metadata. Pass that request's result directory as `previous`."
    if not (has_training_data and lineage.retained_sample):  # the requests need not have a row in common
        return None
    known_rows = collect_row_digests(lineage.chain).union(map(shorten_digest, lineage.retained_sample))
    if rows.digest_set.isdisjoint(known_rows):
        return "Its data was encoded differently from this. Prepare the records as they were then."
    return None


def _follow_lineages(lineages: list[Lineage], model_digests: list[str], rows: KeyedRows) -> RequestHistory:
    if not lineages:
        return RequestHistory()
    chain = _join_chains(lineages, model_digests)
    links = (link for link in chain if link.id_column == str(rows.schema.id))
    same_rows = rows.find_rows(collect_row_digests(chain))
    same_ids = rows.find_ids({shorten_digest(digest) for link in links for digest in link.list_removed_ids()})
    indices = np.union1d(same_rows, same_ids)
    notes = [WEIGHTS_CHANGED_NOTE] if set(lineages[-1].models).isdisjoint(model_digests) else []
    if edited_count := len(indices) - len(same_rows):
        notes.append(f"Also excluded: {format_count(edited_count, 'row')} with a removed id and other content.")
    if len(subject_rows := np.setdiff1d(find_subject_rows(chain, rows.train, rows.schema, rows.key), indices)):
        indices = np.union1d(indices, subject_rows)
        notes.append(
            f"Also excluded: {format_count(len(subject_rows), 'row')} with a value that an earlier request selected."
        )
    ledgers = tuple(artifact for lineage in lineages for artifact in lineage.ledgers)
    return RequestHistory(
        chain,
        indices,
        ledgers,
        notes=tuple(notes),
        branch=lineages[-1].branch,
        retained_sample=tuple(lineages[-1].retained_sample),
    )


def _list_selected_digests(selected: SelectedRecords, rows: KeyedRows) -> list[str]:
    """Return what `collect_row_digests` will give for the present request."""
    return [*(rows.digests[index] for index in selected.indices), *map(shorten_digest, selected.erased_ids)]


def _apply_saved_requests(
    history: RequestHistory, query: LineageQuery, model_digests: list[str], rows: KeyedRows, selected: SelectedRecords
) -> RequestHistory:
    """Add the saved requests that apply to these weights or this data, and that the chain does not cover."""
    casts = filter(None, map(resolve_fingerprint, query.fingerprints))
    origins = frozenset([*model_digests, *casts, *(link.model_before for link in history.chain)])
    position = LineagePosition(origins, frozenset([history.branch]) if history.chain else None)
    requests = read_index().requests
    history = replace(history, lineage_position=position, checked_entries=frozenset(requests))
    if not requests:
        return history
    removed = collect_row_digests(history.chain).union(_list_selected_digests(selected, rows))
    excluded = np.union1d(selected.indices, history.removed_indices)
    unmet = find_unmet_requests(requests.values(), position, rows, removed, excluded)
    if unmet.rejection_reason is None and len(unmet.indices) == 0:
        return history
    # A note is saved with the result, so it names no directory: that may be named after the person.
    if not query.extends_request:
        note = (
            "A saved request removed other records of this data, which the reference models were trained on. So none "
            "of them is offered as a retrained model."
        )
        return replace(history, unreadable_reason=note, notes=(*history.notes, note))
    if unmet.rejection_reason is not None:
        raise InputError(unmet.rejection_reason)
    note = (
        f"Added to the request: {format_count(len(unmet.indices), 'row')} that a saved request removed, and that the "
        "starting weights may still hold."
    )
    warn_user(
        f"{note} That result is in {unmet.directory}. Start from its weights, and pass it as `previous` if they have "
        f"changed since. {BRANCH_HINT}"
    )
    return replace(history, added_indices=unmet.indices, notes=(*history.notes, note))


def _to_query(previous: Any) -> LineageQuery:
    return previous if isinstance(previous, LineageQuery) else LineageQuery(previous)


def read_history(
    previous: Any, model_digests: list[str], rows: KeyedRows, *, branch: bool, has_training_data: bool = True
) -> RequestHistory:
    """Return the chain that led to these weights, and where its records are now, even if the rows have moved.

    Args:
        previous: A `LineageQuery`; or the user's argument alone, where no model is released.
        branch: Whether to ignore a chain that cannot be read.
        has_training_data: False if `rows` are only a `forget_set` with its retain set.
    """
    lineages = find_lineages(_to_query(previous), model_digests)
    reasons = [_explain_unreadable(lineage, rows, has_training_data=has_training_data) for lineage in lineages]
    if any(reasons) and not branch:
        message = (
            "This model comes from an earlier request, whose records cannot be recognised and kept out. "
            f"{next(filter(None, reasons))} If none of them is in this data, pass Options(branch=True) or --branch."
        )
        return RequestHistory(unreadable_reason=message, notes=(message,))
    readable = [lineage for lineage, reason in zip(lineages, reasons, strict=True) if reason is None]
    return _follow_lineages(readable, model_digests, rows)


def locate_request(
    history: RequestHistory,
    previous: Any,
    model_digests: list[str],
    rows: KeyedRows,
    selected: SelectedRecords,
    *,
    branch: bool,
) -> RequestHistory:
    """Return `history` on a new branch, or with the saved requests outside its chain that apply to `selected`."""
    if history.unreadable_reason:
        return history
    if branch:
        selected_digests = sorted(_list_selected_digests(selected, rows))
        branch_id = shorten_digest(compute_document_digest([model_digests[0], selected_digests]))
        history = replace(history, branch=branch_id, lineage_position=LineagePosition(branches=frozenset()))
    elif (query := _to_query(previous)).models:
        history = _apply_saved_requests(history, query, model_digests, rows, selected)
    return history if history.branch is None else replace(history, notes=(*history.notes, BRANCH_NOTE))
