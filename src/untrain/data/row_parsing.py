"""Convert the cells of a row to a `TextRecord`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from untrain.data.column_mapping import MAPPING_HINT
from untrain.data.messages import (
    REASONING_FIELDS,
    drop_null_fields,
    get_reasoning,
    has_content,
    is_conversation,
    read_messages,
)
from untrain.data.row_reader import (
    ANSWER_NAMES,
    CONTEXT_NAMES,
    FIELD_COLUMN_NAMES,
    LEADING_CONTEXT_NAMES,
    SYSTEM_NAMES,
    TRAILING_CONTEXT_NAMES,
    TRAINING_TEXT_NAMES,
    RowCells,
)
from untrain.data.text_record import PromptContext, TextRecord
from untrain.errors import InputError, format_values
from untrain.tables.names import contains_text, format_cell
from untrain.tables.readers import Messages, parse_list_cell

TURN_FIELD_NAMES = ("content", "message", "value", "query", "human", "assistant", "bot", *TRAINING_TEXT_NAMES)


def _to_messages(value: Any, role: str, location: str) -> Messages:
    """Convert a question or answer cell, which is text or a list of messages."""
    if pd.api.types.is_list_like(value):
        return read_messages(value, location)
    return [{"role": role, "content": format_cell(value).strip()}]


def _format_prompt_cell(value: Any) -> str:
    """Return a cell as prompt text. A list of strings, such as retrieved documents, becomes paragraphs."""
    if not pd.api.types.is_list_like(value):
        return format_cell(value).strip()
    value = drop_null_fields(value)
    if isinstance(value, list):
        items = (item.get("content") if isinstance(item, dict) and "role" in item else item for item in value)
        return "\n\n".join(map(_format_prompt_cell, items))
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_turn(item: Any) -> bool:
    """Return whether an item of `history` is a message, or a question with its answer."""
    if isinstance(item, dict):
        return any(name.lower() in TURN_FIELD_NAMES for name in map(str, item))
    return pd.api.types.is_list_like(item) or (isinstance(item, str) and len(item.split()) > 1)


def _read_text_row(text: str, other_texts: dict[str, str], location: str) -> TextRecord:
    """Context columns may be metadata or training text, so the row is scored both without and with them."""
    others = {name: other for name, other in other_texts.items() if not contains_text(text, other)}
    if unread := [name for name in others if name not in CONTEXT_NAMES]:
        raise InputError(
            f"In {location}, `text` does not contain the value of {format_values(unread)}, which would be neither "
            "forgotten nor checked. Put the whole training text into `text`, or map the columns to `question` and "
            f"`answer`, or to `ignore` if the model was not trained on them: {MAPPING_HINT}."
        )
    parts = {**others, "text": text}
    joined = "\n\n".join(parts[name] for name in CONTEXT_NAMES if name in parts)
    return TextRecord([], text, variants=(TextRecord([], joined),) if others else ())


def _add_other_columns(record: TextRecord, other_texts: dict[str, str], *, is_chat: bool) -> TextRecord:
    """Return `record` with the values of `other_texts`, by standard column name, that its turns do not contain."""
    # An answer may repeat its context, and a question may contain its answer, so each side is searched separately.
    prompt_text = "\n".join([*record.system_texts, record.question])
    answer_text = "\n".join([*record.extra_texts, record.answer])
    texts = {
        name: text
        for name, text in other_texts.items()
        if (record.is_instruction and name in ("context", "input"))  # these follow even an instruction that has them
        or not contains_text(answer_text if name in (*ANSWER_NAMES, *REASONING_FIELDS) else prompt_text, text)
    }
    if not texts:
        return record

    def list_texts(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(texts[name] for name in names if name in texts))

    contents = (turn["content"].strip() for turn in record.turns if turn["role"] != "system")
    is_preformatted = "text" in texts and all(contains_text(texts["text"], content) for content in contents)
    variants = [TextRecord([], texts.pop("text"))] if is_preformatted else []
    system = "\n\n".join(list_texts(SYSTEM_NAMES))
    context = PromptContext(system, list_texts(LEADING_CONTEXT_NAMES), list_texts(TRAILING_CONTEXT_NAMES))
    *turns, last = record.turns
    if (reasoning := list_texts(REASONING_FIELDS)) and last["role"] == "assistant":
        last = {**last, REASONING_FIELDS[0]: "\n\n".join([*get_reasoning(last).values(), *reasoning])}
    record = replace(record, turns=[*turns, last], context=context)
    if not is_chat:  # beside `messages`, such columns are the source that the chat was built from
        variants += [record.replace_last_turn("user", text) for text in list_texts(FIELD_COLUMN_NAMES["question"])]
        variants += [record.replace_last_turn("assistant", text) for text in list_texts(ANSWER_NAMES)]
    return replace(record, variants=tuple(variants))


def _read_history(value: Any, location: str) -> Messages:
    """Return the earlier turns of a `history` cell: messages, or [question, answer] pairs."""
    history = parse_list_cell(value)
    history = [history] if isinstance(history, dict) else history
    if not (pd.api.types.is_list_like(history) and any(map(_is_turn, history))):
        return []
    if is_conversation(history):
        return read_messages(history, location)
    pairs = drop_null_fields(history)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise InputError(
            f"The `history` of {location} has earlier turns in an unknown form, which would be neither forgotten nor "
            f"checked. Give [question, answer] pairs or messages. If it is not training text, map it to `ignore`: "
            f"{MAPPING_HINT}."
        )
    return [
        {"role": role, "content": text.strip()}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _prepend_history(record: TextRecord, history: Messages) -> TextRecord:
    """The context columns belong to the row's own question, which is no longer the first."""
    if not (history and record.turns):
        return record
    record = record.merge_context()
    variants = tuple(_prepend_history(variant, history) for variant in record.variants)
    return replace(record, turns=[*history, *record.turns], variants=variants)


