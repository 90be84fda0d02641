"""`untrain.export_public_key`."""

from pathlib import Path

from untrain.errors import InputError, UntrainError
from untrain.provenance.receipts import ReceiptKey, find_local_key
from untrain.provenance.signing import compute_key_fingerprint, encode_public_key
from untrain.results.provenance import PublicKeyExport
from untrain.utils.io import StrPath, atomic_file


def export_public_key(path: StrPath) -> PublicKeyExport:
    """Write the public key with which anyone can check the signatures of this UNTRAIN_HOME. It cannot look up ids.

    Args:
        path: The PEM file to write. It must be new, or already have this key.

    Returns:
        The path and the key's fingerprint. If UNTRAIN_HOME had no key, one is created, and `is_new` is set.

    Raises:
        InputError: If `path` exists with other content.
        UntrainError: If `path` cannot be written.
    """
    output_path, local_key = Path(path).expanduser(), find_local_key()
    public_key = (local_key or ReceiptKey()).signing_key.public_key()
    content = encode_public_key(public_key).encode()
    try:
        if output_path.exists() and not (output_path.is_file() and output_path.read_bytes() == content):
            raise InputError(
                f"{path} exists and is not this public key, and untrain never overwrites. Name a new file."
            )
        with atomic_file(output_path) as staging:
            staging.write_bytes(content)
    except OSError as error:
        raise UntrainError(f"Cannot write {path}: {error.strerror}. Name a file in a writable directory.") from error
    return PublicKeyExport(str(output_path), compute_key_fingerprint(public_key), is_new=local_key is None)
