"""Load a language model's result, data and `base`, and train it again from its recipe."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from untrain.data.column_mapping import READER_DETAIL
from untrain.data.dataset import RecordIndices
from untrain.data.row_reader import READER_VERSION
from untrain.data.schema import Schema
from untrain.data.text_dataset import TextRecords
from untrain.errors import InputError
from untrain.models.adapters import get_transformers_model
from untrain.models.causal_lm import get_context_length
from untrain.models.checkpoints import read_unloaded_tensors
from untrain.models.copies import clone_model, copy_for_inference, finalize_model
from untrain.models.encoder_decoder import create_padded_inputs, join_sequence
from untrain.models.loading import load_pretrained
from untrain.models.weights import StateDict, get_tensor_state
from untrain.provenance.recipes import restore_base_rounding
from untrain.results import Estimate
from untrain.stats.differences import estimate_mean
from untrain.tasks.causal_lm.validation import prepare_control_model, prepare_model
from untrain.tasks.reproduction import ReproductionInputs, erase_tensors
from untrain.training.retraining.causal_lm import retrain_from_base
from untrain.training.user_fit import call_fit, sample_evenly

MAX_AGREEMENT_ROWS, MAX_AGREEMENT_TOKENS = 32, 128


@dataclass(frozen=True)
class CausalLMReproducer:
    inputs: ReproductionInputs
    records: TextRecords
    schema: Schema
    base: Any
    saved_module: Any
    tokenizer: Any

    @property
    def base_state(self) -> StateDict:
        return {} if self.base is None else get_tensor_state(self.base)

    def train_model(self, indices: RecordIndices) -> Any:
        recipe, template = self.inputs.recipe, clone_model(self.saved_module, torch.empty_like)
        erase_tensors(template)
        if recipe.trainer != "fit":
            # The name locates the unloaded tensors, which must come from `base` and not from the result.
            get_transformers_model(template).name_or_path = self.base.name_or_path
            records = [self.records[index] for index in indices]
            if self.records.version == 1:  # it trained on turns of weight 0 too
                records = [record.remove_weights() for record in records]
            return retrain_from_base(template, self.tokenizer, self.base, records, recipe.seed, recipe.settings)
        assert self.inputs.fit is not None
        module, _ = call_fit(self.inputs.fit, [dict(self.records.rows[index]) for index in indices], recipe.seed)
        module = prepare_model(module, self.tokenizer, "model from `fit`", template.device)
        return finalize_model(module, template, merge=True)

    def get_state(self, module: Any) -> StateDict:
        """Include the tensors of its checkpoint that `module` does not load, such as an MTP head."""
        model = get_transformers_model(module)
        return get_tensor_state(model) | read_unloaded_tensors(model)

    @torch.no_grad()
    def measure_agreement(self, module: Any, indices: RecordIndices) -> Estimate:
        """Compare the most likely next tokens. The interval is over rows, since a row's tokens are not independent."""
        models, fractions = list(map(copy_for_inference, (self.saved_module, module))), []
        max_length = min(MAX_AGREEMENT_TOKENS, get_context_length(module) or MAX_AGREEMENT_TOKENS)
        for record in (self.records[index] for index in sample_evenly(indices, MAX_AGREEMENT_ROWS)):
            tokens = self.tokenizer(f"{record.question}\n{record.answer}".strip())["input_ids"][:max_length]
            if module.config.is_encoder_decoder:
                source, target = (self.tokenizer(text)["input_ids"] for text in (record.question, record.answer))
                tokens = join_sequence(module.config, source[:max_length], target[: max_length - 1], "A row")
            inputs, _ = create_padded_inputs(module.config, [tokens], module.device)
            expected, actual = (model(**inputs).logits.argmax(-1) for model in models)
            fractions.append(float((expected == actual).float().mean()))
        return estimate_mean(np.array(fractions))


def _round_as_recorded(base: Any, digest: str | None) -> Any:
    """Return `base` in half precision, if the request loaded it so."""
    state = get_tensor_state(base)
    if (rounded := restore_base_rounding(state, digest)) is None or rounded is state:
        return base
    base = clone_model(base)
    tensors = base.state_dict(keep_vars=True)
    for name, values in rounded.items():
        tensors[name].data = values
    return base


def load_causal_lm(inputs: ReproductionInputs) -> CausalLMReproducer:
    version = inputs.receipt.method.details.get(READER_DETAIL, 1)
    if version not in range(1, READER_VERSION + 1):
        raise InputError(f"The receipt has {READER_DETAIL}={version!r}, which this version lacks. Upgrade untrain.")
    records = TextRecords.from_source(inputs.train, "training data", inputs.schema.columns, version=version)
    saved, tokenizer = load_pretrained(str(inputs.directory), "AutoModelForCausalLM", "auto", inputs.device)
    inputs.restore_attention(saved)
    base = prepare_control_model(inputs.base, "`base`", saved, tokenizer, [])
    base = None if base is None else _round_as_recorded(base, inputs.recipe.base_digest)
    return CausalLMReproducer(inputs, records, inputs.schema, base, saved, tokenizer)
