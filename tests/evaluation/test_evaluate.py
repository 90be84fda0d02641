import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import untrain
from untrain.evaluation.metrics import compute_metrics
from untrain.evaluation.predictions import parse_predictions


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=60))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_metrics_match_scikit_learn(rows):
    labels, predictions = zip(*rows, strict=True)
    result = untrain.evaluate(labels, predictions)
    expected = metrics.precision_recall_fscore_support(labels, predictions, average=None, zero_division=np.nan)
    assert result.accuracy.value == pytest.approx(metrics.accuracy_score(labels, predictions))
    assert result.balanced_accuracy.value == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
    actual = [
        [class_metrics.precision.value, class_metrics.recall.value, class_metrics.f1.value, class_metrics.support]
        for class_metrics in result.classes.values()
    ]
    np.testing.assert_allclose(np.array(actual, dtype=float), np.column_stack(expected))
    np.testing.assert_array_equal(result.matrix, metrics.confusion_matrix(labels, predictions))
    tn, fp, fn, tp = metrics.multilabel_confusion_matrix(labels, predictions).reshape(-1, 4).T
    with np.errstate(invalid="ignore"):
        rates = np.array([tn / (tn + fp), fp / (tn + fp), fn / (fn + tp)]).T
        micro_fpr = fp.sum() / (tn + fp).sum()
    actual = [
        [class_metrics.specificity.value, class_metrics.fpr.value, class_metrics.fnr.value]
        for class_metrics in result.classes.values()
    ]
    np.testing.assert_allclose(np.array(actual, dtype=float), rates, atol=1e-12)
    np.testing.assert_allclose(np.array(result.averages["micro"].fpr.value, dtype=float), micro_fpr, atol=1e-12)
    for name, average in result.averages.items():
        expected = metrics.precision_recall_fscore_support(labels, predictions, average=name, zero_division=np.nan)
        for estimate, value in zip((average.precision, average.recall, average.f1), expected, strict=False):
            # scikit-learn gives 0 where no predicted class has a row to weigh it by.
            assert (estimate.value or 0) == pytest.approx(np.nan_to_num(value))
            assert estimate.value is None or estimate.low <= estimate.value <= estimate.high


def test_labels_are_matched_by_value_and_missing_ones_are_counted():
    result = untrain.evaluate([1, 10.0, None, 2, float("nan"), "accuracy"], ["1", 10, 1, 1, 2, "accuracy"]).to_dict()
    assert list(result["classes"]) == ["1", "2", "10", "accuracy"]
    assert (result["rows"], result["unlabelled"], result["accuracy"]["value"]) == (4, 2, 0.75)
    assert result["classes"]["2"]["precision"] == {"value": None, "low": None, "high": None, "n": 0}


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        ([1, 2], [1], "2 labels and 1 predictions"),
        ([1, 2], [1, None], "Row 1"),
        ([], [], "No row"),
        ([0, 1], [0.2, 0.9], "Row 0 .* looks like a score"),
        ("label", "prediction", "no column"),
        (np.eye(2), [0, 1], "argmax"),
    ],
)
def test_evaluate_rejects_invalid_input(labels, predictions, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.evaluate(labels, predictions)


def test_evaluation_imports_neither_torch_nor_scipy():
    code = "import sys, untrain; untrain.evaluate([1], [1]); print('torch' in sys.modules or 'scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("labels", "predictions", "class_count"),
    [
        (["1.0", "2.0", "-1.0"], ["1", "2", "-1"], 3),
        ([True, False], [1, 0], 2),
        (["TRUE", "FALSE"], ["True", "False"], 2),
        ([" a", "한"], ["a\u200b", unicodedata.normalize("NFD", "한")], 2),
        (np.array(["NA", "007", "7"]), ["NA", "007", "7"], 3),
        (torch.tensor([1, 2]), list(torch.tensor([1.0, 2.0])), 2),
        ([str(n) for n in range(300)], range(300), 300),
    ],
)
def test_equivalent_spellings_are_one_class(labels, predictions, class_count):
    result = untrain.evaluate(labels, predictions)
    assert (result.accuracy.value, len(result.classes)) == (1, class_count)


def test_similar_class_names_stay_distinct_with_a_note():
    result = untrain.evaluate(["Yes", "007", "NA"], ["yes", "7", "yes"])
    assert result.accuracy.value == 0
    assert [note[:16] for note in result.notes] == ["No class is both", "The label 'NA' c", "These count as d"]


def test_group_metrics_equal_the_metrics_of_its_rows():
    rng = np.random.default_rng(0)
    labels, predictions, first, second = rng.integers(0, 3, (4, 300))
    result = untrain.evaluate(labels, predictions, by={"a": first, "b": [None if n == 0 else n for n in second]})
    assert len(result.groups) == 3 + 3 + 9
    group = next(group for group in result.groups if group.by == {"a": "1", "b": "(empty)"})
    rows = (first == 1) & (second == 0)
    assert group.classes == untrain.evaluate(labels[rows], predictions[rows]).classes
    is_correct = labels == predictions
    assert group.gap.value == pytest.approx(is_correct[rows].mean() - is_correct[~rows].mean())


def test_a_group_without_a_class_has_no_recall_for_it():
    first, second = untrain.evaluate([0, 0, 1], [0, 0, 1], by={"site": ["x", "y", "y"]}).groups
    assert (first.classes["1"].recall.value, second.classes["1"].recall.value) == (None, 1)
    assert (first.balanced_accuracy.value, first.gap.value) == (1, 0)


def test_high_cardinality_numeric_column_is_binned():
    groups = untrain.evaluate([0] * 500, [0] * 500, by={"age": np.arange(500)}).groups
    assert [(group.name, group.rows) for group in groups[::4]] == [("age = 0 to 99", 100), ("age = 400 to 499", 100)]


@pytest.mark.parametrize(
    ("class_priors", "n", "signal_rate"),
    [
        ([0.6, 0.25, 0.15], 25, 0.75),
        ([0.6, 0.25, 0.15], 400, 0.75),
        ([0.97, 0.03], 200, 0.8),
        ([1 / 40] * 40, 160, 0.9),
    ],
)
def test_rate_and_average_intervals_have_nominal_coverage(class_priors, n, signal_rate):
    def sample_estimates(size):
        y_true = rng.choice(len(class_priors), size, p=class_priors)
        y_pred = np.where(rng.random(size) < signal_rate, y_true, rng.choice(len(class_priors), size))
        result = compute_metrics(parse_predictions(y_true, y_pred))
        averages = [
            getattr(average, rate)
            for average in result.averages.values()
            for rate in ("precision", "recall", "f1", "fpr")
        ]
        return [*averages, result.classes["0"].f1 if "0" in result.classes else result.accuracy]

    rng = np.random.default_rng(0)
    true_values = [estimate.value for estimate in sample_estimates(1_000_000)]
    covered = [
        [
            not estimate.n or estimate.low <= value <= estimate.high
            for estimate, value in zip(sample_estimates(n), true_values, strict=True)
        ]
        for _ in range(1000)
    ]
    assert np.mean(covered, axis=0).min() > 0.92
