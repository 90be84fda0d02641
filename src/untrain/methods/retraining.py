"""Select a recipe for a classifier's built-in retraining, by comparing each round's model with the original.

The original model and the holdout are read only here, and only the discrete settings of a recipe reach the training.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from untrain.errors import DivergedError, InputError, format_values
from untrain.methods.base import Job, Outcome
from untrain.methods.guard import DamageEstimate
from untrain.methods.repair import TARGET_ACCURACY_DROP
from untrain.models.classifier import Classifier
from untrain.models.cloning import uses_opacus
from untrain.training.retraining import scratch
from untrain.training.retraining.base import Retraining
from untrain.training.retraining.classifier import RetrainingInputs, RetrainingRun, run_recipe
from untrain.training.retraining.clean_start import TrainingRound
from untrain.training.retraining.structure import RetrainingStructure, Settings

BUDGET_FRACTION = 0.8  # the rest is left for `approximate`, in case the result is rejected
MIN_AUTO_EPOCHS = 1.0  # from scratch; a shorter training would most likely be rejected
SIGNIFICANT_ERRORS = 2.0
MAX_MEMORIZATION_GAP = 0.1  # of accuracy on training records
LARGE_ACCURACY_DROP = 0.1  # above it, training goes on only while it is clearly catching up
FIT_SAMPLE_SIZE = 128
MIN_HOLDOUT_ROWS = 100  # with fewer, sampling error can hide the loss of pretraining
MAX_REWEIGHTINGS = 2  # of a model without an output bias, each of which repeats the first round


def _create_inputs(job: Job) -> RetrainingInputs:
    trainer = job.trainer
    return RetrainingInputs(job.model, job.origin.base, trainer.records, job.retained, job.seed, trainer.user_loss)


def _inspect_structure(job: Job) -> RetrainingStructure:
    return RetrainingStructure(job.model, job.origin, job.trainer.find_weight_copies())


def _list_recipes(
    job: Job, structure: RetrainingStructure, max_cost: float, rate: float = scratch.RATE
) -> list[Settings]:
    return structure.list_recipes(_create_inputs(job), job.trainer.user_class_weighting or 0, max_cost, rate)


def _describe_unaffordable_training(job: Job) -> str:
    if job.budget is None:
        return "No weight of the model can be trained. Call requires_grad_() on the modules that were trained."
    return f"A budget of {job.budget:g} epochs is too small to retrain the model. Raise or omit `budget`."


def _compute_max_cost(job: Job, reserve: float) -> float:
    """Return the records that a first round may train on, if `reserve` of them must be left."""
    return job.allowance - reserve - job.guard.estimate_comparison_cost()


def _compute_reserve(job: Job) -> float:
    return 0.0 if job.budget is None else (1 - BUDGET_FRACTION) * job.budget * len(job.trainer.records)


def find_classifier_obstacle(job: Job) -> str | None:
    """Return why an exact result is out of reach, with the option that would change that, or None."""
    if uses_opacus(job.model.module):
        return (
            "The model was trained with Opacus, and the built-in retraining is not differentially private. Pass your "
            'private training as `fit`, or method="retrain" to give up the guarantee.'
        )
    structure = _inspect_structure(job)
    if obstacle := structure.find_missing_base() or structure.find_sourceless_tensors():
        return obstacle
    if job.budget is None and job.model.trainable():
        return None
    recipes = _list_recipes(job, structure, _compute_max_cost(job, _compute_reserve(job)))
    if any(recipe["strategy"] == "pretrained" or recipe["epochs"] >= MIN_AUTO_EPOCHS for recipe in recipes):
        return None
    return _describe_unaffordable_training(job)


@dataclass(frozen=True)
class Candidate:
    model: Classifier
    settings: Settings
    trained_names: frozenset[str]
    initialized_names: frozenset[str]

    @classmethod
    def from_run(cls, run: RetrainingRun, model: Classifier, prior_shift: float) -> "Candidate":
        trained_names = frozenset(run.list_trained_names())
        settings = {**run.settings, "rounds": run.round_count, "prior_shift": prior_shift}
        return cls(model, settings, trained_names, frozenset(run.new_names - trained_names))


@dataclass
class RecipeSearch:
    """Trains recipes round by round, and keeps the candidate that loses least. `reserve` records stay unspent."""

    job: Job
    reserve: float
    best: tuple[Candidate, DamageEstimate] | None = None
    divergence: DivergedError | None = None
    is_limited_by_data: bool = False  # as when the original was pretrained, so that no other recipe would help

    def _is_accurate(self, estimate: DamageEstimate, *, is_first_round: bool) -> bool:
        """A loss that sampling error explains is not worth a round, nor is memorization of the training records.

        A model that needed a second round is known to learn slowly, so less evidence justifies another.
        """
        max_damage, error = self.job.guard.max_damage, estimate.standard_error
        if not self.job.guard.has_holdout:
            return estimate.accuracy_drop <= max_damage
        tolerance = max(TARGET_ACCURACY_DROP, SIGNIFICANT_ERRORS * error if is_first_round else error)
        return estimate.accuracy_drop <= min(tolerance, max(max_damage, error))

    def _has_lost_accuracy(self, estimate: DamageEstimate) -> bool:
        guard = self.job.guard
        max_drop = guard.max_damage if guard.has_holdout else max(guard.max_damage, MAX_MEMORIZATION_GAP)
        return estimate.accuracy_drop > max(max_drop, SIGNIFICANT_ERRORS * estimate.standard_error)

    def _rank(self, estimate: DamageEstimate) -> tuple[bool, int, int, float]:
        class_counts = len(estimate.damaged_classes), len(estimate.weakened_classes)
        return self._has_lost_accuracy(estimate), *class_counts, estimate.accuracy_drop

    def _evaluate_round(self, run: RetrainingRun) -> tuple[Candidate, DamageEstimate, float]:
        """Also return the correction of the class balance that is needed, if no output bias could apply it."""
        guard, model = self.job.guard, run.export_model()
        assert model is not None
        logits = guard.score_retrained(model)
        estimate = guard.compare_retrained(logits)
        is_weighted = run.settings["class_weighting"] or guard.validation.is_rare[estimate.damaged_classes].any()
        shift = guard.select_prior_shift(logits) if is_weighted else 0.0
        if shift and (shifted_model := run.export_model(shift)) is not None:
            return Candidate.from_run(run, shifted_model, shift), guard.compare_retrained(logits, shift), 0.0
        return Candidate.from_run(run, model, 0.0), estimate, shift

    def _is_affordable(self, training_round: TrainingRound) -> bool:
        return training_round.cost <= _compute_max_cost(self.job, self.reserve)

    def _train_recipe(self, settings: Settings, reweighting_count: int = 0) -> None:
        """Stop once the original's utility is restored, or more rounds would not pay."""
        job, run, previous_drop = self.job, RetrainingRun.from_settings(_create_inputs(self.job), settings), math.inf
        large_drop = max(LARGE_ACCURACY_DROP, job.guard.max_damage)
        for index, training_round in enumerate(takewhile(self._is_affordable, run.rounds)):
            job.trainer.spent += training_round.cost
            try:
                run.train_next_round()
            except DivergedError as error:
                self.divergence = error
                return
            candidate, estimate, pending_shift = self._evaluate_round(run)
            exponent, is_first_round = settings["class_weighting"], index == 0
            can_reweight = is_first_round and reweighting_count < MAX_REWEIGHTINGS and isinstance(exponent, float)
            if pending_shift and can_reweight and self._is_affordable(training_round):
                self._train_recipe(settings | {"class_weighting": exponent + pending_shift}, reweighting_count + 1)
                return
            is_best = self.best is None or self._rank(estimate) < self._rank(self.best[1])
            if is_best:
                self.best = candidate, estimate
            is_accurate, drop = self._is_accurate(estimate, is_first_round=is_first_round), estimate.accuracy_drop
            if is_accurate and not (is_first_round and estimate.damaged_classes):
                return
            # Gains shrink with each round, so a linear extrapolation bounds what the remaining ones can reach.
            gain, previous_drop = previous_drop - drop, drop
            if gain <= 0 or (drop > large_drop and (not is_best or self._check_data_limit(run, candidate))):
                return
            if drop - large_drop > (len(run.rounds) - index - 1) * gain:
                return

    def _check_data_limit(self, run: RetrainingRun, candidate: Candidate) -> bool:
        """Return whether training from scratch loses accuracy only on new records, and remember the answer."""
        indices = run.start.indices[:FIT_SAMPLE_SIZE]
        if run.settings["strategy"] == "scratch" and self.job.allowance >= len(indices):
            self.is_limited_by_data = self.job.guard.fits_training_records(candidate.model, indices)
        return self.is_limited_by_data

    def _find_shortfall(self, estimate: DamageEstimate) -> str | None:
        job = self.job
        if self._has_lost_accuracy(estimate):
            loss = f"{100 * estimate.accuracy_drop:.1f} points of accuracy"
            pretraining = "" if job.origin.base else "`base` (--base) if the model was pretrained, "
            remedy = f"{pretraining}all of the training data if `train` is a sample, or else `fit`"
        elif estimate.damaged_classes:
            loss = f"recall in class {format_values(estimate.damaged_classes)}"
            remedy = "the `class_weights` or the `loss` of your training in Options, or `fit`"
        else:
            return None
        return (
            f"The built-in retraining lost {loss}, and `max_damage` allows {100 * job.guard.max_damage:g} points. "
            f"Pass {remedy}{'' if job.budget is None else ', or raise `budget`'}."
        )

    def describe_undetectable_loss(self) -> str | None:
        """Return a note if the validation rows could not show that a new initialization discarded pretraining."""
        guard = self.job.guard
        if self.job.origin.base or (guard.has_holdout and guard.validation.population_counts.sum() >= MIN_HOLDOUT_ROWS):
            return None
        return (
            "The model was retrained from a new initialization. If it was pretrained, or trained on more than `train`, "
            "that is lost, and only a `holdout` of a few hundred records would show it. In that case pass `base` "
            "(--base) or `fit`."
        )

    def run(self, recipes: list[Settings]) -> tuple[Candidate, str | None]:
        """Return the first acceptable candidate, or else the best one with its shortfall."""
        guard, user_weighting = self.job.guard, self.job.trainer.user_class_weighting
        weighting = guard.estimate_prior_exponent() if user_weighting is None else user_weighting
        for recipe in recipes:
            self._train_recipe(recipe | {"class_weighting": weighting})
            if self.is_limited_by_data:
                break
            # A fast recipe may overfit a rare class, which the next one then learns better.
            if self.best and not (self._find_shortfall(self.best[1]) or self.best[1].weakened_classes):
                break
        if self.best is None:
            raise self.divergence or InputError(_describe_unaffordable_training(self.job))
        return self.best[0], self._find_shortfall(self.best[1])


