import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import untrain


def make_table(n, seed=0):
    rng = np.random.default_rng(seed)
    columns = {f"c{size}": rng.choice(list("abcdefghijklmnopqrst")[:size], n) for size in (2, 3, 5, 10, 20)}
    return pd.DataFrame(columns | {"age": rng.integers(18, 90, n), "pay": rng.lognormal(size=n)})


def sample_errors(mask, seed=0, rate=0.1):
    return np.random.default_rng([seed, 1]).random(len(mask)) < np.where(mask, 3 * rate, rate)


def compute_jaccard(first, second):
    return np.sum(first & second) / np.sum(first | second)


@pytest.mark.parametrize(
    "rule",
    ["c5 == 'a' and c10 == 'b'", "c2 == 'a' and c5 == 'c' and age >= 76", "pay > 7.8", "c10 == 'c' and 40 <= age < 54"],
)
@pytest.mark.parametrize("rate", [0.08, 0.2])
def test_a_planted_slice_of_2_percent_is_found_once(rule, rate):
    table = make_table(30_000)
    planted = table.eval(rule).to_numpy()
    assert planted.mean() == pytest.approx(0.02, abs=0.002)
    errors = sample_errors(planted, rate=rate)
    (discovered,) = untrain.find_slices(table, errors)
    assert compute_jaccard(discovered.rows, planted) > 0.6
    assert errors[discovered.examples].all()
    assert discovered.rows[discovered.examples].all()
    assert discovered.error_rate.n < 0.6 * discovered.size


def test_slices_are_sorted_by_error_rate_and_match_their_descriptions():
    table = make_table(30_000)
    table["proxy"] = table.c10.where(table.c2.eq("a") | table.c3.ne("a"), "z")
    broad, narrow = table.c3 == "b", (table.c3 == "b") & (table.c10 == "d")
    errors = np.random.default_rng(5).random(30_000) < 0.05 + 0.1 * broad + 0.4 * narrow
    first, second = untrain.find_slices(table.astype(str), errors)
    assert first.description in ("c3 = b and c10 = d", "c3 = b and proxy = d")
    assert second.description == "c3 = b"
    assert np.array_equal(first.rows, narrow)
    assert np.array_equal(second.rows, broad)


def test_a_range_of_dates_is_found():
    days = pd.Series(pd.date_range("2024-01-01", periods=400).repeat(20))
    (discovered,) = untrain.find_slices({"day": days}, sample_errors(days >= "2024-12-26"))
    assert discovered.description.startswith("day ≥ 2024-12")


def test_slice_confirmation_bounds_the_false_positive_rate(monkeypatch):
    # With a low score threshold the search always proposes candidates, so only the confirmation controls the rate.
    monkeypatch.setattr("untrain.evaluation.slice_search.MIN_SLICE_SCORE", -20)
    monkeypatch.setattr("untrain.evaluation.slice_search.BEAM_WIDTH", 6)  # faster, with as many candidates
    table = make_table(1000)[["c3", "c10", "age"]]
    errors = sample_errors((table.c3 == "a").to_numpy())
    shuffled = (np.random.default_rng(seed).permutation(errors) for seed in range(150))
    false_positives = sum(bool(untrain.find_slices(table, mask, depth=2)) for mask in shuffled)
    assert binomtest(false_positives, 150, 0.05, alternative="greater").pvalue > 0.05


def make_texts(n):
    rng = np.random.default_rng(0)
    topics = [["".join(rng.choice(list("abcdefghiklmnoprstu"), 6)) for _ in range(30)] for _ in range(20)]
    topic = rng.integers(0, 20, n)
    return [" ".join(rng.choice(topics[topic_index], 5)) for topic_index in topic], topic, topics


def test_a_word_is_found_in_a_text_column():
    texts, _, _ = make_texts(4000)
    planted = np.arange(4000) % 10 == 0
    (discovered,) = untrain.find_slices(
        {"text": np.where(planted, np.char.add(texts, " 환불!"), texts)}, sample_errors(planted)
    )
    assert (discovered.description, discovered.rows.tolist()) == ('text contains "환불"', planted.tolist())


def test_domino_finds_a_topic_that_no_single_term_covers():
    texts, topic, topics = make_texts(6000)
    discovered = untrain.find_slices({"text": texts}, sample_errors(topic == 3), text="text")
    largest = max(discovered, key=lambda candidate: candidate.size)
    assert compute_jaccard(largest.rows, topic == 3) > 0.6
    assert largest.description.split('"')[1] in topics[3]


def test_domino_finds_a_2_percent_cluster_with_few_false_positives():
    rng = np.random.default_rng(0)
    cluster, labels = rng.integers(0, 50, 15_000), rng.integers(0, 2, 15_000)
    embeddings = rng.normal(size=(50, 24))[cluster] + 0.6 * rng.normal(size=(15_000, 24))
    errors = sample_errors(cluster == 7)
    (discovered,) = untrain.find_slices(None, errors, embeddings=embeddings, labels=labels, predictions=labels ^ errors)
    assert compute_jaccard(discovered.rows, cluster == 7) > 0.4
    shuffled = (rng.permutation(errors[:1500]) for _ in range(12))
    options = {"embeddings": embeddings[:1500], "labels": labels[:1500]}
    assert (
        sum(bool(untrain.find_slices(None, mask, predictions=labels[:1500] ^ mask, **options)) for mask in shuffled)
        <= 2
    )


def test_duplicate_texts_do_not_confirm_a_slice():
    texts, _, _ = make_texts(400)
    errors = sample_errors(np.zeros(400, bool))
    assert untrain.find_slices({"text": texts * 30}, np.tile(errors, 30)) == []


@pytest.mark.parametrize("errors", [[False] * 200, [True] * 200, [True] + [False] * 199])
def test_degenerate_errors_yield_no_slice(errors):
    assert untrain.find_slices(make_table(200).assign(same=1, empty=None, lists=[[1]] * 200), errors) == []


@pytest.mark.parametrize(
    ("errors", "options", "message"),
    [
        ([True], {}, "1 errors for 3 rows"),
        ([0, 0.5, 1], {}, "Row 1 .* 0.5"),
        ([0, None, 1], {}, "Row 1 .* None"),
        ([0, 0, 1], {"text": "nope"}, "It has 'c2'"),
        ([0, 0, 1], {"embeddings": np.zeros((2, 4))}, "each of 3 rows"),
    ],
)
def test_find_slices_rejects_invalid_input(errors, options, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.find_slices(make_table(3), errors, **options)


def test_duplicate_rows_without_text_do_not_confirm_a_slice():
    table, errors = (
        pd.concat([make_table(300)] * 5),
        (np.tile(sample_errors(np.zeros(300, bool), seed), 5) for seed in range(10)),
    )
    assert sum(bool(untrain.find_slices(table, mask)) for mask in errors) <= 1


def test_a_slice_is_found_with_more_columns_than_max_features():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(0, 4, (3000, 250))).add_prefix("c")
    errors = rng.random(3000) < np.where((table.c7 == 0) & (table.c240 == 3), 0.7, 0.05)
    assert untrain.find_slices(table, errors)[0].description == "c7 = 0 and c240 = 3"
