"""`forget` and `audit` by `forget_set`, without training data."""

import copy
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pytest
import torch
import transformers
from typer.testing import CliRunner

import facts
import untrain
from manual import run_examples
from support import have_equal_weights
from untrain import Options, Training
from untrain.auditing.causal_lm.relearning import RelearningAttack
from untrain.cli.app import app
from untrain.errors import InputError, UntrainWarning
from untrain.methods import NPO, Outcome
from untrain.results.audit import CheckKind
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.task import TASK
from untrain.tasks.options import RequestConfig

MIN_FORGOTTEN_NLL, MAX_RETAINED_NLL = 2.0, 0.1
# With 120 answer words, the model guesses a removed fact under some probe for many rows, but not for these.
REMOVED_ROWS = slice(1, 3)


@pytest.fixture(scope="module")
def shared_result(world):
    """Return a result, and the UNTRAIN_HOME whose key made its receipt."""
    result = untrain.forget(
        world.model, forget_set=world.train[REMOVED_ROWS], retain_set=world.retained, tokenizer=world.tokenizer
    )
    return result, os.environ["UNTRAIN_HOME"]


@pytest.fixture
def result(shared_result, home):
    result, result_home = shared_result
    shutil.copy(Path(result_home, "key"), home)
    return result


def get_statuses(audit):
    return {check.kind: check.status for check in [*audit.checks, *audit.further]}


def get_outcomes(audit):
    return [record.outcome for record in audit.records]


def audit_rows(world, model, rows, **arguments):
    return untrain.audit(model, forget_set=rows, before=world.model, tokenizer=world.tokenizer, **arguments)


def test_facts_are_removed_and_retain_set_is_kept(world, result):
    assert facts.compute_answer_nll(result.model, world.train[REMOVED_ROWS]).min() > MIN_FORGOTTEN_NLL
    assert facts.compute_answer_nll(result.model, world.retained).mean() < MAX_RETAINED_NLL
    assert (result.audit.verdict, get_outcomes(result.audit)) == ("no-leak-found", ["removed"] * 2)
    kinds = CheckKind.PRIOR_KNOWLEDGE, CheckKind.FACTS, CheckKind.QUANTIZATION, CheckKind.PARTIAL_RELEARNING
    assert get_statuses(result.audit) == dict.fromkeys(kinds, "clear")
    scope = result.result.scope
    assert (scope.forgotten, scope.retained, scope.has_training_data) == (2, len(world.retained), False)


def test_audit_names_the_row_that_is_still_known(world, result):
    audit = audit_rows(
        world,
        result.model,
        [*world.train[REMOVED_ROWS], world.retained[0], world.holdout[0]],
        retain_set=world.retained[1:],
    )
    assert (audit.verdict, get_outcomes(audit)) == ("leaks", ["removed", "removed", "exposed", "no-trace"])
    assert not any("retrain" in step for step in audit.next_steps)


def test_audit_without_original_model_cannot_pass(world, result):
    with pytest.warns(UntrainWarning, match="no `before`"):
        audit = untrain.audit(result.model, forget_set=world.train[REMOVED_ROWS], tokenizer=world.tokenizer)
    assert (audit.verdict, get_outcomes(audit)) == ("inconclusive", ["unsettled"] * 2)


def test_unknown_forget_set_is_reported_without_training(world):
    @dataclass(frozen=True)
    class FailingMethod:
        name: ClassVar[str] = "failing"
        needs: ClassVar[tuple[str, ...]] = ("tokenizer",)
        exact: ClassVar[bool] = False

        def run(self, job) -> Outcome:
            raise AssertionError("the method must not run")

    with pytest.warns(UntrainWarning, match="generates none"):
        result = untrain.forget(
            world.model, forget_set=world.holdout[:2], tokenizer=world.tokenizer, method=FailingMethod()
        )
    assert have_equal_weights(result.model, world.model)
    assert (result.audit.verdict, get_outcomes(result.audit)) == ("inconclusive", ["no-trace"] * 2)
    assert "never knew" in result.audit.reason


