"""`verify --id` finds what a request selected, and never reports retained rows as removed."""

import copy
import hmac
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import stored
import support
import untrain
from untrain.cli.app import app
from untrain.data.dataset import Records
from untrain.data.selection import SelectedRecords
from untrain.provenance.store import get_cache_directory, record_seen_rows
from untrain.tasks.data_split import RecordSelector

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROW_COUNT = 60
TRAIN = TensorDataset(*support.create_blobs(ROW_COUNT, 1))
COLUMNS = {
    "user": np.array([f"u{index // 3}" for index in range(ROW_COUNT)], object),
    "account": np.arange(ROW_COUNT) // 3,
    "day": np.arange(ROW_COUNT) % 3,
}


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "")


def fit(dataset, seed):
    return support.fit(dataset, seed, epochs=3, width=8)


@pytest.fixture(scope="module")
def original():
    return fit(TRAIN, 42)


def forget(model, ids, *, table=COLUMNS, id_column=None, rows=slice(None), is_exact=True, **arguments):
    schema = untrain.Schema(id=id_column, table={name: values[rows] for name, values in table.items()})
    arguments |= {"method": "retrain", "fit": fit} if is_exact else {"method": "finetune", "budget": 1}
    return untrain.forget(model, TensorDataset(*TRAIN[rows]), ids, schema=schema, **arguments)


def list_statuses(directory, values, **arguments):
    return [coverage.status for coverage in untrain.verify(directory, values, **arguments).ids]


def run_verify(*arguments):
    invocation = CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)
    return invocation.exit_code, invocation.output


@pytest.mark.parametrize("id_column", [None, "account"])
def test_selected_values_are_found_through_the_chain(original, tmp_path, id_column):
    first = forget(original, {"user": "u7"}, id_column=id_column)
    second = forget(first.model, {"User": ["u8", "u9"]}, id_column=id_column, rows=np.arange(ROW_COUNT)[::-1].copy())
    directory = second.save(tmp_path / "out")
    verification = untrain.verify(directory, ["u7", " u9 ", "u10", "U7"])
    assert [(entry.request, entry.covered) for entry in verification.ids] == [(1, True), (2, True)] + [
        (None, False)
    ] * 2
    exit_code, output = run_verify(directory, "--id", "u7")
    assert (exit_code, "was in request 1, which ended exact" in output) == (0, True)


def test_receipt_has_selected_values_only_as_keyed_hashes(original, home, tmp_path):
    directory = forget(original, {"user": "u17"}).save(tmp_path / "out")
    (subject,) = json.loads((directory / "receipt.json").read_text())["selection"]["subjects"]
    expected = hmac.digest((home / "key").read_bytes(), b"subject:u17", "sha256").hex()
    assert subject == {"column": "user", "id": expected, "records": [0, 1, 2]}
    assert not any(b'"u17"' in path.read_bytes() for path in directory.iterdir())


def test_row_index_and_class_are_not_mistaken_for_a_selected_value(original, tmp_path):
    first = forget(original, {"account": 7})  # the rows 21 to 23
    directory = first.save(tmp_path / "first")
    assert list_statuses(directory, [7, 21]) == ["covered", "not-requested"]
    assert list_statuses(directory, [7, 21], column="position") == ["not-requested", "covered"]
    directory = forget(first.model, [4]).save(tmp_path / "second")
    assert list_statuses(directory, [7, 4]) == ["ambiguous", "not-requested"]
    assert list_statuses(directory, [7], column="account") == ["covered"]
    label = next(label for label in range(support.CLASS_COUNT) if TRAIN.tensors[1][label] != label)
    by_class = forget(original, {"label": label}, is_exact=False, options=untrain.Options(branch=True))
    assert list_statuses(by_class.save(tmp_path / "class"), [label]) == ["not-requested"]


@pytest.mark.parametrize("id_column", [None, "customer_id"])
def test_value_that_is_also_a_retained_id_needs_its_column(original, tmp_path, id_column):
    table = COLUMNS | {"customer_id": np.arange(ROW_COUNT)}
    directory = forget(original, {"account": 7}, table=table, id_column=id_column).save(tmp_path / "out")
    exit_code, output = run_verify(directory, "--id", 7)
    assert (exit_code, "also a value of the column 'customer_id'" in output) == (1, True)
    assert run_verify(directory, "--id", 7, "--column", "account")[0] == 0
    with pytest.raises(untrain.InputError, match="named the column 'day'"):
        untrain.verify(directory, [7], column="day")


