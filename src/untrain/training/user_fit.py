"""The user's training function, `fit(dataset, seed)`: running it on a subset of the records, and validating the run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import compute_row_keys, flatten_rows, get_main_input, iterate_leaves
from untrain.data.near_vectors import has_derived_input
from untrain.errors import DivergedError, InputError, format_values
from untrain.models.classifier import Classifier, copy_module, iterate_scoring_batches
from untrain.models.classifier_inspection import validate_independent_copy
from untrain.models.cloning import disable_compilation
from untrain.models.dataflow import DataflowTracer
from untrain.models.weight_similarity import WeightBlocks, extract_blocks
from untrain.models.weights import (
    StateDict,
    are_all_finite,
    compute_weights_digest,
    get_tensor_shapes,
    get_tensor_state,
)
from untrain.parallel.ray import get_current_cluster
from untrain.training.classifier import FORWARD_COST
from untrain.training.fit_monitor import MAX_SAMPLED_FEATURES, TrainingMonitor
from untrain.training.fit_subsets import TrackedSubset, TrackedTensorSubset, TrustedSubset
from untrain.training.workers import MAX_WORKERS, create_training_executor, divide_threads, should_use_processes
from untrain.utils.progress import track_progress
from untrain.utils.seeding import use_seed

Fit = Callable[[Any, int], nn.Module]
FitJob = tuple[RecordIndices, int]  # the records, and the seed
MIN_ROWS_READ = 1000
CHECK_LOGITS_KEY, EVIDENCE_KEY = "untrain.scores", "untrain.evidence"  # stored beside the weights
CHECK_RECORD_COUNT = 16
MIN_CHECKED_ROWS, OBSERVED_SAMPLE_SIZE = 2048, 64
SAMPLED_EPOCHS, MAX_COMPARED_ROWS = 2, 128
PROBE_STRIDES = (4, 2)  # a probe trains on every fourth record of each class, or else on every second


class Evidence(IntEnum):
    """What was observed in a run of `fit`. The numbers are stored in the cache."""

    EXCLUDED_ROWS = 0  # it backpropagated through rows that were not in its dataset
    TRAINED_WEIGHTS = 1  # it computed with the trained model's weights, or merged them into its own
    PERTURBED_START = 2  # it started from a variation of them
    UNOBSERVED = 3  # neither its rows nor their number reached a module, as with a closed-form solution


CONTAMINATION = frozenset(Evidence) - {Evidence.UNOBSERVED}
FINDINGS = {
    Evidence.EXCLUDED_ROWS: "`fit` trained on rows that were not in its `dataset` argument, such as the forget set.",
    Evidence.TRAINED_WEIGHTS: "`fit` ran the trained model's weights as its start or as a teacher, or merged them in.",
    Evidence.PERTURBED_START: "`fit` started from weights that derive from the trained model's.",
}


class _FitInterrupt(BaseException):
    """Stops `fit`. It is not an Exception, which the user's code might catch."""


def call_fit(fit: Fit, dataset: Any, seed: int, name: str | None = None) -> tuple[nn.Module, str]:
    """Return the trained model, and the name of `fit` for error messages."""
    usage = "" if name else " It is called as fit(dataset, seed)."
    name = name or f"`fit` ({getattr(fit, '__name__', type(fit).__name__)})"
    try:
        with use_seed(seed), torch.enable_grad():
            module = fit(dataset, seed)
    except Exception as error:
        raise InputError(f"{name} failed with {error!r}.{usage}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} returned a {type(module).__name__}. It must return the model.")
    return module, name


def sample_evenly(indices: RecordIndices, max_count: int) -> RecordIndices:
    return indices[:: max(1, math.ceil(len(indices) / max_count))]


def read_features(records: Records, indices: RecordIndices, max_features: int) -> tuple[Tensor, RecordIndices] | None:
    """Return [rows, features] and each row's index. None unless the inputs are real numbers of one shape."""
    features, order = [], []
    for batch in iterate_scoring_batches(records, indices):
        values = get_main_input(batch.inputs)
        if values is None or not values.is_floating_point() or records.lengths.min() != records.lengths.max():
            return None
        features.append(flatten_rows(values, max_features).float().cpu())
        order.append(batch.indices)
    return torch.cat(features), np.concatenate(order)


