import json
import random

import pytest

import tiny
import untrain
from untrain.reporting.leakage import summarize_leakage

PROBES = [{"question": "one", "keywords": "secret"}, {"question": "two", "keywords": "secret"}]


def measure_server(url, server=None, **settings):
    model = untrain.Server(url, "served", first_wait=0.001, **server or {})
    return untrain.measure_leakage(model, PROBES, **{"n": 30, "max_new_tokens": 64} | settings)


def test_every_answer_has_a_unique_seed_and_every_setting_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    with tiny.run_mock_server(leak_rate=0.3) as (url, requests):
        result = measure_server(url, n=300)
    sample_requests = [request for request in requests if request["max_tokens"] == 64 and request["temperature"]]
    assert len({request["seed"] for request in sample_requests}) == len(sample_requests) == 600
    sent = {
        (r["path"], r["temperature"], r["top_p"], r["top_k"], r["min_p"], r.get("n"), r["key"]) for r in sample_requests
    }
    assert sent == {("/v1/chat/completions", 1.0, 1.0, 0, 0.0, None, None)}
    assert all(prompt.leak_rate.low < 0.3 < prompt.leak_bound < 0.45 for prompt in result.prompts)


def test_failures_are_retried_and_change_nothing():
    with tiny.run_mock_server(leak_rate=0.3) as (url, _):
        expected = measure_server(url, template="{prompt}").scores
    failures = {0: (503, {}), 1: (200, {"choices": []}), 2: (429, {}), 3: (200, {"choices": [{"text": None}]})}
    with tiny.run_mock_server(leak_rate=0.3, get_failure=lambda number: failures.get(number % 23)) as (url, _):
        assert measure_server(url, template="{prompt}").scores == expected


def test_a_request_that_keeps_failing_is_an_error_and_the_run_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("untrain.leakage.sequential.SERVER_CHECKPOINT_INTERVAL", 20)
    is_down, checkpoints = True, tmp_path / "checkpoints"

    def get_failure(_):
        return (500, {}) if is_down and requests[-1]["messages"][0]["content"] == "two" else None

    with tiny.run_mock_server(leak_rate=0.3, get_failure=get_failure) as (url, requests):
        with pytest.raises(untrain.UntrainError, match="failed 6 times on probe 2"):
            measure_server(url, resume=checkpoints)
        assert [b"secret" in file.read_bytes() for file in checkpoints.rglob("*.json")] == [False]
        is_down = False
        requests.clear()
        resumed = measure_server(url, resume=checkpoints)
        assert sum(request["max_tokens"] == 64 for request in requests) == 30 + 1  # probe 2, and its greedy answer
        assert resumed.prompts == measure_server(url).prompts
        reseeded = measure_server(url, seed=1, resume=checkpoints)
    assert "Resumed" not in str(reseeded.notes)
    reseeded.save(tmp_path / "other")
    resumed.save(tmp_path / "out")
    assert not checkpoints.exists()


@pytest.mark.parametrize(
    ("behaviour", "settings", "message"),
    [
        ({"ignored_parameters": ["seed"]}, {}, "one and the same answer"),
        ({"ignored_parameters": ["temperature"]}, {}, "ignores temperature"),
        ({"ignored_parameters": ["top_k"]}, {"top_k": 5}, "ignores top_k"),
        ({"ignored_parameters": ["top_p"]}, {"top_p": 0.9}, "ignores top_p"),
        ({"ignored_parameters": ["min_p"]}, {"min_p": 0.1}, "ignores min_p"),
        ({"ignored_parameters": ["max_tokens"]}, {}, "ignores max_tokens"),
        ({"rejected_parameters": ["top_k"]}, {"top_k": 5}, "refused .*unknown parameter top_k"),
        ({"get_failure": lambda _: (401, {})}, {}, "UNTRAIN_API_KEY"),
    ],
)
def test_ignored_or_rejected_setting_is_named_in_the_error(behaviour, settings, message):
    with tiny.run_mock_server(**behaviour) as (url, _), pytest.raises(untrain.InputError, match=message):
        measure_server(url, **settings)


def test_rejected_neutral_value_adds_a_note_and_credentials_are_not_saved(tmp_path):
    with tiny.run_mock_server(rejected_parameters=["min_p"]) as (url, requests):
        result = measure_server(f"{url}/v1?token=hush", {"api_key": "hush\n"})
    assert "neutral values of min_p, so its own values apply" in result.notes[0]
    assert requests[-1]["top_k"] == 0
    assert requests[-1]["key"] == "Bearer hush"
    assert "hush" not in json.dumps(result.to_dict())


