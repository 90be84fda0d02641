"""Find the content words of a text, and its key terms: dates, identifiers, numbers and capitalized names."""

from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

import regex

from untrain.leakage.matching.dates import parse_dates
from untrain.leakage.matching.normalization import fold_text, segment_words
from untrain.leakage.matching.numerals import NUMBER, PHONE_NUMBER
from untrain.leakage.stop_words import FOREIGN_FUNCTION_WORDS, FRAMING_WORDS, STOP_WORDS
from untrain.results.records import FactKind
from untrain.utils.text import UNSPACED_CHARACTERS, load_stemmer, tokenize_words

Span = tuple[int, int]

MAX_DATE_TOKENS = 7
MIN_FOREIGN_WORD_COUNT = 2  # distinct function words, from which a text counts as being in their language
MASK_CHARACTER = "\u01c0"  # an uncased letter, so that a masked term is a word but never part of another term

HAS_UNSPACED = regex.compile(f"[{UNSPACED_CHARACTERS}]")
HANGUL = regex.compile(r"\p{Hangul}")
_SPACED_LETTER = regex.compile(rf"[\p{{L}}--[{UNSPACED_CHARACTERS}]]", regex.V1)
_NON_CONTENT_WORDS = STOP_WORDS | FRAMING_WORDS
_ENGLISH_WORDS = STOP_WORDS.difference(["und", "der", "die", "das", "et", "le", "la", "les", "de", "el", "y"])
_HIRAGANA_WORD = regex.compile(r"\p{Hiragana}+")
_SENTENCE_END = regex.compile(r"[.!?]\s+|[\n。\uff01\uff1f]")
_DATE_TOKEN = regex.compile(rf"\d+|[年月日년월일]|[[\p{{L}}\p{{M}}]--[{UNSPACED_CHARACTERS}]]+", regex.V1)
_IDENTIFIER = regex.compile(
    r"[\w.+-]+@\w[\w.-]*\w|\bhttps?://\S*\w|\b(?=[\w-]*\d)[A-Za-z][A-Za-z0-9-]*\w|\b[A-Z]{1,3}(?:[+#]+|-)(?!\w)",
    regex.ASCII,
)
_QUANTITY = regex.compile(rf"\p{{Sc}}?(?:{NUMBER.pattern})%?")
_CAPITALIZED_WORD = regex.compile(r"(?<![\p{Ll}\p{Lu}])\p{Lu}[\p{Ll}\p{Lu}\p{M}]*")
_CAPITALIZED_RUN = regex.compile(rf"{_CAPITALIZED_WORD.pattern}(?:[ '’-]{_CAPITALIZED_WORD.pattern})*")
_COPULA = regex.compile(r" (?:is|was|are|were)\b")


@dataclass(frozen=True)
class Term:
    """The characters from `start` to `stop` of a text."""

    kind: FactKind
    start: int
    stop: int


@lru_cache(1 << 16)
def _get_content_stem(word: str) -> str | None:
    """Return the stem of a folded word, or None if it is a stop word, a framing word or punctuation."""
    if word in _NON_CONTENT_WORDS or not word[0].isalnum() or _HIRAGANA_WORD.fullmatch(word):
        return None
    # Truncation removes Korean particles and most case endings.
    return load_stemmer()(word) if word.isascii() else word[: 2 if HANGUL.match(word) else 6]


def extract_stems(text: str) -> set[str]:
    """Return the stems of the content words of `text`."""
    folded = fold_text(text)
    words = segment_words(folded) if HAS_UNSPACED.search(folded) else tokenize_words(folded)
    return set(filter(None, map(_get_content_stem, words)))


def find_foreign_function_stems(text: str) -> set[str]:
    """Return the stems of the function words of the language of `text`, or none if it is English or has no list."""
    words = set(tokenize_words(fold_text(text)))
    function_words = max(FOREIGN_FUNCTION_WORDS, key=lambda candidates: len(candidates & words))
    foreign_count = len(words & (function_words - _ENGLISH_WORDS))
    is_foreign = foreign_count >= MIN_FOREIGN_WORD_COUNT and foreign_count > len(
        words & (_ENGLISH_WORDS - function_words)
    )
    return extract_stems(" ".join(function_words & words)) if is_foreign else set()


def has_new_stem(text: str, excluded_stems: AbstractSet[str]) -> bool:
    return not extract_stems(text) <= excluded_stems


