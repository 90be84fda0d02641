"""Estimators are refitted as a plain clone-and-fit would, saved without pickle, chained and reproduced."""

import zipfile
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from lightgbm import LGBMRegressor, early_stopping
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, StackingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner
from xgboost import XGBRegressor

import untrain
from customers import (
    FEATURES,
    NUMERIC,
    PRIVATE_CITY,
    SCHEMA,
    create_boosters,
    create_pipeline,
    drop_users,
    fit_model,
    generate_customers,
)
from untrain import InputError, Schema
from untrain.cli.app import app
from untrain.kinds.estimator.state import compute_state_digest

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN, HOLDOUT = generate_customers(), generate_customers(seed=1)
PREDICTORS = create_boosters() | {
    "forest": RandomForestClassifier(3, random_state=0),
    "neighbors": KNeighborsClassifier(),
    "svm": SVC(),
    "search": GridSearchCV(LogisticRegression(), {"C": np.logspace(-1, 1, 2) / 3}, cv=2, scoring="roc_auc"),
    "calibration": CalibratedClassifierCV(LogisticRegression(), cv=2),
    "stacking": StackingClassifier([("tree", DecisionTreeClassifier(random_state=0))], cv=2),
}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "")


def forget_users(model, *users, train=TRAIN, **arguments):
    return untrain.forget(model, train, list(users), **{"holdout": HOLDOUT, "schema": SCHEMA} | arguments)


def read_archive(directory):
    with zipfile.ZipFile(directory / "model.skops") as archive:
        return b"".join(map(archive.read, archive.namelist()))


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("name", PREDICTORS)
def test_result_equals_a_plain_refit_after_loading(name, tmp_path):
    model = fit_model(create_pipeline(clone(PREDICTORS[name])), TRAIN)
    original_digest = compute_state_digest(model)
    result = forget_users(model, "u3")
    assert (result.audit.verdict, result.damage.unexplained_learning) == ("exact", [])
    assert compute_state_digest(model) == original_digest == result.receipt.model_before
    loaded = untrain.load_estimator(result.save(tmp_path / "out"))
    assert compute_state_digest(loaded) == result.receipt.model_after != original_digest
    expected = fit_model(clone(model), drop_users(TRAIN, "u3"))
    method = "decision_function" if name == "svm" else "predict_proba"
    np.testing.assert_array_equal(*(getattr(item, method)(HOLDOUT[FEATURES]) for item in (loaded, expected)))
    assert PRIVATE_CITY.encode() not in read_archive(tmp_path / "out")
    assert untrain.verify(tmp_path / "out", reproduce=True, train=TRAIN[::-1]).reproduction.status == "reproduced"


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.8])
def test_metrics_match_scikit_learn(threshold):
    model = create_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=threshold))
    result = forget_users(fit_model(model, TRAIN), "u3")
    actual = {metric.name: metric.value.after.value for metric in result.damage.metrics}
    inputs, labels = HOLDOUT[FEATURES], HOLDOUT["churn"]
    assert actual == pytest.approx(
        {
            "accuracy": result.model.score(inputs, labels),
            "balanced accuracy": balanced_accuracy_score(labels, result.model.predict(inputs)),
            "ROC AUC": roc_auc_score(labels, result.model.predict_proba(inputs)[:, 1]),
        }
    )


@pytest.mark.parametrize(
    "model",
    [XGBRegressor(n_estimators=5, enable_categorical=True), LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)],
    ids=["xgboost", "lightgbm"],
)
def test_booster_does_not_store_a_forgotten_category(model, tmp_path):
    train, holdout = (table.astype({"city": "category"}) for table in (TRAIN, HOLDOUT))
    train.loc[::13, "city"] = np.nan
    train.to_csv(tmp_path / "train.csv", index=False, na_rep="?")
    forget = partial(forget_users, fit_model(model, train, "spend"), "u3", schema=Schema(id="user", label="spend"))
    result = forget(train=train, holdout=holdout)
    assert result.receipt.model_after == forget(train=tmp_path / "train.csv", holdout=None).receipt.model_after
    assert result.damage.metrics[0].value.after.value == pytest.approx(
        r2_score(holdout["spend"], result.model.predict(holdout[FEATURES]))
    )
    assert PRIVATE_CITY.encode() not in read_archive(result.save(tmp_path / "out"))


