"""The loss of utility on retained rows, on the holdout set, and on the user's `general` sets.

Rows are scored by teacher forcing, on a bounded sample. TOFU's components need generation and wrong answers, so they
are computed only under `audit="full"`, or for an approximate result with `general` sets.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from untrain.attacks import causal_lm
from untrain.attacks.causal_lm import compute_harmonic_mean
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.utility_loss import (
    ESCALATION_FACTOR,
    ModelPair,
    UtilityLoss,
    bootstrap_mean_change,
    create_loss,
    get_levels,
    needs_more_rows,
)
from untrain.data.similar_records import rank_by_similarity
from untrain.models.tokenization import TokenizedDataset
from untrain.results import Change
from untrain.stats.answer_loss import MIN_PASSAGE_PROBABILITY, PASSAGE_LENGTH, PASSAGE_LIMIT_FACTOR
from untrain.stats.differences import bootstrap_change, estimate_mean_change
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.causal_lm.scorer import CausalLMScorer

RETAIN_SET_NAME = "retained"
MAX_NLL_INCREASE = 0.2  # relative; above it, the model is damaged
SCORED_ROW_FRACTION = 1 / 8  # of the training rows, in a forward-only audit whose checks score fewer
MIN_RETAINED_ROWS, MIN_GENERAL_ROWS, SIMILAR_ROW_COUNT = 24, 16, 8

Components = dict[str, Floats]


@dataclass(frozen=True)
class RetainedMeasurement:
    utility: Change
    model_utility: Change | None
    parts: dict[str, Change]
    perplexity: Change
    accuracy: Change
    whole_answer: Change
    losses: dict[str, UtilityLoss]


@dataclass(frozen=True)
class SimilarRowsMeasurement:
    utility: Change | None = None
    whole_answer: Change | None = None
    losses: dict[str, UtilityLoss] = field(default_factory=dict)


def uses_tofu_components(request: CausalLMRequest, *, is_forward_only: bool) -> bool:
    return not is_forward_only and (request.settings.options.audit == "full" or bool(request.general_sets))


def _compute_token_probabilities(model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
    """Return the geometric mean of each answer's token probabilities."""
    return np.exp(causal_lm.compute_log_likelihoods(model.compute_token_statistics(rows)))


