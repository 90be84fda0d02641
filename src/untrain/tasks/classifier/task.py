"""The `Task` for classifiers."""

import math
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from untrain.errors import InputError, format_count
from untrain.ledger.reader import Ledger, describe_ledger_artifact, open_matching_ledger
from untrain.methods.base import Job, Method, Outcome
from untrain.methods.retraining import find_classifier_obstacle
from untrain.models.classifier import Classifier
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weights import WRAPPER_PREFIX
from untrain.provenance.store import is_purged
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.base import FinalModel, MethodTask, RequestInputs
from untrain.tasks.classifier import cache
from untrain.tasks.classifier.request import ClassifierRequest, prepare_classifier_request
from untrain.tasks.classifier.tensor_inventory import freeze_copies, rebuild_copies
from untrain.tasks.classifier.training import create_trainer_and_guard
from untrain.tasks.model_format import ModelFormat, PretrainedFormat, WeightsFormat
from untrain.tasks.options import TaskKind
from untrain.tasks.reloading import ClassifierProbe
from untrain.training.retraining.base import Retraining
from untrain.utils.io import StrPath

LEDGER_BUDGET_FRACTION = 1 / 5  # of the recorded training


def create_classifier_job(request: ClassifierRequest, budget: float | None, ledger: Ledger | None) -> Job:
    trainer, guard = create_trainer_and_guard(request, budget)
    return Job(
        model=request.model,
        forgotten=request.forget_indices,
        retained=request.retain_indices,
        trainer=trainer,
        origin=request.initializer,
        guard=guard,
        budget=budget,
        seed=request.settings.seed,
        fit=request.fit,
        ledger=ledger,
        earlier_methods=request.split.history.method_names,
        subtracted=request.split.history.subtracted_sums,
    )


def _list_residual_artifacts(
    request: ClassifierRequest, ledger: Ledger | None, *, is_exact: bool
) -> list[ResidualArtifact]:
    descriptions, initializer, history = [], request.initializer, request.split.history
    if request.class_names and request.removed_classes:
        descriptions.append("The names of the removed classes, in the new model's configuration")
    frozen_layers = initializer.find_frozen_norm_layers(request.model)
    layer_count = sum(f"{name}.running_mean" not in initializer.base for name in frozen_layers)
    if layer_count and not is_exact:
        layers = format_count(layer_count, "frozen BatchNorm layer")
        descriptions.append(f"The statistics of {layers}, if training updated them")
    ledgers = list(filterfalse(is_purged, history.ledgers))
    if ledger:
        ledgers.append(describe_ledger_artifact(ledger, request.caller_model, history.model_digests))
    distinct_ledgers = {(artifact.path, artifact.ledger and artifact.ledger.id): artifact for artifact in ledgers}
    return [*(ResidualArtifact(description, None) for description in descriptions), *distinct_ledgers.values()]


def _reject_checkpoint_as_base(request: ClassifierRequest, ledger: Ledger) -> None:
    """Raise InputError if `base` is a checkpoint of `ledger` from after a step, unless it equals that of step 0."""
    base = {WRAPPER_PREFIX.sub("", name): tensor for name, tensor in request.initializer.base.items()}
    for index, checkpoint in enumerate(ledger.manifest.checkpoints):
        state = ledger.checkpoint(index)
        names = [name for name in base if name in state]
        if not names or not all(has_equal_values(base[name], state[name]) for name in names):
            continue
        if checkpoint.step == 0:
            return
        raise InputError(
            f"`base` is the ledger's checkpoint after {format_count(checkpoint.step, 'step')}, so it was trained on "
            "the training data. Pass the weights from before the first step."
        )


class ClassifierTask(MethodTask[ClassifierRequest, Job]):
    kind = TaskKind.CLASSIFIER

    def validate_method(self, method: Method) -> None:
        if "tokenizer" in method.needs:
            raise InputError(
                f"The method {method.name} needs a language model and its `tokenizer`. Give it, or use the method auto."
            )

    def prepare_request(self, inputs: RequestInputs) -> ClassifierRequest:
        if inputs.tokenizer is None:
            return prepare_classifier_request(inputs)
        from untrain.tasks.classifier.hugging_face import prepare_pretrained_request

        return prepare_pretrained_request(inputs)

    def create_job(
        self, request: ClassifierRequest, method: Method, budget: float | None, ledger: StrPath | Ledger | None
    ) -> Job:
        if ledger is not None:
            ancestors = request.split.history.model_digests
            ledger = open_matching_ledger(
                ledger, request.caller_model, ancestors, request.train, request.settings.schema
            )
            if method.exact and request.initializer.base:
                _reject_checkpoint_as_base(request, ledger)
            if budget is None and ledger.passes and not method.exact:
                budget = LEDGER_BUDGET_FRACTION * ledger.passes
        cache.evict_reference_models(request)  # those of other requests were trained on this forget set
        start_model = request.model if method.exact else freeze_copies(request)
        job = create_classifier_job(replace(request, model=start_model), budget, ledger)
        job.guard.logit_cache = request.logit_cache if method.exact else None  # which a forward-only audit reuses
        return job

    def run_fit_within_budget(self, request: ClassifierRequest, job: Job) -> Outcome[Classifier] | None:
        assert job.fit is not None
        recorded_cost = job.ledger.passes * len(job.retained) if job.ledger else 0.0  # in records trained on
        if recorded_cost > job.allowance:
            return None
        model, cost = job.fit.train_and_measure_cost(
            job.retained, job.seed, math.inf if recorded_cost else job.allowance
        )
        return Outcome(model, retraining=Retraining("fit")) if model and (recorded_cost or cost) else None

    def find_retraining_obstacle(self, job: Job) -> str | None:
        return find_classifier_obstacle(job)

    def finalize_model(self, request: ClassifierRequest, job: Job, model: Classifier, *, is_exact: bool) -> FinalModel:
        model = model.cast_like(request.model)
        model, notes = (model, []) if is_exact else rebuild_copies(model, request)
        return FinalModel(model, model.module, notes, _list_residual_artifacts(request, job.ledger, is_exact=is_exact))

    def count_passes(self, job: Job) -> float:
        return job.trainer.spent / len(job.trainer.records)

    def list_cached_artifacts(self, request: ClassifierRequest) -> list[ResidualArtifact]:
        return cache.list_cached_artifacts(request)

    def create_model_format(self, request: ClassifierRequest, tokenizer: Any) -> ModelFormat:
        probe = ClassifierProbe.from_records(request.model, request.train, request.retain_indices)
        return WeightsFormat(probe) if tokenizer is None else PretrainedFormat(tokenizer, probe)


TASK = ClassifierTask()
