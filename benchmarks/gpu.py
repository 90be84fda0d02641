"""Time and memory on one GPU: a ResNet-18, and Llamas of 1 and 8 billion parameters.

    python -m benchmarks.gpu DATA [classifier] [sampling] [npo] [forget] [8b]

DATA holds mnist/mnist.npz and tofu/. Nothing is downloaded: the 1B model is trained on TOFU from scratch, and the 8B
model has random weights. The figures therefore measure cost, not the quality of unlearning on a pretrained model.
"""

import argparse
import copy
import tempfile
import time
import warnings
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch.utils.data import TensorDataset

import untrain
from benchmarks import amnesiac, npo_step
from benchmarks.finetuning import prepare_finetuning, read_jsonl
from benchmarks.resnet import ResNet18
from benchmarks.sampling import MAX_NEW_TOKENS, PROMPT_COUNT, TEMPLATE, measure_seconds_per_answer
from benchmarks.settings import CANARY_COUNT, corrupt_labels, load_mnist
from untrain.utils.seeding import use_seed

DEVICE, VOCABULARY_SIZE = "cuda", 128_256
# The dimensions of Llama 3.2 1B and 3.1 8B.
SHAPE_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
SHAPE_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}


def measure_call(function):
    """Return the result of `function`, its wall-clock seconds, and the peak allocated GPU memory in GiB."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start_time, result = time.perf_counter(), function()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start_time, torch.cuda.max_memory_allocated() / 2**30


def have_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def benchmark_classifier(data_directory):
    x, y = load_mnist(data_directory / "mnist/mnist.npz", "train")[:10_000]
    holdout = load_mnist(data_directory / "mnist/mnist.npz", "test")
    train, ids, epochs = TensorDataset(x, corrupt_labels(y, 10)), range(CANARY_COUNT), 20

    def fit(dataset, seed, record=None):
        torch.manual_seed(seed)
        model = ResNet18(10, channel_count=1).to(DEVICE)
        return list(amnesiac.iterate_epochs(model, dataset, epochs, record))[-1]

    fit(TensorDataset(*train[:128]), 0)  # warms up the CUDA kernels
    model, plain_seconds, _ = measure_call(partial(fit, train, 0))
    with tempfile.TemporaryDirectory() as directory:
        record = partial(untrain.record, path=Path(directory, "ledger"), watch={"canaries": ids})
        _, recorded_seconds, _ = measure_call(partial(fit, train, 0, record))
    print(f"ResNet-18: training {plain_seconds:.1f} s, recorded {recorded_seconds:.1f} s")
    forget = partial(untrain.forget, model, train, ids, holdout=holdout, method="approximate", budget=epochs / 5)
    first, second = forget(), forget(fit=fit, options=untrain.Options(references=2, cache=False))
    for result in (first, second):
        print(f"  {result!r} {result.seconds}\n  {result.audit.checks[0]}", flush=True)
    print(f"  The same weights twice: {have_equal_weights(first.model, second.model)}")


class LlamaBenchmark:
    def __init__(self, directory):
        self.directory = directory
        self.rows = read_jsonl(directory / "full.jsonl")
        self.holdout = read_jsonl(directory / "holdout10.jsonl")
        backend = ByteLevelBPETokenizer()
        texts = (f"{TEMPLATE.format(row['question'])} {row['answer']}" for row in self.rows)
        backend.train_from_iterator(texts, 16_000, show_progress=False, special_tokens=["<end>"])
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")

    def create_model(self, shape, dtype):
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, bos_token_id=0, eos_token_id=0, **heads, **shape)
        with use_seed(0), torch.device(DEVICE):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def _finetune(self, model, rows, epochs):
        finetune = prepare_finetuning(
            model, self.tokenizer, rows, step_count=epochs * len(rows) // 64, batch_size=64, learning_rate=2e-4
        )
        with use_seed(0):
            _, seconds, _ = measure_call(finetune)
        print(f"1B: {epochs} epochs on {len(rows):,} rows in {seconds:.0f} s", flush=True)
        return copy.deepcopy(model).bfloat16()

    @cached_property
    def small_models(self):
        """The base model, trained on the first half of the authors, and its fine-tuning on the second half."""
        model = self.create_model(SHAPE_1B, torch.float32)
        return self._finetune(model, self.rows[:2000], 4), self._finetune(model, self.rows[2000:], 12)

    def benchmark_sampling(self):
        prompts = [TEMPLATE.format(row["question"]) for row in self.rows[-PROMPT_COUNT:]]
        for name, model in zip(("Open", "Memorised"), self.small_models, strict=True):
            sample = partial(untrain.sample, model, tokenizer=self.tokenizer, max_new_tokens=MAX_NEW_TOKENS)
            sample(prompts[0], n=8)
            samples, untrain_seconds, peak_gib = measure_call(partial(sample, prompts, n=1024))
            measure_cost = partial(measure_seconds_per_answer, model, self.tokenizer)
            batch_size = min((256, 1024), key=partial(measure_cost, prompts[0]))
            answer_seconds, _, generate_peak_gib = measure_call(
                partial(list, map(partial(measure_cost, batch_size=batch_size), prompts))
            )
            generate_seconds, distinct_count = 1024 * sum(answer_seconds), sum(len(set(texts)) for texts in samples)
            print(
                f"{name}, {distinct_count:,} distinct answers: "
                f"{untrain_seconds:.2f} s and {peak_gib:.1f} GiB; generate() {generate_seconds:.1f} s "
                f"and {generate_peak_gib:.1f} GiB at batch {batch_size}: {generate_seconds / untrain_seconds:.1f}×",
                flush=True,
            )

    def benchmark_npo(self):
        for run_steps in (npo_step.run_baseline, npo_step.run_untrain):
            timer, model = StepTimer(), copy.deepcopy(self.small_models[1]).float()
            batches = npo_step.sample_batches(self.directory, model, self.tokenizer)
            resident_gib = sum(weight.nbytes for small in self.small_models for weight in small.parameters()) / 2**30
            _, _, peak_gib = measure_call(partial(run_steps, model, self.tokenizer, batches, timer))
            seconds, losses = np.array(timer.steps).T
            print(
                f"NPO, {run_steps.__name__.removeprefix('run_')}: "
                f"{1e3 * np.median(seconds):.0f} ms a step, {peak_gib - resident_gib:.1f} GiB, "
                f"loss {losses[0]:.2f} to {losses[-1]:.2f}",
                flush=True,
            )

    def _measure_forget(self, name, base, model, forget_count, method, lora):
        ids, options = range(2000 - forget_count, 2000), untrain.Options(training=untrain.Training(lora=lora))
        arguments = {
            "holdout": self.holdout[:forget_count],
            "base": base,
            "tokenizer": self.tokenizer,
            "options": options,
        }
        result, _, peak_gib = measure_call(
            partial(untrain.forget, model, self.rows[2000:], ids, method=method, **arguments)
        )
        seconds = ", ".join(f"{phase} {value:.0f} s" for phase, value in result.seconds.items())
        print(
            f"{name}, {forget_count} rows, {method}, lora={lora}: {seconds}, {peak_gib:.1f} GiB\n  {result!r}",
            flush=True,
        )

    def benchmark_forget(self):
        for method, lora in (("approximate", None), ("npo", None)):
            self._measure_forget("1B", *self.small_models, 400, method, lora)

    def benchmark_8b(self):
        vars(self).pop("small_models", None)
        model = copy.deepcopy(base := self.create_model(SHAPE_8B, torch.bfloat16))
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight), alpha=1e-3)
        self._measure_forget("8B", base, model, 20, "npo", 16)


class StepTimer:
    """Records the duration and loss of each step. It has the interface of `npo_step.PipeTimer`."""

    def __init__(self):
        self.steps = []

    def start_step(self):
        self.start_time = time.perf_counter()

    def end_step(self, loss):
        torch.cuda.synchronize()
        self.steps.append((time.perf_counter() - self.start_time, loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", untrain.UntrainWarning)
    benchmark = LlamaBenchmark(arguments.data / "tofu")
    benchmarks = {
        "classifier": partial(benchmark_classifier, arguments.data),
        "sampling": benchmark.benchmark_sampling,
        "npo": benchmark.benchmark_npo,
        "forget": benchmark.benchmark_forget,
        "8b": benchmark.benchmark_8b,
    }
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    for name in arguments.parts or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
