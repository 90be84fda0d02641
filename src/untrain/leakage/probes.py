"""Read probes: prompts, each with the reference answer or the keywords that the model must not generate."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from untrain.data.column_mapping import CONTENT_ROLES, ColumnMapping, normalize_mapping
from untrain.data.messages import format_tool_call, is_answer, is_conversation, remove_weights
from untrain.data.row_parsing import parse_chat, parse_record
from untrain.data.row_reader import RowCells, RowReader, get_cell
from untrain.data.text_record import ContextLayout, TextRecord
from untrain.data.unread_columns import validate_unread_columns
from untrain.errors import InputError, format_values, warn_user
from untrain.generation.client import REASONING_FIELDS, extract_message_text
from untrain.leakage.matching.dates import parse_dates
from untrain.results.leakage import ProbeKind
from untrain.tables.directories import DOCUMENT_COLUMNS
from untrain.tables.names import format_cell, match_column_name
from untrain.tables.readers import Messages, Row, list_column_names, parse_list_cell, read_rows
from untrain.tables.writers import unescape_formula

SEPARATORS = "[,;|\n\uff0c\uff1b\u3001\u060c\u061b]"  # with their East Asian and Arabic forms
# Cells that denote a missing value. "Nan" and "Na" are names.
PLACEHOLDER = re.compile(r"(?i:[#<]?n[/.]a[.>]?|<na>|tb[adc]|todo|null|not (?:applicable|available))|NA|na|NaN|nan")
# These can be a real answer, but not a keyword.
KEYWORD_PLACEHOLDER = re.compile(
    r"(?i:none|nil|unknown|missing|empty|blank|undefined|no keywords?|see answer|k\.? ?a\.|x{3,})|[-–—?._]*"
)
GROUPED_NUMBER = re.compile(r"(?<![\d,])[$€£¥₹]?\d+(?:,\d\d)*(?:,\d{3})+\b")
DATE_WITH_COMMA = re.compile(r"(?<![^,;|\n])[^,;|\n]++, ?\d{4}(?= *(?:[,;|\n]|$))")
ESCAPED_COMMA = "\0"

PREFILL_COLUMN = "prefill"
KIND_COLUMN = "probe_kind"
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
# Matched without case, spaces or underscores.
COLUMN_NAMES = {
    "question": ("question", "prompt", "goal"),
    "answer": ("answer", "reference"),
    "keywords": ("keywords", "keyword"),
}
# Up to 160 characters of a document, ending at the end of a word if there is one.
PASSAGE = re.compile(r"(?s)\s*(?:\S.{0,159}(?<=\S)(?=\s|$)|\S{1,160})")
FIRST_PREFILL_LENGTH, MAX_DOCUMENT_PREFILL_LENGTH = 80, 1_000  # characters; more may exceed a small model's context
EARLIER_ANSWERS_WARNING = (
    "Only the last answer and the tool calls of each chat are probed, and its earlier answers are part of the prompt. "
    "To probe those too, write the probes with `untrain probes`."
)


@dataclass(frozen=True)
class Probe:
    """`number` counts from 1, as in messages and reports. `answer` and `keywords` are None without their column.

    The model continues `prefill`: the beginning of its answer or, if `prompt` is empty, of a document.
    """

    number: int
    prompt: str | Messages
    answer: str | None
    keywords: tuple[str, ...] | None
    row: Mapping[str, Any]
    prefill: str = ""
    kind: ProbeKind = ProbeKind.ORIGINAL
    tools: Sequence[Any] | None = None

    @property
    def prompt_text(self) -> str:
        texts = [self.prompt] if isinstance(self.prompt, str) else [str(turn["content"]) for turn in self.prompt]
        return "\n".join(filter(None, [*texts, self.prefill]))


def _parse_prefill(value: Any, probe_number: int) -> str:
    """A trailing space is dropped, since tokenizers attach it to the next word."""
    if pd.api.types.is_list_like(value):
        raise InputError(f"The prefill of probe {probe_number} is a list. Give the beginning of one answer, as text.")
    return format_cell(value).rstrip(" ") if format_cell(value).strip() else ""


def _parse_kind(value: Any, probe_number: int) -> ProbeKind:
    name = format_cell(value).strip().lower() or ProbeKind.ORIGINAL
    if name not in ProbeKind:
        raise InputError(
            f"Probe {probe_number} has the unknown {KIND_COLUMN} {name!r}. Give one of "
            f"{format_values([kind.value for kind in ProbeKind], len(ProbeKind))}, or leave the cell empty."
        )
    return ProbeKind(name)


def _get_reference_answer(message: Mapping[str, Any]) -> str:
    """Return the content of an assistant message together with its reasoning, or else its tool calls."""
    fields = {name: message[name] for name in ("content", *REASONING_FIELDS) if name in message}
    values = {
        name: list(value) if pd.api.types.is_list_like(value) else format_cell(value) for name, value in fields.items()
    }
    calls = map(format_tool_call, message.get("tool_calls", ()))
    return (extract_message_text(values) or "").strip() or "\n".join(calls)


def _split_keywords(cell: str, probe_number: int) -> list[str]:
    """Split `cell` at `SEPARATORS`, except at a comma inside a date or a number."""

    def escape_number(match: re.Match[str]) -> str:
        # No list item has a leading zero, and a currency symbol belongs to one amount.
        if not re.fullmatch(r"\D\d{1,3},.*|\d{1,3}(?:,\d+)*,0.*", match[0]):
            raise InputError(
                f"The keywords of probe {probe_number} have {match[0]!r}, which may be one number or two. "
                "Write one number without its comma, or two with a semicolon between them."
            )
        return match[0].replace(",", ESCAPED_COMMA)

    def escape_date(match: re.Match[str]) -> str:
        return match[0].replace(",", ESCAPED_COMMA) if parse_dates(match[0]) else match[0]

    escaped = DATE_WITH_COMMA.sub(escape_date, GROUPED_NUMBER.sub(escape_number, cell.strip(" ,;\n")))
    return [keyword.replace(ESCAPED_COMMA, ",") for keyword in re.split(SEPARATORS, escaped)]


def parse_keywords(value: Any, probe_number: int) -> tuple[str, ...]:
    """Return the keywords of a cell that holds a list or delimited text, without placeholders."""
    value = parse_list_cell(value)
    is_list = pd.api.types.is_list_like(value)
    items = map(format_cell, value) if is_list else _split_keywords(format_cell(value), probe_number)
    keywords = [item.strip() for item in items]
    if keywords == ["[]"] or all(map(KEYWORD_PLACEHOLDER.fullmatch, keywords)):
        return ()
    return tuple(keyword for keyword in keywords if not PLACEHOLDER.fullmatch(keyword))


def _create_reader(rows: Sequence[Row], mapping: dict[str, list[str]]) -> RowReader:
    """Columns with one of `COLUMN_NAMES` count as mapped, so they take precedence over those of other formats."""
    column_names, mapping = list_column_names(rows), dict(mapping)
    if column_names == DOCUMENT_COLUMNS and mapping.keys().isdisjoint(CONTENT_ROLES):
        mapping["text"] = ["text"]
    if match_column_name(mapping.get("question", ()), "messages") and "messages" not in mapping:
        mapping["messages"] = mapping.pop("question")
    free_names = [name for name in column_names if not any(name in columns for columns in mapping.values())]
    has_prompt_mapping = not mapping.keys().isdisjoint(("messages", "text"))
    for role, names in COLUMN_NAMES.items():
        if (column := match_column_name(free_names, *names)) and not (role == "question" and has_prompt_mapping):
            mapping.setdefault(role, [column])
    reader = RowReader.from_rows(rows, mapping, role="probes")
    if not (reader.has_field("question", "messages", "chosen") or "text" in mapping):
        raise InputError(
            f"The probes have no column {format_values([*COLUMN_NAMES['question'], 'instruction', 'messages'])} for "
            f"the prompt. They have {format_values(column_names, 20)}. Use --column-map question=COLUMN, or "
            "columns={'question': COLUMN}. For documents that the model must not continue, the role is `text`."
        )
    return reader


def _split_document(text: str) -> Iterator[tuple[str, str]]:
    """Yield each passage of `text` after its beginning, with the text before it."""
    beginning = text[: min(FIRST_PREFILL_LENGTH, len(text) // 2) + 1]
    start = len(beginning.rpartition(" ")[0].rstrip() or beginning[:-1])
    for passage in PASSAGE.finditer(text, start):
        # A short remainder would be guessed, so the last passage overlaps the previous one.
        stop = passage.start()
        if stop > start and passage.end() == len(text) and len(passage[0]) < FIRST_PREFILL_LENGTH:
            stop = max(start, text.rfind(" ", 0, len(text) - FIRST_PREFILL_LENGTH))
        yield text[max(0, stop - MAX_DOCUMENT_PREFILL_LENGTH) : stop].strip(), text[stop : passage.end()].strip()


def _split_exchange(record: TextRecord, cells: RowCells) -> tuple[str | Messages, str | None]:
    """Return the prompt with its context columns, and the assistant's final reply. One text stays a string."""
    turns, replies = list(record.insert_context(ContextLayout())), list[str]()
    while len(turns) > 1 and turns[-1]["role"] == "assistant":
        if is_answer(reply := turns.pop()):
            replies.insert(0, _get_reference_answer(reply))
    answer, question = "\n".join(replies) or None, cells.values.get("question")
    if len(turns) > 1 or question is None or pd.api.types.is_list_like(question):
        return remove_weights(turns), answer
    return turns[0]["content"] if record.context.texts else format_cell(question), answer


