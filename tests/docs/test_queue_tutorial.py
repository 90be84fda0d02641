"""The tutorial of the queue, on generated rows with Adult's columns."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from examples import adult_customers
from sklearn.base import clone
from typer.testing import CliRunner

import untrain
from manual import find_code_blocks
from queues import drop_customers
from untrain.cli.app import app

PAGE = "docs/queue.md"
EXPECTED_REQUESTS = [
    ("T-101", "removed", 3),
    ("T-102", "removed", 3),
    ("T-103", "not-found", None),
    ("T-104", "already-removed", None),
    ("T-105", "removed", 2),
    ("T-106", "removed", 3),
    ("T-107", "removed", 3),
    ("T-108", "not-found", None),
]


def write_adult_like_rows(path, row_count=600):
    rng = np.random.default_rng(0)
    columns = {name: rng.choice(["a", "b"], row_count) for name in adult_customers.COLUMNS}
    columns |= {name: rng.choice(values, row_count) for name, values in adult_customers.INDICATORS.items()}
    for name, center in adult_customers.LOG_CENTERS.items():
        columns[name] = np.exp(rng.normal(center, 0.3, row_count)).round().astype(int)
    columns["income"] = np.where(columns["marital"] == "Married-civ-spouse", ">50K", "<=50K")
    pd.DataFrame(columns).to_csv(path, header=False, index=False)


def run_shell_line(line):
    """Return the result of an `untrain` command, or None for the page's other commands."""
    match shlex.split(line):
        case ["python", "examples/adult_customers.py", path]:
            adult_customers.main(path)
        case ["python", "-c", code]:
            exec(code + "; file.close()")
        case ["cp", "-r", source, target]:
            shutil.copytree(source, target)
        case ["UNTRAIN_HOME=auditor", "untrain", *arguments]:
            return CliRunner().invoke(app, arguments, env={"UNTRAIN_HOME": "auditor"}, catch_exceptions=False)
        case ["untrain", *arguments]:
            return CliRunner().invoke(app, arguments, catch_exceptions=False)
        case _:
            raise AssertionError(line)
    return None


def test_three_weekly_batches_and_a_third_party(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_adult_like_rows("adult.data")
    blocks = find_code_blocks(PAGE)
    lines = [line for language, code in blocks if language == "sh" for line in code.splitlines()]
    results = list(filter(None, map(run_shell_line, lines)))
    assert [result.exit_code for result in results] == [4, 4, 4, 0, 0, 0, 1, 4, 4, 4, 0], [r.output for r in results]
    assert "model.skops" in results[6].output
    assert not Path("auditor").exists()
    for directory in ("untrain-queue", "mlp-queue"):
        report = untrain.get_queue_status(directory)
        assert [(item.ticket, item.outcome, item.row_count) for item in report.requests] == EXPECTED_REQUESTS
        assert untrain.verify(report.current_model, ["C00017", "C00042", "C00058", "C00071"]).exit_code == 0

    retained = drop_customers(pd.read_csv("customers-3.csv"), "C00058")
    x, original = retained[adult_customers.COLUMNS[:-1]], untrain.load_estimator("boosting.skops")
    expected = clone(original).fit(x, retained["income"]).predict_proba(x)
    np.testing.assert_allclose(untrain.load_estimator("untrain-queue/batch-3").predict_proba(x), expected)

    names = {"untrain": untrain}
    exec(next(code for language, code in blocks if language == "python"), names)
    assert (names["report"].batch, Path(names["report"].current_model).name) == (None, "batch-3")
