"""Plausible wrong answers for AltPO, sampled from the original model.

The paper instructs the model to rewrite each answer with other facts, which a small or base model cannot do. Here the
model answers the row's own prompt at temperature 1, with the tokens that are specific to the true answer banned.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from untrain.generation.config import DecodingConfig
from untrain.generation.generate_fallback import GENERATE_BATCH_SIZE, generate_tokens
from untrain.generation.logits import draw_tokens
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_inference
from untrain.models.tokenization import Example
from untrain.parallel.distributed import get_distributed_context
from untrain.utils.seeding import derive_seed

COMMON_TOKEN_FRACTION = 0.1  # a token in more than this fraction of the retained answers is never banned
EXTRA_TOKEN_COUNT = 8  # by which an alternative may be longer than the true answer


def _find_common_tokens(job: CausalLMJob) -> set[int]:
    counts = Counter(token for example in job.retained for token in set(example.answer))
    return {token for token, count in counts.items() if count > COMMON_TOKEN_FRACTION * len(job.retained)}


def _sample_batch(
    model: LanguageModel, examples: Sequence[Example], allowed_tokens: Collection[int], max_length: int, seed: int
) -> list[tuple[int, ...]]:
    """Return an answer for each example, without an EOS token."""
    limits = [len(example.answer) + EXTRA_TOKEN_COUNT for example in examples]
    prompt_width = max(model.count_decoder_tokens(example.prompt) for example in examples)
    step_count = min(max(limits), max_length - prompt_width)
    uniforms = torch.from_numpy(np.random.default_rng(seed).random((step_count, len(examples))))
    banned = [set(example.answer).difference(example.prompt, allowed_tokens) for example in examples]
    banned_rows = [row for row, tokens in enumerate(banned) for _ in tokens]
    banned_tokens = [token for tokens in banned for token in tokens]

    def force_sampled_tokens(ids: Tensor, logits: Tensor) -> Tensor:
        logits[banned_rows, banned_tokens] = -torch.inf
        tokens = draw_tokens(logits, torch.arange(len(ids)), uniforms[ids.shape[1] - prompt_width], DecodingConfig())
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens.to(logits.device)[:, None], 0.0)

    prompts, processors = [list(example.prompt) for example in examples], LogitsProcessorList([force_sampled_tokens])
    outputs = generate_tokens(model, prompts, {"max_new_tokens": step_count}, logits_processor=processors).tolist()
    # `generate_tokens` pads a finished answer with an EOS token.
    return [
        tuple(token for token in tokens[:limit] if token not in model.eos_token_ids)
        for tokens, limit in zip(outputs, limits, strict=True)
    ]


def generate_alternatives(job: CausalLMJob, examples: Sequence[Example]) -> dict[Example, str]:
    """Return one sampled answer for each of `examples`, except those whose sample is blank."""
    model = job.wrap_model(copy_for_inference(job.model))
    allowed_tokens = _find_common_tokens(job).union(model.eos_token_ids)
    ordered = sorted(examples, key=lambda example: len(example.answer))
    batches = list(batched(ordered, GENERATE_BATCH_SIZE))

    def sample_batch(index: int) -> list[tuple[int, ...]]:
        with job.trainer.autocast(model.device):
            seed = derive_seed(job.seed, len(examples), index)
            return _sample_batch(model, batches[index], allowed_tokens, job.max_sequence_length, seed)

    results = get_distributed_context().map_across_ranks(sample_batch, range(len(batches)), "Sampling alternatives")
    answers = dict(zip(ordered, (answer for batch in results for answer in batch), strict=True))
    job.trainer.add_forward_cost(
        [Example(example.prompt + answer, example.start) for example, answer in answers.items()]
    )
    texts = (text.strip() for text in model.decode(list(answers.values()))) if answers else ()
    return {example: text for example, text in zip(answers, texts, strict=True) if text}
