"""Deep copies of a module that compute only with their own tensors.

`copy.deepcopy` shares functions between a module and its copy. A lambda, hook or replaced `forward` that refers to the
module through a closure, a default argument or a global variable would therefore still run the original's tensors.
`clone_module` rebinds them and removes Opacus' hooks, and `forbid_external_tensors` verifies the result at run time.
"""

import copy
import dis
import sys
import sysconfig
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from untrain.data.fingerprints import iterate_leaves
from untrain.errors import InputError

NOT_PRIVATE_NOTE = (
    "The model was prepared by Opacus, but untrain's own training and audit are not differentially private: the "
    "privacy budget (epsilon) of the original training does not cover this result."
)
MAX_CONTAINER_LENGTH = 10_000  # a longer container is data, and is not searched for references
LIBRARY_DIRECTORIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _is_opacus_object(value: Any, class_name: str) -> bool:
    return any(
        base_class.__name__ == class_name and base_class.__module__.startswith("opacus.")
        for base_class in type(value).__mro__
    )


def is_opacus_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a `GradSampleModule`, which holds the user's model as `_module`."""
    return _is_opacus_object(module, "AbstractGradSampleModule")


def uses_opacus(module: nn.Module) -> bool:
    return any(is_opacus_wrapper(layer) or "autograd_grad_sample_hooks" in vars(layer) for layer in module.modules())


def remove_opacus_hooks(module: nn.Module) -> None:
    """Turn off per-sample gradients in a copy. Their hooks fail without a `DPOptimizer` that clears them."""
    for layer in module.modules():
        for handle in vars(layer).pop("autograd_grad_sample_hooks", ()):
            handle.remove()
        vars(layer).pop("ft_compute_sample_grad", None)
        if _is_opacus_object(layer, "GradSampleModuleExpandedWeights"):  # its `forward` leaves `grad` unset
            vars(layer)["forward"] = layer.get_submodule("_module").__call__


def _is_instance(value: Any, classes: Any) -> bool:
    """Unlike `isinstance`, do not read `__class__`, which a proxy or a lazy module computes."""
    return issubclass(type(value), classes)


def _get_attributes(value: Any) -> dict[str, Any]:
    if not _is_instance(value, (type, ModuleType, Tensor)):
        with suppress(AttributeError, TypeError):
            attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
            return attributes
    return {}


