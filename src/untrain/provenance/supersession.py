"""Supersession: a saved request applies to every later result on the same weights or data, except on other branches."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.data.selection import RecordSet, get_record_ids
from untrain.errors import InputError, UntrainError, format_count
from untrain.provenance.id_lookup import list_case_variants
from untrain.provenance.receipts import ReceiptKey, shorten_digest
from untrain.provenance.saved_index import SavedIndex, SavedRequest, collect_row_digests, lock_index, write_index
from untrain.provenance.store import record_saved_directory
from untrain.results.receipt import Receipt
from untrain.utils.io import StrPath


@dataclass(frozen=True)
class KeyedRows:
    """All digests are shortened. They are computed on first use, since a first request needs none."""

    train: RecordSet
    schema: Schema
    key: ReceiptKey

    @cached_property
    def digests(self) -> list[str]:
        return [shorten_digest(self.key.hash_row(fingerprint)) for fingerprint in self.train.fingerprints]

    @cached_property
    def _alias_digests(self) -> list[tuple[int, str]]:
        """Pairs of a row's index and the digest that it would have in another format."""
        aliases = getattr(self.train, "alias_fingerprints", ())
        return [(index, shorten_digest(self.key.hash_row(fingerprint))) for index, fingerprint in aliases]

    @cached_property
    def digest_set(self) -> frozenset[str]:
        return frozenset([*self.digests, *(digest for _, digest in self._alias_digests)])

    @property
    def id_column(self) -> str | None:
        return None if self.schema.id is None else str(self.schema.id)

    def find_rows(self, row_digests: Set[str]) -> RecordIndices:
        pairs = chain(enumerate(self.digests), self._alias_digests)
        return np.unique(np.array([index for index, digest in pairs if digest in row_digests], np.int64))

    def find_ids(self, id_digests: Set[str]) -> RecordIndices:
        """Return the rows that have one of these ids, in any letter case.

        A digest is of one spelling. It is found if that spelling is in the data, or is a case variant of one that is.
        """
        names = get_record_ids(np.arange(len(self.train)), self.train, self.schema) if id_digests else []
        matched = {
            name.casefold()
            for name in set(names)
            if any(shorten_digest(self.key.hash_id(variant)) in id_digests for variant in list_case_variants(name))
        }
        return np.flatnonzero([name.casefold() in matched for name in names])


MIN_SHARED_ROWS = 2  # unrelated datasets may share one row, such as a blank image
BRANCH_HINT = "For a separate lineage that ignores the saved result, pass Options(branch=True) or --branch."


@dataclass(frozen=True)
class LineagePosition:
    """What determines which saved requests apply to a model.

    Attributes:
        origins: Digests of its weights, of their casts, and of its ancestors.
        branches: The branches whose requests apply. None means all, for a model with no known lineage.
    """

    origins: frozenset[str] = frozenset()
    branches: frozenset[str | None] | None = None

    def has_common_origin(self, request: SavedRequest) -> bool:
        return not self.origins.isdisjoint(request.origins)

    def find_unmet(self, requests: Iterable[SavedRequest], removed: Set[str], present: Set[str]) -> list[SavedRequest]:
        """Return the applicable requests that have a row outside `removed`. `present` are the data's row digests."""

        def shares_data(request: SavedRequest) -> bool:
            return sum(row in present for row in (*request.rows, *request.retained_sample)) >= MIN_SHARED_ROWS

        return [
            request
            for request in requests
            if (self.branches is None or request.branch in self.branches)
            and not all(row in removed for row in request.rows)
            and (self.has_common_origin(request) or shares_data(request))
        ]


@dataclass(frozen=True)
class UnmetRequests:
    """The saved requests that are not known to have been applied to a model.

    Attributes:
        indices: Their rows in the training data, except those that are already removed.
        directory: The newest result that covers some of `indices`.
        rejection_reason: Why they cannot be applied to the model, if so.
    """

    indices: RecordIndices
    directory: str | None = None
    rejection_reason: str | None = None


