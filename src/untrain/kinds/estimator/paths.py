"""Recognize the files of estimators, without importing scikit-learn."""

from contextlib import suppress
from pathlib import Path

MODEL_FILE = "model.skops"
PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".sav")
PICKLE_PREFIXES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def is_pickle_file(path: Path) -> bool:
    """A further suffix may name a compression, as in model.pkl.gz."""
    with suppress(OSError), path.open("rb") as file:
        is_named = path.suffix != ".skops" and any(suffix.lower() in PICKLE_SUFFIXES for suffix in path.suffixes)
        return is_named or (path.suffix not in TORCH_SUFFIXES and file.read(2) in PICKLE_PREFIXES)
    return False
