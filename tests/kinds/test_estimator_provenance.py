"""Whatever an estimator keeps from before the request rules out `exact`, and nothing else does."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import untrain
from customers import FEATURES, NUMERIC, PRIVATE_CITY, SCHEMA, create_pipeline, fit_model, generate_customers
from untrain.kinds.estimator.state import compute_state_digest

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN = generate_customers()
INPUTS, LABELS = TRAIN[NUMERIC].to_numpy(), TRAIN["churn"]
MEAN_INCOME = float(TRAIN["income"].mean())
CITIES = ["Bern", "Graz", "Lyon"]
SCALER_NAME = "columns__numeric__functiontransformer"


def subtract_global_mean(values):
    return values - MEAN_INCOME


def subtract_offset(values, offset):
    return values - offset


def map_cities(frame, codes):
    return frame.map(lambda city: codes.get(city, 0))


class Offset(TransformerMixin, BaseEstimator):
    def __init__(self, offset=0.5):
        self.offset = offset

    def fit(self, values, labels=None):
        self.scale_ = values.std(0)
        return self

    def transform(self, values):
        return (values - self.offset) / self.scale_


class GlobalOffset(Offset):
    def transform(self, values):
        return values - MEAN_INCOME


class SharedOffset(Offset):
    def __sklearn_clone__(self):
        return self


def create_closure():
    means = INPUTS.mean(0)
    return FunctionTransformer(lambda values: values - means)


def create_city_mapping(codes):
    return create_pipeline(encoder=FunctionTransformer(map_cities, kw_args={"codes": codes}))


def fit_encoded(predictor):
    return predictor.fit(create_pipeline()[0].fit_transform(TRAIN), LABELS)


def load_booster():
    model = XGBClassifier(n_estimators=2, n_jobs=1)
    model.load_model(fit_encoded(XGBClassifier(n_estimators=2, n_jobs=1)).get_booster().save_raw())
    return create_pipeline(model)


def create_prefit_stack():
    numeric = make_pipeline(create_pipeline()[0], LogisticRegression())
    return StackingClassifier([("first", fit_model(numeric, TRAIN))], cv="prefit")


CARRIED = {
    "columns__numeric__frozenestimator": lambda: create_pipeline(scaler=FrozenEstimator(StandardScaler().fit(INPUTS))),
    "estimator": lambda: CalibratedClassifierCV(FrozenEstimator(fit_model(create_pipeline(), TRAIN))),
    "selectfrommodel__estimator": lambda: make_pipeline(
        make_column_transformer(("passthrough", NUMERIC)),
        SelectFromModel(LogisticRegression().fit(INPUTS, LABELS), prefit=True),
        LogisticRegression(),
    ),
    "first__columntransformer": create_prefit_stack,
    "columns__numeric__sharedoffset": lambda: create_pipeline(scaler=SharedOffset()),
    "columns__numeric__globaloffset": lambda: create_pipeline(scaler=GlobalOffset()),
    "columns__numeric__offset__offset": lambda: create_pipeline(scaler=Offset(MEAN_INCOME)),
    "columns__numeric__kmeans__init": lambda: create_pipeline(scaler=KMeans(2, init=INPUTS[9:11].tolist())),
    "columns__numeric__simpleimputer-2__fill_value": lambda: create_pipeline(
        scaler=SimpleImputer(strategy="constant", fill_value=MEAN_INCOME)
    ),
    "columns__city__categories": lambda: create_pipeline(encoder=OneHotEncoder(categories=[[*CITIES, PRIVATE_CITY]])),
    "columns__numeric__onehotencoder__categories": lambda: create_pipeline(
        scaler=OneHotEncoder(categories=[[30, 40, 999], [INPUTS[0, 1]]], handle_unknown="ignore")
    ),
    "columns__city__countvectorizer__vocabulary": lambda: create_pipeline(
        encoder=make_pipeline(FunctionTransformer(np.ravel), CountVectorizer(vocabulary=["bern", "thule"]))
    ),
    f"{SCALER_NAME}__func (closure)": lambda: create_pipeline(scaler=create_closure()),
    f"{SCALER_NAME}__func (global)": lambda: create_pipeline(scaler=FunctionTransformer(subtract_global_mean)),
    f"{SCALER_NAME}__func (partial)": lambda: create_pipeline(
        scaler=FunctionTransformer(partial(subtract_offset, offset=MEAN_INCOME))
    ),
    f"{SCALER_NAME}__func (method)": lambda: create_pipeline(
        scaler=FunctionTransformer(StandardScaler().fit(INPUTS).transform)
    ),
    "columns__city__kw_args (means)": lambda: create_city_mapping(
        TRAIN.groupby("city")["spend"].mean()[CITIES].to_dict()
    ),
    "columns__city__kw_args (keys)": lambda: create_city_mapping({"Bern": 1, PRIVATE_CITY: 2}),
    "model__base_score": load_booster,
    "model__scale_pos_weight": lambda: create_pipeline(
        XGBClassifier(n_estimators=2, n_jobs=1, scale_pos_weight=(1 - LABELS[1:]).sum() / LABELS[1:].sum())
    ),
    "param_grid": lambda: GridSearchCV(
        create_pipeline(), {"columns__numeric": [FrozenEstimator(StandardScaler().fit(TRAIN[NUMERIC]))]}, cv=2
    ),
}
CLEAN = {
    "own class": lambda: create_pipeline(scaler=Offset()),
    "chosen constant": lambda: create_pipeline(scaler=FunctionTransformer(partial(subtract_offset, offset=365.2))),
    "chosen codes": lambda: create_city_mapping({"Bern": 1, "Graz": 2}),
    "listed categories": lambda: create_pipeline(encoder=OneHotEncoder(categories=[CITIES], handle_unknown="ignore")),
    "tuned parameter": lambda: create_pipeline(LogisticRegression(C=0.318472913, class_weight={0: 1, 1: 2.5})),
    "warm start": lambda: create_pipeline(RandomForestClassifier(3, warm_start=True, random_state=0)),
}


def forget_user(model, **arguments):
    return untrain.forget(model, TRAIN, ["u3"], schema=SCHEMA, **arguments)


def list_carried_names(result):
    return [name for name, source in result.receipt.tensor_sources.items() if source == "carried over"]


@pytest.mark.parametrize("case", CARRIED)
def test_carried_state_is_named_and_rules_out_exact(case):
    model, name = fit_model(CARRIED[case](), TRAIN), case.partition(" ")[0]
    original_digest = compute_state_digest(model)
    result = forget_user(model)
    assert result.audit.verdict == "inconclusive"
    assert list_carried_names(result)[0] == name
    assert repr(name) in result.audit.reason
    assert PRIVATE_CITY not in str(result.to_dict())
    assert compute_state_digest(model) == original_digest


@pytest.mark.parametrize("case", CLEAN)
def test_hyperparameters_do_not_rule_out_exact(case):
    result = forget_user(fit_model(CLEAN[case](), TRAIN))
    assert (result.audit.verdict, list_carried_names(result)) == ("exact", [])


def test_prefitted_step_that_breaks_the_refit_is_named():
    selector = SelectFromModel(fit_encoded(LogisticRegression()), prefit=True)
    with pytest.raises(untrain.InputError, match="keeps 'model__selectfrommodel__estimator'"):
        forget_user(fit_model(create_pipeline(make_pipeline(selector, LogisticRegression())), TRAIN))


def fit_pipeline(table, seed):
    return fit_model(create_pipeline(), table)


def fit_with_statistics_of_the_table(table, seed):
    encoder = OneHotEncoder(categories=[np.unique(table["city"])], handle_unknown="ignore")
    predictor = XGBClassifier(
        n_estimators=2, n_jobs=1, scale_pos_weight=(1 - table["churn"]).sum() / table["churn"].sum()
    )
    return fit_model(create_pipeline(predictor, encoder=encoder), table)


def fit_and_calibrate(table, seed):
    return fit_model(CalibratedClassifierCV(FrozenEstimator(fit_pipeline(table[::2], seed))), table[1::2])


@pytest.mark.parametrize("fit", [fit_pipeline, fit_with_statistics_of_the_table, fit_and_calibrate])
def test_fit_that_reads_only_its_table_is_exact(fit):
    assert forget_user(fit(TRAIN, 0), fit=fit).audit.verdict == "exact"


def test_fit_that_keeps_a_fitted_step_is_not_exact():
    model = fit_pipeline(TRAIN, 0)

    def fit(table, seed):
        predictor = LogisticRegression().fit(model[0].transform(table[FEATURES]), table["churn"])
        return Pipeline([("columns", model[0]), ("model", predictor)])

    result = forget_user(model, fit=fit)
    assert result.audit.verdict == "inconclusive"
    assert {"columns__numeric__standardscaler", "columns__city"} <= set(list_carried_names(result))


def test_fit_that_continues_the_original_is_not_exact():
    booster = XGBClassifier(n_estimators=5).fit(TRAIN[NUMERIC], LABELS)
    linear = LogisticRegression(warm_start=True).fit(TRAIN[NUMERIC], LABELS)
    fits = {
        "XGBClassifier": (
            booster,
            lambda table, _: clone(booster).fit(table[NUMERIC], table["churn"], xgb_model=booster),
        ),
        "warm_start": (linear, lambda table, _: copy.deepcopy(linear).fit(table[NUMERIC], table["churn"])),
    }
    for name, (model, fit) in fits.items():
        result = forget_user(model, fit=fit)
        assert result.audit.verdict == "inconclusive"
        assert name in list_carried_names(result)


def test_fit_that_adds_the_whole_table_is_not_exact():
    result = forget_user(
        fit_pipeline(TRAIN, 0), fit=lambda table, seed: fit_pipeline(pd.concat([TRAIN] * 3 + [table]), seed)
    )
    assert result.audit.verdict == "inconclusive"
    assert "wrong ones" in result.audit.reason


def test_fit_that_trains_the_original_in_place_is_rejected_and_undone():
    model = fit_pipeline(TRAIN, 0)
    original_digest = compute_state_digest(model)
    with pytest.raises(untrain.InputError, match="in place"):
        forget_user(model, fit=lambda table, _: fit_model(model, table))
    assert compute_state_digest(model) == original_digest
