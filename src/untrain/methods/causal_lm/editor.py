"""Trains low-rank edits on a forget loss and retain terms that the caller supplies."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from untrain.errors import InputError
from untrain.methods.causal_lm.base import CausalLMJob, ReferenceModel, iterate_anchor_terms, shuffle_examples
from untrain.methods.causal_lm.edit_directions import attach_edits, count_input_features, select_editable_layers
from untrain.methods.causal_lm.embedding_reset import compute_embedding_updates
from untrain.methods.causal_lm.low_rank import get_edited_weight
from untrain.methods.causal_lm.polyak import run_polyak_steps
from untrain.models.copies import copy_for_inference, to_plain_model
from untrain.models.scoring import TokenOutputs
from untrain.models.tokenization import Example, count_tokens, get_common_prefix_length, take_token_budget
from untrain.training.causal_lm import LossTerm, iterate_batches

TOTAL_STEP_SIZE = 9.0  # the multiple of an example's loss that one round would remove if the loss were linear
FIRST_ROUND_EPOCHS, MIN_STEPS = 3, 20
MAX_SHARED_FRACTION = 0.5
TOKENS_PER_INPUT, MOMENT_TOKEN_RANGE = 2.25, (4_500, 32_000)  # the sample for the edits' directions


def _take_packed_tokens(examples: Sequence[Example], token_count: float) -> Sequence[Example]:
    """Do not count a prefix that all examples share, such as a system prompt, since it gives no new activations."""
    sample = take_token_budget(examples, token_count)
    # A text without the chat template does not share it, so adjacent examples are compared.
    lengths = [get_common_prefix_length(first.prompt, second.prompt) for first, second in pairwise(sample)]
    shared_fraction = min(MAX_SHARED_FRACTION, sum(lengths) / count_tokens(sample))
    return take_token_budget(examples, token_count / (1 - shared_fraction))


class LowRankEditor:
    """Edits a copy of `job.model` that shares all weights with it, except the edits and the embeddings.

    Attributes:
        scorer: Scores the edited model, and sees every later update.
        forget_batch_size: The number of forgotten examples in one step.
    """

    def __init__(
        self,
        job: CausalLMJob,
        forgotten: Sequence[Example],
        protected: Sequence[Example],
        forget_loss: Callable[[TokenOutputs], Tensor],
        sample_fraction: float = 1.0,
    ) -> None:
        """Attach edits that read the input directions which `forgotten` activates and `protected` does not.

        Only a prefix of `protected` is read, so it must be shuffled. `sample_fraction` scales that prefix's length.
        """
        if not job.trainer.config.merge:
            raise InputError(
                "`approximate` edits the weights directly, so there is no adapter to keep. Set `merge`, or use npo."
            )
        self._job, self._forgotten, self._forget_loss = job, forgotten, forget_loss
        self._anchor_terms = iterate_anchor_terms(job, ReferenceModel(job))
        plain = to_plain_model(job.model)
        self._model, self._saved_dtype = copy_for_inference(plain), plain.dtype
        layers = select_editable_layers(self._model)
        if not layers:
            raise InputError(
                "No linear layer or expert in the model's blocks is trainable, and frozen weights are never modified. "
                "Call requires_grad_() on the modules that were fine-tuned, or use the method npo."
            )
        resets_embeddings = job.base is not None and job.has_training_data
        self._embedding_updates = compute_embedding_updates(job, self._model) if resets_embeddings else {}
        self._model.requires_grad_(False)
        self._original_embeddings = {}
        for weight, (token_ids, _) in self._embedding_updates.items():
            weight.data, self._original_embeddings[weight] = weight.data.clone(), weight[token_ids].float()
        self._apply_embedding_updates()
        token_count = sample_fraction * np.clip(
            TOKENS_PER_INPUT * max(map(count_input_features, layers)), *MOMENT_TOKEN_RANGE
        )
        samples = (_take_packed_tokens(examples, token_count) for examples in (shuffle_examples(forgotten), protected))
        self._edits = attach_edits(job, self._model, layers, *samples)
        self.scorer = job.create_scorer(self._model)
        self.forget_batch_size = min(len(forgotten), math.ceil(job.trainer.config.batch_size * 3 / 4))

    def _apply_embedding_updates(self) -> None:
        for weight, (token_ids, update) in self._embedding_updates.items():
            weight[token_ids] = (self._original_embeddings[weight] + update).to(weight.dtype)

    @property
    def _delta_scales(self) -> dict[Tensor, float]:
        return {edit.delta: edit.output_rms for edit in self._edits.values()}

    @cached_property
    def _peak_learning_rates(self) -> dict[Tensor, float]:
        """The rates at which Adam's first step from no edit would remove the loss: by rate × the gradient's L1 norm."""
        batch = shuffle_examples(self._forgotten)[: self.forget_batch_size]
        scales = self._delta_scales
        values = [delta.data for delta in scales]
        for delta in scales:
            delta.data = torch.zeros_like(delta)
        loss = self._job.trainer.compute_gradients(self.scorer, [LossTerm(batch, self._forget_loss)], scales)
        for delta, value in zip(scales, values, strict=True):
            delta.data = value
        slope = sum(scale * float(delta.grad.abs().sum()) for delta, scale in scales.items() if delta.grad is not None)
        self._model.zero_grad()
        return {delta: scale * loss / slope if slope else 0.0 for delta, scale in scales.items()}

    def _iterate_steps(
        self, examples: Sequence[Example], retain_terms: Iterable[Sequence[LossTerm]], step_count: int
    ) -> Iterator[list[LossTerm]]:
        """Each step has the forget loss on a batch of `examples`, an item of `retain_terms`, and the anchor loss."""
        batches = iterate_batches(examples, self.forget_batch_size)
        for batch, retain, anchor in islice(zip(batches, retain_terms, self._anchor_terms, strict=True), step_count):
            yield [LossTerm(batch, self._forget_loss), *retain, *anchor]

    def fit_targets(
        self, examples: Sequence[Example], retain_terms: Iterable[Sequence[LossTerm]], step_count: int
    ) -> None:
        """Train with Polyak steps, which converge faster than `train_round` if all losses can reach 0 together."""
        steps = self._iterate_steps(examples, retain_terms, step_count)
        run_polyak_steps(self._job.trainer, self.scorer, self._delta_scales, steps, step_count)

    def train_round(
        self,
        examples: Sequence[Example],
        retain_terms: Iterable[Sequence[LossTerm]],
        step_count: int,
        rate_factor: float = 1.0,
    ) -> None:
        """Train with Adam."""
        steps = self._iterate_steps(examples, retain_terms, step_count)
        # A small forget set gets more epochs, and so smaller steps.
        step_size = TOTAL_STEP_SIZE / max(FIRST_ROUND_EPOCHS, MIN_STEPS * self.forget_batch_size / len(self._forgotten))
        rates = {delta: rate_factor * step_size * rate for delta, rate in self._peak_learning_rates.items()}
        self._job.trainer.train(self.scorer, rates, steps, step_count, "Forgetting")

    @torch.no_grad()
    def reset_edits(self) -> None:
        """Discard all training. The embedding updates are not trained, so they stay."""
        for edit in self._edits.values():
            edit.delta.zero_()

    @torch.no_grad()
    def scale_edits(self, factor: float) -> None:
        for edit in self._edits.values():
            edit.delta.mul_(factor)
        for _, update in self._embedding_updates.values():
            update.mul_(factor)
        self._apply_embedding_updates()

    @property
    def rounds_on_merge(self) -> bool:
        """Whether `merge_edits` changes the model's outputs, since the original weights have half precision."""
        return bool(self._saved_dtype.itemsize < 4)

    def merge_edits(self) -> Any:
        """Return the edited model as a plain one, rounded as it will be saved. `scorer` then scores that model."""
        for name, edit in self._edits.items():
            weight = get_edited_weight(edit.layer)
            weight.data = edit.compute_merged_weight().to(self._saved_dtype).to(weight.dtype)
            self._model.set_submodule(name, edit.layer)
        for weight in self._embedding_updates:
            weight.data = weight.to(self._saved_dtype).to(weight.dtype)
        self.scorer = self._job.create_scorer(self._model)
        return self._model
