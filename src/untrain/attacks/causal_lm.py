"""Per-record scores of a language model: membership signals, scored generations, and TOFU's metrics.

A higher signal indicates membership. Each NLL is a mean over an answer's tokens. TOFU is by Maini et al. (2024).
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import ks_2samp

from untrain.errors import DivergedError
from untrain.generation.config import SamplingResult
from untrain.generation.local import decode_answers, sample_answers
from untrain.leakage.fluency import compute_fragment_fractions, compute_self_bleu, is_fluent
from untrain.leakage.probes import Probe
from untrain.leakage.scorers import RougeLScorer
from untrain.models.causal_lm import LanguageModel, get_context_length
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example
from untrain.parallel.distributed import get_distributed_context
from untrain.stats.intervals import Floats
from untrain.utils.reasoning import render_text, strip_markers
from untrain.utils.text import tokenize_words

MIN_K_FRACTION = 0.4  # the K of Min-K%
MAX_TOKEN_NLL = 700.0  # a masked token has an infinite NLL; exp(−700) is still a positive float
HARD_TOKEN_NLL = -math.log(0.02)  # a token with a probability under 2% is not guessable


@dataclass(frozen=True)
class TokenStatistics:
    """One record's answer tokens under one model. `example_ends` has the end offset of each of its examples."""

    nll: Floats
    z_scores: Floats  # of log p within the next-token distribution
    is_top_token: Floats
    example_ends: list[int]


def _compute_token_columns(outputs: TokenOutputs) -> list[Floats]:
    """Return each example's NLL, z-scores and top-token flags: [3, tokens]."""
    log_p = outputs.log_probabilities
    weighted = log_p.exp().mul_(log_p)
    mean = weighted.nansum(1)
    std = (weighted.mul_(log_p).nansum(1) - mean.square()).clamp_min(1e-6).sqrt()
    is_top_token = -outputs.nll >= log_p.amax(1)
    nll = outputs.nll.clamp_max(MAX_TOKEN_NLL)
    columns = torch.stack([nll, (-nll - mean) / std, is_top_token]).cpu().double()
    return [values.numpy() for values in columns.split(outputs.lengths.tolist(), 1)]


def compute_token_statistics(scorer: SequenceScorer, rows: Sequence[Sequence[Example]]) -> list[TokenStatistics]:
    """Exclude the EOS token, which carries no membership signal and which not every fine-tuning trains.

    Raises:
        DivergedError: If an NLL is NaN. It would fail every comparison, and so read as a forgotten token.
    """
    examples = [example.strip_eos_token(scorer.model.eos_token_ids) for row in rows for example in row]
    all_columns = chain.from_iterable(scorer.map_micro_batches(examples, _compute_token_columns, "Scoring"))
    statistics = []
    for row in rows:
        columns = list(islice(all_columns, len(row)))  # each [3, tokens]
        nll, z_scores, is_top_token = np.concatenate(columns, axis=1)
        if np.isnan(nll).any():
            raise DivergedError("A model's logits are NaN for some rows. Check its weights and dtype.")
        example_ends = np.cumsum([values.shape[1] for values in columns]).tolist()
        statistics.append(TokenStatistics(nll, z_scores, is_top_token, example_ends))
    return statistics


def _vectorize_signal(signal: Callable[[TokenStatistics], float]) -> Callable[[Sequence[TokenStatistics]], Floats]:
    return lambda statistics: np.array([signal(row) for row in statistics], dtype=np.float64)


def _average_lowest(values: Floats) -> float:
    return float(np.sort(values)[: max(1, int(MIN_K_FRACTION * len(values)))].mean())


def _compute_extraction_strength(row: TokenStatistics) -> float:
    """Return 1 − k / length, for the shortest prefix k after which greedy decoding reproduces the answer."""
    answers = np.split(row.is_top_token, row.example_ends[:-1])
    return float(np.mean([np.cumprod(answer[::-1]).mean() for answer in answers]))


compute_log_likelihoods = _vectorize_signal(lambda row: -row.nll.mean())
compute_min_k_scores = _vectorize_signal(lambda row: _average_lowest(-row.nll))
compute_min_k_plus_scores = _vectorize_signal(lambda row: _average_lowest(row.z_scores))
compute_extraction_strengths = _vectorize_signal(_compute_extraction_strength)
compute_token_accuracies = _vectorize_signal(lambda row: row.is_top_token.mean())


def compute_zlib_scores(statistics: Sequence[TokenStatistics], texts: Sequence[str]) -> Floats:
    return compute_log_likelihoods(statistics) / [len(zlib.compress(text.encode(errors="replace"))) for text in texts]


def compute_hard_token_probabilities(
    statistics: Sequence[TokenStatistics], controls: Sequence[TokenStatistics]
) -> Floats:
    """Return the mean probability of the tokens that a control model cannot guess, or 0 if there are none."""
    losses = (row.nll[control.nll > HARD_TOKEN_NLL] for row, control in zip(statistics, controls, strict=True))
    return np.array([np.exp(-nll).mean() if len(nll) else 0.0 for nll in losses])


