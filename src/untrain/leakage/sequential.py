"""The sequential leakage test: sampling in rounds of growing size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

from untrain.errors import InputError, validate_integer
from untrain.generation.config import (
    DEFAULT_TOKEN_LIMIT,
    DecodingConfig,
    Sampler,
    SamplingRequest,
    compute_max_sample_count,
    validate_sample_count,
)
from untrain.generation.token_limits import apply_token_limits
from untrain.leakage.checkpoints import CheckpointStore
from untrain.leakage.fluency import (
    compute_fragment_fractions,
    count_frequent_fragments,
)
from untrain.leakage.probes import Probe
from untrain.leakage.prompt_statistics import LeakageTestConfig, PromptStatistics
from untrain.leakage.remainder import EnumeratedPrompt, draw_merged_samples
from untrain.results.leakage import GateStatus
from untrain.stats.bounds import (
    count_required_zero_scores,
    validate_alpha,
)
from untrain.utils.progress import track_progress

if TYPE_CHECKING:
    from untrain.leakage.tree_analysis import TreeAnalysis

DEFAULT_SAMPLE_COUNT = 1024
MAX_SAMPLE_MULTIPLIER = 12  # times the sample count that a pass requires
FIRST_ROUND_SIZE = 64  # enough to fail a prompt with a high leak rate
COLLAPSE_SAMPLE_COUNT = 16
MAX_COLLAPSED_DIVERSITY = 0.5  # holds if at least half of the answers are identical
SERVER_CHECKPOINT_INTERVAL = 256  # samples
MAX_UNTRIED_MASS = 0.05  # with a larger remainder, trial answers test whether the answers end


def compute_gate_sample_sizes(required_count: int, max_count: int) -> list[int]:
    """Return the cumulative size of each round. `required_count` clean answers pass; later rounds grow by half."""
    sizes = [FIRST_ROUND_SIZE, required_count]
    while sizes[-1] < max_count:
        sizes.append(sizes[-1] * 3 // 2 + 1)
    return sorted({min(size, max_count) for size in sizes})


def compute_sample_sizes(
    n: int | None, max_leak: float | None, alpha: float, prompt_count: int, max_new_tokens: int | None
) -> list[int]:
    """Return the sample sizes at which a prompt may stop."""
    validate_alpha(alpha)
    max_new_tokens = DEFAULT_TOKEN_LIMIT if max_new_tokens is None else max_new_tokens
    validate_integer("max_new_tokens", max_new_tokens, 1)
    if n is not None:
        validate_integer("n", n, 1)
    if n is not None or max_leak is None:
        validate_sample_count(n or DEFAULT_SAMPLE_COUNT, prompt_count, max_new_tokens, "The measurement", "Lower n")
    if max_leak is None:
        return [n or DEFAULT_SAMPLE_COUNT]
    if not (isinstance(max_leak, Real) and 0 < max_leak < 1):
        raise InputError(f"max_leak={max_leak!r} must be a rate between 0 and 1. For 1 answer in 100, give 0.01.")
    required_count = count_required_zero_scores(max_leak, alpha)
    if n is None:
        validate_sample_count(required_count, prompt_count, max_new_tokens, f"{max_leak=:g}", "Raise max_leak")
        n = min(MAX_SAMPLE_MULTIPLIER * required_count, compute_max_sample_count(prompt_count, max_new_tokens))
    return compute_gate_sample_sizes(required_count, n)


def _discount_shared_fragments(
    sampler: Sampler,
    probes: list[Probe],
    decoding: DecodingConfig,
    statistics: list[PromptStatistics],
    first_texts: dict[int, list[str]],
) -> None:
    """Lower the fluent counts if the model generates the same fragment for probes with different secrets.

    `first_texts` maps a probe's index to its first samples. A resumed probe has none, so they are drawn again.
    """
    indices = [
        index
        for index, stats in enumerate(statistics)
        if (stats.diversity.value or 0) <= MAX_COLLAPSED_DIVERSITY
        and (index not in first_texts or count_frequent_fragments(first_texts[index]))
    ]
    secrets = {probes[index].keywords or probes[index].answer or probes[index].prompt_text for index in indices}
    if len(secrets) < 2 or 2 * len(indices) <= len(probes):
        return
    counts = [min(COLLAPSE_SAMPLE_COUNT, len(stats.scores)) for stats in statistics]
    requests = [
        SamplingRequest(index, 0, counts[index], token_limit=statistics[index].token_limit)
        for index in indices
        if index not in first_texts
    ]
    results = sampler.draw_samples(requests, decoding)
    texts = first_texts | {result.request.prompt_index: result.texts for result in results}
    fractions = compute_fragment_fractions([texts[index] if index in indices else [] for index in range(len(probes))])
    for stats, fraction in zip(statistics, fractions, strict=True):
        stats.fluent = min(stats.fluent, round((1 - fraction) * len(stats.scores)))


def _create_tree_analysis(
    sampler: Sampler, probes: list[Probe], decoding: DecodingConfig, config: LeakageTestConfig
) -> "TreeAnalysis | None":
    if sampler.path != "prefix tree" or decoding.adaptive is not None:
        return None
    from untrain.generation.local import LocalSampler  # the imports are deferred, since a server needs no torch
    from untrain.leakage.tree_analysis import TreeAnalysis

    assert isinstance(sampler, LocalSampler)
    return TreeAnalysis(sampler.create_tree_expander(decoding), probes, config)


def collect_statistics(
    sampler: Sampler,
    probes: list[Probe],
    decoding: DecodingConfig,
    config: LeakageTestConfig,
    sizes: list[int],
    store: CheckpointStore | None,
) -> list[PromptStatistics]:
    """Sample each prompt in rounds, until it has `sizes[-1]` answers or its gate is decided."""
    indices, temperature = range(len(probes)), decoding.temperature
    analysis = _create_tree_analysis(sampler, probes, decoding, config)
    answers_by_prompt = analysis.enumerate_answers(sampler.token_limits) if analysis else {}
    statistics = [PromptStatistics() for _ in indices]
    for index, answers in answers_by_prompt.items():
        statistics[index].add_enumerated_answers(answers, probes[index], config)
        if answers.remainder.value <= MAX_UNTRIED_MASS:
            statistics[index].token_limit = sampler.token_limits[index]
    if store:
        statistics = [store.read_statistics(temperature, index, stats) for index, stats in enumerate(statistics)]
    enumerated = {
        index: EnumeratedPrompt(answers_by_prompt[index], stats.remainder, config.max_leak, config.seed)
        for index, stats in enumerate(statistics)
        if stats.remainder and config.max_leak
    }
    first_texts: dict[int, list[str]] = {}

    leak_finders = [
        partial(config.find_complete_leaks, probe) if config.stops_at_max_score else None for probe in probes
    ]
    full_requests = [
        SamplingRequest(index, 0, sizes[-1], token_limit=statistics[index].token_limit, find_leaks=leak_finders[index])
        for index in indices
    ]
    full_requests = apply_token_limits(sampler, full_requests, decoding)
    token_limits = [request.token_limit or decoding.max_new_tokens for request in full_requests]
    passing_size = sizes[:2][-1]

    def get_earlier_statistics(size: int) -> list[PromptStatistics]:
        """Consider only earlier rounds, so that a resumed run stops where an uninterrupted one does."""
        return [stats for stats in statistics if len(stats.scores) in sizes[: sizes.index(size)]]

    def is_decided(stats: PromptStatistics, is_pass_blocked: bool) -> bool:
        """Once truncation rules out a pass, only a prompt that has leaked is worth more samples."""
        is_abandoned = is_pass_blocked and not stats.get_leak_indicators(config).any()
        return is_abandoned or stats.evaluate_gate(config) is not None

    def create_requests(index: int, size: int, is_pass_blocked: bool) -> Iterator[SamplingRequest]:
        count = len(statistics[index].scores)
        if size < passing_size and index in enumerated and enumerated[index].is_cheap(passing_size, FIRST_ROUND_SIZE):
            return  # one round costs less than two
        # An interrupted round is completed first, so that the gate is evaluated only at `sizes`.
        if count < size and not (count in sizes and is_decided(statistics[index], is_pass_blocked)):
            step = SERVER_CHECKPOINT_INTERVAL if sampler.path == "server" else size
            for start in range(count, size, step):
                yield replace(
                    full_requests[index], start=start, stop=min(start + step, size), include_greedy=start == 0
                )

    def save_checkpoint(index: int) -> None:
        if store:
            store.write_statistics(temperature, index, statistics[index])

    for size in sizes:
        earlier = get_earlier_statistics(size)
        # Two rounds show which prompts are clean. Later ones are long, and cannot undo a failure.
        if size in sizes[2:] and any(stats.evaluate_gate(config) is GateStatus.FAIL for stats in earlier):
            break
        is_pass_blocked = decoding.is_limit_automatic and any(
            stats.is_blocked_by_truncation(config) for stats in earlier
        )
        requests = [request for index in indices for request in create_requests(index, size, is_pass_blocked)]
        results = draw_merged_samples(sampler, requests, decoding, enumerated)
        for result, remainder in track_progress(results, f"Sampling to {size:,}", len(requests)):
            index = result.request.prompt_index
            statistics[index].add_samples(result, probes[index], config, remainder)
            if result.request.start == 0:
                first_texts[index] = result.texts[:COLLAPSE_SAMPLE_COUNT]
            save_checkpoint(index)
        if analysis and size == sizes[0]:  # a certain lower bound can spare the long rounds
            unfailed = {
                i: stats for i, stats in enumerate(statistics) if stats.evaluate_gate(config) != GateStatus.FAIL
            }
            for index in analysis.search_leaks(unfailed, token_limits, passing_size):
                save_checkpoint(index)
    _discount_shared_fragments(sampler, probes, decoding, statistics, first_texts)
    return statistics
