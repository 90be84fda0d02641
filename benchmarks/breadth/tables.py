"""Evaluation and data valuation, on synthetic support tickets: text, categories, dates and skewed, incomplete numbers.

A call through Python reads the same files as the command, but writes no report.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import untrain
from benchmarks.breadth.jobs import Job

QUEUE_COUNT, TEAM_COUNT = 40, 4  # the class counts of the text task and of the tabular task
SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
WORDS = np.array([first + second for first in SYLLABLES for second in SYLLABLES], object)
USER_CODE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def create_network():
    layers = nn.Conv1d(3, 16, 5, 2), nn.ReLU(), nn.Conv1d(16, 32, 5, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 29, 6))

def load_run():
    model, saved = create_network(), torch.load("run.pt", weights_only=True)
    model.load_state_dict(saved["weights"])
    return {"model": model, "ledger": "ledger", **{name: TensorDataset(*saved[name]) for name in ("train", "holdout")}}
"""


def _corrupt_labels(rng, labels, class_count, error_rate):
    return np.where(rng.random(len(labels)) < error_rate, rng.integers(0, class_count, len(labels)), labels)


def _format_names(prefix, codes):
    return np.array([f"{prefix} {code}" for code in range(codes.max() + 1)], object)[codes]


def _generate_tickets(row_count, seed):
    """Return the tickets, their queues (predictable from the text) and teams (predictable from the other columns)."""
    rng = np.random.default_rng(seed)
    queue = (rng.zipf(1.2, row_count) - 1) % QUEUE_COUNT
    team = rng.choice(TEAM_COUNT, row_count, p=[0.5, 0.3, 0.15, 0.05])
    words = rng.zipf(1.2, (row_count, 10)) % len(WORDS)
    words[:, ::3] = (queue[:, None] * 97 + words[:, ::3] % 12 + 500) % len(WORDS)
    table = {
        "ticket_id": np.arange(row_count) + 10**6,
        "message": list(map(" ".join, WORDS[words].tolist())),
        "opened": (np.datetime64("2025-01-01") + rng.integers(0, 700, row_count)).astype(str),
        "region": _format_names("region", rng.integers(0, 25, row_count)),
        "plan": _format_names("plan", _corrupt_labels(rng, team, TEAM_COUNT, 0.6)),
        "amount": rng.lognormal(4 + team / 2, 0.7).round(2),
        "seats": rng.poisson(3 + 4 * (team % 2)),
        "wait": np.where(rng.random(row_count) < 0.03, np.nan, rng.gamma(2 + team, 5).round(1)),
    }
    return pd.DataFrame(table), queue, team


def _generate_predictions(row_count, seed):
    """Return one model's predictions, which are worse for large amounts in one region."""
    (table, queue, _), rng = _generate_tickets(row_count, 0), np.random.default_rng(seed)
    error_rate = np.where((table.region == f"region {seed}") & (table.amount > 60), 0.5, 0.08)
    return table.assign(
        label=_format_names("queue", queue),
        prediction=_format_names("queue", _corrupt_labels(rng, queue, QUEUE_COUNT, error_rate)),
    )


def write_predictions(directory, row_count):
    _generate_predictions(row_count, 1).to_csv(directory / "old.csv", index=False)
    _generate_predictions(row_count, 2).sample(frac=1, random_state=0).to_csv(directory / "new.csv", index=False)
    sheet = untrain.evaluate(table=directory / "old.csv", search=False).wrong
    sheet.loc[::3, "corrected label"] = sheet["untrain prediction"]
    sheet.to_csv(directory / "sheet.csv", index=False)


def write_workbook(directory, row_count):
    _generate_predictions(row_count, 1).to_excel(directory / "old.xlsx", index=False, engine="xlsxwriter")


def write_probabilities(directory, row_count):
    (table, queue, _), rng = _generate_tickets(row_count, 0), np.random.default_rng(1)
    odds = np.exp(rng.normal(size=(row_count, QUEUE_COUNT)) + 4 * np.eye(QUEUE_COUNT)[queue])
    probabilities = pd.DataFrame(odds / odds.sum(1, keepdims=True)).add_prefix("p_")
    probabilities.assign(label=queue, region=table.region).to_parquet(directory / "scores.parquet")


