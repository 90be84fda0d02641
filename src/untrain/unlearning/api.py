"""`untrain.forget`: run an unlearning method, audit its model, and write the receipt."""

import os
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
from torch import nn

from untrain.auditing.api import AuditResult, create_report
from untrain.auditing.checkpoint_key import open_checkpoint
from untrain.auditing.custom_checks import validate_checks
from untrain.auditing.duration import DurationEstimator
from untrain.auditing.runner import AuditOutcome, run_audit
from untrain.auditing.saving import write_result_directory
from untrain.data.schema import Schema
from untrain.errors import InputError
from untrain.kinds.audit import audit_retrained_model
from untrain.kinds.base import RetrainingTask
from untrain.ledger.format import MANIFEST_FILE
from untrain.ledger.reader import Ledger
from untrain.methods import Method, resolve_method
from untrain.provenance.discovery import LineageQuery
from untrain.provenance.lineage import BRANCH_NOTE
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.retain_set import store_row_order
from untrain.provenance.store import store_fingerprints, store_receipt
from untrain.provenance.supersession import PendingSave, register_save
from untrain.reporting.damage import summarize_utility_change
from untrain.reporting.unlearning import summarize_verdict
from untrain.results.damage import UtilityReport
from untrain.results.frames import render_notebook_html
from untrain.results.receipt import Receipt
from untrain.results.unlearning import MethodRun, UnlearningReport, is_over_budget
from untrain.tasks.base import MethodTask, RequestInputs
from untrain.tasks.checkpoint import Checkpoint
from untrain.tasks.data_split import DataSplit
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.options import Options, RequestConfig, validate_budget, validate_task_arguments
from untrain.tasks.receipts import (
    create_receipt,
    create_recipe,
    list_default_residual_artifacts,
    list_retained_keys,
)
from untrain.tasks.registry import resolve_task
from untrain.training.user_fit import Fit
from untrain.unlearning.announcement import announce_method
from untrain.unlearning.method_result import (
    MethodResult,
    finalize_result,
    restore_method_result,
    retrain_model,
    store_method_result,
)
from untrain.unlearning.method_selection import MethodRunner, validate_inexact_method, validate_requirements
from untrain.unlearning.previous_recipe import prepare_with_previous_recipe
from untrain.utils.io import StrPath, compute_file_digest, validate_output_directory
from untrain.utils.progress import report_status

RESUMED_PLAN = "Plan: resume an interrupted run from its stored weights, with the rest of {}."


@dataclass(frozen=True, repr=False)
class ForgetResult:
    """What `forget` returns.

    Attributes:
        model: The unlearned model: a new module in eval mode, or a new fitted estimator.
        audit: The verdict, with the checks that decide it.
        damage: The change in accuracy or utility.
        receipt: The record of the request, with keyed hashes in place of ids.
        result: The content of result.json.
        pending_save: Internal: the lineage entry that `save` registers.
    """

    model: Any
    audit: AuditResult
    damage: UtilityReport
    receipt: Receipt
    result: UnlearningReport
    pending_save: PendingSave | None = None

    @property
    def seconds(self) -> dict[str, float]:
        """The wall-clock time of "forget" and of "audit"."""
        return self.result.seconds

    @property
    def notes(self) -> list[str]:
        """Remarks from the method, the data split and the audit."""
        return self.result.notes

    @property
    def retrained(self) -> nn.Module | None:
        """A reference model that `fit` trained on the retain set. It is exact, so prefer it to `model`."""
        return self.audit.retrained

    def to_dict(self) -> dict[str, Any]:
        """Return the content of result.json."""
        return self.result.to_dict()

    def to_frame(self, part: str | None = None) -> pd.DataFrame:
        """Return one table of the result.

        Args:
            part: "checks" (the default), "records", "facts", "further" or "attacks" from the audit; "classes",
                "slices" or "metrics" from the damage.

        Raises:
            InputError: The result has no such table.
        """
        return self.result.to_frame(part)

    def _repr_html_(self) -> str:
        return render_notebook_html(self, self.audit._get_display_tables())

    def save(self, folder: StrPath) -> Path:
        """Write the weights, receipt.json, result.json and report.html atomically.

        The saved result supersedes the original model: later requests keep this forget set out.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            `folder`, as a path.

        Raises:
            InputError: `folder` is in use, or the weights changed after the audit.
            UntrainError: The files cannot be written, or do not reproduce the audited model when loaded.
        """
        self.audit.distributed.save_on_rank_zero(os.fspath(folder), partial(self._write_directory, folder))
        return Path(folder)

    def _write_directory(self, output_directory: StrPath) -> None:
        validate_output_directory(output_directory)
        pending, audit = self.pending_save, self.audit
        with nullcontext() if pending is None else register_save(self.receipt, pending, output_directory):
            write_result_directory(
                output_directory,
                self.result,
                model=self.model,
                retrained=self.retrained,
                receipt=self.receipt,
                model_format=audit.model_format,
            )

    def mark_as_demo(self, note: str) -> Self:
        """Return a copy with `note` in place of the branch note. Saving it does not affect later requests."""
        notes = [*(other for other in self.notes if other != BRANCH_NOTE), note]
        return replace(self, result=replace(self.result, notes=notes), pending_save=None)

    def __repr__(self) -> str:
        return f"<forget: {summarize_verdict(self.result)} {summarize_utility_change(self.damage)}>"


