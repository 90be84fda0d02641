"""A kind of model that one file and one registry entry define gets the whole pipeline."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import toy_task
import untrain
from toy_task import Line, load_line
from untrain.cli.app import app
from untrain.kinds.base import Inspection
from untrain.results.exactness import TensorSource
from untrain.tasks.registry import TASK_MODULES

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

SCHEMA = untrain.Schema(id="user")


@pytest.fixture(autouse=True)
def register_kind(monkeypatch):
    monkeypatch.setitem(TASK_MODULES, "line", "toy_task")


def generate_points(seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=200)
    return pd.DataFrame(
        {"user": [f"u{index // 4}" for index in range(200)], "x": x, "y": 2 * x + generator.normal(size=200)}
    )


def fit_line(table):
    return Line(float(np.linalg.lstsq(table[["x"]], table["y"])[0][0]))


def test_new_kind_is_retrained_saved_chained_and_reproduced(tmp_path):
    train = generate_points(0)
    train.to_csv(tmp_path / "train.csv", index=False)
    first = untrain.forget(fit_line(train), train, ["u3"], holdout=generate_points(1), schema=SCHEMA)
    assert (first.audit.verdict, first.damage.damaged) == ("exact", False)
    assert [metric.name for metric in first.damage.metrics] == ["R²", "RMSE", "MAE"]
    assert [record.outcome for record in first.audit.records] == ["removed"] * 4
    assert untrain.load(first.save(tmp_path / "first")) == first.result

    arguments = [
        "--train",
        tmp_path / "train.csv",
        "--id-column",
        "user",
        "--where",
        "user=u7",
        "-o",
        tmp_path / "second",
    ]
    output = CliRunner().invoke(app, list(map(str, ["forget", tmp_path / "first", *arguments])))
    assert output.exit_code == 0, output.output
    assert "RMSE" in output.output
    expected = fit_line(train[~train["user"].isin(["u3", "u7"])])
    assert load_line(tmp_path / "second").slope == pytest.approx(expected.slope, rel=1e-12)
    verification = untrain.verify(tmp_path / "second", ["u3", "u7"], reproduce=True)
    assert (verification.exit_code, verification.reproduction.status) == (0, "reproduced")


def test_carried_over_part_rules_out_exact(monkeypatch):
    monkeypatch.setattr(toy_task.TASK, "inspect_model", lambda *_: Inspection({"slope": TensorSource.CARRIED_OVER}))
    result = untrain.forget(Line(2.0), generate_points(0), [0])
    assert result.audit.verdict == "inconclusive"
    assert "'slope'" in result.audit.reason


def test_significant_loss_is_damage():
    train = generate_points(0).assign(y=lambda table: table["y"] - table["x"])
    result = untrain.forget(Line(2.0), train, [0], holdout=generate_points(1))
    assert [metric.damaged for metric in result.damage.metrics] == [True, False, False]
    assert result.result.exit_code == 1


def test_fit_that_memorized_the_forget_set_is_vetoed(monkeypatch):
    train, task = generate_points(0).assign(y=lambda table: 2 * table["x"]), toy_task.TASK
    outcome = replace(toy_task.Outcome(Line(2.0)), retraining=toy_task.Retraining("fit"))
    monkeypatch.setattr(task, "train_model", lambda *_: outcome)
    result = untrain.forget(Line(2.0), train, range(8), holdout=generate_points(1))
    assert result.audit.verdict == "inconclusive"
    assert result.audit.checks[0].name == "membership"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "approximate"}, "does not apply to a line"),
        ({"budget": 1}, "`budget` is for .* ignored for a line"),
        ({"options": untrain.Options(audit="full")}, "`audit` is for .* ignored for a line"),
    ],
)
def test_arguments_that_the_kind_would_ignore_are_rejected(arguments, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.forget(Line(2.0), generate_points(0), [0], **arguments)


def test_audit_is_refused():
    with pytest.raises(untrain.InputError, match="no attacks on a line"):
        untrain.audit(Line(2.0), generate_points(0), [0])
