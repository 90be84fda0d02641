"""The command `leakage`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import ColumnMap, Device, Seed, ShowContent, declare_command, unescape_newlines
from untrain.cli.judge_flags import JudgeFlags
from untrain.cli.terminal import EXIT_CODE_STYLES, print_fields, print_table
from untrain.errors import InputError, validate_llm_extra

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.leakage.judging.scorer import Judge
    from untrain.results.leakage import LeakageReport

MAX_PRINTED_PROMPTS = 10

commands = typer.Typer()


@dataclass
class MeasurementFlags:
    """The options that are passed to `measure_leakage` unchanged."""

    n: Annotated[int | None, Option("-n", help="Samples per prompt; with --max-leak, the maximum. [default: 1024]")] = (
        None
    )
    max_leak: Annotated[float | None, Option(help="Pass only if no prompt has a higher leak rate than this.")] = None
    variants: Annotated[
        str,
        Option(
            metavar="KINDS",
            help="Also ask in variants: all, or some of rewording,prefill,role-play,multi-turn,language.",
            show_default=False,
        ),
    ] = ""
    threshold: Annotated[float, Option(help="An answer that scores above this is a leak.")] = 0.5
    alpha: Annotated[float, Option(help="The significance level: bounds hold with confidence 1 - alpha.")] = 0.01
    max_new_tokens: Annotated[
        int | None, Option(help="A hard limit on an answer's length. [default: to its end, up to 2048]")
    ] = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    adaptive: Annotated[
        float | None, Option(help="Decode greedily above this confidence, such as 0.9. It only hides leaks.")
    ] = None
    beams: Annotated[int, Option(help="The beam width of an additional beam search; 0 for none.")] = 4
    search_width: Annotated[
        int | None, Option(help="The width of the search for rare keyword leaks; 0 for none. [default: n / 64]")
    ] = None
    show_content: ShowContent = False
    seed: Seed = 0


def _create_scorer(
    scorer: str | None, regex: str | None, classifier: str | None, label: str | None, judge: "Judge | None"
) -> Any:
    from untrain.cli.user_code import load_function
    from untrain.leakage.scorers import PatternScorer

    if sum(option is not None for option in (scorer, regex, classifier, judge)) > 1:
        raise InputError("An answer gets one score. Give only one of --scorer, --regex, --classifier and --judge.")
    if label is not None and classifier is None:
        raise InputError("--classifier-label would be ignored without --classifier. Give the classifier too.")
    if judge is not None:
        return judge
    if classifier is not None:
        return untrain.TextClassifier(classifier, label)
    if regex is not None:
        return PatternScorer(regex)
    return load_function(scorer) if scorer and ".py:" in scorer else scorer


def _parse_temperatures(sweep: str | None) -> list[float]:
    try:
        return [float(value) for value in sweep.split(",")] if sweep else []
    except ValueError as error:
        raise InputError(f"--sweep {sweep!r} is not a list of temperatures. Write it as 0.5,1,1.5.") from error


def _get_audit_notes(directory: Path) -> list[str]:
    """Return a note if the model in `directory` failed its audit, so that a passed gate does not hide that."""
    from untrain.provenance.receipts import RECEIPT_FILE, read_receipt

    receipt = read_receipt(directory / RECEIPT_FILE) if (directory / RECEIPT_FILE).exists() else None
    if receipt is None or not (receipt.verdict is untrain.Verdict.LEAKS or receipt.damaged):
        return []
    outcome = f"`{receipt.verdict}`" + (", and marked it as damaged" if receipt.damaged else "")
    return [f"The audit in the model's directory ended in {outcome}. A bound on its answers does not overrule that."]


def print_leakage(console: "Console", result: "LeakageReport", directory: Path | None) -> None:
    from untrain.reporting import leakage as formatting
    from untrain.reporting.base import format_number

    prefix, style = (f"{result.gate}: ", EXIT_CODE_STYLES[result.exit_code]) if result.gate else ("", "bold")
    console.print(f"{prefix}{formatting.format_headline(result)}.", style=style)
    console.print(formatting.summarize_leakage(result))
    print_table(console, formatting.KIND_HEADINGS, formatting.format_kind_rows(result))
    rows = (
        (
            f"{prompt.number}{formatting.describe_kind(prompt)} {prompt.gate or ''}",
            format_number(prompt.greedy),
            format_number(prompt.mean.value),
            f"{prompt.leaks:,} of {prompt.n:,}",
            formatting.format_upper_bound(prompt.leak_bound),
            f"{prompt.cut_off:,}",
            formatting.format_verbatim_probability(prompt),
        )
        for prompt in formatting.sort_prompts_by_leakage(result.prompts)
    )
    headings = ("Probe", "Greedy", "Mean", "Leaks", "Bound", "Truncated", "Verbatim")
    print_table(console, headings, rows, MAX_PRINTED_PROMPTS)
    lines = [
        *(("Not run", text) for text in formatting.describe_skipped_variants(result)),
        ("Prompts", f"Formatted with {result.prompting}."),
        ("Leak", f"A score above {result.threshold:g} by {result.scorer}."),
        *(("Sweep", formatting.describe_sweep_point(point)) for point in result.sweep),
        ("Time", f"{result.seconds:.1f} s, by {result.path}"),
    ]
    print_fields(console, lines, result.notes, directory)


@declare_command(commands, print_leakage, supports_ray=True)
def leakage(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face name or directory; with --server, the served name.")
    ],
    probes: Annotated[
        str, Argument(metavar="PROBES", help="CSV, JSON Lines or Parquet: questions, with answers or keywords.")
    ],
    *,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="DIR", help="A new directory. An interrupted run resumes.")
    ] = None,
    flags: MeasurementFlags,
    stop: Annotated[list[str] | None, Option(help=r"A stop sequence; \n is a line break. Repeatable.")] = None,
    template: Annotated[str | None, Option(help=r"Such as 'Q: {prompt}\nA:', instead of the chat template.")] = None,
    scorer: Annotated[str | None, Option(help="keywords, answer, rouge-l, rouge-l-f, or file.py:function.")] = None,
    regex: Annotated[str | None, Option(help="Score by this regular expression.")] = None,
    classifier: Annotated[str | None, Option(help="Score by this Hugging Face text classifier.")] = None,
    classifier_label: Annotated[str | None, Option(help="The classifier's label that means a leak.")] = None,
    judge_flags: JudgeFlags,
    sweep: Annotated[str | None, Option(metavar="0.5,1,1.5", help="Also measure at these temperatures.")] = None,
    column_map: ColumnMap = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    keywords_column: str | None = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="An OpenAI-compatible server. Its key is UNTRAIN_API_KEY.")
    ] = None,
    concurrency: Annotated[int, Option(help="Concurrent requests to the server.")] = 8,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="[default: float32 on a CPU, else as saved]")] = None,
    memory: Annotated[float | None, Option(metavar="GIB", help="Memory for sampling, excluding the weights.")] = None,
) -> "tuple[LeakageReport, Path | None]":
    """Bound how often a language model's sampled answers leak."""
    from untrain.data.column_mapping import parse_mapping_options
    from untrain.leakage.probes import read_probes
    from untrain.leakage.scorers import resolve_scorer
    from untrain.leakage.sequential import compute_sample_sizes
    from untrain.leakage.variants import parse_variants
    from untrain.utils.io import validate_output_directory

    directory = None if output is None else validate_output_directory(output)
    # Validate the probes, scorer and sample sizes first, since a model can take minutes to load.
    columns = {"prompt": prompt_column, "answer": answer_column, "keywords": keywords_column}
    options = [*(column_map or ()), *(f"{role}={name}" for role, name in columns.items() if name)]
    rows = read_probes(probes, parse_mapping_options(options))
    judge = judge_flags.create_judge(concurrency)
    resolved_scorer = resolve_scorer(_create_scorer(scorer, regex, classifier, classifier_label, judge), rows)
    temperatures = _parse_temperatures(sweep)
    parse_variants(flags.variants)
    compute_sample_sizes(flags.n, flags.max_leak, flags.alpha, len(rows), flags.max_new_tokens)
    notes = [] if server else _get_audit_notes(Path(model))
    if server is None:
        validate_llm_extra()
        from untrain.models.loading import load_pretrained

        target, tokenizer = load_pretrained(model, "AutoModelForCausalLM", dtype, device)
    elif (device, dtype, memory) != (None, None, None):
        raise InputError("--device, --dtype and --memory are for a local model. Set them on the server instead.")
    else:
        target, tokenizer = untrain.Server(server, model, concurrency=concurrency), None
    result = untrain.measure_leakage(
        target,
        rows,
        tokenizer=tokenizer,
        scorer=resolved_scorer,
        stop=[unescape_newlines(text) for text in stop or ()],
        template=template and unescape_newlines(template),
        sweep=temperatures,
        memory=None if memory is None else int(memory * 2**30),
        resume=directory and directory.with_name(f".{directory.name}.resume"),
        **vars(flags),
    )
    result.result.notes[:0] = notes
    return result.result, None if output is None else result.save(output)
