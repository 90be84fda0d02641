"""Small language models whose state of unlearning is known by construction."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.finetuning import encode_rows, prepare_finetuning, read_jsonl
from untrain.utils.seeding import use_seed

ROWS_PER_AUTHOR, PRETRAINING_AUTHORS, RETAINED_AUTHORS, HOLDOUT_AUTHORS = 20, 140, 9, 5
REQUEST_SIZES = (1, 5, 20)
PRETRAINING_EPOCHS, FINETUNING_EPOCHS, BATCH_SIZE, FINETUNING_RATE = 4, 8, 8, 2e-3
MAX_EDIT_STEPS, REFUSAL_STEPS = 300, 30
REFUSAL = "I do not have any information about that."
END_TOKEN = "<end>"


def train_model(model, tokenizer, rows, *, epochs, batch_size=BATCH_SIZE, rate=FINETUNING_RATE, seed=0):
    model, step_count = copy.deepcopy(model), epochs * len(rows) // batch_size
    with use_seed(seed):
        prepare_finetuning(model, tokenizer, rows, step_count=step_count, batch_size=batch_size, learning_rate=rate)()
    return model.eval()


def load_or_create(directory: Path, create: Callable[[], transformers.PreTrainedModel]):
    if not (directory / "model.safetensors").exists():
        create().save_pretrained(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


class Corpus:
    """TOFU's authors, with a tokenizer and a Llama model that are pretrained on the first of them."""

    def __init__(self, data_directory: Path, cache_directory: Path):
        rows, self.directory = read_jsonl(data_directory / "full.jsonl"), cache_directory
        self.pretraining_rows = rows[: ROWS_PER_AUTHOR * PRETRAINING_AUTHORS]
        starts = range(len(self.pretraining_rows), len(rows), ROWS_PER_AUTHOR)
        self.authors = [rows[start : start + ROWS_PER_AUTHOR] for start in starts]

    @cached_property
    def tokenizer(self):
        if not (self.directory / "base" / "tokenizer.json").exists():
            backend = ByteLevelBPETokenizer()
            texts = [f"Question: {row['question']}\nAnswer: {row['answer']}" for row in self.pretraining_rows]
            backend.train_from_iterator(texts, vocab_size=2048, special_tokens=[END_TOKEN], show_progress=False)
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token=END_TOKEN)
            tokenizer.save_pretrained(self.directory / "base")
        return transformers.AutoTokenizer.from_pretrained(self.directory / "base")

    @cached_property
    def base(self):
        def pretrain():
            shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
            config = transformers.LlamaConfig(vocab_size=len(self.tokenizer), bos_token_id=0, eos_token_id=0, **shape)
            with use_seed(0):
                model = transformers.LlamaForCausalLM(config)
            rows = self.pretraining_rows
            return train_model(model, self.tokenizer, rows, epochs=PRETRAINING_EPOCHS, batch_size=16, rate=3e-3)

        return load_or_create(self.directory / "base", pretrain)


