import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest, fisher_exact, gamma, norm

from untrain.stats.differences import compute_rank_difference, compute_rate_difference
from untrain.stats.intervals import (
    NULL_VARIANCE,
    compute_fisher_p_value,
    compute_mcnemar_p_value,
    count_below,
    estimate_auc,
    estimate_proportion,
)


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_proportion_interval_is_wilson_with_poisson_limits_at_the_extremes(counts):
    estimate = estimate_proportion(*counts)
    expected = binomtest(*counts).proportion_ci(method="wilson")
    successes, n = counts
    low = min(expected.low, gamma.ppf(0.05, successes) / n if 1 <= successes <= 3 else 1)
    high = max(expected.high, 1 - gamma.ppf(0.05, n - successes) / n if 1 <= n - successes <= 3 else 0)
    assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=1e-4 / n)


@pytest.mark.parametrize("n", [1, 2, 3, 5, 10, 30, 100])
def test_proportion_interval_keeps_its_mean_and_minimum_coverage(n):
    limits = np.array(
        [
            (estimate.low, estimate.high)
            for estimate in (estimate_proportion(successes, n) for successes in range(n + 1))
        ]
    )
    true_rates = np.linspace(0.001, 0.999, 999)[:, None]
    coverage = (
        binom.pmf(range(n + 1), n, true_rates) * ((limits[:, 0] <= true_rates) & (true_rates <= limits[:, 1]))
    ).sum(1)
    assert coverage.mean() > 0.95
    assert coverage.min() > 0.91


@given(st.lists(st.integers(0, 300), min_size=4, max_size=4))
def test_exact_p_values_match_scipy(cells):
    a, b, c, d = cells
    assert compute_fisher_p_value(a, a + b, a + c, sum(cells)) == pytest.approx(
        fisher_exact([[a, b], [c, d]], "greater").pvalue
    )
    assert compute_mcnemar_p_value(a, b) == pytest.approx(binomtest(a, a + b).pvalue if a + b else 1)


def test_no_observations_is_undefined_and_not_zero():
    assert estimate_proportion(0, 0).to_dict() == {"value": None, "low": None, "high": None, "n": 0}


@pytest.mark.parametrize(("cases", "controls"), [(1, 200), (5, 200), (100, 100), (300, 40)])
@pytest.mark.parametrize("shift", [0.0, 1.0, 3.0])
def test_auc_interval_keeps_its_coverage(cases, controls, shift):
    generator, true_auc, covered = np.random.default_rng(0), norm.cdf(shift / 2**0.5), []
    for _ in range(600):
        below = count_below(generator.normal(shift, 1, cases), np.sort(generator.normal(0, 1, controls)))
        estimate = estimate_auc(below / controls, controls)
        covered.append(estimate.low <= true_auc <= estimate.high)
    assert np.mean(covered) > 0.92


def test_perfect_auc_on_few_records_has_a_wide_interval():
    assert estimate_auc(np.ones(3), 100).low < 0.75


@pytest.mark.parametrize("n", [10, 100, 400])
def test_magnitude_bound_has_95_percent_coverage(n):
    generator, true_difference = np.random.default_rng(1), norm.cdf(0.36 / 2**0.5) - 0.5
    bounds = [
        compute_rank_difference(
            count_below(generator.normal(0.36, 1, n), np.sort(generator.normal(size=300))) / 300,
            0.5,
            NULL_VARIANCE,
            300,
        ).magnitude_bound
        for _ in range(1000)
    ]
    assert np.mean(np.array(bounds) < true_difference) < 0.065


def test_training_run_variance_does_not_inflate_the_false_positive_rate():
    generator, rejections = np.random.default_rng(2), []
    for _ in range(1000):
        runs = (generator.random((5, 2000)) < 0.5 + generator.normal(0, 0.08, (5, 1))).astype(float)
        rejections.append(compute_rate_difference(runs[0], runs[1:]).p_value < 0.05)
    assert np.mean(rejections) < 0.08


def test_zero_successes_give_the_rule_of_three():
    assert compute_rate_difference(np.zeros(300), 0.0).magnitude_bound == pytest.approx(0.01, rel=0.02)
