"""Kill a queue's run with SIGKILL before each rename, by which its writes take effect, and at random times.

python tests/queue_kills.py DIRECTORY. Each trial is a fork of this process, which has already imported torch. The last
one starts three runs at once.
"""

import json
import os
import shutil
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import untrain
from kills import FILE_OPERATION_COUNT, RNG, SECONDS, run_in_fork, wait_for_outcome
from queues import TABLE, Queue, assert_trained_on, drop_customers, get_outcomes

REQUESTS = {"T2": "C002", "T3": "C003", "T4": "C999"}
EXPECTED_OUTCOMES = {"T1": "removed", "T2": "removed", "T3": "removed", "T4": "not-found"}
RETAINED = drop_customers(TABLE, "C001", "C002", "C003")
TIMED_KILL_COUNT = 6


def list_statement_outcomes(queue):
    documents = (json.loads(path.read_text()) for path in queue.directory.glob("statements/*.json"))
    return {document["ticket"]: document["outcome"] for document in documents}


def check_recovery(queue):
    """Return the outcome of T2 after the kill. The next run has neither the recorded requests nor their rows."""
    status = queue.get_status()
    outcomes = get_outcomes(status)
    assert outcomes.keys() in ({"T1"}, EXPECTED_OUTCOMES.keys())
    assert outcomes.get("T2") == outcomes.get("T3")
    assert untrain.verify(status.current_model).exit_code == 0
    assert_trained_on(
        status.current_model, RETAINED if outcomes.get("T2") == "removed" else drop_customers(TABLE, "C001")
    )
    assert list_statement_outcomes(queue).items() <= outcomes.items()

    queue.run(None if "T2" in outcomes else REQUESTS, RETAINED, erased=True)
    status = queue.get_status()
    assert get_outcomes(status) == list_statement_outcomes(queue) == EXPECTED_OUTCOMES
    assert len(status.notes) == 1, status.notes  # of T4, and none of a superseding result
    assert_trained_on(status.current_model, RETAINED)
    assert untrain.verify(status.current_model, ["C001", "C002", "C003"]).exit_code == 0
    assert len(list(queue.directory.glob("batch-*"))) == 2
    assert not list(queue.directory.rglob("*.partial"))
    return outcomes.get("T2", "unrecorded")


def main(root):
    torch.set_num_threads(1)
    trial, snapshot = root / "trial", root / "snapshot"
    os.environ["UNTRAIN_HOME"] = str(trial / "home")
    queue = Queue(trial / "queue")
    queue.run({"T1": "C001"}, trained_ids=TABLE["customer"])
    shutil.copytree(trial, snapshot)

    def restore_snapshot():
        shutil.rmtree(trial)
        shutil.copytree(snapshot, trial)

    def run_trial(**kill_point):
        restore_snapshot()
        operation = partial(queue.run, REQUESTS, drop_customers(TABLE, "C003"), erased=True)
        return (
            f"{wait_for_outcome(run_in_fork(operation, events=['os.rename'], **kill_point))}, {check_recovery(queue)}"
        )

    counts = Counter([run_trial()])
    operation_count, seconds = int(FILE_OPERATION_COUNT[0]), float(SECONDS[0])
    counts.update(run_trial(kill_at_change=index) for index in range(operation_count))
    counts.update(run_trial(kill_after=delay) for delay in RNG.uniform(1e-6, seconds, TIMED_KILL_COUNT))

    restore_snapshot()
    process_ids = [run_in_fork(partial(queue.run, {ticket: REQUESTS[ticket]})) for ticket in REQUESTS]
    assert list(map(wait_for_outcome, process_ids)) == ["done"] * len(REQUESTS)
    assert get_outcomes(queue.get_status()) == EXPECTED_OUTCOMES
    assert_trained_on(queue.get_status().current_model, RETAINED)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
