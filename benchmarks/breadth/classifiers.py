"""Generated tables of 40 features and 12 classes, small images, and short texts. A request is for 1% of the rows."""

import shutil
import time
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from benchmarks.breadth.jobs import Job, Remark
from untrain.utils.progress import use_progress_display

CLASS_COUNT, USER_COUNT, EPOCHS = 12, 100, 10
ROW_COUNTS, IMAGE_COUNTS, TEXT_COUNTS = (1000, 20_000, 200_000), (500, 4000, 40_000), (500, 3000, 30_000)
SHAPES = {"table": (40,), "images": (3, 16, 16)}
REQUEST_FILE = "request.py"


def create_network(kind):
    if kind == "table":
        return nn.Sequential(nn.Linear(40, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASS_COUNT))
    blocks = (
        (nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.BatchNorm2d(out_channels), nn.ReLU())
        for in_channels, out_channels in ((3, 24), (24, 48))
    )
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(768, CLASS_COUNT))


def train_epochs(model, optimizer, batches, epoch_count):
    for _ in range(epoch_count):
        for x, y in batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def update(model, dataset, seed, epoch_count=1):
    x, y = dataset.tensors
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    return train_epochs(
        model, optimizer, lambda: ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(128)), epoch_count
    )


def fit(dataset, seed):
    torch.manual_seed(seed)
    return update(create_network("table" if dataset.tensors[0].ndim == 2 else "images"), dataset, seed, EPOCHS)


