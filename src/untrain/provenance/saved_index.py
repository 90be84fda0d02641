"""The index of saved requests in UNTRAIN_HOME: one file, so that a lookup opens no receipt."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from untrain.errors import InputError, UntrainError
from untrain.provenance.lineage import Lineage
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, get_home_directory, read_receipt, shorten_digest
from untrain.provenance.store import find_receipt, find_saved_directories, list_saved_models
from untrain.results.receipt import PreviousRequest, Receipt
from untrain.utils.io import compute_document_digest, read_json, write_json

INDEX_FORMAT = "untrain.index/1"
INDEX_FILE = "saved/index.json"
LOCK_FILE = "saved/index.lock"


def collect_row_digests(chain: list[PreviousRequest]) -> set[str]:
    """A subject whose rows were erased counts as one row that no data has, so that its request supersedes too."""
    erased_ids = (subject.id for link in chain for subject in link.subjects if not subject.records)
    return set(map(shorten_digest, [*(record.row for link in chain for record in link.records), *erased_ids]))


@dataclass(frozen=True)
class SavedRequest:
    """One request in the chain of a saved result.

    Attributes:
        origins: Digests of the weights that the chain started from, and of those that this request started from.
        rows: Shortened keyed digests of the removed rows.
        ids: Those of the ids that no retained row had.
        directory: The newest saved result that covers this request.
    """

    origins: list[str]
    branch: str | None
    id_column: str | None
    rows: list[str]
    ids: list[str]
    retained_sample: list[str]
    directory: str


@dataclass(frozen=True)
class SavedIndex:
    """`models` are the digests of the weights that `requests` made. Results of one request share its entry."""

    format: str = INDEX_FORMAT
    models: list[str] = field(default_factory=list)
    requests: dict[str, SavedRequest] = field(default_factory=dict)

    def add_results(self, results: list[tuple[Receipt, Path]]) -> "SavedIndex":
        """Return a copy that also has these receipts, oldest first, each with the directory that it was saved in."""
        models, requests = set(self.models), dict(self.requests)
        for receipt, directory in results:
            lineage = Lineage.from_receipt(receipt)
            models.update(lineage.models, (link.model_after for link in lineage.chain))
            for link in lineage.chain:
                origins = [lineage.chain[0].model_before, link.model_before]
                rows = sorted(collect_row_digests([link]))
                ids = sorted(set(map(shorten_digest, link.list_removed_ids())))
                entry_id = shorten_digest(compute_document_digest([origins, lineage.branch, link.id_column, rows]))
                sample = requests.pop(entry_id).retained_sample if entry_id in requests else lineage.retained_sample
                requests[entry_id] = SavedRequest(
                    origins=origins,
                    branch=lineage.branch,
                    id_column=link.id_column,
                    rows=rows,
                    ids=ids if link.id_column is not None else [],
                    retained_sample=list(map(shorten_digest, sample)),
                    directory=os.fsencode(directory).decode(errors="replace"),
                )
        return SavedIndex(INDEX_FORMAT, sorted(models), requests)


def _read_index_file() -> SavedIndex:
    if not (path := get_home_directory() / INDEX_FILE).exists():
        return SavedIndex()
    try:
        return read_json(path, SavedIndex, INDEX_FORMAT)
    except InputError as error:
        raise InputError(f"{error} If the index is deleted, it is rebuilt from the stored receipts.") from error


def _find_unindexed_results(index: SavedIndex) -> list[tuple[Receipt, Path]]:
    """Return the results that were saved before the index existed, oldest first."""
    results, key = [], ReceiptKey()
    for model_digest in sorted(set(list_saved_models()) - set(index.models)):
        directories = find_saved_directories(model_digest)
        receipt = find_receipt(model_digest)
        if receipt is None and directories:
            receipt = read_receipt(directories[0] / RECEIPT_FILE)
        if receipt is not None and receipt.key_id == key.id:
            results.append((receipt, directories[0] if directories else Path("(moved or deleted)")))
    return sorted(results, key=lambda result: result[0].created)


def write_index(index: SavedIndex) -> None:
    """Call it inside `lock_index`."""
    try:
        write_json(get_home_directory() / INDEX_FILE, index)
    except OSError as error:
        raise UntrainError(
            f"Cannot update {get_home_directory() / INDEX_FILE}: {error}. Without it a later request could bring "
            "the records back, so nothing was saved. Free disk space there, or set UNTRAIN_HOME."
        ) from error


@contextmanager
def lock_index() -> Iterator[SavedIndex]:
    """Yield the current index, which no other process changes until the block ends."""
    (get_home_directory() / LOCK_FILE).parent.mkdir(0o700, exist_ok=True)
    with FileLock(get_home_directory() / LOCK_FILE, mode=0o600):
        index = _read_index_file()
        if results := _find_unindexed_results(index):
            index = index.add_results(results)
            with suppress(UntrainError):  # they are found again on the next read
                write_index(index)
        yield index


def read_index() -> SavedIndex:
    """Return the current index. It waits for the lock only if results must be added."""
    index = _read_index_file()
    if not _find_unindexed_results(index):
        return index
    with lock_index() as updated:
        return updated
