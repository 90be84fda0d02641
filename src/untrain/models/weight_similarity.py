"""Detect weight matrices that derive from others: warm starts, teachers, merged models and EMA copies.

Only a corner block of each matrix is compared, so that a snapshot of a large model stays small.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from untrain.models.constant_tensors import is_constant
from untrain.models.tensor_sources import has_equal_values
from untrain.models.weights import StateDict, get_tensor_state

BLOCK_SIZE, MIN_BLOCK_SIZE = 128, 2
UNRELATED_COSINE, RELATED_COSINE, CLOSE_COSINE = 0.15, 0.5, 0.9
MIN_STRUCTURE = 5.0  # see `compute_structure`
MAX_RESIDUAL_STRUCTURE = 0.25  # relative to that of the update
NEGLIGIBLE_DISTANCE, LARGE_DISTANCE = 0.05, 2.0  # from the start to the trained weights, relative to the update
MIN_MERGED_SIZE, MAX_MERGE_RESIDUAL = 8, 1e-3
# Independent matrices of n values have a cosine of about 1 / √n.
MIN_COSINE, MIN_STANDARD_ERRORS = 0.25, 4.0
MIN_USED_COSINE = 0.6  # if the outputs depend on the copy, it may be a layer in its own right
MIN_NOISE_TEST_SIZE, MIN_RELATIVE_NOISE = 16, 1e-5  # of a block's shorter side; and above float32 rounding
CopyMap = dict[str, str]  # from the name of a copy to the name of its source


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_meta


def select_block(weight: Tensor) -> Tensor:
    return weight.detach()[:BLOCK_SIZE].flatten(1)[:, :BLOCK_SIZE]


def extract_blocks(state: StateDict) -> dict[str, Tensor]:
    """Return a block of each dense floating-point matrix."""
    return {
        name: select_block(tensor).to("cpu", torch.float32, copy=True)
        for name, tensor in state.items()
        if is_matrix(tensor)
    }


def compute_cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-20))


def compute_structure(block: Tensor) -> float:
    """Return the z-score of John's sphericity test: about standard normal for white noise, large for a gradient."""
    rows = (block if len(block) <= block.shape[1] else block.T).double()
    (row_count, column_count), gram = rows.shape, rows @ rows.T
    if not gram.trace() > 0:
        return 0.0
    dispersion = float(row_count * gram.square().sum() / gram.trace() ** 2) - 1
    return (column_count * dispersion - row_count - 1) / 2


def _remove_component(block: Tensor, direction: Tensor) -> Tensor:
    return block - direction * (block * direction).sum() / direction.square().sum().clamp_min(1e-30)


def is_noisy_copy(state: StateDict, trained_state: StateDict) -> bool:
    """Return whether most matrices of `state` that differ from `trained_state` are those, scaled and with white noise.

    A model from before fine-tuning differs by a sum of gradients instead, which is far from white.
    """
    trained_blocks, votes = extract_blocks(trained_state), []
    for name, block in extract_blocks(state).items():
        trained = trained_blocks.get(name)
        if trained is None or trained.shape != block.shape or min(block.shape) < MIN_NOISE_TEST_SIZE:
            continue
        residual, cosine = _remove_component(block, trained), compute_cosine(block, trained)
        if residual.norm() > MIN_RELATIVE_NOISE * block.norm() and not has_equal_values(block, trained):
            # An untrained model is white noise too, and is related to the model that was trained from it.
            is_related = cosine > (RELATED_COSINE if compute_structure(block) > MIN_STRUCTURE else CLOSE_COSINE)
            votes.append((is_related and abs(compute_structure(residual)) < MIN_STRUCTURE, block.numel()))
    return 2 * sum(size for is_noise, size in votes if is_noise) > sum(size for _, size in votes)


