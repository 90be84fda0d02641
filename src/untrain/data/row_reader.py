"""Find the role of each column of a language model's rows, from its name or from the user's mapping.

Version 1 of the reader knew only `FIELD_COLUMN_NAMES` and `TRAINING_TEXT_NAMES`. Stored receipts have digests of what
it read, so version 2 adds other names only where those give no question with its answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from untrain.data.column_mapping import (
    CONTENT_ROLES,
    IGNORE_ROLE,
    MAPPING_HINT,
    MULTI_COLUMN_ROLES,
    OTHER_TEXT_ROLES,
    ColumnMapping,
    RecordedMapping,
    normalize_mapping,
)
from untrain.data.messages import REASONING_FIELDS, has_content, is_conversation, is_message, read_messages
from untrain.errors import InputError, format_values
from untrain.tables.names import format_cell, match_column_name
from untrain.tables.nested import PATH_SEPARATOR, get_nested_value
from untrain.tables.readers import Row, list_column_names, parse_list_cell, parse_nested_list_cell, parse_object_cell

READER_VERSION = 2
MIN_PROMPT_LENGTH = 8  # characters that both texts of a preference pair must begin with
PRIMARY_ROLES = ("training data", "forget set", "probes")
FIELD_COLUMN_NAMES = {
    "question": ("question", "prompt"),
    "answer": ("answer", "completion", "response"),
    "messages": ("messages",),
    "text": ("text",),
    "paraphrased_question": ("paraphrasedquestion",),
    "paraphrased_answer": ("paraphrasedanswer",),
    "wrong_answers": ("perturbedanswer", "perturbedanswers"),
    "alternative": ("alternative", "alternate"),
    "tools": ("tools",),
    "history": ("history",),
    "subject": ("subject",),
}
FALLBACK_COLUMN_NAMES = {
    "question": ("prompt", "instruction", "query", "input"),
    "answer": ("completion", "response", "output"),
    "messages": ("conversations", "conversation", "dialogue", "dialog", "chat"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
# Further columns that fine-tuning commonly puts into the training text.
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
LEADING_CONTEXT_NAMES = ("instruction", "context", "passage", "text")
TRAILING_CONTEXT_NAMES = ("input",)
ANSWER_NAMES = (*FIELD_COLUMN_NAMES["answer"], "output")
CONTEXT_NAMES = (*SYSTEM_NAMES, *LEADING_CONTEXT_NAMES, *TRAILING_CONTEXT_NAMES)
TRAINING_TEXT_NAMES = (*CONTEXT_NAMES, *FIELD_COLUMN_NAMES["question"], *ANSWER_NAMES, *REASONING_FIELDS)
# For a mapped role, the fields that would take precedence over it, and so are not matched by name.
OVERRIDDEN_FIELDS = {
    "question": ("messages",),
    "chosen": ("messages", "answer"),
    "text": ("messages", "question", "answer", "chosen"),
}


def has_value(value: Any) -> bool:
    if isinstance(value, str):  # most cells, for which the tests below are slow
        return bool(value.strip())
    return len(value) > 0 if pd.api.types.is_list_like(value) else bool(format_cell(value).strip())


def _is_text(value: Any) -> bool:
    """Return whether a cell has text. A boolean under a name such as `thinking` is a flag."""
    return has_value(value) and not isinstance(value, bool | np.bool_)


def get_cell(row: Row, column: str) -> Any:
    """`column` is a column's name, or the dotted path of a nested field."""
    return row.get(column) if column in row or PATH_SEPARATOR not in column else get_nested_value(row, column)


def ends_with_question(messages: Any, location: str) -> bool:
    turns = read_messages(parse_list_cell(messages), location)
    return [turn["role"] for turn in turns if has_content(turn)][-1:] == ["user"]


