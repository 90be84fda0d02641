"""What `verify --reproduce` needs from each kind of model."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.data.selection import RecordSet
from untrain.models.weights import StateDict, get_tensor_state
from untrain.results import Estimate
from untrain.results.exactness import Recipe, TensorSource
from untrain.results.receipt import Receipt
from untrain.tasks.options import Options
from untrain.training.user_fit import Fit

ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa")  # another name could make transformers download a kernel


@dataclass(frozen=True, kw_only=True)
class ReproductionInputs:
    """The result in `directory`, and the caller's arguments with the recipe's sources filled in."""

    directory: Path
    receipt: Receipt
    recipe: Recipe
    train: Any
    model: Any
    base: Any
    fit: Fit | None
    schema: Schema
    options: Options

    @property
    def device(self) -> str:
        """The recorded kind of device if this machine has one, and otherwise the CPU."""
        is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        device = self.recipe.environment.get("device", "cpu")
        return device if is_available.get(device) else "cpu"

    def list_tensors(self, source: TensorSource) -> list[str]:
        return [name for name, value in self.receipt.tensor_sources.items() if value is source]

    def restore_attention(self, module: Any) -> None:
        if (attention := self.recipe.environment.get("attention")) in ATTENTION_IMPLEMENTATIONS:
            module.set_attn_implementation(attention)


class Reproducer(Protocol):
    """A loaded result, with the data and `base`. Tensors are named as in `get_state`."""

    @property
    def records(self) -> RecordSet: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def base_state(self) -> StateDict: ...
    @property
    def saved_module(self) -> Any: ...

    def train_model(self, indices: RecordIndices) -> Any:
        """Run the recipe on these rows. No saved weight is passed to it."""

    def get_state(self, module: Any) -> StateDict:
        """Return the tensors of the saved or of a reproduced model."""

    def measure_agreement(self, module: Any, indices: RecordIndices) -> Estimate:
        """Return how often `module` predicts what the saved model does, on a sample of these rows."""


@torch.no_grad()
def erase_tensors(module: nn.Module, constant_names: Collection[str] = ()) -> None:
    """Overwrite the state of `module`, so that a training run that reads its values cannot reproduce a result."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in get_tensor_state(module).items():
        if name in constant_names or tensor.layout is not torch.strided:
            continue
        if tensor.is_floating_point():
            tensor.copy_(0.01 + 0.01 * torch.rand(tensor.shape, generator=generator))  # a variance must be positive
        else:
            tensor.zero_()
