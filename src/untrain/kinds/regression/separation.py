"""Whether the features of a `base` explain the targets of retained records better than those of the holdout set."""

from typing import cast

import numpy as np
import torch

from untrain.attacks.dataset_inference import RIDGE, compute_separation_score
from untrain.auditing.classifier.base_checks import FEATURE_WEIGHT_BUDGET
from untrain.kinds.regression.records import TargetRecords
from untrain.kinds.regression.request import RegressionRequest
from untrain.models.classifier import copy_module, extract_features
from untrain.models.reinitialization import find_gain_parameters, reinitialize_module
from untrain.models.weights import StateDict
from untrain.training.user_fit import sample_evenly

MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 128, 1024  # of each of the two sets


def measure_feature_separation(request: RegressionRequest, base: StateDict) -> float:
    """Return a z-score for `base` under new layers. That of an empty `base` measures the shift between the two sets.

    A ridge regression on the last layer's inputs predicts the targets. Its leave-one-out errors on retained records
    have the distribution of its errors on the holdout set, unless the features were trained on the former.
    """
    train, holdout = request.train, cast(TargetRecords, request.holdout)
    module = copy_module(request.model)
    reinitialize_module(module, base, (), find_gain_parameters(module))
    model, weight_count = request.target_model.with_module(module), sum(map(torch.numel, module.parameters()))
    size = int(np.clip(FEATURE_WEIGHT_BUDGET / weight_count, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
    indices = sample_evenly(request.split.retain_indices, size)
    holdout_indices = sample_evenly(np.arange(len(holdout)), size)
    retained, unseen = extract_features(model, train, indices), extract_features(model, holdout, holdout_indices)
    if retained is None or unseen is None or retained.shape[1] != unseen.shape[1]:
        return 0.0
    mean = retained.mean(0)
    scale = (retained - mean).square().sum(1).mean().sqrt().clamp_min(torch.finfo(mean.dtype).tiny)
    retained, unseen = (((rows - mean) / scale).double() for rows in (retained, unseen))
    targets = torch.from_numpy(train.targets[indices]).double()
    target_mean = targets.mean(0)
    inverse = torch.linalg.inv(retained @ retained.T + 1 + RIDGE * torch.eye(len(retained)))  # the 1 is an intercept
    coefficients = inverse @ (targets - target_mean)  # [records, outputs]
    predictions = (unseen @ retained.T + 1) @ coefficients + target_mean
    residuals = coefficients / inverse.diag()[:, None], torch.from_numpy(holdout.targets[holdout_indices]) - predictions
    retained_scores, holdout_scores = (-values.square().sum(1).numpy() for values in residuals)
    return compute_separation_score(retained_scores, holdout_scores)
