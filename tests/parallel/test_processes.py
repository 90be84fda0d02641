"""Two ranks under `accelerate launch`, compared with a single process. CPUs use gloo, and GPUs NCCL."""

import copy
import json
import os
import subprocess
import sys
from functools import cache

import pandas as pd
import pytest
import torch

import facts
import launched
import untrain
from untrain.models.loading import resolve_device
from untrain.tasks.causal_lm import validation
from untrain.training.fsdp import validate_shardable

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

NEEDS_TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
# Every test that launches processes depends on the `device` fixture, and inherits these marks.
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=[pytest.mark.slow, NEEDS_TWO_GPUS])]
RUNS = [*(("ddp", case) for case in launched.CASES), *(("fsdp", case) for case in launched.FSDP_CASES)]
# Relative to the update. The many steps of this case amplify rounding errors to about 0.004.
MAX_ERRORS = {"approximate": 0.01}


def run_launcher(directory, device, *arguments, home):
    # Each launch has its own home, since a result that another launch saved would supersede the model.
    environment = {**os.environ, "UNTRAIN_HOME": str(directory / home), "HF_HOME": str(directory / "hub")}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2", "--main_process_port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *arguments], cwd=directory, env=environment, text=True, **pipes) as child:
        try:
            return (*child.communicate(timeout=600), child.returncode)
        finally:
            child.terminate()  # the launcher forwards SIGTERM to its ranks, but cannot forward SIGKILL


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def directory(world, device, tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    for name in ("model", "base"):
        getattr(world, name).save_pretrained(directory / name), world.tokenizer.save_pretrained(directory / name)
    for name in ("train", "holdout"):
        pd.DataFrame(getattr(world, name)).to_json(directory / f"{name}.jsonl", orient="records", lines=True)
    (directory / "ids.txt").write_text("\n".join(map(str, world.ids)))
    torch.save({name: getattr(world, name) for name in ("train", "holdout", "ids")}, directory / "rows.pt")
    return directory


@pytest.fixture(scope="module")
def rank_results(directory, device):
    """What the launched script saved on each of the two ranks."""
    _, errors, code = run_launcher(directory, device, "--multi_gpu", launched.__file__, str(directory), home="home")
    assert code == 0, errors
    return [torch.load(directory / f"seen{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.fixture(scope="module")
def run_single_process(world, device):
    world_on_device = copy.copy(world)
    world_on_device.model = copy.deepcopy(world.model).to(device)

    @cache
    def run_case(case):
        with launched.count_local_work() as usage:
            return launched.summarize_result(launched.run_case(world_on_device, case)) | usage

    return run_case


def compute_relative_error(weights, expected, world):
    """Return the distance between two results, relative to the size of the unlearning update."""
    original = world.model.state_dict()
    squared_error, squared_update = (
        sum((state[name] - expected[name]).square().sum() for name in original) for state in (weights, original)
    )
    return float((squared_error / squared_update).sqrt())


def get_decisions(result):
    details = result["method"]["details"]
    rounds = [(entry["steps"], entry["still_seen"]) for entry in details.get("rounds", ())]
    return details.get("steps"), rounds, details.get("strength")


def get_gaps(result):
    return {check["name"]: check["gap"]["value"] for check in result["audit"]["checks"] if check["gap"]["value"]}


@pytest.mark.parametrize("run", RUNS, ids=", ".join)
def test_two_ranks_match_a_single_process(world, rank_results, run_single_process, run):
    first, second, expected = rank_results[0][run], rank_results[1][run], run_single_process(run[1])
    torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)
    assert (first["result"], first["receipt"]) == (second["result"], second["receipt"])

    assert compute_relative_error(first["state"], expected["state"], world) < MAX_ERRORS.get(run[1], 1e-3)
    result, expected_result = first["result"], expected["result"]
    assert result["audit"]["verdict"] == expected_result["audit"]["verdict"]
    assert get_gaps(result) == pytest.approx(get_gaps(expected_result), abs=0.01)
    assert result["method"]["passes"] == pytest.approx(expected_result["method"]["passes"])
    assert get_decisions(result) == get_decisions(expected_result)


def test_cases_include_reduced_strength_and_a_later_request(run_single_process):
    assert run_single_process("rmu, later request")["result"]["scope"]["forgotten_earlier"] == 1
    assert 0 < run_single_process("approximate, backing off")["result"]["method"]["details"]["strength"] < 1


@pytest.mark.parametrize(
    "run",
    [("ddp", "retrain, new adapter"), ("ddp", "approximate"), ("fsdp", "approximate, backing off"), ("ddp", "undial")],
    ids=", ".join,
)
def test_each_rank_trains_on_about_half_of_the_tokens(rank_results, run_single_process, run):
    fractions = [results[run]["tokens"] / run_single_process(run[1])["tokens"] for results in rank_results]
    assert 0.3 < min(fractions) <= max(fractions) < 0.7


@pytest.mark.parametrize("case", ["npo", "npo, new adapter"])
@pytest.mark.parametrize("kind", ["weights", "gradients", "moments"])
def test_fsdp_halves_training_state_on_each_rank(rank_results, run_single_process, case, kind):
    total = run_single_process(case)[kind]
    assert [results["ddp", case][kind] for results in rank_results] == [total, total]
    assert [results["fsdp", case][kind] for results in rank_results] == pytest.approx([total / 2, total / 2], rel=0.01)


def test_only_rank_zero_warns_stores_receipts_and_saves(rank_results, directory, monkeypatch):
    assert [(results["filed"] > 0, results["notes"] > 0) for results in rank_results] == [(True, True), (False, False)]
    assert not any(results["group left"] for results in rank_results)
    assert (
        rank_results[0]["saved"]
        == rank_results[1]["saved"]
        == sorted(path.name for path in (directory / "saved").iterdir())
    )
    assert all("is in use" in results["saved again"] for results in rank_results)
    assert not list(directory.glob(".*partial"))
    monkeypatch.setenv("UNTRAIN_HOME", str(directory / "home"))
    assert [untrain.verify(directory / name).exit_code for name in ("saved", "by the first")] == [0, 0]


def test_all_ranks_receive_the_fit_result_of_rank_zero(rank_results):
    torch.testing.assert_close(*(results["retrained"]["state"] for results in rank_results), atol=0, rtol=0)
    assert rank_results[1]["retrained"]["result"]["audit"]["verdict"] == "exact"


@pytest.mark.parametrize(
    ("name", "cause"), [("step", "ZeroDivisionError"), ("sharded step", "ZeroDivisionError"), ("input", "999")]
)
def test_error_on_one_rank_is_raised_on_both(rank_results, name, cause):
    propagated, original = (results["errors"][name] for results in rank_results)
    assert propagated.startswith("UntrainError: Process 1 of 2 failed")
    assert cause in propagated
    assert cause in original


def test_call_on_one_rank_times_out_with_advice(rank_results):
    assert "call untrain on every one of them" in rank_results[0]["left alone"]


EXPECTED_ERRORS = {
    "seed": "different `seed`",
    "rows": "Give each all of the rows",
    "weights": "different weights for the model",
    "deepspeed": "asks for DeepSpeed",
    "wrapped": "accelerator.unwrap_model",
    "sharded": "already sharded",
}


@pytest.mark.parametrize("name", EXPECTED_ERRORS)
def test_unsupported_configuration_is_rejected_on_both_ranks(rank_results, name):
    for results in rank_results:
        assert results["errors"][name].startswith("InputError")
        assert EXPECTED_ERRORS[name] in results["errors"][name]


def test_only_rank_zero_prints_and_sets_the_exit_code(rank_results):
    first, second = (results["commands"] for results in rank_results)
    assert set(second.values()) == {(0, "", "")}
    assert [first[name][0] for name in ("fails in one", "audit", "other")] == [2, 1, 2]
    assert "Process 1 of 2 failed" in first["fails in one"][2]
    assert "missing.txt" in json.loads(first["fails in one"][1])["error"]
    assert json.loads(first["audit"][1])["audit"]["verdict"] == "leaks"
    assert "runs in one process" in first["other"][2]


def test_cli_under_fsdp_matches_a_single_process(world, directory, device, run_single_process):
    line = "forget model --train train.jsonl --ids ids.txt --holdout holdout.jsonl --base base --samples 2 -o out"
    output, errors, code = run_launcher(
        directory,
        device,
        "--use_fsdp",
        "-m",
        "untrain",
        *line.split(),
        "--method=approximate",
        "--tolerance=0.01",
        "--max-damage=0.99",
        "--precision=float32",
        "--json",
        home="cli-home",
    )
    assert output, errors
    expected = run_single_process("approximate")
    assert json.loads(output)["audit"]["verdict"] == expected["result"]["audit"]["verdict"] == "inconclusive"
    assert code != 0
    assert (
        compute_relative_error(launched.load_model(directory / "out", "cpu").state_dict(), expected["state"], world)
        < MAX_ERRORS["approximate"]
    )


def test_fsdp_rejects_experts_that_are_separate_modules():
    model = facts.create_model()
    validate_shardable(model)
    model.model.layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    with pytest.raises(untrain.InputError, match="--multi_gpu"):
        validate_shardable(model)


def test_default_gpu_follows_local_rank(monkeypatch):
    for name, value in {"LOCAL_RANK": "3", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch, "empty", lambda _, device: type("Empty", (), {"device": device}))
    assert [resolve_device(name) for name in (None, "cuda", "cuda:1", "cpu")] == ["cuda:3", "cuda:3", "cuda:1", "cpu"]


def test_memory_estimate_divides_host_memory_among_local_ranks(monkeypatch):
    monkeypatch.setattr(validation.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 50 << 30}))
    sizes = 10**9, 10**9, 4, torch.device("cpu"), untrain.Training()
    assert validation.describe_memory_shortfall(*sizes) is None
    monkeypatch.setenv("LOCAL_RANK", "0"), monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "25.0 GiB is free for each process" in validation.describe_memory_shortfall(*sizes)
