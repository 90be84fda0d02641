"""The fingerprint of user code changes with the values that the code refers to."""

import re
import subprocess
import sys
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from untrain.training.fit_fingerprint import compute_code_fingerprint

VALUE_FACTORIES = {
    "pattern": lambda number: re.compile(f"a{number}"),
    "pattern flags": lambda number: re.compile("a", re.IGNORECASE if number else 0),
    "deque": lambda number: deque([number, object()]),
    "array": lambda number: np.array([number]),
    "scalar array": np.array,
    "object array": lambda number: np.array([number, object()]),
    "tensor": torch.tensor,
    "series values": lambda number: pd.Series([f"a{number}"]),
    "series index": lambda number: pd.Series(["a"], [number]),
    "data frame values": lambda number: pd.DataFrame({"a": [*[0] * 100, number, *[0] * 100], "b": "text"}),
    "data frame columns": lambda number: pd.DataFrame({f"a{number}": [0]}),
}


@pytest.mark.parametrize("name", VALUE_FACTORIES)
def test_fingerprint_depends_on_the_content_of_a_captured_value(name):
    def create_function(value):
        return lambda: value

    functions = [create_function(VALUE_FACTORIES[name](number)) for number in (0, 0, 1)]
    first, equal, different = map(compute_code_fingerprint, functions)
    assert None not in (first, different)
    assert first == equal != different


def test_fingerprint_does_not_import_torch():
    code = (
        "import sys; from untrain.training.fit_fingerprint import compute_code_fingerprint;"
        "assert compute_code_fingerprint(lambda value=object(): value) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_library_state_changes_the_fingerprint_when_it_is_included():
    def compute_fingerprint(captured):
        return compute_code_fingerprint(lambda answer: captured, include_library_state=True)

    weights = np.zeros(10_000)
    changed_weights = weights.copy()
    changed_weights[1] = 1  # between the sampled rows
    assert compute_fingerprint(weights) == compute_fingerprint(weights.copy()) != compute_fingerprint(changed_weights)
    estimators = [LogisticRegression(max_iter=limit) for limit in (5, 5, 6)]
    first, same, changed = map(compute_fingerprint, estimators)
    assert first == same != changed
