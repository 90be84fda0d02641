"""`verify --reproduce`: train an exact result again from its recipe, and compare the weights (docs/verifying.md)."""

import math
import os
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.errors import InputError, format_count, format_values, validate_llm_extra
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weights import StateDict, compute_weights_digest, read_weights
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, find_receipt_key, read_receipt
from untrain.provenance.recipes import compute_base_digest, compute_content_keys, describe_environment
from untrain.provenance.retain_set import find_retain_set, restore_row_order
from untrain.provenance.supersession import KeyedRows
from untrain.provenance.verification import CONFIG_FILES
from untrain.results.audit import Verdict
from untrain.results.exactness import TensorSource, get_part_noun
from untrain.results.provenance import (
    SOURCE_FLAGS,
    Reproduction,
    ReproductionStatus,
    explain_irreproducible,
    list_required_sources,
)
from untrain.results.receipt import Receipt
from untrain.tables.directories import is_existing_source
from untrain.tasks.classifier.reproduction import load_plain_classifier, load_pretrained_classifier
from untrain.tasks.model_format import resolve_weights_file
from untrain.tasks.options import Options
from untrain.tasks.previous_columns import inherit_mapping
from untrain.tasks.registry import load_registered_task
from untrain.tasks.reproduction import Reproducer, ReproductionInputs
from untrain.tasks.sources import fill_columns, is_function_source
from untrain.training.workers import FixedThreadTask
from untrain.utils.seeding import use_seed

MAX_THREAD_COUNT = 1024
ARGUMENT_DESCRIPTIONS = {
    "train": "the training data",
    "model": "a model of the result's architecture",
    "base": "the model that the training started from",
    "fit": "the training function",
}


def _resolve_argument(name: str, receipt: Receipt, *, is_trusted: bool) -> str:
    """Return the recorded file or Hugging Face name of an argument that the caller omitted."""
    assert receipt.recipe is not None
    source = receipt.recipe.sources.get(name)
    if source is None:
        cause = "The request received it as an object, so the receipt names no file."
    elif not is_trusted:
        cause = f"The receipt names {source!r}, which is not loaded, since its signature cannot be checked."
    elif is_function_source(source):
        cause = f"The request loaded it with {source}, which only the command line calls."
    elif Path(source).is_absolute() and not is_existing_source(Path(source)):
        cause = f"The request read it from {source}, which no longer exists."
    else:
        return source
    raise InputError(
        f"The reproduction needs {ARGUMENT_DESCRIPTIONS[name]}. {cause} Pass `{name}`, or {SOURCE_FLAGS[name]}."
    )


def _load_reproducer(inputs: ReproductionInputs) -> Reproducer:
    base = inputs.base
    if isinstance(base, str | os.PathLike) and Path(base).resolve().is_relative_to(inputs.directory.resolve()):
        raise InputError(f"`base` is {base}, which is the result itself. Give the model from before fine-tuning.")
    is_pretrained = any((inputs.directory / name).is_file() for name in CONFIG_FILES)
    if not is_pretrained and isinstance(base, str | os.PathLike):
        inputs = replace(inputs, base=read_weights(resolve_weights_file(base)))
    if inputs.recipe.task is not None:
        reproducer: Reproducer = load_registered_task(inputs.recipe.task).load_reproducer(inputs)
        return reproducer
    if not is_pretrained:
        return load_plain_classifier(inputs, resolve_weights_file(inputs.directory))
    validate_llm_extra()
    from untrain.tasks.causal_lm.reproduction import load_causal_lm
    from untrain.tasks.classifier.hugging_face import find_auto_class

    return (load_pretrained_classifier if find_auto_class(str(inputs.directory)) else load_causal_lm)(inputs)


def _find_differing_tensors(expected: StateDict, actual: StateDict) -> list[str]:
    """Compare bytes, after a cast to the dtypes of `expected`: PEFT loads an adapter in float32."""

    def is_equal(first: Tensor, second: Tensor | None) -> bool:
        if second is None:
            return False
        return compute_weights_digest({"": first}) == compute_weights_digest({"": second.to(first.dtype)})

    return [name for name, tensor in expected.items() if not is_equal(tensor, actual.get(name))]


