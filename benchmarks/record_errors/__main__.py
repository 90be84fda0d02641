"""How often the audit of 1, 5 and 20 rows passes a language model that leaks, and accuses a retrained one.

    python -m benchmarks.record_errors TOFU_DIRECTORY [--seeds 1 2 3 4 5] [--cache DIRECTORY]

Each seed is one fine-tuning on other authors, and 28 audits with the default settings. The models are cached.
"""

import argparse
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from platformdirs import user_cache_path

import untrain
from benchmarks.record_errors.models import Corpus, Trial


def run_audits(trial: Trial):
    for title, forget_set, models in trial.iterate_requests():
        train = forget_set + trial.retain_set
        for name, model in models.items():
            with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, UNTRAIN_HOME=home):
                audit = untrain.audit(
                    model,
                    train,
                    range(len(forget_set)),
                    holdout=trial.holdout,
                    before=trial.original,
                    base=trial.corpus.base,
                    tokenizer=trial.corpus.tokenizer,
                    seed=trial.seed,
                )
            outcomes = dict(Counter(str(record.outcome) for record in audit.records))
            print(f"{trial.seed}, {title}, {name}: {audit.verdict} {outcomes} {audit.reason}", flush=True)
            yield {"model": name.rstrip(" 12"), "rows": title, "verdict": str(audit.verdict)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="TOFU's files, as JSON Lines")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6), help="seed 0 is for development")
    parser.add_argument("--cache", type=Path, default=user_cache_path("untrain") / "record-errors")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    corpus = Corpus(arguments.data, arguments.cache)
    runs = pd.DataFrame([run for seed in arguments.seeds for run in run_audits(Trial(corpus, seed))])
    print(pd.crosstab(runs.model, [runs.rows, runs.verdict]).to_string())
    is_clean = runs.model == "retrained"
    for title, is_counted in {
        "False passes": runs.verdict[~is_clean] == "no-leak-found",
        "False alarms": runs.verdict[is_clean] == "leaks",
        "Decisive": runs.verdict != "inconclusive",
    }.items():
        print(f"{title}: {is_counted.sum()} of {len(is_counted)}")


if __name__ == "__main__":
    main()
