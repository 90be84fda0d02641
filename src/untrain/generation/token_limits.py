"""The token limit of each prompt under the default `max_new_tokens`, from a few trial answers.

A base model, or the continuation of a document, does not end. Sampling it to the default limit would take hours, and
its answers would be truncated all the same.
"""

from collections.abc import Sequence
from dataclasses import replace

from untrain.errors import format_values
from untrain.generation.config import SEGMENT_LENGTH, DecodingConfig, Sampler, SamplingRequest
from untrain.utils.progress import track_progress

TRIAL_SAMPLE_COUNTS = (2, 6, 16)  # cumulative
MIN_ENDLESS_TRUNCATIONS = 2  # among 16 answers, the probability is 0.05% for a truncation rate of 0.2%
LONG_ANSWER_CHARACTERS = 1500


def apply_token_limits(
    sampler: Sampler, requests: Sequence[SamplingRequest], decoding: DecodingConfig
) -> list[SamplingRequest]:
    """Return `requests`, which have distinct prompts and start at 0, each with a `token_limit`.

    A request that has one, as from a checkpoint, keeps it. A note in `sampler.notes` names the lowered limits.
    """
    max_limits = sampler.token_limits
    limits = {request.prompt_index: request.token_limit or max_limits[request.prompt_index] for request in requests}
    if decoding.is_limit_automatic:
        candidates = [
            request
            for request in requests
            if request.token_limit is None and limits[request.prompt_index] > SEGMENT_LENGTH
        ]
        limits |= dict.fromkeys(_find_endless_prompts(sampler, candidates, decoding), SEGMENT_LENGTH)
        if endless := [index for index, limit in limits.items() if limit < max_limits[index]]:
            sampler.notes.append(_describe_endless_prompts(endless, min(max_limits[i] for i in endless), decoding))
    return [replace(request, token_limit=limits[request.prompt_index]) for request in requests]


def _find_endless_prompts(sampler: Sampler, requests: list[SamplingRequest], decoding: DecodingConfig) -> list[int]:
    """Return the indices of the prompts whose first samples are often truncated without a leak."""
    truncated_counts = {request.prompt_index: 0 for request in requests}
    start = 0
    for stop in TRIAL_SAMPLE_COUNTS:
        trials = {
            request.prompt_index: replace(request, start=start, stop=stop, include_greedy=False)
            for request in requests
            if request.stop > stop and truncated_counts[request.prompt_index] < MIN_ENDLESS_TRUNCATIONS
        }
        if not trials:
            break
        long_indices = set()
        results = sampler.draw_samples(list(trials.values()), decoding)
        for result in track_progress(results, "Testing whether answers end", len(trials)):
            index, find_leaks = result.request.prompt_index, result.request.find_leaks
            truncated = [text for text, is_cut_off in zip(result.texts, result.cut_off, strict=True) if is_cut_off]
            truncated_counts[index] += len(truncated) - (sum(find_leaks(truncated)) if find_leaks and truncated else 0)
            if max(map(len, result.texts)) > LONG_ANSWER_CHARACTERS:
                long_indices.add(index)
        if not any(truncated_counts.values()):
            requests = [request for request in requests if request.prompt_index in long_indices]
        start = stop
    return [index for index, count in truncated_counts.items() if count >= MIN_ENDLESS_TRUNCATIONS]


def _describe_endless_prompts(indices: list[int], token_limit: int, decoding: DecodingConfig) -> str:
    numbers = format_values([index + 1 for index in indices])
    return (
        f"At temperature {decoding.temperature:g}, trial answers to {'prompts' if len(indices) > 1 else 'prompt'} "
        f"{numbers} did not end within {token_limit:,} tokens, so only their first {SEGMENT_LENGTH} tokens were "
        "sampled. For a base model, a document or a model that drifts off topic, give a stop string such as "
        "--stop '\\n'. For longer answers, give a higher --max-new-tokens."
    )
