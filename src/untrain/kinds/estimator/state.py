"""Traverse the state of an estimator: its digest, its components, and the strings that it has learned.

Receipts store these digests, so their encoding must not change.
"""

import hashlib
from collections.abc import Iterator, Mapping
from importlib.metadata import distributions
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.neighbors import BallTree, KDTree
from sklearn.pipeline import FeatureUnion, Pipeline

# Durations, versions and caches, which differ between two equal models.
VOLATILE_KEYS = frozenset(
    {"_sklearn_version", "refit_time_", "mean_fit_time", "std_fit_time", "mean_score_time", "std_score_time"}
    | {"_stop_words_id", "_skl_callbacks"}
)
NAMED_TYPES = (type, FunctionType, BuiltinFunctionType, ModuleType, np.ufunc)


def get_library(value: Any) -> str | None:
    """Return "xgboost" or "lightgbm" if the class of `value` derives from that library's, without importing either."""
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next((package for package in packages if package in ("xgboost", "lightgbm")), None)


def is_booster(value: Any) -> bool:
    return type(value).__name__ == "Booster" and get_library(value) is not None


def serialize_trees(booster: Any, round_count: int | None = None) -> bytes:
    """Return the first `round_count` rounds, or all, without the runtime settings that a reloaded booster loses."""
    if get_library(booster) == "xgboost":
        return bytes((booster if round_count is None else booster[:round_count]).save_raw("ubj"))
    text: str = booster.model_to_string(num_iteration=round_count or -1)
    return text.partition("end of trees")[0].partition("Tree=0")[2].encode()


def _describe_array(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray):  # the data under the mask is uninitialized
        return array.tolist()
    if array.dtype.names:  # so is the padding between fields
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "OUT":
        return [array.shape, array.ravel().tolist()]
    return [array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()]


def _describe_object(value: Any) -> Any:
    """Return the state of `value` as plain containers of other objects."""
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if isinstance(value, NAMED_TYPES):
        return value.__name__
    if isinstance(value, MethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, np.dtype):
        return str(value)
    if sparse.issparse(value):
        matrix = value.tocsr().sorted_indices()
        return [matrix.shape, matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)]
    if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        return [value.to_numpy(), [axis.to_numpy() for axis in getattr(value, "axes", ())]]
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, KDTree | BallTree):  # their state also counts the queries
        return value.get_arrays()
    if is_booster(value):
        return [serialize_trees(value), getattr(value, "pandas_categorical", None)]
    if hasattr(value, "get_params"):
        return [type(value).__name__, value.__getstate__()]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # such as a lock, which has no state to save
        return type(value).__name__
    return reduced if isinstance(reduced, str) else [type(value).__name__, *reduced[1:3]]


def _iterate_tokens(value: Any, ancestors: set[int]) -> Iterator[str | bytes]:
    """Yield each string of the state as it is, and all else as bytes."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        yield str(value)
    elif value is None or isinstance(value, int | float | complex | bytes | bytearray):
        yield repr(value).encode()
    elif id(value) in ancestors:
        yield b"cycle"
    else:
        ancestors.add(id(value))
        if isinstance(value, Mapping):
            keys = sorted((key for key in value if key not in VOLATILE_KEYS), key=str)
            children = [item for key in keys for item in (str(key).encode(errors="backslashreplace"), value[key])]
        elif isinstance(value, set | frozenset):
            children = sorted(value, key=str)
        else:
            children = list(value) if isinstance(value, list | tuple) else [_describe_object(value)]
        yield b"[%d" % len(children)
        for child in children:
            yield from _iterate_tokens(child, ancestors)
        ancestors.remove(id(value))


def compute_state_digest(value: Any) -> str:
    """Return a SHA-256 digest of the parameters and the fitted state. A function counts by its name alone."""
    hasher = hashlib.sha256()
    for token in _iterate_tokens(value, set()):
        content = b"s" + token.encode(errors="backslashreplace") if isinstance(token, str) else b"b" + token
        hasher.update(b"%d:%b" % (len(content), content))
    return hasher.hexdigest()


def _list_children(model: Any) -> list[tuple[str, Any]] | None:
    if isinstance(model, Pipeline):
        return list(model.steps)
    if isinstance(model, FeatureUnion):
        return list(model.transformer_list)
    if isinstance(model, ColumnTransformer):
        return [(name, step) for name, step, _ in getattr(model, "transformers_", model.transformers)]
    return None


def list_components(model: Any, path: str = "") -> dict[str, Any]:
    """Return the innermost steps by their names in `set_params`. A model without steps has the name of its class."""
    if (children := _list_children(model)) is None:
        return {path or type(model).__name__: model}
    steps = ((f"{path}__{name}" if path else name, step) for name, step in children if hasattr(step, "get_params"))
    return {name: component for prefix, step in steps for name, component in list_components(step, prefix).items()}


def collect_learned_strings(model: Any) -> set[str]:
    """Return the strings among the fitted attributes, such as categories and class labels. Dict keys are omitted."""
    fitted: list[Any] = []
    for component in list_components(model).values():
        attributes = vars(component).items()
        fitted += [value for name, value in attributes if name.endswith("_") or name in ("_Booster", "estimator")]
        if get_library(component) == "xgboost":
            columns = component.get_booster().get_categories(export_to_arrow=True).to_arrow()
            fitted += [categories.to_pylist() for _, categories in columns if categories is not None]
    return {token for token in _iterate_tokens(fitted, set()) if isinstance(token, str)}


def list_booster_distributions(model: Any) -> list[str]:
    """Return the installed names of the boosting libraries in `model`. XGBoost has two."""
    libraries = set(filter(None, map(get_library, [model, *model.get_params().values()])))
    names = (name for library in sorted(libraries) for name in (library, f"{library}-cpu"))
    return [name for name in names if any(distributions(name=name))]
