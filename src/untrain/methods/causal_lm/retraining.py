"""Select the recipe of a language model's built-in retraining: the only step that reads the original model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from untrain.errors import InputError, format_values
from untrain.methods.base import Outcome
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.cost import (
    count_retained_tokens,
    estimate_approximate_cost,
    estimate_min_editing_cost,
    estimate_retraining_cost,
)
from untrain.models.adapters import AdapterLayer, get_transformers_model
from untrain.models.causal_lm import get_context_length
from untrain.models.checkpoints import is_multimodal, read_unloaded_tensors
from untrain.models.copies import (
    copy_for_inference,
    copy_without_adapter,
    get_embedding_weights,
    get_trainable_names,
    has_adapter,
    to_plain_model,
)
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tensor_sources import has_equal_values
from untrain.models.tokenization import Example, count_tokens, take_token_budget
from untrain.models.weights import get_tensor_state
from untrain.training.causal_lm import CausalLMTrainer, compute_forward_cost
from untrain.training.retraining.base import Retraining
from untrain.training.retraining.causal_lm import CausalLMRetrainer
from untrain.training.retraining.causal_lm_recipe import CausalLMRecipe

MAX_COST_RATIO = 3  # to `approximate` with its audit
MAX_PRECONDITIONED_ROUNDS, MAX_ADAM_ROUNDS = 8, 6
STALL_RATIO = 0.8  # of the previous round's NLL in excess of the original model's
MAX_FULLY_TRAINED_PARAMETERS = 250_000_000  # under a merged adapter; they take 4 GB with the state of Adam
MIN_LORA_RANK = 16  # of an adapter that will be merged
GUARD_FRACTION, GUARD_TOKEN_RANGE, MIN_GUARD_EXAMPLES = 1 / 8, (1_500, 32_000), 8
NO_BASE_REASON = (
    "There is no `base` to retrain from. Add base=NAME, or --base NAME, where NAME is the Hugging Face name or the "
    "directory of the model from before fine-tuning."
)


def _list_frozen_names(model: Any) -> tuple[str, ...]:
    """A model that is frozen as a whole, or under an adapter, says nothing about which weights may change."""
    trainable_names = get_trainable_names(model)
    if has_adapter(model) or not trainable_names:
        return ()
    return tuple(name for name, _ in model.named_parameters() if name not in trainable_names)


def _list_tower_names(model: Any) -> list[str]:
    """Return the parameters of a multimodal model that text does not reach."""
    plain = to_plain_model(model)
    text_weights = {*plain.get_decoder().parameters(), *get_embedding_weights(plain)}
    return [name for name, weight in plain.named_parameters() if weight not in text_weights]


def _find_unexplained_tensors(job: CausalLMJob) -> list[str]:
    """Return the tensors that differ from `base`, and that training on text would not change."""
    model, base = get_transformers_model(job.model), to_plain_model(job.base)
    names = [*_list_frozen_names(job.model), *(name for name, _ in model.named_buffers())]
    if is_multimodal(model.config):
        names += _list_tower_names(job.model)
        model = to_plain_model(job.model)
    state, base_state = get_tensor_state(model), get_tensor_state(base) | read_unloaded_tensors(base)
    tensors = {name: state[name] for name in names if name in state and name in base_state}
    tensors |= read_unloaded_tensors(model)
    return [name for name, tensor in tensors.items() if not has_equal_values(tensor, base_state.get(name))]


def _describe_unexplained_tensors(names: Sequence[str]) -> str:
    return (
        f"The tensors {format_values(names, 3)} differ from `base`, and retraining cannot learn them again: they are "
        "frozen, or text does not reach them. Pass a `base` that has them, or call requires_grad_() on the frozen ones."
    )


def find_causal_lm_obstacle(job: CausalLMJob) -> str | None:
    """Return why an exact result is out of reach, with the option that would change that, or None."""
    if job.base is None:
        return NO_BASE_REASON
    if names := _find_unexplained_tensors(job):
        return _describe_unexplained_tensors(names)
    cost = estimate_retraining_cost(job)
    epochs = math.ceil(10 * cost / job.tokens_per_epoch) / 10
    if job.budget is not None and cost > job.allowance:
        return (
            f"Retraining takes about {epochs:g} passes, which is over the budget of {job.budget:g}. Pass "
            f"budget={math.ceil(epochs)} or more, or omit `budget`."
        )
    if job.budget is None and (ratio := cost / estimate_approximate_cost(job)) > MAX_COST_RATIO:
        return (
            f"Retraining takes about {cost:,.0f} tokens, which is {ratio:.1f} times the cost of `approximate` with its "
            'audit. To accept that, pass method="retrain", or --method retrain.'
        )
    return None


def _select_lora_rank(job: CausalLMJob) -> int | None:
    """Where the original model trained an adapter, training all weights of a large model may not fit in memory."""
    config = job.trainer.config
    if config.lora or not has_adapter(job.model):
        return config.lora
    if config.merge and job.base.num_parameters() <= MAX_FULLY_TRAINED_PARAMETERS:
        return None
    adapters = get_transformers_model(job.model).peft_config.values()
    rank: int = max(getattr(adapter, "r", MIN_LORA_RANK) for adapter in adapters)
    return max(rank, MIN_LORA_RANK) if config.merge else rank


def _uses_added_tokens(job: CausalLMJob) -> bool:
    return any(max(example.tokens) >= job.base_vocabulary_size for example in job.retained)


def _select_embeddings(job: CausalLMJob) -> dict[str, bool]:
    """Return, by name, whether to train the token embedding and the output head: only if fine-tuning changed them."""
    plain = copy_without_adapter(job.model) if has_adapter(job.model) else job.model
    names = {weight: name for name, weight in plain.named_parameters()}
    layers = job.model.get_input_embeddings(), job.model.get_output_embeddings()
    is_trained: dict[str, bool] = {}
    for layer, weight, base_weight in zip(layers, *map(get_embedding_weights, (plain, job.base)), strict=False):
        is_changed = isinstance(layer, AdapterLayer) or not torch.equal(weight, base_weight.to(weight))
        is_trained[names[weight]] = is_changed or is_trained.get(names[weight], _uses_added_tokens(job))  # may be tied
    return is_trained


def _create_initial_recipe(job: CausalLMJob) -> CausalLMRecipe:
    """Return the recipe without any rounds."""
    encoder, config = job.encoder, job.trainer.config
    assert encoder is not None
    embeddings = _select_embeddings(job)
    trains_embeddings = any(embeddings.values())
    unchanged_names = [name for name, is_trained in embeddings.items() if trains_embeddings and not is_trained]
    return CausalLMRecipe(
        template=encoder.template,
        layout=encoder.layout,
        scores_system_messages=encoder.scores_system_messages,
        scores_without_context=encoder.scores_without_context,
        trains_prompts=job.trains_prompts,
        training=replace(
            config,
            lora=_select_lora_rank(job),
            precision="bfloat16" if config.uses_bfloat16(job.model.device) else "float32",
            longest=encoder.window_length,
        ),
        frozen_names=tuple(dict.fromkeys([*_list_frozen_names(job.model), *unchanged_names])),
        trains_embeddings=trains_embeddings,
        preconditioned_rounds=0,
        adam_rounds=0,
    )


@dataclass(frozen=True)
class _RetainScores:
    """A model's means over a sample of retained answers. `nll` and `token_probability` are per token."""

    nll: float
    token_probability: float
    answer_probability: float

    @classmethod
    def measure(cls, trainer: CausalLMTrainer, scorer: SequenceScorer, examples: Sequence[Example]) -> "_RetainScores":
        def compute_columns(outputs: TokenOutputs) -> Tensor:
            total_nll = outputs.sum_by_example(outputs.nll)
            mean_nll = total_nll / outputs.lengths
            return torch.stack([mean_nll, (-mean_nll).exp(), (-total_nll).exp()], 1).cpu()

        return cls(*torch.cat(trainer.map_micro_batches(scorer, examples, compute_columns)).mean(0).tolist())

    def compute_drop(self, original: "_RetainScores") -> float:
        """One wrong token changes a fact but barely changes a long answer's mean, so whole answers count too."""
        relative_drop = 1 - self.token_probability / max(original.token_probability, 1e-30)
        return max(relative_drop, original.answer_probability - self.answer_probability)

    def describe_drop(self, original: "_RetainScores") -> str:
        return (
            f"Retraining from `base` gives retained answers a probability of {self.token_probability:.2f} per token "
            f"and {self.answer_probability:.2f} as a whole, against the original model's "
            f"{original.token_probability:.2f} and {original.answer_probability:.2f}."
        )


