import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import support
from untrain.cli.app import app

SCRIPT = """
import support, torch
from torch.utils.data import TensorDataset

def model():
    return support.SmallClassifierSetup().model

def recorded():
    torch.manual_seed(0)
    train = TensorDataset(*support.create_blobs(200, 1))
    model = support.train_with_ledger(support.create_mlp(16), train, "ledger", None)
    return {"model": model, "train": train, "holdout": TensorDataset(*support.create_blobs(200, 2)), "ledger": "ledger"}

def neighbours():
    from sklearn.neighbors import KNeighborsClassifier
    return KNeighborsClassifier()
"""


def make_table(n, seed):
    x, y = support.create_blobs(n, seed)
    return pd.DataFrame(x.numpy()).add_prefix("f").assign(label=y.numpy())


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(SCRIPT)
    train = make_table(400, 1)
    train.loc[:19, "label"] = (train.label[:20] + 1) % 4
    train.assign(supplier=np.where(train.index < 20, "bad", "good")).to_csv("supplied.csv", index=False)
    train.to_csv("train.csv", index=False)
    make_table(200, 2).to_csv("validation.csv", index=False, sep=";", decimal=",")


def run_command(command, *exit_codes):
    invocation = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert invocation.exit_code in (exit_codes or (0,)), invocation.stderr
    if exit_codes == (2,):
        return invocation.stderr
    return json.loads(invocation.stdout) if "--json" in command else invocation.stdout


@pytest.mark.parametrize("command", ["value train.csv --validation validation.csv --top 20", "diagnose train.csv"])
def test_id_list_is_accepted_by_forget_until_the_rows_move(command):
    run_command(f"data {command} -o out")
    ids = pd.read_csv("out/ids.csv").id.tolist()
    assert len(set(ids) & set(range(20))) >= 12
    forget = "forget mine.py:model --ids out/ids.csv --holdout validation.csv --budget 3"
    result = run_command(f"{forget} --train train.csv -o forgotten --json", 0, 1, 3)
    assert [record["position"] for record in result["audit"]["records"]] == sorted(ids)
    pd.read_csv("train.csv")[1:].to_csv("moved.csv", index=False)
    assert "rows have moved" in run_command(f"{forget} --train moved.csv -o wrong", 2)


def test_value_ranks_the_mislabelled_group_worst():
    options = "--validation validation.csv --groups supplier --method data-shapley"
    assert next(iter(run_command(f"data value supplied.csv {options} --json")["groups"])) == "bad"
    assert "Group, worst first" in run_command(f"data value supplied.csv {options} --draws 4 -o out")


def test_correct_applies_the_sheet_of_suspect_labels():
    suspects = run_command("data diagnose train.csv --validation validation.csv -o out --json")["suspects"]
    book = openpyxl.load_workbook("out/labels.xlsx")
    book.active["D2"] = book.active["C2"].value
    book.save("edited.xlsx")
    (change,) = run_command("data correct train.csv edited.xlsx -o fixed.csv --json")["changes"]
    assert (change["row"], change["after"]) == (suspects[0]["position"] + 2, suspects[0]["suggestion"])


def test_improve_transforms_the_training_and_test_sets_alike():
    for name, seed in (("a", 1), ("b", 2)):
        table = make_table(300, seed)
        table.assign(f3=table.f3 * 1000, id=range(300)).to_csv(f"{name}.csv", index=False)
    printed = run_command("data improve a.csv --test b.csv --estimator mine.py:neighbours --repeats 1 -o out")
    train, test = pd.read_csv("out/train.csv"), pd.read_csv("out/test.csv")
    assert "test rows went from" in printed
    assert list(train.columns) == list(test.columns)
    assert max(table.drop(columns="id").std().max() for table in (train, test)) < 3
    assert test.label.tolist() == table.label.tolist()


def test_influence_traces_the_selected_rows():
    result = run_command("data influence mine.py:recorded --rows 3,4 --top 5 -o out --json")
    assert (result["rows"], result["validation_rows"], len(pd.read_csv("out/ids.csv"))) == (200, 2, 5)


def test_value_reads_an_npz_file_without_torch():
    x, y = map(torch.Tensor.numpy, support.create_blobs(100, 1))
    np.savez("d.npz", x_train=x[:80], y_train=y[:80], x_val=x[80:], y_val=y[80:], x_test=x, y_test=y)
    code = "import sys; sys.modules['torch'] = None; from untrain.cli.app import main; main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, *["data", "value", "d.npz", "--validation", "d.npz", "--json"]]
    )
    assert [json.loads(printed)[key] for key in ("rows", "validation_rows")] == [80, 20]


@pytest.mark.parametrize("command", ["value train.csv --validation validation.csv", "diagnose train.csv"])
def test_terminal_and_report_show_row_number_and_index(command):
    printed = run_command(f"data {command} -o out")
    position = pd.read_csv("out/ids.csv").id[0]
    assert re.search(rf" {position + 2} +{position} ", printed)
    assert f"<tr><td>{position + 2}<td>{position}<td>" in Path("out/report.html").read_text()