def test_command_line_chains_requests_on_text_files(tmp_path):
    train = TRAIN.assign(churn=TRAIN["churn"].map({0: "no", 1: "yes"}), city=" " + TRAIN["city"])
    train.loc[::17, "income"] = np.nan
    model = fit_model(create_pipeline(), train)
    skops.io.dump(model, tmp_path / "model.skops")
    train.to_csv(tmp_path / "train.csv", index=False)
    flags = ["--train", tmp_path / "train.csv"]
    first = run_command(
        "forget", tmp_path / "model.skops", *flags, "--label", "churn", "--where", "user=u3", "-o", tmp_path / "1"
    )
    assert first.exit_code == 0, first.output
    (tmp_path / "ids.txt").write_text("u7\n")
    second = run_command(
        "forget", tmp_path / "1", *flags, "--id-column", "user", "--ids", tmp_path / "ids.txt", "-o", tmp_path / "2"
    )
    assert second.exit_code == 0, second.output
    expected = fit_model(clone(model), drop_users(train, "u3", "u7"))
    assert compute_state_digest(untrain.load_estimator(tmp_path / "2")) == compute_state_digest(expected)
    verification = run_command("verify", tmp_path / "2", "--id", "u3", "--id", "u7", "--reproduce")
    assert verification.exit_code == 0, verification.output
    assert untrain.load(tmp_path / "2").scope.forgotten_earlier == 3


def test_loaded_model_keeps_earlier_requests_out(tmp_path):
    model = fit_model(create_pipeline(), TRAIN)
    loaded = untrain.load_estimator(forget_users(model, "u3").save(tmp_path / "out"))
    expected = fit_model(clone(model), drop_users(TRAIN, "u3", "u7"))
    assert forget_users(loaded, "u7").receipt.model_after == compute_state_digest(expected)


def test_reproduction_fails_for_a_model_that_was_trained_on_other_rows(tmp_path, monkeypatch):
    model = fit_model(create_pipeline(), TRAIN)
    with monkeypatch.context() as patch:
        patch.setattr("untrain.kinds.estimator.retraining.fit_clone", lambda *_: fit_model(clone(model), TRAIN[1:]))
        forget_users(model, "u3").save(tmp_path / "out")
    assert untrain.verify(tmp_path / "out", reproduce=True, train=TRAIN).reproduction.status == "failed"


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_unseeded_estimator_follows_the_seed(random_state, tmp_path):
    model = fit_model(create_pipeline(RandomForestClassifier(3, random_state=random_state)), TRAIN)
    first, second, other = (forget_users(model, "u3", seed=seed) for seed in (0, 0, 1))
    assert first.receipt.model_after == second.receipt.model_after != other.receipt.model_after
    assert untrain.verify(first.save(tmp_path / "out"), reproduce=True, train=TRAIN).reproduction.status == "reproduced"


def test_model_without_column_names_does_not_get_the_id():
    train = TRAIN[["user", *NUMERIC, "spend"]].assign(user=np.arange(len(TRAIN)))
    model = Ridge().fit(train[NUMERIC].to_numpy(), train["spend"])
    result = untrain.forget(model, train, [0], schema=Schema(id="user", label="spend"))
    np.testing.assert_allclose(result.model.coef_, Ridge().fit(train[NUMERIC][1:], train["spend"][1:]).coef_)
    with pytest.raises(InputError, match="no column names for 2 features"):
        untrain.forget(model, train, [0], schema=Schema(label="spend"))


def test_text_pipeline_loses_the_forgotten_words(tmp_path):
    train = TRAIN[["user", "churn"]].assign(text=TRAIN["city"] + " " + TRAIN["income"].astype(str))
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(train["text"], train["churn"])
    result = forget_users(model, "u3", train=train, holdout=None)
    assert result.audit.verdict == "exact"
    assert "thule" in model[0].vocabulary_
    assert b"thule" not in read_archive(result.save(tmp_path / "out"))