class _RoundSelector:
    """Adds rounds until the retained answers are as likely as under the original model."""

    def __init__(self, job: CausalLMJob, retrainer: CausalLMRetrainer) -> None:
        self._job, self._retrainer = job, retrainer
        token_count = float(np.clip(GUARD_FRACTION * count_retained_tokens(job), *GUARD_TOKEN_RANGE))
        self._examples = job.retained[: max(MIN_GUARD_EXAMPLES, len(take_token_budget(job.retained, token_count)))]
        original_scorer = job.create_scorer(copy_for_inference(job.model))
        self.original = _RetainScores.measure(retrainer.trainer, original_scorer, self._examples)
        self.is_cost_limited = False
        self._max_cost = job.allowance - estimate_min_editing_cost(job)  # so that `auto` can still fall back
        if job.budget is None and estimate_retraining_cost(job) <= (
            limit := MAX_COST_RATIO * estimate_approximate_cost(job)
        ):
            self._max_cost = limit + estimate_retraining_cost(job)

    def measure_scores(self) -> _RetainScores:
        return _RetainScores.measure(self._retrainer.trainer, self._retrainer.create_scorer(), self._examples)

    def _can_afford(self, token_count: float) -> bool:
        return self._retrainer.trainer.spent + token_count + compute_forward_cost(self._examples) <= self._max_cost

    def _can_precondition(self) -> bool:
        """Added tokens need their embeddings trained, and a requested or kept adapter must hold every change.

        An encoder-decoder model whose encoder is not trained loses the answers if one word of the prompt changes.
        """
        job, retrainer, config = self._job, self._retrainer, self._job.trainer.config
        recipe, needs_adapter = retrainer.recipe, config.lora or (has_adapter(job.model) and not config.merge)
        return (
            not (needs_adapter or recipe.adam_rounds or _uses_added_tokens(job))
            and not job.model.config.is_encoder_decoder
            and recipe.preconditioned_rounds < MAX_PRECONDITIONED_ROUNDS
            and retrainer.has_projections
        )

    def _repeat_previous_rounds(self) -> _RetainScores | None:
        """Take at least the rounds of the previous request, or each request could lose a little more utility."""
        retrainer, previous = self._retrainer, self._job.previous_recipe or {}
        for _ in range(previous.get("preconditioned_rounds", 0)):
            if self._can_precondition() and self._can_afford(count_tokens(retrainer.examples)):
                retrainer.run_preconditioned_round()
        for _ in range(previous.get("adam_rounds", 0)):
            if self._can_afford(retrainer.estimate_adam_round_cost()):
                retrainer.run_adam_round()
        return self.measure_scores() if retrainer.recipe.preconditioned_rounds or retrainer.recipe.adam_rounds else None

    def run_rounds(self) -> _RetainScores:
        retrainer, scores, is_stalled = self._retrainer, self._repeat_previous_rounds(), False
        # Half of `max_damage` leaves room for the sampling error, which a repeated recipe need not cover again.
        max_drop = self._job.max_damage / (2 if scores is None else 1)
        while scores is None or scores.compute_drop(self.original) > max_drop:
            if self._can_precondition() and not is_stalled:
                run_round, cost = retrainer.run_preconditioned_round, float(count_tokens(retrainer.examples))
            else:
                run_round, cost = retrainer.run_adam_round, retrainer.estimate_adam_round_cost()
            # The first round always runs, since `base` alone is no answer to a request.
            if scores is not None:
                has_more_rounds = retrainer.recipe.adam_rounds < MAX_ADAM_ROUNDS
                self.is_cost_limited = has_more_rounds and not self._can_afford(cost)
                if self.is_cost_limited or not has_more_rounds:
                    break
            run_round()
            previous_excess = math.inf if scores is None else scores.nll - self.original.nll
            scores = self.measure_scores()
            is_stalled = scores.nll - self.original.nll > STALL_RATIO * previous_excess
        return scores


