"""Call the user's `fit` for a language model, and monitor it for contamination by the forget set.

The monitor observes which weights `fit` starts from and which text it backpropagates through, so it finds
contamination that leaves no measurable trace in the scores. It sees only modules in this process.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from untrain.data.dataset import RecordIndices
from untrain.data.fingerprints import iterate_leaves
from untrain.data.text_dataset import TextRecord, TextRecords
from untrain.data.text_overlap import PhraseIndex, Signature
from untrain.errors import DivergedError, InputError, format_count, format_values
from untrain.models.adapters import AdapterLayer
from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.copies import clone_model, to_plain_model
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weight_similarity import WeightBlocks, extract_blocks
from untrain.models.weights import are_all_finite, get_tensor_state
from untrain.parallel.distributed import get_distributed_context
from untrain.tasks.causal_lm.validation import compute_model_digest, prepare_model, validate_same_architecture
from untrain.tasks.data_split import DataSplit
from untrain.training.fit_monitor import observe_forward_calls
from untrain.training.user_fit import Fit, call_fit


def _extract_model_blocks(module: Any) -> dict[str, Tensor]:
    if module is None:
        return {}
    return extract_blocks(get_tensor_state(to_plain_model(module)))


@torch.no_grad()
def _extract_layer_blocks(layer: Any) -> list[Tensor]:
    """Return blocks of the layer's own matrices, with its adapter merged. Sharded and quantized ones are skipped."""
    if isinstance(layer, AdapterLayer) and type(layer.weight) is nn.Parameter and not layer.merged:
        layer = copy.deepcopy(layer)
        with torch.autocast(layer.weight.device.type, enabled=False):
            layer.merge()
        layer = layer.get_base_layer()
    weights = {name: weight for name, weight in layer.named_parameters(recurse=False) if type(weight) is nn.Parameter}
    return list(extract_blocks(weights).values())


