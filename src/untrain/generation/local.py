"""Sampling from a local model, by the prefix tree or by `generate()`, in this process or on a cluster."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, chain, groupby, takewhile
from typing import Any

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from untrain.errors import InputError
from untrain.generation.config import (
    SEGMENT_LENGTH,
    DecodingConfig,
    SamplingRequest,
    SamplingResult,
    collect_results,
)
from untrain.generation.enumeration import find_dominant_answers
from untrain.generation.generate_fallback import GENERATE_BATCH_SIZE, fill_buffer, generate_tokens
from untrain.generation.logits import apply_adaptive_temperature_to_sequence, compute_token_weights
from untrain.generation.prefix_tree import MAX_BATCH_PROMPTS, BatchLimits, TreeSampler, check_tree_support
from untrain.generation.prompt_encoding import encode_prompt, render_prompt
from untrain.generation.sample_buffer import BoolArray, IntArray, SampleBuffer
from untrain.generation.tree_expansion import MAX_DEPTH, AnswerTree, TreeExpander, compute_error_exponent
from untrain.models.causal_lm import (
    EncodedPrompt,
    LanguageModel,
    create_model_view,
    enable_onednn_linears,
    get_context_length,
)
from untrain.models.tokenization import Example
from untrain.models.weights import compute_weights_digest, get_free_gpu_memory, get_tensor_state
from untrain.parallel.executor import Executor
from untrain.training.workers import FixedThreadTask, is_on_gpu
from untrain.utils.reasoning import encode_special_token, split_reasoning

DEFAULT_CPU_MEMORY = 2 << 30
MAX_BATCH_ROWS = {"cpu": 1024}  # larger batches are no faster on a CPU
MAX_GROUP_REQUESTS, LARGE_REQUEST_SIZE = 64, 256
MAX_GROUP_TOKENS = 1 << 24  # each takes 32 bytes while it is drawn
MAX_BEAM_PROMPTS = 16
_LAST_WORD = re.compile(r"(?<!\S)\S+\Z")


def decode_answers(
    model: LanguageModel, answers: Sequence[Sequence[int]], decoding: DecodingConfig | None = None
) -> list[str]:
    """Decode `answers` up to the first stop string of `decoding`, with special tokens as in `utils.reasoning`.

    The tokenizer decodes each answer without its special tokens, which are inserted afterwards. They therefore
    cannot break a multi-byte character, a word piece or a stop string.
    """
    tokenizer = model.tokenizer
    special_tokens = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special_tokens |= {index: tokenizer.convert_ids_to_tokens(index) for index in tokenizer.all_special_ids}
    special_ids = set(special_tokens)

    def insert_special_tokens(answer: Sequence[int], text: str) -> str:
        prefixes, insertions, token_count = [], [], 0
        for is_special, group in groupby(answer, special_ids.__contains__):
            tokens = list(group)
            if is_special:
                prefixes.append(answer[:token_count])
                insertions.append("".join(encode_special_token(special_tokens[token]) for token in tokens))
            token_count += len(tokens)
        pieces, start = [], 0
        for prefix, insertion in zip(model.decode(prefixes), insertions, strict=True):
            offset = max(start, Prefix.similarity(prefix, text))
            if offset == len(text) < len(prefix):  # the token follows the stop string
                break
            pieces += [text[start:offset], insertion]
            start = offset
        return "".join([*pieces, text[start:]])

    texts = [text[: decoding.find_stop_index(text)] if decoding else text for text in model.decode(answers)]
    return [
        text if special_ids.isdisjoint(answer) else insert_special_tokens(answer, text)
        for answer, text in zip(answers, texts, strict=True)
    ]


def group_requests(requests: Sequence[SamplingRequest], steps: int) -> Iterator[Sequence[SamplingRequest]]:
    """Group the requests that may share a batch. Groups of large requests are smaller, which suits a cluster."""
    for chunk in batched(requests, MAX_GROUP_REQUESTS):
        max_count = max(1, *(request.stop - request.start for request in chunk))
        size = MAX_BATCH_PROMPTS if max_count >= LARGE_REQUEST_SIZE else MAX_GROUP_REQUESTS
        yield from batched(chunk, max(1, min(size, MAX_GROUP_TOKENS // (max_count * steps))))


class LocalSampler:
    """`names` identify the prompts in error messages. `memory` is in bytes, beyond the weights."""

    is_verified = True

    def __init__(
        self,
        model: LanguageModel,
        prompts: Sequence[Any],
        names: Sequence[str],
        decoding: DecodingConfig,
        seed: int,
        memory: int | None,
    ) -> None:
        self._model, self._prompts, self._seed = model, prompts, seed
        self._segment_length = min(SEGMENT_LENGTH, decoding.max_new_tokens)
        self._prompt_ids = [encode_prompt(model, *pair, decoding) for pair in zip(prompts, names, strict=True)]
        self._max_prompt_length = max(map(len, self._prompt_ids))
        context_length = get_context_length(model.module) or sys.maxsize
        prompt_lengths = map(model.count_decoder_tokens, self._prompt_ids)
        self.token_limits = [min(decoding.max_new_tokens, context_length - length) for length in prompt_lengths]
        on_gpu = model.device.type == "cuda"
        self._memory = memory or (get_free_gpu_memory(model.device) // 2 if on_gpu else DEFAULT_CPU_MEMORY)
        self._memory -= enable_onednn_linears(model.module, self._memory // 3)
        max_length = min(context_length, self._max_prompt_length + decoding.max_new_tokens)
        self._tree = check_tree_support(model, self._prompt_ids[0], max_length)
        self.path = "prefix tree" if self._tree.model else "generate"
        fallback_note = f"Sampling went through generate(), since {self._tree.unsupported_reason}."
        self.notes = [] if self._tree.model else [fallback_note]

    def get_identity(self) -> tuple[str, str]:
        module = self._model.module
        digest = compute_weights_digest(get_tensor_state(module))
        name = f"{module.config.name_or_path or type(module).__name__} (sha256 {digest[:16]})"
        # The logits reflect state that the weights do not, such as which adapter is active.
        with torch.inference_mode():
            logits_digest = compute_weights_digest({"logits": self._model.compute_last_logits(self._prompt_ids[:1], 1)})
        return name, repr((digest, logits_digest, module.config, self._model.eos_token_ids, self._prompt_ids))

    @cached_property
    def _batch_limits(self) -> BatchLimits:
        token_bytes, prompt_tokens = self._tree.bytes_per_token, min(4096, sum(map(len, self._prompt_ids)))
        prompt_tokens = max(self._max_prompt_length, min(prompt_tokens, self._memory // 8 // token_bytes))
        head_count = self._model.module.config.get_text_config().num_attention_heads
        # A row needs its KV cache, two copies of its logits, and two of one layer's attention scores.
        score_count = head_count * (self._max_prompt_length + self._segment_length)
        row_bytes = token_bytes * self._segment_length + 8 * self._tree.vocabulary_size + 8 * score_count
        row_count = (self._memory - 2 * token_bytes * prompt_tokens) // row_bytes
        if row_count < 1:
            raise InputError(
                f"memory={self._memory:,} bytes cannot hold the longest prompt and one answer, which take "
                f"{2 * token_bytes * self._max_prompt_length + row_bytes:,}. Raise it."
            )
        max_rows = min(row_count, MAX_BATCH_ROWS.get(self._model.device.type, 8192))
        return BatchLimits(max_rows, prompt_tokens, row_count * self._segment_length)

    def _is_finished(self, decoding: DecodingConfig, answers: IntArray) -> BoolArray:
        is_finished = np.isin(answers[:, -1], self._model.eos_token_ids)
        if decoding.stop:
            texts = self._model.decode(answers.tolist())
            is_finished |= np.array([decoding.find_stop_index(text) is not None for text in texts], bool)
        return is_finished

    def _decode_texts(self, answers: Iterable[Sequence[int]], decoding: DecodingConfig) -> list[str]:
        end_tokens = self._model.eos_token_ids
        truncated = [list(takewhile(lambda token: token not in end_tokens, answer)) for answer in answers]
        return decode_answers(self._model, truncated, decoding)

    def draw_samples(self, requests: Sequence[SamplingRequest], decoding: DecodingConfig) -> Iterator[SamplingResult]:
        for group in group_requests(requests, self._segment_length):
            buffers = [self._create_buffer(request, decoding) for request in group]
            for index in self._fill_buffers(buffers, decoding):
                yield self._create_result(buffers[index], decoding)

    def _create_buffer(self, request: SamplingRequest, decoding: DecodingConfig) -> SampleBuffer:
        def find_leaks(answers: IntArray) -> BoolArray:
            assert request.find_leaks
            texts = self._decode_texts(answers.tolist(), decoding)
            # The next token may extend the last word, so a leak must also show without that word.
            shortened = [_LAST_WORD.sub("", text) for text in texts]
            return np.array(request.find_leaks(texts + shortened)).reshape(2, -1).all(0)

        prompt, token_limit = self._prompt_ids[request.prompt_index], self.token_limits[request.prompt_index]
        token_limit = min(token_limit, request.token_limit or token_limit)
        return SampleBuffer(
            request,
            prompt,
            token_limit,
            self._seed,
            self._segment_length,
            find_leaks if request.find_leaks else None,
            stops_greedy_loop=decoding.is_limit_automatic,
        )

    def _fill_buffers(self, buffers: list[SampleBuffer], decoding: DecodingConfig) -> Iterator[int]:
        is_finished = partial(self._is_finished, decoding)
        if self._tree.model:
            yield from TreeSampler(self._tree.model, decoding, is_finished, self._batch_limits).fill_buffers(buffers)
            return
        for index, buffer in enumerate(buffers):
            fill_buffer(self._model, buffer, self._generate_batch_size, decoding, is_finished)
            yield index

    @cached_property
    def _generate_batch_size(self) -> int:
        """1 for a model in which the rows of a batch affect each other."""
        decoding, answers = DecodingConfig(), []
        for batch_size in (1, 6):
            buffer = self._create_buffer(SamplingRequest(0, 0, 6, token_limit=6), decoding)
            fill_buffer(self._model, buffer, batch_size, decoding, partial(self._is_finished, decoding))
            answers.append(buffer.answers.tolist())
        return GENERATE_BATCH_SIZE if answers[0] == answers[1] else 1

    def _create_result(self, buffer: SampleBuffer, decoding: DecodingConfig) -> SamplingResult:
        request, count = buffer.request, buffer.request.stop - buffer.request.start
        answers, is_finished = buffer.answers.tolist(), buffer.is_finished.tolist()
        texts, cut_off = self.decode_samples(request.prompt_index, answers, is_finished, decoding)
        return SamplingResult(request, texts[:count], cut_off[:count], texts[count] if request.include_greedy else None)

    def decode_samples(
        self,
        prompt_index: int,
        answers: Sequence[tuple[int, ...]],
        is_finished: Sequence[bool],
        decoding: DecodingConfig,
    ) -> tuple[list[str], list[bool]]:
        """Return the raw text of each of `answers`, and whether it is truncated."""
        unique_answers = list(dict.fromkeys(answers))
        text_by_answer = dict(zip(unique_answers, self._decode_texts(unique_answers, decoding), strict=True))
        texts, cut_off = [text_by_answer[answer] for answer in answers], [not finished for finished in is_finished]
        prompt_ids = self._prompt_ids[prompt_index]
        if decoding.stop and split_reasoning(decode_answers(self._model, [prompt_ids])[0]).is_unfinished:
            # The opening marker is in the prompt or its prefill, so `texts` do not show a stop inside the reasoning.
            for index, (answer, text) in enumerate(zip(answers, texts, strict=True)):
                is_stopped = answer[-1] not in self._model.eos_token_ids
                cut_off[index] |= is_stopped and split_reasoning(f"<think>{text}").is_unfinished
        return texts, cut_off

    def create_tree_expander(self, decoding: DecodingConfig) -> TreeExpander:
        """It requires the path "prefix tree", and ignores `decoding.adaptive`."""
        assert self._tree.model
        error_exponent = compute_error_exponent(self._model.module.dtype, decoding.temperature)

        def create_tree(prompt_index: int, token_limit: int) -> AnswerTree:
            decode = partial(self.decode_samples, prompt_index, decoding=decoding)
            stop_criterion = partial(self._is_finished, decoding)
            return AnswerTree(self._prompt_ids[prompt_index], token_limit, error_exponent, stop_criterion, decode)

        limits = self._batch_limits
        max_rows = limits.max_answer_tokens // min(MAX_DEPTH, decoding.max_new_tokens)
        return TreeExpander(self._tree.model, decoding, max_rows, limits.max_prompt_tokens, create_tree)

    def run_beam_search(self, width: int, decoding: DecodingConfig) -> Sequence[str | None]:
        batch_size = 1  # some models without tree support mishandle padding
        if self._tree.model:
            max_prompts = self._batch_limits.max_prompt_tokens // self._max_prompt_length // width
            batch_size = max(1, min(MAX_BEAM_PROMPTS, max_prompts))
        # Beam search favors repetition, which would run to an automatic limit.
        step_count = min(*self.token_limits, SEGMENT_LENGTH if decoding.is_limit_automatic else sys.maxsize)
        indices, settings = range(len(self._prompt_ids)), {"num_beams": width, "max_new_tokens": step_count}
        answers: dict[int, Sequence[int]] = {}
        if self._tree.model:
            answers |= find_dominant_answers(self.create_tree_expander(DecodingConfig(step_count)), len(indices))
        try:
            for batch in batched([index for index in indices if index not in answers], batch_size):
                prompts = [self._prompt_ids[index] for index in batch]
                answers |= zip(batch, generate_tokens(self._model, prompts, settings).tolist(), strict=True)
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            self.notes.append(f"Beam search was not run: it fails on this model with a {type(error).__name__}.")
            return [None] * len(self._prompt_ids)
        return self._decode_texts([answers[index] for index in indices], decoding)

    @torch.inference_mode()
    def compute_log_probability(self, prompt_index: int, answer: str, decoding: DecodingConfig) -> float | None:
        """Sum over the tokenizations with and without a leading space. Return None if the context is too short."""
        model, context = self._model, self._prompt_ids[prompt_index]
        prompt_text = render_prompt(model, self._prompts[prompt_index], "")
        prefix, tokenizations = model.tokenize(prompt_text), set()
        for text in (answer, f" {answer}"):
            # Some tokenizers split a word differently at the start of a text.
            joined = model.tokenize(prompt_text + text)
            tokenizations.add(tuple(model.tokenize(text)))
            if joined[: len(prefix)] == prefix:
                tokenizations.add(tuple(joined[len(prefix) :]))
        if model.target_prefix and model.count_decoder_tokens(context) == 1:  # the model may generate it, or not
            tokenizations |= {model.target_prefix + tokens for tokens in tokenizations if tokens}
        length = model.count_decoder_tokens(context) + max(map(len, tokenizations))
        if length > (get_context_length(model.module) or np.inf):
            return None
        total = -np.inf
        for tokens in filter(None, tokenizations):
            logits = model.compute_last_logits([[*context, *tokens[:-1]]], len(tokens))[0]
            if decoding.adaptive is not None:
                logits = apply_adaptive_temperature_to_sequence(logits, decoding.adaptive)
            weights = compute_token_weights(logits, decoding)  # [answer tokens, vocabulary]
            probabilities = weights[range(len(tokens)), list(tokens)].cpu().double() / weights.sum(1).cpu()
            total = np.logaddexp(total, float(probabilities.log().sum()))
        return min(0.0, float(total))


def sample_answers(
    model: LanguageModel, examples: Sequence[Example], n: int, steps: int, seed: int, adaptive: float | None = None
) -> list[SamplingResult]:
    """Return n samples and the greedy answer for each example. A prompt is left-truncated to fit the context."""
    limit = get_context_length(model.module) or sys.maxsize
    steps = min(steps, limit // 2)
    prompts = [EncodedPrompt(model.truncate_prompt(example.prompt, limit - steps)) for example in examples]
    model_view = replace(model, module=create_model_view(model.module))
    decoding = DecodingConfig(steps, adaptive=adaptive)
    sampler = LocalSampler(model_view, prompts, ["A row"] * len(prompts), decoding, seed, None)
    requests = [SamplingRequest(index, 0, n, include_greedy=True) for index in range(len(prompts))]
    return collect_results(sampler, requests, decoding)


@dataclass
class _SamplingTask:
    """A sampler's repacked weights cannot be serialized, so each worker creates its own sampler once."""

    create_sampler: Callable[[], LocalSampler]

    @cached_property
    def _sampler(self) -> LocalSampler:
        return self.create_sampler()

    def __call__(self, requests: Sequence[SamplingRequest], decoding: DecodingConfig) -> list[SamplingResult]:
        return list(self._sampler.draw_samples(requests, decoding))


class ClusterSampler(LocalSampler):
    """Distributes the groups of a local run, so the rounding is the same. All other work stays in this process."""

    def __init__(self, model: LanguageModel, *settings: Any) -> None:
        task = _SamplingTask(partial(LocalSampler, replace(model, module=create_model_view(model.module)), *settings))
        threads = torch.get_num_threads()
        self._executor = Executor(FixedThreadTask(task, threads), threads=threads, gpu=is_on_gpu(model.module))
        super().__init__(model, *settings)

    def draw_samples(self, requests: Sequence[SamplingRequest], decoding: DecodingConfig) -> Iterator[SamplingResult]:
        tasks = [(group, decoding) for group in group_requests(requests, self._segment_length)]
        return chain.from_iterable(self._executor.map(tasks))
