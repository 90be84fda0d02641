"""Chat messages in one normal form, whichever file format they came from."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from untrain.errors import InputError, format_values
from untrain.tables.names import format_cell, normalize_value
from untrain.tables.readers import Messages, parse_list_cell, parse_messages, parse_object_cell

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_FIELD = "weight"
SHAREGPT_FIELDS = {"from": "role", "value": "content"}
CALL_ROLE = "function_call"  # in ShareGPT, the value of such a message is a tool call in JSON
ROLE_ALIASES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", CALL_ROLE), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
# For each type of content part, the field that has its text.
TEXT_PART_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class MessagesWithTools(list[Message]):
    """Messages, with the tool definitions that the chat template renders before them."""

    def __init__(self, messages: Messages, tools: Sequence[Any]) -> None:
        super().__init__(messages)
        self.tools = tools

    def __repr__(self) -> str:  # part of the key of a sampling checkpoint
        return repr((list(self), self.tools))


def _is_null(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def drop_null_fields(value: Any) -> Any:
    """Return `value` as built-in lists and dicts, without the null fields that Arrow adds to structs.

    Chat templates test for a field's presence, so a null `tool_calls` would change the rendering. A null `content`
    is kept, because it is the standard form of a tool call.
    """
    if isinstance(value, Mapping):
        fields = ((name, field) for name, field in value.items() if name == "content" or not _is_null(field))
        return {name: drop_null_fields(field) for name, field in fields}
    if isinstance(value, list | tuple | np.ndarray):
        return [drop_null_fields(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or SHAREGPT_FIELDS.keys() <= value.keys())


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a non-empty list of messages, possibly serialized."""
    value = parse_list_cell(value)
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and all(map(is_message, value))


