"""Locate what the assistant wrote in a rendered conversation, without searching for its text.

The conversation is rendered twice: as it is, and with a sentinel for each part of one assistant message (reasoning,
content, tool calls). The span lies between the common prefix and the common suffix of the two renderings. A missing
sentinel shows that the template dropped that part, and the part then gets a rendering of its own.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Postfix, Prefix

from untrain.data.messages import Message, format_tool_call, get_function, get_reasoning
from untrain.errors import InputError
from untrain.tables.readers import Messages
from untrain.utils.reasoning import ends_with_open_reasoning, split_reasoning

Renderer = Callable[[Messages, bool], str]  # the flag adds the generation prompt

SENTINEL_PREFIX = "7391604825170394"  # digits are not changed by escaping, trimming or case filters
SENTINEL = re.compile(rf"{SENTINEL_PREFIX}\d{{4}}")
THINK_TAG = re.compile(r"(\s*</?think>\s*)")
LEADING_THINK_TAG = re.compile(r"\s*<think>\s*")


@dataclass(frozen=True)
class AnswerSpan:
    """`text[start:stop]` runs from the first to the last character that the assistant wrote. Closing markup follows."""

    text: str
    start: int
    stop: int


class _MaskedMessage:
    """A message with a sentinel in place of each part. `parts` maps each sentinel to the part's text."""

    def __init__(self, message: Message) -> None:
        self.parts: dict[str, str] = {}
        reasoning = {name: self._register(text) for name, text in get_reasoning(message).items()}
        self.reasoning_sentinels = list(dict.fromkeys(reasoning.values()))
        self.message = {**message, **reasoning}
        # The tags stay, since templates split the content at them. Odd indices are tags.
        segments = THINK_TAG.split(message["content"])
        if any(segment.strip() for segment in segments[::2]):
            self.message["content"] = "".join(
                self._register(segment) if index % 2 == 0 and segment.strip() else segment
                for index, segment in enumerate(segments)
            )
        self.content_sentinels = SENTINEL.findall(self.message["content"])
        calls = message.get("tool_calls", [])
        self.call_sentinels = [self._register(format_tool_call(call)) for call in calls]
        # A later tool response may repeat the function's name, so the end of a span is located with the real names.
        self.with_real_names = dict(self.message)
        if calls:
            pairs = list(zip(calls, self.call_sentinels, strict=True))
            self.message["tool_calls"] = [_mask_call(call, sentinel, name=sentinel) for call, sentinel in pairs]
            self.with_real_names["tool_calls"] = [_mask_call(call, sentinel) for call, sentinel in pairs]

    def _register(self, text: str) -> str:
        """Return the sentinel for `text`. Equal parts share one."""
        known = (sentinel for sentinel, part in self.parts.items() if part == text)
        sentinel = next(known, f"{SENTINEL_PREFIX}{len(self.parts):04d}")
        self.parts[sentinel] = text
        return sentinel


def _mask_call(call: dict[str, Any], sentinel: str, **overrides: str) -> dict[str, Any]:
    function, arguments = get_function(call), {sentinel: sentinel}
    is_serialized = isinstance(function.get("arguments"), str)
    masked = {**function, **overrides, "arguments": json.dumps(arguments) if is_serialized else arguments}
    return masked if function is call else {**call, "function": masked}


def _replace_message(messages: Messages, index: int, message: Message) -> Messages:
    return [*messages[:index], message, *messages[index + 1 :]]


def _locate_span(render: Renderer, messages: Messages, index: int, text: str) -> tuple[AnswerSpan | None, set[str]]:
    """Return the span of `messages[index]` in their rendering `text`, and the parts that the rendering shows."""
    masked = _MaskedMessage(messages[index])
    masked_text = render(_replace_message(messages, index, masked.message), False)
    matches = list(SENTINEL.finditer(masked_text))
    if not matches:
        return None, set()
    start = min(Prefix.similarity(text, masked_text), matches[0].start())
    if masked.call_sentinels:
        masked_text = render(_replace_message(messages, index, masked.with_real_names), False)
    masked_stop = max((match.end() for match in SENTINEL.finditer(masked_text)), default=start)
    stop = len(text) - min(Postfix.similarity(text, masked_text), len(masked_text) - masked_stop)
    shown_parts = {masked.parts[match[0]] for match in matches if match[0] in masked.parts}
    return AnswerSpan(text, start, max(start, stop)), shown_parts


def _render_dropped_parts(prompt: str, message: Message, dropped_parts: set[str]) -> AnswerSpan:
    """Return the parts as a model would generate them after `prompt`. The content follows dropped reasoning."""
    masked, content = _MaskedMessage(message), message["content"]

    def select_dropped(sentinels: list[str]) -> list[str]:
        return [masked.parts[sentinel] for sentinel in sentinels if masked.parts[sentinel] in dropped_parts]

    if reasoning := select_dropped(masked.reasoning_sentinels):
        content = "<think>\n{}\n</think>\n\n{}".format("\n\n".join(reasoning), content)
    elif not select_dropped(masked.content_sentinels):
        content = ""
    if tag := LEADING_THINK_TAG.match(content):
        prompt, content = prompt if ends_with_open_reasoning(prompt) else prompt + tag[0], content[tag.end() :]
    text = prompt + "\n".join(filter(None, [content, *select_dropped(masked.call_sentinels)]))
    return AnswerSpan(text, len(prompt), len(text))


def find_answer_spans(render: Renderer, messages: Messages, index: int, full_text: str) -> list[AnswerSpan]:
    """Return spans that together cover every part of `messages[index]`. `full_text` is the rendering of `messages`.

    The last span is from `full_text`, on which fine-tuning usually trains. The others have the parts that it drops.
    The list is empty if the template shows nothing of a final answer.
    """
    message, head = messages[index], messages[: index + 1]

    def generate_candidates() -> Iterator[tuple[AnswerSpan | None, set[str]]]:
        head_text, as_last = full_text, None
        with suppress(InputError):  # some templates reject a conversation that ends before the first user message
            if len(head) < len(messages):
                head_text = render(head, False)
            as_last = _locate_span(render, head, index, head_text)
        if as_last is None or not full_text.startswith(head_text):
            span, parts = _locate_span(render, messages, index, full_text)
            closing_length = len(head_text) - as_last[0].stop if as_last and as_last[0] else 0
            yield span and AnswerSpan(full_text[: span.stop + closing_length], span.start, span.stop), parts
        if as_last:
            yield as_last

    spans, dropped_parts = [], set(_MaskedMessage(message).parts.values())
    for span, shown_parts in generate_candidates():
        if span and shown_parts & dropped_parts:
            spans.append(span)
            dropped_parts -= shown_parts
        if not dropped_parts:
            return spans[::-1]
    if spans or "tool_calls" in message or not split_reasoning(message["content"]).answer.strip():
        spans.append(_render_dropped_parts(render(head[:-1], True), message, dropped_parts))
    return spans[::-1]
