"""Retrain a causal language model from `base`, as a pure function of the retained rows, a seed and a recipe.

The first rounds train a few projections in the upper blocks by preconditioned descent, above cached activations.
Rounds of Adam on all blocks, or on a LoRA adapter, may follow. A round never depends on how many come after it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from untrain.data.text_dataset import TextRecord
from untrain.errors import InputError
from untrain.models.activation_cache import CachingScorer
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import (
    Linear,
    clone_model,
    copy_for_training,
    copy_without_adapter,
    count_inputs,
    finalize_model,
    get_decoder_blocks,
    get_embedding_weights,
    get_linear_layers,
    get_weight_matrix,
    has_adapter,
    to_plain_model,
)
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, TokenizedDataset, count_tokens, take_token_budget
from untrain.models.weights import get_tensor_state
from untrain.parallel.distributed import get_distributed_context
from untrain.training.causal_lm import CausalLMTrainer, LossTerm, iterate_batches
from untrain.training.preconditioning import PreconditionedDescent, compute_input_moments
from untrain.training.retraining.causal_lm_recipe import CausalLMRecipe
from untrain.utils.progress import track_progress
from untrain.utils.seeding import derive_seed, use_seed

ORDER_STREAM, PRECONDITIONED_STREAM, ADAM_STREAM = 31, 32, 33

UPPER_BLOCK_FRACTIONS = (1 / 4, 1 / 2)  # the least and the most
MIN_LAYER_COUNT = 4
MAX_STATE_BYTES, STATE_BYTES_PER_WEIGHT = 4 << 30, 20  # the weight, its gradient, its direction and the moments
MOMENT_TOKENS_PER_INPUT = 1.5
FIRST_STEP_SIZE, LATER_STEP_SIZE = 1.25, 2.0
MAX_INTERFERENCE = 2.0  # step_size² × answer tokens / inputs: the relative variance that an epoch adds to a token

MIN_ADAM_STEPS = 16
ADAM_RATE = 2.0  # times the RMS of the blocks' matrices, divided by the hidden size
LORA_RATE_FACTOR = 0.7  # times sqrt(hidden size / rank), since a product of low rank changes the weights less


def _reset_rotary_frequencies(model: Any) -> None:
    """Compute them as loading does. They are not saved, and a cast such as `model.half()` has rounded them."""
    for layer in model.modules():
        if "RotaryEmbedding" in type(layer).__name__ and not layer.state_dict():
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, buffer.to(torch.promote_types(buffer.dtype, torch.float32), copy=True))
            model._init_weights(layer)


def copy_with_base_tensors(architecture: Any, base: Any) -> Any:
    """Return a plain model with the configuration and dtypes of `architecture`, and the saved tensors of `base`."""
    plain = copy_without_adapter(architecture) if has_adapter(architecture) else architecture
    state = get_tensor_state(to_plain_model(base))
    names = {id(weight): name for name, weight in plain.named_parameters()}
    model = clone_model(plain, lambda weight: state[names[id(weight)]].to(weight))
    for name, buffer in model.named_buffers():
        if name in state:
            buffer.copy_(state[name])
    _reset_rotary_frequencies(model)
    return model


def list_projections(model: Any) -> dict[int, Linear]:
    """Return, by block index, the widest layer that writes to the residual stream, if it is trainable."""
    hidden_size, projections = model.config.get_text_config().hidden_size, {}
    for index, block in enumerate(get_decoder_blocks(model)):
        layers = [layer for layer in get_linear_layers(block) if len(get_weight_matrix(layer)) == hidden_size]
        if layers and (layer := max(reversed(layers), key=count_inputs)).weight.requires_grad:
            projections[index] = layer
    return projections


class _PreconditionedStage:
    """Trains projections of `model` in place. The batches are fixed, so that their activations can be cached."""

    def __init__(self, model: Any, tokenizer: Any, examples: Sequence[Example], trainer: CausalLMTrainer) -> None:
        self._trainer, config = trainer, trainer.config
        self._batches = [
            examples[start : start + config.batch_size] for start in range(0, len(examples), config.batch_size)
        ]
        answer_token_count = sum(len(example.answer) for example in examples)
        layers = self._select_layers(list_projections(model), answer_token_count)
        names = [name for name, layer in model.named_modules() if layer in layers.values()]
        model.requires_grad_(False)
        for layer in layers.values():
            layer.weight.data = layer.weight.to(torch.float32, copy=True)
            layer.weight.requires_grad_()
        with trainer.autocast(model.device):
            language_model = LanguageModel.from_model(model, tokenizer)
            self.scorer = CachingScorer(language_model, config.longest, min(layers), checkpointing=config.checkpointing)
        self.scorer.micro_batch_tokens = config.tokens_at_once or self.scorer.micro_batch_tokens
        self._optimizer = self._create_optimizer([self.scorer.module.get_submodule(name) for name in names], examples)
        input_count = sum(map(count_inputs, layers.values()))
        self._max_step_size = math.sqrt(MAX_INTERFERENCE * input_count / answer_token_count)

    @staticmethod
    def _select_layers(projections: dict[int, Linear], answer_token_count: int) -> dict[int, Linear]:
        """Take evenly spaced layers of the upper blocks: more for more tokens, since each layer holds only so many."""
        if not projections:
            raise InputError(
                "The model has no trainable linear layer for `preconditioned_rounds`. Set it to 0 in the recipe."
            )
        layer = projections[max(projections)]
        required_count = LATER_STEP_SIZE**2 * answer_token_count / (MAX_INTERFERENCE * count_inputs(layer))
        affordable_count = max(1, MAX_STATE_BYTES // (STATE_BYTES_PER_WEIGHT * layer.weight.numel()))
        count = min(affordable_count, max(MIN_LAYER_COUNT, math.ceil(required_count)))
        min_blocks, max_blocks = (math.ceil(fraction * len(projections)) for fraction in UPPER_BLOCK_FRACTIONS)
        block_count = min(max(count, min_blocks), max_blocks)
        indices = list(projections)[-max(MIN_LAYER_COUNT, block_count) :]
        count = min(count, len(indices))
        selected = [indices[position * len(indices) // count] for position in range(count)]
        return {index: projections[index] for index in selected}

    def _create_optimizer(self, layers: list[Linear], examples: Sequence[Example]) -> PreconditionedDescent:
        """Every rank computes the same moments, so that the ranks' weights stay equal without a broadcast."""
        sample = take_token_budget(examples, MOMENT_TOKENS_PER_INPUT * count_inputs(layers[0]))
        batches = self._batches[: math.ceil(len(sample) / self._trainer.config.batch_size)]
        micro_batches = [batch[span] for batch in batches for span in self.scorer.split_into_micro_batches(batch)]
        self._trainer.add_forward_cost([example for batch in batches for example in batch])
        with self._trainer.autocast(self.scorer.device):
            return PreconditionedDescent(compute_input_moments(self.scorer, layers, micro_batches))

    def run_round(self, round_index: int) -> None:
        step_size = min(LATER_STEP_SIZE if round_index else FIRST_STEP_SIZE, self._max_step_size)
        weights, order = self._optimizer.weights, np.random.permutation(len(self._batches)).tolist()
        for index in track_progress(order, f"Retraining, epoch {round_index + 1}", len(order)):
            loss = self._trainer.compute_gradients(self.scorer, [LossTerm(self._batches[index])], weights)
            self._optimizer.step(loss, step_size)
        get_distributed_context().broadcast_tensors(weights)  # devices may round differently


