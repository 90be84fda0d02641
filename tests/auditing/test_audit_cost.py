"""An audit trains and samples only what can change its verdict, and its plan says what that is."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

import facts
import untrain
from support import create_blobs, create_mlp, train_in_place
from untrain import Options
from untrain.auditing import runner
from untrain.auditing.classifier import class_checks
from untrain.auditing.plan import plan_audit
from untrain.tasks.causal_lm.scorer import CausalLMScorer

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


class AuditWork:
    """Counts the work of the latest audit, and keeps its plan."""

    @contextmanager
    def observe(self, context):
        self.optimizers, self.backward_count, self.generation_count = [], 0, 0
        self.plan = plan_audit(context.request, is_exact=context.is_retrained)

        def record_step(optimizer, *_):
            self.optimizers += [] if optimizer in self.optimizers else [optimizer]

        def count_calls(patch, owner, name, counter):
            function = getattr(owner, name)

            def call(*args, **kwargs):
                setattr(self, counter, getattr(self, counter) + 1)
                return function(*args, **kwargs)

            patch.setattr(owner, name, call)

        with pytest.MonkeyPatch.context() as patch, register_optimizer_step_pre_hook(record_step):
            count_calls(patch, torch.autograd, "backward", "backward_count")
            count_calls(patch, torch.autograd, "grad", "backward_count")
            count_calls(patch, CausalLMScorer, "generate_answers", "generation_count")
            yield

    @property
    def certain_steps(self):
        return [step.description for step in self.plan if not step.is_conditional]


@pytest.fixture
def work(monkeypatch):
    counter, run_suite = AuditWork(), runner._run_suite

    def run_observed_suite(context, *arguments, **options):
        with counter.observe(context):
            return run_suite(context, *arguments, **options)

    monkeypatch.setattr(runner, "_run_suite", run_observed_suite)
    return counter


def get_kinds(checks):
    return {check.kind for check in checks if check.status != "not-run"}


@pytest.mark.parametrize("has_fit", [False, True])
def test_exact_classifier_gets_forward_passes_only(small, work, monkeypatch, has_fit):
    monkeypatch.delattr(class_checks, "LinearProbe")
    ids, calls = [*np.flatnonzero(small.train.tensors[1] == 0), *np.flatnonzero(small.train.tensors[1] == 1)[:30]], []
    fit = (lambda dataset, seed: calls.append(seed) or small.fit(dataset, seed)) if has_fit else None
    result = untrain.forget(small.model, small.train, ids, holdout=small.holdout, method="retrain", fit=fit)
    assert (result.audit.verdict, work.backward_count, len(calls)) == ("exact", 0, int(has_fit))
    assert ("your own training" in result.audit.reason) == has_fit
    assert work.certain_steps == ["forward passes"]
    assert {"relapse", "probe", "inversion"} <= {check.name for check in result.audit.further}
    assert any("scaler" in note for note in result.notes)


def test_full_audit_attacks_an_exact_classifier(small, work):
    ids = [*np.flatnonzero(small.train.tensors[1] == 0), *np.flatnonzero(small.train.tensors[1] == 1)[:30]]
    options = Options(audit="full", references=3)
    audit = untrain.forget(small.model, small.train, ids, holdout=small.holdout, fit=small.fit, options=options).audit
    assert (audit.verdict, audit.reference_models) == ("exact", 3)
    assert {"relapse", "probe", "inversion"} <= get_kinds([*audit.checks, *audit.further])
    assert "membership by LiRA" in [check.name for check in audit.further]
    assert work.certain_steps == ["forward passes", "3 reference models", "relearning", "linear probes"]
    assert len(work.optimizers) > 3


def test_augmenting_fit_runs_once(small):
    calls = []

    def fit(dataset, seed):
        calls.append(seed)
        inputs, labels = dataset.tensors
        return train_in_place(create_mlp(32), inputs + 0.1 * torch.randn_like(inputs), labels, 3)

    assert untrain.forget(small.model, small.train, [1, 2, 3], fit=fit).audit.verdict == "exact"
    assert len(calls) == 1


def test_forward_passes_find_the_records_that_an_unobserved_fit_memorized():
    train, holdout = (TensorDataset(*create_blobs(400, seed, 0.15)) for seed in (1, 2))
    torch.manual_seed(0)
    original, other_run = (train_in_place(create_mlp(128), *train.tensors, 40) for _ in range(2))

    def fit(dataset, seed):
        return train_in_place(copy.deepcopy(other_run), *dataset.tensors, 1, 1e-4)

    assert untrain.forget(original, train, range(100), holdout=holdout, fit=fit).audit.verdict == "leaks"


def test_classifier_audit_that_can_settle_nothing_trains_nothing(small, work):
    audit = untrain.audit(small.model, small.train, range(100), before=small.model)
    assert (audit.verdict, work.optimizers, work.certain_steps) == ("inconclusive", [], ["forward passes"])


def test_exact_language_model_gets_forward_passes_only(world, work):
    result = untrain.forget(**world.build_arguments(fit=lambda rows, seed: list(rows) and world.retrained))
    assert (result.audit.verdict, work.backward_count, work.generation_count) == ("exact", 0, 0)
    assert set(result.result.tensor_sources.values()) == {"retain set"}
    assert work.certain_steps == ["forward passes"]


def test_full_audit_attacks_an_exact_language_model(world, work):
    options = Options(audit="full", references=2, samples=2)

    def fit(rows, seed):
        return facts.finetune_copy(world.base, rows, 2, seed)

    audit = untrain.forget(**world.build_arguments(fit=fit, options=options)).audit
    assert audit.verdict == "exact"
    assert {"sampling", "extraction", "relapse", "rounding"} <= get_kinds([*audit.checks, *audit.further])
    assert (sum(step.fit_calls for step in work.plan), "relearning" in work.certain_steps) == (2, True)
    assert len(work.optimizers) >= 7  # two of `fit`, one on retained rows, and two halves for each of two models


def test_few_rows_get_a_proxy_model_and_one_relearning_attack(world, work):
    audit = untrain.audit(**world.build_arguments(model=world.retrained, before=world.model, ids=range(5)))
    assert audit.control == "short training"
    assert work.certain_steps == ["forward passes", "sampling", "a proxy model", "relearning", "quantization"]
    assert "relapse" not in get_kinds([*audit.checks, *audit.further])
