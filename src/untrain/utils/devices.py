"""Copies between devices that do not make the host wait."""

import torch
from torch import Tensor


def move_to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Like `tensor.to(device, dtype)`, which from the CPU waits until all work that is queued on a GPU is done.

    This copy is queued too, so the host prepares the next batch while the GPU trains on the previous one.
    """
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        tensor = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device, dtype)
