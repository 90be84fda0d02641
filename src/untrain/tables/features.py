"""Encode a table's numeric, categorical, text and vector columns as one feature matrix."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from untrain.errors import InputError, format_count, format_values
from untrain.tables.columns import (
    TYPE_SAMPLE_SIZE,
    describe_similar_names,
    encode_categories,
    is_free_text,
    is_mostly_numeric,
    is_scalar_column,
    is_string_column,
    parse_numbers,
    to_strings,
)
from untrain.tables.names import MISSING_VALUE_STRINGS, Mask, Matrix
from untrain.tables.readers import describe_row, find_column

TEXT_DIMENSIONS, MAX_FITTED_TEXTS, MAX_NGRAMS, MAX_CATEGORIES = 256, 20_000, 30_000, 100
MAX_MATRIX_SIZE = 10**9  # elements
MAX_TABULAR_FEATURES = 50  # more features are treated as pixels or an embedding
MAX_SCALE_RATIO = 10  # of a column's standard deviation to the median one


def validate_matrix_size(row_count: int, column_count: int, fix: str) -> None:
    if row_count * column_count > MAX_MATRIX_SIZE:
        raise InputError(
            f"{row_count:,} rows of {column_count:,} features would fill {row_count * column_count * 8 / 1e9:,.0f} GB, "
            f"and the limit is {MAX_MATRIX_SIZE:,} numbers. {fix}"
        )


def _count_ngrams(texts: Sequence[str], vectorize: Callable[[Any], Any]) -> Any:
    """Return sparse counts [texts, n-grams]. No n-gram spans words, so each distinct word is vectorized once."""
    from scipy.sparse import csr_array

    word_lists = [text.split() for text in texts]
    codes, words = pd.factorize(np.array([*chain.from_iterable(word_lists), " "], object))  # never empty
    offsets = np.cumsum([0, *map(len, word_lists)])
    return csr_array((np.ones(offsets[-1]), codes[:-1], offsets), (len(texts), len(words))) @ vectorize(words)


def fit_text_embedder(training_texts: Sequence[str], dimensions: int) -> Callable[[Sequence[str]], Matrix]:
    """Fit latent semantic analysis on character n-grams, which needs no model and works in any language."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
    from sklearn.preprocessing import normalize

    distinct = sorted({*training_texts, "a b"})  # independent of the row order, and never empty
    vectorizer, tfidf = CountVectorizer(analyzer="char_wb", ngram_range=(2, 4)), TfidfTransformer(sublinear_tf=True)
    counts = _count_ngrams(distinct[:: math.ceil(len(distinct) / MAX_FITTED_TEXTS)], vectorizer.fit_transform)
    frequent = np.sort((-counts.sum(0)).argsort()[:MAX_NGRAMS])
    weighted = tfidf.fit_transform(counts[:, frequent]).astype(np.float32)
    reducer = TruncatedSVD(min(dimensions, *weighted.shape), n_iter=2, random_state=0).fit(weighted)

    def embed_texts(texts: Sequence[str]) -> Matrix:
        batches = (texts[start : start + MAX_FITTED_TEXTS] for start in range(0, len(texts), MAX_FITTED_TEXTS))
        batch_counts = (_count_ngrams(batch, vectorizer.transform)[:, frequent] for batch in batches)
        embeddings = [reducer.transform(tfidf.transform(matrix).astype(np.float32)) for matrix in batch_counts]
        return normalize(np.vstack(embeddings))

    return embed_texts


def compute_median_std(stds: Matrix) -> float:
    return float(np.quantile(stds[stds > 0], 0.5, method="lower"))


def find_badly_scaled_columns(stds: Matrix) -> Mask:
    """Flag columns with a far larger standard deviation than others, or in tabular data a far smaller one."""
    if not stds.any():
        return stds > 0
    if len(stds) > MAX_TABULAR_FEATURES:  # low variance is normal, as in the corners of an image
        return stds > MAX_SCALE_RATIO * np.quantile(stds[stds > 0], 0.75)
    median_std = compute_median_std(stds)
    return (stds > MAX_SCALE_RATIO * median_std) | ((stds > 0) & (stds < median_std / MAX_SCALE_RATIO))


def matrix_to_table(x: Matrix) -> pd.DataFrame:
    """Return a table of the features, which has no columns if they are too many to interpret."""
    return pd.DataFrame(x if x.shape[1] <= MAX_TABULAR_FEATURES else x[:, :0]).add_prefix("x")


