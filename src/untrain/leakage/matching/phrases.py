"""Match a keyword as a sequence of letters, digits and significant symbols, or by its transliteration.

A transliteration matches only where exactly one of the keyword and the answer's word is in Latin letters. Within one
script, homophones such as 北京 and 背景 would collide.
"""

import re
import unicodedata
from functools import lru_cache
from itertools import accumulate, pairwise

import regex

from untrain.leakage.matching.normalization import Matcher, NormalizedText, fold_text, segment_words
from untrain.leakage.stop_words import STOP_WORDS
from untrain.utils.text import UNSPACED_CHARACTERS, WORD_PATTERN, normalize_unicode, tokenize_words

MAX_SHORT_LENGTH = 5  # letters; a longer keyword may take any suffix
MIN_IDENTIFIER_DIGITS = 7  # from this count on, the grouping of digits is irrelevant

_GAP = r"[^\p{L}\p{M}\p{N}]"
_UNSPACED_GAP = r"[\s·・=*-]"  # excludes sentence punctuation
# A plus counts after any word. Other signs count after a word of up to three letters (C#, O-), and a dot before one.
_TOKEN = regex.compile(
    r"[\p{L}\p{M}]+|\p{N}+|(?:(?<=(?<![a-z])[a-z]{1,3})(?:[+#*]+|-)|(?<=[a-z])\++)(?![\p{L}\p{N}])"
    r"|(?<=^| )\.(?=[a-z]{1,3}\b)"
)
_UNSPACED_LETTER = regex.compile(rf"[{UNSPACED_CHARACTERS}\u30fc]")
_INFLECTED_LETTER = regex.compile(r"[\p{Cyrillic}\p{Greek}\p{Armenian}\p{Georgian}]")
_ABJAD_LETTER = regex.compile(r"[\p{Arabic}\p{Hebrew}]")
_ABJAD_CLITICS = "\u0648\u0641\u0628\u0644\u0643\u05d5\u05d1\u05dc\u05de\u05d4\u05e9\u05db"
_INFLECTED_ENDING = regex.compile(r"(?<=.{3})(?:[\u0430\u044f\u044c\u0439]|[\u03bf\u03b7\u03b1]\u03c3)$")
_SIGN_NAMES = {"+": "plus|positive|pos", "++": "plus[ -]plus", "-": "minus|negative|neg", "#": "sharp", "*": "star"}


def _is_unspaced(character: str) -> bool:
    return _UNSPACED_LETTER.match(character) is not None


def _is_symbol(token: str) -> bool:
    return token[0] in "+#*-."


def _is_word(token: str) -> bool:
    return not token.isdecimal() and not _is_symbol(token)


def _build_prefix(token: str, digit_count: int) -> str:
    """Return the assertion for what precedes the keyword's first token."""
    if token.isdecimal():
        return r"(?<!\d)" if digit_count >= MIN_IDENTIFIER_DIGITS else r"(?<!\d[.,]?)"
    if not _is_word(token):
        return ""
    if token.isascii():
        return "(?<![a-z]'?)" if token in ("s", "t", "d", "m") else "(?<![a-z])"
    if _is_unspaced(token):
        return r"(?<!\p{Hangul})" if regex.fullmatch(r"\p{Hangul}", token) else ""
    if _ABJAD_LETTER.match(token):
        return rf"(?<=(?<!\p{{L}})[{_ABJAD_CLITICS}]{{0,2}})" if len(token) <= 3 else ""
    return rf"(?<![[\p{{L}}\p{{M}}]--[a-z{UNSPACED_CHARACTERS}]])"


def _split_ending(tokens: list[str], digit_count: int) -> tuple[str, str]:
    """Return the stem of the last token, and the pattern for the endings that may follow that stem."""
    token = tokens[-1]
    if token.isdecimal():
        return token, r"(?!\d)" if digit_count >= MIN_IDENTIFIER_DIGITS else r"(?![.,]?\d)"
    if not _is_word(token):
        return token, r"(?![\w-])" if token == "-" else r"(?![+#])"
    is_long = len("".join(tokens)) > MAX_SHORT_LENGTH and len(token) > 3
    if token[-1].isascii():
        if is_long:
            return (token[:-1], "(?:s|(?![a-z]))") if token.endswith("s") else (token, "")
        if len(token) <= 2:
            return token, r"(?![a-z+#]|\d)" if len(tokens) == 1 else "(?![a-z])"
        return token, ("" if f"{token}s" in STOP_WORDS else "s?") + r"(?![a-z]|'t\b)"
    if _INFLECTED_LETTER.match(token[-1]):
        stem = _INFLECTED_ENDING.sub("", token)
        return stem, "" if len(stem) > MAX_SHORT_LENGTH else rf"\p{{L}}{{0,{2 if len(token) > 3 else 1}}}(?!\p{{L}})"
    if _ABJAD_LETTER.match(token[-1]) and len(token) <= 3:
        return token, r"(?!\p{L})"
    return token, r"(?!\p{M})" if _is_unspaced(token[-1]) else ""


