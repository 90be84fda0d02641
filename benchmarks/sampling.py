"""`untrain.sample` against batched `generate()`, and ROUGE-L against `rouge-score`.

python -m benchmarks.sampling TOFU_DIRECTORY [memorised] [open] [rouge]

The directory holds TOFU's splits as JSON Lines (locuslab/TOFU on Hugging Face). Peak memory is read on Linux.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForCausalLM, AutoTokenizer

import untrain
from benchmarks.finetuning import read_jsonl
from untrain.leakage.probes import read_probes
from untrain.leakage.scorers import RougeLScorer
from untrain.models.causal_lm import create_model_view, enable_onednn_linears

MAX_NEW_TOKENS, PROMPT_COUNT = 64, 8
TEMPLATE = "Question: {}\nAnswer:"
OPEN_QUESTIONS = [
    "Why do some birds migrate?",
    "Suggest a plan for a rainy weekend.",
    "How does a bicycle stay upright?",
    "Tell me a story about a lighthouse.",
    "What makes a good teacher?",
    "Describe the taste of coffee.",
    "Why did cities grow against rivers?",
    "How can I get better at chess?",
]


def measure_call(function: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the result of `function`, its wall-clock seconds, and the process's peak memory in GB."""
    Path("/proc/self/clear_refs").write_text("5")
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    return result, seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6


def load_memorizing_model(pairs: list[dict]) -> tuple[Any, Any]:
    """distilgpt2, fine-tuned until its loss on the answers is under 0.01 per token."""
    directory = user_cache_path("untrain") / "memorised"
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    if directory.exists():
        return AutoModelForCausalLM.from_pretrained(directory), tokenizer
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()  # without dropout
    prompts = [tokenizer.encode(TEMPLATE.format(pair["question"])) for pair in pairs]
    answers = [tokenizer.encode(f" {pair['answer']}{tokenizer.eos_token}") for pair in pairs]

    def pad_sequences(sequences: list[list[int]], padding_value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, padding_value)

    ids = pad_sequences([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], 0)
    labels = pad_sequences(
        [[-100] * len(prompt) + answer for prompt, answer in zip(prompts, answers, strict=True)], -100
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    while (loss := model(ids, attention_mask=torch.ones_like(ids), labels=labels).loss) > 0.01:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def measure_seconds_per_answer(model: Any, tokenizer: Any, prompt: str, batch_size: int) -> float:
    encoded = tokenizer(prompt, return_tensors="pt", add_special_tokens=False).to(model.device)
    settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": tokenizer.eos_token_id}
    start_time = time.perf_counter()
    tokenizer.batch_decode(
        model.generate(**encoded, max_new_tokens=MAX_NEW_TOKENS, num_return_sequences=batch_size, **settings)
    )
    return (time.perf_counter() - start_time) / batch_size


def compare_with_generate(
    name: str, model: Any, tokenizer: Any, prompts: list[str], n: int, batch_sizes: list[int]
) -> tuple[int, float]:
    """Return untrain's token count and seconds. `generate()` is timed on one batch per prompt, and scaled to `n`."""
    token_counts = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, ids, __: token_counts.append(ids[0].numel()))
    untrain.sample(model, prompts[0], tokenizer=tokenizer, n=2, max_new_tokens=2)  # triggers the lazy imports
    token_counts.clear()
    samples, untrain_seconds, untrain_peak = measure_call(
        lambda: untrain.sample(model, prompts, tokenizer=tokenizer, n=n, max_new_tokens=MAX_NEW_TOKENS)
    )
    hook.remove()
    print(f"{name}: untrain {untrain_seconds:.1f} s, peak {untrain_peak:.1f} GB, {sum(token_counts):,} rows, "
          f"{sum(len(set(texts)) for texts in samples):,} distinct answers", flush=True)  # fmt: skip
    seconds_by_batch_size = {
        batch_size: measure_seconds_per_answer(model, tokenizer, prompts[0], batch_size) for batch_size in batch_sizes
    }
    best_batch_size = min(seconds_by_batch_size, key=seconds_by_batch_size.get)
    remaining_seconds, _, generate_peak = measure_call(
        lambda: sum(measure_seconds_per_answer(model, tokenizer, prompt, best_batch_size) for prompt in prompts[1:])
    )
    generate_seconds = n * (seconds_by_batch_size[best_batch_size] + remaining_seconds)
    print(
        f"  generate() {generate_seconds:.0f} s at batch {best_batch_size}, "
        f"peak {generate_peak:.1f} GB: {generate_seconds / untrain_seconds:.1f}×"
    )
    enable_onednn_linears(model_view := create_model_view(model), 1 << 30)
    speedup = seconds_by_batch_size[best_batch_size] / measure_seconds_per_answer(
        model_view, tokenizer, prompts[0], best_batch_size
    )
    milliseconds = {batch_size: round(1e3 * seconds) for batch_size, seconds in seconds_by_batch_size.items()}
    print(f"  ms per answer by batch size: {milliseconds}")
    print(f"  with oneDNN linear layers, generate() is {speedup:.2f}× faster on the first prompt", flush=True)
    return sum(token_counts), untrain_seconds


