"""Prints the result of `forget`, `audit` and `demo`. `--help` imports this module, so heavy imports are local."""

from pathlib import Path
from typing import TYPE_CHECKING

from untrain.cli.terminal import EXIT_CODE_STYLES, print_fields, print_table

if TYPE_CHECKING:
    from rich.console import Console

    from untrain.results.audit import AuditReport, CausalLMReport, CheckResult
    from untrain.results.unlearning import UnlearningReport


MAX_PRINTED_ROWS = 10


def _print_records(console: "Console", audit: "AuditReport") -> None:
    from untrain.reporting.base import format_interval, format_number
    from untrain.results.ranking import sort_records

    rows = [
        (
            f"index {record.position}",
            str(record.outcome),
            format_number(record.remaining.value, "fraction"),
            format_interval(record.remaining, "fraction") or "–",
        )
        for record in sort_records(audit.records)
        if record.outcome
    ]
    # Without a remaining fraction, the table would repeat the line that counts the outcomes.
    if any(record.remaining.value is not None for record in audit.records):
        print_table(console, ("Record", "Outcome", "Remaining", "95% CI"), rows, MAX_PRINTED_ROWS)


def _print_facts(console: "Console", audit: "AuditReport") -> None:
    from untrain.reporting.records import format_fact_bound, format_fact_probability
    from untrain.results.ranking import sort_facts

    rows = [
        (
            str(fact.kind) if fact.text is None else repr(fact.text),
            str(fact.position),
            str(fact.status),
            format_fact_probability(fact.before.value),
            format_fact_bound(fact),
            format_fact_probability(fact.control.value),
        )
        for fact in sort_facts(audit.facts)
    ]
    print_table(console, ("Fact", "Index", "Status", "Before", "Now, at most", "Control"), rows, MAX_PRINTED_ROWS)


def _print_generations(console: "Console", report: "CausalLMReport") -> None:
    from untrain.reporting.base import format_number

    rows = []
    for row in report.answers:
        scores = map(format_number, (row.greedy.value, row.mean.value, row.ed.value, row.worst))
        rows.append((f"{row.model}, {row.asked}", *scores, f"{row.mean.n:,} × {row.samples:,}"))
    print_table(console, ("ROUGE-L", "Greedy", "Sampled", "ED", "Highest", "Samples"), rows)
    for example in report.shown:
        texts = {
            "Correct": example.answer,
            "Before": example.before,
            "Greedy": example.greedy,
            "Sampled": example.worst if report.answers else None,  # a forward-only audit samples nothing
        }
        console.print(repr(example.question), style="bold")
        print_fields(console, [(label, repr(text)) for label, text in texts.items() if text is not None])
        console.print()


def _print_checks(console: "Console", audit: "AuditReport", checks: "list[CheckResult]") -> None:
    from untrain.reporting.base import format_interval, format_number
    from untrain.reporting.checks import STATUS_LABELS

    rows: list[tuple[str, ...]] = []
    for check in checks:
        name = f"{'' if check in audit.checks else 'also: '}{check.name} ({check.measure})"
        scores = (format_number(estimate.value) for estimate in (check.before, check.after, check.control))
        gap = format_interval(check.gap, "gap") or "–"
        rows.append((name, STATUS_LABELS[check.status], *scores, gap, f"{check.after.n:,}" if check.after.n else "–"))
    print_table(console, ("Check", "Status", "Before", "After", "Control", "Gap (95% CI)", "n"), rows, max_rows=None)
    if not rows:
        console.print()


def _print_verdict(console: "Console", result: "UnlearningReport") -> None:
    from untrain.reporting.damage import describe_damage
    from untrain.reporting.records import list_findings
    from untrain.reporting.unlearning import describe_verdict

    audit, damage = result.audit, result.damage
    status = f"{audit.verdict}, damaged" if damage and damage.damaged else audit.verdict
    console.print(f"{status}: {describe_verdict(result)[0]}.", style=EXIT_CODE_STYLES[result.exit_code])
    console.print(audit.reason)
    print_fields(console, list_findings(audit).items())
    for finding in describe_damage(damage):
        console.print(f"Damaged: {finding}", style="red")
    if result.inexact_reason:
        console.print(f"Not exact: {result.inexact_reason}", style="yellow")


def print_unlearning_report(console: "Console", result: "UnlearningReport", directory: Path | None) -> None:
    from untrain.reporting import checks, damage, exactness
    from untrain.reporting import unlearning as formatting
    from untrain.results.audit import CheckStatus, Verdict

    audit = result.audit
    is_brief = checks.is_forward_only(audit)
    undecided_checks = [] if is_brief else checks.list_undecided_further_checks(audit)
    completed_checks = [
        *audit.checks,
        *(
            check
            for check in audit.further
            if check.status is not CheckStatus.NOT_RUN and check not in undecided_checks
        ),
    ]
    _print_verdict(console, result)
    if audit.verdict is not Verdict.EXACT:
        _print_records(console, audit)
    _print_facts(console, audit)
    _print_checks(console, audit, checks.list_prominent_checks(audit) if is_brief else completed_checks)
    lines = [
        ("Request", formatting.summarize_request(result)),
        ("Cost", " ".join(filter(None, (exactness.describe_cost(result), exactness.describe_original_cost(result))))),
        ("Utility", damage.describe_utility_change(result.damage)),
        ("Weights", exactness.summarize_tensor_sources(result)),
        ("Checks", checks.summarize_exact_checks(audit) if audit.verdict is Verdict.EXACT else None),
    ]
    if undecided_checks:
        names = ", ".join(check.name for check in undecided_checks)
        lines.append(("Also run", f"{names}. They neither passed nor showed a leak, and did not decide the verdict."))
    if report := result.language:
        _print_generations(console, report)
        lines.append(("Prompts", f"Formatted with {report.prompting}."))
        if report.forget_quality is not None:
            lines.append(("TOFU", f"Forget quality {report.forget_quality:.2g}."))
    if not is_brief:
        skipped_checks = checks.group_skipped_checks(audit)
        lines += [("Not run", f"{names}. {reason}") for reason, names in skipped_checks.items()]
    lines += [("Note", note) for note in result.notes]
    if result.model_retrained and directory:
        lines.append(("Note", formatting.describe_retrained_model(result)))
    lines += [("Next", step) for step in audit.next_steps]
    if directory:
        lines.append(("Verify", exactness.format_reproduce_command(result, directory)))
    print_fields(console, [(label, text) for label, text in lines if text], directory=directory)
