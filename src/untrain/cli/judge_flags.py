"""The options of `leakage` that define a judge."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import untrain
from untrain.errors import InputError

if TYPE_CHECKING:
    from untrain.leakage.judging.scorer import Judge


def _read_template(value: str) -> Any:
    """Return the name of a built-in template, the messages of a JSON file, or the text of another file."""
    from untrain.leakage.judging.cases import BUILT_IN_TEMPLATES

    if value in BUILT_IN_TEMPLATES:
        return value
    path = Path(value).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text) if path.suffix.lower() == ".json" else text.removesuffix("\n")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read --judge-template {value!r}: {error}. Give leak, harm, a UTF-8 text file with the whole "
            "prompt, or a JSON file with a list of messages."
        ) from error


@dataclass
class JudgeFlags:
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="Also find leaks in other words, by an entailment or language model.")
    ] = None
    judge_template: Annotated[
        str | None, Option(metavar="leak|harm|FILE", help="The question for the judge. [default: leak]")
    ] = None
    judge_server: Annotated[
        str | None, Option(metavar="URL", help="The judge's server. Its key is UNTRAIN_JUDGE_API_KEY.")
    ] = None

    def create_judge(self, concurrency: int) -> "Judge | None":
        if self.judge is None:
            if (self.judge_template, self.judge_server) != (None, None):
                raise InputError("--judge-template and --judge-server would be ignored without --judge. Give it too.")
            return None
        model = self.judge
        server = self.judge_server and untrain.Server(self.judge_server, model, concurrency=concurrency)
        return untrain.Judge(server or model, _read_template(self.judge_template or "leak"))
