"""Runs the examples of a page of the docs, in order, in the working directory."""

import re
import shlex
import warnings
from pathlib import Path

from typer.testing import CliRunner

import untrain
from untrain.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page):
    return re.findall(
        r"^```(python|sh)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def run_examples(page, names, *, before_each=lambda code: code):
    """Run the Python blocks of `page`, and the `untrain` commands of its shell blocks. Return the final namespace.

    `names` are the variables that the page assumes. `before_each` receives an example's code and returns what to run.
    """
    names, example_count = {"untrain": untrain, **names}, 0
    for language, code in find_code_blocks(page):
        commands = [line for line in code.replace("\\\n", " ").splitlines() if line.startswith("untrain ")]
        for example in [code] if language == "python" else commands:
            example, example_count = before_each(example), example_count + 1
            with warnings.catch_warnings(action="ignore", category=untrain.UntrainWarning):
                if language == "python":
                    exec(compile(example, page, "exec"), names)
                else:
                    result = CliRunner().invoke(app, shlex.split(example, comments=True)[1:], catch_exceptions=False)
                    assert result.exit_code in (0, 1, 3), f"{example}\n{result.output}"
    assert example_count, f"{page} has no example"
    return names
