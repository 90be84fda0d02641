"""Fault injection for recording, unlearning, saving and purging: random kills, a full disk and concurrent writers.

python tests/kills.py DIRECTORY KILL_COUNT. Each trial is a fork of this process, which has already imported torch.
"""

import json
import mmap
import os
import resource
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import support
import untrain
from untrain.ledger import writer

TRAIN, HOLDOUT = TensorDataset(*support.create_blobs(200, 1)), TensorDataset(*support.create_blobs(100, 2))
BATCHES = torch.rand(10, 200, generator=torch.Generator().manual_seed(0)).argsort().view(-1, 20).tolist()
IDS, REFUSED_EXIT_CODE = [3, 4], 7
# Shared memory, which the child processes write.
STEPS_DONE, FILE_OPERATION_COUNT, SECONDS = (np.frombuffer(mmap.mmap(-1, 8), kind) for kind in (int, int, float))
FILE_EVENTS = ("os.rename", "os.remove", "os.mkdir", "open")  # audit events; "open" counts if it may create a file
RNG = np.random.default_rng(0)


def train(directory, *, save_checkpoints=True):
    """Train with recording, resuming from the last checkpoint if there is one."""
    torch.manual_seed(0)
    model, step_count, checkpoint_path = support.create_mlp(16), 0, directory / "last.pt"
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if checkpoint_path.exists():
        weights, state, step_count = torch.load(checkpoint_path)
        model.load_state_dict(weights), optimizer.load_state_dict(state)
    loader = DataLoader(TRAIN, batch_sampler=BATCHES[step_count:])
    with untrain.record(model, optimizer, loader, directory / "ledger", watch={"a": IDS, "b": [9]}) as run:
        for x, y in run.loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            STEPS_DONE[0] = step_count = step_count + 1
            if step_count % 10 == 0:
                state = model.state_dict(), optimizer.state_dict(), step_count
                if save_checkpoints:
                    torch.save(state, directory / "next.pt")
                    (directory / "next.pt").replace(checkpoint_path)
    return model


def run_in_fork(operation, *, kill_after=None, kill_at_change=None, max_file_bytes=None, events=FILE_EVENTS):
    """Run `operation` in a child process, and return its pid.

    `kill_at_change` counts file operations, since the intervals between them are too short for a timer to hit.
    """
    if pid := os.fork():
        return pid
    operation_count = 0

    def count_file_operation(event, arguments):
        nonlocal operation_count
        if event in events and (event != "open" or arguments[2] & os.O_CREAT):
            if operation_count == kill_at_change:
                os.kill(os.getpid(), signal.SIGKILL)
            operation_count += 1

    try:
        sys.addaudithook(count_file_operation)
        if max_file_bytes is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        if kill_after:
            signal.setitimer(signal.ITIMER_REAL, kill_after)  # with no handler, it acts like SIGKILL
        start_time = time.perf_counter()
        operation()
        FILE_OPERATION_COUNT[0], SECONDS[0] = operation_count, time.perf_counter() - start_time
    except untrain.UntrainError:
        os._exit(REFUSED_EXIT_CODE)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def list_file_names(directory):
    return {path.name for path in directory.iterdir()} - {".lock"}


