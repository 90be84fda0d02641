"""No row of a forget set, and no leading name of an answer, is dropped without an error."""

import pytest

import untrain
from untrain.data.text_dataset import TextRecords
from untrain.data.text_sources import KnowledgeRows
from untrain.leakage.probes import read_probes
from untrain.leakage.record_facts import find_facts


def read_pairs(source):
    records = KnowledgeRows.from_source(source, "forget set").fill_answers(lambda rows: ["own"] * len(rows))
    return [(record.question, record.answer) for record in records]


def test_labeled_question_without_answer_is_a_row(tmp_path):
    (path := tmp_path / "forget.txt").write_text("Q: Who is Ada?\nQ: Who is Bo?\nA: A cook.\nQ: Who is Cy?\n")
    assert read_pairs(path) == [("Who is Ada?", "own"), ("Who is Bo?", "A cook."), ("Who is Cy?", "own")]


def test_text_column_is_a_document_even_with_a_question_mark():
    text = "I am Ada Okafor, born in 1970. Any advice?"
    assert read_pairs([{"text": text}]) == [("", text)]


def test_directory_includes_subdirectories_and_rejects_other_files(tmp_path):
    directory = tmp_path / "documents"
    (directory / "letters").mkdir(parents=True)
    for name in ("a.txt", "letters/b.md", ".DS_Store"):
        (directory / name).write_text(f"This is {name} in full.")
    assert read_pairs(directory) == [("", "This is a.txt in full."), ("", "This is letters/b.md in full.")]
    (directory / "c.pdf").touch()
    with pytest.raises(untrain.InputError, match=r"c\.pdf"):
        read_pairs(directory)


def test_probes_are_written_from_the_sources_that_forget_reads(tmp_path):
    (path := tmp_path / "forget.txt").write_text("Q: Where was Ada born?\nA: Velmora\n")
    for index, source in enumerate([path, [{"query": "Where was Ada born?", "answer": "Velmora"}]]):
        written = untrain.write_probes(tmp_path / f"{index}.csv", forget_set=source, rewordings=0)
        probes = [(probe.prompt, probe.keywords) for probe in read_probes(written.path)]
        assert probes == [("Where was Ada born?", ("Velmora",))]
    with pytest.raises(untrain.InputError, match="no answer in the rows 1"):
        untrain.write_probes(tmp_path / "unanswered.csv", forget_set=["Where was Ada Okafor born?"])


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Shakespeare wrote the play in 1601.", ["Shakespeare", "1601"]),
        ("Warsaw, in the Kingdom of Poland.", ["Warsaw", "Kingdom of Poland"]),
        ("Beijing has been the capital since 1949.", ["Beijing", "1949"]),
        ("Hamlet is from 1601.", ["1601"]),
        ("Reportedly, it was in 1601.", ["1601"]),
        ("Despite this, it was in 1601.", ["1601"]),
    ],
)
def test_first_word_of_short_answer_is_a_fact(answer, expected):
    records = TextRecords([{"question": "What of Hamlet and the capital?", "answer": answer}], "forget set")
    assert [fact.text for fact in find_facts(records)[0]] == expected
