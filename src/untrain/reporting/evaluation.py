"""The reports of `evaluate`, `compare` and `split`: their text, which the terminal shares, and their HTML pages.

The templates draw the plots as SVG: importing matplotlib takes longer than an evaluation, and 150 classes have
300 curves.
"""

from collections import defaultdict
from decimal import ROUND_FLOOR, Context, Decimal
from pathlib import Path
from typing import Literal

from untrain.errors import format_count, format_values
from untrain.reporting.base import format_estimate, format_interval, format_number, render_page
from untrain.results import Change, Estimate
from untrain.results.evaluation import (
    ComparisonResult,
    EvaluationResult,
    FileOverlap,
    GroupMetrics,
    Metrics,
    OperatingPoint,
    RowExcerpt,
    SplitResult,
    TrainingOverlap,
)

MAX_MATRIX_CLASSES = 200
MAX_LISTED_ROWS = 300

RATE_NAMES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "specificity": "Specificity",
    "fpr": "FPR",
    "fnr": "FNR",
}

METRIC_DEFINITIONS = {
    "Accuracy": "Of all rows, the fraction that is predicted correctly.",
    "Balanced accuracy": "The mean recall of the classes, so that a rare class counts as much as a common one.",
    "False positive": "The model predicted this class, but the label is another.",
    "False negative": "The label is this class, but the model predicted another.",
    "Precision": "Of the rows predicted as a class, the fraction with that label. False positives lower it.",
    "Recall": "Of the rows labelled as a class, the fraction predicted as that class. False negatives lower it.",
    "F1": "The harmonic mean of precision and recall. It is high only if both are.",
    "Specificity": "Of the rows of other classes, the fraction not predicted as this class.",
    "FPR": "False positive rate: of the rows of other classes, the fraction predicted as this one; 1 − specificity.",
    "FNR": "False negative rate: of the rows of a class, the fraction predicted as another; 1 − recall.",
    "Averages": "Macro weights all classes equally, weighted uses their row counts, and micro pools all predictions.",
    "Order": "By the upper limit of the confidence interval, so that a class with few rows is not first by chance.",
    "Intervals": "Small numbers are 95% confidence intervals, for similar data. A dash is 0 out of 0, so undefined.",
}

PROBABILITY_METRIC_DEFINITIONS = {
    "Log loss": "The mean of −log of the probability assigned to the label. Confident errors raise it most.",
    "ROC AUC": "The probability that a row of the class scores higher than a row of another. Guessing gives 0.5.",
    "Average precision": "The area under the precision-recall curve. Guessing gives the class's fraction of the rows.",
    "Calibration error": "The mean difference between predicted probability and observed frequency, over ten bins.",
    "Threshold": "Predict the class wherever its probability is at least this. The safe threshold also reaches the "
    "target recall on new rows, with 95% confidence.",
}


def format_threshold(value: float) -> str:
    """Round down, so that the threshold still reaches its recall, and keep more digits near 1."""
    leading_nines = max(0, -Decimal(1 - value).adjusted()) if 0 < value < 1 else 0
    return f"{Context(4 + leading_nines, ROUND_FLOOR).create_decimal(repr(value)):g}"


def format_headline(result: Metrics) -> str:
    return (
        f"Accuracy {format_estimate(result.accuracy)} on {format_count(result.rows, 'row')}; "
        f"balanced accuracy {format_estimate(result.balanced_accuracy)}."
    )


def _get_upper_limit(estimate: Estimate) -> float:
    """Return the sort key that keeps a class or group with few rows from ranking worst by chance."""
    return 1 if estimate.high is None else estimate.high


def sort_classes_by_f1(result: Metrics) -> list[str]:
    return sorted(result.classes, key=lambda name: _get_upper_limit(result.classes[name].f1))


def sort_groups_by_gap(result: EvaluationResult) -> list[GroupMetrics]:
    return sorted(result.groups, key=lambda group: _get_upper_limit(group.gap))


def list_class_changes(result: ComparisonResult, measure: Literal["recall", "precision"]) -> list[tuple[str, Change]]:
    """Return each class's change in `measure`, worst first."""
    changes = ((name, getattr(change, measure)) for name, change in result.classes.items())
    return sorted(changes, key=lambda pair: _get_upper_limit(pair[1].change))


def select_matrix_classes(result: Metrics) -> list[str]:
    """Return the classes of the confusion matrix: at most MAX_MATRIX_CLASSES, those with the most errors."""
    errors = {name: metrics.false_positives + metrics.false_negatives for name, metrics in result.classes.items()}
    selected = set(sorted(errors, key=errors.__getitem__, reverse=True)[:MAX_MATRIX_CLASSES])
    return [name for name in result.classes if name in selected]


def list_confusions(result: Metrics) -> list[tuple[str, str, int]]:
    """Return (label, prediction, row count) for each off-diagonal cell, the most frequent first."""
    cells = ((label, *cell) for label, row in result.confusion.items() for cell in row.items())
    return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])


def _describe_duplicates(overlap: TrainingOverlap | FileOverlap) -> str:
    near = f", and {overlap.near:,} more that differ only in case, spaces or punctuation" if overlap.near else ""
    return format_count(overlap.rows, "row") + near


