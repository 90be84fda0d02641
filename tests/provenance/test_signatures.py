"""A third party checks a result with the public key alone."""

import hashlib
import hmac
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from typer.testing import CliRunner

import untrain
from untrain.cli.app import app
from untrain.provenance.receipts import ReceiptKey, sign_receipt
from untrain.provenance.statements import write_statements
from untrain.results.statement import StatementInput, StatementOutcome
from untrain.utils.io import compute_file_digest, to_json, write_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLIC_KEY = FIXTURES / "public-key.pem"


def run_cli(*arguments):
    invocation = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return invocation.exit_code, invocation.output


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "receipt-3", tmp_path / "result")


def replace_weights(directory):
    """Return the receipt with the digest of new content in model.safetensors."""
    receipt = untrain.load(directory / "receipt.json")
    (directory / "model.safetensors").write_bytes(b"other weights")
    return replace(
        receipt, files=receipt.files | {"model.safetensors": compute_file_digest(directory / "model.safetensors")}
    )


def write_consistent_receipt(directory, fields):
    """Write `fields` with a correct digest, which needs no key."""
    blanked = fields | {"digest": "0" * 64, "seal": "0" * 64} | ({"signature": ""} if "signature" in fields else {})
    write_json(directory / "receipt.json", fields | {"digest": hashlib.sha256(to_json(blanked)).hexdigest()})


def test_public_key_verifies_in_an_empty_home_and_creates_nothing(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "absent"))
    exit_code, output = run_cli("verify", directory, "--public-key", PUBLIC_KEY)
    receipt = untrain.load(directory / "receipt.json")
    assert (exit_code, receipt.digest in output, receipt.signer in output) == (0, True, True)
    exit_code, output = run_cli("verify", directory)
    assert (exit_code, "self-consistent (its signature was not checked)" in output) == (3, True)
    assert run_cli("verify", directory, "--public-key", PUBLIC_KEY, "--id", "u7")[0] == 2
    assert not (tmp_path / "absent").exists()


def test_signature_and_fingerprint_follow_the_documented_format():
    content = (FIXTURES / "receipt-3" / "receipt.json").read_bytes()
    fields, public_key = json.loads(content), serialization.load_pem_public_key(PUBLIC_KEY.read_bytes())
    public_key.verify(bytes.fromhex(fields["signature"]), content.replace(fields["signature"].encode(), b""))
    encoded = public_key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    assert fields["signer"] == hashlib.sha256(encoded).hexdigest()


@pytest.mark.parametrize("has_secret_key", [False, True])
def test_one_changed_byte_in_any_file_is_detected(directory, home, has_secret_key):
    if has_secret_key:
        shutil.copy(FIXTURES / "key", home / "key")
    random, public_key = np.random.default_rng(0), None if has_secret_key else PUBLIC_KEY
    for path in sorted(directory.iterdir()):
        content = path.read_bytes()
        # The last 400 bytes of the receipt are its digest, its seal, its signer and its signature.
        indices = [*random.integers(0, len(content), 20), *(range(-400, 0) if path.name == "receipt.json" else ())]
        for index in indices:
            changed = bytearray(content)
            changed[index] ^= 0x20 if index % 2 else 0x01  # 0x20 changes the case of a hexadecimal digit
            path.write_bytes(changed)
            (problem,) = untrain.verify(directory, public_key=public_key).problems
            assert path.name in problem
        path.write_bytes(content)
    assert untrain.verify(directory, public_key=public_key).exit_code == 0


def test_rewritten_receipt_is_self_consistent_but_fails_with_the_public_key(directory):
    write_consistent_receipt(directory, replace_weights(directory).to_dict())
    assert untrain.verify(directory).exit_code == 3
    verification = untrain.verify(directory, public_key=PUBLIC_KEY)
    assert (verification.exit_code, verification.problems) == (1, ["receipt.json was changed after it was signed."])
    assert (verification.chain, verification.signer) == ([], None)


