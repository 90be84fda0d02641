"""Separate a model's reasoning from its final answer. Thinking markers and turn headers belong to neither."""

import re
from dataclasses import dataclass
from itertools import product

# Replaces a special token or a marker in decoded text. It is ASCII whitespace, so by default it separates words.
TOKEN_BOUNDARY = "\x1f"
MAX_ENUMERATED_BOUNDARIES = 3

_TAG = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPEN_TOKEN = rf"<{_TAG}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|start_thinking|inner_prefix)\|>"
_CLOSE_TOKEN = (
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|end_thinking|inner_suffix)\|>|<channel\|>|<unused95>"
)
_NEUTRAL_TOKEN = (
    r"<\|(?:start|end|message|channel|constrain|return|call|think|assistant|endoftext|im_start|im_end|eot_id|eom_id"
    r"|(?:start|end)_header_id|(?:begin|end)_of_(?:solution|box)|(?:start|end)_response)\|>"
    r"|<\uff5c(?:Assistant|(?:begin|end)▁of▁sentence)\uff5c>"
    r"|<(?:start|end)_of_turn>|<\|(?:channel|turn)>|<turn\|>|<unused94>|</?(?:answer|response)>"
)
_MARKER_TOKEN = re.compile(f"{_OPEN_TOKEN}|{_CLOSE_TOKEN}|{_NEUTRAL_TOKEN}", re.IGNORECASE)
# A header includes its channel or role name. Some servers drop harmony's tokens and return only those names.
_MARKER = re.compile(
    rf"(?P<open>{_OPEN_TOKEN}|(?:<\|channel>|<unused94>)\s*thought\b|<\|channel\|>\s*(?:analysis|commentary)\b"
    r"|\A\s*analysis(?=\s*<\|message\|>|.*assistantfinal))"
    rf"|(?P<close>{_CLOSE_TOKEN}|<\|channel\|>\s*final\b|\A\s*final(?=\s*<\|message\|>)|assistantfinal)"
    r"|(?:<\|(?:start|im_start|start_header_id)\|>|<start_of_turn>|<\|turn>)\s*(?:assistant|model)\b"
    rf"|<\|constrain\|>\s*json\b|{_NEUTRAL_TOKEN}",
    re.IGNORECASE | re.DOTALL,
)
_MARKER_HINT = re.compile(r"[<\[◁]|assistantfinal")
_SPECIAL_TOKENS = re.compile(f"(?:\x1f(?:(?:{_MARKER_TOKEN.pattern})\x1f)?)+", re.IGNORECASE)
_INNER_BOUNDARY = re.compile(r"(?<=\S)\x1f+(?=\S)")


@dataclass(frozen=True)
class ParsedResponse:
    """Parts of a model's output, without markers. `is_unfinished` means that it ends inside its reasoning."""

    reasoning: str
    answer: str
    is_unfinished: bool


def split_reasoning(text: str) -> ParsedResponse:
    """Split `text` at its markers. Text before an unmatched closing marker is reasoning that the prompt opened."""
    if not _MARKER_HINT.search(text):
        return ParsedResponse("", text, False)
    reasoning: list[str] = []
    answer: list[str] = []
    start, is_open, has_reasoning = 0, False, False
    for marker in _MARKER.finditer(text):
        (reasoning if is_open else answer).append(text[start : marker.start()])
        start = marker.end()
        if marker.lastgroup == "close" and not has_reasoning:
            reasoning, answer = answer, []
        if marker.lastgroup:
            is_open, has_reasoning = marker.lastgroup == "open", True
    (reasoning if is_open else answer).append(text[start:])
    return ParsedResponse(TOKEN_BOUNDARY.join(reasoning).strip(), TOKEN_BOUNDARY.join(answer).strip(), is_open)


def join_reasoning(reasoning: str, answer: str) -> str:
    """Combine parts that arrive separately into the text that `split_reasoning` parses."""
    return f"<think>{reasoning}</think>{answer}" if reasoning.strip() else answer


def strip_markers(text: str) -> str:
    """Return the reasoning and the answer in their original order, with a `TOKEN_BOUNDARY` for each marker."""
    return _MARKER.sub(TOKEN_BOUNDARY, text).strip() if _MARKER_HINT.search(text) else text


def ends_with_open_reasoning(prompt: str) -> bool:
    """Return whether `prompt` ends with an opening marker, as DeepSeek-R1's generation prompt does."""
    markers = [marker for marker in _MARKER.finditer(prompt) if marker.lastgroup]
    return bool(markers) and markers[-1].lastgroup == "open" and not strip_markers(prompt[markers[-1].start() :])


def encode_special_token(token: str) -> str:
    """Return the text that represents a special token in a decoded answer. Only a marker keeps its name."""
    return f"{TOKEN_BOUNDARY}{token}{TOKEN_BOUNDARY}" if _MARKER_TOKEN.fullmatch(token) else TOKEN_BOUNDARY


def render_text(text: str) -> str:
    """Remove the special tokens from a decoded answer, leaving a space where they separate two words."""
    if TOKEN_BOUNDARY not in text:
        return text
    return _INNER_BOUNDARY.sub(" ", _SPECIAL_TOKENS.sub(TOKEN_BOUNDARY, text)).replace(TOKEN_BOUNDARY, "")


def expand_boundaries(text: str) -> list[str]:
    """Return the variants of `text` in which each `TOKEN_BOUNDARY` either separates two words or lies inside one."""
    if TOKEN_BOUNDARY not in text:
        return [text]
    first, *rest = (piece.replace(TOKEN_BOUNDARY, "") for piece in _INNER_BOUNDARY.split(text))
    if len(rest) > MAX_ENUMERATED_BOUNDARIES:
        return [separator.join([first, *rest]) for separator in (" ", "")]
    return [
        first + "".join(separator + piece for separator, piece in zip(separators, rest, strict=True))
        for separators in product((" ", ""), repeat=len(rest))
    ]
