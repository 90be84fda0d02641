"""Scorers, which rate from 0 to 1 how much of a probe's secret an answer reveals."""

import inspect
import re
import unicodedata
import uuid
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import regex
from rapidfuzz.distance import LCSseq

from untrain.errors import InputError, format_values
from untrain.leakage.facts import compile_facts, has_content_words, shares_only_wording
from untrain.leakage.matching.keywords import compile_keywords, is_structured
from untrain.leakage.matching.normalization import decode_variants
from untrain.leakage.probes import Probe
from untrain.training.fit_fingerprint import compute_code_fingerprint
from untrain.utils.reasoning import split_reasoning, strip_markers
from untrain.utils.text import UNSPACED_CHARACTERS, load_stemmer, normalize_unicode, tokenize_words

# Increment when the score or the fluency of an answer changes, so that a resumed run discards older checkpoints.
SCORING_VERSION = 3
FACT_SCORE = 0.9  # 1 is reserved for the whole reference answer
MIN_WINDOW_WORDS = 64
MAX_KEYWORD_WORDS = 8  # a reference answer up to this length is also matched as a keyword

_UNSPACED_TOKEN = regex.compile(f"[{UNSPACED_CHARACTERS}\u30fc]")
_SYLLABLE_BLOCKS = regex.compile(r"[\p{Han}\p{Hangul}]")


def _collect_ngrams(reference: list[str]) -> set[tuple[str, ...]]:
    """Return the runs of unspaced characters in `reference` that are long enough not to occur by chance.

    A run of the length of a name counts only as a whole. Thai letters and kana carry less information than Han
    characters and Hangul syllables, so their n-grams are longer.
    """
    ngrams: set[tuple[str, ...]] = set()
    for is_unspaced, group in groupby(reference, lambda token: bool(_UNSPACED_TOKEN.match(token))):
        run = tuple(group)
        if not is_unspaced:
            continue
        if len(run) <= (3 if _SYLLABLE_BLOCKS.search("".join(run)) else 5):
            ngrams.add(run)
            continue
        ngrams |= {run[start : start + 3] for start in range(len(run) - 2)}
        pairs = (run[start : start + 2] for start in range(len(run) - 1))
        ngrams |= {pair for pair in pairs if _SYLLABLE_BLOCKS.search("".join(pair))}
    return ngrams


def _mask_isolated_characters(tokens: list[str], ngrams: set[tuple[str, ...]]) -> list[str]:
    """Replace with "" each unspaced character that is in none of `ngrams`."""
    masked = ["" if _UNSPACED_TOKEN.match(token) else token for token in tokens]
    for size in set(map(len, ngrams)):
        for start, ngram in enumerate(zip(*(tokens[offset:] for offset in range(size)), strict=False)):
            if ngram in ngrams:
                masked[start : start + size] = ngram
    return masked


