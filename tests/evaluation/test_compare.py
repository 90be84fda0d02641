from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest

import support
import untrain
from untrain.evaluation.paired import PairedPredictions
from untrain.evaluation.predictions import Predictions
from untrain.methods import Outcome


def test_compare_rejects_runs_on_different_rows():
    with pytest.raises(untrain.InputError, match="different rows"):
        untrain.compare(untrain.evaluate([0, 1], [0, 1]), untrain.evaluate([1, 0], [0, 1]))


def simulate_runs(rng, n, change_rate):
    labels = rng.integers(0, 3, n)
    before = np.where(rng.random(n) < 0.8, labels, rng.integers(0, 3, n))
    return labels, before, np.where(rng.random(n) < change_rate, 0, before)


def estimate_changes(labels, before, after):
    pair = PairedPredictions(*(Predictions(labels, y_pred, ["0", "1", "2"]) for y_pred in (before, after)))
    classes = pair.compare_classes()
    return [pair.compare_accuracy().change, classes["0"].precision.change, classes["1"].recall.change]


@pytest.mark.parametrize(("n", "change_rate"), [(60, 0.05), (60, 0.3), (600, 0.02), (600, 0.2)])
def test_paired_intervals_have_nominal_coverage(n, change_rate):
    rng = np.random.default_rng(0)
    population = estimate_changes(*simulate_runs(rng, 1_000_000, change_rate))
    covered = []
    for _ in range(500):
        pairs = zip(estimate_changes(*simulate_runs(rng, n, change_rate)), population, strict=True)
        covered.append([change.low <= expected.value <= change.high for change, expected in pairs])
    assert np.mean(covered, axis=0).min() > 0.92


def test_compare_reports_the_narrower_paired_intervals():
    labels, before, after = simulate_runs(np.random.default_rng(0), 5000, 0.01)
    result = untrain.compare(untrain.evaluate(labels, before), untrain.evaluate(labels, after))
    accuracy, classes = result.accuracy, result.classes
    changes = [accuracy.change, classes["0"].precision.change, classes["1"].recall.change]
    assert changes == estimate_changes(labels, before, after)
    assert accuracy.change.high - accuracy.change.low < (accuracy.after.high - accuracy.after.low) / 2


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 4000)
    columns = {"text": [f"row number {n}" for n in range(4000)], "shop": rng.integers(0, 40, 4000), "label": labels}
    return pd.DataFrame(columns | {"prediction": np.where(rng.random(4000) < 0.9, labels, 0)})


def test_flipped_rows_are_counted_and_listed(table):
    after = table.assign(prediction=np.where(table.index < 100, 1, table.prediction), confidence=0.5)
    result = untrain.compare(table.assign(confidence=0.9), after)
    was_correct, is_correct = table.label == table.prediction, after.label == after.prediction
    assert (result.broken, result.fixed) == ((was_correct & ~is_correct).sum(), (is_correct & ~was_correct).sum())
    assert result.p_value == pytest.approx(binomtest(result.fixed, result.fixed + result.broken).pvalue)
    assert set(result.flipped.text) == set(table.text[was_correct != is_correct])


def test_shuffled_rows_are_paired_by_their_columns(table):
    result = untrain.compare(table, table.sample(frac=1, random_state=0))
    assert (result.rows, result.broken, result.fixed) == (4000, 0, 0)


def test_shuffled_rows_without_identifying_columns_are_rejected(table):
    ambiguous = table[["shop", "label", "prediction"]]
    with pytest.raises(untrain.InputError, match="No rows can be matched"):
        untrain.compare(ambiguous, ambiguous.sample(frac=1, random_state=0), shared=True)


