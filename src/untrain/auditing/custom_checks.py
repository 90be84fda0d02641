"""The extension API for a user's own checks, given as `Options(checks=[...])` (docs/attacks.md)."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from untrain.attacks.membership import SplitScores
from untrain.auditing.base import AuditCheck, AuditContext
from untrain.auditing.decision import (
    EXACT_REMEDY,
    HOLDOUT_REMEDY,
    NO_HOLDOUT_REASON,
    SIGNIFICANCE_LEVEL,
    CheckOutcome,
    CheckOutcomes,
    create_skipped_outcome,
    create_veto,
)
from untrain.auditing.seeds import derive_named_seed
from untrain.errors import InputError, warn_user
from untrain.parallel.distributed import get_distributed_context
from untrain.results.audit import CheckStatus
from untrain.stats.intervals import Floats
from untrain.utils.seeding import use_seed


class CheckContext:
    """The inputs of a custom `AuditCheck`, and the methods that create its result. Every model is a private copy.

    Attributes:
        model: The audited model, in eval mode.
        original_model: The model that was trained on the forget set, or None if it was not given.
        forget_set: The records to forget. For a classifier, a `Subset` of the training data. For a language model,
            a list of dicts with the texts `question` and `answer`, and the token lists `input_ids` and `labels`
            of the row's longest answer in the fine-tuning's prompt format. `labels` is -100 on the prompt.
            For an encoder-decoder model, `input_ids` is the prompt alone and `labels` the answer alone.
        holdout_set: Records that no model was trained on, in the same form. It is empty without `holdout`.
        seed: A seed that depends only on the audit's `seed` and the check's name.
    """

    def __init__(self, context: AuditContext[Any], name: str) -> None:
        """The audit creates this object.

        Args:
            context: The audit's internal state.
            name: The name under which the check is reported.
        """
        self._context, self._name = context, name
        self._outcomes = CheckOutcomes()
        self.forget_set: Any = context.read_records("forget")
        self.holdout_set: Any = context.read_records("holdout")
        self.seed = derive_named_seed(context.seed, name)

    @cached_property
    def model(self) -> nn.Module:
        return self._context.copy_module(self._context.unlearned)

    @cached_property
    def original_model(self) -> nn.Module | None:
        return self._context.copy_module(self._context.original) if self._context.original else None

    def _record(self, outcomes: CheckOutcomes) -> CheckOutcomes:
        """Keep `outcomes`, so that a finding counts even if `run` does not return it."""
        self._outcomes += outcomes
        return outcomes

    def compute_losses(self, model: nn.Module, records: Any) -> Floats:
        """Compute each record's cross-entropy, for either kind of model.

        Args:
            model: A model with the architecture of the audited one.
            records: `forget_set` or `holdout_set`.

        Returns:
            One loss for each record. For a language model, it is the mean over the answer's tokens.

        Raises:
            InputError: `records` is neither of the two sets.
        """
        if records is not self.forget_set and records is not self.holdout_set:
            raise InputError("`records` must be the context's `forget_set` or `holdout_set` itself.")
        return self._context.compute_losses(model, "forget" if records is self.forget_set else "holdout")

    def evaluate_scores(self, compute_scores: Callable[[nn.Module, Any], ArrayLike | Tensor]) -> CheckOutcomes:
        """Turn per-record membership scores into a calibrated test.

        The statistic is the AUC of the forget set against the holdout set. It is compared with the AUC under the
        reference models, or else under a proxy model, in both directions and at a significance level of 0.25%.

        Args:
            compute_scores: A function of `(model, records)` that returns one finite number for each record, higher
                for a member. It is called for each set and each model, with a new copy of the model and with the
                global random generators set to `seed`.

        Returns:
            The check's result. A significant gap is a `leak`. It only blocks a pass if the control's bias may explain
            it, or if it is small but not bounded below the tolerance. Any other result is only reported. Without a
            holdout set it is `not-run`, which blocks a pass.

        Raises:
            InputError: The scores have the wrong shape, are not finite, or are the same for every model.
        """
        if len(self.holdout_set) == 0:
            skipped = create_skipped_outcome(self._name, "AUC", NO_HOLDOUT_REASON, HOLDOUT_REMEDY)
            return self._record(CheckOutcomes([skipped]))
        scores_by_digest: dict[str, SplitScores] = {}

        def score_records(model: Any, records: Any) -> Floats:
            with use_seed(self.seed):
                values = compute_scores(self._context.copy_module(model), records)
            scores = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)
            if scores.shape != (len(records),) or not np.isfinite(scores).all():
                raise InputError(
                    f"`compute_scores` must return one finite number for each of the {len(records):,} records. It "
                    f"returned the shape {list(scores.shape)}, with {np.sum(~np.isfinite(scores)):,} not finite."
                )
            return scores

        def score_splits(model: Any) -> SplitScores:
            scores = SplitScores(score_records(model, self.forget_set), score_records(model, self.holdout_set))
            scores_by_digest[model.weights_digest] = scores
            return scores

        outcome = self._context.evaluate_ranks(self._name, score_splits)
        distinct_scores = {
            np.concatenate([scores.forget, scores.holdout]).tobytes() for scores in scores_by_digest.values()
        }
        if len(distinct_scores) == 1 < len(scores_by_digest):
            raise InputError(
                "`compute_scores` returned the same scores for every model, so it cannot detect a leak. Compute them "
                "with its `model` argument, and not with `context.model`."
            )
        is_unbounded = outcome.check.status is CheckStatus.UNSETTLED
        if not (outcome.is_significant or (is_unbounded and (outcome.check.p_value or 0.0) < SIGNIFICANCE_LEVEL)):
            return self._record(CheckOutcomes(informational=[outcome]))
        if training := self._context.exact_training:
            outcome = replace(outcome, remedy=training.leak_remedy)
        return self._record(CheckOutcomes([outcome]))

    def report_finding(
        self, status: Literal["leak", "unsettled", "clear"], finding: str, remedy: str | None = None
    ) -> CheckOutcomes:
        """Report a result that needs no statistics, such as a record that is stored in a tensor.

        Args:
            status: "leak" makes the verdict `leaks`, "unsettled" blocks a pass, and "clear" is only reported.
            finding: A sentence for the report. It is saved, so it must not quote a record.
            remedy: An entry for `next_steps`. By default it recommends retraining.

        Returns:
            The check's result.

        Raises:
            InputError: `status` is none of these.
        """
        if status not in ("leak", "unsettled", "clear"):
            raise InputError(f'status={status!r} is not supported. Pass "leak", "unsettled" or "clear".')
        training = self._context.exact_training
        remedy = remedy or (training.leak_remedy if training else EXACT_REMEDY)
        outcome = create_veto(self._name, str(finding), str(remedy), CheckStatus(status))
        return self._record(CheckOutcomes(informational=[outcome]) if status == "clear" else CheckOutcomes([outcome]))


@dataclass(frozen=True)
class CustomCheck:
    """Runs a user's check so that it can rule out any pass, and cannot contribute to one."""

    check: AuditCheck[CheckContext]

    @property
    def name(self) -> str:
        return f"custom {self.check.name}"

    def run(self, context: AuditContext[Any]) -> CheckOutcomes:
        check_context, failures = CheckContext(context, self.name), []
        try:
            returned = self.check.run(check_context)
            recorded = check_context._outcomes
            created = [*recorded.decisive, *recorded.informational]
            if not created or not isinstance(returned, CheckOutcomes) or not _has_only(returned, created):
                raise TypeError(f"`run` returned {returned!r}, not the result of `evaluate_scores` or `report_finding`")
        except (Exception, SystemExit) as error:
            warn_user(f"The check {self.check.name!r} failed, so the audit cannot pass.\n{traceback.format_exc()}")
            finding = f"The check raised {type(error).__name__}."  # its message may quote a record
            remedy = f"Fix the check {self.check.name!r} by the traceback in the warning, and run the audit again."
            failures.append(create_veto(self.name, finding, remedy, CheckStatus.NOT_RUN))
        # A veto counts on whichever rank it arose.
        vetoes_by_rank = get_distributed_context().all_gather_object([*check_context._outcomes.decisive, *failures])
        vetoes = [replace(outcome, blocks_exact=True) for outcome in max(vetoes_by_rank, key=len)]
        return CheckOutcomes(vetoes, check_context._outcomes.informational)


def _has_only(outcomes: CheckOutcomes, created: list[CheckOutcome]) -> bool:
    """Return whether `outcomes` holds nothing but entries of `created`, since anything else would be ignored."""
    entries = [*outcomes.decisive, *outcomes.informational]
    return outcomes == CheckOutcomes(outcomes.decisive, outcomes.informational) and all(
        entry in created for entry in entries
    )


def validate_checks(checks: object) -> None:
    """Raise InputError unless `checks` is a sequence of `AuditCheck` objects with distinct names."""
    if not isinstance(checks, Sequence):
        raise InputError(f"checks={checks!r} is not a list. Pass Options(checks=[MyCheck()]).")
    names = [getattr(check, "name", None) for check in checks]
    for check, name in zip(checks, names, strict=True):
        if isinstance(check, type) or not (name and isinstance(name, str) and callable(getattr(check, "run", None))):
            raise InputError(f"`checks` has {check!r}. Pass an instance with a string `name` and a method `run`.")
        if names.count(name) > 1:
            raise InputError(f"`checks` has the name {name!r} twice, so the results would be ambiguous. Rename one.")
