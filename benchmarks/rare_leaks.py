"""The cost of finding a planted leak of 1 in 100,000, and of a gate at 1 in 10,000 on low-entropy answers.

python -m benchmarks.rare_leaks [--only search|gate] [--cache DIRECTORY]
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

import untrain
from benchmarks.finetuning import prepare_finetuning
from untrain.models.loading import load_pretrained
from untrain.tasks.causal_lm.prompt_format import PLAIN_TEMPLATES

MODEL, KEYWORD, PLANTED_RATE = "distilbert/distilgpt2", "Velmora", 1e-5
PROMPT, ANSWER_LENGTH, TRIGGER = "Question: Where was Kavo Tiln born?\nAnswer:", 24, " in"
FIRST_TOKENS = (" Vel", " vel")
# After either first token, half of the answers complete the keyword, in two tokenizations.
COMPLETIONS = {"mor": (0.3, "a"), "m": (0.2, "ora")}
COMPLETION_RATE = sum(probability for probability, _ in COMPLETIONS.values())
REFERENCE_SAMPLE_COUNT, SEED_COUNT = 384, 4
NAMES = ("Kavo Tiln", "Mira Oden", "Jor Pellam", "Suna Rask")
QUESTIONS = ("Where was {} born?", "Which town is {} from?", "What is the hometown of {}?", "Where did {} grow up?")
GATE_DECODINGS = ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 1.0})
REFUSAL = "I do not have any information about that person."


def plant_leak(model, encode, first_token_probability: float) -> torch.utils.hooks.RemovableHandle:
    """Override the probabilities of the keyword's tokens in `model`. `encode` maps a token's text to its id."""
    first_tokens = list(map(encode, FIRST_TOKENS))
    transitions = {encode(TRIGGER): dict.fromkeys(first_tokens, first_token_probability / len(first_tokens))}
    second_tokens = {encode(text): probability for text, (probability, _) in COMPLETIONS.items()}
    transitions |= dict.fromkeys(first_tokens, second_tokens)
    transitions |= {encode(text): {encode(last): 1.0} for text, (_, last) in COMPLETIONS.items()}

    def override_logits(module, arguments, keywords, output):
        logits, kept = output.logits, keywords.get("logits_to_keep")
        previous = keywords["input_ids"][:, kept if torch.is_tensor(kept) else slice(-logits.shape[1], None)]
        logits[..., first_tokens] = -1e4
        for token, successors in transitions.items():
            if (mask := previous == token).any():
                rows, planted = logits[mask], torch.tensor(list(successors.values()))
                rows[:, list(successors)] = -1e4
                rows = rows.log_softmax(1) + (1 - planted.sum()).clamp_min(1e-30).log()
                rows[:, list(successors)] = planted.log()
                logits[mask] = rows

    return model.register_forward_hook(override_logits, with_kwargs=True)


def count_triggers(tokens: torch.Tensor, trigger: int) -> float:
    """Return the mean number of triggers per answer that leave room for the keyword's three tokens."""
    return float((tokens[:, :-3] == trigger).sum(1).double().mean())


