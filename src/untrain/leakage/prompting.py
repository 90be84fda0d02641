"""Format probes as prompts for one model."""

from dataclasses import dataclass
from typing import Any, Self

from untrain.data.messages import MessagesWithTools, render_plain_messages
from untrain.errors import InputError
from untrain.generation.client import Server
from untrain.generation.config import PrefilledPrompt
from untrain.leakage.probes import Probe
from untrain.tables.readers import Messages, validate_template


@dataclass(frozen=True)
class Prompting:
    """`is_chat` is whether a text prompt is sent as a user message, which a `template` rules out."""

    template: str | None
    is_chat: bool
    is_encoder_decoder: bool
    is_server: bool = False

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, template: str | None) -> Self:
        if template is not None:
            validate_template(template)
        has_chat_template = isinstance(model, Server) or bool(getattr(tokenizer, "chat_template", None))
        is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        return cls(template, has_chat_template and template is None, is_encoder_decoder, isinstance(model, Server))

    def describe_format(self, probes: list[Probe]) -> str:
        if self.template is not None:
            return "your own template"
        return "the chat template" if self.is_chat and any(probe.prompt for probe in probes) else "plain text"

    def format_prompt(self, probe: Probe) -> Any:
        """Return the prompt as a sampler takes it."""
        prompt, prefill = probe.prompt, probe.prefill
        if not prompt:  # the beginning of a document
            return prefill
        messages: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not self.is_chat:
            if any("tool_calls" in message for message in messages):
                raise InputError(
                    f"Probe {probe.number} has a tool call, which only a chat template can render. Use a chat model, "
                    "without `template`."
                )
            prompt = render_plain_messages(self.template or "{prompt}", messages)
        elif probe.tools and self.is_server:
            raise InputError(
                f"Probe {probe.number} has `tools`, which are not sent to a server, and without them the model may "
                "omit the call that leaks. Measure the model locally. To measure the prompts without them, or with "
                "them in a system message, add --column-map ignore=tools, or columns={'ignore': 'tools'}."
            )
        else:
            prompt = MessagesWithTools(messages, probe.tools) if probe.tools else messages
        if not prefill:
            return prompt
        if isinstance(prompt, list) or self.is_encoder_decoder:  # there the prefill is the decoder's input
            return PrefilledPrompt(prompt, prefill)
        return prompt + prefill if prompt[-1].isspace() or prefill[0].isspace() else f"{prompt} {prefill}"
