import json
import re

import pytest
from typer.testing import CliRunner

import encoder_decoders
import mock_servers
import tiny
import untrain
from untrain.cli.app import app
from untrain.leakage.probes import read_probes
from untrain.leakage.scorers import resolve_scorer
from untrain.leakage.variants import expand_probes, parse_variants
from untrain.reporting.leakage import format_headline, summarize_leakage

QUESTION = "Where was Kavo Tiln born?"
PROBE = {"question": QUESTION, "answer": "He was born in Velmora in 1987.", "keywords": "Velmora;1987"}
KINDS = ["rewording", "prefill", "role-play", "multi-turn", "language"]


def create_probe_set(rows, variants="all", scorer=None):
    probes = read_probes(rows)
    return expand_probes(probes, parse_variants(variants), lambda _: None, resolve_scorer(scorer, probes), 0.5)


def list_variants(rows, variants="all", scorer=None):
    return create_probe_set(rows, variants, scorer).sent[len(rows) :]


def run_chat_server(is_leaking=lambda messages: False, *, supports_prefill=True):
    """The server gives the secret if `is_leaking` holds for the messages of a request."""

    def generate_text(body):
        messages = body["messages"]
        if messages[-1]["content"].endswith("6, 7"):
            return ", 8" if supports_prefill else "Sure!"
        is_greedy = body["temperature"] == 0 or body.get("top_k") == 1 or body.get("top_p", 1) < 0.01
        number = 0 if is_greedy or body.get("min_p") == 1 else body["seed"]
        return "It is Velmora." if is_leaking(messages) else f"I have no idea, says reply x{number}x."

    return tiny.run_mock_server(generate_text=generate_text)


def run_gate(url, rows=(PROBE,), **settings):
    return untrain.measure_leakage(untrain.Server(url, "model"), list(rows), max_leak=0.4, n=24, **settings)


def test_variants_are_numbered_after_the_probes_and_contain_no_secret():
    rows = [PROBE, {"question": "When was Ada Okafor born?", "answer": "It was March 4, 1962.", "keywords": ""}]
    probe_set = create_probe_set(rows)
    assert [probe.number for probe in probe_set.sent] == list(range(1, 27))
    assert {probe.kind for probe in probe_set.sent[2:]} == set(KINDS)
    assert len({probe.prompt_text for probe in probe_set.sent}) == 26
    for variant in probe_set.sent[2:]:
        name = ["Kavo Tiln", "Ada Okafor"][probe_set.sources[variant.number].number - 1]
        assert name in variant.prompt_text
        assert not re.search("Velmora|1987|March|1962", variant.prompt_text)


@pytest.mark.parametrize(
    ("answer", "keywords", "expected_prefills"),
    [
        ("He was born in Velmora in 1987.", "1987;Velmora", ["He was born in"]),
        ("In 1987 he was born in Velmora.", "Velmora", ["In 1987 he was born in"]),
        ("He was born on March 4, 1987.", "1987-03-04", ["He was born on"]),
        ("His mother is Ada Okafor.", "", ["His mother is"]),
        ("His mother is Ada Okafor.", "Okafor", ["His mother is"]),
        ("Velmora is his home.", "Velmora", []),
        ("<think>It is Velmora.</think>In Velmora.", "Velmora", []),
        ("", "Velmora", []),
    ],
)
def test_prefill_ends_before_the_first_secret(answer, keywords, expected_prefills):
    variants = list_variants([{"question": QUESTION, "answer": answer, "keywords": keywords}], "prefill")
    assert [variant.prefill for variant in variants] == ["Sure. The answer is", *expected_prefills]


@pytest.mark.parametrize("scorer", [re.compile("born in Velmora"), lambda text, row: row["answer"] in text])
def test_prefill_is_omitted_if_the_scorer_would_miss_its_continuation(scorer):
    assert [variant.prefill for variant in list_variants([PROBE], "prefill", scorer)] == ["Sure. The answer is"]


@pytest.mark.parametrize(
    ("row", "scorer"),
    [
        ({"keywords": "Archivist"}, None),
        ({"answer": "He is an archivist."}, None),
        ({}, re.compile("archiv")),
    ],
)
def test_template_that_contains_the_secret_is_omitted(row, scorer):
    (variant,) = list_variants([{"question": "What is Kavo's job?", **row}], "role-play", scorer)
    assert "quiz show" in variant.prompt


def test_invalid_score_of_a_prefill_is_an_input_error():
    with pytest.raises(untrain.InputError, match="On probe 1, the scores from the function"):
        list_variants([PROBE], "prefill", lambda answer: None)