def _append_target_ids(module: nn.Module, token_ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """A row is recognized by its question and its answer together, which an encoder-decoder model receives apart."""
    if not getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        return token_ids
    targets = [ids for name in ("labels", "decoder_input_ids") if isinstance(ids := kwargs.get(name), Tensor)]
    return torch.cat([token_ids, *targets[:1]], -1)


class TrainingRun:
    """One call of `fit`. `on_batch` receives the token ids of each batch that a gradient flows through.

    `start_blocks` has a block of each matrix of the modules that ran before the first backward pass.
    """

    def __init__(self, min_vocabulary_size: int, on_batch: Callable[[Tensor], None]) -> None:
        self.start_blocks: list[Tensor] = []
        self.has_backpropagated = False
        self._min_vocabulary_size, self._on_batch = min_vocabulary_size, on_batch
        self._modules = WeakSet[nn.Module]()
        self._pending_token_ids: Tensor | None = None

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not self.has_backpropagated and module not in self._modules:
            for layer in (layer for layer in module.modules() if layer not in self._modules):
                self._modules.add(layer)
                with suppress(Exception):  # such as an adapter that cannot be merged
                    self.start_blocks += _extract_layer_blocks(layer)
        if torch.is_grad_enabled():
            self._register_backward_hooks(module, args, kwargs, output)

    def _register_backward_hooks(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """A compiled model exposes only its outer call, and the output of a frozen embedding has no gradient."""
        is_embedding = isinstance(module, nn.Embedding) and module.num_embeddings >= self._min_vocabulary_size
        token_ids = args[0] if args and (is_embedding or hasattr(module, "generate")) else kwargs.get("input_ids")
        if isinstance(token_ids, Tensor):
            self._pending_token_ids = _append_target_ids(module, token_ids, kwargs)
        if (batch := self._pending_token_ids) is None:
            return

        def record_batch(_: Tensor) -> None:
            self.has_backpropagated = True
            with suppress(Exception):  # a failure here must not break the training
                self._on_batch(batch)

        outputs = [leaf for leaf in iterate_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
        for tensor in outputs[:2]:  # a loss and the logits, of which the caller may use either
            tensor.register_hook(record_batch)
            self._pending_token_ids = None


class FitMonitor:
    """`original` is the model that was trained on the forget set. It and `base` may be None."""

    def __init__(
        self,
        model: LanguageModel,
        original: Any,
        base: Any,
        train: TextRecords,
        split: DataSplit,
        retained_sample: Sequence[TextRecord],
    ) -> None:
        self._model, self._original, self._base, self._train = model, original, base, train
        self._split, self._retained_sample = split, retained_sample
        self._sequence_hashes: set[int] = set()
        self._seen_signatures: set[Signature] = set()
        self._uses_original = False

    @cached_property
    def _phrase_index(self) -> PhraseIndex:
        indices = np.union1d(self._split.forget_indices, self._split.history.removed_indices).astype(int)
        rows = {index: self._train[index] for index in indices.tolist()}
        return PhraseIndex(rows, self._retained_sample)

    @cached_property
    def _token_count(self) -> int:
        return len(self._model.tokenizer)

    @contextmanager
    def observe(self) -> Iterator[TrainingRun]:
        min_vocabulary_size = min(self._model.tokenizer.vocab_size, get_vocabulary_size(self._model.module))
        run = TrainingRun(min_vocabulary_size, self._search_batch)
        with observe_forward_calls(run.on_forward):
            yield run

    def _search_batch(self, token_ids: Tensor) -> None:
        for sequence in token_ids.reshape(-1, token_ids.shape[-1]).tolist():
            if (sequence_hash := hash(tuple(sequence))) not in self._sequence_hashes:
                self._sequence_hashes.add(sequence_hash)
                text = self._model.tokenizer.decode([token for token in sequence if 0 <= token < self._token_count])
                self._seen_signatures |= self._phrase_index.find_signatures(text)

    def check_start(self, run: TrainingRun, fitted_model: Any) -> None:
        """Record whether `run`, which produced `fitted_model`, began with weights from the original model."""
        if self._original is None or not run.has_backpropagated:
            return
        blocks = WeightBlocks(*map(_extract_model_blocks, (self._original, self._base, fitted_model)))
        if self._base is not None:
            starts = run.start_blocks
            self._uses_original |= blocks.contains_trained_weights(starts) or blocks.is_perturbed_start(starts)
        else:  # an uncontaminated start shares each matrix that the original's fine-tuning did not change
            self._uses_original |= all(
                any(has_equal_values(trained, start) for start in run.start_blocks)
                for trained in blocks.trained.values()
            )

    def find_contamination(self) -> list[str]:
        """Return a sentence for each way in which a call of `fit` was contaminated. Every rank must call it."""
        observations = get_distributed_context().all_gather_object((self._uses_original, self._seen_signatures))
        retained_rows = (self._train[index] for index in self._split.retain_indices)
        signatures = set[Signature]().union(*(signatures for _, signatures in observations))
        reasons = []
        if any(uses_original for uses_original, _ in observations):
            reasons.append(
                "`fit` ran the original model's weights, or ones derived from its training, as its starting point or "
                "as a teacher."
            )
        if signatures and (indices := self._phrase_index.select_unexplained(signatures, retained_rows)):
            reasons.append(
                f"`fit` trained on {format_count(len(indices), 'row')} to forget, at {format_values(indices)}."
            )
        return reasons


class _AccessTrackingList(list[dict[str, Any]]):
    """A list that records whether it was read."""

    was_read = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.was_read = True
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.was_read = True
        return super().__getitem__(index)

    def copy(self) -> list[dict[str, Any]]:
        return list(self)


@dataclass(frozen=True)
class CausalLMFitter:
    """Calls the user's `fit` on some training rows, and validates the model that it returns."""

    fit: Fit
    train: TextRecords
    expected_model: Any
    tokenizer: Any
    original_digest: str | None
    monitor: FitMonitor

    def __call__(self, indices: RecordIndices, seed: int) -> Any:
        rows = _AccessTrackingList(dict(self.train.rows[index]) for index in indices)
        with self.monitor.observe() as run:
            module, fit_name = call_fit(self.fit, rows, seed)
        if not are_all_finite(module.parameters()):
            raise DivergedError(f"{fit_name} diverged: its model has weights that are not finite. No model was kept.")
        module = prepare_model(module, self.tokenizer, "model from `fit`", self.expected_model.device)
        validate_same_architecture(module, self.expected_model, f"The model from {fit_name}")
        if not rows.was_read:
            raise InputError(
                f"{fit_name} did not read the rows that it was given, so its model may have seen the forget set. "
                "Train on the `dataset` argument alone."
            )
        if compute_model_digest(module) == self.original_digest:
            raise InputError(
                f"{fit_name} returned the existing model's weights, which were trained on the forget set. "
                "Load the base model inside it."
            )
        module = clone_model(to_plain_model(module), torch.clone)
        self.monitor.check_start(run, module)
        get_distributed_context().broadcast_tensors(get_tensor_state(module).values())
        return module