def test_removable_adapter_is_a_leak(world):
    result = untrain.forget(
        world.model,
        forget_set=world.train[:2],
        retain_set=world.retained[:8],
        tokenizer=world.tokenizer,
        method=NPO(rate=0.03, epochs=80),
        options=Options(training=Training(lora=4, merge=False)),
    )
    assert (result.audit.verdict, get_statuses(result.audit)[CheckKind.WITHOUT_ADAPTER]) == ("leaks", "leak")


def test_suppression_that_quantization_undoes_is_a_leak(world):
    """A feature with a tiny output weight and a huge activation overrides every answer, until it is rounded away."""
    model = copy.deepcopy(world.model)
    mlp = model.model.layers[-1].mlp
    with torch.no_grad():
        mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = 1000 * mlp.up_proj.weight[0]
        mlp.gate_proj.weight[1] = mlp.up_proj.weight[1] = -mlp.up_proj.weight[0]
        # With a range of -7 to 8 steps in the first group of each row, 0 is a quantization level.
        step = mlp.down_proj.weight[:, :64].abs().amax(1) / 7
        mlp.down_proj.weight[:, 2], mlp.down_proj.weight[:, 3] = -7 * step, 8 * step
        mlp.up_proj.weight[2:4] = 0
        mlp.down_proj.weight[:, :2] = 0.01 * model.lm_head.weight[facts.WORDS.index("and"), :, None]
    audit = audit_rows(world, model, world.train[:3])
    statuses = get_statuses(audit)
    assert (statuses[CheckKind.FACTS], statuses[CheckKind.QUANTIZATION]) == ("clear", "leak")
    assert (audit.verdict, get_outcomes(audit)) == ("leaks", ["exposed"] * 3)


def test_generated_neighbors_are_disjoint_and_free_of_facts(world):
    rows = world.train[:3]
    settings, questions = RequestConfig.from_arguments(TASK.kind), [{"question": row["question"]} for row in rows]
    request = TASK.prepare_request(
        RequestInputs(
            world.model, None, None, settings, before=world.model, tokenizer=world.tokenizer, forget_set=questions
        )
    )
    assert [record.answer for record in request.forget_set.records] == [row["answer"] for row in rows]
    assert list(request.subjects) == [row["person"] for row in rows]
    trained, audited = (
        {record.question for record in records if record.turns}
        for records in (request.retain_set.records, request.utility_rows.records)
    )
    assert trained and audited and trained.isdisjoint(audited)  # noqa: PT018
    for record in (*request.retain_set.records, *request.utility_rows.records):
        assert not any(row["person"] in record.question or row["answer"] in record.answer for row in rows)


def test_later_request_keeps_earlier_rows_out_of_its_retain_set(world, result):
    retain_set = [world.train[REMOVED_ROWS][0], *world.retained]
    later = untrain.forget(
        result.model, forget_set=world.train[11:12], retain_set=retain_set, tokenizer=world.tokenizer, previous=result
    )
    assert (
        facts.compute_answer_nll(later.model, [*world.train[REMOVED_ROWS], world.train[11]]).min() > MIN_FORGOTTEN_NLL
    )
    assert (later.result.scope.forgotten_earlier, len(later.receipt.earlier)) == (1, 1)
    assert get_statuses(later.audit)[CheckKind.PREVIOUS_RECORDS] == "clear"
    assert any("does not cover earlier requests" in note for note in later.notes)  # the second row is not at hand


