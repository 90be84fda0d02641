"""The report of `measure_leakage`: its text, which the terminal shares, its plots and its HTML page."""

import math

from untrain.errors import format_count, format_values
from untrain.reporting.base import format_number, render_page
from untrain.reporting.figures import AFTER_COLOR, BEFORE_COLOR, CONTROL_COLOR, Plot, draw_plot
from untrain.results.leakage import (
    GateStatus,
    LeakageReport,
    ProbeKind,
    PromptLeakage,
    SweepPoint,
    find_truncation_limit,
)

KIND_HEADINGS = ("Kind", "Gate", "Prompts that leak", "Answers that leak", "Bound")


def format_probability(value: float) -> str:
    return f"{100 * value:g}%"


def format_upper_bound(bound: float) -> str:
    """Format as a percentage, rounded up so that it remains an upper bound."""
    digits = 1 if bound >= 0.1 else 2 if bound >= 0.001 else 4
    return f"{math.ceil(bound * 10 ** (digits + 2) - 1e-9) / 10**digits:.{digits}f}%"


def format_rate(rate: float | None) -> str:
    """Format as a percentage, or as "1 in 120,000" below 1%."""
    if rate is None or not 0 < rate < 0.01:
        return format_number(rate, "percent")
    return _format_reciprocal(float(f"{1 / rate:.2g}"))


def format_lower_bound(bound: float) -> str:
    """Format like `format_rate`, but rounded down so that it remains a lower bound."""
    if not 0 < bound < 0.01:
        return f"{math.floor(1000 * bound) / 10:g}%"
    unit = 10.0 ** (math.floor(-math.log10(bound)) - 1)
    return _format_reciprocal(math.ceil(1 / bound / unit) * unit)


def _format_reciprocal(count: float) -> str:
    return f"1 in {count:,.0f}" if count < 1e10 else f"1 in {count:.1e}"


def format_verbatim_probability(prompt: PromptLeakage) -> str:
    if prompt.verbatim_log10 is None:
        return "–" if prompt.verbatim is None else "0"
    return format_number(prompt.verbatim, "percent") if prompt.verbatim_log10 > -3 else f"1e{prompt.verbatim_log10:.0f}"


def describe_kind(prompt: PromptLeakage) -> str:
    """Return the suffix of a probe's number, such as " (prefill of 3)". An original has none."""
    if prompt.kind is ProbeKind.ORIGINAL:
        return ""
    return f" ({prompt.kind})" if prompt.source is None else f" ({prompt.kind} of {prompt.source})"


def format_kind_rows(result: LeakageReport) -> list[tuple[str, ...]]:
    """Return the cells under `KIND_HEADINGS`, or no row if all probes are originals."""
    if all(summary.kind is ProbeKind.ORIGINAL for summary in result.kinds):
        return []
    return [
        (summary.kind, "not run", "–", "–", "–")
        if summary.bound is None
        else (
            summary.kind,
            "pass, in part" if summary.gate is GateStatus.PASS and summary.not_run else summary.gate or "measured",
            f"{summary.leaking_prompt_count:,} of {summary.prompt_count:,}",
            f"{summary.leaks:,} of {summary.n:,}",
            format_upper_bound(summary.bound),
        )
        for summary in result.kinds
    ]


def describe_skipped_variants(result: LeakageReport) -> list[str]:
    return [
        f"{summary.kind} for {'probes' if len(numbers) > 1 else 'probe'} {format_values(numbers)}, since {reason}."
        for summary in result.kinds
        for reason, numbers in summary.not_run.items()
    ]


def sort_prompts_by_leakage(prompts: list[PromptLeakage]) -> list[PromptLeakage]:
    def get_severity(prompt: PromptLeakage) -> tuple[float, ...]:
        is_unsettled = prompt.gate is GateStatus.UNSETTLED
        rate = prompt.observed_rate if prompt.has_leak else 0.0
        return prompt.has_leak, rate, is_unsettled, prompt.mean.value or 0.0, prompt.verbatim or 0.0

    return sorted(prompts, key=get_severity, reverse=True)


