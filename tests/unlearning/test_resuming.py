"""The plan that a request announces, and resuming it from its checkpoint."""

import json
import logging
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import pytest
import torch
from torch.utils.data import TensorDataset

import facts
import support
import untrain
from untrain.auditing import duration
from untrain.methods import Outcome
from untrain.tasks.causal_lm import scorer
from untrain.training.causal_lm import CausalLMTrainer
from untrain.training.classifier import ClassifierTrainer
from untrain.unlearning import api, method_selection

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

KILLED_REQUEST = """
import os, signal
import support
from untrain.auditing import duration
from untrain.training.classifier import ClassifierTrainer

duration.LONG_AUDIT_SECONDS = 0
train_on_batches, titles = ClassifierTrainer.train_on_batches, []

def train_or_kill(self, model, batches, rate, title, loss):
    titles.append(title)
    if os.environ.get("KILL_AT_RUN") == str(len(titles)):
        os.kill(os.getpid(), signal.SIGKILL)
    print("Trained:", title)
    train_on_batches(self, model, batches, rate, title, loss)

ClassifierTrainer.train_on_batches = train_or_kill

def request():
    setup = support.SmallClassifierSetup()
    model = setup.fit(setup.train, 0, epochs=60)
    return {"model": model, "train": setup.train, "holdout": setup.holdout, "ids": range(100)}
"""


class Interruption(BaseException):
    pass


@dataclass
class InterruptingCheck:
    """Interrupts the first audit, after all built-in checks have run."""

    name: str = "interruption"
    is_armed: bool = True

    def run(self, context):
        if self.is_armed:
            self.is_armed = False
            raise Interruption
        return untrain.CheckOutcomes()


def create_scaling_method(factor):
    @dataclass(frozen=True)
    class Scale:
        name: ClassVar[str] = "scale"
        needs: ClassVar[tuple[str, ...]] = ()
        exact: ClassVar[bool] = False

        def run(self, job):
            model = job.model.trainable_copy()
            model.module[0].weight.data *= factor
            return Outcome(model)

    return Scale()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))
    return calls


def list_checkpoints(home):
    return list(home.glob("cache/checkpoints/*/*"))


def drop_times(result):
    return {key: value for key, value in result.items() if key not in ("created", "seconds")}


def build_small_request(world, **arguments):
    return world.build_arguments(train=world.train[:16], ids=range(4), holdout=world.holdout[:8], **arguments)


def interrupt_request(function, arguments, **options):
    """Return the arguments with which the same request runs to its end."""
    arguments = arguments | {"options": untrain.Options(checks=[InterruptingCheck()], **options)}
    with pytest.raises(Interruption):
        function(**arguments)
    return arguments


@pytest.fixture
def long_audits(monkeypatch):
    monkeypatch.setattr(duration, "LONG_AUDIT_SECONDS", 0)


@pytest.fixture
def request_arguments(small):
    return {"model": small.model, "train": small.train, "ids": range(100), "holdout": small.holdout}


@pytest.mark.usefixtures("long_audits")
def test_resumed_classifier_trains_nothing_again_and_gives_the_same_result(canaries, home, monkeypatch):
    data = {"train": canaries.train, "ids": canaries.ids, "holdout": canaries.holdout}
    training_runs = count_calls(monkeypatch, ClassifierTrainer, "train_on_batches")
    arguments = interrupt_request(untrain.forget, data | {"model": canaries.model, "method": "finetune", "budget": 1})
    assert len(list_checkpoints(home)) == 1
    assert len(training_runs) > 2
    training_runs.clear()
    resumed = untrain.forget(**arguments)
    assert training_runs == []
    assert list_checkpoints(home) == []
    assert drop_times(resumed.to_dict()) == drop_times(untrain.forget(**arguments).to_dict())


