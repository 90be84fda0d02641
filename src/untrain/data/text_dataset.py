"""A language model's records (question-answer pairs, chats or plain text), normalized from any file format."""

import copy
import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from untrain.data.column_mapping import COLUMNS_DETAIL, MAPPING_HINT, READER_DETAIL, ColumnMapping, normalize_mapping
from untrain.data.messages import drop_null_fields, is_answer
from untrain.data.row_parsing import parse_record
from untrain.data.row_reader import READER_VERSION, RowCells, RowReader
from untrain.data.schema import ColumnKey
from untrain.data.text_record import ContextLayout, PromptContext, TextRecord, find_generic_questions
from untrain.data.unread_columns import validate_unread_columns
from untrain.errors import InputError, format_values
from untrain.tables.names import format_cell, normalize_value
from untrain.tables.readers import Row, list_column_names, read_rows

__all__ = [
    "ContextLayout",
    "PromptContext",
    "TextRecord",
    "TextRecords",
    "compute_fingerprint",
    "find_generic_questions",
]

MAX_ROW_COUNT = 2_000_000


def _convert_arrow_cells(row: Row) -> Row:
    """Return `row` with the object arrays that pandas makes of Arrow lists in their JSON Lines form."""
    arrays = {name: cell for name, cell in row.items() if isinstance(cell, np.ndarray) and cell.dtype == object}
    return {**row, **{name: drop_null_fields(cell) for name, cell in arrays.items()}} if arrays else row


def compute_fingerprint(record: TextRecord) -> bytes:
    """Receipts store digests of these, so they cover the content of the turns alone, whatever its weight."""
    turns = [turn for turn in record.turns if turn["role"] != "system"]
    question = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    answer = record.text or "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
    return hashlib.sha256(normalize_value(f"{question} | {answer}").casefold().encode(errors="replace")).digest()


class _IdentityReader:
    """Gives the record that identifies a row in receipts and queues: what version 1 read, if it accepted the row."""

    def __init__(self, rows: Sequence[Row], reader: RowReader) -> None:
        self._first_reader = None
        if not reader.has_content_mapping and reader.field_columns.keys() & {"text", "messages", "history"}:
            self._first_reader = RowReader.from_rows(rows, reader.mapping, role=None, version=1)

    def read_identity(self, row: Row, cells: RowCells, record: TextRecord) -> TextRecord:
        if not cells.is_extended:
            return record if record.rejected is None else replace(record, rejected=None)  # version 1 ignored it
        if self._first_reader is not None:
            with suppress(InputError):
                return parse_record(self._first_reader.select_cells(row, "a row"), "a row")
        return record.merge_context()  # one instruction and one answer may occur with many inputs


