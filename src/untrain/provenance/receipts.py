"""The secret key in UNTRAIN_HOME, and the signing and reading of receipts.

A receipt's digest covers the bytes of its file, with `digest` and `seal` (its HMAC) set to zeros and `signature` empty.
"""

import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from platformdirs import user_data_path

from untrain.errors import InputError
from untrain.provenance.signing import compute_key_fingerprint, find_signature_problem, remove_signature, sign_document
from untrain.results.receipt import RECEIPT_FORMAT, RECEIPT_FORMATS, Receipt
from untrain.utils.io import BLANK_DIGEST, compute_document_digest, has_digest, read_document

KEY_FILE = "key"
KEY_BYTES = 32
PREFIX_LENGTH = 16  # hexadecimal digits of a shortened digest


def get_home_directory() -> Path:
    return Path(os.environ.get("UNTRAIN_HOME") or user_data_path("untrain"))


def shorten_digest(digest: str) -> str:
    return digest[:PREFIX_LENGTH]


class ReceiptKey:
    """The secret without which nobody can test a guessed id or row against a receipt."""

    def __init__(self) -> None:
        home = get_home_directory()
        self.path = home / KEY_FILE
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            # Linking is atomic and never overwrites, so concurrent first runs agree on one key.
            if not self.path.exists():
                with tempfile.NamedTemporaryFile(dir=home) as file, suppress(FileExistsError):
                    file.write(secrets.token_bytes(KEY_BYTES))
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(file.name, self.path)
            self._secret = self.path.read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot store the receipt key in {home}: {error}. Set UNTRAIN_HOME to a private, writable directory."
            ) from error
        if len(self._secret) < KEY_BYTES:
            raise InputError(f"The key {self.path} is too short to protect a receipt. Restore it from a backup.")
        self.id = hashlib.sha256(self._secret).hexdigest()[:16]

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        """Derived by HMAC, so that neither this key nor its public key reveals the secret or a keyed hash."""
        return Ed25519PrivateKey.from_private_bytes(hmac.digest(self._secret, b"signing-key:ed25519", "sha256"))

    def hash_id(self, name: str) -> str:
        return hmac.digest(self._secret, b"id:" + name.encode(), "sha256").hex()

    def hash_subject(self, value: str) -> str:
        """Separate from `hash_id`, which also hashes row indices: result.json has those in plain text."""
        return hmac.digest(self._secret, b"subject:" + value.encode(), "sha256").hex()

    def list_value_digests(self, value: str) -> tuple[str, str]:
        """Return the hashes under which a receipt may have `value`."""
        return self.hash_id(value), self.hash_subject(value)

    def sign_receipt_digest(self, digest: str) -> str:
        return hmac.digest(self._secret, b"receipt:" + digest.encode(), "sha256").hex()

    def sign_lineage_digest(self, digest: str) -> str:
        return hmac.digest(self._secret, b"lineage:" + digest.encode(), "sha256").hex()

    def hash_row(self, fingerprint: bytes) -> str:
        return hmac.digest(self._secret, b"row:" + fingerprint, "sha256").hex()

    def hash_rows(self, digest: bytes) -> str:
        return hmac.digest(self._secret, b"rows:" + digest, "sha256").hex()


def find_local_key() -> ReceiptKey | None:
    """Return the key in UNTRAIN_HOME, or None. Unlike `ReceiptKey()`, this never creates one."""
    return ReceiptKey() if (get_home_directory() / KEY_FILE).exists() else None


def find_receipt_key(receipt: Receipt) -> ReceiptKey | None:
    """Return the key in UNTRAIN_HOME if `receipt` names it, and otherwise None."""
    key = find_local_key()
    return key if key is not None and key.id == receipt.key_id else None


RECEIPT_FILE = "receipt.json"


def sign_receipt(receipt: Receipt, key: ReceiptKey) -> Receipt:
    unsigned = replace(receipt, signer=compute_key_fingerprint(key.signing_key.public_key()), signature="")
    digest = compute_document_digest(replace(unsigned, digest=BLANK_DIGEST, seal=BLANK_DIGEST))
    return sign_document(replace(unsigned, digest=digest, seal=key.sign_receipt_digest(digest)), key.signing_key)


def _is_signed_by(receipt: Receipt, content: bytes, key: ReceiptKey) -> bool:
    if not hmac.compare_digest(key.sign_receipt_digest(receipt.digest).encode(), receipt.seal.encode()):
        return False
    if receipt.format != RECEIPT_FORMAT:
        return True
    return find_signature_problem(receipt, content, key.signing_key.public_key()) is None


def read_receipt_document(path: Path) -> tuple[Receipt, bytes]:
    """Return a receipt and its bytes, after checking its digest, and its signatures if the local key made it."""
    receipt, content = read_document(path, Receipt, *RECEIPT_FORMATS)
    is_forged = (key := find_receipt_key(receipt)) is not None and not _is_signed_by(receipt, content, key)
    if is_forged or not has_digest(remove_signature(content, receipt.signature), receipt.digest, receipt.seal):
        raise InputError(f"{path} was changed, so its record of the request cannot be trusted. Restore it.")
    return receipt, content


def read_receipt(path: Path) -> Receipt:
    return read_receipt_document(path)[0]
