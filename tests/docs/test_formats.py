import json
import shutil
import subprocess

import pytest

from manual import ROOT, find_code_blocks

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs OpenSSL")
@pytest.mark.parametrize("is_changed", [False, True])
def test_openssl_commands_verify_only_an_unchanged_receipt(is_changed, tmp_path):
    ((_, commands),) = find_code_blocks("docs/formats.md")
    receipt = (FIXTURES / "receipt-3" / "receipt.json").read_bytes()
    (tmp_path / "receipt.json").write_bytes(receipt.replace(b'"seed"', b'"Seed"') if is_changed else receipt)
    shutil.copy(FIXTURES / "public-key.pem", tmp_path / "signer.pem")
    process = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.startswith(json.loads(receipt)["signer"])
    assert (process.returncode != 0) == is_changed
