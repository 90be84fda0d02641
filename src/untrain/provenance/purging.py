"""`untrain.purge`: list the artifacts that still contain removed records, and delete those that untrain wrote."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from untrain.errors import InputError, UntrainError
from untrain.ledger.storage import delete_ledger, is_ledger_present
from untrain.provenance.receipts import RECEIPT_FILE, find_receipt_key, get_home_directory, read_receipt
from untrain.provenance.saved_index import collect_row_digests, read_index
from untrain.provenance.store import (
    CHECKPOINTS_DIRECTORY,
    find_cache_directories,
    find_saved_directories,
    get_cache_directory,
    is_purged,
    mark_purged,
)
from untrain.results.provenance import PurgeResult
from untrain.results.receipt import STALE_SHARD_DESCRIPTION, Receipt
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import StrPath

LEDGER_CONSEQUENCE = (
    "The ledger at {} will be unusable: later requests lose `amnesiac`, `rewind` and its default budget, and "
    "`influence` its checkpoints. `auto` needs none of them."
)
CACHE_CONSEQUENCE = "A later audit trains the models that it needs again."
SHARDS_CONSEQUENCE = "The ensemble at {} will load only with the `weights` of this request, or of a later one."
CACHE_DESCRIPTIONS = {
    "references": "Reference models",
    "shadows": "The scores that shadow models gave the records",
    CHECKPOINTS_DIRECTORY: "The checkpoint of an interrupted request",
}


@dataclass(frozen=True)
class _Deletion:
    artifact: ResidualArtifact
    consequence: str
    delete: Callable[[], object]


def _delete_ledger(ledger: ResidualArtifact) -> None:
    mark_purged(ledger)
    if is_ledger_present(ledger):  # a link to it may have been listed too
        delete_ledger(Path(ledger.path or "").resolve())


def _plan_deletions(receipt: Receipt) -> Iterator[_Deletion]:
    for artifact in receipt.still_held_by:
        path = Path(artifact.path or "")
        if is_ledger_present(artifact):
            yield _Deletion(artifact, LEDGER_CONSEQUENCE.format(path), partial(_delete_ledger, artifact))
        elif artifact.what == STALE_SHARD_DESCRIPTION and path.exists():  # its name is a digest of its training records
            yield _Deletion(artifact, SHARDS_CONSEQUENCE.format(path.parent), path.unlink)
    chain = receipt.build_request_chain()
    row_digests = [record.row for link in chain for record in link.records]
    if any(not subject.records for link in chain for subject in link.subjects):
        row_digests += receipt.retained_sample  # erased rows have no digest, so any model of this data may hold them
    for directory in find_cache_directories(row_digests):
        description = CACHE_DESCRIPTIONS.get(directory.parent.parent.name, "Models")
        artifact = ResidualArtifact(f"{description}, in untrain's cache", str(directory))
        yield _Deletion(artifact, CACHE_CONSEQUENCE, partial(shutil.rmtree, directory))


def _find_superseded_directories(receipt: Receipt) -> Iterator[Path]:
    """Yield the saved results outside the chain whose requests this one covers, and that hold some of its records."""
    removed = collect_row_digests(receipt.build_request_chain())
    covered = (request for request in read_index().requests.values() if removed.issuperset(request.rows))
    for directory in {Path(request.directory) for request in covered}:
        with suppress(InputError):  # it was moved or deleted
            if not removed <= collect_row_digests(read_receipt(directory / RECEIPT_FILE).build_request_chain()):
                yield directory


def _find_unmanaged_artifacts(receipt: Receipt, managed: list[ResidualArtifact]) -> Iterator[ResidualArtifact]:
    for artifact in receipt.still_held_by:
        path = Path(artifact.path or "")
        if artifact in managed or is_purged(artifact):
            continue
        if artifact.ledger:
            yield replace(artifact, what="A ledger that was damaged, moved or deleted. If it still exists, delete it")
        elif artifact.path is None or (path.exists() and not path.is_relative_to(get_cache_directory())):
            yield artifact
    digests = {digest for link in receipt.build_request_chain() for digest in (link.model_before, link.model_after)}
    directories = {path for digest in digests - {receipt.model_after} for path in find_saved_directories(digest)}
    for directory in sorted(directories.union(_find_superseded_directories(receipt))):
        yield ResidualArtifact("The weights that an earlier request saved, which may be in use", str(directory))


def purge(folder: StrPath, *, delete: bool = False) -> PurgeResult:
    """List the artifacts that still contain the records of a chain of requests, and optionally delete untrain's.

    Args:
        folder: A directory that `forget` wrote. It contains no records itself, and is kept.
        delete: Whether to delete the ledgers, cached models and SISA checkpoints. This cannot be undone.

    Returns:
        The artifacts that untrain wrote (`own`), those for the user to delete (`others`), and the consequences.

    Raises:
        InputError: If the receipt is missing, was changed, or was not signed with the key in UNTRAIN_HOME.
        UntrainError: If a file cannot be deleted.
    """
    receipt = read_receipt(Path(folder).expanduser() / RECEIPT_FILE)
    if find_receipt_key(receipt) is None:
        raise InputError(
            f"The receipt was not made with the key in {get_home_directory()}. Its paths cannot be trusted, so "
            "nothing is deleted. Point UNTRAIN_HOME at its key."
        )
    deletions = list(_plan_deletions(receipt))
    managed = [deletion.artifact for deletion in deletions]
    unmanaged = list(_find_unmanaged_artifacts(receipt, managed))
    for index, deletion in enumerate(deletions if delete else ()):
        try:
            deletion.delete()
        except OSError as error:
            deleted = ", ".join(str(artifact.path) for artifact in managed[:index]) or "nothing"
            raise UntrainError(
                f"Cannot delete {deletion.artifact.path}: {error}. Fix that and retry. Deleted so far: {deleted}."
            ) from error
    return PurgeResult(managed, unmanaged, delete, list(dict.fromkeys(deletion.consequence for deletion in deletions)))