def write_wide_predictions(directory, column_count):
    """2,000 rows of numeric columns, with more errors where the first one is large."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2000, column_count)).round(4)).add_prefix("x")
    labels = rng.integers(0, TEAM_COUNT, len(table))
    predictions = _corrupt_labels(rng, labels, TEAM_COUNT, np.where(table.x0 > 1, 0.6, 0.08))
    table.assign(label=labels, prediction=predictions).to_csv(directory / "wide.csv", index=False)


def write_training_data(directory, row_count):
    """One label in twenty is wrong. There is a fifth as many validation rows, and at most 1,000."""
    for name, size, seed in (("train", row_count, 1), ("held", min(1000, row_count // 5), 2)):
        (table, queue, team), rng = _generate_tickets(size, seed), np.random.default_rng(seed)
        queue, team = _corrupt_labels(rng, queue, QUEUE_COUNT, 0.05), _corrupt_labels(rng, team, TEAM_COUNT, 0.05)
        table[["message"]].assign(label=_format_names("queue", queue)).to_csv(
            directory / f"{name}-texts.csv", index=False
        )
        table[["plan", "amount", "seats", "wait"]].assign(label=team).to_csv(directory / f"{name}.csv", index=False)


def _load_user_code():
    namespace = {}
    exec(Path("mine.py").read_text(), namespace)
    return namespace


def write_recorded_run(directory, row_count):
    """A convolutional network on signals of three channels, trained for three epochs."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    (directory / "mine.py").write_text(USER_CODE)
    torch.manual_seed(0)
    y, model = torch.randint(6, (row_count + 200,)), _load_user_code()["create_network"]()
    x = torch.sin(torch.arange(128) * (y[:, None, None] + 1) / 9) / 6 + torch.randn(len(y), 3, 128)
    splits = {"train": (x[200:], y[200:]), "holdout": (x[:200].clone(), y[:200].clone())}
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(TensorDataset(*splits["train"]), 128, True)
    with untrain.record(model, optimizer, loader, directory / "ledger") as run:
        for inputs, labels in (batch for _ in range(3) for batch in run.loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    torch.save(splits | {"weights": model.state_dict()}, directory / "run.pt")


def create_call(function_name, *arguments, **options):
    def prepare():
        function = getattr(untrain, function_name)
        return lambda: function(*arguments, **options)

    return prepare


def prepare_slices():
    table, find_slices = untrain.read_table("old.csv"), untrain.find_slices
    return lambda: find_slices(table.drop(columns=["label", "prediction"]), table.label != table.prediction)


def prepare_influence():
    run, influence = _load_user_code()["load_run"](), untrain.influence
    return lambda: influence(run["model"], run["train"], run["holdout"], ledger=run["ledger"], wrong_only=True)


def prepare_embed():
    run, embed = _load_user_code()["load_run"](), untrain.embed
    return lambda: embed(run["model"], run["train"])


def create_valuation_job(method, sizes, draws=None):
    """The job uses one worker, since the CPU time of other processes would not be counted."""

    def prepare():
        sampling = draws and untrain.Sampling(draws=draws, workers=1)
        return create_call("value", "train.csv", validation="held.csv", method=method, sampling=sampling)()

    command = f"data value train.csv --validation held.csv --method {method} -o out"
    name, flags = (f"{method}, {draws} draws", f" --draws {draws} --workers 1") if draws else (method, "")
    return Job(f"value, {name}", "rows", sizes, write_training_data, prepare, command + flags)


LARGE_SIZES, MEDIUM_SIZES, SMALL_SIZES = (500, 50_000, 500_000), (500, 5000, 50_000), (100, 300, 3000)

JOBS = [
    Job("read_table, CSV", "rows", LARGE_SIZES, write_predictions, create_call("read_table", "old.csv"), None),
    Job("read_table, workbook", "rows", MEDIUM_SIZES, write_workbook, create_call("read_table", "old.xlsx"), None),
    Job(
        "evaluate, with groups and slices",
        "rows",
        LARGE_SIZES,
        write_predictions,
        create_call("evaluate", table="old.csv", by="region,plan"),
        "evaluate old.csv --by region --by plan -o out",
    ),
    Job(
        "evaluate, 40 probabilities",
        "rows",
        LARGE_SIZES,
        write_probabilities,
        create_call("evaluate", table="scores.parquet", by="region"),
        "evaluate scores.parquet --by region -o out",
    ),
    Job(
        "evaluate, a wide table",
        "columns",
        (20, 200, 2000),
        write_wide_predictions,
        create_call("evaluate", table="wide.csv"),
        "evaluate wide.csv -o out",
    ),
    Job(
        "evaluate, by meaning",
        "rows",
        MEDIUM_SIZES,
        write_predictions,
        create_call("evaluate", table="old.csv", text="message"),
        "evaluate old.csv --text message -o out",
    ),
    Job("find_slices", "rows", LARGE_SIZES, write_predictions, prepare_slices, None),
    Job(
        "compare",
        "rows",
        LARGE_SIZES,
        write_predictions,
        create_call("compare", "old.csv", "new.csv"),
        "compare old.csv new.csv -o out",
    ),
    Job("split", "rows", LARGE_SIZES, write_predictions, create_call("split", "old.csv"), "data split old.csv -o out"),
    Job(
        "correct",
        "rows",
        LARGE_SIZES,
        write_predictions,
        create_call("correct", "old.csv", "sheet.csv"),
        "data correct old.csv sheet.csv -o out/fixed.csv",
    ),
    Job(
        "diagnose",
        "rows",
        MEDIUM_SIZES,
        write_training_data,
        create_call("diagnose", "train.csv"),
        "data diagnose train.csv -o out",
    ),
    Job(
        "diagnose, texts",
        "rows",
        MEDIUM_SIZES,
        write_training_data,
        create_call("diagnose", "train-texts.csv"),
        "data diagnose train-texts.csv -o out",
    ),
    create_valuation_job("knn-shapley", MEDIUM_SIZES),
    create_valuation_job("leave-one-out", MEDIUM_SIZES),
    create_valuation_job("data-shapley", SMALL_SIZES, 20),
    create_valuation_job("monte-carlo", SMALL_SIZES, 100),
    Job(
        "value, cooks-distance",
        "rows",
        LARGE_SIZES,
        write_training_data,
        create_call("value", "train.csv", "amount", method="cooks-distance"),
        "data value train.csv --label amount --method cooks-distance -o out",
    ),
    Job(
        "improve, logistic",
        "rows",
        SMALL_SIZES,
        write_training_data,
        create_call("improve", "train.csv", estimator="logistic", workers=1),
        "data improve train.csv --estimator logistic --workers 1 -o out",
    ),
    Job(
        "influence",
        "records",
        MEDIUM_SIZES,
        write_recorded_run,
        prepare_influence,
        "data influence mine.py:load_run -o out",
    ),
    Job("embed", "records", MEDIUM_SIZES, write_recorded_run, prepare_embed, None),
]
