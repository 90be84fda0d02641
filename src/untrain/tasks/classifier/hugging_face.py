"""Load a Hugging Face text or image classifier, and encode its data from a file or from rows."""

import copy
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch.utils.data import Subset

from untrain.data.dataset import Records
from untrain.data.labeled_dataset import LABEL_KEY, ClassNames, ImageDataset, LabeledRows
from untrain.data.schema import Schema
from untrain.data.selection import CLASS_COLUMNS, to_list
from untrain.errors import InputError
from untrain.models.causal_lm import get_context_length
from untrain.models.classifier import Classifier
from untrain.models.copies import copy_with_applied_adapters, has_adapter, to_plain_model
from untrain.models.initialization import WeightInitializer, match_base_tensors
from untrain.models.loading import StoredAdapter, from_pretrained, load_pretrained, read_adapter
from untrain.models.weights import get_tensor_state, locate_source
from untrain.tables.readers import find_column, list_column_names, read_table
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.base_source import (
    find_fine_tuning_evidence,
    format_base_option,
    get_adapter_base_name,
    suggest_base_option,
)
from untrain.tasks.classifier.groups import parse_group_columns
from untrain.tasks.classifier.request import CLASS_LABELS, ClassifierRequest, LabelFormat, prepare_classifier_request
from untrain.training.user_fit import Fit

IMAGE_CLASSIFIER_SUFFIX, TEXT_CLASSIFIER_SUFFIX = "ForImageClassification", "ForSequenceClassification"
BASE_SAMPLE_SIZE = 256  # of the training records on which an inferred base is tested


def _get_adapter_architecture(adapter: StoredAdapter) -> str:
    """Return a class name, or its ending, for the model that `adapter` was trained in."""
    if adapter.config.task_type:
        return TEXT_CLASSIFIER_SUFFIX if adapter.config.task_type == "SEQ_CLS" else ""
    if adapter.config.auto_mapping:
        return str(adapter.config.auto_mapping["base_model_class"])
    config = adapter.load_model_config()
    if adapter.label_count is None:
        return str((config.architectures or [""])[0])
    is_image_model = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return IMAGE_CLASSIFIER_SUFFIX if is_image_model else TEXT_CLASSIFIER_SUFFIX


def find_auto_class(name: str) -> str | None:
    """Return the auto class that loads `name`, or None unless it is a classifier or an adapter for one."""
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):  # loading reports the cause
        if adapter := read_adapter(name):
            architecture = _get_adapter_architecture(adapter)
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            architecture = (config.architectures or [""])[0]
        for suffix in (IMAGE_CLASSIFIER_SUFFIX, TEXT_CLASSIFIER_SUFFIX):
            if suffix in architecture:
                return f"AutoModel{suffix}"
    return None


def is_classifier(model: Any) -> bool:
    """Return whether a Hugging Face model, or the one at a path, has a classification architecture."""
    if isinstance(model, str | os.PathLike):
        return find_auto_class(os.fspath(model)) is not None
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
    return any("Classification" in model_class.__name__ for model_class in type(unwrapped).__mro__)


def read_config(model: Any) -> Any:
    """Return the configuration of a classifier, or of the one at a path."""
    if not isinstance(model, str | os.PathLike):
        return model.config
    if (adapter := read_adapter(os.fspath(model))) is None:
        return transformers.AutoConfig.from_pretrained(os.fspath(model), trust_remote_code=False)
    config = adapter.load_model_config()
    config.num_labels = adapter.label_count or config.num_labels
    return config


