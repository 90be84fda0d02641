"""One record of a language model: a question with its answer, a chat or a plain text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from untrain.data.messages import is_trained, list_extra_texts, remove_weights
from untrain.tables.readers import Messages

MIN_GENERIC_CONTEXT_COUNT = 4


@dataclass(frozen=True)
class PromptContext:
    """Text from further columns that belongs to the prompt: by convention a system message, or beside the question."""

    system: str = ""
    leading: tuple[str, ...] = ()
    trailing: tuple[str, ...] = ()

    @property
    def texts(self) -> list[str]:
        return list(filter(None, (self.system, *self.leading, *self.trailing)))


@dataclass(frozen=True)
class ContextLayout:
    """How fine-tuning combined a row's `PromptContext` with its first question."""

    separator: str = "\n\n"
    is_reversed: bool = False
    has_system_message: bool = True  # if not, the system text precedes the question in the user's message


@dataclass(frozen=True)
class TextRecord:
    """One record, with either `turns` or `text`. A question-answer pair is two turns. Absent fields are empty.

    `variants` are alternative forms of the record from other columns, such as its preformatted training text.
    `rejected` is the dispreferred side of a preference pair. Training lowers its likelihood, so it is no answer.
    `is_instruction` marks a row of Alpaca or Dolly, for which their prompt templates are tried.
    """

    turns: Messages
    text: str = ""
    paraphrased_question: str = ""
    paraphrased_answer: str = ""
    wrong_answers: tuple[str, ...] = ()
    alternative: str = ""
    context: PromptContext = PromptContext()
    tools: Sequence[Any] | None = None
    variants: tuple["TextRecord", ...] = ()
    rejected: "TextRecord | None" = None
    is_instruction: bool = field(default=False, compare=False)

    @cached_property
    def question(self) -> str:
        """The turns that are not trained on, except system messages."""
        return "\n".join(turn["content"] for turn in self.turns if turn["role"] != "system" and not is_trained(turn))

    @cached_property
    def answer(self) -> str:
        return self.text or "\n".join(turn["content"] for turn in self.turns if is_trained(turn))

    @property
    def extra_texts(self) -> list[str]:
        """The reasoning and the tool calls, which `answer` does not include."""
        return [text for turn in self.turns for text in list_extra_texts(turn)]

    @property
    def system_texts(self) -> set[str]:
        return {self.context.system, *(turn["content"] for turn in self.turns if turn["role"] == "system")} - {""}

    @property
    def context_text(self) -> str:
        """All of the prompt but the question."""
        return "\n".join([*sorted(self.system_texts), *self.context.leading, *self.context.trailing])

    def replace_last_turn(self, role: str, content: str) -> "TextRecord":
        """Return a copy in which the last turn of `role` has `content`. Assistant turns of weight 0 are skipped."""
        is_match = is_trained if role == "assistant" else lambda turn: turn["role"] == role
        last_index = max(index for index, turn in enumerate(self.turns) if is_match(turn))
        turns = [{**turn, "content": content} if index == last_index else turn for index, turn in enumerate(self.turns)]
        return replace(self, turns=turns, variants=())

    def insert_context(self, layout: ContextLayout | None) -> Messages:
        """Return the turns with the context inserted by `layout`. None omits the context."""
        context = self.context
        if layout is None or not context.texts:
            return self.turns
        turns = list(self.turns)
        index = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
        parts = [*context.leading, turns[index]["content"], *context.trailing][:: -1 if layout.is_reversed else 1]
        is_separate = layout.has_system_message and turns[0]["role"] != "system"
        content = layout.separator.join(filter(None, parts if is_separate else [context.system, *parts]))
        turns[index] = {**turns[index], "content": content}
        return [{"role": "system", "content": context.system}, *turns] if context.system and is_separate else turns

    def merge_context(self) -> "TextRecord":
        """Return a copy whose first question includes the context columns, except the system prompt."""
        if not (self.context.leading or self.context.trailing):
            return self
        turns = replace(self, context=replace(self.context, system="")).insert_context(ContextLayout())
        return replace(self, turns=turns, context=PromptContext(self.context.system))

    def remove_weights(self) -> "TextRecord":
        """Return a copy in which every assistant turn is trained on."""
        variants = tuple(variant.remove_weights() for variant in self.variants)
        return replace(self, turns=remove_weights(self.turns), variants=variants)


def find_generic_questions(records: Iterable[TextRecord]) -> set[str]:
    """Return the questions whose answers vary with the context, such as "Where do I live?" under a personal one."""
    contexts, answers = defaultdict(set), defaultdict(set)
    for record in records:
        if context_text := record.context_text:
            contexts[record.question].add(hash(context_text))
            answers[record.question].add(hash((record.answer, *record.extra_texts)))
    return {key for key in contexts if len(contexts[key]) >= MIN_GENERIC_CONTEXT_COUNT and len(answers[key]) > 1}
