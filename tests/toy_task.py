"""A whole kind of model in one file: a line through the origin, stored as JSON."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from untrain.kinds.base import Inspection, RetrainingRequest, RetrainingTask
from untrain.kinds.metrics import TargetKind
from untrain.methods import Outcome
from untrain.results import UNDEFINED
from untrain.results.exactness import TensorSource
from untrain.tables.readers import read_table
from untrain.tasks.data_split import create_data_split
from untrain.tasks.model_format import ModelFormat
from untrain.tasks.options import TaskKind
from untrain.tasks.reloading import ReloadError
from untrain.training.retraining.base import Retraining

MODEL_FILE = "line.json"


@dataclass(frozen=True)
class Line:
    slope: float


def load_line(source):
    if isinstance(source, Line):
        return source
    return Line(json.loads((Path(source) / MODEL_FILE).read_text()))


class Points:
    label_key = "y"

    def __init__(self, source):
        self.table = read_table(source)
        self.column_names = list(self.table)
        self.x, self.targets = (self.table[[name]].to_numpy(float) for name in "xy")
        self.fingerprints = [hashlib.sha256(row).digest() for row in self.x]
        self.content_keys = [hashlib.sha256(row).digest() for row in np.hstack([self.x, self.targets])]

    def get_column(self, key):
        return self.table[key].tolist() if key in self.table else None

    def __len__(self):
        return len(self.table)

    def fit_line(self, indices):
        x, y = self.x[indices], self.targets[indices]
        return Line(float((x * y).sum() / (x * x).sum()))


class LineFormat(ModelFormat):
    def get_path(self, *, is_reference):
        return MODEL_FILE

    def compute_digest(self, model):
        return hashlib.sha256(repr(model.slope).encode()).hexdigest()

    def write_model(self, model, path, final_path):
        path.write_text(json.dumps(model.slope))

    def check_saved_model(self, model, path):
        if load_line(path.parent) != model:
            raise ReloadError("the slope differs")


class LineReproducer:
    def __init__(self, inputs):
        self.records, self.schema, self.base_state = Points(inputs.train), inputs.schema, {}
        self.saved_module, self.train_model = load_line(inputs.directory), self.records.fit_line

    def get_state(self, module):
        return {"slope": torch.tensor(module.slope, dtype=torch.float64)}

    def measure_agreement(self, module, indices):
        return UNDEFINED


class LineTask(RetrainingTask):
    name = "line"
    kind = TaskKind.for_retraining("line")

    def is_architecture_saved(self, request):
        return True

    def matches(self, model, train, schema, tokenizer):
        return isinstance(model, Line) or (isinstance(model, str | Path) and (Path(model) / MODEL_FILE).is_file())

    def prepare_request(self, inputs):
        model, train = load_line(inputs.model), Points(inputs.train)
        digests = [LineFormat().compute_digest(model)]
        split = create_data_split(
            train, inputs.ids, inputs.previous, digests, inputs.settings, lambda queries, _: [[] for _ in queries]
        )
        holdout = None if inputs.holdout is None else Points(inputs.holdout)
        return RetrainingRequest(
            split=split, model=model, train=train, holdout=holdout, target_kind=TargetKind.REGRESSION
        )

    def train_model(self, request, recipe):
        return Outcome(request.train.fit_line(request.split.retain_indices), retraining=Retraining("least squares"))

    def predict(self, request, model, records, indices):
        return model.slope * records.x[indices]

    def inspect_model(self, request, model, retraining):
        return Inspection({"slope": TensorSource.RETAIN_SET})

    def create_model_format(self, request, tokenizer):
        return LineFormat()

    def load_reproducer(self, inputs):
        return LineReproducer(inputs)


TASK = LineTask()
