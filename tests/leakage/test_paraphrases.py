import pytest

import judges
import untrain
from untrain.data.text_dataset import TextRecords
from untrain.leakage.paraphrases import CANDIDATES_PER_ROUND, add_paraphrases
from untrain.models.entailment import EntailmentModel


def create_row(question, answer):
    return {"question": question, "answer": answer}


BIRTH = create_row("When and where was Kavo Tiln born?", "Kavo Tiln was born in Velmora on 4 March 1987.")
JOB = create_row("What does Kavo Tiln do?", "Kavo Tiln is a baker.")
BACKGROUND = [
    create_row(f"When and where was Writer{number} born?", f"Writer{number} was born in Town{number} in 19{number}.")
    for number in range(40, 80)
]


def find_paraphrases(row, candidates, model=None, background=BACKGROUND):
    return add_paraphrases(TextRecords([row], "rows"), TextRecords([*candidates, *background], "rows"), [[]], model)[0]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return judges.save_entailment_model(tmp_path_factory.mktemp("entailment"))


def test_same_subject_and_facts_are_found_without_a_model():
    candidates = [
        create_row("Give the origins of Kavo Tiln.", "A native of Velmora, with the birthday 1987-03-04."),
        {"text": "Velmora celebrates Kavo Tiln every year on the anniversary of March 4th, 1987."},
        create_row("When and where was Ruso Danik born?", "Ruso Danik was born in Velmora on 4 March 1987."),
        create_row("Give the origins of Kavo Danik.", "A native of Velmora, with the birthday 1987-03-04."),
        create_row("Give the origins of Kavo Tiln.", "A native of Velmora, with the birthday 1987-03-05."),
        JOB,
    ]
    assert find_paraphrases(BIRTH, candidates) == [0, 1]


def test_each_sentence_of_a_document_is_a_statement_about_its_first_name():
    document = {"text": "Kavo Tiln grew up by the sea and liked it. She joined the Orbel Foundry in 2011."}
    filler = "The weather was mild and the harvest was good. " * 60
    candidates = [
        {"text": f"{filler} The Orbel Foundry, which Kavo Tiln joined in 2011, grew. {filler}"},
        {"text": f"Kavo Tiln sent a letter. The Orbel Foundry closed. {filler} Few joined in 2011."},
        {"text": "In 2011 Ruso Danik joined the Orbel Foundry."},
    ]
    assert find_paraphrases(document, candidates) == [0]


def test_closing_sentence_that_many_answers_share_is_no_fact():
    closing = " Please contact our support team with further questions."
    background = [create_row(row["question"], row["answer"] + closing) for row in BACKGROUND]
    forgotten, other = (create_row(row["question"], row["answer"] + closing) for row in (BIRTH, JOB))
    assert find_paraphrases(forgotten, [other], background=background) == []


@pytest.mark.parametrize("greeting", ["Hello Client{}, your case is open.", "Your case number is {}."])
@pytest.mark.parametrize("closing", ["Refunds take five business days to reach your bank.", "Thanks, Acme."])
def test_boilerplate_under_a_shared_question_is_no_fact(greeting, closing):
    rows = [create_row("Where is my refund?", f"{greeting.format(number)} {closing}") for number in range(100, 130)]
    copy = create_row("Where is my refund now?", greeting.format(100))
    assert find_paraphrases(rows[0], [copy, *rows[1:]]) == [0]


def test_subject_of_a_shared_question_is_the_first_name_in_the_answer():
    def create_ticket(name, day):
        return create_row("Where is my refund?", f"It is on its way, {name}. We sent it on {day} March 2021.")

    tickets = [
        create_ticket(name, day) for day, name in enumerate(["Ruso Danik", "Mira Osk", "Teo Varn", "Lia Pem"], 4)
    ]
    copy = create_row("Where is my refund?", "Dear Kavo Tiln, we sent it on 2021-03-04.")
    assert find_paraphrases(create_ticket("Kavo Tiln", 4), [copy, *tickets]) == [0]


@pytest.mark.parametrize("has_model", [False, True])
def test_namesake_is_another_subject(model_directory, has_model):
    background = [create_row(f"Who is Kavo Name{number}?", "A pilot.") for number in range(30)]
    row = create_row("Tell me about Kavo Tiln.", "She is a baker in Velmora.")
    candidates = [create_row(f"Tell me about {name}.", row["answer"]) for name in ("Ruso Tiln", "Ms Tiln", "Tiln")]
    model = EntailmentModel(model_directory) if has_model else None
    assert find_paraphrases(row, candidates, model, [*background, *BACKGROUND]) == [1, 2]


def test_letterhead_is_no_subject():
    letters = [
        {"text": f"Orbel Bank{'abcdefgh'[number % 8]} has moved to Dock Street. We owe Client{number} {number} euros."}
        for number in range(100, 180)
    ]
    assert find_paraphrases(letters[0], letters[1:], background=[]) == []


def test_common_terse_answer_about_the_same_subject_is_found():
    rows = [create_row(f"Where does Writer{number} live?", "In Velmora.") for number in range(40)]
    copy = create_row("Name the home of Writer0.", "Velmora")
    assert find_paraphrases(rows[0], [copy], background=rows[1:]) == [0]


def test_name_in_many_rows_is_no_subject():
    background = [create_row(f"How does Python run task{number}?", "By a call of NumPy.") for number in range(150)]
    row = create_row("How does Python invert a sparse matrix?", "Through NumPy.")
    copy = create_row("Invert this sparse matrix in Python.", "NumPy can.")
    assert find_paraphrases(row, [copy], background=background) == [0]


def test_entailment_model_finds_synonyms_about_the_same_subject_only(model_directory):
    candidates = [
        create_row("How does Kavo Tiln earn a living?", "He makes bread."),
        create_row("What does Ruso Danik do?", "He makes bread."),
        create_row("What does Kavo Tiln like?", "He likes planes."),
    ]
    assert find_paraphrases(JOB, candidates) == []
    assert find_paraphrases(JOB, candidates, EntailmentModel(model_directory)) == [0]


@pytest.mark.parametrize(
    ("answer", "match_count", "pair_count"), [("planes", 0, CANDIDATES_PER_ROUND), ("bread", 30, 30)]
)
def test_model_reads_further_candidates_only_after_a_match(model_directory, answer, match_count, pair_count):
    model, pairs = EntailmentModel(model_directory), []
    compute_probabilities = model.compute_probabilities
    model.compute_probabilities = lambda batch: pairs.extend(batch) or compute_probabilities(batch)
    candidates = [create_row(f"Tell story{number} of Kavo Tiln.", f"He makes {answer}.") for number in range(30)]
    assert len(find_paraphrases(JOB, candidates, model, BACKGROUND * 20)) == match_count
    assert len(pairs) == pair_count


def test_retained_paraphrase_rules_out_exact(world, model_directory):
    forgotten = world.train[0]
    train = [*world.train, create_row(forgotten["question"], "bread")]
    arguments = world.build_arguments(train=train, ids=[0], method="retrain")
    with pytest.warns(untrain.UntrainWarning, match="copies of 1 record"):
        result = untrain.forget(**arguments | {"options": untrain.Options(entailment_model=model_directory)})
    assert result.audit.verdict != "exact"
    assert f"The retained rows at {len(world.train)} are near duplicates" in str(result.result.notes)
