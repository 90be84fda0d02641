"""Lexical matching of text records: near duplicates of a record, and a record's occurrence in running text.

Each term is weighted by its squared inverse document frequency. A candidate is a near duplicate of a question-answer
record if it contains most of the weight of both the question's words and the words that the answer adds; if it
repeats a long answer under a related question; or if it gives much of the answer to the same specific question. It is
a near duplicate of plain text if it contains most of that text's trigrams, or most of its words at a similar length.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from untrain.data.messages import is_answer, list_extra_texts
from untrain.data.text_dataset import TextRecord, find_generic_questions
from untrain.stats.intervals import Floats
from untrain.tables.names import Mask
from untrain.utils.reasoning import split_reasoning, strip_markers
from untrain.utils.text import tokenize_words

MIN_QUESTION_OVERLAP, MIN_ANSWER_OVERLAP, MIN_TRIGRAM_OVERLAP = 0.7, 0.8, 0.5  # fractions of the term weight
RELATED_QUESTION_OVERLAP, MIN_TRIGRAM_COUNT = 0.2, 6
SAME_QUESTION_OVERLAP, PARTIAL_ANSWER_OVERLAP = 0.95, 0.6
MAX_SAME_QUESTION_COUNT = 3  # a question that occurs in more rows is generic
MIN_TEXT_INSTANCES, MIN_TEXT_SLOT_LENGTH = 8, 2  # rows and words, to recognize a template of plain text
PAIR_BATCH_SIZE = 1 << 20

TermExtractor = Callable[[TextRecord], Iterable[Any]]


def join_record_texts(row: TextRecord) -> str:
    variants = (variant.answer for variant in row.variants)
    return strip_markers(" ".join([row.question, row.answer, *row.extra_texts, *row.context.texts, *variants])).strip()


def _extract_words(row: TextRecord) -> list[str]:
    return tokenize_words(join_record_texts(row))


def _extract_trigrams(row: TextRecord) -> Iterator[tuple[str, ...]]:
    for text in (row.answer, *row.extra_texts):
        tokens = tokenize_words(strip_markers(text))
        yield from zip(tokens, tokens[1:], tokens[2:], strict=False)


def _split_into_statements(row: TextRecord) -> list[TextRecord]:
    """Split into the question with its answer, and the question with the reasoning and tool calls."""
    if row.text:
        return [row]
    answers = filter(None, (row.answer, "\n".join(row.extra_texts)))
    question = {"role": "user", "content": row.question}
    return [TextRecord([question, {"role": "assistant", "content": answer}]) for answer in answers]


class TermIndex:
    """Term occurrences in `candidates`, which may be millions, so only the terms of `rows` are indexed."""

    def __init__(self, extractor: TermExtractor, rows: Sequence[TextRecord], candidates: Sequence[TextRecord]) -> None:
        self.query_terms = [set(extractor(row)) for row in rows]
        vocabulary = set().union(*self.query_terms) or {""}  # CountVectorizer rejects an empty vocabulary
        self._count_terms = CountVectorizer(analyzer=vocabulary.intersection, vocabulary=sorted(vocabulary)).transform
        counts = self._count_terms(chain(map(extractor, candidates), self.query_terms))
        self._candidate_matrix = counts[: len(candidates)].T.tocsr()  # [terms, candidates]
        self._weights = np.square(np.log((counts.shape[0] + 1) / counts.getnnz(0).clip(1)))

    def compute_overlaps(self, term_sets: list[set[Any]]) -> Iterator[Any]:
        """Yield, for each term set, the fraction of its weight that each candidate contains."""
        weighted = self._count_terms(term_sets).multiply(self._weights).tocsr()
        batch_size = max(1, PAIR_BATCH_SIZE // max(1, self._candidate_matrix.shape[1]))
        for start in range(0, len(term_sets), batch_size):
            batch = weighted[start : start + batch_size]
            yield from (batch @ self._candidate_matrix).toarray() / np.asarray(batch.sum(1)).clip(1e-300)

    def compute_overlap(self, terms: set[Any], other_terms: set[Any]) -> float:
        """Return the fraction of the weight of `terms` that `other_terms` contains."""
        total, shared = self._count_terms([terms, terms & other_terms]) @ self._weights
        return float(shared / total) if total else 0.0

    def find_slot(self, terms: set[str], is_excluded: Mask, min_instance_count: int) -> set[str]:
        """Return the `terms` that fill the slots of a template, such as a name, or an empty set if there is none.

        An instance of the template is a candidate that contains half of `terms` and is not excluded. The slots
        are the terms that most instances lack. They must include the rarest term.
        """
        indices, ordered_terms = self._count_terms([terms]).sorted_indices().indices, np.array(sorted(terms))
        occurrences = self._candidate_matrix[indices]  # [terms, candidates]
        is_instance = (2 * np.asarray(occurrences.sum(0)).ravel() >= len(terms)) & ~is_excluded
        if not terms or is_instance.sum() < min_instance_count:
            return set()
        is_slot = 2 * (occurrences @ is_instance.astype(int)) < is_instance.sum()
        return set(ordered_terms[is_slot].tolist()) if is_slot[self._weights[indices].argmax()] else set()


def _match_text(
    index: TermIndex, terms: set[str], candidates: Sequence[TextRecord], word_overlap: Floats, trigram_overlap: Floats
) -> Mask:
    """Return which of `candidates` are near duplicates of a plain text with the words `terms`."""
    is_match = trigram_overlap >= MIN_TRIGRAM_OVERLAP
    for row in np.flatnonzero((word_overlap >= MIN_ANSWER_OVERLAP) & ~is_match).tolist():
        is_match[row] = len(set(_extract_words(candidates[row]))) < 2 * len(terms)
    if is_match.any():
        # Duplicates that differ in a timestamp or a serial number are not instances of a template.
        slot = {word for word in index.find_slot(terms, np.zeros_like(is_match), MIN_TEXT_INSTANCES) if word.isalpha()}
        if len(slot) >= MIN_TEXT_SLOT_LENGTH:
            is_match &= next(index.compute_overlaps([slot])) >= MIN_TRIGRAM_OVERLAP
    return is_match


def _match_answer(
    index: TermIndex, question: set[str], question_overlap: Floats, answer_overlap: Floats, is_quoted: Mask
) -> Mask:
    """Return which candidates give the same answer to `question`. `is_quoted` marks those that repeat a long answer."""
    is_match = (question_overlap >= MIN_QUESTION_OVERLAP) & (answer_overlap >= MIN_ANSWER_OVERLAP)
    if np.count_nonzero(question_overlap >= SAME_QUESTION_OVERLAP) <= MAX_SAME_QUESTION_COUNT:
        is_match |= (question_overlap >= SAME_QUESTION_OVERLAP) & (answer_overlap >= PARTIAL_ANSWER_OVERLAP)
    is_repeated = is_quoted & (question_overlap >= RELATED_QUESTION_OVERLAP)
    if not (is_match | is_repeated).any():
        return is_match
    slot = index.find_slot(question, answer_overlap >= MIN_ANSWER_OVERLAP, MAX_SAME_QUESTION_COUNT + 1)
    slot_overlap = next(index.compute_overlaps([slot])) if slot else question_overlap
    is_boilerplate = np.count_nonzero(is_quoted & (slot_overlap < RELATED_QUESTION_OVERLAP)) > MAX_SAME_QUESTION_COUNT
    is_same_subject = slot_overlap >= MIN_QUESTION_OVERLAP
    return (is_match & is_same_subject) | (is_repeated & is_same_subject if is_boilerplate else is_repeated)


def _find_statement_duplicates(rows: Sequence[TextRecord], candidates: Sequence[TextRecord]) -> list[list[int]]:
    words, trigrams = TermIndex(_extract_words, rows, candidates), TermIndex(_extract_trigrams, rows, candidates)
    questions = [set(tokenize_words(row.question)) for row in rows]
    answers = [terms - question for terms, question in zip(words.query_terms, questions, strict=True)]
    overlaps = *map(words.compute_overlaps, (questions, answers)), trigrams.compute_overlaps(trigrams.query_terms)
    duplicates = []
    for index, (question_overlap, answer_overlap, trigram_overlap) in enumerate(zip(*overlaps, strict=True)):
        terms, is_long = words.query_terms[index], len(trigrams.query_terms[index]) >= MIN_TRIGRAM_COUNT
        if rows[index].text:
            is_match = _match_text(words, terms, candidates, answer_overlap, trigram_overlap)
        else:
            is_quoted = (trigram_overlap >= MIN_ANSWER_OVERLAP) & is_long
            is_match = _match_answer(words, questions[index] & terms, question_overlap, answer_overlap, is_quoted)
        duplicates.append(np.flatnonzero(is_match).tolist())
    return duplicates


def prepare_comparison(
    rows: Sequence[TextRecord], candidates: Sequence[TextRecord]
) -> tuple[list[list[TextRecord]], list[TextRecord]]:
    """Return the statements of each of `rows`, and `candidates`. A generic question gets its context."""
    generic_questions = find_generic_questions(chain(rows, candidates))

    def add_context(row: TextRecord) -> TextRecord:
        """Only the context says who a generic question is about."""
        if row.question not in generic_questions:
            return row
        return replace(row, turns=[{"role": "user", "content": row.context_text}, *row.turns])

    return [_split_into_statements(add_context(row)) for row in rows], list(map(add_context, candidates))


def find_near_duplicate_texts(rows: Sequence[TextRecord], candidates: Sequence[TextRecord]) -> list[list[int]]:
    """Return, for each of `rows`, the indices of its near duplicates among `candidates`."""
    statements, records = prepare_comparison(rows, candidates)
    queries = list(chain.from_iterable(statements))
    duplicates = iter(_find_statement_duplicates(queries, records))
    return [sorted(set().union(*islice(duplicates, len(row_statements)))) for row_statements in statements]


Signature = frozenset[str]  # phrases that identify a row if they occur together

PHRASE_RADIUS = 6  # words on each side of a text's rarest word
MIN_ANSWER_LENGTH = 6  # words, for an answer to identify its row without the question


def _generate_text_groups(record: TextRecord) -> Iterator[list[str]]:
    """Yield groups of texts that each identify `record`, since truncation, packing or a template may drop some."""
    if record.text:
        yield [record.text]
    question, contexts = "", {*record.system_texts, *record.context.texts}
    for turn in record.turns:
        if turn["role"] == "user":
            question = turn["content"]
        elif is_answer(turn):
            texts = [split_reasoning(turn["content"]).answer, turn["content"], *list_extra_texts(turn)]
            answer = next(filter(str.strip, texts))
            if question:
                yield [question, answer]
                yield from ([context, question, answer] for context in contexts)
            if len(tokenize_words(answer)) >= MIN_ANSWER_LENGTH:
                yield [answer]
    for variant in record.variants:
        yield from _generate_text_groups(variant)


def _join_all_texts(record: TextRecord) -> str:
    contents = (turn["content"] for turn in record.turns)
    variants = map(_join_all_texts, record.variants)
    return " ".join([record.text, *contents, *record.extra_texts, *record.context.texts, *variants])


class PhraseIndex:
    """Identifies each of `rows`, keyed by index, by signatures such as a phrase of a question and one of its answer.

    A phrase surrounds the word of its text that is rarest among `rows` and `background_rows`.
    """

    def __init__(self, rows: Mapping[int, TextRecord], background_rows: Iterable[TextRecord]) -> None:
        all_rows = chain(rows.values(), background_rows)
        self._row_counts = Counter(word for row in all_rows for word in set(tokenize_words(_join_all_texts(row))))
        self._phrases_by_word: defaultdict[str, set[str]] = defaultdict(set)
        self._row_indices: defaultdict[Signature, set[int]] = defaultdict(set)
        for index, row in rows.items():
            for texts in _generate_text_groups(row):
                if signature := frozenset(map(self._add_phrase, filter(None, map(tokenize_words, texts)))):
                    self._row_indices[signature].add(index)
        phrase_counts = Counter(chain.from_iterable(self._row_indices))
        self._signatures_by_phrase: defaultdict[str, list[Signature]] = defaultdict(list)
        for signature in self._row_indices:
            self._signatures_by_phrase[min(signature, key=phrase_counts.__getitem__)].append(signature)

    def _add_phrase(self, tokens: list[str]) -> str:
        rarest_word = min(tokens, key=self._row_counts.__getitem__)
        center = tokens.index(rarest_word)
        phrase = f" {' '.join(tokens[max(0, center - PHRASE_RADIUS) : center + PHRASE_RADIUS + 1])} "
        self._phrases_by_word[rarest_word].add(phrase)
        return phrase

    def _find_phrases(self, text: str) -> set[str]:
        tokens = tokenize_words(text)
        joined = f" {' '.join(tokens)} "
        candidates = chain.from_iterable(self._phrases_by_word.get(word, ()) for word in set(tokens))
        return {phrase for phrase in candidates if phrase in joined}

    def find_signatures(self, text: str) -> set[Signature]:
        """Return the signatures whose phrases all occur in `text`."""
        phrases = self._find_phrases(text)
        candidates = chain.from_iterable(self._signatures_by_phrase.get(phrase, ()) for phrase in phrases)
        return {signature for signature in candidates if signature <= phrases}

    def select_unexplained(self, signatures: set[Signature], other_rows: Iterable[TextRecord]) -> list[int]:
        """Return the indices of the rows of those `signatures` that have a phrase which no other row contains."""
        explained = set(chain.from_iterable(self._find_phrases(_join_all_texts(row)) for row in other_rows))
        unexplained = (signature for signature in signatures if not signature <= explained)
        return sorted({index for signature in unexplained for index in self._row_indices[signature]})
