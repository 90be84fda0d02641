"""Per-token target margins: the confidence that a model trained without the forget set would have in its tokens.

Tokens are ranked by predicted NLL. Each gets the margin that the model has at the same rank on the holdout set.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, takewhile

import numpy as np
import torch
from scipy.special import expit, log_expit, logit, ndtri
from scipy.stats import rankdata
from torch import Tensor

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.unseen_loss import iterate_context_features, predict_unseen_nll
from untrain.models.classifier import compute_margins
from untrain.models.copies import copy_for_inference
from untrain.models.scoring import SequenceScorer, TokenOutputs
from untrain.models.tokenization import Example, take_token_budget
from untrain.stats.intervals import Floats, count_below

DEFAULT_MARGIN_MEAN, DEFAULT_MARGIN_STD = -1.5, 4.5  # of unseen text, used without a holdout set or `base`
UNPREDICTABLE_MARGIN = -3.0  # a token that is predicted with a lower margin gets at most this target
MAX_NGRAM_TOKENS, NGRAM_CONTEXT_LENGTH = 100_000, 3
MAX_MARGIN_SHIFT = 2.0  # of all targets of one example, toward its predicted NLL
UNIGRAM_WEIGHT = 0.1  # of the unigram frequencies, in their mixture with `base`


def _score_tokens(job: CausalLMJob, scorer: SequenceScorer, examples: Sequence[Example]) -> Floats:
    """Return the answer tokens' margins, and the entropies of their distributions: [2, answer tokens]."""

    def score_batch(outputs: TokenOutputs) -> Tensor:
        return torch.stack([compute_margins(outputs.logits.float(), outputs.targets), outputs.entropy]).cpu()

    return torch.cat(job.trainer.map_micro_batches(scorer, examples, score_batch), 1).double().numpy()


class NGramModel:
    """A Witten–Bell n-gram model of the retained answers, for what fine-tuning makes predictable, such as templates."""

    def __init__(self, retained: Sequence[Example], min_count: int = 1) -> None:
        """N-grams that occur fewer than `min_count` times count as unseen."""
        self._next_token_counts: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for contexts, token in islice(_iterate_contexts(retained), MAX_NGRAM_TOKENS):
            for context in contexts:
                self._next_token_counts[context][token] += 1
        self._min_count = min_count

    def interpolate_margins(self, margins: Floats, examples: Sequence[Example]) -> Floats:
        """Return each answer token's margin with `margins` as the back-off distribution, and never less than that."""
        get_total = cache(lambda context: self._next_token_counts[context].total())
        probabilities = []
        for probability, (contexts, token) in zip(expit(margins), _iterate_contexts(examples), strict=True):
            for context in takewhile(self._next_token_counts.__contains__, contexts):
                counts = self._next_token_counts[context]
                weight = len(counts) if context else (1 / UNIGRAM_WEIGHT - 1) * get_total(context)
                count = counts[token] if counts[token] >= self._min_count else 0
                probability = (count + weight * probability) / (get_total(context) + weight)
            probabilities.append(probability)
        return np.asarray(np.maximum(margins, logit(np.clip(probabilities, 1e-30, 1 - 1e-6))))

    def compute_count_features(self, examples: Sequence[Example]) -> Floats:
        """Return each answer token's log counts after each context length, and two features of unseen tokens.

        Those are whether the token is unseen, and the log count of the previous token if their bigram is unseen.
        """
        get_total, rows = cache(lambda context: self._next_token_counts.get(context, Counter()).total()), []
        for contexts, token in _iterate_contexts(examples):
            counts = [self._next_token_counts.get(context, Counter())[token] for context in contexts]
            counts += [0] * (NGRAM_CONTEXT_LENGTH + 1 - len(counts))
            rows.append([*counts, counts[0] == 0, 0 if counts[1] else get_total(contexts[1])])
        features: Floats = np.log1p(np.array(rows, dtype=float))
        return features


def _iterate_contexts(examples: Sequence[Example]) -> Iterator[tuple[list[tuple[int, ...]], int]]:
    """Yield each answer token, with its contexts of 0, 1, … tokens."""
    for example in examples:
        for index in range(example.start, len(example.tokens)):
            lengths = range(min(index, NGRAM_CONTEXT_LENGTH) + 1)
            yield [tuple(example.tokens[index - length : index]) for length in lengths], example.tokens[index]


