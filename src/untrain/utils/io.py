"""Atomic output of files and directories, and versioned JSON documents."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from safetensors import SafetensorError

from untrain.errors import InputError, UntrainError
from untrain.results import JSON_ENCODER

StrPath = str | os.PathLike[str]

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
BLANK_DIGEST = "0" * 64


def validate_output_directory(directory: StrPath) -> Path:
    """Return the absolute path of `directory`, which must be writable and either new or empty."""
    path = Path(directory).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{str(directory)!r} is in use, and untrain never overwrites. Name a new or empty directory.")
    if path == Path.cwd() or os.path.ismount(path):
        raise InputError(
            f"The output directory {str(directory)!r} is the working directory or a mount point, so it cannot "
            "be replaced atomically. Name a directory inside it."
        )
    parent = next(ancestor for ancestor in path.parents if ancestor.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {str(directory)!r}: {parent} is not a writable directory. Name another.")
    return path


def _get_staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def sync_file(path: Path) -> None:
    """Flush `path` to disk, so that a crash after the rename cannot leave the name without the content."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_directory(directory: StrPath, *, private: bool = False) -> Iterator[Path]:
    """Yield a staging directory, and rename it to `directory` if the block succeeds."""
    path = validate_output_directory(directory)
    staging = _get_staging_path(path)
    try:
        staging.mkdir(0o700 if private else 0o777, parents=True)
        yield staging
        for file in filter(Path.is_file, staging.rglob("*")):
            sync_file(file)
        if path.exists():
            validate_output_directory(directory).rmdir()
        staging.rename(path)
    except (OSError, SafetensorError) as error:
        raise UntrainError(f"Cannot write {directory}: {error}. No partial output remains.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_to_int(digest: str) -> int:
    """Return the first 60 bits of a hexadecimal digest, which fit an int64."""
    return int(digest[:15], 16)


def to_json(document: object) -> bytes:
    return msgspec.json.format(JSON_ENCODER.encode(document), indent=2) + b"\n"


def compute_document_digest(document: object) -> str:
    """Return the SHA-256 of a document whose own digest field holds BLANK_DIGEST."""
    return hashlib.sha256(to_json(document)).hexdigest()


def has_digest(content: bytes, digest: str, *blanked_values: str) -> bool:
    """Return whether `content` hashes to `digest` once that and `blanked_values` are replaced by BLANK_DIGEST."""
    for value in filter(None, (digest, *blanked_values)):
        content = content.replace(value.encode(), BLANK_DIGEST.encode())
    return hashlib.sha256(content).hexdigest() == digest


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    staging = _get_staging_path(path)
    try:
        yield staging
        sync_file(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_json(path: Path, document: object) -> None:
    with atomic_file(path) as staging:
        staging.write_bytes(to_json(document))


class _Header(msgspec.Struct):
    format: str


@contextmanager
def _open_document(path: Path) -> Iterator[bytes]:
    try:
        yield path.read_bytes()
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as an untrain JSON document: {error}. Check the path.") from error


def read_format(path: Path) -> str:
    with _open_document(path) as content:
        return msgspec.json.decode(content, type=_Header).format


def read_document[T](path: Path, document_type: type[T], *formats: str) -> tuple[T, bytes]:
    """Return the decoded document and the file's bytes. `formats` are the readable ones, the current one first."""
    with _open_document(path) as content:
        if (actual_format := msgspec.json.decode(content, type=_Header).format) not in formats:
            raise InputError(
                f"{path} has the format {actual_format!r}, and this version reads {formats[0]!r}. "
                "Check the path, or upgrade untrain."
            )
        return msgspec.json.decode(content, type=document_type), content


def read_json[T](path: Path, document_type: type[T], expected_format: str) -> T:
    return read_document(path, document_type, expected_format)[0]
