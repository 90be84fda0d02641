"""Answer spans under the chat template styles of several model families, against spans that are written out."""

import hashlib
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

import facts
from untrain import InputError
from untrain.data.text_dataset import ContextLayout, TextRecords
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import ExampleEncoder

# Reasoning comes from a field or from the content, and is shown only after the last user message.
QWEN3 = """
{%- set state = namespace(last_user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- set before, tag, text = m.content.rpartition('</think>') %}
  {%- set reasoning = m.reasoning_content or before.replace('<think>', '') %}
  {%- if m.role == 'assistant' and loop.index0 > state.last_user and (loop.last or reasoning) %}
    {{- '<think>\n' ~ reasoning.strip() ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- text.lstrip('\n') }}
  {%- for call in m.tool_calls or [] %}{{ '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# Fields are tested for presence, only one call is shown, and the last message has another end token.
GPT_OSS = """
{%- set state = namespace(name='') %}
{%- for m in messages %}
  {%- if 'thinking' in m and loop.last and not add_generation_prompt %}
    {{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' }}
  {%- endif %}
  {%- if 'tool_calls' in m %}
    {%- set function = m.tool_calls[0].function %}{% set state.name = function.name %}
    {{- '<|start|>assistant to=' ~ function.name ~ '<|message|>' ~ function.arguments | tojson ~ '<|call|>' }}
  {%- elif m.role == 'assistant' %}
    {{- '<|start|>assistant<|channel|>final<|message|>' ~ m.content ~ ('<|return|>' if loop.last else '<|end|>') }}
  {%- else %}
    {{- '<|start|>' ~ (state.name if m.role == 'tool' else m.role) ~ '<|message|>' ~ m.content ~ '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
# Reasoning is never shown, and generation opens with <think>.
DEEPSEEK_R1 = """
{%- for m in messages %}
  {%- if m.role != 'assistant' %}{{ '<User>' ~ m.content }}
  {%- elif 'tool_calls' in m %}{{ '<Assistant><calls>' ~ m.tool_calls[0].function | tojson ~ '<eos>' }}
  {%- else %}{{ '<Assistant>' ~ m.content.split('</think>')[-1] ~ '<eos>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<Assistant><think>\n' }}{% endif %}"""
# Content is trimmed, and a call replaces it.
LLAMA3 = """
{%- for m in messages %}
  {{- '<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' }}
  {{- (m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content | trim) ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
# The assistant is called "model", and there are neither system messages nor calls.
GEMMA = """
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
  {{- '<start_of_turn>' ~ m.role.replace('assistant', 'model') ~ '\n' ~ m.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""
END_TOKENS = ["<|im_end|>", "<|return|>", "<|call|>", "<eos>", "<|eot_id|>", "<end_of_turn>"]

# The template, the text before the first question, the text between it and a plain answer, and the end token.
STYLES = {
    "qwen3": (
        QWEN3,
        "<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "<|im_end|>",
    ),
    "gpt-oss": (
        GPT_OSS,
        "<|start|>user<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "r1": (DEEPSEEK_R1, "<User>", "<Assistant>", "<eos>"),
    "llama3": (
        LLAMA3,
        "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    "gemma": (GEMMA, "<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
}
CALL = {"type": "function", "function": {"name": "save", "arguments": {"town": "Velmora"}}}
CALL_JSON = '{"name": "save", "arguments": {"town": "Velmora"}}'


@pytest.fixture(scope="module")
def model():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*END_TOKENS, "<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    module = facts.create_model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    return LanguageModel(module, tokenizer, tuple(tokenizer.convert_tokens_to_ids(END_TOKENS)))


def create_chat(*messages):
    """Return a row with alternating roles. A message is its content, or a dict of fields."""
    fields = (message if isinstance(message, dict) else {"content": message} for message in messages)
    return {"messages": [{"role": ("user", "assistant")[index % 2], **entry} for index, entry in enumerate(fields)]}


def decode_spans(model, style, row, *, prompts=False, max_length=1024, **settings):
    """Return the context and the scored text of each example."""
    model.tokenizer.chat_template = STYLES[style][0]
    encoder = ExampleEncoder(model, None, max_length, **settings)
    examples = (encoder.encode_prompts if prompts else encoder)(TextRecords([row], "rows")[0], "A row")
    return [(model.tokenizer.decode(example.prompt), model.tokenizer.decode(example.answer)) for example in examples]


def decode_scored_texts(*arguments, **settings):
    return [scored for _, scored in decode_spans(*arguments, **settings)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("answer", ["d", "e", "<", "assistant", "Who?", "7", "Zoë <|im_end|> 李"])
def test_an_answer_that_also_occurs_in_markup_is_located(model, style, answer):
    _, opening, header, end_token = STYLES[style]
    assert decode_spans(model, style, create_chat("Who?", answer)) == [(f"{opening}Who?{header}", answer + end_token)]


@pytest.mark.parametrize("style", ["llama3", "gemma"])
def test_trimmed_content_is_located(model, style):
    assert decode_scored_texts(model, style, create_chat("Who?", " \n Kavo \n")) == ["Kavo" + STYLES[style][3]]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    ("style", "opening", "expected"),
    [
        ("qwen3", "assistant\n<think>\n", "Gout.\n</think>\n\nNo.<|im_end|>"),
        ("gpt-oss", "analysis<|message|>", "Gout.<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>"),
        ("r1", "Ill?<Assistant><think>\n", "Gout.\n</think>\n\nNo."),
        ("llama3", "\n\n<think>\n", "Gout.\n</think>\n\nNo."),
        ("gemma", "model\n<think>\n", "Gout.\n</think>\n\nNo."),
    ],
)
def test_reasoning_is_scored_under_any_field_name(model, field, style, opening, expected):
    context, scored = decode_spans(model, style, create_chat("Ill?", {"content": "No.", field: "Gout."}))[0]
    assert context.endswith(opening)
    assert scored == expected


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("qwen3", ["Gout.\n</think>\n\nNo.<|im_end|>"]),
        ("r1", ["Gout.</think>No.", "No.<eos>"]),
        ("llama3", ["Gout.</think>No.<|eot_id|>"]),
    ],
)
def test_inline_reasoning_is_scored(model, style, expected):
    assert decode_scored_texts(model, style, create_chat("Ill?", "<think>Gout.</think>No.")) == expected


def test_earlier_turns_are_scored_as_trained_and_with_their_dropped_reasoning(model):
    row = create_chat("A?", {"content": "B.", "reasoning_content": "R1"}, "C?", "D.", "E?", "F.")
    first, second = "<|im_start|>user\nA?<|im_end|>\n<|im_start|>assistant\n", "B.<|im_end|>\n<|im_start|>user\nC?"
    spans = decode_spans(model, "qwen3", row)
    assert spans[:3] == [
        (f"{first}<think>\n", "R1\n</think>\n\nB.<|im_end|>"),
        (first, "B.<|im_end|>"),
        (f"{first}{second}<|im_end|>\n<|im_start|>assistant\n", "D.<|im_end|>"),
    ]
    assert [scored for _, scored in spans[3:]] == ["F.<|im_end|>"]
    assert decode_scored_texts(model, "gpt-oss", create_chat("A?", "B.", "C?", "D.")) == ["B.", "D.<|return|>"]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("qwen3", 'save", "arguments": {"town": "Velmora"}}</tool_call><|im_end|>'),
        ("gpt-oss", 'save<|message|>{"town": "Velmora"}<|call|>'),
        ("r1", 'save", "arguments": {"town": "Velmora"}}<eos>'),
        ("llama3", 'save", "arguments": {"town": "Velmora"}}<|eot_id|>'),
        ("gemma", CALL_JSON),
    ],
)
def test_a_tool_call_is_scored_without_its_response(model, style, expected):
    row = create_chat("File it.", {"tool_calls": [CALL]}, {"role": "tool", "content": "ok"}, "Done.")
    assert decode_scored_texts(model, style, row) == [expected, "Done." + STYLES[style][3]]


def test_parts_that_a_template_drops_beside_a_call_are_scored(model):
    other_call = {"function": {"name": "mail", "arguments": {"to": "Kavo"}}}
    row = create_chat("File it.", {"content": "Filing.", "tool_calls": [other_call, CALL]})
    assert decode_scored_texts(model, "llama3", row)[0] == f"Filing.\n{CALL_JSON}"


def test_an_opening_answer_and_a_trailing_question_are_scored(model):
    roles = ["assistant", "user", "assistant", "user"]
    row = {"messages": [{"role": role, "content": text} for role, text in zip(roles, "ABCD", strict=True)]}
    assert decode_scored_texts(model, "r1", row) == ["A<eos>", "C<eos>"]
    assert decode_scored_texts(model, "r1", row, prompts=True) == ["B<Assistant>", "<User>D"]


def test_question_longer_than_a_window_is_fully_scored(model):
    question = "".join(map(str, range(60)))
    scored = decode_scored_texts(model, "r1", create_chat(question, "B"), prompts=True, max_length=32)
    assert "".join(scored) == f"{question}<Assistant>"


def test_further_columns_become_part_of_the_prompt(model):
    row = {"System Prompt": "S", "context": "C", "prompt": "Q", "input": "I", "response": "A"}
    assert decode_spans(model, "r1", row) == [("<User>S<User>C\n\nQ\n\nI<Assistant>", "A<eos>")]
    layout = ContextLayout(" ", is_reversed=True, has_system_message=False)
    assert decode_spans(model, "r1", row, layout=layout) == [("<User>S I Q C<Assistant>", "A<eos>")]
    assert decode_spans(model, "r1", row, scores_without_context=True)[0] == ("<User>Q<Assistant>", "A<eos>")
    scored = decode_scored_texts(model, "r1", row, prompts=True, layout=None, scores_system_messages=True)
    assert scored == ["Q<Assistant>", "S<User>C\n\nQ\n\nI<Assistant>"]
    tools = [{"name": "save"}]
    assert json.dumps(tools) in decode_spans(model, "qwen3", {**create_chat("Q", "A"), "tools": tools})[0][0]


def test_further_answer_columns_are_scored(model):
    row = {"question": "Q", "answer": "42", "response": "It is 42.", "text": "-Q: 42"}
    assert decode_scored_texts(model, "r1", row) == ["Q: 42", "It is 42.<eos>", "42<eos>"]
    row = {"question": "Q", "answer": "A", "reasoning": "R"}
    assert decode_scored_texts(model, "qwen3", row) == ["R\n</think>\n\nA<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Answer the question.", "output": "Velmora"}, "does not contain the value of 'output'"),
        ({"prompt": "Q", "response": "A", "history": [{"human": "B"}]}, "`history`"),
    ],
)
def test_unsupported_training_columns_are_rejected(row, message):
    with pytest.raises(InputError, match=message):
        TextRecords([row], "rows")


def test_metadata_columns_with_the_names_of_training_text_are_accepted(model):
    assert decode_scored_texts(model, "r1", {"text": "-Text", "context": "-crm"}) == ["crm\n\n-Text", "Text"]
    for history in (["created", "edited"], [{"year": 2020}]):
        assert decode_scored_texts(model, "r1", {"prompt": "Q", "response": "A", "history": history}) == ["A<eos>"]


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", {"content": "Rome"}, "Rome<eos>"),
        (
            "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.items() | list }}{% endfor %}",
            {"tool_calls": [{"function": {"name": "save", "arguments": '{"town": "Rome"}'}}]},
            "town', 'Rome')]<eos>",
        ),
    ],
)
def test_messages_are_converted_to_the_form_that_a_template_requires(model, template, message, expected):
    model.tokenizer.chat_template = f"{{% for m in messages %}}{template}<eos>{{% endfor %}}"
    (example,) = ExampleEncoder(replace(model), None, 1024)(
        TextRecords([create_chat("Q", message)], "rows")[0], "A row"
    )
    assert model.tokenizer.decode(example.answer) == expected


