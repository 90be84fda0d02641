"""Read and validate a request on an estimator, before any training."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammainc
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError, format_count, format_values
from untrain.kinds.base import RetrainingRequest
from untrain.kinds.estimator.files import resolve_estimator
from untrain.kinds.estimator.layout import resolve_layout
from untrain.kinds.estimator.prediction import predict_batch, predict_rows
from untrain.kinds.estimator.records import TableRecords, read_source
from untrain.kinds.estimator.state import compute_state_digest, is_booster
from untrain.kinds.metrics import TargetKind
from untrain.provenance.store import find_receipt
from untrain.provenance.verification import summarize_error
from untrain.tasks.base import RequestInputs
from untrain.tasks.data_split import DataSplit, create_data_split, drop_holdout_overlap
from untrain.training.user_fit import sample_evenly

COINCIDENCE_LEVEL = 0.01
PROBE_ROW_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class EstimatorRequest(RetrainingRequest):
    """`model` is a copy of `caller_model` if there is a `fit`. `probe_models` holds the result of its probe run."""

    train: TableRecords
    holdout: TableRecords | None
    caller_model: Any
    probe_models: list[Any] = field(default_factory=list)

    @property
    def probe_indices(self) -> RecordIndices:
        return sample_evenly(self.split.retain_indices, PROBE_ROW_COUNT)


def validate_estimator(model: Any, role: str) -> None:
    name = type(model).__name__
    if is_booster(model):
        raise InputError(
            f"{role} is a Booster, which does not keep all settings of its training. Train it through the library's "
            "scikit-learn interface, such as XGBClassifier or LGBMRegressor, and give that object."
        )
    if not (hasattr(model, "__sklearn_tags__") and (is_classifier(model) or is_regressor(model))):
        raise InputError(
            f"{role} is a {name}, which is no scikit-learn classifier or regressor, so its utility cannot be compared. "
            "Give the whole pipeline, with its final predictor."
        )
    try:
        check_is_fitted(model)
    except NotFittedError as error:
        raise InputError(f"{role} is a {name} that is not fitted. Give the trained model.") from error


def _group_by_key(keys: list[bytes], indices: RecordIndices) -> dict[bytes, list[int]]:
    groups = defaultdict(list)
    for index in indices.tolist():
        groups[keys[index]].append(index)
    return groups


def _is_coincidence(train: TableRecords, indices: RecordIndices, match_count: int, query_count: int) -> bool:
    """Return whether `match_count` of `query_count` rows could equal rows at `indices` as often as those do each other.

    Rows with one fingerprint belong to one person, so they count once.
    """
    if match_count == 0:
        return True
    keys = pd.Series({train.fingerprints[index]: train.anonymous_keys[index] for index in indices.tolist()})
    if train.layout.subject is None:
        keys = pd.Series([train.anonymous_keys[index] for index in indices.tolist()])
    return bool(gammainc(match_count, query_count * keys.duplicated(keep=False).mean()) >= COINCIDENCE_LEVEL)


def _find_copies_of_others(train: TableRecords, queries: RecordIndices, candidates: RecordIndices) -> list[list[int]]:
    """Return the equal rows under other ids, unless different people often have equal rows in this table."""
    groups = _group_by_key(train.anonymous_keys, candidates)
    copies = [groups.get(train.anonymous_keys[index], []) for index in queries.tolist()]
    keys = {train.anonymous_keys[index] for index in queries.tolist()}
    return [[] for _ in copies] if _is_coincidence(train, candidates, len(keys & groups.keys()), len(keys)) else copies


def _describe_coincidences(train: TableRecords, split: DataSplit) -> list[str]:
    retained = {train.anonymous_keys[index] for index in split.retain_indices.tolist()}
    uncopied = split.forget_indices[split.retained_copy_counts == 0].tolist()
    if not (count := sum(train.anonymous_keys[index] in retained for index in uncopied)):
        return []
    return [
        f"Other people have the same features and label as {format_count(count, 'record')} of the forget set. That is "
        "as common as among the retained rows, so their rows are not taken for copies, and stay."
    ]


def _read_holdout(source: Any, model: Any, train: TableRecords, split: DataSplit) -> tuple[TableRecords, list[str]]:
    table = read_source(source, "holdout")
    holdout = TableRecords(source, table, model, train.layout, train.class_names)
    training_keys, all_indices = set(train.anonymous_keys), np.arange(len(train))
    is_in_train = np.array([key in training_keys for key in holdout.anonymous_keys])
    if _is_coincidence(train, all_indices, int(is_in_train.sum()), len(holdout)):
        return holdout, []
    indices, notes = drop_holdout_overlap(is_in_train, split.settings)
    return TableRecords(None, table.iloc[indices], model, train.layout, train.class_names), notes


def _validate_labels(request: EstimatorRequest) -> None:
    train, model = request.train, request.model
    targets, labels = train.targets[request.split.retain_indices], train.layout.labels
    if request.target_kind is TargetKind.MULTI_LABEL and not np.isin(targets, (0, 1)).all():
        raise InputError(f"The columns {format_values(labels)} have other values than 0 and 1. Give binary labels.")
    if request.target_kind is TargetKind.CLASS and len(unknown := np.unique(targets[targets >= len(model.classes_)])):
        raise InputError(
            f"The column {labels[0]!r} has {format_values((train.class_names[index] for index in unknown), 4)}, and "
            f"the model's classes are {format_values(np.asarray(model.classes_).tolist())}. A refit would predict "
            "other labels than the model does. Name the column that it was trained on, with --label or "
            "untrain.Schema(label=...), and encode the labels as they were then."
        )


def validate_predictions(request: EstimatorRequest, model: Any, role: str) -> None:
    """The table may have gained rows that the original model rejects, but it must accept some."""
    try:
        if np.isnan(predict_rows(model, request.train, request.probe_indices)).all():
            predict_batch(model, request.train, request.probe_indices)
    except Exception as error:
        raise InputError(
            f"{role} cannot predict {format_values(request.train.layout.labels)} from the training data: "
            f"{summarize_error(error)}. Give the columns with the types that it was trained on, as a DataFrame or a "
            "Parquet file, and name one label for each of its outputs."
        ) from error


def prepare_estimator_request(inputs: RequestInputs) -> EstimatorRequest:
    if inputs.tokenizer is not None:
        raise InputError("`tokenizer` is for Hugging Face models, and would be ignored for an estimator. Omit it.")
    model = resolve_estimator(inputs.model)
    validate_estimator(model, "The model")
    digest = compute_state_digest(model)
    recipe = receipt.recipe if (receipt := find_receipt(digest)) else inputs.previous_recipe
    table = read_source(inputs.train, "training data")
    layout = resolve_layout(model, table, inputs.settings.schema, inputs.ids, recipe.settings if recipe else {})
    if layout.subject is not None and layout.subject not in table:
        raise InputError(
            f"The earlier requests told people apart by the column {layout.subject!r}, and without it their rows "
            "cannot be recognized and kept out. Add that column to the training data."
        )
    if layout.target_kind is TargetKind.CLASS and np.ndim(model.classes_[0]):
        raise InputError("The model has several outputs. Name each label column, with --label or Schema(label=[...]).")
    train = TableRecords(inputs.train, table, model, layout)
    find_copies = partial(_find_copies_of_others, train)
    split = create_data_split(train, inputs.ids, inputs.previous, [digest], inputs.settings, find_copies)
    holdout, notes = None, _describe_coincidences(train, split)
    if inputs.holdout is not None:
        holdout, holdout_notes = _read_holdout(inputs.holdout, model, train, split)
        notes += holdout_notes
    if recipe and recipe.trainer == "fit" and inputs.fit is None:
        notes.append("The previous request trained with `fit`, and this one fitted a clone, without its arguments.")
    request = EstimatorRequest(
        split=split.with_notes(*notes),
        model=model,
        caller_model=model,
        train=train,
        holdout=holdout,
        target_kind=layout.target_kind,
        fit=inputs.fit,
        class_names=tuple(train.class_names),
    )
    _validate_labels(request)
    validate_predictions(request, model, "The model")
    return request if inputs.fit is None else replace(request, model=copy.deepcopy(model))
