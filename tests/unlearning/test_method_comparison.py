import json
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import untrain
from support import compute_accuracy, corrupt_labels, create_blobs, create_mlp, fit, train_epochs
from untrain.methods import Finetune, Outcome, Retrain

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@dataclass(frozen=True)
class NoOp:
    name = "no-op"
    needs = ()
    exact = False

    def run(self, job):
        return Outcome(job.model)


def test_methods_are_compared_with_retraining_and_results_are_cached(tmp_path):
    x, y = create_blobs(600, 1)
    y[:80] = corrupt_labels(y[:80], 2)
    train, holdout, models = TensorDataset(x, y), TensorDataset(*create_blobs(1000, 3)), []

    def fit_and_record(dataset, seed):
        models.append(fit(dataset, seed, epochs=40))
        return models[-1]

    def compare_methods():
        methods = {"approximate": "approximate", "<b>custom</b>": NoOp(), "diverging": Finetune(rate=1e6)}
        settings = {"methods": methods, "seeds": 2, "u_lira": 6, "probe": TensorDataset(*train[:80])}
        return untrain.compare_methods(
            create_mlp(),
            train,
            range(80),
            fit=fit_and_record,
            holdout=holdout,
            workspace=tmp_path / "workspace",
            **settings,
        )

    table, training_count = compare_methods(), len(models)
    assert [row.name for row in table.rows] == [
        "original",
        "retrain",
        "restart",
        "approximate",
        "<b>custom</b>",
        "diverging",
    ]
    assert table.budget == pytest.approx(8)
    assert table["approximate"].passes.value <= 8
    assert table["original"].accuracy.value == pytest.approx(
        sum(compute_accuracy(model, holdout) for model in models[:2]) / 2
    )
    for metric in ("u_lira", "auc", "probe"):
        assert getattr(table["original"], metric) == getattr(table["<b>custom</b>"], metric)
        assert getattr(table["original"], metric).value > 0.9
    assert table["retrain"].auc.value == pytest.approx(0.5, abs=0.1)
    assert table["restart"].u_lira.value == pytest.approx(0.5, abs=0.12)
    assert (len(table["diverging"].failures), table["diverging"].accuracy.value) == (2, None)
    assert "| diverging (failed in 2) | – |" in str(table)

    directory = table.save(tmp_path / "out")
    assert json.loads((directory / "result.json").read_text())["format"] == "untrain.methods/1"
    assert "<b>custom" not in (directory / "report.html").read_text()
    models.clear()
    assert (training_count, compare_methods().rows, models) == (2 + 3 + 6, table.rows, [])


def test_auto_names_the_approximate_method(small):
    arguments = {"fit": small.fit, "holdout": small.holdout, "seeds": 1, "u_lira": 0, "budget": 2}
    default, named = (
        untrain.compare_methods(small.model, small.train, range(20), **arguments, **methods)
        for methods in ({}, {"methods": ["auto", "retrain"]})
    )
    assert [row.name for row in named.rows] == ["original", "retrain", "restart", "auto"]
    assert default["auto"].name == "approximate"
    assert named.methods["auto"] == default.methods["approximate"] == "Approximate()"
    assert named["auto"].auc == default["approximate"].auc


def test_built_in_retraining_is_compared_with_a_seed_for_each_run(small):
    arguments = {"fit": small.fit, "holdout": small.holdout, "seeds": 2, "u_lira": 6, "budget": 10}
    table = untrain.compare_methods(small.model, small.train, range(40), methods=[Retrain()], **arguments)
    row = table["built-in retrain"]
    assert row.failures == []
    assert 0 < row.passes.value <= 10
    assert row.accuracy.value > table["retrain"].accuracy.value - 0.03
    assert row.u_lira.low < 0.5 < row.u_lira.high
    assert row.u_lira.value != 0.5  # as it would be if all six models were equal


class ReturnsBareModel(NoOp):
    def run(self, job):
        return job.model


class RaisesAttributeError(NoOp):
    def run(self, job):
        return job.retain


class ExceedsBudget(NoOp):
    def run(self, job):
        job.trainer.train(model := job.model.trainable_copy(), job.retained, 100, 0.01, "Repair")
        return Outcome(model)


def test_failing_custom_method_affects_only_its_row(small):
    methods = {"bare": ReturnsBareModel(), "typo": RaisesAttributeError(), "costly": ExceedsBudget()}
    arguments = {"holdout": small.holdout, "budget": 1}
    table = untrain.compare_methods(
        small.model, small.train, range(20), fit=small.fit, methods=methods, seeds=1, u_lira=0, **arguments
    )
    assert "Outcome(model)" in table["bare"].failures[0]
    assert "retain" in table["typo"].failures[0]
    assert [line.split(" |")[0] for line in str(table).splitlines() if "over budget" in line] == [
        "| costly (over budget)"
    ]
    assert (
        "over the budget of 1"
        in untrain.forget(small.model, small.train, [0], method=ExceedsBudget(), **arguments).notes[-1]
    )


def test_custom_method_cannot_claim_to_be_exact(small):
    for method_class in (NoOp, Retrain):
        with pytest.raises(untrain.InputError, match="says that it is exact"):
            untrain.forget(
                small.model, small.train, [0], method=type("Custom", (method_class,), {"exact": True})(), fit=small.fit
            )


def test_ledger_method_gets_its_ledger_from_fit(small):
    def fit_with_ledger(dataset, seed, ledger=None):
        model, loader = create_mlp(32), DataLoader(dataset, 50, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        with untrain.record(model, optimizer, loader, ledger) if ledger else nullcontext() as run:
            train_epochs(model, optimizer, run.loader if ledger else loader, 10)
        return model

    settings = {"holdout": small.holdout, "methods": ["rewind"], "seeds": 1}
    table = untrain.compare_methods(small.model, small.train, {"label": 1}, fit=fit_with_ledger, **settings)
    assert table["rewind"].accuracy.value > 0.9
    assert table["rewind"].u_lira.value is None
    with pytest.raises(untrain.InputError, match="take `ledger=None`"):
        untrain.compare_methods(small.model, small.train, [1], fit=small.fit, **settings)
