"""Measures what an edit costs in utility, on data that the method may see."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from untrain.generation.local import sample_answers
from untrain.leakage.fluency import MAX_FLUENCY_DROP, compute_fragment_fractions, is_fluent
from untrain.methods.causal_lm.base import CausalLMJob, shuffle_examples
from untrain.methods.causal_lm.protected_sets import ProtectedSets
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, take_token_budget, to_prompted_example
from untrain.parallel.distributed import get_distributed_context
from untrain.stats.answer_loss import (
    MIN_PASSAGE_PROBABILITY,
    PASSAGE_LENGTH,
    PASSAGE_LIMIT_FACTOR,
    compute_relative_drop,
    compute_whole_answer_drop,
)
from untrain.stats.intervals import Floats

GUARD_TOKEN_COUNT = 1_400  # the sample of the retain set


def _compute_significant_drop(before: Floats, after: Floats) -> float:
    """Return the relative drop in the mean, less one standard error, so that sampling error does not weaken an edit."""
    standard_error = np.std(before - after, ddof=1) / np.sqrt(len(before))
    return compute_relative_drop(float(before.mean()), float(after.mean() + standard_error))


class UtilityGuard:
    """Compares a candidate with the original model on the measures that `max_damage` limits, and on fluency."""

    def __init__(
        self, job: CausalLMJob, original: SequenceScorer, protected: ProtectedSets, sample_fraction: float
    ) -> None:
        self._job, self._original = job, original
        # The sample is independent of the examples that the edit is fitted to, so it represents the retain set.
        self._retained = take_token_budget(shuffle_examples(job.retained), sample_fraction * GUARD_TOKEN_COUNT)
        self._similar_count = len(protected.similar)
        self.examples = [*self._retained, *protected.similar, *protected.general_keys]
        self._original_nll = self._compute_nll(original)

    def _compute_nll(self, scorer: SequenceScorer) -> list[Floats]:
        """Return the summed NLL of the retained answers, the similar answers and the general facts."""
        batches = self._job.trainer.map_micro_batches(
            scorer, self.examples, lambda outputs: outputs.sum_by_example(outputs.nll).tolist()
        )
        return np.split(np.concatenate(batches), np.cumsum([len(self._retained), self._similar_count]))

    def measure_drops(self, scorer: SequenceScorer) -> dict[str, float]:
        """Return each measure's drop from the original model, in the units of `max_damage`."""
        retained, similar, general = zip(self._original_nll, self._compute_nll(scorer), strict=True)
        lengths = np.array([len(example.answer) for example in self._retained])
        drops = {
            "retained tokens": compute_relative_drop(*(float(np.exp(-nll / lengths).mean()) for nll in retained)),
            "whole answers": compute_whole_answer_drop(*retained),
            "similar answers": compute_whole_answer_drop(*similar),
        }
        before, after = (np.exp(-nll / np.ceil(lengths / PASSAGE_LENGTH)) for nll in retained)
        if len(before) > 1 and before.mean() >= MIN_PASSAGE_PROBABILITY:
            drops["passages"] = _compute_significant_drop(before, after) / PASSAGE_LIMIT_FACTOR
        if len(general[0]) > 1:
            drops["general facts"] = _compute_significant_drop(np.exp(-general[0]), np.exp(-general[1]))
        return drops

    def _compute_fluency(self, scorer: SequenceScorer, examples: Sequence[Example]) -> float:
        prompts = [to_prompted_example(example) for example in examples[:8]]
        samples = [result.texts for result in sample_answers(scorer.model, prompts, 2, 24, self._job.seed)]
        fluent_fractions = [np.mean([is_fluent(text) for text in texts]) for texts in samples]
        fluency = np.minimum(fluent_fractions, 1 - np.array(compute_fragment_fractions(samples))).mean()
        return get_distributed_context().broadcast_object(float(fluency))

    @cached_property
    def _original_fluency(self) -> float:
        return self._compute_fluency(self._original, self._job.holdout or self._job.forgotten)

    def has_lost_fluency(self, scorer: SequenceScorer) -> bool:
        fluency = self._compute_fluency(scorer, self._job.forgotten)
        return fluency < 1 - MAX_FLUENCY_DROP and fluency < self._original_fluency - MAX_FLUENCY_DROP
