"""The extension API for unlearning methods: the protocol, its input and its output."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.ledger.reader import Ledger
from untrain.methods.guard import DamageGuard
from untrain.models.classifier import Classifier
from untrain.models.initialization import WeightInitializer
from untrain.results.unlearning import ResidualArtifact
from untrain.training.classifier import ClassifierTrainer
from untrain.training.retraining.base import Retraining
from untrain.training.user_fit import FitRunner


@dataclass(frozen=True)
class Job:
    """The input of an unlearning method for a classifier.

    Attributes:
        model: The original model, which must not be modified. Train `model.trainable_copy()`.
        forgotten: The forget set, as indices into the training set.
        retained: The retain set, likewise. Records of earlier requests are in neither set.
        trainer: The shared training loop, which has the training set and counts the consumed budget.
        origin: The source of untrained weights: `base`, or a new initialization.
        guard: Estimates a candidate's utility loss, and restores its class balance.
        budget: The compute allowed, in epochs over the training set. None for no limit.
        seed: The request's seed. The global generators are already seeded.
        fit: The user's training, if any, as `fit(indices, seed)`.
        ledger: The recorded training run, if any. Its ids are indices into the training set.
        earlier_methods: The method names of earlier requests.
        subtracted: For each ledger id, the update sums that earlier requests subtracted.
    """

    model: Classifier
    forgotten: RecordIndices
    retained: RecordIndices
    trainer: ClassifierTrainer
    origin: WeightInitializer
    guard: DamageGuard
    budget: float | None
    seed: int
    fit: FitRunner | None
    ledger: Ledger | None
    earlier_methods: tuple[str, ...]
    subtracted: dict[str, set[int]]

    @property
    def allowance(self) -> float:
        """The remaining budget, in records trained on. It is infinite without a `budget`."""
        return math.inf if self.budget is None else self.budget * len(self.trainer.records) - self.trainer.spent


@dataclass(frozen=True)
class Outcome[Model]:
    """The output of an unlearning method, before the audit.

    Attributes:
        model: The unlearned model.
        details: Stored in the receipt, so it must be JSON-serializable and contain no record's content.
        notes: Sentences for the result and the report.
        holders: Artifacts that still contain the forget set, for the receipt's `still_held_by`.
        retraining: Internal: how `retrain` trained the model. It is ignored for other methods.
    """

    model: Model
    details: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    holders: tuple[ResidualArtifact, ...] = ()
    retraining: Retraining | None = None


@runtime_checkable
class Method(Protocol):
    """An unlearning method: a frozen dataclass, whose fields are stored in the receipt as its settings.

    Attributes:
        name: The name in receipts and reports.
        needs: Its required inputs, among "fit", "ledger", "shards" and "tokenizer". The last selects language models.
        exact: Whether its output was never trained on the forget set. It must be False in a custom method.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]
    exact: ClassVar[bool]

    def run(self, job: Any) -> Outcome[Any]:
        """Unlearn the forget set, without modifying `job.model`.

        Args:
            job: A `Job` for a classifier, or a `CausalLMJob` for a language model.

        Returns:
            An `Outcome` with the unlearned model.
        """


def run_method(method: Method, job: Any) -> Outcome[Any]:
    outcome = method.run(job)
    if not isinstance(outcome, Outcome):
        raise InputError(
            f"The method {method.name} returned a {type(outcome).__name__}. Return untrain.methods.Outcome(model)."
        )
    return outcome


def validate_fractions(method: Method, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value <= 1:
            raise InputError(f"The {name} of {method.name} is {value!r}. It must be a fraction above 0 and at most 1.")


def validate_positive(method: Method, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise InputError(f"The {name} of {method.name} is {value!r}. It must be positive and finite.")