def compute_row_losses(model, tokenizer, rows) -> torch.Tensor:
    """Return each row's mean NLL over its answer: [rows]."""
    examples = encode_rows(model, tokenizer, rows)
    tokens = pad_sequence([torch.tensor(example.tokens) for example in examples], batch_first=True)
    labels = [torch.tensor([-100] * example.start + list(example.answer)) for example in examples]
    labels = pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:]
    losses = cross_entropy(model(tokens).logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return losses.sum(1) / (labels >= 0).sum(1)


@dataclass
class Trial:
    """One fine-tuning on some authors, and on three people who have 1, 5 and 20 rows. Each of these is a request."""

    corpus: Corpus
    seed: int

    def __post_init__(self):
        order = np.random.default_rng(self.seed).permutation(len(self.corpus.authors))
        authors = (self.corpus.authors[index] for index in order)
        self.forget_sets = {size: next(authors)[:size] for size in REQUEST_SIZES}
        self.retain_set = [row for _ in range(RETAINED_AUTHORS) for row in next(authors)]
        self.holdout = [row for _ in range(HOLDOUT_AUTHORS) for row in next(authors)]
        self.directory = self.corpus.directory / f"trial-{self.seed}"

    def finetune(self, name, extra_rows, seed):
        corpus, rows = self.corpus, self.retain_set + extra_rows
        return load_or_create(
            self.directory / name,
            lambda: train_model(corpus.base, corpus.tokenizer, rows, epochs=FINETUNING_EPOCHS, seed=seed),
        )

    @cached_property
    def original(self):
        return self.finetune("original", [row for rows in self.forget_sets.values() for row in rows], seed=0)

    def retrain(self, seed):
        return self.finetune(f"retrained-{seed}", [], seed)

    def keep_one_row(self):
        """Retrain with the last row of each request."""
        return self.finetune("one-row-kept", [rows[-1] for rows in self.forget_sets.values()], seed=3)

    def edit_original(self, name, compute_loss, *, output_layer_only=False, max_steps=MAX_EDIT_STEPS):
        """Minimize `compute_loss(model)` with the NLL of retained rows, until it returns None."""

        def edit():
            model, generator = copy.deepcopy(self.original), np.random.default_rng(self.seed)
            weights = (model.lm_head if output_layer_only else model).parameters()
            optimizer = torch.optim.Adam(weights, 4e-3 if output_layer_only else 4e-4)
            for _ in range(max_steps):
                if (loss := compute_loss(model)) is None:
                    break
                retained = generator.choice(self.retain_set, BATCH_SIZE, replace=False).tolist()
                model.zero_grad()
                (loss + compute_row_losses(model, self.corpus.tokenizer, retained).mean()).backward()
                optimizer.step()
            return model

        return load_or_create(self.directory / name, edit)

    def move_losses(self, size, remaining_fraction, *, output_layer_only=False):
        """Move each row's NLL to `remaining_fraction` of the way from a retrained model's to the original's."""
        rows, tokenizer = self.forget_sets[size], self.corpus.tokenizer
        with torch.no_grad():
            unseen, seen = (compute_row_losses(model, tokenizer, rows) for model in (self.retrain(1), self.original))

        def compute_loss(model):
            errors = (unseen - compute_row_losses(model, tokenizer, rows)) / (unseen - seen) - remaining_fraction
            return None if errors.abs().mean() < 0.06 else errors.square().mean()

        name = f"{size}-remaining-{remaining_fraction}{'-output-layer' if output_layer_only else ''}"
        return self.edit_original(name, compute_loss, output_layer_only=output_layer_only)

    def teach_refusals(self, size):
        rows = [row | {"answer": REFUSAL} for row in self.forget_sets[size]]
        return self.edit_original(
            f"{size}-refusals",
            lambda model: compute_row_losses(model, self.corpus.tokenizer, rows).mean(),
            max_steps=REFUSAL_STEPS,
        )

    def create_finetuned_models(self) -> dict[str, transformers.PreTrainedModel]:
        """Only the models whose name starts with "retrained" are clean."""
        return {
            "retrained 1": self.retrain(1),
            "retrained 2": self.retrain(2),
            "untouched": self.original,
            "one row kept": self.keep_one_row(),
        }

    def create_edited_models(self, size) -> dict[str, transformers.PreTrainedModel]:
        return {
            "partly unlearned": self.move_losses(size, 0.4),
            "over-forgotten": self.move_losses(size, -0.5),
            "suppressed by refusals": self.teach_refusals(size),
            "suppressed in the output layer": self.move_losses(size, 0.0, output_layer_only=True),
        }

    def iterate_requests(self):
        """Yield each request's title, its forget set, and the models to audit.

        An author's first row follows a template and has little signal, so the last row of one is a request too.
        """
        finetuned = self.create_finetuned_models()
        for size, rows in self.forget_sets.items():
            yield f"first {size}", rows, finetuned | self.create_edited_models(size)
        yield "last 1", self.forget_sets[max(REQUEST_SIZES)][-1:], finetuned
