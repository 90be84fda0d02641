"""The targets of `approximate` for a fine-tuned language model, and the optimizer that reaches them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import facts
import untrain
from untrain.errors import DivergedError
from untrain.methods.causal_lm.margin_loss import MarginLoss
from untrain.methods.causal_lm.polyak import run_polyak_steps
from untrain.methods.causal_lm.target_margins import NGramModel
from untrain.methods.causal_lm.unseen_loss import iterate_context_features, predict_unseen_nll
from untrain.models.causal_lm import LanguageModel
from untrain.models.classifier import compute_margins
from untrain.models.tokenization import Example
from untrain.training.causal_lm import CausalLMTrainer


def test_context_features_flag_repeated_tokens_and_bigrams():
    features = np.array(list(iterate_context_features([Example((1, 2, 3, 1, 2, 4, 4), 3)])))
    assert features[:, :4].tolist() == [[1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]]


def test_count_features_count_the_retained_answers():
    ngrams = NGramModel([Example((0, 1, 2, 1, 2), 1)])
    counts = np.expm1(ngrams.compute_count_features([Example((1, 2, 9), 1)]))
    np.testing.assert_allclose(counts, [[2, 2, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]])


def test_regression_learns_an_effect_that_the_prior_lacks():
    """The fine-tuned model copies flagged tokens at a tenth of their prior NLL."""
    rng = np.random.default_rng(0)
    prior, is_copied = rng.uniform(1, 8, 1500), rng.random(1500) < 0.3
    expected = np.where(is_copied, prior / 10, prior)
    observed = expected[200:] + rng.normal(0, 0.3, 1300)
    predicted = predict_unseen_nll(prior, prior[:, None], is_copied[:, None].astype(float), observed)
    assert np.std((predicted - expected)[:200]) < 0.25 * np.std((prior - expected)[:200])


def test_regression_on_few_tokens_stays_near_the_scaled_prior():
    rng = np.random.default_rng(0)
    prior, noise_features = rng.uniform(1, 8, 110), rng.normal(size=(110, 12))
    predicted = predict_unseen_nll(prior, prior[:, None], noise_features, 2 * prior[100:] + rng.normal(size=10))
    assert np.abs(predicted - 2 * prior)[:100].mean() < 1


def test_prompt_error_does_not_cancel_the_answer_error(world):
    ids, prompt_length = facts.encode_rows(world.holdout[:1])
    answer, joined = (Example(tuple(ids[0].tolist()), start) for start in (prompt_length, 1))
    trainer = CausalLMTrainer(untrain.Training())
    scorer = trainer.create_scorer(LanguageModel.from_model(world.model, world.tokenizer))
    outputs = scorer.score_micro_batch([joined], slice(None))
    targets = compute_margins(outputs.logits, outputs.targets)
    # Below a margin of about -5, the NLL is the negated margin, so these two changes have the same total NLL.
    prompt_index = int(targets[: prompt_length - 1].argmin())
    change = -5 - float(targets[prompt_index])
    assert change > 5
    targets[prompt_index] += change
    targets[prompt_length - 1 + targets[prompt_length - 1 :].argmin()] -= change
    statuses = [
        MarginLoss(trainer, {joined: targets}, answers).measure_examples(scorer, [joined])[0]
        for answers in ([], [answer])
    ]
    assert [status.is_off_target for status in statuses] == [False, True]


def minimize_loss(compute_loss, scales, step_count):
    def compute_gradients(*_):
        loss = compute_loss()
        loss.backward()
        return loss.item()

    run_polyak_steps(SimpleNamespace(compute_gradients=compute_gradients), None, scales, [[]] * step_count, step_count)


@pytest.mark.parametrize("loss_scale", [1e-4, 1e4])
def test_polyak_steps_reach_the_minimum_norm_solution_at_any_scale(loss_scale):
    generator = torch.Generator().manual_seed(0)
    matrix, values = torch.randn(5, 60, generator=generator), torch.randn(5, generator=generator)
    weight = torch.zeros(60, requires_grad=True)
    minimize_loss(lambda: loss_scale * (matrix @ weight - values).square().sum(), {weight: 3.0}, 30)
    torch.testing.assert_close(weight.detach(), torch.linalg.pinv(matrix) @ values, atol=1e-4, rtol=0)


def test_polyak_steps_stay_finite_at_a_zero_gradient_and_reject_nan():
    weight = torch.ones(3, requires_grad=True)
    minimize_loss(lambda: (0 * weight).sum() + 1, {weight: 1.0}, 3)
    assert weight.tolist() == [1, 1, 1]
    with pytest.raises(DivergedError, match="the loss was nan"):
        minimize_loss(lambda: (torch.nan * weight).sum(), {weight: 1.0}, 3)