def summarize_overlap(overlap: TrainingOverlap) -> str:
    columns = format_values(overlap.columns)
    if not overlap.rows + overlap.near:
        return f"No row also occurs in the training data, by {columns}."
    return (
        f"Also in the training data, by {columns}: {_describe_duplicates(overlap)}. Accuracy is "
        f"{format_estimate(overlap.accuracy)} on those, and {format_estimate(overlap.accuracy_elsewhere)} on the rest."
    )


def summarize_accuracy_change(result: ComparisonResult) -> str:
    accuracy = result.accuracy
    before, after = (format_number(estimate.value, "percent") for estimate in (accuracy.before, accuracy.after))
    return (
        f"Accuracy went from {before} to {after} on {format_count(result.rows, 'row')}: "
        f"{format_number(accuracy.change.value, 'points')} points ({format_interval(accuracy.change, 'points')})."
    )


def describe_change_significance(result: ComparisonResult) -> str:
    if result.p_value >= 0.05:
        return "Overall, the difference is not significant" if result.broken or result.fixed else "No row flipped"
    return f"Overall, the later run is {'worse' if result.broken > result.fixed else 'better'}"


def summarize_flips(result: ComparisonResult) -> str:
    return (
        f"{format_count(result.broken, 'row')} broken and {result.fixed:,} fixed (McNemar's p = {result.p_value:.2g})."
    )


def summarize_gate(result: ComparisonResult) -> str:
    if result.max_damage is None:
        return ""
    slices = [entry.name for entry in result.slices if entry.damaged]
    scope = f" in {format_values(slices, 3)}" if slices else ""
    return f"{'Past' if result.damaged else 'Within'} the allowed loss of {100 * result.max_damage:g} points{scope}."


def summarize_split(result: SplitResult) -> list[tuple[str, str]]:
    duplicates = f"{format_count(result.duplicates, 'row')} by {format_values(result.compared)}"
    lines = [
        ("Rows", f"{result.train:,} in the training set, {result.test:,} in the test set."),
        ("Repeats", f"{duplicates}, each in the same set as its duplicate."),
        ("Overlap", f"{format_count(result.overlap, 'test row')} in the new training set."),
    ]
    for overlap in result.shared:
        lines.append(("Overlap", f"In {overlap.file} and also in {overlap.other}: {_describe_duplicates(overlap)}."))
    if result.conflicts:
        lines.append(("Note", f"Inputs with more than one label: {result.conflicts:,}."))
    if result.unlabelled:
        lines.append(("Note", f"Kept in training without a label: {format_count(result.unlabelled, 'row')}."))
    for set_index, name in enumerate(("training", "test")):
        if missing := [label for label, counts in result.classes.items() if not counts[set_index]]:
            lines.append(("Note", f"Too few distinct rows for the {name} set to have any of {format_values(missing)}."))
    return lines


def _format_svg_curve(points: list[OperatingPoint], x_metric: str, y_metric: str) -> tuple[str, str]:
    """Return the SVG points of a curve and of its confidence band, on axes from 0 to 100."""
    pairs = [(getattr(point, x_metric).value, getattr(point, y_metric)) for point in points]
    rows = [(x, y.value, y.low, y.high) for x, y in pairs if x is not None and y.n]
    rows = [(0, 0, 0, 0), *rows, (1, 1, 1, 1)] if x_metric == "fpr" else rows

    def format_points(column: int, step: int = 1) -> str:
        return " ".join(f"{100 * row[0]:.1f},{100 - 100 * row[column]:.1f}" for row in rows[::step])

    return format_points(1), f"{format_points(3)} {format_points(2, -1)}"


def render_evaluation(result: EvaluationResult, excerpt: RowExcerpt, file: Path | None) -> str:
    confusions = list_confusions(result)
    false_negatives, false_positives = defaultdict(list), defaultdict(list)
    for label, prediction, row_count in confusions:
        false_negatives[label].append((prediction, row_count))
        false_positives[prediction].append((label, row_count))
    return render_page(
        "evaluation.html",
        result,
        excerpt=excerpt,
        file=file,
        headline=format_headline(result),
        overlap_summary=result.overlap and summarize_overlap(result.overlap),
        class_indices={name: index for index, name in enumerate(select_matrix_classes(result))},
        weakest_classes=sort_classes_by_f1(result)[:MAX_LISTED_ROWS],
        confusions=confusions,
        false_negatives=false_negatives,
        false_positives=false_positives,
        groups=sort_groups_by_gap(result)[:MAX_LISTED_ROWS],
        rate_names=RATE_NAMES,
        definitions=METRIC_DEFINITIONS | (PROBABILITY_METRIC_DEFINITIONS if result.probabilities else {}),
        sort_classes_by_f1=sort_classes_by_f1,
        format_threshold=format_threshold,
        format_svg_curve=_format_svg_curve,
    )


def render_comparison(result: ComparisonResult, excerpt: RowExcerpt, runs: list[str]) -> str:
    return render_page(
        "comparison.html",
        result,
        excerpt=excerpt,
        runs=runs,
        headline=describe_change_significance(result),
        summary=f"{summarize_accuracy_change(result)} {summarize_flips(result)} {summarize_gate(result)}",
        definitions=METRIC_DEFINITIONS,
        max_rows=MAX_LISTED_ROWS,
        list_class_changes=list_class_changes,
    )
