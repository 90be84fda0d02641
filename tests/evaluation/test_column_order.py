"""Unnamed probability columns are assigned to classes only where the order is certain."""

import json
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import untrain
from untrain.cli.app import app
from untrain.valuation.utility import FunctionLearner

NAMES = np.array(["negative", "neutral", "positive"])


def simulate_model(class_count, signal=2.0, row_count=300):
    generator = np.random.default_rng(0)
    codes = np.arange(row_count) % class_count
    return codes, softmax(generator.normal(size=(row_count, class_count)) + signal * np.eye(class_count)[codes], 1)


@pytest.mark.parametrize("with_predictions", [False, True])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_only_the_confirmed_order_of_names_is_accepted(order, with_predictions):
    codes, probabilities = simulate_model(3)
    arguments = NAMES[codes], NAMES[probabilities.argmax(1)] if with_predictions else None
    options = {"probabilities": probabilities[:, order]}
    if order != (0, 1, 2):
        with pytest.raises(untrain.InputError, match="`classes`"):
            untrain.evaluate(*arguments, **options)
        options["classes"] = NAMES[list(order)]
    result = untrain.evaluate(*arguments, **options)
    assert result.probabilities.log_loss.value == pytest.approx(log_loss(codes, probabilities))


def test_an_uninformative_model_needs_classes_or_its_predictions():
    codes, probabilities = simulate_model(3, signal=0)
    with pytest.raises(untrain.InputError, match="`classes`"):
        untrain.evaluate(NAMES[codes], probabilities=probabilities)
    result = untrain.evaluate(NAMES[codes], NAMES[probabilities.argmax(1)], probabilities=probabilities)
    assert result.probabilities.log_loss.value == pytest.approx(log_loss(codes, probabilities))


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("classes", [range(12), range(1, 13), (-1, 1), (False, True), (1, 2, 10)])
def test_numeric_classes_are_in_ascending_order_even_for_an_uninformative_model(classes, container):
    codes, probabilities = simulate_model(len(classes), signal=0)
    result = untrain.evaluate(np.array(classes)[codes], probabilities=container(probabilities))
    assert result.probabilities.log_loss.value == pytest.approx(log_loss(codes, probabilities))


def test_numbers_as_text_may_be_sorted_as_text():
    codes, probabilities = simulate_model(12)
    with pytest.raises(untrain.InputError, match="`classes`"):
        untrain.evaluate(codes.astype(str), probabilities=probabilities[:, sorted(range(12), key=str)])


def test_a_single_column_is_checked_against_thresholded_predictions():
    codes, probabilities = simulate_model(2)
    names = np.array(["fraud", "ok"])
    labels, predictions = names[codes], names[(probabilities[:, 1] > 0.8).astype(int)]
    result = untrain.evaluate(labels, predictions, probabilities=probabilities[:, 1])
    assert (result.probabilities.log_loss.value, result.notes) == (pytest.approx(log_loss(codes, probabilities)), [])
    with pytest.raises(untrain.InputError, match="`classes`"):
        untrain.evaluate(labels, predictions, probabilities=probabilities[:, 0])


def test_diagnose_asks_for_classes_and_takes_the_option(tmp_path):
    codes, probabilities = simulate_model(3, signal=8, row_count=60)
    table = pd.DataFrame({"x": codes + probabilities[:, 0], "label": NAMES[codes]})
    table.assign(scores=probabilities[:, ::-1].tolist()).to_parquet(tmp_path / "data.parquet")
    command = ["data", "diagnose", str(tmp_path / "data.parquet"), "--probabilities", "scores", "--json"]
    assert "--classes" in json.loads(CliRunner().invoke(app, command).stdout)["error"]
    result = CliRunner().invoke(app, [*command, "--classes", ",".join(NAMES[::-1])])
    assert json.loads(result.stdout)["suspects"] == []


def test_a_fitted_model_without_classes_is_checked_against_its_predictions():
    codes, probabilities = simulate_model(3)

    def predict_with(order):
        model = SimpleNamespace(
            predict_proba=lambda _: probabilities[:, order], predict=lambda _: NAMES[probabilities.argmax(1)]
        )
        return FunctionLearner(lambda *_: model, NAMES).predict(codes, codes, codes, 0)

    np.testing.assert_array_equal(predict_with([0, 1, 2]), probabilities)
    with pytest.raises(untrain.InputError, match="`classes_`"):
        predict_with([2, 1, 0])