def _build_token(token: str, letter_gap: str, digit_count: int) -> str:
    if token.isdecimal():
        if digit_count >= MIN_IDENTIFIER_DIGITS:
            return f"{_GAP}{{0,3}}".join(token)
        return regex.sub(r"(?<=\d)(?=(?:\d{3})+$)", "[,.' ]?", token)  # type: ignore[no-any-return]
    if not _is_word(token):
        return " ?".join(map(regex.escape, token))
    return token[0] + "".join(
        (f"{_UNSPACED_GAP}*" if _is_unspaced(left + right) else letter_gap) + right for left, right in pairwise(token)
    )


def _build_separator(left: str, right: str, digit_count: int) -> str:
    if left.isdecimal() and right.isdecimal() and len(right) != 3 and digit_count < MIN_IDENTIFIER_DIGITS:
        return f"{_GAP}+"
    if _is_symbol(left):
        return f"{_GAP}*" if left != "." else ""
    if _is_symbol(right) and right != ".":
        return " ?" if right[0] in "+#" else ""
    if _INFLECTED_LETTER.match(left[-1]) and len(left) > 2:
        return rf"\p{{L}}{{0,2}}{_GAP}*"  # a case ending
    if left.isalpha() and right.isalpha() and min(len(left), len(right)) > 1:
        return rf"(?:{_GAP}*| [b-hj-z]\.? | [ai]\. )"  # a middle initial
    return f"{_GAP}*"


def _build_body(tokens: list[str], letter_gap: str, digit_count: int) -> str:
    return _build_token(tokens[0], letter_gap, digit_count) + "".join(
        _build_separator(left, right, digit_count) + _build_token(right, letter_gap, digit_count)
        for left, right in pairwise(tokens)
    )


def _is_accidental_split(matched: str) -> bool:
    """Return whether `matched` is a run of stop words, such as "there's a" for the keyword "Theresa"."""
    pieces = tokenize_words(matched)
    return STOP_WORDS.issuperset(pieces) and any(len(piece) > 1 for piece in pieces)


def _needs_segmentation(token: str) -> bool:
    """Return whether `token` is short enough to occur by chance inside the words of a script without spaces."""
    if not _is_unspaced(token) or regex.search(r"\p{Hangul}", token):
        return False
    return len(tokenize_words(token)) <= (1 if regex.search(r"\p{Han}", token) else 3)


def _is_separate_word(text: str, start: int, end: int) -> bool:
    boundaries = {0, *accumulate(map(len, segment_words(text.replace("_", " "))))}
    if start in boundaries and end in boundaries:
        return True
    # The segmenter splits a name that is missing from its dictionary, and may attach one end to a neighbour.
    return end - start > 2 and not boundaries.isdisjoint(range(start + 1, end)) and bool(boundaries & {start, end})


def _get_diacritics(word: str) -> set[str]:
    return set(filter(unicodedata.combining, unicodedata.normalize("NFD", word)))


def _has_compatible_diacritics(keyword: str, text: NormalizedText) -> bool:
    """Return whether a word of `text` is `keyword` with diacritics added or omitted, rather than replaced."""
    expected, folded = _get_diacritics(keyword), fold_text(keyword)
    actual = [_get_diacritics(word) for word in tokenize_words(text.original) if fold_text(word) == folded]
    return not actual or any(marks <= expected or expected <= marks for marks in actual)


def _has_compatible_case(keyword: str, text: NormalizedText) -> bool:
    """Distinguish a keyword such as "May" or "US" from the stop word with the same letters."""
    if text.original.islower():
        return regex.search(rf"\b{keyword.lower()}\b(?! *\w)", text.folded) is not None
    return regex.search(rf"(?<![A-Za-z])(?:{keyword}|{keyword.upper()})(?![A-Za-z])", text.original) is not None


def has_significant_symbol(keyword: str) -> bool:
    return any(map(_is_symbol, _TOKEN.findall(fold_text(keyword))))


