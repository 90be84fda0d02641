"""Collate functions that reorder, filter or modify their batch."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

import untrain
from untrain.data.dataset import Records
from untrain.models.classifier import extract_features
from untrain.models.classifier_inspection import inspect_model

NAMES = ["a", "b", "c"]


class MeanEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(60, 8, padding_idx=0), nn.Linear(8, 3)

    def forward(self, tokens, lengths):
        return self.head(self.embedding(tokens).sum(1) / lengths[:, None])


class Recurrent(MeanEmbedding):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens, lengths):
        return self.head(self.gru(pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True))[1][0])


def make_rows(count, seed=0, label_type=int):
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=count).tolist()
    return [
        (torch.tensor(generator.integers(1, 30, generator.integers(6, 12)) + 15 * label), label_type(label))
        for label in labels
    ]


def pad_rows(rows):
    tokens, labels = zip(*rows, strict=True)
    class_indices = list(map(int, labels))
    return pad_sequence(tokens, batch_first=True), torch.tensor(list(map(len, tokens))), torch.tensor(class_indices)


def sort_by_length(rows):
    rows.sort(key=lambda row: len(row[0]), reverse=True)
    return pad_rows(rows)


def shuffle_rows(rows):
    return pad_rows(random.sample(rows, len(rows)))


def shuffle_with_own_generator(rows):
    return pad_rows(random.Random().sample(rows, len(rows)))


def sort_by_label(rows):
    return pad_rows(sorted(rows, key=lambda row: row[1]))


def encode_one_hot(rows):
    *inputs, labels = sort_by_length(rows)
    return *inputs, nn.functional.one_hot(labels, 3)


def map_names(collate):
    return lambda rows: collate([(tokens, NAMES.index(name)) for tokens, name in rows])


def read_classifier(rows, collate):
    torch.manual_seed(0)
    model = MeanEmbedding()
    records = Records(rows, "training data", untrain.Schema(collate=collate), model.forward)
    return inspect_model(model, records, "model"), records


@pytest.mark.parametrize(
    ("collate", "label_type"),
    [
        *((collate, int) for collate in (sort_by_length, shuffle_rows, shuffle_with_own_generator, sort_by_label)),
        *((map_names(collate), NAMES.__getitem__) for collate in (pad_rows, sort_by_length, shuffle_rows)),
        (sort_by_length, torch.tensor),
        (encode_one_hot, int),
        (lambda rows: pad_rows(rows[::-1]), np.uint8),
    ],
)
def test_outputs_are_paired_with_their_records(collate, label_type):
    rows = make_rows(70, label_type=label_type)
    classifier, records = read_classifier(rows, collate)
    tokens, lengths, labels = pad_rows(make_rows(70))
    expected = classifier.module(tokens, lengths).detach()
    for indices in (np.arange(70)[::-1].copy(), np.flatnonzero(labels == 1), np.array([5])):
        torch.testing.assert_close(classifier.predict_logits(records, indices), expected[indices])
        torch.testing.assert_close(
            classifier.module.head(extract_features(classifier, records, indices)), expected[indices]
        )
        batch = records.batch(indices, augment=True)
        torch.testing.assert_close(classifier.logits(batch.inputs), expected[batch.indices])
        assert batch.labels.equal(labels[batch.indices])


@pytest.mark.parametrize(
    ("collate", "label_type", "message"),
    [
        (lambda rows: pad_rows([row for row in rows if len(row[0]) > 6]), int, "for the record at position"),
        (lambda rows: pad_rows(rows * 2), int, "returns 2 labels"),
        (lambda rows: pad_rows(rows[:20]), int, "drops, repeats"),
        (map_names(lambda rows: pad_rows(rows[:20])), NAMES.__getitem__, "drops, repeats"),
        (map_names(shuffle_with_own_generator), NAMES.__getitem__, "irreproducibly"),
    ],
)
def test_unrecoverable_batches_are_refused(collate, label_type, message):
    def score_rows():
        classifier, records = read_classifier(make_rows(70, label_type=label_type), collate)
        classifier.predict_logits(records)

    with pytest.raises(untrain.InputError, match=f"collate function .*{message}"):
        score_rows()


def test_collate_that_pops_labels_leaves_the_dataset_unchanged():
    def pop_labels(rows):
        tokens, lengths, labels = pad_rows([(row["tokens"], row.pop("label")) for row in rows])
        return {"tokens": tokens, "lengths": lengths, "labels": labels}

    rows = [{"tokens": tokens, "label": label} for tokens, label in make_rows(20)]
    _, records = read_classifier(rows, pop_labels)
    assert records.labels.tolist() == [row["label"] for row in rows]


def test_sorted_batches_in_recording_influence_and_forgetting(tmp_path):
    torch.manual_seed(0)
    train, holdout, model = make_rows(160), make_rows(100, 1), MeanEmbedding()
    optimizer, seen = torch.optim.Adam(model.parameters(), 5e-2), []
    loader = DataLoader(train, 32, shuffle=True, collate_fn=sort_by_length)
    with untrain.record(model, optimizer, loader, tmp_path / "run") as run:
        for tokens, lengths, labels in run.loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens, lengths), labels).backward()
            optimizer.step()
            seen.append(sorted(row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)))
    ledger = untrain.Ledger(tmp_path / "run")
    assert [sorted(train[index][0].tolist() for index in ledger.records_in(step)) for step in range(5)] == seen

    expected, actual = (
        untrain.influence(model, train, holdout[:9], ledger=ledger, plain=True, schema=untrain.Schema(collate=collate))
        for collate in (pad_rows, shuffle_rows)
    )
    np.testing.assert_allclose(actual.values, expected.values, atol=2e-3 * np.abs(expected.values).max())

    schema, (tokens, lengths, labels) = untrain.Schema(collate=sort_by_length), sort_by_length(copy.copy(holdout))
    result = untrain.forget(Recurrent(), train, range(10), holdout=holdout, schema=schema, method="restart", budget=20)
    expected_accuracy = float((result.model(tokens, lengths).argmax(1) == labels).float().mean())
    assert result.damage.accuracy.after.value == pytest.approx(expected_accuracy)
    assert expected_accuracy > 0.7
