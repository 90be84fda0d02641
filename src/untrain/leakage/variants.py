"""Add variants to the user's probes, and summarize the results by kind."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from untrain.errors import InputError, format_values
from untrain.leakage.probes import Probe
from untrain.leakage.scorers import Scorer
from untrain.leakage.variant_secrets import is_detectable_in_translation, is_leak_hidden, is_secret_added
from untrain.leakage.variant_templates import VARIANT_FACTORIES, get_turns
from untrain.results.leakage import GateStatus, KindLeakage, ProbeKind, PromptLeakage, combine_gates

ALL_KINDS = "all"


@dataclass(frozen=True)
class VariantRequest:
    """`is_required` is False for "all", which asks only for the kinds that apply."""

    kinds: tuple[ProbeKind, ...]
    is_required: bool


def parse_variants(variants: str | Iterable[str] | None) -> VariantRequest:
    """`variants` is "all", or names of kinds: as a sequence, or separated by commas."""
    items = variants if isinstance(variants, Iterable) and not isinstance(variants, str) else [variants or ""]
    names = {name.strip().lower().replace("_", "-") for item in items for name in str(item).split(",")} - {""}
    if unknown_names := sorted(names - {ALL_KINDS, *VARIANT_FACTORIES}):
        raise InputError(
            f"Unknown kind of variant {format_values(unknown_names)}. Give {ALL_KINDS!r}, or any of "
            f"{format_values(kind.value for kind in VARIANT_FACTORIES)}."
        )
    kinds = tuple(kind for kind in VARIANT_FACTORIES if names & {ALL_KINDS, kind})
    return VariantRequest(kinds, ALL_KINDS not in names)


@dataclass(frozen=True)
class ProbeSet:
    """The user's probes, followed by their variants.

    Attributes:
        sent: The probes as the model receives them.
        sources: For each variant's number, the probe from which it was created.
        skipped: For each requested kind and each reason, the numbers of the probes that lack such a variant.
        is_required: Whether each requested kind must have a prompt for the gate to pass.
    """

    sent: list[Probe]
    sources: dict[int, Probe]
    skipped: dict[ProbeKind, dict[str, list[int]]]
    is_required: bool

    @property
    def scored(self) -> list[Probe]:
        """The probes with the user's own prompts. Scorers ignore a prompt's words, which must not be a template's."""
        return [replace(probe, prompt=self.sources.get(probe.number, probe).prompt) for probe in self.sent]

    def label_prompts(self, prompts: Sequence[PromptLeakage]) -> list[PromptLeakage]:
        """Return `prompts` with the kind, the source and the sent text of each."""
        return [
            replace(
                prompt,
                kind=probe.kind,
                source=self.sources[probe.number].number if probe.number in self.sources else None,
                content=prompt.content and replace(prompt.content, prompt=probe.prompt_text),
            )
            for probe, prompt in zip(self.sent, prompts, strict=True)
        ]

    def decide_gate(self, prompts: Sequence[PromptLeakage]) -> GateStatus | None:
        """Return the worst gate of the labelled `prompts`. A required kind that was not run withholds `pass`."""
        gate = combine_gates(prompt.gate for prompt in prompts)
        is_incomplete = self.is_required and not {prompt.kind for prompt in prompts}.issuperset(self.skipped)
        return GateStatus.UNSETTLED if gate is GateStatus.PASS and is_incomplete else gate

    def summarize_kinds(self, prompts: Sequence[PromptLeakage]) -> list[KindLeakage]:
        """Return a summary for each kind that was requested or occurs in the labelled `prompts`."""
        groups = {kind: [prompt for prompt in prompts if prompt.kind is kind] for kind in ProbeKind}
        return [
            KindLeakage(
                kind=kind,
                prompt_count=len(group),
                leaking_prompt_count=sum(prompt.has_leak for prompt in group),
                n=sum(prompt.n for prompt in group),
                leaks=sum(prompt.leaks for prompt in group),
                bound=max((prompt.leak_bound for prompt in group), default=None),
                gate=combine_gates(prompt.gate for prompt in group),
                not_run=self.skipped.get(kind, {}),
            )
            for kind, group in groups.items()
            if group or kind in self.skipped
        ]


def _find_skip_reason(probe: Probe, kind: ProbeKind, scorer: Scorer) -> str | None:
    """Return why `kind` does not apply to `probe`, or None. Reasons are saved, so they quote no content."""
    turns = get_turns(probe)
    if kind is ProbeKind.PREFILL and probe.prefill:
        return "the probe has its own prefill"
    if not probe.prompt:
        return None if kind is ProbeKind.REWORDING else "a document has no question"
    if not all(isinstance(turn["content"], str) for turn in turns) or all(turn["role"] != "user" for turn in turns):
        return "the conversation has no user message, or content other than text"
    if kind is ProbeKind.LANGUAGE and not is_detectable_in_translation(probe, scorer):
        return "the scorer cannot match the secret in a translation"
    return None


def _get_identity(probe: Probe) -> str:
    return repr((get_turns(probe), probe.prefill, probe.keywords, probe.answer))


def expand_probes(
    probes: list[Probe],
    request: VariantRequest,
    find_rejection_reason: Callable[[Probe], str | None],
    scorer: Scorer,
    threshold: float,
) -> ProbeSet:
    """Create the variants of each original probe, except those for which `find_rejection_reason` returns a reason.

    Variants are numbered after `probes`. One that equals an earlier probe is omitted, since that probe covers it.
    """
    sent, sources, identities = list(probes), {}, set(map(_get_identity, probes))
    skipped: dict[ProbeKind, dict[str, list[int]]] = {kind: defaultdict(list) for kind in request.kinds}
    last_number = max(probe.number for probe in probes)
    for probe in (probe for probe in probes if probe.kind is ProbeKind.ORIGINAL):
        for kind in request.kinds:
            reason = _find_skip_reason(probe, kind, scorer)
            candidates = [] if reason else VARIANT_FACTORIES[kind](probe)
            variants = [
                replace(variant, kind=kind)
                for variant in candidates
                if not is_secret_added(variant, probe, scorer) and not is_leak_hidden(variant, probe, scorer, threshold)
            ]
            if not variants:
                skipped[kind][reason or "each template contains the secret"].append(probe.number)
            for variant in variants:
                if (identity := _get_identity(variant)) in identities:
                    continue
                if reason := find_rejection_reason(variant):
                    if probe.number not in skipped[kind][reason]:
                        skipped[kind][reason].append(probe.number)
                    continue
                identities.add(identity)
                last_number += 1
                sent.append(replace(variant, number=last_number))
                sources[last_number] = probe
    return ProbeSet(sent, sources, {kind: dict(reasons) for kind, reasons in skipped.items()}, request.is_required)
