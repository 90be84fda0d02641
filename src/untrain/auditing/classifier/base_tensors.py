"""Evidence in the tensors of a classifier's `base` that they were taken from the trained model or from its data."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from untrain.auditing.classifier.context import ClassifierAuditContext
from untrain.data.dataset import Batch, RecordIndices, Records
from untrain.data.fingerprints import get_main_input
from untrain.errors import format_values
from untrain.models.classifier import iterate_scoring_batches
from untrain.models.constant_tensors import is_data_independent
from untrain.models.reinitialization import list_resettable_buffers
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weight_similarity import RELATED_COSINE, compute_cosine, is_matrix, select_block
from untrain.models.weights import get_tensor_state
from untrain.tasks.classifier.request import ClassifierRequest

ValueGetter = Callable[[Batch], Tensor | None]  # returns one row for each record

MAX_RELATIVE_ERROR = 1e-3  # of a statistic that was computed in float32, or with an epsilon
MAX_ERROR_RATIO = 0.5  # its distance from the statistic of all rows, over that from the statistic of the retain set

UNCHANGED_BACKBONE_FINDING = (
    "The model's trainable backbone equals that of `base`, as it does after fine-tuning in place. Load the pretrained "
    "weights again; or if only the head was trained, call requires_grad_(False) on the backbone."
)
SHARED_MEMORY_FINDING = (
    "`base` is a part of the trained model itself, so it has whatever training changed there, such as the running "
    "statistics of frozen BatchNorm layers. Load the pretrained weights again."
)


def _has_unchanged_trainable_weights(request: ClassifierRequest) -> bool:
    """Return whether most trainable weights equal those of `base`, and the others are unrelated, as a new head is."""
    base, size_balance = request.initializer.base, 0
    for name, weight in request.model.trainable().items():
        if name not in base or not is_matrix(weight):
            continue
        if has_equal_values(weight.detach(), base[name]):
            size_balance += weight.numel()
        elif compute_cosine(*(select_block(matrix).float().cpu() for matrix in (weight, base[name]))) > RELATED_COSINE:
            return False
        else:
            size_balance -= weight.numel()
    return size_balance > 0


def _shares_mutable_tensors(request: ClassifierRequest) -> bool:
    """Freezing does not protect running statistics, and says nothing if the whole model is frozen for inference."""
    if not isinstance(request.caller_model, torch.nn.Module):
        return False
    base, state = request.initializer.base, get_tensor_state(request.caller_model)
    names = list_resettable_buffers(request.caller_model) if request.has_trainable_weights else state
    return any(
        state[name].layout is torch.strided and state[name].data_ptr() == base[name].data_ptr() != 0
        for name in names
        if name in base and name in state
    )


def find_unchanged_backbone(context: ClassifierAuditContext) -> str | None:
    """Return a finding if `base` may be the original model's own backbone, after training."""
    request = context.request
    if request.original_model is not request.model or context.is_original_from_base:
        return None
    # A Hugging Face checkpoint is loaded with every weight trainable, and a named `base` is not changed in place.
    if request.base_name is None and _has_unchanged_trainable_weights(request):
        return UNCHANGED_BACKBONE_FINDING
    return SHARED_MEMORY_FINDING if _shares_mutable_tensors(request) else None


def _get_batch_input(batch: Batch) -> Tensor | None:
    return get_main_input(batch.inputs)


def _summarize_values(records: Records, indices: RecordIndices, get_values: ValueGetter) -> Tensor | None:
    """Return [5, *row shape]: count, sum, sum of squares, min and max. None unless rows are floats of one shape."""
    total = None
    for batch in iterate_scoring_batches(records, indices):
        values = get_values(batch)
        if values is None or not values.is_floating_point():
            return None
        values = values[: len(indices)].cpu().double()  # a single record is duplicated
        sums = torch.full_like(values[0], len(values)), values.sum(0), values.square().sum(0)
        summary = torch.stack([*sums, values.amin(0), values.amax(0)])
        if total is not None and total.shape != summary.shape:
            return None
        total = summary if total is None else _reduce_summaries(torch.stack([total, summary], 1))
    return total


def _reduce_summaries(summaries: Tensor) -> Tensor:
    """Pool axis 1 of [5, n, ...]."""
    return torch.stack([*summaries[:3].sum(1), summaries[3].amin(0), summaries[4].amax(0)])


def _iterate_statistics(summary: Tensor) -> Iterator[Tensor]:
    """Yield the usual normalization constants: of all values, of each feature, and along each axis."""
    groups = [summary.reshape(5, -1, 1), summary.reshape(5, 1, -1)]
    groups += [summary.movedim(axis, -1).reshape(5, -1, summary.shape[axis]) for axis in range(1, summary.ndim)]
    for count, total, squares, minimum, maximum in map(_reduce_summaries, groups):
        yield from (total / count, minimum, maximum, maximum - minimum)
        for denominator in (count, count - 1):
            variance = (squares - total**2 / count).clamp_min(0) / denominator
            yield from (variance, variance.sqrt())


def _compute_distance(values: Tensor, statistics: list[Tensor]) -> float:
    distances = (float((values - other).norm()) for other in statistics if other.shape == values.shape)
    return min(filter(np.isfinite, distances), default=np.inf)


def find_data_statistics(
    request: ClassifierRequest, get_values: ValueGetter = _get_batch_input, noun: str = "inputs"
) -> str | None:
    """Return a finding if `base` has a normalization constant of the training data that includes the forget set."""
    module = request.model.module
    excluded_names = {*dict(module.named_parameters(remove_duplicate=False)), *list_resettable_buffers(module)}
    excluded_names -= {name for name, weight in module.named_parameters() if not weight.requires_grad}
    values = get_values(request.train.batch(request.retain_indices[:1]))
    if values is None or not values.is_floating_point():
        return None
    sizes = {1, values[0].numel(), *values.shape[1:]}
    tensors = {
        name: tensor.flatten().cpu().double()
        for name, tensor in request.initializer.base.items()
        if name not in excluded_names and tensor.is_floating_point() and tensor.numel() in sizes
        if not (name.endswith((".weight", ".bias")) or is_data_independent(tensor))
    }
    if not tensors:
        return None
    removed_indices = np.setdiff1d(np.arange(len(request.train)), request.retain_indices)
    retained, removed = (
        _summarize_values(request.train, part, get_values) for part in (request.retain_indices, removed_indices)
    )
    if retained is None or removed is None or retained.shape != removed.shape:
        return None
    retained_statistics = list(_iterate_statistics(retained))
    all_statistics = list(_iterate_statistics(_reduce_summaries(torch.stack([retained, removed], 1))))
    names = [
        name
        for name, tensor in tensors.items()
        if _compute_distance(tensor, all_statistics)
        < min(MAX_RELATIVE_ERROR * tensor.norm(), MAX_ERROR_RATIO * _compute_distance(tensor, retained_statistics))
    ]
    if not names:
        return None
    return (
        f"In `base`, {format_values(names, 3)} was computed from the training {noun}, including the forget set. "
        "Compute it from the retain set alone."
    )
