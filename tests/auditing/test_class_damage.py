"""A significant loss of recall in any retained class is damage, and variation between training runs is not."""

import copy
import io
import itertools
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pytest
import torch
from rich.console import Console
from scipy.optimize import minimize_scalar
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from imbalance import LONG_TAIL, RARE, compute_recall, create_dataset, create_request, train_classifier
from untrain.auditing.classifier.context import ClassifierScorer
from untrain.auditing.classifier.utility import measure_damage
from untrain.cli.unlearning import print_unlearning_report
from untrain.methods import Outcome
from untrain.stats.confusion import find_significant_losses

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN, HOLDOUT = create_dataset(3000, RARE, 1), create_dataset(2000, RARE, 2)


@pytest.fixture(scope="module")
def original():
    return train_classifier(TRAIN, "weights")


def lower_last_class(model, offset):
    model = copy.deepcopy(model)
    model[-1].bias.data[-1] -= offset
    return model


def compute_damage(before, after, train=TRAIN, ids=(0,), holdout=HOLDOUT):
    request = create_request(before, train, list(ids), holdout)
    return measure_damage(
        ClassifierScorer(request.model, request), ClassifierScorer(request.model.with_module(after), request), []
    )


@dataclass(frozen=True)
class SuppressRareClass:
    name = "suppress"
    needs = ()
    exact = False

    def run(self, job):
        return Outcome(job.model.with_module(lower_last_class(job.model.module, 20)))


@pytest.mark.parametrize(("row_count", "gained_count", "margin"), [(20, 0, 0.02), (100, 7, 0.02), (300, 20, 0.2)])
def test_statistic_matches_a_numerically_maximized_likelihood(row_count, gained_count, margin):
    for lost_count in range(1, row_count // 2):

        def compute_deviance(rate, lost_count=lost_count):
            unchanged = (row_count - lost_count - gained_count) * np.log(1 - 2 * rate - margin)
            return -(lost_count * np.log(rate + margin) + gained_count * np.log(rate) + unchanged)

        rate = minimize_scalar(compute_deviance, bounds=(1e-9, (1 - margin) / 2 - 1e-9), method="bounded").x
        score = (lost_count - gained_count - row_count * margin) / np.sqrt(
            row_count * (2 * rate + margin * (1 - margin))
        )
        rows = np.arange(row_count)
        correct = rows < row_count - gained_count, rows >= lost_count
        is_significant = find_significant_losses(np.zeros(row_count, int), *correct, np.array([margin]), 0.0, 0.05)
        assert is_significant[0] == (score > NormalDist().inv_cdf(0.95))


def test_family_wise_error_rate_is_controlled_over_many_classes():
    generator, labels = np.random.default_rng(0), np.repeat(np.arange(50), 40)
    false_positives = [
        find_significant_losses(labels, *(generator.random((2, len(labels))) < 0.7), np.zeros(50), 0.0, 0.05).any()
        for _ in range(500)
    ]
    assert 0 < np.mean(false_positives) < 0.06


def test_every_summary_names_the_damaged_class_despite_higher_accuracy(original, tmp_path):
    result = untrain.forget(original, TRAIN, range(20), holdout=HOLDOUT, method=SuppressRareClass())
    assert result.damage.accuracy.change.value > 0.05
    assert result.receipt.damaged
    assert result.result.exit_code == 1
    expected = f"recall of class 1 fell from {compute_recall(original, HOLDOUT)[1]:.1%} to 0.0%"
    console = Console(file=io.StringIO(), width=500)
    print_unlearning_report(console, result.result, None)
    report = (result.save(tmp_path / "output") / "report.html").read_text()
    for text in (repr(result), console.file.getvalue(), report):
        assert expected in text
        assert "Accuracy" not in text.partition(expected)[0]
    assert not any("no better than" in note for note in result.notes)


@pytest.mark.parametrize("rare_row_count", [0, 2, None])
def test_collapse_is_found_on_training_rows_where_the_holdout_lacks_the_class(original, rare_row_count):
    labels = HOLDOUT.tensors[1]
    holdout = None
    if rare_row_count is not None:
        holdout = TensorDataset(*HOLDOUT[(labels == 0) | (labels.cumsum(0) <= rare_row_count)])
    damage = compute_damage(original, lower_last_class(original, 20), holdout=holdout)
    assert damage.damaged
    assert damage.slices[0].name.startswith("recall of class 1")
    assert not compute_damage(original, train_classifier(TRAIN, "weights", 1), holdout=holdout).slices


def test_variation_between_training_runs_is_not_damage():
    train, holdout = create_dataset(3000, LONG_TAIL, 1), create_dataset(5000, LONG_TAIL, 2)
    models = [train_classifier(train, "sampler", seed, 8) for seed in range(4)]
    for before, after in itertools.permutations(models, 2):
        assert not compute_damage(before, after, train, holdout=holdout).slices
    damage = compute_damage(models[0], lower_last_class(models[1], 2), train, holdout=holdout)
    assert [entry.name for entry in damage.slices] == ["recall of class 5"]


def test_loss_is_expected_in_a_class_whose_rows_were_mostly_removed(original):
    weakened, ids = lower_last_class(original, 1.5), np.flatnonzero(TRAIN.tensors[1])[:100].tolist()
    assert compute_damage(original, weakened).damaged
    assert not compute_damage(original, weakened, ids=ids).damaged
    assert compute_damage(original, lower_last_class(original, 20), ids=ids).damaged


def test_rarest_classes_are_pooled_where_each_has_too_few_rows():
    def create_rows(counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return TensorDataset(torch.eye(len(counts))[labels] + 0.01 * torch.randn(len(labels), len(counts)), labels)

    torch.manual_seed(0)
    train, holdout = create_rows([2000] + [3] * 20), create_rows([4000] + [2] * 20)
    before = nn.Linear(21, 21)
    nn.init.eye_(before.weight), nn.init.zeros_(before.bias)
    after = copy.deepcopy(before)
    after.bias.data[0] = 5
    damage = compute_damage(before, after, train, holdout=holdout)
    assert damage.accuracy.change.value > -0.02
    assert [(entry.name, entry.size) for entry in damage.slices] == [("recall of the 20 rarest classes", 40)]


def test_approximate_rejects_an_attempt_that_loses_a_class(original):
    options = untrain.Options(class_weights=[1, 1])
    result = untrain.forget(
        original, TRAIN, range(20), holdout=HOLDOUT, method="approximate", budget=3, options=options
    )
    assert result.receipt.method.details["attempts"][0]["damaged_classes"] == [1]
    assert "recall in class 1" in result.notes[0]
    assert not result.damage.damaged


def test_comparison_names_the_damaged_class_and_does_not_recommend_the_method(original, tmp_path):
    def fit(dataset, seed):
        return train_classifier(TensorDataset(*dataset[:]), "weights", seed)

    table = untrain.compare_methods(
        original, TRAIN, range(20), fit=fit, holdout=HOLDOUT, methods=[SuppressRareClass()], seeds=1, u_lira=0, budget=3
    )
    assert table["suppress"].accuracy.value > table["retrain"].accuracy.value
    assert (table["restart"].failures, table["retrain"].failures) == ([], [])
    report = (table.save(tmp_path / "output") / "report.html").read_text()
    for text in (str(table), report):
        assert "suppress (damaged in 1): The recall of class 1 fell from" in text
    assert "restart comes nearest to retraining of the methods that damaged no class" in report
