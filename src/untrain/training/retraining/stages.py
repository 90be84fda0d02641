"""Split any module into stages, such as its stem, blocks and head, and replay the outputs of the frozen first stages.

A replay runs the module's own `forward`, in which each frozen stage returns its recorded output without computing it.
So it needs no knowledge of the architecture: masks, skip connections and pooling work as they always do.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from untrain.data.dataset import Batch, RecordIndices, Records
from untrain.data.fingerprints import map_tensors
from untrain.data.schema import ModelInputs
from untrain.models.classifier import Classifier, repeat_single_index
from untrain.models.cloning import disable_compilation
from untrain.models.weights import get_free_gpu_memory
from untrain.utils.seeding import use_seed

CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
MAX_CACHE_BYTES, MAX_CACHE_GPU_FRACTION = 2 << 30, 0.25

Activations = dict[nn.Module, list[Any]]  # the output of each call of a stage


def _iterate_stages(module: nn.Module) -> Iterator[nn.Module]:
    """Descend into containers and into the modules around them, but not into a block that is repeated."""
    type_counts = Counter(map(type, module.children()))
    for child in module.children():
        has_container = any(isinstance(layer, CONTAINER_TYPES) for layer in child.modules())
        if type(child) in CONTAINER_TYPES or (has_container and type_counts[type(child)] == 1):
            yield from _iterate_stages(child)
        else:
            yield child


@contextmanager
def intercept_calls(stages: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler(stage, forward, *args, **kwargs)` instead of the `forward` of each of `stages`."""
    instance_forwards = {stage: vars(stage).get("forward") for stage in stages}
    try:
        for stage in instance_forwards:
            if not isinstance(stage, (nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)):
                vars(stage)["forward"] = partial(handler, stage, stage.forward)
        yield
    finally:
        for stage, forward in instance_forwards.items():
            vars(stage).pop("forward", None)
            if forward is not None:
                vars(stage)["forward"] = forward


def _compute_logits(model: Classifier, inputs: ModelInputs) -> Tensor:
    with disable_compilation():  # each interception would recompile
        return model.logits(map_tensors(Tensor.clone, inputs))  # `forward` may modify inputs that are used again


