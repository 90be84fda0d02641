"""The source of each tensor of a retrained module, and the vetoes on its `base` and `fit` (docs/audit.md)."""

from typing import cast

import numpy as np
from torch import nn

from untrain.attacks.dataset_inference import compute_gain_score, compute_separation_score
from untrain.auditing.base_checks import (
    GAIN_SCORE,
    NO_GAIN_FINDING,
    SEPARATION_FINDING,
    SEPARATION_SCORE,
    create_base_veto,
    find_weight_evidence,
)
from untrain.auditing.classifier.base_checks import create_base_model, exceeds_input_shift
from untrain.auditing.classifier.base_tensors import (
    find_data_statistics,
    find_unchanged_backbone,
)
from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.fit_checks import check_data_dependence, check_fit_evidence
from untrain.auditing.classifier.tensor_checks import check_stored_records, find_unsaved_tensors
from untrain.data.dataset import RecordIndices
from untrain.kinds.base import Inspection
from untrain.kinds.metrics import compute_squared_errors
from untrain.kinds.regression.model import TargetModel
from untrain.kinds.regression.records import TargetRecords
from untrain.kinds.regression.request import RegressionRequest
from untrain.kinds.regression.separation import measure_feature_separation
from untrain.models.weights import get_tensor_state
from untrain.results.exactness import TensorSource
from untrain.stats.intervals import Floats
from untrain.training.retraining.base import Retraining
from untrain.training.user_fit import sample_evenly

MAX_SAMPLE_SIZE = 2048
MIN_EXPLAINED_VARIANCE = 0.05  # below it, `base` does not predict the targets
MIN_LOSS_RATIO = 1.1  # of `base` to the original model; two runs on the same records differ by less


def _find_separation(request: RegressionRequest, score: float) -> str | None:
    """Return a finding if the z-score `score` is significant, and a distribution shift does not explain it."""
    if score <= SEPARATION_SCORE:
        return None
    return SEPARATION_FINDING if exceeds_input_shift(score, measure_feature_separation(request, {})) else None


def _find_learned_features(request: RegressionRequest) -> str | None:
    if request.holdout is None:
        return None
    return _find_separation(request, measure_feature_separation(request, request.base_state))


def _find_learned_records(request: RegressionRequest, base: TargetModel, *, expects_gain: bool) -> str | None:
    """Return a finding if a `base` with every weight of the model fits the retained records as if trained on them."""

    def compute_losses(model: TargetModel, records: TargetRecords, indices: RecordIndices) -> Floats:
        predictions = model.predict_targets(records, indices)
        return compute_squared_errors(request.target_kind, records.targets[indices], predictions)

    train, indices = request.train, sample_evenly(request.split.retain_indices, MAX_SAMPLE_SIZE)
    losses, original_losses = (compute_losses(model, train, indices) for model in (base, request.target_model))
    if losses.mean() > (1 - MIN_EXPLAINED_VARIANCE) * train.targets[indices].var(0).sum():
        return None
    has_gain = compute_gain_score(losses, original_losses) > GAIN_SCORE
    if expects_gain and not (has_gain and losses.sum() > MIN_LOSS_RATIO * original_losses.sum()):
        return NO_GAIN_FINDING
    if request.holdout is None:
        return None
    holdout = cast(TargetRecords, request.holdout)
    holdout_losses = compute_losses(base, holdout, sample_evenly(np.arange(len(holdout)), MAX_SAMPLE_SIZE))
    return _find_separation(request, compute_separation_score(-losses, -holdout_losses))


def _find_base_contamination(request: RegressionRequest, context: ClassifierAuditContext) -> str | None:
    module_request, original, state = request.module_request, request.target_model, request.base_state
    base = cast(TargetModel, create_base_model(context, original))
    scorer, original_state = ClassifierScorer(base, module_request), get_tensor_state(original.module)
    finding = (
        find_weight_evidence(context, scorer, request.base_name, state, original_state)
        or find_unchanged_backbone(context)
        or find_data_statistics(module_request)
        or find_data_statistics(module_request, lambda batch: request.train.decode_labels(batch.labels), "targets")
    )
    if finding or dict(original.module.named_parameters()).keys() - state.keys():
        return finding or _find_learned_features(request)
    return _find_learned_records(request, base, expects_gain=not context.is_original_from_base)


def inspect_module(request: RegressionRequest, module: nn.Module, retraining: Retraining) -> Inspection:
    original = request.target_model
    context = ClassifierAuditContext(
        request.module_request, original.with_module(module), original, is_retrained=True, retraining=retraining
    )
    fit_vetoes = check_fit_evidence(context)
    vetoes = check_stored_records(context)[0] + (fit_vetoes if fit_vetoes.decisive else check_data_dependence(context))
    if request.base_state:
        vetoes += create_base_veto(_find_base_contamination(request, context))
    return Inspection(
        context.tensor_sources | dict.fromkeys(find_unsaved_tensors(context), TensorSource.CARRIED_OVER), vetoes
    )
