"""A queue stays on one lineage: after an interruption at any write, and beside other runs."""

import shutil
import threading
import warnings
from pathlib import Path

import pytest

import untrain
from queues import HOLDOUT, SCHEMA, TABLE, Queue, assert_trained_on, create_model, drop_customers, fit, get_outcomes
from untrain.models.weights import load_weights
from untrain.queueing import api


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path / "queue")


def forget_from(directory, customer, output_directory):
    model = load_weights(create_model(), Path(directory) / "model.safetensors")
    with warnings.catch_warnings(action="ignore"):
        result = untrain.forget(model, TABLE, [customer], schema=SCHEMA, fit=fit, holdout=HOLDOUT, max_damage=0.2)
    return result.save(output_directory)


def call_before_next_save(monkeypatch, operation):
    commit_batch = api.commit_batch

    def commit_after_operation(*arguments):
        monkeypatch.setattr(api, "commit_batch", commit_batch)
        operation()
        return commit_batch(*arguments)

    monkeypatch.setattr(api, "commit_batch", commit_after_operation)


def test_queue_continues_from_a_plain_forget(queue, tmp_path):
    directory = forget_from(queue.run({"T1": "C001"}).current_model, "C002", tmp_path / "plain")
    assert f"The result in {directory} removed records" in queue.get_status().notes[0]
    report = queue.run({"T2": "C002"})
    assert (get_outcomes(report), report.current_model) == ({"T2": "already-removed"}, str(directory))
    assert_trained_on(queue.run({"T3": "C003"}).current_model, drop_customers(TABLE, "C001", "C002", "C003"))


def test_forget_that_saves_during_a_run_makes_the_run_fail(queue, tmp_path, monkeypatch):
    first = queue.run({"T1": "C001"}).current_model
    call_before_next_save(monkeypatch, lambda: forget_from(first, "C002", tmp_path / "plain"))
    with pytest.raises(untrain.InputError, match="After this result was computed"):
        queue.run({"T3": "C003"})
    assert (get_outcomes(queue.get_status())["T3"], queue.get_status().current_model) == ("pending", first)
    assert_trained_on(queue.run().current_model, drop_customers(TABLE, "C001", "C002", "C003"))


def test_two_queues_on_one_model_converge(queue, tmp_path, monkeypatch):
    other = Queue(tmp_path / "other")
    call_before_next_save(monkeypatch, lambda: other.run({"U1": "C002"}))
    with pytest.raises(untrain.InputError, match="After this result was computed"):
        queue.run({"T1": "C001"})
    merged = queue.run().current_model
    assert_trained_on(merged, drop_customers(TABLE, "C001", "C002"))
    assert other.run().current_model == merged


def test_removal_without_rows_supersedes_the_earlier_model(queue, tmp_path):
    first = queue.run({"T1": "C001"}).current_model
    queue.run({"T2": "C002"}, drop_customers(TABLE, "C002"), erased=True)
    with pytest.raises(untrain.InputError, match="superseded"):
        forget_from(first, "C003", tmp_path / "fork")


def test_second_run_of_one_queue_waits_for_the_first(queue, monkeypatch):
    is_waiting, second = threading.Event(), threading.Thread(target=queue.run, args=[{"T2": "C002"}])
    monkeypatch.setattr("untrain.queueing.state.report_status", lambda _: is_waiting.set())
    call_before_next_save(monkeypatch, lambda: (second.start(), is_waiting.wait(60)))
    queue.run({"T1": "C001"})
    second.join()
    assert is_waiting.is_set()
    assert get_outcomes(queue.get_status()) == {"T1": "removed", "T2": "removed"}
    assert_trained_on(queue.get_status().current_model, drop_customers(TABLE, "C001", "C002"))


def test_earlier_result_cannot_become_current(queue):
    first = queue.run({"T1": "C001"}).current_model
    second = queue.run({"T2": "C002"}).current_model
    with pytest.raises(untrain.InputError, match="not a passing result that has removed the same records"):
        queue.run({"T3": "C003"}, previous=first)
    shutil.rmtree(first)
    assert get_outcomes(queue.run({"T3": "C001"})) == {"T3": "already-removed"}
    shutil.rmtree(second)
    with pytest.raises(untrain.InputError, match="no longer has the queue's current model"):
        queue.run({"T4": "C003"})


def test_changed_state_missing_roster_and_other_key_are_errors(queue, tmp_path, monkeypatch):
    queue.run({"T1": "C999"})
    (queue.directory / "roster.safetensors").unlink()
    with pytest.raises(untrain.InputError, match="would read as not found"):
        queue.run()
    path = queue.directory / "queue.json"
    path.write_text(path.read_text().replace("not-found", "removed"))
    with pytest.raises(untrain.InputError, match="was changed"):
        queue.run()
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other-home"))
    with pytest.raises(untrain.InputError, match="was made with the key"):
        queue.run()