@pytest.mark.usefixtures("long_audits")
@pytest.mark.parametrize("method", ["approximate", "retrain"])
def test_resumed_language_model_gives_the_same_result(world, monkeypatch, tmp_path, method):
    arguments = build_small_request(world, method=method, max_damage=0.99)
    arguments = interrupt_request(untrain.forget, arguments, samples=6, audit="full")
    training_runs = count_calls(monkeypatch, CausalLMTrainer, "fine_tune")
    method_runs = count_calls(monkeypatch, method_selection, "run_method")
    generations = count_calls(monkeypatch, scorer, "generate_scored_answers")
    resumed, resumed_generation_count = untrain.forget(**arguments), len(generations)
    assert training_runs == method_runs == []
    expected = untrain.forget(**arguments)
    assert resumed_generation_count < len(generations) - resumed_generation_count
    assert drop_times(resumed.to_dict()) == drop_times(expected.to_dict())
    directories = resumed.save(tmp_path / "resumed"), expected.save(tmp_path / "expected")
    assert len({(directory / "config.json").read_text() for directory in directories}) == 1


@pytest.mark.usefixtures("long_audits")
def test_resumed_forget_set_gives_the_same_result(world, monkeypatch):
    arguments = {"model": world.model, "forget_set": world.train[1:3], "tokenizer": world.tokenizer}
    arguments = interrupt_request(untrain.forget, arguments)
    training_runs = count_calls(monkeypatch, CausalLMTrainer, "train")
    resumed = untrain.forget(**arguments)
    assert training_runs == []
    expected = untrain.forget(**arguments)
    assert training_runs != []
    assert drop_times(resumed.to_dict()) == drop_times(expected.to_dict())
    assert support.have_equal_weights(resumed.model, expected.model)


@pytest.mark.usefixtures("long_audits")
def test_resumed_audit_keeps_the_reference_models_of_a_language_model(world, monkeypatch):
    def fit(rows, seed):
        return facts.finetune_copy(world.base, rows, 2, seed)

    fit_runs = count_calls(monkeypatch, untrain.tasks.causal_lm.user_fit, "call_fit")
    arguments = build_small_request(world, before=world.model, fit=fit)
    arguments = interrupt_request(untrain.audit, arguments, samples=2, references=2)
    resumed = untrain.audit(**arguments)
    assert len(fit_runs) == 2
    assert resumed.to_dict() == untrain.audit(**arguments).to_dict()


@pytest.mark.usefixtures("long_audits")
def test_resumed_request_still_vetoes_a_contaminated_fit(small, request_arguments, monkeypatch):
    def fit(dataset, seed):
        return small.fit(TensorDataset(*map(torch.cat, zip(dataset.tensors, small.train[:100], strict=True))), seed)

    arguments = interrupt_request(untrain.forget, request_arguments | {"fit": fit})
    method_runs = count_calls(monkeypatch, method_selection, "run_method")
    result = untrain.forget(**arguments)
    assert method_runs == []
    assert result.audit.verdict != "exact"
    assert "rows that were not in its `dataset`" in result.audit.reason


