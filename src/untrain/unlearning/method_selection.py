"""Check that a method has what it needs, decide what `auto` runs, and run it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from untrain.auditing.unexplained_learning.detection import find_unexplained_learning
from untrain.errors import DivergedError, InputError, warn_user
from untrain.ledger.reader import Ledger
from untrain.methods import Method
from untrain.methods.approximate import Approximate, Auto
from untrain.methods.base import Job, Outcome, run_method
from untrain.methods.baselines import SISA, Retrain
from untrain.models.weights import compute_cast_fingerprints
from untrain.provenance.store import resolve_fingerprint
from untrain.tasks.base import MethodRequest, MethodTask, Request
from untrain.training.sisa import Ensemble
from untrain.utils.io import StrPath
from untrain.utils.seeding import derive_seed, use_seed

METHOD_STREAM = 1
RESET_FINDING = (
    "The original model has learned from other data than `train`. `approximate` trains a classifier on `train` alone, "
    "so it may have dropped that."
)
NO_TRAINING_DATA_REASON = "There is no training data to retrain on."
UNKNOWN_FORGET_SET_NOTE = (
    "The model generates none of the forget set's facts, beyond guesses, so no training was done and the weights are "
    "unchanged."
)
EARLIER_KNOWLEDGE_REASON = (
    "An earlier request removed knowledge by `forget_set`, and retraining could bring that knowledge back, unless the "
    "built-in training starts from that request's result."
)
REQUIREMENT_DESCRIPTIONS = {
    "fit": "`fit`, your own training as fit(dataset, seed) -> model",
    "ledger": "`ledger`, the directory that untrain.record wrote during training",
    "shards": "an ensemble from untrain.train_shards",
}


def validate_requirements(method: Method, *, model: object, fit: object, ledger: object) -> None:
    is_missing = {"fit": fit is None, "ledger": ledger is None, "shards": not isinstance(model, Ensemble)}
    for requirement in method.needs:
        if requirement not in (*is_missing, "tokenizer"):
            raise InputError(
                f"The method {method.name} needs {requirement!r}, which untrain cannot provide. List only "
                '"fit", "ledger", "shards" or "tokenizer" in `needs`.'
            )
        if is_missing.get(requirement):
            description = REQUIREMENT_DESCRIPTIONS[requirement]
            raise InputError(f"The method {method.name} needs {description}. Give it, or use the method auto.")


def validate_inexact_method(method: Method) -> None:
    """Raise InputError if `method` cannot serve a request by `forget_set`."""
    if method.exact:
        raise InputError(
            f"The method {method.name} trains the model again, which needs its training data, and `forget_set` or "
            "--forget-set is for a request without it. Use the method auto, or give `train` and `ids`."
        )


def _is_forget_set_unknown(request: Any) -> bool:
    if request.split.has_training_data:
        return False
    from untrain.auditing.causal_lm.prior_knowledge import is_forget_set_unknown  # imports transformers

    return is_forget_set_unknown(request)


def _find_lineage_obstacle(request: Request) -> str | None:
    """Return why a model that is trained again could know what an earlier request by `forget_set` removed."""
    if (digests := request.split.history.list_models_without_knowledge()) is None:
        return None
    # `fit` starts from its own weights, whatever `base` is.
    base = None if getattr(request, "fit", None) else getattr(request, "base", None)
    base_digest = None if base is None else resolve_fingerprint(compute_cast_fingerprints(base)[0])
    return None if base_digest in digests else EARLIER_KNOWLEDGE_REASON


@dataclass(frozen=True)
class MethodExecution:
    """The method that ran, with its job and its output.

    Attributes:
        unexplained_learning: The evidence that the method dropped what other data had taught.
        inexact_reason: Why `auto` chose an approximate method.
        discarded_passes: The cost of a built-in retraining that `auto` rejected.
        total_budget: After that, the request's budget, of which `job` has only the remainder.
    """

    method: Method
    job: Any
    outcome: Outcome[Any]
    unexplained_learning: tuple[str, ...] = ()
    inexact_reason: str | None = None
    discarded_passes: float = 0.0
    total_budget: float | None = None


@dataclass(frozen=True)
class MethodRunner:
    """Runs a method on one request. Under `auto`, a method gives the same weights as when it is requested by name."""

    task: MethodTask[Any, Any]
    request: MethodRequest
    budget: float | None
    ledger: StrPath | Ledger | None
    announce: Callable[[Method, Any], None]  # called with each method and its job, before it runs

    def run(self, requested: Method) -> MethodExecution:
        if isinstance(requested, Auto):
            return self._run_auto()
        if requested.exact and (obstacle := _find_lineage_obstacle(self.request)):
            raise InputError(
                f"{obstacle} Use the method approximate; or, if that result never saw `train`, pass it as `base` and "
                "omit `fit`."
            )
        job = self._create_job(requested)
        if not isinstance(requested, Retrain) or job.fit is not None:
            return self._run_method(requested, job)
        findings = self._find_unexplained_learning(job, None)
        execution = self._run_method(requested, job)
        findings += self._find_unexplained_learning(job, execution.outcome.model)
        return replace(execution, unexplained_learning=tuple(findings))

    def _use_seed(self) -> Any:
        return use_seed(derive_seed(self.request.split.settings.seed, METHOD_STREAM))

    def _create_job(self, method: Method) -> Any:
        if not method.exact and not self.request.has_trainable_weights:
            raise InputError(
                "Every weight of the model is frozen, and frozen weights are never modified, so nothing could be "
                "unlearned. Call requires_grad_() on the modules that were trained."
            )
        with self._use_seed():
            return self.task.create_job(self.request, method, self.budget, self.ledger)

    def _run_method(self, method: Method, job: Any) -> MethodExecution:
        self.request.warn_about_limitations(is_exact=method.exact)
        with self._use_seed():
            if _is_forget_set_unknown(self.request):
                warn_user(UNKNOWN_FORGET_SET_NOTE)
                return MethodExecution(method, job, Outcome(self.request.model, notes=(UNKNOWN_FORGET_SET_NOTE,)))
        with self._use_seed():
            self.announce(method, job)
        with self._use_seed():
            return MethodExecution(method, job, run_method(method, job))

    def _find_unexplained_learning(self, job: Any, retrained: Any | None) -> list[str]:
        with self._use_seed():
            return find_unexplained_learning(self.request, retrained, getattr(job, "ledger", None))

    def _run_auto(self) -> MethodExecution:
        """Prefer SISA for an ensemble, then `fit`, then the built-in retraining, and last approximate unlearning."""
        if self.request.is_sharded:
            return self.run(SISA())
        has_training_data = self.request.split.has_training_data
        if obstacle := _find_lineage_obstacle(self.request) if has_training_data else NO_TRAINING_DATA_REASON:
            return replace(self.run(Approximate()), inexact_reason=obstacle)
        job = self._create_job(Retrain())
        if job.fit is not None and self.budget is None:
            return self._run_method(Retrain(), job)
        if job.fit is not None:
            self.announce(Retrain(), job)
        with self._use_seed():
            if job.fit is not None and (outcome := self.task.run_fit_within_budget(self.request, job)):
                self.request.warn_about_limitations(is_exact=True)
                return MethodExecution(Retrain(), job, outcome)
            job = replace(job, fit=None)
            reason = self.task.find_retraining_obstacle(job)
        findings = self._find_unexplained_learning(job, None)
        if not (reason or findings):
            try:
                execution = self._run_method(Retrain(), job)
            except DivergedError as error:
                return self._fall_back(job, f"The built-in retraining failed. {error}", [])
            assert execution.outcome.retraining is not None
            reason = execution.outcome.retraining.shortfall
            findings = [] if reason else self._find_unexplained_learning(job, execution.outcome.model)
            if not (reason or findings):
                return execution
            del execution  # frees the model's memory
        return self._fall_back(job, reason, findings)

    def _fall_back(self, job: Any, reason: str | None, findings: list[str]) -> MethodExecution:
        """Run `approximate` on what `job` has left of the budget. `findings` are of unexplained learning."""
        discarded_passes = self.task.count_passes(job)
        remaining_budget = None if self.budget is None else max(0.0, self.budget - discarded_passes)
        inexact_reason = " ".join(filter(None, [reason, *findings]))
        try:
            execution = replace(self, budget=remaining_budget).run(Approximate())
        except InputError as error:
            raise InputError(f"{inexact_reason} So `auto` tried `approximate`, which cannot run. {error}") from error
        # A language model's edits are confined to the forget set, but a classifier is reset and trained again.
        drops_learning = findings and isinstance(job, Job)
        return replace(
            execution,
            unexplained_learning=(RESET_FINDING,) if drops_learning else (),
            inexact_reason=inexact_reason,
            discarded_passes=discarded_passes,
            total_budget=self.budget,
        )
