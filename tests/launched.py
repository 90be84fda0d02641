"""A user's script for `accelerate launch`: python launched.py DIRECTORY. Each rank saves its observations there."""

import copy
import os
import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from typer.testing import CliRunner

import facts
import untrain
from untrain import Options, Training
from untrain.cli.app import app
from untrain.methods import DPO, GA, GD, NPO, RMU, UNDIAL, Entropy, SimNPO
from untrain.parallel import distributed
from untrain.unlearning import api


def add_lora_adapter(model):
    torch.manual_seed(0)
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, target_modules="all-linear"))


# Each case overrides the default arguments and `Training`. Odd batch sizes split unevenly across the ranks.
AUDIT_OVERRIDES = {"base": lambda world: world.base, "holdout": lambda world: world.holdout}
CASES = {
    # This `max_damage` ends the retraining early, since its later rounds amplify the ranks' rounding errors.
    "auto": (AUDIT_OVERRIDES | {"max_damage": 0.99}, {}),
    "retrain, new adapter": (AUDIT_OVERRIDES | {"method": "retrain", "max_damage": 0.99}, {"lora": 4}),
    # No audit of 12 rows can pass at this `tolerance`, so the command has a nonzero exit code.
    # This `max_damage` avoids the restart with Polyak steps, a long run of which amplifies rounding errors.
    "approximate": (AUDIT_OVERRIDES | {"method": "approximate", "tolerance": 0.01, "max_damage": 0.99}, {}),
    "approximate, backing off": ({"method": "approximate", "max_damage": 0.01, "budget": 8}, {"lora": 8}),
    "npo": ({"method": NPO(entropy=Entropy()), "budget": 1}, {"batch_size": 5, "tokens_at_once": 24}),
    "npo, new adapter": ({"method": NPO(epochs=1)}, {"lora": 4, "batch_size": 3, "checkpointing": True}),
    "gd, own adapter": (
        {"method": GD(epochs=1), "model": lambda world: add_lora_adapter(world.model)},
        {"batch_size": 3},
    ),
    "ga, one row": ({"method": GA(epochs=1), "ids": [0]}, {}),  # rank 1 gets no example
    "simnpo": ({"method": SimNPO(epochs=1)}, {"batch_size": 3}),
    "dpo": ({"method": DPO(epochs=1, refusals=["t1", "t2 t3 t4"])}, {"batch_size": 3}),
    "rmu, later request": (
        {
            "method": RMU(),
            "budget": 1,
            "ids": [20, 21, 22],
            "model": lambda world: run_case(world, "ga, one row").model,
        },
        {"batch_size": 3, "tokens_at_once": 24},
    ),
    "undial": ({"method": UNDIAL(epochs=1)}, {"batch_size": 4}),
}
FSDP_CASES = ("retrain, new adapter", "approximate, backing off", "npo", "npo, new adapter", "rmu, later request")


def build_arguments(world, overrides=(), **training):
    resolved = {name: value(world) if callable(value) else value for name, value in dict(overrides).items()}
    defaults = {"model": world.model, "train": world.train, "ids": world.ids, "tokenizer": world.tokenizer}
    return defaults | {"options": Options(samples=2, training=Training(precision="float32", **training))} | resolved


def run_case(world, case):
    overrides, training = CASES[case]
    return untrain.forget(**build_arguments(world, overrides, **training))


def summarize_result(result):
    weights = {name: weight.cpu() for name, weight in result.model.state_dict().items()}
    return {"state": weights, "result": result.to_dict(), "receipt": repr(result.receipt)}


@contextmanager
def count_local_work():
    """Count the tokens that this rank trains on, and its local weight, gradient and optimizer-state elements."""
    counts = {"tokens": 0}

    def count_tokens(module, inputs):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            counts["tokens"] += inputs[0].numel()

    def count_local_elements(tensors):
        return sum(getattr(tensor, "to_local", tensor.detach)().numel() for tensor in tensors)

    def measure_optimizer(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        counts.update(
            weights=count_local_elements(weights),
            gradients=count_local_elements(gradients),
            moments=count_local_elements(moments),
        )

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(count_tokens),
        register_optimizer_step_post_hook(measure_optimizer),
    ):
        yield counts