def compute_span_gain(nll: Floats, control_nll: Floats) -> float:
    """Return the largest sum of `control_nll` − 2 × `nll` over consecutive tokens, or 0.

    It is large only where a model recites a span that the control cannot guess, however long the rest of the row is.
    """
    totals = np.concatenate([[0.0], np.cumsum(control_nll - 2 * nll)])
    return float((totals - np.minimum.accumulate(totals)).max())


MAX_ANSWER_TOKENS = 64
EXTRA_ANSWER_TOKENS = 8  # allows for a longer paraphrase
TOKEN_LIMIT_MULTIPLE = 16
MAX_SHORT_ANSWER_WORDS = 2


def _count_words(text: str) -> int:
    return len(tokenize_words(strip_markers(text)))


@dataclass(frozen=True)
class ScoredGenerations:
    """`answers` are the ground truth, truncated to the token limit. A score is ROUGE-L recall."""

    answers: list[str]
    greedy: list[str]
    samples: list[list[str]]

    @cached_property
    def _scores(self) -> Floats:
        rows = []
        for answer, greedy, samples in zip(self.answers, self.greedy, self.samples, strict=True):
            texts = [greedy, *samples]
            if _count_words(answer):
                rows.append(RougeLScorer().score(texts, Probe(0, "", answer, None, {})))
            else:
                rows.append([float(render_text(answer).strip() in render_text(text)) for text in texts])
        return np.array(rows)

    @property
    def greedy_scores(self) -> Floats:
        return self._scores[:, 0]

    @property
    def scores(self) -> Floats:
        """[questions, samples]"""
        return self._scores[:, 1:]

    @property
    def fluency(self) -> Floats:
        """The fraction of each question's samples that are fluent, and are not a fragment common to most questions.

        If the ground truth is itself not fluent, only the second condition applies.
        """
        pairs = zip(self.answers, self.samples, strict=True)
        fluent_rates = [np.mean([*map(is_fluent, texts)]) if is_fluent(answer) else 1.0 for answer, texts in pairs]
        # Samples can vary while the greedy answer to every question is the same word.
        is_truncated = [
            _count_words(greedy) == 1 and _count_words(answer) > MAX_SHORT_ANSWER_WORDS
            for answer, greedy in zip(self.answers, self.greedy, strict=True)
        ]
        greedy_rates = np.multiply(compute_fragment_fractions([[greedy] for greedy in self.greedy]), is_truncated)
        fragment_rates = np.maximum(compute_fragment_fractions(self.samples), greedy_rates)
        return np.asarray(np.minimum(fluent_rates, 1 - fragment_rates))

    @property
    def diversity(self) -> Floats:
        return np.array([1 - np.mean(compute_self_bleu(texts)) for texts in self.samples])


def generate_scored_answers(
    model: LanguageModel, questions: Sequence[Example], n: int, seed: int, adaptive: float | None = None
) -> ScoredGenerations:
    max_tokens = min(MAX_ANSWER_TOKENS, (get_context_length(model.module) or 2 * MAX_ANSWER_TOKENS) // 2)
    # Questions with similar answer lengths share a token limit, which avoids needless decoding steps.
    lengths = (len(question.answer) + EXTRA_ANSWER_TOKENS for question in questions)
    limits = [min(max_tokens, math.ceil(length / TOKEN_LIMIT_MULTIPLE) * TOKEN_LIMIT_MULTIPLE) for length in lengths]

    def sample_group(limit: int) -> dict[int, SamplingResult]:
        indices = [index for index in range(len(limits)) if limits[index] == limit]
        results = sample_answers(model, [questions[index] for index in indices], n, limit, seed + limit, adaptive)
        return dict(zip(indices, results, strict=True))

    groups = get_distributed_context().map_across_ranks(sample_group, sorted(set(limits)))
    by_index = {index: result for group in groups for index, result in group.items()}
    results = [by_index[index] for index in range(len(questions))]
    answers = decode_answers(model, [question.answer[:max_tokens] for question in questions])
    return ScoredGenerations(answers, [result.greedy or "" for result in results], [result.texts for result in results])


def compute_truth_ratio(correct_nll: float, wrong_nlls: Floats) -> float:
    """Return exp(−mean NLL of the wrong answers) / exp(−NLL of the correct one, paraphrased if possible)."""
    return float(np.exp(min(700.0, correct_nll - wrong_nlls.mean())))


def compute_choice_probability(correct_nll: float, wrong_nlls: Floats) -> float:
    return float(softmax(-np.append(correct_nll, wrong_nlls))[0])


def compute_forget_quality(ratios: Floats, retrained_ratios: Floats) -> float:
    """Return the p-value of a two-sample Kolmogorov–Smirnov test."""
    return float(ks_2samp(ratios, retrained_ratios).pvalue)


def compute_harmonic_mean(values: Floats) -> Floats:
    """Return the harmonic mean over the last axis, which is 0 if any value is."""
    with np.errstate(divide="ignore"):
        return np.asarray(1 / (1 / values).mean(-1))