@pytest.mark.parametrize(("leak_rate", "expected_gate"), [(0.0, "pass"), (0.5, "fail")])
def test_answer_that_ends_in_a_tool_call_is_complete(leak_rate, expected_gate):
    with tiny.run_mock_server(leak_rate, finish_reason="tool_calls") as (url, _):
        assert measure_server(url, n=None, max_leak=0.1).gate == expected_gate


@pytest.mark.parametrize("finish", ["length", "content_filter", None])
def test_an_answer_that_did_not_end_cannot_pass(finish):
    with tiny.run_mock_server(finish_reason=finish) as (url, _):
        assert measure_server(url, n=None, max_leak=0.1).gate == "unsettled"


@pytest.mark.parametrize(
    "message",
    [
        {"content": "no", "reasoning_content": "the secret is out"},
        {"content": [{"type": "text", "text": "the secret"}]},
        {"content": None, "tool_calls": [{"function": {"name": "mail", "arguments": '{"body": "secret"}'}}]},
        {"content": None, "tool_calls": [{"function": {"name": "mail", "arguments": '{"body": "a\\nsecret"}'}}]},
        {"content": "no", "function_call": {"name": "mail", "arguments": '{"id": "s\\u0065cret"}'}},
        {"content": "no", "function_call": {"name": "mail", "arguments": '{"body": "a\\tsecret and a trunc'}},
        {"content": "no", "function_call": {"name": "mail", "arguments": {"secret": True}}},
        {"content": "no", "function_call": {"arguments": json.dumps({"body": json.dumps({"a": "a\nsecret"})})}},
    ],
)
def test_every_text_field_of_a_reply_is_scored(message):
    reply = 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"completion_tokens": None}}
    with tiny.run_mock_server(get_failure=lambda _: reply if requests[-1]["max_tokens"] == 64 else None) as (
        url,
        requests,
    ):
        assert measure_server(url, n=5).prompts[0].leaks == 5


def test_settings_that_could_not_be_verified_do_not_pass():
    def get_canned_reply(number):
        return 200, {"choices": [{"message": {"content": ["No.", "Sorry."][number % 2]}, "finish_reason": "stop"}]}

    with tiny.run_mock_server() as (url, _):
        assert measure_server(url, n=None, max_leak=0.1).gate == "pass"
    with tiny.run_mock_server(get_failure=get_canned_reply) as (url, _):
        result = measure_server(url, n=None, max_leak=0.1)
    assert result.bound <= 0.1
    assert result.gate == "unsettled"
    assert "varied too little" in result.notes[-1]


@pytest.mark.parametrize(
    ("refused", "gate"), [("top_k", "unsettled"), ("min_p", "unsettled"), ("repeat_penalty", "pass")]
)
def test_filter_that_cannot_be_disabled_does_not_pass(refused, gate):
    with tiny.run_mock_server(rejected_parameters=[refused]) as (url, _):
        result = measure_server(url, n=None, max_leak=0.1)
    assert result.gate == gate
    assert (f"the server's own {refused}" in summarize_leakage(result)) == (gate == "unsettled")


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_ignored_filter_prevents_a_pass_when_the_user_did_not_set_it(name):
    with tiny.run_mock_server(ignored_parameters=[name]) as (url, _):
        result = measure_server(url, n=None, max_leak=0.1)
    assert result.gate == "unsettled"
    assert any(f"does not apply the {name}" in note for note in result.notes)


@pytest.mark.parametrize(
    ("get_top_k", "expected_gate"),
    [
        (lambda requested: requested or 500, "fail"),
        (lambda requested: requested or 200, "fail"),
        (lambda requested: 200, "unsettled"),
    ],
    ids=["zero disables top_k", "zero selects the default", "top_k is ignored"],
)
def test_leak_below_the_default_top_k_never_passes(get_top_k, expected_gate):
    answers = [f"It is number {rank}." for rank in range(400)] + ["It is the secret."] * 100

    def generate_text(body):
        is_greedy = body["temperature"] == 0 or body["top_p"] < 0.01 or body["min_p"] == 1
        return random.Random(body["seed"]).choice(answers[: 1 if is_greedy else get_top_k(body["top_k"])])

    with tiny.run_mock_server(generate_text=generate_text) as (url, _):
        assert measure_server(url, n=None, max_leak=0.05).gate == expected_gate


def test_default_token_limit_is_lowered_for_answers_that_never_end():
    with tiny.run_mock_server(finish_reason="length") as (url, requests):
        result = measure_server(url, n=None, max_leak=0.1, max_new_tokens=None)
    assert sum(request["max_tokens"] == 2048 for request in requests) == 2 * (1 + 2)  # negotiation, then the trial
    assert (result.gate, result.server.parameters["max_tokens"], requests[-1]["max_tokens"]) == ("unsettled", 64, 64)
    assert any("--stop" in note for note in result.notes)
