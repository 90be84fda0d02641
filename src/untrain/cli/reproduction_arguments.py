"""Converts the flags of `verify --reproduce`, and the functions that a receipt names, to the arguments of `verify`."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from untrain.cli.request_arguments import build_schema, parse_column_key
from untrain.cli.user_code import call_model_function
from untrain.data.schema import Schema
from untrain.provenance.receipts import RECEIPT_FILE, find_receipt_key, read_receipt
from untrain.results.provenance import explain_irreproducible
from untrain.tasks.sources import is_function_source

FUNCTION_ARGUMENTS = ("model", "train", "base", "fit", "schema", "options")


def build_reproduction_arguments(directory: str, flags: dict[str, Any]) -> dict[str, Any]:
    """A flag overrides the dict of the --model function, which overrides the receipt's sources."""
    receipt = read_receipt(Path(directory).expanduser() / RECEIPT_FILE)  # it rejects a wrong signature of our key
    if receipt.recipe is None or explain_irreproducible(receipt):
        return {}
    # Anyone can write a receipt under another key, so the code that such a receipt names is never run.
    sources = receipt.recipe.sources if find_receipt_key(receipt) else {}
    call_function = cache(call_model_function)
    arguments = call_function(flags["model"]) if "model" in flags else {}
    arguments = {name: value for name, value in arguments.items() if name in FUNCTION_ARGUMENTS and value is not None}
    arguments |= {name: flags[name] for name in ("train", "base") if name in flags}
    for name in FUNCTION_ARGUMENTS:
        source = sources.get(name, "")
        if name not in arguments and is_function_source(source):
            is_request = source == sources.get("request")
            arguments[name] = call_function(source).get(name) if is_request else source
    if isinstance(base := arguments.get("base"), str) and is_function_source(base):
        arguments["base"] = call_function(base)["model"]
    has_column_names = not hasattr(arguments.get("train"), "tensors")
    parse_column = partial(parse_column_key, has_column_names=has_column_names)
    return arguments | {"schema": build_schema(arguments.get("schema") or Schema(), flags, parse_column)}
