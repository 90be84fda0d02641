"""Predicts each token's NLL under a model that was fine-tuned without its example.

The prediction is a ridge regression on features that do not depend on whether an example was trained on. It is fitted
to the fine-tuned model's NLLs on the holdout set.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from untrain.models.tokenization import Example
from untrain.stats.intervals import Floats

RIDGE = 20.0  # in tokens, for standardized features
MIN_FEATURE_STD = 1e-3


def iterate_context_features(examples: Sequence[Example]) -> Iterator[tuple[float, ...]]:
    """Yield, for each answer token, whether it and its bigram occur earlier in the example, and its position."""
    for example in examples:
        tokens, bigrams = set(example.prompt), set(pairwise(example.prompt))
        for index, bigram in enumerate(pairwise(example.tokens[example.start - 1 :])):
            yield bigram[1] in tokens, bigram in bigrams, index == 0, index == len(example.answer) - 1, np.log1p(index)
            tokens.add(bigram[1])
            bigrams.add(bigram)


def predict_unseen_nll(prior_nll: Floats, features: Floats, modifiers: Floats, holdout_nll: Floats) -> Floats:
    """Return the predicted NLL of each token. The last `len(holdout_nll)` tokens are those of the holdout set.

    Args:
        prior_nll: A first estimate. With few holdout tokens, the prediction is close to a multiple of it: [tokens].
        features: Additive features: [tokens, count].
        modifiers: Features whose effect also grows with `prior_nll`: [tokens, count].
        holdout_nll: The fine-tuned model's NLLs on the holdout set.
    """
    holdout, root = slice(len(prior_nll) - len(holdout_nll), None), np.sqrt(prior_nll)[:, None]
    design = np.column_stack([root, features, modifiers, modifiers * root])
    design = (design - design[holdout].mean(0)) / (design[holdout].std(0) + MIN_FEATURE_STD)
    design = np.column_stack([np.ones(len(design)), design])
    scaled_prior = prior_nll * holdout_nll.sum() / max(prior_nll[holdout].sum(), MIN_FEATURE_STD)
    weights = 1 / (1 + prior_nll[holdout])  # the residual's variance grows with the NLL
    weighted = design[holdout].T * weights / weights.mean()
    gram = weighted @ design[holdout] + RIDGE * np.eye(design.shape[1])
    return np.asarray(scaled_prior + design @ np.linalg.solve(gram, weighted @ (holdout_nll - scaled_prior[holdout])))
