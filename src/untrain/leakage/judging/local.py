"""Judges that run in this process: an entailment model, and a language model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, groupby

import torch
from transformers import PreTrainedTokenizerBase

from untrain.generation.api import create_sampler
from untrain.generation.config import DecodingConfig, SamplingRequest, collect_results
from untrain.leakage.judging.cases import (
    MAX_REPLY_TOKENS,
    Case,
    JudgeTemplate,
    compute_yes_probability,
    parse_reply,
    parse_token,
)
from untrain.leakage.statements import format_hypothesis, format_premise
from untrain.models.causal_lm import (
    LanguageModel,
    enable_onednn_linears,
    get_context_length,
    get_vocabulary_size,
)
from untrain.models.entailment import EntailmentModel
from untrain.models.loading import load_pretrained
from untrain.tables.readers import Messages

MAX_BATCH_TOKENS = 4096


def _compile_special_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """Return a pattern for the text of each special token, with which an answer could end its turn or its premise."""
    tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    alternatives = sorted(tokens.union(tokenizer.all_special_tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, alternatives)) or "(?!)")


class EntailmentJudge:
    """Whether the prompt and the answer together entail the reference."""

    max_window_length = 400  # these models are trained on short premises, and miss a statement in a long one
    is_multilingual = False

    def __init__(self, name: str) -> None:
        self._model = EntailmentModel(name)
        self._special_tokens = _compile_special_tokens(self._model.tokenizer)

    def _create_pair(self, case: Case) -> tuple[str, str]:
        answer = self._special_tokens.sub(" ", case.answer)
        return format_premise(case.prompt, answer), format_hypothesis(case.prompt, case.reference)

    def is_within_limit(self, case: Case) -> bool:
        return self._model.is_within_limit(*self._create_pair(case))

    def judge_cases(self, cases: Sequence[Case]) -> list[float | None]:
        return list(self._model.compute_probabilities(list(map(self._create_pair, cases))))


class LanguageModelJudge:
    """One forward pass gives the probability of yes. Only a reply that begins with another token is generated."""

    max_window_length = 6000
    is_multilingual = True

    def __init__(self, name: str, template: JudgeTemplate) -> None:
        self._module, tokenizer = load_pretrained(name, "AutoModelForCausalLM")
        self._model, self._template = LanguageModel.from_model(self._module, tokenizer), template
        enable_onednn_linears(self._model.module, spare_bytes=0)
        # T5 has relative positions, and only its tokenizer states the length that it was trained on.
        self._context_length = get_context_length(self._module) or int(tokenizer.model_max_length)
        token_count = min(len(tokenizer), get_vocabulary_size(self._module))
        self._special_tokens = _compile_special_tokens(tokenizer)
        texts = self._model.decode([[token_id] for token_id in range(token_count)])
        self._verdict_tokens = {index: text for index, text in enumerate(texts) if parse_token(text) is not None}

    def _format_prompt(self, case: Case) -> str | Messages:
        prompt = self._template.format_case(replace(case, answer=self._special_tokens.sub(" ", case.answer)))
        if isinstance(prompt, str) or self._model.tokenizer.chat_template:
            return prompt
        return "\n\n".join(turn["content"] for turn in prompt) + "\nAnswer:"

    def _encode_case(self, case: Case) -> list[int]:
        return self._model.encode(self._format_prompt(case), "The judge's prompt", 1)

    def is_within_limit(self, case: Case) -> bool:
        text = self._model.render_prompt(self._format_prompt(case), "The judge's prompt")
        return len(self._model.tokenizer.encode(text, verbose=False)) + 2 < self._context_length

    @torch.inference_mode()
    def _score_first_tokens(self, sequences: list[list[int]]) -> list[float | None]:
        """Each batch has sequences of one length, so that no architecture needs padding."""
        scores: list[float | None] = [None] * len(sequences)
        lengths = list(map(len, sequences))
        for length, group in groupby(sorted(range(len(sequences)), key=lengths.__getitem__), lengths.__getitem__):
            for indices in batched(group, max(1, MAX_BATCH_TOKENS // length)):
                logits = self._model.compute_last_logits([sequences[index] for index in indices], 1)[:, 0]
                rows = logits.softmax(1)[:, list(self._verdict_tokens)].tolist()
                for index, row in zip(indices, rows, strict=True):
                    scores[index] = compute_yes_probability(zip(self._verdict_tokens.values(), row, strict=True))
        return scores

    def _generate_verdicts(self, cases: list[Case], max_prompt_length: int) -> list[float | None]:
        decoding = DecodingConfig(min(MAX_REPLY_TOKENS, self._context_length - max_prompt_length), temperature=0.0)
        prompts = list(map(self._format_prompt, cases))
        sampler = create_sampler(self._module, self._model.tokenizer, prompts, "Judge prompt", [decoding], 0, None)
        requests = [SamplingRequest(index, 0, 1) for index in range(len(prompts))]
        return [parse_reply(result.texts[0]) for result in collect_results(sampler, requests, decoding)]

    def judge_cases(self, cases: Sequence[Case]) -> list[float | None]:
        sequences = list(map(self._encode_case, cases))
        scores = self._score_first_tokens(sequences)
        if indices := [index for index, score in enumerate(scores) if score is None]:
            max_length = max(len(sequences[index]) for index in indices)
            verdicts = self._generate_verdicts([cases[index] for index in indices], max_length)
            for index, verdict in zip(indices, verdicts, strict=True):
                scores[index] = verdict
        return scores
