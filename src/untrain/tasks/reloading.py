"""Load a staged model as its user will, and require the tensors and outputs of the audited model."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices, Records
from untrain.data.schema import ModelInputs
from untrain.errors import UntrainError, format_values
from untrain.models.classifier import Classifier, copy_module, iterate_scoring_batches
from untrain.models.weights import StateDict, get_tensor_state
from untrain.provenance.verification import describe_loading_info, summarize_error
from untrain.utils.seeding import use_seed

PROBE_RECORD_COUNT = 16
OUTPUT_TOLERANCE = 1e-3  # relative to the largest absolute output
BUFFER_TOLERANCE = 1e-2  # covers rounding to bfloat16


class ModuleProbe(Protocol):
    @property
    def module(self) -> nn.Module:
        """The caller's module, into which they will load the saved weights. It is not modified."""

    def compute_outputs(self, module: nn.Module) -> Tensor:
        """Return the outputs of `module` on a fixed batch, without modifying either."""


@dataclass(frozen=True)
class ClassifierProbe:
    """A copy of the caller's classifier, into which they will load the saved weights, and a batch to run it on."""

    template: Classifier
    inputs: ModelInputs

    @classmethod
    def from_records(cls, model: Classifier, records: Records, indices: RecordIndices) -> Self:
        stride = max(1, len(indices) // PROBE_RECORD_COUNT)
        with use_seed(0):  # the dataset may augment
            batch = next(iterate_scoring_batches(records, indices[::stride][:PROBE_RECORD_COUNT]))
        return cls(model, batch.inputs)

    @property
    def module(self) -> nn.Module:
        return self.template.module

    def compute_outputs(self, module: nn.Module) -> Tensor:
        """Run copies, since a forward pass may modify buffers and its inputs."""
        return self.template.with_module(copy_module(module).eval()).compute_scores(copy.deepcopy(self.inputs))


class ReloadError(UntrainError):
    """The saved files do not reproduce the audited model."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The saved model would not be the audited one, so nothing was written: {problem}. Keep everything that "
            "affects the output in the model's state_dict or config, and do not modify the model after the audit."
        )


def _is_equal(first: Tensor, second: Tensor) -> bool:
    """Compare values, whatever the dtypes and devices. NaN equals NaN."""
    if first.shape != second.shape:
        return False
    dtype = first.dtype if first.dtype == second.dtype else torch.promote_types(first.dtype, second.dtype)
    first, second = first.to(dtype).to_dense(), second.to(first.device, dtype).to_dense()
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _validate_equal_tensors(expected: StateDict, actual: StateDict) -> None:
    different_names = [
        name
        for name in {**expected, **actual}
        if name not in expected or name not in actual or not _is_equal(expected[name], actual[name])
    ]
    if different_names:
        raise ReloadError(f"after loading, the tensors {format_values(different_names, 3)} differ")


def _validate_equal_outputs(audited: nn.Module, reloaded: nn.Module, compute_outputs: Callable[[Any], Tensor]) -> None:
    def run_seeded(module: nn.Module) -> Tensor:
        with use_seed(0), torch.no_grad():  # some models sample in eval mode too
            return compute_outputs(module).cpu().nan_to_num(0, 0, 0)

    expected, actual = run_seeded(audited), run_seeded(reloaded)
    if expected.shape != actual.shape:
        raise ReloadError(f"after loading, its output has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if (difference := (expected - actual).abs().max()) > OUTPUT_TOLERANCE * expected.abs().max():
        raise ReloadError(f"after loading, its outputs differ by up to {difference:.3g}, though its tensors are equal")


def check_weights_file(path: Path, audited: nn.Module, probe: ModuleProbe) -> None:
    """Raise ReloadError unless a strict load of `path` into the caller's module reproduces `audited`."""
    reloaded = copy_module(probe.module)
    # safetensors holds only tensors, so any other extra state stays that of the caller's module.
    extra_state = {name: value for name, value in reloaded.state_dict().items() if not isinstance(value, Tensor)}
    try:
        reloaded.load_state_dict(extra_state | load_file(path))
    except Exception as error:
        raise ReloadError(f"{path.name} does not load ({summarize_error(error)})") from error
    _validate_equal_tensors(get_tensor_state(audited), get_tensor_state(reloaded))
    _validate_equal_outputs(audited, reloaded, probe.compute_outputs)


def _copy_rounded_buffers(audited: nn.Module, reloaded: nn.Module) -> None:
    """`model.half()` also rounds non-persistent buffers such as rotary frequencies, which loading computes anew."""
    audited_buffers = dict(audited.named_buffers())
    for name, buffer in list(reloaded.named_buffers()):
        rounded = audited_buffers.get(name)
        if rounded is None or rounded.shape != buffer.shape or not buffer.is_floating_point():
            continue
        if torch.allclose(rounded.to(buffer), buffer, rtol=BUFFER_TOLERANCE, atol=1e-7):
            module_path, _, attribute = name.rpartition(".")
            setattr(reloaded.get_submodule(module_path), attribute, rounded)


def _compute_probe_logits(model: Any) -> Tensor:
    from untrain.models.copies import copy_for_inference
    from untrain.models.encoder_decoder import compute_probe_logits
    from untrain.models.scoring import get_probe_tokens

    token_ids = torch.tensor([get_probe_tokens(model) * 2], device=model.device)
    return compute_probe_logits(copy_for_inference(model), token_ids).float()


def _find_loading_class(model: Any) -> Any:
    """Return the class of `model`, or its nearest base class if the constructor needs more than a config."""
    for model_class in type(model).__mro__:
        with suppress(TypeError):
            inspect.signature(model_class).bind(model.config)
            return model_class
    return type(model)


def check_pretrained_directory(directory: Path, audited: Any, probe: ModuleProbe | None) -> None:
    """Raise ReloadError unless `from_pretrained(directory)` reproduces `audited`. A language model has no `probe`."""
    from untrain.models.adapters import get_applied_adapters, get_transformers_model

    model = get_transformers_model(audited)
    settings = {"device_map": str(model.device), "attn_implementation": model.config._attn_implementation}
    model_class = _find_loading_class(model)
    try:
        with use_seed(0):
            reloaded, loading_info = model_class.from_pretrained(str(directory), output_loading_info=True, **settings)
    except Exception as error:
        raise ReloadError(f"from_pretrained fails ({summarize_error(error)})") from error
    expected, actual = get_tensor_state(model), get_tensor_state(reloaded)
    if model_class is not type(model):  # the subclass's own tensors, which the outputs must then not depend on
        subclass_names = expected.keys() & set(loading_info["unexpected_keys"])
        loading_info["unexpected_keys"] = set(loading_info["unexpected_keys"]) - subclass_names
        expected = {name: tensor for name, tensor in expected.items() if name not in subclass_names}
    if problem := describe_loading_info(loading_info):
        raise ReloadError(problem)
    for adapter_name in get_applied_adapters(model):  # `from_pretrained` names its adapter "default"
        actual = {
            ".".join(adapter_name if part == "default" else part for part in name.split(".")): tensor
            for name, tensor in actual.items()
        }
    _validate_equal_tensors(expected, actual)
    _copy_rounded_buffers(model, reloaded)
    _validate_equal_outputs(model, reloaded, _compute_probe_logits if probe is None else probe.compute_outputs)
