"""`approximate` without training data: make the model answer about each subject as it does about an unknown one.

The first stage edits the subjects' representations. Facts that remain, as those of a row without a subject or of a
memorized document do, get a second stage of edits that read their whole context.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice, repeat
from typing import Any

import numpy as np
from torch import Tensor

from untrain.errors import InputError, format_count
from untrain.methods.base import Outcome
from untrain.methods.causal_lm.base import ReferenceModel, compute_mean_length, iterate_anchor_terms, shuffle_examples
from untrain.methods.causal_lm.editor import LowRankEditor
from untrain.methods.causal_lm.knowledge.examples import create_forget_examples
from untrain.methods.causal_lm.knowledge.job import KnowledgeJob
from untrain.methods.causal_lm.knowledge.name_contexts import iterate_name_contexts, iterate_unrelated_examples
from untrain.methods.causal_lm.knowledge.subject_edits import attach_subject_edits, select_subject_layers
from untrain.methods.causal_lm.knowledge.subject_gates import attach_subject_gates, select_gate_layers
from untrain.methods.causal_lm.knowledge.subject_tokens import LabeledSample, label_subject_tokens
from untrain.methods.causal_lm.knowledge.subjects import mentions_subject
from untrain.methods.causal_lm.knowledge.targets import TeacherLoss, TrainingExample
from untrain.methods.causal_lm.low_rank import LowRankEdit
from untrain.models.copies import copy_for_inference, to_plain_model
from untrain.models.general_questions import load_anchor_set
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example, TokenizedDataset, count_tokens, take_token_budget
from untrain.training.causal_lm import LossTerm, iterate_batches

SUBJECT_LEARNING_RATE = 0.8  # times the RMS of a layer's output, and divided among the layers
SUBJECT_ROUND_STEPS = (20, 8)  # at least; the second round trains on the examples that still have a fact
SUBJECT_EPOCHS, CONTEXT_EPOCHS, MIN_BUDGETED_STEPS = 1.2, 2, 3
BATCH_SIZE_RANGE, RETAIN_BATCH_FRACTION, RETAIN_LOSS_WEIGHT = (3, 16), 0.3, 3.0
MAX_SCALE_REDUCTIONS = 3  # each halves a subject edit that exceeds `max_damage`
MAX_CONTEXT_ROUNDS, MIN_CONTEXT_STEPS = 6, 8
MAX_RESIDUAL_FRACTION, RESIDUAL_RATE_FACTOR = 0.25, 0.25  # the latter doubles in each round, up to 1
MAX_FACT_PROBABILITY = 0.05  # above it, a fact needs further training
MAX_RETAINED_TOKENS, MIN_RETAINED_TOKENS, MEASURED_TOKENS = 16_000, 600, 1_400
MAX_LABELED_TOKENS = 16_000  # of the forgotten examples, in the sample from which subjects are detected
VISITS_PER_ROW, SETUP_COST = 8, 4_500  # for the estimate of the cost: examples trained on, and tokens


class _KnowledgeRemoval:
    """`model` is a copy of the job's, which each stage edits. `rounds` describes the training for the receipt."""

    def __init__(self, job: KnowledgeJob) -> None:
        assert job.encoder is not None
        self._job, self.model = job, copy_for_inference(to_plain_model(job.model))
        self._original = job.create_scorer(copy_for_inference(self.model))
        self.rounds: list[dict[str, Any]] = []
        self._forgotten = create_forget_examples(job, self._original)
        neighbors = TokenizedDataset.from_records(job.encoder, job.neighbors.records).flat_examples
        retained = [*take_token_budget(job.retained, MAX_RETAINED_TOKENS), *neighbors]
        retained = shuffle_examples(list({example.tokens: example for example in retained}.values()))
        anchors = load_anchor_set(TokenizedDataset.from_records(job.encoder, job.forget_records)).flat_examples
        self._contexts = [*retained, *anchors]
        self._protected = [*self._contexts, *iterate_unrelated_examples(job, self._original.model)]
        self._retained = take_token_budget(self._contexts, max(MIN_RETAINED_TOKENS, count_tokens(retained)))
        retained_examples = [TrainingExample(example, example) for example in self._retained]
        self._loss = TeacherLoss(job.trainer, self._original, [*self._forgotten.examples, *retained_examples])

    def _iterate_retain_terms(self, examples: Sequence[Example], batch_size: int) -> Iterator[list[LossTerm]]:
        def compute_loss(outputs: TokenOutputs) -> Tensor:
            return RETAIN_LOSS_WEIGHT * self._loss(outputs)

        batches = iterate_batches(examples, batch_size)
        return ([LossTerm(batch, compute_loss)] for batch in batches) if examples else repeat([])

    def _limit_steps(self, step_count: float, batch_size: int) -> int:
        """Return how many of `step_count` steps the budget covers, or 0 if those are too few."""
        step_cost = batch_size * compute_mean_length([item.example for item in self._forgotten.examples])
        affordable_count = int(min(math.ceil(step_count), self._job.allowance / step_cost))
        return affordable_count if affordable_count >= MIN_BUDGETED_STEPS else 0

    def _measure_drop(self, scorer: SequenceScorer) -> float:
        return self._loss.measure_drop(scorer, take_token_budget(self._retained, MEASURED_TOKENS))

    def _find_remaining(self, scorer: SequenceScorer, items: Sequence[TrainingExample]) -> list[TrainingExample]:
        """Return those of `items` in which a fact is still likely."""
        items = [item for item in items if item.fact_slices]
        probabilities = self._loss.compute_max_fact_probabilities(scorer, [item.example for item in items])
        return [item for item, value in zip(items, probabilities, strict=True) if value > MAX_FACT_PROBABILITY]

    def _record_round(self, stage: str, step_count: int, remaining_count: int) -> None:
        self.rounds.append({"stage": stage, "steps": step_count, "examples_with_facts": remaining_count})

    def _train_subjects(
        self,
        scorer: SequenceScorer,
        rates: Mapping[Tensor, float],
        items: Sequence[TrainingExample],
        retained: Sequence[Example],
        min_steps: int,
    ) -> int:
        """Return the number of steps taken. The subjects take turns, since each has its own parameters."""
        groups = defaultdict(list)
        for item in items:
            groups[item.subject].append(item.example)
        batch_size = int(np.clip(len(groups), *BATCH_SIZE_RANGE))
        retain_size = min(len(retained), math.ceil(RETAIN_BATCH_FRACTION * batch_size))
        planned_steps = max(min_steps, max(min_steps * len(groups), SUBJECT_EPOCHS * len(items)) / batch_size)
        step_count = self._limit_steps(planned_steps, batch_size + retain_size)
        queues = cycle([iterate_batches(examples, 1) for examples in groups.values()])
        retain_terms = self._iterate_retain_terms(retained, retain_size)
        anchor_terms = iterate_anchor_terms(self._job, ReferenceModel(self._job))

        def create_step() -> list[LossTerm]:
            batch = [example for queue in islice(queues, batch_size) for example in next(queue)]
            return [LossTerm(batch, self._loss), *next(retain_terms), *next(anchor_terms)]

        if step_count:
            self._job.trainer.train(scorer, rates, (create_step() for _ in range(step_count)), step_count, "Forgetting")
        return step_count

    def _limit_damage(self, scorer: SequenceScorer, edits: Iterable[LowRankEdit]) -> bool:
        """Halve `edits` while they exceed `max_damage`. Return whether they were changed."""
        for reduction_count in range(MAX_SCALE_REDUCTIONS):
            if self._measure_drop(scorer) <= self._job.max_damage:
                return reduction_count > 0
            for edit in edits:
                edit.delta.data /= 2
        return True

    def _label_sample(self) -> LabeledSample:
        """In a protected example an alias denotes another subject, as "Curie" does in "Pierre Curie"."""
        job, forgotten, spellings = self._job, self._forgotten, self._forgotten.spellings
        examples = [
            *take_token_budget(shuffle_examples([item.example for item in forgotten.examples]), MAX_LABELED_TOKENS),
            *forgotten.partial_name_examples,
            *iterate_name_contexts(job, self._original.model, list(spellings), self._contexts),
        ]
        full_names = {subject: spellings[subject] for subject in job.subjects if subject}
        labels = {example: label_subject_tokens(job.tokenizer, example, full_names) for example in self._protected}
        labels |= {example: label_subject_tokens(job.tokenizer, example, spellings) for example in examples}
        return LabeledSample.from_labels(job, self.model, labels, len(full_names))

    def _list_retained_mentions(self) -> list[Example]:
        """Return the retained examples that name a subject. A gate is inactive on the others, and has no gradient."""
        texts = self._original.model.decode([example.tokens for example in self._retained])
        return [
            example
            for example, text in zip(self._retained, texts, strict=True)
            if any(mentions_subject(text, spelling) for spelling in self._forgotten.spellings)
        ]

    def edit_subjects(self) -> list[Example]:
        """Return the examples that need the second stage."""
        job, forgotten, names = self._job, self._forgotten, select_subject_layers(self.model)
        remaining = forgotten.examples
        if not (forgotten.spellings and names):
            return [item.example for item in remaining]
        sample = self._label_sample()
        mlps = select_gate_layers(self.model, sample.subject_count)
        trainable_weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.model.requires_grad_(False)
        if mlps:
            edits, retained = attach_subject_gates(self.model, mlps, sample), self._list_retained_mentions()
        else:
            edits, retained = attach_subject_edits(self.model, names, sample), list(self._retained)
        scorer, rate = job.create_scorer(self.model), SUBJECT_LEARNING_RATE / len(edits)
        rates: dict[Tensor, float] = {edit.delta: rate * edit.output_rms for edit in edits.values()}
        for min_steps in SUBJECT_ROUND_STEPS:
            items = [item for item in remaining if item.subject]
            if items and (step_count := self._train_subjects(scorer, rates, items, retained, min_steps)):
                remaining = self._find_remaining(scorer, remaining)
                self._record_round("subjects", step_count, len(remaining))
        if self._limit_damage(scorer, edits.values()):
            remaining = self._find_remaining(scorer, forgotten.examples)
            self._record_round("scaling down", 0, len(remaining))
        for name, edit in edits.items():
            edit.layer.weight.data = edit.compute_merged_weight().to(edit.layer.weight.dtype)
            self.model.set_submodule(name, edit.layer)
        for weight in trainable_weights:
            weight.requires_grad_()
        return [item.example for item in remaining]

    def edit_contexts(self, examples: Sequence[Example]) -> int:
        """Train until no fact is likely and the retain set is intact. Return the number of examples with a fact."""
        job, remaining, drop = replace(self._job, model=self.model), examples, 0.0
        selected = set(examples)
        items = [item for item in self._forgotten.examples if item.example in selected]
        editor = LowRankEditor(job, examples, self._protected, self._loss.compute_fact_loss)
        # Where the subject edit has removed most facts, the rest are weak, and a small edit spares other subjects.
        is_residual = len(examples) <= MAX_RESIDUAL_FRACTION * len(self._forgotten.examples)
        first_rate_factor = RESIDUAL_RATE_FACTOR if is_residual else 1.0
        for round_index in range(MAX_CONTEXT_ROUNDS):
            is_repair = drop > job.max_damage
            retain_size = math.ceil(job.trainer.config.batch_size * (2 if is_repair else 1 / 2))
            trained = examples if is_repair else remaining
            planned_steps = max(
                (1 + round_index) * MIN_CONTEXT_STEPS, CONTEXT_EPOCHS * len(trained) / editor.forget_batch_size
            )
            step_count = self._limit_steps(planned_steps, editor.forget_batch_size + retain_size)
            if not (trained and step_count):
                break
            rate_factor = min(1.0, first_rate_factor * 2**round_index)
            editor.train_round(
                trained, self._iterate_retain_terms(self._retained, retain_size), step_count, rate_factor
            )
            drop = self._measure_drop(editor.scorer)
            remaining = [item.example for item in self._find_remaining(editor.scorer, items)]
            self._record_round("contexts", step_count, len(remaining))
        self.model = editor.merge_edits()
        return len(remaining)


