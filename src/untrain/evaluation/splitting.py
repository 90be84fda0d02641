"""`untrain.split`: a stratified train/test split that keeps duplicate rows on one side."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from untrain.errors import InputError, format_values, validate_seed
from untrain.evaluation.inputs import DEFAULT_LABEL_COLUMNS, resolve_columns, select_input_columns
from untrain.evaluation.labels import encode_labels
from untrain.results import get_versions
from untrain.results.evaluation import SPLIT_FORMAT, FileOverlap, SplitResult
from untrain.tables.columns import MISSING_CODE
from untrain.tables.duplicates import InputColumns
from untrain.tables.names import Indices, Mask, match_column_name
from untrain.tables.readers import concatenate_tables, find_column, get_source_name, read_table
from untrain.tables.writers import choose_data_suffix, write_table
from untrain.utils.io import RESULT_FILE, StrPath, atomic_directory, write_json

UNASSIGNED, TRAIN, TEST = -1, 0, 1


@dataclass(frozen=True, eq=False)
class Split:
    """The result of `split`.

    Attributes:
        train: The training rows.
        test: The test rows.
        result: The counts of rows, duplicates and label conflicts.
        suffix: The file suffix that `save` uses, from the first input.
    """

    train: pd.DataFrame
    test: pd.DataFrame
    result: SplitResult
    suffix: str

    def to_dict(self) -> dict[str, Any]:
        """Return `result` as JSON-compatible values."""
        return self.result.to_dict()

    def to_frame(self) -> pd.DataFrame:
        """Return each class's number of training and test rows."""
        return self.result.to_frame().set_axis(["train", "test"], axis=1)

    def __repr__(self) -> str:
        return f"<split: {len(self.train):,} training rows, {len(self.test):,} test rows>"

    def save(self, folder: StrPath) -> Path:
        """Write the train and test files, in the format of the first input, and result.json.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of the directory.

        Raises:
            InputError: The directory is not empty or cannot be written.
        """
        with atomic_directory(folder) as staging:
            for name, table in (("train", self.train), ("test", self.test)):
                write_table(table, staging / f"{name}{self.suffix}", self.suffix)
            write_json(staging / RESULT_FILE, self.result)
        return Path(folder)


def _sample_test_rows(labels: Indices, keys: Indices, test_fraction: float, seed: int) -> Mask:
    """Assign each group of equal `keys` to one side, rarest class first. A group counts for each of its labels."""
    rng, is_labeled = np.random.default_rng(seed), labels != MISSING_CODE
    sizes = np.bincount(labels[is_labeled])
    quotas = np.floor(test_fraction * sizes)  # rounded by the largest remainder method
    leftover = round(test_fraction * sizes.sum() - quotas.sum())
    quotas[np.argsort(quotas - test_fraction * sizes, kind="stable")[:leftover]] += 1
    side = np.full(keys.max() + 1, UNASSIGNED)
    side[keys[~is_labeled]] = TRAIN
    keys_by_class = np.split(keys[is_labeled][labels[is_labeled].argsort(kind="stable")], sizes.cumsum()[:-1])
    for label in np.argsort(sizes, kind="stable"):
        groups, counts = np.unique(keys_by_class[label], return_counts=True)
        deficit = max(quotas[label], len(groups) > 1) - counts[side[groups] == TEST].sum()
        candidates = rng.permutation(np.flatnonzero(side[groups] == UNASSIGNED))
        if len(candidates) and not (side[groups] == TRAIN).any():  # reserve the largest group for training
            candidates = np.delete(candidates, counts[candidates].argmax())
        side[groups[side[groups] == UNASSIGNED]] = TRAIN
        for index, count in zip(candidates.tolist(), counts[candidates].tolist(), strict=True):
            if deficit <= 0:
                break
            if count <= deficit:
                side[groups[index]], deficit = TEST, deficit - count
        if len(candidates) and not (side[groups] == TEST).any():
            side[groups[candidates[counts[candidates].argmin()]]] = TEST
    return side[keys] == TEST


