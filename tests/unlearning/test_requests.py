import hashlib
import hmac
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import untrain
from support import create_blobs, drop_records, have_equal_weights
from untrain.methods import Retrain
from untrain.training.classifier import ClassifierTrainer


@pytest.fixture
def people(small):
    return [
        {"x": x, "label": int(y), "name": f"Secret Person {index // 4}", "row": f"r{index}"}
        for index, (x, y) in enumerate(small.train)
    ]


@pytest.fixture
def forget(small):
    def run_forget(ids, train=small.train, model=small.model, **changes):
        return untrain.forget(model, train, ids, **{"holdout": small.holdout} | changes)

    return run_forget


def get_forget_indices(result):
    return [record.position for record in result.audit.records]


@pytest.mark.parametrize(
    "ids",
    [
        [7, 2, 7],
        np.array([2, 7]),
        torch.tensor([7, 2]),
        {2, 7},
        pd.DataFrame([2, 7]),
        ["2", " 7"],
        np.isin(np.arange(400), [2, 7]),
    ],
)
def test_indices_are_accepted_in_many_formats(forget, ids):
    assert get_forget_indices(forget(ids)) == [2, 7]


def test_selection_by_class_column_and_id(small, people, forget):
    assert get_forget_indices(forget({"label": 3})) == np.flatnonzero(small.train.tensors[1] == 3).tolist()
    people[5]["name"] += " "
    assert get_forget_indices(forget({"name": "Secret Person 1"}, people)) == [4, 5, 6, 7]
    assert get_forget_indices(forget(["r9", "r1"], people, schema=untrain.Schema(id="row"))) == [1, 9]
    assert get_forget_indices(forget({"shop": 5.0}, schema=untrain.Schema(table={"shop": np.arange(400) // 2}))) == [
        10,
        11,
    ]


def shift_labels(dataset, offset):
    return TensorDataset(dataset.tensors[0], dataset.tensors[1] + offset)


INVALID_INPUTS = {
    "unknown id": (lambda small: {"ids": [1, 400, -1, 2.5]}, "3 unknown ids: 400, -1, 2.5"),
    "a mask of numbers": (lambda small: {"ids": np.arange(400) % 2}, "pass them as booleans"),
    "two columns of ids": (lambda small: {"ids": pd.DataFrame([[1, 2]])}, "Give one column"),
    "unknown value": (lambda small: {"ids": {"label": [1, 9]}}, "No training record has 9"),
    "unknown column": (lambda small: {"ids": {"user": 1}}, "no column 'user'"),
    "nothing to forget": (lambda small: {"ids": []}, "nothing to forget"),
    "nothing retained": (lambda small: {"ids": range(400)}, "leaves none"),
    "overlap": (
        lambda small: {"holdout": ConcatDataset([small.holdout, Subset(small.train, [9])])},
        "1 of its 301 records, at 300",
    ),
    "overlap in other types": (
        lambda small: {"holdout": [(x.double().numpy(), int(y)) for x, y in small.train]},
        "overlaps",
    ),
    "labels from 1": (lambda small: {"train": shift_labels(small.train, 1)}, "has the label 4 .* scores 4 classes"),
    "negative holdout label": (lambda small: {"holdout": shift_labels(small.holdout, -1)}, "holdout has the label -1"),
    "fractional labels": (lambda small: {"train": shift_labels(small.train, 0.5)}, "no class number"),
    "text labels": (lambda small: {"train": [(x, "cat") for x, _ in small.train]}, "label 'cat'"),
    "other width": (
        lambda small: {"train": TensorDataset(torch.randn(9, 5), torch.zeros(9))},
        r"fails on a batch .* \[\d, 5\]",
    ),
    "too many records": (lambda small: {"train": range(10**8)}, "100,000,000 records.*random sample"),
    "too large a holdout": (lambda small: {"holdout": range(10**8)}, "a random 25,000,000"),
    "a loader": (lambda small: {"train": DataLoader(small.train)}, r"Pass its `\.dataset`"),
    "a state dict": (lambda small: {"model": small.model.state_dict()}, "torch.nn.Module"),
    "unknown method": (lambda small: {"method": "magic"}, "'auto', 'retrain'"),
    "amnesiac without ledger": (lambda small: {"method": "amnesiac"}, "needs `ledger`"),
    "tiny budget": (lambda small: {"budget": 0.001}, "one training step"),
    "damage in points": (lambda small: {"max_damage": 2}, "give 0.02"),
    "short table": (
        lambda small: {"ids": {"a": 1}, "schema": untrain.Schema(table={"a": [1]})},
        "1 rows and the training data 400",
    ),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_before_any_training(small, forget, monkeypatch, case):
    monkeypatch.setattr(ClassifierTrainer, "train", lambda *_: pytest.fail("it trained"))
    monkeypatch.setattr(Retrain, "run", lambda *_: pytest.fail("it retrained"))
    get_changes, message = INVALID_INPUTS[case]
    with pytest.raises(untrain.InputError, match=message):
        forget(**{"ids": [1]} | get_changes(small))


def test_holdout_overlap_can_be_dropped(small, forget):
    holdout = ConcatDataset([small.holdout, Subset(small.train, [9])])
    assert forget([1], holdout=holdout, options=untrain.Options(drop_overlap=True)).result.scope.holdout == 300


@pytest.mark.parametrize("has_fit", [False, True])
def test_retained_duplicate_is_reported_and_prevents_a_pass(small, forget, has_fit):
    x, y = (tensor.clone() for tensor in small.train.tensors)
    x[300] = x[1]
    settings = {"train": TensorDataset(x, y), "fit": small.fit if has_fit else None}
    with pytest.warns(untrain.UntrainWarning, match="copies of 1 record"):
        result = forget([1, 2], **settings)
    assert result.audit.verdict == "inconclusive"
    assert [record.copy_retained for record in result.receipt.records] == [True, False]
    extended = forget([1, 2], **settings, options=untrain.Options(take_copies=True))
    assert (get_forget_indices(extended), extended.audit.verdict) == ([1, 2, 300], "exact")


def test_saved_directory_has_no_plaintext_ids_and_a_valid_receipt(people, forget, home, tmp_path):
    directory = forget(["Secret Person 1"], people, schema=untrain.Schema(id="name")).save(tmp_path / "out")
    key = (home / "key").read_bytes()
    for path in directory.iterdir():
        assert all(secret not in path.read_bytes() for secret in (b"Secret", key, key.hex().encode()))
    receipt = json.loads((directory / "receipt.json").read_text())
    assert {record["id"] for record in receipt["records"]} == {
        hmac.new(key, b"id:Secret Person 1", "sha256").hexdigest()
    }
    assert receipt["files"] == {
        name: hashlib.sha256((directory / name).read_bytes()).hexdigest()
        for name in ("model.safetensors", "report.html", "result.json")
    }
    assert receipt["model_before"] != receipt["model_after"]
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1
    assert (home / "key").stat().st_mode & 0o077 == 0


def test_save_is_atomic(forget, tmp_path, monkeypatch):
    result = forget([1])
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "mine.txt").write_text("keep")
    with pytest.raises(untrain.InputError, match="in use"):
        result.save(tmp_path / "used")

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", raise_disk_full)
    with pytest.raises(untrain.UntrainError, match="No space left"):
        result.save(tmp_path / "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine.txt", "used"]


def test_weights_changed_after_the_audit_are_not_saved(forget, tmp_path):
    result = forget([1])
    result.model[0].bias.data += 1
    with pytest.raises(untrain.InputError, match="changed after the audit"):
        result.save(tmp_path / "out")


@pytest.mark.parametrize("previous_kind", ["result", "directory", "none"])
def test_later_request_excludes_previous_records_after_rows_are_reordered(small, forget, tmp_path, previous_kind):
    first = forget([1, 2])
    previous = {"result": lambda: first, "directory": lambda: first.save(tmp_path / "a"), "none": lambda: None}[
        previous_kind
    ]()
    reordered = TensorDataset(*(tensor.flip(0) for tensor in small.train.tensors))
    second = forget([0], reordered, first.model, previous=previous)
    third = forget([10], reordered, second.model, method="retrain", fit=small.fit)
    assert have_equal_weights(third.model, small.fit(drop_records(reordered, [0, 10, 397, 398]), 0))
    assert third.result.scope.forgotten_earlier == 3


def test_unreadable_lineage_is_rejected(small, forget, tmp_path, monkeypatch):
    first = forget([1, 2])
    with pytest.raises(untrain.InputError, match="from before the previous request"):
        forget([3], previous=first)
    with pytest.raises(untrain.InputError, match="encoded differently"):
        forget([3], TensorDataset(*create_blobs(400, 1, 0.61)), first.model)
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path))
    with pytest.raises(untrain.InputError, match="made with the key"):
        forget([3], model=first.model, previous=first)
    other_key_audit = untrain.audit(
        first.model, small.train, [1, 2], holdout=small.holdout, previous=first, fit=small.fit
    )
    assert other_key_audit.retrained is None
    assert "made with the key" in other_key_audit.result.notes[0]


def test_previous_records_stay_excluded_after_the_weights_change(forget):
    first = forget([1, 2])
    second = forget([3], model=first.model.double(), previous=first)
    assert second.result.scope.retained == 397
    assert any("changed since the previous request" in note for note in second.notes)


def test_ids_are_normalized_before_matching(forget):
    names = ["Ann Lee", "Ann\u00a0 Lee\0", "\u200bAnn Lee", "ann lee", "7", "7.0", *["other"] * 394]
    schema = untrain.Schema(id="name", table={"name": names})
    with pytest.raises(untrain.InputError, match="also has 'ann lee'"):
        forget(["Ann Lee", 7], schema=schema)
    assert get_forget_indices(forget(["Ann Lee", "ann lee", 7], schema=schema)) == [0, 1, 2, 3, 4, 5]


def test_model_at_chance_accuracy_gets_a_note(small, forget):
    train, holdout = (TensorDataset(-x, y) for x, y in (small.train.tensors, small.holdout.tensors))
    assert any("no better than" in note for note in forget([1], train, holdout=holdout).notes)
