"""The style of all plots, and their conversion to embedded SVG images."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BEFORE_COLOR = "#c2610c"
AFTER_COLOR = "#1d5fa8"
OTHER_COLOR = "#7a4fa3"
CONTROL_COLOR = "#667085"
BAND_COLOR = "#e3efe6"
FIGURE_WIDTH = 4.3  # inches: readable on a phone, and two fit side by side on a desktop

_STYLE: Any = {
    "font.size": 9.5,
    "text.color": "#1f2937",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b3",
    "xtick.color": "#475467",
    "ytick.color": "#475467",
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser renders the text, so any writing system works
    "svg.hashsalt": "untrain",
}


@dataclass
class Plot:
    title: str
    caption: str
    source: str = ""  # a data URI: as an image, an SVG runs no script and shares no ids with the page


@contextmanager
def draw_plot(plot: Plot, height: float) -> Iterator["Axes"]:
    """Yield axes to draw on, then store the figure in `plot.source`."""
    # Importing matplotlib takes longer than most table commands, so only drawing a plot does it.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((FIGURE_WIDTH, height), layout="constrained")
        axes = figure.subplots()
        yield axes
        entry_count = len(axes.get_legend_handles_labels()[1])
        figure.legend(
            loc="outside upper center",
            ncols=2 if entry_count > 3 else 3,
            columnspacing=1.0,
            handletextpad=0.4,
            handlelength=1.4,
        )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    plot.source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def label_rows(axes: "Axes", names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def draw_intervals(axes: "Axes", rows: Sequence[tuple[float, ...]], color: str, label: str, marker: str = "o") -> None:
    """Draw a marker and a horizontal line for each (y, value, low, high) in `rows`."""
    if rows:
        y, value, low, high = zip(*rows, strict=True)
        axes.hlines(y, low, high, color=color, linewidth=1.5)
        axes.plot(value, y, marker, color=color, markersize=5.5, label=label)
