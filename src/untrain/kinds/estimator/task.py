"""The `Task` for estimators. Every request imports this module, so scikit-learn and skops are imported on first use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.errors import InputError
from untrain.kinds.base import Inspection, RetrainingTask
from untrain.kinds.estimator.paths import MODEL_FILE, is_pickle_file
from untrain.methods.base import Outcome
from untrain.tasks.base import RequestInputs
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.options import TaskKind
from untrain.tasks.reproduction import Reproducer, ReproductionInputs
from untrain.training.retraining.base import Retraining
from untrain.utils.io import StrPath

if TYPE_CHECKING:
    from untrain.kinds.estimator.request import EstimatorRequest

BOOSTER_PACKAGES = ("xgboost", "lightgbm")


class EstimatorTask(RetrainingTask["EstimatorRequest"]):
    name = "estimator"
    kind = TaskKind.for_retraining("estimator")
    exact_reason = "A clone of the estimator was fitted on the retain set alone, and keeps only its hyperparameters."
    preprocessing_note = (
        "The verdict covers the estimator with all of its steps. Anything that was fitted or computed from the data "
        "outside it must be done again without the forget set."
    )

    def matches(self, model: Any, train: Any, schema: Schema, tokenizer: Any) -> bool:
        if isinstance(model, str | os.PathLike):
            path = Path(model).expanduser()
            return path.suffix in (".skops", ".ubj") or (path / MODEL_FILE).is_file() or is_pickle_file(path)
        is_estimator = (
            hasattr(model, "get_params") and hasattr(model, "fit") and not isinstance(model, nn.Module | type)
        )
        return is_estimator or type(model).__module__.partition(".")[0] in BOOSTER_PACKAGES

    def prepare_request(self, inputs: RequestInputs) -> "EstimatorRequest":
        from untrain.kinds.estimator.request import prepare_estimator_request

        return prepare_estimator_request(inputs)

    def list_versioned_packages(self, request: "EstimatorRequest") -> tuple[str, ...]:
        from untrain.kinds.estimator.state import list_booster_distributions

        return ("scikit-learn", "skops", "scipy", "pandas", *list_booster_distributions(request.model))

    def train_model(self, request: "EstimatorRequest", recipe: Mapping[str, Any] | None) -> Outcome[Any]:
        from untrain.kinds.estimator.retraining import retrain_estimator

        if recipe is not None:
            raise InputError("An estimator is refitted with its own parameters, so `recipe` would be ignored. Omit it.")
        return retrain_estimator(request)

    def predict(self, request: "EstimatorRequest", model: Any, records: Any, indices: RecordIndices) -> NDArray[Any]:
        from untrain.kinds.estimator.prediction import predict_rows

        return predict_rows(model, records, indices)

    def inspect_model(self, request: "EstimatorRequest", model: Any, retraining: Retraining) -> Inspection:
        from untrain.kinds.estimator.retraining import inspect_estimator

        return inspect_estimator(request, model)

    def create_model_format(self, request: "EstimatorRequest", tokenizer: Any) -> ModelFormat:
        from untrain.kinds.estimator.saving import EstimatorFormat

        return EstimatorFormat(request.train.get_inputs(request.probe_indices))

    def is_architecture_saved(self, request: "EstimatorRequest") -> bool:
        from untrain.kinds.estimator.saving import has_untrusted_types

        return not has_untrusted_types(request.model)

    def load_weights(self, model: Any, source: StrPath) -> Any:
        from untrain.kinds.estimator.files import load_with_template

        return load_with_template(source, None if isinstance(model, str | os.PathLike) else model)

    def load_reproducer(self, inputs: ReproductionInputs) -> Reproducer:
        from untrain.kinds.estimator.reproduction import load_estimator_reproducer

        return load_estimator_reproducer(inputs)


TASK = EstimatorTask()
