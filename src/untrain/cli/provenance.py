"""The commands `verify`, `public-key` and `purge`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import untrain
from untrain.cli.declaration import ColumnMap, declare_command
from untrain.cli.terminal import EXIT_CODE_STYLES, print_fields
from untrain.errors import InputError, format_count, format_values

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.results.provenance import (
        IdCoverage,
        PublicKeyExport,
        PurgeResult,
        Reproduction,
        RequestSummary,
        VerificationResult,
    )

commands = typer.Typer()

ResultDirectory = Annotated[str, Argument(metavar="DIR", help="A directory that `forget` wrote.")]


@dataclass
class ReproductionFlags:
    """The inputs of --reproduce. Each defaults to what the request read."""

    train: Annotated[
        str | None, Option(metavar="FILE", help="The training data, in any order, with or without the removed rows.")
    ] = None
    model: Annotated[
        str | None,
        Option(metavar="FILE.py:FUNCTION", help="Returns the architecture, or a dict of model, train, base and fit."),
    ] = None
    base: Annotated[str | None, Option(metavar="MODEL", help="The model before fine-tuning, or its weights.")] = None
    label: Annotated[str | None, Option(help="The column of labels.")] = None
    inputs: Annotated[str | None, Option(metavar="A,B", help="The columns that the model reads.")] = None
    column_map: ColumnMap = None


def _describe_reproduction(reproduction: "Reproduction") -> list[tuple[str, str]]:
    lines = [("Retrain", reproduction.finding), *(("Differs", text) for text in reproduction.differences)]
    if reproduction.identical_count == reproduction.tensor_count:
        return lines
    counts = f"{reproduction.identical_count:,} of {reproduction.tensor_count:,} are identical"
    lines.append(("Tensors", f"{counts}, and {reproduction.base_count:,} equal those of the base model."))
    if (distance := reproduction.relative_distance) is not None:
        lines.append(("Weights", f"They differ by {distance:.2g} times the change that the training makes."))
    agreement = reproduction.agreement
    interval = f"95% CI {agreement.low:.1%} to {agreement.high:.1%}, " if agreement.low is not None else ""
    return [*lines, ("Outputs", f"{agreement.value:.1%} of the predictions agree ({interval}n = {agreement.n:,}).")]


def _describe_request(request: "RequestSummary") -> str:
    date = f", on {request.created[:10]}" if request.created else ""  # the metadata of weights has no timestamp
    outcome = (
        f"{request.verdict}, then exact by request {request.settled_by}" if request.settled_by else request.verdict
    )
    return f"{request.number}: {format_count(request.records, 'record')} by {request.method}{date}: {outcome}."


def _describe_coverage(coverage: "IdCoverage", chain: "list[RequestSummary]") -> str:
    if coverage.request is None:
        return f"{coverage.id!r} was in no request."
    request = chain[coverage.request - 1]
    has_one_column = len({coverage.column, *(other.id_column for other in chain)}) == 1
    meaning = "a row index" if coverage.column is None else f"a value of {coverage.column!r}"
    subject = f"{coverage.id!r}{'' if has_one_column else f', as {meaning},'} was in request {request.number}"
    if coverage.status == "partial":
        return f"{subject} with only some of its rows."
    if not coverage.has_rows:
        subject += " with no row in the data"
    if not coverage.covered:
        hint = " Name its column with --column." if coverage.status == "ambiguous" else ""
        return f"{subject}, but {coverage.reason}.{hint}"
    caveat = ", but the retain set has a duplicate of it" if coverage.copy_retained else ""
    sentences = [f"{subject}, which ended {request.verdict}{caveat}."]
    if coverage.settled_by:
        sentences.append(f"Request {coverage.settled_by} retrained without it, so it is now exact.")
    if coverage.reason:
        sentences.append(f"That may no longer hold: {coverage.reason}.")
    return " ".join(sentences)


def _describe_signature(result: "VerificationResult") -> list[tuple[str, str]]:
    if result.signature in (None, "rejected"):
        return []
    if result.signer is not None:
        source = "the given public key" if result.signature == "public-key" else "the key in UNTRAIN_HOME"
        signer = f"{result.signer}, {source}"
    elif result.signature == "local-key":
        signer = "The key in UNTRAIN_HOME, by HMAC only: a public key cannot check this version of the receipt."
    else:
        signer = "Not checked."
    return [*([("Receipt", result.digest)] if result.digest else []), ("Signer", signer)]


def print_verification(console: "Console", result: "VerificationResult", _: None) -> None:
    console.print(result.headline, style=EXIT_CODE_STYLES[result.exit_code])
    lines = [("Problem", problem) for problem in result.problems]
    lines += [("Request", _describe_request(request)) for request in result.chain]
    lines += [("Id", _describe_coverage(coverage, result.chain)) for coverage in result.ids]
    lines += _describe_reproduction(result.reproduction) if result.reproduction else []
    print_fields(console, [*lines, *_describe_signature(result)], result.notes)


@declare_command(commands, print_verification)
def verify(
    directory: Annotated[
        str, Argument(metavar="PATH", help="A directory that `forget` wrote, a ledger, or the file of a statement.")
    ],
    *,
    id: Annotated[list[str] | None, Option(help="Report whether a request covered this id. Repeatable.")] = None,
    ids: Annotated[str | None, Option(metavar="FILE", help="Like --id, for a file of ids.")] = None,
    id_column: Annotated[str | None, Option(metavar="COLUMN", help="The column of ids in that file.")] = None,
    column: Annotated[
        str | None,
        Option(
            "--column", metavar="COLUMN", help="The column of the training data that the ids belong to, or position."
        ),
    ] = None,
    public_key: Annotated[
        str | None, Option(metavar="FILE", help="Require a signature by this key, from `untrain public-key`.")
    ] = None,
    reproduce: Annotated[
        bool, Option("--reproduce", help="Train an exact result again from its recipe, and compare the weights.")
    ] = False,
    reproduction_flags: ReproductionFlags,
) -> "tuple[VerificationResult, None]":
    """Check a result's weights, its receipt and its chain of requests; or a statement."""
    from untrain.tables.ids import read_ids

    flags = {name: value for name, value in vars(reproduction_flags).items() if value is not None}
    if flags and not reproduce:
        raise InputError(
            f"{format_values(f'--{name}'.replace('_', '-') for name in flags)} would be ignored. Add --reproduce."
        )
    names = [*(id or ()), *(read_ids(Path(ids), id_column) if ids else ())]
    run_verification = partial(untrain.verify, directory, names, column=column, public_key=public_key)
    result = run_verification()
    if not reproduce or not result.intact:  # no code that a changed result names may run
        return result, None
    from untrain.cli.reproduction_arguments import build_reproduction_arguments

    arguments = build_reproduction_arguments(directory, flags) if result.kind == "result" else {}
    return run_verification(reproduce=True, **arguments), None


