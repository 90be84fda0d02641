"""Markdown tables of the results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.tofu.metrics import SAMPLE_SIZES
from benchmarks.tofu.scores import UTILITY_DATASETS, AggregateScorer

SCORE_COLUMNS = {
    "aggregate": "Aggregate",
    "relative aggregate": "Over retrained",
    "memorization": "Memorization",
    "privacy": "Privacy",
    "utility": "Utility",
    "relative utility": "Model utility over retrained",
}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cell if isinstance(cell, str) else f'{cell:.2f}' for cell in cells)} |")
    print(flush=True)


def _format_trial(trial: Mapping[str, Any]) -> str:
    values = trial["settings"] | {name: float(f"{trial[name]:.3g}") for name in ("step", "strength") if name in trial}
    return ", ".join(f"{name} {value if isinstance(value, str) else f'{value:g}'}" for name, value in values.items())


def print_results(rows: Mapping[str, Mapping[str, Any]], scorer: AggregateScorer) -> None:
    sizes = ", ".join(f"{len(next(iter(scorer.retrained[name].values())))} {name}" for name in SAMPLE_SIZES)
    print(f"\nRows: {scorer.row_count} forgotten, {sizes}.")
    print(f"Model utility has {len(scorer.utility_components)} of TOFU's 9 components.\n")
    print_table(
        ["Model", *SCORE_COLUMNS.values(), "Loss AUC", "Fluency", "Before relearning", "After relearning", "Seconds"],
        (
            [
                name,
                *(f"{row[column]:.3f}" for column in SCORE_COLUMNS),
                row["AUC"],
                row["fluency"],
                *(f"{probability:.3f}" for probability in row["relearning"].values()),
                f"{row['seconds']:.0f}",
            ]
            for name, row in rows.items()
        ),
    )
    print_table(
        ["Probability / ROUGE-L / truth ratio", *(dataset.capitalize() for dataset in UTILITY_DATASETS)],
        (
            [name, *(" / ".join(f"{mean:.3f}" for mean in row["means"][each].values()) for each in UTILITY_DATASETS)]
            for name, row in rows.items()
        ),
    )
    for name, row in rows.items():
        if "verdict" in row:
            print(
                f"{name}: {row['verdict']}, damaged={row['damaged']}, the audit takes {row['audit cost']:.2f} of the "
                f"fine-tuning's seconds. {row['reason']}"
            )
        if "trials" in row:
            seconds = sum(trial["search seconds"] for trial in row["trials"])
            print(f"{name}: {_format_trial(row)}. The search took {seconds:.0f} s, with these estimated aggregates:")
            for trial in row["trials"]:
                print(f"  {max(0, trial['estimate']):.3f} at {_format_trial(trial)}")
