"""The published gradient methods that score only the forget set's own answers.

NLL is a mean over an answer's tokens, and r = log π(y|x) − log π_ref(y|x) is a sum over them.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, normalize

from untrain.errors import InputError
from untrain.methods.causal_lm.base import (
    CausalLMJob,
    ReferenceModel,
)
from untrain.methods.causal_lm.gradient import GradientMethod
from untrain.models.copies import (
    get_decoder_blocks,
)
from untrain.models.scoring import TokenOutputs
from untrain.training.causal_lm import compute_mean_nll


@dataclass(frozen=True)
class GD(GradientMethod):
    """Gradient difference: the forget term is −NLL. It has the settings of `GradientMethod`."""

    name: ClassVar[str] = "gd"

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        return -compute_mean_nll(scored)


@dataclass(frozen=True)
class GA(GD):
    """Gradient ascent: the forget term is −NLL, with no retain term. It has the settings of `GradientMethod`."""

    name: ClassVar[str] = "ga"
    retains: ClassVar[bool] = False


@dataclass(frozen=True)
class NPO(GradientMethod):
    """Negative preference optimization: −(2/β)·log σ(−β·r), where r is `reference.log_ratio`.

    Attributes:
        beta: The inverse temperature β.
    """

    beta: float = 0.1

    name: ClassVar[str] = "npo"

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        return -2 / self.beta * scored.example_mean(logsigmoid(-self.beta * reference.log_ratio(scored)))


@dataclass(frozen=True)
class SimNPO(GradientMethod):
    """NPO without a reference model: −(2/β)·log σ(β·(NLL − δ)), for each answer's mean NLL.

    Attributes:
        gamma: The weight of the forget term.
        beta: The inverse temperature β.
        delta: The margin δ.
    """

    gamma: float = 0.125
    beta: float = 4.5
    delta: float = 0.0

    name: ClassVar[str] = "simnpo"

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        nll = scored.sum_by_example(scored.nll) / scored.lengths
        return -2 / self.beta * scored.example_mean(logsigmoid(self.beta * (nll - self.delta)))


@dataclass(frozen=True)
class RMU(GradientMethod):
    """Representation misdirection: the MSE of a block's output to a fixed random vector.

    The retain term is the MSE to the original model's output.

    Attributes:
        layer: The block's index. By default at 7/16 of the depth, as in the TOFU setting.
        scale: The norm of the random vector.
    """

    layer: int | None = None
    scale: float = 2.0

    name: ClassVar[str] = "rmu"

    def layer_read(self, job: CausalLMJob) -> int:
        depth = len(get_decoder_blocks(job.model))
        if self.layer is not None and not 0 <= self.layer < depth:
            raise InputError(f"The model has no layer {self.layer}. Set the `layer` of rmu from 0 to {depth - 1}.")
        return depth * 7 // 16 if self.layer is None else self.layer

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        assert scored.hidden is not None
        direction = torch.rand(scored.hidden.shape[1], generator=torch.Generator().manual_seed(reference.job.seed))
        return _compute_hidden_mse(scored, self.scale * normalize(direction, dim=0).to(scored.hidden.device))

    def retain_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        original = reference.forward(scored.examples, self.layer_read(reference.job))[1]
        assert original is not None
        return _compute_hidden_mse(scored, original)


def _compute_hidden_mse(scored: TokenOutputs, target: Tensor) -> Tensor:
    assert scored.hidden is not None
    return scored.token_mean((scored.hidden.float() - target).square().mean(1))


@dataclass(frozen=True)
class UNDIAL(GradientMethod):
    """Self-distillation: cross-entropy to softmax(the original's logits − β·onehot), with no retain term.

    Attributes:
        beta: The amount β that is subtracted from the correct token's logit.
    """

    beta: float = 10.0

    name: ClassVar[str] = "undial"
    retains: ClassVar[bool] = False

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        logits = reference.forward(scored.examples)[0].float()
        logits[torch.arange(len(logits)), scored.targets] -= self.beta
        return scored.token_mean(cross_entropy(scored.logits.float(), logits.softmax(1), reduction="none"))
