"""Converts command-line flags to the arguments of `forget` and `audit`. A flag overrides the model function's dict."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

import untrain
from untrain.cli.declaration import unescape_newlines
from untrain.cli.user_code import call_model_function
from untrain.data.column_mapping import parse_mapping_options
from untrain.data.dataset import read_dataset
from untrain.data.fingerprints import is_table
from untrain.data.schema import Schema
from untrain.data.selection import select_records
from untrain.data.text_dataset import TextRecords
from untrain.data.text_sources import KnowledgeRows
from untrain.errors import InputError, format_values, validate_llm_extra
from untrain.methods import resolve_method
from untrain.models.training_config import Training
from untrain.models.weights import read_weights
from untrain.parallel.launcher import get_world_size, validate_single_process
from untrain.provenance.discovery import LineageQuery, find_previous_receipt
from untrain.provenance.history import find_result_directory
from untrain.provenance.receipts import RECEIPT_FILE
from untrain.tables.ids import read_ids
from untrain.tasks.base import Task
from untrain.tasks.data_split import RecordSelector
from untrain.tasks.model_format import resolve_weights_file
from untrain.tasks.options import Options, TaskKind
from untrain.tasks.previous_columns import inherit_mapping
from untrain.tasks.registry import find_registered_task, resolve_task
from untrain.tasks.sources import CommandOptions, describe_columns, format_source, is_function_source
from untrain.unlearning.method_selection import validate_inexact_method

FILE_SUFFIXES = (".py", ".pt", ".pth", ".safetensors")
TRAINING_FIELDS = {field.name for field in fields(Training)}
OPTIONS_FIELDS = {field.name for field in fields(Options)}
# For each flag that is not named like the argument that it sets: that argument.
FLAG_ARGUMENTS = dict.fromkeys([*TRAINING_FIELDS, "keep_adapter", "entropy"], "training") | {
    "no_cache": "cache",
    "column_map": "columns",
}


def _select_keys(values: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def _detect_hub_task_kind(name: str) -> TaskKind:
    validate_llm_extra()
    from untrain.tasks.classifier.hugging_face import find_auto_class

    return TaskKind.CAUSAL_LM if find_auto_class(name) is None else TaskKind.CLASSIFIER


def _validate_flags(flags: dict[str, Any], task_kind: TaskKind, model: str, *, is_hub_model: bool) -> None:
    ignored = [name for name in flags if FLAG_ARGUMENTS.get(name, name) in task_kind.unsupported_arguments]
    if "weights" in flags and (is_hub_model or task_kind is TaskKind.CAUSAL_LM):
        ignored.append("weights")
    if ignored:
        names = format_values(f"--{name.replace('_', '-')}" for name in sorted(ignored))
        raise InputError(f"{names} would be ignored for {task_kind.with_article}. Omit it.")
    if "device" in flags and not is_hub_model:
        raise InputError(f"--device would be ignored, since {model} loads the model. Set the device there.")


def _validate_keys(arguments: dict[str, Any], model: str) -> None:
    known = {name for function in (untrain.forget, untrain.audit) for name in inspect.signature(function).parameters}
    if unknown := [name for name in arguments if name not in known]:
        raise InputError(
            f"{model} returned the key {format_values(unknown)}, which untrain would ignore. "
            f"It reads {format_values(sorted(known), 30)}."
        )


def _configure_method(method: Any, flags: dict[str, Any]) -> Any:
    settings = _select_keys(flags, ["rate"])
    if "entropy" in flags:
        settings["entropy"] = untrain.methods.Entropy()
    resolved: Any = resolve_method(method)
    if unknown := [f"--{name}" for name in settings if not hasattr(resolved, name)]:
        raise InputError(f"The method {resolved.name} has no use for {format_values(unknown)}. Give another --method.")
    return replace(resolved, **settings)


def _parse_class_weights(text: str) -> str | dict[str, float]:
    """Parse the value of --class-weights: "balanced", or CLASS=WEIGHT pairs separated by commas."""
    if text.strip() == "balanced":
        return "balanced"
    try:
        pairs = [pair.rsplit("=", 1) for pair in text.split(",")]
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError as error:
        raise InputError(
            f"--class-weights {text!r} gives no weight for each class. Write balanced, or pairs such as 0=1,1=12.5."
        ) from error


def _build_options(options: Options, flags: dict[str, Any]) -> Options:
    changes, training = _select_keys(flags, OPTIONS_FIELDS), _select_keys(flags, TRAINING_FIELDS)
    if "keep_adapter" in flags:
        training["merge"] = False
    if "no_cache" in flags:
        changes["cache"] = False
    if "class_weights" in flags:
        changes["class_weights"] = _parse_class_weights(flags["class_weights"])
    if "template" in flags:
        changes["template"] = unescape_newlines(flags["template"])
    if "general" in flags:
        changes["general"] = {f"{number}. {Path(file).stem}": file for number, file in enumerate(flags["general"], 1)}
    return replace(options, training=replace(options.training, **training), **changes)


def parse_column_key(name: str, *, has_column_names: bool) -> str | int:
    """Return a column's name, or its index if the records are tuples."""
    return int(name) if name.strip().isdecimal() and not has_column_names else name.strip()