def _validate_recipe(job: CausalLMJob, recipe: CausalLMRecipe) -> None:
    if recipe.training.merge != job.trainer.config.merge:
        raise InputError(
            f"The recipe has merge={recipe.training.merge}, and the request would save the model otherwise. Pass "
            f"Options(training=Training(merge={recipe.training.merge}))."
        )


def _describe_remedy(job: CausalLMJob, spent_tokens: float, *, is_cost_limited: bool) -> str:
    if not is_cost_limited:
        return "Pass a larger `max_damage`, or your own training as `fit`, with no `budget`."
    if job.budget is not None:
        return f"It stopped at the budget of {job.budget:g}. Pass a larger `budget` or `max_damage`, or omit `budget`."
    passes = math.ceil(spent_tokens / job.tokens_per_epoch)
    return f"It stopped after {passes:,} passes. Pass budget={4 * passes} or more, a larger `max_damage`, or `fit`."


def _list_window_notes(job: CausalLMJob, retrainer: CausalLMRetrainer) -> list[str]:
    """The audit scores the same windows, so it cannot measure what they omit."""
    length = retrainer.recipe.training.longest
    if length == get_context_length(job.model) or all(len(example.tokens) < length for example in retrainer.examples):
        return []
    return [
        f"Long retained rows were trained on and scored in windows of {length:,} tokens. If fine-tuning used longer "
        "sequences, the new model can do worse on those: pass that length as Options(training=Training(longest=N))."
    ]


