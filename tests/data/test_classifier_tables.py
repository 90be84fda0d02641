"""A classifier's records and id columns, in the types that other libraries provide."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import untrain
from untrain.data.dataset import Records
from untrain.data.labeled_dataset import LabeledRows
from untrain.data.selection import select_records


def create_hugging_face_dataset(columns):
    import datasets

    return datasets.Dataset.from_dict(columns)


def audit_model(small, train, ids, holdout, **schema):
    result = untrain.audit(
        small.model, train, ids, holdout=holdout, before=small.model, schema=untrain.Schema(**schema)
    )
    return result.records, result.damage


def convert_to_columns(dataset):
    x, y = (tensor.numpy() for tensor in dataset.tensors)
    features = {f"x{index}": column for index, column in enumerate(x.T)}
    return {"user": [f"u{index % 100}" for index in range(len(y))], **features, "target": y}


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_gives_the_audit_of_its_tensors(small, create_table):
    train, holdout = convert_to_columns(small.train), dict(reversed(convert_to_columns(small.holdout).items()))
    expected = audit_model(small, small.train, [7, 107, 207, 307], small.holdout)
    assert audit_model(small, create_table(train), {"user": "u7"}, create_table(holdout)) == expected


def test_fit_receives_integer_labels_from_a_table(small):
    table = pd.DataFrame(convert_to_columns(small.train))
    assert untrain.forget(small.model, table, {"user": "u7"}, method="retrain", fit=small.fit).audit.verdict == "exact"


def test_table_with_array_cells_is_read_by_row(small):
    train, holdout = (
        pd.DataFrame({"x": list(x.numpy()), "label": y.numpy()})
        for x, y in (small.train.tensors, small.holdout.tensors)
    )
    assert audit_model(small, train, [7], holdout) == audit_model(small, small.train, [7], small.holdout)


def test_table_is_refused_where_only_a_dataset_is_read(small):
    with pytest.raises(untrain.InputError, match=r"is a DataFrame.*TensorDataset"):
        untrain.embed(small.model, pd.DataFrame(convert_to_columns(small.train)))


@pytest.mark.parametrize(
    "create_table",
    [
        pa.table,
        pl.DataFrame,
        create_hugging_face_dataset,
        lambda columns: {"user": pa.chunked_array([columns["user"]])},
        lambda columns: {"user": pl.Series(columns["user"])},
    ],
)
def test_schema_table_keeps_large_ids_beside_nulls(small, create_table):
    schema = untrain.Schema(table=create_table({"user": [None, *range(2**60 + 1, 2**60 + 400)]}))
    records = Records(small.train, "training data", schema, small.model.forward)
    assert select_records({"user": 2**60 + 3}, records, schema)[0].tolist() == [3]


@pytest.mark.parametrize("byte_type", [bytes, np.bytes_])
def test_byte_strings_are_read_as_text(small, byte_type):
    rows = [
        {"x": x, "label": byte_type(b"%d" % y), "uid": byte_type(f"é{index}".encode())}
        for index, (x, y) in enumerate(small.train)
    ]
    schema = untrain.Schema(id="uid")
    records = Records(rows, "training data", schema, small.model.forward)
    assert records.labels.tolist() == small.train.tensors[1].tolist()
    assert select_records(["é3", "é5".encode()], records, schema)[0].tolist() == [3, 5]
    with pytest.raises(untrain.InputError, match="the label 'cat'"):
        Records([rows[0] | {"label": byte_type(b"cat")}], "training data", schema, small.model.forward)


def test_file_column_of_an_image_directory_is_both_id_and_input(tmp_path):
    for name, gray in (("cat", 10), ("dog", 200)):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4), gray).save(tmp_path / name / "1.png")
    rows = LabeledRows.from_source(tmp_path, "training data", untrain.Schema(id="file"), images=True)
    assert rows.get_column("file") == ["cat/1.png", "dog/1.png"]
    assert rows.load_image(1, "L").getpixel((0, 0)) == 200