def _compute_relative_distance(saved: StateDict, reproduced: StateDict, base: StateDict) -> float | None:
    """Return ‖saved − reproduced‖ / ‖reproduced − base‖. A tensor that `base` lacks is measured from zero."""
    distance = change = 0.0
    for name, tensor in reproduced.items():
        if tensor.is_floating_point() and name in saved and saved[name].shape == tensor.shape:
            values = tensor.double()
            distance += float((saved[name].to(values) - values).square().sum())
            change += float((values - base[name].to(values) if name in base else values).square().sum())
    return math.sqrt(distance / change) if change and math.isfinite(distance) else None


def _list_environment_differences(inputs: ReproductionInputs, reproducer: Reproducer) -> list[str]:
    """The version of Python itself is ignored, since it changes no arithmetic."""
    recorded, current = (
        inputs.receipt.versions | inputs.recipe.environment,
        describe_environment(reproducer.saved_module),
    )
    for package in inputs.receipt.versions.keys() - {"python"}:
        try:
            current[package] = version(package)
        except (PackageNotFoundError, ValueError):
            current[package] = "not installed"
    names = (name for name in recorded if name in current and recorded[name] != current[name])
    return [f"{name}: {recorded[name]} then, {current[name]} now" for name in names]


def _select_rows(
    inputs: ReproductionInputs, reproducer: Reproducer, key: ReceiptKey | None
) -> tuple[RecordIndices, bool] | Reproduction:
    """Return the retain set and whether its order is the one that matters, or else the outcome without training."""
    receipt, recipe, row_count = inputs.receipt, inputs.recipe, len(reproducer.records)
    retained = format_count(recipe.retained_count, "row")
    if key is None:
        if row_count == recipe.retained_count:
            return np.arange(row_count), not recipe.depends_on_row_order
        return Reproduction(
            ReproductionStatus.INCONCLUSIVE,
            f"The data has {format_count(row_count, 'row')}, and the retain set had {retained}. Without the receipt's "
            "key the removed rows cannot be identified. Give data that has exactly the retained rows.",
        )
    content_keys = compute_content_keys(reproducer.records)
    rows = KeyedRows(reproducer.records, reproducer.schema, key)
    indices, is_match = find_retain_set(receipt, recipe, rows, content_keys)
    if not is_match:
        detail = f"it has {format_count(len(indices), 'row')}, and the retain set had {retained}"
        if len(indices) == recipe.retained_count:
            detail = f"it has {retained}, as the retain set had, but an input or a label differs"
        return Reproduction(
            ReproductionStatus.FAILED,
            f"The data is not what the result was trained on: without the removed rows {detail}. Give the data as it "
            "was at the time of the request, with the same columns and preprocessing.",
        )
    if not recipe.depends_on_row_order:
        return indices, True
    ordered = restore_row_order(recipe, receipt.model_after, indices, content_keys)
    return (indices, False) if ordered is None else (ordered, True)


def _check_base(inputs: ReproductionInputs, reproducer: Reproducer, *, is_base_given: bool) -> str | None:
    """Return why `base` rules out a reproduction, on any hardware."""
    base, saved = reproducer.base_state, reproducer.get_state(reproducer.saved_module)
    if inputs.base is None:
        return None
    if compute_base_digest(base) != inputs.recipe.base_digest:
        if not is_base_given:  # the request may have changed the model after loading it, as by adding tokens
            raise InputError(
                f"The receipt names {inputs.base} as `base`, which does not have the weights that the request used. "
                f"Pass those as `base`, or {SOURCE_FLAGS['base']}."
            )
        name = f" ({inputs.base})" if isinstance(inputs.base, str | os.PathLike) else ""
        return (
            f"`base` does not have the weights that the receipt records{name}. Give the model that the request used, "
            "as `base` or --base."
        )
    claimed = (name for name in inputs.list_tensors(TensorSource.BASE) if name in saved and name in base)
    if names := [name for name in claimed if not has_equal_values(saved[name], base[name])]:
        return f"The receipt says that {format_values(names, 3)} equal `base`, and the saved tensors do not."
    return None