@dataclass(frozen=True)
class FitRunner:
    """Calls `fit`, which must return neither one of `existing_models` nor weights with `original_digest`.

    `evidence` accumulates over all runs, for the audit. Without `existing_models`, as for SISA, no audit follows, so
    training on other rows is an error.
    """

    fit: Fit
    template: Classifier
    records: Records
    existing_models: tuple[nn.Module, ...]
    original_digest: str | None
    name: str | None = None
    base: StateDict = field(default_factory=dict)
    evidence: set[Evidence] = field(default_factory=set)

    def __call__(self, indices: RecordIndices, seed: int) -> Classifier:
        return self._copy_model(self._train(indices, seed))

    def _copy_model(self, module: nn.Module) -> Classifier:
        model = self.template.with_module(copy_module(module).to(self.template.device).eval())
        role = f"model from {self.name or '`fit`'}"
        validate_independent_copy(model, self.records, (module, *self.existing_models), role)
        return model

    def _create_subset(self, indices: RecordIndices) -> TrackedSubset:
        dataset = self.records.dataset
        return (TrackedTensorSubset if type(dataset) is TensorDataset else TrackedSubset)(dataset, indices)

    def _create_monitor(self, indices: RecordIndices) -> TrainingMonitor:
        with use_seed(0):
            values = get_main_input(self.records.batch(indices[:1]).inputs) if self.existing_models else None
        return TrainingMonitor(0 if values is None else values.shape[1:].numel(), SAMPLED_EPOCHS * len(indices))

    def _train(self, indices: RecordIndices, seed: int) -> nn.Module:
        subset, monitor = self._create_subset(indices), self._create_monitor(indices)
        trained_blocks = [extract_blocks(get_tensor_state(model)) for model in self.existing_models[-1:]]
        with monitor.observe():
            module, name = call_fit(self.fit, subset, seed, self.name)
        expected, actual = get_tensor_shapes(self.template.module), get_tensor_shapes(module)
        if differing := [key for key in expected | actual if expected.get(key) != actual.get(key)]:
            raise InputError(
                f"{name} returned another architecture: it differs in {format_values(differing, 4)}. "
                "It must repeat the training that made the model."
            )
        if subset.read_count < min(len(subset) / 2, MIN_ROWS_READ):
            raise InputError(
                f"{name} read {subset.read_count:,} of the {len(subset):,} records that it was given, so its model may "
                "have seen the forget set. Train on the `dataset` argument alone."
            )
        existing_weights = (weight for model in self.existing_models for weight in model.parameters())
        existing_pointers = {weight.data_ptr() for weight in existing_weights if weight.requires_grad}
        shares_weights = any(weight.data_ptr() in existing_pointers for weight in module.parameters())
        if shares_weights or compute_weights_digest(get_tensor_state(module)) == self.original_digest:
            raise InputError(
                f"{name} returned the existing model's weights, which were trained on the forget set. "
                "Build a new model inside it."
            )
        if not are_all_finite(module.parameters()):
            raise DivergedError(f"{name} diverged: its model has weights that are not finite. No model was kept.")
        if not self._has_observed_dataset(monitor, indices):
            self.evidence.add(Evidence.UNOBSERVED)
        if self._has_excluded_rows(monitor, indices):
            if not self.existing_models:
                raise InputError(
                    f"{name} trained on rows that were not among the {len(indices):,} records that it was given, so "
                    "they could never be removed from its model. Train on the `dataset` argument alone."
                )
            self.evidence.add(Evidence.EXCLUDED_ROWS)
        for trained in trained_blocks:
            blocks = WeightBlocks(trained, extract_blocks(self.base), extract_blocks(get_tensor_state(module)))
            is_merged = blocks.is_merged_with_trained(monitor.last_block)
            if is_merged or blocks.contains_trained_weights(monitor.weight_blocks):
                self.evidence.add(Evidence.TRAINED_WEIGHTS)
            elif blocks.is_perturbed_start(monitor.start_blocks):
                self.evidence.add(Evidence.PERTURBED_START)
        return module

    def _has_observed_dataset(self, monitor: TrainingMonitor, indices: RecordIndices) -> bool:
        """Return whether the run trained on its rows unchanged, or on whole epochs of their number and no other."""
        row_count = monitor.trained_row_count
        if row_count % len(indices) == 0 and row_count % len(self.records) != 0:
            return True
        return bool(torch.isin(self._compute_keys(indices, OBSERVED_SAMPLE_SIZE), monitor.get_trained_keys()).any())

    def _compute_keys(self, indices: RecordIndices, max_count: int) -> Tensor:
        sample = sample_evenly(indices, max_count)
        with use_seed(0):
            batches = iterate_scoring_batches(self.records, sample) if len(sample) else ()
            keys = [compute_row_keys(batch.inputs).cpu() for batch in batches]
        return torch.cat([torch.empty(0, dtype=torch.long), *keys])

    def _has_excluded_rows(self, monitor: TrainingMonitor, indices: RecordIndices) -> bool:
        """Return whether the run trained on a record outside `indices`, unchanged or slightly transformed."""
        excluded = np.setdiff1d(np.arange(len(self.records)), indices)
        keys = self._compute_keys(excluded, max(MIN_CHECKED_ROWS, len(indices)))
        keys = keys[torch.isin(keys, monitor.get_trained_keys())]
        # A row that has a duplicate in the dataset is seen legitimately.
        if len(keys) and not torch.isin(keys, self._compute_keys(indices, len(indices))).all():
            return True
        if (inputs := monitor.get_sampled_inputs()) is None or not len(excluded):
            return False
        with use_seed(0):
            targets = read_features(self.records, sample_evenly(excluded, MAX_COMPARED_ROWS), MAX_SAMPLED_FEATURES)
            # All records are read only to confirm what a sample of them shows.
            for max_count in (MIN_CHECKED_ROWS, len(indices)):
                included = read_features(self.records, sample_evenly(indices, max_count), MAX_SAMPLED_FEATURES)
                if targets is None or included is None or not has_derived_input(inputs, targets[0], included[0]):
                    return False
        return True

    def find_external_tensors(self, tensors: StateDict, indices: RecordIndices, seed: int) -> list[str]:
        """Return the names of those `tensors` that `fit` does not generate before its first optimizer step."""
        tracer, external = DataflowTracer(), list(tensors)
        subset = self._create_subset(indices)
        if isinstance(subset, TrackedTensorSubset):
            for column in subset.tensors:
                tracer.trust(column)
        else:
            subset = TrustedSubset(self.records.dataset, indices, tracer)

        def interrupt_fit(*_: Any) -> None:
            raise _FitInterrupt

        def find_external() -> list[str]:
            return [name for name, tensor in tensors.items() if not tracer.has_generated(tensor)]

        # The tensors of `fit` are alive only while the exception or the model is. If tracing fails, none is explained.
        with suppress(InputError):
            try:
                with register_optimizer_step_pre_hook(interrupt_fit), tracer:
                    _model = call_fit(self.fit, subset, seed, self.name)
                external = find_external()
            except _FitInterrupt:
                external = find_external()
        return external

    def find_data_independence(self, model: Classifier, indices: RecordIndices, seed: int) -> str | None:
        """Retrain with the `seed` of `model` on a subset of `indices`. Return a finding if the run ignores it.

        It runs uncompiled, so that its rows are observed.
        """
        labels, expected = self.records.strata[indices], get_tensor_state(model.module)
        for stride in PROBE_STRIDES:
            subset = np.sort(np.concatenate([indices[labels == label][::stride] for label in np.unique(labels)]))
            with suppress(InputError):
                monitor = self._create_monitor(indices)
                with disable_compilation(), monitor.observe():
                    actual = get_tensor_state(call_fit(self.fit, self._create_subset(subset), seed, self.name)[0])
                if self._has_excluded_rows(monitor, indices):
                    return FINDINGS[Evidence.EXCLUDED_ROWS]
                actual_shapes = {name: tensor.shape for name, tensor in actual.items()}
                is_same = get_tensor_shapes(model.module) == actual_shapes and all(
                    torch.allclose(tensor, actual[name].to(tensor), rtol=1e-5, atol=1e-7)
                    for name, tensor in expected.items()
                )
                finding = (
                    f"`fit` gives the same weights for {len(subset):,} of the records as for all {len(indices):,}, "
                    "so it does not train on its `dataset` argument."
                )
                return finding if is_same else None
        return "`fit` fails on a subset of the records, so nothing shows that it trains on its `dataset` argument."

    def _compute_check_logits(self, model: Classifier) -> Tensor:
        return model.predict_logits(self.records, np.arange(min(CHECK_RECORD_COUNT, len(self.records))))

    def serialize_model(self, model: Classifier) -> StateDict:
        evidence = torch.tensor([kind in self.evidence for kind in Evidence])
        state = get_tensor_state(model.module)
        return {**state, CHECK_LOGITS_KEY: self._compute_check_logits(model), EVIDENCE_KEY: evidence}

    def deserialize_model(self, state: StateDict) -> Classifier | None:
        """Return None if the logits differ from the stored ones, because the state_dict lacks part of the model."""
        if EVIDENCE_KEY in state:
            self.evidence.update(kind for kind in Evidence if state[EVIDENCE_KEY][kind])
        module = copy_module(self.template.module)
        module.load_state_dict(state, strict=False)
        model = self.template.with_module(module.eval())
        is_restored = torch.allclose(self._compute_check_logits(model), state[CHECK_LOGITS_KEY], rtol=0.02, atol=0.02)
        return model if is_restored else None

    def train_and_measure_cost(
        self, indices: RecordIndices, seed: int, max_cost: float = math.inf
    ) -> tuple[Classifier | None, float | None]:
        """Return the model and its cost in records, or (None, None) once that exceeds `max_cost`.

        The cost alone is None if `fit` bypasses the model's `forward`.
        """
        model_type, shapes, spent = type(self.template.module), get_tensor_shapes(self.template.module), 0.0
        is_full_model = cache(lambda module: get_tensor_shapes(module) == shapes)

        def add_cost(module: nn.Module, _: Any, output: Any) -> None:
            nonlocal spent
            if type(module) is model_type and is_full_model(module):
                size = next((len(leaf) for leaf in iterate_leaves(output) if isinstance(leaf, Tensor) and leaf.ndim), 0)
                spent += size * (1 if torch.is_grad_enabled() else FORWARD_COST)
                if spent > max_cost:
                    raise _FitInterrupt

        try:
            with register_module_forward_hook(add_cost):
                module = self._train(indices, seed)
        except _FitInterrupt:
            return None, None
        # A cost far below one epoch means that the hook missed the training.
        return self._copy_model(module), spent if spent >= len(indices) / 2 else None

    def _train_and_serialize(self, indices: RecordIndices, seed: int) -> StateDict:
        return self.serialize_model(self(indices, seed))

    def _train_in_workers(self, jobs: Sequence[FitJob], workers: int) -> Iterator[Classifier]:
        """Stop early at a model that cannot be restored from its state_dict."""
        executor = create_training_executor(
            self._train_and_serialize, self.fit, self.records, self.template.module, workers, divide_threads(workers)
        )
        for state in executor.map(jobs):
            if model := self.deserialize_model(state):
                yield model
            elif executor.cluster:
                raise InputError(
                    "A model from `fit` has other logits after its transfer from the cluster, so a part of it "
                    "is not in its state_dict. Register that part as a buffer."
                )
            else:
                return

    def train_models(self, jobs: Sequence[FitJob], workers: int | None, title: str) -> Iterator[Classifier]:
        """Yield one model for each job. If `workers` is None, large CPU models train in parallel processes."""
        if workers is None:
            is_parallel = should_use_processes(self.template.module, len(self.records))
            workers = min(torch.get_num_threads(), MAX_WORKERS) if is_parallel else 1
        remote_models = self._train_in_workers(jobs, workers) if workers > 1 or get_current_cluster() else iter(())
        return (next(remote_models, None) or self(*job) for job in track_progress(jobs, title, len(jobs)))
