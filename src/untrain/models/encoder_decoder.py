"""Represent the input of an encoder-decoder model as one token sequence, as that of a causal language model is.

A sequence is [*source, pad, *target]. The encoder reads `source`, and the decoder reads its start token followed by
`target`. An unpadded source has no pad token, so the first one is the separator. Appending a token to the sequence
therefore extends the answer for both kinds of model, and the last logits predict the next token.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from untrain.errors import InputError


def validate_encoder_decoder(model: Any, eos_token_ids: Sequence[int]) -> None:
    """Raise InputError unless `model` reads text, and its config has the token ids that `split_sequence` needs."""
    name = type(model).__name__
    if model.main_input_name != "input_ids":
        raise InputError(f"The encoder of {name} reads {model.main_input_name}. Pass a model whose input is text.")
    for setting in ("decoder_start_token_id", "pad_token_id"):
        if not isinstance(getattr(model.config, setting, None), int):
            raise InputError(
                f"The config of {name} has no {setting}, so the decoder's input is undefined. Set "
                f"model.config.{setting} to the value that the model was trained with."
            )
    start_id, generation_start_id = model.config.decoder_start_token_id, model.generation_config.decoder_start_token_id
    if generation_start_id not in (None, start_id):
        raise InputError(
            f"{name} has decoder_start_token_id={start_id} in its config and {generation_start_id} in its generation "
            "config, so its loss and generate() would describe different distributions. Set both to the same value."
        )
    if model.config.pad_token_id in eos_token_ids:
        raise InputError(
            f"The config of {name} has pad_token_id={model.config.pad_token_id}, which is also an EOS token, so the "
            "end of a prompt is ambiguous. Set model.config.pad_token_id to a token that no prompt contains."
        )


def join_sequence(config: Any, source: Sequence[int], target: Sequence[int], name: str) -> list[int]:
    """Return [*source, pad, *target]. `name` identifies the prompt in an error message."""
    if config.pad_token_id in source:
        raise InputError(
            f"{name} contains the model's pad token (id {config.pad_token_id}), which the encoder treats as padding. "
            "Remove it from the text."
        )
    return [*source, config.pad_token_id, *target]


def split_sequence(config: Any, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the inputs of the encoder and of the decoder.

    Without a separator, as in a self-test on arbitrary tokens, all `tokens` are the target. An empty source becomes
    the decoder's start token, since the encoder needs at least one.
    """
    start, separator = config.decoder_start_token_id, config.pad_token_id
    index = tokens.index(separator) if separator in tokens else -1
    return list(tokens[: max(0, index)]) or [start], [start, *tokens[index + 1 :]]


def _pad_rows(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the right-padded ids and their mask, which depends on lengths: some tokenizers pad with the EOS token."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
    lengths = torch.tensor([[len(row)] for row in rows], device=device)
    return ids, (torch.arange(ids.shape[1], device=device) < lengths).long()


def create_padded_inputs(
    config: Any, sequences: Sequence[Sequence[int]], device: torch.device
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the `forward` arguments of either kind of model, and the mask of its logits: [sequences, positions]."""
    if not config.is_encoder_decoder:
        ids, mask = _pad_rows(sequences, device)
        return {"input_ids": ids, "attention_mask": mask}, mask
    sources, decoder_inputs = zip(*(split_sequence(config, tokens) for tokens in sequences), strict=True)
    ids, mask = _pad_rows(sources, device)
    decoder_ids, decoder_mask = _pad_rows(decoder_inputs, device)
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}, decoder_mask


def mask_last_positions(mask: Tensor, counts: Sequence[int]) -> Tensor:
    """Return a boolean mask of the last `counts[i]` positions of row i of the right-padded `mask`."""
    first_indices = mask.sum(1) - torch.tensor(counts, device=mask.device)
    return mask.bool() & (torch.arange(mask.shape[1], device=mask.device) >= first_indices[:, None])


def compute_probe_logits(model: Any, token_ids: Tensor) -> Tensor:
    """Run every layer of `model` on `token_ids` [rows, tokens]. An encoder and a decoder both read all of them."""
    decoder_inputs = {"decoder_input_ids": token_ids} if model.config.is_encoder_decoder else {}
    output = model(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False, **decoder_inputs)
    logits: Tensor = output.logits
    return logits


def get_peft_task_type(config: Any) -> str:
    return "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
