"""`evaluate` and `find_slices` against other libraries, and on real data.

    python -m benchmarks.tables DATA [--only peers real]

DATA contains adult/adult.data, banking77/ and 3i4k/. The other libraries are in the `bench` extra.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import untrain
from benchmarks.peers import print_row, time_in_subprocess

ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital", "occupation", "relationship", "race"),
    *("sex", "capital_gain", "capital_loss", "hours", "country", "income"),
]
SLICE_COLUMNS = [
    "age",
    "workclass",
    "education",
    "marital",
    "occupation",
    "relationship",
    "race",
    "sex",
    "hours",
    "country",
]


def generate_intents(row_count, class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, class_count, row_count)
    predictions = np.where(rng.random(row_count) < 0.85, labels, rng.integers(0, class_count, row_count))
    return np.array([f"intent_{number}" for number in range(class_count)]), labels, predictions


def prepare_full_report(library, kind):
    names, *codes = generate_intents(1_000_000, 12)
    labels, predictions = (
        names[indices] if kind == "arrays" else names.astype(object)[indices].tolist() for indices in codes
    )
    if library == "untrain":
        evaluate = untrain.evaluate
        return lambda: evaluate(labels, predictions).to_dict()["accuracy"]["value"]
    from pycm import ConfusionMatrix

    return lambda: ConfusionMatrix(labels, predictions).Overall_ACC


def prepare_group_metrics(library, adult):
    labels, predictions, by = adult.income == ">50K", adult.prediction == ">50K", adult[["race", "sex"]]
    if library == "untrain":
        evaluate = untrain.evaluate
        return lambda: [group.classes["True"].recall.value for group in evaluate(labels, predictions, by=by).groups[7:]]
    from fairlearn.metrics import MetricFrame, false_positive_rate
    from sklearn.metrics import accuracy_score, precision_score, recall_score

    metrics = {"accuracy": accuracy_score, "precision": precision_score, "recall": recall_score}
    arguments = {
        "y_true": labels,
        "y_pred": predictions,
        "sensitive_features": by,
        "n_boot": 100,
        "ci_quantiles": [0.025, 0.975],
    }
    return lambda: MetricFrame(metrics=metrics | {"fpr": false_positive_rate}, **arguments).by_group.recall.tolist()


def prepare_slice_search(library, adult):
    """sliceline takes only categories, so both get age and hours in ten bins."""
    table, errors = adult[SLICE_COLUMNS], (adult.income != adult.prediction).to_numpy()
    table = table.assign(**{name: pd.cut(table[name].astype(int), 10, labels=False) for name in ("age", "hours")})
    if library == "untrain":
        find_slices = untrain.find_slices
        return lambda: len(find_slices(table, errors, depth=3))
    from sliceline import Slicefinder

    codes = np.column_stack([pd.factorize(table[name])[0] for name in SLICE_COLUMNS])
    Slicefinder(max_l=2, verbose=False).fit(codes[:200, :3], errors[:200].astype(float))  # compiles its kernels
    return lambda: len(
        Slicefinder(alpha=0.95, k=10, max_l=3, verbose=False).fit(codes, errors.astype(float)).top_slices_
    )


def predict_adult(data_directory):
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import cross_val_predict

    adult = untrain.read_table(data_directory / "adult/adult.data", columns=ADULT_COLUMNS)
    x = adult[ADULT_COLUMNS[:-1]].apply(
        lambda column: column.astype(int if column.str.isdecimal().all() else "category")
    )
    model = HistGradientBoostingClassifier(max_iter=50, random_state=0)
    scores = cross_val_predict(model, x, adult.income, cv=2, method="predict_proba")[:, 1]
    return adult.assign(prediction=np.where(scores > 0.5, ">50K", "<=50K"), probability=scores)


def benchmark_peers(data_directory):
    adult = predict_adult(data_directory)
    jobs = [(f"Full report, 1M labels in {kind}", "pycm", prepare_full_report, kind) for kind in ("lists", "arrays")]
    jobs += [
        ("Adult by race and sex", "fairlearn", prepare_group_metrics, adult),
        ("Slices of Adult", "sliceline", prepare_slice_search, adult),
    ]
    for name, peer, job, arguments in jobs:
        peer_timing = time_in_subprocess(job, peer, arguments)
        untrain_timing = time_in_subprocess(job, "untrain", arguments)
        if job is not prepare_slice_search:
            np.testing.assert_allclose(untrain_timing.result, peer_timing.result)
        print_row(name, peer, peer_timing, untrain_timing)


def evaluate_text_classifier(train, test, label):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import SGDClassifier
    from sklearn.pipeline import make_pipeline

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3), sublinear_tf=True)
    model = make_pipeline(vectorizer, SGDClassifier("log_loss", alpha=3e-6, random_state=0)).fit(
        train.text, train[label]
    )
    scores = {"probabilities": model.predict_proba(test.text), "classes": model.classes_}
    return untrain.evaluate(label, table=test, text="text", train=train, **scores)


def benchmark_real_data(data_directory):
    banking = (untrain.read_table(data_directory / f"banking77/{split}.csv") for split in ("train", "test"))
    korean = (
        untrain.read_table(data_directory / f"3i4k/fci_{split}.txt", columns=["label", "text"])
        for split in ("train_val", "test")
    )
    adult = untrain.evaluate(
        "income", probabilities="probability", classes=[">50K"], table=predict_adult(data_directory), by="race,sex"
    )
    for name, evaluation in (
        ("Banking77", evaluate_text_classifier(*banking, "category")),
        ("3i4k", evaluate_text_classifier(*korean, "label")),
        ("Adult", adult),
    ):
        print(f"\n{name}: {evaluation!r} {evaluation.overlap or ''}")
        for error_slice in evaluation.slices:
            rates = f"{error_slice.error_rate.value:.0%} wrong, {error_slice.elsewhere.value:.0%} elsewhere"
            print(f"  {error_slice.description}: {error_slice.size:,} rows, {rates}")


def main():
    benchmarks = {"peers": benchmark_peers, "real": benchmark_real_data}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=list(benchmarks), choices=list(benchmarks))
    arguments = parser.parse_args()
    for name in arguments.only:
        benchmarks[name](arguments.data)


if __name__ == "__main__":
    main()
