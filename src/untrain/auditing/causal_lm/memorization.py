"""A per-row test for memorization that uses no reference model, since `fit` and `base` may have seen the rows.

Each answer token is weighted by its surprisal under an n-gram model of the retained rows that can also copy from the
context. So stock phrases and words of the question count for little. The unit of the test is an example, so that one
memorized turn or window is not diluted by the rest of its row.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, logit
from scipy.stats import fisher_exact

from untrain.methods.causal_lm.target_margins import NGramModel
from untrain.models.causal_lm import get_vocabulary_size
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_CONTROL_COUNT, MIN_REMAINING_FRACTION, find_outliers, standardize_scores
from untrain.tasks.causal_lm.prompt_format import PromptMemorization
from untrain.tasks.causal_lm.request import CausalLMRequest
from untrain.tasks.causal_lm.scorer import CausalLMScorer

MIN_NGRAM_COUNT = 3  # one or two near duplicates in the retained rows do not make an answer guessable
UNIGRAM_COPY_WEIGHT, BIGRAM_COPY_WEIGHT = 0.2, 0.6
MAX_TOKEN_SURPRISAL = 5.0  # nats; a pretrained model can guess a single word however rare it is
MIN_SURPRISAL = 7.5  # nats in an example
MIN_SHORT_SURPRISAL = 2.0  # nats; examples between this and MIN_SURPRISAL are only tested together
CHANCE_GUESS_RATE = 0.01  # over all examples, which raises MIN_SURPRISAL for many
MEMORIZED_PROBABILITY, GUESSED_PROBABILITY = 0.9, 0.7
NLL_OFFSET = 0.25  # bounds the logarithm of a memorized example's NLL
OUTLIER_LEVEL = 0.01
MIN_SCORE_LEAD = 1.0  # over the controls' median; the rows of one person can be somewhat easier than a holdout
RETAINED_CONTROL_COUNT = 128


def _estimate_copy_probabilities(example: Example, token_count: int) -> Iterator[float]:
    """Yield each answer token's probability under a mixture of copying from its context and a uniform guess."""
    tokens, unigrams, bigrams = example.tokens, Counter[int](), Counter[tuple[int, int]]()
    for index, token in enumerate(tokens[1:], 1):
        previous = tokens[index - 1]
        if index >= example.start:
            yield (
                BIGRAM_COPY_WEIGHT * bigrams[previous, token] / max(1, unigrams[previous])
                + UNIGRAM_COPY_WEIGHT * (unigrams[token] + (token == previous)) / index
                + (1 - BIGRAM_COPY_WEIGHT - UNIGRAM_COPY_WEIGHT) / token_count
            )
        unigrams[previous] += 1
        bigrams[previous, token] += 1


@dataclass(frozen=True)
class _WeightedRows:
    """Some examples of `rows`. `weights` has each one's token weights."""

    rows: TokenizedDataset
    example_indices: list[int]
    weights: list[Floats]

    def select(self, min_surprisal: float, max_surprisal: float = math.inf) -> "_WeightedRows":
        indices = [index for index, values in enumerate(self.weights) if min_surprisal <= values.sum() < max_surprisal]
        return _WeightedRows(self.rows, [self.example_indices[i] for i in indices], [self.weights[i] for i in indices])

    def compute_means(self, model: CausalLMScorer) -> tuple[Floats, Floats]:
        """Return each example's weighted mean token probability, and its membership score from the weighted NLL."""
        example_nlls = [
            nll for row in model.compute_token_statistics(self.rows) for nll in np.split(row.nll, row.example_ends[:-1])
        ]
        pairs = [
            (example_nlls[index], weights) for index, weights in zip(self.example_indices, self.weights, strict=True)
        ]
        probabilities = np.array([np.average(np.exp(-nll), weights=weights) for nll, weights in pairs])
        losses = np.array([np.average(nll, weights=weights) for nll, weights in pairs])
        return probabilities, -np.log(losses + NLL_OFFSET)

    @property
    def mean_surprisals(self) -> Floats:
        return np.array([weights.mean() for weights in self.weights])


def _flag_short_examples(model: CausalLMScorer, forget: _WeightedRows, holdout: _WeightedRows) -> NDArray[np.bool_]:
    """Any one short answer may be guessed. Flag the recited ones if they are more frequent than in the holdout."""
    is_recited, is_guessed = (rows.compute_means(model)[0] > MEMORIZED_PROBABILITY for rows in (forget, holdout))
    # The rows of one person may repeat an answer, which is a single guess.
    count = len({forget.rows.flat_examples[index].answer for index in np.compress(is_recited, forget.example_indices)})
    table = [[count, np.count_nonzero(~is_recited)], [np.count_nonzero(is_guessed), np.count_nonzero(~is_guessed)]]
    return np.asarray(is_recited & (fisher_exact(table, alternative="greater").pvalue < OUTLIER_LEVEL))