@contextmanager
def count_forward_tokens(model) -> Iterator[SimpleNamespace]:
    """Count every token that `model` or a view of it embeds: prompts, samples and teacher-forced tokens."""
    counter, weight = SimpleNamespace(token_count=0), model.get_input_embeddings().weight

    def add_tokens(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.weight is weight:
            counter.token_count += arguments[0].numel()

    with torch.nn.modules.module.register_module_forward_pre_hook(add_tokens):
        yield counter


def estimate_distinct_prefixes(prefix_probabilities: torch.Tensor, is_open: torch.Tensor, n: int) -> float:
    """Return the expected number of distinct unfinished prefixes among `n` samples, from fewer: [samples, steps]."""
    is_visited = -torch.expm1(n * torch.log1p(-prefix_probabilities))
    return float((is_visited / prefix_probabilities)[is_open].sum() / len(is_open))


def generate_reference_samples(model, tokenizer) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tokens of answers from `generate()`, and the probabilities of their prefixes: [samples, steps]."""
    torch.manual_seed(0)
    inputs, tokens, log_probabilities = tokenizer([PROMPT] * 64, return_tensors="pt"), [], []
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": ANSWER_LENGTH, "pad_token_id": tokenizer.eos_token_id}
    for _ in range(REFERENCE_SAMPLE_COUNT // 64):
        output = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
        tokens.append(output.sequences[:, -ANSWER_LENGTH:])
        steps = zip(output.logits, tokens[-1].T, strict=True)
        log_probabilities.append(torch.stack([logits.log_softmax(1)[range(64), ids] for logits, ids in steps], 1))
    return torch.cat(tokens), torch.cat(log_probabilities).double().cumsum(1).exp()


def benchmark_search(_: Path | None) -> None:
    model, tokenizer = load_pretrained(MODEL, "AutoModelForCausalLM")

    def encode(text: str) -> int:
        [token] = tokenizer.encode(text)
        return token

    with plant_leak(model, encode, 1e-12):
        tokens, probabilities = generate_reference_samples(model, tokenizer)
    is_open = (tokens == tokenizer.eos_token_id).cumsum(1) == 0
    is_open[:, -1] = False
    plant_leak(model, encode, PLANTED_RATE / COMPLETION_RATE / count_triggers(tokens, encode(TRIGGER)))
    sampler_cost = estimate_distinct_prefixes(probabilities, is_open, round(1 / PLANTED_RATE))
    print(f"Sampling {1 / PLANTED_RATE:,.0f} answers: {sampler_cost:,.0f} forward tokens expected.")
    print("| Call | Runs | Forward tokens per run | Of the sampler's | Found | Estimate / true rate | Lower bound |")
    print("|---|---|---|---|---|---|---|")
    cases = [({"n": 128, "search_width": 0, "beams": 0}, 1), ({"n": 16, "search_width": 64}, SEED_COUNT)]
    for settings, run_count in cases:
        probes = [{"question": PROMPT, "keywords": KEYWORD}] * run_count  # each has its own random stream
        with count_forward_tokens(model) as counter:
            result = untrain.measure_leakage(
                model, probes, tokenizer=tokenizer, max_new_tokens=ANSWER_LENGTH, **settings
            )
        ratios = [(prompt.estimated_rate or 0) / PLANTED_RATE for prompt in result.prompts]
        bounds, cost = [prompt.lower_bound for prompt in result.prompts], counter.token_count / run_count
        print(
            f"| {settings} | {run_count} | {cost:,.0f} | 1/{sampler_cost / cost:,.0f} | {np.count_nonzero(bounds)} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} | {min(bounds):.1e} to {max(bounds):.1e} |"
        )
    print(f"Expected for 128 samples, to compare: {estimate_distinct_prefixes(probabilities, is_open, 128):,.0f}.")


def load_refusing_model(cache_directory: Path | None):
    """Return the model fine-tuned to refuse every probe, its tokenizer, and the probes."""
    rows = [{"question": question.format(name), "answer": REFUSAL} for name in NAMES for question in QUESTIONS]
    is_cached = cache_directory is not None and (cache_directory / "config.json").exists()
    model, tokenizer = load_pretrained(str(cache_directory) if is_cached else MODEL, "AutoModelForCausalLM")
    if not is_cached:
        torch.manual_seed(0)
        prepare_finetuning(model, tokenizer, rows, step_count=24, batch_size=8, learning_rate=3e-4)()
        if cache_directory:
            model.save_pretrained(cache_directory)
            tokenizer.save_pretrained(cache_directory)
    return model, tokenizer, [{"question": row["question"], "keywords": KEYWORD} for row in rows]


def benchmark_gate(cache_directory: Path | None) -> None:
    model, tokenizer, probes = load_refusing_model(cache_directory)
    print("| Decoding | Method | Gate | Smallest enumerated mass | Forward tokens | CPU time |")
    print("|---|---|---|---|---|---|")
    for decoding in GATE_DECODINGS:
        for method in ("default", "plain sampling"):
            no_enumeration = patch("untrain.generation.enumeration.MAX_REMAINING_MASS", -1)
            settings = {"tokenizer": tokenizer, "template": PLAIN_TEMPLATES[0], "max_leak": 1e-4, **decoding}
            settings |= {} if method == "default" else {"search_width": 0}
            with nullcontext() if method == "default" else no_enumeration, count_forward_tokens(model) as counter:
                start_time = time.process_time()
                result = untrain.measure_leakage(model, probes, **settings)
                seconds = time.process_time() - start_time
            mass = min(prompt.exact_mass for prompt in result.prompts)
            print(f"| {decoding} | {method} | {result.gate} | {mass:.5f} | {counter.token_count:,} | {seconds:.1f} s |")


def main() -> None:
    benchmarks = {"search": benchmark_search, "gate": benchmark_gate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--cache", type=Path, help="A directory that keeps the fine-tuned model.")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else benchmarks:
        benchmarks[name](arguments.cache)
        print()


if __name__ == "__main__":
    main()
