"""Steers an edit away from the output directions that the model's other predictions are sensitive to.

F = Σ ggᵀ is the Fisher information of a layer's output, where g is the gradient of the log-probability of sampled
tokens. Training an edit that is multiplied by (F + damping)^−½ follows the natural gradient on the output side.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.models.tokenization import Example, count_tokens

DAMPING = 0.2  # of the mean eigenvalue


def _invert_square_root(fisher: Tensor) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh(fisher / fisher.diag().mean().clamp_min(1e-30))
    whitening: Tensor = eigenvectors * (eigenvalues + DAMPING).rsqrt() @ eigenvectors.T
    return whitening.contiguous()


@torch.enable_grad()
def compute_output_whitening(
    job: CausalLMJob, model: Any, names: Sequence[str], examples: Sequence[Example]
) -> dict[str, Tensor]:
    """Return a symmetric [outputs, outputs] matrix for each layer in `names` that `examples` reach."""
    scorer, fishers, offsets = job.create_scorer(model), dict[str, Tensor](), dict[str, Tensor]()

    def add_offset(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        """The gradient of an offset of 0 is that of the output. Gradient checkpointing calls this twice."""
        return output + offsets.setdefault(name, torch.zeros_like(output, requires_grad=True))

    for name in names:
        scorer.module.get_submodule(name).register_forward_hook(partial(add_offset, name))
    job.trainer.spent += count_tokens(examples)
    for span in scorer.split_into_micro_batches(examples):
        offsets.clear()
        with job.trainer.autocast(scorer.device):
            logits = scorer.forward(examples[span])[0].float()
        # The CPU's generator gives the same tokens on every rank and device.
        thresholds = torch.rand(len(logits), 1).to(logits.device)
        tokens = torch.searchsorted(logits.detach().softmax(1).cumsum(1), thresholds).clamp_max(logits.shape[1] - 1)
        loss = nn.functional.cross_entropy(logits, tokens[:, 0], reduction="sum")
        for name, gradient in zip(offsets, torch.autograd.grad(loss, list(offsets.values())), strict=True):
            rows = gradient.flatten(0, -2).float()
            norms = rows.norm(dim=1, keepdim=True)
            rows = rows / norms.clamp_min(norms.median().clamp_min(1e-12))  # so that no few tokens dominate
            fishers[name] = rows.T @ rows + fishers.get(name, 0)
    return {name: _invert_square_root(fisher) for name, fisher in fishers.items()}
