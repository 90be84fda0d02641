"""A later request keeps the forget sets of earlier requests removed, and audits them again."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import support
import untrain
from untrain.methods import Outcome

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
FIRST_IDS, SECOND_IDS = np.arange(100), np.arange(100, 200)
FULL_AUDIT = untrain.Options(audit="full")  # an exact result is otherwise not checked for earlier records


def get_check_status(audit, name="earlier records"):
    """Return the status of the check `name`, and whether it is decisive."""
    (check,) = (check for check in (*audit.checks, *audit.further) if check.name == name)
    return check.status, check in audit.checks


def create_swap_method(module):
    @dataclass(frozen=True)
    class Swap:
        name, needs, exact = "swap", (), False

        def run(self, job):
            return Outcome(job.model.with_module(copy.deepcopy(module)))

    return Swap()


@pytest.fixture
def first(canaries):
    return untrain.forget(
        canaries.model, canaries.train, FIRST_IDS, holdout=canaries.holdout, method="approximate", budget=12
    )


@pytest.mark.parametrize("with_fit", [False, True])
def test_only_relearned_earlier_records_are_a_leak(canaries, first, with_fit):
    settings = {
        "holdout": canaries.holdout,
        "fit": canaries.fit if with_fit else None,
        "budget": 12,
        "options": FULL_AUDIT,
    }
    contaminated = support.fit(support.drop_records(canaries.train, SECOND_IDS), 5)
    audit = untrain.forget(
        first.model, canaries.train, SECOND_IDS, method=create_swap_method(contaminated), **settings
    ).audit
    assert (audit.verdict, get_check_status(audit)) == ("leaks", ("leak", True))
    assert audit.reason.startswith("Earlier records")
    for method in ("auto", "approximate", create_swap_method(canaries.retrained)):
        assert not get_check_status(
            untrain.forget(first.model, canaries.train, SECOND_IDS, method=method, **settings).audit
        )[1]


def test_over_forgotten_records_may_recover(canaries):
    x, y = canaries.train[300:400]
    rest_x, rest_y = canaries.train[400:]
    over_forgotten = support.train_in_place(
        support.create_mlp(), torch.cat([x, rest_x]), torch.cat([support.corrupt_labels(y, 0), rest_y]), 60
    )
    settings = {"holdout": canaries.holdout}
    first = untrain.forget(
        canaries.model, canaries.train, range(300, 400), method=create_swap_method(over_forgotten), **settings
    )
    clean = support.fit(support.drop_records(canaries.train, np.r_[FIRST_IDS, 300:400]), 5)
    second = untrain.forget(first.model, canaries.train, FIRST_IDS, method=create_swap_method(clean), **settings)
    assert get_check_status(second.audit) == ("unsettled", False)


def test_relearned_class_is_a_leak(small):
    first = untrain.forget(small.model, small.train, {"label": 3}, holdout=small.holdout, budget=5)
    retained_index = int(np.flatnonzero(small.train.tensors[1] != 3)[0])
    for method, expected in (
        (create_swap_method(small.fit(small.train, 1)), ("leak", True)),
        ("auto", ("clear", False)),
        ("approximate", ("clear", False)),
    ):
        second = untrain.forget(
            first.model,
            small.train,
            [retained_index],
            holdout=small.holdout,
            method=method,
            budget=5,
            options=FULL_AUDIT,
        )
        assert get_check_status(second.audit, "earlier classes") == expected


def test_check_of_deleted_rows_is_reported_as_not_run(small):
    first = untrain.forget(small.model, small.train, [0, 1], budget=3)
    remaining = TensorDataset(*small.train[2:])
    second = untrain.forget(first.model, remaining, [0], holdout=small.holdout, budget=3, options=FULL_AUDIT)
    assert get_check_status(second.audit) == ("not-run", False)


@pytest.mark.parametrize("arguments", [{}, {"method": "approximate", "budget": 3}], ids=["auto", "approximate"])
def test_sequence_of_requests_trains_on_no_earlier_record(small, arguments):
    """A backward hook records the training rows, while the data keeps some rows, drops others and is shuffled."""
    x, y = (tensor.clone() for tensor in small.train.tensors)
    x[:, 0], trained_on, removed_rows = torch.arange(400) / 400, set(), set()
    model, rows, generator = small.fit(TensorDataset(x, y), 0), np.arange(400), np.random.default_rng(0)

    def record_rows_on_backward(module, inputs, output):
        if output.requires_grad and module.training:
            row_ids = (inputs[0][:, 0] * 400).round().int().tolist()
            output.register_hook(lambda _: trained_on.update(row_ids))

    model.register_forward_hook(record_rows_on_backward)
    for number in range(6):
        requested_rows = generator.choice([row for row in rows if row not in removed_rows], 10, replace=False)
        trained_on.clear()
        train, ids = TensorDataset(x[rows], y[rows]), np.isin(rows, requested_rows)
        result = untrain.forget(model, train, ids, **arguments)
        removed_rows |= set(requested_rows.tolist())
        assert (len(trained_on), trained_on & removed_rows) == (400 - len(removed_rows), set())
        model, rows = result.model, generator.permutation(rows if number % 2 else np.setdiff1d(rows, requested_rows))
    assert [len(request.records) for request in result.receipt.build_request_chain()] == [10] * 6


@pytest.mark.parametrize("scenario", ["an older `previous`", "wrapped", "unchanged weights", "an edited row"])
def test_chain_keeps_every_earlier_request(small, scenario):
    def forget(model, ids, train=small.train, **arguments):
        schema = untrain.Schema(id="uid", table={"uid": range(400)})
        return untrain.forget(model, train, ids, budget=3, schema=schema, **arguments)

    first, (x, y) = forget(small.model, [1]), small.train.tensors
    second = forget(
        first.model, [2, 3], method=create_swap_method(first.model) if scenario == "unchanged weights" else "auto"
    )
    third = forget(
        torch.nn.DataParallel(second.model) if scenario == "wrapped" else second.model,
        [4],
        TensorDataset(x + 1e-3 * (torch.arange(400) == 2)[:, None] * (scenario == "an edited row"), y),
        previous=first if scenario == "an older `previous`" else None,
    )
    assert (third.result.scope.retained, [len(link.records) for link in third.receipt.build_request_chain()]) == (
        396,
        [1, 2, 1],
    )


def test_a_saved_request_with_a_retained_copy_does_not_extend_its_repetition(small, tmp_path):
    x, y = (tensor.clone() for tensor in small.train.tensors)
    x[7], y[7] = x[3], y[3]
    results = (
        untrain.forget(small.model, TensorDataset(x, y), ids, holdout=small.holdout, budget=3)
        for ids in ([3], [3], [9])
    )
    next(results).save(tmp_path / "first")
    assert [[record.position for record in result.audit.records] for result in results] == [[3], [3, 7, 9]]


def test_a_method_whose_settings_are_not_plain_data_gets_its_receipt(small, tmp_path):
    @dataclass(frozen=True)
    class CustomMethod:
        loss: object = torch.nn.functional.cross_entropy
        penalty: object = torch.nn.MSELoss()
        name, needs, exact = "own", (), False

        def run(self, job):
            return Outcome(job.model.trainable_copy())

    result = untrain.forget(small.model, small.train, [1], method=CustomMethod())
    assert untrain.load(result.save(tmp_path / "out")).method.settings == {
        "loss": "cross_entropy",
        "penalty": "MSELoss",
    }
