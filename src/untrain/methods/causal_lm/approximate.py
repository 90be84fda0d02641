"""`approximate` for fine-tuned language models: low-rank edits that move each forgotten token to its target margin.

Rounds of training continue until no fact is generated and utility is within `max_damage`. Adam is tried first, since
its edit resists relearning. If that costs too much utility, training restarts with Polyak steps, which cost less.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from untrain.errors import InputError, format_count
from untrain.methods.base import Outcome
from untrain.methods.causal_lm.base import (
    CausalLMJob,
    compute_mean_length,
    count_anchor_tokens,
    count_batch_tokens,
    shuffle_examples,
)
from untrain.methods.causal_lm.distillation import DistillationLoss
from untrain.methods.causal_lm.editor import MIN_STEPS, MOMENT_TOKEN_RANGE, LowRankEditor
from untrain.methods.causal_lm.fact_suppression import REWORDING_COUNT, FactSuppressor, Findings
from untrain.methods.causal_lm.margin_loss import MarginLoss
from untrain.methods.causal_lm.protected_sets import select_protected_sets
from untrain.methods.causal_lm.target_margins import compute_target_margins
from untrain.methods.causal_lm.utility_guard import UtilityGuard
from untrain.models.copies import copy_for_inference, to_plain_model
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.training.causal_lm import LossTerm, compute_forward_cost, iterate_batches

MAX_ROUNDS, MAX_REPAIR_ROUNDS, MIN_ROUND_STEPS = 12, 6, 3
FITTING_EPOCHS, MIN_FITTING_STEPS = 4, 16  # of the first round
MAX_REFINING_ROUNDS = 3  # later, a borrowed fact or an NLL that is only off target is no reason for another round
STALL_RATIO, MIN_STALLED_REPAIRS = 0.9, 3  # of the utility drop two rounds earlier; the first repairs are short
MIN_RESTART_FRACTION = 2 / 3  # of the budget for rounds, so that a restart can repeat them and be evaluated
FALLBACK_EDIT_SCALES = (0.8, 0.6, 0.4, 0.2, 0.0)
TARGET_TOKEN_COUNT = 3_600  # the sample of the holdout set, which a small budget reduces more than the other samples
REWORDING_TOKEN_COUNT = 480  # short examples get more than `REWORDING_COUNT` rewordings, up to this total length
ORIGINAL_WORDING_RATIO = 4  # examples in their own wording for each reworded one, in the first round
REPAIR_RATE_FACTOR, FOLLOW_UP_RATE_FACTOR = 0.5, 0.2
REPAIR_LOSS_WEIGHT = 4.0  # of the retain loss, which is otherwise 1
# The batch sizes of the random retained, the similar and the general examples, as fractions of `Training.batch_size`.
RETAIN_BATCH_FRACTIONS, REPAIR_BATCH_FRACTIONS = (1 / 8, 1 / 8, 1 / 4), (5 / 4, 1 / 4, 1 / 2)


@dataclass(frozen=True)
class _RoundConfig:
    examples: Sequence[Example]
    epochs: float
    min_steps: int
    is_first: bool = False
    repair_rate_factor: float | None = None  # with it, the retain loss has more weight, and Adam is the optimizer


@dataclass(frozen=True)
class _Evaluation:
    findings: Findings
    drops: dict[str, float]

    @property
    def max_drop(self) -> float:
        return max(self.drops.values())

    def to_details(self) -> dict[str, Any]:
        return {
            "still_seen": self.findings.seen_count,
            "facts_generated": len(self.findings.generated_facts),
            "facts_borrowed": len(self.findings.borrowing),
            "utility_lost": round(self.max_drop, 4),
        }


def _interleave_examples(*sequences: Sequence[Example]) -> list[Example]:
    return list(filter(None, chain.from_iterable(zip_longest(*sequences))))


class _EditingRun:
    """The state of one run: the editor with its losses, and the probes that decide whether it continues."""

    def __init__(self, job: CausalLMJob) -> None:
        model = to_plain_model(job.model)
        original = job.create_scorer(copy_for_inference(model))
        sample_fraction = min(1.0, job.allowance / (3 * MOMENT_TOKEN_RANGE[0]))
        targets = compute_target_margins(job, original, sample_fraction**2 * TARGET_TOKEN_COUNT)
        forget_loss = MarginLoss(job.trainer, targets, job.forgotten)
        self._job = job = replace(job, model=model, forgotten=list(targets))
        assert job.encoder is not None
        forget_set = TokenizedDataset.from_records(job.encoder, job.forget_records)
        protected = select_protected_sets(job, forget_set, sample_fraction)
        self._retain_sets = protected.retained, protected.similar, protected.general
        affordable_count = REWORDING_TOKEN_COUNT / compute_mean_length(job.forgotten)
        rewording_count = int(sample_fraction * max(REWORDING_COUNT, sample_fraction * affordable_count))
        self.suppressor = FactSuppressor(job, forget_set, protected.records, targets, forget_loss, rewording_count)
        self._retain_loss = DistillationLoss(job.trainer, original)
        moment_examples = [*protected.similar, *_interleave_examples(protected.retained, protected.general)]
        self.editor = LowRankEditor(job, job.forgotten, moment_examples, forget_loss, sample_fraction)
        self.guard = UtilityGuard(job, original, protected, sample_fraction)
        self._repair_count, self._uses_polyak_steps = 0, False
        self._initial_allowance = job.allowance

    def _plan_full_round(self) -> tuple[list[Example], int]:
        """Return all examples of the forget loss, and how often those in their own wording are repeated."""
        forgotten, rewordings = list(self._job.forgotten), self.suppressor.rewordings
        repeat_count = max(1, math.ceil(ORIGINAL_WORDING_RATIO * len(rewordings) / len(forgotten)))
        return [*forgotten * repeat_count, *rewordings, *self.suppressor.generated_examples], repeat_count

    def _should_repair(self, evaluations: Sequence[_Evaluation]) -> bool:
        """Repairs stop when there were too many, or when the last two did not reduce the drop."""
        drops = [evaluation.max_drop for evaluation in evaluations[-3:]]
        is_stalled = min(drops) > self._job.max_damage and drops[-1] > STALL_RATIO * drops[0]
        max_repairs = MIN_STALLED_REPAIRS if is_stalled else MAX_REPAIR_ROUNDS
        return drops[-1] > self._job.max_damage and self._repair_count < max_repairs

    def _should_restart(self, evaluations: Sequence[_Evaluation]) -> bool:
        """Return whether Adam's edit exceeds `max_damage` from the start or despite repairs, with budget to redo it."""
        drops = [evaluation.max_drop for evaluation in evaluations]
        if self._uses_polyak_steps or drops[-1] <= self._job.max_damage:
            return False
        is_worsening = len(drops) == 1 or self._job.max_damage < drops[-2] <= drops[-1]
        is_last_round = len(drops) >= MAX_ROUNDS or not self._should_repair(evaluations)
        return (is_worsening or is_last_round) and self._job.allowance >= MIN_RESTART_FRACTION * self._initial_allowance

    def iterate_rounds(self) -> Iterator[tuple[str, int, _Evaluation]]:
        """Train, and yield each round's optimizer, step count and evaluation."""
        evaluations: list[_Evaluation] = []
        initial_random_state = np.random.get_state()
        while (config := self._plan_round(evaluations)) and (step_count := self._train_round(config)):
            evaluations.append(self.evaluate_model())
            yield "polyak" if self._is_polyak_round(config) else "adam", step_count, evaluations[-1]
            if self._should_restart(evaluations):  # with the same batches, and no examples from the discarded edit
                np.random.set_state(initial_random_state)
                self.suppressor.generated_examples.clear()
                self._repair_count, self._uses_polyak_steps, evaluations = 0, True, []

    def _is_polyak_round(self, config: _RoundConfig) -> bool:
        return self._uses_polyak_steps and config.repair_rate_factor is None

    def _plan_round(self, evaluations: Sequence[_Evaluation]) -> _RoundConfig | None:
        """Return the round that follows those with `evaluations`, or None if training is finished."""
        examples, repeat_count = self._plan_full_round()
        if not evaluations:
            return _RoundConfig(examples, FITTING_EPOCHS / repeat_count, MIN_FITTING_STEPS, is_first=True)
        if len(evaluations) >= MAX_ROUNDS:
            return None
        findings, is_early = evaluations[-1].findings, len(evaluations) < MAX_REFINING_ROUNDS
        pending = [*findings.pending, *findings.borrowing]
        if self._should_repair(evaluations):  # its length grows with each repair and with the excess drop
            excess_drop = evaluations[-1].max_drop - self._job.max_damage
            epochs = 2 ** min(self._repair_count, 3) * float(np.clip(10 * excess_drop, 1 / 2, 1))
            self._repair_count += 1
            return _RoundConfig(
                examples + pending,
                epochs / repeat_count,
                math.ceil(epochs * MIN_STEPS),
                repair_rate_factor=REPAIR_RATE_FACTOR,
            )
        is_improving = len(evaluations) < 2 or len(findings.pending) < len(evaluations[-2].findings.pending) / 2
        is_leaking = findings.generated_facts or (findings.memorized and len(evaluations) <= MAX_REPAIR_ROUNDS)
        is_refining = is_early and (findings.borrowing or (findings.off_target and not self._repair_count))
        if not (is_leaking or (findings.pending and is_improving) or is_refining):
            return None
        # Other examples are included, so that training on the pending ones does not move them off their targets.
        others = shuffle_examples(examples)[: max(4, len(findings.pending))]
        examples = [*findings.pending * 2, *findings.off_target * 2, *findings.borrowing, *others]
        min_steps = MIN_STEPS // 4 * min(len(evaluations), 4)
        return _RoundConfig(
            examples, 1, min_steps, repair_rate_factor=FOLLOW_UP_RATE_FACTOR if self._repair_count else None
        )

    def _train_round(self, config: _RoundConfig) -> int:
        """Return the number of steps taken, which is 0 if the budget covers fewer than `MIN_ROUND_STEPS`."""
        job, forget_size = self._job, self.editor.forget_batch_size
        fractions = RETAIN_BATCH_FRACTIONS if config.repair_rate_factor is None else REPAIR_BATCH_FRACTIONS
        retain_sizes = [
            (examples, math.ceil(fraction * job.trainer.config.batch_size))
            for examples, fraction in zip(self._retain_sets, fractions, strict=True)
            if examples
        ]
        # A retained example also needs a forward pass of the original model.
        retain_cost = 4 / 3 * sum(count_batch_tokens(examples, size) for examples, size in retain_sizes)
        step_cost = forget_size * compute_mean_length(config.examples) + retain_cost + count_anchor_tokens(job)
        # The evaluation after this round is reserved, and so is that of backing off.
        allowance = job.allowance - 2 * self.suppressor.cost - 3 * compute_forward_cost(self.guard.examples)
        planned_steps = max(config.min_steps, math.ceil(config.epochs * len(config.examples) / forget_size))
        step_count = int(min(planned_steps, allowance / step_cost - 1))
        if step_count < MIN_ROUND_STEPS:
            return 0
        if config.is_first:  # not earlier, so that a restart which the budget does not cover keeps the evaluated edit
            self.editor.reset_edits()
        steps = list(islice(zip(*(iterate_batches(*item) for item in retain_sizes), strict=True), step_count))
        self._retain_loss.add_examples(example for step in steps for batch in step for example in batch)
        retain_loss = partial(
            self._retain_loss, weight=1.0 if config.repair_rate_factor is None else REPAIR_LOSS_WEIGHT
        )
        terms = ([LossTerm([*chain.from_iterable(step)], retain_loss)] for step in steps)
        if self._is_polyak_round(config):
            self.editor.fit_targets(config.examples, terms, step_count)
        else:
            self.editor.train_round(config.examples, terms, step_count, config.repair_rate_factor or 1.0)
        return step_count

    def evaluate_model(self) -> _Evaluation:
        scorer = self.editor.scorer
        return _Evaluation(self.suppressor.probe_model(scorer), self.guard.measure_drops(scorer))


