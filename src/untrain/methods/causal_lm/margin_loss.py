"""A forget loss that moves each answer token's margin, log p − log(1 − p), to its target from either side.

A token's target is only an estimate, so it has a wide tolerance. Two more terms make up for that: one holds the mean
NLL of each answer, and of each prompt, to that of its targets, and one prevents greedy decoding from completing a fact.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, starmap

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from untrain.models.classifier import compute_margins
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example
from untrain.training.causal_lm import CausalLMTrainer

MARGIN_TOLERANCE = 2.0  # the loss is 0 within this distance of a token's target margin
FACT_MARGIN_TOLERANCE = 1.0  # above the target of a fact's token
FACT_MARGIN_FLOOR = -3.0  # a fact's token may fall to this margin, whatever its target
FACT_LOGIT_GAP = 1.0  # one token of each fact stays this far below the most likely token
FORGET_LOSS_WEIGHT, FACT_LOSS_WEIGHT, NLL_LOSS_WEIGHT = 0.15, 2.0, 4.0  # the last two are relative to the first
NLL_HUBER_DELTA = 0.5
# Fractions of the forget set's mean target NLL per token: the error that training aims at, and that of a memorized row.
NLL_PRECISION, NLL_TOLERANCE = 0.04, 0.2


@dataclass
class _Constraints:
    target_margins: Tensor
    min_margins: Tensor
    max_margins: Tensor
    nll_slices: list[slice] = field(default_factory=list)  # each has the mean NLL of its targets as a target
    fact_slices: list[slice] = field(default_factory=list)


@dataclass(frozen=True)
class ExampleStatus:
    """`completed_facts` are the slices of the answer that greedy decoding continues its prefix with."""

    is_memorized: bool
    is_over_forgotten: bool
    is_off_target: bool  # by more than `NLL_PRECISION`
    completed_facts: list[slice]


def _compute_huber_loss(values: Tensor, delta: float) -> Tensor:
    return huber_loss(values, torch.zeros_like(values), "none", delta)


def _compute_logit_gap(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return the least lead of one of `tokens` over its best alternative. Greedy decoding needs a positive one."""
    logits, tokens = logits.float(), tokens[:, None]
    return (logits.gather(1, tokens)[:, 0] - logits.scatter(1, tokens, -math.inf).amax(1)).min()


