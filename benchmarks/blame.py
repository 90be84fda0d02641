"""`value` and `diagnose` against other libraries, and `improve` on the data of MIT's data-centric AI lab.

    python -m benchmarks.blame DATA [--pydvl PYTHON] [--only values diagnosis labels million lab]

DATA contains dcai-lab/. PYTHON is the interpreter of an environment with pyDVL.
The other libraries are in the `bench` extra.
"""

import argparse
import multiprocessing
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import softmax
from scipy.stats import spearmanr

import untrain
from benchmarks.peers import Timing, print_row, time_in_subprocess
from untrain.reporting import valuation as reporting
from untrain.reporting.base import format_estimate

SIMILAR_CLASSES = np.array([6, 3, 4, 0, 2, 7, 0, 9, 6, 7])  # for each class of Fashion-MNIST, a visually similar one


def generate_points(row_count, feature_count, class_count, seed):
    centroids = np.random.default_rng(0).normal(size=(class_count, feature_count)) * 2 / feature_count**0.5
    rng = np.random.default_rng(seed)
    y = rng.integers(0, class_count, row_count)
    x = rng.standard_normal((row_count, feature_count), np.float32 if row_count > 100_000 else np.float64)
    for label, centroid in enumerate(centroids):
        x[y == label] += centroid
    return x, y


def prepare_valuation(method, row_count, query_count, feature_count, class_count):
    x, y = generate_points(row_count, feature_count, class_count, 1)
    validation = generate_points(query_count, feature_count, class_count, 2)
    value = untrain.value
    extra_arguments = (
        {"sampling": untrain.Sampling(draws=20, truncation=0, workers=1)} if method == "data-shapley" else {}
    )
    return lambda: value(x, y, validation=validation, method=method, **extra_arguments).values


def time_pydvl(python, method, row_count, query_count, feature_count, class_count):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = f"{directory}/in.npz", f"{directory}/out.npz"
        arrays = (
            *generate_points(row_count, feature_count, class_count, 1),
            *generate_points(query_count, feature_count, class_count, 2),
        )
        np.savez(input_path, **dict(zip(("x", "y", "queries", "answers"), arrays, strict=True)))
        subprocess.run(
            [python, "-W", "ignore", Path(__file__).with_name("pydvl_jobs.py"), method, input_path, output_path],
            check=True,
        )
        result = dict(np.load(output_path))
    return Timing(float(result["seconds"]), float(result["megabytes"]), result["values"])


def compute_refit_losses(row_count, query_count, feature_count, class_count):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    x, y = generate_points(row_count, feature_count, class_count, 1)
    query_x, query_y = generate_points(query_count, feature_count, class_count, 2)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    return [
        log_loss(query_y, model.fit(np.delete(x, index, 0), np.delete(y, index)).predict_proba(query_x))
        for index in range(row_count)
    ]


def prepare_cooks_distance(library):
    x, _ = generate_points(100_000, 20, 2, 1)
    y = x[:, 0] + np.random.default_rng(3).normal(size=len(x))
    if library == "untrain":
        value = untrain.value
        return lambda: value(x, y, method="cooks-distance").values
    from statsmodels.api import OLS, add_constant

    return lambda: OLS(y, add_constant(x)).fit().get_influence().cooks_distance[0]


def benchmark_values(arguments):
    jobs = {
        "knn-shapley": (10_000, 1000, 128, 10),
        "leave-one-out": (1000, 500, 20, 2),
        "data-shapley": (200, 500, 20, 2),
    }
    for method, sizes in jobs.items() if arguments.pydvl else ():
        untrain_timing = time_in_subprocess(prepare_valuation, method, *sizes)
        peer_timing = time_pydvl(arguments.pydvl, method, *sizes)
        print_row(f"{method}, {sizes}", "pyDVL", peer_timing, untrain_timing)
        if method == "knn-shapley":
            np.testing.assert_allclose(untrain_timing.result, peer_timing.result, atol=1e-12)
        if method == "leave-one-out":
            correlation = spearmanr(untrain_timing.result, compute_refit_losses(*sizes)).statistic
            print(f"  rank correlation with real refits: {correlation:.4f}")
    peer_timing = time_in_subprocess(prepare_cooks_distance, "statsmodels")
    untrain_timing = time_in_subprocess(prepare_cooks_distance, "untrain")
    np.testing.assert_allclose(untrain_timing.result, peer_timing.result, rtol=1e-6)
    print_row("Cook's distance", "statsmodels", peer_timing, untrain_timing)


