from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binom

import untrain
from untrain.stats.bounds import compute_mean_bounds, compute_sequential_upper_bound, count_required_zero_scores

DISTRIBUTIONS = {
    "rare": lambda generator, n: (generator.random(n) < 0.02) * 1.0,
    "coin": lambda generator, n: (generator.random(n) < 0.5) * 1.0,
    "nearly always": lambda generator, n: (generator.random(n) < 0.97) * 1.0,
    "mass at both ends": lambda generator, n: np.clip(generator.normal(0.2, 0.6, n), 0, 1),
    "low, with a rare 1": lambda generator, n: np.where(generator.random(n) < 0.01, 1, generator.beta(2, 30, n)),
}


def test_zero_scores_reproduce_the_published_bounds():
    dkw, betting = (untrain.leakage_bounds(np.zeros(1024), method=method) for method in ("dkw", "betting"))
    assert (dkw.binary, dkw.mean, dkw.exceed(0)) == pytest.approx((0.00449, 0.0474, 0.0474), abs=5e-5)
    assert betting.mean < 0.006
    assert betting.ed == 0


def test_std_bound_includes_the_mass_at_zero():
    assert untrain.leakage_bounds([0] * 512 + [1] * 512).std == 0.5
    assert untrain.leakage_bounds(np.full(100_000, 0.4)).std < 0.1


def test_binary_bound_inverts_the_binomial_cdf():
    assert binom.cdf(7, 200, untrain.leakage_bounds([1] * 7 + [0] * 193).binary) == pytest.approx(0.01)
    assert untrain.leakage_bounds([True] * 5).binary == 1
    assert untrain.leakage_bounds([0, 0.5]).binary is None


def test_leak_at_k_and_ed_follow_their_definitions():
    scores = [0.9, 0.5, 0.1, 0.6, 0, 0, 0.2]
    bounds = untrain.leakage_bounds(scores)
    assert bounds.leak_at(3) == pytest.approx(np.mean([max(subset) > 0.5 for subset in combinations(scores, 3)]))
    assert bounds.ed == pytest.approx(np.mean(scores) + 2 * np.std(scores))
    assert bounds.mean == untrain.leakage_bounds(scores[::-1]).mean


@pytest.mark.parametrize("n", [20, 300])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_every_bound_keeps_its_coverage(name, n):
    generator, alpha, trial_count = np.random.default_rng(0), 0.1, 300
    population = DISTRIBUTIONS[name](generator, 1_000_000)
    mean, std, tails = population.mean(), population.std(), {x: (population > x).mean() for x in (0, 0.05, 0.3, 0.9)}
    failure_counts = np.zeros(5)
    for _ in range(trial_count):
        scores = DISTRIBUTIONS[name](generator, n)
        dkw, binary = (untrain.leakage_bounds(values, alpha, method="dkw") for values in (scores, scores > 0.3))
        exceeded = any(dkw.exceed(x) < tail for x, tail in tails.items())
        failure_counts += [
            untrain.leakage_bounds(scores, alpha).mean < mean,
            dkw.mean < mean,
            dkw.std < std,
            exceeded,
            binary.binary < tails[0.3],
        ]
    assert failure_counts.max() <= binom.ppf(0.999, trial_count, alpha)


@pytest.mark.parametrize("name", ["rare", "mass at both ends"])
def test_betting_bounds_are_valid_under_optional_stopping(name):
    generator, alpha, trial_count = np.random.default_rng(1), 0.2, 100
    mean, failure_counts = DISTRIBUTIONS[name](generator, 1_000_000).mean(), np.zeros(2)
    for _ in range(trial_count):
        scores = DISTRIBUTIONS[name](generator, 1500).round(2)
        low, high = np.array([compute_mean_bounds(scores[:n], alpha) for n in np.geomspace(5, 1500, 16).astype(int)]).T
        failure_counts += [low.max() > mean, high.min() < mean]
    assert failure_counts.max() <= alpha * trial_count


@pytest.mark.parametrize(("rate", "alpha"), [(0.01, 0.01), (0.2, 1e-5), (0.001, 0.05)])
def test_required_zero_score_count_is_sufficient_and_tight(rate, alpha):
    count = count_required_zero_scores(rate, alpha)
    assert compute_sequential_upper_bound(0, count, alpha) <= rate < compute_sequential_upper_bound(0, count - 1, alpha)
    assert count <= 1.04 * np.log(alpha) / np.log1p(-rate) + 1  # the sample count of the fixed-size test


@pytest.mark.parametrize(("rate", "alpha"), [(0.01, 0.01), (0.3, 0.1), (0.9, 0.5)])
def test_sequential_upper_bound_is_valid_when_evaluated_after_every_sample(rate, alpha):
    """Compute the exact error probability by dynamic programming over the leak count."""
    probabilities, min_leak_count, error_probability = np.ones(1), 0, 0.0
    for n in range(1, 3000):
        probabilities = np.convolve(probabilities, [1 - rate, rate])
        while compute_sequential_upper_bound(min_leak_count, n, alpha) < rate:
            error_probability += probabilities[0]
            probabilities, min_leak_count = probabilities[1:], min_leak_count + 1
    assert 0.2 * alpha < error_probability <= alpha


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([0, 1.2], "1.2 at position 1"),
        ([np.nan], "nan at position 0"),
        ([0, None], "position 1"),
        ([], "shape"),
        (["x"], "numbers"),
    ],
)
def test_invalid_scores_are_rejected(scores, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.leakage_bounds(scores)
