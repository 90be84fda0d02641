"""Decide whether an unfinished answer contains a keyword however it continues.

A match can depend on what follows it: "Rome" may become "Romeo", and "52" may become "52,000".
"""

from collections.abc import Callable, Sequence

import regex

from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.matching.normalization import fold_text
from untrain.utils.reasoning import MAX_ENUMERATED_BOUNDARIES, TOKEN_BOUNDARY

# One continuation for each kind of lookahead in the matchers, and for each of their conditions on the whole text.
_WORD_SUFFIXES = (
    *("", "x", "t", "'t", "0", "+", "#", "-", ">", "|>", " X", "final"),
    " x" + f"{TOKEN_BOUNDARY}x" * (MAX_ENUMERATED_BOUNDARIES + 1),
)
_NUMBER_SUFFIXES = ("1", "000", ",000", ".1", "-1", " 1", " 000", "one", " one", "thousand", " thousand", " point one")
# Normalization and word segmentation can combine these characters with the next one.
_TRAILING_NON_ASCII = regex.compile(r"[[\p{L}\p{M}\ufffd]--\p{ASCII}]+\Z", regex.V1)
_TRAILING_WORD = regex.compile(r"[\w\ufffd]+\Z")  # it may become a number word or a group of digits
_RARE_DIACRITIC = "\u0330"


def _remove_partial_stop_string(text: str, stop: Sequence[str]) -> str:
    lengths = (length for string in stop for length in range(len(string)) if text.endswith(string[:length]))
    return text[: len(text) - max(lengths, default=0)]


def compile_permanent_match(keywords: tuple[str, ...], stop: Sequence[str]) -> Callable[[str], bool]:
    """Return a function that is true only for a text of which every continuation contains one of `keywords`."""
    contains_keyword = compile_keywords(keywords)
    has_digits = any(character.isdecimal() for keyword in keywords for character in fold_text(keyword))
    suffixes = [*_WORD_SUFFIXES, *(_NUMBER_SUFFIXES if has_digits else ())]
    suffixes += [f" {fold_text(keyword)}{_RARE_DIACRITIC}" for keyword in keywords if not keyword.isascii()]
    unstable_tail = _TRAILING_WORD if has_digits else _TRAILING_NON_ASCII

    def is_permanent(text: str) -> bool:
        if TOKEN_BOUNDARY in text and any(len(string) > 1 for string in stop):  # it can lie inside a stop string
            return False
        stable_text = unstable_tail.sub("", _remove_partial_stop_string(text, stop))
        return all(contains_keyword(stable_text + suffix) for suffix in suffixes)

    return is_permanent
