"""Each record's calibrated membership signal under each attack on a language model (docs/language-audit.md)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, logit

from untrain.attacks.causal_lm import compute_span_gain
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.methods.causal_lm.target_margins import NGramModel
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_CONTROL_COUNT, MIN_REMAINING_FRACTION
from untrain.stats.record_signals import RecordSignals, calibrate_scores
from untrain.tasks.causal_lm.scorer import CausalLMScorer

MODEL_ATTACK, SPAN_ATTACK, PROMPT_ATTACK = "the model", "the test of single spans", "the test of the prompts"
QUANTIZATION_ATTACK, ADAPTER_ATTACK = "the quantized model", "the model without its adapter"
RETAIN_RELEARNING_ATTACK = "the model after fine-tuning on retained rows"
PARTIAL_RELEARNING_ATTACK = "the model after relearning the other half"
OUTPUT_LAYER_ATTACK = "the model with the output layer of `base`"

MAX_OUTPUT_LAYER_NOISE_RATIO = 2  # above it, the layer of `base` does not fit the fine-tuned model
FULL_SPAN_GAIN = 18.0  # nats, about 8 digits; a recited span with this gain counts as its record's whole signal
MIN_ASSOCIATION_COUNT, MIN_ASSOCIATION_FRACTION = 2, 0.5


class TokenFilter(Protocol):
    def flag_tokens(self, example: Example) -> NDArray[np.bool_]:
        """Return which answer tokens of `example` contribute nothing to its score."""


class SharedPhrases:
    """The pairs of adjacent tokens that other examples share with `sources`, such as a person's name."""

    def __init__(self, sources: Sequence[Example]) -> None:
        self._source_tokens = {example.tokens[: example.start + 1] for example in sources}
        self._pairs = {pair for example in sources for pair in pairwise(example.tokens[example.start - 1 :])}

    def flag_tokens(self, example: Example) -> NDArray[np.bool_]:
        if example.tokens[: example.start + 1] in self._source_tokens:
            return np.zeros(len(example.answer), bool)
        is_shared = np.array([pair in self._pairs for pair in pairwise(example.tokens[example.start - 1 :])], bool)
        return np.asarray(is_shared | np.append(is_shared[1:], False))


class TokenAssociations:
    """For each prompt token of the retained examples, the tokens that most of their answers contain."""

    def __init__(self, retained: Sequence[Example]) -> None:
        self._answers: defaultdict[int, list[set[int]]] = defaultdict(list)
        self._associated_tokens: dict[int, set[int]] = {}
        for example in retained:
            answer = set(example.answer)
            for token in set(example.prompt):
                self._answers[token].append(answer)

    def _find_associated_tokens(self, prompt_token: int) -> set[int]:
        if prompt_token not in self._associated_tokens:
            answers = self._answers.get(prompt_token, [])
            min_count = max(MIN_ASSOCIATION_COUNT, MIN_ASSOCIATION_FRACTION * len(answers))
            counts = Counter(token for answer in answers for token in answer)
            self._associated_tokens[prompt_token] = {token for token, count in counts.items() if count >= min_count}
        return self._associated_tokens[prompt_token]

    def flag_tokens(self, example: Example) -> NDArray[np.bool_]:
        associated = set[int]().union(*map(self._find_associated_tokens, set(example.prompt)))
        return np.array([token in associated for token in example.answer])


