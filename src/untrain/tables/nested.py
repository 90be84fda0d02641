"""Fields of nested objects, named by a dotted path such as `metadata.person`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from untrain.errors import InputError
from untrain.tables.names import match_column_name
from untrain.tables.readers import parse_object_cell

PATH_SEPARATOR = "."
MAX_INSPECTED_CELLS = 100  # for the field names in an error message


def _get_field(value: Any, name: str, path: str) -> Any:
    value = parse_object_cell(value)
    if isinstance(value, Mapping):
        return value[name] if name in value else value.get(match_column_name(value, name))
    if pd.api.types.is_list_like(value) and len(value) > 0:
        raise InputError(f"The path {path!r} passes through a list, so it has no single value. Flatten the list.")
    if isinstance(value, str) and value.lstrip().startswith("{"):
        raise InputError(f"The path {path!r} passes through {json.dumps(value):.60}, which is not valid JSON. Fix it.")
    return None


def get_nested_value(row: Mapping[str, Any], path: str) -> Any:
    """Return the value at `path`, or None if a field is absent. An object may be serialized, as in a CSV cell."""
    value: Any = row
    for name in path.split(PATH_SEPARATOR):
        value = _get_field(value, name, path)
    return value


def list_field_paths(column_name: str, cells: Iterable[Any]) -> list[str]:
    """Return the paths of the fields of the first objects among `cells`."""
    objects = (parse_object_cell(cell) for cell, _ in zip(cells, range(MAX_INSPECTED_CELLS), strict=False))
    names = dict.fromkeys(name for cell in objects if isinstance(cell, Mapping) for name in cell)
    return [f"{column_name}{PATH_SEPARATOR}{name}" for name in names]
