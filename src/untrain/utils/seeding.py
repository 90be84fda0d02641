"""Seeding that preserves the caller's global random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_global_generators(seed: int) -> None:
    """Seed the three global generators that a dataset's transforms may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed all global generators and enable gradients inside the block, and restore both afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking for a GPU's state would start CUDA in a job that does not use it.
    cuda_devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    has_mps = torch.backends.mps.is_available()
    mps_state = torch.mps.get_rng_state() if has_mps else None
    try:
        with torch.random.fork_rng(cuda_devices, device_type="cuda"), torch.inference_mode(False):
            seed_global_generators(seed)
            if cuda_devices:
                torch.cuda.manual_seed_all(seed)
            if has_mps:
                torch.mps.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)


def derive_seed(seed: int, *stream: int) -> int:
    """Return an independent seed for `stream`, which is unlikely to equal a small seed that a user trained with."""
    return int(np.random.SeedSequence([seed, *stream]).generate_state(1)[0] >> 1)
