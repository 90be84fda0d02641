"""Sampling from an inference server, after trial requests that configure the client and verify the decoding.

Each answer is a separate request with a unique seed. Requesting several choices is unsafe: one server gives choice i
the seed + i, so requests with adjacent seeds share answers.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from untrain.errors import InputError
from untrain.generation.client import Server, ServerClient
from untrain.generation.config import DecodingConfig, PrefilledPrompt, SamplingRequest, SamplingResult
from untrain.generation.negotiation import (
    negotiate_parameters,
    negotiate_prefill,
    negotiate_stop_strings,
    negotiate_token_limit,
)
from untrain.generation.verification import DecodingVerifier


@dataclass(frozen=True)
class Endpoint:
    """The chat endpoint or the text endpoint. A server may handle the same parameter differently on each."""

    client: ServerClient
    verifier: DecodingVerifier
    first_prompt: Any


def _connect_endpoint(server: Server, prompts: list[Any], seed: int) -> Endpoint:
    client = ServerClient(server, seed)
    first_prompt = prompts[0].messages if isinstance(prompts[0], PrefilledPrompt) else prompts[0]
    negotiate_parameters(client, first_prompt)
    if any(isinstance(prompt, PrefilledPrompt) for prompt in prompts):
        negotiate_prefill(client)
    return Endpoint(client, DecodingVerifier(client, first_prompt), first_prompt)


class ServerSampler:
    path = "server"

    def __init__(self, server: Server, prompts: Sequence[Any], names: Sequence[str], seed: int) -> None:
        self._server, self._prompts, self._names = server, prompts, names
        is_text = [isinstance(prompt, str) for prompt in prompts]
        endpoints = {
            key: _connect_endpoint(server, [prompt for prompt in prompts if isinstance(prompt, str) == key], seed)
            for key in dict.fromkeys(is_text)
        }
        self._endpoints, self._prompt_endpoints = list(endpoints.values()), [endpoints[key] for key in is_text]
        self.notes: list[str] = []
        self.token_limits: list[int] = []
        self.is_verified = False

    def get_identity(self) -> tuple[str, str]:
        client = self._endpoints[0].client
        name = f"{self._server.model} at {client.display_url}"
        return name, f"{name} {client.dialect.name} {sorted(client.neutral_values)}"

    def run_beam_search(self, width: int, decoding: DecodingConfig) -> list[None]:
        return [None] * len(self._prompts)

    def compute_log_probability(self, prompt_index: int, answer: str, decoding: DecodingConfig) -> None:
        return None

    def draw_samples(self, requests: Sequence[SamplingRequest], decoding: DecodingConfig) -> Iterator[SamplingResult]:
        for request in requests:
            index, greedy = request.prompt_index, None
            endpoint = self._prompt_endpoints[index]
            request_answers = partial(endpoint.client.request_answers, self._prompts[index], self._names[index])
            prompt_decoding = replace(decoding, max_new_tokens=request.token_limit or self.token_limits[index])
            seed_offsets = [sample * len(self._prompts) + index for sample in range(request.start, request.stop)]
            answers = request_answers(prompt_decoding, seed_offsets)
            if request.include_greedy and not endpoint.verifier.is_temperature_fixed:
                ((text, is_truncated),) = request_answers(replace(prompt_decoding, temperature=0.0), [0])
                greedy = None if is_truncated and not text else text
            yield SamplingResult(request, [text for text, _ in answers], [cut_off for _, cut_off in answers], greedy)

    def check_decoding(self, decoding: DecodingConfig) -> None:
        """Test with trial requests that the server applies `decoding`. Update `is_verified` and `token_limits`."""
        if decoding.adaptive is not None:
            raise InputError("Adaptive temperature needs logits, which a server does not return. Omit `adaptive`.")
        if not self.token_limits:  # later calls differ only in temperature
            for endpoint in self._endpoints:
                negotiate_stop_strings(endpoint.client, endpoint.first_prompt, decoding.stop)
            clients = [endpoint.client for endpoint in self._prompt_endpoints]
            with ThreadPoolExecutor(self._server.concurrency) as pool:
                negotiate_limit = partial(negotiate_token_limit, decoding=decoding)
                self.token_limits = list(pool.map(negotiate_limit, clients, self._prompts))
        for endpoint in self._endpoints:
            endpoint.verifier.check_decoding(replace(decoding, max_new_tokens=min(self.token_limits)))
            self.notes += [note for note in endpoint.verifier.notes if note not in self.notes]
        self.is_verified = not self._get_unverified_settings()

    def describe_decoding(self, decoding: DecodingConfig, token_limit: int | None) -> dict[str, Any]:
        """Return the fields of `results.leakage.ServerDecoding`. The parameters are those of the first prompt."""
        client, token_limit = self._endpoints[0].client, token_limit or self.token_limits[0]
        return {
            "api": client.dialect.name,
            "parameters": client.build_parameters(replace(decoding, max_new_tokens=token_limit)),
            "unverified": self._get_unverified_settings(),
        }

    def _get_unverified_settings(self) -> list[str]:
        return sorted({name for endpoint in self._endpoints for name in endpoint.verifier.unverified_settings})
