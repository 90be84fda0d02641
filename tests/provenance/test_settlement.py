"""Which earlier requests an exact retraining settles, on chains that are built link by link."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import untrain
from untrain.auditing.base_checks import BASE_ARTIFACT
from untrain.provenance.id_lookup import look_up_ids
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.saved_index import collect_row_digests
from untrain.provenance.settlement import compute_current_verdict
from untrain.results.audit import Verdict
from untrain.results.receipt import NO_TRAINING_DATA_SUFFIX, PreviousRequest, RecordDigest, Selection, SubjectDigest

FIXTURES = Path(__file__).parents[1] / "fixtures"
FROM_SCRATCH = {"verdict": Verdict.EXACT, "retrained_from": "scratch"}
FROM_BASE = {"verdict": Verdict.EXACT, "retrained_from": "base"}


def create_link(user, row=None, *, copy_retained=False, **fields):
    key = ReceiptKey()
    record = RecordDigest(key.hash_id(user), key.hash_row((row or user).encode()), copy_retained)
    link = PreviousRequest("", Verdict.LEAKS, "finetune", "", "", False, "user", [record], {}, Selection(), None, False)
    return replace(link, **fields)


def look_up_user(user, chain):
    return look_up_ids([user], chain, ReceiptKey())[0]


@pytest.mark.parametrize(
    ("first_fields", "second_fields", "expected"),
    [
        ({}, FROM_SCRATCH, "exact"),
        ({}, FROM_BASE, "exact"),
        ({}, {"verdict": Verdict.NO_LEAK_FOUND}, "leaks"),
        ({}, {"verdict": Verdict.EXACT, "method": "sisa"}, "leaks"),
        ({"changed_since": True}, FROM_SCRATCH, "exact"),
        ({"changed_since": True}, FROM_BASE, "leaks"),
        ({"is_base_rejected": True}, FROM_BASE, "leaks"),
        ({"is_base_rejected": None}, FROM_BASE, "leaks"),
        ({"copy_retained": True}, FROM_SCRATCH, "leaks"),
        ({"method": "npo" + NO_TRAINING_DATA_SUFFIX}, FROM_SCRATCH, "leaks"),
        ({"method": "npo" + NO_TRAINING_DATA_SUFFIX}, FROM_BASE, "leaks"),
    ],
)
def test_verdict_of_the_earlier_request(first_fields, second_fields, expected):
    chain = [create_link("u1", **first_fields), create_link("u2", **second_fields)]
    assert compute_current_verdict(chain, 0) == look_up_user("u1", chain).verdict == expected


@pytest.mark.parametrize("fields", [{"is_base_rejected": True}, {"has_carried_tensors": True}, {"method": "retrain"}])
def test_exact_request_is_unconfirmed_after_a_vetoed_retraining(fields):
    chain = [create_link("u1", **FROM_SCRATCH), create_link("u2", **fields)]
    assert (compute_current_verdict(chain, 0), look_up_user("u1", chain).status) == ("inconclusive", "unconfirmed")


@pytest.mark.parametrize(("second_row", "expected"), [("row 1", ("no-leak-found", 2)), ("row 2", ("leaks", 1))])
def test_later_request_replaces_the_verdict_only_of_the_rows_that_it_names(second_row, expected):
    chain = [create_link("u1", "row 1"), create_link("u1", second_row, verdict=Verdict.NO_LEAK_FOUND)]
    coverage = look_up_user("u1", chain)
    assert (coverage.verdict, coverage.request) == expected


def test_subject_without_rows_is_covered_only_by_an_exact_retraining():
    digest = ReceiptKey().hash_id("u1")
    erased = create_link("u1", records=[], selection=Selection([SubjectDigest("user", digest, [])]))
    assert (erased.list_removed_ids(), collect_row_digests([erased])) == ([digest], {digest[:16]})
    assert look_up_user("u1", [replace(erased, verdict=Verdict.NO_LEAK_FOUND)]).status == "no-rows"
    for chain in ([replace(erased, **FROM_SCRATCH)], [erased, create_link("u2", **FROM_SCRATCH)]):
        coverage = look_up_user("u1", chain)
        assert (coverage.status, coverage.verdict, coverage.has_rows) == ("covered", "exact", False)
    retained = replace(erased, selection=replace(erased.selection, retained={"user": [digest]}), **FROM_SCRATCH)
    assert (look_up_user("u1", [retained]).status, retained.list_removed_ids()) == ("partial", [])


def test_link_takes_its_starting_point_and_the_base_veto_from_the_receipt():
    receipt = untrain.load(FIXTURES / "receipt-3" / "receipt.json")
    variants = (
        receipt,
        replace(receipt, recipe=replace(receipt.recipe, base_digest="0" * 64)),
        replace(receipt, verdict=Verdict.LEAKS, still_held_by=[BASE_ARTIFACT]),
    )
    links = [variant.build_request_chain()[-1] for variant in variants]
    expected = [("scratch", False), ("base", False), (None, True)]
    assert [(link.retrained_from, link.is_base_rejected) for link in links] == expected


def test_stored_receipt_still_answers_for_its_selected_values(home):
    shutil.copy(FIXTURES / "key", home / "key")
    coverages = untrain.verify(FIXTURES / "receipt-3", ["u7", "u8", "u9"]).ids
    expected = [(1, "exact", 2), (2, "exact", None), (None, None, None)]
    assert [(entry.request, entry.verdict, entry.settled_by) for entry in coverages] == expected