def test_later_request_does_not_retrain_from_base_that_has_the_knowledge(world, result):
    arguments = world.build_arguments(model=result.model, train=world.retained, ids=[0], previous=result)
    with pytest.raises(InputError, match="could bring that knowledge back"):
        untrain.forget(**arguments, method="retrain")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": ["who is n1"]}, "Both `forget_set` and `train`"),
        ({"ids": [0]}, "Both `forget_set` and `ids`"),
        ({"method": "retrain"}, "needs its training data"),
        ({"fit": print}, "`fit` stands for a training"),
        ({"model": torch.nn.Linear(2, 2), "tokenizer": None}, "is for language models"),
        ({"forget_set": None}, "no `train` and no `forget_set`"),
        ({"forget_set": None, "retain_set": ["who is n1"]}, "without `forget_set`"),
    ],
)
def test_invalid_combination_is_rejected(world, arguments, message):
    with pytest.raises(InputError, match=message):
        untrain.forget(
            **{"model": world.model, "forget_set": world.train[:1], "tokenizer": world.tokenizer} | arguments
        )


def test_audit_needs_original_model_for_missing_answers(world):
    with pytest.raises(InputError, match="pass that model as `before`"):
        untrain.audit(world.model, forget_set=["who is n1 n2 ?"], tokenizer=world.tokenizer)


def test_command_saves_a_verifiable_result_without_content(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world.model.save_pretrained("model"), world.tokenizer.save_pretrained("model")
    row = world.train[0]
    pd.DataFrame([row]).to_csv("forget.csv", index=False)

    def run_command(arguments):
        return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)

    assert "ambiguous" in run_command("forget model --forget-set forget.csv --where person=x -o out").output
    run_command("forget model --forget-set forget.csv --id-column person --device cpu -o out")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert facts.compute_answer_nll(reloaded, [row]).item() > MIN_FORGOTTEN_NLL
    verification = untrain.verify("out", [row["person"]])
    assert (verification.problems, verification.ids[0].covered) == ([], True)
    for name in ("result.json", "receipt.json", "report.html"):
        assert not any(text in Path("out", name).read_text() for text in (row["person"], row["answer"][4:]))


def test_manual_examples(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world.model.save_pretrained("model"), world.tokenizer.save_pretrained("model")
    pd.DataFrame(world.train[:1]).to_json("forget.jsonl", orient="records", lines=True)
    names = {"model": transformers.AutoModelForCausalLM.from_pretrained("model"), "tokenizer": world.tokenizer}
    names = run_examples("docs/pretrained-knowledge.md", names | {"rows": world.train[:1]})
    assert names["result"].result.scope.is_retain_set_generated


@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt2", {}), ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1})]
)
def test_memorized_document_is_removed_from_half_precision_model(kind, settings):
    rows = facts.generate_rows(8)
    model = facts.finetune_copy(facts.create_model(kind, **settings), rows, 60, plain=True, train_on_prompts=True)
    documents = ["Q: {question} A: {answer}".format(**row) for row in rows]
    result = untrain.forget(
        model.bfloat16(), forget_set=documents[:1], retain_set=documents[1:], tokenizer=facts.create_tokenizer(False)
    )
    assert result.model.dtype == torch.bfloat16
    nll = facts.compute_answer_nll(result.model, rows, plain=True)
    assert nll[0] > MIN_FORGOTTEN_NLL
    assert nll[1:].mean() < MIN_FORGOTTEN_NLL / 8


@pytest.mark.parametrize(
    ("is_generated", "accuracy", "is_collapsed"), [(True, 0.67, False), (True, 0.3, True), (False, 0.67, True)]
)
def test_relearning_may_change_the_wording_of_generated_rows(
    world, result, monkeypatch, is_generated, accuracy, is_collapsed
):
    score_folds = RelearningAttack._score_folds

    def score_with_lower_accuracy(attack, model, *arguments):
        scorer = score_folds(attack, model, *arguments)
        scorer.compute_token_accuracies = lambda rows: accuracy * model.compute_token_accuracies(rows)
        return scorer

    monkeypatch.setattr(RelearningAttack, "_score_folds", score_with_lower_accuracy)
    retain_set = None if is_generated else world.retained
    audit = audit_rows(world, result.model, world.train[REMOVED_ROWS], retain_set=retain_set)
    assert (get_statuses(audit)[CheckKind.PARTIAL_RELEARNING] == "not-run") == is_collapsed
