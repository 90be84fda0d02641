"""The metrics equal scikit-learn's, and their paired intervals agree with a bootstrap."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from untrain.kinds.metrics import METRICS, TargetKind

ROW_COUNT = 400
REFERENCES = {
    "accuracy": lambda labels, scores: metrics.accuracy_score(labels, scores.argmax(1)),
    "balanced accuracy": lambda labels, scores: metrics.balanced_accuracy_score(labels, scores.argmax(1)),
    "ROC AUC": lambda labels, scores: metrics.roc_auc_score(labels, scores[:, 1]),
    "R²": metrics.r2_score,
    "RMSE": lambda targets, values: metrics.root_mean_squared_error(targets.ravel(), values.ravel()),
    "MAE": metrics.mean_absolute_error,
    "micro F1": lambda labels, scores: metrics.f1_score(labels, scores > 0.5, average="micro"),
    "macro F1": lambda labels, scores: metrics.f1_score(labels, scores > 0.5, average="macro"),
    "label accuracy": lambda labels, scores: 1 - metrics.hamming_loss(labels, scores > 0.5),
}


@pytest.mark.parametrize(
    ("kind", "metric"), [pytest.param(kind, metric, id=metric.name) for kind in METRICS for metric in METRICS[kind]]
)
def test_value_and_paired_interval(kind, metric):
    generator = np.random.default_rng(0)
    draw_noise = partial(generator.normal, size=(ROW_COUNT, 2))
    signal = draw_noise(0.3, 0.4)
    targets = signal if kind is TargetKind.REGRESSION else (signal > 0.5).astype(float)
    before = signal + draw_noise(0, 0.2)
    after = before + draw_noise(0, 0.2)
    if kind is TargetKind.CLASS:
        targets = targets[:, 1].astype(int)
        before, after = (np.column_stack([1 - scores[:, 1], scores[:, 1]]) for scores in (before, after))
    change = metric.compare(targets, before, after)
    assert change.after.value == pytest.approx(REFERENCES[metric.name](targets, after))
    changes = [
        metric.compute(targets[rows], after[rows])[0] - metric.compute(targets[rows], before[rows])[0]
        for rows in generator.integers(ROW_COUNT, size=(300, ROW_COUNT))
    ]
    assert change.change.high - change.change.value == pytest.approx(1.96 * np.std(changes), rel=0.15)
