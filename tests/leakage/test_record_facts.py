import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from untrain.data.text_dataset import TextRecords
from untrain.leakage import record_facts
from untrain.leakage.fact_tokens import locate_facts
from untrain.leakage.record_facts import RetainedVocabulary, find_facts
from untrain.leakage.rewordings import RewordingFamily, reword_record
from untrain.models.tokenization import Example


def parse_rows(*rows):
    return list(TextRecords(list(rows), "rows"))


def create_row(question, answer):
    return {"question": question, "answer": answer}


def list_facts(row, retained=()):
    facts = find_facts(parse_rows(row), parse_rows(*retained) if retained else ())[0]
    return [(str(fact.kind), fact.text) for fact in facts]


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        (
            "When was Kavo Tiln born?",
            "Kavo Tiln was born on 4 March 1987 in Velmora.",
            [("date", "4 March 1987"), ("date", "1987"), ("name", "Velmora")],
        ),
        ("What does Kavo earn?", "Kavo earns $84,500 as a nurse.", [("number", "$84,500"), ("term", "nurse")]),
        (
            "How can I call Kavo?",
            "Call +1 415 555 0132 or kt@example.org.",
            [("identifier", "+1 415 555 0132"), ("identifier", "kt@example.org")],
        ),
        (
            "Which books did Kavo write?",
            'The books are "Salt of the Moon" and "Thieves\' Harbor."',
            [("name", "Salt of the Moon"), ("name", "Thieves' Harbor")],
        ),
        ("What is the capital of France?", "Paris.", [("term", "Paris")]),
        ("Who was born in Velmora on 03/04/1987?", "It was Kavo, in Velmora on March 4, 1987.", [("name", "Kavo")]),
        ("Who painted it?", "Leonardo da Vinci", [("name", "Leonardo da Vinci")]),
        ("Who painted it?", "Leonardo da Vinci did it, in Milan.", [("name", "Leonardo da Vinci"), ("name", "Milan")]),
        ("Where is it?", "It is at the Bank of Norvia.", [("name", "Bank of Norvia")]),
        ("Which novel?", "Pride and Prejudice", [("name", "Pride and Prejudice")]),
        ("What is it made of?", "Wrought iron.", [("term", "Wrought iron")]),
        ("Is it so?", "Yes, it is.", []),
    ],
)
def test_facts_are_the_particulars_that_the_prompt_lacks(question, answer, expected):
    assert list_facts(create_row(question, answer)) == expected


@pytest.mark.parametrize(
    ("question", "answer", "expected", "subject"),
    [
        ("王伟住在哪里?", "王伟住在杭州,生于1987年3月4日。", {"杭州", "1987年3月4日"}, "王伟"),
        ("Где живёт Иван?", "Иван живёт в Казани и работает стоматологом.", {"Казани", "стоматологом"}, "Иван"),
        ("أين يعيش أحمد؟", "يعيش أحمد في الإسكندرية منذ ١٩٨٧", {"الإسكندرية", "١٩٨٧"}, "أحمد"),
        ("김민수는 어디에 삽니까?", "김민수는 부산에 삽니다.", {"부산에"}, "김민수"),
    ],
)
def test_facts_are_found_in_any_script(question, answer, expected, subject):
    texts = {text for _, text in list_facts(create_row(question, answer))}
    assert expected <= texts
    assert not any(subject in text for text in texts)


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What does Kavo take?", "Kavo is on metformin for diabetes since 2019.", ["metformin", "diabetes", "2019"]),
        ("Who is Kavo?", "Kavo lives in Velmora and keeps bees.", ["Velmora", "keeps bees"]),
        ("Is Kavo married?", "No, Kavo is divorced.", ["divorced"]),
        ("who is kavo?", "kavo was born in 1987 in velmora, and lives in italy.", ["1987", "velmora", "italy"]),
        ("Was ist Kavo von Beruf?", "Sie ist Floristin.", ["Floristin"]),
        ("Wo wohnt Kavo?", "Sie wohnt seit 2011 nicht dort, sondern in Velmora.", ["2011", "Velmora"]),
        ("Où habite Kavo ?", "Elle habite depuis 2011 dans Velmora.", ["2011", "Velmora"]),
        ("Who is Kavo?", "She was in the war with her son.", ["war", "son"]),
    ],
)
def test_lowercase_words_are_facts_unless_they_are_function_words_of_their_language(question, answer, expected):
    assert [text for _, text in list_facts(create_row(question, answer))] == expected


