"""Select the `Task` for a model. Each is imported by name, so that a plain classifier never imports transformers."""

from importlib import import_module
from typing import Any

from untrain.data.schema import Schema
from untrain.errors import InputError, validate_llm_extra
from untrain.tasks.base import Task

# For each further kind of model, by its `Task.name`: the module that defines its `TASK`. Every request imports these.
TASK_MODULES = {"estimator": "untrain.kinds.estimator.task", "regression": "untrain.kinds.regression.task"}
CLASSIFIER_MODULE = "untrain.tasks.classifier.task"
CAUSAL_LM_MODULE = "untrain.tasks.causal_lm.task"


def load_registered_task(name: str) -> Any:
    if name not in TASK_MODULES:
        raise InputError(f"The kind of model {name!r} is unknown to this version. Upgrade untrain.")
    return import_module(TASK_MODULES[name]).TASK


def find_registered_task(
    model: Any, train: Any = None, schema: Schema | None = None, tokenizer: Any = None
) -> Task[Any] | None:
    """Return the first task of `TASK_MODULES` that matches. `model` and `train` may be paths."""
    tasks = map(load_registered_task, TASK_MODULES)
    return next((task for task in tasks if task.matches(model, train, schema or Schema(), tokenizer)), None)


def _is_classifier(model: Any, tokenizer: Any) -> bool:
    """A `tokenizer` implies a language model, unless `model` is a Hugging Face classifier or the path of one."""
    if tokenizer is None:
        if hasattr(model, "can_generate") and model.can_generate():
            raise InputError("The model is a language model, whose rows are text. Pass its `tokenizer` too.")
        return True
    validate_llm_extra()
    from untrain.tasks.classifier.hugging_face import is_classifier

    return is_classifier(model)


def resolve_task(model: Any, tokenizer: Any, train: Any = None, schema: Schema | None = None) -> Task[Any]:
    task: Task[Any] = (
        find_registered_task(model, train, schema, tokenizer)
        or import_module(CLASSIFIER_MODULE if _is_classifier(model, tokenizer) else CAUSAL_LM_MODULE).TASK
    )
    return task