def find_unmet_requests(
    requests: Iterable[SavedRequest],
    position: LineagePosition,
    rows: KeyedRows,
    removed: Set[str],
    excluded: RecordIndices,
) -> UnmetRequests:
    """`removed` are the row digests of the model's chain and of the present request, and `excluded` their indices."""
    unmet = position.find_unmet(requests, removed, rows.digest_set)
    for request in filter(position.has_common_origin, reversed(unmet)):
        if missing_count := sum(row not in removed and row not in rows.digest_set for row in request.rows):
            reason = (
                f"These weights are superseded by the result saved in {request.directory}. They still hold "
                f"{format_count(missing_count, 'record')} that it removed, which cannot be removed again without their "
                f"rows in the training data. Start from that result's weights. {BRANCH_HINT}"
            )
            return UnmetRequests(np.empty(0, np.int64), request.directory, reason)
    row_digests = {row for request in unmet for row in request.rows if row not in removed}
    id_digests = {name for request in unmet if request.id_column == rows.id_column for name in request.ids}
    indices = np.setdiff1d(np.union1d(rows.find_rows(row_digests), rows.find_ids(id_digests)), excluded)
    present = [request for request in unmet if not rows.digest_set.isdisjoint(request.rows)] or unmet
    return UnmetRequests(indices, present[-1].directory if present else None)


@dataclass(frozen=True, repr=False)
class PendingSave:
    """What `register_save` needs to check a result against the requests that were saved after it was computed."""

    position: LineagePosition
    checked_entries: frozenset[str]
    retained_fingerprints: list[bytes]

    def validate_not_superseded(self, receipt: Receipt, requests: dict[str, SavedRequest], key: ReceiptKey) -> None:
        newer = [request for entry_id, request in requests.items() if entry_id not in self.checked_entries]
        if not newer:
            return
        present = {shorten_digest(key.hash_row(fingerprint)) for fingerprint in self.retained_fingerprints}
        removed = collect_row_digests(receipt.build_request_chain())
        for request in reversed(self.position.find_unmet(newer, removed, present)):
            if self.position.has_common_origin(request) or not present.isdisjoint(set(request.rows) - removed):
                raise InputError(
                    f"After this result was computed, the result in {request.directory} was saved. This one still "
                    "holds records that the other removed, so nothing was saved. Run the request again, from that "
                    f"result's weights. {BRANCH_HINT}"
                )


@contextmanager
def register_save(receipt: Receipt, pending: PendingSave, output_directory: StrPath) -> Iterator[None]:
    """Enter the result in the index around the block that saves it, or raise InputError if it would fork a lineage.

    The entry is written first, so that a killed process leaves no saved result that later requests would miss.
    """
    key, directory = ReceiptKey(), Path(output_directory).expanduser().resolve()
    if receipt.key_id != key.id:  # UNTRAIN_HOME has changed, and its key cannot match these digests
        yield
        return
    with lock_index() as index:
        updated = index.add_results([(receipt, directory)])
        is_copy = receipt.model_after in index.models and updated.requests.keys() == index.requests.keys()
        if not is_copy:  # of a saved result, or of an ancestor of one
            pending.validate_not_superseded(receipt, index.requests, key)
            write_index(updated)
        try:
            yield
        except BaseException:
            with suppress(UntrainError):
                write_index(index)
            raise
        record_saved_directory(directory, receipt.output_model_digests)


def withdraw_save(directory: Path) -> None:
    """Delete the entries that `register_save` wrote for `directory`, if a kill left that unsaved."""
    with lock_index() as index:
        requests = {name: request for name, request in index.requests.items() if request.directory != str(directory)}
        if len(requests) < len(index.requests):
            # Without `models`, the next read indexes each saved result again, which restores the earlier requests.
            write_index(SavedIndex(requests=requests))
