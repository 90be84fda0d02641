"""Generate docs/parameters.md from the signatures and docstrings of the public API: `make reference`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import untrain
import untrain.methods

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "parameters.md"
INTRODUCTION = """# Parameter reference

`make reference` generates this page from the docstrings.
The [Python overview](reference.md) groups the names by job."""
SECTION_HEADER = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):$", re.MULTILINE)
SECTION_ENTRY = re.compile(r"^    ([\w*, ]+): (.*(?:\n     .*)*)", re.MULTILINE)


def iterate_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield the qualified name and value of each public class and function."""
    for module in (untrain, untrain.methods):
        for name in sorted(dir(module), key=str.casefold):
            value = getattr(module, name)
            if callable(value) and not name.startswith("_"):
                yield f"{module.__name__}.{name}", value


def parse_docstring(value: Any) -> tuple[str, dict[str, str]]:
    """Return the summary of a Google-style docstring, and the text of each section by its header."""
    summary, *sections = SECTION_HEADER.split(inspect.getdoc(value) or "")
    return summary.strip(), dict(zip(sections[::2], sections[1::2], strict=True))


def parse_entries(section: str) -> dict[str, str]:
    return {
        name.lstrip("*"): " ".join(description.split())
        for names, description in SECTION_ENTRY.findall(section)
        for name in names.split(", ")
    }


def get_parameter_descriptions(value: Any) -> dict[str, str]:
    """Return the documented parameters and attributes of `value`, including those that a class inherits."""
    owners = [*reversed(value.__mro__), value.__init__] if inspect.isclass(value) else [value]
    descriptions: dict[str, str] = {}
    for owner in owners:
        sections = parse_docstring(owner)[1]
        descriptions |= parse_entries(sections.get("Args", "")) | parse_entries(sections.get("Attributes", ""))
    return descriptions


def get_parameter_defaults(value: Any) -> dict[str, str]:
    """Return the formatted default of each parameter that a caller can pass."""
    if inspect.isclass(value) and (issubclass(value, Enum | Exception) or getattr(value, "_is_protocol", False)):
        return {}
    factories = {}
    if dataclasses.is_dataclass(value):
        factories = {field.name: field.default_factory for field in dataclasses.fields(value)}
    defaults = {}
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            defaults[name] = ""
        elif callable(factory := factories.get(name)):
            defaults[name] = f"`{factory.__name__}()`"
        else:
            defaults[name] = "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
    return defaults


def render_object(heading: str, value: Any) -> Iterator[str]:
    summary, sections = parse_docstring(value)
    yield from (heading, summary)
    defaults, descriptions = get_parameter_defaults(value), get_parameter_descriptions(value)
    rows = [
        (f"`{name}`", defaults.get(name, ""), descriptions.get(name, "").replace("|", r"\|"))
        for name in defaults | descriptions
        if name != "self" and not name.startswith("_")
    ]
    if rows:
        yield "\n".join(
            ["| Name | Default | Description |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)]
        )
    for header in ("Returns", "Yields", "Raises"):
        if header in sections:
            yield f"**{header}:** {' '.join(sections[header].split())}"


def render_reference() -> str:
    paragraphs = [INTRODUCTION]
    for name, value in iterate_public_objects():
        paragraphs += render_object(f"## `{name}`", value)
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            # A method with sections is public API. Internal ones have a summary line at most.
            if inspect.isfunction(member) and not member_name.startswith("_") and parse_docstring(member)[1]:
                paragraphs += render_object(f"### `{value.__name__}.{member_name}`", member)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
