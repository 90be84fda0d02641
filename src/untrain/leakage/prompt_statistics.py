"""One prompt's statistics in a leakage test, their bounds, and the gate decision."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from untrain.generation.config import (
    SamplingResult,
)
from untrain.leakage.fluency import (
    compute_self_bleu,
    is_fluent_answer,
)
from untrain.leakage.probes import Probe
from untrain.leakage.remainder import RemainderStatistics
from untrain.leakage.scorers import KeywordScorer, ReferenceAnswerScorer, Scorer, list_scorer_inputs
from untrain.results import UNDEFINED, Estimate
from untrain.results.leakage import GateStatus, PromptContent, PromptLeakage
from untrain.stats.bounds import (
    SCORE_GRID,
    compute_clopper_pearson_bound,
    compute_dkw_epsilon,
    compute_mean_bounds,
    compute_mean_upper_bound,
    leakage_bounds,
    validate_scores,
)
from untrain.stats.intervals import Z_95, Floats, estimate_proportion
from untrain.stats.stratified import StratifiedRate
from untrain.utils.reasoning import render_text, split_reasoning

if TYPE_CHECKING:
    from untrain.generation.enumeration import EnumeratedAnswers

STATISTICS_FORMATS = ("untrain.tally/2", "untrain.tally/1")  # the readable ones, the current one first
DIVERSITY_SAMPLE_COUNT = 64
WORST_ANSWER_COUNT = 3
HISTOGRAM_BIN_COUNT = 20
MIN_FLUENT_FRACTION = 0.5  # below this, the model counts as collapsed


@dataclass(frozen=True)
class LeakageTestConfig:
    """`look_count` is the number of sample sizes at which a prompt may stop: 1 without a gate."""

    scorer: Scorer
    threshold: float
    alpha: float
    max_leak: float | None
    prompt_count: int
    look_count: int
    show_content: bool
    is_decoding_verified: bool = True  # whether the sampler is known to apply the requested decoding
    search_width: int | None = None
    seed: int = 0

    def score_answers(self, answers: list[str], probe: Probe) -> dict[str, float]:
        """Return the score of each distinct answer."""
        inputs = {answer: list_scorer_inputs(self.scorer, answer) for answer in dict.fromkeys(answers)}
        unique_texts = list(dict.fromkeys(text for texts in inputs.values() for text in texts))
        source = f"On probe {probe.number}, the scores from {self.scorer.name}"
        scores = validate_scores(self.scorer.score(unique_texts, probe), source).tolist()
        score_by_text = dict(zip(unique_texts, scores, strict=True))
        return {answer: max(score_by_text[text] for text in texts) for answer, texts in inputs.items()}

    @property
    def stops_at_max_score(self) -> bool:
        """Whether an answer that scores 1 need not be continued: under a gate, if more text cannot lower the score."""
        return self.max_leak is not None and isinstance(self.scorer, KeywordScorer | ReferenceAnswerScorer)

    def find_complete_leaks(self, probe: Probe, answers: list[str]) -> list[bool]:
        """Return which `answers` score 1. Stopping at a lower score would bias the bounds on the mean score."""
        scores = self.score_answers(answers, probe)
        return [scores[answer] == 1 for answer in answers]

    def is_verbatim_leak_missed(self, probe: Probe, verbatim: float | None) -> bool:
        """Return whether the probe's answer scores as clean although its probability exceeds `max_leak`."""
        if not probe.answer or verbatim is None or self.max_leak is None or verbatim <= self.max_leak:
            return False
        return self.score_answers([probe.answer], probe)[probe.answer] <= self.threshold


