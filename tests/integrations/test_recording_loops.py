import json
import subprocess
import sys
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path

import datasets
import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset, default_collate

import loops
import support
import untrain
from loops import (
    IndexLoggingModel,
    LightningClassifier,
    RecordStream,
    create_hf_trainer,
    create_indexed_blobs,
    create_lightning_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def read_step_ids(path):
    ledger = untrain.Ledger(path)
    return [set(ledger.records_in(step)) for step in range(ledger.steps)]


@pytest.mark.parametrize(
    ("as_dataset", "settings"),
    [
        pytest.param(False, {"gradient_accumulation_steps": 3, "dataloader_num_workers": 2}, marks=pytest.mark.slow),
        (True, {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}),
        (False, {"bf16": True, "dataloader_drop_last": True}),
    ],
)
def test_trainer_is_recorded_without_changing_weights(tmp_path, as_dataset, settings):
    train = [
        {"x": x.tolist(), "labels": int(y), "user": "unknown to the model"}
        for x, y in zip(*create_indexed_blobs(), strict=True)
    ]
    train = datasets.Dataset.from_list(train) if as_dataset else train
    (unrecorded := create_hf_trainer(tmp_path, train, **settings)).train()
    trainer = create_hf_trainer(tmp_path, train, **settings)
    with untrain.record_trainer(trainer, tmp_path / "ledger", watch="all"):
        trainer.train()
    assert (
        read_step_ids(tmp_path / "ledger") == list(trainer.model.seen.values()) == list(unrecorded.model.seen.values())
    )
    assert support.have_equal_weights(trainer.model, unrecorded.model)
    ledger = untrain.Ledger(tmp_path / "ledger")
    assert ledger.bind_to_model(trainer.model, [], train, None).steps == ledger.steps
    delta = trainer.model.inner[0].weight - IndexLoggingModel().inner[0].weight
    torch.testing.assert_close(ledger.summed_delta(range(50))["inner.0.weight"].float(), delta)
    assert "untrain_ids" not in next(iter(trainer.get_train_dataloader()))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_trainer_records_an_iterable_dataset(tmp_path, workers):
    trainer = create_hf_trainer(
        tmp_path, RecordStream(), max_steps=9, gradient_accumulation_steps=2, dataloader_num_workers=workers
    )
    with untrain.record_trainer(trainer, tmp_path / "ledger", ids="id"):
        trainer.train()
    assert read_step_ids(tmp_path / "ledger") == list(trainer.model.seen.values())


def test_a_collator_that_drops_rows_loses_no_id(tmp_path):
    trainer = create_hf_trainer(tmp_path, RecordStream(), max_steps=3)
    trainer.data_collator = lambda records: default_collate(records[3:])
    with untrain.record_trainer(trainer, tmp_path / "ledger", ids="id"):
        trainer.train()
    assert read_step_ids(tmp_path / "ledger") == [set(range(start, start + 8)) for start in (0, 8, 16)]


class InterruptCallback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 11:
            raise KeyboardInterrupt


def test_resumed_trainer_continues_its_ledger(tmp_path):
    train = [{"x": x, "labels": y} for x, y in zip(*create_indexed_blobs(), strict=True)]
    (uninterrupted := create_hf_trainer(tmp_path, train)).train()
    (trainer := create_hf_trainer(tmp_path, train, save_strategy="steps", save_steps=3)).add_callback(
        InterruptCallback()
    )
    with pytest.raises(KeyboardInterrupt), untrain.record_trainer(trainer, tmp_path / "ledger", watch={"a": [3]}):
        trainer.train()
    trainer = create_hf_trainer(tmp_path, train)
    with pytest.raises(untrain.InputError, match="from its start"), untrain.record_trainer(trainer, tmp_path / "other"):
        trainer.train(resume_from_checkpoint=True)
    assert not (tmp_path / "other").exists()
    trainer = create_hf_trainer(tmp_path, train)
    with untrain.record_trainer(trainer, tmp_path / "ledger", watch={"a": [3]}):
        trainer.train(resume_from_checkpoint=True)
    assert read_step_ids(tmp_path / "ledger") == list(uninterrupted.model.seen.values())
    assert support.have_equal_weights(trainer.model, uninterrupted.model)
    assert_delta_matches_observed_updates(tmp_path / "ledger", uninterrupted.model, "inner.2.bias")


def assert_delta_matches_observed_updates(path, model, name):
    biases = torch.tensor([*model.seen, model.inner[-1].bias.tolist()])
    delta = biases.diff(dim=0)[[3 in seen for seen in model.seen.values()]].sum(0)
    torch.testing.assert_close(untrain.Ledger(path).summed_delta([3])[name].float(), delta)


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        pytest.param(2, {"accumulate_grad_batches": 3}, marks=pytest.mark.slow),
        (0, {"limit_train_batches": 3, "precision": "bf16-mixed"}),
    ],
)
def test_lightning_is_recorded_without_changing_weights(tmp_path, workers, settings):
    train, modules = TensorDataset(*create_indexed_blobs()), []
    for recorded in (False, True):
        modules.append(LightningClassifier())
        trainer, loader = create_lightning_trainer(**settings), DataLoader(train, 8, shuffle=True, num_workers=workers)
        with untrain.record_lightning(trainer, tmp_path / "ledger", watch=[3]) if recorded else nullcontext():
            trainer.fit(modules[-1], loader, DataLoader(train, 25))
    assert read_step_ids(tmp_path / "ledger") == list(modules[1].net.seen.values())
    assert support.have_equal_weights(*modules)
    assert len(untrain.Ledger(tmp_path / "ledger").manifest.checkpoints) == 3
    holdout = TensorDataset(*support.create_blobs(50, 2))
    result = untrain.forget(
        modules[1], train, [3], holdout=holdout, ledger=tmp_path / "ledger", method="amnesiac", budget=0
    )
    assert support.have_equal_weights(result.model, modules[1]) == (3 not in set().union(*modules[1].net.seen.values()))


