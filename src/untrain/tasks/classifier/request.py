"""Read and validate a request on a classifier, before any training."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Subset

from untrain.data.dataset import RecordIndices, Records, convert_tables
from untrain.data.fingerprints import get_dataset_size
from untrain.data.near_duplicates import NearDuplicateFinder, Texts
from untrain.data.selection import list_required_columns
from untrain.errors import InputError, format_count, warn_user
from untrain.models.classifier import Classifier, get_forward_method
from untrain.models.classifier_inspection import (
    inspect_model,
    supports_channels_last,
    supports_mixed_precision,
    validate_records,
)
from untrain.models.cloning import NOT_PRIVATE_NOTE, uses_opacus
from untrain.models.initialization import WeightInitializer
from untrain.models.logit_cache import LogitCache
from untrain.models.weights import compute_weights_digest, get_tensor_state
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.groups import HoldoutGroups, parse_group_columns, read_holdout_groups
from untrain.tasks.classifier.holdout_warnings import list_holdout_warnings
from untrain.tasks.classifier.tensor_inventory import TensorInventory
from untrain.tasks.data_split import DataSplit, create_data_split, drop_holdout_overlap
from untrain.tasks.options import RequestConfig
from untrain.training.fit_fingerprint import compute_code_fingerprint
from untrain.training.sisa import Ensemble
from untrain.training.user_fit import FitRunner

MAX_UTILITY_RECORDS = 10_000  # of the retain set, if there is no holdout
MAX_TRAINING_RECORDS = 20_000_000
MAX_HOLDOUT_SCORES = 100_000_000  # holdout records × classes


@dataclass(frozen=True, kw_only=True)
class ClassifierRequest:
    split: DataSplit
    model: Classifier
    caller_model: nn.Module  # as it was passed, which is what a ledger recorded
    original_model: Classifier | None  # trained on the forget set
    original_digest: str | None
    train: Records
    holdout: Records | None
    groups: HoldoutGroups | None
    initializer: WeightInitializer
    fit: FitRunner | None
    fit_fingerprint: str | None  # the cache key of `fit`, taken before its first call; None disables the cache
    class_names: tuple[str, ...] = ()
    base_name: str | None = None  # the Hugging Face name or the directory of `base`

    @property
    def forget_indices(self) -> RecordIndices:
        return self.split.forget_indices

    @property
    def retain_indices(self) -> RecordIndices:
        return self.split.retain_indices

    @property
    def settings(self) -> RequestConfig:
        return self.split.settings

    @property
    def holdout_size(self) -> int:
        return 0 if self.holdout is None else len(self.holdout)

    @property
    def has_trainable_weights(self) -> bool:
        return bool(self.model.trainable())

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.model.module, Ensemble)

    @cached_property
    def inventory(self) -> TensorInventory:
        return TensorInventory(self.model, self)

    def find_weight_copies(self) -> dict[str, str]:
        """Return the source of each tensor that copies another. No architecture of transformers has one."""
        is_from_transformers = type(self.model.module).__module__.startswith("transformers.")
        return {} if is_from_transformers else dict(ChainMap(*self.inventory.weight_copies))

    @cached_property
    def logit_cache(self) -> LogitCache:
        return LogitCache()

    @cached_property
    def removed_classes(self) -> list[int]:
        labels = self.train.labels
        return list(map(int, np.setdiff1d(labels[self.forget_indices], labels[self.retain_indices])))

    @cached_property
    def utility_rows(self) -> tuple[Records, RecordIndices]:
        """The records on which accuracy is measured: the holdout's retained classes, or else the retain set."""
        if self.holdout is None:
            return self.train, self.retain_indices[:: math.ceil(len(self.retain_indices) / MAX_UTILITY_RECORDS)]
        return self.holdout, np.flatnonzero(np.isin(self.holdout.labels, self.train.labels[self.retain_indices]))

    @property
    def majority_class_accuracy(self) -> float:
        records, indices = self.utility_rows
        return float(np.bincount(records.labels[indices]).max() / len(indices))

    def warn_about_limitations(self, *, is_exact: bool = False) -> None:
        if self.holdout is None:
            warn_user(
                "There is no holdout, so membership inference has no non-members to compare with, and only an exact "
                "method can pass. Damage will be measured on training records."
            )
        elif self.holdout.determinism is not self.train.determinism:
            warn_user(
                "Only one of the training data and the holdout is augmented, so they cannot be checked for overlap, "
                "and only an exact method can pass on single records."
            )
        elif not is_exact:
            indices = self.forget_indices[~np.isin(self.train.labels[self.forget_indices], self.removed_classes)]
            for message in list_holdout_warnings(self.train, indices, self.holdout, has_fit=self.fit is not None):
                warn_user(message)
        self.split.warn_about_copies()


@dataclass(frozen=True)
class LabelFormat:
    """How the labels of a module's records, and the outputs that predict them, are read. By default as classes."""

    records_type: type[Records] = Records
    request_type: type[ClassifierRequest] = ClassifierRequest
    inspect_model: Callable[..., Classifier] = inspect_model
    validate_records: Callable[[Any, Any, str], None] = validate_records


CLASS_LABELS = LabelFormat()


def _validate_modules(modules: Sequence[Any]) -> None:
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise InputError(
                "A copy of a DistributedDataParallel model would wait for other ranks. Pass its `.module`."
            )
        if not isinstance(module, nn.Module):
            raise InputError(f"A model is a {type(module).__name__}. Load its weights into a torch.nn.Module.")


