"""Accounting for every tensor of an audited classifier (docs/audit.md)."""

import numpy as np
import torch
from torch import Tensor, nn

from untrain.auditing.classifier.context import ClassifierAuditContext
from untrain.auditing.decision import CheckOutcomes, ExactTraining, create_veto
from untrain.auditing.tensor_accounting import create_tensor_veto, list_carried_over_tensors
from untrain.data.fingerprints import get_main_input
from untrain.errors import format_count, format_values
from untrain.models.classifier import iterate_scoring_batches
from untrain.models.constant_tensors import is_constant, is_data_independent
from untrain.models.tensor_sources import (
    collect_tensors,
    collect_unregistered_modules,
    collect_unsaved_tensors,
    find_carried_over_tensors,
    has_equal_rows,
    has_equal_values,
)
from untrain.models.weight_similarity import compute_cosine
from untrain.results.audit import CheckKind, CheckStatus
from untrain.results.exactness import TensorSource
from untrain.results.unlearning import ResidualArtifact

MIN_FEATURE_COUNT = 8  # below it, rows are close to each other by chance
STORED_COSINE = 0.99999  # allows for half precision and for normalization
MAX_COSINE_COUNT = 1 << 24
RELATED_COSINE = 0.5
MIN_REFERENCE_DISTANCE = 0.5  # from the original, relative to a reference model's
MIN_BANK_LENGTH = 100


def _split_rows(tensor: Tensor, width: int) -> list[Tensor]:
    """Return the ways to read `tensor` as [rows, width]: by trailing axes, and by columns as in a MoCo queue."""
    trailing = np.cumprod(tensor.shape[::-1])
    by_rows = [tensor.reshape(-1, width)] if width in trailing else []
    return by_rows + ([tensor.T] if tensor.ndim == 2 and len(tensor) == width else [])


