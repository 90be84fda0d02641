import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, scale
from torch.utils.data import TensorDataset

import untrain
from untrain import Sampling
from untrain.data.dataset import Records
from untrain.data.selection import select_records
from valuation_data import compute_exact_shapley, make_points

ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=5)


@given(ROWS, st.tuples(st.integers(0, 3), st.integers(0, 2)), st.integers(1, 6))
def test_knn_shapley_equals_brute_force_over_all_orders_of_ties(rows, query, k):
    def compute_utility(subset):
        orders = [
            sorted(order, key=lambda index: abs(rows[index][0] - query[0])) for order in itertools.permutations(subset)
        ]
        return np.mean([sum(rows[index][1] == rows[0][1] for index in order[:k]) / k for order in orders])

    x, y = 0.1 * np.array(rows)[:, :1] + 1000, np.array(rows)[:, 1]
    result = untrain.value(x, y, validation=([[0.1 * query[0] + 1000]], y[:1]), k=k)
    np.testing.assert_allclose(result.values, compute_exact_shapley(compute_utility, len(rows)), atol=1e-9)


def test_knn_shapley_is_efficient_symmetric_and_order_invariant():
    (x, y), (queries, query_labels) = make_points(5000, 0, 3, 20), make_points(30, 1, 3, 20)
    x[4500:], y[4500:] = x[:500], y[:500]
    values, order = (
        untrain.value(x, y, validation=(queries, query_labels), k=7).values,
        np.random.default_rng(0).permutation(5000),
    )
    label_fractions = KNeighborsClassifier(7).fit(x, y).predict_proba(queries)[np.arange(30), query_labels]
    assert values.sum() == pytest.approx(label_fractions.mean())
    np.testing.assert_allclose(values[:500], values[4500:], atol=1e-15)
    np.testing.assert_allclose(
        untrain.value(x[order], y[order], validation=(queries, query_labels), k=7).values, values[order], atol=1e-12
    )


def compute_refit_values(model, x, y, score_model):
    full_score = score_model(clone(model).fit(x, y))
    return np.array(
        [
            full_score - score_model(clone(model).fit(np.delete(x, index, 0), np.delete(y, index)))
            for index in range(len(y))
        ]
    )


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(3), Ridge(3, fit_intercept=False)])
def test_least_squares_leave_one_out_is_exact(model):
    (x, _), (queries, _) = make_points(40, 0), make_points(20, 1)
    x, queries = np.c_[x, x[:, 0], np.arange(40) == 0], np.c_[queries, queries[:, 0], np.zeros(20)]
    y, targets = x[:, 0] + np.sin(3 * x[:, 1]), queries[:, 0]
    result = untrain.value(x, y, validation=(queries, targets), method="leave-one-out", estimator=model)
    assert result.how == "the exact formula"
    expected = compute_refit_values(
        model, x, y, lambda fitted: -metrics.mean_squared_error(targets, fitted.predict(queries))
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "class_count", "min_correlation"),
    [
        (LogisticRegression(alpha=2, tol=1e-9), 2, 0.99),
        (LogisticRegression(tol=1e-9, max_iter=999), 3, 0.99),
        (GaussianNB(), 3, 0.9999),
    ],
)
def test_classifier_leave_one_out_matches_refits(model, class_count, min_correlation):
    (x, y), (queries, query_labels) = make_points(90, 0, class_count), make_points(60, 1, class_count)
    names = np.array(["10", "2", "1"])
    result = untrain.value(
        x, names[y], validation=(queries, names[query_labels]), method="leave-one-out", estimator=model
    )
    expected = compute_refit_values(
        model, x, y, lambda fitted: -metrics.log_loss(query_labels, fitted.predict_proba(queries))
    )
    assert spearmanr(result.values, expected).statistic > min_correlation
    np.testing.assert_allclose(result.values, expected, atol=0.2 * abs(expected).max())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_deprecated_c_parameter_sets_the_penalty():
    options = {"validation": make_points(30, 1), "method": "leave-one-out"}
    with_c, with_alpha, default = (
        untrain.value(*make_points(40, 0), estimator=LogisticRegression(**penalty), **options).values
        for penalty in ({"C": 0.1}, {"alpha": 10}, {})
    )
    np.testing.assert_allclose(with_c, with_alpha)
    assert not np.allclose(with_c, default)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [1, 1e-5])
