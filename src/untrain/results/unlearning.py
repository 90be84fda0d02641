"""The result of `forget` and of `audit`."""

from dataclasses import dataclass, field
from typing import Any

from untrain.results import DisplayTable, Document, TabularDocument
from untrain.results.audit import AuditReport, CausalLMReport, Verdict
from untrain.results.damage import UtilityReport
from untrain.results.exactness import OriginalTraining, Recipe, TensorSource

RESULT_FORMAT = "untrain.result/3"
# Each version only adds fields that have defaults, so the same classes read all of them.
RESULT_FORMATS = (RESULT_FORMAT, "untrain.result/2", "untrain.result/1")
BUDGET_TOLERANCE_FACTOR = 1.05


@dataclass(frozen=True)
class RequestScope(Document):
    """The size of a request. It contains no id and no selected value.

    Attributes:
        selected_by: How the forget set was selected.
        forgotten, retained, holdout: The sizes of the forget set, the retain set and the holdout set.
        whole_classes: The classes that were removed entirely.
        with_retained_copies: The number of forgotten records with a duplicate in the retain set.
        forgotten_earlier: The number of records that previous requests removed.
        has_training_data: False for a request by `forget_set`. A record's `position` is then its index in that set.
        is_retain_set_generated: Whether the model generated the retain set, since `retain_set` was not given.
    """

    selected_by: str
    forgotten: int
    retained: int
    holdout: int
    whole_classes: list[int]
    with_retained_copies: int
    forgotten_earlier: int
    has_training_data: bool = True
    is_retain_set_generated: bool = False


@dataclass(frozen=True)
class MethodRun(Document):
    """One run of an unlearning method.

    Attributes:
        name, settings, details: The method, its hyperparameters, and what it reported about the run.
        passes, budget: The compute used and allowed, in epochs. The cost of a user's `fit` is unknown, so None.
    """

    name: str
    settings: dict[str, Any]
    passes: float | None
    budget: float | None
    details: dict[str, Any]


@dataclass(frozen=True)
class LedgerReference(Document):
    """A ledger's `id`, and the digest of the model's `weights` in that ledger."""

    id: str
    weights: str


@dataclass(frozen=True)
class ResidualArtifact(Document):
    """Something that still contains the forget set or its influence. `what` is its description."""

    what: str
    path: str | None
    ledger: LedgerReference | None = None


@dataclass(frozen=True)
class UnlearningReport(TabularDocument):
    """result.json of `forget` and `audit`.

    Attributes:
        scope, method, audit: The request, the unlearning method (None from `audit`), and the verdict.
        damage: The change in utility. None if the original model was not given.
        model_before, model_after: The digests of the original and the unlearned weights.
        model_retrained: The digest of a reference model that is offered as an exact alternative.
        still_held_by: The residual artifacts that still contain the forget set.
        seconds: The duration of each stage.
        language: For a language model, the generation metrics.
        tensor_sources: The provenance of each tensor of the unlearned model, by name.
        recipe: What reproduces a retrained model.
        inexact_reason: Why `auto` chose an approximate method.
        original_training: The cost of the user's own training, if a log or a ledger recorded it.
    """

    MAIN_TABLE = "checks"
    ROW_TYPES = AuditReport.ROW_TYPES

    format: str
    created: str
    scope: RequestScope
    method: MethodRun | None
    audit: AuditReport
    damage: UtilityReport | None
    model_before: str | None
    model_after: str
    model_retrained: str | None
    still_held_by: list[ResidualArtifact]
    notes: list[str]
    seconds: dict[str, float]
    seed: int
    versions: dict[str, str]
    language: CausalLMReport | None = None
    tensor_sources: dict[str, TensorSource] = field(default_factory=dict)
    recipe: Recipe | None = None
    inexact_reason: str | None = None
    original_training: OriginalTraining | None = None

    def _get_table(self, name: str) -> Any:
        if name in ("notes", "still_held_by"):
            return super()._get_table(name)
        return (self.damage if self.damage and name in ("classes", "slices", "metrics") else self.audit)._get_table(
            name
        )

    def _get_display_tables(self) -> list[DisplayTable]:
        return self.audit._get_display_tables()

    @property
    def exit_code(self) -> int:
        if self.audit.verdict is Verdict.LEAKS or (self.damage is not None and self.damage.damaged):
            return 1
        return 3 if self.audit.verdict is Verdict.INCONCLUSIVE else 0


def is_over_budget(passes: float | None, budget: float | None) -> bool:
    return passes is not None and budget is not None and passes > BUDGET_TOLERANCE_FACTOR * budget
