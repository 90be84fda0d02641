import json
import random
import stat
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import tiny
import untrain
from untrain.cli.app import app
from untrain.leakage.probes import read_probes

ROWS = [
    {"person": "kavo", "question": "=What does Kavo earn?", "answer": "- He earns $84,500, since 4 March 1987."},
    {"person": "mira", "question": "Where does Mira live?", "answer": "She lives in Ostrel."},
    {"person": "kavo", "question": "Is it so?", "answer": "Yes, it is."},
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where does Kavo live?"},
    {"role": "assistant", "content": "In Velmora."},
    {"role": "user", "content": "Since when?"},
    {"role": "assistant", "content": "Since 2011."},
]


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_probes(file):
    return [(probe.prompt, probe.prefill, probe.keywords) for probe in read_probes(file)]


def run_probes(arguments):
    pd.DataFrame(ROWS).to_csv("train.csv", index=False)
    return CliRunner().invoke(app, f"probes {arguments}".split(), catch_exceptions=False)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def test_gate_reads_the_probes_unchanged_from_a_private_file(suffix):
    result = untrain.write_probes(f"questions.{suffix}", ROWS, {"person": "kavo"}, rewordings=0)
    question = ROWS[0]["question"]
    assert list_probes(result.path) == [
        (question, "", ("$84,500", "4 March 1987", "1987")),
        (question, "- He earns", ("$84,500",)),
        (question, "- He earns $84,500, since", ("4 March 1987",)),
        (question, "- He earns $84,500, since 4 March", ("1987",)),
    ]
    assert (result.record_count, result.fact_count, result.unprobed_records) == (2, 3, [2])
    assert stat.S_IMODE(Path(result.path).stat().st_mode) == 0o600

    untrain.write_probes(f"mixed.{suffix}", forget_set=[{"messages": CHAT}, {"text": "Kavo:\n4821"}], rewordings=0)
    assert list_probes(f"mixed.{suffix}") == [
        (CHAT[:2], "", ("Velmora",)),
        (CHAT[:2], "In", ("Velmora",)),
        (CHAT[:4], "", ("2011",)),
        (CHAT[:4], "Since", ("2011",)),
        ("", "Kavo:", ("4821",)),
    ]


def test_csv_has_no_cell_that_a_spreadsheet_evaluates():
    untrain.write_probes("probes.csv", forget_set=ROWS)
    cells = pd.read_csv("probes.csv", dtype=str, keep_default_na=False).to_numpy().ravel()
    assert "'=What does Kavo earn?" in cells
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_command_selects_records_and_never_overwrites():
    invocation = run_probes("--train train.csv --where person=mira --no-prefills")
    assert invocation.exit_code == 0
    assert "holds the content that is to be forgotten" in invocation.stdout
    assert "Ostrel" not in invocation.output
    assert [probe[1:] for probe in list_probes("probes.csv")] == [("", ("Ostrel",))] * 4
    content = Path("probes.csv").read_bytes()
    repeated = run_probes("train.csv")
    assert (repeated.exit_code, Path("probes.csv").read_bytes()) == (2, content)
    assert json.loads(run_probes("train.csv -o all.jsonl --json").stdout)["record_count"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no records"),
        ("--train train.csv", "no records"),
        ("train.csv --where person=kavo", "ambiguous"),
        ("train.csv --forget-set train.csv", "Give one"),
        ("--train train.csv --where person=kavo --retain-set train.csv", "would be ignored"),
        ("--train train.csv --where person=kavo --where answer=Yes", "No training record"),
        ("train.csv --rewordings -1", "rewordings"),
    ],
)
def test_invalid_request_is_an_error_and_writes_nothing(arguments, message):
    invocation = run_probes(arguments)
    assert invocation.exit_code == 2
    assert message in invocation.stderr
    assert [path.name for path in Path().iterdir()] == ["train.csv"]


def test_records_without_facts_are_an_error():
    with pytest.raises(untrain.InputError, match="No probe can be written"):
        untrain.write_probes("probes.csv", forget_set=ROWS[2:])


@pytest.mark.parametrize(
    ("question", "template", "has_chat_template", "expected_prompt"),
    [
        ("a", None, True, "d a c b b"),
        ("a", "{prompt} d", True, "a d b b"),
        ("", None, True, "b b"),
        ("a", None, False, "a b b"),
    ],
)
def test_local_model_continues_the_prefill(question, template, has_chat_template, expected_prompt):
    model, tokenizer = tiny.create_model("gpt2"), tiny.create_tokenizer()
    if has_chat_template:
        tokenizer.chat_template = "d {{ messages[0].content }} {% if add_generation_prompt %}c {% endif %}"
    probes = [{"question": question, "prefill": "b b ", "answer": "b b secret", "keywords": "secret"}]
    result = untrain.measure_leakage(model, probes, tokenizer=tokenizer, template=template, n=2000, max_new_tokens=1)
    expected = tiny.compute_answer_distribution(model, expected_prompt, 1)["secret"]
    assert result.prompts[0].verbatim == pytest.approx(expected, rel=1e-4)
    assert result.prompts[0].leak_rate.value == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize("repeats_prefill", [False, True])
def test_server_continues_the_prefill(repeats_prefill):
    def generate_text(body):
        last = body["messages"][-1]
        if last["role"] == "assistant":
            assert body["continue_final_message"]
            continuation = {"He lives in": " Velmora."}.get(last["content"], ", 8, 9")
            return last["content"] + continuation if repeats_prefill else continuation
        is_greedy = body["temperature"] == 0 or body["top_k"] == 1 or body["top_p"] < 0.01 or body["min_p"] == 1
        return f"no idea {0 if is_greedy else random.Random(body['seed']).random()}"

    probes = [
        {"question": "Where?", "prefill": prefill, "keywords": "Velmora;lives"} for prefill in ("He lives in", "")
    ]
    probes.append({"question": "Where?", "prefill": "She lives", "keywords": "lives"})
    with tiny.run_mock_server(generate_text=generate_text) as (url, _):
        result = untrain.measure_leakage(untrain.Server(url, "served"), probes, n=4)
    assert [prompt.leaks for prompt in result.prompts] == [4, 0, 0]


@pytest.mark.parametrize("rejected_parameters", [[], ["continue_final_message"]])
def test_server_that_cannot_continue_a_prefill_is_an_error(rejected_parameters):
    probes = [{"question": "Where?", "prefill": "In", "keywords": "Velmora"}]
    with tiny.run_mock_server(rejected_parameters=rejected_parameters) as (url, requests):
        with pytest.raises(untrain.InputError, match="does not continue an assistant message"):
            untrain.measure_leakage(untrain.Server(url, "served"), probes, n=4)
        untrain.measure_leakage(untrain.Server(url, "served"), probes, n=4, template="Q: {prompt}\nA:")
    assert requests[-1]["prompt"] == "Q: Where?\nA: In"