def test_cooks_distance_equals_its_definition(weighted, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 3))
    y, weights = x[:, 0] + rng.normal(size=30), rng.uniform(1, 4, 30) if weighted else np.ones(30)
    design, sqrt_weights = np.c_[np.ones(30), x, np.arange(30) == 5], np.sqrt(weights)

    def fit_and_predict(mask):
        return sqrt_weights * (
            design @ np.linalg.lstsq((sqrt_weights[:, None] * design)[mask], (sqrt_weights * y)[mask])[0]
        )

    full_fit = fit_and_predict(np.ones(30, bool))
    expected = np.array([np.sum((full_fit - fit_and_predict(np.arange(30) != index)) ** 2) for index in range(30)])
    expected /= 5 * np.sum((sqrt_weights * y - full_fit) ** 2) / 25
    # An ill-conditioned basis of the same space: nearly collinear, badly scaled, duplicate and constant columns.
    features = np.c_[x[:, 0], x[:, 0] + size * x[:, 1], 1e6 * x[:, 2] + 1e8, design[:, -1], x[:, 0], np.full(30, 0.1)]
    result = untrain.value(features, y, method="cooks-distance", weights=weights if weighted else None)
    np.testing.assert_allclose(result.values, np.where(np.arange(30) == 5, np.nan, expected), rtol=1e-6)
    assert (result.undefined, "rank 5" in result.notes[0]) == (1, True)


def make_orders(n, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, n)
    words = np.array([["refund", "money", "back", "charge"], ["parcel", "late", "ship", "track"]])
    texts = [" ".join([*rng.choice(words[label], 3), f"no{rng.integers(99)}"]) for label in y]
    return pd.DataFrame(
        {
            "text": texts,
            "pay": 900 * (y + rng.normal(size=n)),
            "town": np.where(rng.random(n) < 0.9, y, 1 - y).astype(str).astype(object) + "x",
            "label": y,
        }
    )


@pytest.mark.parametrize("columns", [["text"], ["pay", "town"], ["text", "pay", "town"]])
def test_value_accepts_numeric_categorical_and_text_columns(columns):
    train = make_orders(200, 0)
    train.loc[:9, "label"] = 1 - train.label[:10]
    train.loc[20, "pay"] = np.nan
    result = untrain.value(train[[*columns, "label"]], validation=make_orders(100, 1))
    assert metrics.roc_auc_score(np.arange(200) < 10, -result.values) > 0.85
    assert any("'pay' lacks 1 number" in note for note in result.notes) == ("pay" in columns)


def test_a_pipeline_receives_unencoded_columns():
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["town"])), LogisticRegression())
    train, holdout = make_orders(20, 0), make_orders(50, 1)
    result = untrain.value(train, validation=holdout, method="leave-one-out", estimator=model)
    assert result.whole == pytest.approx(
        -metrics.log_loss(holdout.label, model.fit(train, train.label).predict_proba(holdout))
    )


def test_a_failed_fit_raises_or_is_reported():
    (x, y), options = (
        make_points(12, 0),
        {"validation": make_points(10, 1), "method": "data-shapley", "sampling": Sampling(draws=3)},
    )
    with pytest.raises(untrain.InputError, match=r"failed on 12 training rows .*n_neighbors"):
        untrain.value(x, y, estimator=KNeighborsClassifier(50), **options)
    assert "small subsets" in untrain.value(x, y, estimator=KNeighborsClassifier(5), **options).notes[0]


def test_a_job_of_over_a_day_is_rejected_before_it_starts(monkeypatch):
    monkeypatch.setattr("untrain.valuation.utility.Game.fit_seconds", 600)
    for method in ("leave-one-out", "data-shapley"):
        with pytest.raises(untrain.InputError, match=r"days. The method knn-shapley"):
            untrain.value(
                *make_points(2000, 0),
                validation=make_points(10, 1),
                method=method,
                estimator=GaussianNB(),
                sampling=Sampling(workers=1),
            )


