"""Results that are built without a model, for the tests of what the user sees."""

import io
from dataclasses import replace
from pathlib import Path

from rich.console import Console

import untrain
from untrain.cli.unlearning_summary import print_unlearning_report
from untrain.results import UNDEFINED, Change, Estimate
from untrain.results.audit import CausalLMReport, CheckResult, CheckStatus, Verdict
from untrain.results.damage import CausalLMUtilityReport
from untrain.results.records import FactKind, FactResult, FactStatus, RecordOutcome, RecordRank, RecordResult

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1_RESULT = untrain.load(FIXTURES / "result-1")


def create_estimate(value, radius=0.05, n=6):
    return Estimate(value, value - radius, value + radius, n)


def create_change(before, after):
    return Change(create_estimate(before), create_estimate(after), create_estimate(after - before, 0.02, 40))


def create_record(index, outcome, remaining):
    before, after = RecordRank(-0.1, 100.0, -4.0, -2.0), RecordRank(-3 + 2.9 * remaining, 60.0, -4.0, -2.0)
    return RecordResult(index, 40, before, after, 0, RecordOutcome(outcome), create_estimate(remaining, 0.2, 1))


def create_fact(index, kind, status, after, text=None, prompt=None):
    estimates = create_estimate(0.9), create_estimate(after, 0), create_estimate(0.002, 0)
    return FactResult(index, FactKind(kind), FactStatus(status), 5, *estimates, text, prompt)


def create_leaking_result(text=None, prompt=None):
    """Return a language model's result, in which the date at index 17 is still generated."""
    outcomes = [("removed", 0.02), ("no-trace", 0.0), ("exposed", 0.81), ("removed", -0.05), ("over-forgotten", -0.9)]
    facts = [
        create_fact(15, "name", "removed", 0.00001, text and "Kavo", prompt),
        create_fact(17, "date", "generated", 0.6201, text, prompt),
        create_fact(18, "term", "guessable", 0.3, text and "teacher", prompt),
    ]
    remaining = Estimate(0.14, -0.021, 0.301, 5)
    checks = [
        CheckResult("facts", CheckStatus.LEAK, "A fact is still generated.", "probability"),
        CheckResult("remaining signal", CheckStatus.UNSETTLED, "Too wide.", "fraction", after=remaining, bound=0.272),
        CheckResult(
            "relearning", CheckStatus.CLEAR, "No gain.", "probability", *map(create_estimate, (0.9, 0.23, 0.21, 0.02))
        ),
    ]
    audit = replace(
        VERSION_1_RESULT.audit,
        verdict=Verdict.LEAKS,
        reason="Facts: A fact is still generated.",
        next_steps=[],
        control="short training",
        checks=checks,
        further=[],
        attacks=[],
        records=[create_record(15 + offset, *outcome) for offset, outcome in enumerate(outcomes)],
        remaining=remaining,
        facts=facts,
    )
    utility = CausalLMUtilityReport(
        utility=create_change(0.99, 0.97),
        model_utility=None,
        parts={},
        perplexity=create_change(12.0, 12.5),
        perplexity_on="retained training records",
        fluency={},
        diversity=Change(UNDEFINED, UNDEFINED, UNDEFINED),
        harms=[],
        whole_answer=create_change(0.71, 0.68),
        similar_whole_answer=create_change(0.7, 0.66),
        general_ability=create_change(0.43, 0.42),
    )
    return replace(
        VERSION_1_RESULT,
        scope=replace(VERSION_1_RESULT.scope, forgotten=len(outcomes)),
        audit=audit,
        damage=replace(VERSION_1_RESULT.damage, language=utility, max_damage=0.05),
        language=CausalLMReport("the chat template", [], {}, None, []),
        still_held_by=[],
        notes=[],
    )


def replace_audit(result, **fields):
    return replace(result, audit=replace(result.audit, **fields))


def render_terminal(result, directory=Path("out"), width=500):
    console = Console(file=io.StringIO(), width=width, markup=False, soft_wrap=True)
    print_unlearning_report(console, result, directory)
    return console.file.getvalue()
