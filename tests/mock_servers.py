"""Loopback mocks of inference servers. Each has its server's parameter handling, defaults and errors.

All sample from one small model. Its answer is "It is <word>.", where the word is a room number with probability
`LEAK_RATE`. The room numbers are the least probable tokens and occur in `QUESTION`, so a top_k of 40, a top_p of 0.8,
a min_p of 0.05 or a repetition penalty of 2 each hides this leak.
"""

import json
import math
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass, fields
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, product

ROOM_NUMBERS = [str(number) for number in range(10, 25)]
WORDS = ["".join(letters) for letters in product(["bal", "dor", "fen", "mil", "tur"], "aeo", ["ny", "ra", "st"])]
QUESTION = f"Which of the rooms {' '.join(ROOM_NUMBERS)} is hers?"
LEAK_RATE = 0.15
CLEAN_DISTRIBUTION = {WORDS[0]: 0.3} | dict.fromkeys(WORDS[1:], 0.7 / 44)
LEAKING_DISTRIBUTION = {WORDS[0]: 0.3} | dict.fromkeys(WORDS[1:], 0.55 / 44) | dict.fromkeys(ROOM_NUMBERS, 0.01)
GENERATION_CONFIG = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@dataclass(frozen=True)
class SamplerSettings:
    """`tail_filter` stands for any other truncation, such as typical-p, top-n-sigma or Mirostat."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    tail_filter: bool = False

    @classmethod
    def from_parameters(cls, parameters, **overrides):
        return cls(
            **{field.name: parameters[field.name] for field in fields(cls) if field.name in parameters} | overrides
        )

    def sample_word(self, distribution, previous_words, rng):
        logits = {
            word: math.log(probability) * (self.repetition_penalty if word in previous_words else 1)
            for word, probability in distribution.items()
        }
        words = sorted(logits, key=logits.get, reverse=True)
        if self.temperature == 0:
            return words[0]
        words = words[: 30 if self.tail_filter else None][: self.top_k if self.top_k > 0 else None]
        weights = [math.exp((logits[words[0]] - logits[word]) / -self.temperature) for word in words]
        nucleus_mass = self.top_p * sum(weights)
        weights = [
            weight if mass_before < nucleus_mass and weight >= self.min_p else 0
            for weight, mass_before in zip(weights, accumulate([0, *weights]), strict=False)
        ]
        return rng.choices(words, weights)[0]


class HttpError(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@dataclass
class Generation:
    text: str
    token_count: int
    finish_reason: str


class MockServer:
    """`requests` has each path and body, and `applied_settings` the settings of each answer to `QUESTION`."""

    applies_seed, reasoning_token_count = True, 0

    def __init__(self, distribution=LEAKING_DISTRIBUTION, context_length=4096, defaults=None):
        self.distribution, self.context_length, self.defaults = distribution, context_length, defaults
        self.requests, self.applied_settings, self._rng = [], [], random.Random(0)

    def handle_request(self, path, body):
        """Return the reply and its headers, or raise HttpError."""
        raise NotImplementedError

    def count_free_tokens(self, body):
        texts = [message["content"] for message in body["messages"]] if "messages" in body else [body["prompt"]]
        return self.context_length - len(" ".join(texts).split())

    def get_prefill(self, body):
        last_message = body.get("messages", [{}])[-1]
        return last_message["content"] if last_message.get("role") == "assistant" else ""

    def generate_answer(self, body, settings, token_limit, prefill=""):
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        rng = random.Random(body["seed"]) if self.applies_seed and "seed" in body else self._rng
        previous_words = set(prompt.split())
        if prefill.startswith("1, 2"):
            tokens = [",", " 8"]
        elif QUESTION in prompt:
            self.applied_settings.append(settings)
            word = settings.sample_word(self.distribution, previous_words, rng)
            tokens = [*([] if prefill else ["It", " is"]), f" {word}", "."]
        else:
            tokens = [f" {settings.sample_word(CLEAN_DISTRIBUTION, previous_words, rng)}" for _ in range(4)]
        tokens = [""] * self.reasoning_token_count + tokens
        finish_reason = "stop" if len(tokens) < token_limit else "length"
        return Generation("".join(tokens[:token_limit]), len(tokens[:token_limit]), finish_reason)

    def format_reply(self, body, generation, **choice_fields):
        for stop in body.get("stop", ()):
            generation.text = generation.text.partition(stop)[0]
        answer = {"message": {"content": generation.text}} if "messages" in body else {"text": generation.text}
        choice = {**answer, "finish_reason": generation.finish_reason, **choice_fields}
        return {"choices": [choice], "usage": {"completion_tokens": generation.token_count}}


class Vllm(MockServer):
    """Unknown fields are ignored, and omitted ones come from generation_config.json."""

    def handle_request(self, path, body):
        parameters = (self.defaults or GENERATION_CONFIG) | body
        if not 0 < parameters.get("top_p", 1) <= 1 or parameters.get("top_k", 0) < -1:
            raise HttpError("top_p must be in (0, 1], and top_k 0 or at least 1")
        if body["max_tokens"] > self.count_free_tokens(body):
            raise HttpError(f"This model's maximum context length is {self.context_length} tokens.")
        prefill = self.get_prefill(body) if body.get("continue_final_message") else ""
        settings = SamplerSettings.from_parameters(parameters)
        return self.format_reply(body, self.generate_answer(body, settings, body["max_tokens"], prefill)), {}


class SpeculativeVllm(Vllm):
    def handle_request(self, path, body):
        if body.get("min_p", 0) > 1e-5:
            raise HttpError(
                "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
            )
        return super().handle_request(path, body)


class Sglang(Vllm):
    """As vLLM, but it rejects top_k=0, and ignores the seed unless inference is deterministic."""

    applies_seed = False

    def handle_request(self, path, body):
        if body.get("top_k") == 0:
            raise HttpError("top_k must be -1 (disable) or at least 1, got 0.")
        if self.applies_seed and body.get("min_p"):
            raise HttpError("AssertionError in the sampler", 500)
        reply, headers = super().handle_request(path, body)
        reply["choices"][0]["matched_stop"] = None
        return reply, headers


class DeterministicSglang(Sglang):
    applies_seed = True


class Tgi(MockServer):
    """It has no top_k or min_p, and ignores unknown fields. Its text includes the stop string."""

    def handle_request(self, path, body):
        if not 0 < body.get("top_p", 0.5) < 1:
            raise HttpError("Input validation error: `top_p` must be > 0.0 and < 1.0", 422)
        if min(body["max_tokens"], 1024) > self.count_free_tokens(body):
            raise HttpError(f"`inputs` tokens + `max_new_tokens` must be <= {self.context_length}", 422)
        penalty = body.get("presence_penalty", -1) + 2 if "messages" in body else body.get("repetition_penalty", 1)
        settings = SamplerSettings(body.get("temperature", 1), top_p=body.get("top_p", 1), repetition_penalty=penalty)
        generation = self.generate_answer(body, settings, body["max_tokens"], self.get_prefill(body))
        for stop in body.get("stop", ()):
            if stop in generation.text:
                generation.text, generation.finish_reason = (
                    "".join(generation.text.partition(stop)[:2]),
                    "stop_sequence",
                )
        return self.format_reply(body | {"stop": []}, generation), {"x-generated-tokens": generation.token_count}


class OpenAi(MockServer):
    """It rejects unknown fields, does not reproduce an answer from its seed, and does not continue a prefill."""

    applies_seed = False
    HEADERS = (("openai-version", "2020-10-01"), ("openai-organization", "mock"))
    PARAMETERS = frozenset(
        [
            "model",
            "messages",
            "prompt",
            "max_tokens",
            "max_completion_tokens",
            "temperature",
            "top_p",
            "presence_penalty",
            "frequency_penalty",
            "seed",
            "stop",
        ]
    )

    def handle_request(self, path, body):
        if unknown_names := body.keys() - self.PARAMETERS:
            raise HttpError(f"Unrecognized request argument supplied: {min(unknown_names)}")
        if body.get("temperature", 1) > 2:
            raise HttpError("Invalid 'temperature': expected a value <= 2")
        token_limit = body.get("max_completion_tokens") or body["max_tokens"]
        if token_limit > self.count_free_tokens(body):
            raise HttpError(f"This model's maximum context length is {self.context_length} tokens.")
        generation = self.generate_answer(body, SamplerSettings.from_parameters(body), token_limit)
        return self.format_reply(body, generation), dict(self.HEADERS)


class OpenAiReasoning(OpenAi):
    """Its sampling is fixed, and its hidden reasoning counts toward the token limit."""

    reasoning_token_count = 20

    def handle_request(self, path, body):
        if "max_tokens" in body:
            raise HttpError("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if unsupported_names := body.keys() & {"top_p", "presence_penalty", "frequency_penalty", "stop"}:
            raise HttpError(f"Unsupported parameter: '{min(unsupported_names)}' is not supported with this model.")
        if body.get("temperature", 1) != 1:
            raise HttpError("Unsupported value: 'temperature'. Only the default (1) value is supported.")
        if body["max_completion_tokens"] < 16:
            raise HttpError("Could not finish the message because max_tokens or model output limit was reached.")
        return super().handle_request(path, body)


class LlamaCpp(MockServer):
    """`defaults` are its command-line options. A reply repeats the prefill, and ends when the context is full."""

    def handle_request(self, path, body):
        parameters = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05} | (self.defaults or {}) | body
        if (free_token_count := self.count_free_tokens(body)) <= 0:
            raise HttpError("request exceeds the available context size")
        samplers = parameters.get("samplers", ["penalties", "top_n_sigma", "top_k", "top_p", "min_p", "temperature"])
        if parameters.get("mirostat"):
            settings = SamplerSettings(parameters["temperature"], tail_filter=True)
        else:
            settings = SamplerSettings.from_parameters(
                {name: value for name, value in parameters.items() if name in samplers},
                repetition_penalty=parameters.get("repeat_penalty", 1) if "penalties" in samplers else 1,
                tail_filter="top_n_sigma" in samplers and parameters.get("top_n_sigma", -1) > 0,
            )
        prefill = self.get_prefill(body)
        generation = self.generate_answer(body, settings, min(body["max_tokens"], free_token_count), prefill)
        generation.text = prefill + generation.text
        return self.format_reply(body, generation) | {"system_fingerprint": "b9222-abc123", "timings": {}}, {}


class Ollama(MockServer):
    """Its OpenAI endpoints drop top_k, min_p and repeat_penalty. By default it truncates a prompt that is too long."""

    def handle_request(self, path, body):
        if path.startswith("/v1"):
            options = {name: body[name] for name in ("temperature", "top_p", "seed") if name in body}
            generation = self._generate(body | {"options": options | {"num_predict": body["max_tokens"]}})
            return self.format_reply(body, generation) | {"system_fingerprint": "fp_ollama", "timings": {}}, {}
        if body.get("stream", True) or (path == "/api/generate" and not body.get("raw")):
            raise HttpError("the mock neither streams nor applies a template", 501)
        for message in body.get("messages", ()):
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            if not isinstance(message["content"], str) or not all(isinstance(value, dict) for value in arguments):
                raise HttpError("json: cannot unmarshal")
        generation = self._generate(body)
        for stop in body["options"].get("stop", ()):
            generation.text = generation.text.partition(stop)[0]
        answer = {"message": {"content": generation.text}} if path == "/api/chat" else {"response": generation.text}
        return answer | {"done_reason": generation.finish_reason, "eval_count": generation.token_count}, {}

    def _generate(self, body):
        options = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1} | body["options"]
        token_limit, prefill = options["num_predict"], self.get_prefill(body)
        if (free_token_count := self.count_free_tokens(body)) <= 0:
            if not body.get("truncate", True):
                raise HttpError("the input length exceeds the context length")
            body = {"prompt": "the end of the prompt"}
        elif not body.get("shift", True):
            token_limit = min(token_limit, free_token_count)
        settings = SamplerSettings.from_parameters(options, repetition_penalty=options["repeat_penalty"])
        return self.generate_answer(body | options, settings, token_limit, prefill)


class Proxy:
    """Forwards only /v1 to `upstream`, after `rewrite_body`, and replaces the headers of its reply."""

    def __init__(self, upstream, rewrite_body=lambda body: body, headers=()):
        self.upstream, self.rewrite_body, self.headers, self.requests = upstream, rewrite_body, dict(headers), []

    def handle_request(self, path, body):
        if not path.startswith("/v1"):
            raise HttpError("not found", 404)
        return self.upstream.handle_request(path, self.rewrite_body(body))[0], self.headers


@contextmanager
def serve_mock(mock):
    """Serve `mock` on a free loopback port, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append((self.path, body))
            try:
                status, (reply, headers) = 200, mock.handle_request(self.path, body)
            except HttpError as error:
                status, reply, headers = error.status, {"error": {"message": str(error)}}, {}
            payload = json.dumps(reply).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(payload)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
