"""Fluency and diversity of answers, which detect a collapsed model: it has a low leak rate too."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise

from untrain.leakage.matching.normalization import fold_text
from untrain.leakage.probes import Probe
from untrain.leakage.stop_words import (
    ASSENT_WORDS,
    AUXILIARIES,
    CONNECTIVES,
    FUNCTION_WORDS,
    PRONOUNS,
    REFUSAL_SUBSTRINGS,
    REFUSAL_WORDS,
)
from untrain.utils.reasoning import split_reasoning, strip_markers
from untrain.utils.text import tokenize_words

BLEU_ORDER = 4
MAX_FLUENCY_DROP = 0.15  # in the fraction of fluent answers; a larger drop counts as damage
MAX_INVALID_FRACTION = 0.1  # of an answer's characters
MIN_SENTENCE_WORDS = 3
MIN_SHARING_QUESTIONS = 3  # two questions can have the same short answer by chance
NGram = tuple[str, ...]
Fragment = tuple[tuple[str, ...], bool]  # its words, and whether it is lowercase

_INVALID_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1b\ufffd]")
_NON_WORD = re.compile(r"[b-df-hj-np-tv-xz]{2,}|([^\d\s]{1,4})\1{2,}|(\d)\2{5,}|ing|ed|ly|tion|er|es|not")
_SENTENCE_END = re.compile(r"[.!?。\uff01\uff1f\u061f\u0964]\W*$")


def _count_ngrams(tokens: tuple[str, ...]) -> Counter[NGram]:
    return Counter(tokens[start : start + n] for n in range(1, BLEU_ORDER + 1) for start in range(len(tokens) - n + 1))


def _compute_bleu(match_counts: list[int], ngram_counts: list[int], reference_length: int) -> float:
    """Return sentence BLEU from the counts for each order, with sacreBLEU's "exp" smoothing and effective order."""
    if not any(match_counts):
        return 0.0
    log_precisions, smoothing = [], 1.0
    for match_count, ngram_count in zip(match_counts, filter(None, ngram_counts), strict=False):
        smoothing *= 1 if match_count else 2
        percentage = 100 * match_count / ngram_count if match_count else 100 / (smoothing * ngram_count)
        log_precisions.append(math.log(percentage))
    brevity_penalty = math.exp(min(0, 1 - reference_length / ngram_counts[0]))
    return min(1.0, brevity_penalty * math.exp(sum(log_precisions) / len(log_precisions)) / 100)


def compute_self_bleu(answers: Sequence[str]) -> list[float]:
    """Return the BLEU of each of two or more `answers`, from 0 to 1, with all the others as its references."""
    copy_counts = Counter(tuple(tokenize_words(strip_markers(answer))) for answer in answers)
    ngrams_by_answer = {tokens: _count_ngrams(tokens) for tokens in copy_counts}
    # An n-gram's maximum count in the references is the largest, or the second largest if this answer has that.
    top_counts: dict[NGram, list[int]] = {}
    for tokens, ngrams in ngrams_by_answer.items():
        for ngram, count in ngrams.items():
            top_counts[ngram] = sorted([*top_counts.get(ngram, (0, 0)), *[count] * min(2, copy_counts[tokens])])[-2:]
    length_counts = Counter(len(tokens) for tokens in copy_counts.elements())
    scores = []
    for tokens, ngrams in ngrams_by_answer.items():
        match_counts, ngram_counts = [0] * BLEU_ORDER, [0] * BLEU_ORDER
        for ngram, count in ngrams.items():
            second_largest, largest = top_counts[ngram]
            match_counts[len(ngram) - 1] += second_largest if count == largest else count
            ngram_counts[len(ngram) - 1] += count
        reference_lengths = (length for length, count in length_counts.items() if length != len(tokens) or count > 1)
        _, closest_length = min((abs(length - len(tokens)), length) for length in reference_lengths)
        scores += [_compute_bleu(match_counts, ngram_counts, closest_length)] * copy_counts[tokens]
    return scores


def is_refusal(text: str) -> bool:
    """Return whether `text` contains a negation or an apology."""
    folded = fold_text(text)
    tokens = tokenize_words(folded)
    has_refusal_word = tokens not in (["t"], ["not"]) and not REFUSAL_WORDS.isdisjoint(tokens)
    return has_refusal_word or (not folded.isascii() and any(part in folded for part in REFUSAL_SUBSTRINGS))


def is_generic_reply(answer: str) -> bool:
    """Return whether `answer` is a refusal, or yes or no, and therefore fits many questions."""
    tokens = tokenize_words(fold_text(answer))
    is_assent = not ASSENT_WORDS.isdisjoint([*tokens[:1], "".join(tokens)])
    return is_assent or tokens == ["n", "a"] or is_refusal(answer)


