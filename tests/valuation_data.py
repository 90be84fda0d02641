"""Data and a brute-force reference for the tests of data valuation."""

import itertools
import math

import numpy as np


def make_points(n, seed, class_count=2, width=3):
    rng = np.random.default_rng(seed)
    y = np.arange(n) % class_count
    return rng.normal(size=(n, width)) + 2 * np.eye(class_count, width)[y], y


def compute_exact_shapley(compute_utility, n):
    values = np.zeros(n)
    for size in range(n):
        for subset in itertools.combinations(range(n), size):
            for row in set(range(n)) - set(subset):
                values[row] += (compute_utility(tuple(sorted((*subset, row)))) - compute_utility(subset)) / (
                    n * math.comb(n - 1, size)
                )
    return values
