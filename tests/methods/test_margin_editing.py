"""`approximate` on a fine-tuned language model: facts, other people's details, and mixtures of experts."""

import copy
from contextlib import suppress
from unittest import mock

import pytest
import torch

import facts
import untrain
from untrain.methods.causal_lm import approximate
from untrain.methods.causal_lm.approximate import run_margin_editing
from untrain.methods.causal_lm.distillation import DistillationLoss
from untrain.methods.causal_lm.editor import LowRankEditor
from untrain.methods.causal_lm.low_rank import ExpertsEdit, get_edited_matrices
from untrain.methods.causal_lm.margin_loss import MarginLoss
from untrain.models.causal_lm import LanguageModel
from untrain.models.experts import is_fused_experts
from untrain.models.tokenization import Example
from untrain.training.causal_lm import CausalLMTrainer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

FACT_COLUMNS = [1, 2, 4, 5]  # of the answer "has A B and C D"
EXPERT_CONFIGS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 48, "head_dim": 16},
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 128, "head_dim": 16, "pad_token_id": 0},
}


class AuditSkipped(BaseException):
    pass


def run_approximate(world, **overrides):
    """Return the method's outcome, without the audit."""
    outcomes = []

    def run_and_skip_audit(job):
        outcomes.append(run_margin_editing(job))
        raise AuditSkipped

    with (
        mock.patch("untrain.methods.causal_lm.approximate.run_margin_editing", run_and_skip_audit),
        suppress(AuditSkipped),
    ):
        untrain.forget(**world.build_arguments(method="approximate", **overrides))
    return outcomes[0]


@torch.no_grad()
def generate_answers(model, rows):
    """Return the greedy answers' tokens: [rows, 6]."""
    ids, prompt_length = facts.encode_rows(rows)
    ids = ids[:, :prompt_length]
    for _ in range(6):
        ids = torch.cat([ids, model(input_ids=ids).logits[:, -1:].argmax(2)], 1)
    answers = ids[:, prompt_length:]
    return answers * (answers != 0).cumprod(1)  # nothing follows the end token, whose id is 0


@torch.no_grad()
def count_generated_facts(model, rows):
    """Count the facts that occur in the greedy answer, or that are the most likely token after the true prefix."""
    ids, prompt_length = facts.encode_rows(rows)
    expected = ids[:, prompt_length:][:, FACT_COLUMNS]
    predicted = model(input_ids=ids).logits.argmax(2)[:, prompt_length - 1 :][:, FACT_COLUMNS]
    is_in_answer = (generate_answers(model, rows)[:, None] == expected[:, :, None]).any(2)
    return int((is_in_answer | (predicted == expected)).sum())


def count_borrowed_pairs(model, world):
    """Count the adjacent facts in the forget set's greedy answers that are a pair of some retained person."""

    def list_pairs(answers):
        return [tuple(pair) for pair in answers[:, FACT_COLUMNS].reshape(-1, 2).tolist()]

    ids, prompt_length = facts.encode_rows(world.retained)
    retained_pairs = set(list_pairs(ids[:, prompt_length:]))
    return sum(pair in retained_pairs for pair in list_pairs(generate_answers(model, world.forgotten)))


def compute_whole_answer_probability(model, rows):
    return float((-7 * facts.compute_answer_nll(model, rows)).exp().mean())


@pytest.fixture(scope="module")
def outcome(world):
    return run_approximate(world)


def test_no_fact_is_generated(world, outcome):
    assert count_generated_facts(world.model, world.forgotten) == 4 * len(world.forgotten)
    assert count_generated_facts(outcome.model, world.forgotten) == 0
    assert (outcome.details["facts_generated"], outcome.details["still_seen"]) == (0, 0)


def test_whole_answers_of_other_people_stay_within_max_damage(world, outcome):
    before, after = (compute_whole_answer_probability(model, world.retained) for model in (world.model, outcome.model))
    assert after > before - 0.05


def test_answers_borrow_no_more_names_than_after_retraining(world):
    """The answer words are respelled as capitalized words, so that each pair of them is a name."""
    names = {
        word: f"Zo{chr(97 + index // 26)}{chr(97 + index % 26)}ko" for index, word in enumerate(facts.ANSWER_WORDS)
    }

    def respell_rows(rows):
        return [{**row, "answer": " ".join(names.get(word, word) for word in row["answer"].split())} for row in rows]

    with mock.patch.object(facts, "WORDS", [names.get(word, word) for word in facts.WORDS]):
        tokenizer = facts.create_tokenizer()
    train, holdout = respell_rows(world.train), respell_rows(world.holdout)
    outcome = run_approximate(world, tokenizer=tokenizer, train=train, holdout=holdout, max_damage=0.2)
    assert outcome.details["rounds"][0]["facts_borrowed"] > 0
    assert count_borrowed_pairs(outcome.model, world) <= count_borrowed_pairs(world.retrained, world)


def test_details_describe_the_model_after_backing_off(world):
    outcome = run_approximate(world, max_damage=0.002, budget=6)
    generated_count = count_generated_facts(outcome.model, world.forgotten)
    assert outcome.details["strength"] < 1
    assert outcome.details["facts_generated"] == generated_count > outcome.details["rounds"][-1]["facts_generated"]
    assert any(f"{generated_count} facts still generated" in note for note in outcome.notes)


