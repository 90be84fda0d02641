"""Build the receipt of a request, and list the artifacts that still contain its forget set."""

import math
from typing import Any

from untrain.errors import format_count
from untrain.models.weights import StateDict, get_tensor_state
from untrain.provenance.lineage import BRANCH_DETAIL
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.recipes import (
    compute_base_digest,
    compute_content_keys,
    compute_multiset_digest,
    describe_environment,
)
from untrain.results.audit import Verdict
from untrain.results.exactness import Recipe
from untrain.results.receipt import RECEIPT_FORMAT, TRAINING_DATA_KEY, Receipt, RecordDigest
from untrain.results.unlearning import MethodRun, ResidualArtifact, UnlearningReport
from untrain.tasks.base import RequestInputs, Task
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.data_split import DataSplit
from untrain.tasks.sources import collect_sources
from untrain.training.retraining.base import Retraining

RETAINED_SAMPLE_SIZE = 32


def list_default_residual_artifacts(split: DataSplit) -> list[ResidualArtifact]:
    data_name = "training data" if split.has_training_data else "forget set, and the data that taught its facts"
    descriptions = [
        "The earlier model, with its checkpoints, exports and backups",
        f"The {data_name}, which untrain does not change",
    ]
    if record_count := split.copied_record_count:
        descriptions.append(f"The new model, through retained copies of {format_count(record_count, 'record')}")
    return [ResidualArtifact(description, None) for description in descriptions]


def get_lineage_details(split: DataSplit) -> dict[str, Any]:
    """Return the entries of `MethodRun.details` that later requests read: the branch, the reader, a lack of data."""
    details: dict[str, Any] = {} if split.history.branch is None else {BRANCH_DETAIL: split.history.branch}
    details |= split.reader_details
    return details if split.has_training_data else details | {TRAINING_DATA_KEY: False}


def get_base_state(request: Any) -> StateDict:
    """Return the tensors of `base` by their names in the model, or nothing if the request has no base."""
    if isinstance(request, ClassifierRequest):
        return request.initializer.base
    if hasattr(request, "base_state"):  # of a registered kind of model
        return dict(request.base_state)
    return {} if request.base is None else get_tensor_state(request.base)


def list_retained_keys(request: Any) -> list[bytes]:
    """Return the content key of each retained row, in the order of the training data."""
    content_keys = compute_content_keys(request.train)
    return [content_keys[index] for index in request.split.retain_indices]


def create_recipe(inputs: RequestInputs, request: Any, retraining: Retraining, model: Any, task: Task[Any]) -> Recipe:
    """Return what `verify --reproduce` needs to train `model` again, and to recognize the inputs."""
    return Recipe(
        trainer=retraining.trainer,
        settings=dict(retraining.settings),
        seed=int(inputs.settings.seed),
        retained_count=len(request.split.retain_indices),
        retained_digest=compute_multiset_digest(list_retained_keys(request), ReceiptKey()),
        base_digest=compute_base_digest(get_base_state(request)),
        environment=describe_environment(model),
        sources=collect_sources(inputs, request, task),
        task=task.name,
    )


def _sample_retained_digests(split: DataSplit, key: ReceiptKey) -> list[str]:
    """A request without training data passes on the sample of the last request that had it."""
    if not split.has_training_data:
        return list(split.history.retained_sample)
    sample_indices = split.retain_indices[:: math.ceil(len(split.retain_indices) / RETAINED_SAMPLE_SIZE)]
    return [key.hash_row(split.fingerprints[index]) for index in sample_indices]


def _build_receipt(split: DataSplit, report: UnlearningReport, key: ReceiptKey, **model_fields: Any) -> Receipt:
    """`model_fields` are the fields that depend on which of the report's models the receipt describes."""
    records = [
        RecordDigest(
            id=key.hash_id(record_id),
            row=key.hash_row(split.fingerprints[index]),
            copy_retained=bool(copy_count),
            id_retained=record_id in split.retained_ids,
        )
        for record_id, index, copy_count in zip(
            split.ids, split.forget_indices, split.retained_copy_counts, strict=True
        )
    ]
    id_column = split.settings.schema.id
    return Receipt(
        format=RECEIPT_FORMAT,
        created=report.created,
        seed=report.seed,
        tolerance=report.audit.tolerance,
        key_id=key.id,
        id_column=None if id_column is None else str(id_column),
        records=records,
        selection=split.selection,
        retained_sample=_sample_retained_digests(split, key),
        earlier=split.history.chain,
        versions=report.versions,
        **model_fields,
    )


def create_receipt(split: DataSplit, report: UnlearningReport, key: ReceiptKey) -> Receipt:
    """Return the receipt for the unlearned model of a `forget` call."""
    assert report.damage
    return _build_receipt(
        split,
        report,
        key,
        verdict=report.audit.verdict,
        damaged=report.damage.damaged,
        method=report.method,
        max_damage=report.damage.max_damage,
        model_before=report.model_before,
        model_after=report.model_after,
        model_retrained=report.model_retrained,
        still_held_by=report.still_held_by,
        tensor_sources=report.tensor_sources,
        recipe=report.recipe,
    )


def create_retrained_receipt(split: DataSplit, report: UnlearningReport, key: ReceiptKey) -> Receipt:
    """Return the receipt for the retrained model that an audit offers, as if a `retrain` request had produced it."""
    return _build_receipt(
        split,
        report,
        key,
        verdict=Verdict.EXACT,
        damaged=False,
        method=MethodRun(name="retrain", settings={}, passes=None, budget=None, details=get_lineage_details(split)),
        max_damage=split.settings.max_damage,
        model_before=report.model_before or report.model_after,
        model_after=report.model_retrained,
        model_retrained=None,
        still_held_by=[*list_default_residual_artifacts(split), *split.history.ledgers],
    )
