"""One model and data set of the benchmark of exact removal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A user's model and training.

    Attributes:
        record_count: The number of training records.
        train_model: The user's training with its usual recipe, as `train_model(seed) -> model`. It is timed.
        create_arguments: Returns the arguments of `untrain.forget` other than the model and `ids`. It is timed.
        measure_quality: Returns named scores of a model, higher is better, on records that `forget` did not see.
        request_pool: The indices from which requests are drawn, if `measure_quality` scores other training records.
    """

    record_count: int
    train_model: Callable[[int], Any]
    create_arguments: Callable[[], dict[str, Any]]
    measure_quality: Callable[[Any], dict[str, float]]
    request_pool: Sequence[int] | None = None
