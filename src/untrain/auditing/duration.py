"""Estimate the duration of a request from its planned work and a few timed forward passes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from untrain.auditing.plan import AuditStep, plan_audit
from untrain.errors import format_count
from untrain.parallel.distributed import get_process_count
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.training.classifier import FORWARD_COST
from untrain.utils.seeding import use_seed

RECORD_BATCH_SIZES, TOKEN_BATCH_SIZES = (8, 32, 128), (64, 256, 1024, 4096)
SEQUENCE_LENGTH = 64
MAX_PROBE_SECONDS = 0.1  # after a forward pass that takes this long, no larger one is timed
GENERATION_COST = 3  # of a generated token, in forward passes
MIN_FIT_EPOCHS = 3  # assumed for a run of `fit`, only to decide whether an audit is long
LONG_AUDIT_SECONDS = 30


def format_duration(seconds: float) -> str:
    """Round coarsely, since the estimate rests on a few forward passes."""
    if seconds < 5:
        return "a few seconds"
    if seconds < 90:
        return f"about {5 * round(seconds / 5)} seconds"
    minutes = round(seconds / 60)
    return f"about {format_count(minutes, 'minute') if minutes < 120 else format_count(round(minutes / 60), 'hour')}"


@torch.no_grad()
def _time_forward(forward: Callable[[int], torch.Tensor], sizes: tuple[int, ...]) -> float:
    """Return the shortest time for one unit of `size`, in seconds."""
    unit_seconds = math.inf
    for size in sizes:
        start_time = time.perf_counter()
        forward(size).sum().item()  # waits for a GPU
        seconds = time.perf_counter() - start_time
        unit_seconds = min(unit_seconds, seconds / size)
        if seconds > MAX_PROBE_SECONDS and size != sizes[0]:  # the first pass includes the warm-up
            break
    return unit_seconds


def _time_classifier(request: ClassifierRequest) -> float:
    model, indices = request.model, request.retain_indices
    buffers = [(buffer, buffer.clone()) for buffer in model.module.buffers()]

    def forward(size: int) -> torch.Tensor:
        sample = indices[np.linspace(0, len(indices) - 1, size).astype(np.int64)]
        return model.logits(request.train.batch(sample).inputs)

    with model.use_fastest_precision():
        seconds = _time_forward(forward, RECORD_BATCH_SIZES)
    for buffer, values in buffers:  # some models update them in eval mode too
        buffer.detach().copy_(values)
    return seconds


def _time_causal_lm(request: Any) -> float:
    from untrain.models.copies import copy_for_inference  # imports transformers
    from untrain.models.encoder_decoder import compute_probe_logits

    model, length = copy_for_inference(request.model), min(SEQUENCE_LENGTH, request.encoder.window_length)
    tokens = request.retain_set.flat_examples[0].tokens

    def forward(size: int) -> torch.Tensor:
        batch = torch.from_numpy(np.resize(tokens, (size // length, length))).to(model.device)
        return compute_probe_logits(model, batch)[:, -1]

    return _time_forward(forward, TOKEN_BATCH_SIZES)


@dataclass(frozen=True)
class DurationEstimator:
    """Costs are in records for a classifier, and in tokens for a language model."""

    request: Any

    @cached_property
    def _forward_seconds(self) -> float:
        is_classifier = isinstance(self.request, ClassifierRequest)
        with use_seed(0):
            return (_time_classifier if is_classifier else _time_causal_lm)(self.request) / get_process_count()

    @property
    def epoch_cost(self) -> float:
        """The size of the retain set."""
        row_count = len(self.request.split.retain_indices)
        if isinstance(self.request, ClassifierRequest):
            return row_count
        sample = self.request.retain_set
        return float(row_count * sum(len(example.tokens) for example in sample.flat_examples) / len(sample))

    def estimate_training_seconds(self, cost: float) -> float:
        return cost / FORWARD_COST * self._forward_seconds

    def _estimate_step_seconds(self, steps: list[AuditStep]) -> float:
        forward_count = sum(step.forward + GENERATION_COST * step.generated for step in steps)
        return self.estimate_training_seconds(FORWARD_COST * forward_count + sum(step.trained for step in steps))

    def is_audit_long(self, *, is_exact: bool) -> bool:
        steps = plan_audit(self.request, is_exact=is_exact)
        fit_cost = MIN_FIT_EPOCHS * self.epoch_cost * sum(step.fit_calls for step in steps)
        return self._estimate_step_seconds(steps) + self.estimate_training_seconds(fit_cost) >= LONG_AUDIT_SECONDS

    def describe_audit(self, *, is_exact: bool) -> str:
        """Return a phrase with the steps of the audit and their duration. That of the user's `fit` is unknown."""
        steps = plan_audit(self.request, is_exact=is_exact)
        certain = [step for step in steps if not step.is_conditional]
        duration = format_duration(self._estimate_step_seconds(certain))
        if (longest := format_duration(self._estimate_step_seconds(steps))) != duration:
            duration += f", or {longest} if every step is needed"
        if fit_count := sum(step.fit_calls for step in steps):
            duration += f", plus up to {format_count(fit_count, 'run')} of `fit`"
        names = [f"{step.description} if needed" if step.is_conditional else step.description for step in steps]
        return f"an audit ({duration}): {', '.join(names)}"
