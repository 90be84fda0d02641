"""The input and the output of a strategy that retrains a classifier: its starting point, and its rounds."""

from collections.abc import Callable
from dataclasses import dataclass

from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier, Objective

NORM_MOMENTUM = 0.1  # the running statistics must follow a short training


@dataclass(frozen=True)
class CleanStart:
    """A starting point in which no value was computed from the original weights or from the forget set.

    Attributes:
        model: The model to train in place. It has the tensors of `base`, and newly initialized ones elsewhere.
        records: The training set. Its length and its order depend on the forget set, and must not be used.
        indices: The retain set, sorted by content.
        pretrained_names: The tensors that were copied from `base`.
        frozen_norms: The normalization layers that stay in eval mode.
        objective: The training loss.
    """

    model: Classifier
    records: Records
    indices: RecordIndices
    pretrained_names: frozenset[str]
    frozen_norms: frozenset[str]
    objective: Objective


@dataclass(frozen=True)
class TrainingRound:
    """A stage of training, after which the model can be delivered or trained further.

    Attributes:
        cost: In records trained on. A forward pass alone costs a third.
        train: Continues training in place, and draws from the global generators. It may raise `DivergedError`.
    """

    cost: float
    train: Callable[[], None]


def round_down_to_power_of_two(value: float) -> int:
    """Coarse settings make similar requests share a recipe. The result is at least 1."""
    return 1 << max(0, int(value).bit_length() - 1)