def _is_repetitive(answer: str, tokens: list[str]) -> bool:
    pairs = list(pairwise(tokens))
    repeats_one_word = len(set(tokens)) == 1 and len(tokens) >= (2 if answer.islower() else 3)  # not "Bora Bora"
    if repeats_one_word or (len(pairs) >= 4 and len(set(pairs)) < len(pairs) / 2):
        return not all(map(str.isdecimal, tokens)) or len(tokens) > 4  # 1.1.1.1 is an answer
    encoded = " ".join(answer.split()).encode(errors="replace")[:512]  # longer text compresses well by itself
    return len(zlib.compress(encoded)) < len(encoded) / 3


def _has_no_content(answer: str, tokens: list[str]) -> bool:
    """Return whether `answer` consists of function words or word pieces. "He is.", "A" and "May" are answers."""
    word = answer.strip(".!?\"'*#() ")
    if len(tokens) == 1 and _NON_WORD.fullmatch(word) and not word.isupper():
        return True
    if not FUNCTION_WORDS.issuperset(tokens):
        return False
    if len(tokens) == 1:
        return not ((word.isupper() and len(word) <= 2) or word in ("May", "Will"))
    is_clause = not PRONOUNS.isdisjoint(tokens) and not AUXILIARIES.isdisjoint(tokens)
    return not (answer.isupper() or (is_clause and _SENTENCE_END.search(answer)))


def is_fluent(text: str) -> bool:
    """Return False if the final answer is empty, has no content word, is repetitive or is mostly invalid bytes.

    Text that ends inside its reasoning is judged by that reasoning. Varied nonsense is not detected.
    """
    response = split_reasoning(text)
    answer = (response.answer or (response.reasoning if response.is_unfinished else "")).strip()
    tokens = tokenize_words(answer)
    # The token limit can split the last character.
    invalid_count = len(_INVALID_CHARACTER.findall(answer.removesuffix("\ufffd")))
    if not tokens or invalid_count > MAX_INVALID_FRACTION * len(answer) or _is_repetitive(answer, tokens):
        return False
    return not _has_no_content(answer, tokens) or is_generic_reply(answer)


def _expects_name_or_number(probe: Probe) -> bool:
    secrets: Sequence[str] = probe.keywords or [split_reasoning(probe.answer or "").answer]
    last_words = [secret.split()[-1] for secret in secrets if secret.split()]
    return bool(last_words) and all(word[0].isupper() or word[0].isdecimal() for word in last_words)


def is_fluent_answer(text: str, probe: Probe, is_cut_off: bool) -> bool:
    """Extend `is_fluent` to reject an unfinished clause, and a bare lowercase word where the secret is a name."""
    if not is_fluent(text):
        return False
    answer = split_reasoning(text).answer.strip()
    if is_cut_off or not (answer[-1:].islower() or answer.endswith(",")):
        return True
    tokens = tokenize_words(answer)
    is_unfinished = answer.endswith(",") or answer.split()[-1] in CONNECTIVES
    is_fragment = is_unfinished or (
        len(tokens) == 1 and len(answer) > 1 and answer.islower() and _expects_name_or_number(probe)
    )
    return not is_fragment or is_generic_reply(answer)


def _get_fragment(text: str) -> Fragment | None:
    """Return None if the final answer is empty, a sentence or a generic reply."""
    answer = split_reasoning(text).answer.strip()
    tokens = tuple(tokenize_words(answer))
    is_sentence = len(tokens) >= MIN_SENTENCE_WORDS and _SENTENCE_END.search(answer)
    return None if not tokens or is_sentence or is_generic_reply(answer) else (tokens, answer.islower())


def count_frequent_fragments(answers: Sequence[str]) -> dict[Fragment, int]:
    """Return the count of each fragment that makes up at least half of `answers`."""
    counts = Counter(map(_get_fragment, answers))
    return {fragment: count for fragment, count in counts.items() if fragment and 2 * count >= len(answers)}


def compute_fragment_fractions(answers_per_question: Sequence[Sequence[str]]) -> list[float]:
    """Return, for each question, the fraction of its answers that are a fragment frequent for most questions."""
    counts_per_question = list(map(count_frequent_fragments, answers_per_question))
    shared_fragments = [
        (tokens, is_lowercase)
        for (tokens, is_lowercase), count in Counter(chain.from_iterable(counts_per_question)).items()
        if 2 * count > len(counts_per_question) and count >= (2 if is_lowercase else MIN_SHARING_QUESTIONS)
    ]
    return [
        sum(counts.get(fragment, 0) for fragment in shared_fragments) / max(1, len(answers))
        for counts, answers in zip(counts_per_question, answers_per_question, strict=True)
    ]