def find_sentences(text: str) -> list[Span]:
    """Return consecutive spans that cover `text`, each with its closing punctuation and whitespace."""
    stops = [match.end() for match in _SENTENCE_END.finditer(text)]
    return [(start, stop) for start, stop in zip([0, *stops], [*stops, len(text)], strict=True) if start < stop]


def _is_word_boundary(text: str, index: int) -> bool:
    pair = text[max(0, index - 1) : index + 1]
    return len(pair) < 2 or not (pair.isdecimal() or all(map(_SPACED_LETTER.match, pair)))


def find_occurrence(text: str, phrase: str) -> int | None:
    """Return the offset of the first occurrence of `phrase` that is not inside a longer word or number."""
    start = text.find(phrase)
    while start >= 0 and not (_is_word_boundary(text, start) and _is_word_boundary(text, start + len(phrase))):
        start = text.find(phrase, start + 1)
    return start if start >= 0 else None


def mask_terms(text: str, terms: list[Term]) -> str:
    """Return `text` with `terms` overwritten, so that all other spans stay valid."""
    characters = list(text)
    for term in terms:
        characters[term.start : term.stop] = MASK_CHARACTER * (term.stop - term.start)
    return "".join(characters)


def _trim_date(text: str, tokens: list[Span]) -> Span:
    """Return the span of a date without the prepositions that `parse_dates` accepts around it."""
    dates = parse_dates(text[tokens[0][0] : tokens[-1][1]])
    while len(tokens) > 1 and parse_dates(text[tokens[1][0] : tokens[-1][1]]) == dates:
        tokens = tokens[1:]
    while len(tokens) > 1 and text[tokens[-1][0] - 1].isspace():
        if parse_dates(text[tokens[0][0] : tokens[-2][1]]) != dates:
            break
        tokens = tokens[:-1]
    return tokens[0][0], tokens[-1][1]


def _find_dates(text: str) -> Iterator[Span]:
    tokens, index = [match.span() for match in _DATE_TOKEN.finditer(text)] if regex.search(r"\d", text) else [], 0
    has_digits = [text[start].isdecimal() for start, _ in tokens]
    while index < len(tokens):
        for last in reversed(range(index + 1, min(index + MAX_DATE_TOKENS, len(tokens)))):
            if any(has_digits[index : last + 1]) and parse_dates(text[tokens[index][0] : tokens[last][1]]):
                yield _trim_date(text, tokens[index : last + 1])
                index = last
                break
        index += 1


def _find_phone_numbers(text: str) -> Iterator[Span]:
    return ((match.end() - len(match[0].lstrip()), match.end()) for match in PHONE_NUMBER.finditer(text))


def _find_names(text: str, excluded_stems: AbstractSet[str]) -> Iterator[Span]:
    for sentence_start, sentence_stop in find_sentences(text):
        for run in _CAPITALIZED_RUN.finditer(text, sentence_start, sentence_stop):
            words = list(_CAPITALIZED_WORD.finditer(text, *run.span()))
            # The first word of a sentence is capitalized whether or not it is a name.
            is_first_word = len(words) == 1 and not tokenize_words(text[sentence_start : run.start()])
            if is_first_word and not _COPULA.match(text, run.end()):
                continue
            for is_name, group in groupby(words, lambda word: has_new_stem(word[0], excluded_stems)):
                parts = list(group)
                if is_name and parts[-1].end() - parts[0].start() > 1:
                    yield parts[0].start(), parts[-1].end()


def find_key_terms(text: str, excluded_stems: AbstractSet[str]) -> list[Term]:
    """Return the disjoint parts of `text` that are facts by themselves. Names omit the words of `excluded_stems`."""
    finders: list[tuple[FactKind, Callable[[str], Iterator[Span]]]] = [
        (FactKind.DATE, _find_dates),
        (FactKind.IDENTIFIER, lambda remainder: (match.span() for match in _IDENTIFIER.finditer(remainder))),
        (FactKind.IDENTIFIER, _find_phone_numbers),
        (FactKind.NUMBER, lambda remainder: (match.span() for match in _QUANTITY.finditer(remainder))),
        (FactKind.NAME, partial(_find_names, excluded_stems=excluded_stems)),
    ]
    terms: list[Term] = []
    for kind, find_spans in finders:
        terms += [Term(kind, *span) for span in find_spans(mask_terms(text, terms))]
    return terms
