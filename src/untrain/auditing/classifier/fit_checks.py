"""Whether a model from the user's `fit` was trained without the forget set (docs/audit.md)."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gammainc
from torch import Tensor

from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.decision import CLEAN_FIT_REMEDY, CheckOutcomes, ExactTraining, create_veto
from untrain.data.dataset import RecordIndices
from untrain.errors import format_count
from untrain.models.classifier import compute_margins
from untrain.models.tensor_sources import find_unexplained_tensors
from untrain.models.weights import get_tensor_state
from untrain.results.audit import CheckKind
from untrain.stats.outliers import MIN_REMAINING_FRACTION
from untrain.training.sisa import Ensemble
from untrain.training.user_fit import FINDINGS, Evidence, FitRunner, read_features, sample_evenly

NEIGHBOR_COUNT, MAX_FEATURES = 5, 1024
MAX_QUERIES, MAX_NEIGHBORS = 1000, 3000
MIN_REPRODUCED_COUNT = 3
MEMORIZATION_LEVEL = 0.001
BASE_REMEDY = f"{CLEAN_FIT_REMEDY} If it starts from a pretrained model, pass that model as `base`."


def _find_contradicted_rows(context: ClassifierAuditContext) -> tuple[NDArray[np.bool_], float] | None:
    """Return a mask of the forget rows whose label no retained neighbor has, and their expected number.

    The expectation is a leave-one-out estimate from the retained rows of each class.
    """
    request, labels = context.request, context.request.train.labels
    indices = request.forget_indices[context.membership_rows]
    if len(indices) < MIN_REPRODUCED_COUNT or len(request.retain_indices) <= NEIGHBOR_COUNT:
        return None
    neighbors = read_features(request.train, sample_evenly(request.retain_indices, MAX_NEIGHBORS), MAX_FEATURES)
    queries = read_features(request.train, sample_evenly(indices, MAX_QUERIES), MAX_FEATURES)
    if neighbors is None or queries is None:
        return None

    def is_contradicted(features: Tensor, rows: RecordIndices, skipped_count: int) -> NDArray[np.bool_]:
        nearest = torch.cdist(features, neighbors[0]).topk(NEIGHBOR_COUNT + skipped_count, largest=False).indices
        return np.asarray((labels[neighbors[1]][nearest[:, skipped_count:].numpy()] != labels[rows, None]).all(1))

    class_count, retained_labels = request.model.class_count, labels[neighbors[1]]
    counts = np.bincount(retained_labels, is_contradicted(*neighbors, 1), class_count)
    rates = (counts + 1) / (np.bincount(retained_labels, minlength=class_count) + 1)
    mask = np.isin(request.forget_indices, queries[1][is_contradicted(*queries, 0)])
    return mask, float(rates[labels[queries[1]]].sum())


def _count_memorized_labels(context: ClassifierAuditContext, fitted: ClassifierScorer) -> int:
    """Return how many labels a model reproduces that the retain set does not explain, or 0 if chance does."""
    if (contradictions := _find_contradicted_rows(context)) is None:
        return 0
    contradicted, expected_count = contradictions
    labels = context.forget_labels[contradicted]

    def count_correct(model: ClassifierScorer) -> int:
        return int((model.forget_logits.argmax(1).numpy()[contradicted] == labels).sum())

    if len(labels) < MIN_REPRODUCED_COUNT or gammainc(len(labels), expected_count) > MEMORIZATION_LEVEL:
        return 0
    count = max(map(count_correct, [fitted, *(context.weight_copy_models.values() if context.is_exact else ())]))
    if count < max(MIN_REPRODUCED_COUNT, len(labels) / 2) or gammainc(count, expected_count) > MEMORIZATION_LEVEL:
        return 0
    # A network can generalize where distances between inputs do not, so a model without the records must fail there.
    if context.allows_proxy_model:
        return count if context.proxy_model is not None and count_correct(context.proxy_model) < count / 3 else 0
    return count if _is_as_confident_as_original(context, fitted, contradicted) else 0


def _is_as_confident_as_original(
    context: ClassifierAuditContext, fitted: ClassifierScorer, rows: NDArray[np.bool_]
) -> bool:
    """Return whether `fitted` has at least half of the original model's median margin on the forget set's `rows`."""
    labels = torch.from_numpy(context.forget_labels)
    margin, original_margin = (
        np.median(compute_margins(model.forget_logits, labels).numpy()[rows])
        for model in (fitted, context.original or fitted)
    )
    return bool(margin >= MIN_REMAINING_FRACTION * original_margin)


def _is_build_trained(context: ClassifierAuditContext) -> bool:
    """Return whether an ensemble's `build` loads weights that `base` lacks, and that already solve the task."""
    request, ensemble = context.request, context.unlearned.module
    if not isinstance(ensemble, Ensemble):
        return False
    trainer = ensemble.shard_trainer
    initial_model = Ensemble(trainer, [trainer.load_member(0, None)])
    skill = ClassifierScorer(request.model.with_module(initial_model), request).balanced_skill
    if skill <= max(0.0, context.unlearned.balanced_skill / 2):
        return False
    state = get_tensor_state(initial_model)
    tensors = {name: state[name] for name in find_unexplained_tensors(initial_model, state, request.initializer.base)}
    builder = FitRunner(lambda _, seed: trainer.load_member(0, None), request.model, request.train, (), None)
    return bool(builder.find_external_tensors(tensors, request.retain_indices[:1], 0))


