"""List the files of a dataset directory: one that `datasets` saved, a Hub repository, or a tree of documents."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from untrain.errors import InputError, format_values
from untrain.tables.text_files import parse_json, read_text

SPLIT_SEPARATOR = "#"
TEXT_SUFFIXES = (".txt", ".text", ".md")
DOCUMENT_COLUMNS = ["path", "directory", "text"]
TABLE_SUFFIXES = (".parquet", ".arrow", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
TRAIN_SPLITS = ("train",)
HOLDOUT_SPLITS = ("holdout", "test", "validation", "valid", "val", "dev", "eval")
DATASET_STATE_FILE, DATASET_DICT_FILE = "state.json", "dataset_dict.json"
# The dataset card with its images, a loading script, and the markers that Spark writes.
METADATA_FILE = re.compile(
    r"(?i).*\.(py|png|jpe?g|svg|ya?ml|cff)|(readme([_.-]\w\w)?|changelog|licen[sc]e)(\.md|\.txt)?"
    r"|dataset_infos?\.json|_[a-z_]+"
)
SHARD_SUFFIX = re.compile(r"[-_.]\d{5}\b.*|(?:^|[-_.])\d+$")
SHARD_COUNT = re.compile(r"-\d{5}-of-(\d{5})")


def parse_directory_source(path: Path) -> tuple[Path, str | None] | None:
    """Return the directory and the split that `path` names as DIR or DIR#SPLIT, or None if it names no directory."""
    if path.is_dir():
        return path, None
    directory, _, split = str(path).rpartition(SPLIT_SEPARATOR)
    return (Path(directory), split) if directory and not path.exists() and Path(directory).is_dir() else None


def is_existing_source(path: Path) -> bool:
    """Return whether `path` exists, without the split or the sheet that it may name after a number sign."""
    container = str(path).rpartition(SPLIT_SEPARATOR)[0]
    return path.exists() or (bool(container) and Path(container).exists())


def list_files(directory: Path) -> list[Path]:
    """Return the sorted relative paths of the files in `directory` and its subdirectories, except hidden ones."""

    def raise_error(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Its rows would be missed.") from error

    files = []
    for parent, subdirectories, names in directory.walk(on_error=raise_error, follow_symlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [(parent / name).relative_to(directory) for name in names if not name.startswith(".")]
    return sorted(files)


def has_only_documents(files: Sequence[Path]) -> bool:
    return all(file.suffix.lower() in TEXT_SUFFIXES for file in files)


def read_documents(directory: Path, files: Sequence[Path], encoding: str | None) -> pd.DataFrame:
    """Return a row for each file that is not blank. `directory` is the first component of its relative `path`."""
    rows = [
        (file.as_posix(), file.parts[0] if len(file.parts) > 1 else "", text)
        for file in files
        if (text := read_text(directory / file, encoding).strip())
    ]
    return pd.DataFrame(rows, columns=DOCUMENT_COLUMNS, dtype=object)


def select_split(names: Collection[str], split: str | None, default_splits: Sequence[str], source: str) -> str:
    """Return `split`, or the only split, or else the first of `default_splits` if all names are conventional."""
    if split is None and len(names) == 1:
        return next(iter(names))
    if split is None and set(names) <= {*TRAIN_SPLITS, *HOLDOUT_SPLITS}:
        split = next((name for name in default_splits if name in names), None)
    if split is None or split not in names:
        problem = "it is ambiguous which to read" if split is None else f"none is named {split!r}"
        raise InputError(
            f"{source} has the splits {format_values(names, 20)}, and {problem}. Name one, as in "
            f"DIRECTORY{SPLIT_SEPARATOR}{next(iter(names), 'train')}, or pass that split alone."
        )
    return split


def _read_manifest(path: Path, key: str, field: str | None = None) -> list[str]:
    """Return the list under `key` in a JSON file of `save_to_disk`, or the `field` of each of its items."""
    try:
        items = parse_json(read_text(path), str(path))[key]
        return [str(item if field is None else item[field]) for item in items]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} has no valid {key!r}, as `save_to_disk` writes it. Save the dataset again."
        ) from error


def _get_split_name(file: Path) -> str:
    """Return "train" for data/train-00000-of-00002.parquet and train/0.jsonl, and "en/train" for en/train.csv."""
    parents = [part for part in file.parts[:-1] if part != "data"]
    if parents and parents[-1] in (*TRAIN_SPLITS, *HOLDOUT_SPLITS):
        return "/".join(parents)
    return "/".join(filter(None, [*parents, SHARD_SUFFIX.sub("", file.stem)])) or TRAIN_SPLITS[0]


def _group_by_split(directory: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    data_files = [file for file in files if not METADATA_FILE.fullmatch(file.name)]
    unreadable = [str(file) for file in data_files if file.suffix.lower() not in TABLE_SUFFIXES]
    if unreadable or not data_files:
        others = [str(file) for file in files if file.suffix.lower() not in TEXT_SUFFIXES]
        raise InputError(
            f"The directory {directory} has the files {format_values(list(dict.fromkeys([*others, *unreadable])))}. It "
            f"must have either only documents ({format_values(TEXT_SUFFIXES)}) or only tables "
            f"({format_values(TABLE_SUFFIXES)}), so that no row is missed. Move the others, or name one file."
        )
    groups = defaultdict(list)
    for file in data_files:
        groups[_get_split_name(file)].append(directory / file)
    return groups


def list_split_files(directory: Path, split: str | None, default_splits: Sequence[str]) -> list[Path]:
    """Return the table files of one split, in the order of their rows."""
    if (directory / DATASET_DICT_FILE).is_file():
        names = _read_manifest(directory / DATASET_DICT_FILE, "splits")
        directory, split = directory / select_split(names, split, default_splits, str(directory)), None
    if (directory / DATASET_STATE_FILE).is_file():
        if split is not None:
            raise InputError(f"{directory} is a single dataset, with no split {split!r}. Give the directory alone.")
        return [directory / name for name in _read_manifest(directory / DATASET_STATE_FILE, "_data_files", "filename")]
    groups = _group_by_split(directory, list_files(directory))
    files = groups[select_split(groups, split, default_splits, str(directory))]
    if len({file.suffix.lower() for file in files}) > 1:
        raise InputError(
            f"The files {format_values(file.name for file in files)} of {directory} may be one split in several "
            "formats, whose rows would be read twice. Name one file."
        )
    if (match := SHARD_COUNT.search(files[0].name)) and int(match[1]) != len(files):
        raise InputError(
            f"{files[0]} is one of {int(match[1]):,} shards, but its split has {len(files):,} files, so rows would be "
            "missed or read twice. Download the split again into an empty directory."
        )
    return files
