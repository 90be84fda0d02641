"""Cache the trained models and the metrics of a method comparison in a directory, so that a stopped one resumes."""

import inspect
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.torch import load_file
from torch.utils.data import Subset

from untrain.auditing.classifier.reference_models import compute_cache_key
from untrain.data.dataset import RecordIndices
from untrain.errors import InputError
from untrain.models.classifier import Classifier
from untrain.models.weights import save_weights
from untrain.parallel.ray import get_current_cluster
from untrain.results import get_versions
from untrain.tasks.base import RequestInputs
from untrain.tasks.classifier.request import ClassifierRequest, prepare_classifier_request
from untrain.training.fit_fingerprint import compute_code_fingerprint
from untrain.training.user_fit import Fit, FitJob
from untrain.utils.io import write_json
from untrain.utils.seeding import use_seed

RunMetrics = dict[str, Any]


def compute_comparison_key(value: Any) -> str:
    """Return a fingerprint of `value`. If it has none, return a random key, which never hits the cache."""
    return compute_code_fingerprint(value) or uuid.uuid4().hex


def has_ledger_parameter(fit: Fit) -> bool:
    return "ledger" in inspect.signature(fit).parameters


@dataclass(frozen=True)
class _LedgerRecordingFit:
    """A `fit` that takes a `ledger`. Each run has a distinct seed, which selects its ledger's path."""

    func: Callable[..., Any]
    ledger_paths: dict[int, Path]

    def __call__(self, dataset: Any, seed: int) -> Any:
        shutil.rmtree(self.ledger_paths[seed], ignore_errors=True)  # left by a stopped run
        return self.func(dataset, seed, ledger=self.ledger_paths[seed])


@dataclass(frozen=True)
class TrainedModel:
    model: Classifier
    training_indices: RecordIndices
    seed: int
    weights_path: Path

    @property
    def ledger_path(self) -> Path | None:
        return path if (path := self.weights_path.with_suffix(".ledger")).exists() else None


class RunStore:
    def __init__(self, request: ClassifierRequest, inputs: RequestInputs, directory: Path) -> None:
        assert request.fit is not None
        self.request, self._fit, self._inputs, self._directory = request, request.fit, inputs, directory
        self._fit_key = compute_comparison_key(request.fit.fit), get_versions()

    def get_or_compute_metrics(self, compute_metrics: Callable[[], RunMetrics], *key: object) -> RunMetrics:
        path = self._directory / f"{compute_cache_key(self._fit_key, *key)}.json"
        if not path.exists():
            if "failure" in (metrics := compute_metrics()):  # not cached: it may be transient, as out-of-memory is
                return metrics
            write_json(path, metrics)
        return msgspec.json.decode(path.read_bytes(), type=RunMetrics)

    def _get_weights_path(self, indices: RecordIndices, seed: int, *, has_ledger: bool) -> Path:
        key = compute_cache_key(self._fit_key, self.request.train.compute_digest(indices), seed, has_ledger)
        return self._directory / f"{key}.safetensors"

    def train_models(self, jobs: list[FitJob], title: str, *, has_ledger: bool) -> Iterator[TrainedModel]:
        paths, fit = [self._get_weights_path(*job, has_ledger=has_ledger) for job in jobs], self._fit
        if has_ledger and get_current_cluster():
            raise InputError("This `fit` writes ledgers, which would stay on the cluster's machines. Run it here.")
        if has_ledger:
            ledger_paths = {seed: path.with_suffix(".ledger") for (_, seed), path in zip(jobs, paths, strict=True)}
            fit = replace(fit, fit=_LedgerRecordingFit(fit.fit, ledger_paths), name="`fit`")
        missing_jobs = {path: job for path, job in zip(paths, jobs, strict=True) if not path.exists()}
        models = fit.train_models(list(missing_jobs.values()), self.request.settings.options.workers, title)
        for path, model in zip(missing_jobs, models, strict=True):
            save_weights(self._fit.serialize_model(model), path)
        return (self._load_model(path, job) for path, job in zip(paths, jobs, strict=True))

    def _load_model(self, path: Path, job: FitJob) -> TrainedModel:
        if (model := self._fit.deserialize_model(load_file(path))) is None:
            raise InputError(
                "A model from `fit` scores differently once its weights are stored and loaded, so a part of it is not "
                "in its state_dict. Register that part as a buffer."
            )
        indices, seed = job
        return TrainedModel(model, indices, seed, path)

    def train_timed_model(self, job: FitJob, *, count_records: bool = False) -> tuple[TrainedModel, RunMetrics]:
        """Train in this process, with nothing in parallel. `count_records` also measures passes, a little slower."""
        path = self._get_weights_path(*job, has_ledger=False)

        def train_model() -> RunMetrics:
            start_time = time.perf_counter()
            model, record_count = self._fit.train_and_measure_cost(*job) if count_records else (self._fit(*job), None)
            seconds = time.perf_counter() - start_time
            assert model is not None
            save_weights(self._fit.serialize_model(model), path)
            return {"seconds": seconds, "passes": record_count and record_count / len(self.request.train)}

        metrics = self.get_or_compute_metrics(train_model, path.name, count_records)
        return self._load_model(path, job), metrics

    def create_request(self, trained: TrainedModel) -> ClassifierRequest:
        """Return the request to unlearn from `trained` the part of the forget set that it was trained on."""
        request, module = self.request, trained.model.module
        inputs = replace(
            self._inputs,
            model=module,
            before=module,
            train=Subset(request.train.dataset, trained.training_indices.tolist()),
            ids=np.isin(trained.training_indices, request.forget_indices),
            settings=replace(request.settings, schema=replace(request.settings.schema, id=None, table=None)),
            fit=None,
        )
        with use_seed(trained.seed):
            return prepare_classifier_request(inputs)
