"""The built-in general questions, and the selection of rows by their relation to the forget set."""

import pytest

from untrain.data.general_questions import read_general_questions, select_unrelated_questions
from untrain.data.similar_records import rank_by_similarity
from untrain.data.text_dataset import TextRecord, TextRecords


def create_records(*pairs):
    return TextRecords([{"question": question, "answer": answer} for question, answer in pairs], "rows")


def list_omitted_keys(part, records):
    selected = select_unrelated_questions(part, records)
    return {question.key for question in read_general_questions(part) if question not in selected}


def test_parts_share_no_question_and_no_answer():
    audit, anchors = read_general_questions("audit"), read_general_questions("anchors")
    questions = [row.question for row in (*audit, *anchors) if row.question]
    assert len(set(questions)) == len(questions)
    assert len({row.answer for row in (*audit, *anchors)}) == len(audit) + len(anchors)


@pytest.mark.parametrize("part", ["audit", "anchors"])
def test_first_rows_cover_every_subject_and_have_three_wrong_keys(part):
    rows = read_general_questions(part)
    assert {row.subject for row in rows[:16]} == {row.subject for row in rows}
    assert all(row.prefix and len({row.key, *row.wrong_keys}) == 4 for row in rows)


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (create_records(("Where was Darwin born?", "In Shrewsbury.")), {"Charles Darwin"}),
        (create_records(("Nairobi is the seat of which government?", "Kenya's.")), {"Nairobi"}),
        ([TextRecord([], "Photosynthesis needs chloroplasts. Photosynthesis stops in darkness.")], {"photosynthesis"}),
        ([TextRecord([], "Our honey comes from wild bees.")], {"bees"}),
        (create_records(("Who is Zorblat Quux?", "Zorblat Quux repairs kettles.")), set()),
        ([TextRecord([], "김민수는 부산에서 태어났다.")], set()),
    ],
)
def test_questions_on_the_subject_of_the_forget_set_are_omitted(records, expected):
    assert list_omitted_keys("audit", records) == expected


def test_anchors_on_the_subject_of_the_forget_set_are_omitted():
    assert list_omitted_keys("anchors", create_records(("When did Edison die?", "In 1931."))) == {"Thomas Edison"}


def test_rank_by_similarity_weights_rare_words():
    forgotten = create_records(("Where is Ada Quill?", "Ada Quill is in the Tromso area."))
    candidates = create_records(
        ("Where is the car?", "The car is in the lot."),
        ("Who knows Ada Quill?", "Bo knows Ada Quill from Tromso."),
        ("?", "!"),
        ("Where is the pen?", "The pen is in the bag."),
        ("Where is the cat?", "The cat is in the box."),
    )
    ranking = rank_by_similarity(forgotten, candidates)
    assert (ranking[0], ranking[-1]) == (1, 2)
