"""A classifier's calibrated signals, on simulated logits whose membership signal and noise are known."""

import numpy as np
import pytest
import torch

from untrain.attacks.calibration import MarginSignals, SplitLogits, compute_label_margins
from untrain.attacks.margin_signals import MarginCalibrator

CLASS_COUNT, HOLDOUT_COUNT, SIGNAL, NOISE_STD = 10, 600, 12.0, 0.7


class SimulatedRuns:
    """Training runs that share their expected logits. The records are mislabelled as class 0."""

    def __init__(self, record_count, label_noise_std=NOISE_STD):
        self.generator, self.labels = np.random.default_rng(0), np.zeros(record_count, np.int64)
        self.classes = np.concatenate([np.ones(record_count, np.int64), np.arange(HOLDOUT_COUNT) % CLASS_COUNT])
        self.expected = 10 * np.eye(CLASS_COUNT)[self.classes] + self.generator.normal(0, 2, (len(self.classes), 10))
        self.noise_stds = np.array([label_noise_std, *[NOISE_STD] * (CLASS_COUNT - 1)])
        self.calibrator = MarginCalibrator([self.sample_run() for _ in range(4)], self.labels, 0.05)

    def sample_run(self, fraction=0.0, noise_factor=1.0, logit_scale=1.0):
        logits = self.expected + noise_factor * self.noise_stds * self.generator.normal(size=self.expected.shape)
        logits[: len(self.labels), 0] += fraction * SIGNAL
        split = SplitLogits(*torch.from_numpy(logit_scale * logits).split([len(self.labels), HOLDOUT_COUNT]))
        return MarginSignals.from_logits(split, self.labels, self.classes[len(self.labels) :])

    def calibrate_run(self, **settings):
        return self.calibrator.calibrate_margins(self.sample_run(**settings))


def test_label_margins_equal_the_log_odds():
    logits = torch.randn(20, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(60).view(20, 3) % 5
    expected = logits.softmax(1).logit().gather(1, labels)
    np.testing.assert_allclose(compute_label_margins(logits, labels), expected, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"noise_factor": 2.5}, {"logit_scale": 3.0}], ids=str)
def test_signal_depends_on_neither_noise_nor_temperature(settings):
    signals = SimulatedRuns(100).calibrate_run(fraction=0.5, **settings)
    assert signals.signals.mean() == pytest.approx(0.5 * SIGNAL, rel=0.12)


def test_noisier_model_has_wider_scales():
    runs = SimulatedRuns(20)
    ratio = runs.calibrate_run(noise_factor=3.0).scales.mean() / runs.calibrate_run().scales.mean()
    assert ratio == pytest.approx(np.sqrt((9 + 1 / 4) / (1 + 1 / 4)), rel=0.15)


def test_record_that_disturbs_the_logit_of_its_label_still_stands_out():
    runs = SimulatedRuns(1)
    runs.noise_stds[0] = SIGNAL / 2
    z_scores = [runs.calibrate_run(fraction=1.0).z_scores[0] for _ in range(20)]
    assert np.median(z_scores) > 5  # it is 2 among the controls under its own label


def test_label_that_varies_more_between_runs_does_not_stand_out():
    runs = SimulatedRuns(1, label_noise_std=4 * NOISE_STD)
    samples = [runs.calibrate_run() for _ in range(60)]
    assert np.std([signals.z_scores[0] / signals.null_std for signals in samples]) < 1.25
