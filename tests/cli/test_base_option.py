"""`--base` explains the frozen backbone of a model that a function returns."""

import json

import pytest
import torch
from typer.testing import CliRunner

from untrain.cli.app import app

SCRIPT = """
import torch
from torch.utils.data import TensorDataset
from support import create_blobs, create_mlp, train_in_place

def load_base():
    backbone = create_mlp(16)[:1]
    backbone.load_state_dict(torch.load("backbone.pt"))
    return {"model": backbone.requires_grad_(False)}

def fit(dataset, seed):
    model = create_mlp(16)
    model[0] = load_base()["model"][0]
    return train_in_place(model, *dataset.tensors, 3)

def create_request():
    train = TensorDataset(*create_blobs(200, 1))
    return {"model": fit(train, 0), "train": train, "ids": [3], "fit": fit, "method": "retrain"}
"""


@pytest.mark.parametrize("base", [None, "backbone.pt", "frozen_backbone.py:load_base"])
def test_base_option_makes_a_frozen_backbone_exact(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frozen_backbone.py").write_text(SCRIPT)
    torch.save({"0.weight": torch.randn(16, 32), "0.bias": torch.randn(16)}, "backbone.pt")
    options = ["--base", base] if base else []
    result = CliRunner().invoke(
        app, ["forget", "frozen_backbone.py:create_request", "-o", "output", "--json", *options]
    )
    assert json.loads(result.stdout)["audit"]["verdict"] == ("exact" if base else "inconclusive")
