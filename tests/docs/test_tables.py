import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import TensorDataset

import support
from manual import run_examples

INTENTS = np.array(["cancel", "order", "refund"])
USER_CODE = """
import support, torch
from torch.utils.data import TensorDataset

def run():
    model = support.create_mlp(16)
    model.load_state_dict(torch.load("model.pt", weights_only=True))
    train, holdout = (TensorDataset(*support.create_blobs(200, seed)) for seed in (1, 2))
    return {"model": model, "train": train, "holdout": holdout, "ledger": "runs/v1"}
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def generate_points(row_count, seed):
    """The first five labels are wrong."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 3, row_count)
    return 6 * np.eye(3)[codes] + rng.normal(size=(row_count, 3)), INTENTS[(codes + (np.arange(row_count) < 5)) % 3]


def create_prediction_table(row_count):
    """Every row of the phone channel is misclassified."""
    codes, channel = np.arange(row_count) % 3, np.where(np.arange(row_count) % 5, "web", "phone")
    questions = [f"I would like to {INTENTS[code]} item {row}" for row, code in enumerate(codes)]
    predictions = INTENTS[(codes + (channel == "phone")) % 3]
    return pd.DataFrame({"question": questions, "channel": channel, "intent": INTENTS[codes], "answer": predictions})


def test_evaluation_examples():
    table, (x, labels) = create_prediction_table(300), generate_points(300, 0)
    table.to_csv("run.csv", index=False)
    table.assign(answer=table.intent).to_csv("run2.csv", index=False)
    model = LogisticRegression().fit(x, labels)
    namespace = {"labels": labels, "predictions": model.predict(x), "scores": model.predict_proba(x), "model": model}
    rows = {"channel": table.channel, "table": table[["question", "channel"]], "errors": table.intent != table.answer}
    names = run_examples("docs/evaluating.md", namespace | rows)
    assert (names["error_slice"].description, names["change"].fixed) == ("channel = phone", 60)
    assert {file.name for file in Path("evaluation").iterdir()} == {
        "report.html",
        "result.json",
        "wrong.xlsx",
        "rows.parquet",
    }


def test_table_examples():
    table = create_prediction_table(60)
    table[:40].to_csv("a.csv", index=False)
    table[40:].to_excel("b.xlsx", index=False)
    table.to_excel("old.xlsx", index=False)
    table.assign(answer=table.intent)[::-1].to_excel("new.xlsx", index=False)

    def edit_review_sheet(example):
        if example.startswith("untrain data correct old.xlsx"):
            workbook = openpyxl.load_workbook("old/wrong.xlsx")
            assert workbook.active["D1"].value == "corrected intent"
            workbook.active["D2"] = "order"
            workbook.save("old/wrong.xlsx")
        return example

    names = run_examples("docs/tables.md", {"table": table}, before_each=edit_review_sheet)
    assert pd.read_excel("change/flipped.xlsx", engine="openpyxl").Change.value_counts().to_dict() == {
        "fixed": 11,
        "broken": 1,
    }
    assert names["fixed"].table.intent[0] == "refund"
    assert Path("old-fixed.xlsx.changes.csv").exists()


def test_valuation_examples():
    (x, y), (held_x, held_y) = generate_points(90, 1), generate_points(60, 2)
    for name, (inputs, labels) in {"train": (x, y), "held": (held_x, held_y), "test": generate_points(60, 3)}.items():
        table = pd.DataFrame(inputs / 3).add_prefix("f").assign(intent=labels)
        table.assign(supplier=np.resize(["north", "south"], len(table))).to_csv(f"{name}.csv", index=False)
    torch.manual_seed(0)
    train, holdout = (TensorDataset(*support.create_blobs(200, seed)) for seed in (1, 2))
    model = support.train_with_ledger(support.create_mlp(16), train, "runs/v1", None)
    torch.save(model.state_dict(), "model.pt")
    Path("mine.py").write_text(USER_CODE)
    namespace = {"x": x, "y": y, "held_x": held_x, "held_y": held_y, "model": model, "train": train, "holdout": holdout}
    names = run_examples("docs/blame.md", namespace)
    assert np.flatnonzero(names["diagnosis"].label_errors).tolist() == [0, 1, 2, 3, 4]
    assert Path("improved/test.csv").exists()
    assert Path("forgotten/receipt.json").exists()