def _describe_unfrozen_weights(job: Job, settings: Settings) -> str | None:
    trainable_names = job.model.trainable().keys()
    expected_names = {*trainable_names, *settings["frozen"], *settings["copies"]}
    names = [name for name, _ in job.model.module.named_parameters() if name not in expected_names]
    if not (names and trainable_names):
        return None
    return f"These frozen weights differ from `base`, so they were retrained: {format_values(names, 3)}."


def estimate_classifier_cost(job: Job) -> float:
    """Return the cost of the first round of the first recipe, which usually suffices, in records trained on."""
    recipes = _list_recipes(job, _inspect_structure(job), _compute_max_cost(job, _compute_reserve(job)))
    if not recipes:
        return 0.0
    run = RetrainingRun.from_settings(_create_inputs(job), recipes[0] | {"class_weighting": 0})
    return run.rounds[0].cost + job.guard.estimate_comparison_cost()


def retrain_classifier(job: Job, recipe: Mapping[str, Any] | None) -> Outcome[Classifier]:
    """Train with the settings `recipe`, or with the first of the built-in recipes that restores accuracy."""
    shortfall = undetectable_loss = None
    if recipe is not None:
        run, model = run_recipe(_create_inputs(job), recipe)
        job.trainer.spent += sum(training_round.cost for training_round in run.rounds[: run.round_count])
        candidate = Candidate.from_run(run, model, recipe.get("prior_shift", 0.0))
    else:
        structure, reserve = _inspect_structure(job), _compute_reserve(job)
        if obstacle := structure.find_missing_base():
            raise InputError(obstacle)
        recipes = _list_recipes(job, structure, _compute_max_cost(job, reserve))
        search = RecipeSearch(job, reserve)
        candidate, shortfall = search.run(recipes)
        undetectable_loss = search.describe_undetectable_loss()
    notes = (_describe_unfrozen_weights(job, candidate.settings), shortfall or undetectable_loss)
    retraining = Retraining(
        "classifier", candidate.settings, candidate.trained_names, candidate.initialized_names, shortfall
    )
    return Outcome(candidate.model, notes=tuple(filter(None, notes)), retraining=retraining)


def restart_classifier(job: Job, rate: float) -> Classifier:
    """Train as `retrain_classifier` does, but also where the result cannot be exact, and with all of the budget."""
    max_cost = _compute_max_cost(job, 0.0)
    recipes = _list_recipes(job, _inspect_structure(job), max_cost, rate)
    if max_cost < math.inf:
        epochs = {"epochs": max_cost / len(job.retained)}
        recipes = [recipe | epochs if recipe["strategy"] == "scratch" else recipe for recipe in recipes]
    return RecipeSearch(job, 0.0).run(recipes)[0].model
