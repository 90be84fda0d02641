"""A later request never trains on the records of an earlier one, however the weights reached it."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import support
import untrain
from lineages import (
    BRANCH,
    INPUTS,
    ROW_COUNT,
    TRAIN,
    cast_round_trip,
    fit,
    list_excluded_rows,
    quantize,
    rename_keys,
    retrain,
)
from untrain.cli import demo_request

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "")


RECOGNIZED_CHANGES = {
    "float16": lambda model: cast_round_trip(model, torch.float16),
    "bfloat16": lambda model: cast_round_trip(model, torch.bfloat16),
    "float16, then bfloat16": lambda model: cast_round_trip(model, torch.float16, torch.bfloat16),
    "renamed keys": rename_keys,
}
OTHER_CHANGES = {
    "int8": quantize,
    "fine-tuned": lambda model: support.train_in_place(copy.deepcopy(model), *TRAIN[10:], 2),
    "unrelated": lambda model: fit(TRAIN, 7),
}


@pytest.mark.parametrize("change", RECOGNIZED_CHANGES)
def test_cast_or_renamed_result_continues_the_chain_even_if_unsaved(original, change):
    second, excluded_rows = retrain(RECOGNIZED_CHANGES[change](retrain(original, [1, 2])[0].model), [5])
    assert excluded_rows == [1, 2, 5]
    assert [len(link.records) for link in second.receipt.build_request_chain()] == [2, 1]


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_unrecognized_weights_have_the_saved_rows_removed_and_audited(first, change):
    with pytest.warns(untrain.UntrainWarning, match="Added to the request: 2 rows.*first"):
        second, excluded_rows = retrain(OTHER_CHANGES[change](first.model), [5])
    assert excluded_rows == [record.position for record in second.audit.records] == [1, 2, 5]
    assert second.receipt.earlier == []


def test_saved_rows_are_found_in_reordered_grown_or_shrunk_data(original, tmp_path):
    first, _ = retrain(original, [1, 3], range(100))
    first.save(tmp_path / "first")
    for model in (quantize(first.model), first.model):
        for rows in (range(99, -1, -1), range(ROW_COUNT), range(1, 8, 2)):
            assert list_excluded_rows(model, [5], rows) == [1, 3, 5]


def test_other_data_that_shares_one_row_is_unaffected(first):
    inputs, labels = support.create_blobs(50, 9)
    inputs[0] = INPUTS[1]
    train = TensorDataset(inputs, labels)
    assert untrain.forget(fit(train, 3), train, [5], method="retrain", fit=fit).result.scope.retained == 49


def test_only_a_saved_result_supersedes_its_original(original, tmp_path):
    first, _ = retrain(original, [1, 2])
    assert list_excluded_rows(original, [5]) == [5]
    shutil.rmtree(first.save(tmp_path / "moved"))
    assert list_excluded_rows(original, [5]) == list_excluded_rows(cast_round_trip(original, torch.half), [5])
    assert list_excluded_rows(original, [5]) == [1, 2, 5]


def test_failed_save_does_not_supersede(original, tmp_path):
    result, _ = retrain(original, [1, 2])
    result.model[0].bias.data += 1
    with pytest.raises(untrain.InputError, match="changed after the audit"):
        result.save(tmp_path / "out")
    assert list_excluded_rows(original, [5]) == [5]


def test_intermediate_result_is_superseded_too(first, tmp_path):
    retrain(first.model, [3])[0].save(tmp_path / "second")
    assert list_excluded_rows(first.model, [5]) == [1, 2, 3, 5]
    assert untrain.verify(first.save(tmp_path / "copy of first")).intact


def test_purge_names_the_result_that_an_extended_request_superseded(first, original, tmp_path):
    second = retrain(original, [5])[0].save(tmp_path / "second")
    for directory, expected in ((second, [str(tmp_path / "first")]), (tmp_path / "first", [])):
        assert [item.path for item in untrain.purge(directory).others if item.path] == expected


def test_superseded_model_without_the_rows_is_refused_with_the_newest_result(first, original, tmp_path):
    retrain(first.model, [3])[0].save(tmp_path / "second")
    for model in (original, cast_round_trip(original, torch.bfloat16)):
        with pytest.raises(untrain.InputError, match=r"superseded by the result saved in \S+second\. .* 2 records"):
            retrain(model, [5], range(3, ROW_COUNT))
    assert list_excluded_rows(fit(TRAIN, 7), [5], range(4, ROW_COUNT)) == [5]


def test_cast_original_is_not_accepted_as_the_previous_result(first, original):
    with pytest.raises(untrain.InputError, match="from before the previous request"):
        retrain(cast_round_trip(original, torch.half), [5], previous=first)


def test_several_methods_and_a_superset_can_each_be_saved(first, original, tmp_path):
    approximate = untrain.forget(original, TRAIN, [1, 2], method="finetune", budget=1)
    approximate.save(tmp_path / "finetune")
    assert approximate.result.scope.forgotten == 2
    for model in (first.model, approximate.model):
        scope = retrain(model, [5])[0].result.scope
        assert (scope.forgotten, scope.forgotten_earlier) == (1, 2)
    superset, excluded_rows = retrain(original, [1, 2, 3])
    assert (excluded_rows, untrain.verify(superset.save(tmp_path / "superset")).intact) == ([1, 2, 3], True)
    assert not [note for note in (*approximate.notes, *superset.notes) if "Added" in note]


@pytest.mark.parametrize("change", [copy.deepcopy, quantize])
def test_second_save_of_a_fork_is_refused(original, tmp_path, change):
    right, superset = (retrain(change(original), ids)[0] for ids in ([2], [1, 3]))
    left = retrain(original, [1])[0]
    left.save(tmp_path / "left")
    with pytest.raises(untrain.InputError, match=r"the result in \S+left was saved"):
        right.save(tmp_path / "right")
    assert not (tmp_path / "right").exists()
    superset.save(tmp_path / "superset")
    assert list_excluded_rows(original, [5]) == [1, 3, 5]


def test_branch_is_marked_and_stays_separate_from_the_main_line(first, original, tmp_path):
    branch, excluded_rows = retrain(original, [5], options=BRANCH)
    saved = untrain.load(branch.save(tmp_path / "branch"))
    assert excluded_rows == [5]
    assert any("on a branch" in note for note in saved.notes)
    descendant, excluded_rows = retrain(branch.model, [6])
    assert (excluded_rows, descendant.result.method.details["branch"]) == ([5, 6], saved.method.details["branch"])
    assert list_excluded_rows(first.model, [6]) == list_excluded_rows(first.model, [6], options=BRANCH) == [1, 2, 6]
    assert list_excluded_rows(quantize(branch.model), [6]) == [1, 2, 5, 6]


def test_audit_keeps_its_records_and_offers_no_model_that_saw_saved_ones(first, original):
    arguments = {"holdout": TensorDataset(*support.create_blobs(100, 2)), "before": original, "fit": fit}
    other = untrain.audit(fit(TRAIN, 3), TRAIN, [5], **arguments)
    assert (other.result.scope.forgotten, other.result.scope.retained, other.retrained) == (1, ROW_COUNT - 1, None)
    assert untrain.audit(fit(support.drop_records(TRAIN, [1, 2]), 3), TRAIN, [1, 2], **arguments).retrained is not None


def test_demo_neither_binds_nor_follows_saved_requests(first, original, tmp_path, monkeypatch):
    def build_arguments(function, model, flags):
        options = untrain.Options(branch=flags.get("branch", False))
        return {"model": original, "train": TRAIN, "ids": [5], "fit": fit, "options": options}

    monkeypatch.setattr(demo_request, "build_arguments", build_arguments)
    for name in ("demo", "demo-2"):
        result = demo_request.run_demo_request("model", {}, epochs=1, seconds=1, note="A demo.")
        assert untrain.load(result.save(tmp_path / name)).scope.forgotten == 1
    assert list_excluded_rows(original, [6]) == [1, 2, 6]


@pytest.mark.parametrize(
    ("earlier_id", "later_id", "first_row"), [("Ann Lee", "ANN LEE", 2), ("ann", "Ann", 2), ("McKay", "mckay", 0)]
)
def test_earlier_id_in_another_letter_case_stays_out(original, tmp_path, earlier_id, later_id, first_row):
    names = np.array([f"user {index}" for index in range(ROW_COUNT)], object)
    names[1], names[110] = earlier_id, later_id
    schema = untrain.Schema(id="name", table={"name": names[:100]})
    (first := retrain(original, [1], range(100), schema=schema)[0]).save(tmp_path / "first")
    schema = replace(schema, table={"name": names[first_row:]})
    for model in (first.model, quantize(first.model)):
        excluded_rows = list_excluded_rows(model, [5], range(first_row, ROW_COUNT), schema=schema)
        assert excluded_rows == [row for row in (1, 5, 110) if row >= first_row]
