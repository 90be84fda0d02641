"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import support
import tiny
import untrain
from manual import run_examples
from untrain.cli.app import app
from untrain.cli.user_code import load_function
from untrain.parallel.executor import Executor

pytestmark = pytest.mark.slow

DRIVER_PID = os.getpid()
NODE = {"num_cpus": 1, "resources": {"TPU": 0}}  # Ray asks a cloud's metadata server about a TPU that it finds


@pytest.fixture(scope="module")
def address():
    # A socket's path must be shorter than pytest's directories allow.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        patch.setenv("RAY_TMPDIR", directory)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # else Ray writes one into the home directory
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Else Ray listens on all interfaces, and finds its own address by a route to a public DNS server.
        patch.setenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # This process asks the metadata servers of three clouds, even with the dashboard and the statistics off.
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        cluster = Cluster()
        try:
            cluster.add_node(**NODE, include_dashboard=False, no_monitor=True)
            cluster.add_node(**NODE)
            cluster.connect()  # one job for all tests, since each new job's workers import torch again
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


class NodeTracker:
    """Records the node of each task that calls it. If `fatal`, it kills the first worker that does."""

    def __init__(self, directory, fatal=False):
        self.directory, self.fatal = directory / "visits", fatal
        self.directory.mkdir()

    def __call__(self, *_):
        if os.getpid() == DRIVER_PID:
            return
        (self.directory / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if self.fatal:
            try:
                (self.directory / "killed").mkdir()
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    @property
    def node_count(self):
        return len(list(self.directory.glob("node-*")))


def test_shapley_values_and_checkpoint_equal_local_results(address, tmp_path):
    tracker, (x, y), validation = NodeTracker(tmp_path), support.create_blobs(24, 1), support.create_blobs(40, 2)

    def fit(x, y):
        tracker()
        return LogisticRegression().fit(x, y)

    def compute_values(name):
        sampling = untrain.Sampling(precision=0.9, checkpoint=tmp_path / name)
        return untrain.value(x, y, validation=validation, method="data-shapley", fit=fit, sampling=sampling)

    with untrain.on_ray():
        remote = compute_values("remote")
    assert tracker.node_count == 2
    assert np.array_equal(remote.values, compute_values("local").values)
    assert (tmp_path / "remote").read_bytes() == (tmp_path / "local").read_bytes()


def test_improve_and_leave_one_out_equal_local_results(address):
    (x, y), validation = support.create_blobs(100, 1, separation=2), support.create_blobs(100, 2, separation=2)
    y[:25] = support.corrupt_labels(y[:25], 3)

    def run_valuations():
        settings = {"validation": validation, "estimator": DecisionTreeClassifier()}
        return untrain.improve(x, y, **settings).steps, untrain.value(x, y, method="loo", **settings).values.tolist()

    with untrain.on_ray():
        remote = run_valuations()
    assert remote == run_valuations()
    assert all(map(any, remote))


def test_shards_survive_a_killed_worker_and_forget_bit_for_bit(address, small, tmp_path):
    tracker = NodeTracker(tmp_path, fatal=True)

    def update(model, dataset, seed):
        assert torch.get_num_threads() == 2
        for _ in range(2):
            support.train_epochs(model, torch.optim.Adam(model.parameters()), DataLoader(dataset, 16, shuffle=True), 1)
            tracker()

    def train_ensemble(train, name):
        return untrain.train_shards(
            lambda seed: support.create_mlp(16), update, train, tmp_path / name, shards=3, slices=2, threads=2
        )

    with untrain.on_ray():
        ensemble = train_ensemble(small.train, "remote")
        result = untrain.forget(ensemble, small.train, [7, 100], holdout=small.holdout)
    assert (tracker.directory / "killed").exists()
    assert tracker.node_count == 2
    assert support.have_equal_weights(ensemble, train_ensemble(small.train, "local"))
    assert result.audit.verdict == "exact"
    assert support.have_equal_weights(
        result.model, train_ensemble(support.drop_records(small.train, [7, 100]), "without")
    )


def test_reference_and_shadow_models_train_from_unimportable_code(address, small, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "recipe.py").write_text(
        "import support\n\ndef fit(dataset, seed):\n    VISITS()\n    return support.fit(dataset, seed, 3, width=32)\n"
    )
    fit = load_function(f"{tmp_path}/recipe.py:fit")
    tracker = fit.__globals__["VISITS"] = NodeTracker(tmp_path)
    (tmp_path / "recipe.py").unlink()

    def run_audit():
        options = untrain.Options(shadows=4, cache=False)
        return untrain.audit(small.model, small.train, range(20), holdout=small.holdout, fit=fit, options=options)

    with untrain.on_ray():
        remote = run_audit()
    local = run_audit()
    assert tracker.node_count == 2
    assert remote.to_dict() == local.to_dict()
    assert support.have_equal_weights(remote.retrained, local.retrained)


def test_gate_samples_the_same_remainder_on_a_cluster(address):
    probes = [{"question": question, "keywords": "c"} for question in "abcd"]
    settings = {"tokenizer": tiny.create_tokenizer(), "max_new_tokens": 3, "stop": " ", "max_leak": 0.05}
    with untrain.on_ray():
        remote = untrain.measure_leakage(tiny.create_model(), probes, **settings)
    assert remote.prompts == untrain.measure_leakage(tiny.create_model(), probes, **settings).prompts
    assert any(prompt.remainder_n for prompt in remote.prompts)


def test_leakage_equals_local_result_and_resumes(address, tmp_path):
    tracker, model = NodeTracker(tmp_path), tiny.create_model(hidden_size=256, intermediate_size=256)
    model.register_forward_hook(tracker)
    probes = [{"question": f"{a} {b} {c}", "answer": "secret"} for a in "abc" for b in "abc" for c in "abcd"]

    def run_measurement(**settings):
        return untrain.measure_leakage(
            model, probes, tokenizer=tiny.create_tokenizer(), n=256, max_new_tokens=3, **settings
        )

    with untrain.on_ray():
        remote = run_measurement(resume=tmp_path / "journal")
    local = run_measurement()
    assert tracker.node_count == 2
    assert (remote.scores, remote.prompts) == (local.scores, local.prompts)
    assert 0 < np.mean(local.scores) < 1

    next((tmp_path / "journal").glob("*/*-5.json")).unlink()
    with untrain.on_ray():
        resumed = run_measurement(resume=tmp_path / "journal")
    assert f"{35 * 256:,} answers drawn earlier" in resumed.notes[-1]
    assert resumed.scores == local.scores


class ShiftedDataset(torch.utils.data.Dataset):
    """Simulates a worker whose copy of a data file has its rows at other indices."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index - (os.getpid() != DRIVER_PID)]


def test_cluster_failures_raise_without_local_fallback(address, small, tmp_path):
    def run_audit(fit, train=small.train):
        with untrain.on_ray():
            untrain.audit(small.model, train, [1], holdout=small.holdout, fit=fit)

    lock = threading.Lock()
    with pytest.raises(untrain.UntrainError, match=r"cannot be sent.*lock"):
        run_audit(lambda *args: lock and small.fit(*args))
    with pytest.raises(untrain.InputError, match=r"^`fit`.*ZeroDivisionError"):
        run_audit(lambda *args: 1 / (os.getpid() == DRIVER_PID) and small.fit(*args))
    with pytest.raises(untrain.UntrainError, match="other records"):
        run_audit(small.fit, ShiftedDataset(small.train))
    with pytest.raises(untrain.UntrainError, match="FileNotFoundError"), untrain.on_ray():
        list(Executor(Path.read_text).map([(tmp_path / "absent",)]))
    with pytest.raises(untrain.UntrainError, match="offers a GPU"), untrain.on_ray():
        list(Executor(abs, gpu=True).map([(1,)]))
    with pytest.raises(untrain.InputError, match="already connected"), untrain.on_ray(address):
        pass


def test_failure_stops_submission_without_cancelling_tasks(address, tmp_path, monkeypatch):
    def raise_error(number):
        (tmp_path / str(number)).touch()
        raise ValueError(number)

    monkeypatch.delattr(ray, "cancel")
    with pytest.raises(untrain.UntrainError, match="ValueError: 0") as caught, untrain.on_ray():
        list(Executor(raise_error).map([(number,) for number in range(50)]))
    assert "in raise_error" in caught.value.__notes__[0]
    with untrain.on_ray():
        assert list(Executor(abs).map([(-number,) for number in range(50)])) == list(range(50))
    assert len(list(tmp_path.iterdir())) <= 4


def test_server_requests_run_in_driver_and_unused_cluster_warns(address):
    with (
        tiny.run_mock_server() as (url, requests),
        pytest.warns(untrain.UntrainWarning, match="Nothing was sent"),
        untrain.on_ray(),
    ):
        untrain.sample(untrain.Server(url, "mock"), ["a"], n=3)
    assert requests


def test_cli_connects_to_cluster_or_reports_failure(address, tmp_path):
    x, y = support.create_blobs(60, 1)
    np.savez(tmp_path / "rows.npz", x=x[:30], y=y[:30]), np.savez(tmp_path / "held.npz", x=x[30:], y=y[30:])
    command = f"data value {tmp_path}/rows.npz --validation {tmp_path}/held.npz --method monte-carlo --draws 4 --json"

    def run_cli(ray_address):
        arguments = [sys.executable, "-m", "untrain", *command.split(), "--ray", ray_address]
        return subprocess.run(arguments, capture_output=True, text=True)

    remote, local = run_cli(address), CliRunner().invoke(app, command)
    assert (remote.returncode, remote.stderr) == (0, "")
    assert json.loads(remote.stdout) | {"created": ""} == json.loads(local.stdout) | {"created": ""}
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        failed = run_cli(f"127.0.0.1:{unreachable.getsockname()[1]}")
    assert failed.returncode == 2
    assert "Cannot join the Ray cluster" in json.loads(failed.stdout)["error"]


def test_on_ray_preserves_global_random_state(address):
    script = (
        "import random, ray, untrain\n"
        "state = random.getstate()\n"
        f"with untrain.on_ray({address!r}): assert ray.is_initialized()\n"
        "assert random.getstate() == state and not ray.is_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("command", ["forget m -o o", "audit m", "leakage m p", "data value f", "data improve f -o o"])
def test_invalid_address_or_missing_extra_fails_each_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for ray_address, message in (
        ("head", "not a Ray cluster address"),
        ("", "not a Ray cluster address"),
        ("auto", "'.[ray]'"),
    ):
        result = CliRunner().invoke(app, [*command.split(), "--ray", ray_address])
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_documentation_examples_run(address, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ids.txt").write_text("1\n2\n")
    Path("mine.py").write_text("import support\n\n\ndef request():\n    return vars(support.SmallClassifierSetup())\n")
    namespace = vars(small) | {"ids": [1, 2]}
    names = run_examples("docs/scaling.md", namespace, before_each=lambda code: code.replace("HOST:PORT", "auto"))
    assert names["result"].audit.reference_models == 4
