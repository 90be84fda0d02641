"""A model that was fine-tuned with Alpaca's prompts is scored with them, for rows with and without an input."""

import pytest
import torch

import facts
from untrain.data.text_dataset import TextRecords
from untrain.models.causal_lm import LanguageModel
from untrain.models.scoring import SequenceScorer
from untrain.tasks.causal_lm.prompt_format import describe_prompt_format, select_encoder

REQUEST = "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
WITHOUT_INPUT = "Below is an instruction that describes a task. " + REQUEST + "### Response:\n{output}"
WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    + REQUEST
    + "### Input:\n{input}\n\n### Response:\n{output}"
)


@pytest.mark.parametrize(
    "input_template", [WITH_INPUT, WITHOUT_INPUT.replace("{instruction}", "{instruction} {input}")]
)
def test_selected_template_gives_the_tokens_of_training(input_template):
    rows = [
        {"instruction": row["question"], "input": f"n{index}" if index >= 4 else "", "output": row["answer"]}
        for index, row in enumerate(facts.generate_rows(8))
    ]
    tokenizer, model = facts.create_tokenizer(chat=False), facts.create_model("gpt2", resid_pdrop=0, embd_pdrop=0)
    texts = [(input_template if row["input"] else WITHOUT_INPUT).format(**row) + " <end>" for row in rows]
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(40):
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    records = list(TextRecords(rows, "training data"))
    scorer = SequenceScorer(LanguageModel.from_model(model, tokenizer), 64)
    encoder = select_encoder(scorer, records[:-1], records[-1:], None, 64)
    assert describe_prompt_format(encoder) == "the Alpaca template"
    assert [list(encoder(record, "A row")[0].tokens) for record in records] == tokenizer(texts)["input_ids"]
