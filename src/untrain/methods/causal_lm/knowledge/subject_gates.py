"""Subject gates: MLP neurons that are rewritten to activate on one subject's last token, and on no other token.

A linear edit also responds to similar names, and the responses to several subjects add up. A neuron's activation
function is a threshold, so the output of a gate is 0 on those names however large its trained output vector is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from untrain.methods.causal_lm.knowledge.subject_edits import attach_edit, select_output_layers
from untrain.methods.causal_lm.knowledge.subject_tokens import LabeledSample, LayerObserver, compute_median_rms
from untrain.methods.causal_lm.low_rank import LowRankEdit
from untrain.models.copies import Linear, count_inputs, get_decoder_blocks, get_weight_matrix
from untrain.parallel.distributed import get_distributed_context

GATE_DEPTHS = (0.12, 0.25)  # fractions of the number of blocks; a lower block cannot yet distinguish names of two words
MAX_GATE_FRACTION = 0.05  # of an MLP's neurons
SUBJECT_MARGIN, OTHER_MARGIN = 0.7, 1.3  # of the classifier's score, above and below 0
GATE_SLOPE = 20.0  # the pre-activation for a score of 1
CLASSIFIER_PENALTY, CLASSIFIER_RIDGE, CLASSIFIER_ITERATIONS = 10.0, 0.15, 60
COMPENSATION_RIDGE = 0.05
MIN_RELATIVE_ENERGY = 1e-2  # of the median feature, for the ridge of a feature that the sample rarely activates


@dataclass(frozen=True)
class MlpLayers:
    """The layers of one MLP, by their names in the model. `up_name` is None without a multiplicative gate.

    If `gate_name` equals `up_name`, the layer's first half of outputs is the gate's.
    """

    gate_name: str
    up_name: str | None
    down_name: str


def _find_mlp_layers(model: Any, down_name: str) -> MlpLayers | None:
    """Return None unless the layer `down_name` is the output of a known kind of MLP whose layers are all trainable."""
    parent_name, down_layer = down_name.rpartition(".")[0], model.get_submodule(down_name)
    siblings = {
        name: layer
        for name, layer in model.get_submodule(parent_name).named_children()
        if isinstance(layer, Linear) and layer is not down_layer
    }
    if not all(layer.weight.requires_grad for layer in siblings.values()):
        return None
    if siblings.keys() == {"gate_proj", "up_proj"}:
        return MlpLayers(f"{parent_name}.gate_proj", f"{parent_name}.up_proj", down_name)
    if siblings.keys() == {"gate_up_proj"}:
        return MlpLayers(f"{parent_name}.gate_up_proj", f"{parent_name}.gate_up_proj", down_name)
    if [len(get_weight_matrix(layer)) for layer in siblings.values()] == [count_inputs(down_layer)]:
        return MlpLayers(f"{parent_name}.{next(iter(siblings))}", None, down_name)
    return None


def select_gate_layers(model: Any, subject_count: int) -> list[MlpLayers]:
    """Return the MLPs at `GATE_DEPTHS` that are dense, trainable and wide enough for `subject_count` gates."""
    block_indices = dict.fromkeys(int(depth * len(get_decoder_blocks(model))) for depth in GATE_DEPTHS)
    return [
        layers
        for name in select_output_layers(model, list(block_indices))
        if subject_count <= MAX_GATE_FRACTION * count_inputs(model.get_submodule(name))
        and (layers := _find_mlp_layers(model, name))
    ]


def _add_ridge(moment: Tensor, ridge: float) -> Tensor:
    energy = moment.diag()
    return moment + torch.diag(ridge * (energy + MIN_RELATIVE_ENERGY * energy.median()).clamp_min(1e-12))


def fit_classifiers(inputs: Tensor, is_subject: Tensor) -> Tensor:
    """Return a linear SVM without a bias for each column of `is_subject`: [subjects, features].

    The loss is the squared hinge, and the penalty is on the weights for whitened `inputs`.
    """
    factor = torch.linalg.cholesky(_add_ridge(inputs.T @ inputs / len(inputs), CLASSIFIER_RIDGE))
    whitened = torch.linalg.solve_triangular(factor.T, inputs, upper=True, left=False)
    signs, margins = torch.where(is_subject, 1.0, -1.0), torch.where(is_subject, SUBJECT_MARGIN, OTHER_MARGIN)
    weights = inputs.new_zeros(is_subject.shape[1], inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=CLASSIFIER_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        violations = (margins - signs * (whitened @ weights.T)).relu()
        loss: Tensor = violations.square().sum() + CLASSIFIER_PENALTY * weights.square().sum()
        (weights.grad,) = torch.autograd.grad(loss, weights)
        return loss.detach()

    optimizer.step(compute_loss)
    classifiers: Tensor = torch.linalg.solve_triangular(factor, weights.detach(), upper=False, left=False)
    return classifiers


def prune_neurons(weight: Tensor, moment: Tensor, is_candidate: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the `count` least salient candidates, and `weight` with zeros in their columns.

    The other candidates' columns take over their outputs by least squares, as in Optimal Brain Surgeon. `moment` is
    the second moment of the inputs of `weight`.
    """
    candidates = is_candidate.nonzero()[:, 0]
    columns, moment = weight[:, candidates].float(), moment[candidates][:, candidates]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_add_ridge(moment, COMPENSATION_RIDGE)))
    pruned = (columns.square().sum(0) / inverse.diag()).argsort(stable=True)[:count]
    columns -= columns[:, pruned] @ torch.linalg.solve(inverse[pruned][:, pruned], inverse[pruned])
    columns[:, pruned] = 0
    return candidates[pruned], weight.index_copy(1, candidates, columns.to(weight.dtype))


