"""Find what a clone keeps that may derive from the training data. Such state rules out `exact`.

A clone keeps its constructor's arguments, and its code keeps whatever it refers to. Settings that a person or a search
chose are hyperparameters. A fitted object, an array, a list of data values or an unrounded statistic is not.
"""

import dis
import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.frozen import FrozenEstimator

from untrain.kinds.estimator.state import is_booster
from untrain.training.fit_fingerprint import is_user_module

LIBRARY_PACKAGES = ("sklearn", "xgboost", "lightgbm", "numpy", "scipy", "pandas")
MAX_CHOSEN_DIGITS = 4  # significant digits of a number that a person would type
MAX_CODE_DIGITS = 2  # of a number that a person would assign to a category
# Parameters of the libraries' estimators, by what they hold.
LEARNED_PARAMETERS = {"vocabulary", "init", "knots", "dictionary", "base_score", "cv", "test_fold", "metric_params"}
VALUE_PARAMETERS = {"categories", "classes"}
STATISTIC_PARAMETERS = {"base_score", "scale_pos_weight", "class_weight", "fill_value", "constant", "priors", "kw_args"}
STATISTIC_PARAMETERS |= {"class_prior", "inv_kw_args", "stop_words", "min_value", "max_value", "drop"}
SEARCH_PARAMETERS = {"param_grid", "param_distributions"}
GRID_PARAMETERS = {*SEARCH_PARAMETERS, "alphas", "Cs", "l1_ratio", "l1_ratios", "thresholds"}
GRID_PARAMETERS |= {"categorical_features", "monotonic_cst", "monotone_constraints", "transformers", "order"}
IGNORED_ATTRIBUTES = {"_sklearn_output_config", "_metadata_request", "_skl_callbacks", "random_state"}
GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "LOAD_NAME")


class _Rule(Enum):
    """Which plain values count as derived from data."""

    GRID = auto()  # none
    SETTING = auto()  # numeric arrays
    STATISTIC = auto()  # also unrounded numbers, and values of removed rows


def _is_rounded(number: float, digit_count: int) -> bool:
    if not math.isfinite(number) or number in (math.pi, math.e, math.tau):
        return True
    return math.isclose(float(f"{number:.{digit_count}g}"), number, rel_tol=1e-12)


def _collect_strings(table: pd.DataFrame) -> set[str]:
    columns = (column for _, column in table.items() if not pd.api.types.is_numeric_dtype(column))
    return {text.strip() for column in columns for text in column.dropna().astype(str).unique()}


