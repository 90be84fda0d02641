"""The ledger's manifest. Field names are stored JSON keys; docs/formats.md describes the files."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from untrain.errors import InputError
from untrain.utils.io import BLANK_DIGEST, compute_document_digest, has_digest, read_document, write_json

LEDGER_FORMAT = "untrain.ledger/1"
MANIFEST_FILE = "ledger.json"
JOURNAL_FILE = "journal.jsonl"
WATCHED_FILE = "watched.safetensors"


class RunStatus(StrEnum):
    OPEN = "open"  # still recording, or killed, or stopped by a full disk
    INTERRUPTED = "interrupted"  # by an exception, between two steps
    FINISHED = "finished"


@dataclass(frozen=True)
class Checkpoint:
    """A file with the state_dict after `step` steps."""

    step: int
    epoch: int
    file: str


@dataclass(frozen=True)
class SumFile:
    """A file with the sums of weight deltas numbered `range(first, stop)`, as of `step` steps."""

    step: int
    first: int
    stop: int
    file: str


@dataclass(frozen=True)
class OptimizerGroup:
    """A parameter group of the optimizer. `adaptive` is true for Adam and its variants."""

    parameters: list[str]
    adaptive: bool
    momentum: float


@dataclass(frozen=True)
class DataSource:
    """The training data and its watched records. `records` and `digest` are None if ids are read from the records."""

    records: int | None
    digest: str | None
    augmented: bool  # if so, `digest` covers only the labels
    watch_all: bool
    watched: list[int]  # individually removable
    groups: dict[str, list[int]]  # each removable only as a whole


@dataclass(frozen=True)
class Manifest:
    format: str
    id: str
    source: DataSource
    optimizer: list[OptimizerGroup]  # empty unless it is SGD or an Adam variant
    rates: int  # the number of learning rates in each step
    versions: dict[str, str]
    ending: RunStatus = RunStatus.OPEN
    doubt: str | None = None  # why the deltas cannot be subtracted
    stretches: list[str] = field(default_factory=list)  # the step log's segment files
    unlisted: int = 0  # the number of later steps that the size limit excluded from the step log
    late_marks: list[tuple[int, int]] = field(default_factory=list)  # (step count, weights digest) in those steps
    checkpoints: list[Checkpoint] = field(default_factory=list)
    stride: int = 1  # epochs between checkpoints
    sums: list[SumFile] = field(default_factory=list)
    named: int = 0  # the number of file names allocated, so that none is reused
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file
    digest: str = BLANK_DIGEST  # of the manifest itself


def read_manifest(directory: Path) -> Manifest:
    manifest, content = read_document(path := directory / MANIFEST_FILE, Manifest, LEDGER_FORMAT)
    if not has_digest(content, manifest.digest):
        raise create_modified_file_error(path)
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    digest = compute_document_digest(replace(manifest, digest=BLANK_DIGEST))
    write_json(directory / MANIFEST_FILE, replace(manifest, digest=digest))


def create_modified_file_error(path: Path) -> InputError:
    return InputError(f"{path} is missing or was changed after recording. Restore it, or omit the ledger.")
