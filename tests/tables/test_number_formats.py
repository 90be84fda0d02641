"""The same quantities are recognized in the formats that spreadsheets export."""

import pandas as pd
import pytest

from untrain.tables.duplicates import compute_duplicate_keys
from untrain.tables.features import FeatureEncoder


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        (["1039.37", "2.5", ""], ["1.039,37", "2,50", ""], True),
        ([1039.37, 2.5], ["1,039.37", "2.5E+00"], True),
        ([True, False], ["TRUE", "FALSE"], True),
        (["007", "008"], ["7", "8"], False),
        ([str(2**60 + 1), "5"], [str(2**60 + 2), "6"], False),
        (["1.1", "1.10"], ["1.10", "1.1"], False),
    ],
)
def test_rows_are_paired_across_number_formats(first, second, are_equal):
    first_keys, second_keys = compute_duplicate_keys(
        [pd.DataFrame({"x": first}), pd.DataFrame({"x": second})], ["x"], normalize=False
    )
    assert (first_keys == second_keys).tolist() == [are_equal] * len(first)


@pytest.mark.parametrize("cells", [["$1,039.50", "-$2.25", "$7"], ["1039,50 €", "-2,25 €", "7 €"]])
def test_amounts_with_a_currency_symbol_are_a_numeric_feature(cells):
    table = pd.DataFrame({"amount": cells})
    assert FeatureEncoder.from_table(table).encode_table(table).ravel().tolist() == [1039.5, -2.25, 7]


def test_amounts_in_different_currencies_are_not_numbers():
    assert not FeatureEncoder.from_table(pd.DataFrame({"amount": ["$5", "€5"] * 3})).medians
