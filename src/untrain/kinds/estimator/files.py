"""Load estimators with skops, which constructs only the types that it is told to trust. This imports no torch."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import skops.io

from untrain.errors import InputError, format_values
from untrain.kinds.estimator.paths import MODEL_FILE, is_pickle_file
from untrain.provenance.verification import summarize_error
from untrain.utils.io import StrPath

# Beyond the estimators that skops trusts itself: data structures, and the wrappers of the two boosting libraries.
_TRUSTED_NAMES = {
    "builtins": "object",
    "collections": "OrderedDict",
    "functools": "partial",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRegressor",
    "numpy": "dtype mean median",
    "scipy.interpolate._bsplines": "BSpline",
    "scipy.sparse._csc": "csc_array csc_matrix",
    "scipy.sparse._csr": "csr_array csr_matrix",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression",
    "sklearn.gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
    "sklearn.metrics._classification": "accuracy_score balanced_accuracy_score f1_score log_loss",
    "sklearn.metrics._dist_metrics": "EuclideanDistance64 ManhattanDistance64",
    "sklearn.metrics._ranking": "average_precision_score roc_auc_score",
    "sklearn.metrics._regression": "mean_absolute_error mean_squared_error r2_score root_mean_squared_error",
    "sklearn.metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._split": "KFold StratifiedKFold TimeSeriesSplit",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils.validation": "check_array",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRegressor XGBRFClassifier XGBRFRegressor",
}
TRUSTED_TYPES = frozenset(f"{module}.{name}" for module, names in _TRUSTED_NAMES.items() for name in names.split())


def _create_pickle_error(path: Path) -> InputError:
    code = "import sys, joblib, skops.io; skops.io.dump(joblib.load(sys.argv[1]), sys.argv[2])"
    command = shlex.join(["python", "-c", code, str(path), str(path.with_name(f"{path.stem}-converted.skops"))])
    return InputError(
        f"{path} is a pickle or joblib file. Loading one can run any code, so untrain never does. If you trust it, "
        f"convert it, and give the .skops file: {command}"
    )


def load_estimator(path: StrPath, trusted: Iterable[str] = ()) -> Any:
    """Load a scikit-learn, XGBoost or LightGBM estimator, without pickle.

    Args:
        path: A directory that `forget` saved, or a .skops file.
        trusted: The names of your own classes and functions in it, such as "features.add_ratios". Loading imports
            them, so list only code that you trust.

    Returns:
        The fitted estimator.

    Raises:
        InputError: The file is unreadable or a pickle, or has a type that is neither built in nor `trusted`.
    """
    return load_with_template(path, None, trusted)


def load_with_template(path: StrPath, template: Any, trusted: Iterable[str] = ()) -> Any:
    """Like `load_estimator`, but also trust the types in `template`, which the caller's own code has built."""
    file = source / MODEL_FILE if (source := Path(path).expanduser()).is_dir() else source
    if is_pickle_file(file):
        raise _create_pickle_error(file)
    try:
        names = skops.io.get_untrusted_types(file=file)
        unknown = set(names) - TRUSTED_TYPES - set(trusted)
        if unknown and template is not None:
            unknown -= set(skops.io.get_untrusted_types(data=skops.io.dumps(template)))
        if not unknown:
            return skops.io.load(file, trusted=names)
    except Exception as error:
        raise InputError(
            f"Cannot load an estimator from {file}: {summarize_error(error)}. Give a file that skops.io.dump wrote, "
            "with the model's libraries installed. A file in XGBoost's or LightGBM's own format lacks the "
            "hyperparameters that a refit needs."
        ) from error
    raise InputError(
        f"{file} refers to {format_values(sorted(unknown), 20)}, which untrain does not import on a file's word, since "
        "that could run any code. If you trust them, load it with untrain.load_estimator(path, trusted=[...]). On the "
        "command line, return that model from a function, and give file.py:function as MODEL or as --model."
    )


def resolve_estimator(model: Any) -> Any:
    return load_estimator(model) if isinstance(model, str | os.PathLike) else model
