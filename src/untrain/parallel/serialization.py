"""Serialize a task with the user's modules included by value, since a worker may be unable to import them."""

import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from untrain.errors import UntrainError

TaskFunction = Callable[..., Any]
Payload = NDArray[np.uint8]  # joblib and Ray both share an array among workers, where they would copy bytes

INSTALLED_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def _is_user_module(module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and file.endswith(".py") and not file.startswith(INSTALLED_DIRECTORIES)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not _is_user_module(value):
            return super().reducer_override(value)
        # cloudpickle's reducer recurses infinitely on circular imports.
        skipped = ("__builtins__", "__loader__", "__spec__")
        return ModuleType, (value.__name__,), {name: item for name, item in vars(value).items() if name not in skipped}


def serialize_task(task: TaskFunction, fingerprint_fn: Callable[[], object] | None) -> Payload:
    """Include the current state of the user's modules, since a fresh import would lose globals set at run time."""
    registered = cloudpickle.list_registry_pickle_by_value()
    user_modules = [
        module
        for name, module in list(sys.modules.items())
        if _is_user_module(module) and module.__name__ == name and name not in registered
    ]
    buffer = io.BytesIO()
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(buffer).dump((task, fingerprint_fn, fingerprint_fn and fingerprint_fn()))
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def deserialize_task(payload: Payload) -> TaskFunction:
    task, fingerprint_fn, expected = pickle.loads(payload.data)
    if fingerprint_fn and fingerprint_fn() != expected:
        raise UntrainError(
            "A worker has other code or other records than this process, so it would train another model. Import your "
            "own modules at the top of the file, and give each machine the same packages and the same data files."
        )
    return cast(TaskFunction, task)