def prepare_diagnosis(library):
    x, y = generate_points(50_000, 128, 10, 1)
    centroids, rng = np.array([x[y == label].mean(0) for label in range(10)]), np.random.default_rng(2)
    scores = 0.9 * softmax(x @ centroids.T - (centroids**2).sum(1) / 2, 1) + 0.01
    y = np.where(rng.random(len(y)) < 0.1, rng.integers(0, 10, len(y)), y)
    if library == "untrain":
        diagnose = untrain.diagnose
        return lambda: int(diagnose(x, y, probabilities=scores).label_errors.sum())
    from cleanlab import Datalab

    multiprocessing.set_start_method("fork", force=True)  # its label check fails in spawned processes
    return lambda: Datalab({"y": y}, label_name="y", verbosity=0).find_issues(features=x, pred_probs=scores)


def benchmark_diagnosis(_):
    print_row(
        "Diagnosis, 50,000 × 128",
        "cleanlab",
        time_in_subprocess(prepare_diagnosis, "cleanlab"),
        time_in_subprocess(prepare_diagnosis, "untrain"),
    )


def benchmark_label_errors(_):
    from cleanlab.filter import find_label_issues
    from examples.fashion_mnist import load_split
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import precision_recall_fscore_support
    from sklearn.model_selection import cross_val_predict

    x, y = (tensor.numpy() for tensor in load_split("train")[:20_000])
    x, rng = x.reshape(len(x), -1), np.random.default_rng(1)
    is_flipped, reduced = rng.random(len(y)) < 0.1, PCA(100, random_state=0).fit_transform(x)
    kinds = {"any class": (y + rng.integers(1, 10, len(y))) % 10, "a similar class": SIMILAR_CLASSES[y], "none": y}
    for name, flipped_labels in kinds.items():
        noisy_labels = np.where(is_flipped, flipped_labels, y)
        scores = cross_val_predict(LogisticRegression(max_iter=300), reduced, noisy_labels, method="predict_proba")
        masks = (
            find_label_issues(noisy_labels, scores, n_jobs=1),
            *(
                untrain.diagnose(x, noisy_labels, probabilities=probabilities).label_errors
                for probabilities in (scores, None)
            ),
        )
        cells = (
            precision_recall_fscore_support(noisy_labels != y, mask, average="binary", zero_division=0)[2]
            for mask in masks
        )
        print(
            f"| Flips to {name} |",
            *(f"F1 {f1:.2f}, {mask.sum():,} flags |" for f1, mask in zip(cells, masks, strict=True)),
            flush=True,
        )


def benchmark_million_rows(_):
    timing = time_in_subprocess(prepare_valuation, "knn-shapley", 1_000_000, 1000, 128, 10)
    print(f"KNN-Shapley, 1,000,000 × 1,000 × 128: {timing.seconds:.0f} s, {timing.megabytes:,.0f} MB")


def benchmark_lab(arguments):
    train, test = (arguments.data / f"dcai-lab/{split}.csv" for split in ("train", "test"))
    start_time = time.process_time()
    result = untrain.improve(train, test=test, workers=1)
    print(f"{result!r} in {time.process_time() - start_time:.0f} s. {reporting.summarize_score_change(result, 'test')}")
    for trial in reporting.list_final_trials(result):
        print(f"  {trial.name}: {format_estimate(trial.gain, 'points')}{', kept' if trial.kept else ''}")


def main():
    benchmarks = {
        "values": benchmark_values,
        "diagnosis": benchmark_diagnosis,
        "labels": benchmark_label_errors,
        "million": benchmark_million_rows,
        "lab": benchmark_lab,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pydvl", metavar="PYTHON")
    parser.add_argument("--only", nargs="+", default=list(benchmarks), choices=list(benchmarks))
    arguments = parser.parse_args()
    for name in arguments.only:
        benchmarks[name](arguments)


if __name__ == "__main__":
    main()
