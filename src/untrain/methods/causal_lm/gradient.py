"""The base class of the gradient methods, which minimize γ·forget term + retain term on answer tokens."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from untrain.errors import InputError
from untrain.methods.base import Outcome, validate_positive
from untrain.methods.causal_lm.base import (
    CausalLMJob,
    ReferenceModel,
    count_anchor_tokens,
    count_batch_tokens,
    iterate_anchor_terms,
)
from untrain.models.copies import (
    copy_for_training,
    estimate_learning_rate,
    get_peak_learning_rates,
    scale_learning_rate,
)
from untrain.models.scoring import TokenOutputs
from untrain.models.tokenization import Example
from untrain.parallel.distributed import get_distributed_context
from untrain.training.causal_lm import LossTerm, compute_mean_nll, iterate_batches

MIN_STEPS = 10
DEFAULT_RATE_FRACTION = 1 / 3  # of the estimated fine-tuning rate
TRACE_POINT_COUNT = 10

LossFunction = Callable[[TokenOutputs], Tensor]
Trace = list[tuple[int, float]]  # for each micro-batch, the step and the mean probability of the top token


@dataclass(frozen=True)
class Entropy:
    """An entropy regularizer for any `GradientMethod` (Scholten, Günnemann and Schwinn, ICLR 2025).

    Attributes:
        forget: The weight in the loss of the mean next-token entropy on the forget set.
        retain: The weight of that on the retain set.
    """

    forget: float = 1.0
    retain: float = -0.25


@dataclass(frozen=True)
class GradientMethod:
    """The base class of gradient methods for language models. A subclass sets `name` and defines `forget_loss`.

    Attributes:
        rate: Adam's peak learning rate. By default a third of the estimated fine-tuning rate.
        epochs: The number of epochs over the forget set, unless there is a `budget`.
        gamma: The weight of the forget term.
        entropy: An optional entropy regularizer.
        retains: A class variable: whether the loss includes `retain_loss`.
        together: A class variable: the number of examples that `forget_batch` returns for each input.
    """

    rate: float | None = None
    epochs: float = 5
    gamma: float = 1.0
    entropy: Entropy | None = None

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ("tokenizer",)
    exact: ClassVar[bool] = False
    retains: ClassVar[bool] = True
    together: ClassVar[int] = 1

    def __post_init__(self) -> None:
        settings = {name: getattr(self, name, None) for name in ("rate", "epochs", "gamma", "beta", "scale")}
        validate_positive(self, **{name: value for name, value in settings.items() if value is not None})

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        """Compute the forget term on a micro-batch of the forget set.

        Args:
            scored: The trained model's `logits`, `nll` and `entropy` on the answer tokens.
            reference: The original model, with `log_ratio(scored)`.

        Returns:
            A scalar from `scored.token_mean` or `scored.example_mean`, so that micro-batches and ranks add up.
        """
        raise NotImplementedError

    def retain_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        """Return the retain term on a micro-batch of the retain set, like `forget_loss`. By default the mean NLL."""
        return compute_mean_nll(scored)

    def forget_batch(self, examples: Sequence[Example], job: CausalLMJob) -> Sequence[Example]:
        """Return the examples to score for a batch of the forget set: `together` consecutive ones for each."""
        return examples

    def layer_read(self, job: CausalLMJob) -> int | None:
        """Return the index of the block whose output the losses get as `scored.hidden`, if any."""
        return None

    def _compute_forget_term(self, reference: ReferenceModel, scored: TokenOutputs) -> Tensor:
        loss = self.gamma * self.forget_loss(scored, reference)
        if self.entropy is None:
            return loss
        entropies = scored.sum_by_example(scored.entropy)[:: self.together]  # without the added examples
        token_count = sum(len(example.answer) for example in scored.batch[:: self.together])
        return loss + self.entropy.forget * entropies.contiguous().sum() / token_count

    def _compute_retain_term(self, reference: ReferenceModel, scored: TokenOutputs) -> Tensor:
        losses = [self.retain_loss(scored, reference)] if self.retains else []
        if self.entropy:
            losses.append(self.entropy.retain * scored.token_mean(scored.entropy))
        return torch.stack(losses).sum()

    def terms(
        self, forgotten: Sequence[Example], retained: Sequence[Example], reference: ReferenceModel
    ) -> list[LossTerm]:
        """Return the loss terms of one step, for a batch from each of the forget set and the retain set."""
        examples = self.forget_batch(forgotten, reference.job)
        terms = [LossTerm(examples, partial(self._compute_forget_term, reference), self.together)]
        if self._uses_retain_set:
            terms.append(LossTerm(retained, partial(self._compute_retain_term, reference)))
        return terms

    @property
    def _uses_retain_set(self) -> bool:
        return self.retains or self.entropy is not None

    def _count_steps(self, job: CausalLMJob) -> int:
        batch_size = job.trainer.config.batch_size
        if job.budget is None:
            return max(MIN_STEPS, math.ceil(self.epochs * len(job.forgotten) / batch_size))
        retain_tokens = count_batch_tokens(job.retained, batch_size) if self._uses_retain_set else 0.0
        forget_tokens = self.together * count_batch_tokens(job.forgotten, batch_size)
        tokens = forget_tokens + retain_tokens + count_anchor_tokens(job)
        step_count = math.floor(job.allowance / (4 / 3 * tokens))  # the reference model may score each token too
        if step_count < 1:
            raise InputError(
                f"A budget of {job.budget:g} epochs does not pay for one training step, so nothing would be "
                "unlearned. Raise or omit `budget`."
            )
        return step_count

    def run(self, job: CausalLMJob) -> Outcome[Any]:
        config, reference, step_count = job.trainer.config, ReferenceModel(job), self._count_steps(job)
        model, rate = copy_for_training(job.model, config), self.rate
        if rate is None:
            rate = DEFAULT_RATE_FRACTION * scale_learning_rate(model, estimate_learning_rate(job.model, job.base))
        traces: dict[str, Trace] = {"forgotten": [], "retained": []}

        def iterate_steps() -> Iterator[list[LossTerm]]:
            batches = (iterate_batches(examples, config.batch_size) for examples in (job.forgotten, job.retained))
            anchor_terms = iterate_anchor_terms(job, reference)
            for step, anchor, forgotten, retained in zip(range(step_count), anchor_terms, *batches, strict=False):
                pairs = zip(self.terms(forgotten, retained, reference), traces.values(), strict=False)
                yield [replace(term, loss=_trace_confidence(term.loss, step, trace)) for term, trace in pairs] + anchor

        scorer, rates = job.create_scorer(model), get_peak_learning_rates(model, rate)
        job.trainer.train(scorer, rates, iterate_steps(), step_count, "Forgetting", self.layer_read(job), clip=True)
        confidence = {name: points for name, trace in traces.items() if (points := _summarize_trace(trace))}
        return Outcome(model, {"steps": step_count, "rate": rate, "confidence": confidence})


def _trace_confidence(compute_loss: LossFunction, step: int, trace: Trace) -> LossFunction:
    def compute_traced_loss(scored: TokenOutputs) -> Tensor:
        loss = compute_loss(scored)
        trace.append((step, float(scored.log_probabilities.detach().amax(1).exp().mean())))
        return loss

    return compute_traced_loss


def _summarize_trace(trace: Trace) -> list[float]:
    """Return the mean over all ranks' micro-batches in each of TRACE_POINT_COUNT intervals of the training."""
    entries = sorted(chain.from_iterable(get_distributed_context().all_gather_object(trace)), key=itemgetter(0))
    intervals = np.array_split(np.array([value for _, value in entries]), TRACE_POINT_COUNT)
    return [round(float(interval.mean()), 3) for interval in intervals if len(interval)]
