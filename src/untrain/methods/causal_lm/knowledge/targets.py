"""The loss of knowledge removal: distillation from the original model, and a limit on each fact's probability.

On an example about a forgotten subject, the teacher is the original model on the same text with an invented name in
the subject's place. On a retained example, it is the original model on the example itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
import torch
from torch import Tensor

from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example
from untrain.stats.answer_loss import compute_relative_drop, compute_whole_answer_drop
from untrain.training.causal_lm import CausalLMTrainer

TOP_TOKEN_COUNT = 32  # the teacher's other tokens form one class
TARGET_FACT_PROBABILITY = 0.002
GUESSABLE_FACT_PROBABILITY = 0.02  # under the teacher; above it, the teacher is ignored on the fact's tokens
FACT_LOSS_WEIGHT = 0.25  # for each nat above the target, where the mean KL divergence of a token has the weight 1


@dataclass(frozen=True, eq=False)
class TrainingExample:
    """`fact_slices` index `example.answer`. `teacher_example` is what the original model reads instead."""

    example: Example
    teacher_example: Example
    fact_slices: Sequence[slice] = ()
    subject: str = ""


@dataclass(frozen=True)
class _Target:
    token_ids: Tensor  # [answer tokens, top tokens]
    probabilities: Tensor  # [answer tokens, top tokens]
    weights: Tensor  # [answer tokens]
    fact_slices: Sequence[slice]
    teacher_nll: float  # of the whole answer


def _summarize_teacher(outputs: TokenOutputs) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return for each example the top tokens, their probabilities, and the NLL of its own tokens."""
    top = outputs.log_probabilities.topk(min(TOP_TOKEN_COUNT, outputs.logits.shape[1] - 1))
    columns = (values.cpu().split(outputs.lengths.tolist()) for values in (top.indices, top.values.exp(), outputs.nll))
    return list(zip(*columns, strict=True))


def _create_target(training_example: TrainingExample, token_ids: Tensor, probabilities: Tensor, nll: Tensor) -> _Target:
    """A token that the teacher's text lacks is part of the subject's name, and its target is itself."""
    answer, teacher_answer = training_example.example.answer, training_example.teacher_example.answer
    teacher_indices = torch.full((len(answer),), -1)
    for start, teacher_start, size in SequenceMatcher(None, answer, teacher_answer, False).get_matching_blocks():
        teacher_indices[start : start + size] = torch.arange(teacher_start, teacher_start + size)
    is_name, weights = teacher_indices < 0, torch.ones(len(answer))
    token_ids, probabilities = token_ids[teacher_indices], probabilities[teacher_indices]
    name_tokens = torch.tensor(answer)[is_name]
    token_ids[is_name] = name_tokens[:, None]
    probabilities[is_name] = torch.eye(probabilities.shape[1])[0]
    for fact_slice in training_example.fact_slices:
        if is_name[fact_slice].any() or -nll[teacher_indices[fact_slice]].sum() > math.log(GUESSABLE_FACT_PROBABILITY):
            weights[fact_slice] = 0
    return _Target(token_ids, probabilities, weights, training_example.fact_slices, float(nll.sum()))


class TeacherLoss:
    """A loss for `LossTerm` on any of `examples`. The teacher's outputs are computed once, here."""

    def __init__(self, trainer: CausalLMTrainer, teacher: SequenceScorer, examples: Sequence[TrainingExample]) -> None:
        self._trainer = trainer
        batches = trainer.map_micro_batches(teacher, [item.teacher_example for item in examples], _summarize_teacher)
        summaries = (summary for batch in batches for summary in batch)
        self._targets = {
            item.example: _create_target(item, *summary) for item, summary in zip(examples, summaries, strict=True)
        }

    def _compute_divergences(self, outputs: TokenOutputs) -> Tensor:
        """Return each token's weighted KL divergence from the teacher: [answer tokens]."""
        targets = [self._targets[example] for example in outputs.examples]
        token_ids, expected, weights = (
            torch.cat([getattr(target, name) for target in targets]).to(outputs.logits.device)
            for name in ("token_ids", "probabilities", "weights")
        )
        log_actual = outputs.log_probabilities.gather(1, token_ids)
        expected_rest = (1 - expected.sum(1)).clamp_min(0)
        log_actual_rest = (1 - (log_actual.exp() * (expected > 0)).sum(1)).clamp_min(1e-6).log()
        top_terms = (expected.xlogy(expected) - expected * log_actual).sum(1)
        return weights * (top_terms + expected_rest.xlogy(expected_rest) - expected_rest * log_actual_rest)

    def _compute_fact_log_probabilities(self, outputs: TokenOutputs) -> list[list[Tensor]]:
        rows = zip(outputs.examples, outputs.nll.split(outputs.lengths.tolist()), strict=True)
        return [[-nll[fact].sum() for fact in self._targets[example].fact_slices] for example, nll in rows]

    def compute_fact_loss(self, outputs: TokenOutputs) -> Tensor:
        """Return the part of the loss that penalizes facts above `TARGET_FACT_PROBABILITY`."""
        loss = 0 * outputs.nll.sum()  # has a gradient also in a batch without facts
        for log_probabilities in filter(None, self._compute_fact_log_probabilities(outputs)):
            excess = (torch.stack(log_probabilities) - math.log(TARGET_FACT_PROBABILITY)).relu()
            loss = loss + FACT_LOSS_WEIGHT * outputs.example_mean(excess) / math.sqrt(len(excess))
        return loss

    def __call__(self, outputs: TokenOutputs) -> Tensor:
        return outputs.token_mean(self._compute_divergences(outputs)) + self.compute_fact_loss(outputs)

    def compute_max_fact_probabilities(self, scorer: SequenceScorer, examples: Sequence[Example]) -> list[float]:
        """Return the probability of each example's most likely fact, or 0 if it has none."""

        def compute_maxima(outputs: TokenOutputs) -> list[float]:
            rows = self._compute_fact_log_probabilities(outputs)
            return [math.exp(max(map(float, row), default=-math.inf)) for row in rows]

        return [value for batch in self._trainer.map_micro_batches(scorer, examples, compute_maxima) for value in batch]

    def measure_drop(self, scorer: SequenceScorer, retained: Sequence[Example]) -> float:
        """Return the larger drop in the probability of a token or of a whole answer, as `max_damage` limits them."""
        batches = self._trainer.map_micro_batches(
            scorer, retained, lambda outputs: outputs.sum_by_example(outputs.nll).tolist()
        )
        before, after = np.array([self._targets[example].teacher_nll for example in retained]), np.concatenate(batches)
        lengths = np.array([len(example.answer) for example in retained])
        token_drop = compute_relative_drop(*(float(np.exp(-nll / lengths).mean()) for nll in (before, after)))
        return max(token_drop, compute_whole_answer_drop(before, after))
