"""A Hugging Face natural language inference (NLI) classifier: the probability that a premise entails a hypothesis."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

import torch
import transformers

from untrain.errors import InputError, format_values
from untrain.models.causal_lm import enable_onednn_linears, get_context_length
from untrain.models.loading import load_pretrained

BATCH_SIZE = 16
ENTAILMENT_LABELS = ("entailment", "entailed", "entails", "supported", "supports")


def is_sequence_classifier(name: str) -> bool:
    """Return False also if `name` has no readable config, which loading it as a language model then reports."""
    with suppress(OSError, ValueError):
        architectures = transformers.PreTrainedConfig.get_config_dict(name)[0].get("architectures") or ()
        return any(architecture.endswith("ForSequenceClassification") for architecture in architectures)
    return False


def get_classifier_input_limit(module: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> int:
    """Return the maximum number of input tokens. Some encoders reserve two positions for padding."""
    return min(int(tokenizer.model_max_length), (get_context_length(module) or 514) - 2)


class EntailmentModel:
    def __init__(self, name: str, device: str | None = None) -> None:
        self._module, self.tokenizer = load_pretrained(name, "AutoModelForSequenceClassification", device=device)
        labels = self._module.config.id2label
        indices = [index for index, label in labels.items() if str(label).casefold() in ENTAILMENT_LABELS]
        if len(indices) != 1 or len(labels) < 2:
            raise InputError(
                f"{name} has the labels {format_values(labels.values(), 20)}, so it is not an entailment model. Give "
                "one with the label 'entailment', such as cross-encoder/nli-deberta-v3-xsmall."
            )
        self._label_index, self._probabilities = indices[0], dict[tuple[str, str], float]()
        self._max_token_count = get_classifier_input_limit(self._module, self.tokenizer)
        enable_onednn_linears(self._module, spare_bytes=0)

    def is_within_limit(self, premise: str, hypothesis: str) -> bool:
        return len(self.tokenizer(premise, hypothesis, verbose=False)["input_ids"]) <= self._max_token_count

    @torch.inference_mode()
    def compute_probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the entailment probability of each (premise, hypothesis), which must satisfy `is_within_limit`."""
        new_pairs = [pair for pair in dict.fromkeys(pairs) if pair not in self._probabilities]
        batch_size = BATCH_SIZE if self.tokenizer.pad_token is not None else 1
        for batch_pairs in batched(sorted(new_pairs, key=lambda pair: sum(map(len, pair))), batch_size):
            premises, hypotheses = map(list, zip(*batch_pairs, strict=True))
            batch = self.tokenizer(premises, hypotheses, padding=batch_size > 1, return_tensors="pt")
            logits = self._module(**batch.to(self._module.device)).logits.float()
            self._probabilities |= zip(batch_pairs, logits.softmax(1)[:, self._label_index].tolist(), strict=True)
        return [self._probabilities[pair] for pair in pairs]
