"""The peak memory of `forget` on a language model, against the formula in docs/devices.md.

python -m benchmarks.memory [--lora 16]
accelerate launch --use_fsdp --num_processes 2 -m benchmarks.memory
"""

import argparse
import resource

import torch

import untrain
from untrain.cli.causal_lm_demo import MODEL, generate_people
from untrain.methods import NPO
from untrain.models.copies import get_decoder_blocks
from untrain.models.loading import load_pretrained
from untrain.parallel import launcher


def get_peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", type=int)
    lora = parser.parse_args().lora
    baseline_gib = get_peak_gib()
    (base, tokenizer), (model, _) = (load_pretrained(MODEL, "AutoModelForCausalLM", device="cpu") for _ in range(2))
    with torch.no_grad():  # noise replaces fine-tuning, since memory does not depend on the weights' values
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape[-1], generator=torch.Generator().manual_seed(0)), alpha=1e-3)
    rows = generate_people(3, 0)
    options = untrain.Options(samples=2, training=untrain.Training(lora=lora, batch_size=2))
    untrain.forget(
        model, rows[:12], [0, 1], holdout=rows[12:], method=NPO(), base=base, tokenizer=tokenizer, options=options
    )
    parameter_count, world_size = model.num_parameters(), launcher.get_world_size()
    unsharded_count = parameter_count - sum(weight.numel() for weight in get_decoder_blocks(model).parameters())
    training_bytes = (
        max(16 * parameter_count / world_size + 16 * unsharded_count, 8 * parameter_count)
        if launcher.is_fsdp_requested()
        else 16 * parameter_count
    )
    predicted_gib = (16 * parameter_count + (4 * parameter_count if lora else training_bytes)) / 2**30
    print(
        f"{parameter_count:,} weights: {get_peak_gib() - baseline_gib:.2f} GiB above {baseline_gib:.2f}; "
        f"the formula gives {predicted_gib:.2f}"
    )


if __name__ == "__main__":
    main()
