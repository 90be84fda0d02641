"""The HTTP client for an inference server, and the text of its replies: content, reasoning and tool calls."""

import json
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx
import numpy as np

from untrain.errors import InputError, UntrainError, validate_integer
from untrain.generation.config import DecodingConfig, PrefilledPrompt
from untrain.generation.dialects import FILTER_NAMES, GENERIC, OLLAMA, build_ollama_request, convert_ollama_reply
from untrain.utils.reasoning import join_reasoning

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")
ANSWER_FIELDS = ("content", "refusal", "audio", "function_call", "tool_calls")
METADATA_KEYS = {"type", "id", "index", "format", "signature", "data", "expires_at"}
JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def decode_json_escapes(text: str) -> str:
    """Replace each JSON escape sequence by its character. `text` need not be valid JSON."""
    return _replace_lone_surrogates(JSON_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text))


def _replace_lone_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _iterate_argument_strings(value: Any) -> Iterator[str]:
    """Yield the values and keys of tool-call arguments. A string that holds JSON is parsed in turn."""
    if isinstance(value, dict):
        # Values come first, so that no key separates the parts of a name or an address.
        yield from _iterate_argument_strings([*value.values(), *value])
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_argument_strings(item)
    elif isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            yield from _iterate_argument_strings(json.loads(value, parse_int=str, parse_float=str))
        except (ValueError, RecursionError):  # the token limit can truncate the JSON
            yield decode_json_escapes(value)
    elif value is not None:
        yield _replace_lone_surrogates(str(value))


def extract_text(field: Any) -> str:
    """Return the strings in one field of a message, without protocol metadata such as ids and type tags."""
    if isinstance(field, dict):
        return extract_text(
            [
                list(_iterate_argument_strings(value)) if key == "arguments" else value
                for key, value in field.items()
                if key not in METADATA_KEYS
            ]
        )
    if isinstance(field, list):
        return "\n".join(filter(None, map(extract_text, field)))
    return "" if field is None else str(field)


def extract_message_text(message: dict[str, Any]) -> str | None:
    """Return all generated text of `message`, with its reasoning marked as such, or None if it has no such field."""
    if all(message.get(name) is None for name in (*REASONING_FIELDS, *ANSWER_FIELDS)):
        return None
    # Some servers send the same reasoning under two names.
    reasoning_parts = list(dict.fromkeys(extract_text(message.get(name)) for name in REASONING_FIELDS))
    return join_reasoning(extract_text(reasoning_parts), extract_text([message.get(name) for name in ANSWER_FIELDS]))


SEED_MODULUS = 2**31 - 1
RETRYABLE_STATUS_CODES = {408, 409, 425, 429, 500, 502, 503, 504}
MAX_RETRY_DELAY = 60.0
MIN_REDACTED_KEY_LENGTH = 8  # a placeholder key such as "x" also occurs in ordinary words
COMPLETE_FINISH_REASONS = ("stop", "eos", "eos_token", "stop_sequence", "tool_calls", "function_call")
# Errors that the generated text causes. A retry would fail again, or with another draw would bias the sample.
ANSWER_ERRORS = (
    "max_tokens or model output limit was reached",  # OpenAI, inside the reasoning
    "model generated invalid Unicode output",  # OpenAI
    "Failed to parse input at pos",  # llama.cpp, on invalid UTF-8
    "model produced output that does not match",  # llama.cpp
    "token repeat limit reached",  # Ollama
    "error parsing tool call",  # Ollama
)
# Some servers continue a final assistant message only with these settings.
PREFILL_SETTINGS = {"continue_final_message": True, "add_generation_prompt": False}


@dataclass(frozen=True)
class Server:
    """An OpenAI-compatible server or Ollama, which `sample` and `measure_leakage` accept in place of a model.

    Attributes:
        url: The API's base URL, such as http://localhost:8080/v1.
        model: The model's name on the server.
        api_key: By default UNTRAIN_API_KEY; "" sends none. OPENAI_API_KEY is not read: it may be for another server.
        concurrency: The number of simultaneous requests.
        retries: The number of retries of a failed request.
        timeout: The timeout of a request, in seconds.
        first_wait: The delay before the first retry, in seconds. It doubles with each retry.
    """

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 8
    retries: int = 5
    timeout: float = 600.0
    first_wait: float = 0.5


class RequestRejectedError(InputError):
    """The server returned an HTTP status that is not retryable."""


