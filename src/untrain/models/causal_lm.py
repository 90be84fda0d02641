"""Tokenize prompts for a Hugging Face causal or encoder-decoder language model, and run it without modifying it."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from untrain.data.messages import MessagesWithTools, convert_tool_arguments, wrap_text_parts
from untrain.errors import InputError
from untrain.models.cloning import clone_module
from untrain.models.encoder_decoder import (
    create_padded_inputs,
    join_sequence,
    mask_last_positions,
    split_sequence,
    validate_encoder_decoder,
)
from untrain.models.weights import unwrap_module

MIN_ONEDNN_WEIGHT_ELEMENTS = 1 << 16  # for a smaller matrix, the call overhead exceeds the gain
ONEDNN_BATCH_SIZE_HINT = 128
PROBE_CONTENT = "7391604825170394"


def _create_onednn_forward(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return output

    return forward


def _reorder_for_onednn(weight: Tensor) -> Tensor:
    reordered: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), ONEDNN_BATCH_SIZE_HINT)
    return reordered


@cache
def _has_working_onednn_operators() -> bool:
    """Test torch's private oneDNN operators against integer arithmetic, since any release may change them."""
    x, weight, bias = torch.arange(24).view(2, 3, 4), torch.arange(16).view(4, 4), torch.arange(4)
    try:
        for operand in (weight.float(), _reorder_for_onednn(weight.float())):
            for offset, expected in ((None, x @ weight.T), (bias.float(), x @ weight.T + bias)):
                torch.testing.assert_close(_create_onednn_forward(operand, offset)(x.float()), expected.float())
    except Exception as error:
        logging.getLogger(__name__).info("Using torch's default linear layer, since oneDNN's failed: %r", error)
        return False
    return True


@torch.no_grad()
def enable_onednn_linears(view: nn.Module, spare_bytes: int) -> int:
    """Run the float32 CPU linear layers of `view` through oneDNN for inference, and return the bytes allocated.

    torch's default, MKL, runs at under half that speed on AMD processors. Up to `spare_bytes` of weights are copied
    into oneDNN's own layout, which is faster still for small batches.
    """
    is_enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_avx = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_enabled and has_avx and _has_working_onednn_operators()):
        return 0
    used_bytes = 0
    for layer in view.modules():
        if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
            continue
        assert isinstance(layer, nn.Linear | Conv1D)
        weight = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T
        if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.numel() < MIN_ONEDNN_WEIGHT_ELEMENTS:
            continue
        if used_bytes + weight.nbytes <= spare_bytes:
            used_bytes += weight.nbytes
            weight = _reorder_for_onednn(weight)
        elif not weight.is_contiguous():
            continue
        vars(layer)["forward"] = _create_onednn_forward(weight, layer.bias)
    return used_bytes


def _get_leading_special_tokens(encoding: Any) -> list[int]:
    return list(encoding["input_ids"][: [*encoding["special_tokens_mask"], 0].index(0)])


class EncodedPrompt(tuple[int, ...]):
    """A prompt as token ids."""


def get_context_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def get_vocabulary_size(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def copy_model(model: Any, memo: dict[int, Any]) -> Any:
    """Deep-copy `model`. Rebinding functions to the copy takes four times as long, so it is done only if it has any."""
    has_functions = any(
        layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer) for layer in model.modules()
    )
    return clone_module(model, memo) if has_functions else copy.deepcopy(model, memo)


