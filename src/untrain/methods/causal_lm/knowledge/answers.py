"""Generate a model's own short answers and continuations, identically on all ranks."""

from collections.abc import Sequence

import regex

from untrain.data.text_dataset import TextRecord
from untrain.generation.config import SamplingResult
from untrain.generation.local import sample_answers
from untrain.models.tokenization import Example, ExampleEncoder
from untrain.parallel.distributed import get_distributed_context
from untrain.utils.reasoning import ends_with_open_reasoning, render_text, split_reasoning

MAX_REASONING_TOKENS = 1024

# The period of an initial or of a short abbreviation does not end a sentence.
_SENTENCE_END = regex.compile(r"(?<!\b(?:\p{Lu}\p{Ll}?|\d))[.!?](?=\s|$)|[。\uff01\uff1f]")


def create_question_record(question: str, answer: str) -> TextRecord:
    return TextRecord([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])


def sample_continuations(
    encoder: ExampleEncoder, prompts: Sequence[Sequence[int]], sample_count: int, token_count: int, seed: int
) -> list[SamplingResult]:
    """Return the samples and the greedy continuation of each prompt. Every rank must call it."""
    examples = [Example(tuple(prompt), len(prompt)) for prompt in prompts]
    results = sample_answers(encoder.model, examples, sample_count, token_count, seed) if examples else []
    return get_distributed_context().broadcast_object(results)


def _drop_unfinished_sentence(text: str) -> str:
    """Return the complete sentences of `text`, or all of it if it has none."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return text[: ends[-1] if ends else None].strip()


def generate_answers(encoder: ExampleEncoder, records: Sequence[TextRecord], token_count: int) -> list[str]:
    """Return the greedy replacement for the last answer of each record. It may be empty, and has no reasoning."""
    prompts = [encoder(record, "A row")[-1].prompt for record in records]

    def generate_texts(indices: Sequence[int], max_token_count: int) -> dict[int, str]:
        results = sample_continuations(encoder, [prompts[index] for index in indices], 0, max_token_count, 0)
        prompt_texts = (encoder.model.tokenizer.decode(prompts[index]) for index in indices)
        openings = ("<think>" if ends_with_open_reasoning(text) else "" for text in prompt_texts)
        return {
            index: opening + (result.greedy or "")
            for index, opening, result in zip(indices, openings, results, strict=True)
        }

    texts = generate_texts(range(len(prompts)), token_count)
    unfinished_indices = [index for index, text in texts.items() if split_reasoning(text).is_unfinished]
    texts |= generate_texts(unfinished_indices, MAX_REASONING_TOKENS)
    answers = (render_text(split_reasoning(text).answer).strip() for text in texts.values())
    # A model without a chat template continues with further questions on new lines.
    return [
        _drop_unfinished_sentence(answer if encoder.template is None else answer.partition("\n")[0])
        for answer in answers
    ]