def _validate_holdout_size(holdout: Any, class_count: int) -> None:
    if (size := get_dataset_size(holdout, "holdout")) * class_count > MAX_HOLDOUT_SCORES:
        raise InputError(
            f"The audit stores a score for each holdout record and class, and {size:,} × {class_count:,} are too "
            f"many. Give a random {MAX_HOLDOUT_SCORES // class_count:,} of the records."
        )


def _select_holdout_indices(
    holdout: Records, split: DataSplit, finder: NearDuplicateFinder
) -> tuple[RecordIndices, list[str]]:
    """Drop duplicates of training records and near duplicates of forget records. Return the rest, and notes."""
    train_fingerprints = set(split.fingerprints)
    is_in_train = np.array([fingerprint in train_fingerprints for fingerprint in holdout.fingerprints])
    indices, notes = drop_holdout_overlap(is_in_train, split.settings)
    offset = len(split.fingerprints)  # `finder` indexes the holdout after the training data
    near_duplicates = set().union(*finder.find_among(split.forget_indices, offset + indices))
    if len(near_duplicates) == len(indices):
        raise InputError(
            "Every record of the holdout is a copy or a near duplicate of a training record, which would hide a "
            "leak. Give unseen ones."
        )
    if near_duplicates:
        indices = np.setdiff1d(indices, np.array(list(near_duplicates)) - offset)
        notes.append(f"Left out of the holdout: {format_count(len(near_duplicates), 'near duplicate')} of the request.")
    return indices, notes


def _inspect_original_model(
    before: nn.Module, classifier: Classifier, train: Records, label_format: LabelFormat
) -> Classifier:
    original = label_format.inspect_model(before, train, "original model", template=classifier)
    if original.class_count != classifier.class_count:
        raise InputError(
            f"The original model scores {original.class_count} classes and the model {classifier.class_count}, so "
            "their scores cannot be compared. Pass as `before` the model that this one was made from."
        )
    return original


def prepare_classifier_request(
    inputs: RequestInputs, texts: Sequence[Texts] | None = None, label_format: LabelFormat = CLASS_LABELS
) -> ClassifierRequest:
    """`texts` has the raw texts of the training data and then of the holdout, if a tokenizer produced the inputs."""
    model, before, options = inputs.model, inputs.before, inputs.settings.options
    modules = [model] if before is None or before is model else [model, before]
    _validate_modules(modules)
    train_data, holdout_data, schema = convert_tables(inputs.train, inputs.holdout, inputs.settings.schema)
    if options.by is not None and holdout_data is None:
        raise InputError("`by` names groups of the holdout, and there is none. Give one, or leave `by` out.")
    group_columns = list(map(str, parse_group_columns(options.by)))
    columns, forward = [*list_required_columns(inputs.ids, schema), *group_columns], get_forward_method(model)
    if (size := get_dataset_size(train_data, "training data")) > MAX_TRAINING_RECORDS:
        raise InputError(
            f"The training data has {size:,} records, and untrain keeps a digest of each in memory, up to "
            f"{MAX_TRAINING_RECORDS:,}. Give the forget set with a random sample of the other records."
        )
    train = label_format.records_type(train_data, "training data", schema, forward, columns)
    classifier = label_format.inspect_model(model, train, "model")
    classifier = replace(classifier, channels_last=supports_channels_last(classifier, train))
    if label_format is CLASS_LABELS:  # a predicted value needs more than the three digits of bfloat16
        classifier = replace(classifier, gpu_optimized=supports_mixed_precision(classifier, train))
    digests = [compute_weights_digest(get_tensor_state(module)) for module in modules]
    holdout = groups = None
    if holdout_data is not None:
        _validate_holdout_size(holdout_data, classifier.class_count)
        holdout = label_format.records_type(holdout_data, "holdout", schema, forward, group_columns)
        label_format.validate_records(classifier, holdout, "model")

    finder, settings = NearDuplicateFinder(train, holdout, texts), replace(inputs.settings, schema=schema)
    split = create_data_split(train, inputs.ids, inputs.previous, digests, settings, finder.find_among)
    if uses_opacus(model):
        split = split.with_notes(NOT_PRIVATE_NOTE)
    if holdout is not None:
        holdout_indices, notes = _select_holdout_indices(holdout, split, finder)
        split = split.with_notes(*notes)
        if options.by is not None:
            groups, notes = read_holdout_groups(holdout, holdout_indices, train, inputs.ids, split)
            split = split.with_notes(*notes)
        if len(holdout_indices) < len(holdout):
            holdout = label_format.records_type(
                Subset(holdout.dataset, holdout_indices.tolist()), "holdout", schema, forward
            )

    initializer = WeightInitializer.from_base(classifier, inputs.base)
    original_model = original_digest = fit = None
    if before is not None:
        original_model = (
            classifier if before is model else _inspect_original_model(before, classifier, train, label_format)
        )
        original_digest = digests[-1]
    if inputs.fit is not None:
        fit = FitRunner(inputs.fit, classifier, train, tuple(modules), original_digest, base=initializer.base)
    request = label_format.request_type(
        split=split,
        model=classifier,
        caller_model=model,
        original_model=original_model,
        original_digest=original_digest,
        train=train,
        holdout=holdout,
        groups=groups,
        initializer=initializer,
        fit=fit,
        fit_fingerprint=compute_code_fingerprint(inputs.fit) if options.cache else None,
    )
    if len(request.utility_rows[1]) == 0:
        raise InputError(
            "The holdout has no record of a retained class, so damage cannot be measured. Give one with all classes."
        )
    return request