def test_receipt_downgraded_to_version_2_fails_with_the_public_key(directory):
    fields = replace_weights(directory).to_dict() | {"format": "untrain.receipt/2"}
    write_consistent_receipt(directory, {name: fields[name] for name in fields if name not in ("signer", "signature")})
    assert untrain.verify(directory).exit_code == 3
    exit_code, output = run_cli("verify", directory, "--public-key", PUBLIC_KEY)
    assert (exit_code, "receipt.json is unsigned" in output) == (1, True)


def test_receipt_of_another_key_fails_even_if_that_is_the_local_key(directory):
    receipt = replace(replace_weights(directory), key_id=ReceiptKey().id)
    write_json(directory / "receipt.json", sign_receipt(receipt, ReceiptKey()))
    assert untrain.verify(directory).exit_code == 0
    exit_code, output = run_cli("verify", directory, "--public-key", PUBLIC_KEY)
    assert (exit_code, "not authenticated" in output, "it names another key" in output) == (1, True, True)


@pytest.mark.parametrize("name", ["result-1", "result-2"])
def test_old_receipt_needs_its_secret_key(home, name):
    assert "is unsigned" in untrain.verify(FIXTURES / name, public_key=PUBLIC_KEY).problems[0]
    shutil.copy(FIXTURES / "key", home / "key")
    exit_code, output = run_cli("verify", FIXTURES / name)
    assert (exit_code, "by HMAC only" in output) == (0, True)


def test_exported_key_is_stable_and_derived_one_way(home, tmp_path):
    shutil.copy(FIXTURES / "key", home / "key")
    for _ in range(2):
        assert run_cli("public-key", tmp_path / "key.pem")[0] == 0
    assert (tmp_path / "key.pem").read_bytes() == PUBLIC_KEY.read_bytes()
    expected = hmac.digest((home / "key").read_bytes(), b"signing-key:ed25519", "sha256")
    assert ReceiptKey().signing_key.private_bytes_raw() == expected


def test_export_reports_a_new_key_and_overwrites_nothing(home, tmp_path):
    assert [untrain.export_public_key(tmp_path / "key.pem").is_new for _ in range(2)] == [True, False]
    secret = (home / "key").read_bytes()
    for path in (home / "key", tmp_path, tmp_path / "absent" / "key.pem"):
        assert run_cli("public-key", path)[0] == 2
    assert (home / "key").read_bytes() == secret


def test_file_that_is_no_ed25519_public_key_is_an_error(directory, tmp_path):
    other_key = ec.derive_private_key(1, ec.SECP256R1()).public_key()
    pem = other_key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    (tmp_path / "ec.pem").write_bytes(pem)
    for path, message in (
        (tmp_path / "ec.pem", "not an Ed25519 key"),
        (FIXTURES / "key", "not a public key"),
        (tmp_path / "absent.pem", "Cannot read the public key"),
    ):
        with pytest.raises(untrain.InputError, match=message):
            untrain.verify(directory, public_key=path)


def test_ledger_never_passes_with_a_public_key():
    with pytest.raises(untrain.InputError, match="has no signature"):
        untrain.verify(FIXTURES / "ledger-1", public_key=PUBLIC_KEY)


def test_statement_is_verified_by_the_public_key_or_the_local_key(home, tmp_path):
    shutil.copy(FIXTURES / "key", home / "key")
    receipt = untrain.load(FIXTURES / "receipt-3" / "receipt.json")
    (page,) = write_statements(tmp_path, [StatementInput("T-1", "2027-01-04", StatementOutcome.REMOVED, 2, receipt)])
    document = page.with_suffix(".json")
    assert [untrain.verify(path).signature for path in (page, document)] == ["local-key"] * 2
    (home / "key").unlink()
    exit_code, output = run_cli("verify", document, "--public-key", PUBLIC_KEY)
    assert (exit_code, receipt.digest in output, receipt.signer in output) == (0, True, True)
    assert (run_cli("verify", document)[0], list(home.iterdir())) == (3, [])
    assert [run_cli("verify", document, *flags)[0] for flags in (["--id", "u7"], ["--reproduce"])] == [2, 2]
    document.write_text(document.read_text().replace("T-1", "T-2"))
    verification = untrain.verify(document, public_key=PUBLIC_KEY)
    assert (verification.exit_code, verification.signature) == (1, "rejected")
