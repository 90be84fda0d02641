"""`untrain.sample`: draw many independent answers to each prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from untrain.errors import InputError, validate_integer, validate_llm_extra
from untrain.generation.client import Server
from untrain.generation.config import DecodingConfig, Sampler, SamplingRequest, collect_results, validate_sample_count
from untrain.generation.remote import ServerSampler
from untrain.generation.token_limits import apply_token_limits
from untrain.parallel.ray import get_current_cluster
from untrain.utils.reasoning import render_text

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, repr=False)
class Samples(Sequence[list[str]]):
    """The result of `sample`: a sequence with the list of answers to each prompt.

    Attributes:
        texts: For each prompt, its n answers.
        cut_off: For each answer, whether it was truncated at the token limit.
        greedy: For each prompt, its greedy answer.
        beam: For each prompt, its beam-search answer, or None if there is none.
        decoding: The decoding settings.
        seed: The sampling seed.
        path: The backend: "prefix tree", "generate" or "server".
        notes: Warnings, such as the reason for a fallback to `generate()`.
    """

    texts: list[list[str]]
    cut_off: list[list[bool]]
    greedy: list[str | None]
    beam: list[str | None]
    decoding: DecodingConfig
    seed: int
    path: str
    notes: list[str]

    @overload
    def __getitem__(self, index: int) -> list[str]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[str]]: ...
    def __getitem__(self, index: int | slice) -> list[str] | list[list[str]]:
        return self.texts[index]

    def __len__(self) -> int:
        return len(self.texts)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each answer, with the columns `prompt` (an index from 0), `answer` and `cut_off`."""
        rows = [
            (index, answer, is_cut_off)
            for index, answers in enumerate(self.texts)
            for answer, is_cut_off in zip(answers, self.cut_off[index], strict=True)
        ]
        return pd.DataFrame(rows, columns=["prompt", "answer", "cut_off"])

    def __repr__(self) -> str:
        cut_count = sum(map(sum, self.cut_off))
        return (
            f"<{len(self.texts[0]):,} answers to each of {len(self):,} prompts, {cut_count:,} cut off, by {self.path}>"
        )


def create_sampler(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    noun: str,
    decodings: list[DecodingConfig],
    seed: int,
    memory: int | None,
) -> Sampler:
    """Validate the prompts, which messages call `noun`, and a server's decoding, before any sampling."""
    validate_integer("seed", seed, 0)
    if memory is not None:
        validate_integer("memory", memory, 1)
    names = [f"{noun} {number}" for number in range(1, len(prompts) + 1)]
    if isinstance(model, Server):
        sampler = ServerSampler(model, prompts, [name.lower() for name in names], seed)
        for decoding in dict.fromkeys(decodings):
            sampler.check_decoding(decoding)
        return sampler
    validate_llm_extra()  # the imports are deferred, since a server needs no torch
    from untrain.generation.local import ClusterSampler, LocalSampler
    from untrain.models.causal_lm import LanguageModel

    sampler_class = ClusterSampler if get_current_cluster() else LocalSampler
    language_model = LanguageModel.from_model(model, tokenizer)
    return sampler_class(language_model, prompts, names, decodings[0], seed, memory)


def sample(
    model: "nn.Module | Server",
    prompts: str | Iterable[Any],
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    n: int = 1024,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop: str | Sequence[str] = (),
    adaptive: float | None = None,
    beams: int = 0,
    seed: int = 0,
    memory: int | None = None,
) -> Samples:
    """Draw n independent answers to each prompt, and its greedy answer. The model runs once per distinct prefix.

    Args:
        model: A Hugging Face causal or encoder-decoder language model, a PEFT model of one, or an `untrain.Server`.
        prompts: Each is a string, used unchanged, or a list of messages, which goes through the chat template.
        tokenizer: The tokenizer of a local model.
        n: The number of samples per prompt.
        max_new_tokens: A hard limit on an answer's length. By default an answer runs to its end, up to 2,048 tokens
            or the model's context; if a prompt's trial answers do not end, its limit is 64 and a note says so.
        temperature: The sampling temperature. 0 is greedy decoding.
        top_k: Sample from this many most probable tokens. 0 disables the filter.
        top_p: The probability mass for nucleus sampling. 1 disables the filter.
        min_p: Drop tokens below this fraction of the top token's probability. 0 disables the filter.
        stop: An answer ends before the first occurrence of any of these strings.
        adaptive: Decode greedily while the mean probability of the top token is above this value, such as 0.9. This
            hides a leak at decoding time, and removes nothing from the weights.
        beams: The beam width for one additional beam-search answer per prompt. Below 2, none is generated.
        seed: The sampling seed.
        memory: The bytes that sampling may use beyond the weights: by default 2 GiB, or half of a GPU's free memory.

    Returns:
        The answers to each prompt.

    Raises:
        InputError: If a prompt or a setting is invalid, or a server ignores a requested setting.
        UntrainError: If the model's logits are not finite, or a request to a server fails after all retries.
    """
    validate_integer("n", n, 1)
    validate_integer("beams", beams, 0)
    decoding = DecodingConfig(max_new_tokens, temperature, top_k, top_p, min_p, stop, adaptive)  # type: ignore[arg-type]
    if isinstance(prompts, Mapping) or getattr(prompts, "ndim", 1) > 1:
        raise InputError(
            f"The prompts are a {type(prompts).__name__}, whose column names would be used as prompts. Pass one column."
        )
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        raise InputError("There are no prompts, so there is nothing to sample. Give at least one.")
    prompts = [prompts] if all(isinstance(turn, Mapping) and "role" in turn for turn in prompts) else prompts
    validate_sample_count(n, len(prompts), decoding.max_new_tokens, "The call", "Lower n")
    sampler = create_sampler(model, tokenizer, prompts, "Prompt", [decoding], seed, memory)
    requests = [SamplingRequest(index, 0, n, include_greedy=True) for index in range(len(prompts))]
    results = collect_results(sampler, apply_token_limits(sampler, requests, decoding), decoding)
    beam_answers = sampler.run_beam_search(beams, decoding) if beams > 1 else [None] * len(prompts)
    return Samples(
        texts=[list(map(render_text, result.texts)) for result in results],
        cut_off=[result.cut_off for result in results],
        greedy=[result.greedy and render_text(result.greedy) for result in results],
        beam=[text and render_text(text) for text in beam_answers],
        decoding=decoding,
        seed=seed,
        path=sampler.path,
        notes=[*decoding.notes, *sampler.notes],
    )
