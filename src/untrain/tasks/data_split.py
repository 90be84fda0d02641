"""Split the training data into the forget set and the retain set, and filter the holdout set, for either task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from untrain.data.dataset import RecordIndices
from untrain.data.selection import RecordSet, SelectedRecords, get_record_ids, select_records
from untrain.data.text_dataset import TextRecords
from untrain.errors import InputError, format_count, format_values, warn_user
from untrain.provenance.history import RequestHistory, locate_request, read_history
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.subjects import create_selection
from untrain.provenance.supersession import KeyedRows
from untrain.results.receipt import PreviousRequest, Selection, SubjectDigest
from untrain.results.unlearning import RequestScope
from untrain.tasks.options import RequestConfig

# Maps (query indices, candidate indices) to the near duplicates of each query among the candidates.
DuplicateFinder = Callable[[RecordIndices, RecordIndices], list[list[int]]]


class RecordSelector(ABC):
    """As `ids`, it selects the forget set once the training data and the chain of earlier requests are known."""

    @abstractmethod
    def select(self, rows: KeyedRows, chain: list[PreviousRequest]) -> SelectedRecords: ...


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """The forget set and the retain set of a request. Records of earlier requests are in neither."""

    model_digest: str
    fingerprints: list[bytes]  # of every training record
    forget_indices: RecordIndices
    retain_indices: RecordIndices
    retained_copy_counts: RecordIndices  # for each forget record, its duplicates and near duplicates in the retain set
    ids: list[str]  # of the forget records
    retained_ids: set[str]  # the `ids` that also occur in the retain set
    selected_by: str
    history: RequestHistory
    settings: RequestConfig
    notes: tuple[str, ...]
    has_training_data: bool = True  # if not, the indices refer to `forget_set` followed by the retain set
    is_retain_set_generated: bool = False
    selection: Selection = field(default_factory=Selection)
    reader_details: dict[str, Any] = field(default_factory=dict)  # how a language model's rows were read

    @property
    def erased_subject_count(self) -> int:
        """The subjects with rows that the training data no longer has. The forget set may then be empty."""
        return sum(not subject.records for subject in self.selection.subjects)

    @property
    def copied_record_count(self) -> int:
        return int(np.count_nonzero(self.retained_copy_counts))

    @property
    def is_retain_set_contaminated(self) -> bool:
        """Whether the retain set has copies of the forget set, or may hold the records of an earlier request."""
        return bool(self.copied_record_count or self.history.unreadable_reason)

    @property
    def previous_forget_indices(self) -> RecordIndices:
        """The records that only earlier requests removed."""
        return np.setdiff1d(self.history.removed_indices, self.forget_indices)

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *self.history.notes]

    def with_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def warn_about_copies(self) -> None:
        if self.copied_record_count:
            warn_user(
                f"The retain set has copies of {format_count(self.copied_record_count, 'record')} in the forget set, "
                "which will not count as removed. Add the copies with Options(take_copies=True) or --take-copies."
            )

    def describe_scope(self, holdout_size: int, removed_classes: list[int]) -> RequestScope:
        return RequestScope(
            selected_by=self.selected_by,
            forgotten=len(self.forget_indices),
            retained=len(self.retain_indices),
            holdout=holdout_size,
            whole_classes=removed_classes,
            with_retained_copies=self.copied_record_count,
            forgotten_earlier=len(self.previous_forget_indices),
            has_training_data=self.has_training_data,
            is_retain_set_generated=self.is_retain_set_generated,
        )


def _find_copies(
    keys: list[bytes], forget_indices: RecordIndices, retain_indices: RecordIndices, find_similar: DuplicateFinder
) -> list[set[int]]:
    """Return the retained duplicates and near duplicates of each forget record."""
    if len(forget_indices) == 0:
        return []
    duplicates: dict[bytes, set[int]] = {keys[index]: set() for index in forget_indices}
    for index in retain_indices.tolist():
        if keys[index] in duplicates:
            duplicates[keys[index]].add(index)
    similar = find_similar(forget_indices, retain_indices)
    return [duplicates[keys[index]].union(near) for index, near in zip(forget_indices, similar, strict=True)]


def create_data_split(
    train: RecordSet,
    ids: Any,
    previous: Any,
    digests: list[str],
    settings: RequestConfig,
    find_similar: DuplicateFinder,
    copy_keys: list[bytes] | None = None,
    *,
    has_training_data: bool = True,
) -> DataSplit:
    """Select the forget set, and exclude the records of earlier requests from the retain set.

    Args:
        previous: A `LineageQuery`, or the user's argument.
        digests: The model's digest, followed by the original model's if that is another one.
        copy_keys: Keys that are equal for duplicate records. By default their fingerprints.
    """
    notes, keys, schema = [], copy_keys or train.fingerprints, settings.schema
    rows, branch = KeyedRows(train, schema, ReceiptKey()), settings.options.branch
    selected = None if isinstance(ids, RecordSelector) else SelectedRecords(*select_records(ids, train, schema))
    history = read_history(previous, digests, rows, branch=branch, has_training_data=has_training_data)
    if selected is None:
        if history.unreadable_reason:
            raise InputError(history.unreadable_reason)
        selected = ids.select(rows, history.chain)
    history = locate_request(history, previous, digests, rows, selected, branch=branch)
    forget_indices = np.union1d(selected.indices, history.added_indices)
    retain_indices = np.setdiff1d(np.arange(len(train)), np.union1d(forget_indices, history.removed_indices))
    copies = _find_copies(keys, forget_indices, retain_indices, find_similar)
    if settings.options.take_copies and (copy_indices := sorted(set().union(*copies))):
        notes.append(f"Copies added to the request: {len(copy_indices):,}.")
        forget_indices = np.union1d(forget_indices, copy_indices)
        retain_indices = np.setdiff1d(retain_indices, copy_indices)
        copies = _find_copies(keys, forget_indices, retain_indices, find_similar)
    if len(retain_indices) == 0:
        raise InputError(
            f"The request leaves none of the {len(train):,} training records, so the retain set is empty. "
            "Check the ids, or delete the model."
        )
    if copy_indices := sorted(set().union(*copies)):
        notes.append(f"The retained rows at {format_values(copy_indices)} are near duplicates of the forget set.")
    if selected.erased_ids:
        notes.append(
            f"The request also has {format_count(len(selected.erased_ids), 'id')} with rows that the training data no "
            "longer has. Those rows were not trained on, and could not be scored or searched for near duplicates."
        )
    forget_ids = get_record_ids(forget_indices, train, schema)
    retain_ids = [] if schema.id is None else get_record_ids(retain_indices, train, schema)
    requested = ids if isinstance(ids, Mapping) else {}
    erased = [SubjectDigest(str(schema.id), digest, []) for digest in selected.erased_ids]
    return DataSplit(
        model_digest=digests[0],
        fingerprints=train.fingerprints,
        forget_indices=forget_indices,
        retain_indices=retain_indices,
        retained_copy_counts=np.array(list(map(len, copies)), np.int64),
        ids=forget_ids,
        retained_ids=set(forget_ids).intersection(retain_ids),
        selected_by=selected.description if has_training_data else "a forget set, without training data",
        history=history,
        settings=settings,
        notes=tuple(notes),
        selection=create_selection(requested, train, schema, forget_indices, retain_indices, history.chain, erased),
        has_training_data=has_training_data,
        reader_details=train.describe_reader() if isinstance(train, TextRecords) else {},
    )


def drop_holdout_overlap(is_in_train: NDArray[np.bool_], settings: RequestConfig) -> tuple[RecordIndices, list[str]]:
    """Return the indices of the holdout records that are not in the training data, and a note if any are."""
    overlap_count = int(is_in_train.sum())
    if is_in_train.all() or (overlap_count and not settings.options.drop_overlap):
        raise InputError(
            f"The holdout overlaps the training data in {overlap_count:,} of its {len(is_in_train):,} records, at "
            f"{format_values(np.flatnonzero(is_in_train).tolist(), 5)}. Training records in the holdout would hide a "
            "leak. Give unseen ones, or drop these with Options(drop_overlap=True) or --drop-overlap."
        )
    note = f"Left out of the holdout: {format_count(overlap_count, 'record')} also in the training data."
    return np.flatnonzero(~is_in_train), [note] if overlap_count else []