def _is_library_code(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in LIBRARY_PACKAGES


def _is_fitted(estimator: Any) -> bool:
    if isinstance(estimator, FrozenEstimator):
        return True
    has_attribute = any(name.endswith("_") and not name.startswith("__") for name in vars(estimator))
    return (has_attribute and _is_library_code(type(estimator))) or any(map(is_booster, vars(estimator).values()))


def _iterate_loaded_names(code: CodeType) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _iterate_loaded_names(instruction.argval)
        elif instruction.opname in (*GLOBAL_OPERATIONS, "LOAD_ATTR", "IMPORT_NAME", "IMPORT_FROM"):
            yield instruction.opname, instruction.argval


def _collect_references(function: FunctionType) -> dict[str, Any]:
    """Return the defaults, the closure and the globals of `function`, and what it reads from the user's modules."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    references = {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith("empty>")}
    references |= {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    if not is_user_module(function.__module__):
        return references
    loaded, scope = list(_iterate_loaded_names(function.__code__)), function.__globals__
    references |= {name: scope[name] for operation, name in loaded if operation in GLOBAL_OPERATIONS and name in scope}
    imported = [sys.modules.get(name) for operation, name in loaded if operation == "IMPORT_NAME"]
    for module in [value for value in (*references.values(), *imported) if isinstance(value, ModuleType)]:
        if is_user_module(module.__name__):
            references |= {name: vars(module)[name] for _, name in loaded if name in vars(module)}
    return references


@dataclass
class CarriedStateFinder:
    """`retained` and `removed` are rows of the training table.

    `has_fit` means that the user's `fit` built the model, and so may have listed the retained categories in an array.
    `has_erased_rows` means that the request also covers rows that `removed` lacks, whose values are unknown.
    """

    retained: pd.DataFrame
    removed: pd.DataFrame
    has_fit: bool
    has_erased_rows: bool = False
    carried_values: dict[str, Any] = field(default_factory=dict)
    _visited: dict[tuple[int, _Rule], Any] = field(default_factory=dict)

    @cached_property
    def retained_strings(self) -> set[str]:
        return _collect_strings(self.retained)

    @cached_property
    def removed_strings(self) -> set[str]:
        """The strings that only removed rows have."""
        return _collect_strings(self.removed) - self.retained_strings - set(self.retained.columns)

    @cached_property
    def removed_numbers(self) -> set[float]:
        return set(self.removed.select_dtypes("number").to_numpy(float, na_value=np.nan).ravel().tolist())

    def _are_retained_values(self, values: Any) -> bool:
        """Return whether a person could have listed `values`, and each innermost list occurs in one retained column."""
        if not isinstance(values, list | tuple) and not self.has_fit:
            return False
        if any(map(pd.api.types.is_list_like, values)):
            return all(map(self._are_retained_values, values))
        present = pd.Index([value for value in values if not pd.isna(value)], dtype=object)
        return any(present.isin(column.unique()).all() for _, column in self.retained.items())

    def find_state(self, cloned: Any) -> dict[str, Any]:
        """Return each carried-over value by its name in `set_params`. The names hold no content of any record."""
        self.carried_values, self._visited = {}, {}
        self._visit("", cloned, _Rule.SETTING)
        return {name or type(cloned).__name__: value for name, value in self.carried_values.items()}

    def _visit(self, path: str, value: Any, rule: _Rule) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | bytes | int | float):
            if rule is _Rule.STATISTIC and self._is_derived_scalar(value):
                self.carried_values.setdefault(path, value)
            return
        if (id(value), rule) in self._visited or isinstance(value, ModuleType):
            return
        self._visited[id(value), rule] = value  # the reference keeps the id unique
        if isinstance(value, np.ndarray | pd.DataFrame | pd.Series | pd.Index) or sparse.issparse(value):
            self._visit_array(path, value, rule)
        elif isinstance(value, pd.Interval):
            self._visit(path, [value.left, value.right], rule)
        elif isinstance(value, pd.Categorical | pd.CategoricalDtype):
            self._visit(path, value.categories, rule)
        elif isinstance(value, BuiltinMethodType):
            self._visit(path, value.__self__, rule)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            self._visit_collection(path, value, rule)
        elif isinstance(value, FunctionType | MethodType | partial | type):
            self._visit_code(path, value)
        elif is_booster(value) or hasattr(value, "state_dict") or hasattr(value, "to_arrow"):
            self.carried_values[path] = value
        elif hasattr(value, "get_params"):
            self._visit_estimator(path, value)
        elif hasattr(value, "__dict__") and rule is not _Rule.GRID and not type(value).__module__.startswith("logging"):
            is_users = is_user_module(type(value).__module__)
            self._visit(path, list(vars(value).values()), _Rule.STATISTIC if is_users else rule)
            self._visit_code(path, type(value))

    def _is_derived_scalar(self, value: Any) -> bool:
        if isinstance(value, str):
            return value.strip() in self.removed_strings
        # An unrounded integer may be a seed or a power of two, so it counts only as the value of a removed row.
        is_candidate = isinstance(value, float) or (isinstance(value, int) and value in self.removed_numbers)
        return is_candidate and not _is_rounded(value, MAX_CHOSEN_DIGITS)

    def _visit_array(self, path: str, array: Any, rule: _Rule) -> None:
        is_names = isinstance(array, np.ndarray | pd.Index) and array.dtype.kind in "OUTb"
        if rule is _Rule.GRID or is_names:
            self._visit(path, array.tolist() if is_names else None, rule)
        else:
            self.carried_values[path] = array

    def _visit_collection(self, path: str, collection: Any, rule: _Rule) -> None:
        items = list(collection)
        if isinstance(collection, Mapping):
            items += collection.values()
        if rule is _Rule.STATISTIC:
            strings = {item.strip() for item in collection if isinstance(item, str)}
            values = strings & self.retained_strings
            # A list of categories with one that is gone, or a table of counts or means by category.
            numbers = [item for item in items if isinstance(item, int | float | np.number)]
            is_table = bool(values) and not all(_is_rounded(float(number), MAX_CODE_DIGITS) for number in numbers)
            is_category_list = len(values) > (0 if self.has_erased_rows else len(strings) / 2)
            if (isinstance(collection, Mapping) and is_table) or (is_category_list and values != strings):
                self.carried_values[path] = collection
        for item in items:
            is_step = isinstance(item, tuple | list) and len(item) > 1 and isinstance(item[0], str)
            if is_step and hasattr(item[1], "get_params") and rule in (_Rule.SETTING, _Rule.GRID):
                self._visit(_join_path(path.rpartition("__")[0], item[0]), item[1], rule)
                self._visit(path, list(item[2:]), rule)
            else:
                self._visit(path, item, rule)

    def _visit_code(self, path: str, code: Any) -> None:
        references: list[Any] = []
        if isinstance(code, partial):
            references = [code.func, code.args, code.keywords]
        elif isinstance(code, MethodType):
            references = [code.__func__, code.__self__]
        elif isinstance(code, FunctionType) and not _is_library_code(code):
            references = list(_collect_references(code).values())
        elif isinstance(code, type):
            classes = (cls for cls in code.__mro__ if is_user_module(cls.__module__))
            members = (pair for cls in classes for pair in vars(cls).items())
            references = [
                getattr(value, "__func__", getattr(value, "fget", value))
                for name, value in members
                if not name.startswith(("__", "_sklearn", "_abc", "set_")) or name in ("__call__", "__init__")
            ]
        for reference in references:
            self._visit(path, getattr(reference, "__wrapped__", reference), _Rule.STATISTIC)

    def _visit_estimator(self, path: str, estimator: Any) -> None:
        has_own_clone = not _is_library_code(getattr(type(estimator), "__sklearn_clone__", np.array))
        if has_own_clone or _is_fitted(estimator):
            self.carried_values[path] = estimator
            return
        # The user's own transformer may be installed as a package. Unlike a predictor, it has no tuned fractions.
        is_other_transformer = hasattr(estimator, "transform") and not _is_library_code(type(estimator))
        is_users = is_user_module(type(estimator).__module__) or is_other_transformer
        self._visit_code(path, type(estimator))
        for name, value in (vars(estimator) | (vars(estimator).get("kwargs") or {})).items():
            if name in IGNORED_ATTRIBUTES:
                continue
            self._visit_parameter(_join_path(path, name), name, value, is_users=is_users)
            if name in SEARCH_PARAMETERS:
                for searched_name, candidate in _iterate_candidates(value):
                    self._visit_parameter(_join_path(path, name), searched_name, candidate, is_users=False)

    def _visit_parameter(self, path: str, name: str, value: Any, *, is_users: bool) -> None:
        is_collection = (
            isinstance(value, Collection)
            and not isinstance(value, str)
            and not hasattr(value, "get_params")
            and len(value) > 0
        )
        is_learned = name in LEARNED_PARAMETERS or name.endswith("_init")
        is_fitted_attribute = name.endswith("_") and value is not None
        if is_fitted_attribute or (is_learned and is_collection) or (name == "warm_start" and value and self.has_fit):
            self.carried_values[path] = value
        elif name in VALUE_PARAMETERS and is_collection:
            if not self._are_retained_values(value):
                self.carried_values[path] = value
        elif name in STATISTIC_PARAMETERS or is_users:
            self._visit(path, value, _Rule.STATISTIC)
        else:
            self._visit(path, value, _Rule.GRID if name in GRID_PARAMETERS else _Rule.SETTING)


def _iterate_candidates(grids: Any) -> Iterator[tuple[str, Any]]:
    """Yield each value that a search lists, with its parameter's name. An array or a distribution is a chosen range."""
    for grid in grids if isinstance(grids, list | tuple) else [grids]:
        for name, candidates in grid.items() if isinstance(grid, Mapping) else ():
            if isinstance(candidates, list | tuple):
                yield from ((name.rpartition("__")[2], candidate) for candidate in candidates)


def _join_path(prefix: str, name: str) -> str:
    return f"{prefix}__{name}" if prefix else name
