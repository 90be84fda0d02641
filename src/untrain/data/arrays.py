"""Labeled arrays in an .npz file."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from untrain.data.schema import INPUT_NAMES
from untrain.errors import InputError, format_values
from untrain.tables.names import LABEL_NAMES


def read_arrays(
    path: Path, label: str | None, inputs: Sequence[str] | None, suffix: str
) -> tuple[dict[str, Any], str, list[str]]:
    """Return the arrays, the label's name and the inputs' names. The pattern `suffix` is removed from each name."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {re.sub(f"{suffix}$", "", name): archive[name] for name in archive.files}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}. Write numeric or string arrays with numpy.savez.") from error
    label = label or next((name for name in LABEL_NAMES if name in arrays), "y")
    input_names = list(inputs or [next((name for name in (*INPUT_NAMES, "X") if name in arrays), "x")])
    names = (*input_names, label)
    if missing := [name for name in names if name not in arrays or arrays[name].dtype.kind not in "biuf"]:
        raise InputError(f"{path} has no numeric array {format_values(missing)}. It has {format_values(arrays)}.")
    lengths = {name: arrays[name].shape[:1] for name in names}
    if len(set(lengths.values())) > 1 or () in lengths.values():
        raise InputError(f"The arrays in {path} differ in length ({lengths}). Give each a row for every record.")
    return arrays, label, input_names
