"""A small table of customers, with pipelines of three libraries."""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import untrain

NUMERIC = ["age", "income"]
FEATURES = [*NUMERIC, "city"]
SCHEMA = untrain.Schema(id="user", label="churn")
PRIVATE_CITY = "Ultima Thule"  # of the customer u3 alone


def generate_customers(count=240, seed=0):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "user": [f"u{1000 * seed + index // 3}" for index in range(count)],
            "age": generator.integers(18, 80, count),
            "income": generator.normal(50, 15, count).round(3),
            "city": generator.choice(["Bern", "Graz", "Lyon"], count),
        }
    )
    score = (table["income"] - 50) / 10 - (table["age"] - 50) / 25 + (table["city"] == "Graz")
    table["spend"] = (score + generator.normal(0, 0.5, count)).round(4)
    table["churn"] = (table["spend"] > 1).astype(int)
    table.loc[table["user"] == "u3", "city"] = PRIVATE_CITY
    return table


def create_pipeline(predictor=None, *, scaler=None, encoder=None):
    numeric = make_pipeline(SimpleImputer(), StandardScaler() if scaler is None else scaler)
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False) if encoder is None else encoder
    columns = ColumnTransformer([("numeric", numeric, NUMERIC), ("city", encoder, ["city"])])
    return Pipeline([("columns", columns), ("model", LogisticRegression() if predictor is None else predictor)])


def create_boosters():
    return {
        "scikit-learn": HistGradientBoostingClassifier(max_iter=5),
        "xgboost": XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1),
        "lightgbm": LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
    }


def fit_model(model, table, label="churn", **arguments):
    return model.fit(table[FEATURES], table[label], **arguments)


def drop_users(table, *users):
    return table[~table["user"].isin(users)]