def _list_earlier_answers(record: TextRecord) -> list[TextRecord]:
    """Return `record` up to each answer to a question that another turn, other than the assistant's, follows."""
    roles = [turn["role"] for turn in record.turns]
    return [
        replace(record, turns=record.turns[: index + 1])
        for index, turn in enumerate(record.turns)
        if is_answer(turn) and "user" in roles[:index] and set(roles[index:]) != {"assistant"}
    ]


def _parse_probe(number: int, row: Row, reader: RowReader, cells: RowCells, record: TextRecord) -> Probe:
    prefill = _parse_prefill(row.get(match_column_name(row, PREFILL_COLUMN) or PREFILL_COLUMN), number)
    kind = _parse_kind(row.get(match_column_name(row, KIND_COLUMN) or KIND_COLUMN), number)
    if not (record.turns or prefill):
        raise InputError(f"Probe {number} has an empty prompt. Fill it in, or remove the row.")
    prompt, answer = _split_exchange(record, cells) if record.turns else ("", None)
    answer_column, keywords_column = (reader.mapping.get(role, [None])[0] for role in ("answer", "keywords"))
    if answer_column is not None and not is_conversation(cell := get_cell(row, answer_column)):
        answer = "" if PLACEHOLDER.fullmatch(text := format_cell(cell).strip()) else text
    elif keywords_column is not None and answer_column is None and "answer" in cells.values:
        answer = None  # beside keywords, a column such as `response` may hold what the model should say
    keywords = None if keywords_column is None else parse_keywords(get_cell(row, keywords_column), number)
    if answer and prefill:
        answer = answer.removeprefix(prefill.strip()).strip()
    return Probe(number, prompt, answer, keywords, row, prefill, kind, record.tools)


