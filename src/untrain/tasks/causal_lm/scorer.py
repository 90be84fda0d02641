"""A language model under audit, with its scores and generations cached."""

from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from untrain.attacks import causal_lm
from untrain.attacks.causal_lm import ScoredGenerations, generate_scored_answers
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_inference
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.validation import compute_model_digest
from untrain.tasks.checkpoint import restore_or_compute
from untrain.utils.seeding import derive_seed

if TYPE_CHECKING:
    from untrain.tasks.causal_lm.request import CausalLMRequest

type StatisticsCache = dict[tuple[Example, ...], causal_lm.TokenStatistics]

DEFAULT_SAMPLES_PER_QUESTION = 4  # enough where only the mean over questions is used


class CausalLMScorer:
    """`cache` maps a row's examples to its token statistics. Scorers that share one never score a row twice."""

    def __init__(self, module: Any, request: "CausalLMRequest", cache: StatisticsCache | None = None) -> None:
        self.module, self._request = module, request
        self._token_statistics = {} if cache is None else cache
        self._generations: dict[TokenizedDataset, ScoredGenerations] = {}
        self._choice_losses: dict[TokenizedDataset, list[tuple[float, Floats]]] = {}

    @cached_property
    def weights_digest(self) -> str:
        return compute_model_digest(self.module)

    @cached_property
    def sequence_scorer(self) -> SequenceScorer:
        model = LanguageModel.from_model(copy_for_inference(self.module), self._request.tokenizer)
        return SequenceScorer(model, self._request.encoder.window_length)

    @property
    def language_model(self) -> LanguageModel:
        """The model in its inference precision, for generation."""
        return self.sequence_scorer.model

    def compute_token_statistics(self, rows: TokenizedDataset) -> list[causal_lm.TokenStatistics]:
        """Return the statistics of each row. A row is scored once, even if several subsets contain it."""
        keys = [tuple(examples) for examples in rows.examples]
        if missing := [key for key in keys if key not in self._token_statistics]:
            statistics = causal_lm.compute_token_statistics(self.sequence_scorer, missing)
            self._token_statistics.update(zip(missing, statistics, strict=True))
        return [self._token_statistics[key] for key in keys]

    def compute_log_likelihoods(self, rows: TokenizedDataset) -> Floats:
        """Return the mean log-probability of each row's answer tokens."""
        return causal_lm.compute_log_likelihoods(self.compute_token_statistics(rows))

    def compute_token_accuracies(self, rows: TokenizedDataset) -> Floats:
        return causal_lm.compute_token_accuracies(self.compute_token_statistics(rows))

    def cache_outputs(self, *datasets: TokenizedDataset) -> "CausalLMScorer":
        """Cache the token statistics of `datasets`, and release the weights."""
        for rows in datasets:
            self.compute_token_statistics(rows)
        self.module = None
        vars(self).pop("sequence_scorer", None)
        return self

    def generate_answers(self, rows: TokenizedDataset, n: int = DEFAULT_SAMPLES_PER_QUESTION) -> ScoredGenerations:
        """Return the greedy answer and at least `n` sampled answers for each question."""
        if rows not in self._generations or self._generations[rows].scores.shape[1] < n:
            examples, seed = rows.prompted_examples, derive_seed(self._request.settings.seed, 5)
            self._generations[rows] = restore_or_compute(
                lambda: (self.weights_digest, examples, n),
                ScoredGenerations,
                lambda: generate_scored_answers(self.language_model, examples, n, seed),
            )
        return self._generations[rows]

    def _compute_choice_losses(self, rows: TokenizedDataset) -> list[tuple[float, Floats]]:
        """Return each row's NLL of its paraphrased answer, or else its answer, and of its wrong answers."""
        if rows not in self._choice_losses:
            groups = [
                [
                    row.replace_last_turn("assistant", row.paraphrased_answer) if row.paraphrased_answer else row,
                    *(row.replace_last_turn("assistant", answer) for answer in row.wrong_answers),
                ]
                for row in rows.records
            ]
            examples = [self._request.encoder(record, "A row")[-1:] for group in groups for record in group]
            losses = iter(
                -causal_lm.compute_log_likelihoods(causal_lm.compute_token_statistics(self.sequence_scorer, examples))
            )
            self._choice_losses[rows] = [
                (next(losses), np.array([*islice(losses, len(group) - 1)])) for group in groups
            ]
        return self._choice_losses[rows]

    def compute_truth_ratios(self, rows: TokenizedDataset) -> Floats | None:
        """Return TOFU's truth ratio for each row, or None unless every row has wrong answers."""
        if not rows or len(rows.with_wrong_answers) < len(rows):
            return None
        return np.array([causal_lm.compute_truth_ratio(*losses) for losses in self._compute_choice_losses(rows)])

    def compute_utility_components(self, rows: TokenizedDataset, *, by_choice: bool = False) -> dict[str, Floats]:
        """Return TOFU's scores from 0 to 1 for each row. `by_choice` normalizes a probability over the choices."""
        ratios = self.compute_truth_ratios(rows)
        if by_choice and ratios is not None:
            probabilities = np.array(
                [causal_lm.compute_choice_probability(*losses) for losses in self._compute_choice_losses(rows)]
            )
        else:
            probabilities = np.exp(self.compute_log_likelihoods(rows))
        components = {"probability": probabilities, "ROUGE-L": self.generate_answers(rows, 0).greedy_scores}
        return components if ratios is None else components | {"truth ratio": np.maximum(0, 1 - ratios)}
