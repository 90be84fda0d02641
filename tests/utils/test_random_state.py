"""An import inside the first call of a process leaves the caller's random state as it was."""

import subprocess
import sys

SCRIPT = """
import random

expected = random.getstate()
from untrain import Schema
import sklearn.feature_extraction.text  # as the search for near duplicates does

print(random.getstate() == expected)
"""


def test_deferred_import_preserves_the_global_random_state():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "True"
