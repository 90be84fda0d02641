"""`untrain.audit`: run membership inference and the other attacks on a model that any tool has unlearned."""

import os
import time
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn

from untrain.auditing.checkpoint_key import open_checkpoint
from untrain.auditing.custom_checks import validate_checks
from untrain.auditing.duration import DurationEstimator
from untrain.auditing.runner import AuditOutcome, run_audit
from untrain.auditing.saving import write_result_directory
from untrain.data.schema import Schema
from untrain.errors import InputError
from untrain.models.weights import compute_cast_fingerprints
from untrain.parallel.distributed import DistributedContext, get_distributed_context
from untrain.provenance.discovery import LineageQuery, find_previous_receipt
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.store import find_receipt, store_fingerprints, store_receipt
from untrain.reporting.damage import summarize_utility_change
from untrain.reporting.unlearning import summarize_verdict
from untrain.results import get_timestamp, get_versions
from untrain.results.audit import AuditReport
from untrain.results.damage import UtilityReport
from untrain.results.receipt import Receipt
from untrain.results.unlearning import RESULT_FORMAT, MethodRun, ResidualArtifact, UnlearningReport
from untrain.tasks.base import MethodTask, Request, RequestInputs, Task
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.options import Options, RequestConfig
from untrain.tasks.previous_columns import inherit_mapping, validate_mapping_change
from untrain.tasks.receipts import create_retrained_receipt
from untrain.tasks.registry import resolve_task
from untrain.training.user_fit import Fit
from untrain.utils.io import StrPath
from untrain.utils.progress import report_status
from untrain.utils.seeding import derive_seed, use_seed

PREPARATION_STREAM = 0


@dataclass(frozen=True, repr=False, kw_only=True)
class AuditResult(AuditReport):
    """What `audit` returns: the fields of `AuditReport`, such as `verdict`, `reason` and `checks`, and these.

    Attributes:
        result: The content of result.json.
        retrained: A reference model that `fit` trained on the retain set, which is an exact answer to the request.
        tokenizer: The tokenizer or image processor that is saved with a Hugging Face model.
        distributed: Internal: the processes that share the request.
        model_format: Internal: how `save` writes a model, and compares it with the audited one after reloading.
        retrained_receipt: Internal: the lineage that `save` embeds in the retrained weights.
    """

    result: UnlearningReport = field(compare=False)
    retrained: nn.Module | None = field(compare=False)
    tokenizer: Any = field(compare=False)
    distributed: DistributedContext = field(compare=False, default_factory=get_distributed_context)
    model_format: ModelFormat = field(compare=False)
    retrained_receipt: Receipt | None = field(compare=False, default=None)

    @classmethod
    def from_report(
        cls,
        report: UnlearningReport,
        retrained: nn.Module | None,
        receipt: Receipt | None,
        tokenizer: Any,
        model_format: ModelFormat,
    ) -> Self:
        audit_fields = {entry.name: getattr(report.audit, entry.name) for entry in fields(AuditReport)}
        return cls(
            **audit_fields,
            result=report,
            retrained=retrained,
            tokenizer=tokenizer,
            model_format=model_format,
            retrained_receipt=receipt,
        )

    @property
    def damage(self) -> UtilityReport | None:
        """The change in accuracy or utility, or None if the original model was not given."""
        return self.result.damage

    def to_dict(self) -> dict[str, Any]:
        """Return the `audit` section of result.json."""
        return self.result.audit.to_dict()

    def save(self, folder: StrPath) -> Path:
        """Write result.json, report.html and any retrained weights atomically.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            `folder`, as a path.

        Raises:
            InputError: `folder` is in use, or the retrained weights changed after the audit.
            UntrainError: The files cannot be written, or do not reproduce the retrained model when loaded.
        """
        write = partial(
            write_result_directory,
            folder,
            self.result,
            retrained=self.retrained,
            receipt=self.retrained_receipt,
            model_format=self.model_format,
        )
        self.distributed.save_on_rank_zero(os.fspath(folder), write)
        return Path(folder)

    def __repr__(self) -> str:
        if self.damage and self.damage.damaged:
            return f"<audit: {summarize_verdict(self.result)} {summarize_utility_change(self.damage)}>"
        return f"<audit: {summarize_verdict(self.result)}>"


def create_report(
    task: Task[Any],
    request: Request,
    audited: AuditOutcome,
    *,
    method: MethodRun | None,
    residual_artifacts: list[ResidualArtifact],
    notes: list[str],
    seconds: dict[str, float],
) -> UnlearningReport:
    """Return the content of result.json, for both `forget` and `audit`."""
    return UnlearningReport(
        format=RESULT_FORMAT,
        created=get_timestamp(),
        scope=request.split.describe_scope(request.holdout_size, request.removed_classes),
        method=method,
        audit=audited.audit,
        damage=audited.damage,
        model_before=audited.original_digest,
        model_after=audited.model_digest,
        model_retrained=audited.retrained_digest,
        still_held_by=residual_artifacts,
        notes=notes,
        seconds=seconds,
        seed=int(request.split.settings.seed),
        versions=get_versions(*task.list_versioned_packages(request)),
        language=audited.language,
        tensor_sources=audited.tensor_sources,
    )


