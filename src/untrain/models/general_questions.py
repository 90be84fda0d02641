"""The built-in general questions, tokenized for one model."""

from collections.abc import Sequence
from dataclasses import dataclass

from untrain.data.general_questions import GeneralQuestion, Part, select_unrelated_questions
from untrain.models.tokenization import Example, ExampleEncoder, TokenizedDataset


@dataclass(frozen=True)
class EncodedQuestion:
    """`example.tokens[key_start:key_stop]` are the tokens of the question's key."""

    question: GeneralQuestion
    example: Example
    key_start: int
    key_stop: int

    @property
    def key_example(self) -> Example:
        """The example that scores the key alone, given the question and the beginning of the answer."""
        return Example(self.example.tokens[: self.key_stop], self.key_start)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split()).casefold()


def _encode_question(encoder: ExampleEncoder, question: GeneralQuestion) -> EncodedQuestion | None:
    """Return None if the question exceeds the context window, or the tokenizer cannot represent its answer."""
    try:
        decoded_key = encoder.model.decode([encoder.model.tokenize(question.key)])[0]
        if _remove_whitespace(decoded_key) != _remove_whitespace(question.key):
            return None
        (example,) = encoder(question.to_record(), "A general question")
    except Exception:  # a word-level tokenizer without an unknown token raises a bare Exception
        return None
    first_index = example.start if question.question else 0
    stops = range(first_index + 1, len(example.tokens) + 1)
    texts = list(map(_remove_whitespace, encoder.model.decode([example.tokens[first_index:stop] for stop in stops])))

    def find_stop(text: str) -> int | None:
        return next(
            (stop for stop, prefix in zip(stops, texts, strict=True) if _remove_whitespace(text) in prefix), None
        )

    first_stop, last_stop = find_stop(question.prefix + question.key[0]), find_stop(question.prefix + question.key)
    if first_stop is None or last_stop is None:
        return None
    return EncodedQuestion(question, example, first_stop - 1, last_stop)


def encode_general_questions(part: Part, forget_set: TokenizedDataset) -> list[EncodedQuestion]:
    """Return the questions of `part` that are unrelated to `forget_set`, and that its encoder can represent."""
    questions = select_unrelated_questions(part, forget_set.records)
    return list(filter(None, (_encode_question(forget_set.encoder, question) for question in questions)))


def to_dataset(questions: Sequence[EncodedQuestion], encoder: ExampleEncoder) -> TokenizedDataset:
    records = [encoded.question.to_record() for encoded in questions]
    return TokenizedDataset(records, [[encoded.example] for encoded in questions], encoder)


def load_anchor_set(forget_set: TokenizedDataset) -> TokenizedDataset:
    """Return the general rows that a method may train on. With a small vocabulary there may be none."""
    return to_dataset(encode_general_questions("anchors", forget_set), forget_set.encoder)
