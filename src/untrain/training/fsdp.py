"""Sharding of the trainable weights with torch's `fully_shard`, for the duration of one training.

Gradients and Adam's moments are sharded with them. Frozen weights are not: they share the caller's storage, so a shard
would only add memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from untrain.errors import InputError
from untrain.models.copies import get_decoder_blocks
from untrain.parallel.distributed import DistributedContext


@dataclass(frozen=True)
class _Collective:
    """An FSDP collective that first synchronizes, so that an error on one rank in mid-pass reaches all ranks."""

    distributed: DistributedContext

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self.distributed.all_gather_object(None)
        return dist.all_gather(list(output_tensor.chunk(self.distributed.world_size)), input_tensor, group, async_op)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        self.distributed.all_gather_object(None)
        chunks = list(input_tensor.chunk(self.distributed.world_size))
        return dist.reduce_scatter(output_tensor, chunks, op, group, async_op)


def validate_shardable(module: nn.Module) -> None:
    """FSDP assumes that all ranks have gradients for the same weights."""
    containers = (name for name, child in module.named_modules() if isinstance(child, nn.ModuleList | nn.ModuleDict))
    if any(name.endswith("experts") for name in containers):
        raise InputError(
            "The model's experts are separate modules, so ranks would have gradients for different ones, which FSDP "
            "cannot reduce. Launch with --multi_gpu instead of --use_fsdp."
        )


@contextmanager
def shard_model(
    view: nn.Module, peak_rates: Mapping[Tensor, float], distributed: DistributedContext
) -> Iterator[dict[Tensor, float]]:
    """Shard a private view of a model, and yield the learning rate of each sharded parameter.

    The unsharded weights are empty inside the context, and have the trained values after it.
    """
    trainable = {name: weight for name, weight in view.named_parameters() if weight in peak_rates}
    frozen = {weight for weight in view.parameters() if weight not in peak_rates}
    device = next(iter(peak_rates)).device
    with torch.accelerator.device_index(device.index):  # FSDP uses the current device
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        for unit in (*get_decoder_blocks(view), view):
            _configure_collectives(fully_shard(unit, mesh=mesh, ignored_params=frozen), distributed)
        for weight in trainable.values():
            weight.data = weight.new_empty(0)
        shards: dict[str, Any] = {name: view.get_parameter(name) for name in trainable}
        yield {shards[name]: peak_rates[weight] for name, weight in trainable.items()}
        for name, weight in trainable.items():
            distributed.all_gather_object(None)
            weight.data = shards[name].detach().full_tensor()
            shards[name].to_local().untyped_storage().resize_(0)  # FSDP's reference cycles delay its release


def _configure_collectives(unit: Any, distributed: DistributedContext) -> None:
    """Reduce gradients by sum, since each rank's loss is already divided by the global batch size."""
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    unit.set_custom_all_gather(_AllGather(distributed))
    unit.set_custom_reduce_scatter(_ReduceScatter(distributed))
