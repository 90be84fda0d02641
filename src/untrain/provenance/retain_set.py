"""Find the retain set of a receipt in data that may have been reordered, and may still have the removed rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from untrain.data.dataset import RecordIndices
from untrain.data.selection import get_record_ids
from untrain.errors import InputError
from untrain.provenance.receipts import ReceiptKey, get_home_directory, shorten_digest
from untrain.provenance.recipes import compute_multiset_digest
from untrain.provenance.saved_index import collect_row_digests
from untrain.provenance.subjects import find_subject_rows
from untrain.provenance.supersession import KeyedRows
from untrain.results.exactness import Recipe
from untrain.results.receipt import Receipt
from untrain.utils.io import atomic_file


def _find_named_copies(receipt: Receipt, rows: KeyedRows) -> RecordIndices:
    """Return one row for each record of the last request. Among equal rows, those with the record's id come first."""
    remaining_counts = Counter(shorten_digest(record.row) for record in receipt.records)
    candidates, id_digests = rows.find_rows(remaining_counts.keys()), {record.id for record in receipt.records}
    with suppress(InputError):  # the id column was dropped
        names = get_record_ids(candidates, rows.train, rows.schema)
        candidates = candidates[np.argsort([rows.key.hash_id(name) not in id_digests for name in names], kind="stable")]
    indices = []
    for index in candidates.tolist():
        if remaining_counts[rows.digests[index]] > 0:
            remaining_counts[rows.digests[index]] -= 1
            indices.append(index)
    return np.array(indices, np.int64)


def _iterate_exclusions(receipt: Receipt, rows: KeyedRows) -> Iterator[RecordIndices]:
    """Yield the sets of rows that the chain of requests may have removed, the most likely first."""
    chain = receipt.build_request_chain()
    yield (same_content := rows.find_rows(collect_row_digests(chain)))
    yield np.empty(0, np.int64)  # the rows were deleted, and a duplicate of one was retained
    earlier = rows.find_rows(collect_row_digests(receipt.earlier))
    yield (named := np.union1d(earlier, _find_named_copies(receipt, rows)))
    links = (link for link in chain if link.id_column == rows.id_column)
    id_digests = {shorten_digest(digest) for link in links for digest in link.list_removed_ids()}
    same_ids = np.empty(0, np.int64)
    with suppress(InputError):  # the id column was dropped
        if rows.id_column is not None:  # a removed id stays removed when its rows are edited
            same_ids = rows.find_ids(id_digests)
    for others in (same_ids, np.union1d(same_ids, find_subject_rows(chain, rows.train, rows.schema, rows.key))):
        yield np.union1d(same_content, others)
        yield np.union1d(named, others)


def find_retain_set(
    receipt: Receipt, recipe: Recipe, rows: KeyedRows, content_keys: list[bytes]
) -> tuple[RecordIndices, bool]:
    """Return the indices of the rows that no request removed, and whether they have the recipe's digest."""
    all_indices = np.arange(len(content_keys))
    for excluded in _iterate_exclusions(receipt, rows):
        indices = np.setdiff1d(all_indices, excluded)
        if compute_multiset_digest((content_keys[index] for index in indices), rows.key) == recipe.retained_digest:
            return indices, True
    return np.setdiff1d(all_indices, next(_iterate_exclusions(receipt, rows))), False


def _get_order_path(recipe: Recipe, model_digest: str) -> Path:
    name = f"{shorten_digest(recipe.retained_digest)}-{shorten_digest(model_digest)}.npy"
    return get_home_directory() / "orders" / name


def _sort_by_content(content_keys: list[bytes]) -> RecordIndices:
    """The sort is keyed, so that the stored permutation says nothing about the content of a row."""
    digests = list(map(ReceiptKey().hash_row, content_keys))
    return np.array(sorted(range(len(digests)), key=digests.__getitem__), np.int64)


def store_row_order(recipe: Recipe, model_digest: str, content_keys: list[bytes]) -> None:
    """Store the order in which `fit` received the retained rows. Unlike the built-in training, it depends on that."""
    path = _get_order_path(recipe, model_digest)
    with suppress(OSError):  # data in the original order can still be reproduced from
        path.parent.mkdir(0o700, exist_ok=True)
        with atomic_file(path) as staging, staging.open("wb") as file:
            np.save(file, _sort_by_content(content_keys).argsort().astype(np.uint32))


def restore_row_order(
    recipe: Recipe, model_digest: str, indices: RecordIndices, content_keys: list[bytes]
) -> RecordIndices | None:
    """Return `indices` in the order that `store_row_order` stored, or None if this machine does not have it."""
    try:
        ranks = np.load(_get_order_path(recipe, model_digest), allow_pickle=False)
        ordered: RecordIndices = indices[_sort_by_content([content_keys[index] for index in indices])][ranks]
    except (OSError, ValueError, EOFError, IndexError):
        return None
    return ordered if np.array_equal(np.sort(ordered), indices) else None
