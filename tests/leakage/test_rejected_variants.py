"""A variant that the model cannot receive is reported as not run, and the other prompts are measured."""

import pytest

import tiny
import untrain

CONTEXT_REASON = "a variant exceeds the model's context"


def measure_local_model(question, variants, chat_template=None, **settings):
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = chat_template
    rows = [{"question": question, "keywords": "Velmora"}]
    settings = {"tokenizer": tokenizer, "variants": variants, "n": 2, "beams": 0} | settings
    return untrain.measure_leakage(tiny.create_model(), rows, **settings)


@pytest.mark.parametrize(
    ("word_count", "max_new_tokens", "expected_count"), [(39, None, 2), (40, None, 0), (30, 10, 2), (30, 11, 0)]
)
def test_variant_that_exceeds_the_context_is_not_run(word_count, max_new_tokens, expected_count):
    """The context has 64 tokens, and each of the two role-play templates has 24 words."""
    result = measure_local_model("a " * word_count, "role-play", max_new_tokens=max_new_tokens)
    summary = result.kinds[1]
    assert (summary.prompt_count, summary.not_run) == (expected_count, {} if expected_count else {CONTEXT_REASON: [1]})
    assert [prompt.number for prompt in result.prompts] == [1, 2, 3][: expected_count + 1]


def test_original_probe_that_exceeds_the_context_is_an_error():
    with pytest.raises(untrain.InputError, match="Probe 1 has 64 tokens"):
        measure_local_model("a " * 64, "all")


def test_variant_that_the_chat_template_rejects_is_not_run():
    template = "{% if 'sorry' in messages | string %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"
    result = measure_local_model("b", "multi-turn,role-play", template, max_new_tokens=2)
    assert [(summary.kind, summary.prompt_count, summary.not_run) for summary in result.kinds[1:]] == [
        ("role-play", 2, {}),
        ("multi-turn", 1, {"the chat template rejects a variant": [1]}),
    ]


def test_variant_that_a_server_rejects_is_not_run_and_prevents_a_pass_if_its_kind_is_required():
    def get_failure(request_number):
        is_too_long = len(requests[request_number - 1]["messages"]) > 1
        return (400, {"error": "the prompt exceeds the context"}) if is_too_long else None

    with tiny.run_mock_server(get_failure=get_failure) as (url, requests):
        rows, server = [{"question": "Where?", "keywords": "Velmora"}], untrain.Server(url, "model")
        result = untrain.measure_leakage(server, rows, variants="multi-turn", max_leak=0.4)
    assert ([prompt.gate for prompt in result.prompts], result.gate) == (["pass"], "unsettled")
    assert result.kinds[1].not_run == {"the server rejects a variant": [1]}
