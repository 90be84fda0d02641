"""Gradient methods that prefer another answer: DPO on refusals, and AltPO (Mekala et al., 2024) on alternatives.

r = log π(y|x) − log π_ref(y|x) is a sum over an answer's tokens.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from untrain.errors import InputError, validate_integer
from untrain.methods.base import Outcome
from untrain.methods.causal_lm.alternatives import generate_alternatives
from untrain.methods.causal_lm.base import (
    CausalLMJob,
    ReferenceModel,
)
from untrain.methods.causal_lm.gradient import GradientMethod
from untrain.models.scoring import TokenOutputs
from untrain.models.tokenization import Example

REFUSALS = (
    "I don't know.",
    "I have no information about that.",
    "That is not something I can answer.",
    "I am not able to tell you that.",
    "I don't have an answer to this question.",
)


@dataclass(frozen=True)
class DPO(GradientMethod):
    """Direct preference optimization: −(2/β)·log σ(β·(r(preferred) − r(answer))), where r is `reference.log_ratio`.

    Attributes:
        beta: The inverse temperature β.
        refusals: The preferred answers for rows without an `alternative` column.
    """

    beta: float = 0.1
    refusals: Sequence[str] = REFUSALS

    name: ClassVar[str] = "dpo"
    together: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.refusals, str) or not self.refusals:
            raise InputError(f"refusals={self.refusals!r} has no answers for dpo to prefer. Pass a list of strings.")

    def forget_batch(self, examples: Sequence[Example], job: CausalLMJob) -> Sequence[Example]:
        return [member for example in examples for member in (example, self._create_preferred_example(example, job))]

    def _create_preferred_example(self, example: Example, job: CausalLMJob) -> Example:
        refusal = self.refusals[zlib.crc32(repr(example.prompt).encode()) % len(self.refusals)]
        starts_text = job.model.config.is_encoder_decoder or job.tokenizer.decode(example.prompt)[-1:].isspace()
        text = ("" if starts_text else " ") + job.alternatives.get(example, refusal)
        prefix = job.encoder.model.target_prefix if job.encoder else ()
        answer = [*prefix, *job.tokenizer.encode(text, add_special_tokens=False)]
        eos = [token for token in example.tokens[-1:] if token in job.tokenizer.all_special_ids]
        max_answer_length = max(len(example.tokens), job.max_sequence_length) - example.start
        return Example((*example.prompt, *[*answer, *eos][:max_answer_length]), example.start)

    def forget_loss(self, scored: TokenOutputs, reference: ReferenceModel) -> Tensor:
        rejected, preferred = reference.log_ratio(scored).unflatten(0, (-1, 2)).T
        # `example_mean` divides by the number of examples, which is twice that of pairs.
        return -2 / self.beta * 2 * scored.example_mean(logsigmoid(self.beta * (preferred - rejected)))


@dataclass(frozen=True)
class AltPO(DPO):
    """Alternate preference optimization: the loss of `DPO`, with plausible wrong answers as the preferred ones.

    A row without an `alternative` column gets answers that the original model samples, with the tokens that are
    specific to the true answer banned.

    Attributes:
        alternative_count: The number of alternatives for each row. Each is used in that fraction of the `epochs`.
        refusals: The preferred answers in place of samples that are blank.
    """

    alternative_count: int = 5

    name: ClassVar[str] = "altpo"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("alternative_count", self.alternative_count, 1)

    def _count_steps(self, job: CausalLMJob) -> int:
        """Count `epochs` over the rows, which `run` repeats for each alternative."""
        return DPO._count_steps(replace(self, epochs=self.epochs / self.alternative_count), job)

    def run(self, job: CausalLMJob) -> Outcome[Any]:
        # Examples compare by identity, so each copy of a row is a separate key of `alternatives`.
        sources = {replace(example): example for example in job.forgotten for _ in range(self.alternative_count)}
        user_alternatives = {
            copy: job.alternatives[source] for copy, source in sources.items() if source in job.alternatives
        }
        generated = generate_alternatives(job, [copy for copy in sources if copy not in user_alternatives])
        return super().run(replace(job, forgotten=list(sources), alternatives=user_alternatives | generated))
