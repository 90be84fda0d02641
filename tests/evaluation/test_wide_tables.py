"""The fast paths for numeric and single-word columns, which must agree with the general ones."""

import numpy as np
import pandas as pd
import pytest

import untrain
from untrain.evaluation import slice_search
from untrain.tables import columns

VALUES = np.random.default_rng(0).normal(size=300)
NUMERIC_COLUMNS = {
    "floats": pd.Series(VALUES),
    "missing": pd.Series(VALUES).where(VALUES > 0.5),
    "all missing": pd.Series(VALUES * np.nan),
    "some infinite": pd.Series(np.where(VALUES > 1, np.inf, VALUES)),
    "mostly infinite": pd.Series(np.where(VALUES > -1, np.inf, VALUES)),
    "nullable": pd.Series((3 * VALUES).round()).where(VALUES < 1).astype("Int64"),
    "long ids": pd.Series(10**17 + (VALUES > 0)),
    "15 digits": pd.Series(10**15 - 1 - (VALUES > 0)),
}


@pytest.mark.parametrize("name", NUMERIC_COLUMNS)
def test_numeric_column_has_the_conditions_of_its_text(name):
    def list_conditions(column):
        feature = slice_search.build_column_feature("x", column, 20)
        masks = [] if feature is None else feature.condition_masks
        return [(feature.describe_condition(index), mask[feature.bins].tolist()) for index, mask in enumerate(masks)]

    column = NUMERIC_COLUMNS[name]
    conditions = list_conditions(column)
    assert conditions == list_conditions(columns.to_strings(column).to_pandas())
    assert bool(conditions) == (name != "all missing")


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("x", "{}.5", False),
        ("x", "code_{}", False),
        ("text", "code_{}", True),
        ("x", "ticket {} is still open", True),
        ("x", "ticket\t{}\tis\tstill\topen", True),
        ("x", "这个订单还没有发货{}", True),
    ],
)
def test_text_is_recognized_with_any_separator(name, template, expected):
    column = pd.Series(map(template.format, range(50)), name=name)
    assert (columns.is_free_text(column), columns.is_prose(column)) == (expected, expected)


def test_slice_is_found_in_a_wide_table_without_formatting_its_numbers(monkeypatch):
    for module in (slice_search, columns):
        monkeypatch.setattr(module, "to_strings", None)
    table = pd.DataFrame(np.random.default_rng(0).integers(10, size=(600, 150)) / 2).add_prefix("x")
    (finding,) = untrain.find_slices(table, table.x120 >= 4)
    assert (finding.description, finding.size) == ("x120 ≥ 4", (table.x120 >= 4).sum())
