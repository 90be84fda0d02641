"""Observation of the user's `fit`: which rows it backpropagates through, and which weights it computes with."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from untrain.data.fingerprints import compute_row_keys, flatten_rows, get_main_input, iterate_leaves
from untrain.data.schema import ModelInputs
from untrain.models.weight_similarity import extract_blocks, is_matrix, select_block

MAX_BLOCK_COUNT = 4096
BATCHES_PER_MERGE = 512
MAX_SAMPLED_ROWS, MAX_SAMPLED_FEATURES = 1 << 16, 256


@contextmanager
def observe_forward_calls(
    callback: Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], None],
) -> Iterator[None]:
    """Call `callback(module, args, kwargs, output)` after each module that runs outside a compiled graph."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return
        with suppress(Exception):  # a failure here must not break the training
            callback(module, args, kwargs, output)

    handle = module_hooks.register_module_forward_hook(hook, with_kwargs=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            yield
    finally:
        handle.remove()
        module_hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)  # the handle leaves this entry


class TrainingMonitor:
    """Global forward and optimizer hooks, which change no value and draw no random number.

    `weight_blocks` has a block of each matrix as it was when its module first ran, and before its first update.
    `start_blocks` are those from before any update. `last_block` is one matrix's after the last update.
    `trained_row_count` counts a row once for each hook through which its gradient flows.
    The first `sample_size` training inputs of `input_width` values each are sampled.
    """

    def __init__(self, input_width: int = 0, sample_size: int = 0) -> None:
        self.weight_blocks: list[Tensor] = []
        self.start_blocks: list[Tensor] = []
        self._modules = WeakSet[nn.Module]()
        self._keys: list[Tensor] = []
        self.last_block: Tensor | None = None
        self._largest_weights = WeakKeyDictionary[Optimizer, Tensor | None]()
        self._input_width, self._remaining_sample_size = input_width, min(sample_size, MAX_SAMPLED_ROWS)
        self._sampled_inputs: list[Tensor] = []
        self._previous_input: Tensor | None = None
        self.trained_row_count = 0
        self._keyed_input: tuple[Tensor, int, Tensor] | None = None  # an input, its version, and its keys

    @contextmanager
    def observe(self) -> Iterator[None]:
        with (
            observe_forward_calls(self._on_forward),
            register_optimizer_step_pre_hook(self._on_step_start),
            register_optimizer_step_post_hook(self._on_step_end),
        ):
            yield

    def get_trained_keys(self) -> Tensor:
        """Return the distinct keys of the rows that gradients flowed through."""
        if not self._keys:
            return torch.empty(0, dtype=torch.long)
        distinct: Tensor = torch.cat([keys.to(self._keys[0].device) for keys in self._keys]).unique()
        return distinct.cpu()

    def get_sampled_inputs(self) -> Tensor | None:
        """Return [rows, features] of real-valued inputs that gradients flowed through, or None if there were none."""
        return torch.cat(self._sampled_inputs) if self._sampled_inputs else None

    def _on_step_start(self, optimizer: Optimizer, *_: Any) -> None:
        """Sample weights that no forward hook saw: those in a compiled function, or loaded after a first call."""
        if torch.compiler.is_compiling() or optimizer in self._largest_weights:
            return
        is_first, self._largest_weights[optimizer] = self.last_block is None, None
        with suppress(Exception):
            weights = [weight for group in optimizer.param_groups for weight in group["params"] if is_matrix(weight)]
            blocks = extract_blocks({str(index): weight for index, weight in enumerate(weights)}).values()
            if len(self.weight_blocks) < MAX_BLOCK_COUNT:
                self.weight_blocks += blocks
            if is_first:
                self.start_blocks += blocks
            self._largest_weights[optimizer] = max(weights, key=Tensor.numel, default=None)

    def _on_step_end(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (weight := self._largest_weights.get(optimizer)) is not None:
            self.last_block = select_block(weight).clone()

    def _on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if module not in self._modules:
            self._snapshot_weights(module)
        first_argument = args[0] if args else None
        if torch.is_grad_enabled() and not (isinstance(first_argument, Tensor) and first_argument.grad_fn):
            self._register_backward_hooks((args, kwargs), output)

    def _snapshot_weights(self, module: nn.Module) -> None:
        for layer in module.modules():
            if layer not in self._modules and len(self.weight_blocks) < MAX_BLOCK_COUNT:
                self._modules.add(layer)
                blocks = extract_blocks(dict(layer.named_parameters(recurse=False))).values()
                self.weight_blocks += blocks
                if not self._keys:
                    self.start_blocks += blocks

    def _sample_input(self, inputs: ModelInputs) -> list[Tensor]:
        """Return a list of one sample or none. A container and its first layer get the same tensor."""
        values = get_main_input(inputs) if self._remaining_sample_size > 0 else None
        if values is None or values is self._previous_input or not values.is_floating_point():
            return []
        if values.shape[1:].numel() != self._input_width:
            return []
        self._previous_input = values
        return [flatten_rows(values, MAX_SAMPLED_FEATURES).to("cpu", torch.float32, copy=True)]

    def _compute_keys(self, inputs: ModelInputs) -> Tensor:
        """Hash a lone tensor only once, although a container and its first layer both receive it."""
        args, kwargs = inputs
        if kwargs or len(args) != 1 or not isinstance(values := args[0], Tensor):
            return compute_row_keys(inputs)
        if self._keyed_input is None or self._keyed_input[0] is not values or self._keyed_input[1] != values._version:
            self._keyed_input = values, values._version, compute_row_keys(inputs)
        return self._keyed_input[2]

    def _register_backward_hooks(self, inputs: ModelInputs, output: Any) -> None:
        outputs = [leaf for leaf in iterate_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
        if not outputs or any(isinstance(value, Tensor) and value.grad_fn for value in inputs[1].values()):
            return
        keys, pending_samples = self._compute_keys(inputs), self._sample_input(inputs)

        def record_keys(_: Tensor) -> None:
            if pending_samples:
                self._remaining_sample_size -= len(pending_samples[0])
                self._sampled_inputs.append(pending_samples.pop())
            self.trained_row_count += len(keys)
            if self._keys and self._keys[-1] is keys:
                return
            self._keys.append(keys)
            if len(self._keys) % BATCHES_PER_MERGE == 0:
                self._keys = [self.get_trained_keys().to(keys.device)]

        for tensor in outputs[:2]:  # a loss and the logits, of which the caller may use either
            tensor.register_hook(record_keys)
