"""The MODEL and the options that `queue run` remembers, and the arguments of `forget` that they give."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import untrain
from untrain.cli.request_arguments import build_arguments
from untrain.errors import InputError
from untrain.queueing.api import load_current_model
from untrain.queueing.selector import BatchSelector
from untrain.results.requests import QueueState
from untrain.tasks.sources import format_source, is_function_source
from untrain.utils.io import compute_file_digest

PATH_FLAGS = ("train", "holdout", "weights", "previous", "base", "reference", "ledger")
FIRST_MODEL_FLAGS = ("weights", "previous", "branch")  # the queue's current model replaces them


def _list_identifiers(source: str) -> list[str]:
    """The first identifies `source`: a file by its content, since it may be overwritten, and a deleted one by name."""
    path = Path(source)
    if not path.exists():
        return [path.name]
    return [compute_file_digest(path) if path.is_file() else source, path.name]


@dataclass(frozen=True)
class QueueCommand:
    """Paths are absolute, so that a later run can have another working directory.

    Attributes:
        first_sources: What identifies the weights and the `previous` that the queue started from.
        successor: Other weights that this run names, which must be a later result of the lineage.
    """

    model: str
    flags: dict[str, Any]
    first_sources: list[str]
    successor: Path | None

    @classmethod
    def from_flags(cls, model: str | None, flags: dict[str, Any], state: QueueState) -> Self:
        """Without `model`, `flags` override the remembered options. With it, they replace all of them."""
        if model is None and not state.command:
            raise InputError("The queue has no MODEL from an earlier run. Give it after the file of requests.")
        flags = {name: value for name, value in flags.items() if value is not None and value is not False}
        flags |= {name: format_source(flags[name]) for name in PATH_FLAGS if name in flags}
        if "general" in flags:
            flags["general"] = list(map(format_source, flags["general"]))
        sources = [flags[name] for name in ("weights", "previous") if name in flags]
        if model is None:
            model, flags = state.command["model"], state.command["flags"] | flags
        elif not is_function_source(model := format_source(model)):
            sources.append(model)
        first_sources = state.command.get("first_sources", [])
        if state.current is None:
            identifiers = (identifier for source in sources for identifier in _list_identifiers(source))
            return cls(model, flags, list(dict.fromkeys([*first_sources, *identifiers])), None)
        new_paths = (Path(source) for source in sources if _list_identifiers(source)[0] not in first_sources)
        flags = {name: value for name, value in flags.items() if name not in FIRST_MODEL_FLAGS}
        return cls(model, flags, first_sources, next(new_paths, None))

    def to_dict(self) -> dict[str, Any]:
        return {"model": self.model, "flags": self.flags, "first_sources": self.first_sources}

    def load_arguments(self, current_directory: Path | None, selector: BatchSelector) -> dict[str, Any]:
        flags = self.flags | {"ids": selector}
        if current_directory is None:
            return build_arguments(untrain.forget, self.model, flags)
        flags["previous"] = str(current_directory)
        if is_function_source(self.model):
            return load_current_model(build_arguments(untrain.forget, self.model, flags), current_directory)
        return build_arguments(untrain.forget, str(current_directory), flags)
