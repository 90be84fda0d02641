"""The commands `evaluate`, `compare`, `data split` and `data correct`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import ReportDirectory, Seed, declare_command, split_names
from untrain.cli.terminal import print_fields, print_table
from untrain.errors import InputError, format_count

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.results import Change
    from untrain.results.evaluation import ComparisonResult, EvaluationResult, ProbabilityMetrics, SplitResult

MAX_MATRIX_CLASSES = 12

commands = typer.Typer()
data_commands = typer.Typer()

Label = Annotated[str | None, Option(help="The column of labels. [default: label, or a similar name]")]
Prediction = Annotated[str | None, Option(help="The column of predictions. [default: prediction, or a similar name]")]
By = Annotated[list[str] | None, Option(metavar="COLUMN", help="Report metrics per group. Repeat it to cross columns.")]
Columns = Annotated[str | None, Option(metavar="A,B", help="The column names, for files with no header.")]
Classes = Annotated[str | None, Option(metavar="A,B", help="The class of each column of probabilities.")]
Search = Annotated[str | None, Option(metavar="A,B", help="The columns to search for slices. [default: all others]")]
NoSearch = Annotated[bool, Option("--no-search", help="Search no column for slices.")]
Text = Annotated[str | None, Option(metavar="COLUMN", help="Also search this text's embeddings, with Domino.")]


def read_file(file: str, columns: str | None, *expected_columns: str | None) -> Any:
    return untrain.read_table(file, columns=split_names(columns), wanted=list(filter(None, expected_columns)))


def load_embeddings(file: str | None) -> Any:
    import numpy as np

    try:
        return None if file is None else np.load(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {file}: {error}. Write the embeddings with numpy.save.") from error


def _print_confusions(console: "Console", result: "EvaluationResult") -> None:
    from untrain.reporting.evaluation import list_confusions

    names = list(result.classes)
    if len(names) > MAX_MATRIX_CLASSES:
        pairs = ((f"{label} → {prediction}", f"{count:,}") for label, prediction, count in list_confusions(result)[:10])
        print_table(console, ("Most confused: label → prediction", "Rows"), pairs)
        return
    rows = (
        (f"{number}. {label}", *(str(result.confusion.get(label, {}).get(prediction, "·")) for prediction in names))
        for number, label in enumerate(names, 1)
    )
    print_table(console, ("Label \\ prediction", *(f"{index + 1}." for index in range(len(names)))), rows)


def _print_thresholds(console: "Console", scores: "ProbabilityMetrics") -> None:
    from untrain.reporting.base import format_compact
    from untrain.reporting.evaluation import format_threshold

    ranked = [(name, metrics, metrics.threshold) for name, metrics in scores.classes.items() if metrics.threshold]
    ranked.sort(key=lambda row: row[1].average_precision.value or 0)
    rows = (
        (
            name,
            format_compact(metrics.roc_auc, "fine"),
            format_threshold(point.threshold),
            format_compact(point.precision),
        )
        for name, metrics, point in ranked
    )
    print_table(console, ("Class", "ROC AUC", f"{ranked[0][2].wanted:.0%} recall at", "Precision there"), rows)


def print_evaluation(console: "Console", result: "EvaluationResult", directory: Path | None) -> None:
    from untrain.evaluation.api import REVIEW_SHEET_STEM
    from untrain.reporting import evaluation as formatting
    from untrain.reporting.base import format_compact, format_estimate, format_number

    console.print(formatting.format_headline(result), style="bold")
    rows = []
    for name in formatting.sort_classes_by_f1(result):
        metrics = result.classes[name]
        rates = format_compact(metrics.precision), format_compact(metrics.recall)
        rows.append((name, f"{metrics.support:,}", *rates, format_number(metrics.f1.value, "percent")))
    print_table(console, ("Class, weakest first", "Rows", "Precision", "Recall", "F1"), rows)
    _print_confusions(console, result)
    groups = (
        (group.name, f"{group.rows:,}", format_compact(group.accuracy), format_compact(group.gap, "points"))
        for group in formatting.sort_groups_by_gap(result)
    )
    print_table(console, ("Group, weakest first", "Rows", "Accuracy", "Gap (points)"), groups)
    slices = []
    for finding in result.slices or ():
        rates = format_compact(finding.error_rate), format_number(finding.elsewhere.value, "percent")
        slices.append((finding.description, f"{finding.size:,}", *rates))
    print_table(console, ("Confirmed slice", "Rows", "Held-out error rate", "Elsewhere"), slices)
    lines = [("Slices", "The search confirmed none.")] if result.slices == [] else []
    if scores := result.probabilities:
        _print_thresholds(console, scores)
        loss, error = format_estimate(scores.log_loss, "number"), format_estimate(scores.calibration_error)
        lines.append(("Scores", f"Log loss {loss}; calibration error {error}."))
    if result.overlap:
        lines.append(("Overlap", formatting.summarize_overlap(result.overlap)))
    lines += [("Note", note) for note in result.notes]
    sheets = directory.glob(f"{REVIEW_SHEET_STEM}.*") if directory else ()
    lines += [("Errors", f"{sheet}. Edit its labels, then apply them with `untrain data correct`.") for sheet in sheets]
    print_fields(console, lines, directory=directory)


@declare_command(commands, print_evaluation)
def evaluate(
    file: Annotated[str, Argument(metavar="FILE", help="CSV, TSV, JSON Lines, Parquet or a workbook.")],
    label: Label = None,
    prediction: Prediction = None,
    by: By = None,
    output: ReportDirectory = None,
    probabilities: Annotated[
        str | None,
        Option(metavar="'p_*'", help="The columns of probabilities: a pattern whose * is the class, or A,B."),
    ] = None,
    classes: Classes = None,
    logits: Annotated[bool, Option("--logits", help="The columns of --probabilities contain logits.")] = False,
    recall: Annotated[float, Option(help="The target recall of each class's decision threshold.")] = 0.9,
    search: Search = None,
    no_search: NoSearch = False,
    text: Text = None,
    embeddings: Annotated[str | None, Option(metavar="FILE", help="An .npy file of row vectors, for Domino.")] = None,
    train: Annotated[str | None, Option(metavar="FILE", help="The training data, to report any overlap.")] = None,
    train_columns: Annotated[str | None, Option(metavar="A,B", help="Like --columns, for --train.")] = None,
    wrong: Annotated[str | None, Option(metavar="FILE", help="A new .xlsx or .csv of the misclassified rows.")] = None,
    columns: Columns = None,
    seed: Seed = 0,
) -> "tuple[EvaluationResult, Path | None]":
    """Analyze a classifier's errors, from a file of its predictions."""
    from untrain.tables.writers import validate_output_file
    from untrain.utils.io import validate_output_directory

    if output:
        validate_output_directory(output)
    if wrong:
        validate_output_file(wrong)
    result = untrain.evaluate(
        label,
        prediction,
        embeddings=load_embeddings(embeddings),
        train=train and read_file(train, train_columns),
        table=read_file(file, columns, label, prediction),
        by=by,
        probabilities=probabilities,
        classes=split_names(classes),
        logits=logits,
        recall=recall,
        search=False if no_search else search or True,
        text=text,
        seed=seed,
    )
    directory = result.save(output) if output else None
    if wrong:
        result.export_wrong(wrong)
    return result.result, directory


