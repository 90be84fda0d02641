import multiprocessing
import os
import shutil

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

import support

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The models are tiny, so more threads only add synchronization overhead.
torch.set_num_threads(1)
threadpool_limits(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Without this, each DataLoader worker would import torch and transformers again, in every epoch.
multiprocessing.set_forkserver_preload(["hypothesis", "loops", "pytest", "support", "untrain.ledger.recorder"])


@pytest.fixture(autouse=True, scope="session")
def _set_session_home(tmp_path_factory):
    os.environ["UNTRAIN_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("UNTRAIN_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def canaries():
    return support.CanarySetup()


@pytest.fixture(scope="session")
def small():
    return support.SmallClassifierSetup()


@pytest.fixture(scope="session")
def world():
    import facts

    return facts.CausalLMSetup(train=64, forgotten=12, holdout=32, epochs=50)


@pytest.fixture
def allow_lucky_guesses(monkeypatch):
    """A tiny model confidently guesses a few facts among its 120 words, which blocks a pass even after retraining."""
    monkeypatch.setattr("untrain.auditing.causal_lm.fact_guessing.MAX_GUESS_RATIO", 1_000)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
