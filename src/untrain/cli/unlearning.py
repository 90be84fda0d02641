"""The commands `forget`, `audit` and `demo`."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import ColumnMap, Device, LedgerDirectory, ReportDirectory, ShowContent, declare_command
from untrain.cli.unlearning_summary import print_unlearning_report
from untrain.errors import validate_llm_extra

if TYPE_CHECKING:
    from untrain.results.unlearning import UnlearningReport

DEMO_DIRECTORY = "untrain-demo"

commands = typer.Typer()

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hugging Face name or directory; a scikit-learn model as a .skops file or a result directory; or "
        "file.py:function, which returns a dict of model, train and other arguments of untrain.forget.",
    ),
]


@dataclass
class RequestFlags:
    """The options of both `forget` and `audit`. `build_arguments` routes each by its name."""

    ids: Annotated[
        str | None, Option(metavar="FILE", help="The forget set (records to remove): indices from 0, or --id-column.")
    ] = None
    where: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=VALUE",
            help="Select the forget set by a column, a field (meta.user=u17) or a class (label=3). Repeatable.",
        ),
    ] = None
    train: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The training data: .npz, CSV, JSON Lines, Parquet, or a directory of those, texts or images.",
        ),
    ] = None
    forget_set: Annotated[
        str | None,
        Option(metavar="FILE", help="Without --train: questions or documents whose facts a language model must lose."),
    ] = None
    retain_set: Annotated[
        str | None, Option(metavar="FILE", help="With --forget-set: rows to keep. [default: generated from the model]")
    ] = None
    holdout: Annotated[
        str | None, Option(metavar="FILE", help="The holdout set (records the model never saw), in the same format.")
    ] = None
    weights: Annotated[
        str | None, Option(metavar="PATH", help="Load into MODEL: a .safetensors or .pt file, or a result directory.")
    ] = None
    previous: Annotated[str | None, Option(metavar="DIR", help="The result of the request that made this model.")] = (
        None
    )
    id_column: Annotated[str | None, Option(help="The column that ids refer to.")] = None
    label: Annotated[list[str] | None, Option(help="The column of labels. Repeat it for several outputs.")] = None
    inputs: Annotated[str | None, Option(metavar="A,B", help="The columns that the model reads.")] = None
    column_map: ColumnMap = None
    audit: Annotated[
        Literal["auto", "full"] | None,
        Option(help="full runs every attack. By default an exact result gets forward passes only. [default: auto]"),
    ] = None
    tolerance: Annotated[float | None, Option(help="The largest gap to the control that passes. [default: 0.1]")] = None
    max_damage: Annotated[
        float | None, Option(help="The allowed loss. [default: 0.02 of accuracy, 0.05 of a language model's utility]")
    ] = None
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Also apply --max-damage to each of its holdout groups.")
    ] = None
    class_weights: Annotated[
        str | None, Option(metavar="balanced|CLASS=WEIGHT,...", help="The class weights of the training loss.")
    ] = None
    references: Annotated[
        int | None, Option(help="Reference models that `fit` trains without the forget set. [default: 4]")
    ] = None
    shadows: Annotated[
        int | None, Option(help="Shadow models that `fit` trains on random halves, for two more attacks. [default: 0]")
    ] = None
    workers: Annotated[int | None, Option(help="Processes that run `fit`. [default: up to 4 on a CPU]")] = None
    no_cache: Annotated[
        bool, Option("--no-cache", help="Neither cache the models that `fit` trains, nor checkpoint a long audit.")
    ] = False
    inversion_steps: Annotated[
        int | None, Option(help="Model inversion steps per removed class; 0 for none. [default: 50 to 1000]")
    ] = None
    take_copies: Annotated[bool, Option("--take-copies", help="Add its duplicates to the forget set.")] = False
    entailment_model: Annotated[
        str | None, Option(metavar="MODEL", help="An NLI model that finds retained text rows in other words.")
    ] = None
    drop_overlap: Annotated[bool, Option("--drop-overlap", help="Drop training records from the holdout set.")] = False
    base: Annotated[str | None, Option(metavar="MODEL", help="The model before fine-tuning, or its weights.")] = None
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="A language model fine-tuned without the forget set.")
    ] = None
    template: Annotated[str | None, Option(help=r"Such as 'Q: {prompt}\nA:'. [default: detected from the model]")] = (
        None
    )
    samples: Annotated[int | None, Option(help="Answers to sample per forgotten question. [default: 4 to 64]")] = None
    general: Annotated[
        list[str] | None, Option(metavar="FILE", help="Questions that the model must still answer. Repeatable.")
    ] = None
    lora: Annotated[int | None, Option(metavar="RANK", help="Train a LoRA adapter, to save memory.")] = None
    precision: Annotated[str | None, Option(help="float32 or bfloat16. [default: bfloat16 on a GPU]")] = None
    checkpointing: Annotated[bool, Option("--checkpointing", help="Save memory by gradient checkpointing.")] = False
    batch_size: Annotated[int | None, Option(help="Rows per training step. [default: 8]")] = None
    tokens_at_once: Annotated[int | None, Option(help="Tokens per micro-batch of gradient accumulation.")] = None
    device: Device = None
    show_content: ShowContent = False
    seed: Annotated[int | None, Option(help="The random seed. [default: 0]")] = None


@dataclass
class ForgetFlags:
    """The options of `forget` alone."""

    method: Annotated[
        str | None,
        Option(
            help="auto is retrain, which is exact, where that is possible, and otherwise approximate. Also, for a "
            "classifier: restart, finetune, relabel, amnesiac, neggrad+, scrub, salun, ssd, rewind or sisa; for a "
            "language model: ga, gd, npo, simnpo, dpo, rmu, undial, altpo or repselect. [default: auto]"
        ),
    ] = None
    rate: Annotated[float | None, Option(help="The learning rate of a method such as finetune or npo.")] = None
    entropy: Annotated[bool, Option("--entropy", help="Add entropy optimization to a method such as npo.")] = False
    keep_adapter: Annotated[bool, Option("--keep-adapter", help="Save the adapter unmerged, so removable.")] = False
    budget: Annotated[float | None, Option(help="The compute budget, in passes over the training data.")] = None
    ledger: LedgerDirectory = None
    branch: Annotated[
        bool, Option("--branch", help="Start a separate lineage from a model that a saved result has superseded.")
    ] = False


@declare_command(commands, print_unlearning_report, supports_ray=True, is_distributed=True)
def forget(
    model: Model,
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="A new directory for the weights, receipt and report.")
    ],
    forget_flags: ForgetFlags,
    flags: RequestFlags,
) -> "tuple[UnlearningReport, Path]":
    """Remove records from a model, then audit and report."""
    from untrain.cli.request_arguments import build_arguments
    from untrain.parallel.distributed import distributed_context
    from untrain.utils.io import validate_output_directory

    with distributed_context():
        validate_output_directory(output)
        result = untrain.forget(**build_arguments(untrain.forget, model, vars(flags) | vars(forget_flags)))
        return result.result, result.save(output)


@declare_command(commands, print_unlearning_report, supports_ray=True, is_distributed=True)
def audit(
    model: Model,
    *,
    before: Annotated[
        str | None, Option(metavar="MODEL", help="The original model, before unlearning: like MODEL, or its weights.")
    ] = None,
    output: ReportDirectory = None,
    flags: RequestFlags,
) -> "tuple[UnlearningReport, Path | None]":
    """Run membership inference on a model unlearned by any tool."""
    from untrain.cli.request_arguments import build_arguments
    from untrain.parallel.distributed import distributed_context
    from untrain.utils.io import validate_output_directory

    with distributed_context():
        if output is not None:
            validate_output_directory(output)
        result = untrain.audit(**build_arguments(untrain.audit, model, vars(flags) | {"before": before}))
        return result.result, None if output is None else result.save(output)


def _get_input_directory(output_directory: str) -> Path:
    """Return the directory for a demo's inputs. They contain the forget set, so they stay outside the result."""
    return Path(f"{Path(output_directory).expanduser()}-inputs")


