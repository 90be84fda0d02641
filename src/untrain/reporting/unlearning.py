"""The report of `forget` and `audit`: its text, which the terminal shares, and its HTML page."""

from untrain.errors import format_count
from untrain.reporting import checks, exactness, records, unlearning_plots
from untrain.reporting.attack_coverage import list_attack_coverage
from untrain.reporting.base import render_page
from untrain.reporting.damage import describe_damage, describe_utility_change, format_metric
from untrain.results.audit import Verdict
from untrain.results.exactness import get_part_noun
from untrain.results.ranking import sort_facts, sort_records
from untrain.results.records import FactStatus, RecordOutcome
from untrain.results.unlearning import UnlearningReport

MAX_LISTED_ROWS = 200

VERDICT_HEADLINES = {
    Verdict.EXACT: "This model was never trained on the records",
    Verdict.NO_LEAK_FOUND: "The checks no longer detect the records",
    Verdict.LEAKS: "The records can still be detected in this model",
    Verdict.INCONCLUSIVE: "The checks could not settle whether the records are gone",
}

VERDICT_EXPLANATIONS = {
    Verdict.EXACT: "This is exact unlearning: it was trained without the forget set (the records to remove).",
    Verdict.NO_LEAK_FOUND: "Tests that detected the forget set (the records to remove) in the original model no longer "
    "distinguish it from records that the model never saw. That is evidence, not proof: a stronger test may find more.",
    Verdict.LEAKS: "A test still distinguishes the forget set (the records to remove) from records that the model "
    "never saw. Do not treat them as removed.",
    Verdict.INCONCLUSIVE: "The evidence shows neither that the forget set (the records to remove) is gone nor that it "
    "remains. Do not record it as verifiably removed.",
}

# For a request without training data, which has no non-members to compare the forget set with.
KNOWLEDGE_VERDICTS = {
    Verdict.NO_LEAK_FOUND: (
        "The checks no longer extract the facts",
        "Attacks that extracted the forget set (the knowledge to remove) from the original model now fail. That is "
        "evidence, not proof: a stronger attack may find more.",
    ),
    Verdict.LEAKS: (
        "The facts can still be extracted from this model",
        "An attack still recovers part of the forget set (the knowledge to remove). Do not treat it as removed.",
    ),
    Verdict.INCONCLUSIVE: (
        "The checks could not settle whether the facts are gone",
        "The evidence shows neither that the forget set (the knowledge to remove) is gone nor that it remains. Do not "
        "record it as verifiably removed.",
    ),
}
GENERATED_FACTS_VERDICT = (
    "This model still generates facts from the records",
    "A prompt still extracts part of the forget set (the records to remove). Do not treat them as removed.",
)
NO_TRACE_VERDICT = (
    "The original model shows no trace of the forget set",
    "No test detected the forget set (what was to be removed) in the original model, so none can show that it is gone. "
    "Do not record it as verifiably removed.",
)

METHOD_DESCRIPTIONS = {
    "approximate": "the weights were reset as far as accuracy allowed, then trained on the retain set only",
    "retrain": "the model was trained again on the retain set",
    "finetune": "the model was fine-tuned on the retain set only",
    "relabel": "the model was fine-tuned with incorrect labels on the forget set",
    "amnesiac": "the weight updates of the training steps that contained the forget set were subtracted",
    "restart": "the model was trained briefly from untrained weights on the retain set only",
    "neggrad+": "the model was trained to raise its loss on the forget set and to lower it on the retain set",
    "scrub": "the model was trained away from its own outputs on the forget set, and toward them on the retain set",
    "salun": "the weights that mattered most to the forget set were fine-tuned with incorrect labels on it",
    "ssd": "the weights that mattered far more to the forget set than to the other data were scaled down",
    "rewind": "training resumed from its midpoint without the forget set, whose estimated effect was subtracted",
    "sisa": "each shard that contained a forgotten record was retrained from a checkpoint that never saw it",
    "ga": "the model was trained to raise its loss on the forget set (gradient ascent)",
    "gd": "the model was trained to raise its loss on the forget set and to lower it on the retain set",
    "npo": "the forget set's answers were made less likely than under the original model, and the retain set's kept",
    "simnpo": "the forget set's answers were made unlikely, and the retain set's kept",
    "dpo": "the model was trained to prefer other answers to the forget set's questions",
    "rmu": "one layer's activations on the forget set were steered in a random direction",
    "undial": "the model was trained toward its own logits, with those of the forget set's tokens lowered",
    "altpo": "the model was trained to prefer plausible alternative answers to the forget set's questions",
    "repselect": "one gradient ascent step on the forget set was applied, without the directions that other data uses",
}
CAUSAL_LM_EDIT_DESCRIPTION = "low-rank weight edits moved each token of the forget set toward the level of unseen text"
KNOWLEDGE_EDIT_DESCRIPTION = "the weights were edited to remove the facts of the forget set, and to keep other subjects"


def describe_verdict(result: UnlearningReport) -> tuple[str, str]:
    """Return the headline of the verdict, and its explanation."""
    audit = result.audit
    if audit.verdict is Verdict.INCONCLUSIVE and {record.outcome for record in audit.records} == {
        RecordOutcome.NO_TRACE
    }:
        return NO_TRACE_VERDICT
    if not result.scope.has_training_data:
        return KNOWLEDGE_VERDICTS[audit.verdict]
    if audit.verdict is Verdict.LEAKS and any(fact.status is FactStatus.GENERATED for fact in audit.facts):
        return GENERATED_FACTS_VERDICT
    return VERDICT_HEADLINES[audit.verdict], VERDICT_EXPLANATIONS[audit.verdict]


