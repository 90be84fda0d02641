"""The examples of docs/scikit-learn.md."""

import os
import subprocess
import sys

import untrain
from manual import run_examples

LOADING_CODE = """
import sys

class TorchBlocker:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, TorchBlocker())
import untrain
from untrain.kinds.estimator.state import compute_state_digest
print(compute_state_digest(untrain.load_estimator("churn-v3")))
"""


def test_examples_give_a_model_that_another_process_loads_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/scikit-learn.md", {})
    result = untrain.load("churn-v3")
    assert (result.audit.verdict, result.scope.retained) == ("exact", 796)
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", LOADING_CODE], env=environment, text=True)
    assert output.strip() == result.model_after
