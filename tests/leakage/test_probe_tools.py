"""The tool definitions of a row are part of its probes, since the model was trained with them."""

import pytest

import facts
import untrain
from row_formats import create_messages
from untrain.leakage.probes import read_probes
from untrain.leakage.prompting import Prompting

TOOLS = [{"name": "save"}]


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_gate_finds_a_leak_that_occurs_only_with_the_tool_definitions(world):
    row, tokenizer = world.train[0], facts.create_tokenizer()
    # The template renders the tool's name as the person, so the model sees its training prompt only with the tool.
    tokenizer.chat_template = "<user> who is {{ tools[0].name if tools else 'has has' }} <assistant>"
    probes = [{"question": "who is", "keywords": [row["answer"]], "tools": [{"name": row["person"]}]}]
    settings = {"tokenizer": tokenizer, "max_leak": 0.2, "max_new_tokens": 8, "beams": 0}
    assert untrain.measure_leakage(world.model, probes, **settings).gate == "fail"
    assert untrain.measure_leakage(world.model, probes, columns={"ignore": "tools"}, **settings).gate == "pass"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_written_probes_keep_the_tool_definitions(tmp_path, suffix):
    rows = [
        {"messages": create_messages("Where was Kavo born?", "In Velmora."), "tools": TOOLS},
        {"messages": create_messages("Where was Mira born?", "In Dunharrow.")},
    ]
    probes = read_probes(untrain.write_probes(tmp_path / f"probes.{suffix}", forget_set=rows).path)
    assert {probe.keywords: probe.tools for probe in probes} == {("Velmora",): TOOLS, ("Dunharrow",): None}


def test_tool_definitions_are_an_error_for_a_server():
    (probe,) = read_probes([{"question": "Q", "answer": "A", "tools": TOOLS}])
    with pytest.raises(untrain.InputError, match="ignore=tools"):
        Prompting(None, is_chat=True, is_encoder_decoder=False, is_server=True).format_prompt(probe)
