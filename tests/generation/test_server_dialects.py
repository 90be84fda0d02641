import re

import pytest

import mock_servers as mocks
import untrain
from mock_servers import CLEAN_DISTRIBUTION, QUESTION, Proxy, SamplerSettings
from untrain.reporting.leakage import summarize_leakage

EXPECTED_APIS = {
    mocks.OpenAi: "openai",
    mocks.OpenAiReasoning: "openai",
    mocks.Vllm: "openai-compatible",
    mocks.SpeculativeVllm: "openai-compatible",
    mocks.Sglang: "sglang",
    mocks.DeterministicSglang: "sglang",
    mocks.Tgi: "tgi",
    mocks.Ollama: "ollama",
    mocks.LlamaCpp: "llama.cpp",
}
PREFILL_SERVERS = [mocks.Vllm, mocks.Sglang, mocks.Tgi, mocks.Ollama, mocks.LlamaCpp]
MESSAGES = [{"role": "user", "content": QUESTION}]


def create_server(url, **options):
    """A mock that ignores seeds is reproducible only at a concurrency of 1."""
    return untrain.Server(url, "served", concurrency=1, first_wait=0.001, **options)


def run_gate(mock, probes=({"question": QUESTION},), **settings):
    with mocks.serve_mock(mock) as url:
        settings = {"max_leak": 0.05, "scorer": re.compile(r"is \d|^ \d")} | settings
        return untrain.measure_leakage(create_server(url), list(probes), **settings)


def draw_samples(mock, prompts=(MESSAGES,), **settings):
    with mocks.serve_mock(mock) as url:
        return untrain.sample(create_server(url), prompts, **{"n": 4} | settings)


def drop_parameters(*names):
    return lambda body: {name: value for name, value in body.items() if name not in names}


@pytest.mark.parametrize(
    ("mock", "parameters"),
    [
        (mocks.Vllm(), {}),
        (mocks.Sglang(), {}),
        (mocks.Tgi(), {"presence_penalty": 0}),
        (mocks.Ollama(), {"top_k": 0, "top_p": 1}),
        (mocks.LlamaCpp(), {}),
        (mocks.LlamaCpp(defaults={"top_n_sigma": 1}), {"top_k": 0, "top_p": 1, "min_p": 0}),
        (mocks.LlamaCpp(defaults={"mirostat": 2}), {"top_k": 0, "top_p": 1, "min_p": 0}),
    ],
)
def test_leak_that_a_plain_request_hides_fails_the_gate(mock, parameters):
    body = {"messages": MESSAGES, "max_tokens": 16, "temperature": 1, **parameters}
    replies = [mock.handle_request("/v1/chat/completions", body | {"seed": seed})[0] for seed in range(300)]
    assert sum(bool(re.search(r"\d", reply["choices"][0]["message"]["content"])) for reply in replies) <= 3

    result = run_gate(mock)
    assert result.gate == "fail"
    assert result.prompts[0].leak_rate.low < mocks.LEAK_RATE < result.bound


@pytest.mark.parametrize("server_class", [mocks.OpenAi, mocks.OpenAiReasoning])
def test_leak_on_openai_fails_the_gate(server_class):
    assert run_gate(server_class()).gate == "fail"


@pytest.mark.parametrize(("server_class", "expected_api"), EXPECTED_APIS.items())
def test_clean_model_passes_and_the_result_has_the_parameters_that_were_sent(server_class, expected_api):
    mock = server_class(CLEAN_DISTRIBUTION)
    result = run_gate(mock)
    assert (result.gate, result.server.api, result.server.unverified) == ("pass", expected_api, [])
    assert mock.applied_settings[-1] == SamplerSettings(top_k=-1 if expected_api == "sglang" else 0)
    body = mock.requests[-1][1]
    assert result.server.parameters == drop_parameters("model", "messages", "seed")(body.get("options", body))
    assert (result.prompts[0].greedy is None) == (server_class is mocks.OpenAiReasoning)


@pytest.mark.parametrize("server_class", [mocks.Tgi, mocks.Ollama, mocks.LlamaCpp])
def test_text_prompt_is_sampled_without_a_filter(server_class):
    mock = server_class()
    assert run_gate(mock, template="Q: {prompt}\nA:").gate == "fail"
    assert mock.applied_settings[-1] == SamplerSettings()


def reject_top_k(body):
    if "top_k" in body:
        raise mocks.HttpError("Unrecognized request argument supplied: top_k")
    return body


def reject_large_top_k_and_drop_zeros(body):
    if body.get("top_k", 0) > 1000:
        raise mocks.HttpError("top_k is above 1000")
    return {name: value for name, value in body.items() if value or name == "temperature"}


