"""Count the tokens whose embeddings were trained although they do not occur in the training data.

The row of an absent token gets no gradient from the input, so weight decay can only shrink it. If the embedding is
tied to the output layer, the softmax also lowers the logit of every absent token, which moves all of their rows in
about the same direction. Only the row of a token that was a target moves against that drift.
"""

from collections.abc import Iterator
from itertools import starmap

import torch
from torch import Tensor
from torch.nn.functional import normalize

ROWS_PER_CHUNK = 512  # few enough to stay in the CPU cache
MIN_RELATIVE_MOVEMENT = 0.25  # of the median movement of the rarer half of the tokens that do occur
NOISE_QUANTILE, NOISE_FACTOR = 0.02, 5.0  # if every absent row moved, as under DP-SGD, none counts
MAX_PENALTY_COSINE = 0.5  # with the signs of the initial row, against which Adam's L2 penalty moves it
FLOAT32_ERROR = 1e-5  # relative; it allows for the rounding in many steps of weight decay
DRIFT_QUANTILE, MIN_DRIFT_COSINE = 0.25, 0.5  # without such a common drift, no tied row counts
# Training may have used a prompt or a preprocessing that the rows do not show. The fraction is of the present tokens.
TOLERATED_TOKEN_COUNT, TOLERATED_TOKEN_FRACTION = 16, 0.1
DELETED_ROW_FACTOR = 4  # one person's rows may have that many times their share of the distinct tokens


def _get_rounding_error(*tables: Tensor) -> float:
    """Return a bound on the relative error of a row, by the narrowest dtype that any of `tables` passed through."""
    samples = [table[:: len(table) // 64 + 1] for table in tables]
    for dtype in (torch.bfloat16, torch.float16):
        if any(torch.equal(sample, sample.to(dtype).to(sample)) for sample in samples):
            return torch.finfo(dtype).eps / 2
    return FLOAT32_ERROR


def _get_quantile(values: Tensor, level: float) -> float:
    return float(values.kthvalue(int(level * len(values)) + 1).values)


def _iterate_movements(weight: Tensor, base: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of the initial rows, and of the part of their change that is orthogonal to them."""
    for rows, initial in zip(weight.split(ROWS_PER_CHUNK), base.split(ROWS_PER_CHUNK), strict=True):
        initial = initial.to(rows.device, torch.float32)
        yield initial, _remove_projection(rows.float() - initial, initial)


def _remove_projection(rows: Tensor, others: Tensor) -> Tensor:
    scales = torch.linalg.vecdot(rows, others) / torch.linalg.vecdot(others, others).clamp_min(1e-30)
    return torch.addcmul(rows, scales[:, None], others, value=-1)


def _measure_norms(initial: Tensor, movement: Tensor) -> Tensor:
    return torch.stack([initial.norm(dim=1), movement.norm(dim=1)])


def _compute_penalty_cosines(initial: Tensor, movement: Tensor) -> Tensor:
    return torch.cosine_similarity(movement, _remove_projection(-initial.sign(), initial), eps=1e-30)


def _compute_drift_cosines(weight: Tensor, base: Tensor, is_absent: Tensor) -> Tensor:
    """Return the cosine between each row's movement and the mean direction in which the absent rows moved."""
    chunks = zip(_iterate_movements(weight, base), is_absent.to(weight.device).split(ROWS_PER_CHUNK), strict=True)
    sums = [normalize(movement[mask]).sum(0) for (_, movement), mask in chunks]
    drift = normalize(torch.stack(sums).sum(0), dim=0)
    return torch.cat([normalize(movement) @ drift for _, movement in _iterate_movements(weight, base)]).cpu()


@torch.no_grad()
def find_trained_rows(weight: Tensor, base: Tensor, token_counts: Tensor, *, is_tied: bool = False) -> Tensor:
    """Return a mask of the embedding's rows that moved as only those of tokens in the training data can."""
    is_absent = token_counts == 0
    if is_absent.all() or not is_absent.any():
        return ~is_absent
    norm, movement = torch.cat(list(starmap(_measure_norms, _iterate_movements(weight, base))), 1).cpu()
    is_rare = ~is_absent & (token_counts <= token_counts[~is_absent].median())
    is_trained: Tensor = movement > MIN_RELATIVE_MOVEMENT * movement[is_rare].median()
    is_trained &= movement > _get_rounding_error(weight, base) * norm
    if is_tied:
        cosines = _compute_drift_cosines(weight, base, is_absent)
        is_trained &= (cosines < 0) & (_get_quantile(cosines[is_absent], DRIFT_QUANTILE) > MIN_DRIFT_COSINE)
    else:
        is_trained &= movement > NOISE_FACTOR * _get_quantile(movement[is_absent], NOISE_QUANTILE)
    indices = is_trained.nonzero()[:, 0]
    penalty_cosines = starmap(_compute_penalty_cosines, _iterate_movements(weight[indices], base[indices]))
    is_trained[indices] = torch.cat(list(penalty_cosines)).cpu() < MAX_PENALTY_COSINE
    return is_trained


def describe_absent_tokens(is_trained: Tensor, token_counts: Tensor, deleted_fraction: float) -> list[str]:
    """Return a finding if more absent tokens were trained than deleted rows and another preprocessing explain.

    `deleted_fraction` is the number of rows that earlier requests removed, divided by the rows that were counted.
    """
    absent_count, present_count = (int(is_trained[mask].sum()) for mask in (token_counts == 0, token_counts > 0))
    tolerated_fraction = TOLERATED_TOKEN_FRACTION + DELETED_ROW_FACTOR * deleted_fraction
    if absent_count <= TOLERATED_TOKEN_COUNT + tolerated_fraction * present_count:
        return []
    return [
        f"Of {absent_count + present_count:,} tokens whose embeddings show training since `base`, {absent_count:,} "
        "never occur in `train`, so retraining would drop what other rows taught the model. Add those rows to "
        "`train`, or give your whole training as `fit`."
    ]
