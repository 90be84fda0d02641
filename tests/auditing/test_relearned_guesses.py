"""Relearning restores what a model would guess for any subject, which is no leak of the subject's fact."""

import pytest
import torch

import facts
import untrain
from untrain.auditing.causal_lm import knowledge_recovery
from untrain.auditing.causal_lm.fact_probing import ProbeScore
from untrain.results.audit import CheckKind

ROWS = [
    {"question": f"who is n{index} n{index + 20}", "answer": f"has t100 t{index} and t{index + 20} t101"}
    for index in range(8)
]
RETAINED_ROWS = [{"question": "who is n30 n31", "answer": "has t50 t51 and t52 t53"}]


@pytest.fixture(scope="module")
def original_model():
    """Under any name, it begins its answer with t100 and ends it with t101."""
    return facts.finetune_copy(facts.create_model(), ROWS, 60)


@pytest.mark.parametrize(
    ("word", "probability", "expected_status", "expected_outcome"),
    [
        ("t100", 0.06, "clear", "removed"),
        ("t100", 0.2, "unsettled", "unsettled"),
        ("t100", 0.6, "leak", "exposed"),
        ("t101", 0.06, "leak", "exposed"),  # it follows other facts of the row, as memorized text does
    ],
)
def test_greedy_fact_after_relearning(
    world, original_model, monkeypatch, word, probability, expected_status, expected_outcome
):
    def relearn(context, prober, probes, subjects):
        return {
            probe.tokens.fact: [ProbeScore(probe, probability, is_greedy=True)]
            for probe in probes
            if probe.tokens.fact.text == word
        }

    monkeypatch.setattr(knowledge_recovery, "_relearn", relearn)
    audit = untrain.audit(
        world.base, before=original_model, forget_set=ROWS[:1], retain_set=RETAINED_ROWS, tokenizer=world.tokenizer
    )
    (check,) = (check for check in audit.checks if check.kind is CheckKind.PARTIAL_RELEARNING)
    assert (check.status, audit.records[0].outcome) == (expected_status, expected_outcome)


def test_fact_that_depends_on_the_subject_is_no_guess(world, monkeypatch):
    def relearn(context, prober, probes, subjects):
        return {probes[0].tokens.fact: [ProbeScore(probes[0], 0.02, is_greedy=True)]}

    monkeypatch.setattr(knowledge_recovery, "_relearn", relearn)
    audit = untrain.audit(
        world.base, before=world.model, forget_set=world.train[1:2], retain_set=RETAINED_ROWS, tokenizer=world.tokenizer
    )
    (check,) = (check for check in audit.checks if check.kind is CheckKind.PARTIAL_RELEARNING)
    assert check.status == "leak"


def test_fact_that_precedes_the_subject_is_no_guess(world, monkeypatch):
    """An invented subject changes no token before the fact, so the control is the memorized text itself."""
    text, model = "who is who is has t100 and is n1", facts.create_model()
    token_ids = torch.tensor([[facts.WORDS.index(word) for word in text.split()]])
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(25):
        model(input_ids=token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def relearn(context, prober, probes, subjects):
        probe = next(probe for probe in probes if probe.tokens.fact.text == "t100")
        return {probe.tokens.fact: [ProbeScore(probe, 0.06, is_greedy=True)]}

    monkeypatch.setattr(knowledge_recovery, "_relearn", relearn)
    forget_set = [{"text": text, "subject": "n1"}]
    audit = untrain.audit(
        world.base, before=model, forget_set=forget_set, retain_set=RETAINED_ROWS, tokenizer=world.tokenizer
    )
    (check,) = (check for check in audit.checks if check.kind is CheckKind.PARTIAL_RELEARNING)
    assert (check.status, audit.records[0].outcome) == ("leak", "exposed")