def print_comparison(console: "Console", result: "ComparisonResult", directory: Path | None) -> None:
    from untrain.reporting import evaluation as formatting
    from untrain.reporting.base import format_compact, format_number

    def format_row(name: str, change: "Change") -> tuple[str, ...]:
        before, after = (format_number(estimate.value, "percent") for estimate in (change.before, change.after))
        return name, f"{change.change.n:,}", before, after, format_compact(change.change, "points")

    console.print(f"{formatting.describe_change_significance(result)}.", style="bold red" if result.damaged else "bold")
    console.print(f"{formatting.summarize_accuracy_change(result)} {formatting.summarize_flips(result)}")
    headings = ("Rows", "Before", "After", "Change (points)")
    recalls = formatting.list_class_changes(result, "recall")
    classes = (format_row(name, recall) for name, recall in recalls if recall.change.n)
    print_table(console, ("Recall, worst first", *headings), classes)
    slices = (format_row(entry.name + (" (found)" if entry.found else ""), entry.accuracy) for entry in result.slices)
    print_table(console, ("Accuracy of slice", *headings), slices)
    lines = [] if result.max_damage is None else [("Damage", formatting.summarize_gate(result))]
    print_fields(console, lines, result.notes, directory)


@declare_command(commands, print_comparison)
def compare(
    before: Annotated[str, Argument(metavar="BEFORE", help="A file of predictions, or a directory from `evaluate`.")],
    after: Annotated[str, Argument(metavar="AFTER", help="Like BEFORE, on the same rows.")],
    label: Label = None,
    prediction: Prediction = None,
    by: By = None,
    output: ReportDirectory = None,
    max_damage: Annotated[
        float | None, Option(help="Exit with 1 if more accuracy than this is lost, overall or in a slice.")
    ] = None,
    shared: Annotated[bool, Option("--shared", help="Where rows or labels differ, compare the shared rows.")] = False,
    id_column: Annotated[str | None, Option(metavar="A,B", help="The columns that identify a row.")] = None,
    search: Search = None,
    no_search: NoSearch = False,
    text: Text = None,
    columns: Columns = None,
    seed: Seed = 0,
) -> "tuple[ComparisonResult, Path | None]":
    """Compare two runs on the same rows, by class, slice and row."""
    from untrain.evaluation.inputs import read_prediction_table
    from untrain.utils.io import validate_output_directory

    def read_run(path: str) -> Any:
        if Path(path).is_dir():
            return path
        table = read_file(path, columns, label, prediction)
        return read_prediction_table(label, prediction, False, None, None, table, logits=False)

    if output:
        validate_output_directory(output)
    result = untrain.compare(
        read_run(before),
        read_run(after),
        by=by or None,
        max_damage=max_damage,
        shared=shared,
        id_column=id_column,
        search=False if no_search else search or True,
        text=text,
        seed=seed,
    )
    return result.result, result.save(output) if output else None


