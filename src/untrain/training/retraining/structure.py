"""What a module's structure allows the built-in retraining: its frozen tensors, its obstacles, and its recipes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from untrain.errors import format_count, format_values
from untrain.models.classifier import Classifier
from untrain.models.constant_tensors import is_data_independent
from untrain.models.initialization import WeightInitializer, get_norm_layers
from untrain.models.reinitialization import (
    find_gain_parameters,
    find_model_zoo_layer,
    is_dense_layer,
    list_resettable_buffers,
)
from untrain.models.tensor_sources import add_aliases, find_sourceless_tensors, has_equal_values
from untrain.training.retraining import pretrained, scratch
from untrain.training.retraining.classifier import RetrainingInputs
from untrain.training.retraining.clean_start import CleanStart

Settings = dict[str, Any]

MAX_SMALL_MODEL_WEIGHTS = 1_000_000  # up to here, a pretrained model may also be trained as if from scratch


def _has_pretrained_backbone(start: CleanStart) -> bool:
    """Return whether `base` has most of the weights of the dense layers before the last."""
    layers: list[tuple[str, Any]] = [pair for pair in start.model.module.named_modules() if is_dense_layer(pair[1])]
    sizes = {f"{name}.weight": layer.weight.numel() for name, layer in layers[:-1]}
    return 2 * sum(size for name, size in sizes.items() if name in start.pretrained_names) > sum(sizes.values())


@dataclass(frozen=True)
class RetrainingStructure:
    """`model` is the original, and `copies` has the source of each of its tensors that copies another."""

    model: Classifier
    initializer: WeightInitializer
    copies: dict[str, str]

    def _is_frozen(self, name: str) -> bool:
        weight, base = self.model.module.get_parameter(name), self.initializer.base
        if weight.requires_grad or name in self.copies:
            return False
        if name in base:  # a weight that differs from `base` was trained before it was frozen
            return has_equal_values(weight, base[name])
        return bool(self.model.trainable()) or is_data_independent(weight.detach())  # else frozen for inference

    @cached_property
    def settings(self) -> Settings:
        """The settings that describe the model, which all of its recipes share."""
        module, base = self.model.module, self.initializer.base
        return {
            "frozen": [name for name, _ in module.named_parameters() if self._is_frozen(name)],
            "frozen_norms": [
                name
                for name, layer in get_norm_layers(self.model).items()
                if has_equal_values(layer.get_buffer("running_var"), base.get(f"{name}.running_var"))
            ],
            "gains": [name for name in find_gain_parameters(module) if name not in base],
            "copies": self.copies,
            "channels_last": self.model.channels_last,
            **({"gpu_optimized": True} if self.model.gpu_optimized else {}),
        }

    def _list_new_parameters(self) -> set[str]:
        module, fixed_names = self.model.module, {*self.initializer.base, *self.settings["frozen"]}
        return dict(module.named_parameters()).keys() - add_aliases(module, fixed_names)

    def find_missing_base(self) -> str | None:
        if (layer := find_model_zoo_layer(self.model.module, self._list_new_parameters())) is None:
            return None
        remedy = self.initializer.base_hint or (
            "Pass the model that training started from, pretrained or newly constructed, as `base` (--base)."
        )
        return f"A {type(layer).__name__} is usually pretrained, and a new initialization would lose that. {remedy}"

    def find_sourceless_tensors(self) -> str | None:
        module, base = self.model.module, self.initializer.base
        replaced_names = {*self._list_new_parameters(), *list_resettable_buffers(module), *self.copies}
        loadable_names = module.state_dict().keys() & {*dict(module.named_parameters()), *dict(module.named_buffers())}
        replaced_names |= loadable_names & base.keys()
        if not (names := find_sourceless_tensors(module, replaced_names, base)):
            return None
        remedy = self.initializer.base_hint or (
            "Pass as `base` (--base) a pretrained or newly constructed model whose values were not computed from the "
            "forget set, or call requires_grad_() on the weights that were trained."
        )
        return (
            f"Training would not replace {format_count(len(names), 'frozen tensor')} that may have been computed from "
            f"the forget set: {format_values(names, 3)}. {remedy}"
        )

    def list_recipes(
        self, inputs: RetrainingInputs, class_weighting: Any, max_cost: float, rate: float = scratch.RATE
    ) -> list[Settings]:
        """Return the recipes whose first round costs at most `max_cost` records, in the order of trial."""
        start, _ = inputs.create_start(self.settings | {"class_weighting": class_weighting})
        if not start.model.trainable():
            return []
        has_backbone, recipes = _has_pretrained_backbone(start), list[Settings]()
        if has_backbone:
            recipes += [{"strategy": "pretrained", **recipe} for recipe in pretrained.list_recipes(start, max_cost)]
        weight_count = sum(weight.numel() for weight in start.model.module.parameters())
        if not has_backbone or weight_count <= MAX_SMALL_MODEL_WEIGHTS:
            recipes += [{"strategy": "scratch", **recipe} for recipe in scratch.list_recipes(start, max_cost, rate)]
        return [recipe | self.settings for recipe in recipes]
