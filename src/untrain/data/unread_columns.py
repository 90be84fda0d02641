"""Reject a column that is mapped or named as training text, and whose text the records do not contain."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from untrain.data.column_mapping import CONTENT_ROLES, MAPPING_HINT
from untrain.data.messages import is_conversation
from untrain.data.row_reader import RowReader, get_cell, has_value
from untrain.data.text_record import TextRecord
from untrain.errors import InputError
from untrain.tables.names import contains_text, estimate_word_counts
from untrain.tables.nested import PATH_SEPARATOR
from untrain.tables.readers import Row, list_column_names, parse_nested_list_cell

SYSTEM_WORDS = {"system", "sys", "persona", "preamble"}
PROMPT_WORDS = SYSTEM_WORDS | {
    *("prompt", "instruction", "question", "query", "input", "prefix", "message", "conversation", "dialog", "dialogue"),
    *("context", "background", "passage", "document", "doc", "article", "paragraph", "story", "scenario"),
    *("choice", "option", "example", "demonstration", "shot", "tool", "function", "history", "chat"),
}
# A name with one of these describes the prompt, as `prompt_id` does, or is another version of it.
METADATA_WORDS = {
    *("id", "name", "title", "type", "kind", "category", "topic", "label", "tag", "language", "source", "url", "path"),
    *("file", "date", "time", "version", "hash", "count", "length", "token", "score", "template", "author"),
    *("original", "paraphrased", "perturbed"),
}
# The cells of these roles are skipped if they have another form, or if other columns have the whole conversation.
SKIPPABLE_PROMPT_ROLES, SKIPPABLE_ANSWER_ROLES = ("history", "tools"), ("answer", "chosen")
STRUCTURE_FIELDS = ("role", "from", "type")
MIN_WORD_COUNT = 3  # a shorter cell is taken for a label
SAMPLE_SIZE = 200


def _split_name(name: str) -> set[str]:
    """Return the words of a column name, in lowercase and without a plural s."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return {*words, *(word.removesuffix("s") for word in words)}


def _iterate_strings(value: Any) -> Iterator[str]:
    value = parse_nested_list_cell(value)
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name not in STRUCTURE_FIELDS]
    if isinstance(value, str):
        yield value
    elif pd.api.types.is_list_like(value):
        for item in value:
            yield from _iterate_strings(item)


def _has_unread_text(row: Row, column: str, record: TextRecord, reader: RowReader) -> bool:
    if column in map(reader.select_cells(row, "a row").columns.get, CONTENT_ROLES):
        return False
    parts = [record.text, *record.context.texts, *_iterate_strings([record.turns, record.tools])]
    record_text = "\n".join([*parts, *(f"{variant.question}\n{variant.answer}" for variant in record.variants)])
    texts = _iterate_strings(get_cell(row, column))
    unread = " ".join(text.strip() for text in texts if not contains_text(record_text, text))
    return bool(estimate_word_counts(pa.array([unread.encode(errors="replace").decode()]))[0] >= MIN_WORD_COUNT)


def _describe_unread_column(column: str, cell: Any, role: str) -> str:
    suggestion = "context" if _split_name(column).isdisjoint(SYSTEM_WORDS) else "system"
    suggestion = "messages" if is_conversation(cell) else suggestion
    if "history" in _split_name(column) and pd.api.types.is_list_like(parse_nested_list_cell(cell)):
        suggestion = "history"
    read_option, ignore_option = (f"--column-map {shlex.quote(f'{name}={column}')}" for name in (suggestion, "ignore"))
    argument = f"columns={{{suggestion!r}: {column!r}}}"
    return (
        f"The column {column!r} of the {role} looks like part of the prompt, but has no role, so the model would be "
        f"checked without it. If the model saw it, give it a role, such as {read_option}, and otherwise "
        f"{ignore_option}. In Python, pass {argument if role == 'probes' else f'schema=untrain.Schema({argument})'}."
    )


def _find_unread_cell(rows: Sequence[Row], records: Sequence[TextRecord], reader: RowReader, column: str) -> Any:
    """Return the first non-empty cell of `column` if half of those have text that is not read, or else None."""
    indices = [index for index, row in enumerate(rows) if has_value(get_cell(row, column))]
    sample = indices[:: math.ceil(len(indices) / SAMPLE_SIZE) or 1]
    unread_count = sum(_has_unread_text(rows[index], column, records[index], reader) for index in sample)
    return get_cell(rows[sample[0]], column) if unread_count and 2 * unread_count >= len(sample) else None


def _validate_skippable_roles(rows: Sequence[Row], records: Sequence[TextRecord], reader: RowReader, role: str) -> None:
    """The answer of a probe is a reference answer, which its record need not contain."""
    role_columns = {"chosen": reader.fallback_columns.get("chosen", [])} | reader.mapping
    for column_role in (*SKIPPABLE_PROMPT_ROLES, *(() if role == "probes" else SKIPPABLE_ANSWER_ROLES)):
        for column in role_columns.get(column_role, ()):
            if _find_unread_cell(rows, records, reader, column) is not None:
                raise InputError(
                    f"The column {column!r} of the {role} has the role {column_role!r}, but its text would be neither "
                    "forgotten nor checked: another column takes precedence, or its cells have another form. Map the "
                    f"columns that the model was trained on, and give the others the role `ignore`: {MAPPING_HINT}."
                )


def validate_unread_columns(rows: Sequence[Row], records: Sequence[TextRecord], reader: RowReader, role: str) -> None:
    """Raise InputError if half of the cells of a column with a role, or a name such as `persona`, have unread text."""
    _validate_skippable_roles(rows, records, reader, role)
    mapped = {column for columns in reader.mapping.values() for column in columns}
    mapped |= {column.partition(PATH_SEPARATOR)[0] for column in mapped}
    for column in list_column_names(rows):
        words = _split_name(str(column))
        if column in mapped or words.isdisjoint(PROMPT_WORDS) or not words.isdisjoint(METADATA_WORDS):
            continue
        if (cell := _find_unread_cell(rows, records, reader, column)) is not None:
            raise InputError(_describe_unread_column(column, cell, role))