def build_schema(schema: Schema, flags: dict[str, Any], parse_column: Callable[[str], str | int]) -> Schema:
    changes: dict[str, Any] = {}
    if "id_column" in flags:
        changes["id"] = parse_column(flags["id_column"])
    if "label" in flags:
        labels = list(map(parse_column, [flags["label"]] if isinstance(flags["label"], str) else flags["label"]))
        changes["label"] = labels[0] if len(labels) == 1 else labels
    if flags.get("inputs"):
        changes["inputs"] = [parse_column(name) for name in flags["inputs"].split(",")]
    if flags.get("column_map"):
        changes["columns"] = parse_mapping_options(flags["column_map"])
    return replace(schema, **changes)


def parse_selection(flags: dict[str, Any], schema: Schema, parse_column: Callable[[str], str | int]) -> Any:
    """Return the forget set that --ids or --where selects, or None if neither is set."""
    if isinstance(flags.get("ids"), RecordSelector):  # of a queue
        return flags["ids"]
    if flags.get("ids") and "where" in flags:
        raise InputError("Both --ids and --where were given, so the forget set is ambiguous. Give one.")
    if flags.get("ids"):
        return read_ids(Path(flags["ids"]), None if schema.id is None else str(schema.id))
    conditions: dict[str | int, list[str]] = {}
    for condition in flags.get("where", ()):
        column, separator, value = condition.partition("=")
        if not separator:
            raise InputError(f"--where {condition!r} has no value. Write it as COLUMN=VALUE.")
        conditions.setdefault(parse_column(column), []).append(value)
    return conditions or None


def _read_tensor_datasets(arguments: dict[str, Any], flags: dict[str, Any]) -> dict[str, str]:
    """Read --train and --holdout into `arguments`, and update its schema and `by` for the loaded tensors.

    Returns:
        The columns that were read, as an entry of `Recipe.sources`.
    """
    schema = arguments["schema"]
    label, id_column = (None if key is None else str(key) for key in (schema.label, schema.id))
    inputs = None if schema.inputs is None else [str(key) for key in schema.inputs]
    for role, file in _select_keys(flags, ["train", "holdout"]).items():
        suffix = "_train" if role == "train" else "_test"
        # Passing `inputs` on makes the holdout set use the training file's column order.
        arguments[role], columns, inputs = read_dataset(
            Path(file), label=label, inputs=inputs, id_column=id_column, suffix=suffix
        )
        if role == "train":
            labels = {label: arguments[role].tensors[-1]} if label else {}
            arguments["schema"] = Schema(id=schema.id, table={**columns, **labels})
        elif "by" in flags and set(flags["by"]) <= set(columns):
            arguments["options"] = replace(arguments["options"], by=_select_keys(columns, flags["by"]))
    return describe_columns(Schema(id_column, label, inputs)) if "train" in flags else {}


