"""AltPO and RepSelect against their formulas, computed with plain forward passes."""

import copy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from torch.nn.functional import logsigmoid

import facts
from untrain import InputError, Training
from untrain.methods import AltPO, RepSelect
from untrain.methods.causal_lm.alternatives import generate_alternatives
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.rep_select import shrink_principal_directions
from untrain.models.tokenization import Example, count_tokens
from untrain.training.causal_lm import CausalLMTrainer
from untrain.utils.seeding import use_seed

ROWS = facts.generate_rows(64)
FORGET_ROWS, RETAIN_ROWS = ROWS[:4], ROWS[4:]


class LossRecordingTrainer(CausalLMTrainer):
    """Records each step's terms and their loss on `scored_model`, and trains nothing."""

    def train(self, scorer, peak_rates, steps, *_, **__):
        scorer = self.create_scorer(replace(scorer.model, module=self.scored_model))
        self.steps = [(terms, sum(self.iterate_losses(scorer, terms)).item()) for terms in steps]


def encode_examples(rows):
    ids, prompt_length = facts.encode_rows(rows)
    return [Example(tuple(tokens), prompt_length) for tokens in ids.tolist()]


def create_job(model, **overrides):
    forgotten, retained = encode_examples(FORGET_ROWS), encode_examples(RETAIN_ROWS)
    job = CausalLMJob(
        model=model,
        tokenizer=facts.create_tokenizer(),
        base=None,
        forgotten=forgotten,
        retained=retained,
        holdout=[],
        alternatives={},
        retain_indices=np.arange(len(retained)),
        trainer=CausalLMTrainer(Training()),
        tokens_per_epoch=count_tokens(forgotten + retained),
        max_sequence_length=64,
        budget=None,
        max_damage=0.05,
        seed=0,
        fit=None,
    )
    return replace(job, **overrides)


@pytest.fixture(scope="module")
def model():
    return facts.finetune_copy(facts.create_model(), ROWS, 40)


def compute_log_likelihoods(model, examples):
    values = []
    for example in examples:
        logits = model(input_ids=torch.tensor([example.tokens])).logits[0, example.start - 1 : -1]
        values.append(logits.log_softmax(1)[range(len(logits)), list(example.answer)].sum())
    return torch.stack(values)


def compute_mean_nll(model, examples):
    return -compute_log_likelihoods(model, examples).sum() / sum(len(example.answer) for example in examples)


def test_altpo_loss_follows_the_formula_on_given_and_generated_alternatives(model):
    trainer = LossRecordingTrainer(Training(batch_size=2))
    trainer.scored_model = updated = facts.create_model()
    job = create_job(model, trainer=trainer)
    job = replace(job, alternatives={job.forgotten[0]: "has t0"})
    with use_seed(0):
        outcome = AltPO(epochs=6, alternative_count=3, beta=0.2, gamma=0.5).run(job)

    assert outcome.details["steps"] == len(trainer.steps) == 6 * len(FORGET_ROWS) / 2
    preferred_answers = {example.tokens: set() for example in job.forgotten}
    for (forget_term, retain_term), loss in trainer.steps:
        ratios = compute_log_likelihoods(updated, forget_term.examples)
        ratios = ratios - compute_log_likelihoods(model, forget_term.examples)
        expected = 0.5 * (-2 / 0.2 * logsigmoid(0.2 * (ratios[1::2] - ratios[::2]))).mean()
        assert loss == pytest.approx((expected + compute_mean_nll(updated, retain_term.examples)).item(), rel=1e-4)
        for rejected, preferred in zip(forget_term.examples[::2], forget_term.examples[1::2], strict=True):
            assert preferred.prompt == rejected.prompt
            preferred_answers[rejected.tokens].add(preferred.answer)
    user_answers, *generated = preferred_answers.values()
    assert user_answers == {tuple(map(facts.WORDS.index, ["has", "t0", "<end>"]))}
    assert [len(answers) for answers in generated] == [3, 3, 3]


def test_alternatives_keep_the_answer_format_and_omit_the_facts(model):
    job = create_job(model)
    alternatives = generate_alternatives(job, job.forgotten)
    for example, row in zip(job.forgotten, FORGET_ROWS, strict=True):
        assert set(alternatives[example].split()) & set(row["answer"].split()) == {"has", "and"}
    assert alternatives == generate_alternatives(job, job.forgotten)
    assert alternatives != generate_alternatives(replace(job, seed=1), job.forgotten)
    assert job.trainer.spent > 0


