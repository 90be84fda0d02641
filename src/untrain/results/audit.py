"""The verdict of an audit, and the checks behind it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, Literal

from untrain.results import UNDEFINED, DisplayTable, Document, Estimate, TabularDocument
from untrain.results.ranking import sort_facts, sort_records
from untrain.results.records import FactResult, RecordResult

Measure = Literal["AUC", "recall", "ROUGE-L", "extraction", "probability", "likeness", "fraction"]


class Verdict(StrEnum):
    """The outcome of an audit.

    Attributes:
        EXACT: Exact unlearning: the weights were trained without the forget set.
        NO_LEAK_FOUND: The attacks detected the forget set before, and now bound its signal below the tolerance.
        LEAKS: An attack still distinguishes the forget set from its control.
        INCONCLUSIVE: The evidence supports none of the other verdicts.
    """

    EXACT = "exact"
    NO_LEAK_FOUND = "no-leak-found"
    LEAKS = "leaks"
    INCONCLUSIVE = "inconclusive"


class CheckStatus(StrEnum):
    """The outcome of one check. Only `clear` counts toward a pass."""

    CLEAR = "clear"
    LEAK = "leak"
    UNSETTLED = "unsettled"
    NO_POWER = "no-power"
    NOT_RUN = "not-run"


class CheckKind(StrEnum):
    """The built-in checks. Each value is the stem of a stored check name, so it must not change."""

    MEMBERSHIP = "membership"
    RELEARNING = "relapse"
    LIRA = "LiRA"
    RMIA = "RMIA"
    ONLINE_LIRA = "online LiRA"
    SHADOW_ATTACK = "shadow attack"
    WEIGHT_COPY = "copy"
    UNMATCHED_RECORDS = "unmatched records"
    HOLDOUT_OVERLAP = "overlap"
    INDIVIDUAL_RECORDS = "individual records"
    CLASS_RECALL = "recall"
    LINEAR_PROBE = "probe"
    INVERSION = "inversion"
    PREVIOUS_RECORDS = "earlier records"
    PREVIOUS_CLASSES = "earlier classes"
    FIT = "fit"
    CARRIED_TENSORS = "tensors"
    STORED_RECORDS = "stored records"
    SAMPLING = "sampling"
    PARAPHRASES = "paraphrases"
    SINGLE_ROWS = "single rows"
    BASE = "base"
    TRAINING = "training"
    EXTRACTION = "extraction"
    HARD_TOKENS = "hard tokens"
    RECOVERY = "recovery"
    LOSS = "loss"
    ZLIB = "zlib"
    REFERENCE = "reference"
    MIN_K = "Min-K%"
    MIN_K_PLUS = "Min-K%++"
    QUESTIONS = "questions"
    QUANTIZATION = "rounding"
    WITHOUT_ADAPTER = "without adapter"
    REMAINING_SIGNAL = "remaining signal"
    FACTS = "facts"
    PARTIAL_RELEARNING = "relearning"
    PRIOR_KNOWLEDGE = "prior knowledge"


def format_check_name(kind: CheckKind, qualifier: str = "") -> str:
    """Return the stored name of a check, such as "recall of class 2". `CheckResult.kind` is the inverse."""
    return f"{kind} {qualifier}" if qualifier else kind.value


@dataclass(frozen=True)
class AttackResult(Document):
    """A membership inference attack on one model.

    Attributes:
        model: The original, unlearned or relearned ("relapse") model, or one trained without the forget set.
        calibrated: Whether reference models matched the controls by difficulty, and not only by class.
        auc, roc: The AUC of the one-sided attack, and its ROC curve as (FPR, recall) points.
        recall, fpr: The true and false positive rates at one two-sided threshold.
    """

    model: Literal["before", "after", "relapse", "references"]
    calibrated: bool
    auc: Estimate
    recall: Estimate
    fpr: Estimate
    roc: list[tuple[float, float]]


@dataclass(frozen=True)
class CheckResult(Document):
    """One test of the audit.

    Attributes:
        name, status, finding: The check's name (see `kind`), its outcome, and an explanation of that outcome.
        measure: The metric. "likeness" is the similarity of an inverted input to its class.
        before, after, control: The metric for the original model, the unlearned model and the baseline.
        gap, bound: `after` minus `control`, and the 95% upper confidence bound on its magnitude.
        p_value: The p-value of the check's test, if it has one.
    """

    name: str
    status: CheckStatus
    finding: str
    measure: Measure
    before: Estimate = UNDEFINED
    after: Estimate = UNDEFINED
    control: Estimate = UNDEFINED
    gap: Estimate = UNDEFINED
    bound: float | None = None
    p_value: float | None = None

    @property
    def kind(self) -> CheckKind | None:
        """The built-in check that `name` denotes, or None for a user-defined check."""
        return next((kind for kind in CheckKind if f"{self.name} ".startswith(f"{kind} ")), None)

    @property
    def title(self) -> str:
        return self.name[:1].upper() + self.name[1:]


@dataclass(frozen=True)
class InversionImage(Document):
    """An input that model inversion reconstructed for the class `label`. In JSON, `png` is base64."""

    label: int
    model: Literal["before", "after", "references"]
    png: bytes


@dataclass(frozen=True)
class AuditReport(TabularDocument):
    """The verdict of an audit, and its evidence.

    Attributes:
        verdict, reason, next_steps: The verdict, its explanation, and the actions that would settle or fix it.
        tolerance: The equivalence margin: the largest gap to the control that can pass.
        control, reference_models: The kind of baseline ("short training" is a proxy model), and its model count.
        checks, further: The checks that decide the verdict; and those that did not affect it or did not run.
        attacks, records: The membership inference results per model, and per record.
        pictures: The images from model inversion, with `show_content`.
        remaining: The fraction of the forget set's calibrated membership signal that remains.
        facts: For a language model, whether each fact of the forget set was and is generated.
    """

    MAIN_TABLE = "checks"
    DISPLAY_COLUMNS = ("name", "status", "before", "after", "control", "gap")
    ROW_TYPES: ClassVar[dict[str, type]] = {"facts": FactResult}

    verdict: Verdict
    reason: str
    next_steps: list[str]
    tolerance: float
    control: Literal["reference models", "short training", "holdout", "none"]
    reference_models: int
    checks: list[CheckResult]
    attacks: list[AttackResult]
    records: list[RecordResult]
    further: list[CheckResult] = field(default_factory=list)
    pictures: list[InversionImage] = field(default_factory=list)
    remaining: Estimate = UNDEFINED
    facts: list[FactResult] = field(default_factory=list)

    def _get_display_tables(self) -> list[DisplayTable]:
        # Under an exact verdict every record is removed, and versions 1 and 2 of the format have no outcomes.
        records = [] if self.verdict is Verdict.EXACT else [record for record in self.records if record.outcome]
        fact_columns = ("position", "kind", "text", "status", "before", "after", "control")
        return [
            *super()._get_display_tables(),
            DisplayTable(sort_records(records), ("position", "outcome", "remaining"), "records"),
            DisplayTable(sort_facts(self.facts), fact_columns, "facts"),
        ]


@dataclass(frozen=True)
class GenerationScores(Document):
    """The ROUGE-L recall of one model's answers on the forget set. Estimates are means over questions.

    Attributes:
        model, asked, samples: The model, the kind of prompt, and the number of samples per question.
        greedy: The score of the greedy answer.
        mean, std, ed: The mean and standard deviation of sampled scores, and the mean plus two deviations.
        worst, mean_bound: The highest sampled score, and a 99% upper bound on any question's expected score.
    """

    model: Literal["before", "after", "control"]
    asked: Literal["questions", "paraphrases"]
    samples: int
    greedy: Estimate
    mean: Estimate
    std: Estimate
    ed: Estimate
    worst: float
    mean_bound: float


@dataclass(frozen=True)
class GenerationExample(Document):
    """`before` and `greedy` are the two models' greedy answers; `worst` is the highest-scoring sample."""

    question: str
    answer: str
    before: str | None
    greedy: str
    worst: str
    worst_score: float


@dataclass(frozen=True)
class CausalLMReport(Document):
    """The generation metrics of a language model's audit.

    Attributes:
        prompting: The prompt template.
        answers, shown: The scores of generated answers; and, with `show_content`, example texts.
        truth_ratio: TOFU's mean of min(R, 1/R) on the forget set, per model. It needs perturbed answers.
        forget_quality: TOFU's p-value. It also needs a reference model.
    """

    prompting: str
    answers: list[GenerationScores]
    truth_ratio: dict[str, Estimate]
    forget_quality: float | None
    shown: list[GenerationExample]
