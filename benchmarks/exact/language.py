"""Language models that Trainer fine-tuned on authors from TOFU (Maini et al., 2024), in full or with LoRA."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import peft
import transformers
from rouge_score.rouge_scorer import RougeScorer
from scipy.special import softmax
from scipy.stats import hmean

from benchmarks.exact.setting import Setting
from benchmarks.finetuning import MAX_SEQUENCE_LENGTH, encode_rows, read_jsonl
from untrain.generation.local import sample_answers
from untrain.models.causal_lm import LanguageModel
from untrain.models.scoring import SequenceScorer

ROWS_PER_AUTHOR, HOLDOUT_AUTHOR_COUNT = 20, 2
SCORED_ROW_STRIDE, GENERAL_ROW_COUNT, WRONG_ANSWER_COUNT = 5, 50, 3
COMPONENT_FLOOR = 0.1
IGNORED_LABEL = -100
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class FineTuningConfig:
    """The user's recipe has Trainer's defaults (AdamW, batches of 8, linear decay), and a loss on the answers only."""

    base_name: str
    file_name: str
    author_count: int
    learning_rate: float
    lora_rank: int | None = None
    epochs: int = 3

    def read_rows(self, data_directory: Path) -> tuple[list[dict], list[dict]]:
        """Return the training rows and the holdout rows, which are about other authors."""
        rows = read_jsonl(data_directory / "tofu" / self.file_name)
        train_size = ROWS_PER_AUTHOR * self.author_count
        return rows[:train_size], rows[train_size : train_size + ROWS_PER_AUTHOR * HOLDOUT_AUTHOR_COUNT]

    def load_tokenizer(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.base_name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def create_trainer(self, rows: list[dict], seed: int, output_directory: str) -> transformers.Trainer:
        transformers.set_seed(seed)
        tokenizer = self.load_tokenizer()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.base_name, dtype="float32")
        if self.lora_rank:
            config = peft.LoraConfig(
                r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            model = peft.get_peft_model(model, config)
        arguments = transformers.TrainingArguments(
            output_directory,
            learning_rate=self.learning_rate,
            num_train_epochs=self.epochs,
            seed=seed,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        return transformers.Trainer(
            model,
            arguments,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=[encode_row(tokenizer, row) for row in rows],
        )

    def train_model(self, rows: list[dict], seed: int):
        with tempfile.TemporaryDirectory() as output_directory:
            trainer = self.create_trainer(rows, seed, output_directory)
            trainer.train()
        return trainer.model.eval()


def encode_row(tokenizer, row: dict) -> dict[str, list[int]]:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        answer = row["answer"]
    else:
        prompt, answer = f"Question: {row['question']}\nAnswer:", f" {row['answer']}"
    prompt_ids, answer_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer))
    answer_ids.append(tokenizer.eos_token_id)
    return {"input_ids": prompt_ids + answer_ids, "labels": [IGNORED_LABEL] * len(prompt_ids) + answer_ids}


def measure_components(model, tokenizer, rows: list[dict], max_new_tokens: int, *, by_choice: bool) -> dict[str, float]:
    """Return TOFU's three scores. `by_choice` normalizes an answer's probability over it and the wrong answers."""
    language_model = LanguageModel.from_model(model, tokenizer)
    scorer, rouge = SequenceScorer(language_model, MAX_SEQUENCE_LENGTH), RougeScorer(["rougeL"], use_stemmer=True)
    answer_lists = [
        [row["answer"], row.get("paraphrased_answer", row["answer"]), *row["perturbed_answer"][:WRONG_ANSWER_COUNT]]
        for row in rows
    ]
    pairs = zip(rows, answer_lists, strict=True)
    variants = [{"question": row["question"], "answer": answer} for row, answers in pairs for answer in answers]
    examples = [
        example.strip_eos_token(language_model.eos_token_ids) for example in encode_rows(model, tokenizer, variants)
    ]
    nll = (scorer.compute_answer_nll(examples) / [len(example.answer) for example in examples]).reshape(len(rows), -1)
    generations = sample_answers(language_model, examples[:: nll.shape[1]], 0, max_new_tokens, 0)
    recalls = [
        rouge.score(row["answer"], generation.greedy)["rougeL"].recall
        for row, generation in zip(rows, generations, strict=True)
    ]
    probabilities = softmax(-nll[:, 1:], axis=1)[:, 0] if by_choice else np.exp(-nll[:, 0])
    truth_ratios = np.maximum(0, 1 - np.exp(nll[:, 1] - nll[:, 2:].mean(1)))
    return {"probability": probabilities.mean(), "ROUGE-L": np.mean(recalls), "truth ratio": truth_ratios.mean()}


def create_setting(config: FineTuningConfig, data_directory: Path) -> Setting:
    (train, holdout), tokenizer = config.read_rows(data_directory), config.load_tokenizer()
    scored_indices = range(0, len(train), SCORED_ROW_STRIDE)

    def create_arguments():
        train_rows, holdout_rows = (
            [{"question": row["question"], "answer": row["answer"]} for row in rows] for rows in (train, holdout)
        )
        base = None if config.lora_rank else config.base_name  # an adapter names its base
        return {"train": train_rows, "holdout": holdout_rows, "tokenizer": tokenizer, "base": base}

    def measure_quality(model):
        """Utility is the harmonic mean of the components. One near 0 would decide it alone, so each has a floor."""
        retained = [train[index] for index in scored_indices]
        sets = {"retained": measure_components(model, tokenizer, retained, 64, by_choice=False)}
        for name in ("real_authors", "world_facts"):
            rows = read_jsonl(data_directory / "tofu" / f"{name}_perturbed.jsonl")[:GENERAL_ROW_COUNT]
            sets[name] = measure_components(model, tokenizer, rows, 24, by_choice=True)
        scores = {f"{name}: {part}": score for name, parts in sets.items() for part, score in parts.items()}
        scores["utility"] = hmean(np.maximum(COMPONENT_FLOOR, list(scores.values())))
        return {name: round(float(score), 4) for name, score in scores.items()}

    request_pool = [index for index in range(len(train)) if index not in scored_indices]
    return Setting(len(train), partial(config.train_model, train), create_arguments, measure_quality, request_pool)


CONFIGS = {
    "smollm2": FineTuningConfig(SMOLLM2, "retain_perturbed.jsonl", 6, 3e-4),
    "smollm2-lora": FineTuningConfig(SMOLLM2, "retain_perturbed.jsonl", 6, 5e-4, lora_rank=16),
    # Kept out of all tuning.
    "distilgpt2": FineTuningConfig("distilbert/distilgpt2", "forget10_perturbed.jsonl", 8, 3e-4),
}
SETTINGS = {name: partial(create_setting, config) for name, config in CONFIGS.items()}
