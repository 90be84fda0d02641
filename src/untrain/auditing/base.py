"""What the audits of all tasks share: the protocol of a check, and the context in which checks run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from torch import nn

from untrain.attacks.membership import Measurement, SplitScores, rank_membership_scores
from untrain.auditing.decision import CheckOutcome, CheckOutcomes, ControlValidity, ExactTraining, evaluate_check
from untrain.auditing.seeds import derive_named_seed
from untrain.auditing.tensor_accounting import TensorAccounting, TensorSources
from untrain.models.weights import StateDict
from untrain.results.audit import CausalLMReport, Measure
from untrain.results.damage import UtilityReport
from untrain.results.unlearning import ResidualArtifact
from untrain.stats.intervals import Floats
from untrain.tasks.data_split import DataSplit
from untrain.tasks.options import Options
from untrain.training.retraining.base import Retraining
from untrain.utils.seeding import use_seed

Split = Literal["forget", "holdout"]
ControlKind = Literal["reference models", "short training", "holdout", "none"]


class AuditCheck[Context](Protocol):
    """One check of an audit. Add your own with `Options(checks=[...])`, which runs it on a `CheckContext`.

    Any object with `name` and `run` qualifies. Such a custom check can report a leak or block a pass, also of an exact
    result. It cannot produce a pass, and if it raises an exception, the verdict is at best `inconclusive`.

    Attributes:
        name: A name that is unique among the checks. It selects the check's seed stream, and a custom check is
            reported as "custom <name>".
    """

    @property
    def name(self) -> str: ...

    def run(self, context: Context, /) -> CheckOutcomes:
        """Run the check.

        Args:
            context: The models and the records. A custom check receives a `CheckContext`.

        Returns:
            For a custom check, the result of `context.evaluate_scores` or `context.report_finding`.
        """


@dataclass(frozen=True)
class FunctionCheck[Context]:
    """A built-in `AuditCheck`. Renaming it changes its random draws.

    `skipped_measure` is set for an attack that a forward-only audit skips, and reports as `not-run` with that measure.
    """

    name: str
    run: Callable[[Context], CheckOutcomes]
    skipped_measure: Measure | None = None


class ModelScorer(Protocol):
    """A model with cached outputs."""

    @property
    def module(self) -> Any: ...

    @property
    def weights_digest(self) -> str: ...


@dataclass(frozen=True, kw_only=True)
class TaskSummary:
    """The parts of an audit that the task computes after the checks have run."""

    control: ControlKind
    damage: UtilityReport | None
    collapse_reason: str | None
    retrained_model: ModelScorer | None  # a reference model that can be offered as an exact result
    language: CausalLMReport | None = None
    pass_reason: str | None = None  # replaces the reason for `no-leak-found`
    retraining_substitute: str | None = None  # replaces the advice to retrain, where that is impossible
    residual_artifacts: list[ResidualArtifact] = field(default_factory=list)


@dataclass(frozen=True)
class AuditStep:
    """A part of an audit's plan. Costs are in records for a classifier, and in tokens for a language model.

    Attributes:
        description: A noun phrase, such as "4 reference models".
        forward, trained, generated: How much it scores, trains on and samples, without the work of `fit`.
        fit_calls: The number of runs of the user's `fit`.
        is_conditional: Whether it runs only if an earlier measurement calls for it.
    """

    description: str
    forward: float = 0.0
    trained: float = 0.0
    generated: float = 0.0
    fit_calls: int = 0
    is_conditional: bool = False


def _negate_gaps(measured: Measurement) -> Measurement:
    """Return the shift that turns a gap from the control `measured` into a gap from chance."""
    gap, test_gap, flagged_gap = measured.gap, measured.test_gap, measured.flagged_gap
    return replace(
        measured,
        gap=replace(gap, value=-gap.value),
        test_gap=replace(test_gap, value=-test_gap.value),
        flagged_gap=flagged_gap and replace(flagged_gap, value=-flagged_gap.value),
    )


def is_forward_only(options: Options, *, is_exact: bool) -> bool:
    """Return whether the audit only scores records: it trains no model or probe, and samples and inverts nothing."""
    return is_exact and options.audit != "full"


class AuditContext[Scorer: ModelScorer](ABC):
    """The models of one audit. Each auxiliary model is trained on first use, in its own seed stream.

    `is_retrained` is the method's claim that the model never saw the forget set. `retraining` is None for SISA.
    """

    def __init__(
        self,
        split: DataSplit,
        unlearned: Scorer,
        original: Scorer | None,
        *,
        is_retrained: bool,
        retraining: Retraining | None,
    ) -> None:
        self.split, self.unlearned, self.original = split, unlearned, original
        self.is_retrained, self._retraining = is_retrained, retraining
        self.seed, self.tolerance = int(split.settings.seed), split.settings.tolerance
        self.is_forward_only = is_forward_only(split.settings.options, is_exact=is_retrained)
        # A custom check is calibrated by a proxy model, whatever the result is.
        self.allows_proxy_model = not self.is_forward_only or bool(split.settings.options.checks)
        self.notes: list[str] = []

    def use_seed_stream(self, name: str) -> AbstractContextManager[None]:
        """Seed the global generators for `name`, and restore them afterwards. Shared random state must be built so."""
        return use_seed(derive_named_seed(self.seed, name))

    @property
    def exact_training(self) -> ExactTraining | None:
        """What is claimed to have trained the audited model without the forget set, or None if nothing is."""
        if not self.is_retrained:
            return None
        if self._retraining is None:
            return ExactTraining.SHARDS
        return ExactTraining.FIT if self._retraining.trainer == "fit" else ExactTraining.BUILT_IN

    @property
    def is_exact(self) -> bool:
        return self.exact_training is not None

    @property
    def fitted_model(self) -> Scorer | None:
        """A model that the user's code trained without the forget set: the audited one, or the first reference."""
        if self.is_retrained:
            return None if self.exact_training is ExactTraining.BUILT_IN else self.unlearned
        return next(iter(self.reference_models), None)

    @property
    def is_original_retrained(self) -> bool:
        """Whether the original model is the unchanged output of `retrain` in the previous request."""
        return any(link.method == "retrain" and not link.changed_since for link in self.split.history.chain[-1:])

    @property
    def is_original_from_base(self) -> bool:
        """Whether the previous request retrained the original model from this `base`, and may have changed little."""
        return self.is_original_retrained and not self.split.history.has_new_base

    @property
    @abstractmethod
    def has_base(self) -> bool: ...

    @abstractmethod
    def create_accounting(self, model: Scorer) -> TensorAccounting: ...

    def find_external_tensors(self, tensors: StateDict) -> list[str]:
        """Return the names of those `tensors` of `fitted_model` that its training is not known to have computed."""
        return list(tensors)

    @cached_property
    def fitted_tensor_sources(self) -> TensorSources:
        if self.fitted_model is None:
            return {}
        accounting = self.create_accounting(self.fitted_model)
        if self.split.history.is_retain_set_unchanged:  # the original's tensors come from the retain set too
            return accounting.attribute_fitted_model(lambda _: [])
        return accounting.attribute_fitted_model(self.find_external_tensors)

    @cached_property
    def tensor_sources(self) -> TensorSources:
        """The source of each saved tensor of the audited model."""
        if self.fitted_model is self.unlearned:
            return self.fitted_tensor_sources
        accounting = self.create_accounting(self.unlearned)
        if not self.is_exact:
            return accounting.attribute_approximate_model()
        if self._retraining is None:  # it equals a reference model
            return accounting.attribute_fitted_model(self.find_external_tensors)
        return accounting.attribute_retrained_model(self._retraining, is_original_retrained=self.is_original_retrained)

    @property
    @abstractmethod
    def reference_models(self) -> list[Scorer]:
        """Models that were fully trained without the forget set. A forward-only audit trains none."""

    @property
    @abstractmethod
    def reference_validity(self) -> ControlValidity: ...

    @property
    @abstractmethod
    def proxy_model(self) -> Scorer | None:
        """A model that was briefly trained on the retain set, or None unless `allows_proxy_model`."""

    @property
    @abstractmethod
    def weak_control_validity(self) -> ControlValidity | None:
        """The validity of `control_models` if they are too weak to support a pass, or else None."""

    @property
    def positive_control(self) -> Scorer | None:
        """A model that was trained on the forget set, on which each check must show its power."""
        return self.original

    @property
    def control_models(self) -> list[Scorer]:
        return self.reference_models or ([self.proxy_model] if self.proxy_model else [])

    @abstractmethod
    def copy_module(self, model: Scorer) -> nn.Module:
        """Return a copy that shares no tensor with `model`."""

    @abstractmethod
    def read_records(self, split: Split) -> Any:
        """Return the records as `CheckContext` documents them."""

    @abstractmethod
    def compute_losses(self, module: nn.Module, split: Split) -> Floats:
        """Return each record's cross-entropy under `module`."""

    def evaluate_ranks(
        self, name: str, compute_scores: Callable[[Scorer], SplitScores], target: Scorer | None = None
    ) -> CheckOutcome:
        """Evaluate the AUC of membership scores under `target`, by default the audited model."""
        original_scores = compute_scores(self.positive_control) if self.positive_control else None
        controls = [compute_scores(model) for model in self.control_models]
        before = rank_membership_scores(original_scores, controls).to_measurement() if original_scores else None
        after = rank_membership_scores(compute_scores(target or self.unlearned), controls).to_measurement()

        def assess_control() -> ControlValidity:
            if self.weak_control_validity or self.reference_models:
                return self.weak_control_validity or self.reference_validity
            # If the proxy model separates the two sets, a fully trained model may separate them more.
            proxy = rank_membership_scores(controls[0], []).to_measurement()
            max_bias = self.tolerance + 2 * abs(proxy.gap.value)
            return ControlValidity(bias_interval=(-max_bias, max_bias), shifts=(_negate_gaps(proxy),))

        return evaluate_check(name, "AUC", before, after, self.tolerance, assess_control)
