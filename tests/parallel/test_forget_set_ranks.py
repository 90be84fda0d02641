"""`forget` by `forget_set` on two CPU ranks, compared with a single process. Each rank runs this file as a script."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

import facts
import launched
import untrain
from parallel.test_processes import compute_relative_error, run_launcher


def forget_rows(model, rows):
    """The second row has no answer, and there is no retain set, so both are generated."""
    forget_set = [rows[1], {"question": rows[2]["question"]}]
    return launched.summarize_result(untrain.forget(model, forget_set=forget_set, tokenizer=facts.create_tokenizer()))


def run_rank(directory):
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory / "model")
    rows = torch.load(directory / "rows.pt")
    results = {"ddp": forget_rows(model, rows)}
    with launched.enable_fsdp():
        results["fsdp"] = forget_rows(model, rows)
    torch.save(results, directory / f"rank{os.environ['RANK']}.pt")


def get_decisions(result):
    audit = result["audit"]
    return result["method"]["details"], audit["verdict"], [fact["status"] for fact in audit["facts"]]


@pytest.mark.slow
def test_two_ranks_match_a_single_process(world, tmp_path, monkeypatch):
    world.model.save_pretrained(tmp_path / "model")
    torch.save(world.train, tmp_path / "rows.pt")
    monkeypatch.setenv("PYTHONPATH", str(Path(facts.__file__).parent), prepend=os.pathsep)
    _, errors, code = run_launcher(tmp_path, "cpu", "--multi_gpu", __file__, str(tmp_path), home="home")
    assert code == 0, errors
    expected = forget_rows(world.model, world.train)
    rank_results = [torch.load(tmp_path / f"rank{rank}.pt", weights_only=False) for rank in range(2)]
    for mode in ("ddp", "fsdp"):
        first, second = (results[mode] for results in rank_results)
        torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)
        assert (first["result"], first["receipt"]) == (second["result"], second["receipt"])
        assert get_decisions(first["result"]) == get_decisions(expected["result"])
        assert compute_relative_error(first["state"], expected["state"], world) < 1e-2


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
