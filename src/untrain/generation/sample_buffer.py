"""The samples of one request while they are generated: their uniform variates, their tokens, and when they end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untrain.generation.config import SEGMENT_LENGTH, SamplingRequest
from untrain.generation.logits import GREEDY_SENTINEL

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
StopCriterion = Callable[[IntArray], BoolArray]  # [answers, tokens] -> whether each is finished

LOOP_COUNT = 3


class SampleBuffer:
    """The samples of `request`, followed by its greedy answer if it has one. Equal answers share one tuple."""

    def __init__(
        self,
        request: SamplingRequest,
        prompt: list[int],
        token_limit: int,
        seed: int,
        segment_length: int,
        find_leaks: StopCriterion | None,
        *,
        stops_greedy_loop: bool,
    ) -> None:
        self.request, self.prompt, self.token_limit = request, prompt, token_limit
        self._seed, self._segment_length, self._find_leaks = seed, segment_length, find_leaks
        # Greedy decoding often repeats itself up to the limit, which would take a forward pass per token for one row.
        self.loop_test_index = request.stop - request.start if stops_greedy_loop and request.include_greedy else -1
        sample_count = request.stop - request.start + request.include_greedy
        self.answers: NDArray[Any] = np.empty(sample_count, object)  # tuples of tokens
        self.is_stored = np.zeros(sample_count, bool)
        self.is_finished = np.zeros(sample_count, bool)  # ended by itself, and so is not truncated

    def draw_uniforms(self, indices: IntArray, segment_index: int) -> NDArray[np.float64]:
        """Return the variates of the sorted samples `indices` for one segment of their tokens: [samples, steps].

        Each segment has its own random stream, so a sample does not depend on which others are continued.
        """
        request, first_index = self.request, int(indices[0])
        bit_generator = np.random.PCG64([self._seed, request.prompt_index, *([segment_index] if segment_index else [])])
        bit_generator.advance((int(request.start) + first_index) * self._segment_length)
        shape = int(indices[-1]) + 1 - first_index, self._segment_length
        uniforms = np.random.Generator(bit_generator).random(shape)[indices - first_index]
        uniforms[indices == request.stop - request.start] = GREEDY_SENTINEL
        return uniforms

    def can_truncate(self, length: int) -> bool:
        """Return whether answers of `length` tokens are at the token limit, or are due to be tested for a leak."""
        return length == self.token_limit or (self._find_leaks is not None and length % SEGMENT_LENGTH == 0)

    def find_truncated(self, answers: IntArray) -> BoolArray:
        """Return which unfinished `answers`, of a length for which `can_truncate` holds, are not continued."""
        if self._find_leaks and len(answers) and answers.shape[1] < self.token_limit:
            return self._find_leaks(answers)
        return np.ones(len(answers), bool)

    def store_answers(self, indices: IntArray, answers: NDArray[Any], is_finished: BoolArray) -> None:
        self.answers[indices], self.is_finished[indices], self.is_stored[indices] = answers, is_finished, True


def is_looping(answer: IntArray) -> bool:
    """Return whether `answer` ends at a segment boundary, and its last segment occurs in it `LOOP_COUNT` times."""
    if len(answer) % SEGMENT_LENGTH:
        return False
    windows = np.lib.stride_tricks.sliding_window_view(answer, SEGMENT_LENGTH)
    return bool((windows == windows[-1]).all(1).sum() >= LOOP_COUNT)


def pack_answers(tokens: IntArray) -> NDArray[Any]:
    """Return each row of `tokens` as a tuple, in a one-dimensional array."""
    return np.fromiter(map(tuple, tokens.tolist()), object, len(tokens))
