"""The column values that a request selected: their digests, and their rows in the data of this and later requests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from untrain.data.dataset import RecordIndices
from untrain.data.schema import ColumnKey, Schema
from untrain.data.selection import CLASS_COLUMNS, RecordSet, get_record_ids, get_table_column_names, to_list
from untrain.errors import InputError
from untrain.provenance.id_lookup import fold_email, list_case_variants, list_columns
from untrain.provenance.receipts import ReceiptKey
from untrain.results.receipt import PreviousRequest, Selection, SubjectDigest
from untrain.tables.names import is_id_column_name, normalize_column_name, normalize_value


def _read_values(column: ColumnKey, indices: RecordIndices, train: RecordSet, schema: Schema) -> list[str] | None:
    """Return None if the data has no such column. Receipts store a tuple index as a string."""
    for key in (column, *([int(column)] if str(column).isdecimal() else [])):
        with suppress(InputError):
            return get_record_ids(indices, train, replace(schema, id=key))
    return None


def _iterate_subjects(
    requested: Mapping[ColumnKey, Any], train: RecordSet, schema: Schema, forget_indices: RecordIndices, key: ReceiptKey
) -> Iterator[tuple[SubjectDigest, str]]:
    """Yield each selected subject with its value."""
    for column, values in requested.items():
        if train.label_key is not None and column in (*CLASS_COLUMNS, train.label_key):
            continue  # a class index would shadow the id or the row index with the same digits
        if schema.id is not None and normalize_column_name(column) == normalize_column_name(schema.id):
            continue  # the records have these ids
        record_indices = defaultdict(list)
        for index, value in enumerate(_read_values(column, forget_indices, train, schema) or ()):
            record_indices[fold_email(value)].append(index)
        for value in record_indices.keys() & {fold_email(normalize_value(value)) for value in to_list(values)}:
            yield SubjectDigest(str(column), key.hash_subject(value), record_indices[value]), value


def _match_digests(values: Iterable[str], digests: Set[str], hash_value: Callable[[str], str]) -> dict[str, str]:
    """Return those of `digests` that belong to a case variant of one of `values`, each with that variant."""
    spellings = {variant for value in set(values) for variant in list_case_variants(value)} if digests else set()
    return {digest: spelling for spelling in spellings if (digest := hash_value(spelling)) in digests}


def _group_removed_subjects(chain: list[PreviousRequest]) -> dict[str, set[str]]:
    digests = defaultdict(set)
    for subject in (subject for link in chain for subject in link.list_removed_subjects()):
        digests[subject.column].add(subject.id)
    return digests


def find_subject_rows(chain: list[PreviousRequest], train: RecordSet, schema: Schema, key: ReceiptKey) -> RecordIndices:
    """Return the rows that have, in any letter case, a value of which a request of `chain` removed every row.

    That includes the ids of the requests whose id column is not that of `schema`.
    """
    removed_ids = defaultdict(set)
    for link in chain:
        if link.id_column not in (None, str(schema.id)):
            removed_ids[str(link.id_column)].update(link.list_removed_ids())
    searches = [
        *((*pair, key.hash_subject) for pair in _group_removed_subjects(chain).items()),
        *((*pair, key.hash_id) for pair in removed_ids.items()),
    ]
    indices: list[int] = []
    for column, digests, hash_value in searches:
        values = _read_values(column, np.arange(len(train)), train, schema) or []
        matches = set(map(str.casefold, _match_digests(values, digests, hash_value).values()))
        indices += (index for index, value in enumerate(values) if value.casefold() in matches)
    return np.unique(np.array(indices, np.int64))


def create_selection(
    requested: Mapping[ColumnKey, Any],
    train: RecordSet,
    schema: Schema,
    forget_indices: RecordIndices,
    retain_indices: RecordIndices,
    chain: list[PreviousRequest],
    erased_subjects: Sequence[SubjectDigest] = (),
) -> Selection:
    """Return the `selection` of a receipt whose `records` are those at `forget_indices`.

    Args:
        requested: The values that the request named, by column.
        chain: The earlier requests, whose ids and values are searched for in the retain set too.
        erased_subjects: The subjects whose rows are no longer in `train`, each with empty `records`.
    """
    key = ReceiptKey()
    selected = list(_iterate_subjects(requested, train, schema, forget_indices, key))
    subjects = sorted([*(pair[0] for pair in selected), *erased_subjects], key=lambda item: (item.column, item.id))
    # Only these are known by their digests alone. Matching them costs an HMAC for each retained value.
    hashed_subjects = [*erased_subjects, *(subject for link in chain for subject in link.subjects)]
    id_columns = [] if schema.id is None else [str(schema.id)]
    if not (selected or hashed_subjects) and set(list_columns(chain)) <= set(id_columns):
        return Selection()  # `read_history` has already excluded every row with a removed id
    subject_digests = {subject.id for subject in hashed_subjects if subject.records}
    id_digests = {subject.id for subject in hashed_subjects if not subject.records}
    id_digests.update(record.id for link in chain if link.id_column is not None for record in link.records)
    known_values = {subject.id: value for subject, value in selected}
    if schema.id is not None:
        known_values |= {key.hash_id(name): name for name in get_record_ids(forget_indices, train, schema)}
    named_columns = [*list_columns(chain), *id_columns, *(subject.column for subject in subjects)]
    named_keys, excluded_digests = set(map(normalize_column_name, named_columns)), _group_removed_subjects(chain)

    def find_retained_digests(column: str, values: list[str]) -> list[str]:
        folded_values = set(map(str.casefold, values))
        digests = {digest for digest, value in known_values.items() if value.casefold() in folded_values}
        if normalize_column_name(column) in named_keys:
            digests.update(_match_digests(values, id_digests, key.hash_id))
            digests.update(_match_digests(values, subject_digests - excluded_digests[column], key.hash_subject))
        return sorted(digests)

    # The same value in another column of ids makes a lookup without a column ambiguous.
    other_columns = filter(is_id_column_name, map(str, (*train.column_names, *get_table_column_names(schema))))
    retained = {
        column: find_retained_digests(column, values)
        for column in {normalize_column_name(column): column for column in (*other_columns, *named_columns)}.values()
        if (values := _read_values(column, retain_indices, train, schema)) is not None
    }
    return Selection(subjects, retained)