@dataclass(frozen=True)
class WeightBlocks:
    """Blocks by tensor name: of the `trained` model, of its `base`, and of the `final` model of the run."""

    trained: dict[str, Tensor]
    base: dict[str, Tensor]
    final: dict[str, Tensor]

    def _get_changed(self) -> dict[str, Tensor]:
        """Return the trained blocks that both trainings changed. The accounting of tensors covers the others."""
        return {
            name: block
            for name, block in self.trained.items()
            if name in self.final
            and not any(has_equal_values(block, blocks.get(name)) for blocks in (self.base, self.final))
        }

    def contains_trained_weights(self, blocks: list[Tensor]) -> bool:
        """Return whether any of the `blocks` that the run computed with is one of the trained model's."""
        by_value: dict[tuple[torch.Size, float], list[Tensor]] = {}
        for block in blocks:
            by_value.setdefault((block.shape, float(block.sign().sum())), []).append(block)
        return any(
            has_equal_values(block, trained) and not is_constant(trained)
            for trained in self._get_changed().values()
            for rounded in (trained, trained.half())
            for block in by_value.get((trained.shape, float(rounded.sign().sum(dtype=torch.float32))), ())
        )

    def is_merged_with_trained(self, last_block: Tensor | None) -> bool:
        """Return whether a final matrix is a linear combination of the run's `last_block` and the trained matrix."""
        if last_block is None or last_block.numel() < MIN_MERGED_SIZE:
            return False
        last = last_block.to("cpu", torch.float32).double()
        for name, block in self._get_changed().items():
            if block.shape == last.shape and not has_equal_values(self.final[name], last):
                trained, final = block.double(), self.final[name].double()
                added = _remove_component(final, last)
                residual = _remove_component(added, _remove_component(trained, last))
                # After an independent run, the final matrix can be close to either one alone.
                if residual.norm() < MAX_MERGE_RESIDUAL * min(added.norm(), _remove_component(final, trained).norm()):
                    return True
        return False

    def is_perturbed_start(self, start_blocks: list[Tensor]) -> bool:
        """Return whether most of the initial matrices that resemble the trained ones are those with noise added."""
        votes = []
        for shape in {block.shape for block in start_blocks if min(block.shape) >= MIN_BLOCK_SIZE}:
            starts = torch.stack([block for block in start_blocks if block.shape == shape])
            directions = torch.nn.functional.normalize(starts.flatten(1), eps=1e-20)
            for name, trained in self._get_changed().items():
                if trained.shape == shape:
                    start = starts[(directions @ trained.flatten()).argmax()]
                    if compute_cosine(start, trained) > RELATED_COSINE:
                        votes.append((self._is_derived(start, name), shape.numel()))
        return 2 * sum(size for is_derived, size in votes if is_derived) > sum(size for _, size in votes)

    def _is_derived(self, start: Tensor, name: str) -> bool:
        """An independent start differs from the trained weights by a structured update, not by white noise."""
        trained, base = self.trained[name], self.base.get(name)
        if has_equal_values(start, base):
            return False
        is_close = compute_cosine(start, trained) > CLOSE_COSINE
        if not is_close and compute_structure(start) < MIN_STRUCTURE:
            return False  # such as the original's own random initialization
        if base is not None and base.shape == start.shape and compute_cosine(start, base) > RELATED_COSINE:
            return compute_cosine(_remove_component(start, base), _remove_component(trained, base)) > RELATED_COSINE
        residual, update = _remove_component(start, trained), self.final[name] - start
        distance, alignment = float(residual.norm() / update.norm()), compute_cosine(-residual, update)
        if distance < NEGLIGIBLE_DISTANCE or (distance > LARGE_DISTANCE and alignment < UNRELATED_COSINE):
            return True
        structure = compute_structure(update)
        is_noise = structure > MIN_STRUCTURE and compute_structure(residual) < MAX_RESIDUAL_STRUCTURE * structure
        # After a long training, the residual is mostly the decayed start, which may be white noise too.
        return is_noise and alignment < RELATED_COSINE and (is_close or distance > 1)


def _split_prefixes(copy_name: str, source_name: str) -> tuple[str, str]:
    """Return both names without the trailing components that they share."""
    names = [name.split(".") for name in (copy_name, source_name)]
    shared = len(os.path.commonprefix([parts[::-1] for parts in names]))  # noqa: RUF071 (lists of components)
    copy_prefix, source_prefix = ("".join(f"{part}." for part in parts[: len(parts) - shared]) for parts in names)
    return copy_prefix, source_prefix


def find_weight_copies(
    state: StateDict, candidates: Collection[str], sources: Collection[str], used: Collection[str]
) -> list[CopyMap]:
    """Pair `candidates` with the `sources` that they resemble. No source occurs twice in one map.

    Matrices are paired by value. The other tensors of a copied module, such as biases, follow by name.
    """
    blocks, pairs = extract_blocks(state), CopyMap()
    for name in (name for name in candidates if name in blocks):
        block = blocks[name] - blocks[name].mean()
        peers = [other for other in sources if other in blocks and state[other].shape == state[name].shape]
        cosines = {other: compute_cosine(block, blocks[other] - blocks[other].mean()) for other in peers}
        noise_level = min(0.9, MIN_STANDARD_ERRORS / block.numel() ** 0.5)
        minimum = max(MIN_USED_COSINE if name in used else MIN_COSINE, noise_level)
        if cosines and cosines[source := max(cosines, key=cosines.__getitem__)] > minimum:
            pairs[name] = source
    for copy_prefix, source_prefix in {_split_prefixes(*pair) for pair in pairs.items()}:
        for name in (name for name in state if copy_prefix and name.startswith(copy_prefix) and name not in sources):
            source = source_prefix + name.removeprefix(copy_prefix)
            if source in state and state[source].shape == state[name].shape:
                pairs[name] = source
    maps: list[CopyMap] = []
    for name, source in sorted(pairs.items()):
        if (available := next((copies for copies in maps if source not in copies.values()), None)) is None:
            maps.append(available := {})
        available[name] = source
    return maps


@torch.no_grad()
def synchronize_copies(module: nn.Module, copies: CopyMap) -> None:
    """Set each copy to its source, in place."""
    state = get_tensor_state(module)
    for name, source in copies.items():
        state[name].copy_(state[source])


@torch.no_grad()
def swap_copies(module: nn.Module, copies: CopyMap) -> None:
    """Exchange each copy with its source in place, so that the outputs are computed from the copies."""
    state = get_tensor_state(module)
    values = {name: state[other].clone() for pair in copies.items() for name, other in (pair, pair[::-1])}
    for name, value in values.items():
        state[name].copy_(value)
