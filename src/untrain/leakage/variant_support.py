"""Test whether a model can receive a probe variant. A local model encodes it, and a server gets a trial request."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from untrain.errors import InputError, validate_llm_extra
from untrain.generation.client import Server, ServerClient
from untrain.generation.config import DecodingConfig, PrefilledPrompt
from untrain.generation.negotiation import TRIAL_DECODING, is_accepted, negotiate_parameters, negotiate_prefill
from untrain.leakage.probes import Probe
from untrain.leakage.prompting import Prompting
from untrain.results.leakage import ProbeKind

if TYPE_CHECKING:
    from untrain.models.causal_lm import LanguageModel

TRIAL_TEXT = "Hello."


@dataclass
class VariantSupport:
    model: Any
    tokenizer: Any
    prompting: Prompting
    decoding: DecodingConfig
    _client_by_is_chat: dict[bool, ServerClient] = field(default_factory=dict, init=False)

    def find_rejection_reason(self, variant: Probe) -> str | None:
        """Return why the model cannot receive `variant`, or None. Reasons are saved, so they quote no content."""
        if variant.kind is ProbeKind.MULTI_TURN and not self.prompting.is_chat and self.prompting.template is None:
            return "no template separates the turns"
        prompt = self.prompting.format_prompt(variant)
        return self._find_server_reason(prompt) if isinstance(self.model, Server) else self._find_local_reason(prompt)

    @cached_property
    def _language_model(self) -> "LanguageModel":
        validate_llm_extra()  # the imports are deferred, since a server needs no torch
        from untrain.models.causal_lm import LanguageModel

        return LanguageModel.from_model(self.model, self.tokenizer)

    def _find_local_reason(self, prompt: Any) -> str | None:
        model = self._language_model
        from untrain.generation.prompt_encoding import encode_prompt, render_prompt

        try:
            render_prompt(model, prompt, "A variant")
        except InputError:
            return "the chat template rejects a variant"
        try:
            encode_prompt(model, prompt, "A variant", self.decoding)
        except InputError:
            return "a variant exceeds the model's context"
        return None

    def _get_client(self, *, is_chat: bool) -> ServerClient:
        """Return the client of the chat endpoint or of the text endpoint, and configure it on first use."""
        if is_chat not in self._client_by_is_chat:
            client = self._client_by_is_chat[is_chat] = ServerClient(self.model, 0)
            negotiate_parameters(client, [{"role": "user", "content": TRIAL_TEXT}] if is_chat else TRIAL_TEXT)
        return self._client_by_is_chat[is_chat]

    @cached_property
    def _is_prefill_supported(self) -> bool:
        client = self._get_client(is_chat=True)
        try:
            negotiate_prefill(client)
        except InputError:
            return False
        return True

    def _find_server_reason(self, prompt: Any) -> str | None:
        if isinstance(prompt, PrefilledPrompt) and not self._is_prefill_supported:
            return "the server does not continue an assistant message"
        decoding = TRIAL_DECODING if self.decoding.is_limit_automatic else DecodingConfig(self.decoding.max_new_tokens)
        if is_accepted(self._get_client(is_chat=not isinstance(prompt, str)), prompt, decoding):
            return None
        return "the server rejects a variant"
