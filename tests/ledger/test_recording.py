import copy
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, TensorDataset, WeightedRandomSampler

import untrain
from support import create_blobs, create_mlp, have_equal_weights, train_epochs, train_with_ledger
from untrain.ledger import writer

SIZE = 90


class AugmentedDataset(Dataset):
    """Draws noise from all three global generators, and returns each record's index."""

    def __init__(self):
        self.x, self.y = create_blobs(SIZE, 0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + np.random.random()
        return self.x[index] + 0.1 * noise, self.y[index], torch.as_tensor(index)


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.second = nn.Linear(32, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.norm, self.dropout, self.head = nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 4)
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.head(self.dropout(self.norm(self.second(self.first(self.frozen(x)).relu()))))


class SubclassedSGD(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 8, shuffle=True),
    "own generator": lambda data: DataLoader(
        data, 8, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1)
    ),
    "workers": lambda data: DataLoader(data, 8, shuffle=True, num_workers=2),
    "persistent workers": lambda data: DataLoader(data, 8, shuffle=True, num_workers=2, persistent_workers=True),
    "with replacement": lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler(torch.ones(SIZE), 64)),
    "batches from the sampler": lambda data: DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 8, True)),
}


def train_model(make_loader, accumulate, path=None, watch=None, optimizer_class=torch.optim.AdamW, stop_at=None):
    """Return the model, and the record indices and weight delta of each step."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = TiedModel()
    optimizer, loader, steps = optimizer_class(model.parameters(), lr=0.02), make_loader(AugmentedDataset()), []
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.8)

    def run_loop(batches):
        seen = set()
        for _ in range(3):
            for batch_index, (x, y, indices) in enumerate(batches):
                nn.functional.cross_entropy(model(x), y).backward()
                seen |= set(indices.tolist())
                if (batch_index + 1) % accumulate == 0:
                    old = {name: weight.detach().double() for name, weight in model.named_parameters()}
                    optimizer.step(), schedule.step(), optimizer.zero_grad()
                    delta = {name: weight.detach().double() - old[name] for name, weight in model.named_parameters()}
                    steps.append((seen, delta))
                    seen = set()
                if batch_index == stop_at:
                    break

    if path is None:
        run_loop(loader)
    else:
        with untrain.record(model, optimizer, loader, path, watch=watch) as run:
            run_loop(run.loader)
    return model, steps


@pytest.mark.parametrize("accumulate", [1, 5])
@pytest.mark.parametrize(
    "loader", [pytest.param(name, marks=[pytest.mark.slow] if "workers" in name else []) for name in LOADERS]
)
def test_record_preserves_weights_and_logs_the_ids_of_each_step(tmp_path, loader, accumulate):
    unrecorded, _ = train_model(LOADERS[loader], accumulate)
    next_draw = torch.rand(1)
    model, steps = train_model(LOADERS[loader], accumulate, tmp_path / "ledger", watch=[3, 4])
    assert torch.rand(1) == next_draw
    assert have_equal_weights(unrecorded, model)
    ledger = untrain.Ledger(tmp_path / "ledger")
    assert [set(ledger.records_in(step)) for step in range(ledger.steps)] == [seen for seen, _ in steps]


@pytest.mark.slow
def test_prefetched_batches_that_are_never_yielded_are_not_logged(tmp_path):
    _, steps = train_model(LOADERS["persistent workers"], 1, tmp_path / "ledger", stop_at=2)
    ledger = untrain.Ledger(tmp_path / "ledger")
    assert [set(ledger.records_in(step)) for step in range(ledger.steps)] == [seen for seen, _ in steps]


def test_an_optimizer_that_calls_super_is_counted_once(tmp_path):
    torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)  # wraps the parent's step in hooks too
    _, steps = train_model(LOADERS["shuffled"], 1, tmp_path / "ledger", optimizer_class=SubclassedSGD)
    assert untrain.Ledger(tmp_path / "ledger").steps == len(steps)


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
@pytest.mark.parametrize("buffer", [1, writer.MAX_BUFFER_BYTES])
@pytest.mark.parametrize(
    ("watch", "ids"),
    [([3, 4, 5, 6], [4, 6]), ({"a": [3, 4], "b": [4, 9], "c": [20]}, [3, 4, 20]), ("all", [7, 50])],
)
def test_amnesiac_equals_a_step_by_step_subtraction(tmp_path, monkeypatch, watch, ids, buffer):
    monkeypatch.setattr(writer, "MAX_BUFFER_BYTES", buffer)
    model, steps = train_model(LOADERS["shuffled"], 2, tmp_path / "ledger", watch)
    result = untrain.forget(
        model, AugmentedDataset(), ids, method=untrain.methods.Amnesiac(repair=False), ledger=tmp_path / "ledger"
    )
    removed = [delta for seen, delta in steps if seen & set(ids)]
    assert 0 < len(removed) < len(steps)
    for name, weight in model.named_parameters():
        expected = weight.double() - sum(delta[name] for delta in removed)
        torch.testing.assert_close(result.model.get_parameter(name), expected.float(), atol=1e-6, rtol=0)
    assert result.model.first.weight is result.model.second.weight
    assert result.receipt.method.details["steps_removed"] == len(removed)


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_a_second_request_removes_each_step_once(tmp_path):
    model, _ = train_model(LOADERS["shuffled"], 4, tmp_path / "ledger", "all")
    settings = {"method": "amnesiac", "budget": 0, "ledger": tmp_path / "ledger"}
    first = untrain.forget(model, AugmentedDataset(), [1, 2], **settings)
    second = untrain.forget(first.model, AugmentedDataset(), [3, 4], previous=first, **settings)
    combined = untrain.forget(model, AugmentedDataset(), [1, 2, 3, 4], **settings)
    torch.testing.assert_close(dict(second.model.named_parameters()), dict(combined.model.named_parameters()))


@pytest.fixture
def run(tmp_path, small):
    torch.manual_seed(0)
    return train_with_ledger(
        create_mlp(16, norm=True), small.train, tmp_path / "ledger", {"a": [1, 2]}
    ), tmp_path / "ledger"


def test_amnesiac_warns_with_step_fraction_and_updates_batch_norm(run, small):
    model, path = run
    fraction = len(untrain.Ledger(path).steps_with([1, 2])) / 60
    with pytest.warns(untrain.UntrainWarning, match=f"of the 60 training steps \\({fraction:.1%}"):
        result = untrain.forget(model, small.train, [1, 2], holdout=small.holdout, method="amnesiac", ledger=path)
    inputs = result.model[0](small.train.tensors[0][3:])
    torch.testing.assert_close(result.model[1].running_mean, inputs.mean(0), atol=0.6, rtol=0)
    assert result.receipt.method.budget == pytest.approx(3 / 5)
    assert {artifact.path for artifact in result.receipt.still_held_by} == {None, str(path)}


@pytest.mark.parametrize(
    ("ids", "message"), [([1], "part of the watched group 'a'"), ([1, 2, 7], "did not watch 1 record")]
)
def test_amnesiac_rejects_unwatched_records_and_partial_groups(run, small, ids, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.forget(run[0], small.train, ids, holdout=small.holdout, method="amnesiac", ledger=run[1])


@pytest.mark.parametrize("method", ["auto", "amnesiac"])
def test_ledger_of_another_model_or_dataset_is_rejected(run, small, method):
    model, path = run
    settings = {"holdout": small.holdout, "method": method, "ledger": path}
    with pytest.raises(untrain.InputError, match="another model"):
        untrain.forget(create_mlp(16, norm=True), small.train, [1, 2], **settings)
    x, y = (tensor.clone() for tensor in small.train.tensors)
    x[77] += 1
    for other in (TensorDataset(x, y), TensorDataset(*(tensor.flip(0) for tensor in small.train.tensors))):
        with pytest.raises(untrain.InputError, match="other data"):
            untrain.forget(model, other, [1, 2], **settings)


def test_modified_byte_is_detected_and_its_file_is_reported(run, small):
    (model, directory), rng = run, np.random.default_rng(0)
    files = [path for path in directory.iterdir() if path.stat().st_size]
    assert {path.name.split("-")[0].split(".")[0] for path in files} == {
        *["ledger", "watched", "steps", "deltas", "checkpoint"]
    }
    for path in files:
        content = path.read_bytes()
        for index in rng.integers(0, len(content), 200 if path.suffix == ".json" else 3):
            path.write_bytes(content[:index] + bytes([content[index] ^ rng.integers(1, 256)]) + content[index + 1 :])
            (problem,) = untrain.verify(directory).problems
            assert path.name in problem
        with pytest.raises(untrain.InputError, match=path.name):
            untrain.forget(model, small.train, [1, 2], holdout=small.holdout, ledger=directory)
        path.write_bytes(content)
    assert untrain.verify(directory).exit_code == 0


@pytest.mark.parametrize("epochs", [1, 3, 10, 23])
@pytest.mark.parametrize("max_count", [0, 1, 2, 4])
def test_checkpoints_are_bounded_and_span_the_run(tmp_path, epochs, max_count):
    model = create_mlp(4)
    initial = copy.deepcopy(model.state_dict())
    train_with_ledger(
        model, TensorDataset(*create_blobs(20, 0)), tmp_path / "ledger", None, epochs, checkpoints=max_count
    )
    ledger = untrain.Ledger(tmp_path / "ledger")
    file_count = len(list(ledger.path.glob("checkpoint-*")))
    assert min(max_count, 2) <= file_count == len(ledger.manifest.checkpoints) <= max_count
    if max_count:
        torch.testing.assert_close(ledger.checkpoint(-1), dict(model.state_dict()))
    if max_count > 1:
        torch.testing.assert_close(ledger.checkpoint(0), dict(initial))


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


@pytest.mark.parametrize(("watch", "epochs", "max_bytes"), [("all", 3, 400_000), ({"a": [1], "b": [2]}, 90, 150_000)])
def test_size_limit_is_forecast_and_enforced(tmp_path, small, recwarn, watch, epochs, max_bytes):
    model, path, sizes = create_mlp(64 if watch == "all" else 8), tmp_path / "ledger", []
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(small.train, 20, shuffle=True)
    with untrain.record(model, optimizer, loader, path, watch=watch, max_bytes=max_bytes) as run:
        for _ in range(epochs):
            train_epochs(model, optimizer, run.loader, 1)
            optimizer.state_dict()
            sizes.append(get_directory_size(path))
    assert max_bytes / 3 < max(*sizes, get_directory_size(path)) <= max_bytes
    assert ("will exceed its size limit" in str(recwarn[0].message), len(recwarn) > 1) == (True, True)
    ledger = untrain.Ledger(path)
    assert (ledger.steps, ledger.passes, ledger.cut_short) == (20 * epochs, epochs, False)
    with pytest.raises(untrain.InputError, match="size limit"):
        ledger.summed_delta([1])
    assert untrain.forget(model, small.train, [1], holdout=small.holdout, ledger=path, budget=2).result.scope.forgotten


def test_sufficient_size_limit_causes_no_warning(tmp_path, small, recwarn):
    train_with_ledger(create_mlp(64), small.train, tmp_path / "ledger", {"a": range(0, 400, 3)}, 10, max_bytes=200_000)
    assert not recwarn.list


def test_a_disk_error_ends_the_recording_but_not_the_training(tmp_path, small, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    torch.manual_seed(0)
    expected = train_with_ledger(create_mlp(8), small.train, tmp_path / "whole", [1])
    monkeypatch.setattr(writer, "save_weights", raise_disk_full)
    torch.manual_seed(0)
    with pytest.warns(untrain.UntrainWarning, match="No space left"):
        assert have_equal_weights(train_with_ledger(create_mlp(8), small.train, tmp_path / "cut", [1]), expected)
    assert (untrain.Ledger(tmp_path / "cut").cut_short, untrain.verify(tmp_path / "cut").exit_code) == (True, 3)
    with pytest.raises(untrain.InputError, match="cut short"):
        untrain.forget(expected, small.train, [1], holdout=small.holdout, ledger=tmp_path / "cut")


def test_steps_on_the_original_loader_count_as_containing_every_record(tmp_path, small):
    model, loader = create_mlp(8), DataLoader(small.train, 100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(untrain.UntrainWarning, match="4 optimizer steps had no batch"),
        untrain.record(model, optimizer, loader, tmp_path / "ledger"),
    ):
        train_epochs(model, optimizer, loader, 1)
    assert untrain.Ledger(tmp_path / "ledger").steps_with([399]).tolist() == [0, 1, 2, 3]


def test_bad_input_writes_nothing(tmp_path, small):
    model, loader = create_mlp(8), DataLoader(small.train, 100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    cases = [
        ((model, optimizer, loader), [400], "unknown id"),
        ((create_mlp(8), optimizer, loader), None, "none of this model's"),
        ((model, optimizer, list(loader)), None, "DataLoader"),
        ((model, optimizer, loader), "some", "names no records"),
    ]
    for arguments, watch, message in cases:
        with pytest.raises(untrain.InputError, match=message), untrain.record(*arguments, tmp_path / "x", watch=watch):
            pass
    assert list(tmp_path.iterdir()) == []


def test_newer_format_version_is_rejected(run):
    manifest = run[1] / "ledger.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": "untrain.ledger/2"}))
    with pytest.raises(untrain.InputError, match="upgrade untrain"):
        untrain.Ledger(run[1])


@pytest.mark.parametrize("cause", ["best epoch loaded back", "rolled back", "second optimizer"])
def test_weight_drift_outside_optimizer_steps_invalidates_deltas(tmp_path, small, cause):
    model, loader = create_mlp(8), DataLoader(small.train, 100)
    optimizer = torch.optim.SGD((model[2] if cause == "second optimizer" else model).parameters(), 0.1)
    initial_state = copy.deepcopy(model.state_dict())
    with untrain.record(model, optimizer, loader, tmp_path / "ledger", watch=[1]) as run:
        train_epochs(model, optimizer, run.loader, 2)
        if cause == "second optimizer":
            torch.optim.SGD(model[0].parameters(), 0.1).step()
        else:
            model.load_state_dict(initial_state)
            train_epochs(model, optimizer, run.loader, cause == "rolled back")
    with pytest.raises(untrain.InputError, match="outside the ledger's steps"):
        untrain.Ledger(tmp_path / "ledger").summed_delta([1])


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_remaining_duplicate_can_be_removed_by_a_later_request(tmp_path):
    x, y = create_blobs(200, 0)
    x[7] = x[3]
    train = TensorDataset(x, y)
    torch.manual_seed(0)
    model = train_with_ledger(create_mlp(8), train, tmp_path / "ledger", [3, 7])
    settings = {"method": "amnesiac", "budget": 0, "ledger": tmp_path / "ledger"}
    second = untrain.forget(untrain.forget(model, train, [3], **settings).model, train, [7], **settings)
    torch.testing.assert_close(
        second.model.state_dict(), untrain.forget(model, train, [3, 7], **settings).model.state_dict()
    )


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_unlearned_model_matches_ledger_after_rows_are_deleted_and_reordered(tmp_path, small):
    torch.manual_seed(0)
    model = train_with_ledger(
        create_mlp(8), small.train, tmp_path / "ledger", {"a": range(30), "b": range(20, 50), "c": [99]}
    )
    settings = {"method": "amnesiac", "budget": 0, "ledger": tmp_path / "ledger"}
    first = untrain.forget(model, small.train, range(30), **settings)
    remaining = TensorDataset(*(tensor[30:].flip(0) for tensor in small.train.tensors))
    second = untrain.forget(first.model, remaining, range(350, 370), **settings)
    torch.testing.assert_close(
        second.model.state_dict(), untrain.forget(model, small.train, range(50), **settings).model.state_dict()
    )
    with pytest.raises(untrain.InputError, match="did not watch 1 record"):
        untrain.forget(first.model, remaining, [99], **settings)


def test_prefetching_loop_is_detected(tmp_path, small):
    def prefetch(batches):
        last = next(batches := iter(batches))
        for batch in batches:
            yield last
            last = batch
        yield last

    model = create_mlp(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(untrain.UntrainWarning, match="prefetcher"),
        untrain.record(model, optimizer, DataLoader(small.train, 100), tmp_path / "ledger", watch=[1]) as run,
    ):
        train_epochs(model, optimizer, prefetch(run.loader), 1)
    with pytest.raises(untrain.InputError, match="ahead of its steps"):
        untrain.Ledger(tmp_path / "ledger").summed_delta([1])


def test_open_iterator_does_not_hide_steps_on_another_loader(tmp_path, small):
    model, loader = create_mlp(8), DataLoader(small.train, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(untrain.UntrainWarning, match="had no batch"),
        untrain.record(model, optimizer, loader, tmp_path / "ledger", watch=[30]) as run,
    ):
        train_epochs(model, optimizer, [next(_open_iterator := iter(run.loader)), *loader], 1)
    with pytest.raises(untrain.InputError, match="in doubt"):
        untrain.Ledger(tmp_path / "ledger").summed_delta([30])


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_later_request_rejects_a_different_ledger(tmp_path, small):
    for name, watch in (("one", [1]), ("two", [1, 2])):
        torch.manual_seed(0)
        model = train_with_ledger(create_mlp(8), small.train, tmp_path / name, watch)
    first = untrain.forget(model, small.train, [1], method="amnesiac", budget=0, ledger=tmp_path / "one")
    with pytest.raises(untrain.InputError, match="another ledger"):
        untrain.forget(first.model, small.train, [2], method="amnesiac", budget=0, ledger=tmp_path / "two")


def test_user_checkpoints_in_the_ledger_directory_are_preserved(tmp_path, small):
    model, directory = create_mlp(8), tmp_path / "run"
    optimizer, names = (
        torch.optim.SGD(model.parameters(), 0.1),
        [f"checkpoint-{index:08d}.safetensors" for index in (0, 4)],
    )
    with untrain.record(model, optimizer, DataLoader(small.train, 100), directory) as run:
        for name in names:
            (directory / name).write_text("mine")
            train_epochs(model, optimizer, run.loader, 1)
    assert [(directory / name).read_text() for name in names] == ["mine", "mine"]
