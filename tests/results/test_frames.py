import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import support
import tiny
import untrain

RESULT_DIRECTORIES = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/result.json"))


@pytest.mark.parametrize("directory", RESULT_DIRECTORIES, ids=lambda directory: directory.name)
def test_every_stored_result_has_a_frame_and_a_notebook_view(directory):
    result, stored = untrain.load(directory), json.loads((directory / "result.json").read_text())
    rows = stored.get("audit", stored)[result.MAIN_TABLE]
    assert len(result.to_frame()) == len(rows)
    assert ("<b>damaged</b>" in result._repr_html_()) == ("damage" in stored or "damaged" in stored)
    audit = stored.get("audit", {})
    records = [record for record in audit.get("records", []) if record.get("outcome") and audit["verdict"] != "exact"]
    tables = [table for table in (rows, records, audit.get("facts")) if table]
    assert result._repr_html_().count("<tr") == sum(min(len(table), 20) + 1 for table in tables)


def test_frame_expands_estimates_and_the_view_escapes_text():
    labels, predictions = ["<b>a</b>", "<b>a</b>", "$b$", "$b$"], ["<b>a</b>", "$b$", "$b$", "$b$"]
    result = untrain.evaluate(labels, predictions, by={"shop": [1, 1, 2, 2]})
    frame, recall = result.to_frame(), result.classes["<b>a</b>"].recall
    assert frame.loc["<b>a</b>", ["recall", "recall_low", "recall_high", "recall_n"]].tolist() == [
        0.5,
        recall.low,
        recall.high,
        2,
    ]
    assert result.to_frame("groups")["accuracy"].tolist() == [0.5, 1]
    assert ("&lt;b&gt;a" in result._repr_html_(), "<b>a" in result._repr_html_()) == (True, False)
    with pytest.raises(untrain.InputError, match="'groups'"):
        result.to_frame("group")


def test_forget_result_has_frames_of_checks_records_and_classes(small):
    result = untrain.forget(small.model, small.train, [4, 9], holdout=small.holdout, budget=3)
    assert result.to_frame()["status"].tolist() == [check.status for check in result.audit.checks]
    assert result.to_frame("records")["position"].tolist() == [4, 9]
    pd.testing.assert_frame_equal(result.to_frame("classes"), result.damage.to_frame())
    assert f"{result.audit.verdict}" in result._repr_html_()


def test_view_of_a_modified_directory_starts_with_the_problem(tmp_path):
    shutil.copytree(RESULT_DIRECTORIES[0].with_name("result-1"), tmp_path / "copy")
    (tmp_path / "copy" / "model.safetensors").write_text("")
    assert "not as it was written. model.safetensors was changed" in untrain.verify(tmp_path / "copy")._repr_html_()


def test_frames_of_values_splits_and_samples_have_all_rows():
    x, y = (tensor.numpy() for tensor in support.create_blobs(60, 0))
    values, split = untrain.value(x, y, validation=(x[:9], y[:9])), untrain.split({"a": x[:, 0], "label": y})
    assert values.to_frame()["value"].tolist() == values.values.tolist()
    assert split.to_frame().sum().to_dict() == {"train": len(split.train), "test": len(split.test)}
    samples = untrain.sample(tiny.create_model(), ["a", "b"], tokenizer=tiny.create_tokenizer(), n=3, max_new_tokens=2)
    assert samples.to_frame().groupby("prompt")["answer"].agg(list).tolist() == list(samples)