def test_lightning_records_an_iterable_dataset_from_a_data_module(tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(
                RecordStream(), 8, collate_fn=lambda records: itemgetter("x", "labels")(default_collate(records))
            )

    class LoaderReadingCallback(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            assert next(iter(trainer.train_dataloader))[0].shape == (8, support.FEATURE_COUNT)

    trainer, module = (
        create_lightning_trainer(accumulate_grad_batches=2, callbacks=LoaderReadingCallback()),
        LightningClassifier(),
    )
    with untrain.record_lightning(trainer, tmp_path / "ledger", ids="id"):
        trainer.fit(module, Data())
    assert read_step_ids(tmp_path / "ledger") == list(module.net.seen.values())


def test_resumed_lightning_run_continues_its_ledger(tmp_path):
    loader, module = DataLoader(TensorDataset(*create_indexed_blobs()), 8, shuffle=True), LightningClassifier()
    with untrain.record_lightning(trainer := create_lightning_trainer(), tmp_path / "ledger", watch=[3]):
        trainer.fit(module, loader)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    (resumed := LightningClassifier()).net.seen = module.net.seen
    with untrain.record_lightning(trainer := create_lightning_trainer(max_epochs=3), tmp_path / "ledger", watch=[3]):
        trainer.fit(resumed, loader, ckpt_path=tmp_path / "last.ckpt")
    assert (read_step_ids(tmp_path / "ledger"), trainer.global_step) == (list(resumed.net.seen.values()), 21)
    assert_delta_matches_observed_updates(tmp_path / "ledger", resumed.net, "net.inner.2.bias")


@pytest.mark.parametrize(
    ("settings", "loaders", "message"),
    [
        ({"strategy": "ddp_spawn", "devices": 2}, 1, "outside this `with` block"),
        ({"reload_dataloaders_every_n_epochs": 1}, 1, "reloaded data"),
        ({}, 2, "2 loaders and 1 optimizer"),
    ],
)
def test_unsupported_lightning_configuration_is_rejected_before_a_step(tmp_path, settings, loaders, message):
    trainer, module = create_lightning_trainer(**settings), LightningClassifier()
    with pytest.raises(untrain.InputError, match=message), untrain.record_lightning(trainer, tmp_path / "ledger"):
        trainer.fit(module, [DataLoader(TensorDataset(*create_indexed_blobs()), 8)] * loaders)
    assert (module.net.seen, list(tmp_path.iterdir())) == ({}, [])


@pytest.mark.slow
def test_ddp_logs_the_ids_of_both_ranks_and_matches_a_single_process(tmp_path):
    script = Path(loops.__file__)
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    process = subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", script, tmp_path],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    rank_results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("plain", "trainer", "trainer on a stream", "lightning"):
        ids_by_rank = [[set(seen) for seen in results[name]] for results in rank_results]
        assert ids_by_rank[0] != ids_by_rank[1]
        assert read_step_ids(tmp_path / name) == [first | second for first, second in zip(*ids_by_rank, strict=True)], (
            name
        )
    for results in rank_results:
        in_use_error, weights_error, dataset_error = results["refusals"]
        assert "never overwrites" in in_use_error
        assert "different weights" in weights_error
        assert "different datasets" in dataset_error
    assert untrain.Ledger(tmp_path / "uneven").cut_short

    # A single process trains on both ranks' batches, including the record that the sampler duplicates as padding.
    train, single_model = loops.create_dataset(), loops.IndexLoggingModel()
    batches = [first + second for first, second in zip(*(results["batches"] for results in rank_results), strict=True)]
    assert sum(map(len, batches)) == 2 * (len(train) + 1)
    loops.train_with_recording(single_model, DataLoader(train, batch_sampler=batches), tmp_path / "one", 1)
    (ddp_model := loops.IndexLoggingModel()).load_state_dict(load_file(tmp_path / "plain.safetensors"))
    single_result, ddp_result = (
        untrain.forget(model, train, [3], method="amnesiac", budget=0, ledger=tmp_path / name).model
        for model, name in ((single_model, "one"), (ddp_model, "plain"))
    )
    torch.testing.assert_close(single_result.state_dict(), ddp_result.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(dict(ddp_result.state_dict()), load_file(tmp_path / "forgotten" / "model.safetensors"))
    assert not torch.allclose(ddp_result.inner[2].bias, ddp_model.inner[2].bias, atol=1e-3)