@dataclass(frozen=True)
class FailingGD(GD):
    """Raises on rank 1, during the backward pass."""

    def forget_loss(self, scored, reference):
        if dist.get_rank():
            scored.logits.register_hook(lambda _: 1 / 0)
        return super().forget_loss(scored, reference)


def capture_error(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def enable_fsdp():
    """Set the environment variables that --use_fsdp sets."""
    return mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")


def collect_errors(world, rank):
    def get_forget_error(**overrides):
        return capture_error(lambda: untrain.forget(**build_arguments(world) | overrides))

    messages = {
        "step": get_forget_error(method=FailingGD()),
        "input": get_forget_error(ids=[999] if rank else [0]),
        "seed": get_forget_error(seed=rank),
        "rows": get_forget_error(train=world.train[rank::2], ids=[0]),
        "weights": get_forget_error(model=world.base if rank else world.model),
    }
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        messages["deepspeed"] = get_forget_error()
    with enable_fsdp():
        messages["sharded step"] = get_forget_error(method=FailingGD())
    # From here on the script has its own process group, as it would after Accelerator().
    dist.init_process_group()
    messages["wrapped"] = get_forget_error(model=torch.nn.parallel.DistributedDataParallel(copy.deepcopy(world.model)))
    messages["sharded"] = get_forget_error(model=torch.distributed.fsdp.fully_shard(copy.deepcopy(world.model)))
    return messages


def run_commands(directory, rank):
    flags = f"--train {directory}/train.jsonl --samples 2 --json --ids {directory}/"
    lines = {
        "fails in one": f"forget {directory}/model -o {directory}/none {flags}{'missing' if rank else 'ids'}.txt",
        "audit": f"audit {directory}/model --before {directory}/model "
        f"--holdout {directory}/holdout.jsonl {flags}ids.txt",
        "other": f"verify {directory}/saved",
    }
    results = {name: CliRunner().invoke(app, line.split()) for name, line in lines.items()}
    return {name: (result.exit_code, result.stdout, result.stderr) for name, result in results.items()}


def load_model(directory, device):
    return transformers.AutoModelForCausalLM.from_pretrained(directory).to(device)


def main(directory):
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    device = f"cuda:{rank}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    world = facts.CausalLMSetup.__new__(facts.CausalLMSetup)
    vars(world).update(torch.load(directory / "rows.pt"), tokenizer=facts.create_tokenizer())
    world.model, world.base = load_model(directory / "model", device), load_model(directory / "base", device)
    observations = {}
    receipt_spy = mock.patch.object(api, "store_receipt", wraps=api.store_receipt)
    with receipt_spy as store_receipt, warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for case in CASES:
            with count_local_work() as counts:
                result = run_case(world, case)
            observations["ddp", case] = summarize_result(result) | counts
        for case in FSDP_CASES:
            with enable_fsdp(), count_local_work() as counts:
                result = run_case(world, case)
            observations["fsdp", case] = summarize_result(result) | counts
    observations["filed"] = store_receipt.call_count
    observations["notes"] = sum(warning.category is untrain.UntrainWarning for warning in caught_warnings)
    observations["group left"] = dist.is_initialized()
    observations["saved"] = sorted(path.name for path in result.save(directory / "saved").iterdir())
    observations["saved again"] = capture_error(lambda: result.save(directory / "saved"))
    observations["commands"] = run_commands(directory, rank)
    with mock.patch.dict(
        os.environ, UNTRAIN_HOME=str(directory / "empty home")
    ):  # where no result supersedes the model
        observations["errors"] = collect_errors(world, rank)

    def fit(rows, seed):
        return facts.finetune_copy(world.base.cpu(), rows, 1, seed + rank)

    result = untrain.forget(**build_arguments(world) | {"method": "retrain", "fit": fit})
    observations["retrained"] = summarize_result(result)
    dist.destroy_process_group()
    if rank == 0:
        result.save(directory / "by the first")
        with mock.patch.object(distributed, "RENDEZVOUS_TIMEOUT", timedelta(seconds=1)):
            observations["left alone"] = capture_error(lambda: untrain.forget(**build_arguments(world)))
    torch.save(observations, directory / f"seen{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
