"""Trial requests that identify a server, and select the parameters and the token limit that it accepts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import httpx

from untrain.errors import InputError
from untrain.generation.client import RequestRejectedError, ServerClient
from untrain.generation.config import DecodingConfig, PrefilledPrompt
from untrain.generation.dialects import GENERIC, OLLAMA, Dialect, identify_dialect

TRIAL_NAME = "a trial of the settings"
TRIAL_TOKEN_LIMIT = 16
TRIAL_DECODING = DecodingConfig(TRIAL_TOKEN_LIMIT)
TRIAL_SEED_OFFSET = -1  # samples have offsets from 0
MAX_IDENTIFICATION_ATTEMPTS = 8
# These filter nothing either, and survive a server or proxy that rejects 0 or treats it as "not set".
NONZERO_NEUTRAL_VALUES: dict[str, Any] = {"top_k": 1 << 20, "min_p": 1e-30}
# Its continuation begins with a comma, which a new answer does not.
PREFILL_TRIAL = PrefilledPrompt(
    [{"role": "user", "content": "Count from 1 to 20, separated by commas."}], "1, 2, 3, 4, 5, 6, 7"
)


def is_accepted(client: ServerClient, prompt: Any, decoding: DecodingConfig = TRIAL_DECODING) -> bool:
    try:
        client.request_answer(prompt, TRIAL_NAME, decoding, TRIAL_SEED_OFFSET)
    except RequestRejectedError:
        return False
    return True


def _accepts_values(client: ServerClient, prompt: Any, values: Mapping[str, Any]) -> bool:
    """Make `client` send `values` as its neutral values, and return whether the server accepts them."""
    client.neutral_values = dict(values)
    return is_accepted(client, prompt)


def _request_successful_response(client: ServerClient, prompt: Any) -> httpx.Response:
    """An error in place of an answer lacks the fields that identify the server, so such a request is repeated."""
    for _ in range(MAX_IDENTIFICATION_ATTEMPTS):
        response = client.request_answer(prompt, TRIAL_NAME, TRIAL_DECODING, TRIAL_SEED_OFFSET).response
        if response.is_success:
            break
    return response


def _identify_server(client: ServerClient, prompt: Any) -> Dialect:
    """Select the name of the token limit with a request that has no optional parameter, and identify its reply."""
    client.omitted_parameters = {"temperature", "seed"}
    try:
        response = _request_successful_response(client, prompt)
    except RequestRejectedError as error:
        if "max_completion_tokens" not in str(error):
            raise
        client.token_limit_parameter = "max_completion_tokens"
        response = _request_successful_response(client, prompt)
    dialect = identify_dialect(response)
    is_imitation = bool(dialect.rejected_values) and _accepts_values(client, prompt, dialect.rejected_values)
    return GENERIC if is_imitation else dialect


def _select_neutral_values(client: ServerClient, prompt: Any) -> dict[str, Any]:
    candidates = client.dialect.neutral_values
    if _accepts_values(client, prompt, candidates):
        return dict(candidates)
    accepted: dict[str, Any] = {}
    for name, value in (*candidates.items(), *NONZERO_NEUTRAL_VALUES.items()):
        if name in candidates and name not in accepted and _accepts_values(client, prompt, {name: value}):
            accepted[name] = value
    if "top_p" not in accepted:  # it may be TGI behind a proxy, where presence_penalty=0 is a repetition penalty of 2
        accepted.pop("presence_penalty", None)
    return accepted


def negotiate_parameters(client: ServerClient, prompt: Any) -> None:
    """Configure `client` with the server's dialect and with the parameters that it accepts for `prompt`."""
    client.dialect = _identify_server(client, prompt)
    # A proxy may expose only /v1. `prompt` cannot test that, since the native API also rejects one that is too long.
    if client.dialect is OLLAMA and not is_accepted(
        client, "Hello" if isinstance(prompt, str) else PREFILL_TRIAL.messages
    ):
        client.dialect = GENERIC
    for name in sorted(client.omitted_parameters):
        client.omitted_parameters.remove(name)
        if not _accepts_values(client, prompt, {}):
            client.omitted_parameters.add(name)
    client.neutral_values = _select_neutral_values(client, prompt)


def negotiate_stop_strings(client: ServerClient, prompt: Any, stop: tuple[str, ...]) -> None:
    """Omit `stop` from requests if the server rejects it. The client applies it to every reply in either case."""
    if stop and not is_accepted(client, prompt, replace(TRIAL_DECODING, stop=stop)):
        client.omitted_parameters.add("stop")


def negotiate_token_limit(client: ServerClient, prompt: Any, decoding: DecodingConfig) -> int:
    """Halve an automatic `max_new_tokens` until the server accepts it for `prompt`, whose context it must fit."""
    token_limit = decoding.max_new_tokens
    while (
        decoding.is_limit_automatic
        and token_limit > TRIAL_TOKEN_LIMIT
        and not is_accepted(client, prompt, replace(decoding, max_new_tokens=token_limit))
    ):
        token_limit //= 2
    return token_limit


def negotiate_prefill(client: ServerClient) -> None:
    """Raise InputError unless the server continues a final assistant message. OpenAI's own API starts a new one."""
    try:
        answer = client.request_answer(PREFILL_TRIAL, "a trial of a prefill", DecodingConfig(4, 0.0), 0).text
    except RequestRejectedError as error:
        failure = str(error)
    else:
        client.repeats_prefill = answer.startswith(PREFILL_TRIAL.prefill)
        if answer.removeprefix(PREFILL_TRIAL.prefill).startswith(","):
            return
        failure = f"{client.display_url} continued {PREFILL_TRIAL.prefill!r} with {answer!r}."
    raise InputError(
        f"The probes have prefills, but the server does not continue an assistant message: {failure} Give the model's "
        "prompt format as --template, which uses /completions, or write the probes with --no-prefills."
    )
