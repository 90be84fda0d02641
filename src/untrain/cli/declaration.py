"""Turns a function into a command, and adds the options that commands share."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer import Option

Device = Annotated[str | None, Option(help="The torch device. [default: cuda if available, else cpu]")]
ShowContent = Annotated[bool, Option("--show-content", help="Include prompts, leaked text and images in the output.")]
Seed = Annotated[int, Option(help="The random seed.")]
ReportDirectory = Annotated[str | None, Option("--output", "-o", metavar="DIR", help="A new directory for the report.")]
ColumnMap = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=COLUMN",
        help="For a language model's rows: the column of a role, such as question, answer, messages, text, system, "
        "context or ignore. Repeatable.",
    ),
]
LedgerDirectory = Annotated[str | None, Option(metavar="DIR", help="The training log that untrain.record wrote.")]

_Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
_Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Send the work, with its data and model, to this Ray cluster: HOST:PORT or auto."),
]
_Encoding = Annotated[
    list[str] | None,
    Option(
        metavar="[FILE=]NAME",
        help="The encoding of text files that are not UTF-8 or UTF-16, such as cp1252. Repeat it for single files.",
    ),
]

type CommandFunction = Callable[..., tuple[Any, Any]]


def declare_command(
    group: typer.Typer,
    print_result: Callable[[Any, Any, Any], None],
    *,
    reads_text_files: bool = True,
    supports_ray: bool = False,
    is_distributed: bool = False,
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds a function to `group` as a command of the same name.

    The function's parameters are the command's options; a dataclass parameter contributes one option per field.
    It returns a result and its output path, which `print_result(console, result, path)` prints unless --json is set.
    `is_distributed` means that the processes of `accelerate launch` can share its work.
    """

    def register(function: CommandFunction) -> CommandFunction:
        options: list[Parameter] = []
        flag_groups: dict[str, tuple[Any, list[str]]] = {}
        for name, parameter in signature(function).parameters.items():
            if is_dataclass(flag_class := parameter.annotation) and isinstance(flag_class, type):
                flags = signature(flag_class).parameters
                flag_groups[name] = flag_class, list(flags)
                options += flags.values()
            else:
                options.append(parameter)
        if supports_ray:
            options.append(Parameter("ray", Parameter.KEYWORD_ONLY, default=None, annotation=_Ray))
        if reads_text_files:
            options.append(Parameter("encoding", Parameter.KEYWORD_ONLY, default=None, annotation=_Encoding))
        options.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=_Json))

        def invoke(as_json: bool, ray: str | None = None, encoding: list[str] | None = None, **values: Any) -> None:
            from untrain.cli.runner import run_command
            from untrain.parallel.ray import on_ray
            from untrain.tables.text_files import use_encodings

            for name, (flag_class, flag_names) in flag_groups.items():
                values[name] = flag_class(**{flag: values.pop(flag) for flag in flag_names})

            def compute_result() -> tuple[Any, Any]:
                with use_encodings(encoding or ()), nullcontext() if ray is None else on_ray(ray):
                    return function(**values)

            run_command(compute_result, print_result, as_json=as_json, is_distributed=is_distributed)

        # Typer reads the options from the signature. Keyword-only parameters can have defaults in any order.
        parameters = [option.replace(kind=Parameter.KEYWORD_ONLY) for option in options]
        invoke.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {}
        group.command(function.__name__.replace("_", "-"), help=function.__doc__)(invoke)
        return function

    return register


def unescape_newlines(text: str) -> str:
    return text.replace("\\n", "\n")


def split_names(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