class CausalLMRetrainer:
    """Runs the rounds of a recipe one at a time. `recipe` counts those that have run, and so reproduces `model`."""

    def __init__(
        self,
        architecture: Any,
        tokenizer: Any,
        base: Any,
        records: Sequence[TextRecord],
        seed: int,
        recipe: CausalLMRecipe,
    ) -> None:
        self.recipe = replace(recipe, preconditioned_rounds=0, adam_rounds=0)
        self.trainer = CausalLMTrainer(recipe.training)
        self._tokenizer, self._seed = tokenizer, seed
        self._start = copy_with_base_tensors(architecture, base)
        uses_bfloat16 = recipe.training.uses_bfloat16(self._start.device)
        self.model = self._start if uses_bfloat16 else clone_model(self._start, Tensor.float)
        self._stage: _PreconditionedStage | None = None
        encoder = recipe.create_encoder(LanguageModel.from_model(self._start, tokenizer))
        rows = TokenizedDataset.from_records(encoder, records, "A retained row")
        examples = rows.list_training_examples(includes_prompts=recipe.trains_prompts)
        examples = sorted(examples, key=lambda example: (example.tokens, example.start))
        order = np.random.default_rng(derive_seed(seed, ORDER_STREAM)).permutation(len(examples))
        self.examples = [examples[index] for index in order]

    def _copy_with_trainable_flags(self, *, includes_embeddings: bool) -> Any:
        model = clone_model(self.model)
        embeddings, frozen_names = set(get_embedding_weights(model)), set(self.recipe.frozen_names)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in frozen_names and (includes_embeddings or weight not in embeddings))
        return model

    @cached_property
    def has_projections(self) -> bool:
        return bool(list_projections(self._copy_with_trainable_flags(includes_embeddings=False)))

    def create_scorer(self) -> SequenceScorer:
        """Return a scorer of `model`, which uses the activation cache while that is valid."""
        if self._stage is not None:
            return self._stage.scorer
        return self.trainer.create_scorer(LanguageModel.from_model(self.model, self._tokenizer))

    def run_preconditioned_round(self) -> None:
        assert not self.recipe.adam_rounds
        round_index = self.recipe.preconditioned_rounds
        with use_seed(derive_seed(self._seed, PRECONDITIONED_STREAM, round_index)):
            if self._stage is None:
                self.model = self._copy_with_trainable_flags(includes_embeddings=False)
                self._stage = _PreconditionedStage(self.model, self._tokenizer, self.examples, self.trainer)
            self._stage.run_round(round_index)
        self.recipe = replace(self.recipe, preconditioned_rounds=round_index + 1)

    def _start_adam(self) -> None:
        self.release_memory()
        model = self._copy_with_trainable_flags(includes_embeddings=self.recipe.trains_embeddings)
        trains_embeddings = [weight.requires_grad for weight in get_embedding_weights(model)]
        self.model = copy_for_training(model, self.recipe.training)
        for weight, is_trained in zip(get_embedding_weights(self.model), trains_embeddings, strict=True):
            if is_trained and not weight.requires_grad:  # adding an adapter froze it
                weight.data = weight.to(torch.float32, copy=True)
                weight.requires_grad_()

    def _compute_adam_rates(self) -> dict[Tensor, float]:
        """Scale the rate to the weights of `base`, and inversely to the width, as in maximal update parametrization."""
        matrices = [weight for weight in get_decoder_blocks(self._start).parameters() if weight.ndim > 1]
        rms = np.median([float(weight.detach().float().square().mean().sqrt()) for weight in matrices])
        hidden_size = self._start.config.get_text_config().hidden_size
        rate = get_distributed_context().broadcast_object(float(ADAM_RATE * rms / hidden_size))
        lora_factor = LORA_RATE_FACTOR * math.sqrt(hidden_size / (self.recipe.training.lora or hidden_size))
        return {
            weight: rate * (lora_factor if "lora_" in name else 1)
            for name, weight in self.model.named_parameters()
            if weight.requires_grad
        }

    def _count_adam_steps(self) -> int:
        steps_per_epoch = math.ceil(len(self.examples) / self.recipe.training.batch_size)
        return max(MIN_ADAM_STEPS, steps_per_epoch) << self.recipe.adam_rounds

    def estimate_adam_round_cost(self) -> float:
        """Return the number of tokens that the next round of Adam trains on."""
        batch_fraction = min(1.0, self.recipe.training.batch_size / len(self.examples))
        return self._count_adam_steps() * batch_fraction * count_tokens(self.examples)

    def run_adam_round(self) -> None:
        round_index, batch_size = self.recipe.adam_rounds, self.recipe.training.batch_size
        step_count = self._count_adam_steps()
        with use_seed(derive_seed(self._seed, ADAM_STREAM, round_index)):
            if round_index == 0:
                self._start_adam()
            steps = ([LossTerm(batch)] for batch in islice(iterate_batches(self.examples, batch_size), step_count))
            title = f"Retraining with Adam, round {round_index + 1}"
            self.trainer.train(self.create_scorer(), self._compute_adam_rates(), steps, step_count, title)
        self.recipe = replace(self.recipe, adam_rounds=round_index + 1)

    def run_rounds(self, recipe: CausalLMRecipe) -> None:
        while self.recipe.preconditioned_rounds < recipe.preconditioned_rounds:
            self.run_preconditioned_round()
        while self.recipe.adam_rounds < recipe.adam_rounds:
            self.run_adam_round()

    def release_memory(self) -> None:
        if self._stage is not None:
            self._stage.scorer.release_cache()
        self._stage = None

    def list_trained_names(self) -> list[str]:
        """Return the tensors that differ from the start once any adapter is merged."""
        start, state = get_tensor_state(self._start), get_tensor_state(to_plain_model(self.model))
        return [name for name, tensor in state.items() if not torch.equal(tensor, start[name].to(tensor))]


def retrain_from_base(
    architecture: Any, tokenizer: Any, base: Any, records: Sequence[TextRecord], seed: int, settings: Mapping[str, Any]
) -> Any:
    """Return the finalized model that `settings` specify. The order of `records` has no effect.

    `architecture` supplies the class, the configurations, the dtypes and the device, but no weight.
    """
    recipe = CausalLMRecipe.from_settings(settings)
    retrainer = CausalLMRetrainer(architecture, tokenizer, base, records, seed, recipe)
    retrainer.run_rounds(recipe)
    retrainer.release_memory()
    return finalize_model(retrainer.model, architecture, merge=recipe.training.merge)
