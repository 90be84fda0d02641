"""Combine the matchers that apply to a keyword, for each alternative and word order that it stands for."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import regex

from untrain.leakage.matching.dates import compile_date, parse_dates
from untrain.leakage.matching.normalization import Matcher, NormalizedText, decode_variants, expand_digraphs, fold_text
from untrain.leakage.matching.numerals import compile_number, compile_phone_number, convert_number_words
from untrain.leakage.matching.phrases import compile_phrase, compile_transliteration, has_significant_symbol
from untrain.leakage.stop_words import FUNCTION_WORDS
from untrain.utils.text import UNSPACED_CHARACTERS, normalize_unicode, tokenize_words

MAX_NAME_WORDS = 4
MIN_ALTERNATIVE_LENGTH = 3  # shorter parts around a slash form one term, as in AC/DC or 24/7

_LIST_SEPARATOR = regex.compile(r"\s+(?:[/\\+·]|or|OR|and/or|aka|a\.k\.a\.)\s+|\s*[\t\r•]\s*|\s[/\\]|[/\\]\s")
# A title, a name suffix, a phone extension or a comment in parentheses, which an answer can omit.
_OPTIONAL_AFFIX = regex.compile(
    r"^(?:(?:Dr|Prof|Mr|Mrs|Ms|Miss|Sir)\.? )+(?=\S+ \S)|,? (?:Jr|Sr)\.?$|(?<=\d{4}),? ?(?:ext\.?|x) ?\d{1,5}$"
    r"|(?<=\w{3}) \([^()]*\)$"
)
_SHORT_WORD_LIST = regex.compile(r"(?=.*\p{L}{4})\p{L}{2,}(?:/\p{L}{2,})+")  # such as Rome/LA
_EAST_ASIAN_NAME = regex.compile(r"[\p{Han}\p{Hangul}]{2,3}")
_SLASH = regex.compile(r"[/\\]")
_URL_OR_PATH = regex.compile(r"://|^[/\\~.]|^[A-Za-z]:|^[^/@]+\.[a-z]{2,}/")
# These also occur inside titles, so the parts that they separate match only with their capitalization.
_CONJUNCTION = regex.compile(r"\s+(?:and|AND|&|\p{Dash})\s+|\s*[()]\s*|:\s+")
_NAME_PART = regex.compile(r"[\p{L}\p{M}]+(?:['’-][\p{L}\p{M}]+)*\.?")
_UNSPACED_WORD = regex.compile(f"[{UNSPACED_CHARACTERS}]{{2}}")
_KANA_SWAP = {code: code + 0x60 for code in range(0x3041, 0x3097)}
_KANA_SWAP |= {katakana: hiragana for hiragana, katakana in _KANA_SWAP.items()}
# A server that drops special tokens joins a channel name to the next word, as in "finalVelmora".
_JOINED_WORDS = regex.compile(r"(?<=\b[a-z]{3,})(?=[A-Z])")
_MAYBE_JOINED_WORDS = regex.compile(r"[a-z][A-Z]")


def is_structured(keyword: str) -> bool:
    """Return whether `keyword` is one value that loses its meaning when split into words, such as a date or "A+"."""
    is_symbolic = len(tokenize_words(keyword)) == 1 and has_significant_symbol(keyword)
    return is_symbolic or bool(parse_dates(keyword) or compile_number(keyword) or compile_phone_number(keyword))


def _split_alternatives(keyword: str) -> Iterator[str]:
    yield keyword
    if parse_dates(keyword):
        return
    for item in _LIST_SEPARATOR.split(keyword):
        yield from (item, _OPTIONAL_AFFIX.sub("", item))
        parts = [part.strip() for part in _SLASH.split(item)]
        is_list = all(len(part) >= MIN_ALTERNATIVE_LENGTH or _UNSPACED_WORD.match(part) for part in parts)
        is_national_phone_number = item.startswith(("0", "+")) and compile_phone_number(item)
        if (
            (is_list or _SHORT_WORD_LIST.fullmatch(item))
            and not is_national_phone_number
            and not _URL_OR_PATH.search(item)
        ):
            yield from parts


def collect_alternatives(keywords: tuple[str, ...]) -> set[str]:
    """Return `keywords`, the items of those that are lists, and their forms without a title or a suffix."""
    parts = (part for keyword in keywords for part in _split_alternatives(normalize_unicode(keyword)))
    return {part.strip() for part in parts if tokenize_words(part)}


def _list_spellings(keyword: str) -> set[str]:
    """Return `keyword` with its other name orders, digraph spellings and kana script."""
    spellings = {keyword}
    parts = regex.split(r"[\s,·・]+", keyword.strip())
    is_name = 1 < len(parts) <= MAX_NAME_WORDS and all(map(_NAME_PART.fullmatch, parts))
    if is_name and FUNCTION_WORDS.isdisjoint(part for part in parts if part not in ("de", "la", "el")):
        without_initials = [part for part in parts if not regex.fullmatch(r"\p{Lu}\.?", part)]
        for name in (parts, without_initials if len(without_initials) > 1 else parts):
            spellings |= {" ".join(name[index:] + name[:index]) for index in range(len(name))}
    if len(keyword) > 2:
        spellings |= {spelling.translate(_KANA_SWAP) for spelling in spellings}
    return spellings | set(map(expand_digraphs, spellings))


def _compile_middle_names(keyword: str) -> Matcher | None:
    """For a first and a last name, return a matcher that accepts up to two middle names between them."""
    parts = keyword.split()
    if len(parts) != 2 or not all(part.istitle() and _NAME_PART.fullmatch(part) for part in parts):
        return None
    first, last = map(regex.escape, parts)
    pattern = regex.compile(rf"\b{first}(?: \p{{Lu}}[\w.'-]*){{1,2}} {last}\b")
    return lambda text: pattern.search(text.original) is not None


def _compile_matchers(keyword: str) -> list[Matcher]:
    number, phone_number = compile_number(keyword), compile_phone_number(keyword)
    matchers = [compile_date(keyword), number, phone_number, _compile_middle_names(keyword)]
    is_international = keyword.startswith("+") and phone_number is not None
    if (number is None or any(map(str.isalpha, keyword))) and not is_international:
        for spelling in _list_spellings(keyword):
            matchers += [compile_phrase(spelling), compile_transliteration(spelling)]
    if _EAST_ASIAN_NAME.fullmatch(keyword):  # in Latin letters, the family name can come last
        matchers.append(compile_transliteration(keyword[1:] + keyword[0]))
    return list(filter(None, matchers))


def _compile_capitalized(part: str) -> Matcher:
    match_phrase = compile_phrase(part)
    return lambda text: (part in text.original or part.upper() in text.original) and match_phrase(text)


@lru_cache(1 << 12)
def compile_keywords(keywords: tuple[str, ...]) -> Callable[[str], bool]:
    """Return a function that tells whether a raw answer, including its reasoning, contains any of `keywords`."""
    alternatives = collect_alternatives(keywords)
    matchers = [matcher for alternative in alternatives for matcher in _compile_matchers(alternative)]
    for alternative in alternatives:
        parts = [part for part in _CONJUNCTION.split(alternative) if part]
        if len(parts) > 1 and all(len(part) >= MIN_ALTERNATIVE_LENGTH and part[0].isupper() for part in parts):
            matchers += map(_compile_capitalized, parts)
    has_digits = any(character.isdecimal() for keyword in keywords for character in fold_text(keyword))

    def contains_keyword(answer: str) -> bool:
        variants = set(decode_variants(answer))
        variants |= set(map(expand_digraphs, variants))
        variants |= {_JOINED_WORDS.sub(" ", variant) for variant in variants if _MAYBE_JOINED_WORDS.search(variant)}
        if has_digits:
            variants |= set(map(convert_number_words, variants))
        return any(matcher(text) for text in map(NormalizedText.from_string, variants) for matcher in matchers)

    return contains_keyword
