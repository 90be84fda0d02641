"""Near duplicates of forget records count as retained copies; ordinary neighbours do not."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, make_blobs, make_moons
from torch import nn
from torch.utils.data import TensorDataset

import untrain
from untrain.data.dataset import Records
from untrain.data.near_duplicates import NearDuplicateFinder

DIGITS = (load_digits().data / 16).astype(np.float32)


def read_records(inputs, collate=None):
    rows = [(torch.as_tensor(row), 0) for row in inputs]
    return Records(rows, "training data", untrain.Schema(collate=collate), nn.Linear(1, 1).forward)


def find_duplicates(inputs, query_count, *, collate=None, texts=None):
    finder = NearDuplicateFinder(read_records(inputs, collate), texts=texts and [[texts]])
    return finder.find_among(np.arange(query_count), np.arange(len(inputs)))


def add_noise(values, scale):
    return values + np.random.default_rng(0).normal(0, scale, values.shape).astype(np.float32)


def encode_jpeg(row):
    file = io.BytesIO()
    Image.fromarray((255 * row.reshape(8, 8)).round().astype(np.uint8)).save(file, "JPEG", quality=95)
    return np.asarray(Image.open(file), np.float32).reshape(-1) / 255


def make_census(row_count=3000):
    """Return rows of few categories, an age and one continuous column, so that many differ in a single value."""
    generator = np.random.default_rng(0)
    categories = [np.eye(size)[generator.binomial(size - 1, 0.2, row_count)] for size in (2, 5, 8, 12)]
    numbers = generator.integers(20, 40, row_count), generator.integers(10_000, 500_000, row_count)
    return np.column_stack([*categories, *numbers]).astype(np.float32)


DATASETS = {
    "digits": lambda: DIGITS,
    "census": make_census,
    "categories": lambda: make_census()[:, :-1],
    "two dimensions": lambda: make_moons(2000, noise=0.1, random_state=0)[0].astype(np.float32),
    "small clusters": lambda: make_blobs(1000, 20, centers=50, random_state=0)[0].astype(np.float32),
    "surface": lambda: np.tanh(add_noise(np.zeros((2000, 2)), 1) @ add_noise(np.zeros((2, 50)), 1)).astype(np.float32),
    "category codes": lambda: np.random.default_rng(0).binomial(4, 0.2, (2000, 8)),
}


@pytest.mark.parametrize("name", DATASETS)
def test_ordinary_neighbours_are_not_near_duplicates(name):
    assert not any(find_duplicates(DATASETS[name](), 400))


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("digits", lambda rows: rows + 1e-6),
        ("digits", lambda rows: add_noise(rows, 0.02)),
        ("digits", lambda rows: np.floor(255 * rows) / 255),
        ("digits", lambda rows: np.array([encode_jpeg(row) for row in rows])),
        ("census", lambda rows: add_noise(rows, 1e-3)),
        ("two dimensions", lambda rows: rows.astype(np.float16).astype(np.float32)),
        ("small clusters", lambda rows: add_noise(rows, 1e-2)),
    ],
)
def test_transformed_copies_are_found(name, transform):
    rows = DATASETS[name]()
    for index, duplicates in enumerate(find_duplicates([*rows, *transform(rows[:20])], 20)):
        assert len(rows) + index in duplicates
        assert min(duplicates) >= len(rows)


@pytest.mark.parametrize("copy_count", [3, 25, 50, 200])
def test_every_one_of_many_copies_is_found(copy_count):
    copies = add_noise(np.repeat(DIGITS[:1], copy_count, 0), 1e-6)
    assert find_duplicates([*DIGITS[:500], *copies], 1) == [list(range(500, 500 + copy_count))]


def pad_tokens(rows):
    tokens, labels = zip(*rows, strict=True)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


@pytest.mark.parametrize("is_padded", [False, True])
def test_token_sequences_with_one_edit_are_found(is_padded):
    generator = np.random.default_rng(0)
    rows = [generator.integers(1, 100, generator.integers(8, 20)) for _ in range(300)]
    rows += [np.append(100, rows[0][1:]), np.delete(rows[1], 4), np.append(rows[2], 7)]
    rows = [np.pad(row, (0, 30 - len(row))) for row in rows] if is_padded else rows
    assert find_duplicates(rows, 4, collate=None if is_padded else pad_tokens) == [[300], [301], [302], []]


def test_texts_are_compared_without_case_and_whitespace():
    texts = [
        "My credit card has not arrived",
        "Please send the statement for March to my new address in Leeds, since I moved there last week",
        "我的信用卡上个星期在机场被人偷走了请帮我挂失",
        "Block my card",
        "my  CREDITCARD has not arrived.",
        "Please send the statement for April to my new address in Leeds, since I moved there last week",
        "我的信用卡上个星期在商场被人偷走了请帮我挂失",
        "Unblock my card",
    ]
    assert find_duplicates(np.arange(8)[:, None], 4, texts=texts) == [[4], [5], [6], []]


def test_one_changed_word_is_ordinary_where_the_data_has_many_such_pairs():
    words = np.random.default_rng(0).integers(1000, size=(100, 8))
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    for pair_count, expected in ((1, [[100]]), (20, [[]])):
        edited = [f"{text} please" for text in texts[:pair_count]]
        assert find_duplicates(np.arange(100 + pair_count)[:, None], 1, texts=texts + edited) == expected


@pytest.mark.parametrize("has_fit", [False, True])
def test_exact_verdict_requires_forgetting_near_duplicates(small, has_fit):
    x, y = small.train.tensors
    train = TensorDataset(torch.cat([x, x[:2].half().float()]), torch.cat([y, y[:1], (y[1:2] + 1) % 4]))
    arguments = {"holdout": small.holdout, "method": "retrain", "fit": small.fit if has_fit else None}
    model = small.fit(train, 0)
    with pytest.warns(untrain.UntrainWarning, match="copies of 2 records"):
        result = untrain.forget(model, train, [0, 1, 2], **arguments)
    assert result.audit.verdict == "inconclusive"
    assert [record.copy_retained for record in result.receipt.records] == [True, True, False]
    result = untrain.forget(model, train, [0, 1, 2], options=untrain.Options(take_copies=True), **arguments)
    assert (result.audit.verdict, len(result.receipt.records)) == ("exact", 5)


def test_near_duplicates_of_the_request_are_excluded_from_the_holdout(small):
    copies = small.train.tensors[0][:5] + 1e-5, small.train.tensors[1][:5]
    holdout = TensorDataset(*map(torch.cat, zip(copies, small.holdout.tensors, strict=True)))
    expected, actual = (
        untrain.audit(small.model, small.train, range(5), holdout=data, before=small.model)
        for data in (small.holdout, holdout)
    )
    assert actual.damage == expected.damage
    assert "Left out of the holdout: 5 near duplicates of the request." in actual.result.notes


def test_text_in_another_letter_case_is_a_copy_under_a_cased_tokenizer():
    import tokenizers
    import transformers

    texts = [f"order {index} is late" for index in range(20)] + ["ORDER  3 IS LATE"]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(["[PAD]", *" ".join(texts).split()]))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(texts)]
    with pytest.warns(untrain.UntrainWarning):
        audit = untrain.audit(model, rows, [3, 4], tokenizer=tokenizer)
    assert audit.result.scope.with_retained_copies == 1
    assert any("rows at 20 " in note for note in audit.result.notes)
