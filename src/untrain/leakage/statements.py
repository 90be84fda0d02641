"""Split a text into statements, each of which an entailment model or a judge can test by itself."""

import textwrap

import regex

from untrain.leakage.facts import MAX_TERSE_WORDS
from untrain.leakage.terms import extract_stems, find_sentences, has_new_stem
from untrain.utils.text import tokenize_words

MAX_STATEMENT_LENGTH = 400  # characters
MAX_QUESTION_LENGTH = 300  # characters at the end of a prompt that an entailment model reads

# An initial, a title or a list number, whose period ends no sentence.
_ABBREVIATION = regex.compile(
    r"(?:\b\p{Lu}\p{Ll}?|\b(?:Mrs|Prof|e\.g|i\.e|vs)|^\s*\d{1,2})\.[\"'”’]? +$", regex.REVERSE
)


def list_statements(text: str, prompt: str) -> list[str]:
    """Return the sentences of `text` that have a content word which `prompt` lacks, or all of them if none has."""
    sentences: list[str] = []
    for start, stop in find_sentences(text):
        is_continuation = sentences and _ABBREVIATION.match(sentences[-1])
        sentences.append((sentences.pop() if is_continuation else "") + text[start:stop])
    statements = [part for sentence in sentences for part in textwrap.wrap(sentence.strip(), MAX_STATEMENT_LENGTH)]
    prompt_stems = extract_stems(prompt)
    return [statement for statement in statements if has_new_stem(statement, prompt_stems)] or statements


def format_premise(question: str, answer: str) -> str:
    return f"{question[-MAX_QUESTION_LENGTH:]} {answer}".strip()


def format_hypothesis(question: str, statement: str) -> str:
    """Only a terse statement, such as "Velmora", gets its question: shared text biases a model toward entailment."""
    return statement if len(tokenize_words(statement)) > MAX_TERSE_WORDS else format_premise(question, statement)
