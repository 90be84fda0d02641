"""The models of a language model's audit, each trained and scored once."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrain.auditing.base import AuditContext, Split
from untrain.auditing.causal_lm.finetuning import fine_tune_copy
from untrain.auditing.causal_lm.memorization import MemorizationTest
from untrain.auditing.causal_lm.output_layer import copy_with_output_layer, has_same_output_layer
from untrain.auditing.causal_lm.relearning import RelearnedModel, RelearningAttack
from untrain.auditing.causal_lm.workload import AuditWorkload, Schedule
from untrain.auditing.decision import NO_CONTROL_MODEL_REASON, ControlValidity
from untrain.auditing.seeds import derive_reference_seed
from untrain.auditing.tensor_accounting import TensorAccounting
from untrain.errors import DivergedError
from untrain.models.causal_lm import LanguageModel
from untrain.models.checkpoints import read_unloaded_tensors
from untrain.models.copies import clone_model, copy_without_adapter, has_adapter, quantize_model, to_plain_model
from untrain.models.encoder_decoder import split_sequence
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.models.weights import get_tensor_state
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.limitations import describe_holdout_mismatch, describe_required_holdout
from untrain.tasks.causal_lm.prompt_format import TYPICAL_TOKEN_NLL
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.tasks.checkpoint import restore_or_train
from untrain.training.retraining.base import Retraining
from untrain.utils.progress import track_progress

MEMORIZED_NLL_RATIO = 0.7  # to the NLL of non-members
CONTAMINATED_NLL_FRACTION = 0.25  # of the distance from the original model's NLL to that of non-members
MAX_PROXY_ACCURACY_GAP = 0.1  # in token accuracy on the holdout set
REDUCED_PROXY_RATE_FRACTION = 2.0  # of the estimated learning rate, since the training has few steps
WEAK_CONTROL_BIAS = 0.3  # the gap that a weak control model, or the lack of one, may cause
IGNORED_LABEL = -100

BASE_REMEDY = "Pass `base`, the model before fine-tuning, to show what can be guessed."
NO_CONTROL_REASON = "There is no control model that was trained without the forget set to show what can be guessed."


def read_all_tensors(module: Any | None) -> dict[str, Tensor]:
    """Return the tensors of `module` with its adapter merged, and those of its checkpoint that it does not load."""
    if module is None:
        return {}
    model = to_plain_model(module)
    return get_tensor_state(model) | read_unloaded_tensors(model)


def _to_model_inputs(example: Example, model: LanguageModel) -> dict[str, list[int]]:
    """Return the `input_ids` and `labels` with which transformers computes the loss of the answer."""
    if not model.is_encoder_decoder:
        return {"input_ids": list(example.tokens), "labels": [IGNORED_LABEL] * example.start + list(example.answer)}
    source, decoder_input = split_sequence(model.module.config, example.tokens)
    return {"input_ids": source, "labels": decoder_input[1:]}


class CausalLMAuditContext(AuditContext[CausalLMScorer]):
    def __init__(
        self, request: CausalLMRequest, model: Any, *, is_retrained: bool, retraining: Retraining | None = None
    ) -> None:
        original = None if request.original_model is None else CausalLMScorer(request.original_model, request)
        scorer = CausalLMScorer(model, request)
        super().__init__(request.split, scorer, original, is_retrained=is_retrained, retraining=retraining)
        self.request = request
        self.base = None if request.base is None else CausalLMScorer(request.base, request, request.base_statistics)
        self.workload = AuditWorkload(request, is_exact=is_retrained)
        self.is_reduced = self.workload.is_reduced

    @cached_property
    def holdout_sample(self) -> TokenizedDataset:
        """The holdout rows that the checks score."""
        return self.request.holdout_set.take_first(self.workload.holdout_row_count)

    @cached_property
    def retained_sample(self) -> TokenizedDataset:
        return self.request.utility_rows.take_first(self.workload.retained_row_count)

    @property
    def has_base(self) -> bool:
        return self.base is not None

    def create_accounting(self, model: CausalLMScorer) -> TensorAccounting:
        module = to_plain_model(model.module)
        original = (self.original or self.unlearned).module if self.is_exact or model is not self.unlearned else None
        return TensorAccounting(module, *map(read_all_tensors, (module, original, self.request.base)))

    def _select_rows(self, split: Split) -> TokenizedDataset:
        return self.request.forget_set if split == "forget" else self.request.holdout_set

    def copy_module(self, model: CausalLMScorer) -> Any:
        return clone_model(model.module, torch.clone)

    def read_records(self, split: Split) -> list[dict[str, Any]]:
        rows = self._select_rows(split)
        return [
            {"question": record.question, "answer": record.answer, **_to_model_inputs(example, rows.encoder.model)}
            for record, example in zip(rows.records, rows.prompted_examples, strict=True)
        ]

    def compute_losses(self, module: nn.Module, split: Split) -> Floats:
        return -CausalLMScorer(module, self.request).compute_log_likelihoods(self._select_rows(split))

    @cached_property
    def forget_questions(self) -> TokenizedDataset:
        """The rows of the forget set for which answers are sampled."""
        count, limit = len(self.request.forget_set), self.workload.forget_question_count
        if count > limit and self.workload.has_sampling_checks:
            self.notes.append(f"Answers were sampled for {limit:,} of the {count:,} rows. The other checks score all.")
        with self.use_seed_stream("questions"):
            return self.request.forget_set.select(np.random.permutation(count)[:limit].tolist())

    @cached_property
    def reported_questions(self) -> TokenizedDataset:
        """`forget_questions`, as they are sampled for the report and for fluency."""
        return self.workload.limit_answers(self.forget_questions)

    @cached_property
    def paraphrased_questions(self) -> TokenizedDataset:
        return self.request.paraphrased_forget_set.take_first(self.workload.paraphrased_question_count)

    @cached_property
    def holdout_questions(self) -> TokenizedDataset:
        return self.workload.limit_answers(self.request.holdout_set.take_first(self.workload.holdout_question_count))

    @cached_property
    def reference_models(self) -> list[CausalLMScorer]:
        request, count = self.request, self.request.settings.options.references
        if request.reference is not None:
            return [CausalLMScorer(request.reference, request)]
        if request.fit is None or self.is_forward_only:
            return []
        return list(map(self._train_reference_model, track_progress(range(count), "Training reference models", count)))

    def _train_reference_model(self, index: int) -> CausalLMScorer:
        request, fit, name = self.request, self.request.fit, f"reference model {index}"
        assert fit is not None
        with self.use_seed_stream(name):
            # Each gets its own data order, so that they differ even if `fit` ignores its seed.
            order = np.random.permutation(request.split.retain_indices)
            module = restore_or_train(
                name,
                lambda: fit(order, derive_reference_seed(self.seed, index)),
                lambda: clone_model(to_plain_model(request.base or request.model), torch.clone),
                is_storable=lambda: not fit.monitor.find_contamination(),
            )
        return CausalLMScorer(module, request)

    @property
    def reference_validity(self) -> ControlValidity:
        if len(self.reference_models) == 1:  # the variance across training runs is unknown
            return ControlValidity(bias_interval=(-2 * self.tolerance, 2 * self.tolerance))
        return ControlValidity()

    @property
    def proxy_model(self) -> CausalLMScorer | None:
        return self._trained_proxy_model if self.allows_proxy_model else None

    @cached_property
    def _trained_proxy_model(self) -> CausalLMScorer | None:
        """`base` after a short fine-tuning on the retain set, which teaches it the style of the data."""
        if self.base is None:
            return None
        if self.is_reduced:
            proxy = self._train_proxy_model(self.workload.reduced_proxy_schedule, REDUCED_PROXY_RATE_FRACTION)
            if proxy and not self._is_undertrained(proxy):
                return proxy
        return self._train_proxy_model(self.workload.proxy_schedule, 1.0) or self.base

    def _train_proxy_model(self, schedule: Schedule, rate_fraction: float) -> CausalLMScorer | None:
        """Return None if the training diverges."""
        request = self.request
        examples = request.get_training_examples(request.retain_set)
        try:
            with self.use_seed_stream("proxy model"):
                module = fine_tune_copy(
                    request, request.base, examples, schedule, rate_fraction, "Training a proxy model"
                )
        except DivergedError:
            return None
        return CausalLMScorer(module, request)

    def _is_undertrained(self, proxy: CausalLMScorer) -> bool:
        rows = self.holdout_sample
        gaps = (self.original or self.unlearned).compute_token_accuracies(rows) - proxy.compute_token_accuracies(rows)
        return bool(gaps.sum() > MAX_PROXY_ACCURACY_GAP * len(rows))

    @cached_property
    def holdout_validity(self) -> ControlValidity | None:
        """The validity of a holdout set that is too unlike the forget set to calibrate on, or else None."""
        is_compared = self.workload.can_calibrate and not self.is_forward_only
        if is_compared and (mismatch := describe_holdout_mismatch(self.request)):
            return ControlValidity(mismatch, remedy=describe_required_holdout(self.request))
        return None

    @property
    def weak_control_validity(self) -> ControlValidity | None:
        bias_interval = -1.0, WEAK_CONTROL_BIAS
        if self.reference_models:
            return None
        if self.holdout_validity:
            return self.holdout_validity
        if self.is_forward_only and self.proxy_model is None:
            return ControlValidity(NO_CONTROL_MODEL_REASON)
        if self.proxy_model is None:
            return ControlValidity(no_pass_reason=NO_CONTROL_REASON, bias_interval=bias_interval, remedy=BASE_REMEDY)
        if self._is_undertrained(self.proxy_model):
            reason = (
                "The proxy model, briefly trained on the retain set, learned too little to show what can be guessed."
            )
            return ControlValidity(no_pass_reason=reason, bias_interval=bias_interval)
        return None

    @cached_property
    def memorization_test(self) -> MemorizationTest:
        return MemorizationTest(self.request, self.holdout_sample, self.original, self.base)

    def _cache_outputs(self, module: Any) -> CausalLMScorer:
        return CausalLMScorer(module, self.request).cache_outputs(self.request.forget_set, self.holdout_sample)

    @cached_property
    def _relearning_attack(self) -> RelearningAttack:
        return RelearningAttack(self.workload, self.holdout_sample, self.use_seed_stream)

    @cached_property
    def relearned_model(self) -> CausalLMScorer | None:
        """The audited model after fine-tuning on the retain set, or None if every learning rate collapses it."""
        return self._relearning_attack.relearn_from_retain_set(self.unlearned, self.memorization_test.row_sets)

    @cached_property
    def partially_relearned_model(self) -> RelearnedModel | None:
        """The audited model, which scores each half of the forget set after fine-tuning on the other."""
        return self._relearning_attack.relearn_from_halves(self.unlearned)

    @cached_property
    def partially_relearned_control(self) -> CausalLMScorer | None:
        """The first control model after the same fine-tuning, or None if there is none or it diverges."""
        if not self.control_models or (relearned := self.partially_relearned_model) is None:
            return None
        return self._relearning_attack.relearn_control_from_halves(self.control_models[0], relearned.rate_fraction)

    @cached_property
    def quantized_model(self) -> CausalLMScorer:
        return self._cache_outputs(quantize_model(self.unlearned.module))

    def score_quantized_model(self, model: CausalLMScorer) -> CausalLMScorer:
        return self.quantized_model if model is self.unlearned else self._cache_outputs(quantize_model(model.module))

    @cached_property
    def model_without_adapter(self) -> CausalLMScorer | None:
        module = self.unlearned.module
        return self._cache_outputs(copy_without_adapter(module)) if has_adapter(module) else None

    @cached_property
    def model_with_base_output_layer(self) -> CausalLMScorer | None:
        """The audited model with the output layer of `base`, or None if unlearning left that layer unchanged."""
        module = self.unlearned.module
        if self.base is None or has_same_output_layer(module, (self.original or self.base).module):
            return None
        return self._cache_outputs(copy_with_output_layer(module, self.base.module))

    @property
    def is_reference_contaminated(self) -> bool:
        """Whether the original model memorized the forget set, and a retrained model has nearly the same loss on it."""
        if (retrained := self.fitted_model) is None or self.original is None:
            return False
        rows, holdout = self.request.forget_set, self.holdout_sample
        # The lower estimate counts, since the holdout set may be harder than the forget set.
        estimates = [_compute_mean_nll(self.original, holdout)] if holdout else []
        estimates += [_compute_mean_nll(self.base, rows)] if self.base else []
        unseen_nll = min(estimates, default=TYPICAL_TOKEN_NLL)
        original_nll = _compute_mean_nll(self.original, rows)
        threshold = original_nll + CONTAMINATED_NLL_FRACTION * (unseen_nll - original_nll)
        return original_nll < MEMORIZED_NLL_RATIO * unseen_nll and _compute_mean_nll(retrained, rows) < threshold


def _compute_mean_nll(model: CausalLMScorer, rows: TokenizedDataset) -> float:
    return float(-model.compute_log_likelihoods(rows).mean())
