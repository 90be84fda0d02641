import hashlib
import html
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import untrain
from customers import SCHEMA, create_pipeline, fit_model, generate_customers
from sample_statements import EXACT_RECEIPT, INPUTS, TICKETS, create_input
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.statements import verify_statement, write_statements
from untrain.results.audit import Verdict

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_page_text(path):
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def get_public_key():
    return ReceiptKey().signing_key.public_key()


@pytest.mark.parametrize(
    ("name", "headline", "expected"),
    [
        ("exact", "Your records were removed from the model", "3 training records"),
        ("erased", "Your records were removed from the model", "their number is unknown"),
        ("edited", "Tests no longer detect your records in the model", "evidence, not proof"),
        ("unconfirmed", "The model was changed, but tests cannot confirm the removal", "For 2 records of yours"),
        (
            "not-found",
            "No training records were found for your request",
            "A misspelled identifier gives the same result",
        ),
        ("repeated", "Your records had already been removed from the model", "An earlier request"),
        ("repeated-unconfirmed", "The model was changed, but tests cannot confirm the removal", "An earlier request"),
        ("pending", "Your request is still open", "The current model"),
        ("leaks", "Your request is still open", "a test still detected"),
        ("unconfirmed-id", "Your request is still open", "must be confirmed"),
        ("rows-erased", "Your request is still open", "has not yet been trained again"),
        ("inconclusive", "Your request is still open", "neither that your data is gone"),
        ("damaged", "Your request is still open", "not accepted for use"),
    ],
)
def test_page_claims_only_what_the_outcome_and_verdict_support(tmp_path, name, headline, expected):
    (page_path,) = write_statements(tmp_path, [INPUTS[name]])
    text = read_page_text(page_path)
    assert f"<h1>{headline}</h1>" in page_path.read_text(encoding="utf-8")
    assert all(part in text for part in (expected, "DSR-1042", "2026-03-02", f"verify {page_path.stem}.json"))
    assert ("trained without" in text) == (name in ("exact", "erased", "repeated"))
    assert "None" not in text


def test_residual_artifacts_are_listed_without_paths_or_counts(tmp_path):
    (edited_path,), (exact_path,) = (write_statements(tmp_path / name, [INPUTS[name]]) for name in ("edited", "exact"))
    descriptions = ["Earlier versions", "The training data", "Logs and working files", "Parts of the new model"]
    assert [text in read_page_text(edited_path) for text in descriptions] == [True] * 4
    assert [text in read_page_text(exact_path) for text in descriptions] == [True, True, False, False]
    content = read_page_text(edited_path) + edited_path.with_suffix(".json").read_text()
    assert not re.search(r"/srv|\b4817\b", content)


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_batches_with_different_other_subjects_differ_only_in_digests_and_times(tmp_path, monkeypatch):
    train, contents = generate_customers(), []
    model = fit_model(create_pipeline(), train)
    for index, other_subjects in enumerate((["u1"], ["u4", "u9", "u12", "u20", "another unknown"])):
        monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / f"home-{index}"))
        subjects = ["u0", "unknown", *other_subjects]
        tickets = ["own-removed", "own-unknown", *(f"ticket of {subject}" for subject in other_subjects)]
        requests = pd.DataFrame({"ticket": tickets, "subject": subjects, "received": "2026-03-02"})
        report = untrain.run_queue(tmp_path / f"queue-{index}", requests, model, train, schema=SCHEMA)
        paths = sorted(Path(report.statements).glob("own-*"))
        contents.append("".join(path.read_text(encoding="utf-8") for path in paths))
        receipt = untrain.load(Path(report.current_model) / "receipt.json")
        assert (len(paths), contents[-1].count(receipt.digest)) == (4, 2)  # the unknown subject gets no receipt
    assert contents[0] != contents[1]
    pattern = r"[0-9a-f]{64,128}|\d{4}-\d\d-\d\d(T[\d:+]+)?"
    assert re.sub(pattern, "", contents[0]) == re.sub(pattern, "", contents[1])


