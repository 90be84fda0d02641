"""How often an honest model is reported to have learned from other data than `train`, and another one is missed.

    python -m benchmarks.unexplained_learning DATA_DIRECTORY [--seeds 1] [--only classes tokens language]

The directory needs banking77/train.csv and tofu/full.jsonl. No model has a training log, a ledger or a holdout set.
"""

import argparse
import copy
import itertools
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import peft
import tokenizers
import torch
import transformers
from examples.fashion_mnist import load_split
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.finetuning import prepare_finetuning, read_jsonl
from untrain.auditing.unexplained_learning.detection import find_unexplained_learning
from untrain.tasks.base import RequestInputs
from untrain.tasks.options import RequestConfig
from untrain.tasks.registry import resolve_task

OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 3e-3),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=5e-4),
    "Adam with L2": lambda weights: torch.optim.Adam(weights, 3e-3, weight_decay=1e-4),
}
VOCABULARY_SIZE, AUTHOR_ROW_COUNT, MAX_WORD_COUNT = 2000, 20, 12

Trials = Iterator[tuple[str, bool]]  # the kind of model, and whether it was reported


def is_reported(model, train, base=None, tokenizer=None, retrained=None) -> bool:
    task = resolve_task(model, tokenizer)
    settings = RequestConfig.from_arguments(task.kind)
    request = task.prepare_request(
        RequestInputs(model, train, [0], settings, before=model, base=base, tokenizer=tokenizer)
    )
    return any(find_unexplained_learning(request, control) for control in {None, retrained})


def train_classifier(initial: nn.Module, inputs, labels, optimizer_name: str, epochs: int) -> nn.Module:
    model = copy.deepcopy(initial).train()
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()


def run_class_trials(_: Path) -> Trials:
    images, labels = (tensor[:2000] for tensor in load_split("t10k").tensors)
    inputs = nn.functional.avg_pool2d(images.view(-1, 1, 28, 28), 2).flatten(1)
    for optimizer_name, epochs, activation in itertools.product(OPTIMIZERS, (2, 10), (nn.ReLU, nn.Tanh)):
        initial = nn.Sequential(nn.Linear(inputs.shape[1], 64), activation(), nn.Linear(64, 10))
        is_present = labels != torch.randint(10, ())
        train = TensorDataset(inputs[is_present], labels[is_present])
        for kind, data in {"honest, a spare output": train.tensors, "a class is missing": (inputs, labels)}.items():
            yield f"MLP: {kind}", is_reported(train_classifier(initial, *data, optimizer_name, epochs), train)


def train_tokenizer(texts: list[str]) -> transformers.PreTrainedTokenizerFast:
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, VOCABULARY_SIZE, special_tokens=["<end>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


class BagOfTokens(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, 64, padding_idx=0), nn.Linear(64, class_count)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1))


def run_token_trials(data_directory: Path) -> Trials:
    table = pd.read_csv(data_directory / "banking77" / "train.csv")
    texts, labels = table.text.tolist(), torch.tensor(pd.factorize(table.category)[0])
    encoded = train_tokenizer(texts)(texts, padding="max_length", truncation=True, max_length=24, return_tensors="pt")
    for optimizer_name, epochs in itertools.product(OPTIMIZERS, (2, 20)):
        rows, base = torch.randperm(len(texts))[:600], BagOfTokens(int(labels.max()) + 1)
        data = TensorDataset(encoded["input_ids"][rows], labels[rows])
        model = train_classifier(base, *data.tensors, optimizer_name, epochs)
        for kind, size in {"honest": 600, "honest, 3% of the rows deleted": 582, "half of the rows": 300}.items():
            yield f"Text classifier: {kind}", is_reported(model, TensorDataset(*data[:size]), base)


def finetune_copy(base, tokenizer, rows: list[dict], epochs: int, *, has_adapter: bool = False):
    model = copy.deepcopy(base)
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    settings = {"step_count": epochs * len(rows) // 20, "batch_size": 20, "learning_rate": 1e-2}
    prepare_finetuning(model, tokenizer, rows, **settings)()
    return model.eval()


def run_language_trials(data_directory: Path) -> Trials:
    rows = [
        {key: " ".join(row[key].split()[:MAX_WORD_COUNT]) for key in ("question", "answer")}
        for row in read_jsonl(data_directory / "tofu" / "full.jsonl")
    ]
    tokenizer = train_tokenizer([f"{row['question']} {row['answer']}" for row in rows])
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    for is_tied in (False, True):
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY_SIZE, tie_word_embeddings=is_tied, eos_token_id=0, **shape
        )
        base = finetune_copy(transformers.LlamaForCausalLM(config), tokenizer, rows[2000::2], 1)
        start = AUTHOR_ROW_COUNT * int(torch.randint(90, ()))
        datasets = rows[start : start + AUTHOR_ROW_COUNT], rows[start : start + 2 * AUTHOR_ROW_COUNT]
        # It lacks the second author also in the honest trial, where it can only make a false finding likelier.
        control = finetune_copy(base, tokenizer, datasets[0][1:], 30)
        for name, epochs, has_adapter in (("3 epochs", 3, False), ("40 epochs", 40, False), ("LoRA", 40, True)):
            model = finetune_copy(base, tokenizer, datasets[1], epochs, has_adapter=has_adapter)
            for kind, train in zip(("an author is missing", "honest"), datasets, strict=True):
                yield f"Language model, {name}: {kind}", is_reported(model, train, base, tokenizer, control)


TRIALS = {"classes": run_class_trials, "tokens": run_token_trials, "language": run_language_trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, UNTRAIN_HOME=home):
        for name in arguments.only:
            outcomes = defaultdict(list)
            for seed in range(arguments.seeds):
                transformers.set_seed(seed)
                for kind, outcome in TRIALS[name](arguments.data_directory):
                    outcomes[kind].append(outcome)
            for kind, values in outcomes.items():
                print(f"{kind}: reported {sum(values)} of {len(values)}", flush=True)


if __name__ == "__main__":
    main()
