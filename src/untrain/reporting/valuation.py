"""The reports of `value`, `influence`, `diagnose` and `improve`: their text, plots and HTML pages."""

import math
from collections import Counter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from untrain.errors import format_count, format_values
from untrain.reporting.base import format_estimate, format_number, render_page
from untrain.reporting.figures import (
    AFTER_COLOR,
    BEFORE_COLOR,
    CONTROL_COLOR,
    OTHER_COLOR,
    Plot,
    draw_intervals,
    draw_plot,
    label_rows,
)
from untrain.results.evaluation import RowExcerpt
from untrain.results.valuation import DiagnosisResult, ErrorReason, FixTrial, ImprovementResult, ValuesResult

MAX_LABELED_ROWS = 25
MAX_SCATTER_POINTS = 1500

METHOD_DESCRIPTIONS = {
    "knn-shapley": "A row's Shapley value for how often the validation rows' nearest neighbours have their label.",
    "leave-one-out": "The drop in the validation score without the row. A row with a duplicate has a value near 0.",
    "data-shapley": "A row's mean gain in the validation score, over all orders of adding the rows.",
    "monte-carlo": "The mean validation score of random halves with the row, minus that of halves without it.",
    "cooks-distance": "How far the least-squares fit moves without the row. An influential row need not be harmful.",
    "influence": "How far training on the record moved the model toward these predictions, to first order.",
}
_SELECTION_CRITERIA = {"cooks-distance": "are above 4 / n", "influence": "had far more influence than the others"}

REASON_LABELS = {
    "wrong-label": "A label is wrong",
    "no-class": "It belongs to no class",
    "outlier": "It is an outlier to the training data",
    "weak-model": "The model underfits",
    "conflict": "Near duplicates have other labels",
}

ISSUE_RECOMMENDATIONS = {
    "Labels": "Review them: a hard row looks like a mislabelled one. Correct the wrong labels, or forget those rows.",
    "Outliers": "Drop those that are corrupt. Keep those that are only rare.",
    "Repeats": "Keep duplicates on one side of any split. Drop them if they are accidental.",
    "Conflict": "No model can predict all of them correctly. Choose one label for each set.",
    "Balance": "Evaluate by balanced accuracy, and collect, up-sample or reweight their rows.",
    "Scale": "Standardise them for any model but trees.",
    "Constant": "They carry no information, so you can drop them.",
    "Order": "Shuffle before you split or train.",
    "Merge": "Merge them, or add a feature that separates them.",
    "Other": "If they belong to no class, give them an 'other' class.",
}


def summarize_values(result: ValuesResult) -> str:
    criterion = _SELECTION_CRITERIA.get(result.method, "are well below 0")
    return f"Of {format_count(result.rows, 'row')}, {result.listed:,} {criterion}."


def list_issues(result: DiagnosisResult) -> list[tuple[str, str]]:
    """Return the title and description of each detected issue. Titles are the keys of ISSUE_RECOMMENDATIONS."""
    scales = ", ".join(
        f"{name} ({ratio:{',.0f' if ratio > 1 else '.2g'}} times the typical spread)"
        for name, ratio in list(result.out_of_scale.items())[:8]
    )
    pairs = "; ".join(
        f"{pair.first} and {pair.second} (AUC {format_estimate(pair.auc, 'number')})" for pair in result.merge[:8]
    )
    duplicates = f"{sum(map(len, result.duplicate_sets)):,} rows, in {format_count(len(result.duplicate_sets), 'set')}"
    issues = (
        (result.suspects, f"More likely wrong than right: {format_count(len(result.suspects), 'label')}."),
        (result.outlier_rows, f"Far from all others: {format_count(len(result.outlier_rows), 'row')}."),
        (result.duplicate_sets, f"Duplicates or near duplicates: {duplicates}."),
        (result.conflict_sets, f"With more than one label: {len(result.conflict_sets):,} of those sets."),
        (result.rare_classes, f"At most a fifth of the largest class's size: {format_values(result.rare_classes)}."),
        (scales, f"Out of scale: {scales}."),
        (result.constant, f"The same in every row: {format_values(result.constant)}."),
        (result.sorted_by_label, "The rows are sorted by label, entirely or in long runs."),
        (pairs, f"Barely separable: {pairs}."),
        (result.other_rows, f"With neighbours of many classes: {format_count(len(result.other_rows), 'row')}."),
    )
    return [(title, text) for title, (present, text) in zip(ISSUE_RECOMMENDATIONS, issues, strict=True) if present]