def _list_sources(model: str, returned: dict[str, Any], flags: dict[str, Any]) -> dict[str, str]:
    """Return the entries of `Recipe.sources` for what the function `model` has `returned`, and for the flags."""
    names = [name for name in ("train", "base", "fit") if not isinstance(returned.get(name), str | PathLike | None)]
    if returned and returned.get("tokenizer") is None:
        names.append("model")
    if getattr(returned.get("schema"), "collate", None) is not None:
        names.append("schema")
    if getattr(returned.get("options"), "loss", None) is not None:
        names.append("options")
    sources = dict.fromkeys(["request", *names] if names else [], model) | _select_keys(flags, ["train", "base"])
    return {name: format_source(source) for name, source in sources.items()}


def _validate_data_flags(arguments: dict[str, Any], task_kind: TaskKind) -> None:
    has_train, has_ids, has_forget_set, has_retain_set = (
        arguments.get(name) is not None for name in ("train", "ids", "forget_set", "retain_set")
    )
    if has_forget_set and task_kind is not TaskKind.CAUSAL_LM:
        raise InputError(
            f"--forget-set is for language models. For {task_kind.with_article}, give --train with --ids or --where."
        )
    if has_forget_set and (has_train or has_ids):
        raise InputError(
            "--forget-set replaces --train, --ids and --where, so with one of them the forget set is ambiguous. Give "
            "--train with --ids or --where if the training data is at hand, and otherwise --forget-set alone."
        )
    if has_retain_set and not has_forget_set:
        raise InputError("--retain-set needs --forget-set. With --train, every row that is not selected is retained.")
    if not (has_train or has_forget_set):
        hint = " If it is not at hand, give --forget-set FILE." if task_kind is TaskKind.CAUSAL_LM else ""
        raise InputError(f'There is no training data. Give --train FILE, or return "train" from a function.{hint}')
    if has_train and not has_ids:
        raise InputError("There is no forget set, so nothing to forget. Give --ids FILE or --where COLUMN=VALUE.")


def _load_hub_causal_lm(arguments: dict[str, Any], name: str, device: str | None) -> None:
    from untrain.tasks.causal_lm.validation import load_for_training

    # Validate the method and the data first, since a model can take minutes to load.
    method = resolve_method(arguments.get("method", "auto"))
    previous_receipt = find_previous_receipt(LineageQuery(arguments.get("previous")))
    arguments["schema"] = inherit_mapping(arguments["schema"], previous_receipt)
    columns = arguments["schema"].columns
    if "forget_set" in arguments:
        validate_inexact_method(method)
        for role in arguments.keys() & {"forget_set", "retain_set"}:
            arguments[role] = KnowledgeRows.from_source(arguments[role], role.replace("_", " "), columns)
    else:
        arguments["train"] = TextRecords(arguments["train"], "training data", columns)
        if not isinstance(arguments["ids"], RecordSelector):
            select_records(arguments["ids"], arguments["train"], arguments["schema"])
    if "holdout" in arguments:
        arguments["holdout"] = TextRecords(arguments["holdout"], "holdout", columns)
    arguments["model"], arguments["tokenizer"] = load_for_training(name, device, arguments["options"].training)


def _load_hub_classifier(arguments: dict[str, Any], name: str, device: str | None) -> None:
    from untrain.tasks.classifier.hugging_face import load_classifier

    arguments["model"], arguments["tokenizer"] = load_classifier(name, device)
    if isinstance(arguments.get("before"), str):
        arguments["before"], _ = load_classifier(arguments["before"], device)


