"""For an exact result, variation between training runs is not damage, a real loss is, and nothing is sampled."""

import copy

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import TensorDataset

import facts
import untrain
from imbalance import create_request
from untrain.auditing.causal_lm import utility as causal_lm_utility
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.classifier.context import ClassifierScorer
from untrain.auditing.classifier.utility import MEMORIZATION_NOTE, measure_damage
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.request import prepare_causal_lm_request
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def measure_predictions(labels, is_correct_before, is_correct_after, *, is_exact=True, has_holdout=True):
    """Each model reads its prediction for a binary label from one input feature."""
    predictions = [np.where(is_correct, labels, 1 - labels) for is_correct in (is_correct_before, is_correct_after)]
    inputs = torch.tensor(2 * np.stack(predictions, 1) - 1.0).float()
    with use_seed(0):
        train, holdout = (
            TensorDataset(torch.cat([inputs, torch.randn(len(inputs), 6)], 1), torch.tensor(labels)) for _ in range(2)
        )
        before, after = nn.Linear(8, 1, bias=False), nn.Linear(8, 1, bias=False)
    before.weight.data, after.weight.data = 5 * torch.eye(8)[:1], 5 * torch.eye(8)[1:2]
    request, notes = create_request(before, train, [len(labels) - 1], holdout if has_holdout else None), []
    scorers = ClassifierScorer(request.model, request), ClassifierScorer(request.model.with_module(after), request)
    return measure_damage(*scorers, notes, is_exact=is_exact), notes


@pytest.mark.parametrize(("broken_count", "fixed_count"), [(6, 2), (8, 1), (9, 3), (14, 3)])
def test_loss_of_accuracy_is_damage_only_if_significant(broken_count, fixed_count):
    rows = np.arange(100)
    outcomes = rows % 2, rows < 100 - fixed_count, rows >= broken_count
    damage, notes = measure_predictions(*outcomes)
    assert damage.damaged == (binomtest(broken_count, broken_count + fixed_count).pvalue < 0.05)
    assert any("A larger `holdout`" in note for note in notes) != damage.damaged
    assert measure_predictions(*outcomes, is_exact=False)[0].damaged


def test_loss_on_training_records_is_damage_and_asks_for_a_holdout():
    rows = np.arange(400)
    damage, notes = measure_predictions(rows % 2, rows >= 0, rows >= 40, has_holdout=False)
    assert damage.damaged
    assert notes == [MEMORIZATION_NOTE]


@pytest.mark.parametrize(
    ("class_size", "recall_after", "is_damaged"), [(2000, 0.62, False), (2000, 0.4, True), (800, 0.62, True)]
)
def test_only_a_common_class_may_trade_recall_with_another(class_size, recall_after, is_damaged):
    labels = np.repeat([1, 0], [class_size, 2000])
    ranks = np.concatenate([np.arange(class_size) / class_size, np.arange(2000) / 2000])
    gain = (0.8 - recall_after) * class_size / 2000  # keeps the accuracy constant
    outcomes = labels, ranks < np.where(labels, 0.8, 0.55), ranks < np.where(labels, recall_after, 0.55 + gain)
    assert measure_predictions(*outcomes)[0].damaged == is_damaged
    assert measure_predictions(*outcomes, is_exact=False)[0].damaged


@pytest.fixture(scope="module")
def setup():
    return facts.CausalLMSetup(train=68, forgotten=4, holdout=32, epochs=40)


def measure_language_model(setup, retrained, **options):
    settings = RequestConfig.from_arguments(TaskKind.CAUSAL_LM, options=untrain.Options(**options))
    with use_seed(0):
        request = prepare_causal_lm_request(
            RequestInputs(**setup.build_arguments(settings=settings, before=setup.model))
        )
        context = CausalLMAuditContext(request, retrained, is_retrained=True)
        return causal_lm_utility.measure_damage(context, CausalLMScorer(setup.model, request))[0]


def test_exact_result_is_scored_without_generation(setup, monkeypatch):
    monkeypatch.delattr(CausalLMScorer, "generate_answers")
    damage = measure_language_model(setup, setup.retrained)
    assert not damage.damaged
    assert damage.language.fluency == {}
    assert damage.language.diversity.after.value is None
    expected = (-6 * facts.compute_answer_nll(setup.retrained, setup.retained)).exp().mean().item()
    # The reference includes the EOS token, whose probability is nearly 1.
    assert damage.language.whole_answer.after.value == pytest.approx(expected, abs=0.01)


def test_full_audit_samples_answers(setup):
    assert measure_language_model(setup, setup.retrained, audit="full").language.fluency["retained"].after.value > 0.9


def test_loss_of_whole_answers_is_damage_although_the_mean_token_is_kept(setup):
    softened = copy.deepcopy(setup.model)
    nll = facts.compute_answer_nll(setup.model, setup.retained).mean()
    while facts.compute_answer_nll(softened, setup.retained).mean() < nll + 0.03:
        softened.lm_head.weight.data *= 0.98
    damage = measure_language_model(setup, softened)
    assert damage.language.utility.change.value > -0.03
    assert [harm.partition(" fell")[0] for harm in damage.language.harms] == [
        "The probability of a whole retained answer"
    ]


def test_scored_rows_are_bounded_and_still_show_a_real_loss(setup, monkeypatch):
    monkeypatch.setattr("untrain.auditing.causal_lm.workload.FORWARD_WEIGHT_BUDGET", 0)
    assert measure_language_model(setup, setup.retrained).language.utility.change.n == 12
    assert measure_language_model(setup, setup.base).damaged
