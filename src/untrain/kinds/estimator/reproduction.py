"""Load an estimator's result and data, and fit it again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from untrain.data.dataset import RecordIndices
from untrain.data.schema import Schema
from untrain.kinds.estimator.files import load_with_template, resolve_estimator
from untrain.kinds.estimator.layout import resolve_layout
from untrain.kinds.estimator.prediction import call_predictor
from untrain.kinds.estimator.records import TableRecords, read_source
from untrain.kinds.estimator.state import compute_state_digest, list_components
from untrain.kinds.estimator.training import fit_clone, run_fit
from untrain.models.weights import StateDict
from untrain.results import Estimate
from untrain.stats.intervals import estimate_proportion
from untrain.tasks.reproduction import ReproductionInputs
from untrain.training.user_fit import sample_evenly

MAX_AGREEMENT_ROWS = 1000


@dataclass(frozen=True)
class EstimatorReproducer:
    inputs: ReproductionInputs
    records: TableRecords
    saved_module: Any

    @property
    def schema(self) -> Schema:
        return self.inputs.schema

    @property
    def base_state(self) -> StateDict:
        return {}

    def train_model(self, indices: RecordIndices) -> Any:
        recipe, fit = self.inputs.recipe, self.inputs.fit
        if recipe.trainer != "fit":
            return fit_clone(self.saved_module, self.records, indices, recipe.seed)
        assert fit is not None
        return run_fit(fit, self.records.get_rows(indices), recipe.seed)

    def get_state(self, module: Any) -> StateDict:
        """Return the digest of each component, as a tensor of bytes."""
        digests = {name: compute_state_digest(component) for name, component in list_components(module).items()}
        return {name: torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8) for name, digest in digests.items()}

    def measure_agreement(self, module: Any, indices: RecordIndices) -> Estimate:
        sample = sample_evenly(indices, MAX_AGREEMENT_ROWS)
        expected, actual = (
            call_predictor(model, self.records.get_inputs(sample)) for model in (self.saved_module, module)
        )
        is_equal = np.isclose(expected, actual) if expected.dtype.kind == "f" else expected == actual
        return estimate_proportion(int(is_equal.reshape(len(sample), -1).all(1).sum()), len(sample))


def load_estimator_reproducer(inputs: ReproductionInputs) -> EstimatorReproducer:
    """`inputs.model` is needed only to vouch for the user's own classes and functions in the saved file."""
    saved = load_with_template(inputs.directory, resolve_estimator(inputs.model))
    table = read_source(inputs.train, "training data")
    layout = resolve_layout(saved, table, inputs.schema, None, inputs.recipe.settings)
    return EstimatorReproducer(inputs, TableRecords(inputs.train, table, saved, layout), saved)
