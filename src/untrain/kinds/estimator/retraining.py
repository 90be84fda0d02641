"""Retrain an estimator, and establish where each component of the new model comes from."""

import copy
from typing import Any

import numpy as np

from untrain.auditing.decision import CLEAN_FIT_REMEDY, CheckOutcomes, create_veto
from untrain.errors import InputError, format_values
from untrain.kinds.base import Inspection
from untrain.kinds.estimator.carried_state import CarriedStateFinder
from untrain.kinds.estimator.fit_probe import find_unfitted_components, has_outside_knowledge, train_probe_model
from untrain.kinds.estimator.lost_training import find_lost_training
from untrain.kinds.estimator.request import EstimatorRequest, validate_predictions
from untrain.kinds.estimator.state import compute_state_digest, list_components
from untrain.kinds.estimator.training import clone_estimator, fit_clone, run_fit
from untrain.methods.base import Outcome
from untrain.results.audit import CheckKind
from untrain.results.exactness import TensorSource
from untrain.results.unlearning import ResidualArtifact
from untrain.training.retraining.base import Retraining

CARRIED_STATE_REMEDY = (
    "Let the pipeline learn {names} from its training rows: unfreeze the step, or reset the parameter to its default "
    "with set_params. Or pass `fit`, a function that computes it from the table that it receives."
)
WARM_START_NOTE = "The model has warm_start=True. Its clone started cold, and was fitted once."
STORED_ROWS_NOTE = "The new model stores retained rows, so protect its file as you do the training data."
ROW_ATTRIBUTES = {"_fit_X", "support_vectors_", "X_train_", "X_fit_", "X_"}


def _run_user_fit(request: EstimatorRequest) -> Any:
    """The probe runs first, so that any side effect of `fit` ends with the real model."""
    try:
        request.probe_models.append(train_probe_model(request))
        model = run_fit(request.fit, request.train.get_rows(request.split.retain_indices), request.split.settings.seed)
    finally:
        is_modified = compute_state_digest(request.caller_model) != request.split.model_digest
        if is_modified:
            request.caller_model.__dict__ = vars(copy.deepcopy(request.model))
    if is_modified:
        raise InputError(
            "`fit` trains the original model in place, so its result may keep what that had learned. The model was "
            "restored. Construct a new estimator in `fit`, or start from sklearn.base.clone(model)."
        )
    validate_predictions(request, model, "The result of `fit`")
    return model


def _fit_clone(request: EstimatorRequest) -> Any:
    try:
        return fit_clone(request.model, request.train, request.split.retain_indices, request.split.settings.seed)
    except InputError as error:
        if not (names := format_values(_find_carried_names(request, None))):
            raise
        raise InputError(
            f"A clone of the model fails on the retain set ({error.__cause__!r}), and keeps {names} from before the "
            f"request. {CARRIED_STATE_REMEDY.format(names=names)}"
        ) from error


def retrain_estimator(request: EstimatorRequest) -> Outcome[Any]:
    model, notes = _fit_clone(request) if request.fit is None else _run_user_fit(request), []
    parameters = model.get_params()
    if request.fit is None and any(name.endswith("warm_start") and value is True for name, value in parameters.items()):
        notes.append(WARM_START_NOTE)
    if any(vars(component).keys() & ROW_ATTRIBUTES for component in list_components(model).values()):
        notes.append(STORED_ROWS_NOTE)
    holders = tuple(
        ResidualArtifact("The pipeline's cache of fitted transformers", str(getattr(value, "location", value)))
        for name, value in parameters.items()
        if name.rpartition("__")[2] == "memory" and value is not None
    )
    retraining = Retraining("estimator" if request.fit is None else "fit", request.train.layout.to_settings())
    return Outcome(model, notes=tuple(notes), holders=holders, retraining=retraining)


def _find_carried_names(request: EstimatorRequest, model: Any) -> list[str]:
    train, split = request.train, request.split
    removed = train.frame.iloc[np.union1d(split.forget_indices, split.previous_forget_indices)]
    retained, has_erased_rows = train.frame.iloc[split.retain_indices], split.erased_subject_count > 0
    finder = CarriedStateFinder(retained, removed, has_fit=request.fit is not None, has_erased_rows=has_erased_rows)
    if request.fit is None:
        return list(finder.find_state(clone_estimator(request.model)))
    probe, probe_indices = request.probe_models[-1]
    state, probe_state = (finder.find_state(clone_estimator(estimator)) for estimator in (model, probe))
    # A value that changes with the argument of `fit` was computed from it.
    names = [name for name in state if compute_state_digest(state[name]) == compute_state_digest(probe_state.get(name))]
    return list(dict.fromkeys([*names, *find_unfitted_components(request, model, probe, probe_indices)]))


def inspect_estimator(request: EstimatorRequest, model: Any) -> Inspection:
    carried_names, vetoes = _find_carried_names(request, model), CheckOutcomes()
    sources = dict.fromkeys(list_components(model), TensorSource.RETAIN_SET)
    sources |= dict.fromkeys(carried_names, TensorSource.CARRIED_OVER)
    if carried_names:
        names = format_values(carried_names)
        finding = (
            f"The new model keeps {names} from before the request. It is prefitted, frozen or computed from data, so "
            "it may hold the forget set."
        )
        veto = create_veto(CheckKind.CARRIED_TENSORS, finding, CARRIED_STATE_REMEDY.format(names=names))
        vetoes = CheckOutcomes([veto], residual_artifacts=[ResidualArtifact(f"The new model, in {names}", None)])
    if request.fit is None:
        return Inspection(sources, vetoes, find_lost_training(request, model))
    if has_outside_knowledge(request, model, request.probe_models[-1][0]):
        finding = "`fit` predicts the true labels even when it is given wrong ones, so it reads other data or a model."
        vetoes += CheckOutcomes([create_veto(CheckKind.FIT, finding, CLEAN_FIT_REMEDY)], is_reference_contaminated=True)
    return Inspection(sources, vetoes)
