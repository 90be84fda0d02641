import numpy as np
import pandas as pd
import pytest

from untrain import InputError
from untrain.data.dataset import read_dataset
from untrain.tables.ids import read_ids


@pytest.mark.parametrize(
    "content",
    [
        b"3\n17\n007\n",
        b"3\r\n17\r\n\r\n 007 ",
        b"\xef\xbb\xbfid\n3\n17\n007\n",
        "ID\r\n3\r\n17\r\n007\r\n".encode("utf-16"),
        b'id,reason\n3,"moved, asked"\n17,\n007,x\n',
        b"reason;id;\nx;3;\n;;\ny;17;\nz;007;\n",
    ],
)
def test_id_file_variants_give_the_same_ids(tmp_path, content):
    (tmp_path / "ids.csv").write_bytes(content)
    assert read_ids(tmp_path / "ids.csv", None) == ["3", "17", "007"]


def test_a_first_line_is_a_header_only_by_name(tmp_path):
    (tmp_path / "ids.txt").write_text("user\nNA\n")
    assert read_ids(tmp_path / "ids.txt", None) == ["user", "NA"]
    assert read_ids(tmp_path / "ids.txt", "user") == ["NA"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "3,4\n5,6\n", "one id on each line"),
        ("a.csv", "", "lists no id"),
        ("a.csv", "id,reason\n", "lists no id"),
        ("a.json", "{}", "as a list"),
        ("a.txt", "3,4,5", "one id on each line"),
    ],
)
def test_malformed_id_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_ids(tmp_path / name, None)


def read_training_set(path):
    return read_dataset(path, label=None, inputs=None, id_column="id", suffix="_train")


def test_every_format_gives_the_same_records(tmp_path):
    table = pd.DataFrame({"id": [7, 8], "a": [0.5, 1.5], "who": ["x", "y"], "b": [2, 3], "label": [1, 0]})
    table.to_csv(tmp_path / "t.csv", sep=";")  # with the index, in a column that has no name
    table.to_parquet(tmp_path / "t.parquet")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    np.savez(tmp_path / "t.npz", x_train=table[["a", "b"]].to_numpy(), y_train=[1, 0], who=["x", "y"])
    for path in tmp_path.iterdir():
        dataset, columns, _ = read_training_set(path)
        assert [tensor.tolist() for tensor in dataset.tensors] == [[[0.5, 2], [1.5, 3]], [1, 0]]
        assert list(columns["who"]) == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,label\n1,0\noops,1\n2,1\n", "Row 3 .* 'oops' in the column 'a'"),
        ("a;b;label\n1,500;1;0\n2,500;2;1\n", "Row 2 .* '1,500'"),
        ("a,b\n1,2\n", "no column 'label' in .* It has 'a', 'b'"),
        ("a,a,label\n1,2,0\n", "two columns named 'a'"),
        ("a,label\n1,0\n1,0,2\n", "Row 3 .* more cells"),
        ("", "no rows"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_training_set(tmp_path / "t.csv")
