"""One NPO training step against a baseline: a reference forward pass in each step, full logits, and padded batches.

    python -m benchmarks.npo_step TOFU_DIRECTORY [--model NAME]

Each implementation runs in its own process, whose peak memory is read on Linux. The two alternate step by step.
"""

import argparse
import copy
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from benchmarks.finetuning import MAX_SEQUENCE_LENGTH, encode_rows, read_jsonl
from untrain import Training
from untrain.methods import NPO
from untrain.methods.causal_lm.base import CausalLMJob, ReferenceModel
from untrain.models.copies import get_peak_learning_rates
from untrain.models.loading import load_pretrained
from untrain.training.causal_lm import CausalLMTrainer

BATCH_SIZE, BATCHES_PER_EPOCH, EPOCHS, LEARNING_RATE, BETA = 8, 2, 5, 1e-5, 0.1
STEP_COUNT = BATCHES_PER_EPOCH * EPOCHS


def sample_batches(data_directory, model, tokenizer):
    """Return (forget, retain) batches. The forget rows repeat in each epoch, as in a real run."""
    rng = np.random.default_rng(0)

    def sample_examples(name, count):
        rows = read_jsonl(data_directory / f"{name}.jsonl")
        return encode_rows(model, tokenizer, list(rng.choice(rows, count, replace=False)))

    forget_examples = sample_examples("forget10", BATCH_SIZE * BATCHES_PER_EPOCH) * EPOCHS
    retain_examples = sample_examples("retain90", BATCH_SIZE * STEP_COUNT)
    return [
        (forget_examples[start : start + BATCH_SIZE], retain_examples[start : start + BATCH_SIZE])
        for start in range(0, BATCH_SIZE * STEP_COUNT, BATCH_SIZE)
    ]


def pad_batch(examples, device):
    width = max(len(example.tokens) for example in examples)
    ids = torch.tensor([[*example.tokens, *[0] * (width - len(example.tokens))] for example in examples])
    mask = torch.arange(width) < torch.tensor([[len(example.tokens)] for example in examples])
    answer_mask = mask & (torch.arange(width) >= torch.tensor([[example.start] for example in examples]))
    ids, mask, labels = (tensor.to(device) for tensor in (ids, mask.long(), ids.masked_fill(~answer_mask, -100)))
    return {"input_ids": ids, "attention_mask": mask}, labels


def run_baseline(model, tokenizer, batches, timer):
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

    def compute_answer_nll(network, inputs, labels):
        logits = network(**inputs, use_cache=False).logits[:, :-1]
        return cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none").view(len(labels), -1)

    for step, (forget_examples, retain_examples) in enumerate(batches):
        timer.start_step()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (STEP_COUNT - step) / (STEP_COUNT - 1))
        batch, (inputs, labels) = pad_batch(forget_examples, model.device), pad_batch(retain_examples, model.device)
        with CausalLMTrainer(Training()).autocast(model.device):
            with torch.no_grad():
                reference_nll = compute_answer_nll(reference, *batch).sum(1)
            loss = -2 / BETA * logsigmoid(BETA * (compute_answer_nll(model, *batch).sum(1) - reference_nll)).mean()
            loss = loss + model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        timer.end_step(loss.item())


def run_untrain(model, tokenizer, batches, timer):
    """The reference NLLs are precomputed, and timed as part of the first step, so no second model is needed."""
    trainer, method, losses = CausalLMTrainer(Training()), NPO(beta=BETA), []
    job = CausalLMJob(
        model=model,
        tokenizer=tokenizer,
        base=None,
        forgotten=[],
        retained=[],
        holdout=[],
        alternatives={},
        retain_indices=None,
        trainer=trainer,
        tokens_per_epoch=1,
        max_sequence_length=MAX_SEQUENCE_LENGTH,
        budget=None,
        max_damage=0.05,
        seed=0,
        fit=None,
    )
    reference, scorer = ReferenceModel(job), trainer.create_scorer(job.wrap_model(model))

    def record_loss(term):
        def compute_loss(outputs):
            value = term.loss(outputs)
            losses.append(value.item())
            return value

        return type(term)(term.examples, compute_loss)

    def iterate_terms():
        for step, (forget_examples, retain_examples) in enumerate(batches):
            timer.start_step()
            if step == 0:
                reference.compute_nll([example for batch, _ in batches[:BATCHES_PER_EPOCH] for example in batch])
            yield [record_loss(term) for term in method.terms(forget_examples, retain_examples, reference)]
            timer.end_step(sum(losses))
            losses.clear()

    trainer.train(scorer, get_peak_learning_rates(model, LEARNING_RATE), iterate_terms(), STEP_COUNT, "NPO", clip=True)


class PipeTimer:
    """Waits for the parent process before each step, and sends it the step's duration, loss and peak memory."""

    def __init__(self, pipe):
        self.pipe = pipe

    def start_step(self):
        self.pipe.recv()
        self.start_time = time.perf_counter()

    def end_step(self, loss):
        seconds = time.perf_counter() - self.start_time
        self.pipe.send((seconds, loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))


def run_worker(run_steps, arguments, pipe):
    model, tokenizer = load_pretrained(arguments.model, "AutoModelForCausalLM", device="cpu")
    batches = sample_batches(arguments.data, model, tokenizer)
    pipe.send("ready")
    run_steps(model, tokenizer, batches, PipeTimer(pipe))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="TOFU's files, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), []
    for run_steps in (run_baseline, run_untrain):
        parent_pipe, child_pipe = context.Pipe()
        context.Process(target=run_worker, args=(run_steps, arguments, child_pipe), daemon=True).start()
        child_pipe.close()
        parent_pipe.recv()
        pipes.append(parent_pipe)
    # [step, implementation, (seconds, loss, peak GiB)]
    measurements = np.array([[pipe.send("go") or pipe.recv() for pipe in pipes] for _ in range(STEP_COUNT)])
    seconds, peaks = measurements[..., 0].mean(0), measurements[-1, :, 2]
    print(f"A step: {seconds[0]:.2f} s baseline, {seconds[1]:.2f} s untrain: {seconds[0] / seconds[1]:.2f} times")
    print(f"Peak memory: {peaks[0]:.2f} GiB and {peaks[1]:.2f} GiB: {1 - peaks[1] / peaks[0]:.0%} less")
    difference = np.abs(measurements[:, 1, 1] / measurements[:, 0, 1] - 1).max()
    print(
        f"Loss: {measurements[0, 0, 1]:.4f} falling to {measurements[-1, 0, 1]:.4f}; "
        f"largest relative difference {difference:.1e}"
    )


if __name__ == "__main__":
    main()
