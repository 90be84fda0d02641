"""Find the tokens that begin or continue a keyword, in any tokenization and letter case.

The guide only directs the search of `leak_search`. A spelling that it omits is still counted, with more variance.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from untrain.generation.tree_expansion import Tokens
from untrain.models.causal_lm import LanguageModel

MAX_PRIORITY = 1e6  # of the token that completes a keyword. It grows geometrically with the matched fraction.


def _fold_text(text: str) -> str:
    return "".join(text.split()).casefold()


class FoldedVocabulary:
    """The text of each token, without whitespace and letter case."""

    def __init__(self, model: LanguageModel) -> None:
        self.texts = dict(enumerate(map(_fold_text, model.decode([[token] for token in range(len(model.tokenizer))]))))
        self._entries = sorted((text, token) for token, text in self.texts.items())

    def _get_tokens(self, first_text: str, stop_text: str) -> list[int]:
        start, stop = (bisect_left(self._entries, (text, 0)) for text in (first_text, stop_text))
        return [token for _, token in self._entries[start:stop]]

    def find_matching_tokens(self, text: str) -> dict[int, int]:
        """Return the tokens with which `text` can begin, and how many of its characters each one covers."""
        lengths = dict.fromkeys(self._get_tokens(text, text + "\U0010ffff"), len(text))
        for length in range(1, len(text)):
            lengths |= dict.fromkeys(self._get_tokens(text[:length], text[:length] + "\0"), length)
        return lengths


def list_tokenizations(model: LanguageModel, text: str) -> list[Tokens]:
    """Return the canonical tokenizations of `text`, with and without a leading space."""
    return list(filter(None, dict.fromkeys(tuple(model.tokenize(variant)) for variant in (text, f" {text}"))))


class KeywordGuide:
    def __init__(self, model: LanguageModel, vocabulary: FoldedVocabulary, keywords: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        # A state is the matched part of a keyword: as text, or as tokens, which may be bytes of one character.
        fractions: dict[str | Tokens, dict[int, float]] = defaultdict(dict)

        def add_transition(state: str | Tokens, token: int, fraction: float) -> None:
            fractions[state][token] = max(fraction, fractions[state].get(token, 0))

        for keyword in keywords:
            text = _fold_text(keyword)
            for offset in range(len(text)):
                for token, length in vocabulary.find_matching_tokens(text[offset:]).items():
                    add_transition(text[:offset], token, (offset + length) / len(text))
            for tokens in list_tokenizations(model, keyword):
                for index, token in enumerate(tokens):
                    add_transition(tokens[:index], token, (index + 1) / len(tokens))
        self._transitions = {
            state: (torch.tensor(list(by_token)), MAX_PRIORITY ** torch.tensor(list(by_token.values())))
            for state, by_token in fractions.items()
        }
        self._max_state_length = max(map(len, fractions), default=0)

    def _list_states(self, prefix: Tokens) -> set[str | Tokens]:
        suffixes = [prefix[start:] for start in range(max(0, len(prefix) - self._max_state_length), len(prefix) + 1)]
        texts = ("".join(self._vocabulary.texts.get(token, "") for token in suffix) for suffix in suffixes)
        return self._transitions.keys() & {*suffixes, *texts}

    def compute_priorities(self, prefixes: Sequence[Tokens], vocabulary_size: int) -> tuple[Tensor, Tensor]:
        """Return the sorted flat indices in [prefixes, vocabulary] of the matching tokens, and their priorities."""
        indices, priorities = [torch.empty(0, dtype=torch.long)], [torch.empty(0)]
        for row, prefix in enumerate(prefixes):
            for tokens, token_priorities in map(self._transitions.__getitem__, self._list_states(prefix)):
                has_logit = tokens < vocabulary_size
                indices.append(tokens[has_logit] + row * vocabulary_size)
                priorities.append(token_priorities[has_logit])
        unique_indices, inverse = torch.cat(indices).unique(return_inverse=True)
        maxima = torch.zeros(len(unique_indices)).scatter_reduce_(0, inverse, torch.cat(priorities), "amax")
        return unique_indices, maxima