def test_statement_of_an_unknown_subject_omits_the_receipt(tmp_path):
    (page_path,) = write_statements(tmp_path, [create_input("not-found", EXACT_RECEIPT)])
    assert json.loads(page_path.with_suffix(".json").read_bytes())["removal"] is None


def test_each_ticket_gets_distinct_portable_file_names_and_stays_text(tmp_path):
    pages = write_statements(tmp_path / "out", [replace(INPUTS["exact"], ticket=ticket) for ticket in TICKETS])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len({path.name.casefold() for path in files}) == 2 * len(TICKETS)
    assert {path.parent for path in files} == {tmp_path / "out"}
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{17,40}\.(html|json)", path.name) for path in files)
    for ticket, path in zip(TICKETS, pages, strict=True):
        assert json.loads(path.with_suffix(".json").read_bytes())["ticket"] == ticket
        assert not re.search("<img|<b>bold|[\u202e\x00]", path.read_text(encoding="utf-8"))
        assert ticket[:100] in read_page_text(path) or not ticket.isprintable()
        assert verify_statement(path, get_public_key()).exit_code == 0


def test_later_statement_replaces_that_of_the_same_ticket(tmp_path):
    write_statements(tmp_path, [INPUTS["leaks"]])
    (page_path,) = write_statements(tmp_path, [INPUTS["exact"]])
    assert sorted(tmp_path.iterdir()) == [page_path, page_path.with_suffix(".json")]
    assert "still open" not in read_page_text(page_path)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([create_input("removed")], "passing verdict"),
        ([create_input("already-removed", replace(EXACT_RECEIPT, verdict=Verdict.LEAKS))], "passing verdict"),
        ([create_input("removed", replace(EXACT_RECEIPT, digest=""))], "no digest"),
        ([INPUTS["exact"], INPUTS["pending"]], "repeats the tickets 'DSR-1042'"),
    ],
)
def test_unsupported_statement_is_rejected_before_any_file_is_written(tmp_path, requests, message):
    with pytest.raises(ValueError, match=message):
        write_statements(tmp_path, requests)
    assert list(tmp_path.iterdir()) == []


def test_signature_verifies_without_untrain(tmp_path):
    (page_path,) = write_statements(tmp_path, [INPUTS["exact"]])
    content = page_path.with_suffix(".json").read_bytes()
    document = json.loads(content)
    get_public_key().verify(bytes.fromhex(document["signature"]), content.replace(document["signature"].encode(), b""))
    assert document["page_digest"] == hashlib.sha256(page_path.read_bytes()).hexdigest()
    assert document["removal"]["receipt_digest"] == EXACT_RECEIPT.digest


def test_verification_detects_a_changed_byte_in_either_file(tmp_path):
    (page_path,), public_key = write_statements(tmp_path, [INPUTS["exact"]]), get_public_key()
    for path, step in ((page_path.with_suffix(".json"), 1), (page_path, 97)):
        content = path.read_bytes()
        for index in range(0, len(content), step):
            path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
            assert verify_statement(page_path, public_key).exit_code == 1
        path.write_bytes(content)
    assert verify_statement(page_path, public_key).exit_code == 0


def test_verification_passes_only_with_the_public_key_of_the_signer(tmp_path):
    (page_path,) = write_statements(tmp_path, [INPUTS["leaks"]])
    keys = get_public_key(), Ed25519PrivateKey.generate().public_key(), None
    assert [verify_statement(page_path, key).exit_code for key in keys] == [0, 1, 3]
    page_path.unlink()
    notes = " ".join(verify_statement(page_path.with_suffix(".json"), get_public_key()).notes)
    assert all(part in notes for part in ("'DSR-1042'", "still open", "still detected", "was not checked"))


def test_stored_statement_verifies(home):
    shutil.copy(FIXTURES / "key", home / "key")
    (page_path,) = (FIXTURES / "statement-1").glob("*.html")
    assert verify_statement(page_path, get_public_key()).exit_code == 0