def test_subject_with_retained_rows_is_partial_until_the_rest_is_removed(original, tmp_path):
    first = forget(original, {"user": "u7", "day": 0})
    assert list_statuses(first.save(tmp_path / "first"), ["u7", 0]) == ["partial", "partial"]
    assert list_statuses(forget(first.model, {"user": "u7"}).save(tmp_path / "second"), ["u7"]) == ["covered"]


@pytest.mark.parametrize("spelling", ["u7", "U7"])
def test_newer_rows_of_a_selected_value_are_excluded(original, tmp_path, spelling):
    table = COLUMNS | {"user": np.array([*COLUMNS["user"][:-1], spelling], object)}
    first = forget(original, {"user": "u7"}, table=table, rows=slice(50))
    second = forget(first.model, {"user": "u8"}, table=table)
    assert second.receipt.recipe.retained_count == np.isin(table["user"], ["u7", "U7", "u8"], invert=True).sum()
    assert "Also excluded: 1 row with a value that an earlier request selected." in second.notes
    arguments = {"model": original, "train": TRAIN, "fit": fit, "schema": untrain.Schema(table=table)}
    verification = untrain.verify(second.save(tmp_path / "out"), ["u7"], reproduce=True, **arguments)
    assert (verification.ids[0].status, verification.reproduction.status) == ("covered", "reproduced")


@pytest.mark.parametrize(("selection", "row_count"), [({"day": 0}, 1), ({"account": 7}, 3)])
def test_value_that_was_selected_with_another_column_excludes_no_newer_rows(original, selection, row_count):
    table = COLUMNS | {"account": np.array([*COLUMNS["account"][:-1], 7])}
    first = forget(original, {"user": "u7"} | selection, table=table, rows=slice(50))
    assert forget(first.model, [0], table=table).receipt.recipe.retained_count == ROW_COUNT - row_count - 1


def test_later_fit_that_reads_all_rows_leaves_the_answer_unconfirmed(original, tmp_path):
    def fit_all_rows(dataset, seed):
        return support.train_in_place(fit(dataset, seed), *TRAIN.tensors, 1)

    first, schema = forget(original, {"user": "u7"}), untrain.Schema(table=COLUMNS)
    second = untrain.forget(first.model, TRAIN, {"user": "u8"}, fit=fit_all_rows, schema=schema)
    exit_code, output = run_verify(second.save(tmp_path / "second"), "--id", "u7")
    assert (exit_code, "request 2 had a `base` or a training that may have seen it" in output) == (3, True)
    assert list_statuses(forget(second.model, {"user": "u9"}).save(tmp_path / "third"), ["u7"]) == ["covered"]


def test_purge_finds_cached_models_of_erased_rows(original, tmp_path):
    class ErasedSubject(RecordSelector):
        def select(self, rows, chain):
            return SelectedRecords(np.empty(0, np.int64), "id", [rows.key.hash_id("u19")])

    (cache_directory := get_cache_directory() / "shadows" / "lineage" / "models").mkdir(parents=True)
    record_seen_rows(cache_directory, Records(TRAIN, "data", untrain.Schema(), original.forward).fingerprints)
    result = forget(original, ErasedSubject(), id_column="user", rows=slice(57))
    assert untrain.purge(result.save(tmp_path / "out"), delete=True).headline == "Deleted 1 artifact."
    assert not cache_directory.exists()


def test_reproduction_and_purge_create_no_key(original, tmp_path, monkeypatch):
    directory = forget(original, [0]).save(tmp_path / "out")
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    verification = untrain.verify(directory, reproduce=True, model=original, train=TensorDataset(*TRAIN[1:]), fit=fit)
    assert verification.reproduction.status == "reproduced"
    with pytest.raises(untrain.InputError, match="not made with the key"):
        untrain.purge(directory)
    assert not (tmp_path / "other").exists()


