"""Runs a demo's request from files, as `untrain forget` would, so that `verify --reproduce` finds its inputs."""

from dataclasses import replace
from typing import Any

from untrain.cli.request_arguments import build_arguments
from untrain.results.exactness import OriginalTraining
from untrain.unlearning.api import ForgetResult, forget


def run_demo_request(
    model: str, flags: dict[str, Any], *, epochs: int, seconds: float, note: str, **loaded: Any
) -> ForgetResult:
    """Run `untrain forget MODEL` with `flags`.

    Args:
        epochs, seconds: The measured cost of training `model`.
        loaded: Arguments of `forget` that a flag names, and that the demo has loaded already.
    """
    result = forget(**build_arguments(forget, model, flags | {"branch": True}) | loaded).mark_as_demo(note)
    original_training = OriginalTraining(epochs, seconds, "this demo's measurement")
    return replace(result, result=replace(result.result, original_training=original_training))
