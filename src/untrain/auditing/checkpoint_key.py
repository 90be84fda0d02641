"""The key of a request's checkpoint: a keyed hash of everything that determines its result."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from torch import nn

from untrain.models.weights import compute_weights_digest, get_tensor_state
from untrain.parallel.distributed import get_process_count
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.recipes import compute_content_keys, describe_environment
from untrain.results import get_versions
from untrain.tasks.base import RequestInputs, Task
from untrain.tasks.checkpoint import Checkpoint
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.options import Options
from untrain.tasks.receipts import get_base_state
from untrain.training.fit_fingerprint import compute_code_fingerprint

# A resumed audit runs `checks` and scores `reference` again. The other two are hashed in another form.
UNHASHED_OPTIONS = ("checks", "reference", "general", "training")


def _describe_module(module: Any) -> Iterator[object]:
    """Yield what defines a model besides its weights: its code, its settings and its frozen parameters."""
    layer_types = dict.fromkeys(type(layer) for layer in module.modules())
    yield compute_code_fingerprint([cls for cls in layer_types if not cls.__module__.startswith("untrain.")])
    for name, layer in module.named_modules():
        attributes = (pair for pair in vars(layer).items() if pair[0] != "training" and not pair[0].startswith("_"))
        scalars = [(key, value) for key, value in attributes if isinstance(value, bool | int | float | str)]
        yield name, type(layer).__qualname__, layer.extra_repr(), scalars
    yield [weight.requires_grad for weight in module.parameters()]
    if hasattr(getattr(module, "config", None), "to_json_string"):
        yield module.config.to_json_string()


def _describe_classifier_request(request: ClassifierRequest) -> Iterator[object]:
    yield from _describe_module(request.caller_model)
    yield request.original_digest, describe_environment(request.model.module)
    yield request.holdout and request.holdout.compute_digest(np.arange(len(request.holdout)))


def _describe_causal_lm_request(request: Any) -> Iterator[object]:
    yield from _describe_module(request.model)
    original: nn.Module | None = None if request.original_model is request.model else request.original_model
    yield None if original is None else compute_weights_digest(get_tensor_state(original))
    yield describe_environment(request.model), request.original_model is None
    for rows in (request.forget_set, request.retain_set, request.holdout_set, *request.general_sets.values()):
        yield rows.records, rows.examples
    if not request.has_training_data:
        yield request.subjects, sorted(request.own_answer_rows), request.method_neighbors, request.audit_neighbors


def _describe_request(task: Task[Any], request: Any) -> Iterator[object]:
    split, settings = request.split, request.split.settings
    yield split.model_digest, compute_weights_digest(get_base_state(request)), get_versions(*task.versioned_packages)
    yield settings.seed, settings.tolerance, settings.max_damage, asdict(settings.options.training)
    yield split.history.method_names, split.history.subtracted_sums, split.history.branch
    for content in (b"".join(compute_content_keys(request.train)), split.forget_indices, split.retain_indices):
        yield hashlib.sha256(content).hexdigest()
    is_classifier = isinstance(request, ClassifierRequest)
    yield from (_describe_classifier_request if is_classifier else _describe_causal_lm_request)(request)


def open_checkpoint(task: Task[Any], request: Any, inputs: RequestInputs, *arguments: object) -> Checkpoint:
    """Return the request's checkpoint, which may not exist. `arguments` are its further settings, or user code.

    It is disabled by `cache=False`, by user code that cannot be hashed, and for several processes.
    """
    options, code_fingerprint = inputs.settings.options, None
    if options.cache and get_process_count() == 1:
        values = [getattr(options, entry.name) for entry in fields(Options) if entry.name not in UNHASHED_OPTIONS]
        # Code is hashed before it runs, since a run may change its state, as by appending to a log.
        code_fingerprint = compute_code_fingerprint([inputs.fit, inputs.settings.schema.collate, values, arguments])

    def compute_key() -> str | None:
        if code_fingerprint is None:
            return None
        hasher = hashlib.sha256(f"{code_fingerprint} {inputs.previous_recipe}".encode())
        for part in _describe_request(task, request):
            hasher.update(f"{part!r}\n".encode(errors="backslashreplace"))
        return ReceiptKey().hash_rows(hasher.digest())

    return Checkpoint(request.split, compute_key)