def test_values_are_finite_with_a_singleton_class_and_a_constant_column():
    (x, y), validation = make_points(30, 0), make_points(20, 1)
    x[:, 2], y[0] = 5, 2
    result = untrain.value(x, y, validation=validation, method="leave-one-out")
    assert np.isfinite(result.values).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"validation": None}, "Pass those as `validation`"),
        ({"method": "best"}, "no method 'best'"),
        ({"y": [0, 1]}, "20 rows of features and 2 labels"),
        ({"y": [None] + [0] * 19}, "Row 0 .* no label"),
        ({"validation": (np.zeros((2, 5)), [0, 1])}, "5 features, and the training rows 3"),
        ({"validation": (np.zeros((2, 3)), ["a", "b"])}, "Use the same spelling"),
        ({"x": np.full((20, 3), np.inf)}, "infinite in column 0"),
        ({"x": {"age": ["3"] * 19 + ["3o"]}}, "Row 19 .* '3o' in the column 'age'"),
        ({"estimator": GaussianNB()}, "would ignore 'estimator'"),
        ({"k": 0}, "k=0"),
    ],
)
def test_value_rejects_invalid_input(overrides, message):
    x, y = make_points(20, 0)
    with pytest.raises(untrain.InputError, match=message):
        untrain.value(**{"x": x, "y": y, "validation": make_points(5, 1)} | overrides)


def test_a_text_pipeline_receives_texts_and_caller_data_and_rng_state_are_unchanged():
    train, holdout, state = make_orders(20, 0), make_orders(30, 1), np.random.get_state()[1].tolist()
    model, options = (
        make_pipeline(TfidfVectorizer(), LogisticRegression()),
        {"method": "loo", "validation": (list(holdout.text), holdout.label)},
    )
    result = untrain.value(list(train.text), train.label, estimator=model, **options)
    np.testing.assert_allclose(
        result.values, untrain.value(list(train.text), train.label, fit=clone(model).fit, **options).values
    )
    assert result.whole == pytest.approx(
        -metrics.log_loss(holdout.label, model.fit(train.text, train.label).predict_proba(holdout.text))
    )

    def fit(x, y):
        return make_pipeline(StandardScaler(copy=False), ExtraTreesClassifier(2)).fit(x, y)

    validation = make_points(20, 1)
    first, second = (
        untrain.value(*make_points(12, 0), validation=validation, method="loo", fit=fit).values for _ in range(2)
    )
    assert np.array_equal(first, second)
    assert np.array_equal(validation[0], make_points(20, 1)[0])
    assert np.random.get_state()[1].tolist() == state


def test_clean_data_has_few_suspects_and_integer_targets_are_regression():
    x, y = load_breast_cancer(return_X_y=True)
    assert untrain.value(scale(x)[:400], y[:400], validation=(scale(x)[400:], y[400:]), method="loo").listed < 20
    x, y = load_diabetes(return_X_y=True)
    assert untrain.value(x, y, validation=(x[:9], y[:9]), method="loo").metric == "squared-error"
    with pytest.raises(untrain.InputError, match="not a classification task"):
        untrain.value(x, y, validation=(x[:9], y[:9]))


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_id_fingerprints_do_not_depend_on_the_dtype(as_table, dtype):
    x, y = np.random.default_rng(0).integers(0, 99, (30, 3)), np.arange(30) % 2
    ids = untrain.value(pd.DataFrame(x) if as_table else x, y, validation=(x[:9], y[:9])).ids(9)[:5]
    records = Records(
        TensorDataset(torch.tensor(x, dtype=dtype), torch.tensor(y)), "data", untrain.Schema(), lambda x: x
    )
    assert select_records(ids, records, untrain.Schema())[0].tolist() == sorted(ids)


def test_leave_one_out_with_many_coefficients_matches_refits():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 5, 500)
    x = (rng.normal(size=(5, 90))[y] / 4 + rng.normal(size=(500, 90))) / 8
    model = LogisticRegression(tol=1e-9, max_iter=1000)
    losses = [
        metrics.log_loss(
            y[300:], model.fit(np.delete(x[:300], removed, 0), np.delete(y[:300], removed)).predict_proba(x[300:])
        )
        for removed in ([], *range(20))
    ]
    result = untrain.value(x[:300], y[:300], validation=(x[300:], y[300:]), method="leave-one-out")
    assert result.how == "one Newton step for each row"
    np.testing.assert_allclose(
        result.values[:20], np.subtract(losses[1:], losses[0]), atol=1.5e-4
    )  # a tenth of a value


def test_inputs_beyond_the_memory_limits_are_rejected():
    with pytest.raises(untrain.InputError, match="would fill 800 GB"):
        untrain.value(csr_array((100_000, 1_000_000)), np.arange(100_000) % 2, validation=make_points(12, 0))
    with pytest.raises(untrain.InputError, match="6,000 features exceed the limit"):
        untrain.value(np.eye(20, 6000), np.arange(20.0), method="cooks-distance")