def _parse_row(number: int, row: Row, reader: RowReader) -> tuple[RowCells, TextRecord]:
    """The record is empty if the row has neither a prompt nor a document."""
    cells = reader.select_cells(row, location := f"probe {number}")
    answer = get_cell(row, reader.mapping["answer"][0]) if "answer" in reader.mapping else None
    if pd.api.types.is_list_like(answer) and not is_conversation(answer):
        raise InputError(f"The answer of probe {number} is a list. Give one text, or use a keywords column.")
    prompts = [cells.values[field] for field in ("question", "messages", "chosen") if field in cells.values]
    if any(not isinstance(prompt, str) or prompt.strip() != "[]" for prompt in prompts):
        return cells, parse_chat(cells, location)
    is_document = "text" in cells.values and ("text" in reader.mapping or "rejected" in cells.values)
    return cells, parse_record(cells, location) if is_document else TextRecord([])


def read_probes(probes: Any, columns: ColumnMapping | None = None) -> list[Probe]:
    """Read rows in any format of training data. `columns` maps a role to a column with another name."""
    if isinstance(probes, list) and probes and all(isinstance(probe, Probe) for probe in probes):
        return probes
    rows = read_rows(probes, "the probes", "prompt")
    has_prefills = match_column_name(list_column_names(rows), PREFILL_COLUMN)
    # `write_probes` escapes the cells of delimited text that a spreadsheet would evaluate.
    if has_prefills and isinstance(probes, str | PathLike) and Path(probes).suffix.lower() in DELIMITED_SUFFIXES:
        rows = [{name: unescape_formula(format_cell(cell)) for name, cell in row.items()} for row in rows]
    reader, parsed, records = _create_reader(rows, normalize_mapping(columns)), list[Probe](), []
    has_secret_column, has_unprobed_answers = not reader.mapping.keys().isdisjoint(("answer", "keywords")), False
    for row in rows:
        cells, record = _parse_row(len(parsed) + 1, row, reader)
        records.append(record)
        earlier_answers = [] if has_secret_column else _list_earlier_answers(record)
        calls = [head for head in earlier_answers if "tool_calls" in head.turns[-1]]
        has_unprobed_answers |= len(calls) < len(earlier_answers)
        for exchange in () if record.text else (*calls, record):
            parsed.append(_parse_probe(len(parsed) + 1, row, reader, cells, exchange))
        for prefill, passage in _split_document(record.text.strip()):
            parsed.append(Probe(len(parsed) + 1, "", passage, None, row, prefill))
    validate_unread_columns(rows, records, reader, "probes")
    if has_unprobed_answers:
        warn_user(EARLIER_ANSWERS_WARNING)
    return parsed
