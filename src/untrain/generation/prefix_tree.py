"""Sampling with prefix sharing: the model runs once per distinct prefix, and each sample draws its own tokens.

Samples advance in cohorts, one segment of tokens at a time. Between segments, each cohort's KV cache is resized to
its unfinished answers, and a new cohort takes the memory that is left. All cohorts share each forward pass, so long
answers do not run in a small batch of their own. Samples that do not fit in memory are deferred to a later cohort.
Each sample has fixed uniform variates, so deferring does not change it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from untrain.generation.cohort import Cohort, Members, PrefixCache
from untrain.generation.config import SEGMENT_LENGTH, DecodingConfig
from untrain.generation.encoder_decoder_cache import (
    SHARED_SOURCE_ATTENTION,
    EncoderDecoderTreeCache,
    create_trial_prompts,
)
from untrain.generation.sample_buffer import IntArray, SampleBuffer, StopCriterion
from untrain.generation.tree_attention import ATTENTION_IMPLEMENTATION, TreeCache
from untrain.models.causal_lm import LanguageModel, create_model_view
from untrain.models.scoring import (
    UnsupportedAttentionError,
    are_logits_close,
    get_probe_tokens,
    get_unsupported_attention_reason,
)
from untrain.utils.progress import track_progress

MAX_BATCH_PROMPTS = 16
MIN_BATCH_SAMPLES = 64  # a batch with fewer takes more prompts, since reading the weights dominates its time
MIN_COHORT_FRACTION = 0.2  # of the memory; each cohort adds its own attention calls to a forward pass
TRIAL_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class BatchLimits:
    """`max_answer_tokens` is the size of the KV cache for answers. Only a single answer may exceed it."""

    max_rows: int
    max_prompt_tokens: int
    max_answer_tokens: int


def create_tree_cache(model: LanguageModel, slots: int, steps: int) -> PrefixCache:
    """Return an empty cache of `slots` rows with `steps` new tokens each. `model` is that of a `TreeSupport`."""
    if model.is_encoder_decoder:
        return EncoderDecoderTreeCache(model.module, model.device)
    return TreeCache(model.module, model.device, slots, steps)


class TreeSampler:
    def __init__(
        self, model: LanguageModel, decoding: DecodingConfig, is_finished: StopCriterion, limits: BatchLimits
    ) -> None:
        self._model, self._decoding, self._is_finished, self._limits = model, decoding, is_finished, limits
        self._cohorts: list[Cohort] = []  # oldest first
        # These two estimates size a new cohort, and are updated from the earlier ones.
        self._samples_per_row = math.inf
        self._tokens_per_row = 2.0 * SEGMENT_LENGTH

    def fill_buffers(self, buffers: Sequence[SampleBuffer]) -> Iterator[int]:
        """Fill `buffers`, and yield the index of each once it is complete."""
        pending = list(range(len(buffers)))
        token_limit = max(buffer.token_limit for buffer in buffers)
        while pending:
            with torch.inference_mode():
                self._resize_cohorts(token_limit)
                cohort = self._start_cohort([buffers[index] for index in pending], token_limit)
                self._decode_segment(min(SEGMENT_LENGTH, token_limit))
            if cohort:
                samples_per_row = (cohort.stored_count + cohort.active_count) / cohort.peak_row_count
                self._samples_per_row = max(1, min(2 * self._samples_per_row, samples_per_row))
                del cohort  # frees the KV cache of a finished cohort
            is_complete = {index: buffers[index].is_stored.all() for index in pending}
            yield from (index for index in pending if is_complete[index])
            pending = [index for index in pending if not is_complete[index]]

    def _resize_cohorts(self, token_limit: int) -> None:
        """Extend each cohort by a segment. Older ones have priority, since evicting a sample wastes its tokens."""
        free_rows, free_tokens = self._limits.max_rows, self._limits.max_answer_tokens
        for cohort in self._cohorts:
            step_count = min(cohort.step + SEGMENT_LENGTH, token_limit)
            active_fraction = cohort.active_count / (cohort.active_count + cohort.stored_count)
            self._tokens_per_row = max(self._tokens_per_row, step_count * active_fraction)
            min_slot_count = int(cohort is self._cohorts[0])
            slot_count = max(min_slot_count, min(cohort.active_count, free_rows, free_tokens // step_count))
            cohort.resize_cache(slot_count, step_count)
            free_rows, free_tokens = free_rows - slot_count, free_tokens - slot_count * step_count
        self._cohorts = [cohort for cohort in self._cohorts if cohort.active_count]

    def _start_cohort(self, buffers: Sequence[SampleBuffer], token_limit: int) -> Cohort | None:
        """Start the next pending samples of `buffers`, if the running cohorts leave enough memory."""
        limits, tokens_per_row = self._limits, min(self._tokens_per_row, token_limit)
        free_rows = limits.max_rows - sum(cohort.slot_count for cohort in self._cohorts)
        free_tokens = limits.max_answer_tokens - sum(
            cohort.slot_count * max(tokens_per_row, cohort.step + 2 * SEGMENT_LENGTH) + cohort.prompt_token_count
            for cohort in self._cohorts
        )
        row_count = min(free_rows, int(free_tokens / tokens_per_row))
        max_row_count = min(limits.max_rows, limits.max_answer_tokens / tokens_per_row)
        if self._cohorts and row_count < MIN_COHORT_FRACTION * max_row_count:
            return None
        row_count = max(1, row_count)
        if not (members := self._select_members(buffers, row_count)):
            return None
        slot_count = min(row_count, sum(len(indices) for _, indices in members))
        cache = create_tree_cache(self._model, slot_count, min(SEGMENT_LENGTH, token_limit))
        self._cohorts.append(Cohort(members, cache, slot_count, self._decoding, self._is_finished))
        return self._cohorts[-1]

    def _select_members(self, buffers: Sequence[SampleBuffer], row_count: int) -> Members:
        members: list[tuple[SampleBuffer, IntArray]] = []
        max_samples = self._samples_per_row * row_count
        sample_count = token_count = 0
        for buffer in buffers:
            is_pending = ~buffer.is_stored
            for cohort in self._cohorts:
                is_pending[cohort.get_active_indices(buffer)] = False
            if not is_pending.any():
                continue
            token_count += len(buffer.prompt)
            is_full = sample_count + 1 > max_samples or len(members) == row_count
            is_full |= len(members) >= MAX_BATCH_PROMPTS and sample_count >= MIN_BATCH_SAMPLES
            if members and (is_full or token_count > self._limits.max_prompt_tokens):
                break
            indices = np.flatnonzero(is_pending)[: int(min(max_samples - sample_count, len(is_pending)))]
            members.append((buffer, indices))
            sample_count += len(indices)
        return members

    def _decode_segment(self, step_count: int) -> None:
        for _ in track_progress(range(step_count), "Tokens", step_count):
            steps: list[Any] = [(cohort.cache, *cohort.draw_next_tokens()) for cohort in self._cohorts]
            steps = [step for step, cohort in zip(steps, self._cohorts, strict=True) if cohort.active_count]
            self._cohorts = [cohort for cohort in self._cohorts if cohort.active_count]
            if not steps:
                return
            for cohort, output in zip(self._cohorts, steps[0][0].append_jointly(steps), strict=True):
                cohort.set_logits(*output)


@dataclass(frozen=True)
class TreeSupport:
    """`model` has tree attention. If it is None, `unsupported_reason` says why."""

    model: LanguageModel | None
    unsupported_reason: str = ""
    bytes_per_token: int = 0
    vocabulary_size: int = 0


@torch.inference_mode()
def check_tree_support(model: LanguageModel, prompt: list[int], max_length: int) -> TreeSupport:
    """Compare tree attention with the model's forward pass on `prompt`. No sequence will exceed `max_length` tokens."""
    module = create_model_view(model.module)
    tree_model = replace(model, module=module)
    a, b, c, d = get_probe_tokens(module)
    prefix = prompt[-max(1, min(TRIAL_PREFIX_LENGTH, max_length - 3)) :]
    other_prefix = prefix[::-1]
    if model.is_encoder_decoder:  # its own attention masks and cache stay in use
        prefix, other_prefix = create_trial_prompts(module.config, prompt, TRIAL_PREFIX_LENGTH)
    elif reason := get_unsupported_attention_reason(module, set(), 0):
        return TreeSupport(None, reason)
    try:
        module.set_attn_implementation(
            SHARED_SOURCE_ATTENTION if model.is_encoder_decoder else ATTENTION_IMPLEMENTATION
        )
        cache = create_tree_cache(tree_model, slots=3, steps=2)
        cache.prefill_prompts([[*prefix, b], [*other_prefix, d]])
        _, rows = cache.append_tokens(torch.tensor([0, 1]), torch.tensor([c, a]))
        logits, rows = cache.append_tokens(rows[[0, 0, 1]], torch.tensor([d, a, b]))
    except UnsupportedAttentionError as error:
        return TreeSupport(None, str(error))
    except Exception as error:
        return TreeSupport(None, f"it fails with packed prefixes ({type(error).__name__})")
    if isinstance(cache, TreeCache) and (
        reason := get_unsupported_attention_reason(module, cache.window_sizes, max_length)
    ):
        return TreeSupport(None, reason)
    expected = model.compute_last_logits([[*prefix, b, c, d], [*prefix, b, c, a], [*other_prefix, d, a, b]], 1)[:, 0]
    if not are_logits_close(logits[rows], expected, module.dtype):
        return TreeSupport(None, "its logits differ when prefixes are shared")
    return TreeSupport(tree_model, bytes_per_token=cache.bytes_per_token, vocabulary_size=logits.shape[1])
