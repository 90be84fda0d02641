"""Texts or images with class names as labels, the records of a Hugging Face classifier."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from untrain.data.schema import Schema
from untrain.errors import InputError, format_count, format_values
from untrain.tables.names import LABEL_COLUMNS, TEXT_COLUMNS, format_cell, match_column_name, normalize_value
from untrain.tables.readers import Row, list_column_names, read_rows

LABEL_KEY = "labels"  # as Hugging Face's models and collators name it
TEXT_PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("text", "textpair"), ("question", "sentence"))
IMAGE_COLUMNS = ("image", "img", "file", "filename", "path", "imagepath")


@dataclass(frozen=True)
class ClassNames:
    """The model's class names, in the order of its logits."""

    names: Sequence[str]

    def encode_labels(self, labels: Sequence[Any], source: str) -> list[int]:
        names = [normalize_value(name) for name in self.names]
        keys = [normalize_value(format_cell(label)) for label in labels]
        exact_indices = {name: index for index, name in enumerate(names) if names.count(name) == 1}
        folded = [name.casefold() for name in names]
        fallback_indices = {name: index for index, name in enumerate(folded) if folded.count(name) == 1}
        if not any(name.isdecimal() for name in names):  # else "1" could mean a name or an index
            fallback_indices |= {str(index): index for index in range(len(names))}
        indices = [exact_indices.get(label, fallback_indices.get(label.casefold(), -1)) for label in keys]
        if unknown := list(dict.fromkeys(label for label, index in zip(keys, indices, strict=True) if index < 0)):
            raise InputError(
                f"The model has no class {format_values(unknown, 4)}, from {source}; it has "
                f"{format_values(self.names, 6)}. Use these names, or put yours under id2label in its config.json. In "
                'an adapter directory, create that file: {"id2label": {"0": "first name", "1": "second name"}}.'
            )
        return indices


def _list_image_rows(directory: Path) -> list[Row]:
    """List the images of a directory that has one subdirectory per class."""
    suffixes = {suffix for suffix, image_format in Image.registered_extensions().items() if image_format in Image.OPEN}
    files = (file.relative_to(directory) for file in sorted(directory.glob("*/**/*")))
    visible = (file for file in files if not any(part.startswith(".") for part in file.parts))
    return [{"file": file.as_posix(), "label": file.parts[0]} for file in visible if file.suffix.lower() in suffixes]


@dataclass(frozen=True)
class LabeledRows:
    rows: list[Row]
    role: str
    image_directory: Path  # image paths are relative to it
    label_column: str
    input_columns: list[str]

    @classmethod
    def from_source(cls, source: Any, role: str, schema: Schema, *, images: bool) -> "LabeledRows":
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        is_directory = images and path is not None and path.is_dir()
        rows = read_rows(_list_image_rows(path) if path and is_directory else source, f"the {role}", "text")
        column_names = list_column_names(rows)
        label = str(schema.label or match_column_name(column_names, *LABEL_COLUMNS) or "label")
        candidates = [name for name in column_names if name not in (label, schema.id)]
        pairs = ([match_column_name(candidates, name) for name in pair] for pair in (() if images else TEXT_PAIRS))
        input_names = IMAGE_COLUMNS if images else TEXT_COLUMNS
        # The id column may also be the input, as with the file names of an image directory.
        single_input = match_column_name(candidates, *input_names) or (
            match_column_name(column_names, *input_names) if images or not candidates else None
        )
        default_inputs = next((pair for pair in pairs if all(pair)), [single_input] if single_input else candidates)
        inputs = list(map(str, [schema.inputs] if isinstance(schema.inputs, str) else schema.inputs or default_inputs))
        if missing := [name for name in (label, *inputs) if name not in column_names]:
            raise InputError(
                f"The {role} has no column {format_values(missing)}; it has {format_values(column_names)}. Name "
                "the right ones with --label and --inputs, or untrain.Schema(label=..., inputs=...)."
            )
        is_inferred = default_inputs is candidates and not schema.inputs
        if not 1 <= len(inputs) <= (1 if images or is_inferred else 2):
            raise InputError(
                f"Cannot tell which of the columns {format_values(inputs)} of the {role} the model reads. Name one, "
                "or a pair of texts, with --inputs or untrain.Schema(inputs=...)."
            )
        return cls(rows, role, Path() if path is None else path if is_directory else path.parent, label, inputs)

    def get_column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows]

    def get_texts(self) -> list[list[str]]:
        """Return one column of texts, or two for text pairs."""
        columns = [[format_cell(value) for value in self.get_column(name)] for name in self.input_columns]
        if empty := [index for index, text in enumerate(columns[0]) if not text.strip()]:
            raise InputError(
                f"The {self.role} has {format_count(len(empty), 'row')} with no text in {self.input_columns[0]!r}, at "
                f"{format_values(empty)}. They would all be duplicates of each other. Fill them in, or remove them."
            )
        return columns

    def load_image(self, index: int, mode: str) -> Image.Image:
        """Load the image from a path, encoded bytes as `datasets` stores them, an array or a PIL image."""
        cell = self.rows[index].get(self.input_columns[0])
        cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell
        try:
            if isinstance(cell, Image.Image | np.ndarray):
                return (cell if isinstance(cell, Image.Image) else Image.fromarray(cell)).convert(mode)
            file = io.BytesIO(cell) if isinstance(cell, bytes) else self.image_directory / format_cell(cell)
            with Image.open(file) as image:
                return ImageOps.exif_transpose(image).convert(mode)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot read the image at position {index} of the {self.role}: {error}. Image paths are relative "
                f"to {self.image_directory.resolve()}."
            ) from error


@dataclass(frozen=True)
class ImageDataset:
    """Loads and preprocesses each image on access."""

    rows: LabeledRows
    labels: list[Any]
    processor: Any
    mode: str

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        processed = self.processor(images=self.rows.load_image(index, self.mode), return_tensors="pt")
        return {"pixel_values": processed["pixel_values"][0], LABEL_KEY: self.labels[index]}
