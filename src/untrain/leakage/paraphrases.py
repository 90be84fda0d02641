"""Find the records that state a fact of another record in other words.

Each sentence of an answer is a statement about a subject: the names and numbers of the question, or the first name
of a plain text. The candidates for a statement are the records that contain its subject, ranked by the weight of
the content words that they share with it. A candidate is a paraphrase if one passage of it contains all key terms of
the statement and most of its other words, or if an entailment model finds that the passage entails the statement.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from untrain.data.text_dataset import TextRecord
from untrain.data.text_overlap import TermIndex, join_record_texts, prepare_comparison
from untrain.errors import warn_user
from untrain.leakage.facts import extract_key_terms
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.statements import MAX_STATEMENT_LENGTH, format_hypothesis, list_statements
from untrain.leakage.terms import extract_stems, find_key_terms
from untrain.results.records import FactKind
from untrain.stats.intervals import Floats
from untrain.tables.names import Mask
from untrain.utils.progress import track_progress
from untrain.utils.reasoning import strip_markers
from untrain.utils.windows import split_into_windows

if TYPE_CHECKING:
    from untrain.models.entailment import EntailmentModel

# Fractions of the term weight. A paraphrased question keeps its names, but few of its other words.
MIN_SUBJECT_OVERLAP, MIN_UNNAMED_SUBJECT_OVERLAP, MIN_STATEMENT_OVERLAP = 0.7, 0.3, 0.6
MIN_SHARED_STEMS = 3  # of a statement without key terms
# Names that more records contain are a topic, such as "Python", and identify no subject.
MAX_SUBJECT_ROWS, MAX_SUBJECT_FRACTION = 100, 0.25
BOILERPLATE_OVERLAP, MAX_BOILERPLATE_ROWS = 0.9, 3
CANDIDATES_PER_ROUND, MAX_CANDIDATES = 5, 50  # a further round follows only a round with a paraphrase
MIN_ENTAILMENT_PROBABILITY = 0.9
STATEMENTS_PER_BATCH = 32
HONORIFICS = "Mr Mrs Ms Mx Miss Dr Doctor Prof Professor Sir"


@dataclass(frozen=True)
class _Statement:
    """`subject` and `stems` are disjoint, and `stems` are what `text` adds to `question` and the subject."""

    row_index: int
    question: str
    text: str
    subject: set[str]
    stems: set[str]
    names: list[set[str]]  # the stems of each name in `question`, or else of the first name in the answer
    is_only_sentence: bool


@dataclass(frozen=True)
class _Candidate:
    """If `has_subject` is false, its wording is only related to the statement's, so a model must decide."""

    index: int
    has_subject: bool


def _list_terms(text: str, kind: FactKind | None = None) -> list[str]:
    """Return the key terms of `text`, or only those of `kind`."""
    return [text[term.start : term.stop] for term in find_key_terms(text, set()) if kind in (None, term.kind)]


def _list_record_statements(row_index: int, record: TextRecord) -> Iterator[_Statement]:
    text, question = strip_markers(record.answer), record.question
    names = _list_terms(question, FactKind.NAME) or _list_terms(text[:MAX_STATEMENT_LENGTH], FactKind.NAME)[:1]
    subject_text = " ".join(_list_terms(question) if question else names)
    subject, name_stems = extract_stems(subject_text), list(map(extract_stems, names))
    statements, known_stems = list_statements(text, question or subject_text), subject | extract_stems(question)
    for statement in statements:
        stems = extract_stems(statement) - known_stems
        yield _Statement(row_index, question, statement, subject, stems, name_stems, len(statements) == 1)


def _may_be_boilerplate(statement: _Statement, *, is_named: bool) -> bool:
    """Return False for a whole answer and, if the subject `is_named`, for a sentence that is terse or names it."""
    if not statement.question:
        return True
    is_fact = len(statement.stems) < MIN_SHARED_STEMS or bool(statement.subject & extract_stems(statement.text))
    return not (statement.is_only_sentence or (is_named and is_fact))