@torch.no_grad()
def trace_stage_calls(model: Classifier, inputs: ModelInputs) -> list[nn.Module]:
    """Return the stages in the order of their calls. A stage that is called repeatedly occurs repeatedly."""
    calls = []

    def record_call(stage: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append(stage)
        return forward(*args, **kwargs)

    with intercept_calls(_iterate_stages(model.module), record_call):
        _compute_logits(model, inputs)
    return calls


def _drop_values(tensor: Tensor) -> Tensor:
    """Keep only the shape of a floating-point tensor. A mask or an index has no NaN, so it keeps its values."""
    return torch.empty_like(tensor, device="meta") if tensor.is_floating_point() else tensor.clone()


class _PrefixComplete(BaseException):
    """Ends a forward pass early. Not an `Exception`, which the model's own code might catch."""


@dataclass(frozen=True)
class FrozenPrefix:
    """The first stages of `model`, which are in eval mode and are not trained.

    Attributes:
        stages: The stages that a replay skips.
        required_stages: Those of `stages` whose outputs the rest of the model reads. The others replay NaN.
        next_stage: The first stage after the prefix.
    """

    model: Classifier
    stages: frozenset[nn.Module] = frozenset()
    required_stages: frozenset[nn.Module] = frozenset()
    next_stage: nn.Module | None = None

    @classmethod
    @torch.no_grad()
    def find(
        cls, model: Classifier, calls: Sequence[nn.Module], trained: Collection[nn.Module], inputs: ModelInputs
    ) -> Self:
        """Return the stages before the first of `trained`, or no stage if a replay changes the logits of `inputs`."""
        length = next((index for index, stage in enumerate(calls) if stage in trained), 0)
        later_stages = set(calls[length:])
        stages = [stage for stage in dict.fromkeys(calls[:length]) if stage not in later_stages]
        if not stages:
            return cls(model)
        prefix = cls(model, frozenset(stages), frozenset(stages), calls[length])
        with prefix._record() as activations:
            expected = _compute_logits(model, inputs)

        def is_sufficient(required_stages: frozenset[nn.Module]) -> bool:
            stored = {
                stage: outputs if stage in required_stages else tree_map_only(Tensor, _drop_values, outputs)
                for stage, outputs in activations.items()
            }
            with suppress(Exception):  # the model may reject NaN, or rely on a side effect of a skipped stage
                return torch.allclose(prefix.replay(inputs, stored), expected, rtol=1e-5, atol=1e-6)
            return False

        if is_sufficient(required := frozenset(stages[-1:])):
            return replace(prefix, required_stages=required)
        if not is_sufficient(required := prefix.stages):
            return cls(model)
        for stage in stages:
            if is_sufficient(required - {stage}):
                required -= {stage}
        return replace(prefix, required_stages=required)

    @contextmanager
    def _record(self) -> Iterator[Activations]:
        """Record the outputs of `stages` during one forward pass."""
        activations: Activations = defaultdict(list)

        def record_output(stage: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            store = Tensor.clone if stage in self.required_stages else _drop_values
            activations[stage].append(tree_map_only(Tensor, store, output))
            return output

        with intercept_calls(self.stages, record_output):
            yield activations

    @torch.no_grad()
    def compute_activations(self, inputs: ModelInputs) -> Activations:
        """Run the prefix alone."""
        if self.next_stage is None:
            return {}

        def stop_forward(*_: Any, **__: Any) -> None:
            raise _PrefixComplete

        stop = intercept_calls([self.next_stage], stop_forward)
        with self._record() as activations, stop, suppress(_PrefixComplete):
            _compute_logits(self.model, inputs)
        return activations

    def replay(self, inputs: ModelInputs, activations: Activations) -> Tensor:
        """Return the logits of `inputs`, for which `activations` were recorded: [records, classes]."""
        outputs = {stage: iter(activations.get(stage, ())) for stage in self.stages}

        def restore_values(tensor: Tensor) -> Tensor:
            # A clone, since the next layer may work in place.
            return torch.full_like(tensor, torch.nan, device=self.model.device) if tensor.is_meta else tensor.clone()

        def return_output(stage: nn.Module, /, *_: Any, **__: Any) -> Any:
            return tree_map_only(Tensor, restore_values, next(outputs[stage]))

        with intercept_calls(self.stages, return_output):
            return _compute_logits(self.model, inputs)


class ActivationCache:
    """Fixed batches, with the outputs of `prefix`. They are kept in memory as far as it allows, and never written.

    A batch beyond the limit is computed again by the same operations, so the limit does not affect any result.
    """

    def __init__(self, prefix: FrozenPrefix, records: Records, batches: Sequence[RecordIndices]) -> None:
        self.batches, self._prefix, self._records = batches, prefix, records
        self._entries: dict[int, tuple[Batch, Activations]] = {}
        self._free_bytes: float = MAX_CACHE_BYTES
        if (device := prefix.model.device).type == "cuda":
            self._free_bytes = min(MAX_CACHE_BYTES, MAX_CACHE_GPU_FRACTION * get_free_gpu_memory(device))

    def _compute_entry(self, index: int) -> tuple[Batch, Activations]:
        with use_seed(index):  # a collate function may draw random numbers
            batch = self._records.batch(repeat_single_index(self.batches[index]))
            activations = self._prefix.compute_activations(batch.inputs)
        leaves = tree_leaves([batch.inputs, *activations.values()])
        size = sum(leaf.numel() * leaf.itemsize for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_meta)
        if size <= self._free_bytes:
            self._entries[index], self._free_bytes = (batch, activations), self._free_bytes - size
        return batch, activations

    def compute_logits(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels of the batch at `index`."""
        batch, activations = self._entries.get(index) or self._compute_entry(index)
        return self._prefix.replay(batch.inputs, activations), batch.labels
