"""Save an estimator with skops, and check that loading gives it back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED

import numpy as np
import skops.io
from sklearn.base import clone

from untrain.errors import InputError, UntrainError
from untrain.kinds.estimator.files import TRUSTED_TYPES, load_with_template
from untrain.kinds.estimator.paths import MODEL_FILE
from untrain.kinds.estimator.prediction import call_predictor
from untrain.kinds.estimator.state import compute_state_digest
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.reloading import ReloadError


def has_untrusted_types(model: Any) -> bool:
    """Return whether loading `model` needs the user to vouch for classes or functions among its parameters."""
    try:
        return not TRUSTED_TYPES.issuperset(skops.io.get_untrusted_types(data=skops.io.dumps(clone(model))))
    except Exception:  # saving reports it
        return True


@dataclass(frozen=True)
class EstimatorFormat(ModelFormat):
    """`probe_inputs` are retained rows, on which the reloaded model must give the same outputs."""

    probe_inputs: Any

    def get_path(self, *, is_reference: bool) -> str:
        return MODEL_FILE

    def compute_digest(self, model: Any) -> str:
        return compute_state_digest(model)

    def write_model(self, model: Any, path: Path, final_path: Path) -> None:
        try:
            skops.io.dump(model, path, compression=ZIP_DEFLATED, compresslevel=1)
        except OSError:
            raise
        except Exception as error:
            raise UntrainError(_explain_unsavable(error)) from error

    def check_saved_model(self, model: Any, path: Path) -> None:
        try:
            reloaded = load_with_template(path, model)
        except InputError as error:
            raise UntrainError(_explain_unsavable(error.__cause__ or error)) from error
        if compute_state_digest(reloaded) != compute_state_digest(model):
            raise ReloadError("after loading, its parameters or fitted attributes differ")
        expected, actual = (call_predictor(estimator, self.probe_inputs) for estimator in (model, reloaded))
        if not np.array_equal(expected, actual) and not np.allclose(expected, actual, equal_nan=True):
            raise ReloadError("after loading, its predictions differ, though its attributes are equal")


def _explain_unsavable(error: BaseException) -> str:
    return (
        f"skops cannot store the estimator ({type(error).__name__}: {str(error)[:300]}), so nothing was written. "
        "Define each function and class that it uses at the top level of a module, and not as a lambda. Keep lists or "
        "NumPy arrays in its attributes, and no pandas objects."
    )