def count_error_reasons(result: DiagnosisResult) -> list[tuple[ErrorReason, int]]:
    return Counter(explanation.reason for explanation in result.explanations).most_common()


def get_score_formats(result: ImprovementResult) -> tuple[str, str]:
    """Return the number formats of a score and of a change in it."""
    return ("number", "gap") if result.metric == "log-loss" else ("percent", "points")


def list_final_trials(result: ImprovementResult) -> list[FixTrial]:
    """Return each fix's last trial: accepted fixes by round, then the others by descending gain."""
    last = {step.name: step for step in result.steps}
    return sorted(last.values(), key=lambda step: (0, step.round) if step.kept else (1, -(step.gain.value or 0)))


def summarize_issues(result: DiagnosisResult) -> str:
    count = len(list_issues(result))
    return f"{format_count(count, 'finding') if count else 'No findings'} in {result.rows:,} rows"


def summarize_accepted_fixes(result: ImprovementResult) -> str:
    kept = [step.name for step in result.steps if step.kept]
    return f"Kept: {'; '.join(kept)}." if kept else "No fix helped significantly, so the data is unchanged."


def summarize_score_change(result: ImprovementResult, rows: Literal["validation", "test"]) -> str:
    change = getattr(result, rows)
    score_format, gain_format = get_score_formats(result)
    metric = "Negative log loss" if result.metric == "log-loss" else result.metric.replace("-", " ").capitalize()
    subject = f"{metric} on {format_count(change.change.n, rows + ' row')}"
    if not any(step.kept for step in result.steps):
        return f"{subject} is {format_estimate(change.before, score_format)}."
    before, after = (format_number(estimate.value, score_format) for estimate in (change.before, change.after))
    return f"{subject} went from {before} to {after}: {format_estimate(change.change, gain_format)}."


def _truncate_label(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:27]}…"


def _plot_value_histogram(values: NDArray[Any]) -> Plot | None:
    if len(finite := values[np.isfinite(values)]) == 0:
        return None
    plot = Plot("All values", "Row counts are on a log scale, so that a few extreme values are visible.")
    with draw_plot(plot, 2.6) as axes:
        value_range = max(float(np.ptp(finite)), 1e-9 * float(abs(finite).max()), 1e-12)
        edges = np.linspace(finite.min(), finite.min() + value_range, 51).tolist()
        axes.hist(finite, edges, color=AFTER_COLOR, log=True, label="Rows")
        axes.axvline(0, color=CONTROL_COLOR, linewidth=1)
        axes.locator_params(axis="x", nbins=4)
        # The default labels of a log axis are mathtext, which the shared style would print literally.
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(axis="y", which="minor", labelleft=False)
    return plot


def _plot_group_values(result: ValuesResult) -> Plot | None:
    if not (groups := list(result.groups.items())[:MAX_LABELED_ROWS]):
        return None
    plot = Plot("Groups, worst first", "Where values were sampled, bars extend two standard errors to each side.")
    with draw_plot(plot, 1.1 + 0.22 * len(groups)) as axes:
        estimates = [(group.value, 2 * (group.standard_error or 0)) for _, group in groups]
        rows = [(y, value, value - half_width, value + half_width) for y, (value, half_width) in enumerate(estimates)]
        draw_intervals(axes, rows, AFTER_COLOR, "Value")
        axes.axvline(0, color=CONTROL_COLOR, linewidth=1)
        label_rows(axes, [_truncate_label(name) for name, _ in groups])
    return plot


def render_values(result: ValuesResult, values: NDArray[Any], listed: int, excerpt: RowExcerpt) -> str:
    return render_page(
        "values.html",
        result,
        excerpt=excerpt,
        headline=summarize_values(result),
        method_description=METHOD_DESCRIPTIONS[result.method],
        listed_count=listed,
        plots=[_plot_value_histogram(values), _plot_group_values(result)],
    )


