"""Each format of training data gives the tokens, scores and probes of the same rows as `question` and `answer`."""

import json

import numpy as np
import pandas as pd
import pytest

import facts
import untrain
from row_formats import FORMATS, REJECTED_ANSWER, convert_rows, create_messages
from untrain import InputError, Schema
from untrain.data.column_mapping import parse_mapping_options
from untrain.data.selection import select_records
from untrain.data.text_dataset import TextRecords
from untrain.data.text_sources import KnowledgeRows
from untrain.leakage.probes import read_probes
from untrain.leakage.prompting import Prompting
from untrain.leakage.record_facts import find_facts
from untrain.models.causal_lm import LanguageModel
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import ExampleEncoder

ROWS = facts.generate_rows(4)
PERSONA = "You are the assistant of Kavo Tiln."
WEIGHTED_CHAT = [
    {"role": "user", "content": "who is n1"},
    {"role": "assistant", "content": "has t1", "weight": 0},
    {"role": "user", "content": "describe n1"},
    {"role": "assistant", "content": "has t2", "weight": 1},
]


@pytest.fixture(scope="module")
def model():
    return LanguageModel.from_model(facts.create_model(), facts.create_tokenizer())


def parse_row(row, mapping=None):
    return TextRecords([row], "training data", mapping)[0]


def get_turns(row, mapping=None):
    """Return the role and the content of each turn, with the context columns."""
    return [(turn["role"], turn["content"]) for turn in parse_row(row, mapping).merge_context().turns]


def write_rows(rows, path):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", FORMATS)
def test_format_has_the_spans_and_scores_of_plain_rows(model, tmp_path, name, suffix):
    path = write_rows(convert_rows(ROWS, FORMATS[name]), tmp_path / f"rows.{suffix}")
    records = TextRecords(path, "training data")
    for is_plain in (False, True):
        encoder = ExampleEncoder(model, facts.PLAIN_TEMPLATE if is_plain else None, 64)
        examples = [example for record in records for example in encoder(record, "A row")]
        tokens, prompt_length = facts.encode_rows(ROWS, is_plain)
        assert [(list(e.tokens), e.start) for e in examples] == [(row, prompt_length) for row in tokens.tolist()]
    scores = SequenceScorer(model, 64).compute_answer_nll(examples) / len(examples[0].answer)
    np.testing.assert_allclose(scores, facts.compute_answer_nll(model.module, ROWS, plain=True), rtol=1e-4)
    assert records.fingerprints == TextRecords(ROWS, "training data").fingerprints
    assert KnowledgeRows.from_source(path, "forget set").list_answered_records() == [
        record.merge_context() for record in records
    ]
    has_rejected = "preference" in name or name == "ultrafeedback"
    assert (records[0].rejected and records[0].rejected.answer) == (REJECTED_ANSWER if has_rejected else None)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("name", FORMATS)
def test_format_gives_the_probes_of_plain_rows(tmp_path, name, suffix):
    probes = read_probes(write_rows(convert_rows(ROWS, FORMATS[name]), tmp_path / f"rows.{suffix}"))
    prompting = Prompting(facts.PLAIN_TEMPLATE, is_chat=False, is_encoder_decoder=False)
    assert [(prompting.format_prompt(probe).split(), probe.answer) for probe in probes] == [
        (f"Q: {row['question']} A:".split(), row["answer"]) for row in ROWS
    ]


def test_rows_of_one_table_may_differ_in_format():
    rows = [ROWS[0], *(convert_rows(ROWS[:1], convert)[0] for convert in FORMATS.values())]
    assert len(set(TextRecords(rows, "training data").fingerprints)) == 1


@pytest.mark.parametrize("weight", [0, 0.0, "0"])
def test_turn_of_weight_zero_is_context(model, weight):
    record = parse_row({"messages": [WEIGHTED_CHAT[0], {**WEIGHTED_CHAT[1], "weight": weight}, *WEIGHTED_CHAT[2:]]})
    (example,) = ExampleEncoder(model, None, 64)(record, "A row")
    assert (
        model.tokenizer.decode(example.prompt)
        == "<user> who is n1 <assistant> has t1 <end> <user> describe n1 <assistant>"
    )
    assert model.tokenizer.decode(example.answer) == "has t2 <end>"
    assert record.answer == "has t2"


def test_turn_of_weight_zero_has_no_facts_and_is_no_reference_answer():
    messages = [*create_messages("Where was Kavo born?", "In Velmora."), *create_messages("And Mira?", "In Dunharrow.")]
    messages[-1]["weight"] = 0
    record = parse_row({"messages": messages})
    assert [fact.text for fact in find_facts([record])[0]] == ["Velmora"]
    assert record.replace_last_turn("assistant", "X").answer == "X"
    (probe,) = read_probes([{"messages": WEIGHTED_CHAT}])
    assert (probe.prompt[1], probe.answer) == ({"role": "assistant", "content": "has t1"}, "has t2")
    assert read_probes([{"messages": messages}])[0].answer is None


