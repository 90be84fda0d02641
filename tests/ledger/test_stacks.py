"""Recording with mixed precision, compiled models, streams and Accelerate, and resuming from checkpoints."""

import copy
import shutil
import warnings
from contextlib import nullcontext, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import untrain
from support import create_blobs, create_mlp, have_equal_weights
from untrain.ledger import writer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
gpu = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))

X, Y = create_blobs(60, 0)
INDEXED_DATASET = TensorDataset(X, Y, torch.arange(60))


def flatten_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double().cpu()


def subtract_deltas(model, train, ids, path, **kwargs):
    method = untrain.methods.Amnesiac(repair=False)
    return flatten_weights(untrain.forget(model, train, ids, method=method, ledger=path, **kwargs).model)


def compute_expected_weights(model, steps, ids):
    """`steps` contains the record ids and the weight delta of each step."""
    assert 0 < sum(bool(seen & set(ids)) for seen, _ in steps) < len(steps)
    return flatten_weights(model) - sum(delta for seen, delta in steps if seen & set(ids))


def take_step(model, optimizer, x, y, seen):
    before = flatten_weights(model)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    return set(seen), flatten_weights(model) - before


def read_step_ids(path):
    ledger = untrain.Ledger(path)
    return [set(ledger.records_in(step)) for step in range(ledger.steps)]


@pytest.mark.parametrize("device", ["cpu", gpu])
@pytest.mark.parametrize("fused", [False, True])
def test_gradient_overflow_loses_no_record(tmp_path, device, fused):
    torch.manual_seed(0)
    model, scaler, steps = create_mlp(8).to(device), torch.amp.GradScaler(device, 2.0**21), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    with untrain.record(
        model, optimizer, DataLoader(INDEXED_DATASET, 6, True), tmp_path / "ledger", watch="all"
    ) as run:
        for x, y, seen in (batch for _ in range(2) for batch in run.loader):
            before = flatten_weights(model)
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
            steps.append((set(seen.tolist()), flatten_weights(model) - before))
    taken = [seen for seen, delta in steps if delta.any()]
    assert 0 < len(taken) < len(steps)
    ledger = read_step_ids(tmp_path / "ledger")
    # A skipped batch counts toward the next step, unless the optimizer was called for it.
    assert len(ledger) == len(steps if fused else taken)
    assert all(map(set.issubset, [seen for seen, _ in steps] if fused else taken, ledger))
    assert set().union(*ledger[: len(ledger) // 2 + 3]) == set(range(60))
    total_delta = untrain.Ledger(tmp_path / "ledger").summed_delta(range(60))
    torch.testing.assert_close(
        torch.cat([total_delta[name].flatten() for name, _ in model.named_parameters()]),
        sum(delta for _, delta in steps),
    )


@pytest.mark.parametrize("device", ["cpu", gpu])
def test_compiled_model_and_step_are_recorded_under_unwrapped_names(tmp_path, device):
    torch.manual_seed(0)
    model = create_mlp(8).to(device)
    compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters(), 0.1)
    with untrain.record(
        compiled, optimizer, DataLoader(INDEXED_DATASET, 6, True), tmp_path / "ledger", watch=[3, 9]
    ) as run:
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        batches = (batch for _ in range(3) for batch in run.loader)
        steps = [take_step(compiled, optimizer, x.to(device), y.to(device), seen.tolist()) for x, y, seen in batches]
    assert read_step_ids(tmp_path / "ledger") == [seen for seen, _ in steps]
    for candidate in (model, compiled):
        actual = subtract_deltas(candidate, INDEXED_DATASET, [3], tmp_path / "ledger")
        torch.testing.assert_close(actual, compute_expected_weights(model, steps, [3]), atol=1e-6, rtol=0)
    first = untrain.forget(compiled, INDEXED_DATASET, [3], method="amnesiac", budget=0, ledger=tmp_path / "ledger")
    second = subtract_deltas(first.model, INDEXED_DATASET, [9], tmp_path / "ledger")
    torch.testing.assert_close(second, compute_expected_weights(model, steps, [3, 9]), atol=1e-6, rtol=0)
    rewound = (
        untrain.forget(variant, INDEXED_DATASET, [3], method="rewind", budget=6, ledger=tmp_path / "ledger").model
        for variant in (model, compiled)
    )
    torch.testing.assert_close(*map(flatten_weights, rewound), atol=1e-4, rtol=0)


ROWS = [{"x": x, "y": int(y), "id": f"고객 {number}"} for number, (x, y) in enumerate(zip(X, Y, strict=True))]


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        rows = ROWS[worker.id :: worker.num_workers] if worker else ROWS
        return (rows[index] for index in torch.randperm(len(rows)))


@pytest.mark.parametrize(
    ("workers", "ids"), [(0, "id"), pytest.param(2, lambda record: record["id"], marks=pytest.mark.slow)]
)
def test_iterable_dataset_is_recorded_by_record_ids(tmp_path, workers, ids):
    torch.manual_seed(0)
    model, path, forget_ids = create_mlp(8), tmp_path / "ledger", ["고객 3", "고객 40"]
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(Stream(), 7, num_workers=workers)
    with pytest.raises(untrain.InputError, match="stream"), untrain.record(model, optimizer, loader, path):
        pass
    with untrain.record(model, optimizer, loader, path, ids=ids, watch=forget_ids) as run:
        steps = [
            take_step(model, optimizer, batch["x"], batch["y"], batch["id"]) for _ in range(2) for batch in run.loader
        ]
    ledger = untrain.Ledger(path)
    assert ledger.passes == 2
    for row in ROWS:
        assert ledger.steps_with([row["id"]]).tolist() == [
            index for index, (seen, _) in enumerate(steps) if row["id"] in seen
        ]
    actual = subtract_deltas(model, ROWS[::-1], forget_ids, path, schema=untrain.Schema(id="id"))
    torch.testing.assert_close(actual, compute_expected_weights(model, steps, forget_ids), atol=1e-6, rtol=0)
    assert all("고객".encode() not in file.read_bytes() for file in path.iterdir())
    with pytest.raises(untrain.InputError, match="their own ids"):
        subtract_deltas(model, ROWS, [3], path)
    with pytest.raises(untrain.InputError, match="other data"):
        subtract_deltas(model, ROWS, [3], path, schema=untrain.Schema(id="other", table={"other": range(60)}))


def test_accelerate_loop_is_recorded_without_changing_weights(tmp_path):
    from accelerate import Accelerator

    models = []
    for is_recorded in (False, True):
        torch.manual_seed(0)
        accelerator, model, seen = Accelerator(cpu=True, gradient_accumulation_steps=4), create_mlp(8), [set()]
        parts = model, torch.optim.Adam(model.parameters()), DataLoader(INDEXED_DATASET, 6, True)
        model, optimizer, loader = accelerator.prepare(*parts)
        with untrain.record(model, optimizer, loader, tmp_path / "ledger") if is_recorded else nullcontext() as run:
            for x, y, indices in (batch for _ in range(2) for batch in (run.loader if run else loader)):
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.cross_entropy(model(x), y))
                    optimizer.step(), optimizer.zero_grad()
                seen[-1] |= set(indices.tolist())
                if accelerator.sync_gradients:
                    seen.append(set())
        models.append(model)
    assert (read_step_ids(tmp_path / "ledger"), len(seen)) == (seen[:-1], 7)
    assert have_equal_weights(*models)


