"""Image datasets: CIFAR-10 and CIFAR-100 in their binary versions, or an .npz file in Keras's format."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

IMAGE_SHAPE, IMAGE_BYTES = (3, 32, 32), 3072
# The file patterns of both splits, and the label bytes before each image. The last of those is the fine label.
BINARY_LAYOUTS = {("data_batch_?.bin", "test_batch.bin"): 1, ("train.bin", "test.bin"): 2}


def _read_binary_split(paths, label_bytes):
    rows = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(paths)])
    rows = rows.reshape(-1, label_bytes + IMAGE_BYTES)
    return rows[:, label_bytes:].reshape(-1, *IMAGE_SHAPE), rows[:, label_bytes - 1]


def _read_arrays(path):
    if path.is_file() and path.suffix == ".npz":
        with np.load(path) as file:
            splits = [(file[f"x_{split}"], file[f"y_{split}"].ravel()) for split in ("train", "test")]
        return [(x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2), y) for x, y in splits]
    for patterns, label_bytes in BINARY_LAYOUTS.items():
        if all(split_paths := [list(path.glob(pattern)) for pattern in patterns]):
            return [_read_binary_split(paths, label_bytes) for paths in split_paths]
    raise SystemExit(
        f"{path} is neither an .npz file nor a directory with CIFAR's .bin files. Unpack the binary version from "
        "https://www.cs.toronto.edu/~kriz/cifar.html, and pass cifar-10-batches-bin or cifar-100-binary."
    )


def add_data_arguments(parser):
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", type=int, help="use this many training images (default: all)")
    parser.add_argument("--test-records", type=int, help="use this many test images (default: all)")


def read_image_datasets(path, record_count=None, test_record_count=None):
    """Return the first images of both splits, as [records, channels, height, width] in [0, 1], with their labels."""
    datasets = []
    for (x, y), count in zip(_read_arrays(Path(path)), (record_count, test_record_count), strict=True):
        if count is not None and not 0 < count <= len(y):
            raise SystemExit(f"Cannot select {count:,} images from a split of {path} that has {len(y):,}.")
        datasets.append(TensorDataset(torch.tensor(x[:count]).contiguous() / 255, torch.tensor(y[:count]).long()))
    return datasets