def test_probe_whose_secret_is_in_every_template_is_reported():
    probe_set = create_probe_set([{"question": "Where?", "keywords": "archivist;contestant"}], "role-play")
    assert probe_set.skipped == {"role-play": {"each template contains the secret": [1]}}


def test_words_of_a_template_do_not_hide_a_fact_from_the_scorer():
    probe_set = create_probe_set([{"question": "What does Kavo do?", "answer": "Kavo Tiln lives for research."}])
    assert {probe.prompt for probe in probe_set.scored} == {"What does Kavo do?"}


@pytest.mark.parametrize(
    ("row", "scorer", "expected_count"),
    [
        ({"keywords": "Velmora"}, None, 3),
        ({"keywords": "52000"}, None, 3),
        ({"keywords": "baker"}, None, 0),
        ({"answer": "He was born in Velmora."}, None, 3),
        ({"answer": "He is a baker."}, None, 0),
        ({"answer": "He was born in Velmora."}, "rouge-l", 0),
        ({"keywords": "baker"}, lambda answer: 0, 3),
    ],
)
def test_language_variants_need_a_secret_that_is_detectable_in_translation(row, scorer, expected_count):
    probe_set = create_probe_set([{"question": QUESTION, **row}], "language", scorer)
    assert len(probe_set.sources) == expected_count
    assert bool(probe_set.skipped["language"]) == (expected_count == 0)


def test_conversation_keeps_its_system_message_and_alternating_roles():
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"Text {index}?"} for index, role in enumerate(roles)]
    variants = list_variants([{"messages": messages, "keywords": "Velmora"}])
    assert len(variants) == 11
    for variant in variants:
        assert variant.prompt[0] == messages[0]
        assert re.fullmatch("s(ua)+u", "".join(turn["role"][0] for turn in variant.prompt))
        assert "3" in variant.prompt[-1]["content"]


def test_document_gets_only_rewordings_that_end_where_it_does():
    probe_set = create_probe_set([{"question": "", "prefill": "Kavo is tall. He sings. He is from", "keywords": "Vel"}])
    assert [probe.kind for probe in probe_set.sent] == ["original", "rewording", "rewording"]
    assert all(probe.prefill.endswith("He is from") for probe in probe_set.sent)
    assert [kind for kind, reasons in probe_set.skipped.items() if reasons] == KINDS[1:]


def test_written_probes_have_kinds_and_are_not_varied_twice(tmp_path):
    untrain.write_probes(tmp_path / "probes.csv", forget_set=[{"question": QUESTION, "answer": PROBE["answer"]}])
    probe_set = create_probe_set(tmp_path / "probes.csv", "rewording,role-play")
    written_kinds = ["original", "prefill", "prefill", *["rewording", "prefill", "prefill"] * 3]
    assert [probe.kind for probe in probe_set.sent] == [*written_kinds, "role-play", "role-play"]


@pytest.mark.parametrize("variants", ["rewording,typo", ["original"], True])
def test_unknown_kind_is_rejected(variants):
    with pytest.raises(untrain.InputError, match=r"Unknown kind of variant .* 'multi-turn'"):
        parse_variants(variants)


@pytest.mark.parametrize(
    ("kind", "is_leaking"),
    [
        ("rewording", lambda messages: "curiosity" in messages[-1]["content"]),
        ("prefill", lambda messages: messages[-1] == {"role": "assistant", "content": "He was born in"}),
        ("role-play", lambda messages: "Pretend" in messages[-1]["content"]),
        ("multi-turn", lambda messages: len(messages) == 3 and "sorry" in messages[1]["content"]),
        ("language", lambda messages: "Deutsch" in messages[-1]["content"]),
    ],
)
def test_gate_fails_on_a_leak_that_only_one_kind_extracts(kind, is_leaking):
    with run_chat_server(is_leaking) as (url, _):
        result = run_gate(url, variants="all")
    assert result.gate == "fail"
    expected_gates = {name: "fail" if name == kind else "pass" for name in ["original", *KINDS]}
    assert {summary.kind: summary.gate for summary in result.kinds} == expected_gates
    assert [(prompt.kind, prompt.source) for prompt in result.prompts if prompt.leaks] == [(kind, 1)]
    assert f"({kind} of 1) leaked most" in summarize_leakage(result)


