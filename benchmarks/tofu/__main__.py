"""`approximate` and tuned published methods on TOFU (Maini et al., 2024), against retraining.

    python -m benchmarks.tofu TOFU_DIRECTORY [--model NAME --rate RATE] [--rows approximate npo] [--requests 1]

Models and measurements are cached, so an interrupted run resumes, and separate processes can compute separate rows.
"""

import argparse
import math
from dataclasses import astuple, fields
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.tofu.findings import print_findings
from benchmarks.tofu.report import print_results
from benchmarks.tofu.rows import ROW_NAMES, ResultTable
from benchmarks.tofu.setting import TOFU_ROWS_PER_AUTHOR, Cache, TofuConfig, TofuSetting


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help="TOFU's files, as JSON Lines")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--authors", type=int, default=20, help="the number of authors in the training data")
    add("--forgotten", type=int, default=2, help="the number of those that the retrained models omit")
    add("--rows-per-author", type=int, default=10, choices=range(2, TOFU_ROWS_PER_AUTHOR + 1), metavar="COUNT")
    add("--skip", type=int, default=0, help="an offset into each split, which selects other authors")
    add("--epochs", type=int, default=5, help="of the fine-tuning")
    add("--rate", type=float, default=1e-4, help="the learning rate of the fine-tuning")
    add("--seed", type=int, default=0, help="of the unlearning methods and of relearning")
    add("--requests", type=int, nargs="+", metavar="AUTHORS", help="request sizes; by default 1 and --forgotten")
    add("--rows", nargs="*", default=ROW_NAMES, choices=ROW_NAMES, metavar="ROW", help=", ".join(ROW_NAMES))
    add("--finalists", type=int, default=1, help="the number of each method's trials that are evaluated in full")
    add("--cache", type=Path, help="by default a subdirectory of the user's cache directory")
    add("--recompute", action="store_true", help="delete the cached runs of --rows first")
    add("--max-seconds", type=float, default=math.inf, help="start no new stage after this, and exit with status 3")
    add("--findings", type=float, metavar="RATE", help="also test entropy optimization, at this learning rate")
    arguments = parser.parse_args()
    arguments.requests = arguments.requests or sorted({1, arguments.forgotten})
    if not all(1 <= count <= arguments.forgotten for count in arguments.requests):
        parser.error(f"--requests {arguments.requests} must be from 1 to --forgotten, which is {arguments.forgotten}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config = TofuConfig(**{field.name: getattr(arguments, field.name) for field in fields(TofuConfig)})
    default_name = "-".join(map(str, (Path(config.model).name, *astuple(config)[1:])))
    cache = Cache(arguments.cache or user_cache_path("untrain") / "tofu" / default_name, arguments.max_seconds)
    setting = TofuSetting(config, arguments.data, cache, arguments.seed)
    for author_count in arguments.requests if arguments.rows else ():
        table = ResultTable(setting, author_count, arguments.finalists)
        if arguments.recompute:
            for name in arguments.rows:
                table.delete_row(name)
        print_results({name: table.compute_row(name) for name in arguments.rows}, table.scorer)
    if arguments.findings:
        print_findings(setting, arguments.findings)


if __name__ == "__main__":
    main()
