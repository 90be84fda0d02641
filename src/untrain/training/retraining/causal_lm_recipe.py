"""The discrete settings that, with `base`, the retain set and a seed, determine a retrained language model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import msgspec

from untrain.data.text_dataset import ContextLayout
from untrain.errors import InputError, format_values, validate_integer
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import ExampleEncoder
from untrain.models.training_config import Training
from untrain.results import Document
from untrain.tables.readers import validate_template


@dataclass(frozen=True)
class CausalLMRecipe(Document):
    """Field names are the keys of a receipt's `recipe.settings`.

    Attributes:
        template, layout, scores_system_messages, scores_without_context: The fields of `ExampleEncoder`.
        trains_prompts: Whether the loss includes the prompts.
        training: `longest` is the window length, and `lora` the rank of the adapter that Adam trains.
        frozen_names: The parameters that keep the values of `base`.
        trains_embeddings: Whether Adam trains the token embeddings and the output head.
        preconditioned_rounds: The epochs of preconditioned descent on the upper blocks, which come first.
        adam_rounds: The rounds of Adam on all blocks. Each is twice as long as the previous one.
    """

    template: str | None
    layout: ContextLayout | None
    scores_system_messages: bool
    scores_without_context: bool
    trains_prompts: bool
    training: Training
    frozen_names: tuple[str, ...]
    trains_embeddings: bool
    preconditioned_rounds: int
    adam_rounds: int

    def __post_init__(self) -> None:
        validate_integer("preconditioned_rounds", self.preconditioned_rounds, 0)
        validate_integer("adam_rounds", self.adam_rounds, 0)
        if self.template is not None:
            validate_template(self.template)
        if self.preconditioned_rounds and self.training.lora and not self.training.merge:
            raise InputError(
                "The recipe keeps a LoRA adapter unmerged, and `preconditioned_rounds` would change the weights under "
                "it. Set `preconditioned_rounds` to 0, or `training.merge` to true."
            )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        remedy = "Pass the `recipe.settings` of a language model's receipt."
        if unknown := sorted(set(settings) - {field.name for field in fields(cls)}):
            raise InputError(f"The recipe has the unknown settings {format_values(unknown)}. {remedy}")
        try:
            return msgspec.convert(dict(settings), cls)
        except msgspec.ValidationError as error:
            raise InputError(f"The recipe is invalid: {error}. {remedy}") from error

    def create_encoder(self, model: LanguageModel) -> ExampleEncoder:
        return ExampleEncoder(
            model,
            self.template,
            self.training.longest,
            self.layout,
            self.scores_system_messages,
            self.scores_without_context,
        )