def _match_rows(queries: Tensor, rows: Tensor) -> Tensor:
    """Return for each query whether one of `rows` equals it: exactly for token ids, else up to scale and offset."""
    if not queries.is_floating_point():
        if rows.is_floating_point():
            return torch.zeros(len(queries), dtype=torch.bool)
        inverse = torch.cat([queries.long(), rows.cpu().long()]).unique(dim=0, return_inverse=True)[1]
        return torch.isin(inverse[: len(queries)], inverse[len(queries) :])

    def normalize_rows(values: Tensor) -> Tensor:
        values = values.cpu().double()
        return nn.functional.normalize(values - values.mean(1, keepdim=True))

    chunks, queries = rows.split(max(1, MAX_COSINE_COUNT // max(queries.shape))), normalize_rows(queries)
    return torch.stack([(queries @ normalize_rows(chunk).T > STORED_COSINE).any(1) for chunk in chunks]).any(0)


def _find_stored_records(context: ClassifierAuditContext) -> tuple[list[str], int]:
    """Return the tensors that contain inputs of the forget set, and how many records they contain."""
    request, module, inventory = context.request, context.unlearned.module, context.inventory
    trainable = {name for name, weight in module.named_parameters(remove_duplicate=False) if weight.requires_grad}
    names = [name for name in inventory.tensors if name not in trainable]
    names = [name for name in names if context.tensor_sources[name] is not TensorSource.BASE]
    names += [] if context.is_forward_only else inventory.unused_names
    tensors = {name: inventory.tensors[name] for name in names} | collect_unsaved_tensors(module)
    tensors = {name: tensor for name, tensor in tensors.items() if not (tensor.is_complex() or is_constant(tensor))}
    indices = request.forget_indices[request.split.retained_copy_counts == 0]
    storing_names, stored_indices = dict[str, None](), set[int]()
    for batch in iterate_scoring_batches(request.train, indices) if tensors and len(indices) else ():
        values = get_main_input(batch.inputs)
        if values is None or values[0].numel() < MIN_FEATURE_COUNT or values.is_complex():
            continue
        queries = values.flatten(1).cpu()
        for name, tensor in tensors.items():
            for rows in _split_rows(tensor, queries.shape[1]):
                if len(matches := batch.indices[_match_rows(queries, rows).numpy()]):
                    storing_names[name] = None
                    stored_indices.update(matches.tolist())
    return list(storing_names), len(stored_indices)


def _is_derived(context: ClassifierAuditContext, names: list[str]) -> bool:
    """Return whether the unused tensors `names`, all of one layer, may come from the original model."""
    tensors = context.inventory.tensors
    reference = collect_tensors(context.reference_models[0].module) if context.reference_models else {}
    if all(has_equal_values(tensors[name], reference.get(name)) for name in names):
        return False  # `fitted_tensor_sources` decides whether `fit` copied them
    if context.original is None:
        return True
    original = collect_tensors(context.original.module)
    names = [name for name in names if name in original and original[name].shape == tensors[name].shape]
    if not names:
        return True
    if any(
        has_equal_values(tensors[name], original[name]) or has_equal_rows(tensors[name], original[name])
        for name in names
    ):
        return True

    def flatten_tensors(state: dict[str, Tensor]) -> Tensor:
        vectors = (state[name].cpu().flatten().real.float() for name in names)
        return torch.cat([vector - vector.mean() for vector in vectors])

    actual, original_values = flatten_tensors(tensors), flatten_tensors(original)
    if all(name in reference and reference[name].shape == tensors[name].shape for name in names):
        reference_values = flatten_tensors(reference)
        # A statistic of the data, such as class means, is close to the original's after retraining too.
        if (actual - original_values).norm() > MIN_REFERENCE_DISTANCE * (
            reference_values - original_values
        ).norm() and (compute_cosine(reference_values, original_values) > RELATED_COSINE):
            return False
    return not compute_cosine(actual, original_values) < RELATED_COSINE


def _find_unaudited_tensors(context: ClassifierAuditContext) -> list[str]:
    """Return the tensors of an approximate result that may come from the original, and that no check reaches."""
    inventory, module = context.inventory, context.unlearned.module
    paired = {name for copies in inventory.weight_copies for pair in copies.items() for name in pair}
    layers: dict[str, list[str]] = {}
    for name in (name for name in inventory.unused_names if name not in paired):
        layer, _, attribute = name.rpartition(".")
        layers.setdefault(layer if attribute in ("weight", "bias") else name, []).append(name)
    derived = [name for names in layers.values() if _is_derived(context, names) for name in names]
    if context.original is None:
        return derived
    original, copies = collect_tensors(context.original.module), set[str]().union(*inventory.weight_copies)
    parameters = dict(module.named_parameters(remove_duplicate=False))

    def is_carried_over(name: str) -> bool:
        tensor = inventory.tensors[name]
        if name in copies:
            return has_equal_values(tensor, original[name])
        is_bank = name not in parameters and _is_memory_bank(tensor, len(context.request.train))
        return is_bank and (has_equal_values(tensor, original[name]) or has_equal_rows(tensor, original[name]))

    return derived + [name for name in inventory.unexplained_names if name in original and is_carried_over(name)]


def _is_memory_bank(tensor: Tensor, record_count: int) -> bool:
    """Return whether it has an entry for each training record. It then holds them, whatever the outputs are."""
    return record_count >= MIN_BANK_LENGTH and record_count in (*tensor.shape[:1], *tensor.shape[-1:])


def find_unsaved_tensors(context: ClassifierAuditContext) -> list[str]:
    """Return what the model object carries over outside its `state_dict`: memory banks, queues and hidden modules.

    The built-in training has also trained with any such tensor, so for it each one counts.
    """
    if context.original is None:
        return []
    module, original = context.unlearned.module, context.original.module
    original_tensors, buffers = collect_unsaved_tensors(original), dict(module.named_buffers())
    is_strict, base = context.exact_training is ExactTraining.BUILT_IN, context.request.initializer.base
    is_explained = is_data_independent if is_strict else is_constant
    carried = {
        name: tensor
        for name, tensor in collect_unsaved_tensors(module).items()
        if has_equal_values(tensor, original_tensors.get(name))
        and not (is_explained(tensor) or has_equal_values(tensor, base.get(name)))
    }
    record_count = len(context.request.train)
    names = [name for name, tensor in carried.items() if is_strict or _is_memory_bank(tensor, record_count)]
    matrices = [name for name in carried if name in buffers and name not in names and carried[name].ndim > 1]
    names += context.inventory.find_unused(matrices)
    original_modules = collect_unregistered_modules(original)
    for name, hidden in collect_unregistered_modules(module).items():
        if name in original_modules and find_carried_over_tensors(hidden, collect_tensors(original_modules[name]), {}):
            names.append(name)
    return names


def check_stored_records(context: ClassifierAuditContext) -> tuple[CheckOutcomes, list[str]]:
    """Return a veto if tensors store inputs of the forget set, and the names of those tensors."""
    outcomes = CheckOutcomes()
    storing_names, stored_count = _find_stored_records(context)
    if storing_names:
        listed = format_values(storing_names)
        finding = f"The inputs of {format_count(stored_count, 'record')} of the forget set are stored in {listed}."
        remedy = f"Rebuild {listed} from the retain set alone, or delete the rows."
        outcomes.decisive.append(create_veto(CheckKind.STORED_RECORDS, finding, remedy, CheckStatus.LEAK))
        description = f"The new model, which stores the records' inputs in {listed}"
        outcomes.residual_artifacts.append(ResidualArtifact(description, None))
    return outcomes, storing_names


def check_tensors(context: ClassifierAuditContext) -> CheckOutcomes:
    outcomes, storing_names = check_stored_records(context)
    unaudited = (
        list_carried_over_tensors(context.tensor_sources) if context.is_exact else _find_unaudited_tensors(context)
    )
    inherited = list_carried_over_tensors(context.fitted_tensor_sources)
    names = dict.fromkeys([*unaudited, *inherited, *find_unsaved_tensors(context)])
    return outcomes + create_tensor_veto([name for name in names if name not in storing_names])
