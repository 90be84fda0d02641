"""Read and validate a request on a regression or multi-label module."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from untrain.data.dataset import RecordIndices, Records
from untrain.errors import InputError, format_values
from untrain.kinds.base import RetrainingRequest
from untrain.kinds.metrics import METRICS, TargetKind
from untrain.kinds.regression.model import TargetModel, has_binary_labels, inspect_target_model, validate_target_records
from untrain.kinds.regression.records import TargetRecords, load_datasets
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.request import ClassifierRequest, LabelFormat, prepare_classifier_request
from untrain.training.user_fit import sample_evenly

MAX_FIT_RECORDS = 512  # of the retain set, and as many of the forget set
MIN_TRAINING_R2 = -0.25  # a constant prediction has 0, and one of the median a little less
MIN_LABEL_COUNT = 10  # of each value of a label, for its correlation with an output to count
MIN_CORRELATION_GAIN, CORRELATION_ERRORS = 0.3, 4.0  # of another order of the targets; and in standard errors
UNIT_REMEDY = (
    "Check that its weights are loaded, and give the inputs and the targets in the units of training: if training "
    "standardized them or took their logarithm, do so in `train` and `holdout` too."
)


class ModuleRequest(ClassifierRequest):
    """The part of a request that the built-in training and the checks on tensors read."""

    @cached_property
    def removed_classes(self) -> list[int]:
        return []

    @cached_property
    def utility_rows(self) -> tuple[Records, RecordIndices]:
        return super().utility_rows if self.holdout is None else (self.holdout, np.arange(len(self.holdout)))


TARGET_LABELS = LabelFormat(
    TargetRecords,
    ModuleRequest,
    lambda module, records, role, template=None: inspect_target_model(module, records, role),
    validate_target_records,
)


@dataclass(frozen=True, kw_only=True)
class RegressionRequest(RetrainingRequest):
    """`model` is the module of `target_model`."""

    train: TargetRecords
    module_request: ClassifierRequest

    @property
    def target_model(self) -> TargetModel:
        return cast(TargetModel, self.module_request.model)


def _compute_r2(model: TargetModel, train: TargetRecords, indices: RecordIndices) -> float | None:
    compute_r2 = METRICS[TargetKind.REGRESSION][0].compute
    score = compute_r2(train.targets[indices].astype(float), model.predict_targets(train, indices))
    return None if score is None else score[0]


def _is_multi_label(model: TargetModel, train: TargetRecords, retain_indices: RecordIndices) -> bool:
    """Return whether the retained targets are labels, and the outputs are not a least-squares fit of their 0 and 1."""
    if not has_binary_labels(train.targets[retain_indices]):
        return False
    sample = sample_evenly(retain_indices, MAX_FIT_RECORDS)
    value_r2, label_r2 = (_compute_r2(replace(model, is_multi_label=flag), train, sample) for flag in (False, True))
    return model.outputs_probabilities or (value_r2 or 0.0) <= max(label_r2 or 0.0, 0.0)


def _validate_target_order(model: TargetModel, train: TargetRecords, retain_indices: RecordIndices) -> None:
    """Reject targets in another order than the model's outputs, which retraining would then permute."""
    sample = sample_evenly(retain_indices, MAX_FIT_RECORDS)
    targets, predictions = train.targets[sample].astype(float), model.predict_targets(train, sample)
    counts = np.minimum((targets > targets.min(0)).sum(0), (targets < targets.max(0)).sum(0))
    columns = np.flatnonzero((counts >= MIN_LABEL_COUNT) & (np.ptp(predictions, axis=0) > 0))
    if len(columns) < 2:
        return
    correlations = np.corrcoef(predictions[:, columns].T, targets[:, columns].T)[: len(columns), len(columns) :]
    outputs, matches = linear_sum_assignment(correlations, maximize=True)
    outputs, matches = outputs[outputs != matches], matches[outputs != matches]
    gains = correlations[outputs, matches] - correlations[outputs, outputs]
    if len(gains) and gains.mean() > max(MIN_CORRELATION_GAIN, CORRELATION_ERRORS / np.sqrt(len(sample))):
        raise InputError(
            f"The model's outputs at the indices {format_values(columns[outputs].tolist())} predict the targets at "
            f"{format_values(columns[matches].tolist())}, so retraining would change their order. Give the targets "
            "in the order of training."
        )


def _validate_units(model: TargetModel, request: ClassifierRequest, train: TargetRecords) -> ClassifierRequest:
    """Reject targets in another unit than the model's, on which retraining would change what its outputs mean."""
    groups = request.retain_indices, request.forget_indices
    samples = [sample_evenly(indices, MAX_FIT_RECORDS) for indices in groups]
    # Outliers in the forget set can distort the model, which then fits only the two sets together.
    scores = (_compute_r2(model, train, indices) for indices in (samples[0], np.concatenate(samples)))
    r2 = max((score for score in scores if score is not None), default=1.0)
    if r2 > 0:
        return request
    finding = f"The original model predicts the training data no better than a constant (R² = {r2:.3g}). {UNIT_REMEDY}"
    if r2 < MIN_TRAINING_R2 and request.fit is None:
        raise InputError(finding)
    return replace(request, split=request.split.with_notes(finding))


def _prepare_plain_request(inputs: RequestInputs) -> ClassifierRequest:
    train, holdout, schema = load_datasets(inputs.train, inputs.holdout, inputs.settings.schema)
    loaded = replace(inputs, train=train, holdout=holdout, settings=replace(inputs.settings, schema=schema))
    return prepare_classifier_request(loaded, label_format=TARGET_LABELS)


def prepare_regression_request(inputs: RequestInputs) -> RegressionRequest:
    if inputs.tokenizer is None:
        request = _prepare_plain_request(inputs)
    else:
        from untrain.kinds.regression.hugging_face import TargetDataReader  # imports transformers
        from untrain.tasks.classifier.hugging_face import prepare_pretrained_request

        request = prepare_pretrained_request(inputs, TargetDataReader, TARGET_LABELS)
    model, train = cast(TargetModel, request.model), cast(TargetRecords, request.train)
    model = replace(model, is_multi_label=_is_multi_label(model, train, request.retain_indices))
    request, holdout = replace(request, model=model, original_model=model), cast(TargetRecords | None, request.holdout)
    _validate_target_order(model, train, request.retain_indices)
    if not model.is_multi_label:
        request = _validate_units(model, request, train)
    elif holdout is not None and not has_binary_labels(holdout.targets):
        raise InputError("The holdout has targets other than 0 and 1, and the retain set has none. Encode both alike.")
    return RegressionRequest(
        split=request.split,
        model=model.module,
        train=train,
        holdout=holdout,
        target_kind=TargetKind.MULTI_LABEL if model.is_multi_label else TargetKind.REGRESSION,
        fit=request.fit,
        base_state=request.initializer.base,
        base_name=request.base_name,
        module_request=request,
    )