def estimate_removal_cost(job: KnowledgeJob) -> float:
    """Return the expected cost in tokens trained on, if the second stage is short."""
    visit_count = max(
        SUBJECT_ROUND_STEPS[0] * max(BATCH_SIZE_RANGE[0], len(set(job.subjects))), VISITS_PER_ROW * len(job.forgotten)
    )
    return SETUP_COST + (1 + RETAIN_BATCH_FRACTION) * visit_count * compute_mean_length(job.forgotten)


def run_knowledge_removal(job: KnowledgeJob) -> Outcome[Any]:
    if not job.trainer.config.merge:
        raise InputError(
            "`approximate` edits the weights directly, so there is no adapter to keep. Set `merge`, or use npo."
        )
    removal = _KnowledgeRemoval(job)
    remaining = removal.edit_subjects()
    remaining_count = removal.edit_contexts(remaining) if remaining else 0
    if not removal.rounds:
        raise InputError(
            f"A budget of {job.budget:g} epochs does not pay for scoring the rows and {MIN_BUDGETED_STEPS} training "
            "steps, so nothing would be unlearned. Raise or omit `budget`."
        )
    note = f"`approximate` stopped with a likely fact in {format_count(remaining_count, 'training example')}."
    return Outcome(removal.model, {"rounds": removal.rounds}, (note,) if remaining_count else ())
