import pytest
from torch.utils.data import TensorDataset

import support
import untrain
from untrain.errors import DivergedError


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_diverged_retraining_falls_back_to_the_approximate_method(monkeypatch):
    def diverge(*_, **__):
        raise DivergedError("Training diverged.")

    train = TensorDataset(*support.create_blobs(300, 0))
    model = support.fit(train, 0, epochs=5)
    monkeypatch.setattr("untrain.training.retraining.scratch.run_classifier_training", diverge)
    result = untrain.forget(model, train, [0])
    assert result.result.inexact_reason == "The built-in retraining failed. Training diverged."
    assert support.have_equal_weights(result.model, untrain.forget(model, train, [0], method="approximate").model)
    with pytest.raises(DivergedError):
        untrain.forget(model, train, [0], method="retrain")