def _plot_projection(result: DiagnosisResult, projection: NDArray[Any]) -> Plot:
    plot = Plot("The rows", "Projected on the first two principal components, which may hide what sets a row apart.")
    series = {
        "Rows": (range(0, len(projection), math.ceil(len(projection) / MAX_SCATTER_POINTS)), "#c5ccd6", "."),
        "Suspect label": ([error.position for error in result.suspects], BEFORE_COLOR, "x"),
        "Outlier": (result.outlier_rows, OTHER_COLOR, "^"),
    }
    with draw_plot(plot, 3.4) as axes:
        for name, (rows, color, marker) in series.items():
            axes.plot(*projection[list(rows)[:MAX_SCATTER_POINTS]].T, marker, color=color, markersize=4, label=name)
        axes.set(xticks=[], yticks=[])
    return plot


def _plot_class_counts(result: DiagnosisResult) -> Plot:
    suspects = Counter(error.label for error in result.suspects)
    names = sorted(result.classes, key=lambda name: -suspects[name])[:MAX_LABELED_ROWS]
    plot = Plot("Classes", "Those with the most suspect labels come first.")
    with draw_plot(plot, 1.1 + 0.22 * len(names)) as axes:
        axes.barh(range(len(names)), [result.classes[name] for name in names], color="#c5ccd6", label="Rows")
        axes.barh(range(len(names)), [suspects[name] for name in names], color=BEFORE_COLOR, label="Suspect labels")
        label_rows(axes, list(map(_truncate_label, names)))
    return plot


def render_diagnosis(result: DiagnosisResult, projection: NDArray[Any], excerpt: RowExcerpt, errors: RowExcerpt) -> str:
    return render_page(
        "diagnosis.html",
        result,
        excerpt=excerpt,
        error_excerpt=errors,
        headline=summarize_issues(result),
        issues=list_issues(result),
        recommendations=ISSUE_RECOMMENDATIONS,
        reason_counts=count_error_reasons(result),
        reason_labels=REASON_LABELS,
        plots=[_plot_projection(result, projection), _plot_class_counts(result)],
    )


def _plot_fix_gains(result: ImprovementResult) -> Plot | None:
    if not (steps := [step for step in list_final_trials(result) if step.gain.n][:MAX_LABELED_ROWS]):
        return None
    plot = Plot("Gain of each fix", "With 95% confidence intervals, on top of the fixes that were kept before it.")
    with draw_plot(plot, 1.1 + 0.24 * len(steps)) as axes:
        for kept, color, label in ((True, AFTER_COLOR, "Kept"), (False, CONTROL_COLOR, "Not kept")):
            gains = {y: step.gain for y, step in enumerate(steps) if step.kept == kept}
            rows: Any = [(y, gain.value, gain.low, gain.high) for y, gain in gains.items()]
            draw_intervals(axes, rows, color, label)
        axes.axvline(0, color=CONTROL_COLOR, linewidth=1)
        axes.locator_params(axis="x", nbins=4)
        axes.xaxis.set_major_formatter(lambda gain, _: format_number(gain, get_score_formats(result)[1]))
        label_rows(axes, [_truncate_label(step.name) for step in steps])
    return plot


def _plot_learning_curves(result: ImprovementResult) -> list[Plot]:
    plots = []
    for curve in (curve for curve in result.curves if curve.gain.n):
        gain = format_estimate(curve.gain, get_score_formats(result)[1])
        plots.append(Plot(curve.name, f"More data: {curve.more_data}. The last doubling of its rows gained {gain}."))
        with draw_plot(plots[-1], 2.4) as axes:
            rows = curve.rows * np.array(curve.shares)
            value, low, high = np.array([(score.value, score.low, score.high) for score in curve.accuracies]).T
            axes.fill_between(rows, low, high, color=AFTER_COLOR, alpha=0.15, linewidth=0)
            axes.plot(rows, value, "o-", color=AFTER_COLOR, label="Score on the slice")
            axes.yaxis.set_major_formatter(lambda score, _: format_number(score, get_score_formats(result)[0]))
            axes.set_xlabel("Training rows of the slice")
    return plots


def render_improvement(result: ImprovementResult) -> str:
    return render_page(
        "improvement.html",
        result,
        headline=summarize_accepted_fixes(result),
        validation_summary=summarize_score_change(result, "validation"),
        test_summary=result.test and summarize_score_change(result, "test"),
        gain_format=get_score_formats(result)[1],
        gain_plot=_plot_fix_gains(result),
        curve_plots=_plot_learning_curves(result),
    )
