"""Loads and calls a user function, which is specified as file.py:function."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from untrain.errors import InputError, UntrainError


@contextmanager
def _convert_user_errors(spec: str) -> Iterator[None]:
    try:
        yield
    except UntrainError:
        raise
    except (Exception, SystemExit) as error:
        name = Path(spec.rpartition(":")[0]).name
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if Path(frame.filename).name == name]
        location = f" at line {line_numbers[-1]}" if line_numbers else ""
        raise InputError(f"{spec} failed{location} with {error!r}.") from error


def load_function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise InputError(f"There is no Python file {file}. Check the path in {spec!r}.")
    # As under `python file.py`, sibling modules can be imported, and DataLoader workers can import it by name.
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(module_spec)
    sys.modules.setdefault(path.stem, module)
    with _convert_user_errors(spec):
        module_spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{file} has no function {name!r}. Check the name after the colon.")
    return function


def call_function(spec: str) -> Any:
    function = load_function(spec)
    with _convert_user_errors(spec):
        return function()


def call_model_function(spec: str) -> dict[str, Any]:
    """Return the dict of arguments that a MODEL function returns. A bare model counts as {"model": model}."""
    from torch import nn

    from untrain.tasks.registry import find_registered_task

    if ".py:" not in spec:
        raise InputError(
            f"MODEL is {spec!r}, but weights alone do not define a model. Give a Hugging Face directory, or "
            'write a function that returns {"model": ..., "train": ...} and name it as file.py:function.'
        )
    returned = call_function(spec)
    arguments = dict(returned) if isinstance(returned, dict) else {"model": returned}
    model = arguments.get("model")
    if not (isinstance(model, nn.Module) or (model is not None and find_registered_task(model))):
        raise InputError(
            f'{spec} returned no model. It must return a dict with a torch.nn.Module or an estimator under "model".'
        )
    return arguments
