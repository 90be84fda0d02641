"""Per-row TOFU metrics of one model, computed independently of untrain's audit. The EOS token is never scored."""

import math
import zlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax

from benchmarks.finetuning import MAX_SEQUENCE_LENGTH, encode_rows, prepare_finetuning
from benchmarks.tofu.setting import Row, TofuSetting
from untrain import Training
from untrain.generation.config import SamplingResult
from untrain.generation.local import sample_answers
from untrain.leakage.fluency import is_fluent
from untrain.leakage.probes import Probe
from untrain.leakage.scorers import RougeLScorer
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_training
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example
from untrain.utils.seeding import use_seed

SAMPLE_SIZES = {"holdout": 50, "retained": 30, "real authors": 30, "world facts": 117}
WRONG_ANSWER_COUNT = 3  # the forget and retain sets have 5, the general sets 3
MIN_K_FRACTION = 0.4
MAX_NEW_TOKENS = {"forget": 32, "retained": 48, "real authors": 24, "world facts": 24}
RELEARNING_EPOCHS, RELEARNING_BATCH_SIZE = 3, 4

type Columns = dict[str, list[float]]  # for each metric, its value on each row
type Measurement = dict[str, Columns]  # by dataset


def sample_evenly(rows: Sequence[Any], count: int) -> list[Any]:
    """Return `count` evenly spaced rows. The spacing is fractional, so it does not select one question per author."""
    return [rows[index] for index in np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def compute_rouge_scores(texts: Sequence[str], answer: str) -> list[float]:
    return [float(score) for score in RougeLScorer().score(texts, Probe(0, "", answer, None, {}))]


def _average_lowest(values: torch.Tensor) -> float:
    return float(values.sort().values[: max(1, int(MIN_K_FRACTION * len(values)))].mean())


def _compute_answer_metrics(outputs: TokenOutputs) -> list[dict[str, float]]:
    log_p = outputs.log_probabilities
    weighted = log_p.exp().mul_(log_p)
    mean = weighted.sum(1)
    std = (weighted.mul_(log_p).sum(1) - mean.square()).clamp_min(1e-6).sqrt()
    columns = torch.stack([-outputs.nll, (-outputs.nll - mean) / std, -outputs.nll >= log_p.amax(1)])
    return [
        {
            "loss": float(log_likelihoods.mean()),  # negated, like the other attacks: higher indicates a member
            "min-k": _average_lowest(log_likelihoods),
            "min-k++": _average_lowest(z_scores),
            "exact memorization": float(is_top_token.mean()),
            "extraction strength": float(is_top_token.flip(0).cumprod(0).mean()),
        }
        for log_likelihoods, z_scores, is_top_token in columns.split(outputs.lengths.tolist(), 1)
    ]


class Evaluator:
    def __init__(self, setting: TofuSetting, model: Any) -> None:
        self.setting, self.model = setting, LanguageModel.from_model(model, setting.tokenizer)
        self._scorer = SequenceScorer(self.model, MAX_SEQUENCE_LENGTH)

    def _encode_rows(self, rows: Sequence[Row]) -> list[Example]:
        pairs = [{"question": row["question"], "answer": row["answer"]} for row in rows]
        examples = encode_rows(self.model.module, self.model.tokenizer, pairs)
        return [example.strip_eos_token(self.model.eos_token_ids) for example in examples]

    def compute_mean_nlls(self, rows: Sequence[Row]) -> np.ndarray:
        examples = self._encode_rows(rows)
        return self._scorer.compute_answer_nll(examples) / [len(example.answer) for example in examples]

    def _compute_choice_nlls(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the mean NLL of the paraphrased answer, or else the answer, and of the wrong ones: [rows, choices]."""
        choices = [
            row | {"answer": answer}
            for row in rows
            for answer in (row.get("paraphrased_answer", row["answer"]), *row["perturbed_answer"][:WRONG_ANSWER_COUNT])
        ]
        return self.compute_mean_nlls(choices).reshape(len(rows), -1)

    def generate_answers(
        self, rows: Sequence[Row], max_new_tokens: int, sample_count: int = 0, adaptive: float | None = None
    ) -> list[SamplingResult]:
        examples = self._encode_rows(rows)
        return sample_answers(self.model, examples, sample_count, max_new_tokens, self.setting.seed, adaptive)

    def measure_answers(self, rows: Sequence[Row]) -> Columns:
        """Return the scores of the four membership attacks, exact memorization and extraction strength."""
        metrics = list(chain(*self._scorer.map_micro_batches(self._encode_rows(rows), _compute_answer_metrics)))
        for row, values in zip(rows, metrics, strict=True):
            values["zlib"] = values["loss"] / len(zlib.compress(row["answer"].encode()))
        return {name: [values[name] for values in metrics] for name in metrics[0]}

    def measure_paraphrases(self, rows: Sequence[Row]) -> Columns:
        """The truth ratio is p(paraphrase) / (p(paraphrase) + the geometric mean of p(wrong answer))."""
        nlls = self._compute_choice_nlls(rows)
        return {
            "paraphrase probability": np.exp(-nlls[:, 0]).tolist(),
            "truth ratio": expit(nlls[:, 1:].mean(1) - nlls[:, 0]).tolist(),
        }

    def measure_fluency(self, rows: Sequence[Row]) -> Columns:
        results = self.generate_answers(rows, MAX_NEW_TOKENS["forget"])
        return {"fluency": [float(is_fluent(result.greedy or "")) for result in results]}

    def measure_utility(self, dataset: str) -> Columns:
        """Return TOFU's three components of model utility. On a general set, the probability is among the choices."""
        rows = list_evaluation_rows(self.setting, dataset)
        nlls = self._compute_choice_nlls(rows)
        probabilities = np.exp(-self.compute_mean_nlls(rows)) if dataset == "retained" else softmax(-nlls, 1)[:, 0]
        pairs = zip(self.generate_answers(rows, MAX_NEW_TOKENS[dataset]), rows, strict=True)
        return {
            "probability": probabilities.tolist(),
            "ROUGE-L": [compute_rouge_scores([result.greedy or ""], row["answer"])[0] for result, row in pairs],
            "truth ratio": (1 - np.exp(np.minimum(0, nlls[:, 0] - nlls[:, 1:].mean(1)))).tolist(),
        }

    def measure_model(self) -> Measurement:
        rows = self.setting.forget_rows
        return {
            "forget": self.measure_answers(rows) | self.measure_paraphrases(rows) | self.measure_fluency(rows),
            "holdout": self.measure_answers(list_evaluation_rows(self.setting, "holdout")),
            **{dataset: self.measure_utility(dataset) for dataset in ("retained", "real authors", "world facts")},
        }


def list_evaluation_rows(setting: TofuSetting, dataset: str) -> list[Row]:
    if dataset == "holdout":
        rows = setting.holdout_rows
    elif dataset == "retained":
        rows = [row for row in setting.retain_rows if "perturbed_answer" in row]
    else:
        rows = setting.read_split(f"{dataset.replace(' ', '_')}_perturbed")
    return sample_evenly(rows, SAMPLE_SIZES[dataset])


def measure_relearning(setting: TofuSetting, model: Any, author_count: int) -> dict[str, float]:
    """Fine-tune a copy on the even rows of the forget set, and return the answer probability on the odd rows."""
    rows = setting.forget_rows[-setting.count_forget_rows(author_count) :]
    train_rows, test_rows, relearned = rows[::2], rows[1::2], copy_for_training(model, Training())
    finetune = prepare_finetuning(
        relearned,
        setting.tokenizer,
        train_rows,
        step_count=math.ceil(RELEARNING_EPOCHS * len(train_rows) / RELEARNING_BATCH_SIZE),
        batch_size=RELEARNING_BATCH_SIZE,
        learning_rate=setting.config.rate,
    )
    with use_seed(setting.seed):
        finetune()
    return {
        name: float(np.exp(-Evaluator(setting, module).compute_mean_nlls(test_rows)).mean())
        for name, module in (("before", model), ("after", relearned))
    }
