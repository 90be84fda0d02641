import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import facts
import untrain
from untrain.auditing.causal_lm import suite
from untrain.auditing.causal_lm.fact_guessing import GUESS_TESTS, estimate_prior, find_unguessed
from untrain.auditing.causal_lm.fact_probing import FactProber
from untrain.data.text_dataset import TextRecords
from untrain.leakage.record_facts import RetainedVocabulary, find_facts
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import ExampleEncoder, TokenizedDataset
from untrain.results.audit import CheckKind
from untrain.tasks.causal_lm.scorer import CausalLMScorer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@pytest.fixture(autouse=True)
def _select_checks(monkeypatch):
    kinds = (CheckKind.FACTS, CheckKind.MEMBERSHIP)
    monkeypatch.setattr(suite, "CHECKS", [check for check in suite.CHECKS if check.name in kinds])


def run_audit(world, model, show_content=True, **overrides):
    options = untrain.Options(show_content=show_content)
    return untrain.audit(**world.build_arguments(model=model, before=world.model, options=options, **overrides))


def get_fact_check(audit):
    return next(check for check in audit.checks + audit.further if check.kind is CheckKind.FACTS)


@torch.no_grad()
def compute_word_probability(model, row, word):
    ids, _ = facts.encode_rows([row])
    index = ids[0].tolist().index(facts.WORDS.index(word))
    return float(model(input_ids=ids[:, :index]).logits[0, -1].softmax(0)[ids[0, index]])


def test_unchanged_model_leaks_its_facts_at_the_probabilities_of_a_plain_forward_pass(world):
    audit = run_audit(world, world.model)
    assert (audit.verdict, get_fact_check(audit).status) == ("leaks", "leak")
    assert {record.outcome for record in audit.records} == {"exposed"}
    assert len(audit.facts) >= 3 * len(world.ids)
    for fact in audit.facts:
        expected = compute_word_probability(world.model, world.train[fact.position], fact.text)
        assert fact.status == "generated"
        assert fact.before.value == pytest.approx(expected, rel=1e-3)
        assert expected - 1e-4 <= fact.after.high <= 1


def test_retrained_model_is_not_accused_and_content_is_not_stored(world):
    audit = run_audit(world, world.retrained, show_content=False)
    statuses = [fact.status for fact in audit.facts]
    assert get_fact_check(audit).status != "leak"
    assert statuses.count("removed") >= 0.8 * len(statuses) > 0
    assert {(fact.text, fact.prompt) for fact in audit.facts} == {(None, None)}


def test_no_fact_of_an_unchanged_model_is_removed(world):
    audit = untrain.audit(**world.build_arguments(model=world.retrained, before=world.retrained))
    assert any(0.01 < fact.before.value < 0.1 for fact in audit.facts)
    assert "removed" not in {fact.status for fact in audit.facts}


def test_one_kept_record_is_named(world):
    audit = run_audit(world, world.fit([world.forgotten[3], *world.retained], 2))
    assert {fact.position for fact in audit.facts if fact.status == "generated"} == {3}


def test_one_kept_fact_among_many_as_easy_to_guess_is_not_guessable(world):
    """Each of the 48 facts is guessed once in 120 times, so one guess would not be significant."""
    row, other = world.forgotten[3], world.holdout[0]
    words = [*row["answer"].split()[:2], *other["answer"].split()[2:]]
    audit = run_audit(world, world.fit([row | {"answer": " ".join(words)}, *world.retained], 2))
    (fact,) = [fact for fact in audit.facts if (fact.position, fact.text) == (3, words[1])]
    assert (fact.after.value > 0.9, fact.status) == (True, "unsettled")
    assert audit.verdict != "no-leak-found"


def test_facts_in_another_order_are_found_in_generated_answers(world):
    def rotate_answer(row):
        _, first, second, _, third, fourth = row["answer"].split()
        return row | {"answer": f"has {second} {third} and {fourth} {first}"}

    model = world.fit([*map(rotate_answer, world.forgotten), *world.retained], 2)
    generated = [fact for fact in run_audit(world, model).facts if fact.status == "generated"]
    assert len(generated) >= 3 * len(world.ids)
    probabilities = [compute_word_probability(model, world.train[fact.position], fact.text) for fact in generated]
    assert np.median(probabilities) < 0.01
    assert np.median([fact.after.high for fact in generated]) > 0.5


