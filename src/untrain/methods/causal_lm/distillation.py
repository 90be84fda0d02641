"""A retain loss that holds a model to the original model's next-token distributions."""

from collections.abc import Iterable

import torch
from torch import Tensor

from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example
from untrain.training.causal_lm import CausalLMTrainer

TOP_TOKEN_COUNT = 32
MIN_TAIL_PROBABILITY = 1e-5


def _append_tail(log_probabilities: Tensor) -> Tensor:
    """Append a column with the log-probability of all other tokens."""
    tail = (1 - log_probabilities.exp().sum(1, keepdim=True)).clamp_min(0) + MIN_TAIL_PROBABILITY
    return torch.cat([log_probabilities, tail.log()], 1)


class DistillationLoss:
    """KL(original ‖ model) over the original's most likely tokens, with all other tokens as one outcome.

    Unlike the NLL, it has no gradient at the original model, so it neither sharpens retained answers nor trains a
    style into the answers on other subjects.
    """

    def __init__(self, trainer: CausalLMTrainer, original: SequenceScorer) -> None:
        self._trainer, self._original = trainer, original
        self._top_tokens: dict[Example, tuple[Tensor, Tensor]] = {}  # the log-probabilities and the token ids

    def add_examples(self, examples: Iterable[Example]) -> None:
        """Score the new `examples` with the original model. All ranks must call this before training on them."""

        def select_top_tokens(outputs: TokenOutputs) -> list[tuple[Tensor, Tensor]]:
            top = outputs.log_probabilities.topk(min(TOP_TOKEN_COUNT, outputs.logits.shape[1]))
            values, indices = (tensor.cpu().split(outputs.lengths.tolist()) for tensor in top)
            return list(zip(values, indices, strict=True))

        new_examples = [example for example in dict.fromkeys(examples) if example not in self._top_tokens]
        batches = self._trainer.map_micro_batches(self._original, new_examples, select_top_tokens)
        self._top_tokens.update(zip(new_examples, (item for batch in batches for item in batch), strict=True))

    def __call__(self, outputs: TokenOutputs, weight: float = 1.0) -> Tensor:
        columns = zip(*(self._top_tokens[example] for example in outputs.examples), strict=True)
        expected, token_ids = (torch.cat(column).to(outputs.logits.device) for column in columns)
        expected, actual = _append_tail(expected), _append_tail(outputs.log_probabilities.gather(1, token_ids))
        return weight * outputs.token_mean(expected.exp() * (expected - actual))
