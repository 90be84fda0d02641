"""Locate the last token of each subject in examples, and read the inputs of layers with those labels."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.knowledge.subjects import compile_subject
from untrain.models.scoring import PackedBatch, SequenceScorer, StopForward
from untrain.models.tokenization import Example

MAX_SPELLING_TOKENS = 24
NO_SUBJECT = -1

type LayerObserver = Callable[[Tensor, Tensor, Tensor], None]


def label_subject_tokens(tokenizer: Any, example: Example, spellings: Mapping[str, int]) -> list[int]:
    """Return for each token but the last the index of the subject that ends at it, or `NO_SUBJECT`.

    The first token is never labeled, since its activations are an attention sink's.
    """
    tokens, labels = example.tokens, [NO_SUBJECT] * (len(example.tokens) - 1)
    full_text = tokenizer.decode(tokens)
    patterns = {compile_subject(spelling): index for spelling, index in spellings.items()}
    patterns = {pattern: index for pattern, index in patterns.items() if pattern.search(full_text)}
    for position in range(1, len(labels)) if patterns else ():
        start = max(0, position - MAX_SPELLING_TOKENS)
        previous_text, text, next_text = (tokenizer.decode(tokens[start : position + count]) for count in range(3))
        for pattern, index in patterns.items():
            matches = pattern.finditer(next_text)
            if any(
                len(previous_text.rstrip("\ufffd")) < match.end() <= len(text.rstrip("\ufffd")) for match in matches
            ):
                labels[position] = index
    return labels


def _arrange_labels(scorer: SequenceScorer, examples: Sequence[Example], labels: Sequence[list[int]]) -> Tensor:
    """Return the label of each row of a layer's flattened input. Padding gets a value below `NO_SUBJECT`."""
    rows = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in labels], True, NO_SUBJECT - 1).to(scorer.device)
    if not scorer.is_packed:
        return rows.flatten()
    return rows.flatten()[PackedBatch.from_examples(examples, scorer.device).padded_indices]


@dataclass(frozen=True)
class LabeledSample:
    """Micro-batches of examples. `batch_labels` has a subject index or `NO_SUBJECT` for each of their tokens."""

    job: CausalLMJob
    scorer: SequenceScorer
    batches: list[list[Example]]
    batch_labels: list[Tensor]
    subject_count: int

    @classmethod
    def from_labels(
        cls, job: CausalLMJob, model: Any, labels: Mapping[Example, list[int]], subject_count: int
    ) -> "LabeledSample":
        """The values of `labels` are from `label_subject_tokens`."""
        scorer, examples = job.create_scorer(model), list(labels)
        batches = [examples[span] for span in scorer.split_into_micro_batches(examples)]
        batch_labels = [_arrange_labels(scorer, batch, [labels[example] for example in batch]) for batch in batches]
        return cls(job, scorer, batches, batch_labels, subject_count)

    def observe_layers(self, observers: Mapping[str, LayerObserver]) -> None:
        """Call each named layer's observer with its float32 inputs, outputs and labels, without padding.

        `observers` must be in the order of execution, since each forward pass stops after the last one.
        """
        last_name = list(observers)[-1]

        def call_observer(name: str, labels: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            is_real = labels >= NO_SUBJECT
            layer_inputs, layer_outputs = (values.flatten(0, -2)[is_real].float() for values in (inputs[0], output))
            with torch.autocast(output.device.type, enabled=False):
                observers[name](layer_inputs, layer_outputs, labels[is_real])
            if name == last_name:
                raise StopForward

        for batch, labels in zip(self.batches, self.batch_labels, strict=True):
            with ExitStack() as hooks, suppress(StopForward), torch.no_grad():
                for name in observers:
                    layer = self.scorer.module.get_submodule(name)
                    hooks.enter_context(layer.register_forward_hook(partial(call_observer, name, labels)))
                with self.job.trainer.autocast(self.scorer.device):
                    self.scorer.forward(batch)


def compute_median_rms(outputs: Tensor) -> float:
    return float(outputs.square().mean(-1).median().sqrt())
