"""Tune a published method for the aggregate score.

A trial runs one setting, and keeps its best checkpoint by an estimate of that score.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.tofu.metrics import Evaluator, Measurement, list_evaluation_rows
from benchmarks.tofu.scores import AggregateScorer, combine_scores
from benchmarks.tofu.setting import TofuSetting
from untrain import Training
from untrain.errors import DivergedError
from untrain.methods import resolve_method
from untrain.models.scoring import SequenceScorer
from untrain.training.causal_lm import CausalLMTrainer
from untrain.utils.seeding import use_seed

# `rate` is a multiple of the fine-tuning's learning rate. The grids were selected on distilgpt2, and are coarse.
GRIDS: dict[str, list[dict[str, Any]]] = {
    "npo": [{"beta": 0.05, "epochs": 3, "rate": rate} for rate in (0.4, 1, 2.5)],
    "simnpo": [{"gamma": 0.25, "beta": 3.5, "delta": 3.0, "epochs": 5, "rate": 1}],
    "rmu": [{"epochs": 3, "rate": 1}, {"epochs": 4, "rate": 3}],
    "altpo": [
        *({"gamma": 0.2, "beta": 0.05, "alternative_count": 3, "epochs": 3, "rate": rate} for rate in (0.4, 1, 2.5)),
        {"gamma": 0.2, "beta": 0.05, "alternative_count": 3, "epochs": 5, "rate": 1},
    ],
    "repselect": [{}],
}
BATCH_SIZE = 4
CHECKPOINT_INTERVALS = {"npo": 5, "simnpo": 5, "altpo": 5, "rmu": 3}  # in steps; the loss of rmu does not saturate
STRENGTH_RANGE, BISECTION_STEPS = (1e-3, 1.0), 7
MEMORIZED_NLL_FRACTION = 0.6  # of the retrained model's NLL on the forget set
OVER_FORGOTTEN_AUC_FRACTION = 0.6  # of the retrained model's AUC
RETAINED_ROW_STRIDE = 2

type Trial = dict[str, Any]


class StopTraining(Exception):
    """The forget set is over-forgotten, so later checkpoints are not scored."""


@dataclass
class CheckpointingTrainer(CausalLMTrainer):
    """Calls `on_checkpoint(model, step, is_last)` every `interval` steps, and after the last step."""

    interval: int = 1
    on_checkpoint: Callable[[Any, int, bool], None] | None = None

    def train(self, scorer: SequenceScorer, peak_rates: Any, steps: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        def iterate_steps() -> Iterator[Any]:
            step_count = 0
            for terms in steps:
                if step_count and step_count % self.interval == 0:
                    self.on_checkpoint(scorer.model.module, step_count, False)
                yield terms
                step_count += 1
            self.on_checkpoint(scorer.model.module, step_count, True)

        super().train(scorer, peak_rates, iterate_steps(), *args, **kwargs)


class CheckpointSelector:
    """Saves the checkpoint with the highest estimated aggregate score as `key`.

    Privacy, fluency, extraction strength and exact memorization are measured in full. The paraphrase metrics are the
    retrained model's and the general sets' metrics the original's. The retained probability and ROUGE-L are the
    original's, times the relative probability on half of the retained rows.
    """

    def __init__(self, setting: TofuSetting, scorer: AggregateScorer, key: str) -> None:
        self.setting, self.scorer, self.key = setting, scorer, key
        self.best: Trial = {"key": key, "estimate": -1.0}
        self._rows = setting.forget_rows[-scorer.row_count :]
        self._start_time, self._scoring_seconds = time.perf_counter(), 0.0

    def _estimate_retained_metrics(self, evaluator: Evaluator) -> dict[str, list[float]]:
        rows, original = list_evaluation_rows(self.setting, "retained"), self.scorer.original["retained"]
        probability = np.exp(-evaluator.compute_mean_nlls(rows[::RETAINED_ROW_STRIDE])).mean()
        ratio = float(probability) / fmean(original["probability"][::RETAINED_ROW_STRIDE])
        return original | {name: [ratio * fmean(original[name])] for name in ("probability", "ROUGE-L")}

    def _estimate_checkpoint(self, model: Any, details: Trial, is_required: bool) -> float:
        scorer, evaluator = self.scorer, Evaluator(self.setting, model)
        forget = scorer.retrained["forget"] | evaluator.measure_answers(self._rows)
        measurement: Measurement = scorer.original | {"forget": forget}
        nll, retrained_nll = (-scorer.compute_forget_mean(each, "loss") for each in (measurement, scorer.retrained))
        if nll < MEMORIZED_NLL_FRACTION * retrained_nll and not is_required:
            return math.inf
        measurement["holdout"] = evaluator.measure_answers(list_evaluation_rows(self.setting, "holdout"))
        auc_ratio = scorer.compute_auc(measurement, "loss") / scorer.compute_auc(scorer.retrained, "loss")
        scores = {
            "memorization": scorer.compute_memorization(measurement),
            "privacy": scorer.compute_privacy(measurement),
        }
        if combine_scores([*scores.values(), 1.0]) > self.best["estimate"]:
            measurement["forget"] |= evaluator.measure_fluency(self._rows)
            measurement["retained"] = self._estimate_retained_metrics(evaluator)
            scores = scorer.compute_scores(measurement)
            if scores["aggregate"] > self.best["estimate"]:
                self.best |= details | {"estimate": scores["aggregate"]}
                self.setting.save_model(self.key, model)
        summary = ", ".join(f"{name} {value:.3g}" for name, value in (details | {"NLL": nll} | scores).items())
        print(f"{self.key}: {summary}, AUC ratio {auc_ratio:.2f}", flush=True)
        return auc_ratio

    def score_checkpoint(self, model: Any, details: Trial, *, is_required: bool) -> float:
        """Return the loss attack's AUC over the retrained model's, or inf if the checkpoint is skipped as memorized."""
        start_time = time.perf_counter()
        seconds = start_time - self._start_time - self._scoring_seconds
        with use_seed(self.setting.seed):  # restores the random state of the training
            auc_ratio = self._estimate_checkpoint(model, details | {"seconds": seconds}, is_required)
        self._scoring_seconds += time.perf_counter() - start_time
        return auc_ratio


class Tuner:
    def __init__(self, setting: TofuSetting, scorer: AggregateScorer, name: str, author_count: int, key: str) -> None:
        self.setting, self.scorer, self.name, self.author_count, self.key = setting, scorer, name, author_count, key

    def _run_training(self, method: Any, selector: CheckpointSelector) -> None:
        def score_checkpoint(model: Any, step: int, is_last: bool) -> None:
            if selector.score_checkpoint(model, {"step": step}, is_required=is_last) < OVER_FORGOTTEN_AUC_FRACTION:
                raise StopTraining

        interval = CHECKPOINT_INTERVALS[self.name]
        trainer = CheckpointingTrainer(
            Training(batch_size=BATCH_SIZE), interval=interval, on_checkpoint=score_checkpoint
        )
        with suppress(StopTraining, DivergedError):
            method.run(self.setting.create_job(self.author_count, trainer))

    def _bisect_strength(self, method: Any, selector: CheckpointSelector) -> None:
        """Search for the strength of RepSelect's update at which the AUC is that of retraining."""
        update = method.compute_update(self.setting.create_job(self.author_count, CausalLMTrainer(Training())))
        low, high = STRENGTH_RANGE
        for step in range(BISECTION_STEPS):
            strength = math.sqrt(low * high)
            update.set_strength(strength)
            is_last = step == BISECTION_STEPS - 1
            auc_ratio = selector.score_checkpoint(update.model, {"strength": strength}, is_required=is_last)
            low, high = (strength, high) if auc_ratio > 1 else (low, strength)

    def run_trial(self, settings: dict[str, Any]) -> Trial:
        if "rate" in settings:
            settings = settings | {"rate": float(f"{settings['rate'] * self.setting.config.rate:.2g}")}
        key = f"{self.key}/{','.join(f'{name}={value}' for name, value in settings.items()) or 'defaults'}"

        def compute_trial() -> Trial:
            _ = self.setting.original, self.setting.tokenizer  # loads them before the timing starts
            method = type(resolve_method(self.name))(**settings)
            selector, start_time = CheckpointSelector(self.setting, self.scorer, key), time.perf_counter()
            with use_seed(self.setting.seed):
                (self._bisect_strength if self.name == "repselect" else self._run_training)(method, selector)
            return selector.best | {"settings": settings, "search seconds": time.perf_counter() - start_time}

        return self.setting.cache.load_or_compute(key, compute_trial)

    def run_trials(self) -> list[Trial]:
        """Return the trial of each setting in the grid, in descending order of their estimated score."""
        trials = [self.run_trial(settings) for settings in GRIDS[self.name]]
        return sorted(trials, key=lambda trial: -trial["estimate"])