def _label_by_file_name(files: Sequence[Any], label: str, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
    for file in files:
        if label in (table := read_table(file, columns=columns)):
            raise InputError(f"The files have a column {label!r}, which their names would replace. Name another.")
        name = re.split(r"\.(?:xls\w?|ods)#", Path(file).name)[-1] if "#" in str(file) else Path(file).stem
        yield table.assign(**{label: name})


def _read_sources(
    sources: Sequence[Any], label: str | None, columns: Sequence[str] | None
) -> tuple[list[pd.DataFrame], str]:
    """Return the tables with the column names and order of the first, and the label column."""
    tables = [read_table(source, columns=columns, wanted=[label] if label else ()) for source in sources]
    names, are_files = list(tables[0].columns), all(isinstance(source, str | os.PathLike) for source in sources)
    if label is None and len(tables) > 1 and are_files and not match_column_name(names, *DEFAULT_LABEL_COLUMNS):
        raise InputError(
            f"There is no label column in {get_source_name(tables[0])}, which has {format_values(names)}. Name it "
            "with --label; or, if each file holds one class, pass --label-from-name."
        )
    for table in tables[1:]:
        if len(table.columns) != len(names) or not all(match_column_name(table.columns, name) for name in names):
            raise InputError(
                f"The columns of {get_source_name(table)}, {format_values(table.columns)}, are not those of "
                f"{get_source_name(tables[0])}, {format_values(names)}. To concatenate them, use the same names."
            )
    aligned = [table[[find_column(table, name) for name in names]].set_axis(names, axis=1) for table in tables]
    return aligned, find_column(tables[0], label, DEFAULT_LABEL_COLUMNS)


def _find_shared_rows(
    tables: list[pd.DataFrame], inputs: InputColumns, near_keys: list[Indices]
) -> Iterator[FileOverlap]:
    exact_keys = inputs.compute_keys(tables, normalize=False)
    for earlier, later in combinations(range(len(tables)), 2):
        exact, total = (int(np.isin(keys[later], keys[earlier]).sum()) for keys in (exact_keys, near_keys))
        if total:
            yield FileOverlap(get_source_name(tables[later]), get_source_name(tables[earlier]), exact, total - exact)


def split(
    *sources: Any,
    label: str | None = None,
    share: float = 0.15,
    inputs: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    label_from_name: bool = False,
    seed: int = 0,
) -> Split:
    """Make a stratified train/test split. Duplicates stay on one side, and unlabeled rows in the training set.

    Args:
        *sources: One or more tables with the same columns, in any form that `read_table` accepts.
        label: The label column. By default it is detected by its name.
        share: The fraction of each class that goes to the test set.
        inputs: Rows that are equal in these columns stay together. Defaults to the free text, or else all but ids.
        columns: The column names, for files without a header.
        label_from_name: Use each file's name as the label of its rows.
        seed: The seed of the test sample.

    Returns:
        The training and test tables, with their statistics.

    Raises:
        InputError: The tables have different columns or no labels, or no class has two distinct rows.
    """
    if not (isinstance(share, Real) and 0 < share < 1):
        raise InputError(f"A test share of {share!r} would leave one side empty. For 15%, pass 0.15.")
    if not sources or (label_from_name and not all(isinstance(source, str | os.PathLike) for source in sources)):
        raise InputError("A split needs at least one table, and `label_from_name` needs files.")
    seed = validate_seed(seed)
    if label_from_name:
        label = label or "label"
        sources = tuple(_label_by_file_name(sources, label, columns))
    tables, label = _read_sources(sources, label, columns)
    data = concatenate_tables(tables)
    names = [name for name in data.columns if name != label]
    requested = inputs and resolve_columns(data, inputs)
    compared = InputColumns.from_table(data, select_input_columns(names) or names, requested)
    keys = np.concatenate(keys_by_table := compared.compute_keys(tables, normalize=True))
    labels, _, classes = encode_labels(data[label], data[label])
    in_test = _sample_test_rows(labels, keys, share, seed) if classes else np.zeros(len(data), bool)
    if not in_test.any():
        raise InputError(
            f"No class of {label!r} has two rows that differ in {format_values(compared.columns)}, so the test set "
            "would be empty. Check the label column, and name the input columns with --inputs."
        )
    counts = np.array([np.bincount(labels[side] + 1, minlength=len(classes) + 1) for side in (~in_test, in_test)])
    key_labels = pd.DataFrame({"key": keys, "label": labels})[labels != MISSING_CODE].drop_duplicates()
    result = SplitResult(
        format=SPLIT_FORMAT,
        train=int(np.sum(~in_test)),
        test=int(in_test.sum()),
        classes={name: (train, test) for name, (train, test) in zip(classes, counts.T[1:].tolist(), strict=True)},
        unlabelled=int(counts[0, 0]),
        compared=compared.columns,
        duplicates=len(keys) - len(np.unique(keys)),
        conflicts=key_labels.key[key_labels.key.duplicated()].nunique(),
        overlap=int(np.isin(keys[in_test], keys[~in_test]).sum()),
        shared=list(_find_shared_rows(tables, compared, keys_by_table)) if len(tables) > 1 else [],
        seed=seed,
        versions=get_versions(torch=False),
    )
    return Split(data[~in_test], data[in_test], result, choose_data_suffix(get_source_name(tables[0])))
