"""Tell a regression or multi-label model from a classifier, by its targets and the width of its output."""

import os
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from untrain.data.schema import Schema
from untrain.errors import InputError, format_values, validate_llm_extra
from untrain.kinds.regression.model import find_output_index
from untrain.kinds.regression.records import TargetRecords, Targets, list_label_columns, load_datasets
from untrain.models.classifier import Classifier, copy_module, get_forward_method, repeat_single_index
from untrain.utils.seeding import use_seed

SAMPLE_SIZE, LARGE_SAMPLE_SIZE = 32, 4096
DISTRIBUTION_TOLERANCE = 1e-3


def _may_be_classes(targets: Targets) -> bool:
    """Return whether each row is one of at most two integers, or a distribution over classes such as a one-hot row."""
    if targets.shape[1] == 1:
        return len(np.unique(targets)) <= 2 and bool((targets == targets.round()).all())
    return bool((targets >= 0).all() and np.allclose(targets.sum(1), 1, atol=DISTRIBUTION_TOLERANCE))


def _has_one_output_per_target(module: nn.Module, records: TargetRecords) -> bool:
    batch = records.batch(repeat_single_index(np.arange(len(records))))
    with torch.no_grad():
        output = Classifier(copy_module(module).eval(), 0).forward(batch.inputs)
    return find_output_index(output, len(batch.indices), records.targets.shape[1]) is not None


def _read_sample(dataset: Any, schema: Schema, module: nn.Module, size: int) -> TargetRecords:
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), size)).astype(int)
    return TargetRecords(Subset(dataset, indices.tolist()), "training data", schema, get_forward_method(module))


def _has_class_labels(dataset: Any, schema: Schema, module: nn.Module) -> bool:
    """A dataset that may decode each record is not read completely if a large sample has the labels 0 and 1."""
    if type(dataset) is not TensorDataset and len(dataset) > LARGE_SAMPLE_SIZE:
        targets = _read_sample(dataset, schema, module, LARGE_SAMPLE_SIZE).targets
        if not _may_be_classes(targets) or np.array_equal(np.unique(targets), (0, 1)):
            return _may_be_classes(targets)
    return _may_be_classes(TargetRecords(dataset, "training data", schema, get_forward_method(module)).targets)


def predicts_targets(module: nn.Module, train: Any, schema: Schema) -> bool:
    """If the data or the model fails, return the kind that is known so far, whose validation reports the cause."""
    has_label_columns = is_regression = len(list_label_columns(schema)) > 1
    with use_seed(0):
        try:
            dataset, _, dataset_schema = load_datasets(train, None, schema)
            sample = _read_sample(dataset, dataset_schema, module, SAMPLE_SIZE)
            may_be_classes = _may_be_classes(sample.targets)
            is_regression |= not may_be_classes and bool((sample.targets != sample.targets.round()).any())
            if not _has_one_output_per_target(module, sample):
                return has_label_columns
        except Exception:  # the user's code may fail in any way
            return is_regression
        if not (may_be_classes and _has_class_labels(dataset, dataset_schema, module)):
            return True
    if has_label_columns and isinstance(train, str | os.PathLike):
        raise InputError(
            f"In every row of {train}, the columns {format_values(list_label_columns(schema))} sum to 1, so the model "
            "is a classifier, whose label is one column. Give a column with the index of each row's class."
        )
    return False


def is_configured_for_targets(model: Any) -> bool:
    """Return whether a Hugging Face model, or the one at a path, has a regression or multi-label head."""
    validate_llm_extra()
    from untrain.tasks.classifier import hugging_face  # imports transformers

    return hugging_face.is_classifier(model) and hugging_face.predicts_vectors(hugging_face.read_config(model))
