"""Parse the values of Arrow's JSON type, in which `datasets` stores fields whose structure varies between rows."""

from typing import Any

import pyarrow as pa

from untrain.tables.text_files import parse_json


def _has_json_type(data_type: pa.DataType) -> bool:
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return isinstance(data_type, pa.JsonType) or any(map(_has_json_type, children))


def _decode_json_values(value: Any, data_type: pa.DataType) -> Any:
    if value is None or not _has_json_type(data_type):
        return value
    if isinstance(data_type, pa.JsonType):
        return parse_json(value, "A cell")
    if isinstance(value, dict):
        return {field.name: _decode_json_values(value[field.name], field.type) for field in data_type}
    return [_decode_json_values(item, data_type.value_type) for item in value]


def decode_json_columns(table: pa.Table) -> dict[str, list[Any]]:
    """Return, by name, the parsed cells of each column that has the JSON type at any depth."""
    return {
        field.name: [_decode_json_values(value, field.type) for value in table[field.name].to_pylist()]
        for field in table.schema
        if _has_json_type(field.type)
    }
