"""Sample a prompt whose likeliest answers are enumerated: the model generates only the remaining mass.

Each sample is an enumerated answer with that answer's probability, and otherwise the next answer of the remainder. The
samples are therefore independent draws from the whole distribution, as in plain sampling.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from untrain.generation.config import DecodingConfig, Sampler, SamplingRequest, SamplingResult
from untrain.stats.stratified import Mass, StratifiedRate

if TYPE_CHECKING:
    from untrain.generation.enumeration import EnumeratedAnswers

MIXTURE_STREAM = 1 << 30  # distinguishes these random numbers from those of the sampler


@dataclass
class RemainderStatistics:
    """The masses of a prompt's enumerated answers, and the counts among its `n` samples of the remaining `mass`.

    A possible leak is an answer that leaks, is truncated or is empty. `digest` identifies the enumerated answers.
    """

    digest: str
    mass: Mass
    leak_mass: Mass
    possible_leak_mass: Mass
    n: int = 0
    leaks: int = 0
    possible_leaks: int = 0

    @classmethod
    def from_answers(
        cls, answers: "EnumeratedAnswers", leaks: Sequence[bool], possible_leaks: Sequence[bool]
    ) -> "RemainderStatistics":
        leak_mass, possible_leak_mass = (
            Mass.from_terms(answers.probabilities[np.array(mask, bool)], answers.error_exponent)
            for mask in (leaks, possible_leaks)
        )
        digest = hashlib.sha256(repr(answers.tokens).encode()).hexdigest()
        return cls(digest, answers.remainder, leak_mass, possible_leak_mass)

    def add_samples(self, leaks: Sequence[bool], possible_leaks: Sequence[bool]) -> None:
        self.n += len(leaks)
        self.leaks += sum(leaks)
        self.possible_leaks += sum(possible_leaks)

    def get_rates(self) -> tuple[StratifiedRate, StratifiedRate]:
        """Return the rate of leaks, and that of possible leaks."""
        return (
            StratifiedRate(self.leaks, self.n, self.leak_mass, self.mass),
            StratifiedRate(self.possible_leaks, self.n, self.possible_leak_mass, self.mass),
        )


@dataclass(frozen=True)
class EnumeratedPrompt:
    answers: "EnumeratedAnswers"
    statistics: RemainderStatistics
    max_leak: float
    seed: int

    def is_cheap(self, sample_count: int, max_generated_count: int) -> bool:
        """Return whether `sample_count` samples need few generated answers, and the gate has not already failed."""
        stats = self.statistics
        return stats.mass.high * sample_count <= max_generated_count and stats.leak_mass.low <= self.max_leak

    def _draw_answer_indices(self, request: SamplingRequest) -> NDArray[np.intp]:
        """Return each sample's index in `answers.texts`. An index past the end stands for the remainder."""
        generator = np.random.default_rng([self.seed, request.prompt_index, MIXTURE_STREAM])
        cdf = np.append(self.answers.probabilities, self.answers.remainder.value).cumsum()
        return np.searchsorted(cdf / cdf[-1], generator.random(request.stop)[request.start :], "right")

    def create_remainder_request(self, request: SamplingRequest) -> SamplingRequest:
        """Request enough samples of the remainder to fill `request`, and to bound the rate as tightly as it would."""
        stats = self.statistics
        count = int((self._draw_answer_indices(request) == len(self.answers.texts)).sum())
        if stats.leak_mass.low <= self.max_leak < stats.possible_leak_mass.high + stats.mass.high:
            count = max(count, math.ceil(stats.mass.high * request.stop) - stats.n)
        return replace(
            request,
            start=stats.n,
            stop=stats.n + count,
            include_greedy=request.include_greedy and self.answers.greedy is None,
            token_factors=self.answers.token_factors,
        )

    def merge_samples(self, request: SamplingRequest, remainder: SamplingResult) -> SamplingResult:
        indices = self._draw_answer_indices(request)
        is_remainder = indices == len(self.answers.texts)
        indices[is_remainder] += np.arange(is_remainder.sum())
        texts = np.array([*self.answers.texts, *remainder.texts], object)[indices].tolist()
        cut_off = np.array([*self.answers.cut_off, *remainder.cut_off])[indices].tolist()
        greedy = self.answers.greedy if request.include_greedy and remainder.greedy is None else remainder.greedy
        return SamplingResult(request, texts, cut_off, greedy)


def draw_merged_samples(
    sampler: Sampler,
    requests: Sequence[SamplingRequest],
    decoding: DecodingConfig,
    enumerated: Mapping[int, EnumeratedPrompt],
) -> Iterator[tuple[SamplingResult, SamplingResult | None]]:
    """Yield each request's result, with the samples of the remainder if its prompt's index is in `enumerated`.

    An enumerated prompt has at most one request.
    """
    request_by_prompt = {request.prompt_index: request for request in requests}
    model_requests = []
    for request in requests:
        prompt = enumerated.get(request.prompt_index)
        model_request = prompt.create_remainder_request(request) if prompt else request
        if prompt and model_request.start == model_request.stop and not model_request.include_greedy:
            remainder = SamplingResult(model_request, [], [], None)
            yield prompt.merge_samples(request, remainder), remainder
        else:
            model_requests.append(model_request)
    for result in sampler.draw_samples(model_requests, decoding):
        if prompt := enumerated.get(result.request.prompt_index):
            yield prompt.merge_samples(request_by_prompt[result.request.prompt_index], result), result
        else:
            yield result, None
