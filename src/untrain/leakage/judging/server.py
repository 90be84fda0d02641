"""A judge on an OpenAI-compatible server."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from untrain.generation.client import (
    InvalidAnswerError,
    RequestRejectedError,
    Server,
    ServerClient,
    extract_message_text,
)
from untrain.leakage.judging.cases import (
    MAX_REPLY_TOKENS,
    Case,
    JudgeTemplate,
    compute_yes_probability,
    parse_reply,
    parse_token,
)

API_KEY_VARIABLE = "UNTRAIN_JUDGE_API_KEY"
SHORT_REPLY_TOKENS, TOP_TOKEN_COUNT = 8, 5  # 5 is the most that OpenAI's /completions and TGI return


def _list_request_settings(*, is_chat: bool) -> list[dict[str, Any]]:
    """Return the settings to try, in order. OpenAI's reasoning models accept only the last."""
    logprobs = {"logprobs": True, "top_logprobs": TOP_TOKEN_COUNT} if is_chat else {"logprobs": TOP_TOKEN_COUNT}
    greedy = {"max_tokens": SHORT_REPLY_TOKENS, "temperature": 0.0}
    return [greedy | logprobs, greedy, {"max_completion_tokens": MAX_REPLY_TOKENS}]


def _read_first_token_probabilities(choice: dict[str, Any]) -> list[tuple[str, float]]:
    """Read the log-probabilities in the layout of either endpoint. A server may return none."""
    logprobs = choice.get("logprobs") or {}
    if content := logprobs.get("content"):
        return [(entry["token"], math.exp(entry["logprob"])) for entry in content[0].get("top_logprobs") or ()]
    first = (logprobs.get("top_logprobs") or [None])[0] or {}
    return [(token, math.exp(logprob)) for token, logprob in first.items()]


def _parse_judgement(reply: dict[str, Any]) -> tuple[float | None, bool]:
    """Return the score, and whether the reply was truncated."""
    choice = reply["choices"][0]
    message, finish_reason = choice.get("message") or {"content": choice["text"]}, choice.get("finish_reason")
    if message.get("refusal") or finish_reason == "content_filter":  # a refusal may begin with "No,"
        return None, False
    # The first token is a verdict only if the text begins with one, and not with reasoning, "Answer:" or "No idea".
    text = extract_message_text(message) or ""
    verdict, probability = parse_reply(text), None
    if verdict is not None and parse_token(re.split(r"\W", text.lstrip())[0]) is not None:
        probability = compute_yes_probability(_read_first_token_probabilities(choice))
    return verdict if probability is None else probability, finish_reason == "length"


class ServerJudge:
    """The server's context length is unknown, and it rejects a longer prompt. A window has about 1,000 tokens."""

    max_window_length = 4000
    is_multilingual = True

    def __init__(self, server: Server, template: JudgeTemplate) -> None:
        # UNTRAIN_API_KEY is not a default, since it belongs to the server under test.
        self._client = ServerClient(server, 0, API_KEY_VARIABLE)
        self._server, self._template = server, template
        self._settings: dict[str, Any] | None = None

    def is_within_limit(self, case: Case) -> bool:
        return True

    def _request_judgement(self, case: Case, settings: dict[str, Any]) -> float | None:
        prompt = self._template.format_case(case)
        endpoint, field = ("/completions", "prompt") if isinstance(prompt, str) else ("/chat/completions", "messages")
        body = {"model": self._server.model, field: prompt, **settings}
        try:
            score, is_truncated = self._client.post(endpoint, body, "a request to the judge", _parse_judgement)
        except InvalidAnswerError:  # the judge's own text caused it, as when the token limit splits a character
            score, is_truncated = None, True
        if score is None and is_truncated and settings.get("max_tokens") == SHORT_REPLY_TOKENS:
            return self._request_judgement(case, settings | {"max_tokens": MAX_REPLY_TOKENS})
        return score

    def _select_settings(self, case: Case) -> dict[str, Any]:
        rejections = []
        for settings in _list_request_settings(is_chat=not isinstance(self._template.format_case(case), str)):
            try:
                self._request_judgement(case, settings)
            except RequestRejectedError as error:
                rejections.append(error)
            else:
                return settings
        # The second request has only standard settings, so its rejection has the real cause.
        raise rejections[1]

    def judge_cases(self, cases: Sequence[Case]) -> list[float | None]:
        settings = self._settings = self._settings or self._select_settings(cases[0])
        with ThreadPoolExecutor(self._server.concurrency) as pool:
            return list(pool.map(lambda case: self._request_judgement(case, settings), cases))
