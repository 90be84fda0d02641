"""A classifier's built-in retraining: a pure function of architecture, `base`, retain set, seed and recipe.

Every recipe has these settings, beside those of its strategy:

    strategy         "scratch" or "pretrained"
    rounds           how many of the strategy's rounds are trained
    class_weighting  an exponent e for the class weights frequency**-e, the user's class weights, or "loss"
    prior_shift      a correction of that exponent after training, through the bias of the output layer
    frozen           the parameters that are not trained
    frozen_norms     the normalization layers whose running statistics stay those of `base`
    gains            the parameters that start at 1, of those that no layer initializes
    copies           the source of each tensor that is a copy of another, as in an exponential moving average
    channels_last    the memory format in training
    gpu_optimized    bfloat16 autocast and rounded learning rates; absent if false
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from untrain.data.dataset import RecordIndices, Records
from untrain.errors import InputError, format_values
from untrain.models.classifier import Classifier, Criterion, Objective
from untrain.models.constant_tensors import is_data_independent
from untrain.models.reinitialization import is_pretrained, reinitialize_module
from untrain.models.tensor_sources import add_aliases
from untrain.models.weight_similarity import synchronize_copies
from untrain.models.weights import StateDict, get_tensor_state
from untrain.training.class_balance import compute_prior_offsets, create_weighted_criterion, shift_output_bias
from untrain.training.retraining import pretrained, scratch
from untrain.training.retraining.clean_start import CleanStart, TrainingRound
from untrain.utils.seeding import derive_seed, use_seed

RETRAINING_STREAM = 17
PROBE_ROW_COUNT = 4
ROUND_PLANNERS = {"scratch": scratch.plan_rounds, "pretrained": pretrained.plan_rounds}


def sort_by_content(records: Records, indices: RecordIndices) -> RecordIndices:
    fingerprints = np.array([records.fingerprints[index] for index in indices.tolist()])
    return indices[np.lexsort((records.labels[indices], fingerprints))]


@dataclass(frozen=True)
class RetrainingInputs:
    """All that training may read. Of `architecture`, that is the structure and the tensors that no recipe replaces."""

    architecture: Classifier
    base: StateDict
    records: Records
    indices: RecordIndices
    seed: int
    criterion: Criterion | None

    def count_classes(self) -> RecordIndices:
        return np.bincount(self.records.labels[self.indices], minlength=self.architecture.class_count)

    def _create_objective(self, class_weighting: Any) -> Objective:
        if isinstance(class_weighting, int | float):
            return Objective(compute_prior_offsets(self.count_classes(), class_weighting) if class_weighting else None)
        if class_weighting != "loss":
            return Objective(criterion=create_weighted_criterion(class_weighting, self.count_classes()))
        if self.criterion is None:
            raise InputError("The recipe was trained with a custom loss. Pass it again as Options(loss=...).")
        return Objective(criterion=self.criterion)

    def create_start(self, settings: Mapping[str, Any]) -> tuple[CleanStart, set[str]]:
        """Return the starting point, and the names of its newly initialized tensors."""
        model = replace(self.architecture, channels_last=False).trainable_copy()
        module, copies = model.module, settings["copies"]
        known_names = {*get_tensor_state(module), *dict(module.named_modules())}
        names = {*settings["frozen"], *settings["frozen_norms"], *copies, *copies.values()}
        if unknown_names := sorted(names - known_names):
            raise InputError(
                f"The recipe names {format_values(unknown_names, 3)}, which the model does not have. Use a recipe "
                "from a receipt for this architecture."
            )
        with use_seed(derive_seed(self.seed, RETRAINING_STREAM)):
            new_names = reinitialize_module(module, self.base, settings["frozen"], settings["gains"])
        synchronize_copies(module, copies)
        frozen_names = {*settings["frozen"], *copies}
        for name, weight in module.named_parameters():
            weight.requires_grad_(name not in frozen_names and (weight.is_floating_point() or weight.is_complex()))
        if settings["channels_last"]:
            module.to(memory_format=torch.channels_last)
        has_pretraining = settings.get("strategy") == "pretrained" or is_pretrained(module, self.base)
        formats = {"channels_last": settings["channels_last"], "gpu_optimized": settings.get("gpu_optimized", False)}
        start = CleanStart(
            replace(self.architecture, module=module.eval(), **formats),
            self.records,
            sort_by_content(self.records, self.indices),
            frozenset(self.base if has_pretraining else ()),
            frozenset(settings["frozen_norms"]),
            self._create_objective(settings["class_weighting"]),
        )
        return start, new_names | set(copies)


@dataclass
class RetrainingRun:
    """One recipe in training. Each round has its own random stream, so nothing between two rounds affects them."""

    inputs: RetrainingInputs
    settings: Mapping[str, Any]
    start: CleanStart
    rounds: list[TrainingRound]
    initial_state: StateDict
    new_names: set[str]
    round_count: int = 0

    @classmethod
    def from_settings(cls, inputs: RetrainingInputs, settings: Mapping[str, Any]) -> Self:
        start, new_names = inputs.create_start(settings)
        state = get_tensor_state(start.model.module)
        initial_state = {
            name: inputs.base[name] if name in inputs.base and name not in new_names else tensor.clone()
            for name, tensor in state.items()
        }
        with use_seed(derive_seed(inputs.seed, RETRAINING_STREAM, 0, 1)):
            rounds = ROUND_PLANNERS[settings["strategy"]](start, settings)
        return cls(inputs, settings, start, rounds, initial_state, new_names)

    def train_next_round(self) -> None:
        self.round_count += 1
        # The caller's autocast context would change the result, and would keep using its first cast of each weight.
        full_precision = torch.autocast(self.start.model.device.type, enabled=False)
        with use_seed(derive_seed(self.inputs.seed, RETRAINING_STREAM, self.round_count)), full_precision:
            self.rounds[self.round_count - 1].train()

    def export_model(self, prior_shift: float = 0.0) -> Classifier | None:
        """Return a copy in the dtypes of the architecture, or None if no bias can apply `prior_shift`."""
        model, inputs, copies = self.start.model, self.inputs, self.settings["copies"]
        synchronize_copies(model.module, copies)
        if prior_shift:
            model = model.trainable_copy()

            def score_probe() -> torch.Tensor:
                synchronize_copies(model.module, copies)
                return model.predict_logits(inputs.records, self.start.indices[:PROBE_ROW_COUNT])

            offsets = compute_prior_offsets(inputs.count_classes(), prior_shift)
            with use_seed(0):
                if not shift_output_bias(model, offsets, score_probe(), score_probe):
                    return None
        return model.cast_like(inputs.architecture)

    def list_trained_names(self) -> set[str]:
        """A buffer that `forward` updated from the original's value still derives from that, and is not listed."""
        module, initial = self.start.model.module, self.initial_state
        clean_names = add_aliases(module, {*self.new_names, *self.inputs.base})
        names = [
            name
            for name, tensor in get_tensor_state(module).items()
            if not torch.equal(tensor, initial[name].to(tensor))
            and (name in clean_names or is_data_independent(initial[name]))
        ]
        return add_aliases(module, names)


def run_recipe(inputs: RetrainingInputs, settings: Mapping[str, Any]) -> tuple[RetrainingRun, Classifier]:
    try:
        run, round_count = RetrainingRun.from_settings(inputs, settings), settings["rounds"]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The recipe has a missing or invalid setting ({error}). Pass the `recipe.settings` of a receipt."
        ) from error
    if round_count not in range(1, len(run.rounds) + 1):
        raise InputError(f"The recipe has rounds={round_count!r}. Give an integer from 1 to {len(run.rounds)}.")
    while run.round_count < round_count:
        run.train_next_round()
    if (model := run.export_model(settings.get("prior_shift", 0.0))) is None:
        raise InputError("The recipe has a `prior_shift`, but the model has no trainable output bias. Set it to 0.")
    return run, model


def train_classifier(
    architecture: Classifier,
    base: StateDict,
    records: Records,
    indices: RecordIndices,
    seed: int,
    settings: Mapping[str, Any],
    criterion: Criterion | None = None,
) -> Classifier:
    """Return the model that the recipe `settings` trains on the records at `indices`, which may be in any order."""
    return run_recipe(RetrainingInputs(architecture, base, records, indices, seed, criterion), settings)[1]
