"""Render and tokenize a sampler's prompts for a local model: text, messages, or either with a prefill."""

from typing import Any

from untrain.generation.config import DecodingConfig, PrefilledPrompt
from untrain.models.causal_lm import LanguageModel


def _split_prefill(prompt: Any) -> tuple[Any, str]:
    return (prompt.messages, prompt.prefill) if isinstance(prompt, PrefilledPrompt) else (prompt, "")


def render_prompt(model: LanguageModel, prompt: Any, name: str) -> str:
    """Raise InputError if the chat template rejects `prompt`, which the message calls `name`."""
    messages, prefill = _split_prefill(prompt)
    return model.render_prompt(messages, name) + prefill


def encode_prompt(model: LanguageModel, prompt: Any, name: str, decoding: DecodingConfig) -> list[int]:
    """Raise InputError unless the context holds `prompt` and an explicit `max_new_tokens`, or else one more token."""
    messages, prefill = _split_prefill(prompt)
    return model.encode(messages, name, 1 if decoding.is_limit_automatic else decoding.max_new_tokens, prefill)
