"""The requests behind a set of weights, as stored in a receipt or in the metadata of a safetensors file."""

import hmac
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from untrain.errors import InputError
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, read_receipt
from untrain.results.receipt import PreviousRequest, Receipt
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import atomic_file, compute_document_digest

LINEAGE_FORMAT = "untrain.lineage/2"
LINEAGE_FORMATS = (LINEAGE_FORMAT, "untrain.lineage/1")
METADATA_KEY = "untrain.lineage"
FINGERPRINTS_KEY = "untrain.fingerprints"
BRANCH_DETAIL = "branch"  # in `method.details`: the id of the branch, absent on the main line
BRANCH_NOTE = "This result is on a branch. It may hold records that were removed by requests outside its own chain."
MAX_METADATA_BYTES = 4 << 20
SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
HEADER_LENGTH_BYTES = 8  # also the alignment of a safetensors file's data


@dataclass(frozen=True)
class Lineage:
    """The part of a receipt that a later request needs.

    Attributes:
        models: Digests of the weights that the last request made.
        chain: The requests, oldest first. Empty if they exceeded `MAX_METADATA_BYTES`.
        ledgers: Empty in metadata, which holds no local path.
    """

    format: str
    key_id: str
    models: list[str]
    branch: str | None
    retained_sample: list[str]
    chain: list[PreviousRequest]
    ledgers: list[ResidualArtifact]
    seal: str = ""

    @classmethod
    def from_receipt(cls, receipt: Receipt) -> "Lineage":
        return cls(
            format=LINEAGE_FORMAT,
            key_id=receipt.key_id,
            models=receipt.output_model_digests,
            branch=receipt.method.details.get(BRANCH_DETAIL),
            retained_sample=receipt.retained_sample,
            chain=receipt.build_request_chain(),
            ledgers=[artifact for artifact in receipt.still_held_by if artifact.ledger],
        )

    def is_ancestor(self, model_digest: str) -> bool:
        """Return whether these weights precede the result, and so still hold records that the chain removed."""
        return model_digest not in self.models and any(link.model_before == model_digest for link in self.chain)


def _compute_signature(fields: dict[str, Any], key: ReceiptKey) -> str:
    """It covers the fields as they are stored, so that a field added to `Lineage` does not invalidate older files."""
    return key.sign_lineage_digest(compute_document_digest(fields | {"seal": ""}))


def encode_lineage(receipt: Receipt) -> str:
    """Return the signed metadata value. It has no timestamp, so that a repeated request writes the same bytes."""
    chain = [replace(link, created="") for link in receipt.build_request_chain()]
    lineage = replace(Lineage.from_receipt(receipt), chain=chain, ledgers=[])
    if len(msgspec.json.encode(lineage)) > MAX_METADATA_BYTES:
        lineage = replace(lineage, chain=[])
    seal = _compute_signature(msgspec.to_builtins(lineage), ReceiptKey())
    return msgspec.json.encode(replace(lineage, seal=seal)).decode()


def _write_metadata(path: Path, metadata: dict[str, str]) -> None:
    """`save_pretrained` takes no metadata, so the header is replaced and the tensor bytes are streamed unchanged."""
    with atomic_file(path) as staging, path.open("rb") as source, staging.open("wb") as target:
        header = msgspec.json.decode(source.read(int.from_bytes(source.read(HEADER_LENGTH_BYTES), "little")))
        header["__metadata__"] = {**header.get("__metadata__", {}), **metadata}
        encoded = msgspec.json.encode(header, order="sorted")
        encoded += b" " * (-len(encoded) % HEADER_LENGTH_BYTES)
        target.write(len(encoded).to_bytes(HEADER_LENGTH_BYTES, "little") + encoded)
        shutil.copyfileobj(source, target)


def embed_lineage(directory: Path, receipt: Receipt, fingerprints: list[str]) -> None:
    """Add the lineage of `receipt` and the cast `fingerprints` to the metadata of each checkpoint under `directory`.

    A sharded checkpoint loads only with all of its files, so just the smallest is rewritten.
    """
    paths = sorted(directory.rglob("*.safetensors"), key=lambda path: (path.stat().st_size, path), reverse=True)
    smallest_files = {path.with_name(SHARD_NUMBER.sub("", path.name)): path for path in paths}
    metadata = {METADATA_KEY: encode_lineage(receipt), FINGERPRINTS_KEY: " ".join(fingerprints)}
    for path in smallest_files.values():
        _write_metadata(path, metadata)


def read_metadata(path: Path, key: str = METADATA_KEY) -> str | None:
    """Return the value of `key`, or None if `path` is not a safetensors file that has it."""
    try:
        with safe_open(path, "numpy") as file:
            value: str | None = (file.metadata() or {}).get(key)
    except (OSError, SafetensorError):
        return None
    return value


def decode_lineage(value: str, path: Path) -> Lineage:
    """Decode the metadata of the file at `path`, and check its signature if the local key made it."""
    fix = "Without it the earlier requests' records cannot be kept out."
    try:
        fields = msgspec.json.decode(value, type=dict)
        if (actual_format := fields.get("format")) not in LINEAGE_FORMATS:
            raise InputError(
                f"The lineage in {path} has the format {actual_format!r}, and this version reads {LINEAGE_FORMAT!r}. "
                f"{fix} Upgrade untrain."
            )
        lineage = msgspec.json.decode(value, type=Lineage)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"Cannot read the lineage in {path}: {error}. {fix} Restore the file.") from error
    key = ReceiptKey()
    is_signed = hmac.compare_digest(lineage.seal.encode(), _compute_signature(fields, key).encode())
    if lineage.key_id == key.id and not is_signed:
        raise InputError(f"The lineage in {path} was changed. {fix} Restore the file.")
    return lineage


def read_lineage(source: Path) -> Lineage | None:
    """Read the lineage of a weights file or a model directory. A matching receipt is preferred to the metadata."""
    is_directory = source.is_dir()
    paths = sorted(source.glob("*.safetensors")) if is_directory else [source]
    embedded = next((decode_lineage(value, path) for path in paths if (value := read_metadata(path))), None)
    receipt_path = (source if is_directory else source.parent) / RECEIPT_FILE
    if not receipt_path.is_file():
        return embedded
    receipt = read_receipt(receipt_path)
    if embedded is not None:
        return Lineage.from_receipt(receipt) if receipt.output_model_digests == embedded.models else embedded
    is_covered = is_directory or source.name in (RECEIPT_FILE, *receipt.files)
    return Lineage.from_receipt(receipt) if is_covered else None
