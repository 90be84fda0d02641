"""Naming, locking and deleting the files of a ledger."""

import re
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from untrain.errors import InputError
from untrain.ledger.format import JOURNAL_FILE, MANIFEST_FILE, WATCHED_FILE, read_manifest
from untrain.results.unlearning import ResidualArtifact

LOCK_FILE = ".lock"
_TEMPORARY_FILE = re.compile(r"\.tmp\w{6}")  # safetensors' temporary files


def format_file_name(kind: str, number: int, ledger_id: str) -> str:
    """Include `ledger_id`, so that the name cannot collide with a user's checkpoint in the same directory."""
    return f"{kind}-{number:08d}-{ledger_id[:12]}.safetensors"


def list_ledger_files(directory: Path, ledger_id: str) -> list[Path]:
    """Return the ledger's files, including partial ones that a killed run left."""
    numbered = rf"(steps|deltas|checkpoint)-\d+-{ledger_id[:12]}\.safetensors"
    names = "|".join([numbered, *map(re.escape, (MANIFEST_FILE, JOURNAL_FILE, WATCHED_FILE))])
    pattern = re.compile(rf"\.?({names})(\.\w+\.partial)?")
    return sorted(path for path in directory.iterdir() if pattern.fullmatch(path.name))


def acquire_lock(directory: Path) -> BaseFileLock:
    """Lock `directory` until the lock is released or the process exits."""
    lock = FileLock(directory / LOCK_FILE, mode=0o600, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is recording into {directory}. Wait for it, or pass another path.") from None
    return lock


def is_ledger_present(artifact: ResidualArtifact) -> bool:
    """Return whether `artifact` is a ledger that still exists. Its path may now contain a newer run."""
    with suppress(InputError):
        return bool(artifact.ledger and artifact.path and read_manifest(Path(artifact.path)).id == artifact.ledger.id)
    return False


def delete_ledger(directory: Path) -> None:
    """Delete the manifest last, so that a killed purge can be resumed."""
    lock = acquire_lock(directory)
    try:
        paths = [path for path in directory.iterdir() if _TEMPORARY_FILE.fullmatch(path.name)]
        paths += list_ledger_files(directory, read_manifest(directory).id)
        for path in sorted(paths, key=lambda path: path.name == MANIFEST_FILE):
            path.unlink()
    finally:
        lock.release()
    (directory / LOCK_FILE).unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()  # fails if the user's files remain
