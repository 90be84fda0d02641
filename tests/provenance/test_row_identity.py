"""A removed row stays removed when the reader, the format or the column mapping changes."""

import hashlib
import json

import pytest

import facts
import untrain
from row_formats import FORMATS, convert_rows, create_messages
from untrain import InputError, Schema
from untrain.data.text_dataset import TextRecords
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.recipes import compute_content_keys
from untrain.provenance.supersession import KeyedRows
from untrain.queueing.roster import create_roster

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

WEIGHTED_CHAT = [*create_messages("Q", "A"), *create_messages("R", "B")]
WEIGHTED_CHAT[1]["weight"] = 0


@pytest.fixture(scope="module")
def setup():
    return facts.CausalLMSetup(train=16, forgotten=1, holdout=0, epochs=15)


def run_request(setup, train, ids, previous=None, **overrides):
    model = setup.model if previous is None else previous.model
    arguments = setup.build_arguments(model=model, train=train, ids=ids, previous=previous, holdout=None, **overrides)
    return untrain.forget(**arguments, method="retrain", max_damage=1)


def create_keyed_rows(rows, **settings):
    return KeyedRows(TextRecords(rows, "training data", **settings), Schema(), ReceiptKey())


@pytest.mark.parametrize(
    ("row", "stored_text"),
    [
        ({"messages": WEIGHTED_CHAT}, "q r | a b"),
        ({"system_prompt": "S", "question": "Q", "input": "I", "response": "A"}, "q | a"),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I: A"}, "| q i: a"),
        ({"text": "Q: A", **FORMATS["sharegpt"]("Q", "A")}, "| q: a"),
        ({"messages": WEIGHTED_CHAT[:3], "response": "B"}, "q r | a"),
        ({"question": "Q", "answer": "A", "history": '[["B", "C"]]'}, "q | a"),
        (FORMATS["ultrafeedback"]("Q", "A"), "q | a"),
    ],
)
def test_row_that_the_first_reader_accepted_keeps_its_digests(row, stored_text):
    current, first = create_keyed_rows([row]), create_keyed_rows([row], version=1)
    assert current.train.fingerprints == [hashlib.sha256(stored_text.encode()).digest()]
    assert create_roster(["a"], current, current.key).equals(create_roster(["a"], first, first.key))


def test_content_key_covers_the_rejected_answer():
    rows = [{"prompt": "Q", "chosen": "A", "rejected": answer} for answer in ("B", "C")]
    assert len(set(compute_content_keys(TextRecords(rows, "training data")))) == 2


def test_alpaca_row_matches_either_earlier_conversion_and_no_other_input():
    alpaca = create_keyed_rows([{"instruction": "Q", "input": name, "output": "A"} for name in ("Kavo", "Mira")])
    joined = create_keyed_rows([{"question": "Q\n\nKavo", "answer": "A"}])
    renamed = create_keyed_rows([{"question": "Q", "input": "Kavo", "answer": "A"}])
    assert alpaca.find_rows({alpaca.digests[0]}).tolist() == alpaca.find_rows(joined.digest_set).tolist() == [0]
    assert 0 in alpaca.find_rows(set(renamed.digests))
    assert renamed.find_rows({alpaca.digests[0]}).tolist() == [0]


def test_mapping_is_stored_for_reproduction_and_for_the_next_request(setup, tmp_path):
    rows = [{"q": row["question"], "a": row["answer"], "meta": {"person": row["person"]}} for row in setup.train]
    (path := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    schema = Schema(columns={"question": "q", "answer": "a"})
    first = run_request(setup, path, {"meta.person": setup.train[0]["person"]}, schema=schema)
    second = run_request(setup, path, [1], first)
    assert (second.result.scope.forgotten_earlier, second.result.scope.retained) == (1, 14)
    verification = untrain.verify(second.save(tmp_path / "second"), reproduce=True, base=setup.base)
    assert verification.reproduction.status == "reproduced"
    third = run_request(setup, convert_rows(setup.train, FORMATS["sharegpt"]), [2], second)
    assert third.result.scope.forgotten_earlier == 2


def test_audit_uses_the_mapping_of_the_audited_result(setup):
    rows = [row | {"answer": "has", "edited": row["answer"]} for row in setup.train]
    first = run_request(setup, rows, [0], schema=Schema(columns={"answer": "edited", "ignore": "answer"}))
    arguments = setup.build_arguments(model=first.model, train=rows, ids=[1], holdout=None, base=None)
    assert untrain.audit(**arguments).result.scope.forgotten_earlier == 1


def test_mapping_that_hides_a_removed_row_is_rejected(setup):
    first = run_request(setup, setup.train, [0])
    rows = [row | {"edited": row["answer"] + " and" * (index == 0)} for index, row in enumerate(setup.train)]
    with pytest.raises(InputError, match=r"removed 1 row, at 0, under the column mapping \{\}"):
        run_request(setup, rows, [1], first, schema=Schema(columns={"answer": "edited", "ignore": "answer"}))


def test_result_that_was_trained_on_turns_of_weight_zero_is_reproduced(setup, tmp_path, monkeypatch):
    opening = create_messages("describe", "has")
    opening[1]["weight"] = 0
    rows = [{"messages": [*opening, *create_messages(row["question"], row["answer"])]} for row in setup.train]
    with monkeypatch.context() as patch:  # the first release ignored `weight`, and stored no version of the reader
        patch.setattr("untrain.data.messages.WEIGHT_FIELD", "unused")
        patch.setattr(TextRecords, "describe_reader", lambda self: {})
        first = run_request(setup, rows, [0])
    verification = untrain.verify(first.save(tmp_path / "first"), reproduce=True, train=rows, base=setup.base)
    assert verification.reproduction.status == "reproduced"
    assert run_request(setup, rows, [1], first).result.scope.forgotten_earlier == 1
