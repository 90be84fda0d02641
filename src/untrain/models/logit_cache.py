"""Logits that both the selection of a recipe and the audit need, so that each record is scored once."""

import numpy as np
import torch
from torch import Tensor

from untrain.data.dataset import RecordIndices, Records
from untrain.models.classifier import Classifier
from untrain.models.weights import compute_weights_digest, get_tensor_state


class LogitCache:
    """For models of one architecture. The key is the digest of the weights, so a changed model is scored again."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, int], tuple[RecordIndices, Tensor]] = {}

    def predict_logits(self, model: Classifier, records: Records, indices: RecordIndices) -> Tensor:
        """Return what `model.predict_logits` does. `records` must outlive this cache."""
        key = compute_weights_digest(get_tensor_state(model.module)), id(records)
        known_indices, logits = self._entries.get(key, (np.empty(0, np.int64), torch.empty(0, model.class_count)))
        if len(new_indices := np.setdiff1d(indices, known_indices)):
            known_indices = np.concatenate([known_indices, new_indices])
            logits = torch.cat([logits, model.predict_logits(records, new_indices)])
            self._entries[key] = known_indices, logits
        order = known_indices.argsort()
        return logits[order[np.searchsorted(known_indices, indices, sorter=order)]]