def _describe_success(inputs: ReproductionInputs, tensor_count: int) -> str:
    constants, verdict = inputs.list_tensors(TensorSource.CONSTANT), inputs.receipt.verdict
    trainer = "`fit`" if inputs.recipe.trainer == "fit" else "the recipe"
    rows, noun = format_count(inputs.recipe.retained_count, "retained row"), get_part_noun(inputs.recipe)
    finding = f"Training with {trainer} on the {rows} gave every saved {noun} bit for bit ({tensor_count:,} in all)."
    if constants and inputs.recipe.trainer == "classifier":
        finding += f" The constants {format_values(constants, 3)} came from the model's definition."
    if verdict is not Verdict.EXACT:
        finding += f" The request's verdict is still {verdict}: result.json has the reason."
    return finding


def _train_and_compare(
    inputs: ReproductionInputs, reproducer: Reproducer, indices: RecordIndices, *, is_ordered: bool
) -> Reproduction:
    module = reproducer.train_model(indices)
    saved, reproduced = reproducer.get_state(reproducer.saved_module), reproducer.get_state(module)
    differing = _find_differing_tensors(saved, reproduced)
    outcome = Reproduction(
        status=ReproductionStatus.REPRODUCED,
        finding=_describe_success(inputs, len(saved)),
        tensor_count=len(saved),
        identical_count=len(saved) - len(differing),
        base_count=len(saved) - len(_find_differing_tensors(saved, reproducer.base_state)),
        relative_distance=_compute_relative_distance(saved, reproduced, reproducer.base_state) if differing else 0.0,
        differences=_list_environment_differences(inputs, reproducer),
    )
    if not differing:
        return outcome
    status = ReproductionStatus.INCONCLUSIVE
    is_deterministic = not inputs.recipe.depends_on_row_order and inputs.device == "cpu"
    if outcome.differences:
        cause = "The hardware or the versions differ, which changes the rounding. Only the recorded ones can settle it."
    elif not is_deterministic and _find_differing_tensors(
        reproduced, reproducer.get_state(reproducer.train_model(indices))
    ):
        cause = "A second run gave other weights again, so the training is not deterministic and cannot confirm them."
    elif not is_ordered:
        cause = "The training may depend on the row order, which is not stored here. Give the original order."
    else:
        status, cause = ReproductionStatus.FAILED, "So the saved weights are not what this recipe and this data give."
        cause = f"The environment is the recorded one. {cause}"
    finding = f"Training again gave other values for {format_values(differing, 3)}. {cause}"
    return replace(outcome, status=status, finding=finding, agreement=reproducer.measure_agreement(module, indices))


def _reproduce(inputs: ReproductionInputs, key: ReceiptKey | None, is_base_given: bool) -> Reproduction:
    with use_seed(0):
        reproducer = _load_reproducer(inputs)
        if problem := _check_base(inputs, reproducer, is_base_given=is_base_given):
            return Reproduction(ReproductionStatus.FAILED, problem)
        if isinstance(selection := _select_rows(inputs, reproducer, key), Reproduction):
            return selection
        return _train_and_compare(inputs, reproducer, selection[0], is_ordered=selection[1])


def reproduce_result(
    directory: Path, *, schema: Schema | None = None, options: Options | None = None, **arguments: Any
) -> Reproduction:
    """Reproduce the intact result in `directory`. `arguments` are those of `verify` that are not None."""
    receipt = read_receipt(directory / RECEIPT_FILE)
    key = find_receipt_key(receipt)
    if reason := explain_irreproducible(receipt):
        return Reproduction(ReproductionStatus.UNAVAILABLE, reason)
    recipe, schema = receipt.recipe, schema or Schema()
    assert recipe is not None
    is_base_given = "base" in arguments
    for name in list_required_sources(recipe):
        if name not in arguments:
            arguments[name] = _resolve_argument(name, receipt, is_trusted=key is not None)
    inputs = ReproductionInputs(
        directory=directory,
        receipt=receipt,
        recipe=recipe,
        train=arguments["train"],
        model=arguments.get("model"),
        base=arguments.get("base") if recipe.base_digest else None,
        fit=arguments.get("fit"),
        schema=inherit_mapping(replace(schema, **fill_columns(schema, recipe.sources)), receipt),
        options=options or Options(),
    )
    threads = recipe.environment.get("threads", "")
    thread_count = int(np.clip(int(threads), 1, MAX_THREAD_COUNT)) if threads.isdecimal() else 1
    outcome: Reproduction = FixedThreadTask(_reproduce, thread_count)(inputs, key, is_base_given)
    return outcome