def _convert_role(message: Message, location: str) -> Message:
    """Return `message` with OpenAI's name for its role. An unknown role is returned unchanged."""
    name = str(message["role"]).strip().lower()
    converted = {**message, "role": ROLE_ALIASES.get(name, message["role"])}
    if name != CALL_ROLE:
        return converted
    calls = parse_object_cell(parse_list_cell(message["content"]))
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"A {CALL_ROLE!r} message in {location} is no call. Give JSON with `name` and `arguments`.")
    return {**converted, "content": None, "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _convert_fields(item: Any, location: str) -> Any:
    """Return `item` with the fields `role` and `content`, if it has ShareGPT's or is a tool call."""
    if not isinstance(item, dict):
        return item
    if "from" in item and "role" not in item:
        if str(item["from"]).strip().lower() not in ROLE_ALIASES:
            raise InputError(
                f"A message in {location} is from {item['from']!r}, so it is unknown whether the model was trained on "
                f"it. Use one of {format_values(ROLE_ALIASES, 20)}."
            )
        fields = {name: value for name, value in item.items() if name not in SHAREGPT_FIELDS}
        content = item.get("value", item.get("content"))
        return _convert_role({**fields, "role": item["from"], "content": content}, location)
    return {"content": None, **item} if {"tool_calls", "function_call"} & item.keys() else item


def _join_content_parts(message: Message, location: str) -> Message:
    """Concatenate the text parts, as chat templates do. Parts of the type `thinking` become the reasoning."""
    texts, thoughts, content = [], [], message["content"]
    for part in [content] if isinstance(content, Mapping) else content:
        fields = part if isinstance(part, Mapping) else {"text": part}
        part_type = str(fields.get("type", "text"))
        if isinstance(text := fields.get(TEXT_PART_FIELDS.get(part_type)), str):
            texts.append(text)
        elif part_type == "thinking" and isinstance(text := fields.get("thinking"), str):
            thoughts.append(text)
        else:
            raise InputError(
                f"A message of {message['role']!r} in {location} has a content part of the type {part_type!r} without "
                "text. Only text is scored, and the answer may depend on that part. Replace it with text, or remove "
                "the row."
            )
    reasoning = {REASONING_FIELDS[0]: "\n\n".join([*get_reasoning(message).values(), *thoughts])} if thoughts else {}
    return {**message, **reasoning, "content": "".join(texts)}


def read_messages(value: Any, location: str) -> Messages:
    """Return copies of OpenAI or ShareGPT messages, in OpenAI's form.

    `content` is a string, and `tool_calls` is a non-empty list or absent.
    """
    if pd.api.types.is_list_like(value):
        items = drop_null_fields([value] if is_message(value) else list(value))
        value = [_convert_fields(item, location) for item in items]
    messages = parse_messages(value, f"The messages of {location}")
    roles = [message["role"] for message in messages]
    if not ("user" in roles and "assistant" in roles):  # beside these two, other roles are the chat template's own
        messages = [_convert_role(message, location) for message in messages]
    for message in messages:
        if pd.api.types.is_list_like(message["content"]):
            message.update(_join_content_parts(message, location))
        message["content"] = format_cell(message["content"])
        calls = parse_list_cell(message.pop("tool_calls", None))
        if (not calls or calls == "[]") and message.get("function_call"):
            calls = [{"type": "function", "function": message["function_call"]}]
        if calls and calls != "[]":
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                raise InputError(f"`tool_calls` in {location} is {calls!r:.60}. Give a list of objects.")
            message["tool_calls"] = calls
    return messages


def get_reasoning(message: Message) -> dict[str, str]:
    """Return the non-empty reasoning fields of `message`, by name."""
    fields = {name: message.get(name) for name in REASONING_FIELDS}
    return {name: text for name, text in fields.items() if isinstance(text, str) and text.strip()}


def get_function(call: dict[str, Any]) -> dict[str, Any]:
    """Return the object that has the `name` and the `arguments` of a tool call, which may be the call itself."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def format_tool_call(call: dict[str, Any]) -> str:
    """Return the call as a JSON object. Arguments that are already serialized are not escaped again."""
    function = get_function(call)
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return f'{{"name": "{function.get("name", "")}", "arguments": {arguments}}}'


def convert_tool_arguments(messages: Messages) -> Messages:
    """Return `messages` with each call's arguments parsed if they are JSON text, and serialized if they are not."""
    messages = copy.deepcopy(messages)
    for function in (get_function(call) for message in messages for call in message.get("tool_calls", ())):
        value = function.get("arguments", {})
        function["arguments"] = json.loads(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return messages


def wrap_text_parts(messages: Messages) -> Messages:
    """Return `messages` with each string content as a list of one text part."""
    return [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn
        for turn in messages
    ]


def render_plain_messages(template: str, messages: Messages) -> str:
    """Put each user message into `template`, at {prompt}. Every other message is its content and a line break."""

    def render_message(message: Message) -> str:
        if message["role"] == "user":
            return template.replace("{prompt}", message["content"])
        separator = " " if message["role"] == "assistant" and not template[-1].isspace() else ""
        return f"{separator}{message['content']}\n"

    return "".join(map(render_message, messages))


def list_extra_texts(message: Message) -> list[str]:
    """Return what the author of `message` wrote outside `content`: reasoning and tool calls."""
    return [*dict.fromkeys(get_reasoning(message).values()), *map(format_tool_call, message.get("tool_calls", ()))]


def has_content(message: Message) -> bool:
    return bool(message["content"].strip() or list_extra_texts(message))


def is_trained(message: Message) -> bool:
    """Return whether the loss covers `message`. An assistant message with `weight: 0` is only context."""
    if message["role"] != "assistant":
        return False
    return WEIGHT_FIELD not in message or normalize_value(message[WEIGHT_FIELD]) not in ("0", "False")


def remove_weights(messages: Messages) -> Messages:
    return [{name: value for name, value in message.items() if name != WEIGHT_FIELD} for message in messages]


def is_answer(message: Message) -> bool:
    return is_trained(message) and has_content(message)
