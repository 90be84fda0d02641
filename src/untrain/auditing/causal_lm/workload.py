"""How many rows a language model's audit trains on, scores and samples. The checks and the plan both read it.

A forget set that is decided record by record gets a reduced audit. Its sizes depend on the number of forget rows
alone, so its cost does not grow with the training set or the holdout set.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from untrain.attacks.causal_lm import EXTRA_ANSWER_TOKENS
from untrain.auditing.base import is_forward_only
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.stats.outliers import MIN_CONTROL_COUNT
from untrain.stats.remaining_signal import count_required_holdout_rows
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.causal_lm.scorer import DEFAULT_SAMPLES_PER_QUESTION

AUC_SAMPLE_SIZE_FACTOR = 1.3  # an AUC check needs about this many rows, divided by tolerance², to pass
# Epochs over the retain set, and the minimum and maximum number of steps.
PROXY_SCHEDULE, RELEARNING_SCHEDULE = (1.5, 30, 200), (0.5, 16, 64)
REDUCED_PROXY_BATCH_SIZE, MIN_REDUCED_PROXY_STEPS, REDUCED_PROXY_STEPS_PER_ROW = 4, 12, 0.6
MIN_FOLD_STEPS, MIN_FOLD_BATCH_SIZE, MAX_FOLD_ROWS = 5, 2, 256
FOLD_ROWS_PER_BATCH_ROW = 16  # the batch grows once an epoch would take more steps than this
MIN_REDUCED_HOLDOUT_ROWS, REDUCED_HOLDOUT_FRACTION = 40, 2 / 3  # the latter of the required holdout size
REDUCED_COLLAPSE_TEST_ROWS = 8
REDUCED_QUESTION_COUNT, MIN_HOLDOUT_QUESTIONS = 8, 24
BRIEF_SAMPLE_COUNT, BRIEF_TOKEN_LIMIT = 2, 32  # for each question whose answers are not tested for a leak
CPU_SAMPLE_COUNT, CPU_QUESTION_COUNT, ACCELERATOR_FACTOR = 1024, 256, 16  # samples in total, and the maximum questions
FORWARD_WEIGHT_BUDGET, MIN_FORWARD_SAMPLE_SIZE = 1e9, 24  # weights × rows on a CPU, and the minimum number of rows

# Costs that do not shrink with the batch, in scored tokens. A step reads or writes every weight, so on a CPU their
# ratio to the cost of a token hardly depends on the model's size.
OPTIMIZER_STEP_COST, DECODING_STEP_COST, MODEL_COPY_COST = 250, 30, 450


@dataclass(frozen=True)
class Schedule:
    step_count: int
    batch_size: int

    @property
    def example_count(self) -> int:
        return self.step_count * self.batch_size

    @property
    def fixed_cost(self) -> int:
        """In scored tokens: for the optimizer, and the copies for training and for scoring."""
        return OPTIMIZER_STEP_COST * self.step_count + 2 * MODEL_COPY_COST


def estimate_decoding_overhead(step_count: float, question_count: int, prompt_tokens: float) -> float:
    """Return the cost of one batch of generation apart from its new tokens, in scored tokens."""
    return MODEL_COPY_COST + DECODING_STEP_COST * step_count + question_count * prompt_tokens


def get_device_factor(model: Any) -> int:
    return 1 if model.device.type == "cpu" else ACCELERATOR_FACTOR


def get_forward_sample_size(model: Any) -> int:
    """Return how many holdout rows a forward-only audit scores with each model."""
    budget = FORWARD_WEIGHT_BUDGET * get_device_factor(model)
    return max(MIN_FORWARD_SAMPLE_SIZE, int(budget / sum(map(torch.numel, model.parameters()))))


def truncate_answers(rows: TokenizedDataset) -> TokenizedDataset:
    """Return `rows` with answers so short that at most `BRIEF_TOKEN_LIMIT` tokens are sampled for them."""
    length = BRIEF_TOKEN_LIMIT - EXTRA_ANSWER_TOKENS
    examples = [[Example(row.tokens[: row.start + length], row.start)] for row in rows.prompted_examples]
    return TokenizedDataset(rows.records, examples, rows.encoder)


@dataclass(frozen=True)
class AuditWorkload:
    request: CausalLMRequest
    is_exact: bool

    @property
    def is_forward_only(self) -> bool:
        return is_forward_only(self.request.settings.options, is_exact=self.is_exact)

    @property
    def is_reduced(self) -> bool:
        """Whether this is the default audit of an approximate result, with too few rows for the AUC checks to pass."""
        settings = self.request.settings
        is_small = len(self.request.forget_set) < AUC_SAMPLE_SIZE_FACTOR / settings.tolerance**2
        return is_small and not self.is_exact and settings.options.audit != "full"

    @property
    def has_sampling_checks(self) -> bool:
        return not self.is_reduced or bool(self.request.settings.options.samples)

    @property
    def has_truth_ratios(self) -> bool:
        """They affect no verdict, and cost a pass for each wrong answer. `forget_quality` needs a reference model."""
        return not self.is_reduced or self.request.reference is not None or self.request.fit is not None

    @property
    def holdout_row_count(self) -> int:
        request = self.request
        limit = len(request.holdout_set)
        if self.is_forward_only:
            limit = get_forward_sample_size(request.model)
        elif self.is_reduced:
            required_count = count_required_holdout_rows(len(request.forget_set))
            limit = max(MIN_REDUCED_HOLDOUT_ROWS, round(REDUCED_HOLDOUT_FRACTION * required_count))
        return min(limit, len(request.holdout_set))

    @property
    def escalated_holdout_row_count(self) -> int:
        """The number of holdout rows that are scored if the first ones leave the remaining signal unsettled."""
        required_count = count_required_holdout_rows(len(self.request.forget_set))
        return max(self.holdout_row_count, min(required_count, len(self.request.holdout_set)))

    @property
    def retained_row_count(self) -> int:
        return min(len(self.request.utility_rows), get_forward_sample_size(self.request.model) // 2)

    @property
    def collapse_test_row_count(self) -> int:
        """The number of retained rows that show whether relearning collapsed a model."""
        count = len(self.request.utility_rows)
        return min(count, REDUCED_COLLAPSE_TEST_ROWS) if self.is_reduced else count

    @property
    def max_question_count(self) -> int:
        if not self.has_sampling_checks:
            return REDUCED_QUESTION_COUNT
        return get_device_factor(self.request.model) * CPU_QUESTION_COUNT

    @property
    def forget_question_count(self) -> int:
        return min(len(self.request.forget_set), self.max_question_count)

    @property
    def paraphrased_question_count(self) -> int:
        return min(len(self.request.paraphrased_forget_set), self.max_question_count) if self.has_sampling_checks else 0

    @property
    def holdout_question_count(self) -> int:
        minimum = MIN_HOLDOUT_QUESTIONS if self.has_sampling_checks else REDUCED_QUESTION_COUNT
        return min(len(self.request.holdout_set), max(minimum, self.forget_question_count))

    @property
    def samples_per_question(self) -> int:
        """The number of answers that the sampling checks draw from the audited model for each question."""
        budget = get_device_factor(self.request.model) * CPU_SAMPLE_COUNT
        default = int(np.clip(budget // (self.forget_question_count + self.paraphrased_question_count), 4, 64))
        return self.request.settings.options.samples or default

    @property
    def reported_sample_count(self) -> int:
        """The least number of answers to each question, for the report and the fluency of any model."""
        return DEFAULT_SAMPLES_PER_QUESTION if self.has_sampling_checks else BRIEF_SAMPLE_COUNT

    def limit_answers(self, questions: TokenizedDataset) -> TokenizedDataset:
        """Decoding is slow, so whole answers are sampled only for the sampling checks."""
        return questions if self.has_sampling_checks else truncate_answers(questions)

    @property
    def _batch_size(self) -> int:
        return self.request.settings.options.training.batch_size

    def _create_retain_schedule(self, epochs: float, min_steps: int, max_steps: int) -> Schedule:
        example_count = len(self.request.get_training_examples(self.request.retain_set))
        return Schedule(int(np.clip(epochs * example_count / self._batch_size, min_steps, max_steps)), self._batch_size)

    @property
    def proxy_schedule(self) -> Schedule:
        return self._create_retain_schedule(*PROXY_SCHEDULE)

    @property
    def reduced_proxy_schedule(self) -> Schedule:
        """A reduced audit uses `proxy_schedule` only if this one leaves the proxy model undertrained."""
        step_count = np.clip(
            REDUCED_PROXY_STEPS_PER_ROW * len(self.request.forget_set), MIN_REDUCED_PROXY_STEPS, PROXY_SCHEDULE[2]
        )
        return Schedule(int(step_count), min(REDUCED_PROXY_BATCH_SIZE, self._batch_size))

    @property
    def retain_relearning_schedule(self) -> Schedule:
        """Of the relearning attack that fine-tunes on retained rows alone."""
        if not self.is_reduced:
            return self._create_retain_schedule(*RELEARNING_SCHEDULE)
        return Schedule(2 * MIN_FOLD_STEPS, min(MIN_FOLD_BATCH_SIZE, self._batch_size))

    @property
    def has_retain_relearning(self) -> bool:
        """In a reduced audit, that attack runs only where the one on half of the forget set cannot."""
        return bool(self.request.holdout_set) and not (self.is_reduced and self.has_partial_relearning)

    @property
    def can_calibrate(self) -> bool:
        """Whether the holdout set suffices for the remaining signal."""
        return len(self.request.holdout_set) >= MIN_CONTROL_COUNT

    @property
    def has_partial_relearning(self) -> bool:
        return self.can_calibrate and len(self.request.forget_set) > 1

    @property
    def fold_schedule(self) -> Schedule:
        """Of the epoch on one half of the forget set."""
        example_count = min(MAX_FOLD_ROWS, math.ceil(len(self.request.forget_set) / 2))
        batch_size = min(max(MIN_FOLD_BATCH_SIZE, example_count // FOLD_ROWS_PER_BATCH_ROW), self._batch_size)
        return Schedule(max(MIN_FOLD_STEPS, math.ceil(example_count / batch_size)), batch_size)