class TextRecords(Sequence[TextRecord]):
    """The parsed records, with the raw `rows`. A fingerprint covers the text, ignoring case and whitespace.

    Attributes:
        mapping: The column mapping that was given.
        version: The reader's version. Only the reproduction of an old result uses 1.
        identity_records: For each row, the record that stored digests are computed from.
    """

    label_key: ColumnKey | None = None

    def __init__(
        self, source: Any, role: str, mapping: ColumnMapping | None = None, *, version: int = READER_VERSION
    ) -> None:
        rows = read_rows(source, f"the {role}", "text")
        self.rows: list[Row] = list(map(_convert_arrow_cells, rows))
        if len(self.rows) > MAX_ROW_COUNT:
            raise InputError(
                f"The {role} has {len(self.rows):,} rows, and untrain holds at most {MAX_ROW_COUNT:,} in memory. Give "
                "a sample that includes the forget set; duplicates are then searched for in that sample only."
            )
        self.column_names, self.mapping, self.version = (
            list_column_names(self.rows),
            normalize_mapping(mapping),
            version,
        )
        reader = RowReader.from_rows(self.rows, self.mapping, role=role, version=version)
        if not (
            reader.has_field("messages", "text", "chosen")
            or (reader.has_field("question") and reader.has_field("answer"))
        ):
            raise InputError(
                f"Cannot tell the format of the {role} from its columns {format_values(self.column_names, 20)}. A "
                "language model's rows need `question` and `answer`, `instruction` and `output`, `chosen` and "
                f"`rejected`, `messages`, `conversations` or `text`. Map your columns to roles with {MAPPING_HINT}, "
                "as in --column-map question=COLUMN --column-map answer=COLUMN."
            )
        self._records: list[TextRecord] = []
        self.identity_records: list[TextRecord] = []
        identity_reader = _IdentityReader(self.rows, reader)
        for number, row in enumerate(self.rows, 1):
            location = f"row {number} of the {role}"
            record = parse_record(cells := reader.select_cells(row, location), location)
            if version > 1 and record.turns and not any(map(is_answer, record.turns)):
                raise InputError(
                    f"Every answer in {location} has `weight: 0`, so no part of it is trained on or can be checked. "
                    "Remove the row. If your trainer ignores `weight`, remove that field."
                )
            self._records.append(record)
            self.identity_records.append(identity_reader.read_identity(row, cells, record))
        if version > 1:
            validate_unread_columns(self.rows, self._records, reader, role)

    @classmethod
    def from_source(
        cls, source: Any, role: str, mapping: ColumnMapping | None = None, *, version: int = READER_VERSION
    ) -> "TextRecords":
        """Parse `source`, unless it is parsed already in that way, as the CLI does before it loads a model."""
        if not isinstance(source, cls):
            return cls(source, role, mapping, version=version)
        is_parsed = source.version == version and (not mapping or source.mapping == normalize_mapping(mapping))
        return source if is_parsed else cls(source.rows, role, mapping, version=version)

    def describe_reader(self) -> dict[str, Any]:
        """Return the entries of a receipt's `method.details` that say how these rows were read."""
        return {READER_DETAIL: self.version} | ({COLUMNS_DETAIL: dict(self.mapping)} if self.mapping else {})

    def merge_instruction_inputs(self) -> "TextRecords":
        """Return a copy in which each instruction is one question with its input."""
        merged = copy.copy(self)
        merged._records = [row.merge_context() if row.is_instruction and row.context.trailing else row for row in self]
        return merged

    def concatenate(self, other: "TextRecords") -> "TextRecords":
        """Return these records followed by those of `other`, whose columns may have other names."""
        joined = object.__new__(TextRecords)
        joined.rows, joined._records = self.rows + other.rows, self._records + other._records
        joined.identity_records = self.identity_records + other.identity_records
        joined.column_names = list(dict.fromkeys([*self.column_names, *other.column_names]))
        joined.mapping, joined.version = self.mapping, self.version
        return joined

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def get_column(self, key: ColumnKey) -> list[Any] | None:
        """Return the cells as text. Objects and lists stay as they are, for selection by a nested field."""
        if key not in self.column_names:
            return None
        cells = (row.get(str(key)) for row in self.rows)
        return [cell if isinstance(cell, Mapping | list) else format_cell(cell) for cell in cells]

    @cached_property
    def fingerprints(self) -> list[bytes]:
        return list(map(compute_fingerprint, self.identity_records))

    @cached_property
    def alias_fingerprints(self) -> list[tuple[int, bytes]]:
        """Pairs of a row's index and its fingerprint in another format, which an earlier request may have been given.

        A conversion either joins the context columns to the question, or leaves them beside it.
        """
        return [
            (index, fingerprint)
            for index, (record, identity) in enumerate(zip(self._records, self.identity_records, strict=True))
            if self.version > 1 and (record is not identity or record.context.texts)
            for fingerprint in {*map(compute_fingerprint, (record, record.merge_context()))}
            - {self.fingerprints[index]}
        ]

    def compute_mapped_fingerprints(self, indices: Sequence[int], mapping: ColumnMapping) -> dict[int, bytes]:
        """Return the fingerprint under another `mapping` of each of these rows that is valid under it."""
        reader, fingerprints = RowReader.from_rows(self.rows, mapping, role=None), {}
        identity_reader = _IdentityReader(self.rows, reader)
        for index in indices:
            with suppress(InputError):
                cells = reader.select_cells(row := self.rows[index], "a row")
                identity = identity_reader.read_identity(row, cells, parse_record(cells, "a row"))
                fingerprints[index] = compute_fingerprint(identity)
        return fingerprints

    def compute_copy_keys(self, generic_questions: Collection[str]) -> list[bytes]:
        """Return keys that are equal for identical rows: the fingerprint, and a generic question's context."""
        contexts = (row.context_text if row.question in generic_questions else "" for row in self._records)
        return [
            fingerprint + normalize_value(context).casefold().encode(errors="replace")
            for fingerprint, context in zip(self.fingerprints, contexts, strict=True)
        ]
