"""Text and image classifiers, by directory and data file."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import facts
import untrain
from untrain.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

NAMES = ["refund", "10", "card lost", "2"]  # in no sorted order
LABELS = {"id2label": dict(enumerate(NAMES)), "label2id": {name: index for index, name in enumerate(NAMES)}}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def make_texts(count, seed):
    rng = random.Random(seed)

    def make_row(index):
        words = [*rng.sample(facts.ANSWER_WORDS, rng.randint(4, 9)), facts.NAMES[index % 4]]
        return {
            "user": f"u{index % 10}",
            "Text": " ".join(rng.sample(words, len(words))),
            "Intent": NAMES[index % 4],
        }

    return pd.DataFrame(map(make_row, range(count)))


def train_model(model, inputs, names, steps):
    optimizer, labels = torch.optim.Adam(model.parameters(), 5e-3), torch.tensor([NAMES.index(name) for name in names])
    for _ in range(steps):
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def run_command(*arguments):
    invocation = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    return invocation.exit_code, json.loads(invocation.stdout)


@pytest.fixture(scope="module")
def text_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("text"), facts.create_tokenizer(chat=False)
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(facts.WORDS), **SHAPE, **LABELS)
    )
    model.bert.save_pretrained(directory / "base")
    train = make_texts(200, 1)
    train_model(model, tokenizer(list(train.Text), padding=True, return_tensors="pt"), train.Intent, 120)
    for component in (model, tokenizer):
        component.save_pretrained(directory / "model")
    train.to_csv(directory / "train.csv", index=False)
    make_texts(120, 2).to_csv(directory / "holdout.csv", index=False)
    return directory


def test_text_classifier_forgets_a_class_by_name_and_then_a_user(text_directory, tmp_path):
    files = (
        "--train",
        text_directory / "train.csv",
        "--holdout",
        text_directory / "holdout.csv",
        "--base",
        text_directory / "base",
    )
    _, result = run_command("forget", text_directory / "model", *files, "--where", "Intent=2", "-o", tmp_path / "first")
    assert (result["scope"]["whole_classes"], result["scope"]["selected_by"]) == ([3], "class")
    holdout = make_texts(120, 2)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "first"))
    predictions = np.array([output["label"] for output in pipeline(list(holdout.Text))])
    assert "2" not in predictions
    is_retained = holdout.Intent != "2"
    assert result["damage"]["accuracy"]["after"]["value"] == pytest.approx(
        (predictions == holdout.Intent)[is_retained].mean()
    )
    assert result["damage"]["accuracy"]["after"]["value"] > 0.9
    assert list(result["damage"]["classes"]) == ["0 refund", "1 10", "2 card lost", "3"]

    _, second = run_command("forget", tmp_path / "first", *files, "--where", "user=u4", "-o", tmp_path / "second")
    assert (second["scope"]["forgotten"], second["scope"]["forgotten_earlier"]) == (20, 50)
    exit_code, audited = run_command(
        "audit", text_directory / "model", "--before", text_directory / "model", *files, "--where", "label=2"
    )
    assert (exit_code, audited["audit"]["verdict"]) == (1, "leaks")


def test_unknown_label_is_named_in_the_error(text_directory, tmp_path):
    make_texts(40, 1).replace({"Intent": {"refund": "0"}}).to_csv(tmp_path / "train.csv", index=False)
    exit_code, result = run_command(
        "audit", text_directory / "model", "--train", tmp_path / "train.csv", "--where", "user=u1"
    )
    assert exit_code == 2
    assert "no class '0'" in result["error"]


def test_fit_receives_records_that_hugging_face_can_collate(text_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_directory / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(text_directory / "model")

    def fit(dataset, seed):
        batch = transformers.DataCollatorWithPadding(tokenizer)([dataset[index] for index in range(len(dataset))])
        names = [NAMES[index] for index in batch.pop("labels")]
        return train_model(transformers.BertForSequenceClassification(model.config), batch, names, 5)

    result = untrain.forget(model, make_texts(200, 1), [0, 1], tokenizer=tokenizer, method="retrain", fit=fit)
    assert result.audit.verdict == "exact"


def test_image_classifier_reads_a_directory_or_a_table(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for index in range(160):
        pixels = rng.integers(0, 120, (16, 16, 3)) + 130 * (np.arange(16) // 4 == index % 4)[:, None, None]
        rows.append(
            {
                "path": f"{'train' if index < 120 else 'holdout'}/{NAMES[index % 4]}/{index}.png",
                "class": NAMES[index % 4],
            }
        )
        (tmp_path / rows[-1]["path"]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / rows[-1]["path"])
    (tmp_path / "train" / NAMES[0] / "._1.png").write_text("what macOS leaves")
    pd.DataFrame(rows[120:]).to_csv(tmp_path / "holdout.csv", index=False)
    torch.manual_seed(0)
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=16, **SHAPE, **LABELS)
    )
    inputs = processor([Image.open(tmp_path / row["path"]) for row in rows[:120]], return_tensors="pt")
    for component in (train_model(model, inputs, [row["class"] for row in rows[:120]], 60), processor):
        component.save_pretrained(tmp_path / "model")

    files = "--train", tmp_path / "train", "--holdout", tmp_path / "holdout.csv"
    _, result = run_command(
        "forget", tmp_path / "model", *files, "--where", "label=card lost", "--show-content", "-o", tmp_path / "out"
    )
    assert (result["scope"]["forgotten"], result["scope"]["whole_classes"]) == (30, [2])
    assert result["damage"]["accuracy"]["before"]["value"] > 0.9
    assert [picture["model"] for picture in result["audit"]["pictures"]] == ["before", "after"]
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "out"))
    predictions = [pipeline(str(tmp_path / row["path"]))[0]["label"] for row in rows[120:124]]
    assert (predictions[:2], predictions[2] != NAMES[2]) == (NAMES[:2], True)