def _parse_serialized_messages(cell: Any) -> Any:
    """Parse a message or a list of messages that a CSV cell holds. Any other text is returned unchanged."""
    value = parse_object_cell(parse_list_cell(cell))
    return value if is_message(value) or is_conversation(value) else cell


def _resolve_column(rows: Sequence[Row], column_names: list[str], name: str) -> str | None:
    if column := match_column_name(column_names, name):
        return column
    return name if PATH_SEPARATOR in name and any(get_nested_value(row, name) is not None for row in rows) else None


def _select_standard_columns(standard: dict[str, str]) -> dict[str, str]:
    """Return the columns that version 1 takes a row's content from."""
    groups = (("messages",), ("question", "answer"), ("text",))
    selections = ({field: standard[field] for field in group if field in standard} for group in groups)
    return next(filter(None, selections), {})


def _select_content_columns(
    row: Row, standard: dict[str, str], available: dict[str, str], location: str
) -> dict[str, str]:
    """Return the columns to take the row's content from. `available` adds the fallback columns to `standard`."""
    answer_field = "chosen" if "chosen" in available and "answer" not in standard else "answer"
    answer = {answer_field: available[answer_field]} if answer_field in available else {}
    if "messages" in standard or ("messages" in available and not ("question" in available and answer)):
        if answer and ends_with_question(get_cell(row, available["messages"]), location):
            return {"question": available["messages"], **answer}
        return {"messages": available["messages"]}
    if "question" in standard or ("question" in available and (answer or "text" not in standard)):
        return {"question": available["question"], **answer}
    if "chosen" in answer:  # without a prompt, the pair is two conversations, or two texts that begin with it
        chosen, rejected = (get_cell(row, available.get(field, "")) for field in ("chosen", "rejected"))
        if is_conversation(chosen):
            return answer
        if "text" not in standard:
            prefixes = {format_cell(text)[:MIN_PROMPT_LENGTH] for text in (chosen, rejected)}
            return {"text" if len(prefixes) == 1 else "answer": answer["chosen"]}
    return _select_standard_columns(standard)


@dataclass(frozen=True)
class RowCells:
    """The non-empty cells of a row.

    Attributes:
        values, columns: The cell of each field, and its column.
        other_values: The other cells that are training text, by the standard name of their column.
        is_extended: Whether version 1 of the reader would take the turns from other columns.
        is_instruction: Whether the question is an `instruction`, as in Alpaca and Dolly.
    """

    values: dict[str, Any]
    columns: dict[str, str]
    other_values: dict[str, list[Any]]
    is_extended: bool
    is_instruction: bool


