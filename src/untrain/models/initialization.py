"""Initial weights that are independent of the training data: the base model's if available, otherwise random."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from untrain.errors import InputError, format_values
from untrain.models.classifier import Classifier
from untrain.models.reinitialization import reset_layers
from untrain.models.tensor_sources import collect_all_tensors
from untrain.models.weights import StateDict, get_tensor_state

MIN_UPDATE_SCALE = 0.01


def compute_rms(tensor: Tensor) -> float:
    return float(tensor.detach().float().square().mean().sqrt())


def _extend_embedding(table: Tensor, weight: Tensor) -> Tensor:
    """Append the mean row of `table` for each token that was added to the embedding `weight` before fine-tuning."""
    if table.ndim != 2 or table.shape[1] != weight.shape[1] or not len(weight) / 2 <= len(table) < len(weight):
        return table
    return torch.cat([table, table.float().mean(0).to(table).expand(len(weight) - len(table), -1)])


def match_base_tensors(module: nn.Module, base: object) -> dict[str, Tensor]:
    """Return the tensors of `base`, a module or a state_dict, by their names in `module`."""
    if isinstance(base, nn.Module | Mapping):
        tensors = base.state_dict() if isinstance(base, nn.Module) else base
        if lazy_names := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
            raise InputError(
                f"`base` has lazy tensors without a shape: {format_values(lazy_names, 3)}. Call it once in eval mode, "
                "on any batch, to initialize them."
            )
    base_state = collect_all_tensors(base) if isinstance(base, nn.Module) else base
    if not isinstance(base_state, Mapping):
        raise InputError(f"`base` is a {type(base).__name__}. Pass the pretrained nn.Module or its state_dict.")
    state = collect_all_tensors(module)
    base_tensors = {name: tensor for name, tensor in base_state.items() if isinstance(tensor, Tensor)}
    embeddings = (name for name, layer in module.named_modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    embedding_names = {f"{name}.weight" for name in embeddings} & state.keys()

    def match_prefix(prefix: str) -> dict[str, Tensor]:
        renamed = {f"{prefix}.{name}".lstrip("."): tensor for name, tensor in base_tensors.items()}
        renamed |= {name: _extend_embedding(renamed[name], state[name]) for name in embedding_names & renamed.keys()}
        return {name: tensor for name, tensor in renamed.items() if name in state and state[name].shape == tensor.shape}

    # The base may be the whole model, or the backbone inside it.
    candidates = (match_prefix(prefix) for prefix, _ in module.named_modules())
    matched = max(candidates, key=lambda tensors: sum(tensor.numel() for tensor in tensors.values()))
    if 2 * len(matched) < len(base_state) or not matched:
        raise InputError(
            f"Only {len(matched)} of the {len(base_state)} tensors of `base` match the model by name and shape, "
            "so it is another architecture. Pass the model that fine-tuning started from."
        )
    return matched


@dataclass(frozen=True)
class WeightInitializer:
    """`base` contains the base model's tensors, keyed by their names in the model. It is empty without a base model."""

    base: StateDict
    base_hint: str | None = None  # a sentence that names the base model that the model's files suggest

    @classmethod
    def from_base(cls, model: Classifier, base: object) -> "WeightInitializer":
        if base is None:
            return cls({})
        state, matched = get_tensor_state(model.module), match_base_tensors(model.module, base)
        learned = model.trainable() or state  # the model may be frozen for inference
        if all(name in matched and torch.equal(matched[name].to(weight), weight) for name, weight in learned.items()):
            raise InputError(
                "`base` has the same weights as the model, so moving toward it would remove nothing. Fine-tuning "
                "changes a model in place: load the pretrained weights again, and pass those."
            )
        return cls(matched)

    @torch.no_grad()
    def create_untrained_copy(self, model: Classifier) -> Classifier:
        """Return a copy with reinitialized trainable weights and the base's buffers. Call it inside `use_seed`."""
        untrained = model.trainable_copy()
        trained = get_tensor_state(model.module)
        reset_layers(untrained.module, untrained.trainable())
        weights = untrained.trainable()
        initial_values = {
            name: self._get_initial_value(name, weight, trained[name]) for name, weight in weights.items()
        }
        untrained.module.load_state_dict(model.module.state_dict())
        buffers = dict(untrained.module.named_buffers())
        untrained.module.load_state_dict({name: self.base[name] for name in buffers if name in self.base}, strict=False)
        for name, weight in untrained.trainable().items():
            weight.copy_(initial_values[name])
        return replace(untrained, was_reset=True)

    def _get_initial_value(self, name: str, initial: Tensor, trained: Tensor) -> Tensor:
        if name in self.base:
            return self.base[name]
        if initial.isnan().any():
            return torch.randn_like(initial) * trained.std(correction=0) + trained.mean()
        # A layer's default can be far wider than the model's own scheme: nn.Embedding's is 50 times BERT's.
        is_too_wide = initial.ndim > 1 and compute_rms(initial) > compute_rms(trained)
        return initial * (compute_rms(trained) / compute_rms(initial) if is_too_wide else 1.0)

    def compute_update_scales(self, model: Classifier) -> dict[str, float]:
        """Return the RMS change of each trainable tensor in training. Learning rates are proportional to it."""
        return {
            name: compute_rms(weight - self.base[name].to(weight))
            if name in self.base
            else max(MIN_UPDATE_SCALE, compute_rms(weight))
            for name, weight in model.trainable().items()
        }

    def find_frozen_norm_layers(self, model: Classifier) -> frozenset[str]:
        """Return the frozen BatchNorm layers whose running statistics are not known to differ from the base's."""

        def has_changed(name: str, layer: nn.Module) -> bool:
            initial, current = self.base.get(f"{name}.running_mean"), layer.get_buffer("running_mean")
            return initial is not None and not torch.equal(initial.to(current), current)

        return frozenset(
            name
            for name, layer in get_norm_layers(model).items()
            if layer.affine and not any(p.requires_grad for p in layer.parameters()) and not has_changed(name, layer)
        )


def get_norm_layers(model: Classifier) -> dict[str, nn.modules.batchnorm._NormBase]:
    """Return the normalization layers that track running statistics."""
    return {
        name: layer
        for name, layer in model.module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase) and layer.track_running_stats
    }
