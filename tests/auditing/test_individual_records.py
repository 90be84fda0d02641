"""A few records that are still memorized block a pass, however small the mean gap is."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import untrain
from support import compute_accuracy, drop_records, fit
from untrain.stats.outliers import estimate_tail_probability, find_outliers, standardize_scores


@pytest.mark.parametrize(
    ("kept_count", "has_references", "verdicts"),
    [(10, True, ["leaks"]), (3, False, ["leaks", "inconclusive"]), (1, True, ["leaks", "inconclusive"])],
)
def test_memorized_records_are_reported_and_block_a_pass(canaries, kept_count, has_references, verdicts):
    model = fit(drop_records(canaries.train, canaries.ids[kept_count:]), 7)
    assert compute_accuracy(model, TensorDataset(*canaries.train[:kept_count])) == 1
    settings = {"holdout": canaries.holdout, "before": canaries.model, "fit": canaries.fit if has_references else None}
    audit = untrain.audit(model, canaries.train, canaries.ids, **settings)
    assert audit.verdict in verdicts
    assert audit.reason.startswith("Remaining signal")
    assert {record.position for record in audit.records if record.outcome == "exposed"} <= set(range(kept_count))
    assert sum(record.outcome in ("exposed", "unsettled") for record in audit.records[:kept_count]) > kept_count / 2


def test_prediction_of_a_removed_class_blocks_a_pass(small):
    inputs, labels = small.train.tensors
    removed = np.flatnonzero(labels == 2)
    model = fit(drop_records(small.train, removed[3:]), 0, width=32)
    expected_count = int((model(inputs[removed]).argmax(1) == 2).sum())
    audit = untrain.audit(model, small.train, {"label": 2}, holdout=small.holdout, before=small.model, fit=small.fit)
    check = next(check for check in audit.checks if check.name == "individual records of class 2")
    assert f"assigns {expected_count} records" in check.finding
    assert "removed" not in {record.outcome for record in audit.records}


@pytest.mark.parametrize("degrees_of_freedom", [3, 100])
def test_false_positive_rates_hold_under_heavy_tails(degrees_of_freedom):
    generator = np.random.default_rng(0)
    results = [
        find_outliers(
            generator.standard_t(degrees_of_freedom, 200),
            np.full(200, 8.0),
            [generator.standard_t(degrees_of_freedom, 2000)],
        )
        for _ in range(500)
    ]
    assert np.mean([outliers.p_value < 0.1 for outliers in results]) < 0.1


def test_tail_probability_matches_the_exponential_distribution():
    controls, scores = np.random.default_rng(0).exponential(size=20_000), np.array([1.0, 4.0, 11.0])
    actual = estimate_tail_probability(scores, controls, heavy_tail=False)
    np.testing.assert_allclose(np.log(actual), -scores, rtol=0.1)


def test_standardized_scores_follow_the_baseline_and_the_local_std():
    generator = torch.Generator().manual_seed(0)
    baselines = 10 * torch.rand(20_000, generator=generator).double().numpy()
    controls = 2 * baselines + (1 + baselines / 5) * torch.randn(20_000, generator=generator).numpy()
    queries = np.array([1.0, 9.0])
    scores, _ = standardize_scores(2 * queries + 3 * (1 + queries / 5), queries, controls, baselines)
    np.testing.assert_allclose(scores, 3, rtol=0.1)
