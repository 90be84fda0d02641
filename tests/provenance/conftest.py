import pytest

from lineages import TRAIN, fit, retrain


@pytest.fixture(scope="module")
def original():
    return fit(TRAIN, 42)


@pytest.fixture
def first(original, tmp_path):
    result, _ = retrain(original, [1, 2])
    result.save(tmp_path / "first")
    return result