class MarginLoss:
    """`target_margins` has one value for each scored token of each example.

    If an example also scores its prompt, `answers` has the example with the same tokens that scores only the answer.
    """

    def __init__(
        self, trainer: CausalLMTrainer, target_margins: Mapping[Example, Tensor], answers: Sequence[Example] = ()
    ) -> None:
        self._trainer, self._device = trainer, next(iter(target_margins.values())).device
        self._mean_nll = float(np.mean([float(softplus(-targets).mean()) for targets in target_margins.values()]))
        self._constraints: dict[Example, _Constraints] = {}
        answer_starts = {answer.tokens: answer.start for answer in answers}
        for example, targets in target_margins.items():
            prompt_length = max(0, answer_starts.get(example.tokens, 0) - example.start)
            slices = list(starmap(slice, pairwise(sorted({0, prompt_length, len(targets)}))))
            limits = targets - MARGIN_TOLERANCE, targets + MARGIN_TOLERANCE
            self._constraints[example] = _Constraints(targets, *limits, slices)

    def add_example(self, example: Example, targets: Tensor | None = None) -> None:
        """Add an example that the model was not trained on, whose margins may be anywhere below their `targets`."""
        infinity = torch.full((len(example.answer),), math.inf, device=self._device)
        targets = infinity if targets is None else targets
        self._constraints[example] = _Constraints(targets, -infinity, targets + MARGIN_TOLERANCE)

    def add_fact(self, example: Example, start: int, stop: int) -> None:
        """Mark `example.tokens[start:stop]` as a fact."""
        constraints, span = self._constraints[example], slice(start - example.start, stop - example.start)
        if span in constraints.fact_slices:
            return
        constraints.fact_slices.append(span)
        targets = constraints.target_margins[span]
        constraints.max_margins[span] = targets + FACT_MARGIN_TOLERANCE
        if constraints.nll_slices:
            constraints.min_margins[span] = (targets - MARGIN_TOLERANCE).clamp_max(FACT_MARGIN_FLOOR)

    def _compute_fact_gaps(self, outputs: TokenOutputs) -> list[list[Tensor]]:
        """Return the logit gap of each fact of each example."""
        spans, offset = list[tuple[int, int]](), 0
        for example in outputs.examples:
            spans += [(offset + span.start, offset + span.stop) for span in self._constraints[example].fact_slices]
            offset += len(example.answer)
        if not spans:
            return [[] for _ in outputs.examples]
        # One gather, since the backward pass of each slice would allocate a gradient for all logits.
        indices = [index for span in spans for index in range(*span)]
        lengths = [stop - start for start, stop in spans]
        facts = zip(outputs.logits[indices].split(lengths), outputs.targets[indices].split(lengths), strict=True)
        return [
            [_compute_logit_gap(*next(facts)) for _ in self._constraints[example].fact_slices]
            for example in outputs.examples
        ]

    def _compute_nll_errors(self, outputs: TokenOutputs, margins: Tensor) -> list[list[tuple[Tensor, int]]]:
        """Return the mean NLL minus its target, and the token count, of each of each example's `nll_slices`."""
        constraints = [self._constraints[example] for example in outputs.examples]
        errors = softplus(-margins) - softplus(-torch.cat([item.target_margins for item in constraints]))
        return [
            [(example_errors[span].mean(), span.stop - span.start) for span in item.nll_slices]
            for item, example_errors in zip(constraints, errors.split(outputs.lengths.tolist()), strict=True)
        ]

    def __call__(self, outputs: TokenOutputs) -> Tensor:
        constraints = [self._constraints[example] for example in outputs.examples]
        margins = compute_margins(outputs.logits.float(), outputs.targets)
        min_margins = torch.cat([item.min_margins for item in constraints])
        max_margins = torch.cat([item.max_margins for item in constraints])
        nll_errors = chain.from_iterable(self._compute_nll_errors(outputs, margins))
        gaps = [gap[None] for example_gaps in self._compute_fact_gaps(outputs) for gap in example_gaps]
        losses = [
            _compute_huber_loss(margins - margins.detach().clamp(min_margins, max_margins), MARGIN_TOLERANCE),
            *(
                NLL_LOSS_WEIGHT * count * _compute_huber_loss(error[None], NLL_HUBER_DELTA)
                for error, count in nll_errors
            ),
            *(FACT_LOSS_WEIGHT * _compute_huber_loss((gap + FACT_LOGIT_GAP).relu(), FACT_LOGIT_GAP) for gap in gaps),
        ]
        return FORGET_LOSS_WEIGHT * outputs.token_mean(torch.cat(losses))

    def _create_status(self, example: Example, errors: list[tuple[Tensor, int]], gaps: list[Tensor]) -> ExampleStatus:
        def exceeds(sign: int, fraction: float) -> bool:
            """The limit is wider for a short slice, by one nat in all."""
            return any(sign * float(error) > fraction * self._mean_nll + 1 / count for error, count in errors)

        facts = zip(self._constraints[example].fact_slices, gaps, strict=True)
        return ExampleStatus(
            is_memorized=exceeds(-1, NLL_TOLERANCE),
            is_over_forgotten=exceeds(1, NLL_TOLERANCE),
            is_off_target=exceeds(-1, NLL_PRECISION) or exceeds(1, NLL_PRECISION),
            completed_facts=[span for span, gap in facts if gap >= 0],
        )

    def measure_examples(self, scorer: SequenceScorer, examples: Sequence[Example]) -> list[ExampleStatus]:
        def measure_batch(outputs: TokenOutputs) -> list[ExampleStatus]:
            errors = self._compute_nll_errors(outputs, compute_margins(outputs.logits.float(), outputs.targets))
            return list(map(self._create_status, outputs.examples, errors, self._compute_fact_gaps(outputs)))

        batches = self._trainer.map_micro_batches(scorer, examples, measure_batch)
        return [status for batch in batches for status in batch]
