import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.preprocessing import normalize

import untrain
from untrain.diagnostics import label_noise
from untrain.reporting.valuation import list_issues
from untrain.tables.features import fit_text_embedder


def make_clusters(n, seed, separation=4.0, class_priors=None, width=6):
    rng = np.random.default_rng(seed)
    y = rng.choice(4, n, p=class_priors)
    return rng.normal(size=(n, width)) + separation * np.eye(4, width)[y], y


@pytest.mark.parametrize("separation", [2.5, 5.0])
def test_clean_data_has_almost_no_issues(separation):
    result = untrain.diagnose(*make_clusters(800, 0, separation))
    assert result.label_errors.sum() <= 4
    assert result.outliers.sum() <= 2
    assert {title for title, _ in list_issues(result)} <= {"Labels", "Outliers"}


@pytest.mark.parametrize("similar", [False, True])
@pytest.mark.parametrize("with_probabilities", [False, True])
def test_flipped_labels_are_found_with_their_true_class(similar, with_probabilities):
    (x, y), names = make_clusters(800, 0), np.array(["1", "2", "10", "x"])
    flipped = np.arange(800) < 80
    noisy_y = names[np.where(flipped, y ^ 1 if similar else (y + 1 + np.arange(800) % 3) % 4, y)]
    scores = {
        "probabilities": cross_val_predict(LogisticRegression(), x, noisy_y, method="predict_proba"),
        "classes": sorted(names),
    }
    result = untrain.diagnose(x, noisy_y, **(scores if with_probabilities else {}))
    assert f1_score(flipped, result.label_errors) > 0.9
    assert np.mean(result.suggestions == names[y]) > 0.98


def test_label_errors_are_ranked_by_benefit():
    (x, y), test = make_clusters(1500, 0, 3), make_clusters(20_000, 1, 3)
    result = untrain.diagnose(x, noisy_y := np.where(np.arange(1500) < 375, (y + 1) % 4, y))
    scores = []
    for half in np.array_split([suspect.position for suspect in result.suspects], 2):
        corrected_y = noisy_y.copy()
        corrected_y[half] = result.suggestions[half]
        scores.append(KNeighborsClassifier(3).fit(x, corrected_y).score(*test))
    assert scores[0] > scores[1] + 0.01


def test_outliers_are_detected_and_a_rare_class_is_exempt():
    x, y = make_clusters(600, 0)
    x[:3] += 15 * np.eye(6)[3:]
    x[3:9], y[3:9] = 3 * x[3:9] - 40, 4
    x[9], y[9] = 60, 5
    result = untrain.diagnose(x, y)
    assert (result.outlier_rows, result.rare_classes) == ([0, 1, 2], ["4", "5"])
    assert not result.label_errors[:10].any()


def test_diagnose_detects_duplicates_conflicts_bad_scale_and_sorted_labels():
    x, y = make_clusters(600, 0)
    x, y = x[y.argsort()], np.sort(y)
    x[1], x[3], x[599] = x[0], x[2] + 1e-3, x[4]
    result = untrain.diagnose(np.c_[x * [1, 1, 1, 1, 1, 300], np.ones(600)], y)
    assert (result.duplicate_sets, result.conflict_sets) == ([[0, 1], [2, 3], [4, 599]], [[4, 599]])
    assert (list(result.out_of_scale), result.constant, result.sorted_by_label) == (["x5"], ["x6"], True)


def test_diagnose_detects_confusable_classes_and_mixed_regions():
    (x, y), rng = make_clusters(1000, 0, 5), np.random.default_rng(1)
    result = untrain.diagnose(x, np.where((y == 3) & (rng.random(1000) < 0.5), 4, y))
    assert ([(pair.first, pair.second) for pair in result.merge], result.other_rows) == ([("3", "4")], [])
    x[:80] = rng.normal(size=(80, 6)) - 5
    result = untrain.diagnose(x, y)
    assert result.merge == []
    assert f1_score(np.arange(1000) < 80, np.isin(np.arange(1000), result.other_rows)) > 0.8


