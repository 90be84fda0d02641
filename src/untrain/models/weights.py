"""Digests, comparisons and files of model weights, and the source that they were loaded from."""

import hashlib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from untrain.errors import InputError, format_values
from untrain.models.cloning import is_opacus_wrapper
from untrain.utils.io import atomic_file

SOURCE_ATTRIBUTE = "_untrain_weights_source"
SAMPLES_PER_TENSOR = 1024
CAST_SEQUENCES = (
    (),
    (torch.float16,),
    (torch.bfloat16,),
    (torch.float16, torch.bfloat16),
    (torch.bfloat16, torch.float16),
)
StateDict = Mapping[str, Tensor]
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # of DataParallel and torch.compile


def set_weights_source(module: nn.Module, source: str | os.PathLike[str]) -> None:
    """Record the file, directory or Hugging Face name that untrain loaded the weights of `module` from."""
    path = Path(source).expanduser()
    vars(module)[SOURCE_ATTRIBUTE] = str(path.absolute()) if path.exists() else os.fspath(source)


def get_weights_sources(module: nn.Module) -> list[str]:
    """Return the sources that untrain and transformers recorded on `module`, the most specific first."""
    sources = (getattr(module, name, None) for name in (SOURCE_ATTRIBUTE, "name_or_path"))
    return list(dict.fromkeys(os.fspath(source) for source in sources if isinstance(source, str | Path) and source))


def locate_source(source: str) -> Path | None:
    """Return the local path of a file, a directory, or a Hugging Face name that is in the download cache."""
    if not source:
        return None
    with suppress(OSError, ValueError):  # neither a valid path nor a valid repository id
        if (path := Path(source).expanduser()).exists():
            return path
        if find_spec("huggingface_hub"):
            from huggingface_hub import try_to_load_from_cache

            for name in ("config.json", "adapter_config.json"):
                if isinstance(cached := try_to_load_from_cache(source, name), str):
                    return Path(cached).parent
    return None


def _hash_samples(samples: list[Tensor], casts: tuple[torch.dtype, ...]) -> str:
    values = (reduce(lambda tensor, dtype: tensor.to(dtype), casts, sample).float() for sample in samples)
    digests = {hashlib.sha256(tensor.numpy().tobytes()).digest() for tensor in values}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def compute_cast_fingerprints(module: nn.Module) -> list[str]:
    """Hash a strided sample of each floating-point tensor, once for each of `CAST_SEQUENCES`.

    The first fingerprint is of the values as they are. None depends on the tensors' names, order, dtype or tying.
    """
    samples = [
        tensor.reshape(-1)[:: math.ceil(tensor.numel() / SAMPLES_PER_TENSOR)].cpu().float()
        for tensor in module.state_dict().values()
        if type(tensor) is Tensor and tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel()
    ]
    return [_hash_samples(samples, casts) for casts in CAST_SEQUENCES] if samples else []


def get_tensor_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}