def _shift_margins(margins: Floats, nll: Floats) -> Floats:
    """Add the constant to `margins` that moves their mean NLL halfway to that of `nll`. Both are noisy estimates."""
    shifts = np.linspace(MAX_MARGIN_SHIFT, -MAX_MARGIN_SHIFT, 41)
    mean_nlls = -log_expit(margins + shifts[:, None]).mean(1)
    return np.asarray(margins + np.interp((nll.clip(0) - log_expit(margins)).mean() / 2, mean_nlls, shifts))


def _estimate_margins_with_base(job: CausalLMJob, original: SequenceScorer, base: SequenceScorer) -> Floats:
    examples, ngrams = [*job.forgotten, *job.holdout], NGramModel(job.retained)
    stops = np.cumsum([len(example.answer) for example in job.forgotten])
    base_margins, entropies = _score_tokens(job, base, examples)
    priors = ngrams.interpolate_margins(base_margins, examples)
    targets = priors[: stops[-1]]
    # If most tokens are harder still, a digit of a secret has a high rank without being predictable.
    max_targets = np.where(targets < UNPREDICTABLE_MARGIN, UNPREDICTABLE_MARGIN, np.inf)
    if job.holdout:
        holdout_margins, _ = _score_tokens(job, original, job.holdout)
        features = np.column_stack([-log_expit(priors), -log_expit(base_margins), entropies])
        modifiers = np.column_stack([ngrams.compute_count_features(examples), list(iterate_context_features(examples))])
        nll = predict_unseen_nll(-log_expit(priors), features, modifiers, -log_expit(holdout_margins))
        nll, holdout_nll = np.split(nll, stops[-1:])
        ranks = (count_below(-nll, np.sort(-holdout_nll)) + 0.5) / (len(holdout_nll) + 1)
        by_example = (np.split(values, stops[:-1]) for values in (np.quantile(holdout_margins, ranks), nll))
        targets = np.concatenate(list(map(_shift_margins, *by_example)))
    return np.asarray(np.minimum(targets, max_targets))


def _estimate_margins_without_base(job: CausalLMJob, original: SequenceScorer) -> Floats:
    """A model is less confident in memorized tokens than in predictable ones, so its own margins give the ranks."""
    margins, _ = _score_tokens(job, original, job.forgotten)
    ranks = (rankdata(margins) - 0.5) / len(margins)
    if job.holdout:
        return np.asarray(np.quantile(_score_tokens(job, original, job.holdout)[0], ranks))
    return np.asarray(DEFAULT_MARGIN_MEAN + DEFAULT_MARGIN_STD * ndtri(ranks))


def _compute_answer_targets(
    job: CausalLMJob, original: SequenceScorer, base: SequenceScorer | None
) -> dict[Example, Tensor]:
    margins = (
        _estimate_margins_with_base(job, original, base) if base else _estimate_margins_without_base(job, original)
    )
    targets = torch.tensor(margins, dtype=torch.float32, device=original.device)
    return dict(zip(job.forgotten, targets.split([len(example.answer) for example in job.forgotten]), strict=True))


def compute_target_margins(job: CausalLMJob, original: SequenceScorer, token_count: float) -> dict[Example, Tensor]:
    """Use about `token_count` tokens of the holdout set. A memorized prompt joins its answer in one example."""
    base = None if job.base is None else job.create_scorer(copy_for_inference(job.base))
    answers = _compute_answer_targets(replace(job, holdout=take_token_budget(job.holdout, token_count)), original, base)
    if job.prompt_examples is None:
        return answers
    forgotten, holdout = job.prompt_examples
    prompt_job = replace(job, forgotten=forgotten, holdout=take_token_budget(holdout, token_count / 5), retained=())
    prompts = _compute_answer_targets(prompt_job, original, base)
    prompts_by_tokens = {prompt.tokens: (prompt.start, targets) for prompt, targets in prompts.items()}
    joined = {}
    for example, targets in answers.items():
        start, prompt_targets = prompts_by_tokens.get(example.prompt, (example.start, targets[:0]))
        joined[Example(example.tokens, start)] = torch.cat([prompt_targets, targets])
    return joined
