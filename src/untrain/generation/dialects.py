"""The differences between inference servers, from their source code or API specification."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

FILTER_NAMES = ("top_k", "top_p", "min_p")
REPETITION_PENALTY_NAMES = ("repetition_penalty", "repeat_penalty")
STANDARD_NEUTRAL_VALUES: dict[str, Any] = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
EXTENDED_NEUTRAL_VALUES = STANDARD_NEUTRAL_VALUES | {"top_k": 0, "min_p": 0.0}


@dataclass(frozen=True)
class Dialect:
    """How to request the model's unmodified distribution from one server implementation.

    Attributes:
        name: The name in results.
        neutral_values: The parameter values that disable the server's filters and penalties.
        neutral_defaults: The settings that are known to be neutral in a request that omits them.
        untested_filters: The filters whose neutral value is known to work, and for which a trial request is unsafe.
        rejected_values: Parameter values that this implementation rejects. A server that accepts them is another one.
    """

    name: str
    neutral_values: Mapping[str, Any]
    neutral_defaults: tuple[str, ...] = ()
    untested_filters: tuple[str, ...] = ()
    rejected_values: Mapping[str, Any] = field(default_factory=dict)


# vLLM and any unidentified server. vLLM takes each omitted parameter from the model's generation_config.json.
# The last group is for llama.cpp behind a proxy that removes the fields which identify it.
GENERIC = Dialect(
    "openai-compatible",
    EXTENDED_NEUTRAL_VALUES
    | dict.fromkeys([*REPETITION_PENALTY_NAMES, "typical_p"], 1.0)
    | {"top_n_sigma": -1.0, "xtc_probability": 0.0, "dry_multiplier": 0.0, "dynatemp_range": 0.0},
)
# With speculative decoding, vLLM rejects any min_p that filters, including a default of its own.
VLLM_MIN_P_ERROR = "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding"
# The specification has no top_k or min_p, and gives 1 as the default of temperature and top_p.
OPENAI = Dialect("openai", STANDARD_NEUTRAL_VALUES, ("temperature", *FILTER_NAMES), rejected_values={"top_k": 1})
# The router sets no top_k or min_p on these endpoints, and uses presence_penalty + 2 as the repetition penalty.
TGI = Dialect("tgi", {}, FILTER_NAMES, rejected_values={"top_p": 1.0})
# With --enable-deterministic-inference, a min_p above 0 fails an assertion in the sampler.
SGLANG = Dialect(
    "sglang", EXTENDED_NEUTRAL_VALUES | {"top_k": -1, "repetition_penalty": 1.0}, untested_filters=("min_p",)
)
# `samplers` is the default chain without the penalties, DRY, top-n-sigma, typical-p and XTC. Mirostat replaces it.
# Each of those also gets its neutral value, since a proxy may drop `samplers`.
LLAMA_CPP = Dialect(
    "llama.cpp",
    {**GENERIC.neutral_values, "samplers": [*FILTER_NAMES, "temperature"], "mirostat": 0, "logit_bias": {}},
)
# The native API. The OpenAI endpoints drop top_k, min_p and repeat_penalty, and apply the model's own values.
OLLAMA = Dialect("ollama", EXTENDED_NEUTRAL_VALUES | {"repeat_penalty": 1.0, "typical_p": 1.0})


def identify_dialect(response: httpx.Response) -> Dialect:
    """Return the dialect that the headers and body of a `response` from an OpenAI endpoint indicate."""
    if "openai-version" in response.headers and "openai-organization" in response.headers:
        return OPENAI
    if "x-generated-tokens" in response.headers:
        return TGI
    reply = response.json()
    fingerprint = str(reply.get("system_fingerprint"))
    if fingerprint == "fp_ollama":
        return OLLAMA
    if re.fullmatch(r"b\d+-\w+", fingerprint) or "timings" in reply:
        return LLAMA_CPP
    return SGLANG if any("matched_stop" in choice for choice in reply.get("choices", ())) else GENERIC


def _convert_message_to_ollama(message: Mapping[str, Any]) -> dict[str, Any]:
    """The native API takes `content` as one string, and the arguments of a tool call as an object."""
    converted, content = dict(message), message.get("content") or ""
    if isinstance(content, list) and all("text" in part for part in content):
        content = "".join(part["text"] for part in content)
    converted["content"] = content
    if tool_calls := message.get("tool_calls"):
        converted["tool_calls"] = [{**call, "function": _parse_arguments(call["function"])} for call in tool_calls]
    return converted


def _parse_arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except (KeyError, TypeError, ValueError):  # already an object, or invalid, which the server reports
        return function


def build_ollama_request(model: str, prompt: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the body for /api/generate if `prompt` is a string, and otherwise for /api/chat."""
    # By default Ollama drops part of the prompt when the context is full, and reports no error.
    body = {"model": model, "options": options, "stream": False, "truncate": False, "shift": False}
    if isinstance(prompt, str):
        return body | {"prompt": prompt, "raw": True}
    return body | {"messages": list(map(_convert_message_to_ollama, prompt))}


def convert_ollama_reply(reply: Mapping[str, Any]) -> dict[str, Any]:
    """Return a reply of the native API in the format of /chat/completions."""
    message = reply.get("message") or {**reply, "content": reply["response"]}
    return {
        "choices": [{"message": message, "finish_reason": reply.get("done_reason")}],
        "usage": {"completion_tokens": reply.get("eval_count")},
    }
