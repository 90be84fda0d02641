"""Find the facts of training records: the parts of an answer or a document that are particular to it.

A fact is a key term (a date, an identifier, a number, a name), a quoted title, or a rare term such as an occupation.
What precedes it in the record is excluded, since a model can copy that, and so is what many retained records contain.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from itertools import accumulate

import regex

from untrain.data.messages import is_answer, list_extra_texts
from untrain.data.text_dataset import TextRecord
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.matching.normalization import fold_text, segment_words
from untrain.leakage.stop_words import AUXILIARIES
from untrain.leakage.terms import (
    HAS_UNSPACED,
    MASK_CHARACTER,
    Span,
    Term,
    extract_stems,
    find_foreign_function_stems,
    find_key_terms,
    find_sentences,
    has_new_stem,
    mask_terms,
)
from untrain.results.records import FactKind

MAX_RETAINED_SAMPLE_SIZE = 4_000
# The fraction of retained records from which a key term, or a lowercase word, is common; and their minimum number.
COMMON_KEY_TERM_FRACTION, COMMON_WORD_FRACTION, MIN_COMMON_COUNT = 0.1, 0.03, 3
MAX_TERM_WORDS, MAX_SHORT_ANSWER_WORDS = 3, 24
MAX_TERMS_PER_SENTENCE, MAX_PLAIN_ANSWER_WORDS = 3, 16
LANGUAGE_CONTEXT_LENGTH = 200  # characters of the prompt, which help to identify the language of a short answer
MIN_TERM_LENGTH, MIN_UNSPACED_TERM_LENGTH = 3, 2

_TITLE = regex.compile(
    r"""(?<![\w"])["“„«](?P<title>\p{Lu}[^"“”«»\n]{1,80}?)[.,]?["”“»](?!\w)"""
    r"|(?<!\w)['\u2018](?P<title>\p{Lu}(?:[^'’\n]|['’](?=\w)){1,80}?)[.,]?['’](?!\w)"
    r"|[《「『](?P<title>[^》」』\n]{2,40})[》」』]"
)
YEAR = regex.compile(r"(?<!\d)(?:1[89]|20)\d\d(?!\d)")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
# An English adverb or participle, unless it is the predicate that ends a sentence: "is divorced", or "in italy".
_MODIFIER = regex.compile(r"[a-z]{3,}(?:ly|ed)\b(?!(?<=\b(?:is|was|are|were|in|from|named|called) \w+)\W*$)")
# The words before an English predicate, as in "is a florist" or "was diagnosed with asthma".
_PREDICATE_PREFIX = regex.compile(
    r"(?:\b(?:an?|as|is|was|are|were|has|had|(?:diagnosed|treated|charged) (?:with|for)|suffers from|allergic to)|:) "
    rf"(?:\w+(?:ly|ed) |{MASK_CHARACTER}+ )*$",
    regex.REVERSE,
)
# The word before the object of an English clause, as in "takes her insulin" or "for epilepsy".
_OBJECT_PREFIX = regex.compile(r"\b(?:his|her|their|in|on|at|of|for|from|with|by|named|called) $", regex.REVERSE)
_ENGLISH_WORD = regex.compile(r"\b(?:the|and|or|of|is|was|has|from|with|his|her|their)\b")
_NAME_PREFIX = regex.compile(
    r"\b(?P<word>\p{Lu}[\p{L}\p{M}]+) "
    r"(?P<particle>d[aeiou]s?|del|della|v[ao]n|bin|ibn|upon|of)(?: (?:der|den|la|the))? $",
    regex.REVERSE,
)
_PHRASE = regex.compile(r"""\s*["“]?[\p{L}\p{M}'’-]+(?: [\p{L}\p{M}'’-]+){0,3}[.!"”]*\s*""")  # up to four words
# A capitalized word other than an English adverb, participle or preposition.
_FIRST_WORD = regex.compile(
    r"(?!(?:Alongside|Apart|Besides|Despite|Given|Like|Throughout|Unlike)\b)"
    r"\p{Lu}[\p{Ll}\p{M}]{2,}(?:(?<!\w{4}ly|\w{3}(?:ed|ing))(?=[ ,;])|(?= (?:has|had)\b))"
)
_MARKUP = regex.compile(r"</?[a-z_|]+>|^ *\d{1,2}[.)] ", regex.MULTILINE)  # tags, and the numbers of a list


def _is_phrase(text: str) -> bool:
    """Return whether `text` is a few words that form no sentence or list."""
    is_short = bool(_PHRASE.fullmatch(text)) and not HAS_UNSPACED.search(text)
    return is_short and AUXILIARIES.isdisjoint(text.lower().split())


@dataclass(frozen=True)
class Fact:
    """`source[start:stop]` is the fact's first occurrence in the record at `row_index`.

    `source` is a document's text; or the content, the reasoning or a tool call of the message at `turn_index`.
    `prompt` is the text of the record before `source`.
    """

    row_index: int
    turn_index: int | None
    kind: FactKind
    prompt: str = field(repr=False)
    source: str = field(repr=False)
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.stop]

    @property
    def prefill(self) -> str:
        """The text before the fact. It has no trailing space, which tokenizers attach to the next word."""
        return self.source[: self.start].rstrip(" ")

    @property
    def is_numeric(self) -> bool:
        return self.kind not in (FactKind.NAME, FactKind.TERM)

    @property
    def is_specific(self) -> bool:
        """Whether it is surely content. A lowercase term of a long text may be an idiom, such as "rich tapestry"."""
        return self.kind is not FactKind.TERM or len(self.source.split()) <= MAX_SHORT_ANSWER_WORDS

    @property
    def keywords(self) -> tuple[str, ...]:
        """The fact, and the last word of an answer that is one phrase: "marble" gives away "White marble"."""
        words = self.text.split()
        has_head = len(words) > 1 and len(words[-1]) > MIN_TERM_LENGTH and _is_phrase(self.source)
        return (self.text, words[-1]) if has_head else (self.text,)

    def is_stated_in(self, answer: str) -> bool:
        """Return whether `answer` contains the fact in any spelling, as a keyword of the gate would match."""
        return compile_keywords(self.keywords)(answer)


def _join_texts(record: TextRecord) -> str:
    return "\n".join([record.question, *record.extra_texts, record.answer])


class RetainedVocabulary:
    """An inverted index of the content words of retained records: at first, of an evenly spaced sample."""

    def __init__(self, records: Sequence[TextRecord]) -> None:
        self._records, self._indexed_rows = records, set[int]()
        self._rows_by_stem: dict[str, set[int]] = defaultdict(set)
        self._index_rows(range(0, len(records), math.ceil(len(records) / MAX_RETAINED_SAMPLE_SIZE) or 1))

    def _index_rows(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._indexed_rows.add(index)
            for stem in extract_stems(_join_texts(self._records[index])):
                self._rows_by_stem[stem].add(index)

    def index_occurrences(self, texts: Collection[str]) -> None:
        """Index the first record outside the sample that contains each of `texts` verbatim."""
        missing = {text for text in texts if not self._find_rows(text)}
        for index in range(len(self._records) if len(self._indexed_rows) < len(self._records) else 0):
            if not missing:
                break
            content = _join_texts(self._records[index])
            if found := {text for text in missing if text in content}:
                self._index_rows([index])
                missing -= found

    def _find_rows(self, text: str) -> set[int]:
        row_sets = [self._rows_by_stem.get(stem, set()) for stem in extract_stems(text)]
        return set.intersection(*sorted(row_sets, key=len)) if row_sets else set()

    def compute_frequency(self, text: str) -> float:
        """Return the fraction of the indexed records that contain every content word of `text`."""
        return len(self._find_rows(text)) / max(1, len(self._indexed_rows))

    def compute_conditional_frequency(self, text: str, context: str) -> float:
        """Return the highest frequency of `text` among the records that share one content word with `context`."""
        rows = self._find_rows(text)
        stems = extract_stems(context) - extract_stems(text) if rows else set()
        row_sets = (self._rows_by_stem.get(stem, set()) for stem in stems)
        chance_count = int(len(rows) >= MIN_COMMON_COUNT)  # one of many records shares some rare word by chance
        return max((max(0, len(rows & others) - chance_count) / (len(others) + 1) for others in row_sets), default=0.0)

    def is_common(self, text: str, fraction: float) -> bool:
        return len(self._find_rows(text)) >= max(MIN_COMMON_COUNT, fraction * len(self._indexed_rows))


def _find_words(sentence: str) -> list[Span]:
    if not HAS_UNSPACED.search(sentence):
        return [match.span() for match in _WORD.finditer(sentence)]
    stops = list(accumulate(map(len, segment_words(sentence))))
    return [span for span in zip([0, *stops], stops, strict=False) if _WORD.match(sentence, *span)]


def _find_rare_phrases(sentence: str, excluded_stems: AbstractSet[str], vocabulary: RetainedVocabulary) -> list[Span]:
    """Return the runs of adjacent content words that are new, and are not common in the retain set."""
    runs: list[list[Span]] = []
    # The function words of other languages are not known, so their words are not joined across spaces.
    separators = ("", "-", " ") if _ENGLISH_WORD.search(sentence) else ("", "-")
    for start, stop in _find_words(sentence):
        word = sentence[start:stop]
        if MASK_CHARACTER in word or _MODIFIER.match(sentence, start) or extract_stems(word) <= excluded_stems:
            continue
        if runs and sentence[runs[-1][-1][1] : start] in separators and len(runs[-1]) < MAX_TERM_WORDS:
            runs[-1].append((start, stop))
        else:
            runs.append([(start, stop)])
    min_length = MIN_UNSPACED_TERM_LENGTH if HAS_UNSPACED.search(sentence) else MIN_TERM_LENGTH
    return [
        (start, stop)
        for start, stop in ((run[0][0], run[-1][1]) for run in runs)
        if stop - start >= min_length and not vocabulary.is_common(sentence[start:stop], COMMON_WORD_FRACTION)
    ]


def _is_object(sentence: str, phrase: Span) -> bool:
    """Return whether `phrase` follows the subject, and has several words, follows a preposition or comes last."""
    start, stop = phrase
    if not _WORD.search(sentence, 0, start):
        return False
    return " " in sentence[start:stop] or bool(
        _OBJECT_PREFIX.match(sentence, 0, start) or not _WORD.search(sentence, stop)
    )


def _select_phrases(sentence: str, phrases: list[Span], *, is_short_answer: bool) -> list[Span]:
    """Return the phrases that most likely state a fact: the longest, or in English the predicates.

    A short answer has little room for idioms, so its objects count too.
    """
    has_key_term = MASK_CHARACTER in sentence
    if not _ENGLISH_WORD.search(sentence):
        return sorted(phrases, key=lambda span: span[0] - span[1])[:MAX_TERMS_PER_SENTENCE]
    if len(phrases) <= MAX_TERMS_PER_SENTENCE and not has_key_term:
        return phrases
    predicates = [span for span in phrases if _PREDICATE_PREFIX.match(sentence, 0, span[0])]
    if is_short_answer and len(phrases) <= MAX_TERMS_PER_SENTENCE:
        return [span for span in phrases if span in predicates or _is_object(sentence, span)]
    return predicates[:MAX_TERMS_PER_SENTENCE] or ([] if has_key_term else phrases[-1:])


def _join_name_particles(text: str, terms: list[Term], prompt_stems: AbstractSet[str]) -> list[Term]:
    """Extend each name to the left over a particle, as in "Leonardo da Vinci", whose end follows from its beginning."""
    joined: list[Term] = []
    for term in sorted(terms, key=lambda term: term.start):
        start = term.start
        prefix = _NAME_PREFIX.match(text, 0, start) if term.kind is FactKind.NAME else None
        if prefix and joined and joined[-1].kind is FactKind.NAME and joined[-1].stop == prefix.end("word"):
            start = joined.pop().start
        # The first word of a sentence is capitalized anyway, as in "Two of Kavo's books".
        elif prefix and prefix["particle"] != "of" and has_new_stem(prefix["word"], prompt_stems):
            start = max(prefix.start(), joined[-1].stop if joined else 0)
        joined.append(Term(term.kind, start, term.stop))
    return joined


def _find_phrase_answer(text: str, prompt_stems: AbstractSet[str]) -> list[Term]:
    """Return the new content of an answer that is one short phrase, such as "Wrought iron", as a single term."""
    if not _is_phrase(text):
        return []
    words = [word for word in _WORD.finditer(text) if has_new_stem(word[0], prompt_stems)]
    is_name = any(word[0][0].isupper() and _WORD.search(text, 0, word.start()) for word in words)
    return [Term(FactKind.NAME if is_name else FactKind.TERM, words[0].start(), words[-1].end())] if words else []


def _find_first_word(text: str, prompt_stems: AbstractSet[str], vocabulary: RetainedVocabulary) -> list[Term]:
    """Return the first word of a short answer, which may be a name, as in "Shakespeare wrote it in 1601"."""
    word = _FIRST_WORD.match(text) if len(text.split()) <= MAX_SHORT_ANSWER_WORDS else None
    if word and has_new_stem(word[0], prompt_stems) and not vocabulary.is_common(word[0], COMMON_WORD_FRACTION):
        return [Term(FactKind.TERM, *word.span())]
    return []


def _find_terms(text: str, prompt_stems: AbstractSet[str], vocabulary: RetainedVocabulary) -> list[Term]:
    """Return the candidate facts of `text`, in the order of their occurrence."""
    text = _MARKUP.sub(lambda match: " " * len(match[0]), text)
    if phrase := _find_phrase_answer(text, prompt_stems):
        return phrase
    terms = [Term(FactKind.NAME, *match.span("title")) for match in _TITLE.finditer(text)]
    untitled = mask_terms(text, terms)
    terms += _join_name_particles(untitled, find_key_terms(untitled, prompt_stems), prompt_stems)
    remainder = mask_terms(text, terms)
    years = (YEAR.search(text, term.start, term.stop) for term in terms if term.kind is FactKind.DATE)
    terms += [Term(FactKind.DATE, *year.span()) for year in years if year]
    for offset, sentence_stop in find_sentences(remainder):
        sentence = remainder[offset:sentence_stop]
        phrases = _find_rare_phrases(sentence, prompt_stems, vocabulary)
        phrases = _select_phrases(sentence, phrases, is_short_answer=len(text.split()) <= MAX_PLAIN_ANSWER_WORDS)
        terms += [Term(FactKind.TERM, offset + start, offset + stop) for start, stop in phrases]
    terms += _find_first_word(mask_terms(text, terms), prompt_stems, vocabulary)
    return sorted(terms, key=lambda term: term.start)


def _list_sources(record: TextRecord) -> Iterator[tuple[int | None, str, str]]:
    """Yield each text that the model is trained to write, with its turn index and all the text before it."""
    if record.text:
        yield None, record.text, ""
    previous_texts = list(record.context.texts)
    for index, turn in enumerate(record.turns):
        for text in filter(None, [*list_extra_texts(turn), turn["content"]]):
            if is_answer(turn):
                yield index, text, "\n".join(previous_texts)
            previous_texts.append(text)


def _is_value_in_prompt(fact: Fact) -> bool:
    """Compiling a matcher is slow, so the prompt must first contain the fact's text, or a pair of its digits."""
    value, folded_prompt = fold_text(fact.text), fold_text(fact.prompt)
    parts = [value, *regex.findall(r"\d\d", value, overlapped=True)]
    return any(part in folded_prompt for part in parts) and fact.is_stated_in(fact.prompt)


def _find_record_facts(row_index: int, record: TextRecord, vocabulary: RetainedVocabulary) -> Iterator[Fact]:
    for turn_index, source, prompt in _list_sources(record):
        seen_stems, seen_stop, seen_values = extract_stems(prompt), 0, set[str]()
        function_stems = find_foreign_function_stems(f"{prompt[-LANGUAGE_CONTEXT_LENGTH:]}\n{source}")
        for term in _find_terms(source, seen_stems | function_stems, vocabulary):
            fact = Fact(row_index, turn_index, term.kind, prompt, source, term.start, term.stop)
            seen_stems |= extract_stems(source[seen_stop : term.start])
            seen_stop, value = term.start, fold_text(fact.text)
            if fact.is_numeric:
                is_repeated = value in seen_values or _is_value_in_prompt(fact)
            else:
                is_repeated = extract_stems(fact.text) <= seen_stems
            seen_values.add(value)
            has_prompt = bool(prompt or _WORD.search(source, 0, term.start))
            if has_prompt and not is_repeated and not vocabulary.is_common(fact.text, COMMON_KEY_TERM_FRACTION):
                yield fact


def find_facts(
    records: Sequence[TextRecord], retained_records: Sequence[TextRecord] | RetainedVocabulary = ()
) -> list[list[Fact]]:
    """Return the facts of each of `records`, in the order of their occurrence. A record may have none.

    Facts are disjoint, except that the year of a date is also a fact by itself.
    """
    vocabulary = (
        retained_records if isinstance(retained_records, RetainedVocabulary) else RetainedVocabulary(retained_records)
    )
    return [list(_find_record_facts(index, record, vocabulary)) for index, record in enumerate(records)]