@pytest.mark.usefixtures("long_audits")
def test_changed_request_or_damaged_checkpoint_runs_the_method_again(small, request_arguments, home, monkeypatch):
    x, y = small.train.tensors
    relabeled = TensorDataset(x, torch.cat([y[:-1], (y[-1:] + 1) % support.CLASS_COUNT]))
    other_activation = support.create_mlp(width=32)
    other_activation.load_state_dict(small.model.state_dict())
    other_activation[1] = torch.nn.GELU()
    first = request_arguments | {"method": create_scaling_method(0.9), "holdout": None}
    changes = [{"seed": 1}, {"ids": range(99)}, {"train": relabeled}, {"model": other_activation}]
    changes += [{"method": create_scaling_method(0.8)}, {"max_damage": 0.5}, {"base": support.create_mlp(width=32)}]
    method_runs = count_calls(monkeypatch, method_selection, "run_method")
    for change, expected_count in [({}, 1), *((change, 2) for change in changes)]:
        method_runs.clear()
        untrain.forget(**interrupt_request(untrain.forget, first) | change)
        assert len(method_runs) == expected_count, change
        assert list_checkpoints(home) == []
    arguments = interrupt_request(untrain.forget, first)
    for path in home.glob("cache/checkpoints/*/*/*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    method_runs.clear()
    untrain.forget(**arguments)
    assert len(method_runs) == 1


@pytest.mark.usefixtures("long_audits")
def test_checkpoint_outlives_a_failure_to_store_the_receipt(request_arguments, home):
    with mock.patch.object(api, "store_receipt", side_effect=Interruption), pytest.raises(Interruption):
        untrain.forget(**request_arguments | {"method": "finetune", "holdout": None})
    assert len(list_checkpoints(home)) == 1


def test_short_audit_and_disabled_cache_write_no_checkpoint(request_arguments, home, monkeypatch):
    arguments = request_arguments | {"method": "finetune", "holdout": None}
    monkeypatch.setattr(duration, "LONG_AUDIT_SECONDS", 1e6)
    interrupt_request(untrain.forget, arguments)
    monkeypatch.setattr(duration, "LONG_AUDIT_SECONDS", 0)
    interrupt_request(untrain.forget, arguments, cache=False)
    assert list_checkpoints(home) == []


@pytest.mark.usefixtures("long_audits")
def test_purge_deletes_a_checkpoint_whose_data_had_the_records(request_arguments, home, tmp_path):
    arguments = request_arguments | {"method": "finetune", "holdout": None}
    result = untrain.forget(**arguments | {"ids": [300]})
    interrupt_request(untrain.forget, arguments)
    [checkpoint] = list_checkpoints(home)
    purged = untrain.purge(result.save(tmp_path / "out"), delete=True)
    assert [(artifact.what, artifact.path) for artifact in purged.own] == [
        ("The checkpoint of an interrupted request, in untrain's cache", str(checkpoint))
    ]
    assert not checkpoint.exists()


@pytest.mark.parametrize(
    ("method", "expected"), [("auto", "the built-in retraining"), ("approximate", "the method approximate")]
)
def test_plan_is_logged_and_changes_no_result(request_arguments, caplog, method, expected):
    silent = untrain.forget(**request_arguments, method=method, options=untrain.Options(cache=False))
    with caplog.at_level(logging.INFO, "untrain"):
        announced = untrain.forget(**request_arguments, method=method)
    assert next(message for message in caplog.messages if "Plan" in message).startswith(f"Plan: {expected} (")
    assert drop_times(announced.to_dict()) == drop_times(silent.to_dict())


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.2, "a few seconds"), (43, "about 45 seconds"), (200, "about 3 minutes"), (11_000, "about 3 hours")],
)
def test_durations_are_rounded(seconds, expected):
    assert duration.format_duration(seconds) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_killed_command_resumes_with_the_same_result(tmp_path, home):
    (tmp_path / "killed.py").write_text(KILLED_REQUEST)

    def run_command(name, **variables):
        command = ["forget", f"{tmp_path}/killed.py:request", "--method", "finetune", "--budget", "1", "--json"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
        command = [sys.executable, "-m", "untrain", *command, "-o", tmp_path / name]
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)

    expected = run_command("expected", UNTRAIN_HOME=str(tmp_path / "other"))
    assert "Plan: the method finetune" in expected.stderr, expected.stderr
    run_count = expected.stderr.count("Trained:")
    assert run_count >= 3
    assert run_command("killed", KILL_AT_RUN=str(run_count)).returncode == -signal.SIGKILL
    resumed = run_command("resumed")
    assert "Plan: resume" in resumed.stderr
    assert resumed.stderr.count("Trained:") == 1
    assert drop_times(json.loads(resumed.stdout)) == drop_times(json.loads(expected.stdout))
    assert list_checkpoints(home) == []
