"""RepSelect (Sondej, Yang and Mahdi, 2026): one ascent step on the MLP matrices, without their principal directions.

For each matrix, G is the gradient of the forget set's NLL, and U·diag(S)·Vᵀ is the truncated SVD of that of the retain
set. With D = diag(1 − (min S / S)^power), the update is (I − U·D·Uᵀ)·G·(I − V·D·Vᵀ).

The authors' optional first stage, which fine-tunes a temporary adapter to elicit the forget set, is not implemented.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from untrain.errors import InputError, validate_integer
from untrain.methods.base import Outcome, validate_positive
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.models.copies import copy_for_inference, get_decoder_blocks, to_plain_model
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example, count_tokens, take_token_budget
from untrain.parallel.distributed import get_distributed_context
from untrain.training.causal_lm import LossTerm, compute_forward_cost

MLP_NAME_PATTERN = re.compile(r"\.(mlp|ffn|feed_?forward|block_sparse_moe|fc1|fc2)\.")
ROUTER_OR_BIAS_PATTERN = re.compile(r"\.(router|gate)\.|bias$")
MAX_RANK_FRACTION = 2 / 3  # of a matrix's shorter side; its last singular values can be 0
MIN_SINGULAR_VALUE_RATIO = 1e-4  # of the largest; a gradient on few tokens has a low rank
MIN_RETAIN_TOKENS, GUARD_TOKEN_COUNT = 4096, 1024
STRENGTH_RANGE, BISECTION_STEPS = (1e-4, 1.0), 8


def shrink_principal_directions(gradient: Tensor, reference: Tensor, rank: int, power: float) -> Tensor:
    """Shrink `gradient` along the top `rank` singular vectors of `reference`. Both are [..., rows, columns]."""
    rank = min(rank, max(1, int(MAX_RANK_FRACTION * min(reference.shape[-2:]))))
    left, values, right = torch.linalg.svd(reference, full_matrices=False)
    left, values, right = left[..., :rank], values[..., None, :rank], right[..., :rank, :].mT
    floor = torch.maximum(values[..., -1:], MIN_SINGULAR_VALUE_RATIO * values[..., :1])
    removed_fractions = torch.where(values > floor, 1 - (floor / values) ** power, 0.0)  # [..., 1, rank]
    gradient = gradient - (left * removed_fractions) @ (left.mT @ gradient)
    result: Tensor = gradient - (gradient @ right * removed_fractions) @ right.mT
    return result


def _select_mlp_weights(model: Any) -> list[nn.Parameter]:
    """Return the trainable MLP matrices. Those of fused experts are [experts, rows, columns]."""
    weights = [
        weight
        for name, weight in get_decoder_blocks(model).named_parameters()
        if weight.requires_grad and weight.ndim > 1
        if MLP_NAME_PATTERN.search(name) and not ROUTER_OR_BIAS_PATTERN.search(name)
    ]
    if not weights:
        raise InputError(
            "repselect updates MLP matrices, but the model's blocks have no trainable one. Call requires_grad_() on "
            "them, or use the method npo."
        )
    return weights


def _compute_gradients(
    job: CausalLMJob, scorer: SequenceScorer, examples: Sequence[Example], weights: Sequence[Tensor]
) -> list[Tensor]:
    job.trainer.compute_gradients(scorer, [LossTerm(examples)], weights)
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return gradients


def _compute_total_norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(float(tensor.detach().norm()) for tensor in tensors))


class ScaledUpdate:
    """Adds a multiple of `directions` to the `weights` of `model`, in place."""

    def __init__(self, model: Any, weights: Sequence[Tensor], directions: Sequence[Tensor]) -> None:
        self.model, self._weights, self._directions = model, weights, directions
        self._step_size, direction_norm = 0.0, _compute_total_norm(directions)
        self._unit_step_size = _compute_total_norm(weights) / direction_norm if direction_norm else 0.0

    @torch.no_grad()
    def set_strength(self, strength: float) -> None:
        """Set the norm of the update to `strength` times that of the original weights."""
        step_size = strength * self._unit_step_size
        for weight, direction in zip(self._weights, self._directions, strict=True):
            weight.add_(direction, alpha=step_size - self._step_size)
        self._step_size = step_size


def _compute_answer_probabilities(outputs: TokenOutputs) -> Tensor:
    return (-outputs.sum_by_example(outputs.nll) / outputs.lengths).exp().cpu()


def _search_strength(job: CausalLMJob, update: ScaledUpdate, examples: Sequence[Example]) -> float:
    """Bisect for the largest strength that lowers the mean answer probability of `examples` by `max_damage` at most."""
    scorer = job.create_scorer(update.model)

    def compute_probability(strength: float) -> float:
        update.set_strength(strength)
        return float(torch.cat(job.trainer.map_micro_batches(scorer, examples, _compute_answer_probabilities)).mean())

    min_probability, (low, high) = (1 - job.max_damage) * compute_probability(0.0), STRENGTH_RANGE
    for _ in range(BISECTION_STEPS):
        strength = math.sqrt(low * high)
        low, high = (strength, high) if compute_probability(strength) >= min_probability else (low, strength)
    return low


@dataclass(frozen=True)
class RepSelect:
    """One gradient ascent step on the MLP matrices, shrunk along the top singular vectors on both sides of each.

    Attributes:
        strength: The norm of the update, relative to that of the matrices. By default the largest that lowers the
            probability of retained answers by at most `max_damage`.
        rank: The number of singular vectors, up to two thirds of a matrix's shorter side.
        power: The component along a singular vector with value S is multiplied by (min S / S) to this power.
        source: The set whose gradient gives the singular vectors.
    """

    strength: float | None = None
    rank: int = 512
    power: float = 2.0
    source: Literal["retain", "forget"] = "retain"

    name: ClassVar[str] = "repselect"
    needs: ClassVar[tuple[str, ...]] = ("tokenizer",)
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_positive(self, power=self.power, **({} if self.strength is None else {"strength": self.strength}))
        validate_integer("rank", self.rank, 1)
        if self.source not in ("retain", "forget"):
            raise InputError(f"source={self.source!r} of repselect is unknown. Pass 'retain' or 'forget'.")

    def _select_retained_examples(self, job: CausalLMJob) -> Sequence[Example]:
        token_count = max(MIN_RETAIN_TOKENS, count_tokens(job.forgotten))
        return take_token_budget(job.retained, token_count) if self.source == "retain" else []

    def compute_update(self, job: CausalLMJob) -> ScaledUpdate:
        """Return the update at strength 0, on a copy of the model that shares all other weights."""
        model = copy_for_inference(to_plain_model(job.model))
        weights = _select_mlp_weights(model)
        model.requires_grad_(False)
        for weight in weights:
            weight.requires_grad_().data = weight.data.to(torch.float32, copy=True)
        scorer, retained = job.create_scorer(model), self._select_retained_examples(job)
        directions = _compute_gradients(job, scorer, job.forgotten, weights)
        references = _compute_gradients(job, scorer, retained, weights) if retained else directions
        for direction, reference in zip(directions, references, strict=True):
            direction.copy_(shrink_principal_directions(direction, reference, self.rank, self.power))
        get_distributed_context().broadcast_tensors(directions)
        return ScaledUpdate(model, weights, directions)

    def run(self, job: CausalLMJob) -> Outcome[Any]:
        if not job.trainer.config.merge:
            raise InputError("repselect updates the weights directly, so merge=False has no adapter to keep. Omit it.")
        # These come from the other end of the retain set than the rows of the gradient, which the update spares most.
        guard_examples = take_token_budget(job.retained[::-1], GUARD_TOKEN_COUNT) if self.strength is None else []
        cost = count_tokens([*job.forgotten, *self._select_retained_examples(job)])
        if (total_cost := cost + (BISECTION_STEPS + 1) * compute_forward_cost(guard_examples)) > job.allowance:
            raise InputError(
                f"A budget of {job.budget:g} epochs does not pay for repselect, which takes "
                f"{total_cost / job.tokens_per_epoch:.2f}. Raise or omit `budget`."
            )
        update = self.compute_update(job)
        strength = _search_strength(job, update, guard_examples) if self.strength is None else self.strength
        update.set_strength(strength)
        return Outcome(update.model, {"strength": strength})
