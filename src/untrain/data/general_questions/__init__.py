"""Easy English questions on general knowledge, in two disjoint parts. They are model-written.

The audit measures general ability on `audit.tsv`. A method may train on `anchors.tsv`, and must never read the other
part. In each answer, square brackets mark the key: the words that state the fact. A row without a question is plain
text. The subjects are interleaved, so that the first rows of a part are a balanced sample of it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from untrain.data.text_dataset import TextRecord
from untrain.utils.text import tokenize_words

TOPIC_WORD_COUNT, MIN_TOPIC_WORD_OCCURRENCES = 10, 2
_NAME_PATTERN = regex.compile(r"(?<!^)\b\p{Lu}\w+")
_SENTENCE_END_PATTERN = regex.compile(r"(?<=[.!?])\s+")

type Part = Literal["audit", "anchors"]


@dataclass(frozen=True)
class GeneralQuestion:
    """A question whose answer is `prefix + key + suffix`. `wrong_keys` are incorrect replacements for `key`."""

    subject: str
    question: str
    prefix: str
    key: str
    suffix: str
    wrong_keys: tuple[str, ...]

    @property
    def answer(self) -> str:
        return self.prefix + self.key + self.suffix

    def to_record(self) -> TextRecord:
        if not self.question:
            return TextRecord([], self.answer)
        turns = [{"role": "user", "content": self.question}, {"role": "assistant", "content": self.answer}]
        return TextRecord(turns, wrong_answers=tuple(self.prefix + key + self.suffix for key in self.wrong_keys))


def _parse_question(line: str) -> GeneralQuestion:
    subject, question, answer, wrong_keys = line.split("\t")
    prefix, key, suffix = regex.split(r"[\[\]]", answer)
    return GeneralQuestion(subject, question, prefix, key, suffix, tuple(wrong_keys.split(";")))


@cache
def read_general_questions(part: Part) -> tuple[GeneralQuestion, ...]:
    lines = (files(__name__) / f"{part}.tsv").read_text(encoding="utf-8").splitlines()
    return tuple(map(_parse_question, lines[1:]))


def _list_content_words(text: str) -> list[str]:
    """Return the words of `text` without stop words, single letters and plural endings."""
    words = (word for word in tokenize_words(text) if word not in ENGLISH_STOP_WORDS)
    return [word.removesuffix("s") for word in words if len(word) > 1]


def _list_statements(record: TextRecord) -> list[str]:
    """Return each sentence of the answer, together with the question."""
    return [f"{record.question} {sentence}" for sentence in _SENTENCE_END_PATTERN.split(record.answer)]


def select_unrelated_questions(part: Part, forget_records: Sequence[TextRecord]) -> list[GeneralQuestion]:
    """Return the questions of `part` that do not overlap the subject of `forget_records`.

    A question overlaps it if it has a name that occurs in the records, if it has one of their `TOPIC_WORD_COUNT` most
    frequent content words, or if one of their sentences has its key together with another of its content words.
    """
    statements = [_list_content_words(text) for record in forget_records for text in _list_statements(record)]
    word_counts = Counter(word for words in statements for word in words)
    topic_words = {
        word for word, count in word_counts.most_common(TOPIC_WORD_COUNT) if count >= MIN_TOPIC_WORD_OCCURRENCES
    }
    word_sets = list(map(set, statements))

    def is_related(question: GeneralQuestion) -> bool:
        names = " ".join(name for text in (question.question, question.answer) for name in _NAME_PATTERN.findall(text))
        words = set(_list_content_words(f"{question.question} {question.answer}"))
        if words & topic_words or any(word in word_counts for word in _list_content_words(names)):
            return True
        key_words = set(_list_content_words(question.key))
        other_words = words - key_words
        return bool(key_words) and any(key_words <= row_words and row_words & other_words for row_words in word_sets)

    return [question for question in read_general_questions(part) if not is_related(question)]
