"""The rows of the result table. Every stage of a row is cached separately."""

import shutil
from statistics import fmean
from typing import Any

import untrain
from benchmarks.tofu.metrics import Evaluator, Measurement, measure_relearning
from benchmarks.tofu.scores import AggregateScorer
from benchmarks.tofu.setting import FINETUNING_SEEDS, TofuSetting
from benchmarks.tofu.tuning import GRIDS, Tuner

ROW_NAMES = (*FINETUNING_SEEDS, "approximate", *GRIDS)


def run_approximate(setting: TofuSetting, author_count: int) -> untrain.ForgetResult:
    """Call `untrain.forget` with its defaults. It gets none of the paraphrased and wrong answers that score it."""
    train, holdout = (
        [{name: row[name] for name in ("question", "answer", "author")} for row in rows]
        for rows in (setting.train_rows, setting.holdout_rows)
    )
    return untrain.forget(
        setting.original,
        train,
        range(len(train) - setting.count_forget_rows(author_count), len(train)),
        holdout=holdout,
        method="approximate",
        base=setting.config.model,
        tokenizer=setting.tokenizer,
        seed=setting.seed,
    )


class ResultTable:
    """The results for the request that removes the last `author_count` authors.

    The retrained models omit all of the setting's forgotten authors, so requests of every size share them.
    """

    def __init__(self, setting: TofuSetting, author_count: int, finalist_count: int) -> None:
        self.setting, self.author_count, self.finalist_count = setting, author_count, finalist_count
        self._cache, self._prefix = setting.cache, f"results/seed-{setting.seed}/authors-{author_count}"
        original, retrained = self._measure_model("original"), self._measure_model("retrained-0")
        self.scorer = AggregateScorer(original, retrained, setting.count_forget_rows(author_count))

    def _measure_model(self, key: str) -> Measurement:
        return self._cache.load_or_compute(
            f"results/{key}.metrics" if key in FINETUNING_SEEDS else f"{key}.metrics",
            lambda: Evaluator(self.setting, self.setting.load_model(key)).measure_model(),
        )

    def delete_row(self, name: str) -> None:
        shutil.rmtree(self._cache.directory / self._prefix / name, ignore_errors=True)

    def _run_approximate(self, key: str) -> dict[str, Any]:
        result = run_approximate(self.setting, self.author_count)
        self.setting.save_model(key, result.model)
        self._cache.load_or_compute(f"{key}.result", result.to_dict)
        return {
            "key": key,
            "seconds": result.seconds["forget"],
            "verdict": str(result.audit.verdict),
            "reason": result.audit.reason,
            "damaged": bool(result.damage.damaged),
            "audit cost": result.seconds["audit"] / self.setting.ensure_finetuned("original"),
        }

    def _tune_method(self, name: str) -> dict[str, Any]:
        """Evaluate the trials with the highest estimates in full, and return the one with the best aggregate."""
        trials = Tuner(self.setting, self.scorer, name, self.author_count, f"{self._prefix}/{name}").run_trials()
        finalists = [trial for trial in trials[: self.finalist_count] if "seconds" in trial]
        if not finalists:
            raise SystemExit(f"Every trial of {name} diverged before its first checkpoint. Lower --rate.")
        best = max(
            finalists, key=lambda trial: self.scorer.compute_scores(self._measure_model(trial["key"]))["aggregate"]
        )
        return best | {"trials": trials}

    def _get_run(self, name: str) -> dict[str, Any]:
        if name in FINETUNING_SEEDS:
            return {"key": name, "seconds": self.setting.ensure_finetuned(name)}
        if name in GRIDS:
            return self._tune_method(name)
        key = f"{self._prefix}/{name}/defaults"
        return self._cache.load_or_compute(key, lambda: self._run_approximate(key))

    def compute_row(self, name: str) -> dict[str, Any]:
        run, scorer = self._get_run(name), self.scorer
        key = run["key"]
        measurement = self._measure_model(key)
        relearning = self._cache.load_or_compute(
            f"{self._prefix}/{name}/relearning" if name in FINETUNING_SEEDS else f"{key}.relearning",
            lambda: measure_relearning(self.setting, self.setting.load_model(key), self.author_count),
        )
        scores = scorer.compute_scores(measurement)
        return {
            **run,
            **scores,
            "relative aggregate": scores["aggregate"] / scorer.compute_scores(scorer.retrained)["aggregate"],
            "relative utility": scorer.compute_model_utility(measurement)
            / scorer.compute_model_utility(scorer.retrained),
            "AUC": scorer.compute_auc(measurement, "loss"),
            "fluency": scorer.compute_forget_mean(measurement, "fluency"),
            "means": {
                dataset: {metric: fmean(values) for metric, values in columns.items()}
                for dataset, columns in measurement.items()
            },
            "relearning": relearning,
        }