def predicts_vectors(config: Any) -> bool:
    """Return whether a classification architecture is configured for regression or for several labels."""
    return bool(config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"))


def merge_adapters(model: Any) -> Any:
    """Return `model` if it has no adapter, and otherwise a plain copy whose adapted weights are trainable."""
    if not isinstance(model, torch.nn.Module):
        return model
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError("The model has a learned prompt, which cannot be merged. Remove it, or retrain it.")
    model = copy_with_applied_adapters(model)
    return to_plain_model(model)


def _fit_and_merge(fit: Fit, dataset: Any, seed: int) -> Any:
    return merge_adapters(fit(dataset, seed))


def load_classifier(name: str, device: str | None) -> tuple[Any, Any]:
    """Return the model, and its tokenizer or image processor."""
    auto_class = find_auto_class(name)
    if auto_class is None:
        raise InputError(f"{name} holds no text or image classifier. Give a directory that `save_pretrained` wrote.")
    model, preprocessor = load_pretrained(name, auto_class, "auto", device)
    if has_adapter(model) and getattr(model.config, "pad_token_id", 0) is None:
        # A decoder finds the last token by this id, and an adapter does not store it.
        model.config.pad_token_id = preprocessor.pad_token_id
    return model, preprocessor


def _load_if_path(model: Any) -> Any:
    return load_classifier(os.fspath(model), None)[0] if isinstance(model, str | os.PathLike) else model


def load_base_weights(base: Any) -> Any:
    """For a name or a directory, return the tensors that its files contain: the backbone's, and a classifier's head."""
    if isinstance(base, torch.nn.Module) and has_adapter(base) and not hasattr(base, "peft_config"):
        raise InputError(
            "`base` has adapter layers, so it is a part of an adapted model. Fine-tuning changes a model in place: "
            "load the pretrained weights again, and pass those."
        )
    if not isinstance(base, str | os.PathLike):
        return merge_adapters(base)
    model, missing_names = from_pretrained(str(base), find_auto_class(str(base)) or "AutoModel", "auto", "cpu")
    state = get_tensor_state(merge_adapters(model))
    return {name: tensor for name, tensor in state.items() if name not in missing_names}


@dataclass(frozen=True)
class _PaddingCollator:
    """Pads as `tokenizer.pad` does, with one array assignment for each column."""

    tokenizer: Any

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        pad_values = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}
        lengths = np.array([len(row["input_ids"]) for row in rows])
        is_token = np.arange(lengths.max()) < lengths[:, None]  # [rows, max length]
        is_token, batch = np.fliplr(is_token) if self.tokenizer.padding_side == "left" else is_token, {}
        for name in (name for name in rows[0] if name != LABEL_KEY):
            batch[name] = np.full(is_token.shape, pad_values.get(name, 0), np.int64)
            batch[name][is_token] = [token for row in rows for token in row[name]]
        batch[LABEL_KEY] = np.array([row[LABEL_KEY] for row in rows])
        return {name: torch.from_numpy(column) for name, column in batch.items()}


@dataclass(frozen=True)
class PretrainedDataReader:
    """`preprocessor` is the model's tokenizer or image processor."""

    model: Any
    preprocessor: Any
    schema: Schema

    def __post_init__(self) -> None:
        if not self.is_image_model and self.preprocessor.pad_token_id is None:
            raise InputError("The tokenizer has no pad token, so texts cannot share a batch. Set the one of training.")

    @property
    def is_image_model(self) -> bool:
        return not isinstance(self.preprocessor, transformers.PreTrainedTokenizerBase)

    @property
    def classes(self) -> ClassNames:
        return ClassNames([name for _, name in sorted(self.model.config.id2label.items())])

    def read_rows(self, source: Any, role: str) -> LabeledRows:
        return LabeledRows.from_source(source, role, self.schema, images=self.is_image_model)

    def encode_labels(self, rows: LabeledRows) -> list[Any]:
        if predicts_vectors(config := self.model.config):
            raise InputError(
                f"The model does {config.problem_type or 'regression'}, and this needs one class for each record. "
                "Such a model can only be retrained, by `forget`."
            )
        return self.classes.encode_labels(rows.get_column(rows.label_column), f"the {rows.role}")

    def create_dataset(self, rows: LabeledRows) -> Any:
        labels = self.encode_labels(rows)
        if self.is_image_model:
            return ImageDataset(
                rows, labels, self.preprocessor, "L" if getattr(self.model.config, "num_channels", 3) == 1 else "RGB"
            )
        max_length = min(self.preprocessor.model_max_length, get_context_length(self.model) or 1 << 20)
        if max_length != self.preprocessor.model_max_length and "roberta" in self.model.config.model_type:
            max_length -= 2  # its first two position embeddings are reserved
        # A tokenizer keeps its last truncation settings, and would be saved with them.
        encoded = copy.deepcopy(self.preprocessor)(*rows.get_texts(), truncation=True, max_length=max_length)
        return [
            {name: encoded[name][index] for name in encoded} | {LABEL_KEY: label} for index, label in enumerate(labels)
        ]

    def create_schema(self, train: LabeledRows) -> Schema:
        columns = {name: train.get_column(name) for name in list_column_names(train.rows)}
        table = columns | ({} if self.schema.table is None else dict(self.schema.table))
        return replace(
            self.schema,
            label=LABEL_KEY,
            inputs=None,
            table=table,
            collate=None if self.is_image_model else _PaddingCollator(self.preprocessor),
        )

    def resolve_selection(self, ids: Any, train: LabeledRows) -> Any:
        """Convert the class names in a selection to class indices."""
        if not isinstance(ids, Mapping):
            return ids
        class_columns = {train.label_column, *(set(CLASS_COLUMNS) - set(list_column_names(train.rows)))}
        selection = {key: values for key, values in ids.items() if key not in class_columns}
        if len(selection) < len(ids):
            classes = [label for key in ids if key in class_columns for label in to_list(ids[key])]
            selection[LABEL_KEY] = self.classes.encode_labels(classes, "the request")
        return selection


