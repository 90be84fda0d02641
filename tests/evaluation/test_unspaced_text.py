"""Text in scripts without spaces is treated as free text, under any column name."""

from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import untrain
from untrain.tables.columns import is_prose
from untrain.tables.duplicates import compute_duplicate_keys
from untrain.tables.names import extract_terms

PHRASES = {
    "Chinese": (
        ["今天", "上周", "刚才", "周末"],
        ["打印机", "显示器", "路由器", "笔记本电脑", "键盘"],
        ["坏了", "很好用", "太贵了"],
    ),
    "Japanese": (
        ["今日は", "先週から", "さっき", "週末に"],
        ["プリンタ", "モニター", "キーボード", "パソコン", "マウス"],
        ["が壊れた", "は便利です", "が高すぎる"],
    ),
    "Thai": (
        ["วันนี้", "เมื่อวาน", "ตอนเช้า", "สัปดาห์ก่อน"],
        ["เครื่องพิมพ์", "หน้าจอ", "โทรศัพท์", "ลำโพง", "กล้อง"],
        ["เสียแล้ว", "ใช้ดีมาก", "แพงเกินไป"],
    ),
}


def make_table(language, row_count=600):
    """The last phrase of each text determines its label."""
    generator = np.random.default_rng(0)
    combinations = list(product(*PHRASES[language]))
    parts = [combinations[index] for index in generator.integers(len(combinations), size=row_count)]
    return pd.DataFrame(
        {"body": ["".join(part) for part in parts], "site": generator.choice(list("abcd"), row_count)}
        | {"label": [PHRASES[language][2].index(part[2]) for part in parts]}
    )


@pytest.mark.parametrize("language", PHRASES)
def test_split_keeps_equal_texts_on_one_side(language):
    result = untrain.split(make_table(language))
    assert len(result.test) > 0
    assert not set(result.train.body) & set(result.test.body)


@pytest.mark.parametrize("language", PHRASES)
def test_a_slice_is_found_and_described_by_its_phrase(language):
    table, phrase = make_table(language), PHRASES[language][1][2]
    table["body"] += [f"{index}" for index in range(len(table))]
    expected_rows = table.body.str.contains(phrase).to_numpy()
    errors = np.random.default_rng(1).random(len(table)) < np.where(expected_rows, 0.7, 0.05)
    worst = untrain.find_slices(table[["body"]], errors)[0]
    assert worst.description == f'body contains "{phrase}"'
    np.testing.assert_array_equal(worst.rows, expected_rows)


@pytest.mark.parametrize("language", PHRASES)
def test_diagnose_finds_flipped_labels_from_the_text(language):
    table = make_table(language, 200)[["body", "label"]]
    table["body"] += [f"{index}" for index in range(len(table))]
    table.loc[:3, "label"] = (table.label[:4] + 1) % 3
    assert {suspect.position for suspect in untrain.diagnose(table).suspects} == {0, 1, 2, 3}


def test_terms_of_mixed_text():
    rows, terms = extract_terms(pa.array(["", "退款，iPhone坏", "Two words."], pa.large_string()))  # noqa: RUF001
    expected = [(1, "退"), (1, "款"), (1, "坏"), (1, "退款"), (1, "iphone"), (2, "two"), (2, "words")]
    assert [pair for pair in zip(rows.tolist(), terms.to_pylist(), strict=True) if pair[1]] == expected


def test_spacing_and_full_width_punctuation_do_not_distinguish_duplicates():
    table = pd.DataFrame({"body": ["怎么退货", "怎么 退货？", "怎么\u3000退货！", "怎么发货"]})  # noqa: RUF001
    assert compute_duplicate_keys([table], ["body"], normalize=True)[0].tolist() == [0, 0, 0, 1]


def test_short_names_are_not_prose():
    names = ["".join(parts) for parts in product("王李张刘陈", "小大文", "明华伟芳")]
    assert not is_prose(pd.Series(names, name="customer"))
