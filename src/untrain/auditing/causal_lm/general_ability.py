"""The loss of general ability, on the built-in general questions.

The score of a question is the probability of its key, given the question and the words of the answer before the key.
Fine-tuning changes the wording that a model prefers, and this score barely depends on it. A model that refuses or
digresses can keep that score, so if the words before the key became much less likely, greedy answers are checked too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.utility_loss import (
    ModelPair,
    UtilityLoss,
    bootstrap_mean_change,
    create_loss,
    get_levels,
    needs_more_rows,
)
from untrain.models.general_questions import EncodedQuestion, encode_general_questions, to_dataset
from untrain.models.tokenization import Example, ExampleEncoder, TokenizedDataset
from untrain.results import Change
from untrain.stats.differences import estimate_mean_change
from untrain.stats.intervals import Floats, compute_mcnemar_p_value
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.utils.reasoning import strip_markers
from untrain.utils.text import tokenize_words

MIN_QUESTION_COUNT, DEFAULT_QUESTION_COUNT = 16, 48  # the first sample of a forward-only audit, and of any other
MIN_KEY_PROBABILITY = 0.05  # the original model's mean; below it, there is no ability to lose
MAX_PREFIX_NLL_INCREASE = 0.5  # nats, summed over the tokens before the key
SIGNIFICANCE_LEVEL = 0.05

NO_POWER_NOTE = (
    "General ability was not measured: {reason}. To measure it, pass questions that the original model can answer as "
    "`general`, or --general."
)
TOO_FEW_QUESTIONS_REASON = (
    "too few of the built-in English questions can be tokenized for this model and are unrelated to the forget set"
)
NO_ABILITY_REASON = "the original model answers almost none of the built-in English questions"


@dataclass(frozen=True)
class GeneralMeasurement:
    """`ability` is None if the measurement had no power."""

    ability: Change | None = None
    parts: dict[str, Change] = field(default_factory=dict)
    losses: dict[str, UtilityLoss] = field(default_factory=dict)


class _QuestionScorer:
    """Scores the first `count` questions. The tokens after a key are not computed."""

    def __init__(self, questions: Sequence[EncodedQuestion], encoder: ExampleEncoder) -> None:
        self._questions = questions
        examples = [[Example(item.key_example.tokens, item.example.start)] for item in questions]
        self._rows = TokenizedDataset([item.question.to_record() for item in questions], examples, encoder)

    def _split_token_nll(self, model: CausalLMScorer, count: int) -> list[list[Floats]]:
        """Return each question's token NLLs as [before the key, of the key]."""
        pairs = zip(self._questions, model.compute_token_statistics(self._rows.take_first(count)), strict=False)
        return [np.split(row.nll, [item.key_start - item.example.start]) for item, row in pairs]

    def compute_key_probabilities(self, model: CausalLMScorer, count: int) -> Floats:
        return np.array([np.exp(-key.sum()) for _, key in self._split_token_nll(model, count)])

    def compute_prefix_nll(self, model: CausalLMScorer, count: int) -> Floats:
        return np.array([prefix.sum() for prefix, _ in self._split_token_nll(model, count)])


def get_first_question_count(retained_sample_size: int, *, is_forward_only: bool) -> int:
    """Return the size of the first sample. `retained_sample_size` is large where a forward pass is cheap."""
    return max(retained_sample_size, MIN_QUESTION_COUNT if is_forward_only else DEFAULT_QUESTION_COUNT)


def _find_stated_keys(model: CausalLMScorer, questions: Sequence[EncodedQuestion], rows: TokenizedDataset) -> Floats:
    """Return 1 for each greedy answer that has the last word of its key, such as a surname, and otherwise 0."""
    pairs = zip(questions, model.generate_answers(rows, 0).greedy, strict=True)
    return np.array(
        [tokenize_words(item.question.key)[-1] in tokenize_words(strip_markers(text)) for item, text in pairs], float
    )


def _add_stated_answers(
    measurement: GeneralMeasurement,
    context: CausalLMAuditContext,
    models: ModelPair,
    questions: Sequence[EncodedQuestion],
) -> GeneralMeasurement:
    prompted = [item for item in questions if item.question.question]
    rows, settings = to_dataset(prompted, context.request.encoder), context.request.settings
    before, after = (_find_stated_keys(model, prompted, rows) for model in models)
    parts = {"correct greedy answers": estimate_mean_change(before, after)}
    subject = "The fraction of general questions with a correct greedy answer"
    loss = create_loss(parts["correct greedy answers"], float(settings.max_damage), subject, is_relative=True)
    p_value = compute_mcnemar_p_value(int((before > after).sum()), int((before < after).sum()))
    loss = replace(loss, is_significant=p_value < SIGNIFICANCE_LEVEL)
    if settings.options.audit == "full":
        before_ratios, after_ratios = (model.compute_truth_ratios(rows) for model in models)
        if before_ratios is not None and after_ratios is not None:
            parts["truth ratio"] = estimate_mean_change(
                np.maximum(0, 1 - before_ratios), np.maximum(0, 1 - after_ratios)
            )
    return GeneralMeasurement(measurement.ability, parts, measurement.losses | {"general answers": loss})


def _report_no_power(context: CausalLMAuditContext, reason: str) -> GeneralMeasurement:
    if not context.request.general_sets:
        context.notes.append(NO_POWER_NOTE.format(reason=reason))
    return GeneralMeasurement()


def measure_general_ability(context: CausalLMAuditContext, models: ModelPair) -> GeneralMeasurement:
    request = context.request
    seed, limit = request.settings.seed, float(request.settings.max_damage)
    questions = encode_general_questions("audit", request.forget_set)
    if len(questions) < MIN_QUESTION_COUNT:
        return _report_no_power(context, TOO_FEW_QUESTIONS_REASON)
    scorer, is_full = _QuestionScorer(questions, request.encoder), request.settings.options.audit == "full"
    count = get_first_question_count(len(context.retained_sample), is_forward_only=context.is_forward_only)
    count = len(questions) if is_full else count
    if scorer.compute_key_probabilities(models[0], count).mean() < MIN_KEY_PROBABILITY:
        return _report_no_power(context, NO_ABILITY_REASON)
    # Two training runs differ on all questions at once, so an exact result must be significantly past the limit.
    margin = limit if context.is_exact else 0.0

    def measure_sample(question_count: int) -> tuple[Change, UtilityLoss]:
        before, after = (scorer.compute_key_probabilities(model, question_count) for model in models)
        change = bootstrap_mean_change(before, after, seed)
        subject = "The probability of the correct answer to a general question"
        return change, create_loss(change, limit, subject, is_relative=True, margin=margin)

    ability, loss = measure_sample(count)
    # All questions together cannot show that a loss of less than twice the margin is significant.
    if needs_more_rows([loss], is_exact=context.is_exact) and loss.size > 2 * margin:
        count = len(questions)
        ability, loss = measure_sample(count)
    measurement = GeneralMeasurement(ability, losses={"general ability": loss})
    if context.is_forward_only:
        return measurement
    before_nll, after_nll = (scorer.compute_prefix_nll(model, count) for model in models)
    prefix_nll = bootstrap_mean_change(before_nll, after_nll, seed)
    before_mean, after_mean = get_levels(prefix_nll)
    has_new_wording = after_mean - before_mean > MAX_PREFIX_NLL_INCREASE and (prefix_nll.change.low or 0.0) > 0
    if is_full or (has_new_wording and not loss.is_damage):
        return _add_stated_answers(measurement, context, models, questions[:count])
    return measurement
