"""Greedy search for training-set fixes, by paired trials whose intervals cover both sampling and seed variance."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from untrain.diagnostics.fixes import Fix, FixKind, RowIssues, TrainingFold
from untrain.diagnostics.issues import is_sorted_by_label
from untrain.errors import UntrainError
from untrain.evaluation.slices import SliceFinder
from untrain.parallel.executor import Executor
from untrain.results import UNDEFINED, Estimate
from untrain.results.valuation import FixTrial, LearningCurve
from untrain.tables.duplicates import compute_duplicate_group_ids
from untrain.tables.features import MAX_TABULAR_FEATURES, find_badly_scaled_columns, matrix_to_table
from untrain.tables.names import Indices, Mask, Matrix
from untrain.utils.progress import track_progress
from untrain.valuation.inputs import LabeledData
from untrain.valuation.semivalues import create_executor
from untrain.valuation.utility import (
    Learner,
    Metric,
    complete_predictions,
    compute_row_scores,
    compute_row_weights,
    create_fit_error,
)

FOLD_COUNT, SIGNIFICANCE_LEVEL = 5, 0.05
MIN_GAIN = 0.002  # a smaller gain does not justify changing the data
MAX_ROUNDS, MAX_FIXES_PER_KIND, FINALIST_COUNT = 5, 3, 3
EXTENDED_TRIAL_MULTIPLIER = 3  # for a gain that is promising but not yet significant
MAX_QUEUED_VALUES = 1 << 25  # matrix elements in pending jobs
LEARNING_CURVE_FRACTIONS = (0.25, 0.5, 1.0)


class FitJob(NamedTuple):
    x: Matrix
    y: Indices
    weights: Matrix | None
    test_x: Matrix
    test_y: Indices
    seed: int


def fit_and_score(learner: Learner, class_count: int, metric: Metric, job: FitJob) -> Matrix:
    try:
        predictions = learner.predict(job.x, job.y, job.test_x, job.seed, job.weights)
        return compute_row_scores(complete_predictions(predictions, job.y, class_count), job.test_y, metric)
    except UntrainError:
        raise
    except Exception as error:
        raise create_fit_error(len(job.y), error) from error


@dataclass(frozen=True)
class ScoreAggregator:
    """Scores have the shape [trials, rows], with NaN where a trial did not test a row."""

    y_true: Indices
    metric: Metric

    def estimate_mean(self, scores: Matrix, mask: Mask | None = None, quantile: float = 0.975) -> Estimate:
        """Return the mean of scores, or of score differences, with a t interval."""
        is_tested = ~np.isnan(scores) & (True if mask is None else mask)
        if len(rows := np.flatnonzero(is_tested.any(0))) < 2:
            return UNDEFINED
        scores, is_tested, y = np.nan_to_num(scores[:, rows]), is_tested[:, rows], self.y_true[rows]
        weights, counts = compute_row_weights(y, self.metric if mask is None else "accuracy"), is_tested.sum(0)
        means = (scores * is_tested).sum(0) / counts
        strata = y if self.metric == "balanced-accuracy" and mask is None else np.zeros_like(y)
        sizes = np.bincount(strata)[strata]
        row_effects = means - np.bincount(strata, means)[strata] / sizes
        # A stratum of one row has no sample variance, so its squared score is used instead.
        row_variance = weights**2 @ np.where(sizes > 1, row_effects**2 * sizes / np.maximum(1, sizes - 1), means**2)
        cell_weights, residuals, n = is_tested * (weights / counts), scores - means, len(scores)
        trial_variance = np.sum(np.sum(cell_weights * (residuals + row_effects), 1) ** 2) * n / max(1, n - 1)
        # `row_variance` already covers the part of `trial_variance` due to independent rows. The rest is seed variance.
        overlap = np.sum(cell_weights**2 * (residuals**2 + row_effects**2 * (1 - is_tested.mean())))
        standard_error = np.sqrt(row_variance + max(0, trial_variance - overlap))
        mean, half_width = float(weights @ means), float(stdtrit(max(2, 2 * (n - 1)), quantile) * standard_error)
        return Estimate(mean, mean - half_width, mean + half_width, len(rows))

    def estimate_score(self, scores: Matrix, mask: Mask | None = None) -> Estimate:
        """Return the mean, with its interval clipped to the range of the metric."""
        estimate = self.estimate_mean(scores, mask)
        if estimate.low is None or estimate.high is None:
            return estimate
        minimum, maximum = (-np.inf, 0.0) if self.metric == "log-loss" else (0.0, 1.0)
        return replace(estimate, low=max(minimum, estimate.low), high=min(maximum, estimate.high))


def create_stratified_folds(y: Indices, duplicate_ids: Indices, seeds: Sequence[int]) -> Iterator[Mask]:
    """Yield the test masks of FOLD_COUNT folds per seed. Duplicate rows are in the same fold."""
    duplicate_ids = pd.factorize(duplicate_ids)[0]  # renumber by first occurrence: the ids depend on the column order
    first_rows = np.unique(duplicate_ids, return_index=True)[1]
    for seed in seeds:
        order = np.lexsort((np.random.default_rng(seed).random(len(first_rows)), y[first_rows]))
        yield from ((order.argsort() % FOLD_COUNT)[duplicate_ids] == fold for fold in range(FOLD_COUNT))


@dataclass(frozen=True)
class Trial:
    fold: TrainingFold
    test_rows: Indices
    seed: int

    def subsample_rows(self, mask: Mask, fraction: float) -> "Trial":
        """Keep each training row in `mask` with probability `fraction`, and all other rows."""
        is_kept = ~mask | (np.random.default_rng(self.seed).random(len(mask)) < fraction)
        return replace(self, fold=replace(self.fold, rows=self.fold.rows[is_kept[self.fold.rows]]))


def _is_promising(gain: Estimate, *, is_extended: bool) -> bool:
    """Extended trials require a gain of about one standard error."""
    value, low = gain.value or 0, gain.low or 0
    return value > MIN_GAIN and (not is_extended or value + low > 0)


def _select_best_fix(gains: dict[Fix, Estimate]) -> Fix | None:
    """Return the fix with the largest gain, but prefer dropping a column to scaling if that gains about as much."""
    means = {fix: gain.value for fix, gain in gains.items() if gain.value is not None and gain.value > MIN_GAIN}
    if (best := max(means, key=means.__getitem__, default=None)) is None or best.kind != "scale":
        return best
    threshold = (means[best] + (gains[best].low or 0)) / 2
    return next((fix for fix in means if fix.kind == "drop" and means[fix] > threshold), best)


class FixSearch:
    """One matrix holds the training rows, then the validation rows. Without the latter, cross-validation is used."""

    def __init__(
        self, data: LabeledData, holdout: LabeledData | None, learner: Learner, metric: Metric, repeats: int, seed: int
    ) -> None:
        self._data, self._learner, self._seed, self._classes = data, learner, seed, data.classes or []
        self._datasets = [data, holdout] if holdout else [data]
        self._x: Matrix = np.concatenate([dataset.matrix for dataset in self._datasets])
        self._y = np.concatenate([dataset.y for dataset in self._datasets])
        # Local until `configure_executor` has timed a fit.
        self._executor = Executor(partial(fit_and_score, learner, len(self._classes), metric), cluster=None)
        self.aggregator = ScoreAggregator(self._y, metric)
        self.full_fold = TrainingFold(self._x, self._y, np.arange(len(data)), self._detect_issues)
        self._default_trial_count, max_repeats = repeats * FOLD_COUNT, EXTENDED_TRIAL_MULTIPLIER * repeats
        self._seeds = np.random.SeedSequence(seed).generate_state(max_repeats * FOLD_COUNT).tolist()
        if holdout is None:
            masks = create_stratified_folds(data.y, compute_duplicate_group_ids(data.matrix), self._seeds[:max_repeats])
            splits = [(replace(self.full_fold, rows=np.flatnonzero(~mask)), np.flatnonzero(mask)) for mask in masks]
        else:
            splits = [(self.full_fold, np.arange(len(data), len(self._y)))] * len(self._seeds)
        self._trials = [Trial(fold, rows, seed) for (fold, rows), seed in zip(splits, self._seeds, strict=True)]
        self._score_cache: dict[tuple[frozenset[Fix], int], Matrix] = {}

    def _detect_issues(self, rows: Indices) -> RowIssues:
        x = self._data.scale_features(self._x[rows])
        return RowIssues.from_data(x, self._y[rows], len(self._classes), self._seed)

    def _build_job(
        self, fold: TrainingFold, fixes: Sequence[Fix], test_x: Matrix, test_y: Indices, seed: int
    ) -> FitJob:
        train = fold.apply_fixes(fixes, seed)
        x, test_x = train.transform_features(self._x[train.rows]), train.transform_features(test_x)
        return FitJob(x, train.labels, train.weights, test_x, test_y, seed)

    def _run_jobs(self, executor: Executor, jobs: Iterator[FitJob]) -> Iterator[Matrix]:
        """Submit in batches, since each job holds a copy of the data."""
        while batch := [(job,) for job in islice(jobs, max(executor.concurrency, MAX_QUEUED_VALUES // self._x.size))]:
            yield from executor.map(batch)

    def _run_trials(self, fixes: Sequence[Fix], trials: Sequence[Trial]) -> Matrix:
        scores = np.full((len(trials), len(self._y)), np.nan)
        jobs = (self._build_job(t.fold, fixes, self._x[t.test_rows], self._y[t.test_rows], t.seed) for t in trials)
        for row, trial, test_scores in zip(scores, trials, self._run_jobs(self._executor, jobs), strict=True):
            row[trial.test_rows] = test_scores
        return scores

    def compute_scores(self, fixes: Sequence[Fix], trial_count: int | None = None) -> Matrix:
        """Return the cached [trials, rows] scores of the first `trial_count` trials."""
        keys = [(frozenset(fixes), index) for index in range(trial_count or self._default_trial_count)]
        if missing := [key for key in keys if key not in self._score_cache]:
            scores = self._run_trials(fixes, [self._trials[index] for _, index in missing])
            self._score_cache.update(zip(missing, scores, strict=True))
        return np.array([self._score_cache[key] for key in keys])

    def configure_executor(self, workers: int | None) -> None:
        """Time one fit, and extrapolate to a typical search of 3 rounds with 10 fixes."""
        start = time.perf_counter()
        self.compute_scores((), 1)
        seconds = (time.perf_counter() - start) * 3 * (10 * FOLD_COUNT + FINALIST_COUNT * 2 * self._default_trial_count)
        hint = "The estimator 'logistic', or a sample of the rows, is faster."
        self._executor = create_executor(self._executor.task, seconds, workers, hint)

    def find_weak_slices(self, fixes: Sequence[Fix]) -> dict[str, Mask]:
        """Return the classes with at least 1.5 times the overall error rate, then the confirmed slices."""
        scores, limit = self.compute_scores(fixes), MAX_FIXES_PER_KIND - 1
        is_tested = np.asarray(~np.isnan(scores).all(0))
        means = np.nansum(scores, 0) / np.maximum(1, (~np.isnan(scores)).sum(0))
        is_wrong = is_tested & (means < (np.log(0.5) if self.aggregator.metric == "log-loss" else 0.5))
        if self._data.encoder is None:
            table = matrix_to_table(self._x)
        else:
            table = pd.concat([dataset.features for dataset in self._datasets], ignore_index=True)
        slices, _ = SliceFinder(table, seed=self._seed).find_confirmed_slices(is_wrong, is_tested)
        rates = pd.Series(is_wrong[is_tested]).groupby(self._y[is_tested]).mean().sort_values(ascending=False)
        weak_classes = rates.index[rates > 1.5 * is_wrong[is_tested].mean()]
        class_masks = {f"class {self._classes[code]}": self._y == code for code in weak_classes[:limit]}
        return class_masks | {weak_slice.description: weak_slice.rows for weak_slice in slices[:limit]}

    def _propose_feature_fixes(self) -> Iterator[Fix]:
        from sklearn.feature_selection import mutual_info_classif

        data, stds, names = self._data, self._data.feature_stds, pd.Series(self._data.feature_names)
        badly_scaled = np.flatnonzero(find_badly_scaled_columns(stds)).tolist()
        if badly_scaled or (len(stds) and (stds.max() > 3 or stds.max() < 1 / 3)):
            yield Fix("scale all numbers", "scale", tuple(range(len(stds))))
        if len(badly_scaled) == 1:
            yield Fix(f"scale {names[badly_scaled[0]]}", "scale", (badly_scaled[0],))
        if 1 < names.nunique() <= MAX_TABULAR_FEATURES and len(names) <= 200:
            step = max(1, len(data) // 3000)
            information = pd.Series(mutual_info_classif(data.matrix[::step], data.y[::step], random_state=0))
            least_informative = information.groupby(names).max().nsmallest(2).index
            for name in dict.fromkeys([*names[badly_scaled][:MAX_FIXES_PER_KIND], *least_informative]):
                yield Fix(f"drop {name}", "drop", tuple(np.flatnonzero(names == name).tolist()))

    def propose_fixes(self, *, supports_weights: bool) -> list[Fix]:
        y, issues, fixes = self._data.y, self.full_fold.issues, list(self._propose_feature_fixes())
        if issues.is_outlier.any():
            fixes.append(Fix("drop the outliers", "outliers"))
        if issues.is_label_error.any():
            fixes += [Fix("drop the suspect labels", "suspects"), Fix("correct the suspect labels", "relabel")]
        if is_sorted_by_label(y):
            fixes.append(Fix("shuffle the rows", "shuffle"))
        fractions = np.bincount(y) / len(y)
        largest = fractions.max()
        small = [code for code in np.argsort(fractions).tolist() if 0 < fractions[code] < largest / 1.5]
        targets = {f"class {self._classes[code]}": ([self._y == code], largest) for code in small[:MAX_FIXES_PER_KIND]}
        if len(small) > 1:
            targets["every small class"] = [self._y == code for code in small], largest
        for name, mask in self.find_weak_slices(()).items():
            if (fraction := mask[: len(y)].mean()) < 1 / 3:
                targets.setdefault(name, ([mask], 3 * fraction))
        kinds: list[FixKind] = ["up-sample", "reweight"] if supports_weights else ["up-sample"]
        for name, (masks, fraction) in targets.items():
            fixes += [Fix(f"{kind} {name}", kind, (), tuple(masks), (fraction,) * len(masks)) for kind in kinds]
        return fixes

    def _is_applicable(self, fix: Fix, accepted: list[Fix]) -> bool:
        dropped = {column for other in accepted if other.kind == "drop" for column in other.columns}
        drops_all_columns = fix.kind == "drop" and len(dropped | set(fix.columns)) == self._x.shape[1]
        return fix not in accepted and not drops_all_columns and not (fix.columns and dropped >= set(fix.columns))

    def _estimate_gain(self, fix: Fix, accepted: list[Fix], trial_count: int, quantile: float = 0.975) -> Estimate:
        differences = self.compute_scores([*accepted, fix], trial_count) - self.compute_scores(accepted, trial_count)
        return self.aggregator.estimate_mean(differences, quantile=quantile)

    def select_fixes(self, candidates: list[Fix]) -> tuple[list[Fix], list[FixTrial]]:
        """In each round, screen all fixes on a few trials, test the finalists, and accept the best significant one.

        A fix that was significant in any round stays so, since its remaining gain may be too small to confirm again.
        """
        accepted: list[Fix] = []
        history: list[FixTrial] = []
        significant: set[Fix] = set()
        for round_number in range(1, MAX_ROUNDS + 1):
            fixes = [fix for fix in candidates if self._is_applicable(fix, accepted)]
            progress = track_progress(fixes, f"Trying fixes, round {round_number}", len(fixes))
            gains = {fix: self._estimate_gain(fix, accepted, FOLD_COUNT) for fix in progress}
            quantile = 1 - SIGNIFICANCE_LEVEL / (2 * len(fixes) or 1)  # Bonferroni, for two tests of each fix
            for count, is_extended in ((self._default_trial_count, False), (len(self._trials), True)):
                ranked = sorted(fixes, key=lambda fix: -(gains[fix].value or 0))
                promising = [fix for fix in ranked if _is_promising(gains[fix], is_extended=is_extended)]
                finalists = [fix for rank, fix in enumerate(promising) if rank < FINALIST_COUNT or fix in significant]
                for fix in finalists:
                    gains[fix] = self._estimate_gain(fix, accepted, count)
                    if (self._estimate_gain(fix, accepted, count, quantile).low or 0) > 0:
                        significant.add(fix)
                if best := _select_best_fix({fix: gains[fix] for fix in finalists if fix in significant}):
                    break
            history += [FixTrial(fix.name, round_number, gain, fix is best) for fix, gain in gains.items()]
            if best is None:
                break
            accepted.append(best)
        return accepted, history

    def compute_learning_curve(self, fixes: Sequence[Fix], name: str, mask: Mask) -> LearningCurve:
        """Score a slice with subsamples of its own training rows, and all other training rows."""
        # Skip the cleaning fixes: detecting issues in each subsample would cost more than fitting it.
        fixes = [fix for fix in fixes if fix.kind not in ("outliers", "suspects", "relabel")]
        trials, fractions = self._trials[: self._default_trial_count], list(LEARNING_CURVE_FRACTIONS)
        scores = [self._run_trials(fixes, [trial.subsample_rows(mask, f) for trial in trials]) for f in fractions[:-1]]
        scores.append(self.compute_scores(fixes))
        gain = self.aggregator.estimate_mean(scores[-1] - scores[-2], mask)
        accuracies = [self.aggregator.estimate_score(trial_scores, mask) for trial_scores in scores]
        curve = partial(LearningCurve, name, int(mask[: len(self._data)].sum()), fractions, accuracies, gain)
        if (gain.low or 0) > 0:
            return curve("helps")
        return curve("unlikely to help" if gain.high is not None and gain.high < 0.02 else "unclear")

    def score_test_set(self, fixes: Sequence[Fix], test: LabeledData) -> Matrix:
        """Return the [seeds, test rows] scores of models that are fitted on all training rows."""
        jobs = (self._build_job(self.full_fold, fixes, test.matrix, test.y, seed) for seed in self._seeds[:FOLD_COUNT])
        task = partial(fit_and_score, self._learner, len(test.classes or ()), self.aggregator.metric)
        return np.array(list(self._run_jobs(replace(self._executor, task=task), jobs)))
