"""A lineage reaches another machine, or a later version, through the metadata of weights and through stored files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import stored
import support
import untrain
from lineages import (
    BRANCH,
    INPUTS,
    LABELS,
    ROW_COUNT,
    TRAIN,
    cast_round_trip,
    fit,
    list_excluded_rows,
    retrain,
)
from untrain.cli.app import app
from untrain.methods.base import Outcome
from untrain.provenance import lineage, saved_index

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "")


def switch_machine(monkeypatch, directory, key_path=None):
    directory.mkdir()
    monkeypatch.setenv("UNTRAIN_HOME", str(directory))
    if key_path:
        shutil.copy(key_path, directory / "key")


def copy_weights(tmp_path):
    (tmp_path / "copied").mkdir()
    return shutil.copy(tmp_path / "first" / "model.safetensors", tmp_path / "copied" / "release.safetensors")


def run_cli(weights_path, output_directory):
    entry = output_directory.with_name("entry.py")
    entry.write_text("import support\n\n\ndef build():\n    return support.create_mlp(16)\n")
    np.savez(data_path := output_directory.with_name("train.npz"), x=INPUTS.numpy(), y=LABELS.numpy())
    (ids_path := output_directory.with_name("ids.txt")).write_text("5\n")
    arguments = ["forget", f"{entry}:build", "--weights", weights_path, "--train", data_path, "--ids", ids_path]
    arguments += ["--method", "finetune", "--budget", 1, "-o", output_directory, "--json"]
    return json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)


def test_copied_weights_file_carries_the_lineage_to_another_machine(first, home, tmp_path, monkeypatch):
    path = copy_weights(tmp_path)
    switch_machine(monkeypatch, tmp_path / "other key")
    assert f"made with the key {first.receipt.key_id}" in run_cli(path, tmp_path / "second")["error"]
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    assert run_cli(path, tmp_path / "second")["scope"]["forgotten_earlier"] == 2
    assert [coverage.request for coverage in untrain.verify(tmp_path / "second", [1, 2, 5]).ids] == [1, 1, 2]


def test_load_state_dict_on_another_machine_finds_the_file(first, original, home, tmp_path, monkeypatch):
    (model := support.create_mlp(16)).load_state_dict(load_file(path := copy_weights(tmp_path)))
    shutil.rmtree(tmp_path / "first")
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    assert list_excluded_rows(model, [5], previous=path) == [1, 2, 5]
    monkeypatch.chdir(tmp_path)
    assert list_excluded_rows(model, [5]) == [1, 2, 5]
    switch_machine(monkeypatch, tmp_path / "other key")
    with pytest.raises(untrain.InputError, match="made with the key"):
        retrain(model, [5])
    assert list_excluded_rows(model, [5], options=BRANCH) == list_excluded_rows(original, [5]) == [5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_weights_on_another_machine_are_found_among_image_files(first, home, tmp_path, monkeypatch, dtype):
    (tmp_path / "runs").mkdir()
    (tmp_path / "first").rename(tmp_path / "runs/first")
    for directory_index in range(11):
        (image_directory := tmp_path / f"class{directory_index}").mkdir()
        for index in range(200):
            (image_directory / f"{index}.png").touch()
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    monkeypatch.chdir(tmp_path)
    assert list_excluded_rows(cast_round_trip(first.model, dtype), [5]) == [1, 2, 5]


def test_original_is_not_taken_for_a_result_that_a_cast_makes_equal(original, home, tmp_path, monkeypatch):
    model = cast_round_trip(original, torch.bfloat16)
    model[0].weight.data *= 1 + 1e-6
    nearly_equal = cast_round_trip(model, torch.bfloat16)
    nearly_equal[0].weight.data *= 1 + 2e-6

    class ReplaceWeights:
        name, needs, exact = "replace-weights", (), False

        def run(self, job):
            return Outcome(job.model.with_module(nearly_equal))

    untrain.forget(model, TRAIN, [1], method=ReplaceWeights()).save(tmp_path / "out")
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    monkeypatch.chdir(tmp_path)
    assert retrain(cast_round_trip(model, torch.bfloat16), [5])[0].receipt.earlier == []


def test_retrained_model_of_an_audit_keeps_its_records_out(original, home, tmp_path, monkeypatch):
    audit = untrain.audit(original, TRAIN, [1, 2], holdout=TensorDataset(*support.create_blobs(60, 2)), fit=fit)
    directory = audit.save(tmp_path / "audit")
    assert not (directory / "receipt.json").exists()
    assert list_excluded_rows(cast_round_trip(audit.retrained, torch.float16), [5]) == [1, 2, 5]
    assert list_excluded_rows(original, [5]) == [5]
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    assert run_cli(directory / "retrained.safetensors", tmp_path / "second")["scope"]["forgotten_earlier"] == 2


def test_sisa_ensemble_excludes_earlier_rows(home, tmp_path, monkeypatch):
    parts = stored.build_member, stored.update_member
    ensemble = untrain.train_shards(*parts, TRAIN, tmp_path / "shards", shards=2, slices=2)
    expected = untrain.train_shards(*parts, support.drop_records(TRAIN, [1, 5]), tmp_path / "clean", shards=2, slices=2)
    untrain.forget(ensemble, TRAIN, [1]).save(tmp_path / "first")
    assert support.have_equal_weights(untrain.forget(ensemble, TRAIN, [5]).model, expected)
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    loaded = untrain.load_shards(*parts, tmp_path / "shards", weights=copy_weights(tmp_path))
    assert support.have_equal_weights(untrain.forget(loaded, TRAIN, [5]).model, expected)


def test_metadata_is_keyed_reproducible_and_leaves_the_tensors_unchanged(original, home, tmp_path, monkeypatch):
    schema = untrain.Schema(id="name", table={"name": [f"person {index}" for index in range(ROW_COUNT)]})

    def save_weights(name):
        result, _ = retrain(original, [1], schema=schema)
        path = result.save(tmp_path / name) / "model.safetensors"
        torch.testing.assert_close(load_file(path), dict(result.model.state_dict()), rtol=0, atol=0)
        with safe_open(path, "pt") as file:
            return path.read_bytes(), json.loads(file.metadata()["untrain.lineage"])

    content, metadata = save_weights("first")
    assert save_weights("again")[0] == content
    assert b"person" not in content
    assert str(tmp_path).encode() not in content
    switch_machine(monkeypatch, tmp_path / "other key")
    other_content, _ = save_weights("other")
    (record,) = metadata["chain"][0]["records"]
    for digest in (record["id"], record["row"], *metadata["retained_sample"]):
        assert digest.encode() not in other_content


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"copy_retained":false', '"copy_retained":true', "was changed"),
        ("lineage/2", "lineage/9", "Upgrade"),
        ("{", "", "Cannot read"),
        pytest.param('"branch":null', f'"branch":{"[" * 200_000}', "Cannot read", id="nested"),
    ],
)
def test_altered_metadata_is_refused(first, tmp_path, old, new, message):
    state, value = load_file(tmp_path / "first/model.safetensors"), lineage.encode_lineage(first.receipt)
    save_file(state, path := tmp_path / "altered.safetensors", {"untrain.lineage": value.replace(old, new)})
    with pytest.raises(untrain.InputError, match=message):
        retrain(first.model, [5], previous=path)


def test_chain_over_the_size_limit_needs_its_receipt(original, home, tmp_path, monkeypatch):
    monkeypatch.setattr(lineage, "MAX_METADATA_BYTES", 4000)
    first, _ = retrain(original, range(10, 50))
    directory = first.save(tmp_path / "first")
    path = copy_weights(tmp_path)
    assert len(lineage.read_metadata(path)) < 4000
    assert len(list_excluded_rows(first.model, [5], previous=path)) == 41
    switch_machine(monkeypatch, tmp_path / "same key", home / "key")
    with pytest.raises(untrain.InputError, match="too many for the weights' metadata"):
        retrain(first.model, [5], previous=path)
    assert len(list_excluded_rows(first.model, [5], previous=directory)) == 41


def count_stored_rows_kept_out(model, **arguments):
    result = untrain.forget(model, stored.TRAIN, [5], method="finetune", budget=1, **arguments)
    return len(stored.TRAIN) - result.result.scope.retained - 1


@pytest.mark.parametrize(("name", "row_count"), [("lineage-1", 3), ("lineage-2", 4)])
def test_stored_metadata_still_chains(home, name, row_count):
    shutil.copy(FIXTURES / "key", home / "key")
    (model := stored.create_model()).load_state_dict(load_file(path := FIXTURES / name / "model.safetensors"))
    assert json.loads(lineage.read_metadata(path)) == json.loads(path.with_name("lineage.json").read_text())
    assert count_stored_rows_kept_out(model, previous=path) == row_count


def test_stored_index_still_binds(home):
    shutil.copy(FIXTURES / "key", home / "key")
    (home / "saved").mkdir()
    shutil.copy(FIXTURES / "index-1.json", home / "saved" / "index.json")
    assert count_stored_rows_kept_out(stored.build_member(0)) == 3


def test_results_saved_before_the_index_existed_bind_and_are_read_once(home, monkeypatch):
    shutil.copy(FIXTURES / "key", home / "key")
    model_digest = untrain.load(receipt_path := FIXTURES / "result-1" / "receipt.json").model_after
    (home / "receipts").mkdir()
    shutil.copy(receipt_path, home / "receipts" / f"{model_digest}.json")
    assert count_stored_rows_kept_out(stored.build_member(0)) == 0  # stored, but never saved
    (home / "saved" / model_digest).mkdir(parents=True)
    (home / "saved" / model_digest / "0").write_bytes(bytes(receipt_path.parent))
    assert count_stored_rows_kept_out(stored.build_member(0)) == 3
    monkeypatch.setattr(saved_index, "find_receipt", None)
    assert count_stored_rows_kept_out(stored.build_member(0)) == 3
