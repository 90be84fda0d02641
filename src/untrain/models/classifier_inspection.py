"""Inspection of a classifier on a few records: its output format, its classes, and the independence of its copy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import Batch, Records
from untrain.data.fingerprints import iterate_leaves, map_tensors
from untrain.errors import InputError
from untrain.models.classifier import (
    Classifier,
    OutputFormat,
    copy_module,
    enable_eval_gradients,
    repeat_single_index,
    select_scores,
)
from untrain.models.cloning import forbid_external_tensors
from untrain.models.training_config import Training
from untrain.utils.seeding import use_seed

SMALL_PROBE_SIZE, LARGE_PROBE_SIZE = 7, 64  # records; the larger batch runs only if the output format is ambiguous
PRECISION_PROBE_SIZE = 4  # records, which run in half precision before each scoring pass
MIN_MIXED_PRECISION_WEIGHTS = 1_000_000  # a smaller model is bound by kernel launches, to which the casts add
MAX_MIXED_PRECISION_ERROR = 0.05  # relative to the norm of the centered logits


def _are_probabilities(scores: Tensor) -> bool:
    """`scores` is [batch, classes or 1]."""
    in_range = bool(((scores >= 0) & (scores <= 1)).all())
    return in_range and (scores.shape[1] == 1 or bool(((scores.sum(1) - 1).abs() < 0.02).all()))


def _detect_output_index(output: Any, labels: Tensor) -> int:
    """Return the index of the most accurate of several outputs, such as (features, logits); on a tie the narrowest."""

    def rank_output(index: int) -> tuple[float, int]:
        scores = output[index]
        if not isinstance(scores, Tensor) or scores.ndim not in (1, 2) or len(scores) != len(labels):
            return -1.0, 0
        scores = scores.reshape(len(labels), -1).cpu()
        predicted = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5).long()
        return float((predicted == labels).float().mean()), -scores.shape[1]

    return max(range(len(output)), key=rank_output, default=0) if type(output) in (tuple, list) else 0


def get_probe_batch(records: Records, size: int = SMALL_PROBE_SIZE) -> Batch:
    indices = np.linspace(0, len(records) - 1, min(len(records), size)).astype(np.int64)
    return records.batch(repeat_single_index(indices))


def _run_in_both_modes(
    probe: Classifier, model: Classifier, records: Records, originals: Sequence[nn.Module], role: str
) -> None:
    """`probe` is a disposable copy of `model`, since train mode changes running statistics."""
    with use_seed(0):
        inputs = records.batch(np.array([0, len(records) - 1])).inputs
        with forbid_external_tensors(probe.module, (model.module, *originals), role):
            for is_training in (False, True):
                with suppress(Exception):  # reported by `inspect_model`, or by a method that needs train mode
                    probe.module.train(is_training)
                    probe.forward(inputs)


def validate_independent_copy(model: Classifier, records: Records, originals: Sequence[nn.Module], role: str) -> None:
    """Raise InputError if `model`, in eval or train mode, computes with tensors of `originals` or of another model."""
    _run_in_both_modes(model.with_module(copy_module(model.module)), model, records, originals, role)


def _detect_train_format(model: Classifier, records: Records, size: int = SMALL_PROBE_SIZE) -> OutputFormat | None:
    """Return None if `model`, a disposable copy, gives no class scores in train mode."""
    batch = get_probe_batch(records, size)
    with use_seed(0), torch.no_grad(), suppress(Exception):  # an audit does not need train mode
        model.module.train()
        output = model.forward(batch.inputs)
        for index in (model.output_index, *range(len(output) if isinstance(output, tuple | list) else 0)):
            with suppress(TypeError, IndexError, RuntimeError):
                scores = select_scores(output, index).reshape(len(batch.indices), -1)
                if max(2, scores.shape[1]) == model.class_count:
                    if _are_probabilities(scores) and size < LARGE_PROBE_SIZE:
                        return _detect_train_format(model, records, LARGE_PROBE_SIZE)
                    return OutputFormat(_are_probabilities(scores), index)
    return None


def _detect_eval_format(
    model: Classifier, records: Records, role: str, output_index: int | None, size: int = SMALL_PROBE_SIZE
) -> Classifier:
    """Return `model` with its number of classes and its output format. An `output_index` of None is detected."""
    batch = get_probe_batch(records, size)
    row_count, inputs = len(batch.indices), batch.inputs
    try:
        output = model.forward(inputs)
        index = _detect_output_index(output, batch.labels) if output_index is None else output_index
        scores = select_scores(output, index)
    except Exception as error:
        shapes = [f"{leaf.dtype} {list(leaf.shape)}" for leaf in iterate_leaves(inputs) if isinstance(leaf, Tensor)]
        raise InputError(
            f"The {role} fails on a batch of the {records.role} ({', '.join(shapes)}): {error}. "
            "Pass the records in the format that the model was trained on."
        ) from error
    if output_index is None and type(output) in (tuple, list) and size < LARGE_PROBE_SIZE:
        return _detect_eval_format(model, records, role, None, LARGE_PROBE_SIZE)
    if (scores.shape[:1] != (row_count,) and scores.numel() != row_count) or scores.shape[2:].numel() > 1:
        raise InputError(
            f"The {role} returns the shape {list(scores.shape)} for {row_count} records. "
            "A classifier must return one row of class scores for each record."
        )
    scores = scores.reshape(row_count, -1)
    if (is_probability := _are_probabilities(scores)) and size < LARGE_PROBE_SIZE:  # a few logits may be in [0, 1]
        return _detect_eval_format(model, records, role, index, LARGE_PROBE_SIZE)
    return replace(model, class_count=max(2, scores.shape[1]), outputs_probabilities=is_probability, output_index=index)


def _validate_labels(model: Classifier, records: Records, role: str) -> None:
    invalid_indices = np.flatnonzero((records.labels < 0) | (records.labels >= model.class_count))
    if len(invalid_indices):
        raise InputError(
            f"The {records.role} has the label {records.labels[invalid_indices[0]]} at index {invalid_indices[0]}, but "
            f"the {role} scores {model.class_count} classes, numbered from 0. Encode the labels as in training."
        )


@torch.no_grad()
def inspect_model(module: object, records: Records, role: str, template: Classifier | None = None) -> Classifier:
    """Copy a model, run it on a few records, and check that their labels fit its scores."""
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise InputError(f"The {role} is a {type(module).__name__} without weights. Pass a torch.nn.Module.")
    classifier = Classifier(copy_module(module).eval(), 0)
    probe_module = copy_module(classifier.module)
    _run_in_both_modes(classifier.with_module(probe_module), classifier, records, [module], role)
    classifier = _detect_eval_format(classifier, records, role, template.output_index if template else None)
    _validate_labels(classifier, records, role)
    if classifier.is_half_on_cpu:
        classifier = replace(classifier, probe_inputs=get_probe_batch(records, PRECISION_PROBE_SIZE).inputs)
    return replace(classifier, train_format=_detect_train_format(classifier.with_module(probe_module), records))


@torch.no_grad()
def validate_records(model: Classifier, records: Records, role: str) -> None:
    """Raise InputError unless `model`, which was inspected on other records, can score these and has their labels."""
    _validate_labels(_detect_eval_format(model, records, role, model.output_index), records, role)


def _try_forward_and_backward(probe: Classifier, batch: Batch, *, is_training: bool = False) -> Tensor | None:
    """Return the logits of `probe`, a disposable copy, or None if a pass fails."""
    try:
        with enable_eval_gradients(probe):
            probe.module.train(is_training)
            logits = probe.logits(map_tensors(Tensor.clone, batch.inputs))
            if logits.requires_grad:
                logits.sum().backward()
    except (RuntimeError, TypeError):  # NumPy raises the latter for bfloat16
        return None
    return logits.detach()


def supports_channels_last(model: Classifier, records: Records) -> bool:
    """Return whether a convnet runs in channels-last format, which is much faster but can break `.view`."""
    has_convolution = any(isinstance(layer, nn.Conv2d) for layer in model.module.modules())
    if model.device.type not in ("cpu", "cuda") or not has_convolution:
        return False
    try:
        probe = replace(model, channels_last=True).trainable_copy()
    except RuntimeError:  # `Module.to` rejects the format for a 5-dimensional tensor, such as a Conv3d's weight
        return False
    return _try_forward_and_backward(probe, get_probe_batch(records)) is not None


def _is_mixed_precision_candidate(model: Classifier) -> bool:
    """A sigmoid in bfloat16 rounds to 1 at a logit of about 6. cuDNN may run an RNN in float16, which underflows."""
    weights = list(model.module.parameters())
    return (
        sum(map(torch.numel, weights)) >= MIN_MIXED_PRECISION_WEIGHTS
        and all(weight.dtype != torch.float64 for weight in weights)
        and not (model.outputs_probabilities or (model.train_format and model.train_format.is_probability))
        and not any(isinstance(layer, nn.RNNBase) for layer in model.module.modules())
    )


def supports_mixed_precision(model: Classifier, records: Records) -> bool:
    """Return whether bfloat16 autocast is fast on the model's device, runs, and keeps the logits of a probe."""
    if not (Training().uses_bfloat16(model.device) and _is_mixed_precision_candidate(model)):
        return False
    with use_seed(0):
        probe, batch = model.trainable_copy(), get_probe_batch(records)
        autocast_probe = replace(probe, uses_autocast=True)
        expected, actual = _try_forward_and_backward(probe, batch), _try_forward_and_backward(autocast_probe, batch)
        is_trainable = _try_forward_and_backward(autocast_probe, batch, is_training=True) is not None
    if expected is None or actual is None or not is_trainable:
        return False
    centered = expected - expected.mean(1, keepdim=True)
    return bool((actual - expected).norm() <= MAX_MIXED_PRECISION_ERROR * centered.norm())
