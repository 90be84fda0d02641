import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import support
import untrain
from untrain.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def run_cli(*arguments):
    invocation = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return invocation.exit_code, invocation.output


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "<html></html>")


@pytest.fixture
def first_result(small, tmp_path):
    torch.manual_seed(0)
    model = support.train_with_ledger(support.create_mlp(32), small.train, tmp_path / "ledger", {"group": [1, 2]})
    result = untrain.forget(model, small.train, [1, 2], ledger=tmp_path / "ledger", budget=3)
    result.save(tmp_path / "one")
    return result


def test_a_chain_is_followed_and_ids_are_looked_up(first_result, small, tmp_path, home):
    second = untrain.forget(first_result.model, small.train, [7], holdout=small.holdout, budget=3)
    verification = untrain.verify(directory := second.save(tmp_path / "two"), [1, "7", 8])
    assert [(link.records, link.verdict) for link in verification.chain] == [
        (2, first_result.audit.verdict),
        (1, second.audit.verdict),
    ]
    assert [(coverage.covered, coverage.request) for coverage in verification.ids] == [
        (True, 1),
        (True, 2),
        (False, None),
    ]
    assert (verification.intact, verification.exit_code, run_cli("verify", directory, "--id", 2)[0]) == (True, 1, 0)
    shutil.rmtree(home / "receipts")
    assert (
        f"'2' was in request 1, which ended {first_result.audit.verdict}" in run_cli("verify", directory, "--id", 2)[1]
    )
    (home / "key").unlink()
    assert (
        run_cli("verify", directory)[0],
        run_cli("verify", directory, "--id", 2)[0],
        run_cli("purge", directory, "--yes")[0],
    ) == (
        3,
        2,
        2,
    )


def test_any_changed_byte_is_detected_with_its_file(first_result, tmp_path):
    random, directory = np.random.default_rng(0), tmp_path / "one"
    for path in directory.iterdir():
        content = path.read_bytes()
        for index in random.integers(0, len(content), 300 if path.name == "receipt.json" else 3):
            path.write_bytes(content[:index] + bytes([content[index] ^ random.integers(1, 128)]) + content[index + 1 :])
            (problem,) = untrain.verify(directory).problems
            assert path.name in problem
        path.write_bytes(content)
    assert untrain.verify(directory).exit_code == 0
    shutil.copy(directory / "model.safetensors", directory / "pytorch_model.bin")
    assert untrain.verify(directory).problems == ["pytorch_model.bin holds weights that the receipt does not cover."]


def test_a_changed_receipt_stops_the_next_request(first_result, small, tmp_path, home):
    for path, previous in ((tmp_path / "one" / "receipt.json", tmp_path / "one"), (home / "receipts", None)):
        path = path / f"{first_result.receipt.model_after}.json" if path.is_dir() else path
        path.write_text(path.read_text().replace(first_result.receipt.records[0].row, "0" * 64))
        with pytest.raises(untrain.InputError, match=f"{path.name} was changed"):
            untrain.forget(first_result.model, small.train, [7], previous=previous)


def test_purge_lists_artifacts_and_deletes_them_only_with_yes(first_result, small, tmp_path):
    """The second request names no ledger, but the ledger still contains its records."""
    ledger, before = tmp_path / "ledger", set((tmp_path / "ledger").iterdir())
    second = untrain.forget(first_result.model, small.train, [7], budget=3).save(tmp_path / "two")
    (ledger / "checkpoint-00000001.safetensors").write_text("mine")
    assert "Nothing was deleted" in run_cli("purge", second)[1]
    assert before < set(ledger.iterdir())
    result = json.loads(run_cli("purge", second, "--yes", "--json")[1])
    assert {path.name for path in ledger.iterdir()} == {"checkpoint-00000001.safetensors"}
    assert "`amnesiac`" in result["losses"][0]
    assert [artifact["path"] for artifact in result["others"]] == [None, None, str(tmp_path / "one")]
    assert run_cli("purge", second, "--yes")[1].startswith("Nothing was deleted: no file")
    assert (untrain.purge(tmp_path / "one").own, untrain.verify(tmp_path / "one").exit_code) == ([], 0)


def test_purge_keeps_a_newer_ledger_and_rejects_an_edited_receipt(first_result, small, tmp_path):
    manifest = tmp_path / "ledger" / "ledger.json"
    manifest.write_text(manifest.read_text() + " ")
    assert untrain.purge(tmp_path / "one").others[-1].path == str(tmp_path / "ledger")
    shutil.rmtree(tmp_path / "ledger")
    support.train_with_ledger(support.create_mlp(32), small.train, tmp_path / "ledger", {"group": [1, 2]})
    assert untrain.purge(tmp_path / "one", delete=True).own == []
    assert untrain.Ledger(tmp_path / "ledger").records_in(0)
    receipt = tmp_path / "one" / "receipt.json"
    receipt.write_text(receipt.read_text().replace(str(tmp_path / "ledger"), str(tmp_path)))
    with pytest.raises(untrain.InputError, match="cannot be trusted"):
        untrain.purge(tmp_path / "one", delete=True)


