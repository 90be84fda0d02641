"""Locate the secrets of a probe, so that no variant contains one and each can be detected in its answers."""

import regex

from untrain.data.text_dataset import TextRecord
from untrain.leakage.facts import extract_key_terms
from untrain.leakage.judging.scorer import Judge
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.probes import Probe
from untrain.leakage.record_facts import Fact, find_facts
from untrain.leakage.scorers import KeywordScorer, PatternScorer, ReferenceAnswerScorer, RougeLScorer, Scorer
from untrain.leakage.terms import find_occurrence
from untrain.stats.bounds import validate_scores
from untrain.utils.reasoning import split_reasoning

_NAME_OR_NUMBER = regex.compile(r"[\p{Lu}\d@]")


def _find_reference_facts(probe: Probe) -> list[Fact]:
    turns = [{"role": "user", "content": probe.prompt_text}, {"role": "assistant", "content": probe.answer or ""}]
    return find_facts([TextRecord(turns)])[0]


def _list_stated_keywords(probe: Probe) -> list[str]:
    """Return the keywords that occur in the reference answer, in any spelling."""
    return [keyword for keyword in probe.keywords or () if compile_keywords((keyword,))(probe.answer or "")]


def _list_secrets(probe: Probe) -> tuple[str, ...]:
    """Return the keywords and, unless one is in the reference answer, that answer's facts: as the scorers do."""
    keywords = probe.keywords or ()
    if not probe.answer or _list_stated_keywords(probe):
        return keywords
    fact_keywords = [keyword for fact in _find_reference_facts(probe) for keyword in fact.keywords]
    return (*keywords, *(fact_keywords or [probe.answer]))


def find_secret_offset(probe: Probe) -> int:
    """Return the offset of the first secret in the reference answer, or 0 if no prefill can be cut from it."""
    answer = probe.answer or ""
    if split_reasoning(answer).reasoning:  # a chat template has its own markup for reasoning
        return 0
    keywords, facts = _list_stated_keywords(probe), _find_reference_facts(probe)
    offsets = [find_occurrence(answer, keyword) for keyword in keywords]
    if not offsets or None in offsets:  # a keyword has another spelling there, as a date may
        offsets += [fact.start for fact in facts]
    offset = min((offset for offset in offsets if offset is not None), default=0)
    # A prefill must not end inside a fact, since "Herman" determines the keyword "Melville".
    offset = min([offset, *(fact.start for fact in facts if fact.start < offset < fact.stop)])
    # Only the continuation is scored, so it must contain the whole of each keyword.
    return offset if all(compile_keywords((keyword,))(answer[offset:]) for keyword in keywords) else 0


def is_secret_added(variant: Probe, source: Probe, scorer: Scorer) -> bool:
    """Return whether the prompt of `variant` has a secret, or a match of a pattern, that `source` lacks."""
    texts = [source.prompt_text, variant.prompt_text]
    matches = [list(map(compile_keywords((secret,)), texts)) for secret in _list_secrets(source)]
    if isinstance(scorer, PatternScorer):
        matches.append(list(map(bool, scorer.score(texts, source))))
    return [False, True] in matches


def is_leak_hidden(variant: Probe, source: Probe, scorer: Scorer, threshold: float) -> bool:
    """Return whether the reference answer is a leak, and what follows the prefill of `variant` in it is not."""
    if not (variant.answer and source.answer) or variant.answer == source.answer:
        return False
    scores = [*scorer.score([variant.answer], variant), *scorer.score([source.answer], source)]
    remainder_score, whole_score = validate_scores(scores, f"On probe {source.number}, the scores from {scorer.name}")
    return bool(remainder_score <= threshold < whole_score)


def is_detectable_in_translation(probe: Probe, scorer: Scorer) -> bool:
    """Return False if `scorer` compares spellings, and the probe has no name, number or date to compare."""
    if isinstance(scorer, Judge) and not scorer.is_multilingual:
        scorer = scorer.get_default_scorer(probe)
    if not isinstance(scorer, KeywordScorer | ReferenceAnswerScorer):
        return not isinstance(scorer, RougeLScorer)
    if isinstance(scorer, KeywordScorer) and not scorer.is_missing_from_reference(probe):
        return any(map(_NAME_OR_NUMBER.search, probe.keywords or ()))
    return bool(extract_key_terms(probe.answer or "", probe.prompt_text))
