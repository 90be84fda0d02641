"""The user's mapping from roles, such as `question`, to the columns of a language model's rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from untrain.errors import InputError, format_values

ColumnMapping = Mapping[str, str | Sequence[str]]

IGNORE_ROLE = "ignore"
CONTENT_ROLES = ("question", "answer", "messages", "text", "chosen")  # they determine a row's fingerprint
OTHER_TEXT_ROLES = ("system", "context", "input", "reasoning")
MULTI_COLUMN_ROLES = (*OTHER_TEXT_ROLES, IGNORE_ROLE)
ROLES = (*CONTENT_ROLES, "rejected", "tools", "history", "subject", "keywords", *MULTI_COLUMN_ROLES)
ROLE_ALIASES = {"prompt": "question"}
# In a receipt's `method.details`: the mapping, if there is one, and the version of the reader, if it is not 1.
COLUMNS_DETAIL, READER_DETAIL = "columns", "row_reader"
MAPPING_HINT = "--column-map ROLE=COLUMN, or untrain.Schema(columns={ROLE: COLUMN})"


class RecordedMapping(dict[str, list[str]]):
    """The mapping of an earlier request. It applies only to those of its columns that the rows have."""

    @classmethod
    def from_detail(cls, value: Any) -> Self:
        return cls(normalize_mapping(value))


def normalize_mapping(mapping: ColumnMapping | None) -> dict[str, list[str]]:
    """Return the columns of each role, or raise InputError for an unknown role or a conflict."""
    if isinstance(mapping, RecordedMapping):
        return mapping
    if not isinstance(mapping, Mapping | None):
        raise InputError(
            f"columns={mapping!r} is not a mapping. Give a dict such as {{'question': 'q', 'answer': 'a'}}."
        )
    normalized: dict[str, list[str]] = {}
    for name, value in (mapping or {}).items():
        role, columns = ROLE_ALIASES.get(name, name), [value] if isinstance(value, str) else value
        if role not in ROLES:
            raise InputError(
                f"Unknown column role {name!r}. The role comes first, and is one of {format_values(ROLES, 20)}."
            )
        if not (isinstance(columns, Sequence) and columns and all(isinstance(item, str) and item for item in columns)):
            raise InputError(f"The role {name!r} is mapped to {value!r}. Give the name of a column.")
        normalized[role] = list(dict.fromkeys([*normalized.get(role, ()), *columns]))
        if len(normalized[role]) > 1 and role not in MULTI_COLUMN_ROLES:
            raise InputError(
                f"The role {role!r} has the columns {format_values(normalized[role])}, and takes one. Further parts of "
                "the prompt have the role `context` (before the question) or `input` (after it)."
            )
    all_columns = [column for columns in normalized.values() for column in columns]
    if repeated := sorted({column for column in all_columns if all_columns.count(column) > 1}):
        raise InputError(f"The column {format_values(repeated)} is mapped to several roles. Give each column one role.")
    return normalized


def parse_mapping_options(options: Iterable[str]) -> dict[str, list[str]]:
    """Parse the values of --column-map."""
    mapping: dict[str, Any] = {}
    for option in options:
        role, separator, column = option.partition("=")
        if not separator:
            raise InputError(f"--column-map {option!r} has no column. Write it as ROLE=COLUMN, such as question=q.")
        mapping.setdefault(role.strip().lower(), []).append(column.strip())
    return normalize_mapping(mapping)