def _describe_method_arguments(method: Method, budget: float | None, ledger: StrPath | Ledger | None) -> list[object]:
    """Return what the checkpoint's key must cover. The code of a built-in method is covered by untrain's version."""
    is_built_in = type(method).__module__.startswith("untrain.")
    arguments: list[object] = [method.name, asdict(method) if is_built_in and is_dataclass(method) else method, budget]
    if isinstance(ledger, Ledger | str | os.PathLike):
        with suppress(OSError):  # opening the ledger reports it
            directory = ledger.path if isinstance(ledger, Ledger) else Path(ledger).expanduser().resolve()
            arguments += [directory, compute_file_digest(directory / MANIFEST_FILE)]
    return arguments


def _add_unexplained_learning(audited: AuditOutcome, findings: tuple[str, ...]) -> AuditOutcome:
    if not findings or audited.damage is None:
        return audited
    return replace(audited, damage=replace(audited.damage, damaged=True, unexplained_learning=list(findings)))


def _list_budget_notes(run: MethodRun) -> list[str]:
    if not is_over_budget(run.passes, run.budget):
        return []
    return [f"The method took {run.passes:.3g} passes, which is over the budget of {run.budget:g}."]


def _store_result(receipt: Receipt, query: LineageQuery, model_format: ModelFormat, model: Any, retrained: Any) -> None:
    """Index the receipt, so that later requests recognize its models even after a cast or a renaming."""
    store_receipt(receipt)
    # The original comes first, so that a fingerprint that both models have never resolves to the unlearned one.
    store_fingerprints(receipt.model_before, query.fingerprints)
    for model_digest, module in ((receipt.model_after, model), (receipt.model_retrained, retrained)):
        if model_digest is not None and module is not None:
            store_fingerprints(model_digest, model_format.compute_fingerprints(module))


def _create_pending_save(split: DataSplit) -> PendingSave:
    retained_fingerprints = [split.fingerprints[index] for index in split.retain_indices]
    return PendingSave(split.history.lineage_position, split.history.checked_entries, retained_fingerprints)


def _run_or_resume_method(
    task: MethodTask[Any, Any],
    request: Any,
    inputs: RequestInputs,
    requested: Method,
    budget: float | None,
    ledger: StrPath | Ledger | None,
    start_time: float,
) -> tuple[MethodResult, AuditOutcome, Checkpoint]:
    """Select the method, run it and finalize its model, unless an interrupted run has done so. Then audit the model."""
    method_arguments = _describe_method_arguments(requested, budget, ledger)
    checkpoint = open_checkpoint(task, request, inputs, "forget", method_arguments)
    checkpoint.evict_others()
    estimator = DurationEstimator(request)
    if final := restore_method_result(checkpoint, request):
        is_exact = final.summary.is_exact
        request.warn_about_limitations(is_exact=is_exact)
        report_status(lambda: RESUMED_PLAN.format(estimator.describe_audit(is_exact=is_exact)))
    else:
        runner = MethodRunner(task, request, budget, ledger, partial(announce_method, estimator))
        final = finalize_result(task, request, runner.run(requested), start_time)
        if inputs.settings.options.cache and estimator.is_audit_long(is_exact=final.summary.is_exact):
            checkpoint.create()
            store_method_result(checkpoint, request, final)
    summary = final.summary
    with checkpoint.activate(final.module):
        audited = run_audit(
            request,
            final.model,
            original=request.model,
            is_exact=summary.is_exact,
            retraining=summary.retraining,
            is_retraining_ruled_out=bool(summary.inexact_reason),
        )
    return final, _add_unexplained_learning(audited, summary.unexplained_learning), checkpoint