class ResumableRun:
    """A run with a fixed batch for each step, so that any range of steps can be repeated."""

    WATCH = {"a": [3, 4], "b": [9]}  # noqa: RUF012

    def __init__(self, path, watch=WATCH):
        torch.manual_seed(0)
        self.model, self.path, self.watch, self.steps = create_mlp(8), path, watch, []
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.order = torch.cat([torch.randperm(60) for _ in range(4)]).view(-1, 6).tolist()

    def save(self):
        self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict(), self.steps))

    def load(self):
        weights, state, self.steps = copy.deepcopy(self.saved)
        self.model.load_state_dict(weights), self.optimizer.load_state_dict(state)

    def train(self, until, *, saves=(), end=None):
        """A kill is simulated by restoring a snapshot of the directory from before the ledger was closed."""
        loader = DataLoader(INDEXED_DATASET, batch_sampler=self.order[len(self.steps) : until])
        snapshot = self.path.parent / "snapshot"
        with (
            suppress(KeyboardInterrupt),
            untrain.record(self.model, self.optimizer, loader, self.path, watch=self.watch) as run,
        ):
            for x, y, seen in run.loader:
                self.steps.append(take_step(self.model, self.optimizer, x, y, seen.tolist()))
                if len(self.steps) in saves:
                    self.save()
            if end == "kill":
                shutil.copytree(self.path, snapshot)
            if end:
                raise KeyboardInterrupt
        if end == "kill":
            shutil.rmtree(self.path)
            snapshot.rename(self.path)


@settings(max_examples=25)
@given(
    stops=st.lists(
        st.tuples(st.integers(1, 9), st.integers(0, 6), st.sampled_from(["kill", "error", None])), max_size=3
    ),
    watch=st.sampled_from([ResumableRun.WATCH, "all"]),
    small_buffers=st.booleans(),
)
def test_resumed_run_produces_one_consistent_ledger(tmp_path_factory, stops, watch, small_buffers):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        if small_buffers:
            patch.setattr(writer, "MAX_JOURNAL_BYTES", 400), patch.setattr(writer, "MAX_BUFFER_BYTES", 1)
        run = ResumableRun(tmp_path_factory.mktemp("run") / "ledger", watch)
        for saved_after, lost_steps, end in stops:
            save_step = len(run.steps) + saved_after
            run.train(save_step + (lost_steps if end else 0), saves=(save_step - 2, save_step), end=end)
            assert read_step_ids(run.path) == [seen for seen, _ in run.steps]
            assert untrain.Ledger(run.path).cut_short == bool(end)
            run.load()
        run.train(40)
        assert read_step_ids(run.path) == list(map(set, run.order))
        assert untrain.verify(run.path).exit_code == 0
        actual = subtract_deltas(run.model, INDEXED_DATASET, [3, 4], run.path)
        torch.testing.assert_close(actual, compute_expected_weights(run.model, run.steps, [3, 4]), atol=1e-6, rtol=0)


