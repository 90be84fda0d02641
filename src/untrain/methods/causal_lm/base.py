"""The input of a method for language models, the frozen reference model, and the anchor loss on earlier requests."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softshrink

from untrain.data.dataset import RecordIndices
from untrain.data.text_dataset import TextRecord
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_inference
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example, ExampleEncoder, count_tokens
from untrain.training.causal_lm import CausalLMTrainer, LossTerm, iterate_batches

ANCHOR_BATCH_SIZE = 4
ANCHOR_TOLERANCE = 0.1  # the change in a row's mean NLL that is not penalized


@dataclass(frozen=True)
class CausalLMJob:
    """The input of an unlearning method for a causal language model."""

    model: Any  # the caller's, which must not be modified
    tokenizer: Any
    base: Any  # the model before fine-tuning, or None
    forgotten: Sequence[Example]
    retained: Sequence[Example]  # shuffled, and a sample of `retain_indices` if those are many
    holdout: Sequence[Example]
    alternatives: Mapping[Example, str]  # the preferred answers for DPO
    retain_indices: RecordIndices
    trainer: CausalLMTrainer
    tokens_per_epoch: float
    max_sequence_length: int
    budget: float | None  # in epochs
    max_damage: float
    seed: int
    fit: Callable[[RecordIndices, int], Any] | None
    previously_forgotten: Sequence[Example] = ()
    # The forget set's prompts and the holdout set's, if the former are memorized though only answers were trained on.
    prompt_examples: tuple[Sequence[Example], Sequence[Example]] | None = None
    forget_records: Sequence[TextRecord] = ()
    has_training_data: bool = True  # if not, the forget set states what the model knows from pretraining
    # What the built-in retraining needs.
    train: Sequence[TextRecord] = ()  # all rows, which `retain_indices` refers to
    retained_fraction: float = 1.0  # of the retained rows that `retained` covers
    encoder: ExampleEncoder | None = None
    trains_prompts: bool = False
    base_vocabulary_size: int = 0  # before `base` was resized for added tokens
    previous_recipe: Mapping[str, Any] | None = None  # the settings that retrained `model`, in the previous request

    @property
    def allowance(self) -> float:
        """The remaining budget, in tokens trained on."""
        return math.inf if self.budget is None else self.budget * self.tokens_per_epoch - self.trainer.spent

    def wrap_model(self, module: Any) -> LanguageModel:
        return LanguageModel.from_model(module, self.tokenizer)

    def create_scorer(self, module: Any) -> SequenceScorer:
        return self.trainer.create_scorer(self.wrap_model(module))


def shuffle_examples(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in np.random.permutation(len(examples))]


def compute_mean_length(examples: Sequence[Example]) -> float:
    return count_tokens(examples) / max(1, len(examples))


def count_batch_tokens(examples: Sequence[Example], batch_size: int) -> float:
    """Return the expected number of tokens in a batch from `iterate_batches`."""
    return min(batch_size, len(examples)) * compute_mean_length(examples) if examples else 0.0


class ReferenceModel:
    """The original model, as the `reference` of a loss. It shares the caller's weights, and caches NLLs."""

    def __init__(self, job: CausalLMJob) -> None:
        self.job = job
        self._nll_cache: MutableMapping[tuple[int, ...], float] = job.trainer.create_synced_cache()

    @cached_property
    def scorer(self) -> SequenceScorer:
        return self.job.create_scorer(copy_for_inference(self.job.model))

    def compute_nll(self, examples: Sequence[Example]) -> Tensor:
        """Return the NLL summed over each answer: [examples]."""
        uncached = [example for example in examples if _get_cache_key(example) not in self._nll_cache]
        for outputs in self.job.trainer.score_locally(self.scorer, uncached):
            keys = map(_get_cache_key, outputs.examples)
            self._nll_cache.update(zip(keys, outputs.sum_by_example(outputs.nll).tolist(), strict=True))
        return torch.tensor([self._nll_cache[key] for key in map(_get_cache_key, examples)], device=self.scorer.device)

    def log_ratio(self, scored: TokenOutputs) -> Tensor:
        """Compare the trained model's likelihood of each answer with the original model's.

        Args:
            scored: The trained model's outputs, as passed to the loss.

        Returns:
            log π(answer | prompt) − log π_ref(answer | prompt), with shape [examples].
        """
        return self.compute_nll(scored.examples) - scored.sum_by_example(scored.nll)

    def forward(self, examples: Sequence[Example], layer: int | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the logits on the answer tokens, and the output of block `layer` on them."""
        self.job.trainer.add_forward_cost(examples)
        with torch.no_grad(), self.job.trainer.autocast(self.scorer.device):
            return self.scorer.forward(examples, layer)


def _get_cache_key(example: Example) -> tuple[int, ...]:
    return (example.start, *example.tokens)


def count_anchor_tokens(job: CausalLMJob) -> float:
    return count_batch_tokens(job.previously_forgotten, ANCHOR_BATCH_SIZE)


def iterate_anchor_terms(job: CausalLMJob, reference: ReferenceModel) -> Iterator[list[LossTerm]]:
    """Yield, for each step, a term that keeps the likelihood of earlier requests' rows unchanged.

    Training on the retain set can restore those rows, and lowering them again would make them detectable.
    """

    def compute_loss(outputs: TokenOutputs) -> Tensor:
        drift = softshrink(reference.log_ratio(outputs) / outputs.lengths, ANCHOR_TOLERANCE)
        return huber_loss(drift, torch.zeros_like(drift), "sum") / len(outputs.batch)

    if not job.previously_forgotten:
        return repeat([])
    return ([LossTerm(batch, compute_loss)] for batch in iterate_batches(job.previously_forgotten, ANCHOR_BATCH_SIZE))