def create_model_view(model: Any) -> Any:
    """Return an eval-mode copy that shares the weights of `model`, but not its modules or config.

    Its generation config is reset, since a default such as top_k=50 would silently change the sampling distribution.
    """
    model = unwrap_module(model)
    view = copy_model(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
    for module in view.modules():
        if vars(module).get("generation_config") is not None:
            module.generation_config = transformers.GenerationConfig()
    return view.eval()


@dataclass(frozen=True)
class LanguageModel:
    """A language model with its tokenizer. `module` is a view that shares the caller's weights.

    The token sequences of an encoder-decoder model are those of `models.encoder_decoder`. `forced_tokens` begin each
    of its generated answers, such as the code of the target language.
    """

    module: Any
    tokenizer: Any
    eos_token_ids: tuple[int, ...]
    forced_tokens: tuple[int, ...] = ()

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any) -> "LanguageModel":
        if not (isinstance(model, nn.Module) and hasattr(model, "generate") and hasattr(model, "config")):
            raise InputError(
                f"The model is a {type(model).__name__}. Pass a Hugging Face causal language model, or an "
                "encoder-decoder one."
            )
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise InputError(f"`tokenizer` is a {type(tokenizer).__name__}. Pass the model's Hugging Face tokenizer.")
        if any(inspect.isfunction(vars(layer).get("forward")) for layer in model.modules()):
            raise InputError(
                "A `forward` of the model was replaced by a function, which would run the original modules "
                "instead of untrain's eval-mode copy. Pass the unpatched model; torch.compile(model) is fine."
            )
        eos_ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        eos_ids = tokenizer.eos_token_id if eos_ids is None else eos_ids
        eos_ids = [eos_ids] if isinstance(eos_ids, int) else eos_ids
        pretrained: Any = model  # mypy types the attributes of an nn.Module as tensors
        forced_id = None
        if pretrained.config.is_encoder_decoder:
            validate_encoder_decoder(model, eos_ids or ())
            forced_id = pretrained.generation_config.forced_bos_token_id
        forced_tokens = () if forced_id is None else (forced_id,)
        return cls(create_model_view(model), tokenizer, tuple(eos_ids or ()), forced_tokens)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.module.config.is_encoder_decoder)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.module.get_input_embeddings().weight.device
        return device

    @cached_property
    def _requires_content_parts(self) -> bool:
        """Whether the chat template shows content only as a list of parts, as those of some multimodal models do."""

        def is_shown(messages: Any) -> bool:
            with suppress(Exception):
                return PROBE_CONTENT in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        probe = [{"role": "user", "content": PROBE_CONTENT}]
        return not is_shown(probe) and is_shown(wrap_text_parts(probe))

    def render_prompt(self, prompt: Any, name: str, *, add_generation_prompt: bool = True, tools: Any = None) -> str:
        """Apply the chat template to a list of messages. A string is returned unchanged."""
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            raise InputError(f"{name} is a list of messages, but the tokenizer has no chat template. Pass a string.")
        tools = prompt.tools if isinstance(prompt, MessagesWithTools) else tools
        settings = {"tools": tools, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        messages = wrap_text_parts(prompt) if self._requires_content_parts else prompt
        try:
            return str(self.tokenizer.apply_chat_template(messages, **settings))
        except Exception as error:
            with suppress(Exception):  # a template may accept tool arguments only as an object, or only as JSON text
                return str(self.tokenizer.apply_chat_template(convert_tool_arguments(messages), **settings))
            raise InputError(f"{name} is rejected by the chat template: {error}. Check its roles.") from error

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens

    def compute_last_logits(self, sequences: list[list[int]], count: int) -> torch.Tensor:
        """Return the last `count` logits of equal-length sequences, without a cache: [sequences, count, vocabulary]."""
        inputs, mask = create_padded_inputs(self.module.config, sequences, self.device)
        if self.is_encoder_decoder:  # the decoder inputs may differ in length
            padded: torch.Tensor = self.module(**inputs, use_cache=False).logits
            return padded[mask_last_positions(mask, [count] * len(sequences))].view(len(sequences), count, -1).float()
        base_model = self.module.get_base_model() if hasattr(self.module, "get_base_model") else self.module
        kwargs = (
            {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(base_model.forward).parameters else {}
        )
        output = self.module(**inputs, use_cache=False, **kwargs)
        logits: torch.Tensor = output.logits[:, -count:].float()
        return logits

    def validate_tokens(self, tokens: list[int], name: str) -> list[int]:
        if not tokens:
            raise InputError(f"{name} has no tokens, so the model has nothing to continue. Pass some text.")
        if max(tokens) >= get_vocabulary_size(self.module):
            raise InputError(
                f"{name} has the token id {max(tokens)}, which is outside the model's vocabulary. Pass its tokenizer."
            )
        return tokens

    def encode_text(self, text: str, name: str) -> list[int]:
        """Tokenize `text` with only the leading special tokens, since a trailing EOS would end the document."""
        tokens = self.validate_tokens(self.tokenize(text), name)
        prefix = _get_leading_special_tokens(self.tokenizer(text, return_special_tokens_mask=True, verbose=False))
        return tokens if tokens[: len(prefix)] == prefix else self.validate_tokens(prefix + tokens, name)

    def encode_source(self, text: str, name: str, *, is_chat: bool, max_length: int | None = None) -> list[int]:
        """Return the prompt of an encoder-decoder model, up to its separator. A chat template writes special tokens."""
        settings = {"add_special_tokens": not is_chat, "truncation": max_length is not None, "max_length": max_length}
        source = self.validate_tokens(self.tokenizer.encode(text, verbose=False, **settings), name)
        return join_sequence(self.module.config, source, [], name)

    @cached_property
    def target_prefix(self) -> tuple[int, ...]:
        """The special tokens with which the labels of an encoder-decoder model begin, such as BART's BOS."""
        if not self.is_encoder_decoder:
            return ()
        encoding = self.tokenizer(text_target="a", return_special_tokens_mask=True)
        return self.forced_tokens or tuple(_get_leading_special_tokens(encoding))

    def count_decoder_tokens(self, tokens: Sequence[int]) -> int:
        """Return the number of `tokens` that share the context window with the answer."""
        return len(split_sequence(self.module.config, tokens)[1] if self.is_encoder_decoder else tokens)

    def truncate_prompt(self, tokens: tuple[int, ...], max_length: int) -> tuple[int, ...]:
        """Keep the last `max_length` tokens of the decoder's input. The source of an encoder is kept whole."""
        length = self.count_decoder_tokens(tokens)
        source = tokens[: len(tokens) - length + 1] if self.is_encoder_decoder else ()
        return tokens if length <= max_length else source + tokens[len(tokens) - max_length + bool(source) :]

    def encode(self, prompt: Any, name: str, new_tokens: int, prefill: str = "") -> list[int]:
        """Return the tokens of a string or of messages, followed by those of `prefill`, which begins the answer."""
        if isinstance(prompt, EncodedPrompt):
            tokens = list(prompt)
        elif self.is_encoder_decoder:
            tokens = self.encode_source(self.render_prompt(prompt, name), name, is_chat=not isinstance(prompt, str))
            target = [*self.target_prefix, *self.tokenize(prefill.rstrip(" "))] if prefill else self.forced_tokens
            tokens = self.validate_tokens([*tokens, *target], name)
        elif isinstance(prompt, str):
            tokens = self.encode_text(prompt + prefill, name)
        else:
            tokens = self.validate_tokens(self.tokenize(self.render_prompt(prompt, name) + prefill), name)
        self._validate_length(tokens, name, new_tokens)
        return tokens

    def _validate_length(self, tokens: list[int], name: str, new_tokens: int) -> None:
        if (context_length := get_context_length(self.module)) is None:
            return
        length = self.count_decoder_tokens(tokens)
        if (source_length := len(tokens) - length) > context_length:
            raise InputError(
                f"{name} has {source_length:,} tokens, which is past the encoder's context of {context_length:,}. "
                "Truncation would change the prompt: shorten it."
            )
        if length + new_tokens > context_length:
            raise InputError(
                f"{name} has {length:,} tokens, which with {new_tokens:,} new tokens is past the model's context "
                f"of {context_length:,}. Truncation would change the prompt: shorten it, or lower max_new_tokens."
            )

    def decode(self, answers: Sequence[Sequence[int]]) -> list[str]:
        if not answers:
            return []
        texts: list[str] = self.tokenizer.batch_decode(
            answers, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return texts
