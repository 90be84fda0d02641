"""A classifier's calibrated membership signals, from its margins and those of control models."""

from collections.abc import Sequence

import numpy as np
import torch

from untrain.attacks.calibration import MarginSignals, compute_label_margins
from untrain.data.dataset import RecordIndices
from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_SCALE, ScoreRegression, estimate_relative_std
from untrain.stats.record_signals import RecordSignals, estimate_run_correlation

MAX_RELABELLED_CONTROLS = 20_000


def _compute_control_margins(signals: MarginSignals) -> Floats:
    """Return the holdout margins under the true labels, and then under every class in turn.

    A memorized record shifts the logit of its label on many other inputs too. Controls under the forget labels alone
    would count that shift as noise, and hide the record.
    """
    assert signals.logits is not None
    row_count, class_count = signals.logits.holdout.shape
    labels_per_row = int(np.clip(MAX_RELABELLED_CONTROLS // row_count, 1, class_count))
    labels = torch.arange(row_count * labels_per_row).view(row_count, -1) % class_count
    margins = compute_label_margins(signals.logits.holdout.double(), labels)
    return np.concatenate([signals.holdout_margins, margins.ravel()])


class MarginCalibrator:
    """Compares a model's margins with those of the holdout records that `controls` find equally difficult.

    A signal is in the unit of the controls' margins, so it depends on neither the model's temperature nor its noise.
    A record that varies more between the controls than a holdout record does has a larger scale. `labels` are the
    records' labels, and `min_correlation` is the least correlation that is assumed between their noise.
    """

    def __init__(self, controls: Sequence[MarginSignals], labels: RecordIndices, min_correlation: float) -> None:
        control_margins = [_compute_control_margins(control) for control in controls]
        self._baseline, self._baseline_margins = MarginSignals.from_average(list(controls)), np.mean(control_margins, 0)
        self._scales, self._control_scales = np.ones(len(labels)), np.ones(len(self._baseline_margins))
        self._correlation = min_correlation
        if len(controls) == 1:
            return
        regressions = [ScoreRegression.from_controls(margins, self._baseline_margins) for margins in control_margins]

        def standardize_runs(runs: list[Floats]) -> Floats:  # [controls, records]
            baselines = np.mean(runs, axis=0)
            return np.array([fit.compute_z_scores(run, baselines) for fit, run in zip(regressions, runs, strict=True)])

        variance_by_label = {
            label: standardize_runs([control.holdout_by_label[label] for control in controls]).var(0).mean()
            for label in self._baseline.holdout_by_label
        }
        scores = standardize_runs([control.forget for control in controls])
        self._scales, self._control_scales = estimate_relative_std(
            scores, standardize_runs(control_margins), np.array([variance_by_label[label] for label in labels.tolist()])
        )
        self._correlation = estimate_run_correlation(scores, min_correlation)

    def calibrate_margins(self, model: MarginSignals) -> RecordSignals:
        margins, baselines = _compute_control_margins(model), self._baseline.forget
        regression = ScoreRegression.from_controls(margins, self._baseline_margins)
        control_scores = regression.compute_z_scores(margins, self._baseline_margins) / self._control_scales
        holdout, relabelled = np.split(control_scores, [len(model.holdout_margins)])
        units = regression.predict_scales(baselines) / max(regression.slope, MIN_SCALE)
        signals = units * regression.compute_z_scores(model.forget, baselines)
        return RecordSignals(signals, units * self._scales, holdout, (relabelled,), self._correlation)
