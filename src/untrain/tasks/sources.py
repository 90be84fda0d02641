"""Where a request read its inputs, as `Recipe.sources` stores it for `verify --reproduce` and for later requests."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from untrain.data.schema import ColumnKey, Schema
from untrain.results.provenance import SAVED_CONFIG_SOURCE
from untrain.tables.directories import is_existing_source
from untrain.tasks.base import Request, RequestInputs, Task
from untrain.tasks.options import Options

FUNCTION_MARKER = ".py:"


@dataclass(frozen=True)
class CommandOptions(Options):
    """The options of a command line. `sources` names the files and functions that it has already loaded."""

    sources: Mapping[str, str] = field(default_factory=dict)


def is_function_source(source: str) -> bool:
    return FUNCTION_MARKER in source


def format_source(source: str | os.PathLike[str]) -> str:
    """Make the path of a file, a directory or file.py:function absolute. A Hugging Face name is left unchanged."""
    text = os.fspath(source)
    file, _, function = text.rpartition(":") if is_function_source(text) else (text, "", "")
    path = Path(file).expanduser()
    location = os.fsencode(path.absolute() if is_existing_source(path) else file).decode(errors="replace")
    return f"{location}:{function}" if function else location


def describe_columns(schema: Schema) -> dict[str, str]:
    """Return the columns that `schema` names, in JSON, which distinguishes an index from a name."""
    inputs = [schema.inputs] if isinstance(schema.inputs, ColumnKey) else schema.inputs
    columns = {"id": schema.id, "label": schema.label, "inputs": None if inputs is None else list(inputs)}
    named = {role: value for role, value in columns.items() if value is not None}
    return {"columns": json.dumps(named, default=int)} if named else {}


def fill_columns(schema: Schema, sources: Mapping[str, str]) -> dict[str, Any]:
    """Return the recorded columns for those fields of `schema` that are None."""
    try:
        columns = dict(json.loads(sources.get("columns", "{}")))
    except (ValueError, TypeError):
        return {}
    return {role: columns.get(role) for role in ("id", "label", "inputs") if getattr(schema, role) is None}


def _get_base_name(base: Any) -> str | os.PathLike[str] | None:
    """A classifier that was loaded from a backbone's name has a random head, which that name does not give again."""
    if isinstance(base, str | os.PathLike):
        return base
    return None if "Classification" in type(base).__name__ else getattr(base, "name_or_path", None)


def collect_sources(inputs: RequestInputs, request: Request, task: Task[Any]) -> dict[str, str]:
    """An argument that was passed as an object has no source, except for a Hugging Face `base`, which has a name."""
    sources, options = describe_columns(inputs.settings.schema), inputs.settings.options
    if inputs.tokenizer is not None:
        sources["model"] = SAVED_CONFIG_SOURCE
    if isinstance(inputs.train, str | os.PathLike):
        sources["train"] = format_source(inputs.train)
    if base := request.base_name or _get_base_name(inputs.base):
        sources["base"] = format_source(base)
    sources |= options.sources if isinstance(options, CommandOptions) else {}
    return sources | ({"model": SAVED_CONFIG_SOURCE} if task.is_architecture_saved(request) else {})