@pytest.mark.parametrize(
    ("modify_table", "cause"),
    [
        (lambda table: table[3:], "4,000 rows and the other 3,997"),
        (lambda table: table.assign(label=table.label.mask(table.index.isin([5, 6, 7]), 9)), "row 5 .* its label"),
        (lambda table: table.assign(text=table.text.mask(table.index < 3, "a new one")), "row 0 .* 'text'"),
    ],
)
def test_changed_rows_are_rejected_unless_shared_is_set(table, modify_table, cause):
    with pytest.raises(untrain.InputError, match=f"cannot be compared.*{cause}.* share 3,997 rows"):
        untrain.compare(table, modify_table(table))
    result = untrain.compare(table, modify_table(table), shared=True)
    assert (result.rows, result.left_out[0], result.broken) == (3997, 3, 0)


def test_slice_regression_exceeds_max_damage_when_overall_accuracy_does_not(table):
    after = table.assign(prediction=table.prediction.mask((table.shop == 7) & (table.label > 0), 0))
    assert not untrain.compare(table, after, max_damage=0.02, search=False).damaged
    for options in ({}, {"by": "shop"}):
        result = untrain.compare(table, after, max_damage=0.02, **options)
        assert result.exit_code == 1
        assert [slice_change.name for slice_change in result.slices if slice_change.damaged] == ["shop = 7"]


def test_group_damage_has_a_bounded_false_positive_rate():
    rng, false_positives = np.random.default_rng(0), []
    for _ in range(200):
        by = {"shop": rng.integers(0, 20, 1000)}
        runs = (untrain.evaluate(np.ones(1000, int), rng.random(1000) < 0.85) for _ in range(2))
        false_positives.append(
            any(slice_change.damaged for slice_change in untrain.compare(*runs, by=by, max_damage=0).slices)
        )
    assert np.mean(false_positives) < 0.08


@dataclass(frozen=True)
class CorruptRareRecords:
    """Flips the scores of the few records with a large first feature."""

    name, needs, exact = "rare", (), False

    def run(self, job):
        model = job.model.trainable_copy()
        model.module[0].weight.data[0], model.module[0].bias.data[0] = 100 * torch.eye(support.FEATURE_COUNT)[0], -900
        model.module[-1].weight.data[:, 0] = torch.tensor([100.0, 0, 0, 0])
        return Outcome(model)


def test_forget_applies_max_damage_to_groups_and_redacts_forgotten_group_names(small, tmp_path):
    x, y = support.create_blobs(3000, 8)
    x[:40, 0] = 10
    shops = ["rare"] * 40 + ["Kavo Tiln", "kavo tiln"] * 20 + ["usual"] * 2920
    holdout = [{"x": features, "y": label, "shop": shop} for features, label, shop in zip(x, y, shops, strict=True)]
    train = [
        {"x": features, "y": label, "shop": "usual" if index > 3 else "Kavo Tiln"}
        for index, (features, label) in enumerate(small.train)
    ]
    options = {"holdout": holdout, "method": CorruptRareRecords()}
    assert not untrain.forget(small.model, train, range(4), **options).damage.damaged
    for ids, by in (
        (range(4), "shop"),
        ({"shop": "Kavo Tiln"}, {"shop": shops}),
        (range(4), pd.Series(shops, name="shop")),
    ):
        result = untrain.forget(small.model, train, ids, options=untrain.Options(by=by), **options)
        assert {slice_change.name: slice_change.damaged for slice_change in result.damage.slices} == {
            "shop = rare": True,
            "shop = usual": False,
        }
        assert result.result.exit_code == 1
    html = (result.save(tmp_path / "out") / "report.html").read_text()
    assert "shop = rare" in html
    assert "Kavo" not in html
    second_result = untrain.forget(
        result.model, train, [9], previous=result, options=untrain.Options(by="shop"), **options
    )
    assert {slice_change.name for slice_change in second_result.damage.slices} == {"shop = rare", "shop = usual"}


def test_chance_agreement_of_rare_labels_does_not_align_rows():
    labels = np.random.default_rng(0).random(2000) < 0.05
    with pytest.raises(untrain.InputError, match="No rows can be matched"):
        untrain.compare(untrain.evaluate(labels, labels), untrain.evaluate(labels[::-1], labels), shared=True)
