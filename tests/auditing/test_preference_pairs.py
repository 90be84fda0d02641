"""The rejected answer of a preference pair is audited in both directions, and is never trained on."""

import copy

import pytest
import torch

import facts
import untrain
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.preference_checks import check_rejected_answers
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.task import TASK
from untrain.tasks.options import RequestConfig

REJECTED_ANSWERS = [row["answer"] for row in facts.generate_rows(96, seed=1)]


def create_pairs(rows, answers):
    return [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": answer}
        for row, answer in zip(rows, answers, strict=False)
    ]


def train_on_rejected_answers(model, world, sign):
    """Lower the likelihood of the forgotten rejected answers if `sign` is -1, and raise it if it is 1."""
    model, rows = copy.deepcopy(model), zip(world.forgotten, REJECTED_ANSWERS, strict=False)
    tokens, prompt_length = facts.encode_rows([row | {"answer": answer} for row, answer in rows])
    labels = torch.where(torch.arange(tokens.shape[1]) >= prompt_length, tokens, -100)
    labels[tokens < facts.WORDS.index("t0")] = -100  # the words that every answer has
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(12):
        (sign * model(input_ids=tokens, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def run_check(world, original, model, holdout):
    train = create_pairs(world.train, REJECTED_ANSWERS)
    arguments = world.build_arguments(model=model, train=train, holdout=holdout, base=None)
    settings = RequestConfig.from_arguments(TASK.kind)
    request = TASK.prepare_request(RequestInputs(settings=settings, before=original, **arguments))
    assert [list(example.tokens) for example in request.retain_set.flat_examples] == [
        facts.encode_rows([{"question": row.question, "answer": row.answer}])[0][0].tolist()
        for row in request.retain_set.records
    ]
    return check_rejected_answers(CausalLMAuditContext(request, request.model, is_retrained=False))


@pytest.mark.parametrize(("sign", "direction"), [(-1, "less"), (1, "more")])
def test_remaining_trace_of_rejected_answers_is_a_veto(world, sign, direction):
    holdout = create_pairs(world.holdout, REJECTED_ANSWERS[64:])
    original = train_on_rejected_answers(world.model, world, sign)
    outcomes = run_check(world, original, train_on_rejected_answers(world.retrained, world, sign), holdout)
    assert f"far {direction} likely" in outcomes.decisive[0].check.finding
    assert outcomes.decisive[0].blocks_exact
    assert set() < set(outcomes.vetoed_positions) <= set(world.ids)
    assert run_check(world, original, world.retrained, holdout).decisive == []


def test_holdout_without_pairs_is_a_veto(world):
    assert (
        "0 preference pairs" in run_check(world, world.model, world.retrained, world.holdout).decisive[0].check.finding
    )


def test_pairs_outside_the_holdout_sample_are_controls(world, monkeypatch):
    holdout = [*world.holdout[:8], *create_pairs(world.holdout[8:], REJECTED_ANSWERS[64:])]
    sample = property(lambda context: context.request.holdout_set.select([*range(8)] * 3))
    monkeypatch.setattr(CausalLMAuditContext, "holdout_sample", sample)
    assert run_check(world, world.model, world.retrained, holdout).decisive == []


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_full_audit_reports_the_veto_but_not_for_an_exact_result(world, tmp_path):
    arguments = world.build_arguments(train=create_pairs(world.train, REJECTED_ANSWERS), ids=[0, 1])
    exact = untrain.forget(**arguments | {"holdout": world.holdout[:4]}, method="retrain", max_damage=1)
    assert exact.audit.verdict == "exact"
    original, model = (train_on_rejected_answers(module, world, -1) for module in (world.model, world.retrained))
    arguments |= {"model": model, "ids": world.ids, "holdout": create_pairs(world.holdout, REJECTED_ANSWERS[64:])}
    result = untrain.audit(**arguments, before=original)
    assert result.verdict != "no-leak-found"
    assert "far less likely" in (result.save(tmp_path / "audit") / "report.html").read_text()
