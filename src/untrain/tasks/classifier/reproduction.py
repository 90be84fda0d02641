"""Load a classifier's result, data and `base`, and train it again from its recipe."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from untrain.data.dataset import RecordIndices, Records, convert_tables, read_dataset_by_schema
from untrain.data.schema import Schema
from untrain.errors import InputError
from untrain.models.classifier import Classifier, copy_module, get_forward_method
from untrain.models.initialization import WeightInitializer
from untrain.models.weights import StateDict, get_tensor_state, load_weights, read_weights
from untrain.provenance.recipes import restore_base_rounding
from untrain.results import Estimate
from untrain.results.exactness import TensorSource
from untrain.stats.intervals import estimate_proportion
from untrain.tasks.classifier.request import CLASS_LABELS, LabelFormat
from untrain.tasks.classifier.training import adapt_loss
from untrain.tasks.reproduction import ReproductionInputs, erase_tensors
from untrain.training.retraining.classifier import train_classifier
from untrain.training.user_fit import FitRunner, sample_evenly

MAX_AGREEMENT_ROWS = 1000


@dataclass(frozen=True)
class ClassifierReproducer:
    """`template` has the architecture and the output format of `saved`, and none of its values."""

    inputs: ReproductionInputs
    records: Records
    schema: Schema
    base_state: StateDict
    saved: Classifier
    template: Classifier

    @property
    def saved_module(self) -> nn.Module:
        return self.saved.module

    def train_model(self, indices: RecordIndices) -> nn.Module:
        recipe, loss, template = self.inputs.recipe, self.inputs.options.loss, self.template
        if recipe.trainer == "fit":
            assert self.inputs.fit is not None
            model = FitRunner(self.inputs.fit, template, self.records, (), None)(indices, recipe.seed)
        else:
            criterion = None if loss is None else adapt_loss(loss, template, self.records.labels[indices])
            model = train_classifier(
                template, self.base_state, self.records, indices, recipe.seed, recipe.settings, criterion
            )
        return model.cast_like(template).module

    def get_state(self, module: nn.Module) -> StateDict:
        return get_tensor_state(module)

    def measure_agreement(self, module: nn.Module, indices: RecordIndices) -> Estimate:
        sample, models = sample_evenly(indices, MAX_AGREEMENT_ROWS), (self.saved, self.saved.with_module(module))
        expected, actual = (model.predict_logits(self.records, sample).argmax(1) for model in models)
        return estimate_proportion(int((expected == actual).sum()), len(sample))


def _create_reproducer(
    inputs: ReproductionInputs, saved: nn.Module, architecture: nn.Module, label_format: LabelFormat
) -> ClassifierReproducer:
    """`inputs` has a dataset and the weights of `base`. `architecture` is overwritten."""
    train, _, schema = convert_tables(inputs.train, None, inputs.schema)
    records = label_format.records_type(train, "training data", schema, get_forward_method(saved))
    classifier, saved_state = label_format.inspect_model(saved, records, "saved model"), get_tensor_state(saved)
    for name, tensor in architecture.state_dict(keep_vars=True).items():
        if name in saved_state:
            tensor.data = tensor.data.to(saved_state[name].dtype)
    erase_tensors(architecture, inputs.list_tensors(TensorSource.CONSTANT))
    template = classifier.with_module(architecture.eval())
    base_state = WeightInitializer.from_base(template, inputs.base).base
    base_state = restore_base_rounding(base_state, inputs.recipe.base_digest) or base_state
    return ClassifierReproducer(inputs, records, schema, base_state, classifier, template)


def _read_data_file(path: Path, schema: Schema) -> tuple[Any, Schema]:
    dataset, columns = read_dataset_by_schema(path, schema, "_train")
    return dataset, Schema(id=None if schema.id is None else str(schema.id), table=columns)


def _load_saved_module(architecture: nn.Module, path: Path) -> nn.Module:
    """Return a copy of `architecture` with the tensors of `path`, in their saved dtypes."""
    module, state = copy_module(architecture), read_weights(path)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name in state:
            tensor.data = tensor.data.to(state[name].dtype)
    return load_weights(module, path)


def load_plain_classifier(
    inputs: ReproductionInputs, weights_file: Path, label_format: LabelFormat = CLASS_LABELS
) -> ClassifierReproducer:
    """`inputs.base` is a module, a state_dict or None."""
    if not isinstance(inputs.model, nn.Module):
        raise InputError(
            f"`model` is a {type(inputs.model).__name__}. Pass a torch.nn.Module of the result's architecture. Its "
            "weights are not used."
        )
    if isinstance(inputs.train, str | os.PathLike):
        train, schema = _read_data_file(Path(inputs.train).expanduser(), inputs.schema)
        inputs = replace(inputs, train=train, schema=schema)
    architecture = copy_module(inputs.model).to(inputs.device)
    return _create_reproducer(inputs, _load_saved_module(architecture, weights_file), architecture, label_format)


def load_pretrained_classifier(
    inputs: ReproductionInputs, reader_type: Any = None, label_format: LabelFormat = CLASS_LABELS
) -> ClassifierReproducer:
    from untrain.tasks.classifier import hugging_face  # imports transformers

    saved, preprocessor = hugging_face.load_classifier(str(inputs.directory), inputs.device)
    inputs.restore_attention(saved)
    reader, fit = (reader_type or hugging_face.PretrainedDataReader)(saved, preprocessor, inputs.schema), inputs.fit
    rows = reader.read_rows(inputs.train, "training data")
    encoded = replace(
        inputs,
        train=reader.create_dataset(rows),
        schema=reader.create_schema(rows),
        base=hugging_face.load_base_weights(inputs.base),
        fit=fit and (lambda dataset, seed: hugging_face.merge_adapters(fit(dataset, seed))),
    )
    # A newly constructed model computes its constant tensors itself.
    return _create_reproducer(encoded, saved, type(saved)(copy.deepcopy(saved.config)).to(inputs.device), label_format)
