"""Replaying frozen stages gives the logits and gradients of an ordinary forward pass."""

import pytest
import torch
import transformers
from torch import nn

from untrain.models.classifier import Classifier
from untrain.training.retraining.small_maps import skip_padding
from untrain.training.retraining.stages import FrozenPrefix, trace_stage_calls

SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = {
    "input_ids": torch.tensor([[3, 4, 5, 6, 2], [7, 8, 2, 0, 0]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
}
TEXT_SETTINGS = {
    "bert": SHAPE,
    "roberta": SHAPE,
    "deberta-v2": SHAPE | {"relative_attention": True, "pooler_hidden_size": 16},
    "distilbert": {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 16},
    "llama": SHAPE | {"num_key_value_heads": 2},
    "modernbert": SHAPE,
}


class LayerSum(nn.Module):
    """Reads the output of every block, and modifies its input in place."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)) for _ in range(3))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        states = [x.mul_(2)]
        for block in self.blocks:
            states.append(block(states[-1]))
        return self.head(sum(states))


class StatefulBlock(nn.Linear):
    """Passes a value to a later layer through an attribute, which a replay would not set."""

    def forward(self, x):
        self.messages.append(x.sum())
        return super().forward(x)


class MessageReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = StatefulBlock(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        self.block.messages = []
        return self.head(self.block(x)) + sum(self.block.messages)


def find_prefix(module, first_trained, inputs):
    model = Classifier(module.eval(), 3)
    calls = trace_stage_calls(model, inputs)
    return FrozenPrefix.find(model, calls, calls[calls.index(first_trained) :], inputs)


@pytest.mark.parametrize("kind", TEXT_SETTINGS)
def test_replay_skips_lower_blocks_and_keeps_logits_and_gradients(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=9, pad_token_id=0, num_labels=3, **TEXT_SETTINGS[kind])
    module = transformers.AutoModelForSequenceClassification.from_config(config)
    blocks = next(layer for layer in module.modules() if isinstance(layer, nn.ModuleList))
    prefix = find_prefix(module, blocks[2], ((), TOKENS))
    activations, weights = prefix.compute_activations(((), TOKENS)), list(blocks[2].parameters())
    expected = module(**TOKENS).logits
    expected_gradients = torch.autograd.grad(expected[:, 0].sum(), weights)
    for weight in blocks[:2].parameters():
        weight.data.fill_(torch.nan)

    actual = prefix.replay(((), TOKENS), activations)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual[:, 0].sum(), weights), expected_gradients)
    assert blocks[0] not in prefix.required_stages
    assert not any("forward" in vars(layer) for layer in module.modules())


def test_replay_keeps_every_output_that_a_skip_connection_reads():
    torch.manual_seed(0)
    module, x = LayerSum(), torch.randn(5, 4)
    prefix = find_prefix(module, module.head, ((x,), {}))
    activations = prefix.compute_activations(((x,), {}))

    assert prefix.required_stages == {block[1] for block in module.blocks}
    for _ in range(2):
        assert torch.equal(prefix.replay(((x,), {}), activations), module(x.clone()))


def test_stage_with_a_side_effect_is_not_skipped():
    torch.manual_seed(0)
    module = MessageReader()
    assert not find_prefix(module, module.head, ((torch.randn(5, 4),), {})).stages


@pytest.mark.parametrize(
    ("size", "kernel_size", "stride", "padding"),
    [((1, 1), 3, 1, 1), ((2, 2), 3, 2, 1), ((2, 2), 1, 2, 0), ((1, 2), 5, 2, 2), ((2, 2), 3, 1, 1), ((1, 1), 1, 4, 1)],
)
def test_convolution_without_padding_weights_equals_the_full_one(size, kernel_size, stride, padding):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 4, kernel_size, stride, padding).requires_grad_(False)
    x = torch.randn(5, 3, *size, requires_grad=True)
    with skip_padding([layer]):
        actual = layer(x)
    expected = layer(x)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in (actual, expected)))