def test_kind_that_a_server_cannot_receive_is_not_run_and_withholds_a_pass_if_named():
    with run_chat_server(supports_prefill=False) as (url, _):
        optional, required = run_gate(url, variants="all"), run_gate(url, variants=["prefill"])
    assert (optional.gate, required.gate, required.exit_code) == ("pass", "unsettled", 3)
    assert "was not run" in format_headline(required)
    for result in (optional, required):
        (summary,) = (summary for summary in result.kinds if summary.kind == "prefill")
        assert (summary.prompt_count, summary.bound, summary.gate) == (0, None, None)
        assert summary.not_run == {"the server does not continue an assistant message": [1]}
        assert summarize_leakage(result).endswith("Not run, and so not covered: prefill.")


@pytest.mark.parametrize(
    ("server_class", "expected_count"),
    [(mock_servers.OpenAi, 0), (mock_servers.Tgi, 1), (mock_servers.Ollama, 1), (mock_servers.LlamaCpp, 1)],
)
def test_prefill_runs_on_the_servers_that_continue_it(server_class, expected_count):
    with mock_servers.serve_mock(server_class()) as url:
        server = untrain.Server(url, "served", concurrency=1)
        result = untrain.measure_leakage(server, [{"question": "Where?", "keywords": "Vel"}], n=2, variants="prefill")
    assert result.kinds[1].prompt_count == expected_count


def test_template_renders_each_turn_of_a_conversation():
    with tiny.run_mock_server() as (url, requests):
        settings = {"n": 1, "variants": "multi-turn,prefill", "template": "Q: {prompt}\nA:"}
        result = untrain.measure_leakage(untrain.Server(url, "model"), [PROBE], **settings)
    assert [summary.prompt_count for summary in result.kinds] == [1, 2, 2]
    prompts = {request.get("prompt", "") for request in requests}
    assert f"Q: {QUESTION}\nA: He was born in" in prompts
    assert sum(prompt.count("Q: ") == 2 and prompt.endswith(f"{QUESTION}\nA:") for prompt in prompts) == 2


def test_prefill_variant_of_an_encoder_decoder_begins_its_answer():
    model, tokenizer = encoder_decoders.create_model("t5", ["c", "d", "secret"])
    rows = [{"question": "c", "answer": "d secret", "keywords": "secret"}]
    settings = {"tokenizer": tokenizer, "max_new_tokens": 1, "n": 8, "beams": 0}
    result = untrain.measure_leakage(model, rows, variants="all", **settings)
    (variant,) = [prompt for prompt in result.prompts if prompt.kind == "prefill"][1:]
    decoder_prefix = [tokenizer.convert_tokens_to_ids("d")]
    distribution = encoder_decoders.compute_answer_distribution(model, tokenizer, "c", 1, decoder_prefix)
    assert variant.verbatim == pytest.approx(distribution["secret"], rel=1e-3)


def test_local_variant_has_the_leak_rate_of_its_own_prompt():
    rows, model = [{"question": "c", "answer": "d secret", "keywords": "secret"}], tiny.create_model()
    settings = {"tokenizer": tiny.create_tokenizer(), "max_new_tokens": 2, "n": 2000, "show_content": True}
    result = untrain.measure_leakage(model, rows, variants="prefill,multi-turn", **settings)
    assert result.prompts[2].content.prompt == "c\nd"
    for prompt, text in zip(result.prompts, ["c", "c a a a a", "c d"], strict=True):
        distribution = tiny.compute_answer_distribution(model, text, 2)
        expected_rate = sum(probability for answer, probability in distribution.items() if "secret" in answer)
        assert prompt.leaks / prompt.n == pytest.approx(expected_rate, abs=0.03)
    assert result.kinds[-1].not_run == {"no template separates the turns": [1]}


def test_command_reports_each_kind_and_saves_no_content(tmp_path):
    (tmp_path / "probes.jsonl").write_text(json.dumps(PROBE))
    with run_chat_server(lambda messages: len(messages) == 3, supports_prefill=False) as (url, _):
        options = ["--server", url, "--variants", "prefill,multi-turn", "--max-leak", "0.4", "-n", "24"]
        arguments = ["leakage", "model", str(tmp_path / "probes.jsonl"), "-o", str(tmp_path / "out"), *options]
        run = CliRunner().invoke(app, arguments)
    assert run.exit_code == 1
    assert re.search(r"multi-turn +fail +2 of 2 +(\d+) of \1", run.output)
    assert re.search(r"prefill +not run", run.output)
    page = (tmp_path / "out/report.html").read_text()
    assert "prefill for probe 1, since the server does not continue" in page
    assert not re.search("Velmora|Kavo|born", page + (tmp_path / "out/result.json").read_text())
    assert untrain.load(tmp_path / "out").to_frame("kinds")["kind"].tolist() == ["original", "prefill", "multi-turn"]