@dataclass(frozen=True)
class _BaseChoice:
    """Either the `weights` of a base, with its `name` if it has one, or a `hint` on the option that would give one."""

    weights: Any = None
    name: str | None = None
    hint: str | None = None
    notes: tuple[str, ...] = ()


def _infer_base(original: Any, merged: Any, dataset: Any, schema: Schema) -> _BaseChoice:
    """`merged` is `original` with any adapters merged, and `dataset` has its training records."""
    if (name := get_adapter_base_name(original)) is None:
        return _BaseChoice(hint=suggest_base_option(original))
    if predicts_vectors(merged.config):  # the test of the named base compares class scores
        return _BaseChoice(hint=f"If {name} never saw these records, pass {format_base_option(name)}.")
    model = Classifier(merged, merged.config.num_labels)
    evidence: str | None = "which is not on this machine, or does not fit the model"
    with suppress(InputError):
        if locate_source(name) is not None:  # a name that the user did not give starts no download
            weights = load_base_weights(name)
            indices = range(0, len(dataset), math.ceil(len(dataset) / BASE_SAMPLE_SIZE))
            sample = Records(Subset(dataset, indices), "training data", schema, merged.forward)
            evidence = find_fine_tuning_evidence(name, WeightInitializer.from_base(model, weights).base, model, sample)
    if evidence is None:
        note = f"`base` is {name}, which the adapter names. It is assumed not to have been trained on these records."
        return _BaseChoice(weights, name, notes=(note,))
    return _BaseChoice(
        hint=f"The adapter names {name} as its base, {evidence}. If that never saw these records, pass "
        f"{format_base_option(name)}; otherwise pass the model from before it."
    )


def _unfreeze_new_weights(merged: Any, base_weights: Any) -> None:
    """PEFT also freezes the layers that the base's files lack, such as a pooler. Nothing else could explain those."""
    base_names = match_base_tensors(merged, base_weights)
    for name, weight in merged.named_parameters():
        weight.requires_grad_(weight.requires_grad or name not in base_names)


def prepare_pretrained_request(
    inputs: RequestInputs,
    reader_type: type[PretrainedDataReader] = PretrainedDataReader,
    label_format: LabelFormat = CLASS_LABELS,
) -> ClassifierRequest:
    """Merge any adapters and encode the rows, and then prepare the request as for a plain module."""
    loaded, options = _load_if_path(inputs.model), inputs.settings.options
    original = loaded if inputs.before is inputs.model else _load_if_path(inputs.before)
    model = merge_adapters(loaded)
    before = model if original is loaded else merge_adapters(original)
    reader = reader_type(model, inputs.tokenizer, inputs.settings.schema)
    train = reader.read_rows(inputs.train, "training data")
    holdout = None if inputs.holdout is None else reader.read_rows(inputs.holdout, "holdout")
    if holdout and isinstance(names := parse_group_columns(options.by), list) and names:
        table = read_table(holdout.rows)
        options = replace(options, by={name: table[find_column(table, name)] for name in names})
    dataset, schema, base = reader.create_dataset(train), reader.create_schema(train), _BaseChoice()
    if inputs.base is not None:
        name = os.fspath(inputs.base) if isinstance(inputs.base, str | os.PathLike) else None
        base = _BaseChoice(load_base_weights(inputs.base), name)
    elif isinstance(before, transformers.PreTrainedModel):
        base = _infer_base(original, before, dataset, schema)
    if base.weights is not None and model is not loaded:
        _unfreeze_new_weights(model, base.weights)
    encoded_inputs = RequestInputs(
        model=model,
        before=before,
        holdout=holdout and reader.create_dataset(holdout),
        base=base.weights,
        settings=replace(inputs.settings, schema=schema, options=options),
        train=dataset,
        ids=reader.resolve_selection(inputs.ids, train),
        previous=inputs.previous,
        fit=None if inputs.fit is None else partial(_fit_and_merge, inputs.fit),
    )
    texts = None if reader.is_image_model else [rows.get_texts() for rows in (train, holdout) if rows is not None]
    request = prepare_classifier_request(encoded_inputs, texts, label_format)
    return replace(
        request,
        split=request.split.with_notes(*base.notes),
        initializer=replace(request.initializer, base_hint=base.hint),
        caller_model=inputs.model,
        class_names=tuple(reader.classes.names),
        base_name=base.name,
    )
