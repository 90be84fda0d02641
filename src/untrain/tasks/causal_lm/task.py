"""The `Task` for causal language models."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, is_dataclass
from functools import partial
from typing import Any

from untrain.errors import InputError, format_values
from untrain.methods import CAUSAL_LM_METHODS, SHARED_METHODS
from untrain.methods.base import Method
from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.knowledge.job import KnowledgeJob
from untrain.methods.causal_lm.retraining import find_causal_lm_obstacle
from untrain.models.copies import finalize_model, has_adapter
from untrain.models.tokenization import count_tokens
from untrain.parallel.distributed import DistributedContext, distributed_context, get_distributed_context
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.base import FinalModel, MethodTask, RequestInputs
from untrain.tasks.causal_lm.knowledge_request import KnowledgeRequest, prepare_knowledge_request
from untrain.tasks.causal_lm.prompt_format import PromptMemorization
from untrain.tasks.causal_lm.request import CausalLMRequest, prepare_causal_lm_request
from untrain.tasks.causal_lm.validation import validate_rank_settings
from untrain.tasks.model_format import PretrainedFormat
from untrain.tasks.options import TaskKind
from untrain.training.causal_lm import CausalLMTrainer


class CausalLMTask(MethodTask[CausalLMRequest, CausalLMJob]):
    kind = TaskKind.CAUSAL_LM
    versioned_packages = ("transformers", "peft")

    def create_distributed_context(self) -> AbstractContextManager[DistributedContext]:
        return distributed_context()

    def validate_method(self, method: Method) -> None:
        if "tokenizer" not in method.needs and method.name not in SHARED_METHODS:
            raise InputError(
                f"The method {method.name} is for classifiers. Give one of {format_values(CAUSAL_LM_METHODS, 20)}."
            )

    def prepare_request(self, inputs: RequestInputs) -> CausalLMRequest:
        return prepare_causal_lm_request(inputs) if inputs.forget_set is None else prepare_knowledge_request(inputs)

    def create_job(self, request: CausalLMRequest, method: Method, budget: float | None, ledger: object) -> CausalLMJob:
        validate_rank_settings(method=(method.name, asdict(method) if is_dataclass(method) else None), budget=budget)
        forget_set, retain_set, retain_indices = request.forget_set, request.retain_set, request.split.retain_indices
        # `retain_set` is a sample of the retained rows.
        retained_fraction = len(retain_set) / len(retain_indices)
        retain_token_count = count_tokens(retain_set.flat_examples) / retained_fraction
        encoded_records = zip(forget_set.records, forget_set.examples, strict=True)
        prompt_examples = None
        if request.prompt_memorization is PromptMemorization.FAMILIAR:
            prompt_examples = forget_set.prompt_dataset.flat_examples, request.holdout_set.prompt_dataset.flat_examples
        create_job: Callable[..., CausalLMJob] = CausalLMJob
        if isinstance(request, KnowledgeRequest):
            create_job = partial(KnowledgeJob, subjects=request.subjects, neighbors=request.method_neighbors)
        return create_job(
            model=request.model,
            tokenizer=request.tokenizer,
            base=request.base,
            forgotten=request.get_training_examples(forget_set),
            retained=request.get_training_examples(retain_set),
            holdout=request.get_training_examples(request.holdout_set),
            alternatives={examples[-1]: row.alternative for row, examples in encoded_records if row.alternative},
            retain_indices=retain_indices,
            trainer=CausalLMTrainer(request.settings.options.training),
            tokens_per_epoch=count_tokens(forget_set.flat_examples) + retain_token_count,
            max_sequence_length=request.encoder.window_length,
            budget=budget,
            max_damage=request.settings.max_damage,
            seed=request.settings.seed,
            fit=request.fit,
            prompt_examples=prompt_examples,
            previously_forgotten=request.get_training_examples(request.previous_forget_set),
            forget_records=forget_set.records,
            has_training_data=request.has_training_data,
            train=request.train,
            retained_fraction=retained_fraction,
            encoder=request.encoder,
            trains_prompts=request.trains_prompts,
            base_vocabulary_size=request.base_vocabulary_size,
            previous_recipe=None if request.previous_recipe is None else request.previous_recipe.settings,
        )

    def run_fit_within_budget(self, request: CausalLMRequest, job: CausalLMJob) -> None:
        return None  # the cost of `fit` is not measured for language models

    def find_retraining_obstacle(self, job: CausalLMJob) -> str | None:
        return find_causal_lm_obstacle(job)

    def finalize_model(self, request: CausalLMRequest, job: CausalLMJob, model: Any, *, is_exact: bool) -> FinalModel:
        merge = request.settings.options.training.merge
        module = finalize_model(model, request.model, merge=merge)
        # A user's method may bypass the trainer, which keeps the ranks' weights equal.
        get_distributed_context().broadcast_tensors(module.parameters())
        notes, artifacts = [], []
        if not merge and has_adapter(model) and not has_adapter(module):
            notes.append("The adapters were merged, since from_pretrained restores only one, and no AdaLoRA or VeRA.")
        if has_adapter(module) and not has_adapter(request.model) and not is_exact:
            artifacts.append(ResidualArtifact("The new model, as soon as its adapter is taken off", None))
        return FinalModel(module, module, notes, artifacts)

    def count_passes(self, job: CausalLMJob) -> float:
        return job.trainer.spent / job.tokens_per_epoch

    def create_model_format(self, request: CausalLMRequest, tokenizer: Any) -> PretrainedFormat:
        return PretrainedFormat(tokenizer)


TASK = CausalLMTask()