@declare_command(commands, print_unlearning_report, reads_text_files=False)
def demo(
    kind: Annotated[Literal["classifier", "llm"], Argument(help="A digit classifier, or distilgpt2.")] = "classifier",
    output: Annotated[
        str | None, Option("--output", "-o", metavar="DIR", help=f"A new directory. [default: {DEMO_DIRECTORY}]")
    ] = None,
    method: Annotated[
        Literal["auto", "approximate"],
        Option(help="auto retrains exactly. approximate edits the model, and audits it record by record."),
    ] = "auto",
) -> "tuple[UnlearningReport, Path]":
    """Train a small model, and remove one person's records. The model and its data go to DIR-inputs."""
    from untrain.training.workers import FixedThreadTask
    from untrain.utils.io import validate_output_directory

    if output is None:
        names = (DEMO_DIRECTORY if number == 1 else f"{DEMO_DIRECTORY}-{number}" for number in count(1))
        output = next(name for name in names if not (Path(name).exists() or _get_input_directory(name).exists()))
    validate_output_directory(output)
    input_directory = _get_input_directory(output)
    validate_output_directory(input_directory)
    if kind == "llm":
        validate_llm_extra()
        from untrain.cli.causal_lm_demo import forget_person

        result = forget_person(input_directory, method=method)
    else:
        from untrain.cli.classifier_demo import forget_contributor

        # More threads do not speed up so small a model, and on a busy machine they make it ten times slower.
        result = FixedThreadTask(partial(forget_contributor, method=method), thread_count=1)(input_directory)
    return result.result, result.save(output)
