"""Load a regression or multi-label result with its data and `base`, and train it again from its recipe."""

from dataclasses import replace

import numpy as np
from torch import nn

from untrain.data.dataset import RecordIndices
from untrain.kinds.regression.model import TargetModel
from untrain.kinds.regression.objective import create_training_inputs
from untrain.kinds.regression.records import TargetRecords, load_datasets
from untrain.kinds.regression.request import TARGET_LABELS
from untrain.kinds.regression.training import apply_recipe_kind, select_recipe_loss
from untrain.provenance.verification import CONFIG_FILES
from untrain.results import Estimate
from untrain.stats.intervals import estimate_proportion
from untrain.tasks.classifier.reproduction import (
    MAX_AGREEMENT_ROWS,
    ClassifierReproducer,
    load_plain_classifier,
    load_pretrained_classifier,
)
from untrain.tasks.model_format import resolve_weights_file
from untrain.tasks.reproduction import ReproductionInputs
from untrain.training.retraining.classifier import run_recipe
from untrain.training.user_fit import sample_evenly

AGREEMENT_TOLERANCE = 0.1  # in standard deviations of each target


class RegressionReproducer(ClassifierReproducer):
    records: TargetRecords
    saved: TargetModel
    template: TargetModel

    def train_model(self, indices: RecordIndices) -> nn.Module:
        recipe = self.inputs.recipe
        if recipe.trainer == "fit":
            return super().train_model(indices)
        loss = select_recipe_loss(recipe.settings, self.inputs.options.loss)
        template = apply_recipe_kind(self.template, recipe.settings)
        inputs = create_training_inputs(template, self.base_state, self.records, indices, recipe.seed, loss)
        return run_recipe(inputs, recipe.settings)[1].module

    def measure_agreement(self, module: nn.Module, indices: RecordIndices) -> Estimate:
        saved = apply_recipe_kind(self.saved, self.inputs.recipe.settings)
        sample, models = sample_evenly(indices, MAX_AGREEMENT_ROWS), (saved, replace(saved, module=module))
        expected, actual = (model.predict_targets(self.records, sample) for model in models)
        is_close = np.abs(expected - actual) <= AGREEMENT_TOLERANCE * self.records.targets[sample].std(0)
        return estimate_proportion(int(is_close.all(1).sum()), len(sample))


def load_regression_reproducer(inputs: ReproductionInputs) -> RegressionReproducer:
    if any((inputs.directory / name).is_file() for name in CONFIG_FILES):
        from untrain.kinds.regression.hugging_face import TargetDataReader  # imports transformers

        loaded = load_pretrained_classifier(inputs, TargetDataReader, TARGET_LABELS)
    else:
        train, _, schema = load_datasets(inputs.train, None, inputs.schema)
        weights_file = resolve_weights_file(inputs.directory)
        loaded = load_plain_classifier(replace(inputs, train=train, schema=schema), weights_file, TARGET_LABELS)
    return RegressionReproducer(**vars(loaded))
