"""An estimator's predictions, in the form that the shared audit compares."""

import warnings
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from untrain.data.dataset import RecordIndices
from untrain.kinds.estimator.records import TableRecords
from untrain.kinds.metrics import TargetKind, compute_squared_errors
from untrain.stats.intervals import Floats
from untrain.tables.names import normalize_value

MAX_FAILED_CALLS = 100
TIE_MARGIN = 1e-9


def call_predictor(model: Any, inputs: Any) -> NDArray[Any]:
    with warnings.catch_warnings(action="ignore"):  # a warning may quote a forgotten category
        return np.asarray(model.predict(inputs))


def _predict_scores(model: Any, inputs: Any) -> Floats | None:
    with warnings.catch_warnings(action="ignore"):
        if hasattr(model, "predict_proba"):
            return np.asarray(model.predict_proba(inputs), float)
        if hasattr(model, "decision_function") and len(model.classes_) == 2:
            return np.asarray(expit(np.outer(model.decision_function(inputs), [-1, 1])))
    return None


def _predict_probabilities(model: Any, inputs: Any, class_names: list[str]) -> Floats:
    """Return [rows, classes]. A row's largest value is at the class of `predict`, which may apply its own threshold."""
    is_predicted = call_predictor(model, inputs).reshape(-1, 1) == np.asarray(model.classes_)
    scores = _predict_scores(model, inputs)
    values = is_predicted.astype(float)
    if scores is not None:
        # Move each row toward its predicted class just past a tie, which keeps the order of a thresholded score.
        own_scores = (scores * is_predicted).sum(1, keepdims=True)
        gaps = scores.max(1, keepdims=True) - own_scores
        margins = TIE_MARGIN * (1 + own_scores) * (scores.argmax(1) != values.argmax(1))[:, None]
        values = scores + gaps / (1 + gaps) * (values - scores) + margins * (2 * values - 1)
    aligned = np.zeros((len(values), len(class_names)))
    aligned[:, [class_names.index(normalize_value(label)) for label in model.classes_]] = values
    return aligned


def predict_batch(model: Any, records: TableRecords, indices: RecordIndices) -> Floats:
    inputs, layout = records.get_inputs(indices), records.layout
    if layout.target_kind is TargetKind.CLASS:
        return _predict_probabilities(model, inputs, records.class_names)
    return call_predictor(model, inputs).astype(float).reshape(len(indices), len(layout.labels))


def _predict_accepted_rows(model: Any, records: TableRecords, indices: RecordIndices) -> Floats:
    """Return NaN for the rows that the model rejects, as for a category that only the forget set had.

    Such rows are isolated by bisection. After `MAX_FAILED_CALLS`, a whole batch with one of them gets NaN.
    """
    is_classifier = records.layout.target_kind is TargetKind.CLASS
    predictions = np.full((len(indices), len(records.class_names if is_classifier else records.layout.labels)), np.nan)
    batches, failure_count = deque([np.arange(len(indices))]), 0
    while batches:
        batch = batches.popleft()
        try:
            predictions[batch] = predict_batch(model, records, indices[batch])
        except (ValueError, KeyError):  # XGBoostError is a ValueError
            failure_count += 1
            if len(batch) > 1 and failure_count <= MAX_FAILED_CALLS:
                batches += np.array_split(batch, 2)
    return predictions


def predict_rows(model: Any, records: TableRecords, indices: RecordIndices) -> Floats:
    """Return [rows, outputs], with NaN for a row that the model rejects. The checks share each result."""
    if (key := (id(model), indices.tobytes())) not in records.prediction_cache:
        records.prediction_cache[key] = model, _predict_accepted_rows(model, records, indices)
    return records.prediction_cache[key][1]


def measure_skills(models: list[Any], records: TableRecords, indices: RecordIndices) -> list[float]:
    """Return the fraction of a constant prediction's squared error that each model removes."""
    targets, target_kind = records.targets[indices], records.layout.target_kind
    if target_kind is TargetKind.CLASS:
        baseline = np.bincount(targets, minlength=len(records.class_names))[None] / len(targets)
    else:
        baseline = targets.mean(0, keepdims=True)
    predictions = [baseline, *(predict_rows(model, records, indices) for model in models)]
    losses = np.array([compute_squared_errors(target_kind, targets, values) for values in predictions])
    baseline_loss, *model_losses = losses[:, np.isfinite(losses).all(0)].sum(1).tolist()
    return [1 - loss / baseline_loss if baseline_loss else 0.0 for loss in model_losses]