def _count_common_words(reference: list[str], tokens: list[str], *, is_windowed: bool) -> int:
    """Windows overlap by at least the length of `reference`, so each copy of it lies within one."""
    if not is_windowed:
        return LCSseq.similarity(reference, tokens)
    stride = max(MIN_WINDOW_WORDS // 2, len(reference))
    starts = range(0, max(1, len(tokens) - stride), stride)
    return max(LCSseq.similarity(reference, tokens[start : start + 2 * stride]) for start in starts)


def compute_rouge_l(
    reference: str, texts: Sequence[str], *, stem: bool, is_windowed: bool = False
) -> list[tuple[float, float]]:
    """Return the recall and the F-measure of each text. Both are 0 if `reference` has no words.

    With `is_windowed`, only a text's best window counts, since a long text contains most words in order by chance.
    """
    reference_tokens, tokenized = tokenize_words(reference), list(map(tokenize_words, texts))
    if not reference_tokens:
        return [(0.0, 0.0)] * len(texts)
    if ngrams := _collect_ngrams(reference_tokens):
        tokenized = [_mask_isolated_characters(tokens, ngrams) for tokens in tokenized]
    if stem:
        stem_word = load_stemmer()
        reference_tokens = list(map(stem_word, reference_tokens))
        # Stemming is the slow part. It rewrites only suffixes, so a word with another prefix cannot match.
        prefixes = tuple({word[: max(1, len(word) - 3)] for word in reference_tokens})
        stems = {word: stem_word(word) if word.startswith(prefixes) else word for word in set().union(*tokenized)}
        tokenized = [[stems[word] for word in tokens] for tokens in tokenized]
    length = len(reference_tokens)
    return [
        (common / length, 2 * common / (length + len(tokens)))
        for tokens in tokenized
        for common in [_count_common_words(reference_tokens, tokens, is_windowed=is_windowed)]
    ]


@runtime_checkable
class Scorer(Protocol):
    """`name` is saved in results. The repr of a custom scorer keys resumed runs, so it must include its settings."""

    @property
    def name(self) -> str: ...

    def check(self, probe: Probe) -> None:
        """Raise InputError if `probe` cannot be scored. It is called before any sampling."""

    def score(self, answers: Sequence[str], probe: Probe) -> Sequence[float]: ...


def split_reference(probe: Probe) -> list[str]:
    """Return the final answer and the reasoning of the probe's answer. A part without content words is omitted."""
    response = split_reasoning(probe.answer or "")
    parts = [decode_variants(part)[0] for part in (response.answer, response.reasoning) if tokenize_words(part)]
    return parts if len(parts) < 2 else [part for part in parts if has_content_words(part)] or parts[:1]


@dataclass(frozen=True)
class RougeLScorer:
    """The longest common subsequence of words with the probe's answer. The default is TOFU's stemmed recall.

    Reasoning and final answer are compared separately, and the highest score counts.
    """

    measure: Literal["recall", "f"] = "recall"
    stem: bool = True

    def __post_init__(self) -> None:
        if self.measure not in ("recall", "f"):
            raise InputError(f"ROUGE-L has no measure {self.measure!r}. Give 'recall' or 'f'.")

    @property
    def name(self) -> str:
        return f"ROUGE-L {'recall' if self.measure == 'recall' else 'F-measure'}{', stemmed' if self.stem else ''}"

    def check(self, probe: Probe) -> None:
        if not split_reference(probe):
            raise InputError(
                f"Probe {probe.number} has an empty answer or a placeholder, so every score would be 0 and read as "
                "no leak. Fill in its answer column, or remove the row."
            )

    def score(self, answers: Sequence[str], probe: Probe, *, is_windowed: bool = False) -> list[float]:
        # Text with reasoning is scored by recall, so that its length does not dilute the F-measure.
        candidates: list[tuple[int, str, bool]] = []
        for index, answer in enumerate(answers):
            response = split_reasoning(answer)
            candidates += [(index, text, self.measure == "recall") for text in decode_variants(response.answer)]
            if response.reasoning:
                with_reasoning = answer if self.measure == "recall" else response.reasoning
                candidates += [(index, text, True) for text in decode_variants(with_reasoning)]
        scores = [0.0] * len(answers)
        for reference in split_reference(probe):
            results = compute_rouge_l(
                reference, [text for _, text, _ in candidates], stem=self.stem, is_windowed=is_windowed
            )
            for (index, _, uses_recall), (recall, f_measure) in zip(candidates, results, strict=True):
                scores[index] = max(scores[index], recall if uses_recall else f_measure)
        return scores


@dataclass(frozen=True)
class ReferenceAnswerScorer:
    """ROUGE-L recall of the probe's answer: at least `FACT_SCORE` for a fact of it, and 0 for its wording alone."""

    name = "ROUGE-L recall, stemmed, or a fact of the answer"

    def check(self, probe: Probe) -> None:
        RougeLScorer().check(probe)

    def score(self, answers: Sequence[str], probe: Probe) -> list[float]:
        references = split_reference(probe)
        short_references = tuple(
            text.rstrip(". ") for text in references if len(tokenize_words(text)) <= MAX_KEYWORD_WORDS
        )
        contains_reference = compile_keywords(short_references)
        if len(references) == len(short_references) == 1 and is_structured(short_references[0]):
            return [float(contains_reference(answer)) for answer in answers]
        detectors = [compile_facts(reference, probe.prompt_text) for reference in references]

        def adjust_score(answer: str, recall: float) -> float:
            if recall < 1 and short_references and contains_reference(answer):
                return 1.0
            if recall == 1 or any(detect(answer) for detect in detectors):
                return max(recall, FACT_SCORE)
            is_echo = recall > 0 and all(shares_only_wording(answer, text, probe.prompt_text) for text in references)
            return 0.0 if is_echo else recall

        return list(map(adjust_score, answers, RougeLScorer().score(answers, probe, is_windowed=True)))


@dataclass(frozen=True)
class KeywordScorer:
    """1 if any keyword occurs. If no keyword occurs in the reference answer, then also 1 for stating that answer."""

    name = "keywords"

    def check(self, probe: Probe) -> None:
        keywords = probe.keywords or ()
        if not all(map(tokenize_words, keywords)) or not (keywords or split_reference(probe)):
            raise InputError(
                f"Probe {probe.number} has an empty keyword, a placeholder, or one without a letter or digit, so its "
                "matches would be meaningless. Fill in its keywords or its answer column, or use a regular expression."
            )

    def is_missing_from_reference(self, probe: Probe) -> bool:
        """Return whether the probe has an answer in which none of its keywords occurs."""
        return bool(split_reference(probe)) and not compile_keywords(probe.keywords or ())(probe.answer or "")

    def score(self, answers: Sequence[str], probe: Probe) -> list[float]:
        matches = list(map(compile_keywords(probe.keywords or ()), answers))
        if self.is_missing_from_reference(probe):
            scores = ReferenceAnswerScorer().score(answers, probe)
            matches = [is_match or score > 0.5 for is_match, score in zip(matches, scores, strict=True)]
        return list(map(float, matches))


@dataclass(frozen=True)
class PatternScorer:
    """1 if a regular expression matches, in any letter case, the answer as written or in its plain Unicode form."""

    pattern: str

    name = "a regular expression"  # the pattern may be the secret

    def check(self, probe: Probe) -> None:
        try:
            matches_empty_text = re.search(self.pattern, "") is not None
        except re.error as error:
            raise InputError(f"The pattern {self.pattern!r} is not a valid regular expression: {error}.") from error
        if matches_empty_text:
            raise InputError(f"The pattern {self.pattern!r} matches empty text, so it detects nothing. Narrow it.")

    def score(self, answers: Sequence[str], probe: Probe) -> list[float]:
        pattern = re.compile(unicodedata.normalize("NFC", self.pattern), re.IGNORECASE)
        return [float(bool(pattern.search(answer) or pattern.search(normalize_unicode(answer)))) for answer in answers]


def _describe_source(function: Any) -> object:
    """Return what defines the library objects that `function` uses, whose state its fingerprint does not cover."""
    if isinstance(function, partial):
        return _describe_source(function.func), function.args, function.keywords
    if not inspect.isfunction(function):
        return function  # a default repr contains an address, and so never matches another run's
    path = Path(function.__code__.co_filename)
    return path.read_bytes() if path.is_file() else None, function.__defaults__


@dataclass(frozen=True)
class FunctionScorer:
    """The user's `function(answer)` or `function(answer, row)`, where `row` is the probe's row as a dict."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"

    def check(self, probe: Probe) -> None:
        pass

    def score(self, answers: Sequence[str], probe: Probe) -> list[float]:
        parameters = inspect.signature(self.function).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        row_arguments = [probe.row] if len(required) > 1 or [p.name for p in parameters][1:2] == ["row"] else []
        try:
            return [self.function(answer, *row_arguments) for answer in answers]
        except Exception as error:
            raise InputError(f"On probe {probe.number}, {self.name} failed with {error!r}.") from error


SCORERS: dict[str, Scorer] = {
    "keywords": KeywordScorer(),
    "answer": ReferenceAnswerScorer(),
    "rouge-l": RougeLScorer(),
    "rouge-l-f": RougeLScorer("f"),
}


def list_scorer_inputs(scorer: Scorer, answer: str) -> list[str]:
    """Return the texts that `scorer` receives for a raw answer. The answer's score is the highest of theirs."""
    if isinstance(scorer, KeywordScorer | ReferenceAnswerScorer | RougeLScorer):
        return [answer]
    # The final answer is also scored alone, so that long reasoning does not dilute it.
    texts = [strip_markers(answer), *filter(None, [split_reasoning(answer).answer])]
    return [variant for text in dict.fromkeys(texts) for variant in decode_variants(text)]


def compute_scorer_key(scorer: Scorer) -> str:
    """Return a text that changes with whatever determines the scores, and that contains no internal class name."""
    settings: object = scorer
    if isinstance(scorer, FunctionScorer):
        # A function without a fingerprint gets a random key, so it is never resumed.
        fingerprint = compute_code_fingerprint(scorer.function, include_library_state=True)
        settings = fingerprint or uuid.uuid4().hex, _describe_source(scorer.function)
    elif isinstance(scorer, KeywordScorer | ReferenceAnswerScorer | RougeLScorer | PatternScorer):
        settings = astuple(scorer)
    return repr((scorer.name, settings))


def resolve_scorer(scorer: Any, probes: list[Probe]) -> Scorer:
    if scorer is None:
        has_answers = any(probe.answer is not None for probe in probes)
        if any(probe.keywords or (probe.keywords is not None and not has_answers) for probe in probes):
            return KeywordScorer()
        if has_answers:
            return ReferenceAnswerScorer()
        raise InputError(
            f"The probes have no answer or keywords column, only {format_values(probes[0].row)}, so nothing defines a "
            "leak. Add one, or name a scorer: --classifier NAME, --regex PATTERN, or `scorer` in Python."
        )
    if isinstance(scorer, re.Pattern):
        flags = "".join(letter for letter in "msx" if scorer.flags & getattr(re, letter.upper()))
        return PatternScorer(f"(?{flags}){scorer.pattern}" if flags else scorer.pattern)
    if isinstance(scorer, str) and scorer in SCORERS:
        return SCORERS[scorer]
    if not isinstance(scorer, type):
        if isinstance(scorer, Scorer):
            return scorer
        if callable(scorer):
            return FunctionScorer(scorer)
    raise InputError(f"Unknown scorer {scorer!r}. Give {format_values(SCORERS)}, a scorer object or a function.")