def summarize_verdict(result: UnlearningReport) -> str:
    """Return the verdict, its reason and the record outcomes in one line, for a repr."""
    audit = result.audit
    status = f"{audit.verdict}, damaged" if result.damage and result.damage.damaged else audit.verdict
    findings = (f" {label}: {text}" for label, text in records.list_findings(audit).items() if label != "Relearning")
    return f"{status}. {audit.reason}{''.join(findings)}"


def summarize_request(result: UnlearningReport) -> str:
    scope = result.scope
    if not scope.has_training_data:
        origin = ", generated by the original model" if scope.is_retain_set_generated else ""
        return (
            f"Forget set of {format_count(scope.forgotten, 'record')}; retain set (the knowledge to keep) of "
            f"{scope.retained:,}{origin}."
        )
    forget_set = f"Forget set of {format_count(scope.forgotten, 'record')}, selected by {scope.selected_by}"
    if labels := scope.whole_classes:
        forget_set += f", with all of {'classes' if len(labels) > 1 else 'class'} {', '.join(map(str, labels))}"
    return f"{forget_set}; retain set (the training records that stay) of {scope.retained:,}."


def describe_method(result: UnlearningReport) -> str | None:
    if result.method is None:
        return None
    if result.model_before == result.model_after:
        return "the weights are unchanged"
    name = "approximate" if result.method.name == "auto" else result.method.name  # "auto" is its name in result/1
    if result.language and name == "approximate":
        return CAUSAL_LM_EDIT_DESCRIPTION if result.scope.has_training_data else KNOWLEDGE_EDIT_DESCRIPTION
    description = METHOD_DESCRIPTIONS.get(name)
    if description and result.recipe:
        return f"{description}, by {exactness.describe_trainer(result.recipe)}"
    return description


def describe_retrained_model(result: UnlearningReport) -> str:
    description = (
        "The audit retrained a reference model without the forget set. That model is exact, so prefer it: it is saved "
        "as retrained.safetensors, or for a Hugging Face model in the directory retrained."
    )
    warning = " An audit writes no receipt, so delete the records from your data before a later request on that model."
    return description if result.method else description + warning


def render_unlearning_report(result: UnlearningReport) -> str:
    audit = result.audit
    is_exact, prominent_checks = audit.verdict is Verdict.EXACT, checks.list_prominent_checks(audit)
    other_checks = [check for check in checks.sort_checks(audit) if check not in prominent_checks]
    headline, explanation = describe_verdict(result)
    signal_description, signal_format = records.describe_signal(result)
    return render_page(
        "unlearning.html",
        result,
        audit=audit,
        damage=result.damage,
        headline=headline,
        explanation=explanation,
        findings=records.list_findings(audit),
        request_summary=summarize_request(result),
        method_description=describe_method(result),
        cost_description=exactness.describe_cost(result),
        original_cost_description=exactness.describe_original_cost(result),
        tensor_summary=exactness.summarize_tensor_sources(result),
        part_noun=get_part_noun(result.recipe),
        tensor_groups=exactness.group_tensors_by_source(result),
        source_descriptions=exactness.SOURCE_DESCRIPTIONS,
        describe_trainer=exactness.describe_trainer,
        format_metric=format_metric,
        recipe_settings=exactness.format_recipe_settings(result.recipe) if result.recipe else {},
        reproduce_command=exactness.format_reproduce_command(result),
        utility_description=describe_utility_change(result.damage),
        damage_reasons=describe_damage(result.damage),
        retrained_description=describe_retrained_model(result),
        is_exact=is_exact,
        exact_checks_summary=checks.summarize_exact_checks(audit),
        prominent_checks=prominent_checks,
        other_checks=other_checks,
        other_statuses=checks.count_statuses(other_checks),
        skipped_checks=checks.group_skipped_checks(audit),
        attack_coverage=list_attack_coverage(result),
        custom_check_titles=[check.title for check in (*audit.checks, *audit.further) if check.kind is None],
        check_descriptions=checks.CHECK_DESCRIPTIONS,
        status_labels=checks.STATUS_LABELS,
        model_names={name: label for name, (label, _, _) in unlearning_plots.MODEL_STYLES.items()},
        records=sort_records(audit.records)[:MAX_LISTED_ROWS],
        outcome_descriptions=records.describe_outcomes(result),
        signal_description=signal_description,
        signal_format=signal_format,
        facts=sort_facts(audit.facts)[:MAX_LISTED_ROWS],
        fact_status_descriptions=records.describe_fact_statuses(result),
        format_fact_probability=records.format_fact_probability,
        format_fact_bound=records.format_fact_bound,
        check_plots=[] if is_exact else [unlearning_plots.plot_checks(audit), unlearning_plots.plot_roc_curves(audit)],
        record_plots=[unlearning_plots.plot_records(audit), unlearning_plots.plot_percentiles(audit)],
        utility_plots=unlearning_plots.plot_utility_changes(result.damage),
    )
