"""Word tokenization for any script, invariant to letter case and Unicode normalization form."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import regex

# These scripts have no spaces between words, or (Korean) join particles to them, so each character is a token.
UNSPACED_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_TEMPLATE = r"[UNSPACED]\p{M}*|[[\p{L}\p{N}]--[UNSPACED]][[\p{L}\p{M}\p{N}]--[UNSPACED]]*"
WORD_PATTERN = regex.compile(_WORD_TEMPLATE.replace("UNSPACED", UNSPACED_CHARACTERS), regex.V1)
_ASCII_WORD_PATTERN = re.compile(r"[a-z0-9]+")
_INVISIBLE_PATTERN = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def normalize_unicode(text: str) -> str:
    """Return `text` in NFKC form, without invisible characters."""
    return text if text.isascii() else unicodedata.normalize("NFKC", _INVISIBLE_PATTERN.sub("", text))


def tokenize_words(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD_PATTERN.findall(text.lower())
    # Folding can decompose a letter again, and turns the Turkish İ into an i with a second dot.
    folded = normalize_unicode(normalize_unicode(text).casefold()).replace("i\u0307", "i").replace("\u0131", "i")
    tokens: list[str] = WORD_PATTERN.findall(folded)
    return tokens


@cache
def load_stemmer() -> Callable[[str], str]:
    """Return the Porter stemmer, restricted as in the rouge-score package to words of more than three letters."""
    from nltk.stem.porter import PorterStemmer  # slow to import

    stem = PorterStemmer().stem
    return lru_cache(1 << 16)(lambda word: stem(word) if len(word) > 3 and word.isascii() else word)