def run_margin_editing(job: CausalLMJob) -> Outcome[Any]:
    run, rounds = _EditingRun(job), list[dict[str, Any]]()
    for optimizer, step_count, final in run.iterate_rounds():
        rounds.append({"optimizer": optimizer, "steps": step_count, **final.to_details()})
    if not rounds:
        raise InputError(
            f"A budget of {job.budget:g} epochs does not pay for scoring the rows and {MIN_ROUND_STEPS} training "
            "steps, so nothing would be unlearned. Raise or omit `budget`."
        )
    scale = 1.0
    for next_scale in FALLBACK_EDIT_SCALES:
        if final.max_drop <= job.max_damage and not run.guard.has_lost_fluency(run.editor.scorer):
            break
        run.editor.scale_edits(next_scale / scale)
        scale, final = next_scale, replace(final, drops=run.guard.measure_drops(run.editor.scorer))
    model = run.editor.merge_edits()
    # Scaling the edits, or rounding them to half precision, can bring a fact back.
    if run.editor.rounds_on_merge:
        final = run.evaluate_model()
    elif scale < 1:
        final = replace(final, findings=run.suppressor.probe_model(run.editor.scorer))
    details = {"rounds": rounds, "strength": scale, **final.to_details()}
    return Outcome(model, details, tuple(_iterate_notes(job, scale, final.findings)))


def _iterate_notes(job: CausalLMJob, scale: float, findings: Findings) -> Iterator[str]:
    if scale < 1:
        yield (
            f"The full edit cost more utility or fluency than is allowed, so `approximate` backed off to "
            f"{scale:.0%} of it, which forgets less. To forget more, raise `max_damage` or `budget`."
        )
    if findings.memorized or findings.generated_facts:
        yield (
            f"`approximate` stopped with {format_count(len(findings.memorized), 'answer')} still memorized, and "
            f"{format_count(len(findings.generated_facts), 'fact')} still generated."
        )
    if job.base is None:
        yield (
            "With `base`, the model before fine-tuning, `approximate` removes more, especially under paraphrased "
            "prompts."
        )
    if job.holdout:
        yield (
            "`approximate` takes its targets from the model's confidence on the holdout set, so membership inference "
            "alone is weak evidence here. It does not optimize against the audit's rewordings, sampled answers, "
            "relearning or quantization."
        )
