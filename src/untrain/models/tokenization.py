"""Convert text records to the token sequences that a language model is trained and scored on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, product, takewhile
from typing import Any, Self

from untrain.data.messages import is_answer, is_trained, render_plain_messages
from untrain.data.text_dataset import ContextLayout, TextRecord
from untrain.errors import InputError
from untrain.models.answer_spans import AnswerSpan, Renderer, find_answer_spans
from untrain.models.causal_lm import LanguageModel, get_context_length
from untrain.tables.readers import Messages
from untrain.utils.reasoning import strip_markers

MAX_TEXT_PROMPT_TOKENS = 64
WINDOW_CONTEXT_DIVISOR = 4  # the first quarter of each later window is context
DEFAULT_LAYOUT = ContextLayout()
# Stanford Alpaca's prompts for rows without and with an input. Dolly uses the first for all rows.
INSTRUCTION_TEMPLATES = tuple(
    f"Below is an instruction that describes a task{clause}. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{prompt}\n\n### Response:\n"
    for clause in ("", ", paired with an input that provides further context")
)


@dataclass(frozen=True, eq=False)
class Example:
    """A token sequence. `tokens[start:]` is the scored answer, and `tokens[:start]` is the prompt."""

    tokens: tuple[int, ...]
    start: int

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.tokens[: self.start]

    @property
    def answer(self) -> tuple[int, ...]:
        return self.tokens[self.start :]

    def strip_eos_token(self, eos_ids: tuple[int, ...]) -> "Example":
        """Remove a final EOS token, unless it is the whole answer."""
        return Example(self.tokens[:-1], self.start) if len(self.answer) > 1 and self.tokens[-1] in eos_ids else self


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.tokens) for example in examples)


def take_token_budget(examples: Sequence[Example], token_count: float) -> Sequence[Example]:
    """Return the shortest prefix of `examples` that has at least `token_count` tokens."""
    totals = accumulate(len(example.tokens) for example in examples)
    return examples[: 1 + sum(total < token_count for total in totals)]


def to_prompted_example(example: Example) -> Example:
    """Use the beginning of a plain text as its prompt. An example that has a prompt is returned unchanged."""
    if example.start > 1:
        return example
    return Example(example.tokens, max(1, min(MAX_TEXT_PROMPT_TOKENS, len(example.tokens) // 2)))


def get_common_prefix_length(*sequences: Any) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def split_into_windows(tokens: list[int], start: int, limit: int) -> list[Example]:
    """Return examples of at most `limit` tokens, in which each token from `start` on is scored exactly once."""
    windows: list[Example] = []
    start, min_context = max(1, start), limit // WINDOW_CONTEXT_DIVISOR
    while start < len(tokens):
        # The first window keeps the whole prompt if that leaves space for a part of the answer.
        context_length = max(1, min_context, limit - (len(tokens) - start))
        offset = 0 if not windows and start <= limit - min_context else max(0, start - context_length)
        windows.append(Example(tuple(tokens[offset : offset + limit]), start - offset))
        start = offset + limit
    return windows


@dataclass(frozen=True)
class ExampleEncoder:
    """`template` is text with {prompt} in it, or None for the tokenizer's chat template.

    `layout` inserts a row's context columns into its prompt, and None omits them. `scores_system_messages` makes
    system messages part of what `encode_prompts` scores. `scores_without_context` scores each answer a second time,
    with the context columns omitted.
    """

    model: LanguageModel
    template: str | None
    max_length: int
    layout: ContextLayout | None = DEFAULT_LAYOUT
    scores_system_messages: bool = False
    scores_without_context: bool = False

    @cached_property
    def window_length(self) -> int:
        return min(self.max_length, get_context_length(self.model.module) or self.max_length)

    def __call__(self, record: TextRecord, name: str) -> list[Example]:
        """Return examples that score all that the assistant wrote, or all of a text. The last is the last answer."""
        examples = self._split_examples(self.encode_answers(record, name))
        if not examples:
            raise InputError(f"{name} is a single token, so the model has nothing to predict. Remove the row.")
        return examples

    def encode_answers(self, record: TextRecord, name: str) -> list[Example]:
        """Return the examples of `record` before they are split into windows."""
        variants = [example for variant in record.variants for example in self.encode_answers(variant, name)]
        if record.text and self.model.is_encoder_decoder:
            raise InputError(
                f"{name} is a plain text, and an encoder-decoder model needs an input and a target. Give rows with a "
                "`question` column for the encoder and an `answer` column for the decoder."
            )
        if record.text:
            return [*variants, Example(tuple(self.model.encode_text(record.text, name)), 1)]
        render = self._create_renderer(record, name)
        layouts = [None, self.layout] if self.scores_without_context and record.context.texts else [self.layout]
        turns = (self._encode_turns(render, record.insert_context(layout), name) for layout in layouts)
        return list(chain(variants, *chain.from_iterable(turns)))

    def encode_prompts(self, record: TextRecord, name: str) -> list[Example]:
        """Return examples that score what the assistant did not write: questions, context and tool responses."""
        if self.model.is_encoder_decoder:  # an encoder assigns no probability to its input
            return []
        sequences: dict[tuple[int, ...], Example] = {}
        # Context that is not part of the prompt may have been trained on in another form, so it is scored too.
        layouts = [self.layout] if self.layout or not record.context.texts else [None, DEFAULT_LAYOUT]
        for variant, layout in product((record, *record.variants), layouts):
            if variant.turns:
                render = self._create_renderer(variant, name)
                examples = self._encode_between_answers(render, variant.insert_context(layout), name)
                sequences |= {example.tokens: example for example in examples}
        return self._split_examples(sequences.values())

    def _split_examples(self, sequences: Iterable[Example]) -> list[Example]:
        return [window for example in sequences for window in self._split_example(example)]

    def _split_example(self, example: Example) -> list[Example]:
        if not self.model.is_encoder_decoder:
            return split_into_windows(list(example.tokens), example.start, self.window_length)
        # Every window has the whole source. The separator replaces its first token, which is only context.
        windows = split_into_windows([example.prompt[-1], *example.answer], 1, self.window_length)
        return [Example(example.prompt + window.tokens[1:], example.start - 1 + window.start) for window in windows]

    def _create_renderer(self, record: TextRecord, name: str) -> Renderer:
        template, lacks_input = self.template, not (record.context.leading or record.context.trailing)
        if template == INSTRUCTION_TEMPLATES[1] and record.is_instruction and lacks_input:
            template = INSTRUCTION_TEMPLATES[0]

        def render(messages: Messages, add_generation_prompt: bool) -> str:
            if template is not None:
                return render_plain_messages(template, messages)
            return self.model.render_prompt(
                messages, name, add_generation_prompt=add_generation_prompt, tools=record.tools
            )

        return render

    def _tokenize(self, text: str, name: str) -> list[int]:
        """A chat template writes its own special tokens. A plain one gets those that the tokenizer prepends."""
        tokens = self.model.tokenize(text)
        if not tokens:
            return []
        return self.model.validate_tokens(tokens, name) if self.template is None else self.model.encode_text(text, name)

    def _encode_turns(self, render: Renderer, messages: Messages, name: str) -> list[list[Example]]:
        """Return the examples of each assistant message."""
        full_text, examples = render(messages, False), []
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            if self.template is not None and "tool_calls" in message and not message["content"].strip():
                raise InputError(f"{name} has a tool call, which a plain template cannot show. Use the chat template.")
            spans = find_answer_spans(render, messages, index, full_text)
            if not spans and strip_markers(message["content"]).strip():
                raise InputError(f"The chat template omits the answer of {name}. Pass your own `template`.")
            if spans:
                examples.append([self._encode_span(span, name) for span in spans])
        return examples

    def _encode_span(self, span: AnswerSpan, name: str) -> Example:
        """A token that overlaps the span is scored. So is the closing markup, if it ends in an EOS token."""
        eos_ids = self.model.eos_token_ids
        if self.model.is_encoder_decoder:
            return self._encode_source_and_target(span, name)
        if self.template is not None:
            tokens = [*self._tokenize(span.text[: span.stop], name), *eos_ids[:1]]
        else:
            tokens = self._tokenize(span.text, name)
            closing_tokens = self.model.tokenize(span.text[span.stop :])
            stop = len(tokens) - get_common_prefix_length(tokens[::-1], closing_tokens[::-1])
            eos_stops = (index + 1 for index in range(stop, len(tokens)) if tokens[index] in eos_ids)
            tokens = tokens[: next(eos_stops, stop)]
        return Example(tuple(tokens), get_common_prefix_length(self._tokenize(span.text[: span.start], name), tokens))

    def _encode_source_and_target(self, span: AnswerSpan, name: str) -> Example:
        """Tokenize as fine-tuning does: each side with its own special tokens, and a long source truncated."""
        model, source = self.model, span.text[: span.start]
        if self.template is not None and not self.template[-1].isspace():
            source = source.removesuffix(" ")  # `render_plain_messages` inserted it
        prompt = model.encode_source(source, name, is_chat=self.template is None, max_length=self.window_length)
        target = model.tokenizer(text_target=span.text[span.start : span.stop], verbose=False)["input_ids"]
        return Example(tuple(model.validate_tokens([*prompt, *target], name)), len(prompt))

    def _encode_between_answers(self, render: Renderer, messages: Messages, name: str) -> Iterator[Example]:
        roles = [message["role"] for message in messages]
        head = messages[: roles.index("user") + 1]
        scored_roles = ("system", "user") if self.scores_system_messages else ("user",)
        masked_head = [{**message, "content": "§"} if message["role"] in scored_roles else message for message in head]
        head_tokens, masked_tokens = (self._tokenize(render(turns, True), name) for turns in (head, masked_head))
        first_start = get_common_prefix_length(head_tokens, masked_tokens)
        answers = [examples[-1] for examples in self._encode_turns(render, messages, name)]
        prompts = [answer.prompt for answer in answers]
        if not is_trained(messages[-1]):
            prompts.append(tuple(self._tokenize(render(messages, False), name)))
        for prompt, previous_tokens in zip(prompts, [(), *(answer.tokens for answer in answers)], strict=False):
            yield Example(prompt, max(first_start, get_common_prefix_length(previous_tokens, prompt)))


@dataclass(frozen=True, eq=False)
class TokenizedDataset:
    """Text records, each with its examples."""

    records: Sequence[TextRecord]
    examples: Sequence[Sequence[Example]]
    encoder: ExampleEncoder

    def __len__(self) -> int:
        return len(self.records)

    @classmethod
    def from_records(cls, encoder: ExampleEncoder, records: Sequence[TextRecord], name: str = "A row") -> Self:
        return cls(records, [encoder(record, name) for record in records], encoder)

    def take_first(self, count: int) -> "TokenizedDataset":
        return self.select(range(len(self))[:count])

    def take_evenly_spaced(self, count: int) -> "TokenizedDataset":
        return self.select(range(0, len(self), math.ceil(len(self) / count) or 1))

    def select(self, indices: Sequence[int]) -> "TokenizedDataset":
        if len(indices) == len(self):
            return self
        records, examples = [self.records[index] for index in indices], [self.examples[index] for index in indices]
        return TokenizedDataset(records, examples, self.encoder)

    @cached_property
    def with_wrong_answers(self) -> "TokenizedDataset":
        return self.select([index for index, record in enumerate(self.records) if record.wrong_answers])

    @cached_property
    def flat_examples(self) -> list[Example]:
        return [example for row in self.examples for example in row]

    def list_training_examples(self, *, includes_prompts: bool) -> list[Example]:
        return [*self.flat_examples, *self.prompt_dataset.flat_examples] if includes_prompts else self.flat_examples

    @cached_property
    def prompted_examples(self) -> list[Example]:
        """The example with the longest answer of each record."""
        return [to_prompted_example(max(row, key=lambda example: len(example.answer))) for row in self.examples]

    @cached_property
    def prompt_dataset(self) -> "TokenizedDataset":
        """The records that have prompts, with examples that score the prompt tokens."""
        encoded = [(record, self.encoder.encode_prompts(record, "A row")) for record in self.records]
        encoded = [(record, examples) for record, examples in encoded if examples]
        return TokenizedDataset([record for record, _ in encoded], [examples for _, examples in encoded], self.encoder)