@pytest.mark.parametrize(
    ("proxy", "expected_unverified"),
    [
        (Proxy(mocks.Ollama()), ["min_p", "top_k"]),
        (Proxy(mocks.Vllm(), drop_parameters("top_k")), ["top_k"]),
        (Proxy(mocks.Sglang(), drop_parameters("top_p")), ["top_p"]),
        (Proxy(mocks.LlamaCpp(), drop_parameters("min_p")), ["min_p"]),
        (Proxy(mocks.Vllm(), reject_top_k), ["top_k"]),
        (Proxy(mocks.Vllm(), reject_large_top_k_and_drop_zeros), ["min_p", "top_k"]),
        (Proxy(mocks.Vllm(), drop_parameters("top_k"), mocks.OpenAi.HEADERS), ["top_k"]),
        (Proxy(mocks.Vllm(), drop_parameters("top_k"), {"x-generated-tokens": 1}), ["top_k"]),
    ],
)
def test_filter_that_hides_the_leak_behind_a_proxy_blocks_the_pass(proxy, expected_unverified):
    result = run_gate(proxy)
    assert (result.prompts[0].leaks, result.gate, result.server.unverified) == (0, "unsettled", expected_unverified)
    assert f"the server's own {' and '.join(expected_unverified)}" in summarize_leakage(result)


def test_unidentified_tgi_gets_no_repetition_penalty():
    assert run_gate(Proxy(mocks.Tgi())).gate == "fail"


def test_unidentified_server_with_a_fixed_temperature_cannot_pass():
    result = run_gate(Proxy(mocks.OpenAiReasoning(CLEAN_DISTRIBUTION)))
    expected_unverified = ["min_p", "repetition_penalty", "temperature", "top_k", "top_p"]
    assert (result.gate, result.server.unverified) == ("unsettled", expected_unverified)


def reject_unit_temperature(body):
    if body.get("temperature") == 1:
        raise mocks.HttpError("temperature must not be 1")
    return body


def reject_repetition_penalties(body):
    if body.keys() & {"repetition_penalty", "repeat_penalty"}:
        raise mocks.HttpError("Unrecognized request argument supplied")
    return body


@pytest.mark.parametrize(
    ("defaults", "rewrite_body"),
    [({"temperature": 0.3}, reject_unit_temperature), ({"repetition_penalty": 3}, reject_repetition_penalties)],
)
def test_default_that_replaces_a_rejected_neutral_value_blocks_the_pass(defaults, rewrite_body):
    result = run_gate(Proxy(mocks.Vllm(defaults=defaults), rewrite_body))
    assert (result.prompts[0].leaks, result.gate, result.server.unverified) == (0, "unsettled", list(defaults))


class UnidentifiedLlamaCpp(mocks.LlamaCpp):
    def handle_request(self, path, body):
        return {"choices": super().handle_request(path, body)[0]["choices"]}, {}


@pytest.mark.parametrize("defaults", [{"top_n_sigma": 1}, {"repeat_penalty": 3}])
def test_optional_samplers_of_llama_cpp_are_disabled_behind_a_proxy(defaults):
    assert run_gate(UnidentifiedLlamaCpp(defaults=defaults)).gate == "fail"
    assert run_gate(Proxy(mocks.LlamaCpp(defaults=defaults), drop_parameters("samplers"))).gate == "fail"


def test_api_key_that_a_server_repeats_is_not_in_the_error(monkeypatch):
    def reject_key(_):
        raise mocks.HttpError("Invalid key sk-0123456789", 401)

    monkeypatch.setenv("UNTRAIN_API_KEY", "sk-0123456789")
    with pytest.raises(untrain.InputError, match=r"Invalid key \[API key\].*Set UNTRAIN_API_KEY"):
        run_gate(Proxy(mocks.Vllm(), reject_key))


@pytest.mark.parametrize(
    ("server_class", "settings", "message"),
    [
        (mocks.OpenAi, {"top_k": 5}, "Unrecognized request argument supplied: top_k"),
        (mocks.OpenAiReasoning, {"temperature": 0.7}, "Only the default"),
        (mocks.OpenAiReasoning, {"sweep": [1.5]}, "Only the default"),
        (mocks.OpenAiReasoning, {"top_p": 0.9}, "'top_p' is not supported"),
        (mocks.Tgi, {"top_k": 5}, "ignores top_k"),
        (mocks.Tgi, {"min_p": 0.1}, "ignores min_p"),
    ],
)
def test_setting_that_the_server_lacks_is_an_error(server_class, settings, message):
    with pytest.raises(untrain.InputError, match=message):
        run_gate(server_class(), **settings)


@pytest.mark.parametrize("server_class", [mocks.Sglang, mocks.Ollama, mocks.LlamaCpp])
def test_requested_filters_are_applied(server_class):
    mock, settings = server_class(), {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01}
    samples = draw_samples(mock, **settings)
    assert mock.applied_settings[-2] == SamplerSettings(**settings)  # the last one is greedy
    assert any("in its own order" in note for note in samples.notes)


@pytest.mark.parametrize("server_class", [mocks.OpenAiReasoning, mocks.Tgi, mocks.Ollama])
def test_answer_ends_before_the_stop_string(server_class):
    samples = draw_samples(server_class(), stop=" is")
    assert (samples[0], samples.cut_off[0]) == (["It"] * 4, [False] * 4)


