"""The datasets that `fit` receives: subsets that hide the other records and track which records are read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import map_tensors
from untrain.models.dataflow import DataflowTracer


class TrackedSubset(Dataset[Any]):
    """A subset that does not expose the other records. It tracks which are read, also in DataLoader workers."""

    def __init__(self, dataset: Any, indices: RecordIndices) -> None:
        self._dataset, self._indices = dataset, indices.tolist()
        self._is_read = torch.zeros(len(indices), dtype=torch.bool).share_memory_()
        for name in ("classes", "class_to_idx"):  # metadata of torchvision's datasets, like `targets`
            if hasattr(dataset, name):
                setattr(self, name, getattr(dataset, name))
        if isinstance(targets := getattr(dataset, "targets", None), Tensor | np.ndarray | list):
            self.targets = [targets[index] for index in indices] if isinstance(targets, list) else targets[indices]

    @property
    def read_count(self) -> int:
        return int(self._is_read.sum())

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        self._is_read.numpy()[index] = True
        return self._dataset[self._indices[index]]


class TrackedTensorSubset(TrackedSubset, TensorDataset):
    """A tracked subset for a `fit` that reads `dataset.tensors` or slices."""

    def __init__(self, dataset: TensorDataset, indices: RecordIndices) -> None:
        super().__init__(TensorDataset(*(tensor[indices] for tensor in dataset.tensors)), indices)

    @property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        self._is_read.fill_(True)
        return tuple(self._dataset.tensors)

    def __getitem__(self, index: Any) -> Any:
        self._is_read.numpy()[index.cpu().numpy() if isinstance(index, Tensor) else index] = True
        return self._dataset[index]


class TrustedSubset(TrackedSubset):
    """Its rows count as generated, so that `tracer` explains what `fit` computes from them."""

    def __init__(self, dataset: Any, indices: RecordIndices, tracer: DataflowTracer) -> None:
        super().__init__(dataset, indices)
        self._tracer = tracer

    def __getitem__(self, index: Any) -> Any:
        return map_tensors(lambda tensor: self._tracer.trust(tensor.clone()), super().__getitem__(index))
