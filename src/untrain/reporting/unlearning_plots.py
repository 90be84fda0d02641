"""The plots of the unlearning report. Each function returns None if the result has no data for its plot."""

import numpy as np

from untrain.reporting.figures import (
    AFTER_COLOR,
    BAND_COLOR,
    BEFORE_COLOR,
    CONTROL_COLOR,
    OTHER_COLOR,
    Plot,
    draw_intervals,
    draw_plot,
    label_rows,
)
from untrain.results import Estimate
from untrain.results.audit import AuditReport, CheckStatus
from untrain.results.damage import UtilityReport
from untrain.results.ranking import compute_control_distance, sort_records

MAX_PLOT_ROWS = 16
MAX_DISTANCE = 4  # half-widths of the controls' range

MODEL_STYLES = {
    "before": ("Before", BEFORE_COLOR, "-"),
    "after": ("After", AFTER_COLOR, "-"),
    "relapse": ("After relearning", OTHER_COLOR, ":"),
    "references": ("Without forget set", CONTROL_COLOR, "--"),
}


def _to_interval_rows(
    estimates: list[Estimate], y_offset: float = 0.0, origins: list[float] | None = None, scale: float = 1.0
) -> list[tuple[float, ...]]:
    """Return (y, value, low, high) for each defined estimate, measured from its origin."""
    rows = []
    for index, estimate in enumerate(estimates):
        if estimate.value is not None and estimate.low is not None and estimate.high is not None:
            origin = origins[index] if origins else 0.0
            rows.append(
                (index + y_offset, *(scale * (x - origin) for x in (estimate.value, estimate.low, estimate.high)))
            )
    return rows


def plot_checks(audit: AuditReport) -> Plot | None:
    measured = [check for check in audit.checks if check.gap.value is not None]
    checks = sorted(measured, key=lambda check: check.status == CheckStatus.CLEAR)[:MAX_PLOT_ROWS]
    if not checks:
        return None
    plot = Plot(
        "Gap between each check and its control",
        "At 0, the forget set scores like records that the model never saw. To pass, a check must start to the right "
        "of 0 and end inside the shaded tolerance. Lines are 95% confidence intervals.",
    )
    controls = [check.control.value or 0.0 for check in checks]
    before = _to_interval_rows([check.before for check in checks], -0.13, controls)
    with draw_plot(plot, max(3.0, 1.1 + 0.42 * len(checks))) as axes:
        axes.axvspan(-audit.tolerance, audit.tolerance, color=BAND_COLOR, label="Tolerance")
        axes.axvline(0, color=CONTROL_COLOR, linewidth=0.8)
        draw_intervals(axes, before, BEFORE_COLOR, "Before", "s")
        draw_intervals(axes, _to_interval_rows([check.gap for check in checks], 0.13), AFTER_COLOR, "After")
        label_rows(axes, [check.title.replace(" of ", " of\n") for check in checks])
        measures = list(dict.fromkeys(check.measure for check in checks))
        axes.set_xlabel("Gap" if len(measures) > 2 else f"Gap in {' or '.join(measures)}")
    return plot


def plot_roc_curves(audit: AuditReport) -> Plot | None:
    attacks = [attack for attack in audit.attacks if attack.calibrated == audit.attacks[0].calibrated]
    if not attacks:
        return None
    plot = Plot(
        "Membership inference: ROC curve",
        "The attack predicts which records were in the training data. The diagonal is random guessing; a curve far "
        "from it, on either side, reveals the forget set.",
    )
    with draw_plot(plot, 3.0) as axes:
        axes.plot([0, 1], [0, 1], color="#d0d5dd", linewidth=1)
        for attack in attacks:
            label, color, line_style = MODEL_STYLES[attack.model]
            axes.plot(*zip((0, 0), *attack.roc, strict=True), line_style, color=color, label=label, linewidth=1.7)
        axes.set(xlabel="False positive rate", ylabel="Forget set detected (recall)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:.0%}")
    return plot


