"""Run a request's method and finalize its model, or restore both from the checkpoint of an interrupted run."""

import time
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any

from torch import nn

from untrain.auditing.unexplained_learning.detection import read_original_training
from untrain.errors import DivergedError, InputError, format_count
from untrain.kinds.audit import select_evaluation_rows
from untrain.kinds.base import RetrainingRequest, RetrainingTask
from untrain.methods import Method
from untrain.methods.baselines import Retrain
from untrain.models.classifier import copy_module
from untrain.models.weights import are_all_finite
from untrain.results.exactness import OriginalTraining
from untrain.results.unlearning import MethodRun, ResidualArtifact
from untrain.tasks.base import MethodTask
from untrain.tasks.checkpoint import Checkpoint, copy_tensors, get_module_tensors, is_restorable
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.data_split import DataSplit
from untrain.tasks.receipts import get_lineage_details
from untrain.training.retraining.base import Retraining
from untrain.training.user_fit import Evidence
from untrain.unlearning.method_selection import METHOD_STREAM, MethodExecution
from untrain.utils.progress import report_status
from untrain.utils.seeding import derive_seed, use_seed

ENTRY_NAME = "method"


@dataclass(frozen=True, kw_only=True)
class MethodSummary:
    """All that the audit and the report need from the method, besides its model. It is JSON-serializable."""

    run: MethodRun
    is_exact: bool
    retraining: Retraining | None
    notes: list[str]
    residual_artifacts: list[ResidualArtifact]
    unexplained_learning: tuple[str, ...]
    inexact_reason: str | None
    original_training: OriginalTraining | None
    seconds: float


@dataclass(frozen=True)
class MethodResult:
    """`module` is what the user receives, and `model` is that in the task's own model type."""

    summary: MethodSummary
    model: Any
    module: Any
    finished_at: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class _StoredResult:
    summary: MethodSummary
    template_name: str
    fit_evidence: list[Evidence]  # which the audit needs, to veto a contaminated `fit`


def _describe_run(task: MethodTask[Any, Any], execution: MethodExecution, split: DataSplit) -> MethodRun:
    method, retraining = execution.method, execution.outcome.retraining
    is_counted = not method.exact or (retraining is not None and retraining.trainer != "fit")
    budget = execution.job.budget if execution.total_budget is None else execution.total_budget
    return MethodRun(
        name=method.name,
        settings=asdict(method) if is_dataclass(method) else {},
        passes=task.count_passes(execution.job) + execution.discarded_passes if is_counted else None,
        budget=budget if is_counted else None,
        details=execution.outcome.details | get_lineage_details(split),
    )


def finalize_result(
    task: MethodTask[Any, Any], request: Any, execution: MethodExecution, start_time: float
) -> MethodResult:
    """`start_time` is that of the request, from `time.perf_counter`."""
    method, job, outcome = execution.method, execution.job, execution.outcome
    with use_seed(derive_seed(request.split.settings.seed, METHOD_STREAM)):
        final = task.finalize_model(request, job, outcome.model, is_exact=method.exact)
    if not are_all_finite(final.module.parameters()):
        raise DivergedError(f"The method {method.name} left weights that are not finite. No model was kept.")
    summary = MethodSummary(
        run=_describe_run(task, execution, request.split),
        is_exact=method.exact,
        retraining=outcome.retraining if method.exact else None,
        notes=[*outcome.notes, *final.notes],
        residual_artifacts=[*final.residual_artifacts, *outcome.holders],
        unexplained_learning=execution.unexplained_learning,
        inexact_reason=execution.inexact_reason,
        original_training=read_original_training(request, getattr(job, "ledger", None)),
        seconds=time.perf_counter() - start_time,
    )
    return MethodResult(summary, final.model, final.module)


def retrain_model(
    task: RetrainingTask[Any], request: RetrainingRequest, method: Method, start_time: float
) -> tuple[MethodResult, Retraining]:
    """Run the only method of a `RetrainingTask`. `method` is `auto` or `retrain`."""
    split, retrain = request.split, method if isinstance(method, Retrain) else Retrain()
    if request.fit is not None and retrain.recipe is not None:
        raise InputError("`recipe` is for the built-in training, and `fit` would ignore it. Omit one of them.")
    select_evaluation_rows(request)  # raises now, rather than after the training
    request.warn_about_limitations()
    training = "one run of `fit`" if request.fit else f"retrain the {task.kind}"
    report_status(lambda: f"Plan: {training} on {format_count(len(split.retain_indices), 'row')}, then an audit.")
    with use_seed(derive_seed(split.settings.seed, METHOD_STREAM)):
        outcome = task.train_model(request, retrain.recipe)
    assert outcome.retraining is not None
    summary = MethodSummary(
        run=MethodRun(retrain.name, asdict(retrain), None, None, outcome.details | get_lineage_details(split)),
        is_exact=True,
        retraining=outcome.retraining,
        notes=list(outcome.notes),
        residual_artifacts=list(outcome.holders),
        unexplained_learning=(),
        inexact_reason=None,
        original_training=None,
        seconds=time.perf_counter() - start_time,
    )
    return MethodResult(summary, outcome.model, outcome.model), outcome.retraining


def _create_template(request: Any, name: str) -> nn.Module:
    """Return a copy of the request's "model" or "base", in the form of a finalized model with no adapter."""
    if isinstance(request, ClassifierRequest):
        return copy_module(request.model.module).eval()
    from untrain.models.copies import finalize_model  # imports transformers

    template: nn.Module = finalize_model(getattr(request, name), request.model, merge=True)
    return template


def store_method_result(checkpoint: Checkpoint, request: Any, result: MethodResult) -> None:
    """Store `result` if it can be restored exactly. Otherwise a resumed request runs the method again."""
    if not checkpoint.exists():
        return
    names, evidence = ["model"], []
    if isinstance(request, ClassifierRequest):
        evidence = sorted(request.fit.evidence) if request.fit else []
        if replace(result.model, module=request.model.module) != request.model:
            return
    elif request.fit is not None and request.fit.monitor.find_contamination():
        return
    elif request.base is not None:
        names.append("base")  # a retrained model may have its config
    for name in names:
        if is_restorable(result.module, _create_template(request, name)):
            stored = _StoredResult(result.summary, name, evidence)
            checkpoint.write_entry(ENTRY_NAME, stored, get_module_tensors(result.module))
            return


def restore_method_result(checkpoint: Checkpoint, request: Any) -> MethodResult | None:
    if (entry := checkpoint.read_entry(ENTRY_NAME, _StoredResult)) is None:
        return None
    stored, tensors = entry
    copy_tensors(tensors, module := _create_template(request, stored.template_name))
    if not isinstance(request, ClassifierRequest):
        return MethodResult(stored.summary, module, module)
    if request.fit is not None:
        request.fit.evidence.update(stored.fit_evidence)
    return MethodResult(stored.summary, request.model.with_module(module), module)
