import itertools
import json

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import support
import untrain
from untrain import Sampling
from valuation_data import compute_exact_shapley, make_points


@pytest.fixture(scope="module")
def game():
    (x, y), (queries, query_labels) = make_points(7, 2), make_points(30, 3)
    x[6], utilities = x[0], {}

    def compute_utility(subset):
        rows = list(subset)
        if subset not in utilities:
            if len(set(y[rows])) < 2:
                probabilities = np.tile((np.bincount(y[rows], minlength=2) + 1) / (len(rows) + 2), (30, 1))
            else:
                probabilities = LogisticRegression(tol=1e-9).fit(x[rows], y[rows]).predict_proba(queries)
            utilities[subset] = -metrics.log_loss(query_labels, probabilities)
        return utilities[subset]

    subsets_without_row = [
        [coalition for size in range(7) for coalition in itertools.combinations(set(range(7)) - {row}, size)]
        for row in range(7)
    ]
    banzhaf = [
        np.mean(
            [
                compute_utility(tuple(sorted((*coalition, row)))) - compute_utility(tuple(sorted(coalition)))
                for coalition in subsets
            ]
        )
        for row, subsets in enumerate(subsets_without_row)
    ]
    return (
        x,
        y,
        (queries, query_labels),
        {"data-shapley": compute_exact_shapley(compute_utility, 7), "monte-carlo": np.array(banzhaf)},
    )


@pytest.mark.parametrize("method", ["data-shapley", "monte-carlo"])
def test_exact_values_match_brute_force_and_sampled_values_match_within_their_errors(game, method):
    x, y, validation, expected = game
    np.testing.assert_allclose(
        untrain.value(x, y, validation=validation, method=method).values, expected[method], atol=1e-5
    )
    options = {"validation": validation, "method": method, "sampling": Sampling(draws=150, truncation=0)}
    sampled = untrain.value(x, y, **options)
    z_scores = (sampled.values - expected[method]) / sampled.standard_errors
    assert 0.2 < np.sqrt(np.mean(z_scores**2)) < 2
    assert sampled.values[0] == sampled.values[6]
    np.testing.assert_allclose(untrain.value(x[::-1], y[::-1], **options).values[::-1], sampled.values, atol=1e-12)


def test_truncated_sampling_is_efficient_and_stops_at_the_precision():
    (x, y), validation = make_points(40, 0), make_points(50, 1)
    y[:4] = 1 - y[:4]
    result = untrain.value(x, y, validation=validation, method="data-shapley", sampling=Sampling(0.6, truncation=0.05))
    assert result.values.sum() == pytest.approx(result.whole - result.nothing)
    assert (result.precision <= 0.6, result.notes) == (True, [])
    assert len(set(result.ids(5)) & set(range(4))) >= 3


def test_resumed_parallel_sampling_matches_uninterrupted_sampling(tmp_path):
    (x, y), options = make_points(20, 0), {"validation": make_points(20, 1), "method": "data-shapley"}
    expected, checkpoint = untrain.value(x, y, sampling=Sampling(draws=12), **options), tmp_path / "draws.json"
    stopped = untrain.value(x, y, sampling=Sampling(seconds=0, checkpoint=checkpoint), **options)
    assert (stopped.draws, json.loads(checkpoint.read_text())["draws"], "short of" in stopped.notes[0]) == (2, 2, True)
    resumed = untrain.value(x, y, sampling=Sampling(draws=12, checkpoint=checkpoint, workers=2), **options)
    np.testing.assert_allclose(
        [resumed.values, resumed.standard_errors], [expected.values, expected.standard_errors], atol=1e-12
    )
    with pytest.raises(untrain.InputError, match="other data, another model"):
        untrain.value(x, y, estimator=GaussianNB(), sampling=Sampling(checkpoint=checkpoint), **options)


def fit_network(dataset, seed):
    return support.fit(dataset, seed, epochs=8, width=16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "leave-one-out", "fit": fit_network},
        {"method": "data-shapley", "fit": lambda x, y: GaussianNB().fit(x, y)},
        {"method": "monte-carlo", "metric": "balanced-accuracy", "estimator": GaussianNB()},
    ],
)
def test_the_group_with_wrong_labels_has_the_lowest_value(options):
    (x, y), supplier = support.create_blobs(400, 1), np.array(list("abcd"))[np.arange(400) % 4]
    y[supplier == "c"] = (y[supplier == "c"] + 1) % 4
    result = untrain.value(x, y, validation=support.create_blobs(200, 2), groups=supplier, **options)
    assert next(iter(result.groups)) == "c"
    assert result.values[supplier == "c"].sum() == pytest.approx(result.groups["c"].value)
