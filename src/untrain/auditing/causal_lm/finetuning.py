"""The short fine-tuning behind the audit's proxy model and its relearning attacks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from untrain.auditing.causal_lm.workload import Schedule
from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.copies import (
    copy_for_training,
    estimate_learning_rate,
    finalize_model,
    get_embedding_weights,
    has_adapter,
    scale_learning_rate,
)
from untrain.models.tokenization import Example
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.checkpoint import restore_or_train
from untrain.training.causal_lm import CausalLMTrainer

AUXILIARY_LORA_RANK = 16
MIN_FROZEN_EMBEDDING_SIZE = 10_000_000  # weights


def _freeze_large_embeddings(request: CausalLMRequest, model: Any) -> None:
    """Their dense gradient takes about a fifth of a small step. They stay trainable unless `base` has every token."""
    embeddings = set(get_embedding_weights(model))
    has_other_weights = any(weight.requires_grad and weight not in embeddings for weight in model.parameters())
    if has_other_weights and request.base_vocabulary_size == get_vocabulary_size(model):
        for weight in embeddings:
            if weight.numel() >= MIN_FROZEN_EMBEDDING_SIZE:
                weight.requires_grad_(False)


def fine_tune_copy(
    request: CausalLMRequest,
    module: Any,
    examples: Sequence[Example],
    schedule: Schedule,
    rate_fraction: float,
    title: str,
) -> Any:
    """Return a copy of `module` that is fine-tuned on `examples`. Call it last in a seed stream.

    Args:
        rate_fraction: The learning rate, relative to the estimated rate of the original model's fine-tuning.
        title: The progress title. With `rate_fraction` it is the checkpoint key, so it must be unique in an audit.

    Raises:
        DivergedError: If the training diverges.
    """
    training = replace(request.settings.options.training, batch_size=schedule.batch_size)
    original = request.original_model or request.model
    if has_adapter(original):  # training all of its weights may not fit in memory
        training = replace(training, lora=training.lora or AUXILIARY_LORA_RANK)
    copy, trainer = copy_for_training(module, training), CausalLMTrainer(training)
    _freeze_large_embeddings(request, copy)
    rate = rate_fraction * scale_learning_rate(copy, estimate_learning_rate(original, request.base))

    def train() -> Any:
        trainer.fine_tune(LanguageModel.from_model(copy, request.tokenizer), examples, schedule.step_count, rate, title)
        return copy

    restore_or_train(f"{title} {rate_fraction}", train, lambda: copy)
    return finalize_model(copy, module, merge=True)