def _join_exchange(question: Any, answer: Any, location: str) -> Messages:
    """The answer of a preference pair may be a whole conversation, which repeats the question."""
    prompt = [] if question is None else _to_messages(question, "user", location)
    completion = _to_messages(answer, "assistant", location)
    repeated_text = "\n".join(turn["content"] for turn in completion[:-1])
    is_repeated = len(completion) > 1 and all(contains_text(repeated_text, turn["content"]) for turn in prompt)
    return completion if is_repeated else [*prompt, *completion]


def _read_turns(values: dict[str, Any], location: str) -> Messages:
    if "messages" in values:
        return read_messages(parse_list_cell(values["messages"]), location)
    if "chosen" in values:
        return _join_exchange(values.get("question"), values["chosen"], location)
    if "question" not in values:
        raise InputError(
            f"There is an answer but no question in {location}. Fill it in, use a `text` column, or name the "
            f"question's column: {MAPPING_HINT}."
        )
    return _to_messages(values["question"], "user", location) + _to_messages(
        values.get("answer"), "assistant", location
    )


def _format_other_cells(cells: RowCells) -> dict[str, str]:
    return {name: "\n\n".join(map(_format_prompt_cell, values)) for name, values in cells.other_values.items()}


def parse_chat(cells: RowCells, location: str) -> TextRecord:
    """Return the record of a row that has a question or messages. It may lack an answer."""
    values = cells.values
    perturbed = parse_list_cell(values.get("wrong_answers", ()))
    tools = drop_null_fields(parse_list_cell(values.get("tools")))
    record = TextRecord(
        _read_turns(values, location),
        paraphrased_question=format_cell(values.get("paraphrased_question")).strip(),
        paraphrased_answer=format_cell(values.get("paraphrased_answer")).strip(),
        wrong_answers=tuple(map(format_cell, perturbed if pd.api.types.is_list_like(perturbed) else [perturbed])),
        alternative=format_cell(values.get("alternative")).strip(),
        tools=tools if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools) else None,
        is_instruction=cells.is_instruction,
    )
    if cells.other_values and any(turn["role"] == "user" for turn in record.turns):
        record = _add_other_columns(record, _format_other_cells(cells), is_chat="messages" in values)
    if "history" in values and "messages" not in values:
        record = _prepend_history(record, _read_history(values["history"], location))
    return record


def _parse_rejected(record: TextRecord, value: Any, location: str) -> TextRecord | None:
    """Return `record` with the rejected answer in place of its last one."""
    if record.text:
        return TextRecord([], value) if isinstance(value, str) else None
    turns = _join_exchange(None, value, location)
    if not (turns[-1]["role"] == record.turns[-1]["role"] == "assistant" and has_content(turns[-1])):
        return None
    return replace(record, turns=[*record.turns[:-1], turns[-1]], variants=())


def parse_record(cells: RowCells, location: str) -> TextRecord:
    """Return the record of a row, or raise InputError if it has neither a text nor an answer to a question."""
    values = cells.values
    if not values.keys().isdisjoint(("messages", "question", "answer", "chosen")):
        record = parse_chat(cells, location)
        roles = [turn["role"] for turn in record.turns if has_content(turn)]
        if "assistant" not in roles or "user" not in roles[: len(roles) - roles[::-1].index("assistant")]:
            raise InputError(
                f"There is no answer to a question in {location}, and answers are what a model is made to forget or "
                "keep. Fill it in, or remove the row. In messages, the roles are 'user' and 'assistant'."
            )
    elif isinstance(values.get("text"), str):
        record = _read_text_row(values["text"], _format_other_cells(cells), location)
    else:
        raise InputError(f"There is no text in {location}, so nothing of it can be checked. Fill it in, or remove it.")
    if "rejected" in values:
        return replace(record, rejected=_parse_rejected(record, values["rejected"], location))
    return record