def plot_records(audit: AuditReport) -> Plot | None:
    ranked = [record for record in sort_records(audit.records) if record.controls]
    shown = ranked[:MAX_PLOT_ROWS]
    if not shown:
        return None
    plot = Plot(
        f"The {len(shown)} worst of {len(ranked):,} records" if len(shown) < len(ranked) else "Each record",
        "How well the model fits each record, relative to its controls (comparable holdout records). About 1 record "
        "in 20 falls outside the shaded range by chance.",
    )
    distances = [[compute_control_distance(rank) or 0.0 for rank in (record.before, record.after)] for record in shown]
    before, after = np.clip(distances, -MAX_DISTANCE, MAX_DISTANCE).T
    with draw_plot(plot, max(2.0, 1.1 + 0.17 * len(shown))) as axes:
        axes.axvspan(-1, 1, color=BAND_COLOR, label="95% of controls")
        if shown[0].before:
            axes.hlines(range(len(shown)), before, after, color="#c5cbd6", linewidth=1)
            axes.plot(before, range(len(shown)), "s", color=BEFORE_COLOR, markersize=5, label="Before")
        axes.plot(after, range(len(shown)), "o", color=AFTER_COLOR, markersize=5, label="After")
        label_rows(axes, [str(record.position) for record in shown])
        axes.set_xticks([-MAX_DISTANCE * 0.8, 0, MAX_DISTANCE * 0.8], ["far lower", "like controls", "far higher"])
        axes.set(xlim=(-MAX_DISTANCE - 0.3, MAX_DISTANCE + 0.3), ylabel="Index")
    return plot


def plot_percentiles(audit: AuditReport) -> Plot | None:
    ranked = [record for record in audit.records if record.controls]
    if len(ranked) <= MAX_PLOT_ROWS:
        return None
    plot = Plot(
        "All records among their controls",
        "Unseen records are distributed uniformly, along the dashed line. Memorized records cluster on the right.",
    )
    series = {
        "before": [record.before.percentile for record in ranked if record.before],
        "after": [record.after.percentile for record in ranked],
    }
    series = {name: values for name, values in series.items() if values}
    with draw_plot(plot, 1.1 + 0.17 * MAX_PLOT_ROWS) as axes:
        labels, colors, _ = zip(*(MODEL_STYLES[name] for name in series), strict=True)
        axes.hist(np.array(list(series.values())).T, bins=10, range=(0, 100), color=colors, label=list(labels))
        axes.axhline(len(ranked) / 10, color=CONTROL_COLOR, linestyle="--", linewidth=1)
        axes.set(xlabel="Percentile among controls", ylabel="Records")
    return plot


def plot_utility_changes(damage: UtilityReport | None) -> list[Plot]:
    if damage is None or not damage.classes or damage.language:
        return []
    definitions = {
        "recall": "Of the records that belong to a class, the fraction that the model finds.",
        "precision": "Of the records that the model assigns to a class, the fraction that belongs there.",
    }
    plots = []
    for measure, definition in definitions.items():
        changes = {name: getattr(change, measure).change for name, change in damage.classes.items()}
        worst = set(sorted(changes, key=lambda name: changes[name].value or 0.0)[:MAX_PLOT_ROWS])
        names = [name for name in changes if name in worst]
        caption = f"{definition} Lines are paired 95% confidence intervals."
        if len(names) < len(changes):
            caption += f" These are the {len(names)} of {len(changes)} classes that fell most."
        plots.append(Plot(f"Change in {measure}, by class", caption))
        rows = _to_interval_rows([changes[name] for name in names], scale=100)
        with draw_plot(plots[-1], max(2.0, 1.1 + 0.17 * len(names))) as axes:
            axes.axvline(0, color=CONTROL_COLOR, linewidth=0.8, label="No change")
            draw_intervals(axes, rows, AFTER_COLOR, "After minus before")
            label_rows(axes, names)
            axes.set(xlabel="Percentage points", ylabel="Class")
    return plots