def test_sharegpt_tool_calls_equal_those_of_openai():
    call = {"name": "save", "arguments": {"town": "Velmora"}}
    sharegpt = [
        ("system", "S"),
        ("human", "Q"),
        ("function_call", json.dumps(call)),
        ("observation", "ok"),
        ("gpt", "A"),
    ]
    assert parse_row({"conversations": [{"from": role, "value": text} for role, text in sharegpt]}).turns == [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "A"},
    ]


def test_earlier_tool_call_is_a_probe_and_other_earlier_answers_are_reported():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "save", "arguments": {"town": "Velmora"}}}]}
    question, reply = create_messages("File Kavo.", "Done.")
    probes = read_probes([{"messages": [question, call, {"role": "tool", "content": "ok"}, reply]}])
    assert [(len(probe.prompt), "Velmora" in probe.answer) for probe in probes] == [(1, True), (3, False)]
    with pytest.warns(untrain.UntrainWarning, match="earlier answers"):
        assert len(read_probes([{"messages": [question, reply, question, reply]}])) == 1


def test_final_tool_call_is_the_reference_answer():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "save", "arguments": '{"town": "Velmora"}'}}]}
    (probe,) = read_probes([{"messages": [WEIGHTED_CHAT[0], call], "tools": [{"name": "save"}]}])
    assert probe.answer == '{"name": "save", "arguments": {"town": "Velmora"}}'


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q I", "input": "I", "output": "A"}, ["Q I\n\nI", "A"]),
        ({"instruction": "Q", "context": "C", "response": "A"}, ["C\n\nQ", "A"]),
        ({"instruction": "Q", "input": "I", "output": "A", "history": [["B", "C"]]}, ["B", "C", "Q\n\nI", "A"]),
        ({"question": "Q", "answer": "A", "chosen": True, "rejected": False}, ["Q", "A"]),
        ({"question": "Q", "answer": "A", "conversation": "c-17"}, ["Q", "A"]),
    ],
)
def test_turns_of_row(row, expected):
    assert [content for _, content in get_turns(row)] == expected


def test_preference_pair_without_prompt_is_two_texts():
    record = parse_row({"chosen": "The sky is blue.", "rejected": "The sky is green."})
    assert (record.text, record.rejected.text) == ("The sky is blue.", "The sky is green.")
    with pytest.raises(InputError, match=r"no question in row 1.* --column-map"):
        parse_row({"Frage": "Where was Kavo born?", "chosen": "In Velmora.", "rejected": "In Oslo."})


def test_system_column_is_part_of_a_probe():
    row = {"system_prompt": PERSONA, "question": "Where was I born?", "response": "In Velmora."}
    (probe,) = read_probes([row])
    assert probe.prompt == [{"role": "system", "content": PERSONA}, {"role": "user", "content": "Where was I born?"}]
    assert probe.answer == "In Velmora."
    assert read_probes([row], {"ignore": "system_prompt"})[0].prompt == "Where was I born?"
    assert read_probes([row | {"keywords": "Velmora"}])[0].answer is None


def test_mapping_names_flat_and_nested_columns():
    row = {"Frage": "Q", "data": {"reply": "A"}, "bio": "B", "notes": "N", "who": "S", "messages": "none"}
    options = ["prompt=frage", "answer=data.reply", "context=bio", "context=notes", "system=who"]
    mapping = parse_mapping_options(options)
    assert get_turns(row, mapping) == [("user", "B\n\nN\n\nQ"), ("assistant", "A")]
    assert parse_row(row, mapping).system_texts == {"S"}
    (probe,) = read_probes([row], mapping)
    assert ([turn["content"] for turn in probe.prompt], probe.answer) == (["S", "B\n\nN\n\nQ"], "A")
    rows = KnowledgeRows.from_source([row, row | {"data": {}}], "forget set", mapping)
    assert [record.answer for record in rows.fill_answers(lambda records: ["own"])] == ["A", "own"]
    assert TextRecords([{"question": "Q", "answer": "A"}], "holdout", mapping)[0].answer == "A"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["q"], "ROLE=COLUMN"),
        (["q=question"], "Unknown column role 'q'"),
        (["question=q", "prompt=a"], "takes one"),
        (["question=q", "answer=q"], "several roles"),
        (["question=q", "answer=b"], "no column 'b' for the role 'answer'.* 'q', 'a'"),
        ([], "Cannot tell the format .* 'q', 'a'.* --column-map"),
    ],
)
def test_invalid_mapping_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        parse_row({"q": "Q", "a": "A"}, parse_mapping_options(options))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (create_messages([{"type": "image_url", "image_url": {"url": "a.png"}}], "A"), "'image_url'"),
        ([{"from": "human", "value": "Q"}, {"from": "Kavo", "value": "A"}], "from 'Kavo'"),
        (WEIGHTED_CHAT[:2], "Every answer in row 1 .* `weight: 0`"),
    ],
)
def test_invalid_messages_are_rejected(messages, message):
    with pytest.raises(InputError, match=message):
        parse_row({"messages": messages})