def test_newer_rows_of_an_id_are_reported_if_a_later_request_retained_them(original, tmp_path, monkeypatch):
    table = COLUMNS | {"user": np.array([*COLUMNS["user"][:-1], "u7"], object)}
    first = forget(original, {"user": "u7"}, table=table, id_column="user", rows=slice(50))
    with monkeypatch.context() as patch:
        patch.setattr("untrain.provenance.history.find_subject_rows", lambda *_: np.empty(0, np.int64))
        second = forget(first.model, {"user": "u8"}, table=table)
    directory = second.save(tmp_path / "second")
    assert list_statuses(directory, ["u7", "u8"]) == ["newer-rows", "covered"]
    assert run_verify(directory, "--id", "u7")[0] == 1
    third = forget(second.model, {"user": "u9"}, table=table, rows=slice(50))
    assert list_statuses(third.save(tmp_path / "third"), ["u7"]) == ["covered"]


def test_later_data_without_the_column_leaves_the_answer_unconfirmed(original, tmp_path):
    first = forget(original, {"user": "u7"})
    directory = forget(first.model, [4], table={}).save(tmp_path / "out")
    exit_code, output = run_verify(directory, "--id", "u7")
    assert (exit_code, "request 2 does not record whether it retained rows" in output) == (3, True)


def test_email_address_is_found_in_any_letter_case(original, tmp_path):
    table = {"email": np.array([f"{user}@Example.org" for user in COLUMNS["user"]])}
    directory = forget(original, {"email": "u7@example.org"}, table=table).save(tmp_path / "out")
    assert list_statuses(directory, ["U7@EXAMPLE.org", "u8@Example.org"]) == ["covered", "not-requested"]


def test_exact_retraining_settles_an_earlier_request_but_not_one_on_another_branch(original, tmp_path):
    first = forget(original, {"user": "u7"}, is_exact=False)
    assert first.audit.verdict != "exact"
    directory = forget(first.model, {"user": "u8"}).save(tmp_path / "out")
    verification = untrain.verify(directory, ["u7"])
    assert [(link.verdict, link.settled_by) for link in verification.chain] == [
        (first.audit.verdict, 2),
        ("exact", None),
    ]
    assert (verification.ids[0].verdict, verification.ids[0].settled_by) == ("exact", 2)
    assert "Request 2 retrained without it" in run_verify(directory, "--id", "u7")[1]
    branch = forget(original, {"user": "u9"}, options=untrain.Options(branch=True))
    assert list_statuses(branch.save(tmp_path / "branch"), ["u7"]) == ["not-requested"]


def test_training_between_requests_leaves_the_answer_unconfirmed(original, tmp_path):
    first = forget(original, {"user": "u7"})
    trained = support.train_in_place(copy.deepcopy(first.model), *TRAIN.tensors, 1)
    for name, is_exact, expected in (("approximate", False, "unconfirmed"), ("exact", True, "covered")):
        second = forget(trained, {"user": "u8"}, previous=first, is_exact=is_exact)
        assert list_statuses(second.save(tmp_path / name), ["u7"]) == [expected]


@pytest.mark.parametrize(("name", "request_count"), [("result-1", 3), ("result-2", 2)])
def test_old_receipt_chains_and_says_what_it_cannot_answer(home, tmp_path, name, request_count):
    shutil.copy(FIXTURES / "key", home / "key")
    (model := stored.create_model()).load_state_dict(load_file(FIXTURES / name / "model.safetensors"))
    arguments = {"method": "finetune", "budget": 1, "previous": FIXTURES / name}
    directory = untrain.forget(model, stored.TRAIN, [5], **arguments).save(tmp_path / "out")
    untrain.export_public_key(tmp_path / "key.pem")
    verification = untrain.verify(directory, [2, 5], public_key=tmp_path / "key.pem")
    assert (verification.exit_code, [entry.request for entry in verification.ids]) == (0, [1, request_count])
    assert "Request 1 had a receipt of version 1 or 2, which does not record" in verification.notes[0]


def test_selected_value_of_a_language_model_is_found(world, tmp_path):
    person, other_person = world.train[0]["person"], world.train[-1]["person"]
    arguments = {"tokenizer": world.tokenizer, "method": "npo", "budget": 1, "options": untrain.Options(samples=2)}
    directory = untrain.forget(world.model, world.train, {"person": person}, **arguments).save(tmp_path / "out")
    assert list_statuses(directory, [person, other_person, 0]) == ["covered", "not-requested", "not-requested"]
