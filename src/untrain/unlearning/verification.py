"""`untrain.verify`. It imports torch only to reproduce a result, or to load a ledger or a Hugging Face model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from untrain.errors import InputError, format_values
from untrain.provenance.receipts import RECEIPT_FILE
from untrain.provenance.signing import read_public_key
from untrain.provenance.verification import check_integrity
from untrain.results.provenance import VerificationResult
from untrain.utils.io import StrPath

if TYPE_CHECKING:
    from untrain.data.schema import Schema
    from untrain.tasks.options import Options
    from untrain.training.user_fit import Fit


def verify(
    folder: StrPath,
    ids: Any = (),
    *,
    column: str | None = None,
    public_key: StrPath | None = None,
    reproduce: bool = False,
    train: Any = None,
    model: Any = None,
    base: Any = None,
    fit: "Fit | None" = None,
    schema: "Schema | None" = None,
    options: "Options | None" = None,
) -> VerificationResult:
    """Check a result against its receipt, list its chain of requests, and look up ids. Or check a ledger or statement.

    Args:
        folder: A directory that `forget` or `record` wrote, or either file of a statement.
        ids: Ids to look up: values of the requests' id column or of a column that they selected by; without either,
            row indices in the data of that time.
        column: The column of `ids`, or "position" for row indices. By default every column that a request named.
        public_key: The file from `export_public_key`. The receipt or statement must then have a valid signature by
            that key, and UNTRAIN_HOME needs no key.
        reproduce: Train an exact result again from its recipe, and compare the weights. The arguments below need it.
        train: The training data, as in `forget` or as a file: in any order, with or without the removed rows. By
            default the file that the request read.
        model: A module of a plain classifier's architecture. Its weights are not used.
        base: The request's `base`. By default the name or file that the request read.
        fit: The request's `fit`, if that trained the result.
        schema: The columns and the collate function. By default the columns that the request named.
        options: The request's options, of which only `loss` is used.

    Returns:
        The integrity problems, the chain of requests, the coverage of each id, and the outcome of the reproduction.
        The audit is not run again.

    Raises:
        InputError: If `folder` has no receipt, `ids` are given and the receipt's key is not in UNTRAIN_HOME, no
            request named `column`, or `public_key` or an input of the reproduction is missing or unreadable.
    """
    values: dict[str, Any] = {
        "train": train,
        "model": model,
        "base": base,
        "fit": fit,
        "schema": schema,
        "options": options,
    }
    arguments = {name: value for name, value in values.items() if value is not None}
    if arguments and not reproduce:
        raise InputError(f"{format_values(arguments)} would be ignored without reproduce=True. Add it.")
    result = check_integrity(folder, ids, column, None if public_key is None else read_public_key(public_key))
    if not reproduce or not result.intact:
        return result
    if result.kind != "result":
        raise InputError(f"{folder} is a {result.kind}, with no {RECEIPT_FILE} to reproduce. Give a result directory.")
    from untrain.unlearning.reproduction import reproduce_result

    return replace(result, reproduction=reproduce_result(Path(folder).expanduser(), **arguments))
