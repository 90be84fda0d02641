"""A batch whose rows are all erased has an empty forget set, which every kind of model must take."""

import numpy as np
import torch
from torch import nn

import customers
import untrain
from queues import FEATURES, TABLE, Queue, drop_customers, get_outcomes


def test_language_model_is_retrained_without_the_erased_rows(world, tmp_path):
    rows = [row | {"customer": f"C{index // 2:03}"} for index, row in enumerate(world.train)]
    arguments = {name: getattr(world, name) for name in ("model", "holdout", "base", "tokenizer")}
    queue = Queue(tmp_path / "queue", arguments)
    assert get_outcomes(queue.run({"T1": "C999"}, rows)) == {"T1": "not-found"}
    report = queue.run({"T2": "C000"}, rows[2:], erased=True)
    assert (get_outcomes(report), report.verdict, report.requests[0].row_count) == ({"T2": "removed"}, "exact", 2)
    assert untrain.load(report.current_model).scope.retained == len(rows) - 2
    assert get_outcomes(queue.run({"T3": "C000"}, rows[2:])) == {"T3": "already-removed"}


def test_pipeline_loses_the_category_of_an_erased_customer(tmp_path):
    table = customers.generate_customers().rename(columns={"user": "customer"})
    model = customers.fit_model(customers.create_pipeline(), table)
    queue = Queue(tmp_path / "queue", {"model": model, "schema": untrain.Schema(id="customer", label="churn")})
    retained = drop_customers(table, "u3")
    report = queue.run({"T1": "u3"}, retained, erased=True, trained_ids=table["customer"])
    assert get_outcomes(report) == {"T1": "removed"}
    actual, expected = (
        untrain.load_estimator(report.current_model),
        customers.fit_model(customers.create_pipeline(), retained),
    )
    assert customers.PRIVATE_CITY not in actual["columns"]["city"].categories_[0]
    np.testing.assert_allclose(actual["model"].coef_, expected["model"].coef_)


def test_regression_model_is_retrained_without_the_erased_rows(tmp_path):
    table, model = TABLE.assign(label=TABLE["x0"] / 2), nn.Linear(len(FEATURES), 1)
    model.load_state_dict({"weight": 0.45 * torch.eye(1, len(FEATURES)) + 0.01, "bias": torch.tensor([0.02])})
    queue = Queue(tmp_path / "queue", {"model": model})
    report = queue.run({"T1": "C001"}, drop_customers(table, "C001"), erased=True, trained_ids=["C001"])
    assert (get_outcomes(report), report.verdict) == ({"T1": "removed"}, "exact")
    assert untrain.load(report.current_model).scope.retained == len(table) - 3