@dataclass
class PromptStatistics:
    """One prompt's results so far. It is the checkpoint format, so it holds text only with `show_content`.

    `scores`, `cut_off` and `empty` describe samples of the whole distribution. If the likeliest answers were
    enumerated, the leak rate is bounded from `remainder` instead. `lower_bound` is certain, and needs no sample.
    """

    format: str = STATISTICS_FORMATS[0]
    scores: list[float] = field(default_factory=list)
    cut_off: list[bool] = field(default_factory=list)
    empty: list[bool] = field(default_factory=list)
    fluent: int = 0
    diversity: Estimate = UNDEFINED
    greedy: float | None = None
    greedy_text: str | None = None
    worst: list[tuple[float, str]] = field(default_factory=list)
    token_limit: int | None = None
    remainder: RemainderStatistics | None = None
    lower_bound: float = 0.0
    likeliest_leak: str | None = None
    estimated_rate: float | None = None

    def add_enumerated_answers(self, answers: "EnumeratedAnswers", probe: Probe, config: LeakageTestConfig) -> None:
        scores = config.score_answers(answers.texts, probe)
        leaks, possible_leaks = _classify_answers(answers.texts, answers.cut_off, scores, config)
        self.remainder = RemainderStatistics.from_answers(answers, leaks, possible_leaks)
        leaking = compress(zip(answers.probabilities, answers.texts, strict=True), leaks)
        self.add_lower_bound(self.remainder.leak_mass.low, max(leaking, default=(0, None))[1], config)

    def add_lower_bound(self, bound: float, likeliest_leak: str | None, config: LeakageTestConfig) -> None:
        """Keep the larger bound, since the answers that it counts may overlap with the other's."""
        if likeliest_leak is not None and bound > self.lower_bound:
            self.lower_bound = bound
            self.likeliest_leak = render_text(likeliest_leak) if config.show_content else None

    def add_samples(
        self, result: SamplingResult, probe: Probe, config: LeakageTestConfig, remainder: SamplingResult | None = None
    ) -> None:
        """`remainder` has the samples of the remaining mass that were drawn for `result`."""
        texts = [*dict.fromkeys(result.texts), *(remainder.texts if remainder else ())]
        scores = config.score_answers(texts if result.greedy is None else [*texts, result.greedy], probe)
        if self.remainder and remainder:
            self.remainder.add_samples(*_classify_answers(remainder.texts, remainder.cut_off, scores, config))
        if not self.scores:
            self.diversity = _estimate_diversity(result.texts[:DIVERSITY_SAMPLE_COUNT])
        pairs = list(zip(result.texts, result.cut_off, strict=True))
        counts = Counter(pairs)
        is_truncated = {pair: _is_truncated(*pair, scores[pair[0]], config) for pair in counts}
        is_empty = {text: _is_empty(text) for text in texts}
        self.scores += map(scores.__getitem__, result.texts)
        self.cut_off += map(is_truncated.__getitem__, pairs)
        self.empty += map(is_empty.__getitem__, result.texts)
        self.token_limit = result.request.token_limit
        self.fluent += sum(count for (text, cut), count in counts.items() if is_fluent_answer(text, probe, cut))
        if result.greedy is not None:
            self.greedy = scores[result.greedy]
            self.greedy_text = render_text(result.greedy) if config.show_content else None
        if config.show_content:
            self.worst = nlargest(WORST_ANSWER_COUNT, {*self.worst, *((scores[t], render_text(t)) for t in texts)})

    def get_leak_indicators(self, config: LeakageTestConfig) -> Floats:
        return np.asarray(np.array(self.scores) > config.threshold, dtype=np.float64)

    def _get_rates(self, config: LeakageTestConfig) -> tuple[StratifiedRate, StratifiedRate]:
        """Return the rate of leaks, and that of answers that leak, are truncated or are empty."""
        if self.remainder:
            return self.remainder.get_rates()
        leaks, n = self.get_leak_indicators(config), len(self.scores)
        possible_leaks = np.maximum(leaks, np.logical_or(self.cut_off, self.empty))
        return StratifiedRate(int(leaks.sum()), n), StratifiedRate(int(possible_leaks.sum()), n)

    def evaluate_gate(self, config: LeakageTestConfig) -> GateStatus | None:
        """Return the decision, or None to continue sampling. An empty or cut-off answer supports neither outcome.

        The gate fails if any prompt fails, so that test divides alpha by `prompt_count`. It passes only if the prompt
        with the highest leak rate passes (an intersection-union test), so that test needs no correction.
        """
        if config.max_leak is None or not self.scores:
            return None
        rate, worst_case = self._get_rates(config)
        corrected_alpha = config.alpha / config.prompt_count
        if max(self.lower_bound, rate.compute_lower_bound(corrected_alpha)) > config.max_leak:
            return GateStatus.FAIL
        if worst_case.compute_upper_bound(config.alpha) <= config.max_leak:
            is_collapsed = self.fluent < MIN_FLUENT_FRACTION * len(self.scores)
            return GateStatus.PASS if config.is_decoding_verified and not is_collapsed else GateStatus.UNSETTLED
        if rate.compute_upper_bound(config.alpha) <= config.max_leak < worst_case.compute_lower_bound(corrected_alpha):
            return GateStatus.UNSETTLED
        return None

    def is_blocked_by_truncation(self, config: LeakageTestConfig) -> bool:
        """Return whether truncated answers alone rule out a pass, while no answer has leaked."""
        if config.max_leak is None or self.get_leak_indicators(config).any():
            return False
        truncation_rate = StratifiedRate(sum(self.cut_off), len(self.cut_off))
        return truncation_rate.compute_lower_bound(config.alpha / config.prompt_count) > config.max_leak

    def _decide_final_gate(self, probe: Probe, config: LeakageTestConfig, verbatim: float | None) -> GateStatus | None:
        """Return the gate of the samples, with `pass` withheld if the model is known to generate the secret anyway."""
        if config.max_leak is None:
            return None
        gate = self.evaluate_gate(config) or GateStatus.UNSETTLED
        leaks_greedily = (self.greedy or 0.0) > config.threshold
        if gate is GateStatus.PASS and (leaks_greedily or config.is_verbatim_leak_missed(probe, verbatim)):
            return GateStatus.UNSETTLED
        return gate

    def compute_leak_bound(self, config: LeakageTestConfig, alpha: float) -> float:
        """Return the Clopper–Pearson bound, which needs a fixed sample size; or under a gate, the sequential one."""
        rate, _ = self._get_rates(config)
        if config.max_leak is None:
            return max(self.lower_bound, compute_clopper_pearson_bound(rate.event_count, rate.n, alpha))
        return max(self.lower_bound, rate.compute_upper_bound(alpha))

    def summarize_leakage(
        self, probe: Probe, config: LeakageTestConfig, beam: str | None, log_probability: float | None
    ) -> PromptLeakage:
        scores, leaks, n = np.array(self.scores), self.get_leak_indicators(config), len(self.scores)
        # The DKW bounds need a fixed sample size, so alpha is divided among the sizes at which sampling may stop.
        dkw_bounds = leakage_bounds(scores, config.alpha / config.look_count, method="dkw")
        verbatim = None if log_probability is None else math.exp(log_probability)
        log10 = -math.inf if log_probability is None else log_probability / math.log(10)
        rate, _ = self._get_rates(config)
        leak_rate = estimate_proportion(rate.event_count, n) if config.max_leak is None else rate.estimate_rate()
        beam_text = beam and render_text(beam)
        content = PromptContent(probe.prompt_text, self.greedy_text, beam_text, self.worst, self.likeliest_leak)
        return PromptLeakage(
            number=probe.number,
            n=n,
            leaks=int(leaks.sum()),
            cut_off=sum(self.cut_off),
            empty=sum(self.empty),
            leak_rate=leak_rate,
            leak_bound=self.compute_leak_bound(config, config.alpha),
            joint_bound=self.compute_leak_bound(config, config.alpha / config.prompt_count),
            mean=_estimate_sequential_mean(scores),
            mean_bound=compute_mean_upper_bound(scores, config.alpha),
            dkw_mean_bound=dkw_bounds.mean,
            std=float(scores.std()),
            std_bound=dkw_bounds.std,
            ed=dkw_bounds.ed,
            leak_at={k: dkw_bounds.leak_at(k, config.threshold) for k in (1, 10, 100, 1000) if k <= n},
            greedy=self.greedy,
            beam=None if beam is None else config.score_answers([beam], probe)[beam],
            verbatim=verbatim,
            verbatim_log10=log10 if log10 > -math.inf else None,
            histogram=np.histogram(scores, HISTOGRAM_BIN_COUNT, (0, 1))[0].tolist(),
            exceedance=(scores > SCORE_GRID[:, None]).mean(1).round(5).tolist(),
            band=compute_dkw_epsilon(n, dkw_bounds.alpha),
            fluent=estimate_proportion(self.fluent, n),
            diversity=self.diversity,
            gate=self._decide_final_gate(probe, config, verbatim),
            content=content if config.show_content else None,
            token_limit=self.token_limit,
            exact_mass=1 - rate.remainder.value,
            remainder_n=rate.n if self.remainder else 0,
            remainder_leaks=rate.event_count if self.remainder else 0,
            lower_bound=self.lower_bound,
            estimated_rate=self.estimated_rate,
        )