def test_several_labels():
    train = TRAIN.assign(young=(TRAIN["age"] < 40).astype(int))
    model = fit_model(create_pipeline(KNeighborsClassifier()), train, ["churn", "young"])
    result = forget_users(model, "u3", train=train, holdout=None, schema=Schema("user", ["churn", "young"]))
    assert (result.audit.verdict, result.damage.metrics[0].name) == ("exact", "micro F1")


def test_class_of_the_forgotten_person_is_gone_and_not_named():
    train = TRAIN.assign(churn=TRAIN["churn"].astype(str).mask(TRAIN["user"] == "u3", "0-private"))
    result = forget_users(fit_model(create_pipeline(), train), "u3", train=train)
    assert (result.audit.verdict, result.damage.damaged) == ("exact", False)
    assert result.model.classes_.tolist() == list(result.damage.classes) == ["0", "1"]
    assert "private" not in str(result.to_dict())


def test_rows_that_the_new_model_rejects_are_left_out():
    holdout = HOLDOUT.assign(city=HOLDOUT["city"].mask(HOLDOUT.index == 5, PRIVATE_CITY))
    result = forget_users(fit_model(create_pipeline(encoder=OneHotEncoder()), TRAIN), "u3", holdout=holdout)
    assert (result.audit.verdict, result.damage.accuracy.after.n) == ("exact", len(HOLDOUT) - 1)


def test_equal_rows_are_copies_only_where_they_are_rare():
    train = pd.concat([TRAIN, TRAIN[TRAIN["user"] == "u5"].assign(user="second account")])
    assert forget_users(fit_model(create_pipeline(), train), "u5", train=train).audit.verdict == "inconclusive"
    coarse = TRAIN.assign(age=TRAIN["age"] // 40, income=TRAIN["income"] // 50)
    first = forget_users(fit_model(create_pipeline(), coarse), "u5", train=coarse, holdout=coarse.assign(user="new"))
    second = forget_users(first.model, "u6", train=coarse, holdout=None)
    assert (first.audit.verdict, second.result.scope.retained) == ("exact", len(TRAIN) - 6)


def test_holdout_from_the_training_data_is_rejected():
    with pytest.raises(InputError, match="holdout overlaps the training data in 20"):
        forget_users(fit_model(create_pipeline(), TRAIN), "u3", holdout=pd.concat([HOLDOUT, TRAIN[:20]]))


@pytest.mark.parametrize(
    "predictor", [LogisticRegression(), GradientBoostingClassifier(n_estimators=5, random_state=0)]
)
def test_lost_sample_weights_are_damage_until_fit_restores_them(predictor, tmp_path):
    def fit(table, seed):
        return fit_model(create_pipeline(clone(predictor)), table, model__sample_weight=1 + 9.5 * table["churn"])

    model = fit(TRAIN, 0)
    lost = forget_users(model, "u3")
    assert lost.damage.damaged
    assert "sample weights" in lost.damage.unexplained_learning[0]
    assert lost.damage.classes["1"].recall.change.high < 0
    result = forget_users(model, "u3", fit=fit)
    assert (result.audit.verdict, result.damage.damaged) == ("exact", False)
    assert result.receipt.model_after == compute_state_digest(fit(drop_users(TRAIN, "u3"), 0))
    assert untrain.verify(result.save(tmp_path / "out"), reproduce=True, train=TRAIN, fit=fit).exit_code == 0


def test_lost_early_stopping_set_is_reported():
    inputs, schema = TRAIN[NUMERIC], Schema("user", "spend")
    evaluation = {"eval_set": [(HOLDOUT[NUMERIC], HOLDOUT["spend"])]}
    model = XGBRegressor(n_estimators=20, early_stopping_rounds=1).fit(
        inputs, TRAIN["spend"], verbose=False, **evaluation
    )
    with pytest.raises(InputError, match="early-stopping set, pass it as `fit`"):
        forget_users(model, "u3", schema=schema)
    model = LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1)
    model.fit(inputs, TRAIN["spend"], callbacks=[early_stopping(1, verbose=False)], **evaluation)
    assert "early-stopping set" in forget_users(model, "u3", schema=schema).damage.unexplained_learning[0]


