"""What the retraining of every kind of model reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Retraining:
    """How a model was trained without the forget set. Tensors are named as in the final model's `state_dict`.

    Attributes:
        trainer: "fit" for the user's training, or else a built-in one, such as "classifier" or "causal_lm".
        settings: The recipe: discrete, JSON-serializable settings. It is empty for `fit`.
        trained_names: The tensors that the built-in training computed from the retain set.
        initialized_names: The tensors that it initialized and did not train.
        shortfall: A sentence on the utility that it lost, if that is more than `max_damage`.
    """

    trainer: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    trained_names: frozenset[str] = frozenset()
    initialized_names: frozenset[str] = frozenset()
    shortfall: str | None = None
