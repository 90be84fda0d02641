"""The checkpoint of a long audit in UNTRAIN_HOME, from which a request resumes after it was killed.

It stores the inputs of the checks that are expensive to compute, and never the outcome of a check. A resumed audit runs
every check again on the same inputs, so it gives the result of an uninterrupted one. A checkpoint is only a cache: an
entry that cannot be written is skipped, and one that cannot be read is computed again.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from untrain.errors import logger
from untrain.models.weights import StateDict, compute_weights_digest, get_tensor_state, save_weights
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.store import (
    CHECKPOINTS_DIRECTORY,
    find_cache_directories,
    get_cache_directory,
    record_seen_rows,
)
from untrain.results import JSON_ENCODER
from untrain.tasks.data_split import DataSplit

NAME_LENGTH = 32
DOCUMENT_KEY, DIGEST_KEY = "untrain.document", "untrain.digest"  # stored as tensors, beside the weights


def _to_byte_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _hash_name(name: object) -> str:
    return hashlib.sha256(repr(name).encode()).hexdigest()[:NAME_LENGTH]


@dataclass(frozen=True)
class Checkpoint:
    """`compute_key` hashes all that determines the result, or returns None to disable the checkpoint.

    It is called only once a checkpoint exists or is created, so that a short request does not pay for it.
    """

    split: DataSplit
    compute_key: Callable[[], str | None]

    @cached_property
    def _directory(self) -> Path | None:
        key = self.compute_key()
        return None if key is None else self._root / self.split.model_digest[:NAME_LENGTH] / key[:NAME_LENGTH]

    @property
    def _root(self) -> Path:
        return get_cache_directory() / CHECKPOINTS_DIRECTORY

    def _find_directory(self) -> Path | None:
        """Return None unless the directory exists. Another request or `purge` may delete it at any time."""
        has_any = any(self._root.glob(f"{self.split.model_digest[:NAME_LENGTH]}/*"))
        return self._directory if has_any and self._directory and self._directory.is_dir() else None

    def exists(self) -> bool:
        return self._find_directory() is not None

    def create(self) -> None:
        if self._directory is not None and not self.exists():
            with suppress(OSError, SafetensorError):
                get_cache_directory().mkdir(0o700, exist_ok=True)
                self._directory.mkdir(0o700, parents=True, exist_ok=True)
                record_seen_rows(self._directory, self.split.fingerprints)

    def delete(self) -> None:
        if directory := self._find_directory():
            _delete_directory(directory)

    def evict_others(self) -> None:
        """Delete the checkpoints of other requests, whose models were trained on this request's forget set."""
        if any(self._root.glob("*/*")):
            key, own_directory = ReceiptKey(), self._find_directory()
            rows = (key.hash_row(self.split.fingerprints[index]) for index in self.split.forget_indices)
            for directory in find_cache_directories(rows):
                if directory.is_relative_to(self._root) and directory != own_directory:
                    _delete_directory(directory)

    def write_entry(self, name: object, document: object, tensors: StateDict) -> None:
        """Write a JSON document and tensors atomically, if the checkpoint exists."""
        if (directory := self._find_directory()) is None:
            return
        try:
            content = {**tensors, DOCUMENT_KEY: _to_byte_tensor(JSON_ENCODER.encode(document))}
            digest = _to_byte_tensor(compute_weights_digest(content).encode())
            save_weights({**content, DIGEST_KEY: digest}, directory / f"{_hash_name(name)}.safetensors")
        except (OSError, SafetensorError, UnicodeError) as error:
            logger.warning("Cannot write to the checkpoint in %s: %s", directory, error)

    def read_entry[T](self, name: object, document_type: type[T]) -> tuple[T, StateDict] | None:
        """Return None if the entry is missing or damaged."""
        if directory := self._find_directory():
            with suppress(OSError, SafetensorError, KeyError, msgspec.DecodeError):
                tensors = load_file(directory / f"{_hash_name(name)}.safetensors")
                if tensors.pop(DIGEST_KEY).numpy().tobytes() == compute_weights_digest(tensors).encode():
                    return msgspec.json.decode(tensors.pop(DOCUMENT_KEY).numpy().tobytes(), type=document_type), tensors
        return None

    @contextmanager
    def activate(self, unlearned: nn.Module | None = None) -> Iterator[None]:
        """Make the `restore_or_*` functions use this checkpoint, if it exists.

        `unlearned` is the audited model if the key does not cover it. A method that ran again may have given another.
        """
        state = {} if unlearned is None else get_tensor_state(unlearned)
        token = _active.set((self, compute_weights_digest(state)) if self.exists() else None)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[tuple[Checkpoint, str] | None] = ContextVar("checkpoint", default=None)


def _delete_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):  # it has other checkpoints
        directory.parent.rmdir()


def get_module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and all buffers. Tied ones appear once."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def is_restorable(module: nn.Module, template: nn.Module) -> bool:
    """Return whether copying the tensors of `module` into `template` gives the same model."""

    def describe_module(model: Any) -> object:
        tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in get_module_tensors(model).items()}
        config = model.config.to_dict() if hasattr(getattr(model, "config", None), "to_dict") else None
        return type(model), tensors, config

    tensors = get_module_tensors(module).values()
    has_extra_state = any(name.endswith("_extra_state") for name in module.state_dict())
    is_dense = all(tensor.layout is torch.strided for tensor in tensors)
    return is_dense and not has_extra_state and describe_module(module) == describe_module(template)


@torch.no_grad()
def copy_tensors(tensors: StateDict, module: nn.Module) -> None:
    targets = get_module_tensors(module)
    for name, tensor in tensors.items():
        targets[name].copy_(tensor)


def restore_or_compute[T](get_name: Callable[[], object], document_type: type[T], compute: Callable[[], T]) -> T:
    """Return the JSON-serializable value of `compute`, which must not draw from the global generators."""
    if (active := _active.get()) is None:
        return compute()
    checkpoint, name = active[0], get_name()
    if entry := checkpoint.read_entry(name, document_type):
        return entry[0]
    checkpoint.write_entry(name, value := compute(), {})
    return value


def restore_or_train(
    name: str,
    train: Callable[[], nn.Module | None],
    create_template: Callable[[], nn.Module],
    is_storable: Callable[[], bool] = lambda: True,
) -> nn.Module | None:
    """Return the model of `train`, which must be the last draw in its seed stream. None stands for a failed training.

    Args:
        create_template: Returns a model that may be overwritten. If it is the one that `train` trains in place, the
            frozen parameters are not stored.
        is_storable: Called after `train`. False if the training had an effect that restoring would skip.
    """
    if (active := _active.get()) is None:
        return train()
    checkpoint, key = active[0], (active[1], name)
    if entry := checkpoint.read_entry(key, bool):
        is_trained, stored = entry
        if not is_trained:
            return None
        copy_tensors(stored, template := create_template())
        return template.eval()
    module = train()
    if module is None:
        checkpoint.write_entry(key, False, {})
    elif is_storable() and is_restorable(module, template := create_template()):
        frozen = {name for name, weight in module.named_parameters() if module is template and not weight.requires_grad}
        tensors = get_module_tensors(module)
        checkpoint.write_entry(key, True, {name: tensors[name] for name in tensors if name not in frozen})
    return module
