"""What a recipe records about a retraining: the digests of the retain set and of `base`, and the hardware.

Receipts store these digests, so their encoding must not change.
"""

import hashlib
import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_info

from untrain.data.text_dataset import TextRecord
from untrain.models.weights import StateDict, compute_weights_digest
from untrain.parallel.distributed import get_process_count
from untrain.provenance.receipts import ReceiptKey


def _describe_text_record(record: TextRecord) -> list[Any]:
    variants = list(map(_describe_text_record, record.variants))
    rejected = [] if record.rejected is None else [_describe_text_record(record.rejected)]
    return [record.turns, record.text, asdict(record.context), record.tools, variants, *rejected]


def compute_content_keys(records: Any) -> list[bytes]:
    """Return a digest of all that training reads from each row. A fingerprint omits labels, context and letter case."""
    if hasattr(records, "content_keys"):
        return list(records.content_keys)
    texts = (json.dumps(_describe_text_record(record), sort_keys=True, default=str) for record in records)
    return [hashlib.sha256(text.encode()).digest() for text in texts]


def compute_multiset_digest(content_keys: Iterable[bytes], key: ReceiptKey) -> str:
    """Return a digest that ignores the order of the rows, and counts duplicates.

    It is keyed. Otherwise the digests of two requests would let the holder of the later retain set confirm a guess of
    the rows that were removed between them.
    """
    return key.hash_rows(hashlib.sha256(b"".join(sorted(content_keys))).digest())


def compute_base_digest(state: StateDict) -> str | None:
    """Return a digest of the values in float32, so that it does not depend on the dtype that `base` was loaded in."""
    digests = [
        compute_weights_digest({name: state[name].float() if state[name].is_floating_point() else state[name]})
        for name in sorted(state)
    ]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests else None


def restore_base_rounding(state: StateDict, digest: str | None) -> StateDict | None:
    """Return `state`, or else its cast to half precision, if that has `digest`. A request may have loaded it so."""
    if compute_base_digest(state) == digest:
        return state
    for dtype in (torch.bfloat16, torch.float16):
        rounded = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in state.items()}
        if compute_base_digest(rounded) == digest:
            return rounded
    return None


@cache
def _get_processor_name() -> str:
    """BLAS libraries select their kernels by the processor's model, and not only by its instruction set."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        for line in file:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def get_attention_implementation(module: Any) -> str | None:
    """Return the attention kernel of a Hugging Face model, which its saved config does not name."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def describe_environment(module: Any) -> dict[str, str]:
    """Return the properties of this process that change the rounding in a training run of `module`, or of any model."""
    if not isinstance(module, torch.nn.Module):
        thread_count = max((pool["num_threads"] for pool in threadpool_info()), default=1)
        return {"device": "cpu", "processor": _get_processor_name(), "threads": str(thread_count)}
    device = next(module.parameters()).device
    environment = {
        "device": device.type,
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else _get_processor_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        "processes": str(get_process_count()),
    }
    with suppress(RuntimeError):  # raised if the precision was set for a single backend
        environment["matmul_precision"] = torch.get_float32_matmul_precision()
    if attention := get_attention_implementation(module):
        environment |= {"attention": attention, "transformers": version("transformers")}
    return environment