def test_amnesiac_accepts_last_checkpoint_of_a_killed_run(tmp_path):
    (run := ResumableRun(tmp_path / "ledger")).train(33, saves=[10, 25], end="kill")
    with pytest.raises(untrain.InputError, match="lacks the weight deltas"):
        subtract_deltas(run.model, INDEXED_DATASET, [9, 3, 4], run.path)
    run.load()
    actual = subtract_deltas(run.model, INDEXED_DATASET, [9], run.path)
    torch.testing.assert_close(actual, compute_expected_weights(run.model, run.steps, [9]), atol=1e-6, rtol=0)


def test_truncated_journal_line_is_ignored_and_modified_line_is_reported(tmp_path):
    (run := ResumableRun(tmp_path / "ledger")).train(5, end="kill")
    journal = run.path / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:5]) + lines[5][:30])
    assert read_step_ids(run.path) == [seen for seen, _ in run.steps[:4]]
    journal.write_bytes(b"".join(lines).replace(b'"epoch":0', b'"epoch":1', 1))
    with pytest.raises(untrain.InputError, match=r"journal\.jsonl"):
        untrain.Ledger(run.path)


def test_other_runs_cannot_modify_a_ledger(tmp_path):
    (run := ResumableRun(tmp_path / "ledger")).train(12, saves=[6])
    files = {path: path.read_bytes() for path in run.path.iterdir()}
    with pytest.raises(untrain.InputError, match="never overwrites"):
        ResumableRun(run.path).train(3)
    other = copy.copy(run)
    other.watch = [5]
    with pytest.raises(untrain.InputError, match="another `watch`"):
        other.train(20)
    run.load()
    with pytest.raises(untrain.InputError, match="that its run ended with"):
        run.train(20)
    assert files == {path: path.read_bytes() for path in run.path.iterdir()}
    with pytest.raises(untrain.InputError, match="with a new optimizer"):
        untrain.record(run.model, run.optimizer, DataLoader(INDEXED_DATASET), tmp_path / "new").__enter__()
    new = ResumableRun(tmp_path / "busy")
    with (
        untrain.record(new.model, new.optimizer, DataLoader(INDEXED_DATASET), new.path),
        pytest.raises(untrain.InputError, match="Another run is recording"),
    ):
        new.train(1)
    assert run.path.stat().st_mode & 0o077 == 0


def test_run_restarts_only_if_no_trained_weights_were_logged(tmp_path):
    ResumableRun(tmp_path / "ledger", [1]).train(0, end="error")
    ResumableRun(tmp_path / "ledger").train(4, end="kill")
    journal = tmp_path / "ledger" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-1])  # before the end of the epoch was logged
    (run := ResumableRun(tmp_path / "ledger")).train(9, saves=[6], end="kill")
    with pytest.raises(untrain.InputError, match="never overwrites"):
        ResumableRun(run.path).train(3)
    assert read_step_ids(run.path) == list(map(set, run.order[:9]))


def test_run_resumes_after_step_log_reaches_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_JOURNAL_BYTES", 400)
    monkeypatch.setattr(writer.LedgerWriter, "_get_free_bytes", lambda _: 0)
    (run := ResumableRun(tmp_path / "ledger")).train(30, saves=[20, 25], end="kill")
    run.load()
    run.train(40)
    ledger = untrain.Ledger(run.path).bind_to_model(run.model, [], INDEXED_DATASET, None)
    assert (ledger.steps, ledger.records_in(0), ledger.records_in(39)) == (40, sorted(run.order[0]), None)


def test_missing_id_is_an_error_only_in_the_first_batch(tmp_path):
    def train(ids):
        optimizer = torch.optim.SGD((model := create_mlp(8)).parameters(), 0.1)
        with untrain.record(model, optimizer, DataLoader(ROWS, 20), tmp_path / "ledger", ids=ids, watch="all") as run:
            return [take_step(model, optimizer, batch["x"], batch["y"], batch["id"]) for batch in run.loader]

    with pytest.raises(untrain.InputError, match="finds no id"):
        train("uid")
    with pytest.warns(untrain.UntrainWarning, match="in step 2 has no id"):
        train(lambda record: None if record is ROWS[30] else record["id"])
    ledger = untrain.Ledger(tmp_path / "ledger")
    assert ledger.find_sums(["고객 31"]) == [1]
    with pytest.raises(untrain.InputError, match="could not read"):
        ledger.find_sums(["고객 30"])


def test_batches_may_be_tuples_or_empty(tmp_path):
    optimizer = torch.optim.SGD((model := create_mlp(8)).parameters(), 0.1)
    loader = DataLoader(INDEXED_DATASET, batch_sampler=[[], (1, 2), []], collate_fn=list)
    with untrain.record(model, optimizer, loader, tmp_path / "ledger") as run:
        for _ in run.loader:
            optimizer.step()
    assert read_step_ids(tmp_path / "ledger") == [set(), {1, 2}, set()]
