"""A uniform interface to any `nn.Module` that returns class scores: logits, loss, margins and features."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import Batch, RecordIndices, Records
from untrain.data.fingerprints import iterate_leaves, map_tensors
from untrain.data.schema import ModelInputs
from untrain.errors import InputError, format_values
from untrain.models.classifier_precision import upcast_if_equivalent
from untrain.models.cloning import clone_module, is_opacus_wrapper
from untrain.utils.devices import move_to_device

Criterion = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) to a scalar
SCORING_BATCH_ELEMENTS = 1 << 17  # input elements per batch: few enough for activations to stay in the CPU cache
GPU_SCORING_BATCH_ELEMENTS = 1 << 21  # enough to amortize the kernel launches
MAX_PADDING_FACTOR = 1.3
MAX_FEATURE_COUNT = 4096


@dataclass(frozen=True)
class Objective:
    """The user's `criterion`, or cross-entropy on the logits minus `logit_offsets`.

    The minimizer of the latter is log p(class | input) + `logit_offsets`. Class weights exp(`logit_offsets`) have
    the same minimizer, but noisier gradients (Menon et al., "Long-tail learning via logit adjustment", 2021).
    """

    logit_offsets: Tensor | None = None
    criterion: Criterion | None = None

    @property
    def is_unweighted(self) -> bool:
        return self.logit_offsets is None and self.criterion is None

    def adjust_logits(self, logits: Tensor) -> Tensor:
        if self.logit_offsets is None:
            return logits
        return logits - move_to_device(self.logit_offsets, logits.device, logits.dtype)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        criterion = self.criterion or nn.functional.cross_entropy
        return criterion(self.adjust_logits(logits), move_to_device(labels, logits.device))


def copy_module(module: nn.Module) -> nn.Module:
    try:
        return clone_module(module)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({error}), and untrain never modifies the model that you pass. "
            "Remove the attribute or hook that copy.deepcopy rejects."
        ) from error


def get_forward_method(module: nn.Module) -> Callable[..., Any]:
    """Return the `forward` whose signature names the model's inputs, skipping wrappers that hide it."""
    if isinstance(module, nn.DataParallel):
        return get_forward_method(module.module)
    if is_opacus_wrapper(module):
        return get_forward_method(module.get_submodule("_module"))
    if (compiled := getattr(module, "_orig_mod", None)) is not None:
        return get_forward_method(compiled)
    if "forward" in vars(module):  # a replacement that takes only *args and **kwargs passes them to the class's
        with suppress(ValueError, TypeError):
            parameters = inspect.signature(module.forward).parameters.values()
            if all(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
                return MethodType(type(module).forward, module)
    return module.forward


@dataclass(frozen=True)
class OutputFormat:
    """How to read a model's output: whether its scores are probabilities, and their index in a tuple."""

    is_probability: bool
    index: int


@dataclass(frozen=True)
class Classifier:
    """A private copy of a classification model. A method receives one as `job.model`.

    Attributes:
        module: The wrapped `nn.Module`.
        class_count: The number of classes; 2 for a model with a single output.
        outputs_probabilities: Whether the model ends in a softmax or a sigmoid in eval mode.
        channels_last: Whether training uses the channels-last memory format.
        output_index: The index of the class scores, if the eval-mode output is a tuple.
        was_reset: Whether the trainable weights were reinitialized.
        train_format: The output format in train mode, or None to use that of eval mode.
        gpu_optimized: Whether training uses mixed precision, and learning rates that are rounded so that Adam fuses.
        uses_autocast: Whether `forward` runs in bfloat16 autocast, as it does for the model that a loss receives.
        probe_inputs: A few records, on which `use_fastest_precision` compares the precisions.
    """

    module: nn.Module
    class_count: int
    outputs_probabilities: bool = False
    channels_last: bool = False
    output_index: int = 0
    was_reset: bool = False
    train_format: OutputFormat | None = None
    gpu_optimized: bool = False
    uses_autocast: bool = False
    probe_inputs: ModelInputs | None = field(default=None, repr=False, compare=False)

    @cached_property
    def _first_float_tensor(self) -> Tensor:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    @property
    def device(self) -> torch.device:
        return self._first_float_tensor.device

    @property
    def is_half_on_cpu(self) -> bool:
        return self._first_float_tensor.is_cpu and self._first_float_tensor.element_size() < 4

    def with_module(self, module: nn.Module) -> "Classifier":
        return replace(self, module=module)

    def with_training_precision(self) -> "Classifier":
        """Return a view of the same module for the forward pass of a training step."""
        return replace(self, uses_autocast=self.gpu_optimized)

    def use_fastest_precision(self) -> AbstractContextManager[None]:
        """Return a context for eval mode, in which half-precision weights on a CPU keep their values in float32."""
        if (inputs := self.probe_inputs) is None or not self.is_half_on_cpu:
            return nullcontext()
        return upcast_if_equivalent(self.module.eval(), lambda: self.compute_scores(map_tensors(Tensor.clone, inputs)))

    def trainable_copy(self) -> "Classifier":
        """Return a deep copy to train. Half precision is upcast to float32, or small updates would round to zero."""
        module = copy_module(self.module)
        if self.channels_last:
            module.to(memory_format=torch.channels_last)
        return self.with_module(module.float() if self._first_float_tensor.element_size() < 4 else module)

    def cast_like(self, original: "Classifier") -> "Classifier":
        """Return these weights in the dtypes of `original`, as they will be saved and loaded."""
        module = copy_module(original.module)
        module.load_state_dict(self.module.state_dict())
        return replace(self, module=module.eval(), was_reset=False)

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by name."""
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def forward(self, inputs: ModelInputs) -> Any:
        dtype, device = self._first_float_tensor.dtype, self.device
        args, kwargs = map_tensors(
            lambda x: move_to_device(x, device, dtype if x.is_floating_point() else None), inputs
        )
        # Inside any outer autocast context, even a disabled one, the cache would keep the weights of the first step.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if self.uses_autocast else nullcontext():
            return self.module(*args, **kwargs)

    def _get_output_format(self) -> OutputFormat:
        if self.module.training and self.train_format is not None:
            return self.train_format
        return OutputFormat(self.outputs_probabilities, self.output_index)

    def compute_scores(self, inputs: ModelInputs) -> Tensor:
        return select_scores(self.forward(inputs), self._get_output_format().index)

    def logits(self, inputs: ModelInputs) -> Tensor:
        """Return the logits for `inputs` (a batch's `.inputs`), in any output format: [records, classes]."""
        scores = self.compute_scores(inputs)
        scores = scores.reshape(-1, 1) if scores.ndim < 2 else scores.flatten(1)  # [batch, classes or 1]
        is_binary = scores.shape[1] == 1
        if self._get_output_format().is_probability:
            return (torch.cat([1 - scores, scores], 1) if is_binary else scores).clamp_min(1e-30).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if is_binary else scores

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy of `batch`."""
        return nn.functional.cross_entropy(self.logits(batch.inputs), move_to_device(batch.labels, self.device))

    @torch.no_grad()
    def predict_logits(self, records: Records, indices: RecordIndices | None = None) -> Tensor:
        """Return the eval-mode logits on the CPU: [records, classes]."""
        self.module.eval()
        indices = np.arange(len(records)) if indices is None else indices
        order, outputs = records.lengths[indices].argsort(kind="stable"), []
        max_elements = GPU_SCORING_BATCH_ELEMENTS if self.device.type == "cuda" else SCORING_BATCH_ELEMENTS
        with self.use_fastest_precision():
            for bucket in _split_into_length_buckets(records, indices[order]):
                batches = iterate_scoring_batches(records, bucket, max_elements)
                bucket_logits = [batch.restore_order(self.logits(batch.inputs)) for batch in batches]
                outputs.append(torch.cat(bucket_logits)[: len(bucket)])
        logits = torch.cat(outputs).cpu()[order.argsort()]
        invalid_indices = indices[(logits.isnan() | logits.isposinf()).any(1).numpy()]
        if len(invalid_indices):
            raise InputError(
                f"A model returns NaN or infinite scores for the indices {format_values(invalid_indices.tolist())} "
                f"of the {records.role}. Check those records and the weights."
            )
        return logits.clamp_min(-1e30)  # a masked class scores −inf


@contextmanager
def enable_eval_gradients(model: Classifier) -> Iterator[None]:
    """Enable gradients in eval mode. cuDNN cannot differentiate an RNN in that mode, so it is disabled for one."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.module.eval().modules())
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=not is_recurrent):
        yield


def repeat_single_index(indices: RecordIndices) -> RecordIndices:
    """Duplicate a lone index: a batch of one has no batch statistics, and loses its axis to `.squeeze()`."""
    return indices if len(indices) > 1 else np.repeat(indices, 2)


def select_scores(output: Any, index: int) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits")
    scores = getattr(output, "logits", output[index] if isinstance(output, tuple | list) else output)
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        raise TypeError("it returns neither a tensor of scores nor an object with `logits`")
    return scores.float()


def _split_into_length_buckets(records: Records, indices: RecordIndices) -> list[RecordIndices]:
    """Split `indices`, which are sorted by length, so that no record is padded by more than MAX_PADDING_FACTOR."""
    buckets = np.log(np.maximum(records.lengths[indices], 1)) // math.log(MAX_PADDING_FACTOR)
    return np.split(indices, np.flatnonzero(np.diff(buckets)) + 1)


def iterate_scoring_batches(
    records: Records, indices: RecordIndices, max_elements: int = SCORING_BATCH_ELEMENTS
) -> Iterator[Batch]:
    """Return inference batches for `indices`. A single record is duplicated."""
    indices = repeat_single_index(indices)
    tensors = [leaf for leaf in iterate_leaves(records.batch(indices[:1]).inputs) if isinstance(leaf, Tensor)]
    # A token id expands to an embedding vector, so it counts as 32 elements.
    element_count = sum(leaf.numel() * (1 if leaf.is_floating_point() else 32) for leaf in tensors)
    batch_size = int(np.clip(max_elements // max(1, element_count), 32, 512))
    return map(records.batch, np.array_split(indices, math.ceil(len(indices) / batch_size)))


class _MarginFunction(torch.autograd.Function):
    """A custom backward pass, which avoids autograd's slow copies of vocabulary-sized logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, index: Tensor) -> Tensor:
        other_logits = logits.scatter(1, index, -torch.inf)
        max_logit = other_logits.amax(1, keepdim=True).nan_to_num(neginf=0.0, posinf=0.0, nan=torch.nan)
        total = other_logits.sub_(max_logit).exp_().sum(1, keepdim=True)
        context.save_for_backward(other_logits, total, index)
        return (logits.gather(1, index) - (max_logit + total.log()))[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        other_logits, total, index = context.saved_tensors
        return (other_logits * (-gradient[:, None] / total)).scatter_(1, index, gradient[:, None]), None


def compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log p(label) − log Σ p(other labels), computed from logits so that it does not saturate: [records]."""
    margins: Tensor = _MarginFunction.apply(logits, move_to_device(labels, logits.device)[:, None])
    return margins


@torch.no_grad()
def extract_features(model: Classifier, records: Records, indices: RecordIndices) -> Tensor | None:
    """Return the input of the last layer with a weight matrix, [records, features], or None if it is not per record."""
    captured: list[Tensor] = []

    def capture_input(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point():
            captured[:] = [inputs[0]]

    layers = [m for m in model.module.eval().modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    rows = []
    with model.use_fastest_precision(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(capture_input))
        for batch in iterate_scoring_batches(records, indices):
            model.logits(batch.inputs)
            if not captured or len(features := captured[0]) != len(batch.indices):
                return None
            pooled = features.flatten(2).mean(2) if features.ndim > 3 else features.flatten(1)
            stride = math.ceil(pooled.shape[1] / MAX_FEATURE_COUNT)
            rows.append(batch.restore_order(pooled[:, ::stride].float().cpu()))
    return torch.cat(rows)[: len(indices)]