def compute_weights_digest(state: StateDict) -> str:
    """Return the SHA-256 of each tensor's name, dtype, shape and bytes, sorted by name, without wrapper prefixes."""
    hasher = hashlib.sha256()
    prefix_length = min((len(name) - len(WRAPPER_PREFIX.sub("", name)) for name in state), default=0)
    for name in sorted(state):
        tensor = state[name].detach().cpu().contiguous()
        hasher.update(f"{name[prefix_length:]} {tensor.dtype} {list(tensor.shape)}\n".encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the user's module inside `torch.compile`, Opacus and data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    if is_opacus_wrapper(module):
        return unwrap_module(module.get_submodule("_module"))
    return unwrap_module(inner) if (inner := module._modules.get("_orig_mod")) is not None else module


def get_unwrapped_name(name: str, module: nn.Module) -> str:
    """Return the name that the weight `name` of `module` has in `unwrap_module(module)`."""
    path = next(path for path, layer in module.named_modules() if layer is unwrap_module(module))
    return name.removeprefix(f"{path}.") if path else name


def compute_module_digests(module: nn.Module) -> list[str]:
    """Return the digests of the state_dict and of the parameters alone, since train mode modifies some buffers."""
    state, parameters = get_tensor_state(inner := unwrap_module(module)), dict(inner.named_parameters())
    states: list[StateDict] = [state] if state.keys() == parameters.keys() else [state, parameters]
    return [compute_weights_digest(tensors) for tensors in states]


def _to_real(tensor: Tensor) -> Tensor:
    return tensor.detach().abs() if tensor.is_complex() else tensor.detach()


def are_all_finite(tensors: Iterable[Tensor]) -> bool:
    """Check each tensor's minimum and maximum, which avoids allocating a mask of the tensor's size."""
    return all(torch.stack(_to_real(tensor).aminmax()).isfinite().all() for tensor in tensors if tensor.numel())


def has_same_weights(first: nn.Module, second: nn.Module) -> bool:
    """Return whether the state_dicts are equal after `second` is cast to the dtypes of `first`."""
    left, right = get_tensor_state(first), get_tensor_state(second)
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name].to(left[name])) for name in left)


def compute_weight_similarity(first: nn.Module, second: nn.Module, base: StateDict | None = None) -> float:
    """Return the cosine similarity of the trainable matrices minus `base`: near 0 for independent initializations."""
    pairs = [
        [(weight.detach() - (base[name].to(weight) if base and name in base else 0)).float() for weight in (a, b)]
        for (name, a), b in zip(first.named_parameters(), second.parameters(), strict=False)
        if a.ndim > 1 and a.requires_grad
    ]
    norm_product = math.sqrt(sum(float((a * a).sum()) for a, _ in pairs) * sum(float((b * b).sum()) for _, b in pairs))
    return sum(float((a * b).sum()) for a, b in pairs) / norm_product if norm_product else 0.0


def get_tensor_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in get_tensor_state(module).items()}


def save_weights(state: StateDict, path: Path) -> None:
    """Write tied weights under each of their names, so that a strict `load_state_dict` accepts the file."""
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()
    }
    with atomic_file(path) as staging_file:
        save_file(copies, staging_file, metadata={"format": "pt"})


def _find_omitted_aliases(module: nn.Module, stored_names: Collection[str]) -> set[str]:
    """Return the names that `safetensors.torch.save_model` omits, as their memory is within a stored tensor's."""
    tensors = {name: tensor for name, tensor in get_tensor_state(module).items() if tensor.layout == torch.strided}
    spans = {name: (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for name, tensor in tensors.items()}
    stored_spans = [span for name, span in spans.items() if name in stored_names]
    return {
        name
        for name, (start, stop) in spans.items()
        if name not in stored_names and start and any(low <= start and stop <= high for low, high in stored_spans)
    }


def read_weights(path: Path) -> Any:
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"Cannot read weights from {path}: {str(error).splitlines()[0] if str(error) else 'it is empty'}. "
            "Pass a .safetensors file, or a .pt file that contains a state_dict and nothing else."
        ) from error


def load_weights(module: nn.Module, path: Path) -> nn.Module:
    state, expected = read_weights(path), get_tensor_shapes(module)
    entries = state if isinstance(state, Mapping) else {}
    actual = {name: getattr(value, "shape", None) for name, value in entries.items()}
    aliases = _find_omitted_aliases(module, actual)
    names = (name for name in expected | actual if name not in aliases)
    if mismatches := [name for name in names if expected.get(name) != actual.get(name)]:
        raise InputError(
            f"The weights in {path} do not fit the model: {format_values(mismatches, 4)} differ in name or shape. "
            "Pass the state_dict of this architecture."
        )
    module.load_state_dict(state, strict=not aliases)
    set_weights_source(module, path)
    return module


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes, including torch's cached blocks, which the driver counts as used."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0]) + cached_bytes
