import importlib
import os
import signal
import subprocess
import sys

import pytest
import torch

import support
import untrain
from untrain.parallel.executor import Executor
from untrain.parallel.serialization import serialize_task
from untrain.training import workers

DRIVER_PID = os.getpid()


@pytest.mark.slow
def test_each_result_is_yielded_once_after_a_worker_dies():
    def task(number):
        if number == 30 and os.getpid() != DRIVER_PID:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    with pytest.warns(untrain.UntrainWarning, match="run in one process"):
        assert list(Executor(task, 2).map([(number,) for number in range(40)])) == list(range(40))


def test_circularly_imported_modules_are_serialized_with_their_state(tmp_path, monkeypatch):
    (tmp_path / "cycle_a.py").write_text("import cycle_b\nSIZE = 1\ndef get_size():\n    return cycle_b.cycle_a.SIZE\n")
    (tmp_path / "cycle_b.py").write_text("import cycle_a\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("cycle_a")
    module.SIZE = 7
    script = (
        "from untrain.parallel.serialization import *\n"
        "print(deserialize_task(np.frombuffer(sys.stdin.buffer.read(), 'u1'))())"
    )
    payload = serialize_task(module.get_size, None).tobytes()
    assert subprocess.check_output([sys.executable, "-c", script], input=payload) == b"7\n"


@pytest.mark.slow
def test_shard_thread_count_is_independent_of_process_count(small, tmp_path, monkeypatch):
    def update(model, dataset, seed):
        (tmp_path / f"call-{os.getpid() == DRIVER_PID}-{torch.get_num_threads()}").touch()
        support.train_in_place(model, *dataset.tensors, 1)

    def train_ensemble(train, name, **settings):
        build = lambda seed: support.create_mlp(16)  # noqa: E731
        return untrain.train_shards(build, update, train, tmp_path / name, shards=2, slices=2, **settings)

    monkeypatch.setattr(workers, "MIN_MULTIPROCESS_WORK", 0)
    expected = train_ensemble(support.drop_records(small.train, [3]), "direct")
    torch.set_num_threads(2)
    try:
        result = untrain.forget(train_ensemble(small.train, "parallel"), small.train, [3], holdout=small.holdout)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert {file.name for file in tmp_path.glob("call-*")} == {"call-True-1", "call-False-1"}
    assert support.have_equal_weights(result.model, expected)
    with pytest.raises(untrain.InputError, match="threads=0"):
        train_ensemble(small.train, "none", threads=0)
