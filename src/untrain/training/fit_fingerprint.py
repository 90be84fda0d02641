"""A hash of user code, such as `fit` or a scorer, which changes with the code and with any value that it refers to.

This module must not import torch, since `measure_leakage` uses it against a server.
"""

import dis
import hashlib
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from untrain.parallel.serialization import INSTALLED_DIRECTORIES

MAX_HASHED_ROWS = 1024  # of an array, which may be a whole dataset
_NAMESPACE_MODULES = ("argparse", "types")  # the modules of Namespace and SimpleNamespace
_TRAVERSED_TYPES = (Mapping, tuple, list, set, frozenset, partial, MethodType, FunctionType, CodeType, ModuleType, type)


def is_user_module(name: str | None) -> bool:
    path = getattr(sys.modules.get(name or ""), "__file__", None)  # None for a notebook
    return name not in sys.stdlib_module_names and not (path and path.startswith(INSTALLED_DIRECTORIES))


def _iterate_names(code: CodeType, *opnames: str) -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in opnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant, *opnames)


def _read_imported_module(name: str) -> list[Any]:
    """Return the source of a user module that a function imports when called, and that may not be loaded yet."""
    spec = find_spec(name) if name else None
    if spec and spec.has_location and spec.origin and not spec.origin.startswith(INSTALLED_DIRECTORIES):
        return [Path(spec.origin).read_bytes(), sys.modules.get(name)]
    return []


def _list_members(namespace: Any) -> list[tuple[str, Any]]:
    """Omit the interpreter's entries, which differ between a class and its unpickled copy."""
    members = sorted(pair for pair in vars(namespace).items() if not pair[0].startswith("__annotate"))
    return [(name, value) for name, value in members if not name.startswith("__") or isinstance(value, FunctionType)]


def _list_function_dependencies(function: FunctionType) -> list[Any]:
    code = function.__code__
    cells = [cell.cell_contents for cell in function.__closure__ or () if not repr(cell).endswith("empty>")]
    dependencies = [code, function.__defaults__, function.__kwdefaults__, cells]
    if is_user_module(function.__module__):
        dependencies += map(function.__globals__.get, _iterate_names(code, "LOAD_GLOBAL", "LOAD_NAME"))
        dependencies += map(_read_imported_module, _iterate_names(code, "IMPORT_NAME"))
    return dependencies


def _sample_rows(array: Any) -> Any:
    return array[:: max(1, len(array) // MAX_HASHED_ROWS)] if array.shape else array


def _format_without_addresses(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # an address differs in each worker process


def _list_dependencies(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list | set | frozenset):
        return list(value) if isinstance(value, tuple | list) else sorted(value, key=repr)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return _list_function_dependencies(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__, _list_members(value) if is_user_module(value.__name__) else None]
    if isinstance(value, type):
        return [value.__name__, *((value.__bases__, _list_members(value)) if is_user_module(value.__module__) else ())]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, np.ndarray):
        rows = _sample_rows(value)
        content = _format_without_addresses(rows.tolist()) if rows.dtype.hasobject else rows.tobytes()
        return [value.shape, str(value.dtype), content]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module | torch.Tensor):
        from untrain.data.fingerprints import compute_digest
        from untrain.models.weights import compute_weights_digest, get_tensor_state

        if isinstance(value, torch.Tensor):
            return [tuple(value.shape), compute_digest(_sample_rows(value))]
        return [type(value), repr(value), compute_weights_digest(get_tensor_state(value))]
    if is_dataclass(value):
        field_values = [getattr(value, field.name, None) for field in fields(value)]
        return [type(value), field_values, getattr(value, "__dict__", None)]
    state, module = None, type(value).__module__
    if is_user_module(module) or module in _NAMESPACE_MODULES:
        state = value.__getstate__()
    elif isinstance(value, Collection) and hasattr(value, "to_numpy"):  # a data frame's repr depends on the terminal
        state = [len(value), np.asarray(_sample_rows(value)), getattr(value, "axes", getattr(value, "columns", None))]
    elif isinstance(value, Collection):
        state = _format_without_addresses(value)
    return [type(value), state, getattr(value, "__wrapped__", None)]


def _hash_library_state(value: Any) -> str:
    """Return a hash of the whole state of a library's object, of which `_list_dependencies` may see only a part."""
    is_traversed = isinstance(value, _TRAVERSED_TYPES) or is_user_module(type(value).__module__)
    if is_traversed or ((torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module)):
        return ""
    import joblib

    return str(joblib.hash(value))


def compute_code_fingerprint(code: Any, *, include_library_state: bool = False) -> str | None:
    """Return a hex digest, or None if a dependency is unreadable.

    It does not cover the content of files. Without `include_library_state`, it samples the rows of arrays, and
    ignores the state of a library's objects other than collections and patterns.
    """
    hasher, stack, visited = hashlib.sha256(), [code], dict[int, Any]()
    while stack:
        value = stack.pop()
        if value is None or isinstance(value, str | bytes | int | float | Path | range | slice | np.generic):
            hasher.update(f"{value!r}\n".encode())
        elif id(value) not in visited:
            if not isinstance(value, tuple):  # equal tuples may be one object here and several in another process
                visited[id(value)] = value
            try:
                stack += _list_dependencies(value)
                if include_library_state:
                    hasher.update(_hash_library_state(value).encode())
            except Exception:
                return None
    return hasher.hexdigest()
