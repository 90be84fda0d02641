"""Locate facts among the tokens of a record's examples, with any tokenizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from untrain.leakage.record_facts import Fact
from untrain.leakage.terms import find_occurrence
from untrain.models.tokenization import Example

MAX_CHARACTER_TOKENS = 4  # a character has at most this many bytes
REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class FactTokens:
    """`example.tokens[start:stop]` are the tokens of `fact`. The tokens before them are its prompt and its prefill."""

    fact: Fact
    example: Example
    start: int
    stop: int

    @property
    def answer_slice(self) -> slice:
        """The fact's indices in `example.answer`, and in any array with one value per answer token."""
        return slice(self.start - self.example.start, self.stop - self.example.start)


def _decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


class _DecodedAnswer:
    """The text of an example's answer. Token index `token_stops[i]` is at the character offset `text_stops[i]`."""

    def __init__(self, tokenizer: Any, example: Example) -> None:
        self.example, self.text = example, ""
        self.token_stops, self.text_stops = [example.start], [0]
        tokens, context_start = example.tokens, example.start
        for stop in range(example.start + 1, len(tokens) + 1):
            # A token's text depends on the previous token, and a character may span several tokens.
            start = self.token_stops[-1]
            piece = _decode(tokenizer, tokens[context_start:stop])
            if not piece.endswith(REPLACEMENT_CHARACTER) or stop - start >= 2 * MAX_CHARACTER_TOKENS:
                self.text += piece[len(_decode(tokenizer, tokens[context_start:start])) :]
                self.token_stops.append(stop)
                self.text_stops.append(len(self.text))
                context_start = start

    def find_tokens(self, spelling: str) -> tuple[int, int] | None:
        """Return the token span of the first occurrence of `spelling`."""
        start = find_occurrence(self.text, spelling)
        if start is None:
            return None
        first, last = bisect_right(self.text_stops, start) - 1, bisect_left(self.text_stops, start + len(spelling))
        return self.token_stops[first], self.token_stops[last]


def locate_facts(tokenizer: Any, examples: Sequence[Example], facts: Sequence[Fact]) -> list[FactTokens]:
    """Return the first occurrence of each of `facts` in the answers of `examples`, which encode one record.

    The record may be reworded. A fact is omitted if no answer contains it whole, as at the border of two windows.
    """
    answers = [_DecodedAnswer(tokenizer, example) for example in examples] if facts else []

    def locate_fact(fact: Fact, spelling: str) -> FactTokens | None:
        for answer in answers:
            if spelling and (span := answer.find_tokens(spelling)):
                return FactTokens(fact, answer.example, *span)
        return None

    def normalize_spelling(text: str) -> str:
        """Apply the tokenizer's normalization, such as lowercasing. Unknown tokens do not identify a fact."""
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return "" if tokenizer.unk_token_id in tokens else _decode(tokenizer, tokens).strip()

    located = (locate_fact(fact, fact.text) or locate_fact(fact, normalize_spelling(fact.text)) for fact in facts)
    return list(filter(None, located))
