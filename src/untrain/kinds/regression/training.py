"""Select a recipe of the built-in training, by comparing each round's model with the original on the holdout set."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.errors import DivergedError, InputError
from untrain.kinds.audit import select_evaluation_rows
from untrain.kinds.metrics import METRICS
from untrain.kinds.regression.model import TargetModel
from untrain.kinds.regression.objective import create_training_inputs
from untrain.kinds.regression.records import TargetRecords
from untrain.kinds.regression.request import RegressionRequest
from untrain.methods.base import Outcome
from untrain.methods.retraining import Candidate
from untrain.models.classifier import Classifier
from untrain.models.cloning import uses_opacus
from untrain.stats.intervals import Floats
from untrain.training.retraining.base import Retraining
from untrain.training.retraining.classifier import RetrainingInputs, RetrainingRun, run_recipe
from untrain.training.retraining.structure import RetrainingStructure, Settings

TRAINER = "regression"
LOSS_SETTING, MULTI_LABEL_SETTING = "has_custom_loss", "is_multi_label"
TARGET_DROP = 0.005  # of R² or F1
MAX_ERROR_RATIO = 1.05  # to the original's error, which near R² = 1 can double within TARGET_DROP
SIGNIFICANT_SHORTFALL = 2.0  # below it, one round without a gain ends the training
FIT_REMEDY = "Pass your own training as `fit`."
NO_BASE_NOTE = (
    "The model was retrained from a new initialization. If it was pretrained, or trained on more than `train`, that is "
    "lost, and only a `holdout` would show it. In that case pass `base` (--base) or `fit`."
)


@dataclass(frozen=True)
class _UtilityComparison:
    request: RegressionRequest
    records: TargetRecords
    indices: RecordIndices

    @cached_property
    def _original_predictions(self) -> Floats:
        return self.request.target_model.predict_targets(self.records, self.indices)

    def measure_shortfall(self, model: Classifier) -> float:
        """Return the largest loss in any metric, as a multiple of its tolerance. At most 1 needs no more training."""
        predictions = cast(TargetModel, model).predict_targets(self.records, self.indices)
        targets, shortfalls = self.records.targets[self.indices].astype(float), [-math.inf]
        for metric in METRICS[self.request.target_kind]:
            if (comparison := metric.compare(targets, self._original_predictions, predictions)) is None:
                continue
            before, change = comparison.before.value or 0.0, comparison.change.value or 0.0
            standard_error = ((comparison.change.high or change) - change) / 2
            tolerance = TARGET_DROP if metric.is_score else (MAX_ERROR_RATIO - 1) * before
            shortfalls.append((-change if metric.is_score else change) / max(tolerance, standard_error, 1e-12))
        return max(shortfalls)


def _iterate_rounds(inputs: RetrainingInputs, recipe: Settings) -> Iterator[Candidate]:
    run = RetrainingRun.from_settings(inputs, recipe)
    for _ in run.rounds:
        run.train_next_round()
        model = run.export_model()
        assert model is not None
        yield Candidate.from_run(run, model, 0.0)


def _search_recipes(request: RegressionRequest, inputs: RetrainingInputs, recipes: list[Settings]) -> Candidate:
    """Return the first candidate that restores the original's utility, or else the one that loses least."""
    records, indices = select_evaluation_rows(request)
    comparison = _UtilityComparison(request, cast(TargetRecords, records), indices)
    best: tuple[float, Candidate] | None = None
    error: Exception = InputError("No weight of the model can be trained. Call requires_grad_() on the trained ones.")
    for recipe in recipes:
        if best is not None and best[0] <= SIGNIFICANT_SHORTFALL:
            break
        shortfalls: list[float] = []
        try:
            for candidate in _iterate_rounds(inputs, recipe):
                if (shortfall := comparison.measure_shortfall(candidate.model)) <= 1:
                    return candidate
                if best is None or shortfall < best[0]:
                    best = shortfall, candidate
                shortfalls.append(shortfall)
                rounds_without_gain = len(shortfalls) - 1 - shortfalls.index(min(shortfalls))
                if rounds_without_gain >= (1 if best[0] <= SIGNIFICANT_SHORTFALL else 2):
                    break
        except DivergedError as divergence:
            error = divergence
    if best is None:
        raise error
    return best[1]


def _list_recipes(request: RegressionRequest, inputs: RetrainingInputs) -> list[Settings]:
    module_request, model = request.module_request, request.target_model
    structure = RetrainingStructure(model, module_request.initializer, module_request.find_weight_copies())
    if model.has_other_outputs:
        raise InputError(
            "The model returns several outputs, and the built-in training has a target for only one, so the others "
            f"would lose their meaning. {FIT_REMEDY}"
        )
    if uses_opacus(model.module):
        raise InputError(
            f"The model was trained with Opacus, and the built-in retraining is not differentially private. "
            f"{FIT_REMEDY}"
        )
    if obstacle := structure.find_missing_base() or structure.find_sourceless_tensors():
        raise InputError(obstacle)
    settings = {"class_weighting": "loss", LOSS_SETTING: request.split.settings.options.loss is not None}
    settings[MULTI_LABEL_SETTING] = model.is_multi_label
    return [recipe | settings for recipe in structure.list_recipes(inputs, "loss", math.inf)]


def select_recipe_loss(recipe: Mapping[str, Any], loss: Any) -> Any:
    """Return the user's `loss` if `recipe` was trained with one, and otherwise None."""
    if recipe.get(LOSS_SETTING) and loss is None:
        raise InputError("The recipe was trained with a custom loss. Pass it again as Options(loss=...).")
    return loss if recipe.get(LOSS_SETTING) else None


def apply_recipe_kind(model: TargetModel, recipe: Mapping[str, Any]) -> TargetModel:
    """Return `model` as the regression or multi-label model that `recipe` was trained as."""
    return replace(model, is_multi_label=recipe.get(MULTI_LABEL_SETTING, model.is_multi_label))


def retrain_module(request: RegressionRequest, recipe: Mapping[str, Any] | None) -> Outcome[nn.Module]:
    """Train by `fit`, by the settings `recipe`, or by the first built-in recipe that restores the utility."""
    model, split, fit = request.target_model, request.split, request.module_request.fit
    seed, loss = int(split.settings.seed), split.settings.options.loss
    if fit is not None and recipe is None:
        return Outcome(fit(split.retain_indices, seed).cast_like(model).module, retraining=Retraining("fit"))
    if recipe is not None:
        model, loss = apply_recipe_kind(model, recipe), select_recipe_loss(recipe, loss)
    inputs = create_training_inputs(model, request.base_state, request.train, split.retain_indices, seed, loss)
    if recipe is None:
        candidate = _search_recipes(request, inputs, _list_recipes(request, inputs))
    else:
        candidate = Candidate.from_run(*run_recipe(inputs, recipe), 0.0)
    retraining = Retraining(TRAINER, candidate.settings, candidate.trained_names, candidate.initialized_names)
    notes = () if request.base_state or request.holdout is not None else (NO_BASE_NOTE,)
    return Outcome(candidate.model.module, notes=notes, retraining=retraining)
