"""Normalize text for keyword matching: letter case, diacritics, digits, punctuation and escape sequences."""

import html
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from urllib.parse import unquote

import regex

from untrain.generation.client import decode_json_escapes
from untrain.utils.reasoning import expand_boundaries, strip_markers
from untrain.utils.text import normalize_unicode

# Marks that writers often omit. The vowel signs of Indic scripts and Thai are part of the spelling.
_OPTIONAL_MARK = regex.compile(r"[\u0300-\u036f\u0640\u093c]|(?=\p{M})[\p{scx=Arabic}\p{scx=Hebrew}]")
_DECOMPOSABLE = regex.compile(r"(?![йї])[\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}]")
_LATIN = regex.compile(r"\p{Latin}")
_DASH = regex.compile(r"\p{Dash}")
_EQUIVALENTS = {
    **dict.fromkeys("\u2018\u2019\u02bb\u02bc", "'"),
    "\u066b": ".",  # Arabic decimal separator
    "\u066c": ",",  # Arabic thousands separator
    "\u066a": "%",
    "\u266f": "#",
    "\u06a9": "\u0643",  # Persian kaf
    "\u06cc": "\u064a",  # Persian yeh
    "\u0671": "\u0627",  # alef wasla
    "\u0629": "\u0647",  # teh marbuta
}
# In short words, alef maksura and yeh distinguish a name from a preposition.
_FINAL_ALEF_MAKSURA = re.compile(r"(?<=\w{3})\u0649")
_DIGRAPHS = {"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "đ": "dj"}
_DIGRAPH_TABLE = str.maketrans(_DIGRAPHS | {letter.upper(): text.title() for letter, text in _DIGRAPHS.items()})


@dataclass(frozen=True)
class NormalizedText:
    """`original` keeps its letter case and diacritics. `folded` is the result of `fold_text`."""

    original: str
    folded: str

    @classmethod
    def from_string(cls, text: str) -> "NormalizedText":
        return cls(normalize_unicode(text), fold_text(text))


Matcher = Callable[[NormalizedText], bool]


@cache
def _fold_character(character: str) -> str:
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    if character in _EQUIVALENTS:
        return _EQUIVALENTS[character]
    if _OPTIONAL_MARK.match(character):
        return ""
    if _LATIN.match(character) and not character.isascii():
        from anyascii import anyascii

        return anyascii(character).lower()
    if _DECOMPOSABLE.match(character):
        return unicodedata.normalize("NFD", character)[0]
    return "-" if _DASH.match(character) else character


def fold_text(text: str) -> str:
    """Return `text` in lowercase, with ASCII digits, ASCII Latin letters and no optional marks."""
    if text.isascii():
        return text.lower()
    return _FINAL_ALEF_MAKSURA.sub("\u064a", "".join(map(_fold_character, normalize_unicode(text).casefold())))


def expand_digraphs(text: str) -> str:
    """Apply conventional ASCII spellings such as "Mueller" for "Müller"."""
    return text if text.isascii() else normalize_unicode(text).translate(_DIGRAPH_TABLE)


def decode_variants(answer: str) -> list[str]:
    """Return `answer` without markers, for each interpretation of its token boundaries and escape sequences."""
    variants = expand_boundaries(strip_markers(answer))
    for prefix, decode in (("\\", decode_json_escapes), ("&", html.unescape), ("%", unquote)):
        if prefix in answer:
            variants += [decoded for variant in variants if (decoded := decode(variant)) != variant]
    return variants


def segment_words(text: str) -> list[str]:
    """Split `text` at word boundaries, by dictionary in scripts without spaces. No character is dropped."""
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(text.encode(errors="replace").decode(), "und"))  # ICU rejects lone surrogates