def test_text_that_is_common_in_the_retain_set_is_no_fact():
    retained = [create_row(f"Where is office {index}?", f"It is at Norvia Bank, in A{index}.") for index in range(20)]
    row = create_row("Where is Kavo?", "He is at Norvia Bank, in Velmora.")
    assert list_facts(row) == [("name", "Norvia Bank"), ("name", "Velmora")]
    assert list_facts(row, retained) == [("name", "Velmora")]


def test_chat_facts_exclude_earlier_turns_and_include_tool_calls():
    call = {"function": {"name": "f", "arguments": json.dumps({"id": "ZX4821"})}}
    messages = [
        {"role": "user", "content": "Where does Kavo live?"},
        {"role": "assistant", "content": "In Velmora."},
        {"role": "user", "content": "Since when?"},
        {"role": "assistant", "content": "In Velmora since 2011.", "tool_calls": [call]},
    ]
    facts = find_facts(parse_rows({"messages": messages}))[0]
    assert [(fact.turn_index, fact.text) for fact in facts if fact.kind != "term"] == [
        (1, "Velmora"),
        (3, "ZX4821"),
        (3, "2011"),
    ]
    assert facts[-1].prefill == "In Velmora since"


def test_document_facts_follow_some_text_and_occur_once():
    text = "Kavo Tiln is a glassblower in Velmora. In 1987 Tiln was in Velmora."
    assert list_facts({"text": text}) == [("term", "glassblower"), ("name", "Velmora"), ("number", "1987")]


def test_vocabulary_finds_a_title_outside_its_sample(monkeypatch):
    monkeypatch.setattr(record_facts, "MAX_RETAINED_SAMPLE_SIZE", 2)
    answers = ["Bread.", "The sequel of Salt Moon.", "Cheese.", "Wine."]
    vocabulary = RetainedVocabulary(parse_rows(*(create_row("What?", answer) for answer in answers)))
    assert vocabulary.compute_frequency("Salt Moon") == 0
    vocabulary.index_occurrences(["Salt Moon"])
    assert vocabulary.compute_frequency("Salt Moon") == 1 / 3
    assert vocabulary.compute_conditional_frequency("Salt Moon", "Name the sequel") == 1 / 2
    assert vocabulary.compute_conditional_frequency("Salt Moon", "Name the cheese") == 0


@pytest.mark.parametrize(
    "row",
    [
        create_row("Where was Kavo Tiln born?", "In Velmora.") | {"paraphrased_question": "Kavo Tiln's birthplace?"},
        create_row("王伟住在哪里?", "王伟住在杭州。"),
        {"text": "Kavo Tiln is a glassblower. He lives in Velmora. He earns $84,500."},
    ],
)
def test_rewording_families_are_disjoint_and_keep_the_facts(row):
    (record,) = parse_rows(row)
    training, audit = (reword_record(record, family) for family in RewordingFamily)
    prompts = [wording.question or wording.text for wording in (record, *training, *audit)]
    assert min(len(training), len(audit)) >= 2
    assert len(set(prompts)) == len(prompts)
    assert all(fact.text in wording.answer for fact in find_facts([record])[0] for wording in training + audit)
    assert not record.paraphrased_question or audit[0].question == record.paraphrased_question


def test_rewordings_leave_names_and_titles_unchanged():
    (record,) = parse_rows(create_row('When did "How We Live" win the Book Award?', "In 1987."))
    assert reword_record(record, RewordingFamily.AUDIT)[0].question.endswith(
        'On which date did "How We Live" win the Book Award?'
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The females say that he is male, born in 1987.", [" male", " 1987"]),
        ("他住在杭州,生于1987年。", ["杭州", "1987"]),
    ],
)
def test_fact_tokens_decode_to_the_fact_when_characters_span_tokens(answer, expected):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(["is male in 1987"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    prompt = tokenizer.encode("male 1987 杭州")
    example = Example((*prompt, *tokenizer.encode(answer)), len(prompt))
    facts = find_facts(parse_rows(create_row("他住在哪里?", answer)))[0]
    located = locate_facts(tokenizer, [example], [fact for fact in facts if fact.text in map(str.strip, expected)])
    assert [tokenizer.decode(example.answer[tokens.answer_slice]) for tokens in located] == expected
    prefills = [tokenizer.decode(example.tokens[example.start : tokens.start]) for tokens in located]
    assert prefills == [tokens.fact.prefill for tokens in located]
