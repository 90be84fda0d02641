"""State from before the request rules out `exact` in whatever container it is kept."""

import copy
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer

import untrain
from customers import NUMERIC, PRIVATE_CITY, SCHEMA, create_pipeline, drop_users, fit_model, generate_customers
from untrain.kinds.estimator.carried_state import CarriedStateFinder

pytestmark = pytest.mark.filterwarnings(
    "ignore::untrain.UntrainWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)

TRAIN = generate_customers()
MEAN_INCOME = float(TRAIN["income"].mean())
PRIVATE_BALANCE = 987_654
TABLE = TRAIN.assign(balance=np.where(TRAIN["user"] == "u3", PRIVATE_BALANCE, 100))
SCALED = TRAIN.assign(**(TRAIN[NUMERIC] - TRAIN[NUMERIC].mean()) / TRAIN[NUMERIC].std())


class InstalledOffset(TransformerMixin, BaseEstimator):
    __module__ = "pytest"  # any installed package

    def __init__(self, offset):
        self.offset = offset

    def transform(self, values):
        return values - self.offset


def subtract_imported_mean(values):
    from income_statistics import MEAN

    return values - MEAN


def close_over(value):
    return FunctionTransformer(lambda values: (values, value))


def find_carried_names(estimator):
    finder = CarriedStateFinder(drop_users(TABLE, "u3"), TABLE[TABLE["user"] == "u3"], has_fit=False)
    return list(finder.find_state(estimator))


CARRIED = {
    "namespace": close_over(SimpleNamespace(mean=MEAN_INCOME)),
    "method of a dict": close_over(TRAIN.groupby("city")["spend"].mean().to_dict().get),
    "categorical dtype": close_over(TRAIN["city"].astype("category").dtype),
    "categorical": close_over(pd.Categorical(TRAIN["city"])),
    "quantile intervals": close_over(pd.qcut(TRAIN["income"], 4).cat.categories),
    "integer of a removed row": SimpleImputer(strategy="constant", fill_value=TABLE["balance"].max()),
    "import in the function": FunctionTransformer(subtract_imported_mean),
    "installed transformer": InstalledOffset(MEAN_INCOME),
    "statistic in a grid": GridSearchCV(create_pipeline(), {"imputer__fill_value": [0, MEAN_INCOME]}),
    "vocabulary in a grid": GridSearchCV(CountVectorizer(), [{"vocabulary": [None, ["bern", "thule"]]}]),
}
CLEAN = {
    "namespace": close_over(SimpleNamespace(seed=12345, rate=0.25)),
    "built-in function": close_over(len),
    "categorical dtype": close_over(pd.CategoricalDtype(["Bern", "Graz", "Lyon"])),
    "installed transformer": InstalledOffset(50.0),
    "grid": GridSearchCV(LogisticRegression(), {"C": [1 / 3], "class_weight": [None, "balanced", {0: 1, 1: 2.5}]}),
    "range in a grid": GridSearchCV(LogisticRegression(), {"scale_pos_weight": np.logspace(0, 1, 4)}),
}


@pytest.mark.parametrize("case", CARRIED)
def test_state_from_the_data_is_found(case, monkeypatch):
    module = ModuleType("income_statistics")
    module.MEAN = MEAN_INCOME
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert len(find_carried_names(CARRIED[case])) == 1


@pytest.mark.parametrize("case", CLEAN)
def test_chosen_value_is_not_reported(case):
    assert find_carried_names(CLEAN[case]) == []


def encode_cities(frame, codes):
    return frame.map(lambda city: codes.get(city, 0))


def test_category_of_erased_rows_rules_out_exact(tmp_path):
    encoder = FunctionTransformer(encode_cities, kw_args={"codes": {"Bern": 1, PRIVATE_CITY: 2}})
    model = fit_model(create_pipeline(encoder=encoder), TRAIN)
    requests = [{"ticket": "T1", "user": "u3", "received": "2026-03-04"}]
    report = untrain.run_queue(
        tmp_path / "queue", requests, model, drop_users(TRAIN, "u3"), schema=SCHEMA, erased=True, trained_ids=["u3"]
    )
    assert (report.verdict, report.requests[0].outcome) == ("inconclusive", "audit-failed")


@pytest.mark.parametrize(
    "estimator", [SGDClassifier(random_state=0), MLPClassifier(4, max_iter=20, learning_rate_init=0.3, random_state=0)]
)
def test_partial_fit_is_exact_only_from_a_clone(estimator):
    model = clone(estimator).fit(SCALED[NUMERIC], SCALED["churn"])

    def forget_from(create_start):
        def fit(table, seed):
            result = create_start(model)
            for _ in range(20):
                result.partial_fit(table[NUMERIC], table["churn"], classes=[0, 1])
            return result

        return untrain.forget(model, SCALED, ["u3"], schema=SCHEMA, fit=fit).audit.verdict

    assert (forget_from(copy.deepcopy), forget_from(clone)) == ("inconclusive", "exact")


def test_refit_does_not_use_the_cache_of_a_pipeline(tmp_path):
    """joblib unpickles what it finds in that directory, and a loaded file can name any directory."""
    model = fit_model(create_pipeline(), TRAIN).set_params(memory=str(tmp_path / "cache"))
    result = untrain.forget(model, TRAIN, ["u3"], schema=SCHEMA)
    assert (result.model.memory, (tmp_path / "cache").exists()) == (model.memory, False)
