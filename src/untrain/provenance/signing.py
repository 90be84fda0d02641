"""Ed25519 signatures of JSON documents, and public key files.

A signature covers every byte of the document's file, with the value of `signature` set to the empty string. The
`format` field is among those bytes, so the signature of one type of document is invalid for any other.
"""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from untrain.errors import InputError
from untrain.utils.io import StrPath, to_json

SIGNATURE_PATTERN = re.compile("[0-9a-f]{128}")  # `bytes.fromhex` would accept other spellings of one signature


class SignedDocument(Protocol):
    """A dataclass with the fingerprint of a public key in `signer`, and a hexadecimal `signature`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def signer(self) -> str: ...
    @property
    def signature(self) -> str: ...


def compute_key_fingerprint(public_key: Ed25519PublicKey) -> str:
    """Return the hexadecimal SHA-256 digest of the DER encoding of `public_key`."""
    return hashlib.sha256(public_key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def encode_public_key(public_key: Ed25519PublicKey) -> str:
    return public_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def read_public_key(path: StrPath) -> Ed25519PublicKey:
    """Read a PEM file that `untrain public-key` wrote."""
    fix = "Give the PEM file that `untrain public-key` wrote for the signer."
    try:
        public_key = load_pem_public_key(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the public key {path}: {error}. {fix}") from error
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not a public key in PEM format, so it cannot check a signature. {fix}") from error
    if not isinstance(public_key, Ed25519PublicKey):
        raise InputError(f"{path} is not an Ed25519 key, so it cannot check a signature of untrain. {fix}")
    return public_key


def sign_document[T: SignedDocument](document: T, private_key: Ed25519PrivateKey) -> T:
    """Return `document` with `signer` and `signature` set. The signature is valid for the output of `to_json`."""
    unsigned = replace(document, signer=compute_key_fingerprint(private_key.public_key()), signature="")
    return replace(unsigned, signature=private_key.sign(to_json(unsigned)).hex())


def remove_signature(content: bytes, signature: str) -> bytes:
    """Return the signed bytes of a file. Only one occurrence is removed, so that an inserted copy is detected."""
    return content.replace(signature.encode(), b"", 1)


def find_signature_problem(document: SignedDocument, content: bytes, public_key: Ed25519PublicKey) -> str | None:
    """Return why `public_key` does not authenticate `document`, or None if it does.

    Args:
        content: The bytes from which `document` was decoded, as `read_document` returns them.

    Returns:
        A predicate whose subject is the file's name, without a final period, such as "is unsigned".
    """
    if not document.signature:
        return "is unsigned, so the public key cannot authenticate it"
    if SIGNATURE_PATTERN.fullmatch(document.signature):
        try:
            public_key.verify(bytes.fromhex(document.signature), remove_signature(content, document.signature))
        except InvalidSignature:
            pass
        else:
            return None
    if document.signer != (fingerprint := compute_key_fingerprint(public_key)):
        return f"is not signed by the public key {fingerprint}: it names another key, {document.signer!r:.66}"
    return "was changed after it was signed"
