"""Let a request on an exact result start from the `base` that the result was trained from."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from untrain.auditing.api import PREPARATION_STREAM
from untrain.auditing.base_checks import BASE_ARTIFACT
from untrain.errors import InputError, warn_user
from untrain.models.weights import read_weights
from untrain.provenance.discovery import LineageQuery, find_previous_receipt
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.recipes import compute_multiset_digest, restore_base_rounding
from untrain.results.exactness import Recipe
from untrain.results.receipt import Receipt
from untrain.tasks.base import RequestInputs, Task
from untrain.tasks.model_format import resolve_weights_file
from untrain.tasks.previous_columns import inherit_mapping, validate_mapping_change
from untrain.tasks.receipts import get_base_state, list_retained_keys
from untrain.tasks.sources import is_function_source
from untrain.utils.seeding import derive_seed, use_seed


def _prepare_seeded(task: Task[Any], inputs: RequestInputs) -> Any:
    with use_seed(derive_seed(inputs.settings.seed, PREPARATION_STREAM)):
        return task.prepare_request(inputs)


def _has_recorded_base(request: Any, recipe: Recipe) -> bool:
    return restore_base_rounding(get_base_state(request), recipe.base_digest) is not None


def _is_retain_set_unchanged(request: Any, receipt: Receipt, recipe: Recipe) -> bool:
    """It is if the request has only rows that were added or erased since, as in a queue."""
    split = request.split
    if not (receipt.retrained_from and receipt.model_after == split.model_digest and split.has_training_data):
        return False
    if recipe.retained_count != len(split.retain_indices):
        return False
    return compute_multiset_digest(list_retained_keys(request), ReceiptKey()) == recipe.retained_digest


def prepare_with_previous_recipe(task: Task[Any], inputs: RequestInputs, query: LineageQuery) -> Any:
    """Return the task's request. Without `base`, it has the previous request's, if that is still the same model."""
    receipt = find_previous_receipt(query)
    inputs = replace(inputs, settings=replace(inputs.settings, schema=inherit_mapping(inputs.settings.schema, receipt)))
    request = _prepare_with_base(task, inputs, None if receipt is None else receipt.recipe)
    validate_mapping_change(request, receipt)
    if receipt is None or receipt.recipe is None:
        return request
    # The evidence against a `base` came from the original model, which a retrained one cannot replace.
    is_same_base = _has_recorded_base(request, receipt.recipe)
    is_rejected = is_same_base and BASE_ARTIFACT in receipt.still_held_by
    history = replace(request.split.history, has_new_base=not is_same_base, is_base_rejected=is_rejected)
    if _is_retain_set_unchanged(request, receipt, receipt.recipe):
        history = replace(history, is_retain_set_unchanged=True)
        if getattr(request, "fit", None) is not None:
            request = replace(request, fit=replace(request.fit, original_digest=None))
    return replace(request, split=replace(request.split, history=history))


def _prepare_with_base(task: Task[Any], inputs: RequestInputs, recipe: Recipe | None) -> Any:
    inputs = replace(inputs, previous_recipe=recipe)
    source = recipe.sources.get("base") if recipe else None
    if recipe is None or source is None or inputs.base is not None or is_function_source(source):
        return _prepare_seeded(task, inputs)
    with suppress(InputError):  # an error that is not caused by `base` is raised again below
        base = read_weights(resolve_weights_file(source)) if inputs.tokenizer is None else source
        request = _prepare_seeded(task, replace(inputs, base=base))
        # The files may since have been overwritten by a model that was trained on the forget set.
        if _has_recorded_base(request, recipe):
            return replace(request, base_name=source)
    request = _prepare_seeded(task, inputs)
    warn_user(
        f"The previous request started from {source}, which cannot be loaded or has other weights now, so it is not "
        "used. Pass that model as `base` or --base."
    )
    return request
