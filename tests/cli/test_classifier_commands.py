import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from untrain.cli.app import app

SCRIPT = """
import os
import support, torch

def model():
    return support.SmallClassifierSetup().model

def request():
    print("noise from Python")
    os.system("echo noise from a child")
    small = support.SmallClassifierSetup()
    rows = [{"x": x, "y": y, "user": f"[red]u{i // 4}"} for i, (x, y) in enumerate(small.train)]
    return {"model": small.model, "train": rows, "holdout": small.holdout}

def with_fit():
    small = support.SmallClassifierSetup()
    return {"model": small.model, "train": small.train, "holdout": small.holdout, "fit": small.fit}

def misspelt():
    return {"model": model(), "holdoutt": None}

def broken():
    raise KeyError("weights")
"""


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("mine.py").write_text(SCRIPT)
    Path("ids.txt").write_text("1\n2\n")


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def get_forget_indices(stdout):
    return [record["position"] for record in json.loads(stdout)["audit"]["records"]]


def test_json_is_the_only_standard_output(capfd):
    with pytest.raises(SystemExit) as exit_info:  # not CliRunner, which captures no file descriptors
        app(["forget", "mine.py:request", "--where", "user=[red]u1", "-o", "out", "--json"])
    stdout, stderr = capfd.readouterr()
    assert exit_info.value.code == 0, stderr
    assert json.loads(stdout) == json.loads(Path("out/result.json").read_text())
    assert get_forget_indices(stdout) == [4, 5, 6, 7]
    assert "noise from Python" in stderr
    assert "noise from a child" in stderr


def test_exit_code_follows_the_verdict():
    exact = run_command("forget mine.py:with_fit --ids ids.txt --method retrain -o out --max-damage 0.1")
    assert (exact.exit_code, exact.stdout.split(":")[0]) == (0, "exact")
    assert run_command("audit mine.py:request --where label=1").exit_code == 1
    assert (
        run_command(
            "audit mine.py:request --ids ids.txt --weights out --before mine.py:model --max-damage 0.1"
        ).exit_code
        == 3
    )


def test_second_request_finds_the_first_without_the_receipt_store(small, home):
    for name, (x, y) in (("train", small.train.tensors), ("holdout", small.holdout.tensors)):
        table = pd.DataFrame(x.numpy()).add_prefix("f").assign(kind=y.numpy(), id=[f"{n:04}" for n in range(len(y))])
        (table if name == "train" else table.iloc[:, ::-1]).to_csv(f"{name}.csv", index=False)
    Path("ids.txt").write_text("id\n0007\n")
    common = (
        "forget mine.py:model --train train.csv --holdout holdout.csv --label kind --id-column id --budget 5 --json"
    )
    first = run_command(f"{common} --ids ids.txt -o first")
    assert get_forget_indices(first.stdout) == [7]
    assert json.loads(first.stdout)["damage"]["accuracy"]["before"]["value"] > 0.9
    for entry in (home / "receipts").iterdir():
        entry.unlink()
    second = run_command(f"{common} --weights first/model.safetensors --where id=0009 -o second")
    assert json.loads(second.stdout)["scope"]["forgotten_earlier"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mine.py:request --where user=[red]nobody", "No training record has '[red]nobody'"),
        ("mine.py:request --where user", "COLUMN=VALUE"),
        ("mine.py:request", "nothing to forget"),
        ("mine.py:request --ids absent.txt", "Cannot read absent.txt"),
        ("mine.py:request --ids ids.txt --where y=1", "Give one"),
        ("mine.py:request --ids ids.txt --weights pickled.pt", "a state_dict and nothing else"),
        ("mine.py:request --ids ids.txt --train objects.npz", "Cannot read objects.npz"),
        ("mine.py:request --ids ids.txt --lora 2 --entropy", "'--entropy', '--lora' would be ignored for a classifier"),
        ("mine.py:request --ids ids.txt --device cpu", "--device would be ignored"),
        ("mine.py:model --ids ids.txt", "no training data"),
        ("mine.py:misspelt --ids ids.txt", "'holdoutt'"),
        ("mine.py:broken --ids ids.txt", "failed at line"),
        ("mine.py:absent --ids ids.txt", "no function 'absent'"),
        ("weights.pt --ids ids.txt", "file.py:function"),
    ],
)
def test_invalid_input_prints_one_message_and_writes_nothing(small, arguments, message):
    torch.save(small.model, "pickled.pt")
    np.savez("objects.npz", x=np.array([{}]), y=[0])
    invocation = run_command(f"forget {arguments} -o out")
    assert invocation.exit_code == 2
    assert message in invocation.stderr
    assert "Traceback" not in invocation.stderr
    assert not Path("out").exists()


def test_nonempty_output_directory_is_rejected_before_the_model_loads():
    Path("out").mkdir()
    Path("out/mine.txt").touch()
    invocation = run_command("forget mine.py:broken --ids ids.txt -o out --json")
    assert invocation.exit_code == 2
    assert "in use" in json.loads(invocation.stdout)["error"]