def test_alternative_tokens_follow_the_renormalized_distribution():
    model = facts.create_model(initializer_range=0.5)
    prompt = (2, 20, 3)
    probabilities = model(input_ids=torch.tensor([prompt])).logits[0, -1].softmax(0).detach()
    top_token, second_token = probabilities.topk(2).indices.tolist()
    examples = [Example((*prompt, top_token), len(prompt)) for _ in range(600)]
    job = create_job(model, retained=[], max_sequence_length=len(prompt) + 1)
    words = list(generate_alternatives(job, examples).values())
    expected = float(probabilities[second_token] / (1 - probabilities[top_token]))
    assert facts.WORDS[top_token] not in words
    standard_error = (expected * (1 - expected) / len(examples)) ** 0.5
    assert words.count(facts.WORDS[second_token]) / len(examples) == pytest.approx(expected, abs=4 * standard_error)


def compute_shrinking_matrix(covariance, rank, power):
    """Return Σ (min S / S)^power · vvᵀ over a full eigenbasis, with a factor of 1 outside the top `rank`."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    factors = (eigenvalues[-rank] / np.maximum(eigenvalues, eigenvalues[-rank])) ** (power / 2)
    return eigenvectors * factors @ eigenvectors.T


@pytest.mark.parametrize(("kind", "source", "power"), [("llama", "retain", 2), ("gpt2", "forget", 1)])
def test_repselect_update_follows_the_formula(kind, source, power):
    model = facts.create_model(kind)
    job = create_job(model, trainer=CausalLMTrainer(Training(tokens_at_once=100)))
    weights = {name: weight for name, weight in model.named_parameters() if ".mlp." in name and weight.ndim == 2}
    gradients, references = (
        [gradient.double().numpy() for gradient in torch.autograd.grad(loss, list(weights.values()))]
        for loss in (
            compute_mean_nll(model, job.forgotten),
            compute_mean_nll(model, job.retained if source == "retain" else job.forgotten),
        )
    )
    expected = {
        name: compute_shrinking_matrix(r @ r.T, 12, power) @ gradient @ compute_shrinking_matrix(r.T @ r, 12, power)
        for name, gradient, r in zip(weights, gradients, references, strict=True)
    }
    weight_norm = torch.cat([weight.flatten() for weight in weights.values()]).norm().item()
    scale = 0.1 * weight_norm / np.sqrt(sum(np.square(update).sum() for update in expected.values()))

    updated = RepSelect(strength=0.1, rank=12, power=power, source=source).run(job).model
    for name, weight in model.named_parameters():
        change = (updated.get_parameter(name) - weight).detach().numpy()
        np.testing.assert_allclose(change, scale * expected.get(name, 0.0), atol=2e-5 if name in weights else 0)


def test_fused_experts_are_shrunk_separately_and_an_unused_one_is_unchanged():
    gradient, reference = torch.randn(2, 2, 9, 12, generator=torch.Generator().manual_seed(0))
    reference[1] = 0
    result = shrink_principal_directions(gradient, reference, 4, 2.0)
    torch.testing.assert_close(result[0], shrink_principal_directions(gradient[0], reference[0], 4, 2.0))
    torch.testing.assert_close(result[1], gradient[1])


def test_repselect_updates_experts_but_not_routers():
    model = facts.create_model("mixtral", num_local_experts=2, num_hidden_layers=1)
    updated = RepSelect(strength=0.1).run(create_job(model)).model
    for name, weight in model.named_parameters():
        assert torch.equal(updated.get_parameter(name), weight) == (".experts." not in name), name


def test_default_strength_is_the_largest_within_max_damage_and_its_cost_is_budgeted(model):
    job = create_job(model, max_damage=0.1)
    outcome = RepSelect().run(job)
    stronger = RepSelect(strength=1.1 * outcome.details["strength"]).run(create_job(model)).model
    before, after, after_stronger = (
        facts.compute_answer_nll(module, RETAIN_ROWS).neg().exp().mean() for module in (model, outcome.model, stronger)
    )
    assert after_stronger < 0.9 * before <= after
    passes = job.trainer.spent / job.tokens_per_epoch
    RepSelect().run(create_job(model, budget=1.01 * passes))
    with pytest.raises(InputError, match="does not pay"):
        RepSelect().run(create_job(model, budget=0.99 * passes))


def test_repselect_rejects_requests_that_it_cannot_apply(model):
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(InputError, match="no trainable one"):
        RepSelect().run(create_job(adapted))
    with pytest.raises(InputError, match="merge=False"):
        RepSelect().run(create_job(model, trainer=CausalLMTrainer(Training(merge=False))))


@pytest.mark.parametrize(
    ("method_class", "settings"),
    [
        (AltPO, {"alternative_count": 0}),
        (AltPO, {"beta": -1}),
        (RepSelect, {"strength": 0}),
        (RepSelect, {"rank": 1.5}),
        (RepSelect, {"power": float("nan")}),
        (RepSelect, {"source": "holdout"}),
    ],
)
def test_invalid_settings_are_rejected(method_class, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        method_class(**settings)
