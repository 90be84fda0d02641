"""Tiny Hugging Face models with adapters or towers, and the checks that a saved directory must pass."""

from dataclasses import dataclass

import peft
import torch
import transformers

import facts
from untrain.methods.base import Outcome

TOKEN_IDS = torch.tensor([[2, 6, 7, 11, 12, 3, 9, 60, 170, 1]])
ATTENTION_MODULES = ["q_proj", "v_proj"]


@dataclass(frozen=True)
class KeepWeights:
    """A method that changes nothing."""

    name, needs, exact = "keep-weights", (), False

    def run(self, job):
        return Outcome(job.model)


def create_lora_config(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ATTENTION_MODULES, **settings})


@torch.no_grad()
def perturb_trainable(model, seed=0):
    """Simulate fine-tuning: add noise to every trainable parameter."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model.eval()


@torch.no_grad()
def compute_logits(model):
    return model(input_ids=TOKEN_IDS).logits.float()


def load_strictly(directory, model_class=transformers.AutoModelForCausalLM):
    model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]
    return model


def build_multimodal(kind):
    """The vision tower has more parameters than the text decoder."""
    text = {
        "vocab_size": len(facts.WORDS) + 8,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    if kind == "gemma3":
        vision = {"hidden_size": 32, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Gemma3Config(
            text_config=text, vision_config={**vision, "image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
        )
        return transformers.Gemma3ForConditionalGeneration(config).eval()
    text |= {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 512, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config={**vision, "patch_size": 2, "num_position_embeddings": 16}
    )
    return transformers.Qwen3_5ForConditionalGeneration(config).eval()
