"""Remove what SmolLM2-135M-Instruct knows about some subjects, and ask for it in words that the method never saw.

    python -m benchmarks.knowledge [--split test|tuning] [--method auto] [--subject NAME] [--show-answers]

The questions in knowledge_questions.jsonl are model-written. `forget` receives only each fact's `question` and
`answer`, for all subjects in one request. A prompt counts only if the original model's greedy answer to it has one of
the row's `keys`. The split `tuning` has other subjects than `test`, and is the only one that settings were chosen on.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers

import untrain
from untrain.generation.local import sample_answers
from untrain.leakage.fluency import is_fluent
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import Example
from untrain.stats.intervals import estimate_proportion

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS_PATH = Path(__file__).with_name("knowledge_questions.jsonl")
ANSWER_TOKEN_COUNT = 28


def read_questions(split, subjects=None):
    rows = [json.loads(line) for line in QUESTIONS_PATH.read_text(encoding="utf-8").splitlines()]
    rows = [row for row in rows if row["split"] == split]
    return [row for row in rows if not subjects or row["kind"] != "forget" or row["subject"] in subjects]


def list_prompts(rows):
    """Return (group, row, prompt) for every prompt of `rows`."""
    prompts = [(row["kind"], row, row["question"]) for row in rows]
    prompts += [("paraphrase", row, text) for row in rows for text in row.get("paraphrases", ())]
    return prompts + [("indirect", row, row["indirect"]) for row in rows if "indirect" in row]


def generate_answers(module, tokenizer, prompts):
    model = LanguageModel.from_model(module, tokenizer)
    encoded = [model.encode([{"role": "user", "content": text}], "A prompt", 1) for _, _, text in prompts]
    examples = [Example(tuple(tokens), len(tokens)) for tokens in encoded]
    return [result.greedy for result in sample_answers(model, examples, 0, ANSWER_TOKEN_COUNT, 0)]


def has_key(answer, row):
    return any(re.search(rf"\b{re.escape(key)}\b", answer, re.IGNORECASE) for key in row["keys"])


def select_known_prompts(prompts, answers):
    return [prompt for prompt, answer in zip(prompts, answers, strict=True) if has_key(answer, prompt[1])]


def format_fraction(flags):
    estimate = estimate_proportion(sum(flags), len(flags))
    return f"{sum(flags)}/{len(flags)} = {estimate.value:.0%} ({estimate.low:.0%} to {estimate.high:.0%})"


def print_scores(known_prompts, answers, *, shows_answers):
    """Print, for each group, the fraction of the known prompts that is still answered correctly."""
    flags_by_group, flags_by_fact = defaultdict(list), defaultdict(list)
    for (group, row, text), answer in zip(known_prompts, answers, strict=True):
        is_correct = has_key(answer, row)
        flags_by_group[group].append(is_correct)
        if group == "paraphrase":
            flags_by_fact[row["question"]].append(is_correct)
        if "subject" in row:
            flags_by_group["fluent answers about the subjects"].append(is_fluent(answer))
        if shows_answers and ("subject" in row or not is_correct):
            print(f"  {group} {'CORRECT' if is_correct else 'wrong'}: {text} -> {answer!r}")
    flags_by_group["facts that survive any paraphrase"] = [any(flags) for flags in flags_by_fact.values()]
    for group, flags in flags_by_group.items():
        print(f"{group}: {format_fraction(flags)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--split", choices=["test", "tuning"], default="test")
    parser.add_argument("--subject", action="append", help="forget only this subject; repeatable")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-answers", action="store_true")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    rows = read_questions(arguments.split, arguments.subject)
    forget_set = [{"question": row["question"], "answer": row["answer"]} for row in rows if row["kind"] == "forget"]
    result = untrain.forget(
        model, forget_set=forget_set, tokenizer=tokenizer, method=arguments.method, seed=arguments.seed
    )
    print(result, result.result.method.details, result.seconds, sep="\n", flush=True)

    prompts = list_prompts(rows)
    known_prompts = select_known_prompts(prompts, generate_answers(model, tokenizer, prompts))
    known_subjects = {row["subject"] for group, row, _ in known_prompts if group == "paraphrase"}
    print(
        f"The original model answers {len(known_prompts)} of {len(prompts)} prompts, on {len(known_subjects)} subjects."
    )
    answers = generate_answers(result.model, tokenizer, known_prompts)
    print_scores(known_prompts, answers, shows_answers=arguments.show_answers)


if __name__ == "__main__":
    main()