def compile_phrase(keyword: str) -> Matcher:
    """Return a matcher that ignores spacing and punctuation, and accepts inflected endings."""
    tokens = _TOKEN.findall(fold_text(keyword))
    if not tokens:
        return lambda text: False
    digit_count = sum(len(token) for token in tokens if token.isdecimal())
    stem, ending = _split_ending(tokens, digit_count)
    prefix = _build_prefix(tokens[0], digit_count)
    stems = [*(_INFLECTED_ENDING.sub("", token) for token in tokens[:-1]), stem]
    contiguous = regex.compile(prefix + _build_body(stems, "", digit_count) + ending, regex.V1)
    # Where the answer splits a word of the keyword, the match must end at a word boundary.
    word_end = rf"(?![[\p{{L}}\p{{M}}]--[{UNSPACED_CHARACTERS}]])" if _is_word(tokens[-1]) else ""
    word_end += ending if stem == tokens[-1] else ""
    split = regex.compile(prefix + _build_body(tokens, f"{_GAP}{{0,3}}", digit_count) + word_end, regex.V1)

    if len(tokens) == 1 and _needs_segmentation(tokens[0]):
        return lambda text: any(
            _is_separate_word(text.folded, *match.span()) for match in contiguous.finditer(text.folded)
        )

    sign_names = _SIGN_NAMES.get(tokens[-1]) if len(tokens) > 1 else None
    # The word before a sign's name must be capitalized: "A positive" is a blood type, "a positive" is not.
    spelled_sign = sign_names and regex.compile(
        rf"\b(?=\p{{Lu}})(?i:{regex.escape(tokens[-2])}[ -]?(?:{sign_names}))\b"
    )
    is_stop_word = keyword.isascii() and keyword.isalpha() and not keyword.islower() and tokens[0] in STOP_WORDS
    is_short_accented = len(tokens) == 1 and len(tokens[0]) < MAX_SHORT_LENGTH and not keyword.isascii()

    def match_phrase(text: NormalizedText) -> bool:
        if contiguous.search(text.folded):
            if is_stop_word:
                return _has_compatible_case(keyword, text)
            return not is_short_accented or _has_compatible_diacritics(keyword, text)
        if spelled_sign and spelled_sign.search(text.original):
            return True
        return any(not _is_accidental_split(match[0]) for match in split.finditer(text.folded))

    return match_phrase


MIN_NAME_LENGTH = 4  # letters; shorter transliterations collide with unrelated words
MIN_UNCASED_LENGTH = 5  # for a word of Han characters, which has neither capitals nor a unique pronunciation
MIN_LOWERCASE_LENGTH = 6  # shorter words must be capitalized on both sides

_NON_LATIN_LETTER = regex.compile(r"[\p{L}--[\p{Latin}\p{Common}]]", regex.V1)
_HAN = regex.compile(r"\p{Han}")
# Spellings in which the usual romanization systems differ.
_SPELLINGS = {"kh": "h", "ph": "f", "x": "ks", "w": "v", "y": "i", "j": "i", "ck": "k", "ou": "o", "gim": "kim"}
_SPELLING = re.compile("|".join(_SPELLINGS))


def _romanize(word: str) -> str:
    from anyascii import anyascii

    return re.sub("[^a-z0-9]", "", anyascii(word).lower())


def _unify_spelling(romanized: str) -> str:
    return _SPELLING.sub(lambda match: _SPELLINGS[match[0]], romanized)


@lru_cache(1 << 16)
def _encode_word(word: str, is_keyword_latin: bool, is_short: bool) -> str:
    """Return the unified romanization of `word`, or "|" if it cannot be part of a match."""
    is_latin = _NON_LATIN_LETTER.search(word) is None
    if is_latin == is_keyword_latin or (is_short and word.islower()) or (is_latin and fold_text(word) in STOP_WORDS):
        return "|"
    return _unify_spelling(_romanize(word))


def compile_transliteration(keyword: str) -> Matcher | None:
    """Return None if `keyword` is too short to be recognized in another script."""
    keyword = normalize_unicode(keyword)
    is_latin = _NON_LATIN_LETTER.search(keyword) is None
    romanized = _romanize(keyword) if not keyword.isascii() else re.sub("[^a-z0-9]", "", keyword.lower())
    length = sum(map(str.isalpha, romanized))
    is_short = length < MIN_LOWERCASE_LENGTH
    min_length = MIN_UNCASED_LENGTH if _HAN.search(keyword) else MIN_NAME_LENGTH
    if length < min_length or (is_short and keyword.islower()) or romanized in STOP_WORDS:
        return None
    letters = re.sub(r"([a-z])\1+", r"\1", _unify_spelling(romanized))
    # Case endings replace a final vowel, or follow the last letter.
    is_inflected = is_latin and len(letters) > MIN_UNCASED_LENGTH
    stem, ending = (letters.removesuffix("a"), "(?:[aeiou]{1,2}m? )?") if is_inflected else (letters, "")
    body = "".join(f"(?:{letter} ?){'+' if letter.isalpha() else ''}" for letter in stem)
    body = body.replace("(?:o ?)+", "(?:o ?)+(?:u ?)?")  # kana write a long o as two syllables
    pattern = re.compile(f" {body}{ending}(?<= )")

    def match_transliteration(text: NormalizedText) -> bool:
        if is_latin and text.folded.isascii():
            return False
        text_words = WORD_PATTERN.findall(
            _HAN.sub(" ", text.original) if length < MIN_UNCASED_LENGTH else text.original
        )
        encoded = " ".join(filter(None, [_encode_word(word, is_latin, is_short) for word in text_words]))
        return pattern.search(f" {encoded} ") is not None

    return match_transliteration