def wait_for_outcome(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return {0: "done", REFUSED_EXIT_CODE: "refused", -signal.SIGALRM: "killed", -signal.SIGKILL: "killed"}[code]


class Trials:
    """Each `prepare_*` method returns the operation to interrupt, and a function that checks the resulting state."""

    def __init__(self, root):
        self.root, self.ledger = root, root / "ledger"
        os.environ["UNTRAIN_HOME"] = str(root / "home")
        self.model = train(root)
        self.delta = untrain.Ledger(self.ledger).summed_delta(IDS)
        self.result = self.forget(self.model, IDS, ledger=self.ledger)
        self.result.save(root / "result")
        shutil.copytree(self.ledger, root / "backup")

    def forget(self, model, ids, **arguments):
        return untrain.forget(model, TRAIN, ids, holdout=HOLDOUT, budget=3, **arguments)

    def check_ledger(self, directory, outcome):
        if not (directory / "ledger").exists():
            assert STEPS_DONE[0] == 0
            return "no ledger yet"
        ledger = untrain.Ledger(directory / "ledger")
        assert [ledger.records_in(step) for step in range(ledger.steps)] == list(map(sorted, BATCHES[: ledger.steps]))
        assert outcome != "killed" or ledger.steps - STEPS_DONE[0] in (0, 1)
        assert ledger.cut_short or ledger.steps == len(BATCHES)
        assert untrain.verify(ledger.path).exit_code == (3 if ledger.cut_short else 0)
        return "truncated" if ledger.cut_short else "complete"

    def prepare_recording(self, directory):
        def check(outcome):
            state = self.check_ledger(directory, outcome)
            if (
                not (directory / "last.pt").exists() and STEPS_DONE[0] == 10
            ):  # killed while it wrote its first checkpoint
                shutil.rmtree(directory / "ledger")
            assert support.have_equal_weights(train(directory), self.model)
            assert self.check_ledger(directory, "done") == "complete"
            torch.testing.assert_close(untrain.Ledger(directory / "ledger").summed_delta(IDS), self.delta)
            return state

        STEPS_DONE[0] = 0
        return lambda: train(directory), check

    def prepare_recording_only(self, directory):
        """The training writes nothing itself, so a full disk must not stop it."""

        def operation():
            assert support.have_equal_weights(train(directory, save_checkpoints=False), self.model)

        def check(outcome):
            assert outcome == "done" or STEPS_DONE[0] == 0
            return self.check_ledger(directory, outcome)

        STEPS_DONE[0] = 0
        return operation, check

    def check_result(self, directory):
        if not (output_directory := directory / "out").exists():
            return "nothing"
        assert untrain.verify(output_directory, IDS).exit_code == 0
        torch.testing.assert_close(
            load_file(output_directory / "model.safetensors"), dict(self.result.model.state_dict())
        )
        return "complete"

    def prepare_forgetting(self, directory):
        def check(outcome):
            is_stored = (directory / "home" / "receipts" / f"{self.result.receipt.model_after}.json").exists()
            assert is_stored or outcome != "done"
            assert self.forget(self.result.model, [9]).result.scope.forgotten_earlier == (len(IDS) if is_stored else 0)
            assert untrain.verify(self.ledger).exit_code == 0
            return "stored" if is_stored else "nothing"

        os.environ["UNTRAIN_HOME"] = str(directory / "home")
        return lambda: self.forget(self.model, IDS, ledger=self.ledger), check

    def prepare_saving(self, directory):
        def check(outcome):
            state = self.check_result(directory)
            assert state == {"done": "complete", "refused": "nothing"}.get(outcome, state)
            return state

        return lambda: self.result.save(directory / "out"), check

    def prepare_purging(self, directory):
        def check(outcome):
            ledger_exists = (self.ledger / "ledger.json").exists()
            is_complete = ledger_exists and untrain.verify(self.ledger).exit_code == 0
            assert not is_complete or list_file_names(self.root / "backup") == list_file_names(self.ledger)
            assert bool(untrain.purge(self.root / "result", delete=True).own) == ledger_exists
            assert not (self.ledger.exists() and list_file_names(self.ledger))
            assert untrain.verify(self.root / "result").exit_code == 0
            shutil.copytree(self.root / "backup", self.ledger, dirs_exist_ok=True)
            return "complete" if is_complete else "half deleted" if ledger_exists else "deleted"

        return lambda: untrain.purge(self.root / "result", delete=True), check

    def run(self, kind, process_count=1, **limits):
        (directory := self.root / "trial").mkdir()
        operation, check = getattr(self, f"prepare_{kind}")(directory)
        outcomes = sorted(map(wait_for_outcome, [run_in_fork(operation, **limits) for _ in range(process_count)]))
        state = check(outcomes[0])
        os.environ["UNTRAIN_HOME"] = str(self.root / "home")
        shutil.rmtree(directory)
        return ", ".join([*outcomes, state])


def main(root, kill_count):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    writer.MAX_JOURNAL_BYTES = 2000  # so that segments are written throughout the run
    trials, outcome_counts = Trials(root), {}
    for kind in ("recording", "forgetting", "saving", "purging"):
        outcome_counts[kind] = Counter([trials.run(kind)])
        while (
            sum(count for state, count in outcome_counts[kind].items() if state.startswith("killed")) < kill_count / 4
        ):
            kill_points = (
                {"kill_after": RNG.uniform(1e-6, SECONDS[0])},
                {"kill_at_change": RNG.integers(FILE_OPERATION_COUNT[0])},
            )
            outcome_counts[kind][trials.run(kind, **kill_points[outcome_counts[kind].total() % 2])] += 1
    for kind in ("recording_only", "forgetting", "saving"):
        limits = (0, 500, 1500, 2500, 4000, 20_000)
        outcome_counts[f"full disk, {kind}"] = Counter(trials.run(kind, max_file_bytes=limit) for limit in limits)
    for kind in ("recording_only", "saving"):
        STEPS_DONE[0] = 0
        outcome_counts[f"two writers, {kind}"] = Counter(trials.run(kind, 2) for _ in range(3))
    print(json.dumps(outcome_counts, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
