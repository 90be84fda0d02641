"""Low-rank edits that change how the lower layers represent a subject, for a model that gets no subject gates.

For each subject and edited layer, a ridge regression gives a direction p with p·x ≈ 1 on the subject's last token and
0 on other tokens, for the layer's input x. The edit adds (p·x)·δ to the output, and only δ is trained. Every prompt
that names the subject gets the same δ, so the change carries over to wordings that were not trained on.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.methods.causal_lm.knowledge.subject_tokens import NO_SUBJECT, LabeledSample, compute_median_rms
from untrain.methods.causal_lm.low_rank import LowRankEdit
from untrain.models.copies import count_inputs, get_decoder_blocks, get_linear_layers, get_weight_matrix
from untrain.parallel.distributed import get_distributed_context

MAX_DEPTH, MAX_LAYER_COUNT = 0.27, 8  # the former is a fraction of the number of blocks
SUBJECT_WEIGHT = 30.0  # of all occurrences of one subject together, where any other token has the weight 1
RIDGE = 0.3  # of each feature's energy, with as many tokens as features


def select_output_layers(model: Any, block_indices: Sequence[int]) -> list[str]:
    """Return the name of the trainable layer with the most inputs in each of these blocks that has one.

    A layer must write to the residual stream and read every token, which a routed expert does not.
    """
    blocks, hidden_size = get_decoder_blocks(model), model.get_input_embeddings().weight.shape[1]
    names = {layer: name for name, layer in model.named_modules()}
    selected_names = []
    for index in block_indices:
        layers = [
            layer
            for layer in get_linear_layers(blocks[index])
            if layer.weight.requires_grad
            and len(get_weight_matrix(layer)) == hidden_size
            and "expert" not in names[layer]
        ]
        if layers:
            selected_names.append(names[max(reversed(layers), key=count_inputs)])
    return selected_names


def select_subject_layers(model: Any) -> list[str]:
    """Return the output layers of evenly spaced blocks up to `MAX_DEPTH`."""
    block_count = math.ceil(MAX_DEPTH * len(get_decoder_blocks(model)))
    indices = np.linspace(0, block_count - 1, min(MAX_LAYER_COUNT, block_count)).round().astype(int)
    return select_output_layers(model, indices.tolist())


class _SubjectRegression:
    """The sufficient statistics of one layer's regression. `subject_weights` weights each subject's tokens."""

    def __init__(self, input_count: int, subject_weights: Tensor) -> None:
        self.subject_weights = subject_weights
        self.moment = subject_weights.new_zeros(input_count, input_count)
        self.subject_sums = subject_weights.new_zeros(len(subject_weights), input_count)
        self.token_count = 0
        self.output_rms = 0.0

    def add_tokens(self, inputs: Tensor, outputs: Tensor, labels: Tensor) -> None:
        is_subject = labels != NO_SUBJECT
        weighted = inputs * torch.where(is_subject, self.subject_weights[labels], 1.0)[:, None]
        self.moment.addmm_(weighted.T, inputs)
        indicators = nn.functional.one_hot(labels[is_subject], len(self.subject_sums)).float()
        self.subject_sums.addmm_(indicators.T, weighted[is_subject])  # unlike index_add_, deterministic on a GPU
        self.token_count += len(inputs)
        self.output_rms = self.output_rms or compute_median_rms(outputs)

    def solve(self) -> Tensor:
        """Return one direction for each subject, with a mean response of 1 on its tokens: [subjects, inputs]."""
        energy = self.moment.diag()
        scale = (energy + 1e-3 * energy.mean()).rsqrt()  # the features' scales differ by orders of magnitude
        moment = self.moment * scale * scale[:, None]
        moment.diagonal().add_(float(np.clip(RIDGE * len(moment) / self.token_count, 2e-3, 0.5)))
        directions = torch.cholesky_solve((self.subject_sums * scale).T, torch.linalg.cholesky(moment)).T * scale
        responses = (directions * self.subject_sums).sum(1, keepdim=True) / SUBJECT_WEIGHT
        return directions / responses.clamp_min(1e-6)


def attach_subject_edits(model: Any, names: Sequence[str], sample: LabeledSample) -> dict[str, LowRankEdit]:
    """Replace the layers `names` with edits whose `delta` is 0."""
    labels = torch.cat(sample.batch_labels)
    subject_weights = SUBJECT_WEIGHT / torch.bincount(labels[labels >= 0], minlength=sample.subject_count).clamp_min(1)
    regressions = {name: _SubjectRegression(count_inputs(model.get_submodule(name)), subject_weights) for name in names}
    sample.observe_layers({name: regression.add_tokens for name, regression in regressions.items()})
    return {
        name: attach_edit(model, name, regression.solve(), regression.output_rms)
        for name, regression in regressions.items()
    }


def attach_edit(model: Any, name: str, directions: Tensor, output_rms: float) -> LowRankEdit:
    """Replace the layer `name` with an edit that has rank 0's `directions` and `output_rms`."""
    distributed = get_distributed_context()
    edit = LowRankEdit(model.get_submodule(name), directions, distributed.broadcast_object(output_rms))
    distributed.broadcast_tensors([edit.directions])
    model.set_submodule(name, edit)
    return edit
