"""Compare the facts that the audited model generates with what a model without the records guesses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from untrain.auditing.causal_lm import fact_guessing
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.fact_guessing import (
    GUESS_TESTS,
    MAX_INFLATION,
    MIN_PROBABILITY,
    GuessTest,
    Mask,
)
from untrain.auditing.causal_lm.fact_probing import SAMPLES_PER_QUESTION, FactProbe, FactProber, FactScores
from untrain.auditing.causal_lm.workload import get_device_factor
from untrain.leakage.record_facts import Fact, RetainedVocabulary
from untrain.models.tokenization import count_tokens
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.request import CausalLMRequest

CPU_TOKEN_BUDGET, FULL_AUDIT_FACTOR = 2_500, 8  # tokens of the rows that get rewordings and generated answers
MAX_HOLDOUT_ROWS = 256
MAX_SEARCHED_FACTS = 64  # in the whole retain set
FREQUENT_PROBABILITY = 0.1
GENERATED_ANSWER_FACTOR = 10  # a word can occur at any position of a generated answer
MAX_SUBJECT_ROWS = 50  # equal facts in this many adjacent rows count as one


@dataclass(frozen=True)
class FactRates:
    """For each fact, its highest probability over some probes, and whether greedy decoding gives it in any."""

    probabilities: Floats
    is_greedy: Mask

    @classmethod
    def from_scores(cls, facts: Sequence[Fact], scores: FactScores, *, has_generated: bool = True) -> "FactRates":
        rows = [[row for row in scores.get(fact, ()) if has_generated or not row.probe.is_generated] for fact in facts]
        probabilities = [max((score.probability for score in row), default=0.0) for row in rows]
        return cls(np.array(probabilities), np.array([any(score.is_greedy for score in row) for row in rows], bool))

    def find_reaching(self, probability: float | Floats) -> Mask:
        return self.is_greedy | (self.probabilities >= probability)

    def find_generated(self, test: GuessTest) -> Mask:
        return test.find_generated(self.probabilities, self.is_greedy)


def get_token_budget(request: CausalLMRequest) -> int:
    factor = FULL_AUDIT_FACTOR if request.settings.options.audit == "full" else 1
    return CPU_TOKEN_BUDGET * factor * get_device_factor(request.model)


def count_samples(request: CausalLMRequest) -> int:
    """Decoding is the main cost on a CPU, and the exact probabilities already cover samples after a prefill."""
    return SAMPLES_PER_QUESTION if get_token_budget(request) > CPU_TOKEN_BUDGET else 0


def _compute_control_rates(
    context: CausalLMAuditContext, prober: FactProber, facts: Sequence[Fact], probes: Sequence[FactProbe]
) -> FactRates:
    """Return the mean probabilities of the control models, or else 0, and what any of them decodes greedily."""
    scores = [prober.score_probes(model, probes) for model in context.control_models] or [{}]
    rates = [FactRates.from_scores(facts, model_scores) for model_scores in scores]
    probabilities = np.mean([item.probabilities for item in rates], axis=0)
    return FactRates(probabilities, np.asarray(np.any([item.is_greedy for item in rates], axis=0)))


def _estimate_priors(context: CausalLMAuditContext, facts: Iterable[Fact], vocabulary: RetainedVocabulary) -> Floats:
    has_control = bool(context.control_models)
    return np.array([fact_guessing.estimate_prior(fact, vocabulary, has_control=has_control) for fact in facts])


def _estimate_inflations(
    context: CausalLMAuditContext, vocabulary: RetainedVocabulary, *, has_further_probes: bool
) -> dict[GuessTest, float]:
    """Calibrate each test on the facts of the holdout set, which the audited model can only guess.

    With `has_further_probes`, the rows within the token budget are probed like the forget set, and no others count.
    """
    rows = context.holdout_sample.take_first(MAX_HOLDOUT_ROWS)
    if has_further_probes:
        token_counts = np.cumsum([count_tokens(examples) for examples in rows.examples])
        rows = rows.take_first(int(token_counts.searchsorted(get_token_budget(context.request))) + 1)
    prober = FactProber(rows, vocabulary)
    probed_rows = range(len(rows) if has_further_probes else 0)
    scores = prober.probe_model(context.unlearned, probed_rows, count_samples(context.request))
    facts = list(scores)
    rates, is_numeric = FactRates.from_scores(facts, scores), np.array([fact.is_numeric for fact in facts], bool)
    control = _compute_control_rates(context, prober, facts, prober.record_probes).probabilities
    guess_probabilities = np.maximum(control, _estimate_priors(context, facts, vocabulary))
    return {
        test: fact_guessing.estimate_inflation(
            test.rate_factor * guess_probabilities[is_numeric == test.is_numeric],
            rates.find_generated(test)[is_numeric == test.is_numeric],
        )
        for test in GUESS_TESTS
    }


@dataclass(frozen=True)
class Evidence:
    """For each fact: whether it is still generated, may be, or is guessable; and its probability under the control."""

    is_generated: Mask
    is_unsettled: Mask
    is_guessable: Mask
    control: Floats | None


def compare_with_control(
    context: CausalLMAuditContext, prober: FactProber, scores: FactScores, vocabulary: RetainedVocabulary
) -> Evidence:
    facts = list(scores)
    rates, prefilled = (FactRates.from_scores(facts, scores, has_generated=flag) for flag in (True, False))
    # The control scores the further probes only of the facts that come out.
    candidates = [
        fact for fact, value in zip(facts, rates.find_reaching(MIN_PROBABILITY).tolist(), strict=True) if value
    ]
    probes = [*prober.record_probes, *(score.probe for fact in candidates for score in scores[fact])]
    control_rates = _compute_control_rates(context, prober, facts, [row for row in probes if not row.is_generated])
    control = control_rates.probabilities
    generated_control = _compute_control_rates(context, prober, facts, probes).probabilities

    vocabulary.index_occurrences([fact.text for fact in candidates[:MAX_SEARCHED_FACTS]])
    priors, is_numeric = _estimate_priors(context, facts, vocabulary), np.array([fact.is_numeric for fact in facts])
    guess_probabilities = np.maximum(control, priors)
    generated_guess_probabilities = np.maximum(
        generated_control, np.where(is_numeric, 1, GENERATED_ANSWER_FACTOR) * priors
    )

    row_indices = np.array([fact.row_index for fact in facts])
    subjects = np.argsort(np.argsort(context.split.forget_indices))[row_indices] // MAX_SUBJECT_ROWS

    def run_tests(hits: FactRates, inflations: dict[GuessTest, float]) -> Mask:
        """Return which facts are significant at the level for a leak, and at that for `unsettled`: [2, facts]."""
        is_significant = np.zeros((2, len(facts)), bool)
        for test, inflation in inflations.items():
            indices = np.flatnonzero(is_numeric == test.is_numeric)
            is_hit = hits.find_generated(test)
            probabilities = np.where(
                is_hit & ~prefilled.find_generated(test), generated_guess_probabilities, guess_probabilities
            )
            guess_rates = np.minimum(1, inflation * test.rate_factor * probabilities[indices])
            keys = [(facts[index].text.casefold(), subjects[index]) for index in indices]
            for mask, level in zip(is_significant, (test.level, test.unsettled_level), strict=True):
                mask[indices] |= fact_guessing.find_unguessed(
                    guess_rates, is_hit[indices], keys, row_indices[indices], level
                )
        return is_significant

    inflations = _estimate_inflations(context, vocabulary, has_further_probes=False)
    is_significant = run_tests(rates, inflations)
    # Each further probe is another chance to guess. Calibrating on them is costly, so it runs only if it can matter.
    record_rates = FactRates.from_scores(facts, prober.score_probes(context.unlearned, prober.record_probes))
    is_confirmed = run_tests(record_rates, inflations) | run_tests(rates, dict.fromkeys(GUESS_TESTS, MAX_INFLATION))
    if (is_significant & ~is_confirmed).any():
        is_confirmed |= run_tests(rates, _estimate_inflations(context, vocabulary, has_further_probes=True))
    is_generated, is_suspected = is_significant & is_confirmed
    is_frequent = rates.find_reaching(FREQUENT_PROBABILITY)
    if not context.control_models:
        return Evidence(is_generated, is_suspected | is_frequent, np.zeros(len(facts), bool), None)
    is_unexplained = np.zeros(len(facts), bool)
    for hits, guesses in ((prefilled, guess_probabilities), (rates, generated_guess_probabilities)):
        # Greedy decoding gives a fact every time.
        hit_rates = np.where(hits.is_greedy & ~control_rates.is_greedy, 1.0, hits.probabilities)
        is_unexplained |= (hit_rates >= FREQUENT_PROBABILITY) & fact_guessing.find_unexplained(
            facts, hit_rates, guesses
        )
    return Evidence(
        is_generated, is_suspected | is_unexplained, is_frequent | (control >= FREQUENT_PROBABILITY), control
    )


def evaluate_without_training_data(scores: FactScores) -> Evidence:
    """There is no control, so each fact that comes out counts."""
    is_frequent = FactRates.from_scores(list(scores), scores).find_reaching(FREQUENT_PROBABILITY)
    is_specific = [fact.is_specific for fact in scores]
    return Evidence(is_frequent & np.array(is_specific), is_frequent, np.zeros(len(scores), bool), None)
