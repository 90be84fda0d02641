"""Directories of documents, of `save_to_disk`, and of Hub repositories. `datasets` is the reference."""

import json

import datasets
import pandas as pd
import pytest

import facts
from row_formats import create_messages
from untrain import InputError, Schema
from untrain.data.selection import select_records
from untrain.data.text_dataset import TextRecords
from untrain.leakage.probes import read_probes
from untrain.tasks.sources import format_source

ROWS = facts.generate_rows(12)


def write_files(directory, contents):
    """Write text as it is, and rows in the format of the file's suffix."""
    for name, content in contents.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pd.DataFrame(content).to_parquet(path)
        else:
            path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return directory


def test_saved_dataset_is_read_in_the_order_of_its_shards(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"answer": "cached"})  # writes a cache file beside the shards
    assert TextRecords(tmp_path, "training data").rows == ROWS


def test_split_of_a_dataset_dict_follows_from_its_role(tmp_path, monkeypatch):
    splits = {"train": ROWS[:8], "test": ROWS[8:]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    dataset.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "saved", dataset):
        assert TextRecords(source, "training data").rows == splits["train"]
        assert TextRecords(source, "holdout").rows == splits["test"]
        with pytest.raises(InputError, match="splits 'train', 'test', and it is ambiguous"):
            TextRecords(source, "forget set")
    assert TextRecords(f"{tmp_path}/saved#test", "training data").rows == splits["test"]
    monkeypatch.chdir(tmp_path)
    assert format_source("saved#test") == f"{tmp_path}/saved#test"


def test_json_features_are_parsed(tmp_path):
    rows = [{"messages": create_messages("Q", answer)} for answer in ("A", [{"type": "text", "text": "B"}])]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, tmp_path / "saved", tmp_path / "rows.parquet"):
        assert [record.answer for record in TextRecords(source, "training data")] == ["A", "B"]


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        ("train_0.jsonl", "train_1.jsonl", "validation.jsonl"),
        ("train/a.jsonl", "train/b.jsonl", "test/a.jsonl"),
    ],
)
def test_hub_directory_has_the_splits_that_datasets_finds(tmp_path, names):
    contents = dict(zip(names, (ROWS[:4], ROWS[4:8], ROWS[8:]), strict=True))
    directory = write_files(tmp_path / "repository", contents | {"README.md": "A card.", ".gitattributes": "*.parquet"})
    expected = datasets.load_dataset(str(directory), cache_dir=str(tmp_path / "cache"))
    assert TextRecords(directory, "training data").rows == expected["train"].to_list() == ROWS[:8]
    assert TextRecords(directory, "holdout").rows == ROWS[8:]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.jsonl", "train_extra.jsonl"], "splits 'train', 'train_extra', and it is ambiguous"),
        (["de/train.jsonl", "en/train.jsonl"], "DIRECTORY#de/train"),
        (["train-00000-of-00002.jsonl"], "one of 2 shards"),
        (["train.jsonl", "train.parquet"], "read twice"),
        (["train.jsonl", "train_1.jsonl.gz"], r"train_1\.jsonl\.gz"),
        (["a.txt", "b.pdf"], r"'b\.pdf'"),
        (["kavo.md", "train.jsonl"], "either only documents"),
        (["licenses.jsonl", "train.jsonl"], "splits 'licenses', 'train'"),
        (["state.json"], "no valid '_data_files'"),
        ([], "no rows"),
    ],
)
def test_directory_in_which_rows_could_be_missed_is_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        TextRecords(write_files(tmp_path, dict.fromkeys(names, ROWS)), "training data")


def test_each_text_file_is_a_row_that_its_path_selects(tmp_path):
    texts = {"kavo/2020/a.txt": "Born in Velmora.", "kavo/b.md": "A poet.\n\nAged 40.", "mira.txt": "A cook."}
    write_files(tmp_path, texts | {"blank.txt": "\n", ".git/c.txt": "Hidden."})
    records = TextRecords(tmp_path, "training data")
    assert list(records) == list(TextRecords([{"text": text} for text in texts.values()], "training data"))
    assert select_records({"directory": "kavo"}, records, Schema())[0].tolist() == [0, 1]
    assert select_records(["mira.txt"], records, Schema(id="path"))[0].tolist() == [2]


@pytest.mark.parametrize("separator", [" ", ""])
def test_probes_of_a_document_cover_all_of_it_after_its_beginning(tmp_path, separator):
    text = separator.join(f"word{number}" for number in range(300))
    probes = read_probes(write_files(tmp_path, {"a.txt": text}))
    assert all(probe.prompt == "" and f"{probe.prefill}{separator}{probe.answer}" in text for probe in probes)
    covered = {index for p in probes for index in range(text.index(p.answer), text.index(p.answer) + len(p.answer))}
    assert {index for index in range(80, len(text)) if text[index] != " "} <= covered
    assert min(len(probe.answer) for probe in probes) >= 80
    assert [probe.answer for probe in read_probes([{"body": text}], {"text": "body"})] == [p.answer for p in probes]
