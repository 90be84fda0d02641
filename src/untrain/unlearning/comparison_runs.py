"""Run each method of a comparison on several trained models, and measure it against retraining."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from untrain.attacks.likelihood_ratio import compute_ulira_scores, sample_membership_masks
from untrain.attacks.membership import MembershipAttack
from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.utility import find_class_damage
from untrain.data.dataset import RecordIndices, Records
from untrain.errors import DivergedError, InputError, UntrainError
from untrain.ledger.reader import Ledger
from untrain.methods.base import Method, run_method
from untrain.models.classifier import Classifier, compute_margins
from untrain.models.weights import are_all_finite
from untrain.reporting.damage import describe_class_damage
from untrain.reporting.method_comparison import DAMAGE_PREFIX
from untrain.results import Estimate
from untrain.results.method_comparison import MethodRow
from untrain.stats.differences import estimate_run_mean
from untrain.stats.intervals import count_below, estimate_auc
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.classifier.task import create_classifier_job
from untrain.unlearning.run_store import RunMetrics, RunStore, TrainedModel, compute_comparison_key
from untrain.utils.progress import track_progress
from untrain.utils.seeding import derive_seed, use_seed

ORIGINAL, RETRAIN = "original", "retrain"
DEFAULT_BUDGET_FRACTION = 1 / 5  # of the cost of `fit`
MIN_RETRAINED_MODELS = 3  # one as the target, and two to calibrate the attack
COMPARISON_STREAM = 6
ORIGINAL_STREAM, RETRAINING_STREAM, MEASUREMENT_STREAM, MASK_STREAM, U_LIRA_STREAM = range(5)  # within it


def _run_unlearning(
    request: ClassifierRequest, trained: TrainedModel, method: Method, budget: float
) -> tuple[Classifier | None, RunMetrics]:
    """Return the unlearned model and its cost, or None and the failure, which must not stop the comparison."""
    start_time = time.perf_counter()
    job = create_classifier_job(request, budget, Ledger(trained.ledger_path) if trained.ledger_path else None)
    job = replace(job, seed=trained.seed + 1)  # with one seed, every run's retraining would give the same model
    try:
        with use_seed(job.seed):
            model = run_method(method, job).model.cast_like(request.model)
        if not are_all_finite(model.module.parameters()):
            raise DivergedError("It left weights that are not finite.")
    except Exception as error:
        return None, {"failure": str(error) if isinstance(error, UntrainError) else repr(error)}
    return model, {"seconds": time.perf_counter() - start_time, "passes": job.trainer.spent / len(request.train)}


def _compute_accuracy(model: Classifier, records: Records, indices: RecordIndices) -> float:
    return float(np.mean(model.predict_logits(records, indices).argmax(1).numpy() == records.labels[indices]))


class MethodBenchmark:
    """Accuracy is measured on `test`, and on `probe`, which an unlearned model should misclassify."""

    def __init__(
        self,
        store: RunStore,
        methods: Mapping[str, Method],
        seed_count: int,
        budget: float | None,
        test: Records,
        probe: Records | None,
    ) -> None:
        request, options = store.request, store.request.settings.options
        self._store, self._methods, self._seed_count, self._budget = store, methods, seed_count, budget
        self._request, self._test, self._probe = request, test, probe
        self._needs_ledger = any("ledger" in method.needs for method in methods.values())
        self._all_indices = np.union1d(request.retain_indices, request.forget_indices)
        self._cache_key = (
            [records.compute_digest(np.arange(len(records))) for records in (request.holdout, test, probe) if records],
            request.train.compute_digest(request.forget_indices),
            compute_comparison_key(request.initializer.base),
            compute_comparison_key((options.class_weights, options.loss)),
        )

    def _derive_seed(self, *stream: int) -> int:
        return derive_seed(self._request.settings.seed, COMPARISON_STREAM, *stream)

    @cached_property
    def _retrained_runs(self) -> list[tuple[TrainedModel, RunMetrics]]:
        """The retrained models and their costs. Only the last run counts passes."""
        count, indices = max(MIN_RETRAINED_MODELS, self._seed_count), self._request.retain_indices
        return [
            self._store.train_timed_model(
                (indices, self._derive_seed(RETRAINING_STREAM, run)), count_records=run == count - 1
            )
            for run in track_progress(range(count), "Retraining", count)
        ]

    @cached_property
    def budget(self) -> float:
        if self._budget is not None:
            return self._budget
        passes: float | None = self._retrained_runs[-1][1]["passes"]
        if passes is None:
            raise InputError(
                "`fit` never calls its model directly, so its cost is unknown. Give a `budget`, in passes."
            )
        return DEFAULT_BUDGET_FRACTION * passes * (len(self._all_indices) / len(self._request.retain_indices))

    def _create_attack(self, run: int) -> tuple[MembershipAttack, RecordIndices]:
        """Return the attack, and the rows of the forget set that it covers.

        The other runs' retrained models calibrate it, but a removed class is compared with its holdout records.
        """
        request = self._request
        assert request.holdout is not None
        labels = request.train.labels[request.forget_indices]
        if request.removed_classes:
            rows = np.flatnonzero(np.isin(labels, request.holdout.labels))
            return MembershipAttack(labels[rows], request.holdout.labels, []), rows
        rows = np.arange(len(labels))
        references = (trained.model for index, (trained, _) in enumerate(self._retrained_runs) if index != run)
        signals = [ClassifierScorer(model, request).get_signals(rows) for model in references]
        return MembershipAttack(labels, request.holdout.labels, signals), rows

    def _measure_model(
        self, model: Classifier, original: ClassifierScorer, attack: MembershipAttack, rows: RecordIndices, seed: int
    ) -> RunMetrics:
        request = self._request
        with use_seed(seed):
            context = ClassifierAuditContext(request, model, None, is_retrained=False, seed=seed)
            scorers = {"auc": context.unlearned, "relapse": context.relearned_model}
            aucs = {
                name: attack.attack_model(scorer.get_signals(rows)).to_measurement().score.value
                for name, scorer in scorers.items()
                if scorer and len(rows)
            }
            test_indices = np.flatnonzero(~np.isin(self._test.labels, request.removed_classes))
            return aucs | {
                "class_damage": describe_class_damage(find_class_damage(original, context.unlearned)),
                "accuracy": _compute_accuracy(model, self._test, test_indices),
                "probe": self._probe and _compute_accuracy(model, self._probe, np.arange(len(self._probe))),
            }

    def _iterate_method_metrics(
        self, trained: TrainedModel, measure: Callable[[Classifier], RunMetrics], measure_key: object
    ) -> Iterator[tuple[str, RunMetrics]]:
        """Yield the metrics of `trained` itself, and of each method's output from it."""
        get_request = cache(partial(self._store.create_request, trained))

        def compute_metrics(method: Method | None) -> RunMetrics:
            if method is None:
                return measure(trained.model)
            model, metrics = _run_unlearning(get_request(), trained, method, self.budget)
            return metrics if model is None else metrics | measure(model)

        for name, method in {ORIGINAL: None, **self._methods}.items():
            key = trained.weights_path.name, repr(method), compute_comparison_key(method), self.budget, self._cache_key
            yield name, self._store.get_or_compute_metrics(partial(compute_metrics, method), *key, measure_key)

    def run_methods(self) -> dict[str, list[RunMetrics]]:
        """Return the metrics of each seed, by row name."""
        runs: dict[str, list[RunMetrics]] = {name: [] for name in (ORIGINAL, RETRAIN, *self._methods)}
        jobs = [(self._all_indices, self._derive_seed(ORIGINAL_STREAM, run)) for run in range(self._seed_count)]
        originals = self._store.train_models(jobs, "Training", has_ledger=self._needs_ledger)
        reference_names = [trained.weights_path.name for trained, _ in self._retrained_runs]
        for run, original in enumerate(track_progress(originals, "Comparing", self._seed_count)):
            attack, rows = self._create_attack(run)
            scorer, seed = ClassifierScorer(original.model, self._request), self._derive_seed(MEASUREMENT_STREAM, run)
            measure = partial(self._measure_model, original=scorer, attack=attack, rows=rows, seed=seed)
            retrained, cost = self._retrained_runs[run]
            key = original.weights_path.name, reference_names, self._cache_key
            runs[RETRAIN].append(self._store.get_or_compute_metrics(partial(measure, retrained.model), *key) | cost)
            for name, metrics in self._iterate_method_metrics(original, measure, reference_names):
                runs[name].append(metrics)
        return runs

    def run_u_lira(self, model_count: int) -> dict[str, Estimate]:
        """Return U-LiRA's AUC by row name. Each model is trained on half of the forget set, and unlearns that half."""
        request, forget_indices = self._request, self._request.forget_indices
        with use_seed(self._derive_seed(MASK_STREAM)):
            is_member = sample_membership_masks(model_count, len(forget_indices))
        labels = torch.from_numpy(request.train.labels[forget_indices])

        def compute_signals(model: Classifier) -> RunMetrics:
            return {"signals": compute_margins(model.predict_logits(request.train, forget_indices), labels).tolist()}

        jobs = [
            (np.union1d(request.retain_indices, forget_indices[mask]), self._derive_seed(U_LIRA_STREAM, index))
            for index, mask in enumerate(is_member)
        ]
        models = self._store.train_models(jobs, "Training for U-LiRA", has_ledger=self._needs_ledger)
        signals_by_name: dict[str, list[list[float]]] = {}
        for trained in track_progress(models, "U-LiRA", model_count):
            for name, metrics in self._iterate_method_metrics(trained, compute_signals, "U-LiRA"):
                if "signals" in metrics:
                    signals_by_name.setdefault(name, []).append(metrics["signals"])
        return {
            name: _estimate_u_lira_auc(compute_ulira_scores(np.array(signals), is_member), is_member)
            for name, signals in signals_by_name.items()
            if len(signals) == model_count
        }


def _estimate_u_lira_auc(scores: np.ndarray, is_member: np.ndarray) -> Estimate:
    """A record's scores across runs are not independent, so the sample size is the number of records."""
    non_member_scores = np.sort(scores[~is_member])
    placements = count_below(scores, non_member_scores) / len(non_member_scores)
    return estimate_auc(placements.mean(0, where=is_member), is_member.shape[1])


def summarize_runs(name: str, runs: list[RunMetrics], u_lira: Estimate) -> MethodRow:
    def estimate_metric(metric: str, upper_bound: float = 1.0) -> Estimate:
        return estimate_run_mean(np.array([run[metric] for run in runs if run.get(metric) is not None]), upper_bound)

    scores = {metric: estimate_metric(metric) for metric in ("auc", "relapse", "accuracy", "probe")}
    costs = {metric: estimate_metric(metric, np.inf) for metric in ("passes", "seconds")}
    failures = [run["failure"] for run in runs if "failure" in run]
    failures += [DAMAGE_PREFIX + run["class_damage"] for run in runs if run.get("class_damage")]
    return MethodRow(name, u_lira, **scores, **costs, failures=failures)
