"""Language model training on the shared loop. The loss of a step is a sum of terms, each on its own examples."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.copies import get_peak_learning_rates
from untrain.models.scoring import SequenceScorer, TokenOutputs, split_by_token_limit
from untrain.models.tokenization import Example, count_tokens
from untrain.models.training_config import Training
from untrain.parallel.distributed import get_distributed_context
from untrain.training.fsdp import shard_model
from untrain.training.loop import run_training_loop


def compute_mean_nll(outputs: TokenOutputs) -> Tensor:
    return outputs.token_mean(outputs.nll)


def compute_forward_cost(examples: Iterable[Example]) -> float:
    """Return the cost in tokens trained on. A forward pass is a third of a training step."""
    return count_tokens(examples) / 3


def _create_zero_loss(logits: Tensor) -> Tensor:
    """Return a loss of 0, whose backward pass still goes through the whole model."""
    return logits[0, 0].float() * 0


@dataclass(frozen=True, eq=False)
class LossTerm:
    """Each `group_size` consecutive examples stay in one micro-batch."""

    examples: Sequence[Example]
    loss: Callable[[TokenOutputs], Tensor] = compute_mean_nll
    group_size: int = 1


def iterate_batches(examples: Sequence[Example], batch_size: int) -> Iterator[list[Example]]:
    """Yield full batches forever, from consecutive epochs that numpy's global generator shuffles."""
    batch_size, queue = min(batch_size, len(examples)), list[Example]()
    while True:
        if len(queue) < batch_size:
            queue += [examples[index] for index in np.random.permutation(len(examples))]
        yield queue[:batch_size]
        del queue[:batch_size]


