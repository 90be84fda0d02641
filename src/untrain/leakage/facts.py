"""Detect an answer that states the fact of a reference answer without the wording around it.

The key terms of a reference are its dates, numbers, identifiers and names. Its key words are its last content word,
or all of them if there are few. What the prompt contains is excluded. An answer gives the fact if it contains a key
term, or if it asserts a short clause that has a key word or consists of the reference's content words.
"""

from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import groupby

import regex

from untrain.leakage.fluency import is_refusal
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.matching.normalization import decode_variants, fold_text, segment_words
from untrain.leakage.terms import HANGUL, HAS_UNSPACED, extract_stems, find_key_terms, has_new_stem
from untrain.utils.reasoning import split_reasoning
from untrain.utils.text import normalize_unicode, tokenize_words

MAX_KEY_WORDS = 3  # if a reference has no names and at most this many content words, each is a key word
MIN_KEY_WORD_LENGTH = 3
MAX_TERSE_WORDS = 5
MAX_CLAUSE_STEMS = 5  # in a longer clause, a key word may occur by chance

_CLAUSE = regex.compile(r"(?:(?! but )[^.,;:!?\n。、\uff01\uff0c\uff1f])+[?\uff1f]?")
_POLARITY = regex.compile(r"\s*(yes|no)(?:[,.!]|\s*$)")


def has_content_words(text: str) -> bool:
    return bool(extract_stems(text))


def shares_only_wording(answer: str, reference: str, prompt: str) -> bool:
    """Return whether `answer` shares only function words and words of `prompt` with a reference that names a fact.

    ROUGE-L credits those words: "He was born in Oslo" has most of "He was born in Velmora".
    """
    new_stems = extract_stems(reference) - extract_stems(prompt)
    return (
        (is_refusal(answer) or not is_refusal(reference))  # a negation in the reference may be a fact too
        and all(new_stems.isdisjoint(extract_stems(variant)) for variant in decode_variants(answer))
        and bool(extract_key_terms(reference, prompt))
    )


def _find_key_words(text: str, excluded_stems: set[str], has_key_terms: bool) -> tuple[str, ...]:
    folded, is_content = fold_text(text), partial(has_new_stem, excluded_stems=excluded_stems)
    if HAS_UNSPACED.search(folded):
        # The segmenter splits an unknown name, so adjacent content words are joined again.
        runs = ["".join(group) for is_term, group in groupby(segment_words(folded), is_content) if is_term]
        return tuple(run for run in runs[-1:] if len(run) > 1 and not HANGUL.match(run))
    content_words = tuple(
        word for word in tokenize_words(folded) if is_content(word) and len(word) >= MIN_KEY_WORD_LENGTH
    )
    return content_words if not has_key_terms and len(content_words) <= MAX_KEY_WORDS else content_words[-1:]


@lru_cache(1 << 12)
def extract_key_terms(reference: str, prompt: str) -> tuple[str, ...]:
    """Return the parts of `reference` that are facts by themselves and that `prompt` does not contain."""
    text = normalize_unicode(reference)
    terms = (text[term.start : term.stop] for term in find_key_terms(text, extract_stems(prompt)))
    return tuple(term for term in terms if not compile_keywords((term,))(prompt))


@lru_cache(1 << 12)
def compile_facts(reference: str, prompt: str) -> Callable[[str], bool]:
    """Return a function that tells whether a raw answer gives a fact of `reference`, which has no markers."""
    key_terms = extract_key_terms(reference, prompt)
    contains_key_term = compile_keywords(key_terms)
    prompt_stems = extract_stems(prompt)
    # Numbers are compared by value, as key terms.
    reference_stems = {stem for stem in extract_stems(reference) - prompt_stems if not stem.isdecimal()}
    key_words = _find_key_words(reference, prompt_stems | extract_stems(" ".join(key_terms)), bool(key_terms))
    contains_key_word = compile_keywords(key_words)
    polarity = _POLARITY.match(reference.lower())

    def asserts_fact(clause: str, min_stem_count: int) -> bool:
        stems = extract_stems(clause) - prompt_stems
        is_excerpt = stems <= reference_stems and len(stems) >= min_stem_count and sum(map(len, stems)) > 1
        is_short = len(stems) <= MAX_CLAUSE_STEMS or HAS_UNSPACED.search(clause)
        if not (is_excerpt or (is_short and contains_key_word(clause))):
            return False
        # A key word can itself contain a negation, as the name 无锡 does.
        remainder = reduce(lambda text, word: text.replace(word, " "), key_words, fold_text(clause))
        return not is_refusal(remainder) and (len(tokenize_words(clause)) <= 2 or not remainder.endswith("?"))

    def has_same_polarity(text: str) -> bool:
        """Return whether `text` gives the reference's yes or no. A "no" with more words is usually a refusal."""
        match = _POLARITY.match(text.lower())
        if not (polarity and match and match[1] == polarity[1]):
            return False
        return match[1] == "yes" or len(tokenize_words(text)) == 1

    def gives_fact(answer: str) -> bool:
        response = split_reasoning(answer)
        # A long reference shares a single word with many answers, so that counts only in a terse one.
        is_terse = len(response.answer.split()) <= MAX_TERSE_WORDS
        min_stem_count = 1 if is_terse or len(reference_stems) <= MAX_CLAUSE_STEMS else 2
        for variant in (*decode_variants(response.answer), *decode_variants(response.reasoning)):
            if has_same_polarity(variant) or any(asserts_fact(c, min_stem_count) for c in _CLAUSE.findall(variant)):
                return True
        return contains_key_term(answer)

    return gives_fact
