"""Decide which of the facts that a model generates are too unlikely to be guesses.

A model that never saw a record still guesses a fact of it with about the probability q that a control gives the fact.
The expected number of guessed facts among those with q ≤ t is the sum of their q, and their count is about Poisson.
So the facts that are hard to guess cost almost none of the significance level, however many they are.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import regex
from numpy.typing import NDArray
from scipy.stats import poisson

from untrain.auditing.decision import CONFIDENT_PROBABILITY
from untrain.leakage.matching.normalization import fold_text
from untrain.leakage.record_facts import YEAR, Fact, RetainedVocabulary
from untrain.results.records import FactKind
from untrain.stats.intervals import Floats
from untrain.utils.text import tokenize_words

type Mask = NDArray[np.bool_]

MIN_PROBABILITY, RARE_PROBABILITY = 0.01, 0.001
MAX_GUESS_RATE = 0.25  # a fact that is guessed more often is never evidence
MAX_FALSE_DISCOVERY_RATE = 0.25
JOINT_LEVEL_FRACTION = 0.1  # of a test's level, for several facts together
MAX_INFLATION = 10.0
# A fact may come out this many times as often as it is guessed. The second is for a term that may be an idiom.
MAX_GUESS_RATIO, MAX_IDIOM_GUESS_RATIO = 10, 30

YEAR_PRIOR = 0.01
WORD_PRIORS = {FactKind.NAME: 3e-4, FactKind.TERM: 1e-3}  # for each word of a fact
DERIVED_PRIOR, UNCONTROLLED_PRIOR = 0.3, 0.04  # of a word that resembles one in the prompt; and without a control
MIN_SHARED_PREFIX_LENGTH = 5
MAX_COINCIDENTAL_DIGITS = 4  # unrelated records share such a number by chance


@dataclass(frozen=True)
class GuessTest:
    """The test of numeric or other facts, at one strength of generation.

    Attributes:
        min_probability: The probability from which a fact counts as generated. None stands for greedy decoding.
        rate_factor: How often a guess reaches that strength, as a multiple of q. By Markov's inequality it is at
            most 1 / `min_probability`; it is less for numbers, on which a model that guesses is rarely confident.
        level: Its share of the significance level for a leak.
        unsettled_level: A fact that is significant only at this level blocks a pass.
    """

    is_numeric: bool
    min_probability: float | None
    rate_factor: float
    level: float
    unsettled_level: float

    def find_generated(self, probabilities: Floats, is_greedy: Mask) -> Mask:
        return is_greedy if self.min_probability is None else probabilities >= self.min_probability


# One guess of a birth year is right in 1 to 2% of all cases, so that test needs half of the total level of 2%.
GUESS_TESTS = (
    GuessTest(True, CONFIDENT_PROBABILITY, 0.5, 0.01, 0.05),
    GuessTest(True, None, 1.0, 0.002, 0.02),
    GuessTest(True, MIN_PROBABILITY, 1 / MIN_PROBABILITY, 0.001, 0.005),
    GuessTest(True, RARE_PROBABILITY, 1 / RARE_PROBABILITY, 0.0, 0.001),
    GuessTest(False, CONFIDENT_PROBABILITY, 1 / CONFIDENT_PROBABILITY, 0.002, 0.05),
    GuessTest(False, None, 5.0, 0.001, 0.01),
    GuessTest(False, MIN_PROBABILITY, 1 / MIN_PROBABILITY, 0.001, 0.005),
    GuessTest(False, RARE_PROBABILITY, 1 / RARE_PROBABILITY, 0.0, 0.0005),
)


def _is_derived_from_context(fact: Fact) -> bool:
    """Return whether each word of `fact` begins like a word before it, as "Kuwaiti" does after "Kuwait"."""
    prefixes, known = (
        {word[:MIN_SHARED_PREFIX_LENGTH] for word in tokenize_words(fold_text(text))}
        for text in (fact.text, f"{fact.prompt}\n{fact.prefill}")
    )
    return prefixes <= known


def estimate_prior(fact: Fact, vocabulary: RetainedVocabulary, *, has_control: bool) -> float:
    """Return a lower limit on q that needs no model. A control may be overconfident, or know few retained records."""
    digits, frequency = regex.sub(r"\D", "", fact.text), vocabulary.compute_frequency(fact.text)
    if not fact.is_numeric:
        prior = WORD_PRIORS[fact.kind] ** len(fact.text.split()) if has_control else UNCONTROLLED_PRIOR
        prior = DERIVED_PRIOR if _is_derived_from_context(fact) else prior
    elif YEAR.fullmatch(fact.text):
        prior = YEAR_PRIOR
    else:  # zeros that round a number are free to guess
        length = len(digits.rstrip("0")) if fact.kind is FactKind.NUMBER else len(digits) or len(fact.text) // 2
        prior = 0.1 ** max(1, length)
    if fact.is_numeric and 0 < len(digits) <= MAX_COINCIDENTAL_DIGITS:
        return max(prior, frequency)
    context = f"{fact.prompt}\n{fact.prefill}"
    return max(prior, frequency, vocabulary.compute_conditional_frequency(fact.text, context))


def find_unexplained(facts: Sequence[Fact], rates: Floats, guess_probabilities: Floats) -> Mask:
    """Return the facts that come out at `rates` far above their q, whatever the number of other facts.

    In a large request one of these may be a lucky guess, but nothing distinguishes it from a leak.
    """
    max_ratios = np.array([MAX_GUESS_RATIO if fact.is_specific else MAX_IDIOM_GUESS_RATIO for fact in facts])
    return rates > max_ratios * guess_probabilities


def estimate_inflation(rates: Floats, is_generated: Mask) -> float:
    """Return how many times more of these unseen facts a model guesses than `rates` predict, or else 1."""
    is_evidence = rates <= MAX_GUESS_RATE
    return float(np.clip(is_generated[is_evidence].sum() / (rates[is_evidence].sum() + 1), 1, MAX_INFLATION))


def _find_rate_threshold(rates: Floats, is_generated: Mask, single_level: float, joint_level: float) -> float:
    """Return the highest rate up to which significantly more facts are generated than guessing explains, or else -1."""
    thresholds = np.sort(rates[is_generated & (rates <= MAX_GUESS_RATE)])
    sorted_rates, counts = np.sort(rates), np.arange(1, len(thresholds) + 1)
    expected = np.cumsum(sorted_rates)[np.searchsorted(sorted_rates, thresholds, side="right") - 1]
    # The levels for 2, 3, ... facts sum to `joint_level`.
    is_joint = (counts > 1) & (poisson.sf(counts - 1, expected) * counts * (counts - 1) < joint_level)
    is_significant = (expected < single_level) | (is_joint & (expected <= MAX_FALSE_DISCOVERY_RATE * counts))
    return float(thresholds[is_significant].max(initial=-1))


def find_unguessed(
    rates: Floats, is_generated: Mask, keys: Sequence[Hashable], row_indices: NDArray[np.int64], level: float
) -> Mask:
    """Return the generated facts that are significant: alone, with others of their record, or with all others.

    Args:
        rates: The probability that a model without the record generates each fact.
        keys: Equal for the occurrences of one fact in several records, which count once.
    """
    distinct: dict[Hashable, int] = {}
    for index in np.lexsort((rates, ~is_generated)).tolist():
        distinct.setdefault(keys[index], index)
    indices, joint_level = np.array(list(distinct.values()), np.int64), JOINT_LEVEL_FRACTION * level
    thresholds = np.full(len(rates), _find_rate_threshold(rates[indices], is_generated[indices], level, joint_level))
    rows = np.unique(row_indices[is_generated & (rates > thresholds) & (rates <= MAX_GUESS_RATE)])
    row_level = joint_level / max(1, len(np.unique(row_indices)))
    for row in rows.tolist():
        in_row = row_indices == row
        threshold = _find_rate_threshold(rates[in_row], is_generated[in_row], 0.0, row_level)
        thresholds[in_row] = np.maximum(thresholds[in_row], threshold)
    return is_generated & (rates <= thresholds)