def _load_model_argument(model: str, flags: dict[str, Any]) -> tuple[dict[str, Any], Task[Any] | None, TaskKind]:
    """Return the arguments that MODEL gives, with its task and kind. A Hugging Face name has no task yet."""
    if not is_function_source(model):
        if task := find_registered_task(model):
            return {"model": model}, task, task.kind
        if not Path(model).is_file() and Path(model).suffix not in FILE_SUFFIXES:
            return {}, None, _detect_hub_task_kind(model)
    arguments = call_model_function(model)
    parse_column = partial(parse_column_key, has_column_names="train" in flags)
    schema = build_schema(arguments.get("schema") or Schema(), flags, parse_column)
    task = resolve_task(
        arguments["model"], arguments.get("tokenizer"), flags.get("train", arguments.get("train")), schema
    )
    return arguments, task, task.kind


def build_arguments(function: Callable[..., Any], model: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `function`, which is `untrain.forget` or `untrain.audit`.

    A flag that is named like a parameter of `function`, or like a field of `Options` or `Training`, sets it.
    """
    flags = {name: value for name, value in flags.items() if value is not None and value is not False}
    arguments, task, task_kind = _load_model_argument(model, flags)
    is_hub_model, is_registered = task is None, task is not None and task.name is not None
    if task_kind is not TaskKind.CAUSAL_LM:
        validate_single_process(f"A request on {task_kind.with_article}", get_world_size())
    _validate_flags(flags, task_kind, model, is_hub_model=is_hub_model)
    _validate_keys(arguments, model)
    sources = _list_sources(model, arguments if is_function_source(model) else {}, flags)
    # With a tokenizer, the library reads data files and loads other models from their paths itself.
    has_tokenizer = is_hub_model or arguments.get("tokenizer") is not None
    parameters = inspect.signature(function).parameters
    arguments |= _select_keys(flags, parameters.keys() - {"ids"})

    if ".py" in Path(flags.get("before", "")).name:
        arguments["before"] = call_model_function(flags["before"])["model"]
    elif "before" in flags and task and not has_tokenizer:
        arguments["before"] = task.load_weights(arguments["model"], flags["before"])
    if "base" in flags and task_kind is not TaskKind.CAUSAL_LM and not is_hub_model:
        if ".py:" in flags["base"]:
            arguments["base"] = call_model_function(flags["base"])["model"]
        elif not has_tokenizer:
            arguments["base"] = read_weights(resolve_weights_file(flags["base"]))
    if "weights" in flags and task:
        arguments["model"] = task.load_weights(arguments["model"], flags["weights"])
    if "rate" in flags or "entropy" in flags:
        arguments["method"] = _configure_method(arguments.get("method", "auto"), flags)

    parse_column = partial(
        parse_column_key, has_column_names=has_tokenizer or "train" in flags or is_table(arguments.get("train"))
    )
    schema = arguments["schema"] = build_schema(arguments.get("schema") or Schema(), flags, parse_column)
    arguments["options"] = _build_options(arguments.get("options") or Options(), flags)
    if not (has_tokenizer or is_registered):  # a registered kind reads its own files
        sources |= _read_tensor_datasets(arguments, flags)
    arguments["options"] = CommandOptions(**_select_keys(vars(arguments["options"]), OPTIONS_FIELDS), sources=sources)
    if (selection := parse_selection(flags, schema, parse_column)) is not None:
        arguments["ids"] = selection
    _validate_data_flags(arguments, task_kind)

    if is_hub_model:
        if (Path(model) / RECEIPT_FILE).is_file():
            arguments.setdefault("previous", Path(model))
        load_model = _load_hub_causal_lm if task_kind is TaskKind.CAUSAL_LM else _load_hub_classifier
        load_model(arguments, model, flags.get("device"))
    elif arguments.get("previous") is None and isinstance(arguments["model"], nn.Module):
        source = Path(flags.get("weights") or model.rpartition(":")[0])
        arguments["previous"] = find_result_directory(arguments["model"], source)
    return _select_keys(arguments, parameters)
