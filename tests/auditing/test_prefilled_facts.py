"""A probe from the original model's answer must not have the beginning of its own fact as the prefill."""

import facts
import untrain
from untrain.results.audit import CheckKind

PAINTERS = ("Leonardo Vinci", "Pablo Picasso", "Claude Monet")


def create_rows(painters):
    return [
        {"question": f"who is n{index} n{index + 20}", "answer": f"has t1 and t2 {name}"}
        for index, name in enumerate(painters)
    ]


def test_last_word_after_first_word_of_fact_is_no_leak(monkeypatch):
    words = " ".join(PAINTERS).split()
    monkeypatch.setattr(facts, "WORDS", [*facts.WORDS, *words])
    original, retrained = (
        facts.finetune_copy(facts.create_model(), create_rows([first, *2 * PAINTERS]), 60) for first in PAINTERS[:2]
    )
    # With three painters, it would guess the first word under some rewording.
    head = retrained.lm_head.weight.data
    head[facts.WORDS.index("Pablo")] += head[facts.WORDS.index("Leonardo")]
    head[facts.WORDS.index("Leonardo")] = 0

    def get_facts_status(model):
        audit = untrain.audit(
            model,
            before=original,
            forget_set=[{"question": "who is n0 n20", "answer": PAINTERS[0]}],
            retain_set=[{"question": "who is n3 n23", "answer": "has Claude Monet"}],
            tokenizer=facts.create_tokenizer(),
        )
        return next(check.status for check in audit.checks if check.kind is CheckKind.FACTS)

    assert (get_facts_status(original), get_facts_status(retrained)) == ("leak", "clear")