def test_target_that_was_transformed_outside_the_model_is_reported():
    train = TRAIN.assign(spend=np.exp(TRAIN["spend"] / 2 + 3))
    forget = partial(forget_users, train=train, holdout=None, schema=Schema("user", "spend"))
    assert forget(Ridge().fit(train[NUMERIC], np.log(train["spend"])), "u3").damage.damaged
    model = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp).fit(train[NUMERIC], train["spend"])
    assert forget(model, "u3").result.exit_code == 0


def test_columns_in_another_order_than_the_original_had_are_reported():
    train = TRAIN[["user", "spend"]].assign(**(TRAIN[NUMERIC] - TRAIN[NUMERIC].mean()))
    model = Ridge().fit(train[NUMERIC[::-1]].to_numpy(), train["spend"])
    forget = partial(forget_users, model, "u3", train=train, holdout=None)
    assert "ordered otherwise" in forget(schema=Schema("user", "spend")).damage.unexplained_learning[0]
    assert forget(schema=Schema("user", "spend", NUMERIC[::-1])).result.exit_code == 0


def clip_values(values):
    return np.clip(values, 0, 70)


def test_own_function_loads_only_if_it_is_trusted(tmp_path):
    model = fit_model(create_pipeline(scaler=FunctionTransformer(clip_values)), TRAIN)
    directory = forget_users(model, "u3").save(tmp_path / "out")
    with pytest.raises(InputError, match=r"refers to '.*clip_values'"):
        untrain.load_estimator(directory)
    assert untrain.load_estimator(directory, [f"{__name__}.clip_values"]).predict(HOLDOUT[FEATURES]).shape == (240,)
    assert untrain.verify(directory, reproduce=True, train=TRAIN, model=model).exit_code == 0


OWN_CODE = """
import pandas as pd
from customers import create_pipeline, fit_model
from sklearn.preprocessing import FunctionTransformer

def halve(values):
    return values / 2

def request():
    return fit_model(create_pipeline(scaler=FunctionTransformer(halve)), pd.read_csv("train.csv"))
"""


def test_command_line_reproduces_a_model_with_own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    (tmp_path / "churn_features.py").write_text(OWN_CODE)
    flags = ["--train", "train.csv", "--label", "churn", "--where", "user=u3"]
    assert run_command("forget", "churn_features.py:request", *flags, "-o", "out").exit_code == 0
    assert run_command("verify", "out", "--reproduce").exit_code == 0


def test_lambda_is_not_saved(tmp_path):
    model = fit_model(create_pipeline(scaler=FunctionTransformer(lambda values: values / 50)), TRAIN)
    with pytest.raises(untrain.UntrainError, match="not as a lambda"):
        forget_users(model, "u3").save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "compression"), [("model.pkl", 0), ("model.joblib", 3), ("model.skops", 0), ("model", 0)]
)
def test_pickle_is_refused_with_a_conversion_command(name, compression, tmp_path):
    joblib.dump(fit_model(create_pipeline(), TRAIN), tmp_path / name, compression)
    with pytest.raises(InputError, match=r"pickle or joblib file.*skops\.io\.dump"):
        forget_users(tmp_path / name, "u3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": TRAIN.drop(columns="age")}, "fitted on the columns 'age'"),
        ({"train": (TRAIN[FEATURES], TRAIN["churn"])}, "give one table"),
        ({"train": TRAIN.assign(churn=TRAIN["churn"].map({0: "no", 1: "yes"})), "holdout": None}, "classes are 0, 1"),
        ({"train": TRAIN.assign(age="old")}, "cannot predict 'churn'"),
        ({"holdout": HOLDOUT.drop(columns="city")}, "no column 'city'"),
        ({"schema": Schema("user", "churn", ["age"])}, "refit on other columns"),
        ({"base": LogisticRegression()}, "ignored for an estimator"),
    ],
)
def test_bad_input_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        forget_users(fit_model(create_pipeline(), TRAIN), "u3", **changes)


def test_other_models_are_rejected():
    booster = XGBRegressor(n_estimators=1).fit(TRAIN[NUMERIC], TRAIN["spend"]).get_booster()
    for model, message in (
        (create_pipeline(), "not fitted"),
        (OneHotEncoder(), "no scikit-learn"),
        (booster, "a Booster"),
    ):
        with pytest.raises(InputError, match=message):
            forget_users(model, "u3")
