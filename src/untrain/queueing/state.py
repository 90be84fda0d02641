"""A queue's directory: its state, changed atomically under a lock, and the two-phase commit of a batch."""

import hashlib
import hmac
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from untrain.errors import InputError, UntrainError
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, read_receipt
from untrain.provenance.store import record_saved_directory
from untrain.provenance.supersession import withdraw_save
from untrain.results.receipt import Receipt
from untrain.results.requests import QUEUE_FORMAT, DeletionRequest, QueueState, SavedModel
from untrain.utils.io import BLANK_DIGEST, StrPath, atomic_file, read_json, to_json
from untrain.utils.progress import report_status

STATE_FILE = "queue.json"
LOCK_FILE = ".lock"
STATEMENTS_DIRECTORY = "statements"


def read_state(directory: Path) -> QueueState:
    if not (directory / STATE_FILE).exists():
        raise InputError(f"There is no queue in {directory}: it has no {STATE_FILE}. Check the path.")
    return read_json(directory / STATE_FILE, QueueState, QUEUE_FORMAT)


def _compute_seal(unsealed_content: bytes, key: ReceiptKey) -> str:
    return key.sign_lineage_digest(hashlib.sha256(unsealed_content).hexdigest())


def _read_sealed_state(directory: Path, key: ReceiptKey) -> QueueState:
    state, path = read_state(directory), directory / STATE_FILE
    if state.key_id != key.id:
        raise InputError(
            f"The queue in {directory} was made with the key {state.key_id}, not {key.id}, so its ids cannot be "
            "matched. Point UNTRAIN_HOME at the directory that has that key."
        )
    content = path.read_bytes().replace(state.seal.encode(), BLANK_DIGEST.encode()) if state.seal else b""
    if not hmac.compare_digest(state.seal.encode(), _compute_seal(content, key).encode()):
        raise InputError(f"{path} was changed, so neither its outcomes nor its MODEL can be trusted. Restore it.")
    return state


@dataclass
class QueueStore:
    """A locked queue. `state` always equals the content of its file."""

    directory: Path
    key: ReceiptKey
    state: QueueState

    def update(self, changed_requests: Iterable[DeletionRequest] = (), **changes: Any) -> None:
        """Write the state with `changes`, and with `changed_requests` in place of those with the same tickets."""
        requests = {request.ticket: request for request in self.state.requests}
        changed = {request.ticket: request for request in changed_requests if requests.get(request.ticket) != request}
        state = replace(self.state, requests=list((requests | changed).values()), **changes)
        state = replace(state, stale_statements=list(dict.fromkeys([*state.stale_statements, *changed])))
        if state == self.state:
            return
        content = to_json(replace(state, seal=BLANK_DIGEST))
        seal = _compute_seal(content, self.key)
        with atomic_file(self.directory / STATE_FILE) as staging:
            staging.write_bytes(seal.encode().join(content.rsplit(BLANK_DIGEST.encode(), 1)))
        self.state = replace(state, seal=seal)

    def resolve_pending_batch(self) -> None:
        """Commit the pending batch if its directory exists, which appears whole or not at all. Otherwise drop it."""
        if (pending := self.state.pending) is None:
            return
        directory = self.directory / pending.model.directory
        if (directory / RECEIPT_FILE).exists():
            record_saved_directory(directory, read_model_receipt(self.directory, pending.model).output_model_digests)
            self.update(pending.requests, current=pending.model, pending=None)
        else:
            withdraw_save(directory)
            self.update(pending=None)

    def get_current_directory(self) -> Path | None:
        return None if self.state.current is None else self.directory / self.state.current.directory


def read_model_receipt(directory: Path, model: SavedModel) -> Receipt:
    path = directory / model.directory / RECEIPT_FILE
    if not path.exists() or (receipt := read_receipt(path)).model_after != model.digest:
        raise InputError(
            f"{path.parent} no longer has the queue's current model. Any other model may hold records that the queue "
            "has removed, so restore that directory."
        )
    return receipt


@contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        report_status(lambda: f"Waiting for another run of the queue in {directory}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _delete_staging_paths(directory: Path) -> None:
    for path in (*directory.glob(".*.partial"), *directory.glob(f"{STATEMENTS_DIRECTORY}/.*.partial")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def open_queue(queue_directory: StrPath) -> Iterator[QueueStore]:
    """Lock the queue, create it if it is new, and finish or undo whatever a killed run has left."""
    directory, key = Path(queue_directory).expanduser().resolve(), ReceiptKey()
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
        if names and STATE_FILE not in names:
            raise InputError(
                f"{directory} has files and no {STATE_FILE}, so it is not a queue. Name a new or empty directory."
            )
        with _acquire_lock(directory):
            is_new = not (directory / STATE_FILE).exists()
            state = QueueState(QUEUE_FORMAT, key.id) if is_new else _read_sealed_state(directory, key)
            store = QueueStore(directory, key, state)
            if not is_new:
                _delete_staging_paths(directory)
            store.resolve_pending_batch()
            yield store
    except OSError as error:
        raise UntrainError(
            f"The run of the queue in {directory} failed: {error}. Fix that, and run it again with the same requests."
        ) from error
