import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

import untrain
from untrain.evaluation.metrics import compute_probability_metrics
from untrain.evaluation.predictions import parse_predictions

ROWS = st.lists(st.tuples(st.integers(0, 2), *[st.integers(0, 6)] * 2, st.integers(1, 6)), min_size=2, max_size=40)


@given(ROWS, st.sampled_from([0.3, 0.9, 1.0]))
def test_ranking_metrics_and_log_loss_match_scikit_learn(rows, target_recall):
    labels, weights = np.array(rows)[:, 0], np.array(rows)[:, 1:]
    probabilities = weights / weights.sum(1, keepdims=True)
    result = untrain.evaluate(
        labels, probabilities=probabilities, classes=[0, 1, 2], recall=target_recall
    ).probabilities
    assert result.log_loss.value == pytest.approx(metrics.log_loss(labels, probabilities, labels=[0, 1, 2]))
    for index, ranking in enumerate(result.classes.values()):
        is_positive, scores = labels == index, probabilities[:, index]
        if is_positive.all() or not is_positive.any():
            assert ranking.roc_auc.value is None
            continue
        assert ranking.roc_auc.value == pytest.approx(metrics.roc_auc_score(is_positive, scores))
        assert ranking.average_precision.value == pytest.approx(metrics.average_precision_score(is_positive, scores))
        fpr, recall, thresholds = metrics.roc_curve(is_positive, scores, drop_intermediate=False)
        precision = dict(zip(*metrics.precision_recall_curve(is_positive, scores)[2::-2], strict=False))
        expected = {threshold: (fpr[n], recall[n], precision.get(threshold)) for n, threshold in enumerate(thresholds)}
        for point in (*ranking.curve, ranking.threshold):
            assert (point.fpr.value, point.recall.value, point.precision.value) == pytest.approx(
                expected[point.threshold]
            )
        assert ranking.threshold.threshold == thresholds[recall >= target_recall].max()


def test_calibration_matches_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random(500).round(2)
    labels = rng.random(500) < scores**2
    result = untrain.evaluate(labels, scores > 0.2, probabilities=scores).probabilities
    observed, confidences = calibration_curve(labels, scores, n_bins=10, strategy="uniform")
    np.testing.assert_allclose(
        [(bucket.observed.value, bucket.stated) for bucket in result.calibration], np.c_[observed, confidences]
    )
    sizes = [bucket.observed.n for bucket in result.calibration]
    assert result.calibration_error.value == pytest.approx(np.average(abs(observed - confidences), weights=sizes))


def test_columns_are_matched_to_classes_by_name():
    labels, probabilities = ["1", "2", "10"] * 20, np.tile(0.1 + 0.7 * np.eye(3)[[0, 2, 1]], (20, 1))
    frame = pd.DataFrame(probabilities, columns=["1", "10", "2"])
    for options in ({"probabilities": probabilities, "classes": ["1", "10", "2"]}, {"probabilities": frame}):
        assert untrain.evaluate(labels, labels, **options).probabilities.log_loss.value == pytest.approx(-np.log(0.8))
    table = frame.add_prefix("p_").assign(label=labels)
    for columns in (None, "p_*", ["p_2", "p_1", "p_10"]):
        assert untrain.evaluate(table=table, probabilities=columns).accuracy.value == 1
    with pytest.raises(untrain.InputError, match="as text and in another by value"):
        untrain.evaluate(labels, labels, probabilities=probabilities)
    with pytest.raises(untrain.InputError, match=r"Row 2 .* another order"):
        untrain.evaluate(labels, labels, probabilities=probabilities, classes=[1, 2, 10])


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_large_logits_do_not_saturate(columns):
    logits = np.zeros((4, columns), np.float32)
    logits[:, -1] = [800, 900, 1000, 1100]
    top = max(1, columns - 1)
    result = untrain.evaluate([0, 0, top, top], probabilities=logits, logits=True).probabilities
    assert [result.classes[name].roc_auc.value for name in ("0", str(top))] == [1, 1]
    assert result.log_loss.value == pytest.approx(1700 / 4)


