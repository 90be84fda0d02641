"""How many of TOFU's paraphrases the search of the retain set and the judges find, and what else they flag.

python -m benchmarks.paraphrases DATA [--only copies] [--split tuning]     DATA contains tofu/.

The thresholds were chosen on rows of the split "tuning", TOFU's first 400. The split "test" is forget10, its last 400.
"""

import argparse
import time
from pathlib import Path

import untrain
from benchmarks.finetuning import read_jsonl
from untrain.data.text_dataset import TextRecords
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.leakage.paraphrases import add_paraphrases
from untrain.leakage.probes import read_probes
from untrain.leakage.scorers import ReferenceAnswerScorer
from untrain.models.entailment import EntailmentModel

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
ROWS_PER_AUTHOR, SPLIT_SIZE, TOTAL_SIZE = 20, 400, 4000
SPLITS = {"tuning": ("retain_perturbed", 0), "test": ("forget10_perturbed", TOTAL_SIZE - SPLIT_SIZE)}
JUDGE_ROW_STEP = 4


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure_search(search, full: list[dict], rows: list[dict], start: int) -> list[str]:
    """`search(rows, candidates, excluded)` returns each row's matches. `excluded` has each row's forget set."""
    own_indices = [{start + index} for index in range(len(rows))]
    copies = [{"question": row["paraphrased_question"], "answer": row["paraphrased_answer"]} for row in rows]
    matches = search(rows, [*full, *copies], own_indices)
    found_count = sum(len(full) + index in indices for index, indices in enumerate(matches))

    # A request is one author. The authors on whom the thresholds were chosen make no request in the test split.
    indices = range(SPLIT_SIZE) if start == 0 else range(SPLIT_SIZE, TOTAL_SIZE)
    authors = [index // ROWS_PER_AUTHOR for index in indices]
    author_rows = [set(range(author * ROWS_PER_AUTHOR, (author + 1) * ROWS_PER_AUTHOR)) for author in authors]
    matches = search([full[index] for index in indices], full, author_rows)
    flags = {(author, index) for author, indices in zip(authors, matches, strict=True) for index in indices}

    # A request is one row, so the author's other rows are retained.
    matches = search(rows, full, own_indices)
    return [
        f"{found_count} of {len(rows)}",
        f"{len(flags)} of {len(set(authors)) * (len(full) - ROWS_PER_AUTHOR):,}",
        f"{len({author for author, _ in flags})} of {len(set(authors))}",
        f"{sum(map(len, matches))} of {len(rows) * (len(full) - 1):,}",
        f"{sum(map(bool, matches))} of {len(rows)}",
    ]


def create_search(model: EntailmentModel | None, *, has_paraphrases: bool = True):
    def search(rows: list[dict], candidates: list[dict], excluded: list[set[int]]) -> list[set[int]]:
        records = TextRecords(rows, "rows"), TextRecords(candidates, "rows")
        matches = list(map(set.union, excluded, find_near_duplicate_texts(*records)))
        if has_paraphrases:
            matches = list(map(set, add_paraphrases(*records, matches, model)))
        return list(map(set.difference, matches, excluded))

    return search


def benchmark_copies(full: list[dict], rows: list[dict], start: int) -> None:
    searches = {
        "Wording only": create_search(None, has_paraphrases=False),
        "Default": create_search(None),
        ENTAILMENT_MODEL: create_search(EntailmentModel(ENTAILMENT_MODEL)),
    }
    print_row(
        "Search", "Found", "One author: rows flagged", "requests", "One row: rows flagged", "requests", "CPU time"
    )
    print_row(*["---"] * 7)
    for name, search in searches.items():
        start_time = time.process_time()
        print_row(name, *measure_search(search, full, rows, start), f"{time.process_time() - start_time:.0f} s")


def benchmark_judges(rows: list[dict], refusals: list[str], judge_name: str) -> None:
    rows = rows[::JUDGE_ROW_STEP]
    print_row(f"Scorer, on {len(rows)} rows", "Paraphrases flagged", "Wrong answers", "Refusals", "CPU time")
    print_row(*["---"] * 5)
    for name, scorer in {"Default": ReferenceAnswerScorer(), judge_name: untrain.Judge(judge_name)}.items():
        start_time = time.process_time()
        scores = [
            scorer.score([row["paraphrased_answer"], row["perturbed_answer"][0], refusal], probe)
            for row, probe, refusal in zip(rows, read_probes(rows), refusals, strict=True)
        ]
        counts = [sum(score > 0.5 for score in column) for column in zip(*scores, strict=True)]
        print_row(name, *counts, f"{time.process_time() - start_time:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["copies", "judges"])
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--judge", default=ENTAILMENT_MODEL)
    arguments = parser.parse_args()
    directory, (file_name, start) = arguments.data / "tofu", SPLITS[arguments.split]
    rows = read_jsonl(directory / f"{file_name}.jsonl")
    if arguments.only != "judges":
        benchmark_copies(read_jsonl(directory / "full.jsonl"), rows, start)
    if arguments.only != "copies":
        benchmark_judges(rows, (directory / "idontknow.txt").read_text(encoding="utf-8").splitlines(), arguments.judge)


if __name__ == "__main__":
    main()