def test_explanations_cover_all_five_reasons():
    (x, y), rng = make_clusters(1200, 0, 5), np.random.default_rng(1)
    x[:100], y[:100] = rng.normal(size=(100, 6)) - 5, np.arange(100) % 4
    x[100:104], y[100:104], y[104:200] = [2.5, 2.5, 0, 0, 0, 0], [0, 1, 0, 1], (y[104:200] + 1) % 4
    center = 5 * np.eye(6)[0]
    queries, labels, y_pred = (
        [center, np.full(6, -5), np.full(6, 30), center + 0.1, x[100], center],
        [2, 0, 0, 0, 0, 0],
        [0, 1, 1, 3, 1, 0],
    )
    result = untrain.diagnose(x, y, validation=(np.array(queries), labels), predictions=y_pred)
    assert [explanation.reason for explanation in result.explanations] == [
        "wrong-label",
        "no-class",
        "outlier",
        "weak-model",
        "conflict",
    ]
    assert result.explanations[0].nearest == np.linalg.norm(x - center, axis=1).argsort()[:3].tolist()


def test_approximate_neighbor_search_has_high_recall(monkeypatch):
    x = make_clusters(3000, 0)[0].astype(np.float32)
    distances, exact = NearestNeighbors(n_neighbors=5).fit(x).kneighbors()
    np.testing.assert_allclose(label_noise.find_nearest_neighbors(x, 5)[1], distances, rtol=1e-4)
    monkeypatch.setattr(label_noise, "MAX_EXACT_SEARCH_ROWS", 100)
    monkeypatch.setattr(label_noise, "APPROXIMATE_CANDIDATES", 600)
    assert np.mean(label_noise.find_nearest_neighbors(x, 5)[0] == exact) > 0.97


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(20), [0] * 20, "1 distinct label"),
        (np.ones((20, 2)), [0, 1] * 10, "all identical"),
        (np.eye(3), [0, 1, 0], "too few"),
    ],
)
def test_diagnose_rejects_invalid_input(x, y, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.diagnose(x, y)


def test_improve_raises_the_test_score_without_using_the_test_set():
    def make_flawed_data(n, seed):
        x, y = make_clusters(n, seed, 2.0, [0.04, 0.32, 0.32, 0.32])
        return x * [1, 1, 1, 1, 1, 500], y

    (x, y), test, model = (
        make_flawed_data(700, 0),
        make_flawed_data(1500, 1),
        KNeighborsClassifier(15, algorithm="brute"),
    )
    result = untrain.improve(x, y, estimator=model, validation=make_flawed_data(1500, 2), test=test, repeats=1)
    accepted = [step.name for step in result.steps if step.kept]
    assert accepted[0] in ("scale x5", "drop x5", "scale all numbers")
    assert "up-sample class 0" in accepted
    after = balanced_accuracy_score(test[1], model.fit(result.x, result.y).predict(result.apply(test[0])))
    assert after > balanced_accuracy_score(test[1], model.fit(x, y).predict(test[0])) + 0.35
    assert result.test.after.value == pytest.approx(after, abs=0.02)
    with_reversed_test_labels = untrain.improve(
        x, y, estimator=model, validation=make_flawed_data(1500, 2), test=(test[0], test[1][::-1]), repeats=1
    )
    assert with_reversed_test_labels.steps == result.steps


def test_improve_rejects_gains_due_to_training_noise():
    def fit_noisy_model(x, y):
        """Any change to the data reseeds the noise in the coefficients, without improving the expected score."""
        model = LogisticRegression(solver="newton-cholesky").fit(x[:, :4], y)
        model.coef_ = np.pad(
            model.coef_ + np.random.default_rng(abs(int(1e6 * x.sum()))).normal(0, 0.3, (4, 4)),
            ((0, 0), (0, x.shape[1] - 4)),
        )
        model.n_features_in_ = x.shape[1]
        return model

    results = [
        untrain.improve(*make_clusters(150, seed, 2.5, width=8), fit=fit_noisy_model, repeats=1, seed=seed)
        for seed in range(8)
    ]
    assert sum(any(step.gain.value > 0.01 for step in result.steps) for result in results) >= 3
    assert sum(any(step.kept for step in result.steps) for result in results) <= 1


def test_a_learning_curve_shows_where_more_data_helps():
    rng = np.random.default_rng(0)

    def make_data(n):
        x = np.c_[rng.random((n, 2)), 9 * (rng.random(n) < 0.3)]
        return x, np.where(x[:, 2] > 0, (x[:, 0] * 5).astype(int) + (x[:, 1] * 5).astype(int), x[:, 0] > 0.5) % 2

    result = untrain.improve(*make_data(800), validation=make_data(1500), estimator=KNeighborsClassifier(1), repeats=1)
    curve = next(curve for curve in result.curves if curve.name == "x2 = 9")
    assert curve.more_data == "helps"
    assert curve.accuracies[0].value < curve.accuracies[2].low


def test_id_and_label_columns_are_excluded_from_the_features():
    x, y = make_clusters(300, 0)
    x, y = x[y.argsort()], np.sort(y)
    noisy_y = np.where(flipped := np.arange(300) % 15 == 0, (y + 1) % 4, y)
    table = pd.DataFrame(
        {"score": x[:, 0], "loss": x[:, 1], "vector": list(x[:, 2:]), "customer_id": range(300), 7: noisy_y}
    )
    result = untrain.diagnose(table, noisy_y)
    assert f1_score(flipped, result.label_errors) > 0.85
    assert result.notes[0].startswith("The features are 'score', 'loss', 'vector', not 'customer_id'.")


def test_uninformative_features_yield_no_label_errors():
    result = untrain.diagnose(*make_clusters(500, 0, separation=0))
    assert (result.suspects, "hardly predict" in result.notes[0]) == ([], True)


def test_ids_raises_after_the_array_is_modified():
    x, y = make_clusters(100, 0)
    result = untrain.diagnose(x, y)
    x[:] = x[::-1]
    with pytest.raises(untrain.InputError, match="has changed"):
        result.ids()


def test_too_many_classes_are_rejected():
    with pytest.raises(untrain.InputError, match="limits are 2,000 classes"):
        untrain.diagnose(np.arange(9000.0)[:, None], [f"class {row % 3000}" for row in range(9000)])


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d.%m.%Y %H:%M", "%d %b %Y"])
def test_date_columns_are_excluded_from_the_features(date_format):
    days = pd.date_range("2025-01-01", periods=20).strftime(date_format).tolist() * 2
    table = pd.DataFrame({"size": np.arange(40) % 2 + np.arange(40) / 99, "day": days, "label": np.arange(40) % 2})
    assert "The features are 'size', not 'day'." in untrain.diagnose(table).notes[0]


def test_text_embeddings_match_scikit_learn(monkeypatch):
    monkeypatch.setattr("untrain.tables.features.MAX_FITTED_TEXTS", 7)
    corpus = ["a b", "Lost my card", "card card\tlost", "where is it?", "카드를 잃어버렸어요", "x"]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
    queries, tfidf = [*corpus, "", " ", "my new cards"], vectorizer.fit_transform(corpus)
    expected = normalize(TruncatedSVD(6).fit(tfidf).transform(vectorizer.transform(queries)))
    actual = fit_text_embedder(corpus, 6)(queries)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-4)


def test_the_folds_of_improve_do_not_depend_on_the_order_of_the_columns():
    x, y = make_clusters(100, 0, 1.5)
    first, second = (
        untrain.improve(features, y, estimator=KNeighborsClassifier(), repeats=1) for features in (x, x[:, ::-1])
    )
    assert first.validation.before == second.validation.before