@dataclass
class _MlpStatistics:
    """An MLP's inputs with their labels, and the second moment of its neurons' activations."""

    moment: Tensor
    inputs: list[Tensor] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)
    output_rms: float = 0.0

    def add_inputs(self, inputs: Tensor, _: Tensor, labels: Tensor) -> None:
        self.inputs.append(inputs)
        self.labels.append(labels)

    def add_activations(self, activations: Tensor, outputs: Tensor, _: Tensor) -> None:
        self.moment.addmm_(activations.T, activations)
        self.output_rms = self.output_rms or compute_median_rms(outputs)


@torch.no_grad()
def _write_gates(model: Any, layers: MlpLayers, statistics: _MlpStatistics, subject_count: int) -> Tensor:
    """Turn one neuron for each subject into a gate whose output vector is 0. Return the neurons' indices."""
    modules = {name: model.get_submodule(name) for name in vars(layers).values() if name}
    for module in modules.values():
        module.weight.data = module.weight.data.clone()  # the storage may be the caller's
    gate, down = (get_weight_matrix(modules[name]) for name in (layers.gate_name, layers.down_name))
    inputs, neuron_count = torch.cat(statistics.inputs), down.shape[1]
    is_subject = torch.cat(statistics.labels)[:, None] == torch.arange(subject_count, device=inputs.device)
    # The gates of earlier requests are inactive on this sample. Pruning one would restore its subject's facts.
    is_candidate = gate[:neuron_count].float() @ inputs.mean(0) > -GATE_SLOPE / 2
    indices, pruned_weight = prune_neurons(down, statistics.moment, is_candidate, subject_count)
    down.copy_(pruned_weight)
    gate[indices] = (GATE_SLOPE * fit_classifiers(inputs, is_subject)).to(gate.dtype)
    if layers.up_name:  # its output is about 1 on the subject's tokens
        means = is_subject.float().T @ inputs / is_subject.sum(0).clamp_min(1)[:, None]
        up = get_weight_matrix(modules[layers.up_name])[-neuron_count:]
        up[indices] = (means / means.square().sum(1, keepdim=True).clamp_min(1e-12)).to(up.dtype)
    get_distributed_context().broadcast_tensors(module.weight for module in modules.values())
    return indices


def attach_subject_gates(model: Any, mlps: Sequence[MlpLayers], sample: LabeledSample) -> dict[str, LowRankEdit]:
    """Write gates into `mlps`, and replace their output layers with edits whose `delta` is the gates' output."""
    statistics, observers, edits = {}, dict[str, LayerObserver](), {}
    for layers in mlps:
        neuron_count = count_inputs(model.get_submodule(layers.down_name))
        statistics[layers] = _MlpStatistics(torch.zeros(neuron_count, neuron_count, device=sample.scorer.device))
        observers[layers.gate_name] = statistics[layers].add_inputs
        observers[layers.down_name] = statistics[layers].add_activations
    sample.observe_layers(observers)
    for layers, item in statistics.items():
        indices = _write_gates(model, layers, item, sample.subject_count)
        directions = torch.nn.functional.one_hot(indices, len(item.moment)) / (GATE_SLOPE * SUBJECT_MARGIN)
        edits[layers.down_name] = attach_edit(model, layers.down_name, directions, item.output_rms)
    return edits
