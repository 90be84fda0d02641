"""Tracing of tensor operations, to separate generated tensors from those with an external source."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from untrain.models.constant_tensors import is_constant
from untrain.models.tensor_sources import has_equal_values

OVERWRITING_OPERATIONS = frozenset({"copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_"})
MAX_LITERAL_SIZE = 256  # a longer list may have been read from a file


class DataflowTracer(TorchDispatchMode):
    """Tracks the tensors that are computed only from constants, random draws and trusted inputs.

    A tensor from a global variable, another model or a file is external, as is everything computed from one.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generated = WeakKeyDictionary[torch.UntypedStorage, torch.dtype]()

    def trust(self, tensor: Tensor) -> Tensor:
        """Mark the whole storage of `tensor` as generated, and return `tensor`."""
        if tensor.layout is torch.strided:
            self._generated[tensor.untyped_storage()] = tensor.dtype
        return tensor

    def has_generated(self, expected: Tensor) -> bool:
        """Return whether a live, generated storage holds the values of `expected`, in any order."""
        ordered = expected.flatten().cpu().sort().values
        return any(
            has_equal_values(torch.empty(0, dtype=dtype, device=storage.device).set_(storage).cpu().sort()[0], ordered)
            for storage, dtype in list(self._generated.items())
            if storage.nbytes() == len(ordered) * dtype.itemsize and storage.device.type != "meta"
        )

    def _is_generated(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.layout is torch.strided and value.untyped_storage() in self._generated
        return not isinstance(value, torch.UntypedStorage) or value in self._generated

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        sources = [args, [value for key, value in kwargs.items() if key != "out"]]
        is_overwrite = name in OVERWRITING_OPERATIONS and _spans_storage(args[0])
        if is_overwrite or name.endswith("_like") or name.startswith("new_"):
            sources[0] = args[1:]
        is_generated = "empty" not in name and all(map(self._is_generated, tree_leaves(sources)))
        if name == "lift_fresh":
            is_numpy_array = not result.untyped_storage().resizable()  # of which the source cannot be traced
            is_generated = (not is_numpy_array and result.numel() <= MAX_LITERAL_SIZE) or is_constant(result)
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and output.layout is torch.strided:
                if is_generated:
                    self.trust(output)
                else:
                    self._generated.pop(output.untyped_storage(), None)
        return result


def _spans_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()
