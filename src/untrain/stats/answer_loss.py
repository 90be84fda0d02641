"""The losses of a language model that `max_damage` limits, shared by the audit and by a method's own guard."""

import numpy as np

from untrain.stats.intervals import Floats

PASSAGE_LENGTH, MIN_PASSAGE_PROBABILITY = 64, 0.01  # tokens; and the original model's mean, below which none is recited
PASSAGE_LIMIT_FACTOR = 5  # of `max_damage`, for the relative loss of a probability that is a product over many tokens


def compute_whole_answer_drop(before_nll: Floats, after_nll: Floats) -> float:
    """Return the absolute drop in the mean probability of a whole answer, from each answer's summed NLL."""
    return float(np.mean(np.exp(-before_nll) - np.exp(-after_nll)))


def compute_relative_drop(before: float, after: float) -> float:
    return 1 - after / before if before else 0.0
