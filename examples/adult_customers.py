"""Write the files of docs/queue.md: two models of Adult, and three weeks of training data and deletion requests.

python examples/adult_customers.py adult.data. Adult has no customers, so each three rows get an invented id.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import skops.io
import torch
from safetensors.torch import save_file
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

COLUMNS = (  # noqa: SIM905
    "age workclass fnlwgt education education_num marital occupation relationship race sex capital_gain capital_loss "
    "hours country income"
).split()
# The MLP's encoding is fixed here, and not fitted, so that nothing outside its weights depends on a customer.
LOG_CENTERS = {"age": 3.6, "fnlwgt": 12, "education_num": 2.4, "capital_gain": 0, "capital_loss": 0, "hours": 3.7}
INDICATORS = {
    "marital": ["Married-civ-spouse", "Never-married", "Divorced"],
    "occupation": ["Exec-managerial", "Prof-specialty", "Sales", "Tech-support", "Other-service", "Farming-fishing"],
    "relationship": ["Wife", "Own-child"],
    "workclass": ["Private", "Self-emp-inc", "Self-emp-not-inc", "Federal-gov"],
}
CATEGORICAL_COLUMNS = [name for name in COLUMNS[:-1] if name not in LOG_CENTERS]
MLP_SOURCE = """from torch import nn


def create():
    return nn.Sequential(nn.Linear({input_count}, 64), nn.ReLU(), nn.Linear(64, 2))
"""
REQUESTS = [
    "T-101,C00017,2026-11-30\nT-102,C00042,1 Dec 2026\nT-103,C99999,2026-12-02",
    "T-104,C00017,2026-12-07\nT-105,C00042,2026-12-08\nT-106,c58,2026-12-09",
    "T-106,C00058,2026-12-09\nT-107,C00071,14/12/2026\nT-108,C99998,15/12/2026",
]


def read_customers(path):
    """Return the training table, the holdout, and rows for later weeks. No two rows have equal features."""
    table = pd.read_csv(path, names=COLUMNS, skipinitialspace=True).assign(customer="")
    table = table[~encode_features(table).drop(columns="income").duplicated()].reset_index(drop=True)
    table["customer"] = [f"C{index // 3:05}" for index in table.index]
    train_size, holdout_size = 3 * (len(table) // 4), 3 * (len(table) // 15)
    return table[:train_size], table[train_size : train_size + holdout_size], table[train_size + holdout_size :]


def encode_features(table):
    features = {name: np.log1p(table[name]) - center for name, center in LOG_CENTERS.items()}
    features |= {value: table[name] == value for name, values in INDICATORS.items() for value in values}
    return (
        pd.DataFrame(features)
        .astype("float32")
        .assign(customer=table["customer"], income=1 * (table["income"] == ">50K"))
    )


def write_table(table, name):
    table.to_csv(f"{name}.csv", index=False)
    encode_features(table).to_parquet(f"{name}.parquet", index=False)


def write_models(train):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((encoder, CATEGORICAL_COLUMNS), remainder="passthrough")
    pipeline = make_pipeline(columns, HistGradientBoostingClassifier(random_state=0))
    skops.io.dump(pipeline.fit(train[COLUMNS[:-1]], train["income"]), "boosting.skops")

    features = encode_features(train).drop(columns="customer")
    y, x = torch.tensor(features.pop("income").to_numpy()), torch.tensor(features.to_numpy())
    Path("mlp.py").write_text(MLP_SOURCE.format(input_count=x.shape[1]))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(20):
        for indices in torch.randperm(len(x)).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
    save_file(model.state_dict(), "mlp.safetensors")


def main(path):
    first, holdout, added = read_customers(path)
    write_models(first)
    write_table(holdout, "holdout")
    # In week 2 there are new customers, C00042 has two new rows, and the export has another order.
    added = added.assign(customer=["C00042", "C00042", *added["customer"][2:]])
    second = pd.concat([first, added]).sample(frac=1, random_state=0)
    # In week 3 the database has erased the earlier subjects, and also C00071, whose request is new.
    third = second[~second["customer"].isin(["C00017", "C00042", "C00071"])]
    for week, (table, rows) in enumerate(zip((first, second, third), REQUESTS, strict=True), 1):
        write_table(table, f"customers-{week}")
        Path(f"week-{week}.csv").write_text(f"ticket,customer,received\n{rows}\n")


if __name__ == "__main__":
    main(sys.argv[1])
