"""Each request gets the outcome that its rows deserve. A model is compared with one fitted without those rows."""

import copy
import functools
import json
from dataclasses import replace
from datetime import date

import pandas as pd
import pytest
import torch

import support
import untrain
from queues import TABLE, Queue, assert_trained_on, create_model, create_rows, drop_customers, get_outcomes, to_tensors
from untrain.provenance.statements import get_statement_name
from untrain.provenance.store import store_receipt
from untrain.queueing import api
from untrain.results.records import RecordOutcome


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path / "queue")


def read_statement(queue, ticket):
    return json.loads((queue.directory / "statements" / f"{get_statement_name(ticket)}.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_unknown_id_has_its_own_outcome_and_does_not_abort_the_batch(queue):
    report = queue.run({"T1": "C001", "T2": "C999", "T3": "C001"})
    assert get_outcomes(report) == {"T1": "removed", "T2": "not-found", "T3": "removed"}
    assert (report.exit_code, [request.row_count for request in report.requests]) == (4, [3, None, 3])
    assert report.requests[0].age_days == (date.today() - date(2026, 11, 2)).days
    assert_trained_on(report.current_model, drop_customers(TABLE, "C001"))
    assert [read_statement(queue, ticket)["outcome"] for ticket in ("T1", "T2")] == ["removed", "not-found"]
    assert not any(b"C001" in content or b"C999" in content for content in read_files(queue.directory).values())


def test_rerun_of_the_same_requests_changes_no_file(queue):
    requests = {"T1": "C001", "T2": "C999", "T3": "c002"}
    first, files = queue.run(requests), read_files(queue.directory)
    second = queue.run(requests)
    assert (second.requests, second.exit_code, second.batch) == (first.requests, 4, None)
    assert read_files(queue.directory) == files


def test_other_spelling_stays_open_until_it_is_corrected(queue):
    spellings = ["c007", "C7", "C 007", "C-007", "007", "7.0", "Ｃ007"]  # noqa: RUF001
    report = queue.run({f"T{index}": spelling for index, spelling in enumerate(spellings)})
    assert set(get_outcomes(report).values()) == {"similar-id"}
    assert (report.exit_code, report.current_model) == (4, None)
    assert "The id of the ticket 'T0' resembles 'C007'." in report.notes
    assert read_statement(queue, "T0")["outcome"] == "open"
    outcomes = get_outcomes(queue.run({"T0": " C007 "}, confirmed_tickets=["T1"]))
    assert (outcomes["T0"], outcomes["T1"], outcomes["T2"]) == ("removed", "not-found", "similar-id")


def test_id_with_a_second_spelling_in_the_data_is_not_removed_by_half(queue):
    table = pd.concat([TABLE, create_rows(["C1", "Ann@example.org", "ann@example.org"], 2)])
    report = queue.run({"T1": "C001", "T2": "ANN@example.org"}, table)
    assert get_outcomes(report) == {"T1": "similar-id", "T2": "removed"}
    assert report.requests[1].row_count == 2
    report = queue.run({"T3": "C1"}, table)
    assert get_outcomes(report) == {"T1": "removed", "T3": "removed"}
    assert_trained_on(report.current_model, drop_customers(TABLE, "C001"))


def test_repeated_customer_is_already_removed_only_without_new_rows(queue):
    queue.run({"T1": "C001", "T2": "C002", "T3": "C003"})
    added = create_rows(["C002", "C002", "C100"], 3)
    table = pd.concat([drop_customers(TABLE, "C003"), added]).sample(frac=1, random_state=0)
    report = queue.run({"T4": "C001", "T5": "C002", "T6": "C003"}, table)
    assert get_outcomes(report) == {"T4": "already-removed", "T5": "removed", "T6": "already-removed"}
    assert (report.exit_code, report.requests[1].row_count) == (0, 2)
    assert_trained_on(report.current_model, drop_customers(table, "C001", "C002"))


def test_erased_rows_need_the_option_and_then_stay_out(queue):
    queue.run({"T1": "C001"})
    table = drop_customers(TABLE, "C002").drop(index=9)  # and one row of C003
    assert get_outcomes(queue.run({"T2": "C002", "T3": "C003"}, table)) == {"T2": "rows-erased", "T3": "rows-erased"}
    with pytest.raises(untrain.InputError, match="Use the method retrain"):
        queue.run(None, table, erased=True, method="approximate")
    report = queue.run(None, table, erased=True)
    assert [(request.outcome, request.row_count) for request in report.requests] == [("removed", 3), ("removed", 3)]
    assert untrain.verify(report.current_model, ["C002", "C003"]).exit_code == 0
    assert get_outcomes(queue.run({"T4": "C002"}, table)) == {"T4": "already-removed"}
    restored = queue.run({"T5": "C004"}, TABLE)
    assert_trained_on(restored.current_model, drop_customers(TABLE, "C001", "C002", "C003", "C004"))


def test_erased_id_is_told_from_a_typo_only_by_evidence(queue):
    table, requests = drop_customers(TABLE, "C002"), {"erased": "C002", "typo": "C902"}
    report = queue.run(requests, table, erased=True)
    assert (set(get_outcomes(report).values()), report.exit_code, report.verdict) == ({"unconfirmed-id"}, 4, "exact")
    assert_trained_on(report.current_model, table)
    assert not any(item.covered for item in untrain.verify(report.current_model, ["C002", "C902"]).ids)
    for erased in (True, False):
        rerun = queue.run(requests, table, erased=erased)
        assert (rerun.requests, rerun.batch) == (report.requests, None)
    report = queue.run(None, table, erased=True, trained_ids=TABLE["customer"])
    assert get_outcomes(report) == {"erased": "removed", "typo": "not-found"}
    assert read_statement(queue, "erased")["row_count"] is None
    assert [item.covered for item in untrain.verify(report.current_model, ["C002", "C902"]).ids] == [True, False]


def test_id_that_appears_later_is_reported_and_removed_when_listed_again(queue):
    queue.run({"T1": "C100"})
    table = pd.concat([TABLE, create_rows(["C100", "C101"], 4)])
    assert "now has rows with the id of 'T1'" in queue.run(None, table).notes[0]
    assert get_outcomes(queue.run({"T1": "C100"}, table)) == {"T1": "removed"}


def test_inconclusive_batch_leaves_requests_open_and_the_model_unchanged(queue):
    table = pd.concat([TABLE, TABLE.iloc[[3]].assign(customer="C100")])
    report = queue.run({"T1": "C001", "T2": "C002"}, table)
    assert (report.exit_code, report.verdict, report.current_model) == (3, "inconclusive", None)
    assert set(get_outcomes(report).values()) == {"audit-failed"}
    assert read_statement(queue, "T2")["open_reason"] == "inconclusive"
    report = queue.run(None, table, options=untrain.Options(take_copies=True))
    assert (report.exit_code, [request.row_count for request in report.requests]) == (0, [3, 3])
    assert_trained_on(report.current_model, drop_customers(TABLE, "C001", "C002"))


def test_damaged_model_does_not_become_current(queue):
    report = queue.run({"T1": "C001"}, TABLE.assign(label=1 - TABLE["label"]))
    assert (report.exit_code, report.current_model, get_outcomes(report)) == (1, None, {"T1": "audit-failed"})
    assert read_statement(queue, "T1")["open_reason"] == "damaged"


def test_fit_that_may_reproduce_the_current_model_is_exact(queue):
    def fit_by_descent(dataset, seed):
        torch.manual_seed(seed)
        return support.train_in_place(create_model(), *dataset.tensors, epochs=10, learning_rate=0.2)

    first = queue.run({"T1": "C001"}, fit=fit_by_descent)
    second = queue.run({"T2": "C001"}, pd.concat([TABLE, create_rows(["C001"], 5)]), fit=fit_by_descent)
    assert (get_outcomes(second), second.verdict) == ({"T2": "removed"}, "exact")
    assert untrain.load(second.batch).model_after == untrain.load(first.batch).model_after


def test_warm_start_does_not_settle_erased_rows(queue):
    torch.manual_seed(0)
    original = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    original = support.train_in_place(original, *to_tensors(TABLE), epochs=20)
    report = queue.run(
        {"T1": "C002"},
        drop_customers(TABLE, "C002"),
        model=original,
        erased=True,
        trained_ids=["C002"],
        fit=lambda dataset, _: support.train_in_place(copy.deepcopy(original), *dataset.tensors, epochs=1),
    )
    assert (report.current_model, get_outcomes(report)) == (None, {"T1": "audit-failed"})


def test_approximate_batch_settles_only_the_subjects_with_evidence(queue, monkeypatch):
    @functools.wraps(untrain.forget)
    def forget_with_weak_evidence(**arguments):
        """Of the rows 3 to 5 of C001, two have evidence of their removal. No other row has."""
        result, verdict = untrain.forget(**arguments), untrain.Verdict.NO_LEAK_FOUND
        records = [
            replace(record, outcome=RecordOutcome.REMOVED if record.position in (3, 4) else RecordOutcome.NO_TRACE)
            for record in result.audit.records
        ]
        store_receipt(receipt := replace(result.receipt, verdict=verdict))
        return replace(result, audit=replace(result.audit, verdict=verdict, records=records), receipt=receipt)

    with monkeypatch.context() as patch:
        patch.setattr(api, "forget", forget_with_weak_evidence)
        report = queue.run({"T1": "C001", "T2": "C002"})
    assert (get_outcomes(report), report.exit_code) == ({"T1": "removed", "T2": "audit-failed"}, 3)
    report = queue.run({"T3": "C001", "T4": "C002"}, drop_customers(TABLE, "C039"))
    assert get_outcomes(report) == {"T2": "removed", "T3": "already-removed", "T4": "removed"}
    assert [read_statement(queue, ticket)["unconfirmed_row_count"] for ticket in ("T1", "T3", "T4")] == [1, 1, 0]


def test_closed_ticket_cannot_be_reused(queue):
    queue.run({"T1": "C001"})
    with pytest.raises(untrain.InputError, match="already has for another id"):
        queue.run({"T2": "C003", "T1": "C002"})
    assert get_outcomes(queue.get_status()) == {"T1": "removed"}