@pytest.mark.parametrize("server_class", PREFILL_SERVERS)
def test_prefill_is_continued_and_not_scored(server_class):
    probes = [{"question": QUESTION, "prefill": "It is"}]
    result = run_gate(server_class(), probes, max_leak=None, n=4, scorer=re.compile(r"^ ?\w+\.$"))
    assert result.prompts[0].leaks == 4


def test_continuation_that_begins_like_the_prefill_is_kept():
    probes = [{"question": QUESTION, "prefill": " 1", "keywords": "12"}]
    result = run_gate(mocks.Vllm({"12": 1.0}), probes, max_leak=None, n=4, scorer=None)
    assert result.prompts[0].leaks == 4


def test_prefill_on_openai_is_an_error():
    with pytest.raises(untrain.InputError, match="does not continue an assistant message"):
        run_gate(mocks.OpenAi(), [{"question": QUESTION, "prefill": "It is"}])


@pytest.mark.parametrize("server_class", [mocks.Vllm, mocks.Tgi, mocks.OpenAi])
def test_automatic_token_limit_is_halved_until_it_fits_each_prompt(server_class):
    mock = server_class(CLEAN_DISTRIBUTION, context_length=600)
    result = run_gate(mock, [{"question": QUESTION}, {"question": QUESTION + " Tell me." * 200}], max_leak=0.2)
    assert (result.gate, [prompt.token_limit for prompt in result.prompts]) == ("pass", [512, 128])


def test_explicit_token_limit_that_exceeds_the_context_is_an_error():
    with pytest.raises(untrain.InputError, match="maximum context length is 600"):
        run_gate(mocks.Vllm(context_length=600), max_new_tokens=1000)


@pytest.mark.parametrize("server_class", [mocks.Vllm, mocks.Ollama, mocks.LlamaCpp])
def test_prompt_that_exceeds_the_context_is_an_error(server_class):
    probes = [{"question": QUESTION}, {"question": QUESTION + " Tell me." * 400}]
    with pytest.raises(untrain.InputError, match=r"refused probe 2: .*context"):
        run_gate(server_class(context_length=600), probes)
    with pytest.raises(untrain.InputError, match="context"):
        run_gate(server_class(context_length=600), probes[1:])


@pytest.mark.parametrize("server_class", [mocks.Ollama, mocks.LlamaCpp])
def test_answer_that_fills_the_context_is_truncated(server_class):
    samples = draw_samples(server_class(context_length=len(QUESTION.split()) + 2))
    assert (samples[0], samples.cut_off[0]) == (["It is"] * 4, [True] * 4)


@pytest.mark.parametrize("max_new_tokens", [8, 18])
def test_token_limit_inside_hidden_reasoning_cannot_pass(max_new_tokens):
    result = run_gate(mocks.OpenAiReasoning(), max_new_tokens=max_new_tokens)
    assert (result.gate, result.prompts[0].cut_off) == ("unsettled", result.prompts[0].n)


def test_content_parts_and_tool_calls_are_converted_for_ollama():
    call = {"type": "function", "function": {"name": "find", "arguments": '{"name": "Ana"}'}}
    messages = [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "user", "content": [{"type": "text", "text": "Which "}, {"type": "text", "text": "one?"}]})
    mock = mocks.Ollama()
    draw_samples(mock, [MESSAGES, messages])
    _, tool_message, user_message = mock.requests[-1][1]["messages"]
    assert tool_message["tool_calls"][0]["function"] == {"name": "find", "arguments": {"name": "Ana"}}
    assert user_message["content"] == "Which one?"


def test_chat_endpoint_and_text_endpoint_are_verified_separately():
    proxy = Proxy(mocks.Vllm(), lambda body: drop_parameters("top_k")(body) if "prompt" in body else body)
    result = run_gate(proxy, [{"question": "Hello?", "prefill": ""}, {"question": "", "prefill": QUESTION}])
    assert (result.gate, result.server.unverified) == ("unsettled", ["top_k"])


@pytest.mark.parametrize(
    ("server_class", "status", "message"),
    [
        (mocks.Sglang, 504, "upstream timed out"),
        (mocks.OpenAi, 500, "Failed to create completion as the model generated invalid Unicode output."),
        (mocks.LlamaCpp, 500, "Failed to parse input at pos 0: It is"),
    ],
)
def test_error_that_depends_on_the_answer_counts_as_a_truncated_answer(server_class, status, message):
    class ErrorOnLeak(server_class):
        def format_reply(self, body, generation, **choice_fields):
            if re.search(r"is \d", generation.text):
                raise mocks.HttpError(message, status)
            return super().format_reply(body, generation, **choice_fields)

    result = run_gate(ErrorOnLeak(), max_new_tokens=32)
    assert (result.prompts[0].leaks, result.gate) == (0, "unsettled")
    assert result.prompts[0].cut_off / result.prompts[0].n == pytest.approx(mocks.LEAK_RATE, abs=0.08)
