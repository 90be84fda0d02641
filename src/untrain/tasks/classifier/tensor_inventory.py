"""Find the tensors of a classifier that do not affect its outputs, and those that copy its weights, as EMA does."""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from untrain.errors import format_count, format_values
from untrain.models.classifier import Classifier, copy_module, repeat_single_index
from untrain.models.constant_tensors import is_constant
from untrain.models.tensor_sources import collect_tensors, find_unexplained_tensors
from untrain.models.unused_tensors import find_unused_tensors
from untrain.models.weight_similarity import CopyMap, find_weight_copies, synchronize_copies
from untrain.models.weights import get_tensor_state
from untrain.training.sisa import Ensemble

if TYPE_CHECKING:
    from untrain.tasks.classifier.request import ClassifierRequest

TRIAL_RECORD_COUNT = 8  # of the forget set, and as many of the retain set
MAX_ACCURACY_RECORDS = 2000
MAX_SYNCHRONIZATION_ACCURACY_DROP = 0.1  # above it, the tensors were not copies


class TensorInventory:
    """`model` is not changed. Each property runs it at most on a few records."""

    def __init__(self, model: Classifier, request: "ClassifierRequest") -> None:
        self._model, self._request = model, request
        self.tensors = collect_tensors(model.module)

    @cached_property
    def unexplained_names(self) -> list[str]:
        """The tensors that may have been computed from training records."""
        return find_unexplained_tensors(self._model.module, self.tensors, self._request.initializer.base)

    @cached_property
    def unused_names(self) -> list[str]:
        """The unexplained tensors on which the class scores do not depend."""
        return self.find_unused(self.unexplained_names)

    def find_unused(self, names: list[str], *, training: bool = False) -> list[str]:
        """Return those of `names` on which the class scores do not depend, in eval mode or in `training` mode."""
        if not names:
            return []
        request, model = self._request, self._model.with_module(copy_module(self._model.module).train(training))
        groups = (request.forget_indices, request.retain_indices)
        indices = np.concatenate([group[:: max(1, len(group) // TRIAL_RECORD_COUNT)] for group in groups])
        inputs = request.train.batch(repeat_single_index(indices)).inputs
        return find_unused_tensors(model.module, names, lambda: model.logits(inputs).clamp_min(-1e30))

    @cached_property
    def weight_copies(self) -> list[CopyMap]:
        """A copy is frozen or untrained beside a trained source, or else unused beside a used one."""
        module, state = self._model.module, get_tensor_state(self._model.module)
        if isinstance(module, Ensemble):  # members may share their initialization
            return []
        distinct: dict[int, Tensor] = {
            tensor.data_ptr(): tensor
            for tensor in state.values()
            if tensor.ndim > 1 and tensor.layout is torch.strided and not is_constant(tensor)
        }
        if max(Counter(tensor.shape for tensor in distinct.values()).values(), default=0) < 2:
            return []
        parameters = dict(module.named_parameters(remove_duplicate=False))
        used = set(state) - set(self.unused_names)
        trainable = {name for name, weight in parameters.items() if weight.requires_grad}
        if self._model.train_format is not None:  # an EMA copy that serves inference alone may have requires_grad
            trainable -= set(self.find_unused(sorted(trainable), training=True))
        frozen = [name for name in self.unexplained_names if name in state and name not in trainable]
        if trainable and (copies := find_weight_copies(state, frozen, trainable, used)):
            return copies
        sources = used & set(parameters) & set(self.unexplained_names)
        return find_weight_copies(state, [name for name in self.unused_names if name in state], sources, used)


def _compute_accuracy(model: Classifier, request: "ClassifierRequest") -> float:
    records, indices = request.utility_rows
    indices = indices[:: max(1, len(indices) // MAX_ACCURACY_RECORDS)]
    return float(np.mean(model.predict_logits(records, indices).argmax(1).numpy() == records.labels[indices]))


def freeze_copies(request: "ClassifierRequest") -> Classifier:
    """Return `request.model` with its EMA copies frozen, so that no method resets what training would not restore."""
    model, inventory = request.model, request.inventory
    names = [name for copies in inventory.weight_copies for name in copies if name in model.trainable()]
    if not names:
        return model
    frozen = model.with_module(copy_module(model.module))
    for name in names:
        frozen.module.get_parameter(name).requires_grad_(False)
    return frozen


def rebuild_copies(model: Classifier, request: "ClassifierRequest") -> tuple[Classifier, list[str]]:
    """Return the unlearned `model` with each EMA copy set to its source, and a note if there is one."""
    inventory = request.inventory
    copies = {name: source for copy_map in inventory.weight_copies for name, source in copy_map.items()}
    if not copies:
        return model, []
    rebuilt = model.with_module(copy_module(model.module))
    synchronize_copies(rebuilt.module, copies)
    changes_outputs = not set(copies) & set(inventory.unexplained_names) <= set(inventory.unused_names)
    if changes_outputs and (
        _compute_accuracy(model, request) - _compute_accuracy(rebuilt, request) > MAX_SYNCHRONIZATION_ACCURACY_DROP
    ):
        return model, []
    note = (
        f"The model holds a second copy of its weights in {format_count(len(copies), 'tensor')} "
        f"({format_values(copies, 2)}), which was trained on the forget set. The copy was set to the new weights."
    )
    return rebuilt, [note]
