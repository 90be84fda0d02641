"""The `Task` for regression and multi-label modules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.kinds.base import Inspection, RetrainingTask
from untrain.kinds.regression.detection import is_configured_for_targets, predicts_targets
from untrain.kinds.regression.inspection import inspect_module
from untrain.kinds.regression.reproduction import load_regression_reproducer
from untrain.kinds.regression.request import RegressionRequest, prepare_regression_request
from untrain.kinds.regression.training import retrain_module
from untrain.methods.base import Outcome
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.task import TASK as CLASSIFIER_TASK
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.options import TaskKind
from untrain.tasks.reproduction import Reproducer, ReproductionInputs
from untrain.training.retraining.base import Retraining


class RegressionTask(RetrainingTask[RegressionRequest]):
    name = "regression"
    kind = TaskKind.for_retraining("regression or multi-label model", supported={"base", "loss", "collate"})

    def matches(self, model: Any, train: Any, schema: Schema, tokenizer: Any) -> bool:
        if tokenizer is not None:
            return is_configured_for_targets(model)
        return isinstance(model, nn.Module) and train is not None and predicts_targets(model, train, schema)

    def prepare_request(self, inputs: RequestInputs) -> RegressionRequest:
        return prepare_regression_request(inputs)

    def train_model(self, request: RegressionRequest, recipe: Mapping[str, Any] | None) -> Outcome[Any]:
        return retrain_module(request, recipe)

    def predict(self, request: RegressionRequest, model: Any, records: Any, indices: RecordIndices) -> NDArray[Any]:
        return replace(request.target_model, module=model).predict_targets(records, indices)

    def inspect_model(self, request: RegressionRequest, model: Any, retraining: Retraining) -> Inspection:
        return inspect_module(request, model, retraining)

    def create_model_format(self, request: RegressionRequest, tokenizer: Any) -> ModelFormat:
        return CLASSIFIER_TASK.create_model_format(request.module_request, tokenizer)

    def load_reproducer(self, inputs: ReproductionInputs) -> Reproducer:
        return load_regression_reproducer(inputs)


TASK = RegressionTask()
