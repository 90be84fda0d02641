"""Training loops whose model logs its training records. As a script, it is one of two ranks that record each loop."""

import json
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset, get_worker_info

import support
import untrain


def create_indexed_blobs():
    """A record's first feature is its index."""
    x, y = support.create_blobs(50, 1)
    x[:, 0] = torch.arange(50)
    return x, y


class RecordStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        records = [{"x": x, "labels": y, "id": int(x[0])} for x, y in zip(*create_indexed_blobs(), strict=True)]
        return iter(records[worker.id :: worker.num_workers] if worker else records)


class IndexLoggingModel(nn.Module):
    """Logs the indices of the records of each training step, keyed by that step's weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.seen = support.create_mlp(8), {}

    def forward(self, x, labels=None):
        if self.training:
            self.seen.setdefault(tuple(self.inner[-1].bias.tolist()), set()).update(x[:, 0].int().tolist())
        logits = self.inner(x)
        return {"logits": logits} | ({} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)})


def create_hf_trainer(directory, dataset, **settings):
    defaults = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "learning_rate": 0.01, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **defaults | settings)
    return transformers.Trainer(IndexLoggingModel(), arguments, train_dataset=dataset, eval_dataset=dataset)


class LightningClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = IndexLoggingModel()

    def forward(self, x):
        return self.net(x)["logits"]

    def training_step(self, batch):
        return self.net(*batch)["loss"]

    def validation_step(self, batch):
        return self.net(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def create_lightning_trainer(**settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(accelerator="cpu", **{"max_epochs": 2} | quiet | settings)


def create_dataset():
    return TensorDataset(*(column[:49] for column in create_indexed_blobs()))


def train_with_recording(model, loader, path, epochs):
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.002, 0.9), []
    with untrain.record(model, optimizer, loader, path, watch=[3]) as run:
        for epoch in range(epochs):
            getattr(run.loader.sampler, "set_epoch", id)(epoch)
            for x, y in run.loader:
                optimizer.zero_grad()
                model(x, y)["loss"].backward()
                optimizer.step()
                batches.append(x[:, 0].int().tolist())
    return batches


def get_recording_error(*arguments):
    try:
        train_with_recording(*arguments, 1)
    except untrain.InputError as error:
        return str(error)
    return "It was recorded."


def record_uneven_inputs(directory):
    model = DistributedDataParallel(IndexLoggingModel())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(create_dataset(), 8, sampler=range(16 + 16 * dist.get_rank()))
    with untrain.record(model, optimizer, loader, directory / "uneven") as run, Join([model]):
        for x, y in run.loader:
            model(x, y)["loss"].backward()
            optimizer.step()


def main(directory):
    dist.init_process_group("gloo")
    rank, train, models = dist.get_rank(), create_dataset(), {"plain": IndexLoggingModel()}
    loader = DataLoader(train, 8, sampler=DistributedSampler(train))
    batches = train_with_recording(DistributedDataParallel(models["plain"]), loader, directory / "plain", 2)
    assert untrain.Ledger(directory / "plain").steps == len(batches)
    if rank == 1:
        save_file(models["plain"].state_dict(), directory / "plain.safetensors")
    else:
        settings = {"method": "amnesiac", "budget": 0, "ledger": directory / "plain"}
        untrain.forget(models["plain"], train, [3], **settings).save(directory / "forgotten")
    (diverged_model := IndexLoggingModel()).inner[0].bias.data += rank
    error_messages = [
        get_recording_error(IndexLoggingModel(), loader, directory / "plain"),
        get_recording_error(diverged_model, loader, directory / "apart"),
        get_recording_error(IndexLoggingModel(), DataLoader(Subset(train, range(rank, 48, 2)), 8), directory / "split"),
    ]
    record_uneven_inputs(directory)

    records = [{"x": x, "labels": y} for x, y in train]
    for name, data, ids in (("trainer", records, None), ("trainer on a stream", RecordStream(), "id")):
        trainer = create_hf_trainer(directory, data, gradient_accumulation_steps=2, max_steps=5, ddp_backend="gloo")
        with untrain.record_trainer(trainer, directory / name, ids=ids):
            trainer.train()
        models[name] = trainer.model

    trainer, module = (
        create_lightning_trainer(strategy="ddp", devices=2, accumulate_grad_batches=2),
        LightningClassifier(),
    )
    with untrain.record_lightning(trainer, directory / "lightning"):
        trainer.fit(module, DataLoader(train, 8, shuffle=True))
    models["lightning"] = module.net
    logged_indices = {name: list(map(sorted, model.seen.values())) for name, model in models.items()}
    (directory / f"{rank}.json").write_text(
        json.dumps(logged_indices | {"batches": batches, "refusals": error_messages})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
