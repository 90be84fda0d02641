"""Methods that undo the updates of a recorded training run, and then fine-tune."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from untrain.errors import InputError, warn_user
from untrain.ledger.format import OptimizerGroup
from untrain.ledger.reader import Ledger
from untrain.methods.approximate import shrink_and_perturb
from untrain.methods.base import Job, Outcome, validate_positive
from untrain.methods.gradients import GRADIENT_BATCH_SIZE, compute_mean_gradient
from untrain.methods.repair import repair_model
from untrain.models.classifier import Classifier
from untrain.models.weights import get_unwrapped_name, unwrap_module
from untrain.results.receipt import SUBTRACTED_SUMS_KEY

CORRECTION_FRACTION = 0.5  # of the first-order estimate, since later steps have already undone a part
SECOND_MOMENT_RECORD_COUNT = 8 * GRADIENT_BATCH_SIZE
GRADIENT_BUDGET_FRACTION = 0.1  # for each of the two gradient estimates, over all checkpoints


@dataclass(frozen=True)
class Amnesiac:
    """Subtract the updates of all steps that trained on the forget set (Graves, Nagisetty and Ganesh, 2021).

    Attributes:
        repair: Whether to fine-tune afterwards. If not, or with a `budget` of 0, only BatchNorm is re-estimated.
        rate: The peak learning rate, relative to each tensor's scale.
    """

    repair: bool = True
    rate: float = 0.05

    name: ClassVar[str] = "amnesiac"
    needs: ClassVar[tuple[str, ...]] = ("ledger",)
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate)

    def run(self, job: Job) -> Outcome[Classifier]:
        ledger = job.ledger
        assert ledger is not None
        if other_methods := [name for name in job.earlier_methods if name != self.name]:
            raise InputError(
                f"An earlier request used {other_methods[0]}, so the ledger's updates are no longer in these weights, "
                "and subtracting them would encode the forget set again. Use the method auto."
            )
        if set(job.subtracted) - {ledger.manifest.id}:
            raise InputError(
                "An earlier request subtracted the updates of another ledger, which cannot be matched to this one's. "
                "Pass that ledger, or use the method auto."
            )
        subtracted = job.subtracted.get(ledger.manifest.id, set())
        step_count = len(ledger.steps_with(job.forgotten, without=subtracted))
        model = job.model.trainable_copy()
        deltas = ledger.summed_delta(job.forgotten, without=subtracted)
        weights = dict(unwrap_module(model.module).named_parameters(remove_duplicate=False))
        if frozen := [name for name, delta in deltas.items() if delta.any() and not weights[name].requires_grad]:
            raise InputError(
                f"The forget set's steps changed {frozen[0]!r}, which is frozen now, and frozen weights are never "
                "modified. Set requires_grad as it was in training."
            )
        fraction = step_count / ledger.steps
        warn_user(f"amnesiac will subtract {step_count:,} of the {ledger.steps:,} training steps ({fraction:.1%}).")
        with torch.no_grad():
            for name, delta in deltas.items():
                weights[name].sub_(delta.to(weights[name]))
        if self.repair and job.budget != 0:
            repair_model(job, model, self.rate)
        else:
            job.trainer.update_batch_norm(model, job.retained, job.trainer.count_batch_norm_steps(model))
        details = {"steps_removed": step_count, "steps": ledger.steps, "share_removed": fraction}
        sums = {ledger.manifest.id: ledger.find_sums(job.forgotten, without=subtracted)}
        return Outcome(model, details | {SUBTRACTED_SUMS_KEY: sums})


def _estimate_correction(job: Job, ledger: Ledger, groups: list[OptimizerGroup], last_index: int) -> dict[str, Tensor]:
    """Return the negated effect of the forget set up to checkpoint `last_index`, with gradients from the nearest one.

    To first order, a record moves the weights by −P · ∇loss / batch size in each of its steps. P is lr / (√v + 1e-8)
    for Adam, where v is the mean squared batch gradient, and lr / (1 − momentum) for SGD.
    """
    saved_steps = np.array([checkpoint.step for checkpoint in ledger.manifest.checkpoints[: last_index + 1]])
    steps, batch_fractions, batch_sizes, rates = ledger.get_record_exposure(job.forgotten)
    nearest = np.where(steps < saved_steps[-1], np.abs(steps[:, None] - saved_steps).argmin(1), -1)
    totals = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in job.model.trainable().items()}
    budget_fraction = GRADIENT_BUDGET_FRACTION / len(saved_steps)
    for index in np.unique(nearest[nearest >= 0]).tolist():
        model, is_nearest = ledger.load_checkpoint_model(index, job.model), nearest == index
        gradients, squares = compute_mean_gradient(job, model, job.forgotten, budget_fraction), {}
        if any(group.adaptive for group in groups):
            sample = np.random.permutation(job.retained)[:SECOND_MOMENT_RECORD_COUNT]
            squares = compute_mean_gradient(job, model, sample, budget_fraction, power=2)
        for group, exposure in zip(groups, batch_fractions[is_nearest] @ rates[is_nearest], strict=True):
            for name in (name for name in totals if get_unwrapped_name(name, job.model.module) in group.parameters):
                if group.adaptive:
                    # Adam's v includes the forget set's gradients, and falls with the batch size.
                    forget_v = np.square(batch_fractions).sum() / ledger.steps * gradients[name].square()
                    v = squares[name] * GRADIENT_BATCH_SIZE / batch_sizes[is_nearest].mean() + forget_v
                    totals[name] += exposure * gradients[name] / (v.sqrt() + 1e-8)
                else:
                    totals[name] += exposure * gradients[name] / (1 - group.momentum)
    return totals


@dataclass(frozen=True)
class Rewind:
    """Load the middle checkpoint of the recorded run, undo the forget set's effect on it, shrink it, and fine-tune.

    Attributes:
        rate: The peak learning rate, relative to each tensor's scale.
    """

    rate: float = 0.05

    name: ClassVar[str] = "rewind"
    needs: ClassVar[tuple[str, ...]] = ("ledger",)
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, rate=self.rate)

    def run(self, job: Job) -> Outcome[Classifier]:
        ledger = job.ledger
        assert ledger is not None
        if job.earlier_methods:
            raise InputError(
                "The ledger's checkpoints were trained on the records of an earlier request, which rewinding would "
                "bring back. Use the method auto."
            )
        checkpoints, groups = ledger.manifest.checkpoints, ledger.manifest.optimizer
        candidates = [index for index, checkpoint in enumerate(checkpoints) if 0 < checkpoint.step < ledger.steps]
        if not candidates or not groups:
            missing = "a checkpoint from inside its run" if groups else "the settings of an SGD or Adam optimizer"
            raise InputError(f"The ledger at {ledger.path} lacks {missing}, which rewind needs. Use the method auto.")
        middle_index = min(candidates, key=lambda index: abs(2 * checkpoints[index].step - ledger.steps))
        correction = _estimate_correction(job, ledger, groups, middle_index)
        weights = ledger.load_checkpoint_model(middle_index, job.model).trainable()
        with torch.no_grad():
            weight_norm, correction_norm = (float(get_total_norm(state.values())) for state in (weights, correction))
            scale = min(CORRECTION_FRACTION, weight_norm / max(correction_norm, 1e-30))
            for name, weight in weights.items():
                weight.add_(correction[name], alpha=scale)
        model = job.model.trainable_copy()  # frozen weights and buffers keep their final values
        model.module.load_state_dict(weights, strict=False)
        model = shrink_and_perturb(model, job.origin.create_untrained_copy(job.model), keep_fraction=0.5, mask=None)
        repair_model(job, model, self.rate)
        return Outcome(model, {"rewound_to_step": checkpoints[middle_index].step, "steps": ledger.steps})