@dataclass
class CausalLMTrainer:
    """`spent` is the consumed budget, in tokens trained on. It includes the cost of forward passes."""

    config: Training
    spent: float = 0.0
    _synced_caches: list[ChainMap[Any, Any]] = field(default_factory=list, init=False, repr=False)

    def create_scorer(self, model: LanguageModel) -> SequenceScorer:
        with self.autocast(model.device):  # the constructor runs the model, which may have mixed dtypes
            scorer = SequenceScorer(model, self.config.longest, checkpointing=self.config.checkpointing)
        scorer.micro_batch_tokens = self.config.tokens_at_once or scorer.micro_batch_tokens
        return scorer

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.config.uses_bfloat16(device))

    def create_synced_cache(self) -> MutableMapping[Any, Any]:
        """Return a mapping for a loss function to write to. After each step it has the entries of all ranks."""
        self._synced_caches.append(ChainMap())
        return self._synced_caches[-1]

    def add_forward_cost(self, examples: Sequence[Example]) -> None:
        self.spent += compute_forward_cost(examples)

    def _score_micro_batch(self, scorer: SequenceScorer, examples: Sequence[Example], span: slice) -> TokenOutputs:
        with self.autocast(scorer.device):
            return scorer.score_micro_batch(examples, span)

    def score_locally(self, scorer: SequenceScorer, examples: Sequence[Example]) -> Iterator[TokenOutputs]:
        """Score all `examples` on this rank, since a loss function cannot run collectives."""
        self.add_forward_cost(examples)
        return (self._score_micro_batch(scorer, examples, span) for span in scorer.split_into_micro_batches(examples))

    def map_micro_batches[T](
        self, scorer: SequenceScorer, examples: Sequence[Example], function: Callable[[TokenOutputs], T]
    ) -> list[T]:
        """Apply `function` to the outputs of each micro-batch, across ranks and in the training precision."""
        self.add_forward_cost(examples)
        spans, distributed = scorer.split_into_micro_batches(examples), get_distributed_context()
        return distributed.map_across_ranks(
            lambda span: function(self._score_micro_batch(scorer, examples, span)), spans
        )

    def iterate_losses(
        self, scorer: SequenceScorer, terms: Sequence[LossTerm], layer: int | None = None
    ) -> Iterator[Tensor]:
        """Yield the loss of each of this rank's micro-batches. Their sum over all ranks is the step's loss."""
        distributed = get_distributed_context()
        world_size, max_tokens = distributed.world_size, scorer.micro_batch_tokens
        groups = [
            (term, term.examples[start : start + term.group_size])
            for term in terms
            for start in range(0, len(term.examples), term.group_size)
        ]
        sizes = [count_tokens(examples) for _, examples in groups]
        self.spent += sum(sizes)
        spans_by_rank = [list(split_by_token_limit(sizes[rank::world_size], max_tokens)) for rank in range(world_size)]
        local_groups, local_spans = groups[distributed.rank :: world_size], spans_by_rank[distributed.rank]
        with self._sync_state():
            for span in local_spans:
                examples_by_term: dict[LossTerm, list[Example]] = {}
                for term, examples in local_groups[span]:
                    examples_by_term.setdefault(term, []).extend(examples)
                yield self._compute_loss(scorer, examples_by_term, layer)
            # Every FSDP pass needs all ranks, so a rank with fewer micro-batches runs dummy ones.
            for _ in range(max(map(len, spans_by_rank)) - len(local_spans) if distributed.uses_fsdp else 0):
                dummy_batch = [Example(terms[0].examples[0].tokens[:2], 1)]
                dummy_term = LossTerm(dummy_batch, lambda outputs: _create_zero_loss(outputs.logits))
                yield self._compute_loss(scorer, {dummy_term: dummy_batch}, layer)

    @contextmanager
    def _sync_state(self) -> Iterator[None]:
        """On exit, merge all ranks' changes to `spent` and to the synced caches."""
        distributed, initial_spent = get_distributed_context(), self.spent
        if distributed.world_size == 1:
            yield
            return
        for cache in self._synced_caches:
            cache.maps.insert(0, {})
        yield
        local_changes = self.spent - initial_spent, [cache.maps.pop(0) for cache in self._synced_caches]
        changes = distributed.all_gather_object(local_changes)
        self.spent = initial_spent + sum(cost for cost, _ in changes)
        for _, updates in changes:
            for cache, update in zip(self._synced_caches, updates, strict=True):
                cache.update(update)

    def _compute_loss(
        self, scorer: SequenceScorer, batches: Mapping[LossTerm, list[Example]], layer: int | None
    ) -> Tensor:
        with self.autocast(scorer.device):
            logits, hidden = scorer.forward([example for batch in batches.values() for example in batch], layer)
        token_counts = [sum(len(example.answer) for example in batch) for batch in batches.values()]
        split_logits = logits.split(token_counts) if len(batches) > 1 else [logits]
        split_hidden = [None] * len(batches) if hidden is None else hidden.split(token_counts)
        losses = [
            term.loss(TokenOutputs(batch, term_logits, term_hidden, term.examples))
            for (term, batch), term_logits, term_hidden in zip(batches.items(), split_logits, split_hidden, strict=True)
        ]
        loss = torch.stack(losses).sum()
        # FSDP needs gradients for the same weights on all ranks, and a loss on a hidden state skips the later layers.
        return loss + _create_zero_loss(logits) if get_distributed_context().uses_fsdp else loss

    def compute_gradients(
        self, scorer: SequenceScorer, terms: Sequence[LossTerm], weights: Collection[Tensor]
    ) -> float:
        """Return a step's loss over all ranks, and leave its gradient on `weights`."""
        distributed, total_loss = get_distributed_context(), 0.0
        for loss in self.iterate_losses(scorer, terms):
            loss.backward()
            total_loss += loss.item()
        distributed.all_reduce_gradients(weights)
        return sum(distributed.all_gather_object(total_loss))

    def train(
        self,
        scorer: SequenceScorer,
        peak_rates: Mapping[Tensor, float],
        steps: Iterable[Sequence[LossTerm]],
        step_count: int,
        title: str,
        layer: int | None = None,
        clip: bool = False,
    ) -> None:
        chance_loss, distributed = math.log(get_vocabulary_size(scorer.model.module)), get_distributed_context()
        distributed.broadcast_tensors(peak_rates)
        with ExitStack() as stack:
            if distributed.uses_fsdp:
                scorer = self.create_scorer(scorer.model)  # a private view, which sharding modifies
                peak_rates = stack.enter_context(shard_model(scorer.module, peak_rates, distributed))
            losses = (self.iterate_losses(scorer, terms, layer) for terms in steps)
            run_training_loop(peak_rates, losses, step_count, title, chance_loss, clip, distributed=distributed)

    def fine_tune(self, model: LanguageModel, examples: Sequence[Example], steps: int, rate: float, title: str) -> None:
        """Minimize the NLL of the answers, in place."""
        batches = ([LossTerm(batch)] for batch in islice(iterate_batches(examples, self.config.batch_size), steps))
        self.train(self.create_scorer(model), get_peak_learning_rates(model.module, rate), batches, steps, title)
