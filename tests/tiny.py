"""Tiny language models, their exact answer distributions, and a server to test against."""

import json
import random
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<end>", "a", "b", "c", "d", "secret"]
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED_QUERY_SHAPE = {**SHAPE, "num_key_value_heads": 2, "head_dim": 4}

ARCHITECTURES = {
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", GROUPED_QUERY_SHAPE),
    "gpt_neox": ("gpt_neox", {**SHAPE, "rotary_pct": 0.5}),
    "phi": ("phi", SHAPE),
    "qwen2": ("qwen2", GROUPED_QUERY_SHAPE),
    "qwen3": ("qwen3", GROUPED_QUERY_SHAPE),
    "mistral, sliding": ("mistral", {**GROUPED_QUERY_SHAPE, "sliding_window": 5}),
    "gemma2, sliding and capped": (
        "gemma2",
        {**GROUPED_QUERY_SHAPE, "sliding_window": 3, "attn_logit_softcapping": 1.0},
    ),
}
NON_TREE_ARCHITECTURES = {
    "bloom": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 4}),
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "gpt_oss": (
        "gpt_oss",
        {**GROUPED_QUERY_SHAPE, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 4},
    ),
}


def create_tokenizer(eos_token="<end>"):
    words = [eos_token or "e", *WORDS[1:]]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos_token)


def create_model(name="llama", **overrides):
    kind, shape = (ARCHITECTURES | NON_TREE_ARCHITECTURES)[name]
    special_token_ids = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
    settings = {
        "vocab_size": len(WORDS),
        "max_position_embeddings": 64,
        "initializer_range": 0.3,
        **special_token_ids,
        **shape,
        **overrides,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def create_model_without_eos():
    """Return a model and a tokenizer with no EOS token, whose answers are never empty."""
    return create_model("gpt2", eos_token_id=None), create_tokenizer(eos_token=None)


@torch.no_grad()
def compute_answer_distribution(network, prompt, steps, warpers=()):
    """Return every answer's probability, computed by one uncached forward pass per prefix."""
    probabilities = Counter()

    def expand_prefix(tokens, prefix_probability):
        ids = torch.tensor([[*map(WORDS.index, prompt.split()), *tokens]])
        logits = transformers.LogitsProcessorList(warpers)(ids, network(input_ids=ids).logits[:, -1])
        for token, probability in enumerate(logits.softmax(1)[0].tolist()):
            if probability and token and len(tokens) + 1 < steps:
                expand_prefix([*tokens, token], prefix_probability * probability)
            elif probability:
                probabilities[" ".join(WORDS[token_id] for token_id in [*tokens, token] if token_id)] += (
                    prefix_probability * probability
                )

    expand_prefix([], 1.0)
    return probabilities


@contextmanager
def run_mock_server(
    leak_rate=0.0,
    ignored_parameters=(),
    rejected_parameters=(),
    get_failure=lambda number: None,
    finish_reason="stop",
    generate_text=None,
):
    """An OpenAI-compatible mock on loopback. Yields its URL and the list of received requests."""
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
                failure = get_failure(len(requests))
            if refused := [name for name in rejected_parameters if name in body]:
                failure = 400, {"error": f"unknown parameter {refused[0]}"}
            status, reply = failure or (
                200,
                self.answer({k: v for k, v in body.items() if k not in ignored_parameters}),
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def answer(self, body):
            body = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0} | body
            is_greedy = body["temperature"] == 0 or body["top_k"] == 1 or body["top_p"] < 0.01 or body["min_p"] == 1
            rng = random.Random(0 if is_greedy else body["seed"])
            text = f"the secret is {rng.random()}" if rng.random() < leak_rate else f"no idea, {rng.random()}"
            text = generate_text(body) if generate_text else text
            answer = {"message": {"content": text}} if "messages" in body else {"text": text}
            usage = {"completion_tokens": min(9, body["max_tokens"]) if "max_tokens" in body else 99}
            return {"choices": [{**answer, "finish_reason": finish_reason}], "usage": usage}

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", requests
        finally:
            listener.shutdown()