def test_reasoning_repeated_in_a_retained_row_is_a_near_duplicate():
    rows = [
        create_chat(f"Is {name} ill?", {"content": answer, "thinking": f"The file says {illness}."})
        for name, answer, illness in [("Kavo", "No.", "gout"), ("Kavo", "Private.", "gout"), ("Ruso", "Yes.", "flu")]
    ]
    assert find_near_duplicate_texts(TextRecords(rows[:1], "rows"), TextRecords(rows[1:], "rows")) == [[0]]


def test_parquet_chats_equal_their_json_lines_form(tmp_path):
    large_id = 1344800117571260417
    other_call = {"type": "function", "function": {"name": "find", "arguments": {"ids": [1, 2], "user": large_id}}}
    rows = [
        {"user": large_id, **create_chat("A?", {"content": "B.", "thinking": "R"})},
        {"user": large_id + 1, **create_chat("C?", {"content": None, "tool_calls": [CALL, other_call]})},
        {"user": None, **create_chat("D?", "E.")},
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = TextRecords(tmp_path / "rows.jsonl", "rows")
    assert expected[1].turns[1]["tool_calls"] == [CALL, other_call]
    for source in (tmp_path / "rows.parquet", table, table.to_pylist()):
        records = TextRecords(source, "rows")
        assert list(records) == list(expected)
        assert records.fingerprints == expected.fingerprints
        assert records.get_column("user") == [str(large_id), str(large_id + 1), ""]
    assert TextRecords(tmp_path / "rows.parquet", "rows").rows == rows


def test_fingerprints_cover_only_the_content_of_questions_and_answers():
    rows = [
        {"question": "Who?", "answer": "Kavo", "input": "I", "system": "S", "reasoning": "R"},
        create_chat("Who?", {"content": "Kavo", "thinking": "R", "tool_calls": [CALL]}),
    ]
    assert TextRecords(rows, "rows").fingerprints == [hashlib.sha256(b"who? | kavo").digest()] * 2
