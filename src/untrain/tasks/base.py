"""The `Task` protocol: the stages of `forget` and `audit` that depend on the kind of model."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, runtime_checkable

from torch import nn

from untrain.errors import InputError
from untrain.ledger.reader import Ledger
from untrain.methods.base import Method, Outcome
from untrain.models.classifier import copy_module
from untrain.models.weights import load_weights
from untrain.parallel.distributed import SINGLE_PROCESS, DistributedContext
from untrain.results.exactness import Recipe
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.data_split import DataSplit
from untrain.tasks.model_format import ModelFormat, resolve_weights_file
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.training.user_fit import Fit
from untrain.utils.io import StrPath


@dataclass(frozen=True)
class RequestInputs:
    """The caller's arguments. `before` is the original model; in `forget`, that is `model` itself."""

    model: Any
    train: Any
    ids: Any
    settings: RequestConfig
    _: KW_ONLY
    holdout: Any = None
    before: Any = None
    previous: Any = None
    fit: Fit | None = None
    base: Any = None
    tokenizer: Any = None
    previous_recipe: Recipe | None = None  # of the request that produced `model`
    forget_set: Any = None  # in place of `train` and `ids`
    retain_set: Any = None

    def __post_init__(self) -> None:
        if self.fit is not None and not callable(self.fit):
            raise InputError(
                f"`fit` is a {type(self.fit).__name__}. Pass a function fit(dataset, seed) that returns a model."
            )

    def validate_data_arguments(self, task_kind: TaskKind) -> None:
        """Raise InputError unless the request has either `train` with `ids`, or a usable `forget_set`."""
        if self.forget_set is None:
            if self.retain_set is not None:
                raise InputError(
                    "`retain_set` was given without `forget_set`. With `train`, the retain set is every row that `ids` "
                    "does not select. Omit `retain_set`, or give `forget_set` in place of `train` and `ids`."
                )
            if self.train is None:
                raise InputError(
                    "There is no `train` and no `forget_set`, so nothing to forget. Give `train` and `ids`, or, for a "
                    "language model whose training data is not at hand, `forget_set`."
                )
            return
        if task_kind is not TaskKind.CAUSAL_LM:
            raise InputError(
                f"`forget_set` is for language models, and the model is {task_kind.with_article}. Give its training "
                "data as `train`, and select the records with `ids`."
            )
        if self.train is not None or self.ids is not None:
            raise InputError(
                f"Both `forget_set` and `{'ids' if self.train is None else 'train'}` were given, so the forget set is "
                "ambiguous. Give `train` and `ids` if the training data is at hand, and otherwise `forget_set` alone."
            )
        for name, value in (("fit", self.fit), ("reference", self.settings.options.reference)):
            if value is not None:
                raise InputError(
                    f"`{name}` stands for a training without the forget set, so it needs `train` and `ids`, and would "
                    "be ignored with `forget_set`. Omit it."
                )


class Request(Protocol):
    """What `forget` and `audit` read from a validated request. Its models have the task's own model type."""

    @property
    def split(self) -> DataSplit: ...
    @property
    def model(self) -> Any: ...
    @property
    def base_name(self) -> str | None: ...
    @property
    def holdout_size(self) -> int: ...
    @property
    def removed_classes(self) -> list[int]: ...

    def warn_about_limitations(self, *, is_exact: bool = False) -> None:
        """Warn, before any training, about what the audit will not be able to show."""


class MethodRequest(Request, Protocol):
    """The request of a `MethodTask`."""

    @property
    def original_model(self) -> Any | None: ...
    @property
    def has_trainable_weights(self) -> bool: ...
    @property
    def is_sharded(self) -> bool: ...


@dataclass(frozen=True)
class FinalModel:
    """A method's output as its user will load it. `model` is `module` in the task's own model type."""

    model: Any
    module: nn.Module
    notes: list[str]
    residual_artifacts: list[ResidualArtifact]


class Task[TaskRequest: Request](Protocol):
    """What every kind of model implements, as a `MethodTask` or a `kinds.base.RetrainingTask`. It holds no state."""

    kind: TaskKind
    name: str | None = None  # its key in `TASK_MODULES`, which a recipe stores
    versioned_packages: tuple[str, ...] = ()  # recorded in a result, besides torch and numpy

    def create_distributed_context(self) -> AbstractContextManager[DistributedContext]:
        """Join the processes that share a request. By default there is one, which may be rank 0 of a DDP run."""
        return nullcontext(SINGLE_PROCESS)

    @abstractmethod
    def validate_method(self, method: Method) -> None:
        """Raise InputError if `method` is for another task."""

    @abstractmethod
    def prepare_request(self, inputs: RequestInputs) -> TaskRequest:
        """Load and validate the models, and split the data. Draws from the global random generators."""

    @abstractmethod
    def create_model_format(self, request: TaskRequest, tokenizer: Any) -> ModelFormat: ...

    def list_versioned_packages(self, request: TaskRequest) -> tuple[str, ...]:
        return self.versioned_packages

    def is_architecture_saved(self, request: TaskRequest) -> bool:
        """Return whether `verify --reproduce` needs no `model` beside the result directory."""
        return False

    def load_weights(self, model: Any, source: StrPath) -> Any:
        """Return a copy of `model` with the weights of a file or a result directory."""
        return load_weights(copy_module(model), resolve_weights_file(source))

    def list_cached_artifacts(self, request: TaskRequest) -> list[ResidualArtifact]:
        """Return the cache entries that depend on the forget set. The audit may have just written them."""
        return []


@runtime_checkable
class MethodTask[TaskRequest: MethodRequest, TaskJob](Task[TaskRequest], Protocol):
    """A kind with approximate methods and attacks. `TaskJob` is what a method's `run` receives, and has a `budget`."""

    def create_job(
        self, request: TaskRequest, method: Method, budget: float | None, ledger: StrPath | Ledger | None
    ) -> TaskJob:
        """Return the input of `method`. Nothing is trained yet."""

    def run_fit_within_budget(self, request: TaskRequest, job: TaskJob) -> Outcome[Any] | None:
        """Return the model that `fit` trains on the retain set, or None unless it stays within `job.budget`."""

    def find_retraining_obstacle(self, job: TaskJob) -> str | None:
        """Return why the built-in retraining cannot give an exact result at an acceptable cost, or None."""

    def finalize_model(self, request: TaskRequest, job: TaskJob, model: Any, *, is_exact: bool) -> FinalModel:
        """Merge, cast and synchronize a method's `model`, so that the audit sees what will be saved."""

    def count_passes(self, job: TaskJob) -> float:
        """Return the cost of `job` so far, in passes over the training data."""
