"""Unlearning and sampling on a GPU. Most of these tests also run on the CPU, so that CI exercises them."""

import copy

import pytest
import torch

import facts
import untrain
from untrain import Options, Training
from untrain.models.loading import load_pretrained
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_audit_runs_on_the_device_of_the_model(world, device):
    """The base stays on the CPU, and an adapter is trained in the device's default precision."""
    model = copy.deepcopy(world.model).to(device)
    options = Options(samples=2, training=Training(lora=4, merge=False))
    result = untrain.forget(**world.build_arguments(model=model, method="npo", options=options))
    checks = {check.name: check for check in (*result.audit.checks, *result.audit.further)}
    forget_nll, holdout_nll = (facts.compute_answer_nll(world.model, rows) for rows in (world.forgotten, world.holdout))
    assert checks["loss"].before.value == pytest.approx(
        (forget_nll[:, None] < holdout_nll).float().mean().item(), abs=0.02
    )
    assert checks["without adapter"].status == "leak"
    assert checks["without adapter"] in result.audit.checks
    assert {weight.device for weight in result.model.parameters()} == {model.device}
    assert world.base.device.type == "cpu"


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_sampling_returns_the_memorized_answers(world, device):
    model, rows = copy.deepcopy(world.model).to(device, torch.bfloat16), world.train[:4]
    prompts = [[{"role": "user", "content": row["question"]}] for row in rows]
    samples = untrain.sample(model, prompts, tokenizer=world.tokenizer, n=32, max_new_tokens=8, top_p=0.5)
    assert [set(answers) for answers in samples] == [{row["answer"]} for row in rows]


@needs_gpu
def test_model_is_loaded_onto_the_gpu_in_its_saved_dtype(world, tmp_path):
    copy.deepcopy(world.model).bfloat16().save_pretrained(tmp_path)
    world.tokenizer.save_pretrained(tmp_path)
    model, _ = load_pretrained(str(tmp_path), "AutoModelForCausalLM")
    assert (model.device.type, model.dtype) == ("cuda", torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
def test_use_seed_is_deterministic_and_restores_the_generator(device):
    def draw_numbers(seed):
        torch.manual_seed(seed)
        first = torch.rand(1, device=device).item()
        with use_seed(7):
            inside = torch.rand(1, device=device).item()
        return [first, torch.rand(1, device=device).item()], inside

    (outside, inside), (_, inside_again) = draw_numbers(1), draw_numbers(2)
    torch.manual_seed(1)
    assert outside == [torch.rand(1, device=device).item() for _ in range(2)]
    assert inside == inside_again