def test_purge_deletes_only_cached_models_trained_on_the_records(small, tmp_path, home):
    def run_forget(ids, **options):
        options = untrain.Options(references=2, **options)
        settings = {"holdout": small.holdout, "fit": small.fit, "method": "finetune", "budget": 1, "options": options}
        return untrain.forget(small.model, small.train, ids, **settings)

    def purge_cache_kinds():
        return [Path(artifact.path).parent.parent.name for artifact in untrain.purge(directory, delete=True).own]

    directory = run_forget([1, 2], shadows=4).save(tmp_path / "one")
    assert (purge_cache_kinds(), purge_cache_kinds()) == (["shadows"], [])
    assert list(home.glob("cache/references/*/*/reference-1.safetensors"))
    run_forget([3], branch=True)
    assert purge_cache_kinds() == ["references"]
    assert not list(home.glob("cache/**/*.safetensors"))
    assert [(home / name).stat().st_mode & 0o077 for name in ("cache", "receipts", "saved", "key")] == [0] * 4


def test_purge_deletes_shards_trained_on_the_records(small, tmp_path):
    def update(model, dataset, seed):
        support.train_in_place(model, *dataset.tensors, 1)

    callbacks = lambda seed: support.create_mlp(8), update
    ensemble = untrain.train_shards(*callbacks, small.train, tmp_path / "shards", shards=2, slices=2)
    (tmp_path / "shards" / "2027-01-04.safetensors").write_text("mine")
    result = untrain.forget(ensemble, small.train, [1], holdout=small.holdout)
    # Existing receipts identify a stale shard by this text, so it can never be reworded.
    assert "A shard's checkpoint, which is no longer needed" in [item.what for item in result.receipt.still_held_by]
    assert "only with the `weights`" in untrain.purge(result.save(tmp_path / "one"), delete=True).losses[0]
    (tmp_path / "shards" / "2027-01-04.safetensors").unlink()
    untrain.train_shards(*callbacks, support.drop_records(small.train, [1]), tmp_path / "clean", shards=2, slices=2)
    remaining, clean = ({path.name for path in (tmp_path / name).iterdir()} for name in ("shards", "clean"))
    assert remaining == clean
    assert support.have_equal_weights(
        untrain.load_shards(*callbacks, tmp_path / "shards", weights=tmp_path / "one"), result.model
    )


def test_purge_lists_a_moved_ledger_and_a_result_from_before_further_training(first_result, small, tmp_path):
    (tmp_path / "ledger").rename(tmp_path / "elsewhere")
    trained = support.train_in_place(copy.deepcopy(first_result.model), *small.train[3:], 1)
    second = untrain.forget(trained, small.train, [7], previous=first_result, budget=3)
    listed_paths = [artifact.path for artifact in untrain.purge(second.save(tmp_path / "two"), delete=True).others]
    assert listed_paths == [None, None, str(tmp_path / "ledger"), str(tmp_path / "one")]


def test_row_index_is_not_mistaken_for_an_id(first_result, small, tmp_path):
    schema = untrain.Schema(id="uid", table={"uid": range(399, -1, -1)})
    second = untrain.forget(first_result.model, small.train, [30], schema=schema, budget=3)
    verification = untrain.verify(directory := second.save(tmp_path / "two"), [1, 30])
    assert ([coverage.covered for coverage in verification.ids], verification.exit_code) == ([False, True], 1)
    assert "Request 1 had no id column 'uid'" in verification.notes[0]
    assert untrain.verify(directory, np.int64(30)).exit_code == 0


def test_purge_deletes_a_ledger_and_its_copy(first_result, small, tmp_path):
    shutil.copytree(tmp_path / "ledger", tmp_path / "copy")
    second = untrain.forget(first_result.model, small.train, [7], ledger=tmp_path / "copy", budget=3)
    output = run_cli("purge", second.save(tmp_path / "two"), "--yes")[1]
    assert (output.splitlines()[0], output.count("Deleted: A ledger")) == ("Deleted 2 artifacts.", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


def test_id_with_retained_rows_is_not_covered_and_those_rows_stay_retained(small, tmp_path):
    table = {"user": np.arange(400) // 10, "day": np.arange(400) % 10}
    settings = {"holdout": small.holdout, "schema": untrain.Schema(id="user", table=table), "budget": 3}
    first_result = untrain.forget(small.model, small.train, {"day": 0}, **settings)
    second = untrain.forget(first_result.model, small.train, [11], **settings)
    assert second.result.scope.retained == 400 - 40 - 9
    code, output = run_cli("verify", second.save(tmp_path / "two"), "--id", 3, "--id", 11)
    assert (code, "'3' was in request 1 with only some" in output, "'11' was in request 2, which" in output) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize("moved", [False, True])
def test_purge_deletes_a_symlinked_ledger(first_result, small, tmp_path, moved):
    ledger, other = tmp_path / "ledger", tmp_path / "other"
    if moved:
        ledger.symlink_to(ledger.rename(other))
    else:
        other.symlink_to(ledger)
    second = untrain.forget(first_result.model, small.train, [7], ledger=other, budget=3)
    directory = second.save(tmp_path / "two")
    if not moved:
        other.unlink()
    assert len(untrain.purge(directory, delete=True).own) == 1 + moved
    assert (ledger.exists(), other.exists()) == (False, False)
    assert not any(artifact.ledger for artifact in untrain.purge(directory).others)


def test_purge_does_not_list_a_new_result_saved_at_an_earlier_path(first_result, small, tmp_path):
    shutil.rmtree(tmp_path / "one")
    second = untrain.forget(first_result.model, small.train, [7], budget=3).save(tmp_path / "one")
    assert [artifact.path for artifact in untrain.purge(second).others] == [None, None]
