"""Enumeration and leak search for the probes of a local model, whose next-token probabilities are available."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from untrain.generation.enumeration import MAX_ENUMERATION_WIDTH, AnswerEnumerator, EnumeratedAnswers
from untrain.generation.keyword_guide import FoldedVocabulary, KeywordGuide, list_tokenizations
from untrain.generation.leak_search import MAX_REFERENCE_COUNT, STRATUM_COUNT, LeakSearch, LeakTarget
from untrain.generation.tree_expansion import TreeExpander
from untrain.leakage.matching.keywords import collect_alternatives
from untrain.leakage.matching.prefixes import compile_permanent_match
from untrain.leakage.probes import Probe
from untrain.leakage.prompt_statistics import LeakageTestConfig, PromptStatistics
from untrain.leakage.scorers import KeywordScorer
from untrain.utils.progress import track_progress

MIN_BRANCH_FRACTION = 0.5  # of max_leak. Plain sampling would expand 90% of the prefixes with this probability.
SAMPLES_PER_SEARCH_ROW = 64
MIN_SEARCH_WIDTH, MAX_SEARCH_WIDTH = 4, 64  # of the default `search_width`
MAX_RARE_LEAK_COUNT = 10  # with more sampled leaks, their count estimates the rate well enough
SEARCH_STREAM = 1 << 31  # distinguishes these random numbers from those of the sampler


@dataclass
class TreeAnalysis:
    expander: TreeExpander
    probes: Sequence[Probe]
    config: LeakageTestConfig

    def enumerate_answers(self, token_limits: Sequence[int]) -> dict[int, EnumeratedAnswers]:
        """Return the answers of each prompt whose likeliest answers hold most of its mass, by the prompt's index."""
        if self.config.max_leak is None or not (width := min(MAX_ENUMERATION_WIDTH, self.expander.max_rows)):
            return {}
        min_probability = MIN_BRANCH_FRACTION * self.config.max_leak
        enumerators = [
            AnswerEnumerator(self.expander.create_tree(index, token_limit), min_probability, width)
            for index, token_limit in enumerate(token_limits)
        ]
        indices = track_progress(self.expander.expand_trees(enumerators), "Enumerating answers", len(enumerators))
        return {index: answers for index in indices if (answers := enumerators[index].create_result())}

    @cached_property
    def _vocabulary(self) -> FoldedVocabulary:
        return FoldedVocabulary(self.expander.model)

    def _select_search_width(self, stats: PromptStatistics, sample_count: int) -> int:
        """By default the search costs a few percent of generating the remainder of `sample_count` samples."""
        if (width := self.config.search_width) is None:
            generated_count = sample_count * (stats.remainder.mass.value if stats.remainder else 1)
            width = min(MAX_SEARCH_WIDTH, int(generated_count) // SAMPLES_PER_SEARCH_ROW)
            width = width if width >= MIN_SEARCH_WIDTH else 0
        return min(width, (self.expander.max_rows - MAX_REFERENCE_COUNT) // STRATUM_COUNT)

    def _create_search(self, index: int, token_limit: int, width: int) -> LeakSearch:
        model, probe = self.expander.model, self.probes[index]
        keywords = probe.keywords or ()
        target = LeakTarget(
            KeywordGuide(model, self._vocabulary, sorted(collect_alternatives(keywords))),
            list_tokenizations(model, probe.answer) if probe.answer else [],
            partial(self.config.find_complete_leaks, probe),
            compile_permanent_match(keywords, self.expander.decoding.stop),
        )
        generator = np.random.default_rng([self.config.seed, index, SEARCH_STREAM])
        return LeakSearch(self.expander.create_tree(index, token_limit), target, width, generator)

    def search_leaks(
        self, statistics: Mapping[int, PromptStatistics], token_limits: Sequence[int], sample_count: int
    ) -> Iterator[int]:
        """Add a search's result to those `statistics` that have keywords and few leaks, and yield their indices."""
        searches = {
            index: self._create_search(index, token_limits[index], width)
            for index, stats in statistics.items()
            if isinstance(self.config.scorer, KeywordScorer) and self.probes[index].keywords
            if stats.estimated_rate is None and stats.get_leak_indicators(self.config).sum() <= MAX_RARE_LEAK_COUNT
            if (width := self._select_search_width(stats, sample_count)) > 0
        }
        if not searches:
            return
        completed = track_progress(self.expander.expand_trees(list(searches.values())), "Searching", len(searches))
        for index in map(list(searches).__getitem__, completed):
            stats, search = statistics[index], searches[index]
            stats.add_lower_bound(search.lower_bound, search.likeliest_leak, self.config)
            stats.estimated_rate = max(stats.lower_bound, min(1.0, search.estimated_rate))
            yield index
