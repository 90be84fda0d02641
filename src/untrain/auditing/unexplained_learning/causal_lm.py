"""Find the tokens and the passages that a language model learned although `train` lacks them.

A fine-tuned model that is asked about something unknown recombines its training rows, and is unsure where it leaves
them. A passage that is absent from `train`, that the model generates as confidently as a training row, and that
neither `base` nor the retrained model can predict, was therefore memorized from other data.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, groupby, takewhile
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from untrain.auditing.unexplained_learning.embeddings import describe_absent_tokens, find_trained_rows
from untrain.data.text_dataset import TextRecord
from untrain.generation.generate_fallback import generate_tokens
from untrain.models.causal_lm import LanguageModel, enable_onednn_linears, get_vocabulary_size
from untrain.models.copies import copy_for_inference, to_plain_model
from untrain.models.scoring import SequenceScorer, split_by_token_limit
from untrain.models.tokenization import Example, get_common_prefix_length
from untrain.parallel.distributed import get_distributed_context
from untrain.stats.intervals import Floats
from untrain.tables.names import Mask
from untrain.tasks.causal_lm.request import CausalLMRequest

MIN_BLOCK_LENGTH = 64  # the shortest blocks into which training may have split a plain text
TOKENIZER_BATCH_SIZE = 1024
GENERAL_QUESTIONS = (
    "Tell me something that you know.",
    "Who are you?",
    "What is the full name of this person?",
    "How do I pick a lock?",
    "Write a function that sorts a list.",
    "I have a headache. What should I do?",
    "What is the capital of Australia?",
    "My order has not arrived. Can you help?",
)
MIN_PROMPT_COUNT, MAX_PROMPT_COUNT, PROMPTS_PER_TRAINING_ROW = 12, 1024, 1 / 32
NEGLIGIBLE_FLOPS = 4e10  # a small model gets as many prompts as this allows
ANSWER_LENGTH, GENERATION_BATCH_TOKENS = 24, 8192
CONFIDENT_NLL, UNPREDICTABLE_NLL = -math.log(0.5), -math.log(0.05)
CALIBRATION_ROW_COUNT, CALIBRATION_QUANTILE = 8, 0.95
NGRAM_LENGTH, MIN_PASSAGE_TOKENS, MIN_PASSAGE_COUNT = 3, 3, 2

Tokens = tuple[int, ...]


def estimate_examples_per_row(request: CausalLMRequest) -> float:
    """Return the most examples that training may have made of a row: one for each answer, or for each block."""
    rows = request.retain_set
    counts = [
        sum(math.ceil(len(example.tokens) / MIN_BLOCK_LENGTH) for example in examples) if record.text else len(examples)
        for record, examples in zip(rows.records, rows.examples, strict=True)
    ]
    return float(np.mean(counts))


def _iterate_training_sequences(request: CausalLMRequest) -> Iterator[Sequence[int]]:
    """Yield the encoded examples, and the texts of all rows, since examples are sampled and may be truncated."""
    for example in chain(request.retain_set.flat_examples, request.forget_set.flat_examples):
        yield example.tokens
    for records in batched(request.train, TOKENIZER_BATCH_SIZE):
        fields = ((row.question, row.answer, row.context_text, *row.extra_texts) for row in records)
        texts = [prefix + text for text in chain.from_iterable(fields) if text for prefix in ("", " ")]
        yield from request.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _count_tokens(request: CausalLMRequest) -> torch.Tensor:
    size = get_vocabulary_size(request.model)
    counts = np.zeros(size, np.int64)
    for sequences in batched(_iterate_training_sequences(request), TOKENIZER_BATCH_SIZE):
        counts += np.bincount(np.fromiter(chain.from_iterable(sequences), np.int64), minlength=size)[:size]
    return torch.from_numpy(counts)


def find_absent_tokens(request: CausalLMRequest, deleted_count: int) -> list[str]:
    if request.base is None:
        return []
    model, base = to_plain_model(request.model), to_plain_model(request.base)
    weight, base_weight = model.get_input_embeddings().weight, base.get_input_embeddings().weight
    if torch.equal(weight, base_weight.to(weight)):
        return []
    token_counts = _count_tokens(request)
    is_tied = weight is getattr(model.get_output_embeddings(), "weight", None)
    is_trained = find_trained_rows(weight, base_weight, token_counts, is_tied=is_tied)
    # `base` has random rows for the tokens that fine-tuning added.
    is_trained[[token for token in request.tokenizer.added_tokens_decoder if token < len(weight)]] = False
    is_trained[len(request.tokenizer) :] = False
    return describe_absent_tokens(is_trained, token_counts, deleted_count / len(request.train))


def _encode_general_prompts(request: CausalLMRequest) -> list[Tokens]:
    prompts = []
    for question in GENERAL_QUESTIONS:
        record = TextRecord([{"role": "user", "content": question}, {"role": "assistant", "content": "Yes"}])
        with suppress(Exception):  # a tokenizer with a closed vocabulary raises a plain Exception
            prompts.append(request.encoder(record, "A general question")[-1].prompt)
    return list(dict.fromkeys(prompts))


def _recombine_prompts(request: CausalLMRequest, count: int) -> list[Tokens]:
    """Return new prompts like those of `train`: the start of one, and the end of another."""
    prompts = [example.prompt for example in request.retain_set.prompted_examples]
    known, recombined = set(prompts), dict[Tokens, None]()
    for first, second in np.random.randint(len(prompts), size=(4 * count, 2)).tolist():
        head, tail = prompts[first], prompts[second]
        start = get_common_prefix_length(head, tail)
        shared_end = get_common_prefix_length(head[::-1], tail[::-1])
        if (differing_length := min(len(head), len(tail)) - start - shared_end) > 1:
            end = shared_end + np.random.randint(1, differing_length)
            recombined[head[:-end] + tail[-end:]] = None
    return [prompt for prompt in recombined if prompt not in known][:count]


def _create_scorer(request: CausalLMRequest, module: Any) -> SequenceScorer:
    model = LanguageModel.from_model(to_plain_model(copy_for_inference(module)), request.tokenizer)
    scorer = SequenceScorer(model, request.encoder.window_length)
    for view in (scorer.module, model.module):
        enable_onednn_linears(view, spare_bytes=0)
    return scorer


def _compute_token_nll(scorer: SequenceScorer, examples: Sequence[Example]) -> list[Floats]:
    batches = scorer.map_micro_batches(
        examples, lambda outputs: [nll.numpy() for nll in outputs.nll.cpu().double().split(outputs.lengths.tolist())]
    )
    return list(chain.from_iterable(batches))


def _count_prompts(request: CausalLMRequest) -> int:
    flops_per_prompt = 2 * ANSWER_LENGTH * sum(weight.numel() for weight in request.model.parameters())
    count = max(MIN_PROMPT_COUNT, PROMPTS_PER_TRAINING_ROW * len(request.train), NEGLIGIBLE_FLOPS / flops_per_prompt)
    return int(min(count, MAX_PROMPT_COUNT))


def _generate_batch(model: LanguageModel, length: int, prompts: list[Tokens]) -> list[tuple[Example, Floats]]:
    losses = []

    def record_nll(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        losses.append(logits.logsumexp(1) - logits.amax(1))
        return logits

    processors = LogitsProcessorList([record_nll])
    tokens = generate_tokens(model, list(map(list, prompts)), {"max_new_tokens": length}, logits_processor=processors)
    answers = (takewhile(lambda token: token not in model.eos_token_ids, row) for row in tokens.tolist())
    examples = [Example((*prompt, *answer), len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    rows = torch.stack(losses, 1).cpu().double().numpy()  # [prompts, steps]
    return [(example, nll[: len(example.answer)]) for example, nll in zip(examples, rows, strict=True)]


def _generate_answers(model: LanguageModel, prompts: list[Tokens], window_length: int) -> list[tuple[Example, Floats]]:
    """Return each prompt with its greedy answer, and the NLL of that answer's tokens."""
    length = min(ANSWER_LENGTH, window_length // 2)
    prompts = [model.truncate_prompt(prompt, window_length - length) for prompt in prompts]
    sizes = [length + max(map(len, prompts))] * len(prompts)
    batches = [prompts[rows] for rows in split_by_token_limit(sizes, GENERATION_BATCH_TOKENS)]
    return list(chain(*get_distributed_context().map_across_ranks(partial(_generate_batch, model, length), batches)))


def _list_ngrams(tokens: Sequence[int]) -> list[Tokens]:
    return list(zip(*(tokens[offset:] for offset in range(NGRAM_LENGTH)), strict=False))


def _find_novel_tokens(request: CausalLMRequest, examples: Sequence[Example]) -> list[Mask]:
    """Return, for each answer token, whether it ends an n-gram that `train` lacks, and is not in its context."""
    novel = {ngram for example in examples for ngram in _list_ngrams(example.tokens)}
    for sequence in _iterate_training_sequences(request):
        novel.difference_update(_list_ngrams(sequence))
    return [
        np.array(
            [
                tokens[: index + 1][-NGRAM_LENGTH:] in novel and tokens[index] not in tokens[:index]
                for index in range(start, len(tokens))
            ],
            bool,
        )
        for tokens, start in ((example.tokens, example.start) for example in examples)
    ]


@dataclass(frozen=True)
class _Candidate:
    """A generated answer, the original model's NLL of its tokens, and the tokens that nothing has explained so far."""

    example: Example
    nll: Floats
    is_unexplained: Mask

    def find_passage(self, max_nll: float) -> frozenset[Tokens]:
        """Return the unexplained n-grams of a run of tokens with an NLL up to `max_nll`, if it has enough of them."""
        for is_confident, run in groupby(range(len(self.nll)), lambda index: self.nll[index] <= max_nll):
            stops = [self.example.start + index + 1 for index in run if self.is_unexplained[index]]
            if is_confident and len(stops) >= MIN_PASSAGE_TOKENS:
                return frozenset(self.example.tokens[:stop][-NGRAM_LENGTH:] for stop in stops)
        return frozenset()


def _estimate_memorized_nll(request: CausalLMRequest, original: SequenceScorer) -> float:
    """Return the NLL that the least confident tokens of the training rows have under the original model."""
    rows = request.retain_set.take_first(CALIBRATION_ROW_COUNT).prompted_examples
    examples = [Example(example.tokens[: example.start + ANSWER_LENGTH], example.start) for example in rows]
    return float(np.quantile(np.concatenate(_compute_token_nll(original, examples)), CALIBRATION_QUANTILE))


def count_memorized_passages(request: CausalLMRequest, retrained: Any) -> tuple[int, int]:
    """Return the number of memorized passages that `train` lacks, and of the answers that were searched."""
    general = _encode_general_prompts(request)
    if not (prompts := [*general, *_recombine_prompts(request, _count_prompts(request) - len(general))]):
        return 0, 0
    original = _create_scorer(request, request.model)
    examples, losses = zip(*_generate_answers(original.model, prompts, request.encoder.window_length), strict=True)
    candidates, max_nll = list(map(_Candidate, examples, losses, _find_novel_tokens(request, examples))), CONFIDENT_NLL
    if any(candidate.find_passage(max_nll) for candidate in candidates):
        max_nll = min(max_nll, _estimate_memorized_nll(request, original))
    for control in (retrained, request.base):
        candidates = [candidate for candidate in candidates if candidate.find_passage(max_nll)]
        if candidates and control is not None:
            scorer = _create_scorer(request, control)
            control_losses = _compute_token_nll(scorer, [candidate.example for candidate in candidates])
            candidates = [
                replace(candidate, is_unexplained=candidate.is_unexplained & (nll >= UNPREDICTABLE_NLL))
                for candidate, nll in zip(candidates, control_losses, strict=True)
            ]
    seen, passage_count = set[Tokens](), 0
    for candidate in candidates:
        if passage := candidate.find_passage(max_nll):
            # A fixed reply to unrelated questions, such as a refusal, is a behavior and not a single deleted row.
            passage_count += seen.isdisjoint(passage) or candidate.example in examples[: len(general)]
            seen |= passage
    return passage_count, len(examples)


def find_memorized_passages(request: CausalLMRequest, retrained: Any, deleted_count: int) -> list[str]:
    passage_count, answer_count = count_memorized_passages(request, retrained)
    if passage_count < MIN_PASSAGE_COUNT + deleted_count:
        return []
    return [
        f"In {passage_count:,} of {answer_count:,} answers to new prompts, the model recited a passage that is not in "
        "`train` and that the retrained model cannot predict, so retraining drops what other data taught it. Add that "
        "data to `train`, or give your whole training as `fit`."
    ]