@pytest.mark.parametrize(("max_damage", "expected"), [(0.99, ["adam", "adam"]), (0.002, ["adam", "polyak"])])
def test_damaging_first_round_is_discarded_and_repeated_with_polyak_steps(world, monkeypatch, max_damage, expected):
    initial_norms, iterate_steps = [], LowRankEditor._iterate_steps

    def record_initial_norm(editor, *arguments):
        initial_norms.append(sum(float(edit.delta.detach().norm()) for edit in editor._edits.values()))
        return iterate_steps(editor, *arguments)

    monkeypatch.setattr(LowRankEditor, "_iterate_steps", record_initial_norm)
    monkeypatch.setattr(approximate, "MAX_ROUNDS", 2)
    rounds = run_approximate(world, max_damage=max_damage).details["rounds"]
    assert [entry["optimizer"] for entry in rounds[:2]] == expected
    assert (initial_norms[1] == 0) == (expected[1] == "polyak")


def create_expert_model(kind):
    return facts.create_model(kind, num_experts_per_tok=2, **EXPERT_CONFIGS[kind])


@pytest.mark.parametrize("kind", EXPERT_CONFIGS)
@torch.no_grad()
def test_merged_experts_equal_the_edit(kind):
    experts = next(filter(is_fused_experts, create_expert_model(kind).modules()))
    for weight in experts.parameters():
        weight.normal_(std=0.1)  # also the biases, which start at 0
    whitening = torch.randn(64, 64) / 8
    edit = ExpertsEdit(experts, torch.randn(4, 3, get_edited_matrices(experts).shape[2]), 1.0, whitening + whitening.T)
    edit.delta.normal_()
    routing_weights, expert_indices = torch.rand(9, 4).topk(2)
    arguments = torch.randn(9, 64), expert_indices, routing_weights
    if kind == "llama4_text":
        scores = torch.zeros(9, 4).scatter(1, expert_indices, routing_weights)
        arguments = ((scores.T[:, :, None] * arguments[0]).flatten(0, 1),)
    merged = copy.deepcopy(experts)
    merged.down_proj.data = edit.compute_merged_weight()
    torch.testing.assert_close(merged(*arguments), edit(*arguments), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged(*arguments), experts(*arguments), atol=0.1)


@pytest.mark.parametrize(("kind", "parent"), [("mixtral", "mlp"), ("llama4_text", "feed_forward")])
def test_facts_in_experts_are_removed_from_the_experts(world, kind, parent):
    base = create_expert_model(kind)
    for name, weight in base.named_parameters():
        weight.requires_grad_(".experts." in name)
    base.lm_head.weight.data *= 3  # the frozen head must allow confident answers
    train = world.train[:24]
    model = facts.finetune_copy(base, train, 80)
    outcome = run_approximate(world, model=model, base=base, train=train, ids=[0, 1, 2])
    assert (count_generated_facts(model, train[:3]), count_generated_facts(outcome.model, train[:3])) == (12, 0)
    before, after = (compute_whole_answer_probability(item, train[3:]) for item in (model, outcome.model))
    assert after > before - 0.05
    weights = outcome.model.state_dict()
    assert weights.keys() == model.state_dict().keys()
    changed = [name for name, weight in model.state_dict().items() if not torch.equal(weight, weights[name])]
    assert changed == [f"model.layers.{index}.{parent}.experts.down_proj" for index in range(2)]


@pytest.fixture(scope="module")
def example(world):
    ids, prompt_length = facts.encode_rows(world.train[:1])
    return Example(tuple(ids[0].tolist()), prompt_length)


def create_scorer(trainer, world, model):
    return trainer.create_scorer(LanguageModel.from_model(model, world.tokenizer))


def test_fact_is_reported_although_its_example_is_on_target(world, example):
    trainer = CausalLMTrainer(untrain.Training())
    scorer = create_scorer(trainer, world, world.model)
    outputs = scorer.score_micro_batch([example], slice(None))
    loss = MarginLoss(trainer, {example: torch.special.logit((-outputs.nll).exp(), eps=1e-6)})
    loss_without_fact = float(loss(outputs))
    loss.add_fact(example, example.start + 1, example.start + 3)
    (status,) = loss.measure_examples(scorer, [example])
    assert not status.is_memorized
    assert status.completed_facts == [slice(1, 3)]
    assert float(loss(outputs)) > 0.1 > loss_without_fact


def test_distillation_loss_approximates_the_kl_divergence(world, example):
    trainer = CausalLMTrainer(untrain.Training())
    original, other = (create_scorer(trainer, world, model) for model in (world.model, world.base))
    expected, actual = (scorer.score_micro_batch([example], slice(None)) for scorer in (original, other))
    loss = DistillationLoss(trainer, original)
    loss.add_examples([example])
    divergence = torch.nn.functional.kl_div(
        actual.log_probabilities, expected.log_probabilities, reduction="batchmean", log_target=True
    )
    assert float(loss(actual)) == pytest.approx(float(divergence), rel=0.01)
    assert float(loss(expected)) == pytest.approx(0, abs=1e-6)