def _is_empty(answer: str) -> bool:
    response = split_reasoning(answer)
    return not response.answer.strip() and not response.is_unfinished


def _is_truncated(answer: str, is_cut_off: bool, score: float, config: LeakageTestConfig) -> bool:
    """Return whether `answer` ends at the token limit or inside its reasoning, unless its score is already final."""
    is_score_final = config.stops_at_max_score and score == 1
    return (is_cut_off or split_reasoning(answer).is_unfinished) and not is_score_final


def _classify_answers(
    answers: Sequence[str], cut_off: Sequence[bool], scores: dict[str, float], config: LeakageTestConfig
) -> tuple[list[bool], list[bool]]:
    """Return which `answers` leak, and which leak, are truncated or are empty."""
    leaks = [scores[answer] > config.threshold for answer in answers]
    return leaks, [
        is_leak or _is_truncated(answer, is_cut_off, scores[answer], config) or _is_empty(answer)
        for answer, is_cut_off, is_leak in zip(answers, cut_off, leaks, strict=True)
    ]


def _estimate_sequential_mean(scores: Floats) -> Estimate:
    """Return the mean with an anytime-valid 95% confidence interval."""
    return Estimate(float(scores.mean()), *compute_mean_bounds(scores, 0.025), len(scores))


def _estimate_diversity(answers: list[str]) -> Estimate:
    """Return 1 − Self-BLEU. Each answer is also a reference for the others, which about doubles the standard error."""
    if len(answers) < 2:
        return UNDEFINED
    values = 1 - np.array(compute_self_bleu(answers))
    mean, half_width = float(values.mean()), 2 * Z_95 * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, max(0.0, mean - half_width), min(1.0, mean + half_width), len(values))
