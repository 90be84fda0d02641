"""How a kind of model is identified, saved and checked after saving."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from untrain.models.weights import compute_cast_fingerprints, compute_weights_digest, get_tensor_state, save_weights
from untrain.provenance.verification import RETRAINED_DIRECTORY
from untrain.tasks.reloading import ModuleProbe, check_pretrained_directory, check_weights_file
from untrain.utils.io import StrPath

MODEL_FILE = "model.safetensors"
RETRAINED_FILE = "retrained.safetensors"


def resolve_weights_file(source: StrPath) -> Path:
    """Return `source`, or its weights file if it is a result directory."""
    path = Path(source).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


class ModelFormat(Protocol):
    """Each `model` is the object that the user receives, such as a module."""

    def get_path(self, *, is_reference: bool) -> str:
        """Return the path in a result directory of the unlearned model, or of a retrained reference model."""

    def compute_digest(self, model: Any) -> str:
        """Return a SHA-256 digest that is the same after saving and loading, and in every process."""

    def compute_fingerprints(self, model: Any) -> list[str]:
        """Return further digests by which a later request recognizes a converted copy of `model`."""
        return []

    def write_model(self, model: Any, path: Path, final_path: Path) -> None:
        """Write `model` to `path`, without pickle. Its directory is then renamed, which moves it to `final_path`."""

    def check_saved_model(self, model: Any, path: Path) -> None:
        """Raise ReloadError unless loading `path` as the user will reproduces `model`."""


class _ModuleFormat(ModelFormat):
    def compute_fingerprints(self, model: nn.Module) -> list[str]:
        return compute_cast_fingerprints(model)


@dataclass(frozen=True)
class WeightsFormat(_ModuleFormat):
    """The `state_dict` of a plain module, in a safetensors file."""

    probe: ModuleProbe

    def get_path(self, *, is_reference: bool) -> str:
        return RETRAINED_FILE if is_reference else MODEL_FILE

    def compute_digest(self, model: nn.Module) -> str:
        return compute_weights_digest(get_tensor_state(model))

    def write_model(self, model: nn.Module, path: Path, final_path: Path) -> None:
        save_weights(get_tensor_state(model), path)

    def check_saved_model(self, model: nn.Module, path: Path) -> None:
        check_weights_file(path, model, self.probe)


@dataclass(frozen=True)
class PretrainedFormat(_ModuleFormat):
    """A Hugging Face directory. A language model has no `probe`, since it takes token ids alone."""

    tokenizer: Any
    probe: ModuleProbe | None = None

    def get_path(self, *, is_reference: bool) -> str:
        return RETRAINED_DIRECTORY if is_reference else ""

    def compute_digest(self, model: nn.Module) -> str:
        from untrain.tasks.causal_lm.validation import compute_model_digest  # imports transformers

        return compute_model_digest(model)

    def write_model(self, model: nn.Module, path: Path, final_path: Path) -> None:
        from untrain.models.exporting import export_pretrained

        export_pretrained(model, self.tokenizer, path, final_path)

    def check_saved_model(self, model: nn.Module, path: Path) -> None:
        check_pretrained_directory(path, model, self.probe)
