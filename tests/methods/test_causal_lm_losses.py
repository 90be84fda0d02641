"""Each loss against its formula, written out on plain forward passes of one example at a time."""

import pytest
import torch
from torch.nn.functional import logsigmoid

import facts
from untrain import InputError, Training
from untrain.methods import DPO, GA, GD, NPO, RMU, UNDIAL, Entropy, SimNPO
from untrain.methods.causal_lm.base import CausalLMJob, ReferenceModel
from untrain.models.tokenization import Example
from untrain.training.causal_lm import CausalLMTrainer

FORGOTTEN = [
    Example((2, 20, 3, 60, 61, 62, 0), 3),
    Example((2, 21, 22, 3, 70, 0), 4),
    Example((2, 23, 3, 80, 81, 0), 3),
]
RETAINED = [Example((2, 30, 3, 90, 0), 3), Example((2, 31, 3, 91, 92, 93, 94, 0), 3)]
PREFERRED = [
    Example((*example.prompt, *answer, 0), example.start)
    for example, answer in zip(FORGOTTEN, [(51, 52), (53,), (53,)], strict=True)
]


@pytest.fixture(scope="module")
def models():
    original = facts.create_model(num_hidden_layers=3, initializer_range=0.2)
    updated = facts.create_model(num_hidden_layers=3, initializer_range=0.23)
    return original, updated


def compute_logits(model, example):
    return model(input_ids=torch.tensor([example.tokens])).logits[0, example.start - 1 : -1]


def compute_log_probabilities(model, example):
    return compute_logits(model, example).log_softmax(1)[range(len(example.answer)), list(example.answer)]


def compute_nll(model, examples):
    return -torch.cat([compute_log_probabilities(model, example) for example in examples]).mean()


def compute_log_ratios(model, original, examples):
    return torch.stack(
        [
            compute_log_probabilities(model, example).sum() - compute_log_probabilities(original, example).sum()
            for example in examples
        ]
    )


def compute_entropy(model, examples):
    return torch.cat(
        [torch.distributions.Categorical(logits=compute_logits(model, example)).entropy() for example in examples]
    ).mean()


def compute_hidden_states(model, examples):
    outputs = []
    with model.model.layers[1].register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        for example in examples:
            compute_logits(model, example)
    return torch.cat([output[example.start - 1 : -1] for output, example in zip(outputs, examples, strict=True)])


def compute_simnpo_loss(model, _):
    losses = torch.stack([-compute_log_probabilities(model, example).mean() for example in FORGOTTEN])
    return 0.125 * (-2 / 0.5 * logsigmoid(0.5 * (losses - 4))).mean() + compute_nll(model, RETAINED)


def compute_dpo_loss(model, original):
    preference = compute_log_ratios(model, original, PREFERRED) - compute_log_ratios(model, original, FORGOTTEN)
    return (-2 / 0.1 * logsigmoid(0.1 * preference)).mean() + compute_nll(model, RETAINED)


def compute_rmu_loss(model, original):
    direction = torch.rand(64, generator=torch.Generator().manual_seed(0))
    forget_loss = (compute_hidden_states(model, FORGOTTEN) - 2 * direction / direction.norm()).square().mean()
    return (
        forget_loss
        + (compute_hidden_states(model, RETAINED) - compute_hidden_states(original, RETAINED)).square().mean()
    )


def compute_undial_loss(model, original):
    onehot = torch.eye(len(facts.WORDS))[[token for example in FORGOTTEN for token in example.answer]]
    logits, original_logits = (
        torch.cat([compute_logits(module, example) for example in FORGOTTEN]) for module in (model, original)
    )
    return -((original_logits - 10 * onehot).softmax(1) * logits.log_softmax(1)).sum(1).mean()


CASES = {
    "ga": (GA, {}, lambda model, _: -compute_nll(model, FORGOTTEN)),
    "gd": (GD, {"gamma": 0.5}, lambda model, _: -0.5 * compute_nll(model, FORGOTTEN) + compute_nll(model, RETAINED)),
    "npo": (
        NPO,
        {},
        lambda model, original: (
            (-20 * logsigmoid(-0.1 * compute_log_ratios(model, original, FORGOTTEN))).mean()
            + compute_nll(model, RETAINED)
        ),
    ),
    "simnpo": (SimNPO, {"beta": 0.5, "delta": 4}, compute_simnpo_loss),
    "dpo": (DPO, {"refusals": ["t2"]}, compute_dpo_loss),
    "rmu": (RMU, {}, compute_rmu_loss),
    "undial": (UNDIAL, {}, compute_undial_loss),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("tokens_at_once", [None, 9])
def test_loss_and_gradient_follow_the_formula(models, name, with_entropy, tokens_at_once):
    original, model = models
    method_class, settings, formula = CASES[name]
    method = method_class(**settings, entropy=Entropy() if with_entropy else None)
    expected = formula(model, original)
    if with_entropy:
        expected = expected + compute_entropy(model, FORGOTTEN) - 0.25 * compute_entropy(model, RETAINED)
    trainer = CausalLMTrainer(Training(tokens_at_once=tokens_at_once))
    job = CausalLMJob(
        model=original,
        tokenizer=facts.create_tokenizer(),
        base=None,
        forgotten=FORGOTTEN,
        retained=RETAINED,
        holdout=[],
        alternatives={FORGOTTEN[0]: "t0 t1"},
        retain_indices=None,
        trainer=trainer,
        tokens_per_epoch=30,
        max_sequence_length=64,
        budget=None,
        max_damage=0.05,
        seed=0,
        fit=None,
    )
    terms = method.terms(FORGOTTEN, RETAINED, ReferenceModel(job))
    actual = sum(trainer.iterate_losses(job.create_scorer(model), terms, method.layer_read(job)))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weight = model.model.layers[0].mlp.down_proj.weight
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weight) for loss in (actual, expected)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("settings", [{"rate": 0}, {"epochs": -1}, {"beta": float("nan")}, {"refusals": "No."}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        DPO(**settings)
