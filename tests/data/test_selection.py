"""The records that a request selects are those that the user meant, or the request is refused."""

import pytest
import torch
from torch.utils.data import TensorDataset

import untrain
from untrain.data.selection import select_records
from untrain.data.text_dataset import TextRecords
from untrain.tables.ids import read_ids

ROW_COUNT = 8
ONE_BASED = {"id": range(1, ROW_COUNT + 1)}
USERS = {"user_id": [5, 5, 6, 6, 7, 7, 1, 2]}


def select_indices(ids, columns, id_column=None):
    rows = [
        {
            "question": f"Question {index}?",
            "answer": "Yes.",
            **{name: values[index] for name, values in columns.items()},
        }
        for index in range(ROW_COUNT)
    ]
    return select_records(ids, TextRecords(rows, "training data"), untrain.Schema(id=id_column))[0].tolist()


def select_from_file(directory, text, columns, id_column=None):
    path = directory / ("ids.json" if text.startswith("[") else "ids.csv")
    path.write_text(text)
    return select_indices(read_ids(path, id_column), columns, id_column)


@pytest.mark.parametrize(
    ("text", "columns", "id_column", "expected"),
    [
        ("id,User ID\n1,5\n2,7\n", USERS | ONE_BASED, "user_id", [0, 1, 4, 5]),
        ("USER-ID\n6\n", USERS, "user_id", [2, 3]),
        ('[{"id": 1, "userId": 6}]', USERS, "user_id", [2, 3]),
        ("6\n", USERS | ONE_BASED, "user_id", [2, 3]),
        ("id,reason\n6,moved\n", USERS, "user_id", [2, 3]),
        ("id\n1\n3\n", ONE_BASED, "id", [0, 2]),
        ("id\n1\n3\n", {}, None, [1, 3]),
        ("id\n1\n3\n", {"id": range(ROW_COUNT)}, None, [1, 3]),
        ("1\n3\n", {"uid": range(100, 108)}, None, [1, 3]),
        ("position\n1\n3\n", ONE_BASED, None, [1, 3]),
        ("1\n3\n", {"stars": [1, 2, 3, 4] * 2}, None, [1, 3]),
        ("id,question\n1,Question 1?\n", {}, None, [1]),
        (",id\n1,6\n2,7\n", USERS, "user_id", [2, 3, 4, 5]),
        ("position\n1\n2\n", USERS, "user_id", [1, 2]),
    ],
)
def test_ids_file_selects_the_named_records(tmp_path, text, columns, id_column, expected):
    assert select_from_file(tmp_path, text, columns, id_column) == expected


@pytest.mark.parametrize(
    ("text", "columns", "id_column", "message"),
    [
        ("id\n1\n3\n", ONE_BASED, None, "--id-column id"),
        ("1\n3\n", ONE_BASED, None, "--id-column id"),
        ("[1, 3]", ONE_BASED, None, "--id-column id"),
        ("5\n", USERS, None, "--id-column user_id"),
        ("id,User ID\n0,5\n", USERS, None, "--id-column user_id"),
        ("id\n1\n2\n", USERS | ONE_BASED, "user_id", "--id-column id"),
        ("index\n1\n2\n", USERS, "user_id", "may hold positions"),
        ("id,Customer No\n1,5\n", USERS, "user_id", "any of the columns"),
        ("id,User\n1,5\n", USERS, "user_id", "any of the columns"),
        ("id,Benutzer\n1,5\n", USERS, "user_id", "'id', 'Benutzer' .* different records"),
        ("id,question\n1,Question 0?\n", {}, None, "column 'question'"),
        ("1\n3\n", {"pk": range(1, 9)}, None, "--id-column pk"),
        ("id,position\n1,0\n", {}, None, "any of the columns"),
        ("ticket,user_id\nT1,5\nT2,\n", USERS, "user_id", "Row 3 .* no value"),
        ("[5, null]", USERS, "user_id", "lists null"),
    ],
)
def test_ambiguous_ids_file_is_refused(tmp_path, text, columns, id_column, message):
    with pytest.raises(untrain.InputError, match=message):
        select_from_file(tmp_path, text, columns, id_column)


def test_id_key_of_classifier_records_makes_an_ids_file_ambiguous(tmp_path):
    (tmp_path / "ids.csv").write_text("id\n1\n3\n")
    inputs = torch.arange(16.0).view(8, 2)
    rows = [{"input": inputs[index], "label": index % 2, "id": index + 1} for index in range(ROW_COUNT)]
    table_schema = untrain.Schema(table={"id": list(range(1, 9))})
    for train, schema in ((rows, None), (TensorDataset(inputs, torch.arange(8) % 2), table_schema)):
        with pytest.raises(untrain.InputError, match="--id-column id"):
            untrain.audit(torch.nn.Linear(2, 2), train, read_ids(tmp_path / "ids.csv", None), schema=schema)


@pytest.mark.parametrize("address", ["kim@example.org", "KIM@EXAMPLE.ORG"])
def test_email_address_matches_in_any_letter_case(address):
    users = {"user": ["kim@example.org", "Kim@Example.org", "kimi@example.org", *"abcde"]}
    with pytest.warns(UserWarning, match="Kim@Example.org"):
        assert select_indices({"user": address}, users) == [0, 1]


def test_other_id_in_two_letter_cases_is_refused_unless_both_are_named():
    users = {"user": ["u1", "U1", *"abcdef"]}
    with pytest.raises(untrain.InputError, match="'U1', which differs only in case"):
        select_indices(["u1"], users, "user")
    assert select_indices(["u1", "U1"], users, "user") == [0, 1]


@pytest.mark.parametrize(("lowercase", "capitalized"), [("ipek", "\u0130pek"), ("\u0131rmak", "Irmak")])
def test_turkish_capitals_are_case_variants(lowercase, capitalized):
    with pytest.raises(untrain.InputError, match="differs only in case"):
        select_indices([lowercase], {"user": [lowercase, capitalized, *"abcdef"]}, "user")


def test_large_ids_match_exactly_and_rounded_ones_are_refused():
    users = [2**60 + offset for offset in range(ROW_COUNT)]
    assert select_indices([users[3]], {"user": users}, "user") == [3]
    with pytest.raises(untrain.InputError, match="lost its last digits"):
        select_indices([float(users[3])], {"user": users}, "user")