def forget(
    model: Any,
    train: Any = None,
    ids: Any = None,
    *,
    forget_set: Any = None,
    retain_set: Any = None,
    holdout: Any = None,
    method: str | Method = "auto",
    budget: float | None = None,
    ledger: StrPath | Ledger | None = None,
    previous: ForgetResult | Receipt | StrPath | None = None,
    fit: Fit | None = None,
    base: Any = None,
    tokenizer: Any = None,
    seed: int = 0,
    tolerance: float = 0.1,
    max_damage: float | None = None,
    schema: Schema | None = None,
    options: Options | None = None,
) -> ForgetResult:
    """Unlearn training records from a copy of a model, and audit the copy.

    Under `accelerate launch`, call it on every rank with the same arguments: they share a language model's work.

    Args:
        model: The trained model, which is not modified: a torch module, or a scikit-learn estimator or its file.
            With `tokenizer`, also a Hugging Face name or directory.
        train: The training data, including the forget set: a map-style dataset of (x, y) or of dicts. For a
            language model, rows of questions and answers, chats, preference pairs or texts. For an estimator, a table.
        ids: The forget set: indices, a boolean mask, values of the schema's id column, or a selection such as
            {"label": 3} or {"user": "u17"}.
        forget_set: In place of `train` and `ids`, for a language model whose training data is not at hand: the
            questions, chats or documents whose facts to remove, as rows, strings or a file. A question without an
            answer gets the model's own. The result is never `exact`.
        retain_set: With `forget_set`, the rows that the model must keep. By default they are generated from the model.
        holdout: The holdout set: records from the same distribution that the model never saw.
        method: A name from `untrain.methods.METHODS`, or an object from `untrain.methods`.
        budget: The maximum cost, in passes over the training data. By default a fifth of the training that `ledger`
            recorded, or else as little as restores accuracy.
        ledger: The directory that `untrain.record` wrote. Classifiers only.
        previous: The result, directory or weights file of the request that produced `model`.
        fit: Your training function, fit(dataset, seed) -> model. It enables `retrain` and reference models.
        base: The pretrained model from before fine-tuning, its Hugging Face name, or a classifier's state_dict.
        tokenizer: A Hugging Face model's tokenizer or image processor. `train` and `holdout` are then rows or files.
        seed: The seed of the method and of the audit. The global random state is left unchanged.
        tolerance: The largest gap between an attack's score and its control's that may pass.
        max_damage: The largest acceptable drop: by default 0.02 of accuracy, or 0.05 of a language model's utility.
        schema: The id, label and input columns, or a language model's column mapping, where the defaults do not fit.
        options: Less common settings.

    Returns:
        The unlearned model with its audit, utility change and receipt. Call `save` to write them.

    Raises:
        InputError: An argument is invalid or does not apply to this kind of model, or the lineage is unreadable.
        DivergedError: Training produced weights that are not finite.
    """
    start_time = time.perf_counter()
    task = resolve_task(model, tokenizer, train, schema)
    with task.create_distributed_context() as distributed:
        settings = RequestConfig.from_arguments(
            task.kind, tolerance=tolerance, max_damage=max_damage, seed=seed, schema=schema, options=options
        )
        validate_checks(settings.options.checks)
        optional = {"ledger": ledger, "budget": budget, "base": base}
        validate_task_arguments(task.kind, [name for name, value in optional.items() if value is not None])
        requested, budget = resolve_method(method), validate_budget(budget)
        task.validate_method(requested)
        validate_requirements(requested, model=model, fit=fit, ledger=ledger)
        if forget_set is not None:
            validate_inexact_method(requested)

        # Prepare the request.
        query = LineageQuery(previous, (model,), extends_request=True, tokenizer=tokenizer)
        inputs = RequestInputs(
            model,
            train,
            ids,
            settings,
            holdout=holdout,
            before=model,
            previous=query,
            fit=fit,
            base=base,
            tokenizer=tokenizer,
            forget_set=forget_set,
            retain_set=retain_set,
        )
        inputs.validate_data_arguments(task.kind)
        request = prepare_with_previous_recipe(task, inputs, query)
        split = request.split
        if split.history.unreadable_reason:
            raise InputError(split.history.unreadable_reason)

        # Run the method, and audit its model.
        model_format, checkpoint = task.create_model_format(request, tokenizer), None
        if isinstance(task, RetrainingTask):
            final, retraining = retrain_model(task, request, requested, start_time)
            audited = audit_retrained_model(task, request, final.model, retraining, model_format)
        else:
            assert isinstance(task, MethodTask)
            final, audited, checkpoint = _run_or_resume_method(
                task, request, inputs, requested, budget, ledger, start_time
            )
        summary = final.summary

        # Build the result and write the receipt.
        report = create_report(
            task,
            request,
            audited,
            method=summary.run,
            residual_artifacts=[
                *list_default_residual_artifacts(split),
                *summary.residual_artifacts,
                *audited.residual_artifacts,
                *task.list_cached_artifacts(request),
            ],
            notes=[
                *summary.notes,
                *split.all_notes,
                *audited.notes,
                *_list_budget_notes(summary.run),
            ],
            seconds={"forget": summary.seconds, "audit": time.perf_counter() - final.finished_at},
        )
        recipe = None
        if summary.retraining is not None:
            recipe = create_recipe(inputs, request, summary.retraining, final.module, task)
        report = replace(
            report,
            recipe=recipe,
            inexact_reason=summary.inexact_reason,
            original_training=summary.original_training,
        )
        report, receipt = distributed.broadcast_object((report, create_receipt(split, report, ReceiptKey())))
        if distributed.rank == 0:
            _store_result(receipt, query, model_format, final.module, audited.retrained_model)
            if receipt.recipe and receipt.recipe.depends_on_row_order:
                store_row_order(receipt.recipe, receipt.model_after, list_retained_keys(request))
        if checkpoint:  # only now, so that a failure to store the receipt does not lose the work
            checkpoint.delete()
        assert report.damage
        audit = AuditResult.from_report(report, audited.retrained_model, receipt, tokenizer, model_format)
        return ForgetResult(final.module, audit, report.damage, receipt, report, _create_pending_save(split))
