"""The roster: keyed hashes of each subject and row in any training data that a queue has read.

The data of one week cannot tell an erased subject from a mistyped id. The roster can: only the former is in it.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from untrain.errors import InputError
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.recipes import compute_content_keys
from untrain.provenance.supersession import KeyedRows
from untrain.queueing.subjects import hash_subject
from untrain.utils.io import atomic_file, digest_to_int

ROSTER_FILE = "roster.safetensors"
# `exact`, `folded` and `loose` are as in `SubjectKeys`, and `id` and `row` as in `RecordDigest`. All are int64.
# `content` is of what training reads from the row. Unlike `row`, it does not change with the id alone.
ID_COLUMNS, ROW_COLUMNS = ["exact", "folded", "loose", "id"], ["row", "content"]
COLUMNS = [*ID_COLUMNS, *ROW_COLUMNS]
UNKNOWN_ROW = -1  # of a subject that is known only from a list of ids


def create_roster(subject_ids: Sequence[str], rows: KeyedRows | None, key: ReceiptKey) -> pd.DataFrame:
    """Return one entry for each of `subject_ids`, in order. They are the ids of `rows`, or of unknown rows."""
    digests = {}
    for subject_id in set(subject_ids):
        subject = hash_subject(subject_id, key)
        hashes = (subject.exact, subject.folded, subject.loose, key.hash_id(subject_id))
        digests[subject_id] = tuple(map(digest_to_int, hashes))
    roster = pd.DataFrame([digests[subject_id] for subject_id in subject_ids], columns=ID_COLUMNS, dtype="int64")
    if rows is None:
        return roster.assign(row=UNKNOWN_ROW, content=UNKNOWN_ROW)
    contents = map(key.hash_row, compute_content_keys(getattr(rows.train, "identity_records", rows.train)))
    return roster.assign(row=list(map(digest_to_int, rows.digests)), content=list(map(digest_to_int, contents)))


def read_roster(directory: Path) -> pd.DataFrame:
    try:
        with safe_open(directory / ROSTER_FILE, "numpy") as file:
            return pd.DataFrame({name: file.get_tensor(name) for name in COLUMNS})
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {directory / ROSTER_FILE}: {error}. Without it, a subject whose rows were erased would read "
            "as not found. Restore it from a backup."
        ) from error


def write_roster(directory: Path, roster: pd.DataFrame) -> None:
    with atomic_file(directory / ROSTER_FILE) as staging:
        save_file({name: roster[name].to_numpy().copy() for name in COLUMNS}, staging)


def merge_rosters(rosters: list[pd.DataFrame], listed: pd.DataFrame) -> pd.DataFrame:
    """Return the distinct entries of `rosters`, and those of `listed` whose subject has none."""
    merged = pd.concat(rosters)
    merged = pd.concat([merged, listed[~listed["exact"].isin(merged["exact"])]])
    return merged.drop_duplicates().sort_values(COLUMNS, ignore_index=True)
