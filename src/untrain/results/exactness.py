"""The evidence for an exact result: the source of each tensor, and the recipe that reproduces the weights."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from untrain.results import Document


class TensorSource(StrEnum):
    """Where the values of a tensor come from.

    Attributes:
        BASE: They equal those of `base`.
        INITIALIZATION: They were freshly initialized, and no training changed them.
        RETAIN_SET: They were trained on the retain set, from `base` or from a fresh initialization.
        CONSTANT: They follow from the architecture, as a mask or a table of positions does.
        CARRIED_OVER: They equal or derive from the original model's, which rules out `exact`.
    """

    BASE = "base"
    INITIALIZATION = "initialization"
    RETAIN_SET = "retain set"
    CONSTANT = "constant"
    CARRIED_OVER = "carried over"


@dataclass(frozen=True)
class Recipe(Document):
    """With `base` and the retain set, this determines the weights of a retrained model.

    Attributes:
        trainer: "fit" for the user's training, or else a built-in one, such as "classifier" or "causal_lm".
        settings, seed: The trainer's discrete settings, and its seed.
        retained_count, retained_digest: The size of the retain set, and a keyed digest of its rows in any order.
        base_digest: The digest of the weights of `base`, or None without one.
        environment: The hardware and the thread count, on which the last bits of the weights depend.
        sources: Where the request read its inputs, by argument name.
        task: The registered kind of model, such as "estimator". None for a classifier or a language model.
    """

    trainer: str
    settings: dict[str, Any]
    seed: int
    retained_count: int
    retained_digest: str = ""
    base_digest: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    task: str | None = None

    @property
    def depends_on_row_order(self) -> bool:
        """Whether other code than untrain's trains the model. The built-in training sorts the rows by content."""
        return self.trainer in ("fit", "estimator")


def get_part_noun(recipe: Recipe | None) -> str:
    """Return what the keys of `tensor_sources` name."""
    return "component" if recipe and recipe.task == "estimator" else "tensor"


@dataclass(frozen=True)
class OriginalTraining(Document):
    """The cost of the training that produced the original model, and so of the user's own retraining.

    Attributes:
        epochs, seconds: Its passes over the training data, and its wall-clock time. None if unknown.
        source: What recorded them, such as "trainer_state.json".
    """

    epochs: float | None
    seconds: float | None
    source: str