@lru_cache(maxsize=1024)
def _get_global_names(code: CodeType) -> frozenset[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return frozenset(names).union(*(_get_global_names(inner) for inner in code.co_consts if type(inner) is CodeType))


def _is_user_function(value: Any) -> bool:
    return type(value) is FunctionType and not value.__code__.co_filename.startswith(LIBRARY_DIRECTORIES)


def _get_globals(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that a function outside the installed libraries reads."""
    names = _get_global_names(function.__code__) if _is_user_function(function) else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _get_uncompiled_callable(function: FunctionType) -> Any:
    """Return the callable that `torch.compile` wrapped in `function`, or None."""
    is_compiled = function.__globals__.get("__name__", "").startswith("torch._dynamo")
    return vars(function).get("_torchdynamo_orig_callable") if is_compiled else None


def _get_class_forward(value: Any) -> Any:
    """Return a module's `forward` if its user-defined class provides it, or None."""
    if not _is_instance(value, nn.Module) or "forward" in vars(value):
        return None
    forward = next(vars(base_class)["forward"] for base_class in type(value).__mro__ if "forward" in vars(base_class))
    return forward if _is_user_function(forward) else None


def _get_referents(value: Any, *, follow_functions: bool) -> Iterator[Any]:
    if type(value) is FunctionType:
        if not follow_functions:
            return
        if (uncompiled := _get_uncompiled_callable(value)) is not None:
            yield uncompiled
            return
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *_get_globals(value).values())
    elif type(value) is CellType:
        with suppress(ValueError):  # the variable is not assigned
            yield value.cell_contents
    elif type(value) is MethodType:
        yield from (value.__func__, value.__self__)
    elif type(value) is BuiltinMethodType:
        yield value.__self__
    elif type(value) is weakref.ref:
        yield value()
    elif _is_instance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif _is_instance(value, (dict, list, tuple)) and len(value) <= MAX_CONTAINER_LENGTH:
        yield from value.values() if _is_instance(value, dict) else value
    yield _get_class_forward(value)
    yield from _get_attributes(value).values()


def _trace_references(root: Any, *, follow_functions: bool) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Return the objects that are reachable from `root`, and the referrers of each, by object id."""
    objects, referrers, pending = {id(root): root}, defaultdict(list), [root]
    while pending:
        parent = pending.pop()
        for child in _get_referents(parent, follow_functions=follow_functions):
            if child is None or type(child) in (str, int, float, bool):
                continue
            referrers[id(child)].append(id(parent))
            if id(child) not in objects:
                objects[id(child)] = child
                pending.append(child)
    return objects, referrers


def find_held_tensors(module: nn.Module) -> list[Tensor]:
    """Return the tensors in the attributes of `module` and of its submodules, whether registered or not."""
    objects, _ = _trace_references(module, follow_functions=False)
    return [value for value in objects.values() if _is_instance(value, Tensor)]


class _Rebinder:
    """Replaces the references to `original` that `deepcopy` left in its copy. `memo` is that of `deepcopy`."""

    def __init__(self, original: nn.Module, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._originals, referrers = _trace_references(original, follow_functions=True)
        self._visited: dict[int, Any] = {}
        self._dependent_ids: set[int] = set()  # of the originals from which a copied object is reachable
        pending = [key for key, value in self._originals.items() if memo.get(key, value) is not value]
        while pending:
            if (key := pending.pop()) not in self._dependent_ids:
                self._dependent_ids.add(key)
                pending += referrers[key]

    def rebind(self, value: Any) -> Any:
        """Return the counterpart of `value` in the copy. An object that belongs to the copy is updated in place."""
        if id(value) in self._originals:
            if id(value) not in self._dependent_ids:
                return value
            if id(value) not in self._memo:
                self._memo[id(value)] = self._create_counterpart(value)
            value = self._memo[id(value)]
        if type(value) is MethodType:
            function, instance = self.rebind(value.__func__), self.rebind(value.__self__)
            is_unchanged = function is value.__func__ and instance is value.__self__
            return value if is_unchanged else MethodType(function, instance)
        if _is_instance(value, tuple):
            items = [self.rebind(item) for item in value] if len(value) <= MAX_CONTAINER_LENGTH else value
            is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_unchanged else tuple.__new__(type(value), items)
        if id(value) not in self._visited:
            self._visited[id(value)] = value
            self._update_references(value)
        return value

    def _create_counterpart(self, value: Any) -> Any:
        """Return a shallow copy of an object that `deepcopy` shared or did not reach."""
        if type(value) is FunctionType:
            return self._create_function(value)
        if type(value) is CellType:
            return CellType(value.cell_contents)
        if type(value) is BuiltinMethodType:
            return getattr(self.rebind(value.__self__), value.__name__)
        if type(value) is weakref.ref:
            return weakref.ref(self.rebind(value()))
        if type(value) is MethodType:
            return MethodType(value.__func__, value.__self__)
        if _is_instance(value, (dict, list, tuple, partial)):
            return copy.copy(value)
        try:  # `copy.copy` calls `__getstate__`, in which accelerate's wrappers raise
            counterpart = object.__new__(type(value))
        except TypeError:  # an extension type; `forbid_external_tensors` detects whether the copy uses it
            return value
        _get_attributes(counterpart).update(_get_attributes(value))
        return counterpart

    def _create_function(self, function: FunctionType) -> Any:
        if (uncompiled := _get_uncompiled_callable(function)) is not None:
            return uncompiled if id(uncompiled) not in self._originals else self.rebind(uncompiled)
        dependent_names = [name for name, value in _get_globals(function).items() if id(value) in self._dependent_ids]
        namespace = dict(function.__globals__) if dependent_names else function.__globals__
        # Cells are rebound after the function is in the memo, since a recursive function is in its own closure.
        cells = [
            self._memo.setdefault(id(cell), CellType(cell.cell_contents)) if id(cell) in self._dependent_ids else cell
            for cell in function.__closure__ or ()
        ]
        counterpart = FunctionType(function.__code__, namespace, function.__name__, None, tuple(cells))
        self._memo[id(function)] = counterpart
        vars(counterpart).update(vars(function))
        for name in ("__qualname__", "__module__", "__defaults__", "__kwdefaults__"):
            setattr(counterpart, name, self.rebind(getattr(function, name)))
        for cell in cells:
            self.rebind(cell)
        self._update_items(namespace, dependent_names)
        return counterpart

    def _update_items(self, container: Any, keys: Iterable[Any]) -> None:
        for key in list(keys):
            if (counterpart := self.rebind(container[key])) is not container[key]:
                container[key] = counterpart

    def _update_references(self, value: Any) -> None:
        if id(value) in self._originals:
            return
        if type(value) is CellType:
            value.cell_contents = self.rebind(value.cell_contents)
        elif _is_instance(value, partial):
            keywords = {name: self.rebind(argument) for name, argument in value.keywords.items()}
            value.__setstate__((self.rebind(value.func), self.rebind(value.args), keywords, dict(vars(value))))
        elif _is_instance(value, (dict, list)) and len(value) <= MAX_CONTAINER_LENGTH:
            self._update_items(value, value if _is_instance(value, dict) else range(len(value)))
        attributes = _get_attributes(value)
        self._update_items(attributes, attributes)
        if id(forward := _get_class_forward(value)) in self._dependent_ids:
            attributes["forward"] = MethodType(self.rebind(forward), value)


def _restore_shared_storage(original: nn.Module, memo: dict[int, Any]) -> None:
    """Tie the copies of parameters that were tied by `a.data = b.data`, which `deepcopy` separates."""
    first_copies: dict[tuple[Any, ...], nn.Parameter] = {}
    for parameter in original.parameters():
        copied = memo.get(id(parameter), parameter)
        if type(parameter) is not nn.Parameter or copied is parameter or parameter.is_sparse:
            continue
        if parameter.data_ptr() and copied.stride() == parameter.stride():
            key = parameter.device, parameter.data_ptr(), parameter.numel(), parameter.dtype
            if (first := first_copies.setdefault(key, copied)) is not copied:
                copied.data = first.data.as_strided(parameter.shape, parameter.stride())


def clone_module[M: nn.Module](module: M, memo: dict[int, Any] | None = None) -> M:
    """Return `copy.deepcopy(module, memo)`, with its functions rebound to the copy and without Opacus' hooks.

    A compiled function that refers to `module` is replaced with its uncompiled form.
    """
    # deepcopy rejects a non-leaf tensor, such as an activation that a layer has stored.
    activations = {id(tensor): tensor.detach().clone() for tensor in find_held_tensors(module) if not tensor.is_leaf}
    memo = activations | (memo or {})
    clone = copy.deepcopy(module, memo)
    _Rebinder(module, memo).rebind(clone)
    _restore_shared_storage(module, memo)
    remove_opacus_hooks(clone)
    return clone


class _ExternalTensorFound(BaseException):
    """Not an `Exception`, which the model's own code might catch. Its argument describes the tensor."""


def _get_storage_key(tensor: Tensor) -> tuple[torch.device, int] | int:
    """Return a key that views of one storage share."""
    with suppress(RuntimeError, ValueError):  # a sparse, lazy or wrapped tensor has no storage
        if pointer := tensor.untyped_storage().data_ptr():
            return tensor.device, pointer
    return id(tensor)


class _TensorMonitor(TorchFunctionMode):
    """Raises before a call could write to a tensor outside `clone`, or give it a gradient."""

    def __init__(self, clone: nn.Module, originals: Sequence[nn.Module]) -> None:
        super().__init__()
        self._clone_keys = set(map(_get_storage_key, find_held_tensors(clone)))
        self._original_names = {
            _get_storage_key(tensor): name
            for original in originals
            for name, tensor in chain(original.named_parameters(), original.named_buffers())
        }
        self.used_keys: set[Any] = set()
        self.external_shapes: set[torch.Size] = set()  # of frozen parameters

    def _check_tensor(self, tensor: Tensor) -> None:
        if (key := _get_storage_key(tensor)) in self._clone_keys:
            self.used_keys.add(key)
        elif key in self._original_names:
            raise _ExternalTensorFound(f"the tensor {self._original_names[key]!r} of the model that was passed in")
        elif isinstance(tensor, nn.Parameter):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise _ExternalTensorFound(f"a trainable parameter {list(tensor.shape)} that is not in its state_dict")
            self.external_shapes.add(tensor.shape)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "size", "dim", "numel"):  # these read no values
            for leaf in iterate_leaves((args, kwargs)):
                if isinstance(leaf, Tensor):
                    self._check_tensor(leaf)
        return func(*args, **(kwargs or {}))


def disable_compilation() -> AbstractContextManager[Any]:
    """Return a context in which compiled functions run eagerly."""
    is_dynamo_loaded = "torch._dynamo" in sys.modules  # importing it takes seconds
    return torch.compiler.set_stance("force_eager") if is_dynamo_loaded else nullcontext()


@contextmanager
def forbid_external_tensors(clone: nn.Module, originals: Sequence[nn.Module], role: str) -> Iterator[None]:
    """Raise InputError if the forward passes of `clone` in this block use the tensors of another model."""
    try:
        with disable_compilation(), torch.enable_grad(), _TensorMonitor(clone, originals) as monitor:
            yield
        for name, parameter in clone.named_parameters():
            if _get_storage_key(parameter) not in monitor.used_keys and parameter.shape in monitor.external_shapes:
                raise _ExternalTensorFound(f"a parameter of another model instead of its own {name!r}")
    except _ExternalTensorFound as description:
        raise InputError(
            f"A copy of the {role} computes with {description}, so the saved weights would not be those that were "
            "measured. A `forward`, hook or lambda refers to it through a closure or a global variable, as happens "
            "after copy.deepcopy. Register every layer as a submodule, and access it through `self`."
        ) from None
