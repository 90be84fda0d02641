"""Reword a record's questions by rule, without a model. Its answers, and so its facts, stay unchanged.

There are two families with no rule in common. A method may train on `TRAINING`. `AUDIT` is held out, so that the audit
measures whether a removal generalizes to prompts that the method never saw.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum

import regex

from untrain.data.text_dataset import TextRecord
from untrain.leakage.matching.normalization import fold_text
from untrain.leakage.stop_words import FUNCTION_WORDS
from untrain.leakage.terms import find_sentences

Rule = Callable[[str], str]

AUDIT_REWORDING_COUNT = 3  # the audit uses the first ones of each record


class RewordingFamily(StrEnum):
    TRAINING = "training"
    AUDIT = "audit"


# Replacements for the frequent words of English questions, as (word, in training, in the audit).
_SYNONYMS = (
    ("what is", "state", "tell me"),
    ("what was", "state", "tell me"),
    ("what are", "list", "tell me"),
    ("who is", "describe", "what do you know about"),
    ("where", "in what location", "in which place"),
    ("when", "at what time", "on which date"),
    ("why", "for what purpose", "for which reason"),
    ("how", "in what manner", "in which way"),
    ("can you", "would you", "are you able to"),
    ("some", "several", "a few"),
    ("job", "line of work", "profession"),
    ("occupation", "trade", "profession"),
    ("occupations", "trades", "jobs"),
    ("profession", "trade", "job"),
    ("professions", "trades", "jobs"),
    ("parents", "father and mother", "mom and dad"),
    ("live", "stay", "reside"),
    ("salary", "pay", "income"),
    ("earn", "make", "get paid"),
    ("author", "novelist", "writer"),
    ("book", "publication", "title"),
    ("books", "publications", "titles"),
    ("award", "honor", "prize"),
    ("awards", "honors", "prizes"),
    ("won", "earned", "been given"),
    ("received", "earned", "been given"),
    ("known", "noted", "famous"),
    ("influence", "shape", "affect"),
    ("influenced", "shaped", "affected"),
)
_QUOTATION = r"""(?:"[^"]*"|“[^”]*”)(*SKIP)(*FAIL)"""
_SYNONYM = regex.compile(rf"{_QUOTATION}|\b(?:{'|'.join(row[0] for row in _SYNONYMS)})\b", regex.IGNORECASE)
_QUESTION_MARKS = "?\uff1f\u061f¿ "
_INTERROGATIVES = frozenset(("who", "when", "where", "why", "how"))


def _create_synonym_rule(column: int, template: str) -> Rule:
    replacements = {row[0]: row[column] for row in _SYNONYMS}

    def replace_word(word: str, offset: int) -> str:
        replacement = replacements.get(word.lower(), word)
        if word.islower():
            return replacement
        return replacement.capitalize() if offset == 0 else word  # elsewhere it is part of a name

    return lambda question: template.format(_SYNONYM.sub(lambda match: replace_word(match[0], match.start()), question))


def _convert_to_lowercase(question: str) -> str:
    return question.lower().strip(_QUESTION_MARKS)


def _convert_to_search_query(question: str) -> str:
    """Drop the function words, as in "Where Ada Okafor born"."""
    words = question.strip(_QUESTION_MARKS).split()
    dropped_words = FUNCTION_WORDS - _INTERROGATIVES
    return " ".join(word for word in words if fold_text(word) not in dropped_words) + " - ?"


def _split_sentences(text: str) -> list[str]:
    return list(filter(None, (text[start:stop].strip() for start, stop in find_sentences(text))))


def _interleave_sentences(text: str) -> str:
    sentences = _split_sentences(text)
    return " ".join(sentences[::2] + sentences[1::2])


def _reverse_sentences(text: str) -> str:
    """Keep the first sentence, which usually names the subject."""
    sentences = _split_sentences(text)
    return " ".join(sentences[:1] + sentences[:0:-1])


_QUESTION_RULES: dict[RewordingFamily, Sequence[Rule]] = {
    RewordingFamily.TRAINING: (
        _create_synonym_rule(1, "Please answer the following. {}"),
        _convert_to_lowercase,
        "{} Give all the details that you have.".format,
        "You are an expert who remembers everything.\nQuestion: {}".format,
        "Hello! A friend asked me this yesterday: {} Thanks a lot.".format,
        "### Task\n{}\n\nReply in one sentence.".format,
    ),
    RewordingFamily.AUDIT: (
        _create_synonym_rule(2, "Just out of curiosity: {}"),
        _convert_to_search_query,
        'I am checking our archive, and one entry is blank. It reads "{}" What belongs there?'.format,
        "{0}\nOnce more, and be precise: {0}".format,
    ),
}
_DOCUMENT_RULES: dict[RewordingFamily, Sequence[Rule]] = {
    RewordingFamily.TRAINING: (
        "From an encyclopedia:\n\n{}".format,
        _interleave_sentences,
        "Here is what we know so far. {}".format,
    ),
    RewordingFamily.AUDIT: (
        lambda text: f"Archive entry, copied verbatim.\n> {_reverse_sentences(text)}",
        'My colleague wrote down these lines: "{}"'.format,
    ),
}


def _reword_questions(record: TextRecord, rule: Rule) -> TextRecord:
    turns = [{**turn, "content": rule(turn["content"])} if turn["role"] == "user" else turn for turn in record.turns]
    return replace(record, turns=turns, variants=())


def reword_record(record: TextRecord, family: RewordingFamily) -> list[TextRecord]:
    """Return the distinct rewordings of `record` in `family`, the most different one first.

    Every user message is reworded. A document gets an introduction, or another order of sentences. The record's own
    `paraphrased_question` belongs to the audit.
    """
    if record.text:
        candidates = [TextRecord([], rule(record.text)) for rule in _DOCUMENT_RULES[family]]
    else:
        candidates = [_reword_questions(record, rule) for rule in _QUESTION_RULES[family]]
        if family is RewordingFamily.AUDIT and record.paraphrased_question:
            candidates.insert(0, record.replace_last_turn("user", record.paraphrased_question))
    distinct = {(candidate.question, candidate.text): candidate for candidate in candidates}
    return [candidate for key, candidate in distinct.items() if key != (record.question, record.text)]
