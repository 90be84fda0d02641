"""What a kind of model implements if its only method is exact retraining (docs/architecture.md)."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from untrain.auditing.decision import CheckOutcomes
from untrain.auditing.runner import PREPROCESSING_NOTE
from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.data.selection import RecordSet
from untrain.errors import InputError, warn_user
from untrain.kinds.metrics import TargetKind
from untrain.methods import Method
from untrain.methods.base import Outcome
from untrain.models.weights import StateDict
from untrain.results.exactness import TensorSource
from untrain.tasks.base import Task
from untrain.tasks.data_split import DataSplit
from untrain.tasks.reproduction import Reproducer, ReproductionInputs
from untrain.training.retraining.base import Retraining


class LabeledRecords(RecordSet, Protocol):
    @property
    def targets(self) -> NDArray[Any]:
        """[rows] class indices, or else [rows, outputs] values or binary labels."""

    @property
    def content_keys(self) -> list[bytes]:
        """For each row, a digest of all that training reads from it."""


@dataclass(frozen=True, kw_only=True)
class RetrainingRequest:
    """A validated request. A kind may extend it.

    Attributes:
        model: The original model.
        fit: The user's training function in any form, or None.
        base_state, base_name: The tensors of `base` by their names in the model, and its file.
        class_names: The name of each class index. The name of a removed class is never reported.
    """

    split: DataSplit
    model: Any
    train: LabeledRecords
    holdout: LabeledRecords | None
    target_kind: TargetKind
    fit: Any = None
    base_state: StateDict = field(default_factory=dict)
    base_name: str | None = None
    class_names: tuple[str, ...] = ()

    @property
    def holdout_size(self) -> int:
        return 0 if self.holdout is None else len(self.holdout)

    @cached_property
    def removed_classes(self) -> list[int]:
        if self.target_kind is not TargetKind.CLASS:
            return []
        labels, split = self.train.targets, self.split
        return list(map(int, np.setdiff1d(labels[split.forget_indices], labels[split.retain_indices])))

    def warn_about_limitations(self, *, is_exact: bool = True) -> None:
        if self.holdout is None:
            warn_user("There is no holdout, so damage will be measured on training records.")
        self.split.warn_about_copies()


@dataclass(frozen=True)
class Inspection:
    """What a task establishes about the origin of a retrained model.

    Attributes:
        sources: The source of each tensor or other part. One that is carried over rules out `exact`.
        vetoes: Further outcomes of `create_veto`. One of the kind `CARRIED_TENSORS` replaces the default wording.
        unexplained_learning: The evidence that the retraining dropped a part of the original training.
    """

    sources: dict[str, TensorSource]
    vetoes: CheckOutcomes = field(default_factory=CheckOutcomes)
    unexplained_learning: list[str] = field(default_factory=list)


class RetrainingTask[TaskRequest: RetrainingRequest](Task[TaskRequest]):
    """A kind of model whose audit and utility comparison are those of `kinds/audit.py`.

    A subclass also sets `name` and `kind`, and implements `prepare_request` and `create_model_format`.
    """

    exact_reason: str | None = None  # replaces the reason for `exact`, which speaks of tensors
    preprocessing_note = PREPROCESSING_NOTE

    def validate_method(self, method: Method) -> None:
        if method.name not in ("auto", "retrain"):
            raise InputError(
                f"The method {method.name} does not apply to {self.kind.with_article}, which is always retrained "
                "exactly. Use the method auto or retrain."
            )

    @abstractmethod
    def matches(self, model: Any, train: Any, schema: Schema, tokenizer: Any) -> bool:
        """Return whether `model` is of this kind. Both `model` and `train` may be paths, and `train` may be None."""

    @abstractmethod
    def train_model(self, request: TaskRequest, recipe: Mapping[str, Any] | None) -> Outcome[Any]:
        """Train a model on the retain set, and set the outcome's `retraining`. `recipe` is that of `Retrain`."""

    @abstractmethod
    def predict(self, request: TaskRequest, model: Any, records: Any, indices: RecordIndices) -> NDArray[Any]:
        """Return [rows, outputs] values or probabilities. `records` are the request's `train` or `holdout`."""

    @abstractmethod
    def inspect_model(self, request: TaskRequest, model: Any, retraining: Retraining) -> Inspection: ...

    @abstractmethod
    def load_reproducer(self, inputs: ReproductionInputs) -> Reproducer: ...
