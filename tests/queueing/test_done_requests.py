"""A request reads as done, and its statement claims a verdict, only as far as the current model supports that."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from sklearn.linear_model import LogisticRegression

import untrain
from queues import (
    FEATURES,
    HOLDOUT,
    SCHEMA,
    TABLE,
    Queue,
    assert_trained_on,
    create_model,
    drop_customers,
    fit,
    get_model,
    get_outcomes,
)
from untrain.models.weights import load_weights
from untrain.provenance.receipts import read_receipt
from untrain.provenance.statements import get_statement_name
from untrain.provenance.store import store_receipt
from untrain.queueing import api
from untrain.results.records import RecordOutcome

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path / "queue")


def read_removal(queue, ticket):
    return json.loads((queue.directory / "statements" / f"{get_statement_name(ticket)}.json").read_text())["removal"]


def replace_verdict(result, verdict):
    """Return `result` as if an approximate method had reached `verdict`, with evidence for every row."""
    records = [replace(record, outcome=RecordOutcome.REMOVED) for record in result.audit.records]
    method = replace(result.receipt.method, name="approximate")
    store_receipt(receipt := replace(result.receipt, verdict=verdict, method=method, recipe=None))
    return replace(result, audit=replace(result.audit, verdict=verdict, records=records), receipt=receipt)


def run_approximate_batch(queue, customers_by_ticket):
    commit_batch = api.commit_batch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            api,
            "commit_batch",
            lambda store, removals, result: commit_batch(
                store, removals, replace_verdict(result, untrain.Verdict.NO_LEAK_FOUND)
            ),
        )
        return queue.run(customers_by_ticket)


def forget_customer(model, customer, verdict):
    result = untrain.forget(model, TABLE, [customer], schema=SCHEMA, fit=fit, holdout=HOLDOUT, max_damage=0.2)
    return result if verdict == "exact" else replace_verdict(result, untrain.Verdict(verdict))


def test_trained_id_without_its_prefix_is_not_removed(queue):
    report = queue.run({"T1": "7"}, erased=True, trained_ids=[7, 8])
    assert (get_outcomes(report), report.current_model) == ({"T1": "similar-id"}, None)


@pytest.mark.parametrize("placeholder", ["deleted", None])
def test_rows_that_lost_only_their_id_are_removed(queue, placeholder):
    queue.run({"T1": "C999"})
    table = TABLE.assign(customer=TABLE["customer"].mask(TABLE["customer"].isin(["C002", "C003"]), placeholder))
    report = queue.run({"T2": "C002"}, table, erased=True)
    assert [(request.outcome, request.row_count) for request in report.requests] == [("removed", 3)]
    assert_trained_on(report.current_model, drop_customers(TABLE, "C002"))
    assert_trained_on(queue.run({"T3": "C004"}, table).current_model, drop_customers(TABLE, "C002", "C004"))


def test_estimator_loses_renamed_rows_and_keeps_common_equal_rows(queue):
    table = TABLE.copy()
    table.loc[[9, 12], [*FEATURES, "label"]] = table.loc[[6, 6], [*FEATURES, "label"]].to_numpy()  # a row of C002
    arguments = {"model": LogisticRegression().fit(table[FEATURES], table["label"]), "fit": None}
    queue.run({"T1": "C999"}, table, **arguments)
    table = table.drop(index=6).replace({"customer": {"C002": "deleted"}})
    report = queue.run({"T2": "C002"}, table, erased=True, **arguments)
    retained = drop_customers(table, "deleted")
    expected = LogisticRegression().fit(retained[FEATURES], retained["label"])
    assert untrain.load_estimator(report.current_model).coef_ == pytest.approx(expected.coef_)


def test_plain_forget_on_a_restored_backup_does_not_return_a_subject_to_the_current_model(queue, tmp_path):
    queue.run({"T1": "C001"})
    first = queue.run({"T2": "C002"}, drop_customers(TABLE, "C002"), erased=True).current_model
    model = load_weights(create_model(), Path(first, "model.safetensors"))
    result = untrain.forget(model, TABLE, {"customer": "C003"}, fit=fit, holdout=HOLDOUT, max_damage=0.2)
    result.save(tmp_path / "plain")
    assert_trained_on(queue.run().current_model, drop_customers(TABLE, "C001", "C002", "C003"))


@pytest.mark.parametrize("verdicts", [["leaks", "no-leak-found"], ["no-leak-found"]])
def test_result_with_weaker_evidence_does_not_become_current(queue, tmp_path, verdicts):
    first, model = queue.run({"T1": "C001"}).current_model, get_model()
    for index, verdict in enumerate(verdicts):
        result = forget_customer(model, f"C01{index}", verdict)
        model, directory = result.model, result.save(tmp_path / f"plain-{index}")
    assert queue.run().current_model == first
    with pytest.raises(untrain.InputError, match="not a passing result"):
        queue.run(previous=directory)


def test_statement_keeps_the_verdict_of_its_own_removal(queue):
    first = queue.run({"T1": "C001"}).current_model
    second = run_approximate_batch(queue, {"T2": "C002"}).current_model
    assert get_outcomes(queue.run({"T3": "C001", "T4": "C002"})) == dict.fromkeys(["T3", "T4"], "already-removed")
    shutil.rmtree(first)
    shutil.rmtree(queue.directory / "statements")
    queue.run({"T1": "C001", "T2": "C002", "T3": "C001", "T4": "C002"})
    removals = [read_removal(queue, ticket) for ticket in ("T1", "T2", "T3", "T4")]
    assert [removal["verdict"] for removal in removals] == ["exact", "no-leak-found"] * 2
    assert {removal["receipt_digest"] for removal in removals} == {read_receipt(Path(second, "receipt.json")).digest}


def test_exact_removal_is_cited_from_a_result_that_failed_for_another_subject(queue, tmp_path):
    first = forget_customer(get_model(), "C001", "exact")
    first.save(tmp_path / "first")
    second = forget_customer(first.model, "C002", "leaks")
    second.save(tmp_path / "second")
    assert get_outcomes(queue.run({"T1": "C001"}, model=second.model)) == {"T1": "already-removed"}
    assert read_removal(queue, "T1")["verdict"] == "exact"


def test_restored_state_does_not_reuse_a_batch_directory(queue):
    queue.run({"T1": "C001"})
    backup = (queue.directory / "queue.json").read_bytes()
    queue.run({"T2": "C002"})
    (queue.directory / "queue.json").write_bytes(backup)
    report = queue.run({"T2": "C002", "T3": "C003"})
    assert get_outcomes(report) == {"T2": "already-removed", "T3": "removed"}
    assert_trained_on(report.current_model, drop_customers(TABLE, "C001", "C002", "C003"))