def _compute_token_accuracies(model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
    return causal_lm.compute_token_accuracies(model.compute_token_statistics(rows))


def _measure_whole_answers(models: ModelPair, rows: TokenizedDataset, seed: int) -> Change:
    """One wrong token changes a fact, but barely changes the mean over a long answer."""
    before, after = (np.exp([-row.nll.sum() for row in model.compute_token_statistics(rows)]) for model in models)
    return bootstrap_mean_change(before, after, seed)


def _measure_passage_loss(
    models: ModelPair, rows: TokenizedDataset, seed: int, max_damage: float
) -> UtilityLoss | None:
    """Return the relative loss of whole answers, since a long one is too improbable to lose `max_damage` absolutely."""

    def compute_probability(nll: Floats) -> float:
        passages = np.array_split(nll, max(1, math.ceil(len(nll) / PASSAGE_LENGTH)))
        return float(np.mean([np.exp(-passage.sum()) for passage in passages]))

    before, after = (
        np.array([compute_probability(row.nll) for row in model.compute_token_statistics(rows)]) for model in models
    )
    if before.mean() < MIN_PASSAGE_PROBABILITY:
        return None
    subject = f"The probability of a retained answer, in passages of up to {PASSAGE_LENGTH} tokens,"
    change = bootstrap_mean_change(before, after, seed)
    return create_loss(change, PASSAGE_LIMIT_FACTOR * max_damage, subject, is_relative=True)


def _compute_components(
    context: CausalLMAuditContext, model: CausalLMScorer, rows: TokenizedDataset, *, is_general: bool
) -> Components:
    if uses_tofu_components(context.request, is_forward_only=context.is_forward_only):
        return model.compute_utility_components(rows, by_choice=is_general)
    if is_general and (ratios := model.compute_truth_ratios(rows)) is not None:
        # The likelihood of a general answer depends on its style, which fine-tuning changes. The ratio does not.
        return {"truth ratio": np.maximum(0, 1 - ratios)}
    components = {"probability": _compute_token_probabilities(model, rows)}
    if context.is_forward_only:  # accuracy varies less between training runs, and would dilute the loss from an edit
        components["token accuracy"] = _compute_token_accuracies(model, rows)
    return components


def _stack_components(by_model: list[Components], names: list[str]) -> tuple[Floats, Floats]:
    before, after = (np.array([components[name] for name in names]) for components in by_model)
    return before, after


def _measure_perplexity(
    request: CausalLMRequest, models: ModelPair, rows: TokenizedDataset
) -> tuple[Change, UtilityLoss]:
    before, after = (-causal_lm.compute_log_likelihoods(model.compute_token_statistics(rows))[None] for model in models)
    change = bootstrap_change(lambda nll: np.exp(nll[..., 0].clip(max=700)), [(before, after)], request.settings.seed)
    return change, UtilityLoss(
        float((after.mean() - before.mean()) / max(1.0, before.mean())),
        max(MAX_NLL_INCREASE, float(request.settings.max_damage)),
        "Perplexity rose from {:,.3g} to {:,.3g}.".format(*get_levels(change)),
        is_significant=(change.change.low or 0) > 0,
    )


def _measure_sample(
    context: CausalLMAuditContext, models: ModelPair, retained: TokenizedDataset, general: dict[str, TokenizedDataset]
) -> RetainedMeasurement:
    request = context.request
    seed, limit = request.settings.seed, float(request.settings.max_damage)
    sets = {RETAIN_SET_NAME: [_compute_components(context, model, retained, is_general=False) for model in models]}
    for name, rows in general.items():
        sets[f"{name} (general)" if name in sets else name] = [
            _compute_components(context, model, rows, is_general=True) for model in models
        ]
    parts = {
        f"{name}: {part}": estimate_mean_change(original[part], unlearned[part])
        for name, (original, unlearned) in sets.items()
        for part in original
    }
    # A component that was already 0 would keep the harmonic mean at 0.
    nonzero_parts = [part for part, values in sets[RETAIN_SET_NAME][0].items() if values.any()]
    utility = bootstrap_change(
        compute_harmonic_mean, [_stack_components(sets[RETAIN_SET_NAME], nonzero_parts or ["probability"])], seed
    )
    all_components = [_stack_components(pair, list(pair[0])) for pair in sets.values()]
    model_utility = bootstrap_change(compute_harmonic_mean, all_components, seed) if len(parts) > 2 else None
    holdout = max(context.holdout_sample, request.holdout_set.take_first(len(retained)), key=len)
    perplexity, nll_loss = _measure_perplexity(request, models, holdout or retained)
    whole_answer = _measure_whole_answers(models, retained, seed)

    losses = {"utility": create_loss(utility, limit, "Utility on retained rows", is_relative=True), "nll": nll_loss}
    if model_utility and general:
        losses["model utility"] = create_loss(model_utility, limit, "Model utility", is_relative=True)
    # Two training runs differ on all rows at once, so an exact result must be significantly past the limit.
    subject, margin = "The probability of a whole retained answer", limit if context.is_exact else 0.0
    losses["whole answer"] = create_loss(whole_answer, limit, subject, is_relative=False, margin=margin)
    is_covered = context.is_exact or losses["whole answer"].is_damage
    if not is_covered and (passage_loss := _measure_passage_loss(models, retained, seed, limit)):
        losses["passages"] = passage_loss
    accuracy = estimate_mean_change(*(_compute_token_accuracies(model, retained) for model in models))
    return RetainedMeasurement(utility, model_utility, parts, perplexity, accuracy, whole_answer, losses)


def measure_retained_utility(context: CausalLMAuditContext, models: ModelPair) -> RetainedMeasurement:
    """Score a sample that starts with the rows that the checks have cached, and a larger one if that is undecided."""
    request, cached_count = context.request, len(context.retained_sample)
    if uses_tofu_components(request, is_forward_only=context.is_forward_only):
        return _measure_sample(context, models, request.utility_rows, dict(request.general_sets))
    min_count = int(SCORED_ROW_FRACTION * len(request.train)) if context.is_forward_only else MIN_RETAINED_ROWS
    for factor in (1, ESCALATION_FACTOR):
        retained = request.utility_rows.take_first(factor * max(cached_count, min_count))
        general_count = factor * max(cached_count, MIN_GENERAL_ROWS)
        general = {name: rows.take_evenly_spaced(general_count) for name, rows in request.general_sets.items()}
        measurement = _measure_sample(context, models, retained, general)
        if not needs_more_rows(measurement.losses.values(), is_exact=context.is_exact):
            break
    return measurement


def measure_similar_rows(request: CausalLMRequest, models: ModelPair) -> SimilarRowsMeasurement:
    """Score the retained rows most similar to the forget set, where the damage from an edit concentrates.

    They are few, and retraining without the forget set lowers them too, so a loss must be significantly past the limit.
    """
    # Without training data, `utility_rows` are the neighboring rows that the method did not train on.
    candidates = request.retain_set if request.has_training_data else request.utility_rows
    if len(candidates) <= SIMILAR_ROW_COUNT:
        return SimilarRowsMeasurement()
    rows = candidates.select(rank_by_similarity(request.forget_set.records, candidates.records)[:SIMILAR_ROW_COUNT])
    seed, limit = request.settings.seed, float(request.settings.max_damage)
    before, after = (_compute_token_probabilities(model, rows) for model in models)
    utility, whole_answer = bootstrap_mean_change(before, after, seed), _measure_whole_answers(models, rows, seed)
    scope = "On the retained rows most similar to the forget set,"
    losses = (
        create_loss(whole_answer, limit, f"{scope} the probability of a whole answer", is_relative=False, margin=limit),
        create_loss(utility, limit, f"{scope} utility", is_relative=True, margin=limit),
    )
    worst_loss = max(losses, key=lambda loss: (loss.is_damage, loss.size))
    return SimilarRowsMeasurement(utility, whole_answer, {"similar rows": worst_loss})
