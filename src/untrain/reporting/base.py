"""Number formats and HTML rendering that all reports share. A page is one file, with no script or remote resource."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from untrain.results import Estimate, get_timestamp

_NUMBER_FORMATS = {
    "number": "{:.2f}",
    "fine": "{:.3f}",
    "signal": "{:.1f}",
    "squared_error": "{:z,.4g}",
    "gap": "{:+.2f}",
    "percent": "{:.1%}",
    "fraction": "{:z,.0%}",
    "points": "{:+z.1%}",
}


def format_number(value: float | None, kind: str = "number") -> str:
    if value is None:
        return "–"
    text = _NUMBER_FORMATS[kind].format(value).replace("-", "−")
    return text.removesuffix("%") if kind == "points" else text


def format_interval(estimate: Estimate, kind: str = "number") -> str:
    if estimate.value is None or estimate.low == estimate.high:
        return ""
    return f"{format_number(estimate.low, kind)} to {format_number(estimate.high, kind)}"


def format_estimate(estimate: Estimate, kind: str = "percent") -> str:
    interval = format_interval(estimate, kind)
    return format_number(estimate.value, kind) + (f" ({interval})" if interval else "")


def format_compact(estimate: Estimate, kind: str = "percent") -> str:
    """Like `format_estimate`, but short enough for a table in 80 columns."""
    return format_estimate(estimate, kind).replace("% to ", "–").replace("%)", ")")


def _render_table_rows(rows: list[list[str]]) -> Markup:
    # A Jinja loop takes seconds over the cells of a large confusion matrix.
    return Markup("".join(f"<tr><td>{'<td>'.join(map(escape, row))}" for row in rows))


_environment = Environment(
    loader=PackageLoader("untrain.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    "format_number": format_number,
    "format_interval": format_interval,
    "format_estimate": format_estimate,
    "format_integer": "{:,}".format,
    "encode_base64": lambda content: base64.b64encode(content).decode(),
    "render_table_rows": _render_table_rows,
}


def render_page(template_name: str, result: object, /, **context: Any) -> str:
    """Render a template, whose variables are `result`, `created` and the names in `context`."""
    created = getattr(result, "created", None) or get_timestamp()
    return _environment.get_template(template_name).render(result=result, created=created, **context)