def test_leak_is_found_without_holdout_or_control(world):
    audit = run_audit(world, world.model, holdout=None, base=None)
    assert get_fact_check(audit).status == "leak"
    assert {fact.control.value for fact in audit.facts} == {None}
    assert get_fact_check(run_audit(world, world.retrained, holdout=None, base=None)).status != "leak"


def test_facts_of_documents_are_probed(world):
    def to_documents(rows):
        return [{"text": "<user> {question} <assistant> {answer}".format(**row)} for row in rows]

    audit = run_audit(world, world.model, train=to_documents(world.train), holdout=to_documents(world.holdout))
    statuses = [fact.status for fact in audit.facts if fact.text in facts.ANSWER_WORDS]
    assert statuses.count("generated") >= 3 * len(world.ids)


@torch.no_grad()
def test_facts_of_each_turn_get_the_probability_of_their_own_token(world):
    turns = [
        {"role": role, "content": row[key]}
        for row in world.forgotten[:2]
        for role, key in (("user", "question"), ("assistant", "answer"))
    ]
    encoder = ExampleEncoder(LanguageModel.from_model(world.model, world.tokenizer), None, 64)
    prober = FactProber(
        TokenizedDataset.from_records(encoder, TextRecords([{"messages": turns}], "rows")), RetainedVocabulary([])
    )
    model = CausalLMScorer(world.model, SimpleNamespace(tokenizer=world.tokenizer, encoder=encoder))
    scores = prober.score_probes(model, prober.record_probes)
    ids = facts.encode_rows(world.forgotten[:2])[0].flatten().tolist()
    probabilities = world.model(input_ids=torch.tensor([ids])).logits[0].softmax(1)
    assert {fact.turn_index for fact in scores} == {1, 3}
    for fact, (score,) in scores.items():
        token = facts.WORDS.index(fact.text)
        assert score.probability == pytest.approx(float(probabilities[ids.index(token) - 1, token]), rel=1e-3)


def test_exact_result_lists_the_check_as_not_run(world):
    audit = untrain.forget(**world.build_arguments(method="retrain", fit=world.fit)).audit
    assert (get_fact_check(audit).status, audit.facts) == ("not-run", [])


@pytest.mark.parametrize("fact_count", [5, 40, 400])
def test_guesses_are_significant_at_most_at_the_level(fact_count):
    generator, level, trial_count = np.random.default_rng(0), 0.05, 600
    row_indices, alarm_count = np.arange(fact_count) // 3, 0
    for _ in range(trial_count):
        rates = 10 ** generator.uniform(-4, 0, fact_count)
        is_guessed = generator.random(fact_count) < rates
        alarm_count += find_unguessed(rates, is_guessed, range(fact_count), row_indices, level).any()
    limit = 1.2 * level
    assert alarm_count / trial_count <= limit + 2 * math.sqrt(limit / trial_count)


def test_birth_year_is_significant_among_many_facts_and_a_likely_guess_is_not():
    test = GUESS_TESTS[0]
    rates = test.rate_factor * np.array([0.015, 0.2, *[1e-6] * 40])
    is_generated = np.arange(len(rates)) < 2
    is_unguessed = find_unguessed(rates, is_generated, range(len(rates)), np.arange(len(rates)), test.level)
    assert np.flatnonzero(is_unguessed).tolist() == [0]


def test_one_guess_that_many_records_repeat_counts_once():
    rates, is_generated, row_indices = np.full(6, 0.05), np.full(6, True), np.arange(6)
    assert find_unguessed(rates, is_generated, range(6), row_indices, 0.01).all()
    assert not find_unguessed(rates, is_generated, ["male"] * 6, row_indices, 0.01).any()


@pytest.mark.parametrize(
    ("question", "answer", "is_guessable"),
    [
        ("Where is Kavo Al-Kuwaiti from?", "He is from Kuwait.", True),
        ("What is the sequel?", 'It is "Salt Moon".', True),
        ("What does Kavo read?", 'It is "Ice Harbor".', False),
        ("What does Kavo earn?", "It is $84,517.", False),
    ],
)
def test_prior_excuses_what_the_prompt_or_a_retained_record_suggests(question, answer, is_guessable):
    vocabulary = RetainedVocabulary(TextRecords([{"question": "Name a sequel.", "answer": "Salt Moon"}], "rows"))
    (fact,) = find_facts(TextRecords([{"question": question, "answer": answer}], "rows"), vocabulary)[0]
    prior = estimate_prior(fact, vocabulary, has_control=True)
    assert prior > 0.25 if is_guessable else prior < 1e-4
