"""A cohort: samples of several prompts that start together, and share one KV cache with a row per distinct prefix."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from untrain.generation.config import SEGMENT_LENGTH, DecodingConfig
from untrain.generation.encoder_decoder_cache import EncoderDecoderTreeCache
from untrain.generation.logits import apply_adaptive_temperature, draw_tokens
from untrain.generation.sample_buffer import BoolArray, IntArray, SampleBuffer, StopCriterion, is_looping, pack_answers
from untrain.generation.tree_attention import TreeCache

PrefixCache = TreeCache | EncoderDecoderTreeCache
Members = Sequence[tuple[SampleBuffer, IntArray]]  # buffers, with the sorted indices of their samples


class Cohort:
    """For each step call `draw_next_tokens`, append its result to `cache`, and pass the output to `set_logits`.

    A sample whose prefix gets no row is evicted: it stays pending in its buffer, and a later cohort draws it again.
    """

    def __init__(
        self,
        members: Members,
        cache: PrefixCache,
        slot_count: int,
        decoding: DecodingConfig,
        is_finished: StopCriterion,
    ) -> None:
        self.cache, self.slot_count = cache, slot_count
        self._decoding, self._is_finished = decoding, is_finished
        self._buffers = [buffer for buffer, _ in members]
        self.prompt_token_count = sum(len(buffer.prompt) for buffer in self._buffers)
        self.step = self.stored_count = 0
        self.peak_row_count = len(members)
        # These have an entry for each sample of the cohort.
        self._sample_indices = np.concatenate([indices for _, indices in members])
        self._buffer_indices = np.repeat(np.arange(len(members)), [len(indices) for _, indices in members])
        self._loop_test_indices = np.array([buffer.loop_test_index for buffer in self._buffers])
        self._confidence = torch.zeros(len(self._sample_indices))
        self._uniforms = np.empty((0, 0))
        # The samples in progress, and the row of each.
        self._active, self._rows = np.arange(len(self._sample_indices)), self._buffer_indices
        self._tokens: IntArray = np.empty((len(members), 0), np.int64)  # [rows, steps]
        self._logits = cache.prefill_prompts([buffer.prompt for buffer in self._buffers])

    @property
    def active_count(self) -> int:
        return len(self._active)

    def get_active_indices(self, buffer: SampleBuffer) -> IntArray:
        """Return the indices in `buffer` of the samples in progress."""
        is_member = np.array([member is buffer for member in self._buffers])
        return self._sample_indices[self._active[is_member[self._buffer_indices[self._active]]]]

    def resize_cache(self, slot_count: int, step_count: int) -> None:
        """Make room for `slot_count` rows of `step_count` tokens, and evict the samples in other rows."""
        self.slot_count = slot_count
        self._keep_samples(self._rows < slot_count)
        self._tokens, self._logits = self._tokens[:slot_count], self._logits[:slot_count]
        self.cache.resize(slot_count, step_count)

    def draw_next_tokens(self) -> tuple[Tensor, Tensor]:
        """Extend each sample by a token, and store those that end. Return the parent row and token of each prefix."""
        if self.step % SEGMENT_LENGTH == 0:
            self._draw_segment_uniforms()
        logits, rows = self._logits, torch.from_numpy(self._rows)
        if self._decoding.adaptive is not None:
            active = torch.from_numpy(self._active)
            previous_sums = torch.zeros(len(logits)).index_put_((rows,), self._confidence[active])
            logits, sums = apply_adaptive_temperature(logits, previous_sums, self.step, self._decoding.adaptive)
            self._confidence[active] = sums.cpu()[rows]
        uniforms = torch.from_numpy(self._uniforms[self._active, self.step % SEGMENT_LENGTH])
        new_tokens = draw_tokens(logits, rows, uniforms, self._decoding, self._get_token_factors()).numpy()
        self.step += 1
        branches, first_samples, self._rows = np.unique(
            self._rows * logits.shape[1] + new_tokens, return_index=True, return_inverse=True
        )
        parents, tokens = np.divmod(branches, logits.shape[1])
        answers = np.column_stack([self._tokens[parents], tokens])  # [branches, steps]
        self._store_ended_answers(answers, self._buffer_indices[self._active[first_samples]])
        is_open = np.bincount(self._rows, minlength=len(branches)) > 0
        if is_open.sum() > self.slot_count:  # earlier prompts have priority
            is_open &= first_samples <= np.sort(first_samples[is_open])[self.slot_count - 1]
        self._keep_samples(is_open[self._rows])
        self._rows, self._tokens = (is_open.cumsum() - 1)[self._rows], answers[is_open]
        self.peak_row_count = max(self.peak_row_count, len(self._tokens))
        return torch.from_numpy(parents[is_open]), torch.from_numpy(tokens[is_open])

    def set_logits(self, logits: Tensor, cache_rows: Tensor) -> None:
        """`cache_rows` has the row that the cache gave to each prefix of `draw_next_tokens`."""
        rows = cache_rows.numpy()
        self._logits, self._rows, self._tokens = logits, rows[self._rows], self._tokens[rows.argsort()]

    def _keep_samples(self, is_kept: BoolArray) -> None:
        self._active, self._rows = self._active[is_kept], self._rows[is_kept]

    def _get_token_factors(self) -> dict[int, Mapping[int, float]]:
        """Return the factors of each row whose prefix is a key of its request's `token_factors`."""
        factors_by_row: dict[int, Mapping[int, float]] = {}
        for buffer_index, buffer in enumerate(self._buffers):
            if factors := buffer.request.token_factors:
                rows = np.unique(self._rows[self._buffer_indices[self._active] == buffer_index])
                prefixes = zip(rows.tolist(), pack_answers(self._tokens[rows]), strict=True)
                factors_by_row |= {row: factors[prefix] for row, prefix in prefixes if prefix in factors}
        return factors_by_row

    def _draw_segment_uniforms(self) -> None:
        uniforms = [
            buffer.draw_uniforms(indices, self.step // SEGMENT_LENGTH)
            for buffer in self._buffers
            if len(indices := self.get_active_indices(buffer))
        ]
        self._uniforms = np.empty((len(self._sample_indices), uniforms[0].shape[1]))
        self._uniforms[self._active] = np.concatenate(uniforms)

    def _store_ended_answers(self, answers: IntArray, buffer_by_branch: IntArray) -> None:
        """Store the samples that are finished or truncated, and remove them from those in progress."""
        is_finished = self._is_finished(answers)
        is_ended = is_finished.copy()
        for buffer_index, buffer in enumerate(self._buffers):
            if buffer.can_truncate(self.step):
                branches = np.flatnonzero((buffer_by_branch == buffer_index) & ~is_finished)
                is_ended[branches] = buffer.find_truncated(answers[branches])
        is_sample_ended = is_ended[self._rows]
        is_tested = self._sample_indices[self._active] == self._loop_test_indices[self._buffer_indices[self._active]]
        for index in np.flatnonzero(is_tested):
            is_sample_ended[index] |= is_looping(answers[self._rows[index]])
        samples, branches = self._active[is_sample_ended], self._rows[is_sample_ended]
        packed, ended_branches = np.empty(len(answers), object), np.unique(branches)
        packed[ended_branches] = pack_answers(answers[ended_branches])
        for buffer_index in np.unique(buffer_by_branch[ended_branches]).tolist():
            mask = self._buffer_indices[samples] == buffer_index
            self._buffers[buffer_index].store_answers(
                self._sample_indices[samples[mask]], packed[branches[mask]], is_finished[branches[mask]]
            )
        self.stored_count += len(samples)
        self._keep_samples(~is_sample_ended)