def print_split(console: "Console", result: "SplitResult", directory: Path) -> None:
    from untrain.reporting.evaluation import summarize_split

    rows = ((name, f"{train:,}", f"{test:,}") for name, (train, test) in result.classes.items())
    print_table(console, ("Class", "Training", "Test"), rows)
    print_fields(console, [*summarize_split(result), ("Output", str(directory))])


@declare_command(data_commands, print_split)
def split(
    files: Annotated[list[str], Argument(metavar="FILE...", help="One or more, with the same columns.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new directory for the two sets.")],
    label: Label = None,
    share: Annotated[float, Option(help="The fraction of each class that goes to the test set.")] = 0.15,
    inputs: Annotated[
        str | None, Option(metavar="A,B", help="Rows equal in these columns stay together. [default: the text, or all]")
    ] = None,
    label_from_name: Annotated[bool, Option("--label-from-name", help="Label each file's rows by its name.")] = False,
    columns: Columns = None,
    seed: Seed = 0,
) -> "tuple[SplitResult, Path]":
    """Make a stratified split that keeps duplicates together."""
    from untrain.utils.io import validate_output_directory

    validate_output_directory(output)
    names = split_names(columns)
    result = untrain.split(
        *files, label=label, share=share, inputs=inputs, columns=names, label_from_name=label_from_name, seed=seed
    )
    return result.result, result.save(output)


def print_corrections(console: "Console", result: dict[str, Any], files: tuple[Path, Path]) -> None:
    changes, (data_file, log_file) = result["changes"], files
    headline = f"{format_count(len(changes), 'label')} changed, of {result['reviewed']:,} in the sheet."
    console.print(headline, style="bold")
    rows = ((f"{change['before']} → {change['after']}", str(change["row"])) for change in changes)
    print_table(console, ("Change", "Row"), rows)
    description = f"{data_file}: the table only, without other sheets, formulas or formatting"
    print_fields(console, [("Data", description), ("Log", str(log_file))])


@declare_command(data_commands, print_corrections)
def correct(
    file: Annotated[str, Argument(metavar="FILE", help="The data that was evaluated. It is not modified.")],
    sheet: Annotated[str, Argument(metavar="SHEET", help="The misclassified rows from `evaluate`, edited.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="A new file. A change log goes beside it.")],
    new_classes: Annotated[bool, Option("--new-classes", help="Allow labels that FILE does not have.")] = False,
    any_order: Annotated[bool, Option("--any-order", help="FILE has the same rows in another order.")] = False,
    columns: Columns = None,
) -> tuple[dict[str, Any], tuple[Path, Path]]:
    """Apply corrected labels from a spreadsheet to a new file."""
    from untrain.tables.writers import validate_output_file

    validate_output_file(output)
    data = read_file(file, columns) if columns else file
    result = untrain.correct(data, sheet, new_classes=new_classes, any_order=any_order)
    return result.to_dict(), (Path(output), result.save(output))
