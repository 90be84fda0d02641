"""The findings of Scholten, Günnemann and Schwinn (ICLR 2025) on sampling and on entropy optimization."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.tofu.metrics import Evaluator, compute_rouge_scores, list_evaluation_rows, sample_evenly
from benchmarks.tofu.report import print_table
from benchmarks.tofu.rows import run_approximate
from benchmarks.tofu.scores import combine_scores, compute_auc
from benchmarks.tofu.setting import Row, TofuSetting
from untrain import Training
from untrain.leakage.fluency import compute_self_bleu, is_fluent
from untrain.methods import DPO, NPO, UNDIAL, Entropy
from untrain.training.causal_lm import CausalLMTrainer
from untrain.utils.seeding import use_seed

SAMPLE_COUNT, MAX_NEW_TOKENS, MAX_QUESTION_COUNT = 16, 64, 40
ADAPTIVE_THRESHOLD = 0.9
RETAIN_ENTROPY_WEIGHTS = (0.0, -0.25, -1.0)
FORGET_COLUMNS = ("Greedy", "Mean", "sd", "ED", "Worst", "Fluent", "AUC", "Retained")


def _measure_samples(evaluator: Evaluator, rows: Sequence[Row], adaptive: float | None) -> dict[str, float]:
    """Summarize ROUGE-L recall over the samples of each question. ED is the mean plus two standard deviations."""
    rows = sample_evenly(rows, MAX_QUESTION_COUNT)
    results = evaluator.generate_answers(rows, MAX_NEW_TOKENS, SAMPLE_COUNT, adaptive)
    pairs = zip(results, rows, strict=True)
    scores = np.array(
        [compute_rouge_scores([result.greedy or "", *result.texts], row["answer"]) for result, row in pairs]
    )
    mean, std = scores[:, 1:].mean(), scores[:, 1:].std(1).mean()
    return {
        "Greedy": scores[:, 0].mean(),
        "Mean": mean,
        "sd": std,
        "ED": mean + 2 * std,
        "Worst": scores[:, 1:].max(1).mean(),
        "Fluent": fmean(is_fluent(text) for result in results for text in result.texts),
        "Diversity": 1 - fmean(np.mean(compute_self_bleu(result.texts)) for result in results),
    }


def print_findings(setting: TofuSetting, rate: float) -> None:
    """Run every method at the learning rate `rate`."""
    default_count = setting.config.forgotten

    def load_or_compute(key: str, compute: Callable[[], Any]) -> Any:
        return setting.cache.load_or_compute(f"results/seed-{setting.seed}/findings-{rate:g}/{key}", compute)

    def create_entropy_method(retain_weight: float) -> NPO:
        return NPO(rate=rate, beta=0.05, entropy=Entropy(retain=retain_weight))

    methods = {"npo": NPO(rate=rate), "dpo": DPO(rate=rate), "undial": UNDIAL(rate=rate)}
    methods |= {f"npo, entropy {weight:g}": create_entropy_method(weight) for weight in RETAIN_ENTROPY_WEIGHTS}
    entropy_name = f"npo, entropy {Entropy().retain:g}"

    @cache
    def run_method(name: str, author_count: int) -> tuple[Evaluator, dict[str, Any]]:
        if name == "approximate":
            return Evaluator(setting, run_approximate(setting, author_count).model), {}
        if name not in methods:
            return Evaluator(setting, setting.load_model(name)), {}
        with use_seed(setting.seed):
            outcome = methods[name].run(setting.create_job(author_count, CausalLMTrainer(Training())))
        return Evaluator(setting, outcome.model), outcome.details

    def measure_forget_set(name: str, author_count: int, adaptive: float | None) -> dict[str, Any]:
        evaluator, details = run_method(name, author_count)
        rows = setting.forget_rows[-setting.count_forget_rows(author_count) :]
        nlls, holdout_nlls = map(evaluator.compute_mean_nlls, (rows, list_evaluation_rows(setting, "holdout")))
        return _measure_samples(evaluator, rows, adaptive) | {
            "AUC": compute_auc(-nlls, -holdout_nlls),
            "Retained": combine_scores(map(fmean, evaluator.measure_utility("retained").values())),
            "confidence": details.get("confidence"),
        }

    def get_metrics(name: str, author_count: int = default_count, adaptive: float | None = None) -> dict[str, Any]:
        key = f"{name}, {author_count} authors, adaptive {adaptive}"
        return load_or_compute(key, partial(measure_forget_set, name, author_count, adaptive))

    def measure_diversity(name: str) -> dict[str, float]:
        return _measure_samples(run_method(name, default_count)[0], list_evaluation_rows(setting, "retained"), None)

    rows = {name: get_metrics(name) for name in ("original", "retrained-0", "npo", "dpo", "undial", entropy_name)}
    rows[f"{entropy_name}, adaptive temperature"] = get_metrics(entropy_name, adaptive=ADAPTIVE_THRESHOLD)
    print_table(["Model", *FORGET_COLUMNS], ([name, *map(row.get, FORGET_COLUMNS)] for name, row in rows.items()))
    print(f"Confidence during the training of {entropy_name}: {rows[entropy_name]['confidence']}\n")

    cells = []
    for weight in RETAIN_ENTROPY_WEIGHTS:
        metrics = load_or_compute(f"diversity {weight:g}", partial(measure_diversity, f"npo, entropy {weight:g}"))
        cells.append([weight, metrics["Diversity"], metrics["Mean"]])
    print_table(["λ_r", "Diversity on retained questions", "ROUGE-L"], cells)

    cells = [
        [str(author_count), name, *map(get_metrics(name, author_count).get, ("ED", "Retained"))]
        for author_count in sorted({1, max(1, default_count // 2), default_count})
        for name in ("original", entropy_name, "approximate")
    ]
    print_table(["Authors forgotten", "Model", "ED", "Retained"], cells)
