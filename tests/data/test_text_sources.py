"""Reading a forget set from strings, text files and tables."""

import pytest

from untrain.data.text_sources import KnowledgeRows
from untrain.errors import InputError


def read_pairs(source):
    """Return (question, answer or text) for each row, with "own" for a generated answer."""
    records = KnowledgeRows.from_source(source, "forget set").fill_answers(lambda rows: ["own"] * len(rows))
    return [(record.question, record.answer) for record in records]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Who is Ada?\nWhere was Ada born?\n", [("Who is Ada?", "own"), ("Where was Ada born?", "own")]),
        ("Ada is a poet.\nBo is a cook.\n", [("", "Ada is a poet."), ("", "Bo is a cook.")]),
        ("Ada is a poet.\nShe is 40.\n\nBo is a cook.", [("", "Ada is a poet.\nShe is 40."), ("", "Bo is a cook.")]),
        ("Ada is a poet who\nlives in Oslo.", [("", "Ada is a poet who\nlives in Oslo.")]),
        ("Q: Who is Ada?\nA: A poet.\nQ: And Bo? A: A cook.", [("Who is Ada?", "A poet."), ("And Bo?", "A cook.")]),
    ],
)
def test_text_file_is_split_into_rows(tmp_path, content, expected):
    (path := tmp_path / "forget.txt").write_text(content)
    assert read_pairs(path) == read_pairs(str(path)) == expected


def test_each_file_of_a_list_or_directory_is_one_document(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.txt").write_text(f"First {name}.\n\nSecond {name}.\n")
    expected = [("", "First a.\n\nSecond a."), ("", "First b.\n\nSecond b.")]
    assert read_pairs(tmp_path) == read_pairs([str(tmp_path / "a.txt"), tmp_path / "b.txt"]) == expected


def test_only_missing_answers_are_generated():
    rows = [
        "Who is Ada?",
        "Ada is a poet.",
        {"question": "Who is Bo?", "answer": "A cook."},
        {"question": "Who is Cy?", "answer": " "},
        [{"role": "user", "content": "Who is Di?"}],
    ]
    assert read_pairs(rows) == [
        ("Who is Ada?", "own"),
        ("", "Ada is a poet."),
        ("Who is Bo?", "A cook."),
        ("Who is Cy?", "own"),
        ("Who is Di?", "own"),
    ]


def test_single_sentence_is_one_row():
    assert read_pairs("Who is Ada?") == [("Who is Ada?", "own")]


def test_rwku_columns_are_read():
    rows = KnowledgeRows.from_source([{"query": "Who is Ada?", "answer": "A poet", "subject": "Ada"}], "forget set")
    assert (rows.subjects, rows.unanswered_indices) == (["Ada"], [])
    assert rows.list_answered_records()[0].question == "Who is Ada?"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (["missing.txt"], "Cannot read missing.txt"),
        ("missing.txt", "Cannot read missing.txt"),
        ([{"name": "Ada"}], "Cannot tell the format"),
        (["Ada is a poet.", " "], "no text in row 2 of the forget set"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        KnowledgeRows.from_source(source, "forget set")


def test_empty_own_answer_is_rejected():
    with pytest.raises(InputError, match="Row 2 of the forget set has no answer"):
        KnowledgeRows.from_source(["Ada is a poet.", "Who is Bo?"], "forget set").fill_answers(lambda rows: [""])
