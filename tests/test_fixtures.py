"""Stored files must load without loss in every later version. Never regenerate a fixture: add a new version."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import stored
import untrain
from untrain.leakage.prompt_statistics import PromptStatistics
from untrain.utils.io import read_format, read_json, to_json
from untrain.valuation.semivalues import RunningMoments

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(autouse=True)
def _install_fixture_key(home):
    shutil.copy(FIXTURES / "key", home / "key")


def contains_fields(actual, expected):
    """A later version may add fields, but must keep all of `expected`."""
    if isinstance(expected, dict):
        return all(name in actual and contains_fields(actual[name], value) for name, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_fields, actual, expected))
    return actual == expected


def test_every_format_has_a_fixture():
    sources = "".join(path.read_text() for path in Path(untrain.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(untrain\.\w+/\d+)"', sources)) == set(map(read_format, FIXTURES.rglob("*.json")))


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/re*.json")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_stored_result_loads_without_loss(path):
    assert contains_fields(untrain.load(path).to_dict(), json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("tally-1.json", PromptStatistics), ("tally-2.json", PromptStatistics), ("draws-1.json", RunningMoments)],
)
def test_stored_checkpoint_loads_without_loss(name, kind):
    path = FIXTURES / name
    assert contains_fields(json.loads(to_json(read_json(path, kind, read_format(path)))), json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("name", "step_count", "summed_step_count"), [("ledger-1", 8, 8), ("ledger-1-cut-short", 6, 4)]
)
def test_stored_ledger_returns_its_steps_and_deltas(name, step_count, summed_step_count):
    ledger = untrain.Ledger(FIXTURES / name)
    assert [ledger.records_in(step) for step in range(ledger.steps)] == list(map(sorted, stored.BATCHES[:step_count]))
    assert untrain.verify(ledger.path).exit_code == (0 if step_count == len(stored.BATCHES) else 3)
    (model := stored.create_model()).load_state_dict(ledger.checkpoint(0))
    optimizer, expected_delta = torch.optim.SGD(model.parameters(), 0.1), 0
    for batch_indices in stored.BATCHES[:summed_step_count]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(stored.TRAIN[batch_indices][0]), stored.TRAIN[batch_indices][1]).backward()
        optimizer.step()
        expected_delta -= 0.1 * model[2].bias.grad * (9 in batch_indices)
    torch.testing.assert_close(ledger.truncate(summed_step_count).summed_delta([9])["2.bias"].float(), expected_delta)


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_stored_request_chain_verifies_and_continues():
    directory, model = FIXTURES / "result-1", stored.create_model()
    verification = untrain.verify(directory, [2, 9])
    assert (verification.exit_code, [id_status.request for id_status in verification.ids]) == (0, [1, 2])
    model.load_state_dict(load_file(directory / "model.safetensors"))
    settings = {"holdout": stored.HOLDOUT, "previous": directory, "ledger": FIXTURES / "ledger-1", "budget": 9}
    assert untrain.forget(model, stored.TRAIN, [5], **settings).result.scope.forgotten_earlier == 3


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_stored_exact_result_verifies_and_its_recipe_still_trains():
    directory, model = FIXTURES / "result-2", stored.create_model()
    assert untrain.verify(directory, [1, 2]).exit_code == 0
    model.load_state_dict(load_file(directory / "model.safetensors"))
    method = untrain.methods.Retrain(untrain.load(directory).recipe.settings)
    result = untrain.forget(model, stored.TRAIN, [5], method=method, previous=directory)
    assert (result.audit.verdict, result.result.scope.forgotten_earlier) == ("exact", 2)


def test_stored_shards_and_evaluation_are_reusable():
    ensemble = untrain.load_shards(stored.build_member, stored.update_member, FIXTURES / "shards-1")
    weights = [load_file(path)["0.weight"] for path in sorted((FIXTURES / "shards-1").glob("*.safetensors"))]
    torch.testing.assert_close([member[0].weight for member in ensemble.members], weights)
    directory = FIXTURES / "evaluation-1"
    assert untrain.compare(directory, directory).accuracy.after.value == untrain.load(directory).accuracy.value
