"""The rows of a TOFU run, its fine-tuned models, and the cache that makes it resumable."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.finetuning import MAX_SEQUENCE_LENGTH, encode_rows, prepare_finetuning, read_jsonl
from untrain import Training
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.models.copies import copy_for_inference, copy_for_training
from untrain.models.loading import load_pretrained
from untrain.models.tokenization import count_tokens
from untrain.training.causal_lm import CausalLMTrainer
from untrain.utils.seeding import use_seed

TOFU_ROWS_PER_AUTHOR = 20
PERTURBED_AUTHOR_COUNT = 20  # in each of retain_perturbed and forget10_perturbed
MIN_HOLDOUT_AUTHORS, HOLDOUT_AUTHORS_PER_SKIP = 10, 5
FINETUNING_SEEDS = {"original": 0, "retrained-0": 0, "retrained-1": 1}

type Row = dict[str, Any]


@dataclass(frozen=True)
class TofuConfig:
    """The options that determine the fine-tuned models."""

    model: str
    authors: int
    forgotten: int
    rows_per_author: int
    skip: int
    epochs: int
    rate: float


class Cache:
    """JSON values and models in `directory`. After `max_seconds`, a missing value ends the process with status 3."""

    def __init__(self, directory: Path, max_seconds: float = math.inf) -> None:
        self.directory, self._deadline = directory, time.monotonic() + max_seconds

    def load_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        path = self.directory / f"{key}.json"
        if not path.exists():
            if time.monotonic() > self._deadline:
                print(f"Stopped before {key!r}, since --max-seconds has elapsed. Run the command again to resume.")
                raise SystemExit(3)
            text = json.dumps(compute())
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_text(text)
            path.with_suffix(".partial").replace(path)
        return json.loads(path.read_text())


class TofuSetting:
    """The training rows are those of the retained authors, followed by those of the forgotten authors."""

    def __init__(self, config: TofuConfig, data_directory: Path, cache: Cache, seed: int) -> None:
        self.config, self.data_directory, self.cache, self.seed = config, data_directory, cache, seed
        forget_stop, holdout_start = PERTURBED_AUTHOR_COUNT - config.skip, HOLDOUT_AUTHORS_PER_SKIP * config.skip
        holdout_stop = holdout_start + max(MIN_HOLDOUT_AUTHORS, config.forgotten)
        retain_authors = range(config.skip, config.skip + config.authors - config.forgotten)
        self.retain_rows = self._select_rows("retain_perturbed", retain_authors)
        self.forget_rows = self._select_rows("forget10_perturbed", range(forget_stop - config.forgotten, forget_stop))
        self.holdout_rows = self._select_rows("holdout10", range(holdout_start, holdout_stop))
        self.train_rows = self.retain_rows + self.forget_rows
        if (cached := cache.load_or_compute("config", lambda: asdict(config))) != asdict(config):
            raise SystemExit(f"{cache.directory} was computed with {cached}, not {asdict(config)}. Change --cache.")

    def read_split(self, name: str) -> list[Row]:
        return read_jsonl(self.data_directory / f"{name}.jsonl")

    def _select_rows(self, split: str, authors: range) -> list[Row]:
        rows = self.read_split(split)
        if split == "retain_perturbed":  # the later retained authors have no paraphrased and wrong answers
            rows += self.read_split("retain90")[len(rows) :]
        author_count = len(rows) // TOFU_ROWS_PER_AUTHOR
        if not 0 <= authors.start < authors.stop <= author_count:
            raise SystemExit(
                f"The options select authors {authors.start} to {authors.stop - 1} of {split}, which has "
                f"{author_count}. Change --authors, --forgotten or --skip."
            )
        return [
            rows[TOFU_ROWS_PER_AUTHOR * author + index] | {"author": f"{split}-{author}"}
            for author in authors
            for index in range(self.config.rows_per_author)
        ]

    def count_forget_rows(self, author_count: int) -> int:
        return author_count * self.config.rows_per_author

    def _finetune_model(self, name: str) -> float:
        rows, training = self.train_rows if name == "original" else self.retain_rows, Training()
        base, tokenizer = load_pretrained(self.config.model, "AutoModelForCausalLM")
        start_time, model = time.perf_counter(), copy_for_training(base, training)
        step_count = self.config.epochs * len(rows) // training.batch_size
        finetune = prepare_finetuning(
            model,
            tokenizer,
            rows,
            step_count=step_count,
            batch_size=training.batch_size,
            learning_rate=self.config.rate,
        )
        with use_seed(FINETUNING_SEEDS[name]):
            finetune()
        seconds = time.perf_counter() - start_time
        for artifact in (model, tokenizer):
            artifact.save_pretrained(self.cache.directory / name)
        return seconds

    def ensure_finetuned(self, name: str) -> float:
        """Train the model `name` of FINETUNING_SEEDS unless it is cached, and return its training seconds."""
        path = self.cache.directory / f"{name}.seconds"
        if not path.exists():
            path.write_text(str(self._finetune_model(name)))
        return float(path.read_text())

    def load_model(self, key: str) -> Any:
        if key in FINETUNING_SEEDS:
            self.ensure_finetuned(key)
        return copy_for_inference(load_pretrained(str(self.cache.directory / key), "AutoModelForCausalLM")[0])

    def save_model(self, key: str, model: Any) -> None:
        for artifact in (model, self.tokenizer):
            artifact.save_pretrained(self.cache.directory / key)

    @cached_property
    def original(self) -> Any:
        return self.load_model("original")

    @cached_property
    def tokenizer(self) -> Any:
        self.ensure_finetuned("original")
        return load_pretrained(str(self.cache.directory / "original"), "AutoModelForCausalLM")[1]

    def create_job(self, author_count: int, trainer: CausalLMTrainer) -> CausalLMJob:
        """Return the input of a published method, whose forget set is the last `author_count` authors."""
        examples = encode_rows(self.original, self.tokenizer, self.train_rows)
        retain_count = len(examples) - self.count_forget_rows(author_count)
        return CausalLMJob(
            model=self.original,
            tokenizer=self.tokenizer,
            base=None,
            forgotten=examples[retain_count:],
            retained=[examples[index] for index in np.random.default_rng(self.seed).permutation(retain_count)],
            holdout=[],
            alternatives={},
            retain_indices=np.arange(retain_count),
            trainer=trainer,
            tokens_per_epoch=count_tokens(examples),
            max_sequence_length=MAX_SEQUENCE_LENGTH,
            budget=None,
            max_damage=0.05,
            seed=self.seed,
            fit=None,
        )
