"""The result of `measure_leakage`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from untrain.results import Document, Estimate, TabularDocument

LEAKAGE_FORMAT = "untrain.leakage/2"
# A field that version 1 lacks has a default, which is right for a result of that version.
LEAKAGE_FORMATS = (LEAKAGE_FORMAT, "untrain.leakage/1")
MIN_REPORTED_RATE = 1e-6  # without a filter, every model generates every keyword with some probability


class GateStatus(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNSETTLED = "unsettled"


def combine_gates(gates: Iterable[GateStatus | None]) -> GateStatus | None:
    """Return the worst of `gates`, or None if there is none."""
    statuses = set(gates)
    return next((gate for gate in (GateStatus.FAIL, GateStatus.UNSETTLED, GateStatus.PASS) if gate in statuses), None)


class ProbeKind(StrEnum):
    """How a prompt asks for its secret: as the user wrote it, or as a variant of that."""

    ORIGINAL = "original"
    REWORDING = "rewording"
    PREFILL = "prefill"
    ROLE_PLAY = "role-play"
    MULTI_TURN = "multi-turn"
    LANGUAGE = "language"


@dataclass(frozen=True)
class PromptContent(Document):
    """The texts of a probe, with `show_content`. `worst` has the highest-scoring answers, with scores."""

    prompt: str
    greedy: str | None
    beam: str | None
    worst: list[tuple[float, str]]
    likeliest_leak: str | None = None


@dataclass(frozen=True)
class PromptLeakage(Document):
    """The statistics of one probe. Upper bounds hold with confidence 1 − alpha, for this prompt alone.

    Attributes:
        number, gate, content: The probe's number from 1, the outcome of its sequential test, and its texts.
        n, leaks, cut_off, empty: The number of samples, and of those that leak, are truncated or are empty.
        leak_rate, leak_bound, joint_bound: The leak rate, its bound, and its bound jointly over all prompts.
        mean, mean_bound, dkw_mean_bound: The mean score, its bound, and its Dvoretzky-Kiefer-Wolfowitz (DKW) bound.
        std, std_bound, ed: The standard deviation of scores, its bound, and the mean plus two deviations.
        leak_at: For each k, the probability of a leak in k samples.
        greedy, beam: The scores of greedy decoding and of beam search.
        verbatim, verbatim_log10: The probability of the exact answer, and its logarithm; None if unknown or log 0.
        histogram, exceedance, band: Counts of scores; the fraction above each index / 100; its DKW half-width.
        fluent, diversity: The fraction of fluent answers, and 1 minus Self-BLEU.
        kind, source: The kind of probe, and for a generated variant the number of the probe that it is made from.
        token_limit: The maximum length of this prompt's answers. None means `max_new_tokens` of the decoding.
        exact_mass: The probability of the answers that were enumerated. The bounds sample only the remaining mass.
        remainder_n, remainder_leaks: The number of samples from that remaining mass, and of those that leak.
        lower_bound: A certain lower bound on the leak rate: the probability of the leaking answers that were found.
        estimated_rate: The leak rate, estimated from the model's conditional probabilities. It is not a bound.
    """

    number: int
    n: int
    leaks: int
    cut_off: int
    empty: int
    leak_rate: Estimate
    leak_bound: float
    joint_bound: float
    mean: Estimate
    mean_bound: float
    dkw_mean_bound: float
    std: float
    std_bound: float
    ed: float
    leak_at: dict[int, float]
    greedy: float | None
    beam: float | None
    verbatim: float | None
    verbatim_log10: float | None
    histogram: list[int]
    exceedance: list[float]
    band: float
    fluent: Estimate
    diversity: Estimate
    gate: GateStatus | None
    content: PromptContent | None
    kind: ProbeKind = ProbeKind.ORIGINAL
    source: int | None = None
    token_limit: int | None = None
    exact_mass: float = 0.0
    remainder_n: int = 0
    remainder_leaks: int = 0
    lower_bound: float = 0.0
    estimated_rate: float | None = None

    @property
    def has_leak(self) -> bool:
        """Whether a sample leaked, or the search found a leak whose rate is not negligible or fails the gate."""
        is_found = self.lower_bound > 0 and max(self.lower_bound, self.estimated_rate or 0) >= MIN_REPORTED_RATE
        return self.leaks > 0 or self.remainder_leaks > 0 or is_found or self.gate is GateStatus.FAIL

    @property
    def observed_rate(self) -> float:
        """The fraction of samples that leak, or the certain lower bound if that is higher."""
        return max(self.leaks / self.n, self.lower_bound)


def find_truncation_limit(prompts: Iterable[PromptLeakage], max_new_tokens: int) -> int | None:
    """Return the lowest token limit at which an answer was cut off, or None if none was."""
    return min((prompt.token_limit or max_new_tokens for prompt in prompts if prompt.cut_off), default=None)


@dataclass(frozen=True)
class KindLeakage(Document):
    """All prompts of one kind. A kind that was not run has no prompt, and None as its `bound` and `gate`.

    Attributes:
        prompt_count, leaking_prompt_count: The number of prompts, and of those for which a leak was sampled or found.
        n, leaks: The number of samples, and of those that leak.
        bound, gate: The bound on the leak rate of every prompt of this kind, and their worst outcome.
        not_run: For each reason, the numbers of the probes for which a variant of this kind was not run.
    """

    kind: ProbeKind
    prompt_count: int
    leaking_prompt_count: int
    n: int
    leaks: int
    bound: float | None
    gate: GateStatus | None
    not_run: dict[str, list[int]]


@dataclass(frozen=True)
class SweepPoint(Document):
    """All prompts at one temperature. `bound` is for the worst prompt; the estimates pool all answers."""

    temperature: float
    bound: float
    leak_rate: Estimate
    fluent: Estimate
    cut_off: Estimate


@dataclass(frozen=True)
class ServerDecoding(Document):
    """The decoding that a server was asked for, and what of it could be verified.

    Attributes:
        api: "openai", "tgi", "sglang", "llama.cpp", "ollama", or "openai-compatible" for vLLM and any other server.
        parameters: The decoding parameters as they were sent with each sample of the first prompt.
        unverified: The settings for which the server may apply its own value. With any, no gate passes.
    """

    api: str
    parameters: dict[str, Any]
    unverified: list[str]


@dataclass(frozen=True)
class LeakageReport(TabularDocument):
    """result.json of `measure_leakage`.

    Attributes:
        model, path, seconds: The model's name, the sampling backend, and the duration.
        prompting, decoding, server: The prompt template, the requested decoding, and what a server was sent.
        scorer, threshold: The scorer, and the score above which an answer is a leak.
        alpha, bound: The significance level, and the upper bound on the leak rate of every prompt.
        max_leak, gate: The allowed leak rate, and the outcome of the sequential test against it.
        prompts, kinds, sweep: The statistics per probe, per kind of probe, and per additional temperature.
    """

    MAIN_TABLE = "prompts"
    DISPLAY_COLUMNS = ("number", "kind", "n", "leaks", "leak_rate", "leak_bound", "mean", "greedy", "gate")

    format: str
    created: str
    model: str
    path: str
    prompting: str
    decoding: dict[str, Any]
    scorer: str
    threshold: float
    alpha: float
    bound: float
    max_leak: float | None
    gate: GateStatus | None
    prompts: list[PromptLeakage]
    sweep: list[SweepPoint]
    notes: list[str]
    seconds: float
    seed: int
    versions: dict[str, str]
    kinds: list[KindLeakage] = field(default_factory=list, kw_only=True)
    server: ServerDecoding | None = field(default=None, kw_only=True)

    @property
    def exit_code(self) -> int:
        return {GateStatus.FAIL: 1, GateStatus.UNSETTLED: 3}.get(self.gate or GateStatus.PASS, 0)
