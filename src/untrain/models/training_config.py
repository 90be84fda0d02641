"""Training settings for language models."""

from dataclasses import dataclass
from typing import Literal

import torch

from untrain.errors import InputError, validate_integer


@dataclass(frozen=True)
class Training:
    """Training settings for unlearning a language model. They also apply to the audit's short training runs.

    Attributes:
        lora: The rank of a new LoRA adapter to train. None trains the model's own weights, or its existing adapter.
        merge: Whether to merge any adapter into the weights. Removing an unmerged adapter undoes the unlearning.
        precision: The autocast dtype; trainable weights stay in float32. "auto" is bfloat16 on a GPU that supports it.
        checkpointing: Whether to use gradient checkpointing, which recomputes activations to save memory.
        batch_size: The number of forget-set examples in a step, and of retain-set examples, over all processes.
        tokens_at_once: The token limit of a micro-batch; a larger step uses gradient accumulation. None means 1,024
            on a CPU and 4,096 on a GPU.
        longest: The maximum sequence length. A longer sequence is split into overlapping windows.

    Raises:
        InputError: If `precision` is unknown, `longest` is below 8, or another size is not a positive integer.
    """

    lora: int | None = None
    merge: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    checkpointing: bool = False
    batch_size: int = 8
    tokens_at_once: int | None = None
    longest: int = 1024

    def __post_init__(self) -> None:
        for name, minimum in {"lora": 1, "batch_size": 1, "tokens_at_once": 1, "longest": 8}.items():
            if (value := getattr(self, name)) is not None:
                validate_integer(name, value, minimum)
        if self.precision not in ("auto", "float32", "bfloat16"):
            raise InputError(f"Unknown precision {self.precision!r}. Pass 'auto', 'float32' or 'bfloat16'.")

    def uses_bfloat16(self, device: torch.device) -> bool:
        if self.precision == "auto":
            return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return self.precision == "bfloat16"
