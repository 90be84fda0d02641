"""A module with a vector of outputs, behind the interface that the built-in training and `fit` use."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.data.schema import ModelInputs
from untrain.errors import InputError
from untrain.kinds.regression.records import TargetRecords
from untrain.models.classifier import Classifier, OutputFormat, copy_module, select_scores
from untrain.models.classifier_inspection import LARGE_PROBE_SIZE, get_probe_batch, validate_independent_copy
from untrain.utils.seeding import use_seed

MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class OutputScaling:
    """The affine map from standardized targets to their own unit, and the linear layer that will absorb it."""

    layer_name: str
    scale: Tensor
    shift: Tensor


@dataclass(frozen=True)
class TargetModel(Classifier):
    """`logits` returns predicted values, or one logit for each label.

    Attributes:
        is_multi_label: Set by the request or by a recipe. Only then are outputs within [0, 1] read as probabilities.
        has_other_outputs: Whether the module returns further tensors, such as a variance, which have no target.
        scaling: If set, training runs on standardized targets, and `cast_like` converts the weights back.
    """

    output_count: int = 1
    is_multi_label: bool = False
    has_other_outputs: bool = False
    scaling: OutputScaling | None = None

    def logits(self, inputs: ModelInputs) -> Tensor:
        """Return [records, outputs]. As for a binary classifier, a single output follows a column of zeros."""
        scores = self.compute_scores(inputs).reshape(-1, self.output_count)
        if self.is_multi_label and self._get_output_format().is_probability:
            return scores.logit(MIN_PROBABILITY)
        return nn.functional.pad(scores, (self.class_count - self.output_count, 0))

    def select_outputs(self, logits: Tensor) -> Tensor:
        return logits[:, -self.output_count :]

    def predict_targets(self, records: TargetRecords, indices: RecordIndices) -> NDArray[np.float64]:
        """Return values, or the probability of each label: [records, outputs]."""
        outputs = self.select_outputs(self.predict_logits(records, indices)).double()
        return (outputs.sigmoid() if self.is_multi_label else outputs).numpy()

    @torch.no_grad()
    def cast_like(self, original: Classifier) -> Classifier:
        if self.scaling is None:
            return super().cast_like(original)
        module = copy_module(self.module)
        output_weight = self.module.get_submodule(self.scaling.layer_name).get_parameter("weight")
        scale, shift = self.scaling.scale.to(output_weight), self.scaling.shift.to(output_weight)
        for layer in module.modules():  # a copy of the layer, as in an exponential moving average, must stay one
            if isinstance(layer, nn.Linear) and torch.equal(layer.weight, output_weight):
                layer.weight.mul_(scale[:, None])
                layer.bias.mul_(scale).add_(shift)
        return replace(self, module=module, scaling=None).cast_like(original)


def has_binary_labels(targets: NDArray[Any]) -> bool:
    return targets.shape[1] > 1 and bool(np.isin(targets, (0, 1)).all())


def find_output_index(output: Any, row_count: int, output_count: int) -> int | None:
    """Return the index of the first tensor of a module's `output` that has `output_count` values for each row."""
    for index in range(len(output) if isinstance(output, tuple | list) else 1):
        with suppress(TypeError):
            scores = select_scores(output, index)
            if scores.shape[:1] == (row_count,) and scores.numel() == row_count * output_count:
                return index
    return None


def _detect_format(model: TargetModel, records: TargetRecords, role: str) -> tuple[OutputFormat, Any]:
    """Run `model` in its present mode, and return the format with the output."""
    records.validate_targets()
    batch, output_count = get_probe_batch(records, LARGE_PROBE_SIZE), records.targets.shape[1]
    try:
        with use_seed(0), torch.no_grad():
            output = model.forward(batch.inputs)
    except Exception as error:
        raise InputError(
            f"The {role} fails on a batch of the {records.role}: {error}. Pass the records in the format that the "
            "model was trained on."
        ) from error
    index = find_output_index(output, len(batch.indices), model.output_count)
    if index is None or output_count != model.output_count:
        raise InputError(
            f"The {records.role} has {output_count} targets for each record, and the {role} returns no tensor with as "
            "many outputs. Give the targets as in training."
        )
    scores = select_scores(output, index)
    return OutputFormat(bool(((scores >= 0) & (scores <= 1)).all()), index), output


def inspect_target_model(module: nn.Module, records: TargetRecords, role: str) -> TargetModel:
    """Copy `module`, and detect the format of its outputs in both modes."""
    output_count = records.targets.shape[1]
    model = TargetModel(copy_module(module).eval(), max(2, output_count), output_count=output_count)
    validate_independent_copy(model, records, [module], role)
    eval_format, output = _detect_format(model, records, role)
    train_format = None
    with suppress(InputError):  # `fit` may call the module differently in train mode
        train_format, _ = _detect_format(replace(model, module=copy_module(model.module).train()), records, role)
    return replace(
        model,
        outputs_probabilities=eval_format.is_probability,
        output_index=eval_format.index,
        train_format=train_format,
        has_other_outputs=isinstance(output, tuple | list) and len(output) > 1,
    )


def validate_target_records(model: TargetModel, records: TargetRecords, role: str) -> None:
    _detect_format(model, records, role)
