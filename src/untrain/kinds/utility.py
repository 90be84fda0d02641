"""The change in utility after an exact retraining, for any kind of target.

A retrained model differs from the original as any two training runs do, so only a significant loss is damage.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untrain.evaluation.labels import merge_classes
from untrain.evaluation.paired import PairedPredictions, is_significant_drop
from untrain.evaluation.predictions import parse_predictions
from untrain.kinds.base import RetrainingRequest
from untrain.kinds.metrics import METRICS, TargetKind
from untrain.results import UNDEFINED, Change
from untrain.results.damage import MetricChange, UtilityReport
from untrain.results.evaluation import SliceChange, format_class_slice_name
from untrain.stats.intervals import Floats

MEMORIZATION_NOTE = (
    "Utility was measured on training records, which the original model may have memorized, so the loss on new "
    "records may differ. Give `holdout` to measure it."
)


def _exceeds_limit(change: Change, max_damage: float) -> bool:
    return -(change.change.value or 0.0) > max_damage + 1e-12


def _create_metric_change(name: str, change: Change, max_damage: float, *, is_score: bool) -> MetricChange:
    is_significant = change.change.high is not None and change.change.high < 0
    return MetricChange(name, change, is_score, is_score and is_significant and _exceeds_limit(change, max_damage))


def _add_class_changes(
    report: UtilityReport, request: RetrainingRequest, labels: NDArray[Any], before: Floats, after: Floats
) -> UtilityReport:
    runs = [parse_predictions(labels, probabilities.argmax(1)) for probabilities in (before, after)]
    class_indices = merge_classes(*(run.classes for run in runs))
    pair = PairedPredictions(*(run.remap_classes(class_indices) for run in runs))
    retained = set(request.train.targets[request.split.retain_indices].tolist())
    # A class that the retain set lacks may be named after a person.
    classes = {
        request.class_names[int(index)] if request.class_names else index: change
        for index, change in pair.compare_classes().items()
        if int(index) in retained
    }
    slices = [
        SliceChange(format_class_slice_name(f"class {name}"), False, change.support, change.recall, damaged=True)
        for name, change in classes.items()
        if change.support and is_significant_drop(change.recall.change, report.max_damage, len(classes))
    ]
    accuracy = pair.compare_accuracy()  # whose score interval also holds for few rows and near 100%
    metrics = [_create_metric_change("accuracy", accuracy, report.max_damage, is_score=True), *report.metrics[1:]]
    return replace(report, accuracy=accuracy, classes=classes, slices=slices, metrics=metrics)


def compare_utility(
    request: RetrainingRequest, targets: NDArray[Any], before: Floats, after: Floats, notes: list[str]
) -> UtilityReport:
    """Compare two models' predictions on the holdout set, or else on retained rows. Appends to `notes`."""
    max_damage = float(request.split.settings.max_damage)
    if request.target_kind is not TargetKind.CLASS:
        targets = np.asarray(targets, np.float64)
    report = UtilityReport(
        measured_on="retained training records" if request.holdout is None else "holdout",
        accuracy=Change(UNDEFINED, UNDEFINED, UNDEFINED),
        classes={},
        max_damage=max_damage,
        damaged=False,
        metrics=[
            _create_metric_change(metric.name, change, max_damage, is_score=metric.is_score)
            for metric in METRICS[request.target_kind]
            if (change := metric.compare(targets, before, after))
        ],
    )
    if request.target_kind is TargetKind.CLASS:
        report = _add_class_changes(report, request, targets, before, after)
    is_damaged = bool(report.slices) or any(metric.damaged for metric in report.metrics)
    scores = (metric for metric in report.metrics if metric.is_score)
    if is_damaged and request.holdout is None:
        notes.append(MEMORIZATION_NOTE)
    elif not is_damaged and (names := [score.name for score in scores if _exceeds_limit(score.value, max_damage)]):
        notes.append(
            f"The drop in {' and '.join(names)} exceeds max_damage={max_damage:g}, but on {len(targets):,} records "
            "that may be variation between training runs, so it does not count as damage. A larger `holdout` would "
            "settle it."
        )
    return replace(report, damaged=is_damaged)
