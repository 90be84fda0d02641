"""`untrain.compare_methods`: benchmark unlearning methods against retraining, with the user's own training."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from untrain.auditing.api import PREPARATION_STREAM
from untrain.data.dataset import Records
from untrain.data.schema import Schema
from untrain.errors import InputError, format_values, validate_integer
from untrain.methods import Method, resolve_method
from untrain.methods.approximate import Approximate, Auto
from untrain.methods.baselines import Retrain
from untrain.models.classifier import get_forward_method
from untrain.reporting.method_comparison import format_markdown, render_method_comparison
from untrain.results import UNDEFINED, get_timestamp, get_versions
from untrain.results.method_comparison import METHODS_FORMAT, MethodTable
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.request import prepare_classifier_request
from untrain.tasks.options import Options, RequestConfig, TaskKind, validate_budget
from untrain.tasks.registry import resolve_task
from untrain.training.user_fit import Fit
from untrain.unlearning.comparison_runs import ORIGINAL, RETRAIN, MethodBenchmark, summarize_runs
from untrain.unlearning.run_store import RunStore, has_ledger_parameter
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json
from untrain.utils.seeding import derive_seed, use_seed

DEFAULT_METHODS = ("approximate", "finetune", "relabel", "neggrad+", "scrub", "salun", "ssd")
BUILT_IN_RETRAIN = "built-in retrain"
MIN_U_LIRA_MODELS = 6


@dataclass(frozen=True, repr=False)
class MethodComparison(MethodTable):
    """What `compare_methods` returns. `str()` gives the table in Markdown, and `table[name]` gives one row."""

    def __repr__(self) -> str:
        return format_markdown(self)

    def save(self, folder: StrPath) -> Path:
        """Write result.json, and report.html with the table and the plot, atomically.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            `folder`, as a path.

        Raises:
            InputError: `folder` is in use.
        """
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self)
            (staging / REPORT_FILE).write_text(render_method_comparison(self), encoding="utf-8")
        return Path(folder)


def _get_row_name(spec: str | Method) -> str:
    return BUILT_IN_RETRAIN if isinstance(spec, Retrain) else resolve_method(spec).name


def _resolve_compared_method(spec: str | Method) -> Method:
    """Resolve `auto` to `approximate`, since its other choices are the rows `retrain` and `built-in retrain`."""
    method = resolve_method(spec)
    return Approximate() if isinstance(method, Auto) else method


def _resolve_methods(methods: Iterable[str | Method] | Mapping[str, str | Method], fit: Fit) -> dict[str, Method]:
    specs = [methods] if isinstance(methods, str | Method) else methods
    pairs = specs.items() if isinstance(specs, Mapping) else ((_get_row_name(spec), spec) for spec in specs)
    named_methods = [
        (name, _resolve_compared_method(spec)) for name, spec in pairs if (name, spec) != (RETRAIN, RETRAIN)
    ]
    names = [ORIGINAL, RETRAIN, *(name for name, _ in named_methods)]
    if repeated_names := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(
            f"Two rows would be named {format_values(repeated_names)}. Pass `methods` as a dict, with a name for each."
        )
    for name, method in named_methods:
        if missing := sorted(set(method.needs) - ({"ledger"} if has_ledger_parameter(fit) else set())):
            remedy = "Let `fit` take `ledger=None`, and record into it." if missing == ["ledger"] else "Leave it out."
            raise InputError(f"The method {name} needs {format_values(missing)}, which this comparison lacks. {remedy}")
    return {"restart": resolve_method("restart")} | dict(named_methods)


def compare_methods(
    model: nn.Module,
    train: Any,
    ids: Any,
    *,
    fit: Fit,
    holdout: Any,
    methods: Iterable[str | Method] | Mapping[str, str | Method] = DEFAULT_METHODS,
    seeds: int = 3,
    u_lira: int = 8,
    budget: float | None = None,
    base: Any = None,
    test: Any = None,
    probe: Any = None,
    workspace: StrPath | None = None,
    seed: int = 0,
    schema: Schema | None = None,
    options: Options | None = None,
) -> MethodComparison:
    """Run several methods on one request, and compare them with the original model, `retrain` and `restart`.

    Args:
        model: A classifier that gives the architecture and the device. Every compared model comes from `fit`.
        train: The training data, including the forget set, as in `forget`.
        ids: The forget set, as in `forget`.
        fit: Your training function, fit(dataset, seed) -> model. For methods that need a ledger, it also takes
            `ledger=None`, a directory to record into.
        holdout: The holdout set: records from the same distribution that `fit` never sees.
        methods: Names or objects, or a dict of them by row name. `Retrain()` adds the built-in training, since the row
            `retrain` is always `fit`. "auto" runs `approximate`.
        seeds: The number of original models to train, each paired with a retrained model.
        u_lira: The number of additional models to train and unlearn for U-LiRA: 0, or an even number from 6.
        budget: The maximum cost of each method, in passes. By default a fifth of the cost of `fit`.
        base: The pretrained model from before fine-tuning, or its state_dict.
        test: The records on which accuracy is measured. By default the holdout, which methods also validate on.
        probe: Records that an unlearned model should misclassify, such as those with a backdoor trigger.
        workspace: A directory that caches the models and each run's metrics, so that a stopped comparison resumes.
        seed: The seed from which every run's seed is derived.
        schema: The id, label and input columns, where the defaults do not fit.
        options: Less common settings, as in `forget`.

    Returns:
        A row for each method, with its attack AUCs, accuracy and cost. A method's failure is reported in its row.

    Raises:
        InputError: An argument is invalid, or a method needs an input that the comparison lacks.
    """
    if (task_kind := resolve_task(model, None, train, schema).kind) is not TaskKind.CLASSIFIER:
        raise InputError(f"The model is {task_kind.with_article}, whose only method is retrain. Run `forget` on it.")
    settings = RequestConfig.from_arguments(task_kind, seed=seed, schema=schema, options=options)
    if settings.options.checks:
        raise InputError("`checks` would be ignored, since a comparison runs no audit. Omit it, or use `audit`.")
    for name, value, minimum in (("seeds", seeds, 1), ("u_lira", u_lira, 0)):
        validate_integer(name, value, minimum)
    if u_lira % 2 or 0 < u_lira < MIN_U_LIRA_MODELS:
        raise InputError(
            f"u_lira={u_lira} leaves too few pairs of models to fit the attack. Give 0, or 6, 8 and so on."
        )
    if holdout is None or not callable(fit):
        raise InputError("A comparison trains and attacks its own models. Give a `holdout`, and fit(dataset, seed).")
    named_methods, budget = _resolve_methods(methods, fit), validate_budget(budget)
    storage = tempfile.TemporaryDirectory() if workspace is None else nullcontext(Path(workspace).expanduser())
    with use_seed(derive_seed(seed, PREPARATION_STREAM)), storage as directory:
        Path(directory).mkdir(0o700, parents=True, exist_ok=True)
        inputs = RequestInputs(model, train, ids, settings, holdout=holdout, fit=fit, base=base)
        request = prepare_classifier_request(inputs)
        assert request.holdout is not None
        test_set, probe_set = (
            None if data is None else Records(data, role, settings.schema, get_forward_method(model))
            for role, data in (("test set", test), ("probe", probe))
        )
        store = RunStore(request, inputs, Path(directory))
        benchmark = MethodBenchmark(store, named_methods, seeds, budget, test_set or request.holdout, probe_set)
        runs = benchmark.run_methods()
        # U-LiRA trains on halves of the forget set, which is not meaningful for a whole class or for one record.
        u_lira_aucs = {}
        if u_lira and not request.removed_classes and len(request.forget_indices) > 1:
            u_lira_aucs = benchmark.run_u_lira(u_lira)
        return MethodComparison(
            format=METHODS_FORMAT,
            created=get_timestamp(),
            forgotten=len(request.forget_indices),
            retained=len(request.retain_indices),
            budget=benchmark.budget,
            u_lira_models=u_lira if u_lira_aucs else 0,
            rows=[summarize_runs(name, runs[name], u_lira_aucs.get(name, UNDEFINED)) for name in runs],
            methods={name: repr(method) for name, method in named_methods.items()},
            seed=seed,
            versions=get_versions(),
        )
