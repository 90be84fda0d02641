"""The private state in UNTRAIN_HOME: receipts by weights digest, saved and purged locations, and the model cache."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from untrain.errors import InputError, UntrainError
from untrain.ledger.storage import is_ledger_present
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, get_home_directory, read_receipt, sign_receipt
from untrain.results.receipt import Receipt
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import atomic_file, digest_to_int, write_json

SEEN_ROWS_FILE = "seen.safetensors"
CHECKPOINTS_DIRECTORY = "checkpoints"  # in the cache


def _get_receipt_path(name: str) -> Path:
    return get_home_directory() / "receipts" / f"{name}.json"


def store_receipt(receipt: Receipt) -> None:
    """Store a receipt under the digests of its weights, so that a later request on them finds it automatically."""
    receipt = sign_receipt(receipt, ReceiptKey())
    try:
        for path in map(_get_receipt_path, receipt.output_model_digests):
            path.parent.mkdir(0o700, exist_ok=True)
            write_json(path, receipt)
    except OSError as error:
        raise UntrainError(
            f"Cannot store the receipt in {get_home_directory()}: {error}. Without it a later request could bring "
            "the records back, so no model was kept. Free disk space there, or set UNTRAIN_HOME."
        ) from error


def find_receipt(model_digest: str) -> Receipt | None:
    path = _get_receipt_path(model_digest)
    return read_receipt(path) if path.exists() else None


def store_fingerprints(model_digest: str, fingerprints: list[str]) -> None:
    """Map cast fingerprints to a weights digest. The first digest that is stored for a fingerprint is kept."""
    with suppress(OSError):  # a saved request is still recognized by its rows
        (directory := get_home_directory() / "fingerprints").mkdir(0o700, exist_ok=True)
        for fingerprint in fingerprints:
            if resolve_fingerprint(fingerprint) is None:
                (directory / fingerprint).write_text(model_digest)


def resolve_fingerprint(fingerprint: str) -> str | None:
    """Return the digest of the weights that have this fingerprint, as they are or after a cast."""
    path = get_home_directory() / "fingerprints" / fingerprint
    return (path.read_text() or None) if path.exists() else None


def record_saved_directory(directory: Path, model_digests: list[str]) -> None:
    """Record where weights were saved, so that `purge` can list the directories of earlier requests."""
    for digest in model_digests:
        with suppress(OSError):
            (get_home_directory() / "saved").mkdir(0o700, exist_ok=True)
            (entries := get_home_directory() / "saved" / digest).mkdir(exist_ok=True)
            (entries / hashlib.sha256(bytes(directory)).hexdigest()[:16]).write_bytes(bytes(directory))


def list_saved_models() -> list[str]:
    """Return the digests of all weights that `record_saved_directory` has recorded."""
    return [path.name for path in (get_home_directory() / "saved").glob("[0-9a-f]*")]


def _may_contain_model(directory: Path, model_digest: str) -> bool:
    """Return False if the result in `directory` was deleted or replaced by another."""
    try:
        return model_digest in read_receipt(directory / RECEIPT_FILE).output_model_digests
    except InputError:
        return (directory / RECEIPT_FILE).exists()


def find_saved_directories(model_digest: str) -> list[Path]:
    entries = (get_home_directory() / "saved").glob(f"{model_digest}/*")
    directories = (Path(entry.read_text(errors="surrogateescape")) for entry in entries)
    return [directory for directory in directories if _may_contain_model(directory, model_digest)]


def _get_purge_marker_path(artifact: ResidualArtifact) -> Path:
    """The marker depends on the path too, since a copy of a ledger has the same id."""
    name = hashlib.sha256(f"{artifact.ledger and artifact.ledger.id} {artifact.path}".encode()).hexdigest()
    return get_home_directory() / "purged" / name


def mark_purged(artifact: ResidualArtifact) -> None:
    _get_purge_marker_path(artifact).parent.mkdir(0o700, exist_ok=True)
    _get_purge_marker_path(artifact).touch()


def is_purged(artifact: ResidualArtifact) -> bool:
    """Return whether `purge` deleted the ledger. One that is missing for another reason may have been moved."""
    return _get_purge_marker_path(artifact).exists() and not is_ledger_present(artifact)


def get_cache_directory() -> Path:
    return get_home_directory() / "cache"


def _encode_row_digests(rows: Iterable[str]) -> np.typing.NDArray[np.int64]:
    return np.fromiter(map(digest_to_int, rows), np.int64)


def record_seen_rows(directory: Path, fingerprints: list[bytes]) -> None:
    """Record which rows the models in a cache directory were trained on."""
    rows = _encode_row_digests(map(ReceiptKey().hash_row, fingerprints))
    with suppress(OSError, SafetensorError):
        rows = np.union1d(rows, load_file(directory / SEEN_ROWS_FILE)["rows"])
    with atomic_file(directory / SEEN_ROWS_FILE) as staging:
        save_file({"rows": rows}, staging)


def find_cache_directories(rows: Iterable[str]) -> Iterator[Path]:
    """Yield the cache directories whose models were, or may have been, trained on one of the row digests `rows`."""
    encoded_rows = _encode_row_digests(rows)
    for directory in sorted(filter(Path.is_dir, get_cache_directory().glob("*/*/*"))):
        with suppress(OSError, SafetensorError):
            if not np.isin(load_file(directory / SEEN_ROWS_FILE)["rows"], encoded_rows).any():
                continue
        yield directory