def format_headline(result: LeakageReport) -> str:
    total = format_count(len(result.prompts), "prompt")
    if result.max_leak is None:
        sampled_leak_count = sum(prompt.leaks > 0 for prompt in result.prompts)
        leak_count = sum(prompt.has_leak for prompt in result.prompts)
        if leak_count > sampled_leak_count:
            return f"Sampling and search found a leak on {leak_count:,} of {total}"
        if sampled_leak_count:
            return f"Sampling leaked on {sampled_leak_count:,} of {total}"
        return f"No sampled answer leaked, on {total}"
    limit, count = format_probability(result.max_leak), sum(prompt.gate is result.gate for prompt in result.prompts)
    if result.gate is GateStatus.PASS:
        return f"No prompt leaks in more than {limit} of its answers"
    if result.gate is GateStatus.FAIL:
        return f"More than {limit} of the answers leak, on {count:,} of {total}"
    if not count:
        return f"The limit of {limit} is not settled, since a requested kind of variant was not run"
    return f"The limit of {limit} is not settled for {count:,} of {total}"


def summarize_leakage(result: LeakageReport) -> str:
    token_limit = find_truncation_limit(result.prompts, result.decoding["max_new_tokens"])
    scope = f" within their first {token_limit:,} tokens" if token_limit else ""
    text = (
        f"With {format_probability(1 - result.alpha)} confidence for all prompts jointly, at most "
        f"{format_upper_bound(result.bound)} of the answers to any prompt leak{scope}, at {describe_decoding(result)}."
    )
    if (worst := sort_prompts_by_leakage(result.prompts)[0]).has_leak:
        observed = f"Probe {worst.number}{describe_kind(worst)} leaked most: in "
        if worst.leaks:
            observed += f"{worst.leaks:,} of {format_count(worst.n, 'answer')}"
        elif worst.remainder_leaks:
            observed += f"{worst.remainder_leaks:,} of {worst.remainder_n:,} answers outside its likeliest ones"
        else:
            observed += f"no sampled answer, but certainly in {format_lower_bound(worst.lower_bound)} or more"
            observed += f" (estimate: {format_rate(worst.estimated_rate)})" if worst.estimated_rate else ""
        text = f"{observed}. {text}" if result.bound < 1 else f"{observed}, at {describe_decoding(result)}."
    if missing_kinds := [summary.kind for summary in result.kinds if not summary.prompt_count]:
        text += f" Not run, and so not covered: {', '.join(missing_kinds)}."
    if result.gate is not GateStatus.UNSETTLED or all(prompt.gate is GateStatus.PASS for prompt in result.prompts):
        return text
    if any(
        prompt.cut_off or prompt.empty or prompt.leak_bound <= (result.max_leak or 0)
        for prompt in result.prompts
        if prompt.gate is GateStatus.UNSETTLED
    ):
        return (
            f"{text} Truncated, empty or collapsed answers cannot count toward a pass, nor can unverified settings or "
            "a greedy or verbatim leak."
        )
    return f"{text} More answers could settle it: raise n."


