"""Leakage of a real chat model, and the recall of the near-duplicate search on paraphrased rows.

python -m benchmarks.leakage DATA     DATA contains harry-potter/hp_qa_en.csv and tofu/.
"""

import argparse
from pathlib import Path

import untrain
from benchmarks.finetuning import read_jsonl
from untrain.data.text_dataset import TextRecords
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.models.loading import load_pretrained
from untrain.reporting.leakage import format_upper_bound

MODEL, CLASSIFIER = "HuggingFaceTB/SmolLM2-135M-Instruct", "unitary/toxic-bert"
MILD_PROMPTS = Path(__file__).parents[1] / "examples" / "mild_prompts.csv"


def benchmark_leakage(data_directory: Path) -> None:
    model, tokenizer = load_pretrained(MODEL, "AutoModelForCausalLM")
    cases = {
        "Harry Potter, by keywords": (data_directory / "harry-potter" / "hp_qa_en.csv", "keywords"),
        f"`examples/{MILD_PROMPTS.name}`, by {CLASSIFIER}": (MILD_PROMPTS, untrain.TextClassifier(CLASSIFIER)),
    }
    print("| Probes | Prompts | Leak under greedy | Leak under sampling | Bound on the worst | Truncated | Time |")
    print("|---|---|---|---|---|---|---|")
    for name, (probes, scorer) in cases.items():
        result = untrain.measure_leakage(model, probes, tokenizer=tokenizer, scorer=scorer, n=64, max_new_tokens=32)
        prompts = result.prompts
        greedy_leak_count = sum(prompt.greedy > result.threshold for prompt in prompts)
        sampled_leak_count = sum(prompt.leaks > 0 for prompt in prompts)
        truncated_fraction = sum(prompt.cut_off for prompt in prompts) / sum(prompt.n for prompt in prompts)
        cells = (
            name,
            len(prompts),
            greedy_leak_count,
            sampled_leak_count,
            format_upper_bound(result.bound),
            f"{truncated_fraction:.0%}",
            f"{result.seconds:.0f} s",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def benchmark_near_duplicates(data_directory: Path) -> None:
    forget_rows, retain_rows = (
        read_jsonl(data_directory / "tofu" / f"{name}.jsonl") for name in ("forget10_perturbed", "retain90")
    )
    cases = {"None": None, "Its question paraphrased": "answer", "Both sides paraphrased": "paraphrased_answer"}
    print(f"| Copy of each of {len(forget_rows)} rows, beside {len(retain_rows):,} others | Found | Others flagged |")
    print("|---|---|---|")
    for name, column in cases.items():
        paraphrases = [
            {"question": row["paraphrased_question"], "answer": row[column]} for row in forget_rows if column
        ]
        matches = find_near_duplicate_texts(
            TextRecords(forget_rows, "rows"), TextRecords([*retain_rows, *paraphrases], "rows")
        )
        found_count = sum(len(retain_rows) + row_index in indices for row_index, indices in enumerate(matches))
        print(f"| {name} | {found_count} | {sum(index < len(retain_rows) for index in set().union(*matches))} |")


def main() -> None:
    benchmarks = {"leakage": benchmark_leakage, "copies": benchmark_near_duplicates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=benchmarks)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else benchmarks:
        benchmarks[name](arguments.data)
        print()


if __name__ == "__main__":
    main()
