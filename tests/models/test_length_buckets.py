"""Scoring records of different lengths."""

import numpy as np
import torch
from torch import nn

import untrain
from untrain.data.dataset import Records
from untrain.models.classifier import MAX_PADDING_FACTOR, Classifier


def collate_padded(rows):
    sequences, labels = zip(*rows, strict=True)
    return nn.utils.rnn.pad_sequence(list(sequences), batch_first=True), torch.tensor(labels)


def test_one_long_record_does_not_pad_the_others():
    torch.manual_seed(0)
    rows = [(torch.randint(1, 9, (length,)), length % 2) for length in [*range(4, 12), 200, *range(11, 3, -1)]]
    module, batches = nn.EmbeddingBag(9, 2, padding_idx=0), []
    records = Records(rows, "data", untrain.Schema(collate=collate_padded), module.forward)
    expected = torch.cat([module(tokens[None]) for tokens, _ in rows])
    module.register_forward_pre_hook(lambda _, args: batches.append(args[0]))

    logits = Classifier(module, 2).predict_logits(records, np.arange(len(rows)))

    torch.testing.assert_close(logits, expected)
    assert all(batch.shape[1] <= MAX_PADDING_FACTOR * batch.count_nonzero(1).min() for batch in batches)