def _write_inputs(kind, directory, size):
    """Each class is a mixture of four Gaussians, and a tenth of the labels are wrong."""
    rng = np.random.default_rng(size)
    centroids = rng.normal(size=(4 * CLASS_COUNT, *SHAPES[kind])) * (0.7 if kind == "table" else 0.3)
    components = rng.integers(len(centroids), size=size + size // 4)
    x = (centroids[components] + rng.normal(size=(len(components), *SHAPES[kind]))).astype(np.float32)
    y = np.where(rng.random(len(x)) < 0.1, rng.integers(CLASS_COUNT, size=len(x)), components % CLASS_COUNT)
    np.savez(directory / "data.npz", x_train=x[:size], y_train=y[:size], x_test=x[size:], y_test=y[size:])
    save_file(fit(load_datasets()[0], 0).state_dict(), directory / "model.safetensors")
    (directory / "ids.txt").write_text("\n".join(map(str, range(0, size, USER_COUNT))))
    (directory / REQUEST_FILE).write_text(
        f"from {__name__} import load_recorded_request, load_request, load_request_with_fit\n"
    )


def write_table(directory, size):
    _write_inputs("table", directory, size)


def write_images(directory, size):
    _write_inputs("images", directory, size)


def load_datasets():
    arrays = np.load("data.npz")
    return [TensorDataset(*(torch.from_numpy(arrays[f"{a}_{split}"]) for a in "xy")) for split in ("train", "test")]


def load_request(weights="model.safetensors"):
    train, holdout = load_datasets()
    (model := create_network("table" if train.tensors[0].ndim == 2 else "images")).load_state_dict(load_file(weights))
    return {"model": model, "train": train, "holdout": holdout, "ids": range(0, len(train), USER_COUNT)}


def load_request_with_fit():
    return load_request() | {"fit": fit}


def load_recorded_request():
    return load_request("recorded.safetensors") | {"ledger": "ledger", "method": "amnesiac"}


def prepare_recording(path="out"):
    train, model = load_datasets()[0], create_network("table")
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    watch = {"user": range(0, len(train), USER_COUNT)}

    def train_recorded():
        with untrain.record(model, optimizer, DataLoader(train, 128, shuffle=True), path, watch=watch) as run:
            return train_epochs(model, optimizer, lambda: run.loader, 3)

    return train_recorded


def write_ledger(directory, size):
    write_table(directory, size)
    save_file(prepare_recording("ledger")().state_dict(), directory / "recorded.safetensors")
    untrain.forget(**load_recorded_request()).save("result")
    shutil.copy(directory / "home" / "key", directory / "key")


def write_texts(directory, size):
    """A small BERT, fine-tuned on random sentences with two class-specific words each."""
    import pandas as pd
    import transformers

    rng, words = np.random.default_rng(size), [f"w{number}" for number in range(2000)]
    labels = rng.integers(CLASS_COUNT, size=size + size // 4)
    sentences = [
        [*rng.integers(2000, size=rng.integers(3, 20)), *(rng.integers(9, size=2) * CLASS_COUNT + label)]
        for label in labels
    ]
    rows = pd.DataFrame({"text": [" ".join(words[index] for index in sentence) for sentence in sentences]})
    rows = rows.assign(label=[f"intent {label}" for label in labels], user=np.arange(len(rows)) % USER_COUNT)
    rows[:size].to_csv("train.csv", index=False), rows[size:].to_csv("test.csv", index=False)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    names = {label: f"intent {label}" for label in range(CLASS_COUNT)}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(tokens), id2label=names, **shape)
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for batch_indices in torch.randint(size, (400, 32)).numpy():
        optimizer.zero_grad()
        batch = tokenizer(rows.text[batch_indices].tolist(), padding=True, return_tensors="pt")
        model(**batch, labels=torch.tensor(labels[batch_indices])).loss.backward()
        optimizer.step()
    model.save_pretrained("model"), tokenizer.save_pretrained("model")


def create_forget_job(load_arguments, **overrides):
    """The remark is the ratio of audit time to unlearning time, without and with the training of control models."""

    def prepare():
        arguments, forget, control_seconds = (
            {"method": "approximate"} | load_arguments() | overrides,
            untrain.forget,
            [0.0],
        )
        torch.optim.Adam(
            arguments["model"].parameters()
        )  # triggers the imports that any training process has already done

        def time_controls(items, title, total):
            start_time = time.perf_counter()
            yield from items
            control_seconds[0] += (time.perf_counter() - start_time) * title.startswith(
                ("Training a control", "Training ref")
            )

        def run():
            with use_progress_display(time_controls):
                result = forget(**arguments)
            result.save("out")
            audit_seconds, forget_seconds = result.seconds["audit"], result.seconds["forget"]
            return Remark(
                f"{(audit_seconds - control_seconds[0]) / forget_seconds:.1f} ({audit_seconds / forget_seconds:.1f})"
            )

        return run

    return prepare


def load_text_request():
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    return {"model": model, "tokenizer": tokenizer, "ids": {"user": 0}, "train": "train.csv", "holdout": "test.csv"}


def prepare_audit():
    arguments = load_request()
    return partial(untrain.audit, **arguments, before=arguments["model"])


def prepare_sharding():
    arguments, train_shards = load_request(), untrain.train_shards

    def run():
        ensemble = train_shards(lambda seed: create_network("table"), update, arguments["train"], "out")
        untrain.forget(**arguments | {"model": ensemble, "ids": [0]})

    return run


def prepare_comparison():
    return partial(untrain.compare_methods, **load_request_with_fit(), methods=["approximate"], seeds=2, u_lira=0)


def create_provenance_job(function_name):
    def prepare():
        return partial(getattr(untrain, function_name), "result")

    return prepare


def _format_forget_command(function, selection="--ids ids.txt", method="approximate"):
    return f"forget {REQUEST_FILE}:{function} {selection} --method {method} -o out"


JOBS = [
    Job(
        "`approximate`, an MLP",
        "rows",
        ROW_COUNTS,
        write_table,
        create_forget_job(load_request),
        _format_forget_command("load_request"),
    ),
    Job(
        "`approximate`, a class",
        "rows",
        ROW_COUNTS,
        write_table,
        create_forget_job(load_request, ids={"label": 3}),
        _format_forget_command("load_request", "--where label=3"),
    ),
    Job(
        "`approximate`, with `fit`",
        "rows",
        (1000, 5000, 50_000),
        write_table,
        create_forget_job(load_request_with_fit),
        _format_forget_command("load_request_with_fit"),
    ),
    Job(
        "`approximate`, a CNN",
        "images",
        IMAGE_COUNTS,
        write_images,
        create_forget_job(load_request),
        _format_forget_command("load_request"),
    ),
    Job(
        "`approximate`, a BERT",
        "texts",
        TEXT_COUNTS,
        write_texts,
        create_forget_job(load_text_request),
        "forget model --train train.csv --holdout test.csv --where user=0 --method approximate -o out",
    ),
    Job(
        "`audit`",
        "rows",
        ROW_COUNTS,
        write_table,
        prepare_audit,
        f"audit {REQUEST_FILE}:load_request --before model.safetensors",
    ),
    Job("`record`, with three epochs", "rows", ROW_COUNTS, write_table, prepare_recording, None),
    Job(
        "`amnesiac`",
        "rows",
        ROW_COUNTS,
        write_ledger,
        create_forget_job(load_recorded_request),
        _format_forget_command("load_recorded_request", method="amnesiac"),
    ),
    Job("`verify`", "rows", ROW_COUNTS, write_ledger, create_provenance_job("verify"), "verify result --ids ids.txt"),
    Job("`purge`, the list", "rows", ROW_COUNTS, write_ledger, create_provenance_job("purge"), "purge result"),
    Job("`train_shards` and a request", "rows", ROW_COUNTS, write_table, prepare_sharding, None),
    Job("`compare_methods`", "rows", (1000, 5000, 50_000), write_table, prepare_comparison, None),
]