def test_logits_and_their_softmax_give_equal_metrics():
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(0, 4, 200), 3 * rng.normal(size=(200, 4))
    from_logits = untrain.evaluate(labels, probabilities=logits, logits=True).probabilities
    from_probabilities = untrain.evaluate(labels, probabilities=softmax(logits, 1)).probabilities
    assert from_logits.log_loss.value == pytest.approx(from_probabilities.log_loss.value)
    assert from_logits.classes["2"].roc_auc == from_probabilities.classes["2"].roc_auc
    assert expit(from_logits.classes["2"].threshold.threshold) == pytest.approx(
        from_probabilities.classes["2"].threshold.threshold
    )


def test_tiny_probabilities_preserve_the_ranking_of_both_classes():
    result = untrain.evaluate(["ham", "spam"], probabilities=[1e-30, 1e-20], classes=["spam"]).probabilities
    assert {name: ranking.roc_auc.value for name, ranking in result.classes.items()} == {"ham": 1, "spam": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probabilities": [[0.5, 0.5], [0.2, 0.2], [1, 0]]}, "Row 1 .* sum to 0.4"),
        ({"probabilities": [0.5, 0.5, 3]}, "Row 2 .* logits=True"),
        ({"probabilities": [0.5, None, 1]}, "Row 1 .* missing"),
        ({"probabilities": [0.5, 0.5]}, "3 labels and 2 rows"),
        ({"probabilities": np.eye(3)}, "3 columns, and there are 2 classes"),
        ({"probabilities": np.eye(3), "classes": ["a", "c", "d"]}, "Row 1 .* label 'b', which has no column"),
        ({"probabilities": np.eye(3), "classes": ["a", "b"]}, "Name each column's class once"),
        ({"probabilities": [0, 1, 1], "recall": 90}, "pass 0.9"),
    ],
)
def test_invalid_probabilities_are_rejected(options, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.evaluate(["a", "b", "b"], ["a", "b", "b"], **options)


@pytest.mark.parametrize(("n", "overconfidence"), [(30, 1), (30, 3), (400, 1), (400, 3)])
def test_probability_metric_intervals_have_nominal_coverage(n, overconfidence):
    def sample_metrics(size):
        logits = rng.normal(-1, 2.5, size)
        labels, scores = rng.random(size) < expit(logits), expit(overconfidence * logits)
        run = parse_predictions(labels.astype(int), None, scores)
        return compute_probability_metrics(run.scores, run.y_true, 0.9), scores[labels]

    def get_estimates(result):
        return (
            result.log_loss,
            result.calibration_error,
            result.classes["1"].roc_auc,
            result.classes["1"].average_precision,
        )

    rng = np.random.default_rng(0)
    population, positives = sample_metrics(500_000)
    covered = []
    for result in (sample_metrics(n)[0] for _ in range(400)):
        safe_threshold = result.classes["1"].threshold.safe
        is_covered = [
            estimate.low <= expected.value + 0.002 and expected.value <= estimate.high
            for estimate, expected in zip(get_estimates(result), get_estimates(population), strict=True)
        ]
        covered.append([*is_covered, safe_threshold is None or np.mean(positives >= safe_threshold) >= 0.9])
    assert np.mean(covered, axis=0).min() > 0.92
    assert (safe_threshold is None) == (n == 30)


@pytest.mark.parametrize("name", ["fraud_prob", "p(fraud)", "prob_Fraud"])
def test_a_single_column_is_for_the_class_in_its_name(name):
    table = pd.DataFrame({"label": ["fraud", "ok"], name: [0.9, 0.1]})
    assert untrain.evaluate(table=table, probabilities=name).accuracy.value == 1
    assert untrain.evaluate(table.label, probabilities=table[name]).accuracy.value == 1


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "b"], {"probabilities": [0.9, 0.1]}, "does not confirm the order"),
        (["a", "b"], {"probabilities": {"b": [0, 1], "a": [1, 0]}, "classes": ["a", "b"]}, "another order"),
        ([1, 2], {"probabilities": np.eye(3)[:2]}, "cannot be matched"),
    ],
)
def test_ambiguous_column_classes_are_rejected(labels, options, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.evaluate(labels, **options)


def test_invalid_auto_detected_probabilities_are_skipped_with_a_note():
    result = untrain.evaluate(
        table={"label": ["a", "b"], "prediction": ["a", "b"], "p_a": [0.9, 0.4], "p_b": [0.4, 0.9]}
    )
    assert (result.accuracy.value, result.probabilities) == (1, None)
    assert "sum to 1.3" in result.notes[0]