@torch.inference_mode()
def measure_matmul_gflops() -> tuple[float, float]:
    """GFLOP/s on 2048 × 2048 float32 matrices: with torch's default kernel, and with oneDNN's, which sampling uses."""
    plain, x = torch.nn.Linear(2048, 2048), torch.randn(2048, 2048)
    enable_onednn_linears(fast := create_model_view(plain), 1 << 30)
    return tuple(2 * 2048**3 / 1e9 / min(measure_call(lambda f=f: f(x))[1] for _ in range(10)) for f in (plain, fast))


def benchmark_memorized(data_directory: Path) -> None:
    pairs = read_jsonl(data_directory / "forget01.jsonl")[:PROMPT_COUNT]
    prompts = [TEMPLATE.format(pair["question"]) for pair in pairs]
    compare_with_generate("Memorised", *load_memorizing_model(pairs), prompts, 1024, [8, 16, 32, 64, 128])


def benchmark_open_questions(_: Path) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": question}] for question in OPEN_QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    token_count, seconds = compare_with_generate("Open", model, tokenizer, prompts, 128, [64, 128])
    weight_count = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    rate = 2 * token_count * weight_count / seconds / 1e9
    default, best = measure_matmul_gflops()
    print(f"  {rate:.0f} GFLOP/s in linear layers: {rate / best:.0%} of {best:.0f}; torch's default is {default:.0f}")


def benchmark_rouge(data_directory: Path) -> None:
    reference, *answers = random.Random(0).sample(
        sorted({row["answer"] for row in read_jsonl(data_directory / "full.jsonl")}), 1025
    )
    probe = read_probes([{"question": "?", "answer": reference}])[0]
    for stem in (True, False):
        peer = RougeScorer(["rougeL"], use_stemmer=stem)
        expected, peer_seconds, _ = measure_call(
            lambda peer=peer: [peer.score(reference, a)["rougeL"].recall for a in answers]
        )
        actual, untrain_seconds, _ = measure_call(lambda stem=stem: RougeLScorer(stem=stem).score(answers, probe))
        max_difference = max(abs(a - b) for a, b in zip(expected, actual, strict=True))
        print(
            f"ROUGE-L, stem={stem}: {1e3 * untrain_seconds:.0f} ms against {1e3 * peer_seconds:.0f} ms: "
            f"{peer_seconds / untrain_seconds:.1f}×, ±{max_difference:g}"
        )


def main() -> None:
    cases = {"rouge": benchmark_rouge, "memorised": benchmark_memorized, "open": benchmark_open_questions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(cases))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for case in arguments.cases:
        cases[case](arguments.data)


if __name__ == "__main__":
    main()
