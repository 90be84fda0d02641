"""Converts a result's tables to data frames, and to HTML for notebooks."""

from collections.abc import Iterator
from dataclasses import astuple, fields, is_dataclass
from enum import Enum
from html import escape
from typing import Any, get_type_hints

import pandas as pd

from untrain.results import UNDEFINED, DisplayTable, Estimate

MAX_DISPLAY_ROWS = 20


def _flatten_value(name: str, value: Any, *, readable: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Estimate) and readable:
        is_range = value.low is not None and value.high is not None and value.low != value.high
        interval = f" ({value.low:.3f} to {value.high:.3f})" if is_range else ""
        yield name, None if value.value is None else f"{value.value:.3f}{interval}"
    elif isinstance(value, Estimate):
        yield from zip((name, f"{name}_low", f"{name}_high", f"{name}_n"), astuple(value), strict=True)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _flatten_value(f"{name}_{field.name}".lstrip("_"), getattr(value, field.name), readable=readable)
    elif isinstance(value, tuple):
        yield from ((f"{name}_{index}".lstrip("_"), item) for index, item in enumerate(value))
    else:
        yield name or "value", value.value if isinstance(value, Enum) else value


def table_to_frame(table: Any, *, readable: bool = False) -> pd.DataFrame:
    """Return one row per item of a list or dict. The keys of a dict become the index."""
    rows = table.values() if isinstance(table, dict) else table or ()
    index = pd.Index(list(table), name="name") if isinstance(table, dict) else None
    return pd.DataFrame([dict(_flatten_value("", row, readable=readable)) for row in rows], index).infer_objects()


def create_empty_frame(row_type: type) -> pd.DataFrame:
    """Return an empty frame with the columns of the dataclass `row_type`, whose fields are scalars or estimates."""
    values = {name: UNDEFINED if hint is Estimate else None for name, hint in get_type_hints(row_type).items()}
    cells = (cell for name, value in values.items() for cell in _flatten_value(name, value, readable=False))
    return pd.DataFrame(columns=[column for column, _ in cells])


def _render_headline(result: object) -> str:
    """Render the result's repr if it has the form <function: summary>, and otherwise its scalar fields."""
    if (summary := repr(result)).startswith("<"):
        function_name, _, text = summary[1:-1].partition(": ")
        return f"<b>{escape(function_name)}</b>: {escape(text)}"
    sections = filter(None, (getattr(result, "audit", None), getattr(result, "damage", None), result))
    items = (item for section in sections for item in vars(section).items())
    scalars = {key: value for key, value in items if isinstance(value, Estimate | str | int | float)}
    cells = (cell for key, value in scalars.items() for cell in _flatten_value(key, value, readable=True))
    cells = (cell for cell in cells if not cell[0].startswith("model_"))
    return " · ".join(f"<b>{escape(key)}</b> {escape(str(value))}" for key, value in cells)


def _render_table(table: DisplayTable) -> str:
    rows = table.rows or []
    head = dict(list(rows.items())[:MAX_DISPLAY_ROWS]) if isinstance(rows, dict) else rows[:MAX_DISPLAY_ROWS]
    frame = table_to_frame(head, readable=True).dropna(axis=1, how="all")
    frame = frame[[name for name in table.columns or frame.columns if name in frame]].astype(object).fillna("–")
    if not len(frame):
        return ""
    html = f"<p><b>{table.part.capitalize()}</b>, worst first</p>" if table.part else ""
    html += frame.to_html(index=isinstance(rows, dict), index_names=False, border=0, float_format="{:.3g}".format)
    if len(rows) > MAX_DISPLAY_ROWS:
        call = f'to_frame("{table.part}")' if table.part else "to_frame()"
        html += f"<p>The first {MAX_DISPLAY_ROWS} of {len(rows):,} rows. <code>{call}</code> has all.</p>"
    return html


def render_notebook_html(result: object, tables: list[DisplayTable]) -> str:
    """Render escaped HTML. MathJax is disabled, since it would typeset user text between two dollar signs."""
    parts = [f"<p>{_render_headline(result)}</p>", *map(_render_table, tables)]
    parts += [f"<p><b>Note</b>: {escape(note)}</p>" for note in getattr(result, "notes", ())]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