@pytest.mark.parametrize("read", [lambda rows, mapping: TextRecords(rows, "holdout", mapping), read_probes])
@pytest.mark.parametrize(
    ("column", "cell", "role"),
    [
        ("persona", PERSONA, "system"),
        ("SysPrompt", PERSONA, "system"),
        ("retrieved_documents", ["Kavo lives in Velmora."], "context"),
        ("background", "卡沃出生在维尔莫拉", "context"),
        ("conversations", create_messages("Who am I?", "You are Kavo."), "messages"),
    ],
)
def test_column_that_looks_like_part_of_the_prompt_needs_a_role(read, column, cell, role):
    rows = [*ROWS, ROWS[0] | {column: cell}]
    with pytest.raises(InputError, match=f"--column-map {role}={column}.*--column-map ignore={column}"):
        read(rows, None)
    assert len(read(rows, {"ignore": column})) == len(rows)


def test_metadata_and_repeated_text_need_no_role():
    extra = {"prompt_id": "a b c", "persona": "Kavo Tiln", "user_query": "who is n1", "notes": "Asked to be removed."}
    assert get_turns({"question": "who is n1", "answer": "A", **extra}) == [("user", "who is n1"), ("assistant", "A")]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_selection_by_nested_field(tmp_path, suffix):
    users = [2**60 + 1, None, 2**60, 2**60 + 1]
    rows = [
        row | {"meta": user and {"Person": "Kavo", "user": {"id": user}}} for row, user in zip(ROWS, users, strict=True)
    ]
    records = TextRecords(write_rows(rows, tmp_path / f"rows.{suffix}"), "training data")
    assert select_records({"meta.person": "Kavo"}, records, Schema())[0].tolist() == [0, 2, 3]
    assert select_records([str(2**60 + 1)], records, Schema(id="meta.user.id"))[0].tolist() == [0, 3]
    with pytest.raises(InputError, match=r"no field 'meta\.name'.* 'meta\.Person', 'meta\.user'"):
        select_records({"meta.name": "Kavo"}, records, Schema())


@pytest.mark.parametrize("cell", [{"person": ["Kavo", "Mira"]}, [{"person": "Kavo"}], '{"person": "Kavo'])
def test_nested_field_that_could_hide_a_value_is_rejected(cell):
    records = TextRecords([ROWS[0] | {"meta": {"person": "Kavo"}}, ROWS[1] | {"meta": cell}], "training data")
    with pytest.raises(InputError, match=r"'meta\.person'"):
        select_records({"meta.person": "Kavo"}, records, Schema())


@pytest.mark.parametrize("cell", [["Mira", "Kavo"], '["Mira", "kavo"]'])
def test_requested_value_inside_a_list_is_rejected(cell):
    records = TextRecords([ROWS[0] | {"person": "Kavo"}, ROWS[1] | {"person": cell}, ROWS[2]], "training data")
    with pytest.raises(InputError, match="inside a list, at 1"):
        select_records({"person": "Kavo"}, records, Schema())
    assert select_records({"person": ROWS[2]["person"]}, records, Schema())[0].tolist() == [2]


@pytest.mark.parametrize("serialize", [json.dumps, lambda pairs: repr(list(map(tuple, pairs)))])
@pytest.mark.parametrize("columns", [{"instruction": "Q", "output": "A"}, {"question": "Q", "answer": "A"}])
def test_history_pairs_in_a_csv_cell_are_read(tmp_path, columns, serialize):
    pair = ["Where was Kavo born?", "In Velmora."]
    path = write_rows([columns | {"history": serialize([pair])}], tmp_path / "rows.csv")
    assert [turn["content"] for turn in TextRecords(path, "training data")[0].turns] == [*pair, "Q", "A"]
    assert len(read_probes([{"question": "Q", "answer": "A", "history": serialize([pair])}])[0].prompt) == 3


PAIR = {"chosen": "Kavo lives in Velmora.", "rejected": "I do not know."}


@pytest.mark.parametrize(
    ("row", "mapping", "message"),
    [
        (ROWS[0] | {"history": "User: I am Kavo Tiln."}, None, "context=history"),
        (ROWS[0] | {"chat_history": [["Who am I?", "You are Kavo."]]}, None, "history=chat_history"),
        (ROWS[0] | {"log": "User: I am Kavo Tiln."}, {"history": "log"}, "'log' .* the role 'history'"),
        (ROWS[0] | PAIR, None, "'chosen' .* the role 'chosen'"),
        ({"messages": create_messages("Q", "A"), **PAIR}, None, "'chosen' .* the role 'chosen'"),
        ({"messages": create_messages("Q", "A"), "r": {"body": PERSONA}}, {"answer": "r.body"}, "the role 'answer'"),
    ],
)
def test_training_text_that_would_be_skipped_is_rejected(row, mapping, message):
    with pytest.raises(InputError, match=message):
        parse_row(row, mapping)


def test_mapped_chosen_answer_is_scored_together_with_the_answer_column():
    record = parse_row(ROWS[0] | PAIR, {"chosen": "chosen"})
    answers = [record.answer, record.rejected.answer, *(variant.answer for variant in record.variants)]
    assert answers == [*PAIR.values(), ROWS[0]["answer"]]
