"""The report of `compare_methods`, as a Markdown table and as an HTML page."""

from itertools import cycle
from typing import Any

from untrain.reporting.base import format_number, render_page
from untrain.reporting.figures import AFTER_COLOR, BEFORE_COLOR, CONTROL_COLOR, OTHER_COLOR, Plot, draw_plot
from untrain.results.method_comparison import MethodRow, MethodTable
from untrain.results.unlearning import is_over_budget

DAMAGE_PREFIX = "Damaged: "  # starts an entry of `MethodRow.failures` for a run that damaged a class

MARKERS = "osD^vPX<>ph"

# For each field of `MethodRow`: its heading and its number format.
COLUMNS = {
    "u_lira": ("U-LiRA AUC", "number"),
    "auc": ("AUC", "number"),
    "relapse": ("After relearning", "number"),
    "probe": ("Probe", "percent"),
    "accuracy": ("Accuracy", "percent"),
    "passes": ("Passes", "signal"),
    "seconds": ("Seconds", "number"),
}


def select_columns(table: MethodTable) -> dict[str, tuple[str, str]]:
    """Return the columns that have a value in at least one row."""
    return {name: column for name, column in COLUMNS.items() if any(getattr(row, name).n for row in table.rows)}


def get_class_damage(row: MethodRow) -> list[str]:
    """Return one description for each run that damaged a class."""
    return [entry.removeprefix(DAMAGE_PREFIX) for entry in row.failures if entry.startswith(DAMAGE_PREFIX)]


def format_row_name(table: MethodTable, row: MethodRow) -> str:
    is_over = row.name in table.methods and is_over_budget(row.passes.value, table.budget)
    damaged_runs = len(get_class_damage(row))
    run_counts = {"failed": len(row.failures) - damaged_runs, "damaged": damaged_runs}
    suffix = "".join(f" ({outcome} in {count})" for outcome, count in run_counts.items() if count)
    return row.name + (" (over budget)" if is_over else "") + suffix


def select_primary_metric(table: MethodTable) -> tuple[str, float | None]:
    """Return the field that best measures the remaining signal of the forget set, and its value after retraining."""
    if table.u_lira_models:
        return "u_lira", 0.5
    field = "probe" if table["retrain"].probe.n else "auc"
    return field, getattr(table["retrain"], field).value


def summarize_comparison(table: MethodTable) -> str:
    field, ideal = select_primary_metric(table)
    measured = [row for row in table.rows if row.name in table.methods and getattr(row, field).n]
    if ideal is None or not measured:
        return "No attack measured how much of the forget set the methods leave."
    undamaged = [row for row in measured if not get_class_damage(row)]
    if not undamaged:
        return "Every method damaged a class in at least one run, which overall accuracy does not show."
    heading, kind = COLUMNS[field]
    nearest = min(undamaged, key=lambda row: abs(getattr(row, field).value - ideal))
    scope = " of the methods that damaged no class" if len(undamaged) < len(measured) else ""
    accuracy, retrained = (format_number(row.accuracy.value, "percent") for row in (nearest, table["retrain"]))
    return (
        f"By {heading}, {format_row_name(table, nearest)} comes nearest to retraining{scope}: "
        f"{format_number(getattr(nearest, field).value, kind)} against {format_number(ideal, kind)}. Its accuracy is "
        f"{accuracy}, and retraining's {retrained}. Methods whose confidence intervals overlap may not differ."
    )


def list_damaged_rows(table: MethodTable) -> list[str]:
    """Return a line for each row that damaged a class, with the figures of its first such run."""
    return [f"{format_row_name(table, row)}: {damage[0]}" for row in table.rows if (damage := get_class_damage(row))]


def format_markdown(table: MethodTable) -> str:
    columns = select_columns(table)
    lines = [["Method", *(heading for heading, _ in columns.values())], ["---"] * (1 + len(columns))]
    for row in table.rows:
        cells = [format_number(getattr(row, name).value, kind) for name, (_, kind) in columns.items()]
        lines.append([format_row_name(table, row), *cells])
    grid = "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines)
    return "\n\n".join([grid, *list_damaged_rows(table)])


def _plot_tradeoff(table: MethodTable) -> Plot:
    field, ideal = select_primary_metric(table)
    plot = Plot(
        "Forgetting against accuracy and cost",
        "The best methods lie near the intersection of the lines, as a retrained model does. A marker's area grows "
        "with the method's time.",
    )
    max_seconds = max(row.seconds.value or 0.0 for row in table.rows)
    with draw_plot(plot, 3.4 + 0.1 * len(table.rows)) as axes:
        axes.axhline(ideal or 0.0, color=CONTROL_COLOR, linestyle="--", linewidth=1)
        axes.axvline(table["retrain"].accuracy.value or 0.0, color=CONTROL_COLOR, linestyle=":", linewidth=1)
        colors = cycle((BEFORE_COLOR, CONTROL_COLOR, AFTER_COLOR, OTHER_COLOR))
        for row, marker, color in zip(table.rows, cycle(MARKERS), colors):
            if (score := getattr(row, field).value) is not None and row.accuracy.value is not None:
                area = 20 + 160 * (row.seconds.value or 0.0) / max_seconds
                style: Any = {"marker": marker, "facecolors": "none", "edgecolors": color, "linewidths": 1.4}
                label = row.name.lstrip("_") + (" (damaged)" if get_class_damage(row) else "")
                axes.scatter(row.accuracy.value, score, area, label=label, **style)
        axes.set(xlabel="Accuracy", ylabel=COLUMNS[field][0])
        axes.xaxis.set_major_formatter("{x:.1%}")
        axes.locator_params(axis="x", nbins=5)
    return plot


def render_method_comparison(table: MethodTable) -> str:
    return render_page(
        "method_comparison.html",
        table,
        summary=summarize_comparison(table),
        damaged_rows=list_damaged_rows(table),
        columns=select_columns(table),
        plot=_plot_tradeoff(table),
        format_row_name=format_row_name,
    )
