"""`verify(reproduce=True)` on plain classifiers."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import support
import untrain
from untrain.cli.app import app
from untrain.provenance.receipts import ReceiptKey, read_receipt, sign_receipt
from untrain.results.exactness import TensorSource
from untrain.results.provenance import list_missing_flags
from untrain.utils.io import compute_file_digest, write_json

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

FORGET_INDICES = [3, 50, 170]
FEATURE_NAMES = [f"x{index}" for index in range(support.FEATURE_COUNT)]
MODEL_FUNCTION = """
from pathlib import Path
from safetensors.torch import load_file
import support

def build():
    return support.create_mlp(width=32)

def request():
    Path(__file__).with_name("called").touch()
    model = build()
    model.load_state_dict(load_file(Path(__file__).with_name("original.safetensors")))
    return model
"""


def create_architecture(**settings):
    return support.create_mlp(width=32, **settings)


def shuffle_rows(dataset):
    return TensorDataset(*dataset[torch.randperm(len(dataset), generator=torch.Generator().manual_seed(5))])


def save_result(small, directory, model=None, train=None, ids=FORGET_INDICES, method="retrain", **arguments):
    model, train = small.model if model is None else model, small.train if train is None else train
    result = untrain.forget(model, train, ids, holdout=small.holdout, method=method, **arguments)
    result.save(directory)
    return result


def reproduce_result(directory, train, **arguments):
    return untrain.verify(directory, reproduce=True, train=train, **{"model": create_architecture()} | arguments)


def sign_again(directory, **changes):
    """Update the receipt as the holder of the key could, so that the integrity check passes."""
    receipt = read_receipt(directory / "receipt.json")
    files = {name: compute_file_digest(directory / name) for name in receipt.files}
    write_json(directory / "receipt.json", sign_receipt(replace(receipt, files=files, **changes), ReceiptKey()))


def edit_weights(directory, name, offset):
    state = load_file(directory / "model.safetensors")
    state[name].view(-1)[0] += offset
    save_file(state, directory / "model.safetensors")
    sign_again(directory)


def edit_environment(directory, **entries):
    recipe = read_receipt(directory / "receipt.json").recipe
    sign_again(directory, recipe=replace(recipe, environment=recipe.environment | entries))


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def saved(small, tmp_path):
    save_result(small, tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def table(small, tmp_path):
    """Run a request from the command line, on a CSV file."""
    x, y = small.train.tensors
    frame = pd.DataFrame(x.numpy(), columns=FEATURE_NAMES).assign(segment=y.numpy(), uid=np.arange(len(y)) + 1000)
    frame.to_csv(tmp_path / "train.csv", index=False)
    save_file(small.model.state_dict(), tmp_path / "original.safetensors")
    (tmp_path / "reproduced_model.py").write_text(MODEL_FUNCTION)
    flags = ["--train", tmp_path / "train.csv", "--label", "segment", "--id-column", "uid", "--where", "uid=1007"]
    output = run_cli("forget", f"{tmp_path}/reproduced_model.py:request", *flags, "-o", tmp_path / "out")
    assert output.exit_code == 0, output.output
    (tmp_path / "called").unlink()
    return frame


def test_result_is_reproduced_with_or_without_the_removed_rows_in_any_order(small, saved):
    retained = support.drop_records(small.train, FORGET_INDICES)
    for train in (small.train, shuffle_rows(retained), support.drop_records(small.train, FORGET_INDICES[:1])):
        result = reproduce_result(saved, train)
        assert (result.reproduction.status, result.exit_code) == ("reproduced", 0), result
        assert result.reproduction.identical_count == result.reproduction.tensor_count == 4


def test_reproduction_leaves_the_callers_model_and_random_state_unchanged(small, saved):
    model = create_architecture()
    expected, random_state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    untrain.verify(saved, reproduce=True, train=small.train, model=model)
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in expected.items())
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["0.weight", "1.running_mean", "1.num_batches_tracked"])
def test_tampered_and_signed_weights_fail_even_if_they_are_passed_as_the_model(small, tmp_path, name):
    save_result(small, tmp_path / "out", model=small.fit(small.train, 0, norm=True))
    model = create_architecture(norm=True)
    assert reproduce_result(tmp_path / "out", small.train, model=model).exit_code == 0
    edit_weights(tmp_path / "out", name, 1 if "num_batches" in name else 1e-4)
    model.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    assert untrain.verify(tmp_path / "out").exit_code == 0
    result = reproduce_result(tmp_path / "out", small.train, model=model)
    assert (result.reproduction.status, result.exit_code) == ("failed", 1)
    assert result.reproduction.identical_count == result.reproduction.tensor_count - 1
    assert name in result.reproduction.finding


def test_changed_data_fails(small, saved):
    x, y = small.train.tensors
    edited_x, edited_y = x.clone(), y.clone()
    edited_x[0, 0] += 1e-3
    edited_y[0] = (y[0] + 1) % support.CLASS_COUNT
    duplicated = small.train[[1, *range(1, len(y))]]
    for tensors in ((edited_x, y), (x, edited_y), (x[1:], y[1:]), duplicated):
        result = reproduce_result(saved, TensorDataset(*tensors))
        assert (result.reproduction.status, result.exit_code) == ("failed", 1)
        assert "The data is not what the result was trained on" in result.reproduction.finding


def test_other_hardware_is_inconclusive_and_reports_the_distance(small, saved):
    expected = load_file(saved / "model.safetensors")
    norm = float(torch.cat([tensor.flatten() for tensor in expected.values()]).norm())
    edit_environment(saved, processor="another processor")
    assert reproduce_result(saved, small.train).exit_code == 0
    edit_weights(saved, "0.weight", 0.01)
    result = reproduce_result(saved, small.train)
    assert (result.reproduction.status, result.exit_code) == ("inconclusive", 3)
    assert result.reproduction.relative_distance == pytest.approx(0.01 / norm, rel=1e-3)
    assert result.reproduction.agreement.n == len(small.train) - len(FORGET_INDICES)
    assert result.reproduction.agreement.value > 0.98
    assert ["another processor" in difference for difference in result.reproduction.differences] == [True]


def test_second_request_is_reproduced_from_data_that_has_the_rows_of_both(small, tmp_path):
    first = save_result(small, tmp_path / "first")
    save_result(small, tmp_path / "second", model=first.model, ids=[9])
    assert reproduce_result(tmp_path / "second", shuffle_rows(small.train)).exit_code == 0


def test_retained_duplicate_of_a_removed_row_stays_in_the_reproduction(small, tmp_path):
    train = TensorDataset(*small.train[[*range(len(small.train)), 3]])
    save_result(small, tmp_path / "out", train=train, ids=[3])
    for data in (train, support.drop_records(train, [3])):
        reproduction = reproduce_result(tmp_path / "out", data).reproduction
        assert reproduction.status == "reproduced"
        assert "verdict is still" in reproduction.finding


def test_third_party_reproduces_from_the_retained_rows_alone(small, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    retained = shuffle_rows(support.drop_records(small.train, FORGET_INDICES))
    assert untrain.verify(saved).exit_code == 3
    assert reproduce_result(saved, retained).exit_code == 0
    assert reproduce_result(saved, support.drop_records(small.train, [0, 1, 2])).exit_code == 1
    result = reproduce_result(saved, small.train)
    assert result.exit_code == 3
    assert "exactly the retained rows" in result.reproduction.finding


def test_retained_digest_depends_on_the_key_and_not_on_the_order(small, tmp_path, monkeypatch):
    def compute_digest(train, ids):
        return untrain.forget(small.model, train, ids, fit=small.fit).receipt.recipe.retained_digest

    digest, reversed_rows = compute_digest(small.train, [0]), [tensor.flip(0) for tensor in small.train.tensors]
    assert compute_digest(TensorDataset(*reversed_rows), [len(small.train) - 1]) == digest
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    assert compute_digest(small.train, [0]) != digest


def test_base_must_be_the_recorded_one_and_a_loss_must_be_passed_again(small, tmp_path):
    base, options = create_architecture(), untrain.Options(loss=nn.CrossEntropyLoss(label_smoothing=0.1))
    save_result(small, tmp_path / "out", base=base, options=options)
    assert reproduce_result(tmp_path / "out", small.train, base=base, options=options).exit_code == 0
    result = reproduce_result(tmp_path / "out", small.train, base=create_architecture(), options=options)
    assert result.exit_code == 1
    assert "`base` does not have the weights" in result.reproduction.finding
    with pytest.raises(untrain.InputError, match="Pass `base`"):
        reproduce_result(tmp_path / "out", small.train, options=options)
    with pytest.raises(untrain.InputError, match="loss"):
        reproduce_result(tmp_path / "out", small.train, base=base)


def test_fit_gets_the_original_row_order_and_thread_count(small, tmp_path, home):
    thread_counts = []

    def fit(dataset, seed):
        thread_counts.append(torch.get_num_threads())
        return small.fit(dataset, seed)

    save_result(small, tmp_path / "out", fit=fit, seed=7)
    shuffled = shuffle_rows(small.train)
    assert reproduce_result(tmp_path / "out", shuffled, fit=fit).exit_code == 0
    assert reproduce_result(tmp_path / "out", shuffled, fit=lambda rows, seed: fit(rows, seed + 1)).exit_code == 1
    shutil.rmtree(home / "orders")
    result = reproduce_result(tmp_path / "out", shuffled, fit=fit)
    assert result.exit_code == 3
    assert "original order" in result.reproduction.finding
    edit_environment(tmp_path / "out", threads="2")
    reproduce_result(tmp_path / "out", small.train, fit=fit)
    assert (thread_counts[-1], torch.get_num_threads()) == (2, 1)


def test_nondeterministic_fit_is_inconclusive(small, tmp_path):
    seeds = iter(range(1, 100))

    def fit(dataset, _):
        return small.fit(dataset, next(seeds))

    save_result(small, tmp_path / "out", fit=fit)
    result = reproduce_result(tmp_path / "out", small.train, fit=fit)
    assert result.exit_code == 3
    assert "not deterministic" in result.reproduction.finding


def test_results_without_a_recipe_say_why(small, saved, tmp_path):
    save_result(small, tmp_path / "approximate", method="finetune")
    sign_again(saved, tensor_sources={"0.bias": TensorSource.CARRIED_OVER})
    old_directory = shutil.copytree(saved, tmp_path / "old")
    sign_again(old_directory, format="untrain.receipt/1", recipe=None)
    for directory, expected in (("approximate", "finetune is approximate"), ("out", "'0.bias'"), ("old", "receipt/1")):
        result = untrain.verify(tmp_path / directory, reproduce=True)
        assert (result.reproduction.status, result.exit_code) == ("unavailable", 3)
        assert expected in result.reproduction.finding


def test_missing_and_unused_arguments_are_errors(small, saved):
    assert list_missing_flags(untrain.load(saved).recipe) == ["--model FILE.py:FUNCTION", "--train FILE"]
    with pytest.raises(untrain.InputError, match="Pass `train`, or --train FILE"):
        untrain.verify(saved, reproduce=True, model=create_architecture())
    with pytest.raises(untrain.InputError, match="without reproduce=True"):
        untrain.verify(saved, train=small.train)
    assert run_cli("verify", saved, "--train", "train.csv").exit_code == 2


def test_bare_command_works_after_the_data_is_exported_again_without_the_row(table, tmp_path):
    assert list_missing_flags(untrain.load(tmp_path / "out").recipe) == []
    exported = table[table.uid != 1007].drop(columns="uid").assign(age=3).iloc[::-1, ::-1]
    exported.to_csv(tmp_path / "train.csv", index=False)
    output = run_cli("verify", tmp_path / "out", "--reproduce")
    assert output.exit_code == 0, output.output
    assert "its weights were reproduced" in output.stdout


def test_flags_replace_the_deleted_original_and_data(table, tmp_path):
    table.to_parquet(tmp_path / "train.parquet")
    for name in ("train.csv", "original.safetensors"):
        (tmp_path / name).unlink()
    flags = ["--reproduce", "--model", f"{tmp_path}/reproduced_model.py:build"]
    assert "no longer exists" in run_cli("verify", tmp_path / "out", *flags).output
    flags += ["--train", tmp_path / "train.parquet"]
    assert (
        json.loads(run_cli("verify", tmp_path / "out", *flags, "--json").stdout)["reproduction"]["identical_count"] == 4
    )
    edit_weights(tmp_path / "out", "0.bias", 0.1)
    output = run_cli("verify", tmp_path / "out", *flags)
    assert output.exit_code == 1
    assert "3 of 4 are identical" in output.stdout


@pytest.mark.usefixtures("table")
def test_code_named_by_an_unverified_receipt_never_runs(tmp_path, monkeypatch):
    path = tmp_path / "out" / "receipt.json"
    content = path.read_text()
    path.write_text(content.replace(json.loads(content)["seal"], "f" * 64))
    assert run_cli("verify", tmp_path / "out", "--reproduce").exit_code == 1
    path.write_text(content)
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    output = run_cli("verify", tmp_path / "out", "--reproduce")
    assert output.exit_code == 2
    assert "signature cannot be checked" in output.output
    assert not (tmp_path / "called").exists()


def test_plain_verify_does_not_import_torch(saved):
    code = "import sys, untrain; assert untrain.verify(sys.argv[1]).exit_code == 0; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, saved], check=True)
