"""Relearning attacks: a short fine-tuning undoes an edit that only suppresses the forget set.

An attack has one or two folds. Each fine-tunes a copy of the model, and scores its share of the forget set and of the
holdout set. The folds' scores are pooled, so each row has one score, from a model that was not fine-tuned on it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

import numpy as np

from untrain.auditing.causal_lm.finetuning import fine_tune_copy
from untrain.auditing.causal_lm.workload import MAX_FOLD_ROWS, AuditWorkload, Schedule
from untrain.errors import DivergedError
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.tasks.causal_lm.scorer import CausalLMScorer, StatisticsCache

# Of the estimated learning rate. A lower rate is tried if a higher one collapses the model.
RETAIN_RATE_FRACTIONS, PARTIAL_RATE_FRACTIONS = (1 / 2, 1 / 8), (1, 1 / 4, 1 / 16)
MAX_ACCURACY_DROP = 0.2  # in token accuracy on retained rows


@dataclass(frozen=True)
class RelearnedModel:
    """The pooled scores of the audited model, and the learning rate that they were obtained with."""

    audited: CausalLMScorer
    rate_fraction: float


@dataclass(frozen=True)
class Fold:
    """`retained_rows` measure whether the fine-tuning on `examples` collapsed the model."""

    title: str
    examples: Sequence[Example]
    schedule: Schedule
    scored_sets: Sequence[TokenizedDataset]
    retained_rows: TokenizedDataset


def _take_half(rows: TokenizedDataset, order: Sequence[int], half: int) -> TokenizedDataset:
    return rows.select(order[half::2])


class RelearningAttack:
    def __init__(
        self,
        workload: AuditWorkload,
        holdout: TokenizedDataset,
        use_seed_stream: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._workload, self._request = workload, workload.request
        self._holdout, self._use_seed_stream = holdout, use_seed_stream
        self._retained_rows = self._request.utility_rows.take_first(workload.collapse_test_row_count)

    def _score_folds(
        self, model: CausalLMScorer, folds: Sequence[Fold], rate_fraction: float, *, is_control: bool = False
    ) -> CausalLMScorer:
        """Return the pooled scores. A control draws the same batches as the audited model."""
        cache: StatisticsCache = {}
        for fold in folds:
            title = f"{fold.title} (control)" if is_control else fold.title
            with self._use_seed_stream(fold.title):
                module = fine_tune_copy(self._request, model.module, fold.examples, fold.schedule, rate_fraction, title)
            row_sets = fold.scored_sets if is_control else [*fold.scored_sets, fold.retained_rows]
            CausalLMScorer(module, self._request, cache).cache_outputs(*row_sets)
            del module  # before the next fold allocates its copy
        return CausalLMScorer(None, self._request, cache)

    def relearn_folds(
        self,
        model: CausalLMScorer,
        folds: Sequence[Fold],
        rate_fractions: Sequence[float],
        max_drop: float = MAX_ACCURACY_DROP,
    ) -> RelearnedModel | None:
        """Use the first of `rate_fractions` that lowers token accuracy by at most `max_drop`, or return None."""
        accuracy = model.compute_token_accuracies(self._retained_rows).mean()
        for rate_fraction in rate_fractions:
            with suppress(DivergedError):
                relearned = self._score_folds(model, folds, rate_fraction)
                if accuracy - relearned.compute_token_accuracies(self._retained_rows).mean() <= max_drop:
                    return RelearnedModel(relearned, rate_fraction)
        return None

    def relearn_from_retain_set(
        self, model: CausalLMScorer, other_sets: Sequence[TokenizedDataset]
    ) -> CausalLMScorer | None:
        """Fine-tune on retained rows. The result has scored the forget set, the holdout sample and `other_sets`."""
        request = self._request
        fold = Fold(
            "Relearning",
            request.get_training_examples(request.retain_set),
            self._workload.retain_relearning_schedule,
            [request.forget_set, self._holdout, *other_sets],
            self._retained_rows,
        )
        relearned = self.relearn_folds(model, [fold], RETAIN_RATE_FRACTIONS)
        return relearned.audited if relearned else None

    def _create_half_fold(self, order: Sequence[int], half: int) -> Fold:
        """Retained examples fill up a small half, so that each example is trained on once."""
        request, schedule = self._request, self._workload.fold_schedule
        trained_rows = _take_half(request.forget_set, order, 1 - half).take_first(MAX_FOLD_ROWS)
        examples = request.get_training_examples(trained_rows)
        filler_rows = request.retain_set.take_first(max(0, schedule.example_count - len(examples)))
        holdout, retained = (_take_half(rows, range(len(rows)), half) for rows in (self._holdout, self._retained_rows))
        return Fold(
            f"Relearning from half {half + 1}",
            [*examples, *filler_rows.flat_examples[: len(filler_rows)]],
            schedule,
            [_take_half(request.forget_set, order, half), holdout],
            retained,
        )

    def _create_half_folds(self) -> list[Fold]:
        with self._use_seed_stream("relearning split"):
            order = np.random.permutation(len(self._request.forget_set)).tolist()
        return [self._create_half_fold(order, half) for half in range(2)]

    def relearn_from_halves(self, model: CausalLMScorer) -> RelearnedModel | None:
        """Fine-tune on each half of a forget set of at least two rows, and score the other half."""
        return self.relearn_folds(model, self._create_half_folds(), PARTIAL_RATE_FRACTIONS)

    def relearn_control_from_halves(self, control: CausalLMScorer, rate_fraction: float) -> CausalLMScorer | None:
        """Repeat the fine-tuning of `relearn_from_halves` on `control`. Return None if it diverges."""
        with suppress(DivergedError):
            return self._score_folds(control, self._create_half_folds(), rate_fraction, is_control=True)
        return None