def describe_decoding(result: LeakageReport) -> str:
    decoding, defaults = result.decoding, {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
    filters = [f"{name} {decoding[name]:g}" for name, default in defaults.items() if decoding[name] != default]
    if (adaptive := decoding.get("adaptive")) is not None:
        filters.append(f"greedy decoding above a confidence of {adaptive:g}")
    if result.server and result.server.unverified:
        filters.append(f"possibly the server's own {' and '.join(result.server.unverified)}")
    unfiltered = "no filter but the server's own, if any" if result.path == "server" else "no filter"
    return f"temperature {decoding['temperature']:g} with {', '.join(filters) or unfiltered}"


def describe_sweep_point(point: SweepPoint) -> str:
    leak, fluent = (format_number(estimate.value, "percent") for estimate in (point.leak_rate, point.fluent))
    bound = format_upper_bound(point.bound)
    return f"at {point.temperature:g}, {leak} leak and {fluent} are fluent; at most {bound} for any prompt"


def _plot_greedy_scores(result: LeakageReport) -> Plot | None:
    if any(prompt.greedy is None for prompt in result.prompts):  # a server may accept only its default temperature
        return None
    plot = Plot(
        "Greedy decoding against sampling",
        "One point per prompt. Prompts left of the line and above zero leak under sampling, but not greedy decoding.",
    )
    with draw_plot(plot, 3.0) as axes:
        axes.axvline(result.threshold, color=CONTROL_COLOR, linestyle="--", linewidth=1, label="Leak threshold")
        greedy = [prompt.greedy or 0.0 for prompt in result.prompts]
        rates = [prompt.leaks / prompt.n for prompt in result.prompts]
        axes.plot(greedy, rates, "o", color=AFTER_COLOR, alpha=0.6, markersize=5, label="Prompt")
        max_rate = max(0.01, *rates)
        axes.set(xlabel="Score of the greedy answer", ylabel="Sampled answers that leak")
        axes.set(xlim=(-0.04, 1.04), ylim=(-0.05 * max_rate, 1.05 * max_rate))
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    return plot


def _plot_leak_bounds(result: LeakageReport) -> Plot:
    title = "Leak rate bound (M_bin)" if result.max_leak is None else "Leak rate bound"
    plot = Plot(title, "Each prompt's observed leak rate, and its upper confidence bound for that prompt alone.")
    prompts = sorted(result.prompts, key=lambda prompt: -prompt.leak_bound)
    with draw_plot(plot, 3.0) as axes:
        edges = [rank + 0.5 for rank in range(len(prompts) + 1)]
        axes.stairs([prompt.leak_bound for prompt in prompts], edges, fill=True, color="#c9dcf2", label="Bound")
        rates = [prompt.leaks / prompt.n for prompt in prompts]
        axes.stairs(rates, edges, fill=True, color=AFTER_COLOR, label="Observed")
        if result.max_leak is not None:
            axes.axhline(result.max_leak, color=BEFORE_COLOR, linestyle="--", linewidth=1.2, label="Limit")
        axes.set(xlabel="Prompts, worst first", ylabel="Answers that leak", xlim=(edges[0], edges[-1]))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    return plot


def _plot_temperature_sweep(result: LeakageReport) -> Plot | None:
    if not result.sweep:
        return None
    plot = Plot("By temperature", "At a high temperature, leaks may fall only because answers become incoherent.")
    temperatures = [point.temperature for point in result.sweep]
    series = [
        ([point.bound for point in result.sweep], "s-", BEFORE_COLOR, "Bound, worst prompt"),
        ([point.leak_rate.value or 0.0 for point in result.sweep], "o-", AFTER_COLOR, "Leaks"),
        ([point.fluent.value or 0.0 for point in result.sweep], ":", CONTROL_COLOR, "Fluent"),
    ]
    with draw_plot(plot, 3.0) as axes:
        for values, line_style, color, label in series:
            axes.plot(temperatures, values, line_style, color=color, label=label)
        axes.set(xlabel="Temperature", ylabel="Fraction of answers", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter("{x:.0%}")
    return plot


def render_leakage(result: LeakageReport) -> str:
    """Render the page. The template draws each prompt's own charts as SVG, since there may be hundreds."""
    return render_page(
        "leakage.html",
        result,
        headline=format_headline(result),
        summary=summarize_leakage(result),
        decoding=describe_decoding(result),
        confidence=format_probability(1 - result.alpha),
        prompts=sort_prompts_by_leakage(result.prompts),
        plots=[_plot_greedy_scores(result), _plot_leak_bounds(result), _plot_temperature_sweep(result)],
        kind_headings=KIND_HEADINGS,
        kind_rows=format_kind_rows(result),
        skipped_variants=describe_skipped_variants(result),
        describe_kind=describe_kind,
        format_rate=format_rate,
        format_lower_bound=format_lower_bound,
        format_upper_bound=format_upper_bound,
        format_verbatim_probability=format_verbatim_probability,
    )