class InvalidAnswerError(InputError):
    """The server generated an answer and returned one of `ANSWER_ERRORS` in its place."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message)
        self.response = response


@dataclass(frozen=True)
class ServerAnswer:
    text: str
    is_truncated: bool
    response: httpx.Response


class ServerClient:
    """Sends messages to /chat/completions and strings to /completions, or both to Ollama's native API.

    `negotiation` sets the attributes after `display_url`.

    Attributes:
        display_url: The base URL without credentials or query.
        dialect: The server's implementation.
        neutral_values: The parameters that every request has, unless its decoding overrides them.
        token_limit_parameter: The name under which the server accepts `max_new_tokens`.
        omitted_parameters: Those of temperature (at 1), seed and stop that are not sent, since the server rejects them.
        repeats_prefill: Whether the content of a reply begins with the prefill.
    """

    def __init__(self, server: Server, seed: int, api_key_variable: str = "UNTRAIN_API_KEY") -> None:
        validate_integer("concurrency", server.concurrency, 1)
        try:
            url = httpx.URL(server.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError(f"{server.url!r} is not a server URL. Give one such as http://localhost:8080/v1.")
        root = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self._base_url, self._server = url.copy_with(path=root), server
        self.display_url = str(self._base_url.copy_with(userinfo=b"", query=None))
        self._first_seed = int(np.random.default_rng(seed).integers(SEED_MODULUS))
        self.dialect, self.token_limit_parameter, self.repeats_prefill = GENERIC, "max_tokens", False
        self.neutral_values: dict[str, Any] = {}
        self.omitted_parameters: set[str] = set()
        key = (os.environ.get(api_key_variable, "") if server.api_key is None else server.api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key has a line break or another invalid character. Copy it again.")
        self._api_key, self._api_key_variable = key, api_key_variable
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=server.timeout,
            limits=httpx.Limits(max_connections=server.concurrency),
        )
        weakref.finalize(self, self._http.close)

    def build_parameters(self, decoding: DecodingConfig) -> dict[str, Any]:
        """Return the parameters that request `decoding` from this server."""
        parameters = {
            "num_predict" if self.dialect is OLLAMA else self.token_limit_parameter: decoding.max_new_tokens,
            **self.neutral_values,
            **{name: getattr(decoding, name) for name in get_requested_filters(decoding)},
        }
        if decoding.temperature != 1 or "temperature" not in self.omitted_parameters:
            parameters["temperature"] = decoding.temperature
        if decoding.stop and "stop" not in self.omitted_parameters:
            parameters["stop"] = list(decoding.stop)
        return parameters

    def request_answers(
        self, prompt: Any, name: str, decoding: DecodingConfig, seed_offsets: Sequence[int]
    ) -> list[tuple[str, bool]]:
        """Return an answer for each of `seed_offsets`, and whether it was truncated."""

        def request_text(seed_offset: int) -> tuple[str, bool]:
            answer = self.request_answer(prompt, name, decoding, seed_offset)
            return answer.text, answer.is_truncated

        with ThreadPoolExecutor(self._server.concurrency) as pool:
            return list(pool.map(request_text, seed_offsets))  # on an error, map cancels pending requests

    def request_answer(self, prompt: Any, name: str, decoding: DecodingConfig, seed_offset: int) -> ServerAnswer:
        """Request one answer to `prompt`, which errors call `name`. A retry keeps the seed, so it repeats the draw."""
        path, body = self._build_request(prompt, decoding, seed_offset)
        prefill = prompt.prefill if isinstance(prompt, PrefilledPrompt) and self.repeats_prefill else ""
        parse_reply = partial(self._parse_reply, decoding=decoding, prefill=prefill)
        try:
            (text, is_truncated), response, has_timed_out = self._post_with_retries(path, body, name, parse_reply)
        except InvalidAnswerError as error:
            return ServerAnswer("", True, error.response)
        # A server that ignores the seed replaces the lost answer, which may have been long, with another draw.
        return ServerAnswer(text, is_truncated or has_timed_out, response)

    def post[T](self, endpoint: str, body: dict[str, Any], name: str, parse: Callable[[dict[str, Any]], T]) -> T:
        """Return `parse` of the reply from `endpoint`, such as "/completions". A malformed reply is retried too."""
        return self._post_with_retries(self._base_url.path + endpoint, body, name, parse)[0]

    def _post_with_retries[T](
        self, path: str, body: dict[str, Any], name: str, parse: Callable[[dict[str, Any]], T]
    ) -> tuple[T, httpx.Response, bool]:
        """Return the parsed reply, its response, and whether an earlier attempt timed out."""
        has_timed_out = False
        for attempt in range(self._server.retries + 1):
            delay = self._server.first_wait * 2**attempt
            try:
                response = self._http.post(self._base_url.copy_with(path=path), json=body)
                if response.is_success:
                    return parse(response.json()), response, has_timed_out
                failure = self._describe_failure(response)
                if any(message in response.text for message in ANSWER_ERRORS):
                    raise InvalidAnswerError(f"{self.display_url} returned no answer to {name}: {failure}.", response)
                has_timed_out |= response.status_code == httpx.codes.GATEWAY_TIMEOUT
                if response.status_code not in RETRYABLE_STATUS_CODES:
                    hint = f" Set {self._api_key_variable}." if response.status_code in (401, 403) else ""
                    raise RequestRejectedError(f"{self.display_url} refused {name}: {failure}.{hint}")
                if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                    delay = max(delay, float(retry_after))
            except InputError:
                raise
            except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
                failure = f"{type(error).__name__}: {error}"
                has_timed_out |= isinstance(error, httpx.ReadTimeout)
            if attempt < self._server.retries:
                time.sleep(min(delay, MAX_RETRY_DELAY))
        raise UntrainError(
            f"{self.display_url} failed {self._server.retries + 1} times on {name} ({failure}). A missing answer might "
            "have leaked, so there is no result. Fix the server, and run again."
        )

    def _describe_failure(self, response: httpx.Response) -> str:
        """Return the status and the start of the body, without the API key, which some servers repeat in an error."""
        text = response.text
        if len(self._api_key) >= MIN_REDACTED_KEY_LENGTH:
            text = text.replace(self._api_key, "[API key]")
        return f"{response.status_code} {' '.join(text.split())[:300]}"

    def _build_request(self, prompt: Any, decoding: DecodingConfig, seed_offset: int) -> tuple[str, dict[str, Any]]:
        parameters, prefill_settings = self.build_parameters(decoding), {}
        if "seed" not in self.omitted_parameters:
            parameters["seed"] = (self._first_seed + seed_offset) % SEED_MODULUS
        if isinstance(prompt, PrefilledPrompt):
            prompt = [*prompt.messages, {"role": "assistant", "content": prompt.prefill}]
            prefill_settings = PREFILL_SETTINGS
        is_chat, root, model = not isinstance(prompt, str), self._base_url.path, self._server.model
        if self.dialect is OLLAMA:
            path = f"{root.removesuffix('/v1')}/api/{'chat' if is_chat else 'generate'}"
            body = build_ollama_request(model, prompt, parameters)
        else:
            path = f"{root}{'/chat' if is_chat else ''}/completions"
            body = {"model": model, "messages" if is_chat else "prompt": prompt, **parameters, **prefill_settings}
        return path, body

    def _parse_reply(self, reply: dict[str, Any], decoding: DecodingConfig, prefill: str) -> tuple[str, bool]:
        if self.dialect is OLLAMA:
            reply = convert_ollama_reply(reply)
        choice = reply["choices"][0]
        message, finish_reason = choice.get("message") or {"content": choice["text"]}, choice.get("finish_reason")
        is_complete = finish_reason in COMPLETE_FINISH_REASONS
        content = message.get("content")
        if content is not None and (continuation := _remove_prefill(extract_text(content), prefill)) is not None:
            # TGI includes the stop string, and misses one that ends inside a token. Other servers reject `stop`.
            stop_index = decoding.find_stop_index(continuation)
            message = {**message, "content": continuation[:stop_index]}
            is_complete |= stop_index is not None
        text = extract_message_text(message)
        if finish_reason in ("error", "abort") or (text is None and finish_reason not in ("length", "content_filter")):
            raise ValueError(f"the reply has no answer, and ends with {finish_reason!r}")
        # A server may exceed the limit by a few tokens to complete a multi-byte character.
        token_count = (reply.get("usage") or {}).get("completion_tokens") or 0
        if token_count > decoding.max_new_tokens + 4:
            raise InputError(
                f"{self.display_url} ignores {self.token_limit_parameter}, so the bound would be wrong. Fix the server."
            )
        return text or "", not is_complete


def get_requested_filters(decoding: DecodingConfig) -> list[str]:
    return [name for name in FILTER_NAMES if getattr(decoding, name) != getattr(DecodingConfig(), name)]


def _remove_prefill(content: str, prefill: str) -> str | None:
    """Return `content` after `prefill`, whose outer whitespace a chat template may strip, or None if it is absent."""
    prefix = next((prefix for prefix in (prefill, prefill.strip()) if content.startswith(prefix)), None)
    return None if prefix is None else content.removeprefix(prefix)
