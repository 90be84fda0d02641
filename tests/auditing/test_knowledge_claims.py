"""An audit without training data reports `removed` only for rows that were known, probed and changed."""

import copy
from types import SimpleNamespace

import pytest
import torch

import facts
import untrain
from untrain.auditing.causal_lm import fact_evidence, fact_probing, knowledge_checks
from untrain.auditing.causal_lm.fact_probing import FactProber
from untrain.data.text_dataset import TextRecords
from untrain.leakage.record_facts import Fact, RetainedVocabulary
from untrain.methods.causal_lm import editor
from untrain.methods.causal_lm.knowledge import editing
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import clone_model
from untrain.models.tokenization import ExampleEncoder, TokenizedDataset
from untrain.results import Estimate
from untrain.results.records import FactKind, FactResult, FactStatus
from untrain.tasks.causal_lm.scorer import CausalLMScorer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def audit_rows(world, model, rows, before):
    return untrain.audit(
        model, forget_set=rows, retain_set=world.retained[:4], before=before, tokenizer=world.tokenizer
    )


def test_fact_that_follows_from_prefill_does_not_make_row_known(world):
    """The original model continues t1 with t41 for everyone, as a real one continues a city with its country."""
    people = enumerate(facts.generate_rows(400, 1))
    rows = [{**row, "answer": f"has t{index % 40} t{index % 40 + 40} and is is"} for index, row in people]
    original = facts.finetune_copy(world.base, rows, 5)
    unknown_row = {"question": "who is n39 n0", "answer": "has t1 t41"}
    audit = audit_rows(world, world.base, [unknown_row], original)
    assert audit.facts[1].before.value > 0.7
    assert (audit.verdict, audit.records[0].outcome) == ("inconclusive", "no-trace")


def test_certain_fact_is_a_leak_although_original_model_did_not_know_it(world):
    row = {**world.train[0], "answer": " ".join(world.train[0]["answer"].split()[:2])}
    audit = audit_rows(world, world.model, [row, *world.holdout[:2]], world.base)
    assert (audit.verdict, audit.records[0].outcome) == ("leaks", "exposed")


@pytest.mark.parametrize(("after", "expected"), [(0.095, "unsettled"), (0.01, "removed")])
def test_removal_requires_more_than_crossing_the_threshold(after, expected):
    estimates = (Estimate(value, value, value, 1) for value in (0.105, after))
    results = {"fact": FactResult(0, FactKind.NAME, FactStatus.REMOVED, 1, *estimates)}
    assert knowledge_checks._mark_undiminished_facts(results)["fact"].status == expected


def test_rows_beyond_token_budget_get_every_probe(world, monkeypatch):
    monkeypatch.setattr(fact_evidence, "CPU_TOKEN_BUDGET", 1)
    audit = audit_rows(world, world.model, world.train[:3], world.model)
    assert min(fact.probes for fact in audit.facts) > 1


def test_fact_across_window_border_is_probed(world, monkeypatch):
    model = LanguageModel.from_model(world.model, world.tokenizer)
    words = ["is"] * 15 + ["t1", "t2"] + ["is"] * 8
    record = TextRecords([{"text": " ".join(words)}], "forget set")[0]
    encoder = ExampleEncoder(model, None, 16)
    rows = TokenizedDataset.from_records(encoder, [record])
    fact = Fact(0, None, FactKind.NAME, "", "t1 t2", 0, 5)
    monkeypatch.setattr(fact_probing, "find_facts", lambda *_: [[fact]])
    prober = FactProber(rows, RetainedVocabulary([]))
    scorer = CausalLMScorer(world.model, SimpleNamespace(tokenizer=world.tokenizer, encoder=encoder))
    (score,) = prober.score_probes(scorer, prober.record_probes)[fact]
    token_ids = torch.tensor([facts.WORDS.index(word) for word in words[7:17]])
    with torch.no_grad():
        probabilities = world.model(token_ids[None, :-1]).logits[0, -2:].softmax(1)
    assert score.probability == pytest.approx(float(probabilities[[0, 1], token_ids[-2:]].prod()), rel=1e-3)


def test_subject_edit_keeps_half_precision(world, monkeypatch):
    """On a GPU, a copy for inference is not cast to float32."""
    for module in (editing, editor):
        monkeypatch.setattr(module, "copy_for_inference", clone_model)
    model, rows = copy.deepcopy(world.model).bfloat16(), world.train[:1]
    result = untrain.forget(model, forget_set=rows, retain_set=world.retained[:8], tokenizer=world.tokenizer)
    assert facts.compute_answer_nll(result.model, rows).item() > 2


def test_fit_does_not_restore_knowledge_of_earlier_request(world):
    arguments = {"tokenizer": world.tokenizer, "retain_set": world.retained[:8]}
    earlier = untrain.forget(world.model, forget_set=world.train[:1], **arguments)

    def fit(rows, seed):
        return world.fit([*rows, world.train[0]], seed)

    arguments = world.build_arguments(model=earlier.model, train=world.retained, ids=[0], previous=earlier, fit=fit)
    further_trained = facts.finetune_copy(earlier.model, world.retained, 1)
    with pytest.raises(untrain.InputError, match="omit `fit`"):
        untrain.forget(**arguments | {"model": further_trained, "base": earlier.model}, method="retrain")
    later = untrain.forget(**arguments | {"base": None})
    assert (later.result.method.name, later.audit.reference_models > 0) == ("approximate", True)
    assert later.audit.retrained is None
