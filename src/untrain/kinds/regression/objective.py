"""The loss of the built-in training, and the standardization of its targets. Both read the retain set alone."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.kinds.regression.model import OutputScaling, TargetModel
from untrain.kinds.regression.records import TargetRecords
from untrain.models.classifier import copy_module, repeat_single_index
from untrain.models.reinitialization import is_pretrained
from untrain.models.weights import StateDict
from untrain.training.retraining.classifier import RetrainingInputs, sort_by_content
from untrain.utils.seeding import use_seed

Loss = Callable[[Tensor, Tensor], Tensor]  # of outputs and targets, both [batch, outputs]

PROBE_ROW_COUNT, PROBE_MAGNITUDE = 8, 100.0


@torch.no_grad()
def _find_linear_output(model: TargetModel, records: TargetRecords, indices: RecordIndices) -> str | None:
    """Return the name of the linear layer whose output the module returns unchanged, whatever its values are."""
    probe = model.with_module(copy_module(model.module).eval())
    inputs = records.batch(repeat_single_index(indices[:PROBE_ROW_COUNT])).inputs
    layers: list[tuple[str, nn.Module]] = list(probe.module.named_modules())
    for name, layer in reversed(layers):
        if type(layer) is not nn.Linear or layer.out_features != model.output_count or layer.bias is None:
            continue
        if not isinstance(layer.weight, nn.Parameter):  # a hook computes it, as for weight normalization or pruning
            continue
        injected: list[Tensor] = []

        def inject_output(_: nn.Module, __: Any, output: Tensor, injected: list[Tensor] = injected) -> Tensor:
            values = torch.linspace(-PROBE_MAGNITUDE, PROBE_MAGNITUDE, output.numel())
            injected.append(values.reshape(output.shape).to(output))
            return injected[-1].clone()

        with use_seed(0), layer.register_forward_hook(inject_output):
            scores = probe.compute_scores(inputs)
        if len(injected) == 1 and torch.equal(scores.flatten(), injected[0].float().flatten()):
            return name
    return None


def _adapt_user_loss(loss: Any, model: TargetModel, targets: Tensor) -> Loss:
    """Return the user's `loss`, after a trial on `targets`. It gets probabilities if the module returns those."""
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss).to(model.device, torch.float32)
    takes_probabilities = model.is_multi_label and model.train_format is not None and model.train_format.is_probability

    def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        value: Tensor = loss(outputs.sigmoid() if takes_probabilities else outputs, targets)
        return value.mean()

    targets = targets.to(model.device)
    try:
        with torch.enable_grad():
            outputs = torch.ones_like(targets, requires_grad=True)
            compute_loss(outputs, targets).backward()
    except Exception as error:
        raise InputError(
            f"loss={loss!r} fails on outputs and targets of shape {list(targets.shape)}: {error}. Give a "
            "differentiable function of (outputs, targets), such as nn.L1Loss()."
        ) from error
    return compute_loss


def _compute_standardized_error(deviations: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    return ((outputs - targets) / deviations.to(outputs)).square().mean()


def create_training_inputs(
    model: TargetModel, base: StateDict, records: TargetRecords, indices: RecordIndices, seed: int, loss: Any
) -> RetrainingInputs:
    """Return the inputs of a recipe on the records at `indices`. `loss` is the user's, or None.

    The default is the mean squared error in standard deviations of each target, or the binary cross-entropy. A new
    linear output layer learns standardized targets, so that their unit does not affect the training.
    """
    ordered = sort_by_content(records, indices)
    targets = torch.from_numpy(records.targets[ordered])
    deviations, means = torch.std_mean(targets.double(), 0, correction=0)
    deviations = torch.where(deviations > 0, deviations, 1.0)
    compute_loss: Loss = partial(_compute_standardized_error, deviations)
    if loss is not None:
        compute_loss = _adapt_user_loss(loss, model, targets[:PROBE_ROW_COUNT])
    elif model.is_multi_label:
        compute_loss = nn.functional.binary_cross_entropy_with_logits
    name = None if model.is_multi_label else _find_linear_output(model, records, ordered)
    is_new = name is not None and not (f"{name}.weight".lstrip(".") in base and is_pretrained(model.module, base))
    scaling = OutputScaling(name, deviations, means) if name is not None and is_new else None

    def compute_batch_loss(logits: Tensor, labels: Tensor) -> Tensor:
        outputs = model.select_outputs(logits)
        if scaling is not None:
            outputs = outputs * scaling.scale.to(outputs) + scaling.shift.to(outputs)
        return compute_loss(outputs, records.decode_labels(labels).to(outputs))

    return RetrainingInputs(replace(model, scaling=scaling), base, records, indices, seed, compute_batch_loss)
