"""Read a `forget_set` or a `retain_set`: questions with or without answers, chats, documents and text files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from untrain.data.column_mapping import ColumnMapping, normalize_mapping
from untrain.data.messages import read_messages
from untrain.data.row_reader import FIELD_COLUMN_NAMES, RowReader, ends_with_question, get_cell
from untrain.data.text_dataset import TextRecord, TextRecords
from untrain.errors import InputError
from untrain.tables.directories import TEXT_SUFFIXES
from untrain.tables.names import format_cell, match_column_name
from untrain.tables.readers import Messages, Row, list_column_names, parse_list_cell, read_rows
from untrain.tables.text_files import read_text

QUESTION_MARKS = ("?", "\uff1f", "\u061f")
SENTENCE_ENDS = (*QUESTION_MARKS, ".", "!", "。")
PLACEHOLDER_ANSWER = "unanswered"
_ITEM_COLUMN = "<item>"  # holds an item of a list that is not a dict
_QUESTION_LABEL, _ANSWER_LABEL = re.compile(r"^Q(?:uestion)?:", re.MULTILINE), re.compile(r"\sA(?:nswer)?:")


def _convert_string(text: str) -> Row:
    """One line that ends in a question mark is a question, and any other string is a document."""
    text = text.strip()
    return {"question": text} if "\n" not in text and text.endswith(QUESTION_MARKS) else {"text": text}


def _split_text(text: str) -> list[Row]:
    """Return a row for each "Q: ..." with its optional "A: ...", or else for each paragraph, or else for each line."""
    text = text.strip()
    if _QUESTION_LABEL.match(text):
        exchanges = (_ANSWER_LABEL.split(exchange, maxsplit=1) for exchange in _QUESTION_LABEL.split(text)[1:])
        return [{"question": question.strip(), "answer": "".join(answer).strip()} for question, *answer in exchanges]
    paragraphs = re.split(r"\n\s*\n", text) if text else []
    rows: list[Row] = []
    for paragraph in paragraphs:
        lines = [line.strip() for line in paragraph.split("\n")]
        is_wrapped = any(not line.endswith(SENTENCE_ENDS) and other[0].islower() for line, other in pairwise(lines))
        has_only_questions = all(line.endswith(QUESTION_MARKS) for line in lines)
        is_line_based = has_only_questions or (len(paragraphs) == 1 and not is_wrapped)
        rows += map(_convert_string, lines if is_line_based else [paragraph])
    return rows


def _is_text_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith(TEXT_SUFFIXES)


def _names_file(text: str) -> bool:
    """A string without whitespace is taken for a path even if it is missing, so that a misspelled one is reported."""
    try:
        return len(text.split()) == 1 or Path(text).expanduser().is_file()
    except OSError:  # too long for a path
        return False


def _iterate_rows(source: Any, role: str) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        if isinstance(source, str) and " " in source and source.strip().endswith(SENTENCE_ENDS):
            source = [source]
        elif _is_text_path(path := Path(source).expanduser()) and not path.is_dir():
            source = _split_text(read_text(path))
    for row in read_rows(source, f"the {role}", _ITEM_COLUMN):
        value = next(iter(row.values())) if list(row) in ([_ITEM_COLUMN], ["text"]) else None
        if isinstance(value, os.PathLike) or (_is_text_path(value) and _names_file(str(value))):
            yield {"text": read_text(Path(str(value)).expanduser()).strip()}
        elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            yield {"messages": value}
        elif _ITEM_COLUMN in row:
            yield _convert_string(value) if isinstance(value, str) else {"text": value}
        else:
            yield row


@dataclass(frozen=True)
class KnowledgeRows:
    """Validated rows, some of which may lack an answer. `role` names them in error messages."""

    rows: Sequence[Row]
    role: str
    mapping: ColumnMapping = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: Any, role: str, mapping: ColumnMapping | None = None) -> Self:
        """Read `source`, unless it is read already in that way, as the CLI does before it loads a model."""
        mapping = normalize_mapping(mapping)
        if isinstance(source, cls) and (not mapping or source.mapping == mapping):
            return source
        knowledge_rows = cls(
            source.rows if isinstance(source, cls) else list(_iterate_rows(source, role)), role, mapping
        )
        knowledge_rows.fill_answers(lambda records: [PLACEHOLDER_ANSWER] * len(records))  # raises for an invalid row
        return knowledge_rows

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader.from_rows(self.rows, self.mapping, role=self.role)

    @cached_property
    def subjects(self) -> list[str]:
        """The value of each row's `subject` column, or an empty string."""
        column = self._reader.field_columns.get("subject")
        return [format_cell(get_cell(row, column)).strip() if column else "" for row in self.rows]

    @cached_property
    def _answer_setters(self) -> dict[int, Callable[[str], Row]]:
        """For the index of each row that lacks an answer, a function that returns the row with a given answer."""
        column_names = list_column_names(self.rows)
        free_names = (name for name in FIELD_COLUMN_NAMES["answer"] if not match_column_name(column_names, name))
        answer_column = self._reader.field_columns.get("answer") or next(free_names, "answer")

        def create_setter(row: Row, column: str, messages: Messages | None = None) -> Callable[[str], Row]:
            if messages is None:
                return lambda answer: {**row, column: answer}
            return lambda answer: {**row, column: [*messages, {"role": "assistant", "content": answer}]}

        setters = {}
        for index, row in enumerate(self.rows):
            cells = self._reader.select_cells(row, location := f"row {index + 1} of the {self.role}")
            if "messages" in cells.values and ends_with_question(cells.values["messages"], location):
                messages = read_messages(parse_list_cell(cells.values["messages"]), location)
                setters[index] = create_setter(row, cells.columns["messages"], messages)
            elif "question" in cells.values and cells.values.keys().isdisjoint(("answer", "chosen")):
                setters[index] = create_setter(row, answer_column)
        return setters

    @property
    def unanswered_indices(self) -> list[int]:
        return list(self._answer_setters)

    def _parse_with_answers(self, answers: Sequence[str]) -> TextRecords:
        rows = list(self.rows)
        for (index, set_answer), answer in zip(self._answer_setters.items(), answers, strict=True):
            rows[index] = set_answer(answer)
        # A fact's subject is searched for in the question, and Alpaca may have it in the input.
        return TextRecords(rows, self.role, self.mapping).merge_instruction_inputs()

    def list_answered_records(self) -> list[TextRecord]:
        records = self._parse_with_answers([PLACEHOLDER_ANSWER] * len(self._answer_setters))
        return [record for index, record in enumerate(records) if index not in self._answer_setters]

    def fill_answers(self, generate_answers: Callable[[list[TextRecord]], Sequence[str]]) -> TextRecords:
        """Parse the rows. `generate_answers` receives the unanswered records, whose last turn is a placeholder."""
        records = self._parse_with_answers([PLACEHOLDER_ANSWER] * len(self._answer_setters))
        if not self._answer_setters:
            return records
        answers = generate_answers([replace(records[index], variants=()) for index in self._answer_setters])
        for index, answer in zip(self._answer_setters, answers, strict=True):
            if not answer:
                raise InputError(
                    f"Row {index + 1} of the {self.role} has no answer, and the model generates none for it. Give the "
                    "answer, or remove the row."
                )
        return self._parse_with_answers(answers)