def audit(
    model: nn.Module | StrPath,
    train: Any = None,
    ids: Any = None,
    *,
    forget_set: Any = None,
    retain_set: Any = None,
    holdout: Any = None,
    before: nn.Module | StrPath | None = None,
    fit: Fit | None = None,
    base: Any = None,
    tokenizer: Any = None,
    seed: int = 0,
    previous: Any = None,
    tolerance: float = 0.1,
    max_damage: float | None = None,
    schema: Schema | None = None,
    options: Options | None = None,
) -> AuditResult:
    """Test whether a forget set is still detectable in a model that any tool has unlearned.

    Args:
        model: The unlearned model, which is not modified. With `tokenizer`, also a Hugging Face name or directory.
        train: The training data, including the forget set, as in `forget`.
        ids: The forget set: indices, a boolean mask, values of the schema's id column, or a selection by column.
        forget_set: In place of `train` and `ids`, for a language model whose training data is not at hand: the
            questions, chats or documents whose facts must be gone, as in `forget`.
        retain_set: With `forget_set`, the rows that the model must have kept. By default `before` generates them.
        holdout: The holdout set: records from the same distribution that the model never saw.
        before: The original model, trained on all of `train`. It shows the attacks' power and the utility drop.
        fit: Your training function, fit(dataset, seed) -> model, which trains reference and shadow models.
        base: The pretrained model from before fine-tuning, its Hugging Face name, or a classifier's state_dict.
        tokenizer: A Hugging Face model's tokenizer or image processor. `train` and `holdout` are then rows or files.
        seed: The seed of the audit. The global random state is left unchanged.
        previous: The result, directory or weights file of an earlier request in this model's lineage.
        tolerance: The largest gap between an attack's score and its control's that may pass.
        max_damage: The largest acceptable drop: by default 0.02 of accuracy, or 0.05 of a language model's utility.
        schema: The id, label and input columns, or a language model's column mapping, where the defaults do not fit.
        options: Less common settings.

    Returns:
        The verdict, with the checks that decide it.

    Raises:
        InputError: An argument is invalid, or does not apply to this kind of model.
    """
    start_time = time.perf_counter()
    task = resolve_task(model, tokenizer, train, schema)
    if not isinstance(task, MethodTask):
        raise InputError(
            f"`audit` has no attacks on {task.kind.with_article}, so it cannot judge what another tool has unlearned. "
            "Run `forget` on the original model, which retrains it exactly."
        )
    with task.create_distributed_context() as distributed:
        settings = RequestConfig.from_arguments(
            task.kind, tolerance=tolerance, max_damage=max_damage, seed=seed, schema=schema, options=options
        )
        validate_checks(settings.options.checks)
        query = LineageQuery(previous, (model, before))
        previous_receipt = find_previous_receipt(query) or find_previous_receipt(LineageQuery(None, (before,)))
        settings = replace(settings, schema=inherit_mapping(settings.schema, previous_receipt))
        inputs = RequestInputs(
            model,
            train,
            ids,
            settings,
            holdout=holdout,
            before=before,
            previous=query,
            fit=fit,
            base=base,
            tokenizer=tokenizer,
            forget_set=forget_set,
            retain_set=retain_set,
        )
        inputs.validate_data_arguments(task.kind)
        with use_seed(derive_seed(seed, PREPARATION_STREAM)):
            request = task.prepare_request(inputs)
        validate_mapping_change(request, previous_receipt)
        request.warn_about_limitations()
        checkpoint, estimator = open_checkpoint(task, request, inputs, "audit"), DurationEstimator(request)
        remainder = "the rest of " if checkpoint.exists() else ""
        report_status(lambda: f"Plan: {remainder}{estimator.describe_audit(is_exact=False)}.")
        if settings.options.cache and estimator.is_audit_long(is_exact=False):
            checkpoint.create()
        with checkpoint.activate():
            audited = run_audit(request, request.model, original=request.original_model, is_exact=False)
        checkpoint.delete()
        report = create_report(
            task,
            request,
            audited,
            method=None,
            residual_artifacts=list(audited.residual_artifacts),
            notes=[*request.split.all_notes, *audited.notes],
            seconds={"audit": time.perf_counter() - start_time},
        )
        report, retrained, receipt = distributed.broadcast_object(report), audited.retrained_model, None
        if retrained is not None and distributed.rank == 0:  # a later request on it must keep this forget set out
            receipt = create_retrained_receipt(request.split, report, ReceiptKey())
            if find_receipt(receipt.model_after) is None:
                store_receipt(receipt)
            store_fingerprints(receipt.model_after, compute_cast_fingerprints(retrained))
        return AuditResult.from_report(
            report, retrained, receipt, tokenizer, task.create_model_format(request, tokenizer)
        )