@dataclass(frozen=True)
class RowReader:
    """The columns of one table.

    Attributes:
        mapping: The user's mapping, with only the columns that the table has.
        field_columns: For each field, its mapped column, or else the one that has a standard name.
        fallback_columns: For each field, the columns that replace an empty one.
        other_columns: By standard name, the columns of further training text.
    """

    mapping: dict[str, list[str]]
    field_columns: dict[str, str]
    fallback_columns: dict[str, list[str]]
    other_columns: dict[str, list[str]]
    version: int

    @classmethod
    def from_rows(
        cls, rows: Sequence[Row], mapping: ColumnMapping | None, *, role: str | None, version: int = READER_VERSION
    ) -> Self:
        """`role` names the rows in messages. Only those of `PRIMARY_ROLES` must have every mapped column."""
        is_strict = role in PRIMARY_ROLES and not isinstance(mapping, RecordedMapping)
        column_names, resolved = list_column_names(rows), dict[str, list[str]]()
        for column_role, names in normalize_mapping(mapping).items():
            for name in names:
                if column := _resolve_column(rows, column_names, name):
                    resolved.setdefault(column_role, []).append(column)
                elif is_strict and column_role != IGNORE_ROLE:
                    raise InputError(
                        f"There is no column {name!r} for the role {column_role!r} in the {role}. The columns are "
                        f"{format_values(column_names, 20)}. Correct the mapping: {MAPPING_HINT}."
                    )
        mapped = [column for columns in resolved.values() for column in columns]
        roots = [column.partition(PATH_SEPARATOR)[0] for column in mapped if column not in column_names]
        taken = {*mapped, *(match_column_name(column_names, root) for root in roots)}
        free_names = [name for name in column_names if name not in taken]
        overridden = {*resolved, *(field for name in resolved for field in OVERRIDDEN_FIELDS.get(name, ()))}

        def match_columns(names: Sequence[str]) -> list[str]:
            return list(filter(None, (match_column_name(free_names, name) for name in names)))

        field_columns = {
            field: columns[0]
            for field, names in FIELD_COLUMN_NAMES.items()
            if field not in overridden and (columns := match_columns(names))
        }
        fallback_columns = {
            field: columns
            for field, names in FALLBACK_COLUMN_NAMES.items()
            if version > 1 and field not in overridden and (columns := match_columns(names))
        }
        # One name without the other is more likely a flag than a side of a preference pair.
        if not {"chosen", "rejected"} <= {*fallback_columns, *resolved}:
            fallback_columns.pop("chosen", None)
            fallback_columns.pop("rejected", None)
        main_columns = (field_columns.get("question"), field_columns.get("answer"))
        other_columns = {
            name: [column for column in match_columns([name]) if column not in main_columns]
            for name in TRAINING_TEXT_NAMES
        }
        for name in resolved.keys() & {*OTHER_TEXT_ROLES, "text"}:
            other_columns[name] += resolved[name]
        field_columns |= {name: columns[0] for name, columns in resolved.items() if name not in MULTI_COLUMN_ROLES}
        other_columns = {name: columns for name, columns in other_columns.items() if columns}
        return cls(resolved, field_columns, fallback_columns, other_columns, version)

    @property
    def has_content_mapping(self) -> bool:
        return not self.mapping.keys().isdisjoint(CONTENT_ROLES)

    def has_field(self, *fields: str) -> bool:
        return any(field in self.field_columns or field in self.fallback_columns for field in fields)

    def _find_fallback_columns(self, row: Row) -> dict[str, str]:
        """Return the first usable fallback column of each field."""
        return {
            field: column
            for field, columns in self.fallback_columns.items()
            for column in reversed(columns)
            if (is_conversation if field == "messages" else _is_text)(row.get(column))
        }

    def select_cells(self, row: Row, location: str) -> RowCells:
        standard = {field: column for field, column in self.field_columns.items() if has_value(get_cell(row, column))}
        available, content = self._find_fallback_columns(row) | standard, _select_standard_columns(standard)
        if self.version > 1:
            content = _select_content_columns(row, standard, available, location)
        columns = {field: column for field, column in available.items() if field not in CONTENT_ROLES} | content
        values = {field: get_cell(row, column) for field, column in columns.items()}
        is_pair, question_column = "rejected" in values or "chosen" in values, content.get("question")
        for field in values.keys() & {"question", "chosen", "rejected"}:
            if is_pair or columns[field] == available.get("messages"):
                values[field] = _parse_serialized_messages(values[field])
        has_serialized_pairs = False  # version 1 did not parse them
        if self.version > 1 and isinstance(cell := parse_list_cell(values.get("history")), str):
            values["history"] = parse_nested_list_cell(cell)
            has_serialized_pairs = not isinstance(values["history"], str)
        used_columns = (question_column, content.get("answer"))
        other_cells = {
            name: [cell for column in names if column not in used_columns and _is_text(cell := get_cell(row, column))]
            for name, names in self.other_columns.items()
        }
        return RowCells(
            values,
            columns,
            {name: cells for name, cells in other_cells.items() if cells},
            is_extended=self.has_content_mapping
            or has_serialized_pairs
            or content != _select_standard_columns(standard),
            is_instruction=question_column is not None and question_column.strip().lower() == "instruction",
        )
