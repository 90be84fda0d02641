"""A copy of the user's DataLoader that reports the record ids of each batch.

With prefetching workers the sampler runs ahead of the training loop, so the ids are attached to each batch in the
collate function, and removed when the batch is yielded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import get_dataset_size
from untrain.errors import InputError
from untrain.ledger.identity import IdGetter, extract_batch_ids

AttachIds = Callable[[RecordIndices, Any], Any]
_SHARED_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class _IndexedDataset(Dataset[Any]):
    """Returns indices with the records. A batched loader uses `__getitems__`, so `__getitem__` is unchanged for it."""

    def __init__(self, dataset: Any, batched: bool) -> None:
        vars(self).update(_dataset=dataset, _batched=batched)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index] if self._batched else (index, self._dataset[index])

    def __getitems__(self, indices: list[Any]) -> Any:
        fetch_many = getattr(self._dataset, "__getitems__", None)
        return indices, fetch_many(indices) if fetch_many else [self._dataset[index] for index in indices]

    # A worker_init_fn accesses the attributes of the user's dataset through get_worker_info().dataset.
    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class TaggedBatch(NamedTuple):
    ids: RecordIndices
    batch: Any


@dataclass(frozen=True)
class _TaggedCollate:
    collate: Callable[[Any], Any]
    attach_ids: AttachIds
    id_getter: IdGetter | None
    is_batched: bool

    def __call__(self, fetched: Any) -> Any:
        if self.id_getter is None:
            indices, fetched = fetched
            ids, is_pair = np.array(indices), isinstance(indices, tuple) and not self.is_batched
            if (ids.size and ids.dtype.kind not in "iu") or ids.ndim > 1 or is_pair:
                raise InputError(f"The sampler yields {indices!r:.60}, which are not integer indices. Pass `ids`.")
            ids = ids.astype(np.int64).reshape(-1, 1)
        else:
            ids = extract_batch_ids(fetched if self.is_batched else [fetched], self.id_getter)
        return self.attach_ids(ids, self.collate(fetched))

    # This object is pickled for each worker, and `id_getter` is often a lambda.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"id_getter": cloudpickle.dumps(self.id_getter)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, id_getter=cloudpickle.loads(state["id_getter"]))


def get_record_count(dataset: Any, id_getter: IdGetter | None) -> int | None:
    """Return the length of `dataset`, or None if ids are read from the records."""
    if id_getter is None and isinstance(dataset, IterableDataset):
        raise InputError(
            "The training data is a stream (IterableDataset), whose records have no indices. Pass `ids`: the field "
            "name or tuple index of each record's id, or a function of the record."
        )
    return get_dataset_size(dataset, "loader's dataset") if id_getter is None else None


def _is_accelerate_loader(loader: Any) -> bool:
    return type(loader).__name__ == "DataLoaderShard" and type(loader.base_dataloader) is DataLoader


def create_tagged_loader(
    loader: Any, id_getter: IdGetter | None, attach_ids: AttachIds = TaggedBatch
) -> DataLoader[Any]:
    """Return a copy of `loader` that yields `attach_ids(ids, batch)`, where `ids` is [records, ids per record]."""
    if _is_accelerate_loader(loader):
        tagged_loader: DataLoader[Any] = object.__new__(type(loader))
        vars(tagged_loader).update(
            vars(loader), base_dataloader=create_tagged_loader(loader.base_dataloader, id_getter, attach_ids)
        )
        return tagged_loader
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"The loader is a {type(loader).__name__} with its own batching, so the records of a batch cannot be "
            "identified. Pass a plain torch.utils.data.DataLoader."
        )
    get_record_count(loader.dataset, id_getter)  # validates the dataset
    sampling: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is not None and loader.batch_size is None:
        sampling = {"batch_sampler": loader.batch_sampler}
    elif not isinstance(loader.dataset, IterableDataset):
        sampling["sampler"] = loader.sampler
    collate = _TaggedCollate(loader.collate_fn, attach_ids, id_getter, loader.batch_sampler is not None)
    settings = {name: getattr(loader, name) for name in _SHARED_SETTINGS}
    dataset = _IndexedDataset(loader.dataset, collate.is_batched) if id_getter is None else loader.dataset
    return DataLoader(dataset, collate_fn=collate, **sampling, **settings)


class BatchListener(Protocol):
    def begin_epoch(self) -> None: ...
    def on_batch(self, ids: RecordIndices) -> None: ...
    def end_epoch(self) -> None: ...


class RecordedLoader:
    """Yields the same batches as the user's loader, and consumes the same random numbers."""

    def __init__(self, loader: DataLoader[Any], tagged_loader: DataLoader[Any], listener: BatchListener) -> None:
        self._loader, self._listener = loader, listener
        self._tagged_loader: DataLoader[Any] | None = tagged_loader

    def __iter__(self) -> Iterator[Any]:
        # Not a generator itself: a DataLoader draws its seed when iter() is called, not at the first batch.
        return iter(self._loader) if self._tagged_loader is None else self._strip_ids(iter(self._tagged_loader))

    def close(self) -> None:
        """Release any persistent workers, and delegate to the user's loader from now on."""
        self._tagged_loader = None

    def _strip_ids(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._listener.begin_epoch()
        try:
            for ids, batch in batches:
                self._listener.on_batch(ids)
                yield batch
        finally:
            self._listener.end_epoch()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "set_epoch" and self._tagged_loader is not None:  # Accelerate's loader stores the epoch itself
            return getattr(self._tagged_loader, name)
        return getattr(self._loader, name)