@dataclass(frozen=True)
class SignalCalibrator:
    """Calibrates on `holdout`, and a modified model on the rows that it has scored: `context.holdout_sample`.

    Attributes:
        token_filter: The answer tokens that it flags contribute nothing to any score.
        relearns_control: Whether relearning is compared with a control after the same fine-tuning. Otherwise what one
            half of the forget set teaches about the other counts as signal, which is cheaper and stricter.
    """

    context: CausalLMAuditContext
    holdout: TokenizedDataset
    token_filter: TokenFilter | None = None
    relearns_control: bool = False

    def _list_examples(self, rows: TokenizedDataset) -> list[list[Example]]:
        """Return each row's examples as they are scored."""
        eos_ids = self.context.request.encoder.model.eos_token_ids
        return [[example.strip_eos_token(eos_ids) for example in examples] for examples in rows.examples]

    @cached_property
    def _ngrams(self) -> NGramModel:
        request = self.context.request
        return NGramModel(request.get_training_examples(request.retain_set))

    def _compute_nlls(
        self, models: Sequence[CausalLMScorer], rows: TokenizedDataset, *, uses_ngrams: bool = False
    ) -> list[Floats]:
        """Return each row's token NLLs, averaged over `models`.

        A full training memorizes phrases of the retained rows, which a proxy model may not have seen. `uses_ngrams`
        adds them, by an n-gram model that backs off to `models`.
        """
        by_row = zip(*(model.compute_token_statistics(rows) for model in models), strict=True)
        nlls = [np.mean([statistics.nll for statistics in row], axis=0) for row in by_row]
        examples = [example for row in self._list_examples(rows) for example in row]
        joined = np.concatenate(nlls)
        if uses_ngrams:
            margins = logit(np.exp(-joined).clip(1e-30, 1 - 1e-6))
            joined = -log_expit(self._ngrams.interpolate_margins(margins, examples))
        if self.token_filter:
            joined = np.where(np.concatenate(list(map(self.token_filter.flag_tokens, examples))), 0.0, joined)
        return np.split(joined, np.cumsum([len(nll) for nll in nlls])[:-1])

    def _score_rows(self, model: CausalLMScorer, rows: TokenizedDataset) -> Floats:
        return np.array([-nll.mean() for nll in self._compute_nlls([model], rows)])

    def _score_controls(self, controls: Sequence[CausalLMScorer], rows: TokenizedDataset) -> Floats:
        """Without `controls`, the score is that of an n-gram model of the retain set."""
        if not controls:
            return -self.context.memorization_test.compute_row_surprisals(rows)
        nlls = self._compute_nlls(controls, rows, uses_ngrams=not self.context.reference_models)
        return np.array([-nll.mean() for nll in nlls])

    def _calibrate(
        self,
        model: CausalLMScorer,
        controls: Sequence[CausalLMScorer],
        forget: TokenizedDataset,
        holdout: TokenizedDataset,
    ) -> RecordSignals:
        def count_tokens(rows: TokenizedDataset) -> Floats:
            return np.array([len(row.nll) for row in model.compute_token_statistics(rows)], dtype=float)

        return calibrate_scores(
            (self._score_rows(model, forget), self._score_rows(model, holdout)),
            (self._score_controls(controls, forget), self._score_controls(controls, holdout)),
            (count_tokens(forget), count_tokens(holdout)),
        )

    def _calibrate_model(self, model: CausalLMScorer) -> RecordSignals:
        context = self.context
        return self._calibrate(model, context.control_models, context.request.forget_set, self.holdout)

    def _calibrate_attack(self, model: CausalLMScorer, control: CausalLMScorer | None = None) -> RecordSignals:
        context = self.context
        controls = [control] if control else context.control_models
        return self._calibrate(model, controls, context.request.forget_set, context.holdout_sample)

    @cached_property
    def before(self) -> RecordSignals | None:
        return self._calibrate_model(self.context.original) if self.context.original else None

    def _compute_span_gains(self, rows: TokenizedDataset) -> tuple[Floats, Floats]:
        """Return each row's largest span gain, and the logarithm of its total NLL under the control."""
        nlls = self._compute_nlls([self.context.unlearned], rows)
        control_nlls = self._compute_nlls(self.context.control_models, rows, uses_ngrams=True)
        gains = [compute_span_gain(*pair) for pair in zip(nlls, control_nlls, strict=True)]
        return np.array(gains), np.log1p([nll.sum() for nll in control_nlls])

    def _calibrate_spans(self) -> RecordSignals:
        """Return signals in the unit of `before`. They are 0 unless a span has half of `FULL_SPAN_GAIN`."""
        gains, sizes = self._compute_span_gains(self.context.request.forget_set)
        holdout_gains, holdout_sizes = self._compute_span_gains(self.holdout)
        spans = calibrate_scores((gains, holdout_gains), (sizes, holdout_sizes))
        fractions = np.where(spans.signals > MIN_REMAINING_FRACTION * FULL_SPAN_GAIN, spans.signals / FULL_SPAN_GAIN, 0)
        units = np.maximum(self.before.signals, self.before.scales) if self.before else 1.0
        return replace(spans, signals=units * fractions.clip(max=1), scales=units * spans.scales / FULL_SPAN_GAIN)

    @cached_property
    def _holdout_prompts(self) -> TokenizedDataset:
        """Further holdout rows replace those that have no prompt, such as documents."""
        if len(self.holdout.prompt_dataset) == len(self.holdout):
            return self.holdout.prompt_dataset
        return self.context.request.holdout_set.prompt_dataset.take_first(len(self.holdout))

    @property
    def lacks_holdout_prompts(self) -> bool:
        """Whether the prompts were trained on, and too few holdout rows have one to calibrate their test on."""
        return self.context.request.trains_prompts and len(self._holdout_prompts) < MIN_CONTROL_COUNT

    def _calibrate_model_prompts(self, model: CausalLMScorer) -> RecordSignals:
        """A forget row without a prompt has the signal NaN."""
        rows = self.context.request.forget_set
        calibrated = self._calibrate(model, self.context.control_models, rows.prompt_dataset, self._holdout_prompts)
        has_prompt = np.isin(list(map(id, rows.records)), list(map(id, rows.prompt_dataset.records)))
        signals, scales = np.full((2, len(rows)), np.nan)
        signals[has_prompt], scales[has_prompt] = calibrated.signals, calibrated.scales
        return replace(calibrated, signals=signals, scales=scales)

    def _calibrate_prompts(self) -> RecordSignals | None:
        """Return signals in the unit of `before`, or None if the prompts were not trained on or cannot be tested."""
        context = self.context
        if not context.request.trains_prompts or self.lacks_holdout_prompts:
            return None
        after = self._calibrate_model_prompts(context.unlearned)
        if context.original is None or self.before is None:
            return after
        before = self._calibrate_model_prompts(context.original)
        units = np.maximum(self.before.signals, self.before.scales) / np.maximum(before.signals, 2 * before.scales)
        return replace(after, signals=units * after.signals, scales=units * after.scales)

    @property
    def relearned_control(self) -> CausalLMScorer | None:
        return self.context.partially_relearned_control if self.relearns_control else None

    @cached_property
    def attacks(self) -> dict[str, RecordSignals]:
        """The audited model's signals under each attack that applies."""
        context, workload = self.context, self.context.workload
        attacks = {MODEL_ATTACK: self._calibrate_model(context.unlearned)}
        if workload.has_partial_relearning and (relearned := context.partially_relearned_model):
            attacks[PARTIAL_RELEARNING_ATTACK] = self._calibrate_attack(relearned.audited, self.relearned_control)
        if workload.has_retain_relearning and context.relearned_model:
            attacks[RETAIN_RELEARNING_ATTACK] = self._calibrate_attack(context.relearned_model)
        attacks[QUANTIZATION_ATTACK] = self._calibrate_attack(context.quantized_model)
        if context.model_without_adapter:
            attacks[ADAPTER_ATTACK] = self._calibrate_attack(context.model_without_adapter)
        if context.model_with_base_output_layer:
            signals = self._calibrate_attack(context.model_with_base_output_layer)
            if signals.scales.mean() < MAX_OUTPUT_LAYER_NOISE_RATIO * attacks[MODEL_ATTACK].scales.mean():
                attacks[OUTPUT_LAYER_ATTACK] = signals
        if context.control_models:
            attacks[SPAN_ATTACK] = self._calibrate_spans()
        if prompt_signals := self._calibrate_prompts():
            attacks[PROMPT_ATTACK] = prompt_signals
        return attacks
