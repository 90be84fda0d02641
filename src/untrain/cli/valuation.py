"""The commands `data diagnose`, `data value`, `data influence` and `data improve`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import LedgerDirectory, ReportDirectory, Seed, declare_command, split_names
from untrain.cli.evaluation import Classes, Columns, Label, load_embeddings, read_file
from untrain.cli.terminal import print_fields, print_table
from untrain.cli.user_code import call_function, call_model_function
from untrain.errors import InputError, format_values

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.diagnostics.api import Diagnosis
    from untrain.evaluation.inputs import PredictionTable
    from untrain.results.valuation import GroupValue, ImprovementResult, RowValue
    from untrain.valuation.result import Values

MAX_PRINTED_ROWS = 10
NPZ_SUFFIXES = {"train": "_train", "validation": "_val(id|idation)?", "test": "_test"}

commands = typer.Typer()

File = Annotated[str, Argument(metavar="FILE", help="The training data: a table, or an .npz with x and y.")]
Embeddings = Annotated[str | None, Option(metavar="FILE", help="An .npy file of row vectors, instead of the columns.")]
ValidationEmbeddings = Annotated[str | None, Option(metavar="FILE", help="Like --embeddings, for --validation.")]
Estimator = Annotated[
    str | None, Option(help="logistic, mlp, boosting or forest; or file.py:function, which returns an estimator.")
]
Workers = Annotated[int | None, Option(help="Worker processes. [default: all cores, for a long job]")]
Top = Annotated[int | None, Option(help="List this many of the worst rows in ids.csv. [default: the suspect ones]")]


@dataclass
class TableFlags:
    """The options that say how to read a dataset."""

    label: Label = None
    inputs: Annotated[
        str | None, Option(metavar="A,B", help="The columns of features. [default: all but ids and dates]")
    ] = None
    columns: Columns = None

    def read_dataset(self, file: str | None, role: str, embeddings: str | None = None) -> Any:
        """Return the features and labels of `file`, or None without one. `role` selects the arrays of an .npz."""
        from untrain.data.arrays import read_arrays

        if file is None:
            return None
        if Path(file).suffix.lower() == ".npz":
            arrays, label, names = read_arrays(
                Path(file), self.label, self.inputs and [self.inputs], NPZ_SUFFIXES[role]
            )
            return arrays[names[0]], arrays[label]
        table = read_file(file, self.columns, self.label)
        return untrain.Features(table, self.inputs, load_embeddings(embeddings)), self.label


@dataclass
class SamplingFlags:
    """The options that are fields of `untrain.Sampling`."""

    precision: Annotated[
        float | None, Option(help="Stop when standard errors are this fraction of a value. [default: 0.3]")
    ] = None
    seconds: Annotated[float | None, Option(help="Stop sampling after this many seconds.")] = None
    draws: Annotated[int | None, Option(help="Take exactly this many samples.")] = None
    checkpoint: Annotated[str | None, Option(metavar="FILE", help="A file that lets an interrupted run resume.")] = None
    workers: Workers = None


def _validate_output(output: str | None) -> None:
    from untrain.utils.io import validate_output_directory

    if output:
        validate_output_directory(output)


def _resolve_estimator(estimator: str | None) -> Any:
    return call_function(estimator) if estimator and ".py:" in estimator else estimator


def _get_id_columns(table: "PredictionTable") -> dict[str, Any]:
    """Return the columns that identify each row, as in the report."""
    from untrain.evaluation.api import build_position_column

    return {"Row" if table.source_path else "Position, from 0": table.metadata.index, **build_position_column(table)}


def print_diagnosis(console: "Console", result: "Diagnosis", directory: Path | None) -> None:
    from untrain.reporting import valuation as formatting

    console.print(f"{formatting.summarize_issues(result)}.", style="bold")
    issues = formatting.list_issues(result)
    print_fields(console, [(title, f"{text} {formatting.ISSUE_RECOMMENDATIONS[title]}") for title, text in issues])
    id_columns, rows = _get_id_columns(result.data.to_prediction_table()), []
    for error in result.suspects[:MAX_PRINTED_ROWS]:
        ids = (str(column[error.position]) for column in id_columns.values())
        rows.append((f"{error.label} → {error.suggestion}", *ids, f"{error.chance:.0%}"))
    print_table(console, ("Label → suggestion", *id_columns, "P(label error)"), rows)
    reason_counts = formatting.count_error_reasons(result)
    reasons = ((formatting.REASON_LABELS[reason], f"{count:,}") for reason, count in reason_counts)
    print_table(console, (f"Why {result.explained} rows are misclassified", "Rows"), reasons)
    print_fields(console, [], result.notes, directory)


@declare_command(commands, print_diagnosis)
def diagnose(
    file: File,
    table_flags: TableFlags,
    output: ReportDirectory = None,
    probabilities: Annotated[str | None, Option(metavar="'p_*'", help="Columns of out-of-fold probabilities.")] = None,
    classes: Classes = None,
    validation: Annotated[str | None, Option(metavar="FILE", help="A validation set, to explain its errors.")] = None,
    prediction: Annotated[str | None, Option(help="The column of your model's predictions for those rows.")] = None,
    embeddings: Embeddings = None,
    validation_embeddings: ValidationEmbeddings = None,
    seed: Seed = 0,
) -> "tuple[Diagnosis, Path | None]":
    """Find label errors, outliers, duplicates and other issues."""
    from untrain.evaluation.inputs import read_probability_columns

    _validate_output(output)
    validation_set = table_flags.read_dataset(validation, "validation", validation_embeddings)
    x, y = table_flags.read_dataset(file, "train", embeddings)
    scores = None
    if probabilities:
        if not isinstance(x, untrain.Features):
            raise InputError(f"--probabilities names columns, and {file} has none. Give a table, or use Python.")
        names, scores = read_probability_columns(x.table, probabilities)
        x = replace(x, table=x.table.drop(columns=names))
    result = untrain.diagnose(
        x,
        y,
        probabilities=scores,
        classes=split_names(classes),
        validation=validation_set,
        predictions=prediction,
        seed=seed,
    )
    return result, result.save(output) if output else None


def print_values(console: "Console", result: "Values", directory: Path | None) -> None:
    from untrain.reporting.valuation import METHOD_DESCRIPTIONS, summarize_values

    console.print(summarize_values(result), style="bold")
    console.print(f"{METHOD_DESCRIPTIONS[result.method]} Computed by {result.how}.")
    headings = ("Value", "Standard error") if result.draws else ("Value",)

    def format_cells(entry: "GroupValue | RowValue") -> list[str]:
        return [f"{number:.3g}" for number in (entry.value, entry.standard_error)[: len(headings)]]

    groups = ((name, f"{group.rows:,}", *format_cells(group)) for name, group in result.groups.items())
    print_table(console, ("Group, worst first", "Rows", *headings), groups)
    id_columns = _get_id_columns(result.source.get_table())
    rows = (
        (*(str(column[row.position]) for column in id_columns.values()), *format_cells(row))
        for row in result.worst[:MAX_PRINTED_ROWS]
    )
    print_table(console, (*id_columns, *headings), rows)
    print_fields(console, [], result.notes, directory)


@declare_command(commands, print_values, supports_ray=True)
def value(
    file: File,
    table_flags: TableFlags,
    *,
    validation: Annotated[str | None, Option(metavar="FILE", help="The validation set. Never the test set.")] = None,
    output: ReportDirectory = None,
    method: Annotated[
        str, Option(help="knn-shapley, leave-one-out, data-shapley, monte-carlo or cooks-distance.")
    ] = "knn-shapley",
    k: Annotated[int, Option("-k", help="The number of neighbours for knn-shapley.")] = 10,
    estimator: Estimator = None,
    metric: Annotated[str | None, Option(help="log-loss, accuracy, balanced-accuracy or squared-error.")] = None,
    groups: Annotated[str | None, Option(metavar="COLUMN", help="Value each of its groups as a unit.")] = None,
    weights: Annotated[str | None, Option(metavar="COLUMN", help="Sample weights, for Cook's distance.")] = None,
    sampling_flags: SamplingFlags,
    top: Top = None,
    embeddings: Embeddings = None,
    validation_embeddings: ValidationEmbeddings = None,
    seed: Seed = 0,
) -> "tuple[Values, Path | None]":
    """Value training rows by their effect on a validation set."""
    _validate_output(output)
    sampling = {name: setting for name, setting in vars(sampling_flags).items() if setting is not None}
    arguments: dict[str, Any] = {"method": method, "k": k, "metric": metric, "groups": groups, "weights": weights}
    result = untrain.value(
        *table_flags.read_dataset(file, "train", embeddings),
        validation=table_flags.read_dataset(validation, "validation", validation_embeddings),
        estimator=_resolve_estimator(estimator),
        sampling=untrain.Sampling(**sampling) if sampling else None,
        seed=seed,
        **arguments,
    )
    return result, result.save(output, top) if output else None


@declare_command(commands, print_values, reads_text_files=False)
def influence(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="file.py:function, which returns a dict of model, train, holdout and ledger."),
    ],
    rows: Annotated[
        str | None, Option(metavar="3,17", help="The indices of the holdout records. [default: the misclassified ones]")
    ] = None,
    ledger: LedgerDirectory = None,
    plain: Annotated[bool, Option("--plain", help="TracIn as published, which ranks hard records first.")] = False,
    output: ReportDirectory = None,
    top: Top = None,
) -> "tuple[Values, Path | None]":
    """Find the training records that most influence predictions."""
    from torch.utils.data import Subset

    from untrain.data.selection import parse_indices

    _validate_output(output)
    arguments = call_model_function(model)
    if ledger:
        arguments["ledger"] = ledger
    if missing := [name for name in ("train", "holdout", "ledger") if arguments.get(name) is None]:
        raise InputError(f"{model} returned no {format_values(missing)}, which influence needs.")
    queries = arguments["holdout"]
    if rows:
        queries = Subset(queries, parse_indices(rows.split(","), len(queries)).tolist())
    result = untrain.influence(
        arguments["model"],
        arguments["train"],
        queries,
        ledger=arguments["ledger"],
        wrong_only=not rows,
        plain=plain,
        schema=arguments.get("schema"),
    )
    return result, result.save(output, top) if output else None


def print_improvement(console: "Console", result: "ImprovementResult", directory: Path) -> None:
    from untrain.reporting import valuation as formatting
    from untrain.reporting.base import format_compact

    console.print(formatting.summarize_accepted_fixes(result), style="bold")
    console.print(formatting.summarize_score_change(result, "validation"))
    if result.test:
        console.print(formatting.summarize_score_change(result, "test"))
    _, gain_format = formatting.get_score_formats(result)
    trials = (
        (trial.name, str(trial.round), format_compact(trial.gain, gain_format), "yes" if trial.kept else "")
        for trial in formatting.list_final_trials(result)
    )
    print_table(console, ("Fix", "Round", "Gain", "Kept"), trials)
    curves = (
        (curve.name, f"{curve.rows:,}", format_compact(curve.gain, gain_format), curve.more_data)
        for curve in result.curves
    )
    print_table(console, ("Weak slice", "Rows", "Last doubling", "More data"), curves)
    print_fields(console, [], result.notes, directory)


@declare_command(commands, print_improvement, supports_ray=True)
def improve(
    file: File,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new directory for the data and report.")],
    table_flags: TableFlags,
    validation: Annotated[
        str | None, Option(metavar="FILE", help="The validation set that selects fixes. [default: five folds of FILE]")
    ] = None,
    test: Annotated[str | None, Option(metavar="FILE", help="A test set, scored once after all choices.")] = None,
    estimator: Estimator = None,
    metric: Annotated[str, Option(help="balanced-accuracy, accuracy or log-loss.")] = "balanced-accuracy",
    repeats: Annotated[int, Option(help="Rounds of five fits per promising fix; borderline fixes get more.")] = 2,
    workers: Workers = None,
    seed: Seed = 0,
) -> "tuple[ImprovementResult, Path]":
    """Try common fixes to a training set, and keep those that help."""
    _validate_output(output)
    arguments: dict[str, Any] = {"metric": metric, "repeats": repeats, "workers": workers, "seed": seed}
    result = untrain.improve(
        *table_flags.read_dataset(file, "train"),
        validation=table_flags.read_dataset(validation, "validation"),
        test=table_flags.read_dataset(test, "test"),
        estimator=_resolve_estimator(estimator),
        **arguments,
    )
    return result.result, result.save(output)
