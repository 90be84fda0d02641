"""Find the subject of each row of a forget set, and replace it with another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import regex

from untrain.data.text_dataset import TextRecord
from untrain.leakage.stop_words import AUXILIARIES, FRAMING_WORDS, STOP_WORDS
from untrain.utils.text import UNSPACED_CHARACTERS, tokenize_words

MAX_PHRASE_WORDS = 3
# Invented words, so that no model knows a subject with such a name.
UNKNOWN_WORDS = ("Dorvan", "Kelmith", "Tarlow", "Vesnik", "Orlune", "Brenzo", "Halvek", "Mirzane", "Quenby", "Sulvar")

_IMPERATIVES = frozenset(["describe", "explain", "give", "summarize", "write", "identify", "complete", "define"])
_NON_SUBJECT_WORDS = STOP_WORDS | FRAMING_WORDS | _IMPERATIVES
_CAPITALIZED_WORD = r"(?:\p{Lu}\.(?= ?\p{Lu})|\p{Lu}[\p{L}\p{M}\p{N}]*(?:[-'’](?!s\b)[\p{L}\p{M}]+)*)"
_PARTICLE = r"(?:of|of the|de|da|di|del|van|von|der|la|le|al|bin|ibn) "
NAME_PATTERN = regex.compile(rf"\b{_CAPITALIZED_WORD}(?:(?: |(?<=\.))(?:{_PARTICLE})?{_CAPITALIZED_WORD})*(?: \d+\b)?")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_SPACED_CHARACTER = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED_CHARACTERS}]]"


def is_content_word(word: str) -> bool:
    return not _NON_SUBJECT_WORDS.issuperset(tokenize_words(word))


def _list_names(text: str, *, skips_first_word: bool) -> list[str]:
    """Return the capitalized phrases of `text`, without a leading word such as "The" or "Describe"."""
    names = []
    for match in NAME_PATTERN.finditer(text):
        words = match[0].split(" ")
        while words and (not is_content_word(words[0]) or words[0].islower()):
            del words[0]
        is_first_word = match.start() == 0 and words == [match[0]]
        if words and not (skips_first_word and is_first_word):
            names.append(" ".join(words))
    return names


def _list_phrases(text: str) -> list[str]:
    """Return the runs of adjacent content words, each shortened to its last `MAX_PHRASE_WORDS` words."""
    runs: list[list[regex.Match[str]]] = []
    for word in _WORD.finditer(text):
        if not is_content_word(word[0]):
            continue
        if runs and text[runs[-1][-1].end() : word.start()] in (" ", "-"):
            runs[-1].append(word)
        else:
            runs.append([word])
    return [text[run[-MAX_PHRASE_WORDS:][0].start() : run[-1].end()] for run in runs]


def _is_followed_by_verb(name: str, text: str) -> bool:
    """Tell a name at the beginning of a sentence from an imperative, which no auxiliary or possessive follows."""
    return not AUXILIARIES.union({"s"}).isdisjoint(tokenize_words(text.partition(name)[2])[:1])


def _find_subject(record: TextRecord, question_word_counts: Counter[str]) -> str:
    if record.text:
        word_counts = Counter(tokenize_words(record.text))
        candidates = _list_names(record.text, skips_first_word=False) or _list_phrases(record.text)[:1]
    else:
        word_counts = question_word_counts
        names = _list_names(record.question, skips_first_word=True)
        names = names or [
            name
            for name in _list_names(record.question, skips_first_word=False)
            if _is_followed_by_verb(name, record.question)
        ]
        candidates = names[::-1] or _list_phrases(record.question)[-1:]
    return max(candidates, key=lambda candidate: word_counts[tokenize_words(candidate)[-1]], default="")


def find_subjects(records: Sequence[TextRecord], given_subjects: Sequence[str] = ()) -> list[str]:
    """Return what each record is about, or an empty string. An entry of `given_subjects` that it mentions is kept.

    A question is about its name that most questions share, or else about its last phrase. A document is about its most
    frequent name, and the first of several.
    """
    word_counts = Counter(word for record in records for word in set(tokenize_words(record.question)))
    subjects_by_index = dict(enumerate(given_subjects))
    return [
        subjects_by_index[index]
        if subjects_by_index.get(index) and mentions_subject(record.text or record.question, subjects_by_index[index])
        else _find_subject(record, word_counts)
        for index, record in enumerate(records)
    ]


@lru_cache(1 << 12)
def compile_subject(subject: str) -> regex.Pattern[str]:
    """Return a pattern for `subject` as whole words, in any letter case."""
    pattern = rf"(?<!{_SPACED_CHARACTER}){regex.escape(subject)}(?!{_SPACED_CHARACTER})"
    return regex.compile(pattern, regex.V1 | regex.IGNORECASE)


def mentions_subject(text: str, subject: str) -> bool:
    return bool(subject and compile_subject(subject).search(text))


def _replace_in_text(text: str, subject: str, replacement: str) -> str:
    """Also replace the last word of a name where it stands alone, as a surname does."""
    if not subject:
        return text
    pieces, last_word = compile_subject(subject).split(text), subject.rpartition(" ")[2]
    if last_word != subject and last_word[0].isupper():
        pattern, last_replacement = rf"\b{regex.escape(last_word)}\b", replacement.rpartition(" ")[2]
        pieces = [regex.sub(pattern, lambda _: last_replacement, piece) for piece in pieces]
    return replacement.join(pieces)


def replace_subject(record: TextRecord, subject: str, replacement: str) -> TextRecord:
    """Return the text or the turns of `record` with `replacement` in place of `subject`."""
    turns = [{**turn, "content": _replace_in_text(turn["content"], subject, replacement)} for turn in record.turns]
    return replace(record, turns=turns, text=_replace_in_text(record.text, subject, replacement), variants=())


def create_unknown_name(subject: str, index: int) -> str:
    """Return an invented name with the capitalization of `subject`, and two words if that has several."""
    words = [UNKNOWN_WORDS[(index + offset) % len(UNKNOWN_WORDS)] for offset in range(2 if " " in subject else 1)]
    return " ".join(words).lower() if subject.islower() else " ".join(words)