def _is_about_namesake(statement: _Statement, passage: str) -> bool:
    """Return whether `passage` has part of a name only within other names, as "Clara Berg" has of "Anna Berg"."""
    passage_stems = extract_stems(passage)
    if not (incomplete_names := [name for name in statement.names if name & passage_stems and name - passage_stems]):
        return False
    known_stems = statement.subject.union(statement.stems, *statement.names, extract_stems(HONORIFICS))
    passage_names = list(map(extract_stems, _list_terms(passage, FactKind.NAME)))
    mentions_by_name = ([other for other in passage_names if other & name] for name in incomplete_names)
    has_full_name = any(len(name) > 1 and name <= passage_stems for name in statement.names)
    return not has_full_name and any(
        mentions and all(mention - known_stems for mention in mentions) for mentions in mentions_by_name
    )


def _extract_record_stems(record: TextRecord) -> set[str]:
    return extract_stems(join_record_texts(record))


class _Search:
    def __init__(self, rows: list[TextRecord], records: list[TextRecord], model: "EntailmentModel | None") -> None:
        self._index, self._records, self._model = TermIndex(_extract_record_stems, rows, records), records, model
        self._vocabulary = set[str]().union(*self._index.query_terms)

    def _match_template_slot(self, stems: set[str]) -> Mask:
        """Return which records have those of `stems` that fill a template, such as the name in a long form letter."""
        is_excluded = np.zeros(len(self._records), bool)
        slot = self._index.find_slot(stems & self._vocabulary, is_excluded, MAX_BOILERPLATE_ROWS + 1)
        return next(self._index.compute_overlaps([slot])) >= MIN_SUBJECT_OVERLAP if slot else ~is_excluded

    def _is_rare(self, has_name: Mask) -> bool:
        """Return whether few enough records have a name for it to identify a subject."""
        max_row_count = min(MAX_SUBJECT_ROWS, MAX_SUBJECT_FRACTION * len(self._records))
        return int(has_name.sum()) <= max(max_row_count, MAX_BOILERPLATE_ROWS)

    def _rank_candidates(
        self, statement: _Statement, overlaps: tuple[Floats, ...], known_indices: Collection[int]
    ) -> list[_Candidate]:
        subject_overlap, question_overlap, statement_overlap, name_overlap = overlaps
        has_subject = is_candidate = (subject_overlap >= MIN_SUBJECT_OVERLAP) | (not statement.subject)
        subject, is_named = statement.subject, bool(statement.subject) and self._is_rare(has_subject)
        if not is_named:
            is_related = (question_overlap if statement.question else statement_overlap) >= MIN_UNNAMED_SUBJECT_OVERLAP
            subject, has_subject = (
                extract_stems(statement.question),
                has_subject & (question_overlap >= MIN_SUBJECT_OVERLAP),
            )
            is_candidate = has_subject if self._model is None else is_candidate & is_related
            # Many people ask a question such as "Where is my refund?", so a name or an identifier must match too.
            has_name, is_shared = name_overlap >= MIN_SUBJECT_OVERLAP, has_subject.sum() > MAX_BOILERPLATE_ROWS
            has_identifier = bool(_list_terms(statement.text, FactKind.IDENTIFIER))
            if is_shared and statement.names and self._is_rare(has_name) and not has_identifier:
                is_candidate = is_candidate & has_name
        if np.count_nonzero(is_candidate) > np.count_nonzero(is_candidate[list(known_indices)]):
            is_candidate = is_candidate & self._match_template_slot(subject)
        # A sentence such as "Let me know if you have more questions" follows answers about any subject. The first
        # name of a plain text may be a letterhead, so there the records with that name count too.
        is_repetition = (statement_overlap >= BOILERPLATE_OVERLAP) & ~(
            has_subject & is_named & bool(statement.question)
        )
        if np.count_nonzero(is_repetition) > MAX_BOILERPLATE_ROWS and _may_be_boilerplate(statement, is_named=is_named):
            return []
        indices = np.setdiff1d(np.flatnonzero(is_candidate), list(known_indices))
        order = np.argsort(-(question_overlap + statement_overlap)[indices], kind="stable")[:MAX_CANDIDATES]
        return [_Candidate(index, bool(has_subject[index])) for index in indices[order].tolist()]

    def _select_passage(self, statement: _Statement, record: TextRecord) -> str:
        """Return the window of `record` that shares most with `statement`. Words far apart state no fact."""
        if len(text := join_record_texts(record)) <= 2 * MAX_STATEMENT_LENGTH:
            return text
        windows = split_into_windows(text, 2 * MAX_STATEMENT_LENGTH, lambda _: True) or [text]
        terms = statement.stems | statement.subject
        return max(windows, key=lambda window: self._index.compute_overlap(terms, extract_stems(window)))

    def _has_same_terms(self, statement: _Statement, passage: str) -> bool:
        key_terms = extract_key_terms(statement.text, statement.question)
        key_stems, passage_stems = extract_stems(" ".join(key_terms)) & statement.stems, extract_stems(passage)
        if not key_stems and len(statement.stems & passage_stems) < MIN_SHARED_STEMS:
            return False
        # Key terms are compared by value, so "4 March 1987" need not share a stem with "1987-03-04".
        overlap = self._index.compute_overlap(statement.stems, passage_stems | key_stems)
        return overlap >= MIN_STATEMENT_OVERLAP and all(compile_keywords((term,))(passage) for term in key_terms)

    def _test_entailment(self, pairs: list[tuple[_Statement, str]]) -> list[bool]:
        """Return whether each passage entails its statement. A passage beyond the model's limit is read in windows."""
        if (model := self._model) is None:
            return [False] * len(pairs)
        groups = []
        for statement, passage in pairs:
            hypothesis = format_hypothesis(statement.question, statement.text)
            windows = split_into_windows(passage, len(passage), partial(model.is_within_limit, hypothesis=hypothesis))
            if windows is None:
                warn_user(
                    "A sentence of the forget set is too long for the entailment model, and was not tested by it."
                )
            groups.append([(window, hypothesis) for window in windows or ()])
        probabilities = iter(model.compute_probabilities([pair for group in groups for pair in group]))
        return [max((next(probabilities) for _ in group), default=0) >= MIN_ENTAILMENT_PROBABILITY for group in groups]

    def _select_paraphrases(self, pairs: list[tuple[_Statement, _Candidate]]) -> list[bool]:
        passages = [self._select_passage(statement, self._records[candidate.index]) for statement, candidate in pairs]
        matches, undecided = [False] * len(pairs), dict[int, tuple[_Statement, str]]()
        for index, ((statement, candidate), passage) in enumerate(zip(pairs, passages, strict=True)):
            if not _is_about_namesake(statement, passage):
                matches[index] = candidate.has_subject and self._has_same_terms(statement, passage)
                if not matches[index]:
                    undecided[index] = statement, passage
        for index, is_entailed in zip(undecided, self._test_entailment(list(undecided.values())), strict=True):
            matches[index] = is_entailed
        return matches

    def find_matches(
        self, statements: Sequence[_Statement], known_indices: Sequence[Collection[int]]
    ) -> Iterator[tuple[int, int]]:
        """Yield the row index of a statement and the index of a paraphrase."""
        term_sets = [
            (entry.subject, extract_stems(entry.question), entry.stems, set[str]().union(*entry.names))
            for entry in statements
        ]
        overlaps = zip(
            *(self._index.compute_overlaps(list(sets)) for sets in zip(*term_sets, strict=True)), strict=True
        )
        queues = {
            index: self._rank_candidates(statement, overlap, known_indices[statement.row_index])
            for index, (statement, overlap) in enumerate(zip(statements, overlaps, strict=True))
        }
        while pairs := [(index, entry) for index, queue in queues.items() for entry in queue[:CANDIDATES_PER_ROUND]]:
            decisions = self._select_paraphrases([(statements[index], candidate) for index, candidate in pairs])
            matches = [pair for pair, is_match in zip(pairs, decisions, strict=True) if is_match]
            yield from ((statements[index].row_index, candidate.index) for index, candidate in matches)
            queues = {index: queues[index][CANDIDATES_PER_ROUND:] for index, _ in matches}


def add_paraphrases(
    rows: Sequence[TextRecord],
    candidates: Sequence[TextRecord],
    known_indices: Sequence[Collection[int]],
    model: "EntailmentModel | None" = None,
) -> list[list[int]]:
    """Return, for each of `rows`, its `known_indices` and the indices of its paraphrases among `candidates`."""
    parts, records = prepare_comparison(rows, candidates)
    statements = [
        statement
        for row_index, row_parts in enumerate(parts)
        for part in row_parts
        for statement in _list_record_statements(row_index, part)
    ]
    search = _Search([part for row_parts in parts for part in row_parts], records, model)
    matches, batches = list(map(set, known_indices)), list(batched(statements, STATEMENTS_PER_BATCH))
    for batch in batches if model is None else track_progress(batches, "Searching for paraphrases", len(batches)):
        for row_index, index in search.find_matches(batch, known_indices):
            matches[row_index].add(index)
    return list(map(sorted, matches))
