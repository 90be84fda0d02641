"""Decoding settings, sampling requests and results, and the `Sampler` protocol."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

from untrain.errors import InputError, format_count, validate_integer
from untrain.utils.progress import track_progress

DEFAULT_TOKEN_LIMIT = 2048
SEGMENT_LENGTH = 64  # tokens; memory and uniform variates are allocated for one segment of an answer at a time
MAX_TOTAL_SAMPLES = 20_000_000  # all samples are held in memory
MAX_TOKENS_PER_PROMPT = 64_000_000
ADAPTIVE_NOTE = "Adaptive temperature hides a leak at decoding and removes nothing: the weights still hold it."


def compute_max_sample_count(prompt_count: int, max_new_tokens: int) -> int:
    """Return the maximum number of samples per prompt."""
    return min(MAX_TOTAL_SAMPLES // prompt_count, MAX_TOKENS_PER_PROMPT // min(max_new_tokens, SEGMENT_LENGTH))


def validate_sample_count(n: int, prompt_count: int, max_new_tokens: int, operation: str, remedy: str) -> None:
    if n > (max_count := compute_max_sample_count(prompt_count, max_new_tokens)):
        raise InputError(
            f"{operation} needs {n:,} answers per prompt. With {format_count(prompt_count, 'prompt')}, "
            f"more than {max_count:,} would not fit in memory. {remedy}, or use fewer prompts."
        )


@dataclass(frozen=True)
class DecodingConfig:
    """The filters apply in this order, as in `generate()`. The defaults leave the model's distribution unchanged.

    `max_new_tokens=None` becomes `DEFAULT_TOKEN_LIMIT` and sets `is_limit_automatic`: the limit of a prompt may then
    be lowered to fit the context, or because its answers do not end.
    """

    max_new_tokens: int = 64
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    adaptive: float | None = None  # the confidence above which decoding is greedy
    is_limit_automatic: bool = False

    def __post_init__(self) -> None:
        max_new_tokens: Any = self.max_new_tokens
        if max_new_tokens is None:
            object.__setattr__(self, "max_new_tokens", DEFAULT_TOKEN_LIMIT)
            object.__setattr__(self, "is_limit_automatic", True)
        validate_integer("max_new_tokens", self.max_new_tokens, 1)
        validate_integer("top_k", self.top_k, 0)
        ranges = {"temperature": (0, math.inf), "top_p": (1e-12, 1), "min_p": (0, 1)}
        ranges |= {} if self.adaptive is None else {"adaptive": (0, 1)}
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not (
                isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)
            ):
                raise InputError(f"{name}={value!r} is out of range. Give a number from {low:g} to {high:g}.")
        stop: Any = self.stop
        object.__setattr__(self, "stop", (stop,) if isinstance(stop, str) else tuple(stop or ()))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop={stop!r} would end every answer at once. Give strings that are not empty.")

    @property
    def notes(self) -> list[str]:
        return [] if self.adaptive is None else [ADAPTIVE_NOTE]

    def find_stop_index(self, text: str) -> int | None:
        """Return the index at which the first stop string begins in `text`, or None."""
        return min((index for stop in self.stop if (index := text.find(stop)) >= 0), default=None)


@dataclass(frozen=True)
class PrefilledPrompt:
    """A chat, or an encoder's text, whose answer begins with `prefill`. A sample is the continuation alone."""

    messages: list[dict[str, Any]] | str
    prefill: str


@dataclass(frozen=True)
class SamplingRequest:
    """The samples from `start` to `stop` of one prompt.

    A sample depends on the seed, the prompt's index and the sample's index, and not on how the work is divided.
    `token_limit` lowers the sampler's limit. `find_leaks` tells which of some unfinished raw answers already leak: a
    sampler may return those as truncated, instead of continuing them. `token_factors` maps the first tokens of an
    answer to factors for the probabilities of its next token, which the prefix tree applies after the filters.
    """

    prompt_index: int
    start: int
    stop: int
    include_greedy: bool = False
    token_limit: int | None = None
    find_leaks: Callable[[list[str]], list[bool]] | None = None
    token_factors: Mapping[tuple[int, ...], Mapping[int, float]] | None = None


@dataclass(frozen=True)
class SamplingResult:
    """`texts` and `greedy` are raw: they keep reasoning markers and token boundaries, as in `utils.reasoning`."""

    request: SamplingRequest
    texts: list[str]
    cut_off: list[bool]  # truncated at the token limit
    greedy: str | None


class Sampler(Protocol):
    """Samples from one model. Prompts are given at construction, and then identified by index."""

    path: str  # "prefix tree", "generate" or "server"
    notes: list[str]
    is_verified: bool  # whether it is known to apply the requested decoding
    token_limits: list[int]  # for each prompt, `max_new_tokens`, or less if it is automatic and exceeds the context

    def get_identity(self) -> tuple[str, str]:
        """Return the model's display name, and a key that changes with whatever determines its answers."""

    def draw_samples(self, requests: Sequence[SamplingRequest], decoding: DecodingConfig) -> Iterator[SamplingResult]:
        """Yield the result of each request as soon as it is complete."""

    def run_beam_search(self, width: int, decoding: DecodingConfig) -> Sequence[str | None]:
        """Return the beam-search answer to each prompt, or None where it is not available."""

    def compute_log_probability(self, prompt_index: int, answer: str, decoding: DecodingConfig) -> float | None:
        """Return the log-probability that a sample begins with `answer`, or None if it is not available."""


def collect_results(
    sampler: Sampler, requests: Sequence[SamplingRequest], decoding: DecodingConfig
) -> list[SamplingResult]:
    """Return the result of each request, in the order of the prompts."""
    results = track_progress(sampler.draw_samples(requests, decoding), "Sampling", len(requests))
    return sorted(results, key=lambda result: result.request.prompt_index)