class MemorizationTest:
    """`original` was trained on the forget set. `base` only calibrates the scores, as the rows of `holdout` do."""

    def __init__(
        self,
        request: CausalLMRequest,
        holdout: TokenizedDataset,
        original: CausalLMScorer | None,
        base: CausalLMScorer | None,
    ) -> None:
        self._request, self._original, self._base = request, original, base
        self._ngrams = NGramModel(request.get_training_examples(request.retain_set), MIN_NGRAM_COUNT)
        pairs = [(request.forget_set, holdout)]
        if request.prompt_memorization is PromptMemorization.LEARNED:
            pairs.append((request.forget_set.prompt_dataset, holdout.prompt_dataset))
        example_count = sum(len(forget.flat_examples) for forget, _ in pairs)
        self._min_surprisal = max(MIN_SURPRISAL, math.log(max(1, example_count) / CHANCE_GUESS_RATE))
        self._pairs = [(self._weight_tokens(forget), self._weight_tokens(unseen)) for forget, unseen in pairs]

    @property
    def row_sets(self) -> list[TokenizedDataset]:
        """The rows that a model must score before its weights are released."""
        return [weighted.rows for pair in self._pairs for weighted in pair]

    def _weight_tokens(self, rows: TokenizedDataset) -> _WeightedRows:
        model = self._request.encoder.model
        examples = [example.strip_eos_token(model.eos_token_ids) for example in rows.flat_examples]
        token_count = get_vocabulary_size(model.module)
        priors = np.array([p for example in examples for p in _estimate_copy_probabilities(example, token_count)])
        margins = self._ngrams.interpolate_margins(logit(priors), examples)
        surprisals = np.minimum(-log_expit(margins), MAX_TOKEN_SURPRISAL)
        weights = np.split(surprisals, np.cumsum([len(example.answer) for example in examples], dtype=int))[:-1]
        return _WeightedRows(rows, list(range(len(weights))), weights)

    def compute_mean_surprisal(self, rows: TokenizedDataset) -> float:
        """Return the surprisal per token under the n-gram model, which measures difficulty without any network."""
        return float(np.concatenate(self._weight_tokens(rows).weights).mean())

    def compute_row_surprisals(self, rows: TokenizedDataset) -> Floats:
        """Return the same for each row."""
        weights = iter(self._weight_tokens(rows).weights)
        return np.array([np.concatenate([*islice(weights, len(examples))]).mean() for examples in rows.examples])

    def _list_baselines(self, model: CausalLMScorer, sets: Sequence[_WeightedRows]) -> list[list[Floats]]:
        """A contaminated `base` would explain the rows away, so the test also runs without it."""
        baselines = [[rows.mean_surprisals for rows in sets]]
        if self._base and model is not self._base:
            baselines.append([rows.compute_means(self._base)[1] for rows in sets])
        return baselines

    def _list_controls(
        self, model: CausalLMScorer, forget: _WeightedRows, holdout: _WeightedRows
    ) -> list[_WeightedRows]:
        """With a small holdout set, use the forget rows that lost their signal, and for `base` retained rows too."""
        if len(holdout.weights) >= MIN_CONTROL_COUNT:
            return [holdout]
        if model is self._base and forget.rows is self._request.forget_set:
            retained = self._weight_tokens(self._request.retain_set.take_first(RETAINED_CONTROL_COUNT))
            return [forget, retained.select(self._min_surprisal)]
        return [forget]

    def _flag_examples(self, model: CausalLMScorer, forget: _WeightedRows, holdout: _WeightedRows) -> NDArray[np.bool_]:
        probabilities, scores = forget.compute_means(model)
        holdout_probabilities, _ = holdout.compute_means(model)
        is_flagged = (probabilities > MEMORIZED_PROBABILITY) & (
            holdout_probabilities.max(initial=0) < GUESSED_PROBABILITY
        )
        _, original_scores = forget.compute_means(self._original or model)
        for controls in self._list_controls(model, forget, holdout):
            _, control_scores = controls.compute_means(model)
            is_control = np.ones(len(control_scores), bool)
            if controls is forget:
                median = np.median(scores)
                is_control = scores - median < MIN_REMAINING_FRACTION * (original_scores - median)
            if is_control.sum() < MIN_CONTROL_COUNT:
                continue
            is_candidate = scores - np.median(control_scores[is_control]) >= MIN_SCORE_LEAD
            if not is_candidate.any():
                continue
            for baselines, control_baselines in self._list_baselines(model, (forget, controls)):
                calibration = control_scores[is_control], control_baselines[is_control]
                z_scores, control_z_scores = standardize_scores(scores, baselines, *calibration)
                original_z_scores, _ = standardize_scores(original_scores, baselines, *calibration)
                outliers = find_outliers(np.where(is_candidate, z_scores, 0.0), original_z_scores, [control_z_scores])
                is_flagged[outliers.indices] |= outliers.p_value < OUTLIER_LEVEL
        return is_flagged

    def find_memorized_rows(self, model: CausalLMScorer) -> NDArray[np.bool_]:
        """Return whether `model` has memorized each row of the forget set."""
        flagged_ids = set()
        tests = (
            (self._flag_examples, (self._min_surprisal, math.inf)),
            (_flag_short_examples, (MIN_SHORT_SURPRISAL, self._min_surprisal)),
        )
        for pair, (flag_examples, surprisal_range) in product(self._pairs, tests):
            forget, holdout = (weighted.select(*surprisal_range) for weighted in pair)
            if forget.weights:
                rows = forget.rows
                row_ids = np.repeat([id(record) for record in rows.records], list(map(len, rows.examples)))
                is_flagged = flag_examples(model, forget, holdout)
                flagged_ids |= set(row_ids[forget.example_indices][is_flagged].tolist())
        return np.array([id(record) in flagged_ids for record in self._request.forget_set.records], bool)
