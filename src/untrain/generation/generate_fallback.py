"""Sampling through `generate()`, for a model that does not support the prefix tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from untrain.generation.config import SEGMENT_LENGTH, DecodingConfig
from untrain.generation.encoder_decoder_cache import generate_by_decoder_length
from untrain.generation.logits import AdaptiveTemperature, draw_tokens
from untrain.generation.sample_buffer import IntArray, SampleBuffer, StopCriterion, is_looping, pack_answers
from untrain.models.causal_lm import LanguageModel

GENERATE_BATCH_SIZE = 64
MAX_BATCH_TOKENS = 1 << 14
STEP_COUNT_GROWTH = 4


@torch.inference_mode()
def generate_tokens(model: LanguageModel, prompts: list[list[int]], settings: dict[str, Any], **hooks: Any) -> Tensor:
    """Return the new tokens: [prompts, steps]."""
    pad_id = next(iter(model.eos_token_ids), 0)
    config = GenerationConfig(
        do_sample=False, pad_token_id=pad_id, eos_token_id=list(model.eos_token_ids) or None, **settings
    )
    if model.is_encoder_decoder:
        return generate_by_decoder_length(model, prompts, config, **hooks)
    width = max(map(len, prompts))
    input_ids = torch.tensor([[pad_id] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output: Tensor = model.module.generate(input_ids=input_ids, attention_mask=mask, generation_config=config, **hooks)
    return output[:, width:].cpu()


def fill_buffer(
    model: LanguageModel, buffer: SampleBuffer, batch_size: int, decoding: DecodingConfig, is_finished: StopCriterion
) -> None:
    """`generate()` keeps finished rows in its batch, so the answers that outlast a pass are regrouped and run again."""
    step_count = SEGMENT_LENGTH
    while len(pending := np.flatnonzero(~buffer.is_stored)):
        step_count = min(step_count, buffer.token_limit)
        size = max(1, min(batch_size, MAX_BATCH_TOKENS // step_count))
        for start in range(0, len(pending), size):
            _run_batch(model, buffer, pending[start : start + size], step_count, decoding, is_finished)
        step_count *= STEP_COUNT_GROWTH


def _run_batch(
    model: LanguageModel,
    buffer: SampleBuffer,
    indices: IntArray,
    step_count: int,
    decoding: DecodingConfig,
    is_finished: StopCriterion,
) -> None:
    """Run the model through `generate()`, but force on it the tokens that the prefix tree would draw."""
    segment_indices = range((step_count - 1) // SEGMENT_LENGTH + 1)
    uniforms = np.hstack([buffer.draw_uniforms(indices, segment_index) for segment_index in segment_indices])
    tokens, steps = np.zeros(uniforms.shape, np.int64), iter(range(step_count))

    def force_tokens(_: Tensor, logits: Tensor) -> Tensor:
        step, active = next(steps), np.flatnonzero(~buffer.is_stored[indices])
        new_tokens = draw_tokens(logits, torch.arange(len(indices)), torch.tensor(uniforms[:, step]), decoding)
        tokens[:, step] = new_tokens.numpy()
        answers = tokens[active, : step + 1]
        finished = is_finished(answers)
        is_ended = finished.copy()
        if buffer.can_truncate(step + 1):
            is_ended[~finished] = buffer.find_truncated(answers[~finished])
        for row in np.flatnonzero(indices[active] == buffer.loop_test_index):
            is_ended[row] |= is_looping(answers[row])
        buffer.store_answers(indices[active[is_ended]], pack_answers(answers[is_ended]), finished[is_ended])
        return torch.full_like(logits, -torch.inf).scatter_(1, new_tokens[:, None].to(logits.device), 0.0)

    def get_stored_mask(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor(buffer.is_stored[indices], device=ids.device)

    processors = [force_tokens] if decoding.adaptive is None else [AdaptiveTemperature(decoding.adaptive), force_tokens]
    criteria = StoppingCriteriaList([get_stored_mask])
    hooks = {"logits_processor": LogitsProcessorList(processors), "stopping_criteria": criteria}
    generate_tokens(model, [buffer.prompt] * len(indices), {"max_new_tokens": step_count}, **hooks)