def find_data_independence(context: ClassifierAuditContext) -> str | None:
    """Return a finding if `fit` fails a rerun on part of the data. It runs only if no training row was observed."""
    request, retrained, seed = context.request, context.fitted_model, context.fit_seed
    if request.fit is None or retrained is None or seed is None or Evidence.UNOBSERVED not in context.fit_evidence:
        return None
    return request.fit.find_data_independence(retrained.model, request.retain_indices, seed)


def _create_fit_veto(finding: str, remedy: str = CLEAN_FIT_REMEDY) -> CheckOutcomes:
    return CheckOutcomes([create_veto(CheckKind.FIT, finding, remedy)], is_reference_contaminated=True)


def check_fit_evidence(context: ClassifierAuditContext) -> CheckOutcomes:
    """Return a veto if a run of `fit` was observed to use the forget set or the original model."""
    if not (findings := [finding for evidence, finding in FINDINGS.items() if evidence in context.fit_evidence]):
        return CheckOutcomes()
    remedy = CLEAN_FIT_REMEDY if Evidence.EXCLUDED_ROWS in context.fit_evidence else BASE_REMEDY
    return _create_fit_veto(" ".join(findings), remedy)


def check_data_dependence(context: ClassifierAuditContext) -> CheckOutcomes:
    finding = find_data_independence(context) if context.is_exact else None
    return _create_fit_veto(finding) if finding else CheckOutcomes()


def check_fit(context: ClassifierAuditContext) -> CheckOutcomes:
    """Return a veto if `fit`, or an ensemble's `build` or `update`, appears to have used the forget set."""
    if context.exact_training is ExactTraining.BUILT_IN:  # `fit` may have run, but none of its work is in this model
        return CheckOutcomes()
    if (outcomes := check_fit_evidence(context)).decisive:
        return outcomes
    if context.fitted_model is None:
        return CheckOutcomes()
    if _is_build_trained(context):
        return _create_fit_veto(
            "`build` loads weights that already predict the labels, so they may have been trained on the forget set.",
            "Train the shards again from untrained weights. If these were trained on other data, pass them as `base`.",
        )
    if count := _count_memorized_labels(context, context.fitted_model):
        return _create_fit_veto(
            f"The retrained model reproduces the labels of {format_count(count, 'record')} of the forget set, which "
            "their retained neighbors contradict. So it was trained on them."
        )
    return check_data_dependence(context)