def print_public_key(console: "Console", result: "PublicKeyExport", _: None) -> None:
    notes = ["UNTRAIN_HOME had no key, so this one is new: it has signed no receipt yet."] if result.is_new else []
    print_fields(console, [("File", result.path), ("Signer", result.fingerprint)], notes)


@declare_command(commands, print_public_key, reads_text_files=False)
def public_key(
    path: Annotated[str, Argument(metavar="FILE", help="The PEM file to write.")],
) -> "tuple[PublicKeyExport, None]":
    """Export the key with which others can check receipts and statements."""
    return untrain.export_public_key(path), None


def print_purge(console: "Console", result: "PurgeResult", _: None) -> None:
    console.print(result.headline)
    groups = {"Deleted" if result.deleted else "Managed": result.own, "Yours": result.others}
    lines = [
        (label, f"{artifact.what}: {artifact.path}" if artifact.path else artifact.what)
        for label, artifacts in groups.items()
        for artifact in artifacts
    ]
    lines += [("Loss", loss) for loss in result.losses]
    if result.own and not result.deleted:
        lines.append(("Next", "--yes permanently deletes the managed files, which untrain wrote."))
    print_fields(console, lines)


@declare_command(commands, print_purge, reads_text_files=False)
def purge(
    directory: ResultDirectory,
    yes: Annotated[bool, Option("--yes", help="Delete the listed files that untrain wrote.")] = False,
) -> "tuple[PurgeResult, None]":
    """List or delete the files that still contain the forget set."""
    return untrain.purge(directory, delete=yes), None
