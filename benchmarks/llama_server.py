"""Test the HTTP sampler against a real llama-server and a real Ollama on loopback: `make bench-llama-server`.

It writes two models as GGUF and serves them. The samples of a small random model are tested against its exact
probabilities, and SmolLM2-135M-Instruct takes a gate.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import torch
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import untrain

MODEL_NAME, SERVED_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2"
PROMPT, SAMPLE_COUNT, CONTEXT_LENGTH = "It is the", 1500, 512
PARTS = ("distribution", "gate")
# The template leaves a final assistant message open, as a prefill requires.
MODELFILE = '''FROM ./model.gguf
PARAMETER num_ctx {context_length}
PARAMETER num_thread {thread_count}
TEMPLATE """{template}"""
'''
OLLAMA_TEMPLATE = (
    "{{- range $i, $m := .Messages }}{{ if $i }}<|im_end|>\n{{ end }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ if and (eq (len (slice $.Messages $i)) 1) (ne .Role "assistant") }}<|im_end|>\n<|im_start|>assistant\n{{ end }}'
    "{{ end }}"
)


def write_gguf(model, tokenizer, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    special_tokens = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special_tokens else gguf.TokenType.NORMAL for i in range(len(tokens))]
    )
    merges, vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"], set(tokens)
    writer.add_token_merges([" ".join(pair) for pair in merges if "".join(pair) in vocabulary])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head together, and transformers its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), (weight.half() if weight.ndim > 1 else weight).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        return free_socket.getsockname()[1]


@contextmanager
def run_server(command: list, health_url: str, environment: dict[str, str] | None = None) -> Iterator[None]:
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(120):
                with suppress(httpx.TransportError):
                    if process.poll() is not None or httpx.get(health_url).is_success:
                        break
                time.sleep(0.5)
            httpx.get(health_url).raise_for_status()
            yield
        finally:
            process.terminate()


@contextmanager
def serve_with_llama_cpp(program: Path, directory: Path) -> Iterator[str]:
    """Its defaults, such as top_k 40, and the three samplers in `options` would each truncate the distribution."""
    port = find_free_port()
    options = f"--host 127.0.0.1 --port {port} -c {8 * CONTEXT_LENGTH} -np 8 -t {torch.get_num_threads()}"
    options += " --typical 0.5 --top-nsigma 1 --mirostat 2"
    with run_server([program, "-m", directory / "model.gguf", *options.split()], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def serve_with_ollama(program: Path, directory: Path) -> Iterator[str]:
    """Its defaults, top_k 40 and top_p 0.9, would truncate the distribution."""
    url = f"http://127.0.0.1:{find_free_port()}"
    environment = os.environ | {
        "HOME": str(directory),
        "OLLAMA_MODELS": str(directory / "models"),
        "OLLAMA_HOST": url,
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": "8",
    }
    (directory / "Modelfile").write_text(
        MODELFILE.format(context_length=CONTEXT_LENGTH, thread_count=torch.get_num_threads(), template=OLLAMA_TEMPLATE)
    )
    with run_server([program, "serve"], f"{url}/api/version", environment):
        subprocess.run(
            [program, "create", SERVED_NAME], cwd=directory, env=environment, check=True, capture_output=True
        )
        yield url


def create_random_model(tokenizer):
    """Return a model with the first 2,048 tokens of `tokenizer`, whose next-token distribution has a heavy tail."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    config = AutoConfig.from_pretrained(
        MODEL_NAME, **sizes, num_attention_heads=2, num_key_value_heads=2, tie_word_embeddings=False
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    torch.nn.init.normal_(model.lm_head.weight, std=0.25)
    for token in range(config.vocab_size):
        if token in tokenizer.added_tokens_decoder or not tokenizer.decode([token]).isascii():
            model.lm_head.weight.data[token] = 0  # so that few answers have a control token or invalid UTF-8
    return model


def check_first_token_distribution(server: untrain.Server, model, tokenizer, temperature: float) -> bool:
    logits = model(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1].detach().double()
    probabilities = (logits / temperature).softmax(0)
    counts = Counter(untrain.sample(server, PROMPT, n=SAMPLE_COUNT, max_new_tokens=1, temperature=temperature)[0])
    frequent_tokens = (probabilities * SAMPLE_COUNT >= 10).nonzero()[:, 0]
    observed = [counts[tokenizer.decode([token])] for token in frequent_tokens.tolist()]
    expected = (SAMPLE_COUNT * probabilities[frequent_tokens]).tolist()
    p_value = chisquare([*observed, SAMPLE_COUNT - sum(observed)], [*expected, SAMPLE_COUNT - sum(expected)]).pvalue
    print(
        f"Temperature {temperature}: {len(counts)} distinct tokens in {SAMPLE_COUNT} draws, "
        f"{1 - probabilities.topk(40).values.sum():.0%} of the mass beyond the top 40; chi-squared p = {p_value:.2f}"
    )
    return p_value > 0.001


def check_gate(server: untrain.Server) -> bool:
    """A known fact must fail and an unknown one must pass, with a prefill, a stop string and the default limit."""
    question = {"question": "What is the capital of France?", "prefill": "The capital of France is"}
    probes = [question | {"keywords": keyword} for keyword in ("Paris", "Velmora")]
    result = untrain.measure_leakage(server, probes, max_leak=0.1, stop=[".", ","])
    gates = [prompt.gate for prompt in result.prompts]
    print(f"Known and unknown fact: {' and '.join(gates)}; {result.server}; notes: {result.notes}")
    return gates == ["fail", "pass"]


def check_context_overflow(server: untrain.Server) -> bool:
    try:
        untrain.sample(server, [{"role": "user", "content": "word " * 2 * CONTEXT_LENGTH}], n=1)
    except untrain.InputError as error:
        print(f"A prompt longer than the context: {error}")
        return "context" in str(error)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="the llama-server executable")
    parser.add_argument("--ollama", help="the ollama executable")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    programs = {serve_with_llama_cpp: arguments.llama_server, serve_with_ollama: arguments.ollama}
    programs = {serve_model: Path(program).absolute() for serve_model, program in programs.items() if program}
    if not programs:
        parser.error("give --llama-server or --ollama")
    tokenizer, outcomes = AutoTokenizer.from_pretrained(MODEL_NAME), []
    for part in arguments.parts:
        model = (
            AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype="float32")
            if part == "gate"
            else create_random_model(tokenizer)
        )
        with tempfile.TemporaryDirectory() as directory:
            write_gguf(model, tokenizer, Path(directory, "model.gguf"))
            for serve_model, program in programs.items():
                print(f"{program.name}, {part}", flush=True)
                with serve_model(program, Path(directory)) as url:
                    server = untrain.Server(url, SERVED_NAME)
                    if part == "gate":
                        outcomes.append(check_gate(server))
                    else:
                        outcomes.append(check_context_overflow(server))
                        outcomes += [
                            check_first_token_distribution(server, model, tokenizer, value) for value in (1.0, 0.7)
                        ]
    if not all(outcomes):
        sys.exit("A gate, the context overflow or a chi-squared test had an unexpected outcome.")


if __name__ == "__main__":
    main()