def retrain_causal_lm(job: CausalLMJob, recipe: Mapping[str, Any] | None) -> Outcome[Any]:
    """Train `base` on all retained rows, with the settings `recipe`, or else with selected ones."""
    if job.base is None:
        raise InputError(f"{NO_BASE_REASON} Or pass `fit`, your own training.")
    initial_recipe = _create_initial_recipe(job) if recipe is None else CausalLMRecipe.from_settings(recipe)
    _validate_recipe(job, initial_recipe)
    records = [job.train[index] for index in job.retain_indices]
    retrainer = CausalLMRetrainer(job.model, job.tokenizer, job.base, records, job.seed, initial_recipe)
    selector = _RoundSelector(job, retrainer)
    if recipe is None:
        scores = selector.run_rounds()
    else:
        retrainer.run_rounds(initial_recipe)
        scores = selector.measure_scores()
    retrainer.release_memory()
    job.trainer.spent += retrainer.trainer.spent
    shortfall = None
    if scores.compute_drop(selector.original) > job.max_damage:
        remedy = _describe_remedy(job, retrainer.trainer.spent, is_cost_limited=selector.is_cost_limited)
        shortfall = f"{scores.describe_drop(selector.original)} {remedy}"
    names = _find_unexplained_tensors(job)
    notes = (
        *filter(None, [shortfall]),
        *([_describe_unexplained_tensors(names)] if names else []),
        *_list_window_notes(job, retrainer),
    )
    retraining = Retraining(
        "causal_lm", retrainer.recipe.to_dict(), frozenset(retrainer.list_trained_names()), shortfall=shortfall
    )
    return Outcome(retrainer.model, notes=notes, retraining=retraining)