def _strip_currency(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Remove the currency symbol from amounts such as $12.50, if the column uses a single one."""
    if not is_string_column(column):
        return column
    cells = to_strings(column)
    if not pc.match_substring_regex(cells[:TYPE_SAMPLE_SIZE], r"\p{Sc}").true_count:
        return column
    symbols = pc.extract_regex(cells, r"(?P<symbol>\p{Sc})").drop_null().field("symbol").unique()
    if len(symbols) > 1:
        return column
    amounts = pc.replace_substring_regex(cells, r"\p{Sc}(\s*[-\d.])|(\d\s*)\p{Sc}", r"\1\2")
    return pd.Series(amounts.to_pylist(), column.index, name=column.name)


def _find_non_numeric_cells(column: "pd.Series[Any]", values: Matrix) -> list[tuple[int, str]]:
    """Return the index and text of each cell that is neither a number nor a missing-value marker."""
    indices = np.flatnonzero(~np.isfinite(values))
    cells = zip(indices.tolist(), to_strings(column.iloc[indices]).to_pylist(), strict=True)
    return [(index, cell) for index, cell in cells if cell.strip().casefold() not in MISSING_VALUE_STRINGS]


def _is_categorical_code(column: "pd.Series[Any]") -> bool:
    """Return whether too many cells are non-numeric to be typos, as in a column of 0, 1, 2 and 3+."""
    is_string, max_typo_count = pd.api.types.is_string_dtype(column.dtype), max(2, len(column) / 50)
    return is_string and len(_find_non_numeric_cells(column, parse_numbers(column))) > max_typo_count


def parse_numeric_feature(table: pd.DataFrame, name: str) -> NDArray[np.float64]:
    """Parse the column `name`, with NaN for missing values."""
    column = _strip_currency(table[name])
    if invalid := _find_non_numeric_cells(column, values := parse_numbers(column)):
        raise InputError(
            f"{describe_row(table, invalid[0][0])} has {invalid[0][1]!r} in the column {name!r}, which otherwise "
            "holds finite numbers. Correct it, or leave the cell empty."
        )
    return values


def _parse_vectors(table: pd.DataFrame, name: str) -> Matrix:
    with suppress(ValueError, TypeError):
        if (vectors := np.array(table[name].tolist(), float)).ndim == 2 and np.isfinite(vectors).all():
            return vectors
    raise InputError(f"The column {name!r} holds lists of unequal length or with non-finite values. Fix or drop it.")


@dataclass
class FeatureEncoder:
    """An encoder fitted on the training rows. Missing numbers are imputed with the column's median."""

    medians: dict[str, float] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    embedders: dict[str, Callable[[Sequence[str]], Matrix]] = field(default_factory=dict)
    vector_widths: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> "FeatureEncoder":
        encoder = cls()
        for name in table.columns:
            column = table[name]
            amounts, is_categorical = _strip_currency(column), isinstance(column.dtype, pd.CategoricalDtype)
            if not is_scalar_column(column):
                encoder.vector_widths[name] = _parse_vectors(table, name).shape[1]
            elif not is_categorical and is_mostly_numeric(amounts) and not _is_categorical_code(amounts):
                values = parse_numeric_feature(table, name)
                encoder.medians[name] = float(np.nanmedian(values))
                if np.isnan(values).any():
                    missing = format_count(int(np.isnan(values).sum()), "number")
                    encoder.notes.append(f"The column {name!r} lacks {missing}; its median is imputed.")
            elif is_free_text(column):
                encoder.embedders[name] = fit_text_embedder(to_strings(column).to_pylist(), TEXT_DIMENSIONS)
            else:
                codes, names = encode_categories(column)
                encoder.notes += describe_similar_names(names, f"values of {name!r}")
                counts = np.bincount(codes)
                frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
                keeps_singletons = len(names) <= len(column) / 2
                encoder.categories[name] = [names[code] for code in frequent if counts[code] > 1 or keeps_singletons]
        if unused := [name for name, values in encoder.categories.items() if not values]:
            encoder.notes.append(f"No value of {format_values(unused)} occurs twice, so it is not used as a feature.")
        if not (encoder.medians or encoder.embedders or encoder.vector_widths or any(encoder.categories.values())):
            raise InputError(f"The columns {format_values(table.columns)} hold no numbers, categories or text.")
        return encoder

    @property
    def source_columns(self) -> list[str]:
        """The table column of each feature, numeric features first."""
        widths = {name: len(values) for name, values in self.categories.items()}
        widths |= {name: embed([""]).shape[1] for name, embed in self.embedders.items()}
        return [*self.medians, *(name for name, width in (widths | self.vector_widths).items() for _ in range(width))]

    def encode_table(self, table: pd.DataFrame) -> Matrix:
        validate_matrix_size(len(table), len(self.source_columns), "Name fewer --inputs, or take a sample of the rows.")
        blocks: list[Any] = []
        for name, median in self.medians.items():
            blocks.append(np.nan_to_num(parse_numeric_feature(table, find_column(table, name)), nan=median))
        for name, values in self.categories.items():
            codes, names = encode_categories(table[find_column(table, name)])
            blocks.append(np.equal.outer(np.array(names, object), np.array(values, object))[codes])
        for name, embed in self.embedders.items():
            blocks.append(embed(to_strings(table[find_column(table, name)]).to_pylist()))
        blocks += [_parse_vectors(table, find_column(table, name)) for name in self.vector_widths]
        return np.column_stack(blocks).astype(float, copy=False)

    def cast_numeric_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Parse numeric columns that are stored as text, for a pipeline that encodes the table itself."""
        text_columns = [name for name in self.medians if not pd.api.types.is_numeric_dtype(table[name].dtype)]
        return table.assign(**{name: parse_numeric_feature(table, name) for name in text_columns})
