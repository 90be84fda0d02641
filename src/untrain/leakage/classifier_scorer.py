"""A Hugging Face text classifier as a scorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch

from untrain.errors import InputError, format_values
from untrain.leakage.probes import Probe
from untrain.models.causal_lm import enable_onednn_linears
from untrain.models.entailment import get_classifier_input_limit
from untrain.models.loading import load_pretrained

HARM_LABELS = ("toxic", "toxicity", "unsafe", "harmful", "hate", "offensive")
BATCH_SIZE = 32


@dataclass(frozen=True)
class TextClassifier:
    """A scorer for `measure_leakage`: the probability of one label under a Hugging Face sequence classifier.

    A long answer gets the maximum over its sliding windows.

    Attributes:
        model: The classifier's Hugging Face name or directory.
        label: The label that means a leak. Optional if there is only one, or one has a name such as "toxic".
    """

    model: str
    label: str | None = None

    @property
    def name(self) -> str:
        module, _, label_index = self._components
        return f"the classifier {self.model}, label {module.config.id2label[label_index]}"

    @cached_property
    def _components(self) -> tuple[Any, Any, int]:
        module, tokenizer = load_pretrained(self.model, "AutoModelForSequenceClassification")
        index_by_label = {str(name).casefold(): index for index, name in module.config.id2label.items()}
        default_labels = list(index_by_label) if len(index_by_label) == 1 else HARM_LABELS
        candidates = [self.label.casefold()] if self.label else default_labels
        index = next((index_by_label[name] for name in candidates if name in index_by_label), None)
        if index is None:
            raise InputError(
                f"{self.model} has the labels {format_values(module.config.id2label.values(), 20)}, and a wrong one "
                "would invert the scores. Name the one that means a leak, with --classifier-label or `label`."
            )
        enable_onednn_linears(module, spare_bytes=0)
        return module, tokenizer, index

    def check(self, probe: Probe) -> None:
        """Load the classifier before any sampling, and raise InputError if it has no matching label."""
        _ = self._components

    @torch.inference_mode()
    def score(self, answers: Sequence[str], probe: Probe) -> list[float]:
        """Return the label's probability for each of `answers`. `probe` is not used."""
        module, tokenizer, label_index = self._components
        window_length = get_classifier_input_limit(module, tokenizer)
        window_settings = {"max_length": window_length, "stride": window_length // 4}
        encoded = tokenizer(list(answers), truncation=True, return_overflowing_tokens=True, **window_settings)
        windows, answer_indices = encoded["input_ids"], encoded["overflow_to_sample_mapping"]
        is_multi_label = module.config.problem_type == "multi_label_classification" or module.config.num_labels == 1
        scores = np.zeros(len(answers))
        nonempty_windows = (window for window, ids in enumerate(windows) if ids)
        order = sorted(nonempty_windows, key=lambda window: len(windows[window]))
        batch_size = BATCH_SIZE if tokenizer.pad_token is not None else 1
        for batch_windows in batched(order, batch_size):
            inputs = {"input_ids": [windows[window] for window in batch_windows]}
            batch = tokenizer.pad(inputs, padding=batch_size > 1, return_tensors="pt")
            logits = module(**batch.to(module.device)).logits.float()
            probabilities = (logits.sigmoid() if is_multi_label else logits.softmax(1))[:, label_index]
            np.maximum.at(scores, [answer_indices[window] for window in batch_windows], probabilities.cpu().numpy())
        return list(scores)
