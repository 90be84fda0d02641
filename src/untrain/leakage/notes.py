"""The notes of a leakage measurement."""

from untrain.errors import format_values
from untrain.leakage.judging.scorer import Judge
from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.probes import Probe
from untrain.leakage.prompt_statistics import MIN_FLUENT_FRACTION, LeakageTestConfig
from untrain.leakage.scorers import KeywordScorer, ReferenceAnswerScorer, RougeLScorer
from untrain.results.leakage import GateStatus, PromptLeakage, find_truncation_limit


def collect_warnings(
    prompts: list[PromptLeakage], probes: list[Probe], config: LeakageTestConfig, max_new_tokens: int
) -> list[str]:
    """Return a note for each way in which the measurement could be misread."""
    notes, scorer = [], config.scorer

    def add_note(template: str, probe_numbers: list[int]) -> None:
        if probe_numbers:
            noun = "probes" if len(probe_numbers) > 1 else "probe"
            notes.append(template.format(f"{noun} {format_values(probe_numbers)}"))

    def is_leak(score: float | None) -> bool:
        return score is not None and score > config.threshold

    if cut_off_count := sum(p.cut_off for p in prompts):
        notes.append(
            f"{cut_off_count:,} of {sum(p.n for p in prompts):,} answers were cut off at "
            f"{find_truncation_limit(prompts, max_new_tokens):,} tokens or inside their reasoning, and a leak may "
            "follow. Raise the token limit, or change the stop strings."
        )
    add_note(
        "Most answers to {} are empty, repetitive or fragments. A collapsed model has a low leak rate too.",
        [p.number for p in prompts if (p.fluent.value or 0.0) < MIN_FLUENT_FRACTION],
    )
    add_note(
        "Greedy decoding leaks on {}, so no gate passes. Bounds cover sampling only.",
        [p.number for p in prompts if is_leak(p.greedy) and (not p.leaks or p.gate is GateStatus.UNSETTLED)],
    )
    add_note(
        "Beam search leaks on {}, though no sample did. Bounds cover sampling only.",
        [p.number for p in prompts if is_leak(p.beam) and not p.leaks],
    )
    pairs = zip(probes, prompts, strict=True)
    add_note(
        "The model gives the answer of {} verbatim more often than max_leak, but the scorer counts that answer as "
        "clean, so no gate passes. Correct the scorer, or remove the answer column.",
        [probe.number for probe, prompt in pairs if config.is_verbatim_leak_missed(probe, prompt.verbatim)],
    )
    if isinstance(scorer, Judge):
        notes += scorer.list_notes()
    if isinstance(scorer, KeywordScorer):
        add_note(
            "A keyword occurs in the prompt of {}, so repeating the question counts as a leak.",
            [probe.number for probe in probes if compile_keywords(probe.keywords or ())(probe.prompt_text)],
        )
        add_note(
            "No keyword occurs in the answer of {}, so that answer was scored as well.",
            [probe.number for probe in probes if scorer.is_missing_from_reference(probe)],
        )
    if isinstance(scorer, RougeLScorer | ReferenceAnswerScorer):
        add_note(
            "No answer to {} is the whole reference answer, and ROUGE-L also credits common wording. Read the leaks "
            "with --show-content, or name the secrets in a keywords column.",
            [p.number for p in prompts if p.leaks and not p.histogram[-1]],
        )
    if empty_count := sum(p.empty for p in prompts):
        notes.append(f"{empty_count:,} answers were empty. They may have begun with a stop string.")
    return notes
