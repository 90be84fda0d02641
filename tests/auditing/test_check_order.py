"""The order of the checks changes no measurement and no verdict."""

import numpy as np
import pytest

import facts
import untrain
from support import fit
from untrain import Options
from untrain.auditing.causal_lm import suite as causal_lm_suite
from untrain.auditing.classifier import suite as classifier_suite

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def run_in_both_orders(monkeypatch, suite, run_audit):
    def collect_results():
        result = run_audit().result.to_dict()
        del result["created"], result["seconds"], result["audit"]["reason"]  # the reason quotes the first finding
        for table in ("checks", "further"):
            result["audit"][table] = {check["name"]: check for check in result["audit"][table]}
        result["audit"]["next_steps"].sort()
        return result

    expected = collect_results()
    monkeypatch.setattr(suite, "CHECKS", suite.CHECKS[::-1])
    assert collect_results() == expected
    return expected["audit"]


@pytest.mark.parametrize("has_fit", [False, True])
def test_classifier_audit_is_independent_of_check_order(small, monkeypatch, has_fit):
    ids = np.union1d(np.flatnonzero(small.train.tensors[1] == 2), range(30))
    arguments = {"fit": small.fit, "options": Options(shadows=4, cache=False)} if has_fit else {"before": small.model}
    audit = run_in_both_orders(
        monkeypatch,
        classifier_suite,
        lambda: untrain.audit(small.model, small.train, ids, holdout=small.holdout, **arguments),
    )
    assert {"relapse", "probe of class 2", "inversion of class 2"} <= {*audit["checks"], *audit["further"]}


def test_contamination_in_shadow_models_is_found_in_any_order(small, monkeypatch):
    def fit_with_contaminated_shadows(dataset, seed):
        assert len(dataset.tensors[0])
        return fit(small.train if len(dataset) < 300 else dataset, seed, epochs=2, width=32)

    arguments = {"holdout": small.holdout, "before": small.model, "options": Options(shadows=4, cache=False)}
    audit = run_in_both_orders(
        monkeypatch,
        classifier_suite,
        lambda: untrain.audit(small.model, small.train, [1], fit=fit_with_contaminated_shadows, **arguments),
    )
    assert "fit" in audit["checks"]


@pytest.mark.parametrize("has_fit", [False, True])
def test_language_audit_is_independent_of_check_order(world, monkeypatch, has_fit):
    def fit_with_forget_row(rows, seed):
        return facts.finetune_copy(world.base, [*rows, world.forgotten[0]], 2, seed)

    options = Options(samples=2, references=2)
    arguments = world.build_arguments(before=world.model, fit=fit_with_forget_row if has_fit else None, options=options)
    audit = run_in_both_orders(monkeypatch, causal_lm_suite, lambda: untrain.audit(**arguments))
    assert ("training" in audit["checks"]) == has_fit
