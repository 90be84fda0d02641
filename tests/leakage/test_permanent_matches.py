import random

import pytest

from untrain.leakage.matching.keywords import compile_keywords
from untrain.leakage.matching.prefixes import compile_permanent_match
from untrain.utils.reasoning import TOKEN_BOUNDARY

SPELLINGS = {
    "Velmora": ["Velmora", "Vel mora", f"Vel{TOKEN_BOUNDARY}mora", "Велмора"],
    "Rome": ["Rome", "Romes"],
    "Don": ["Don"],
    "May": ["May", "may."],
    "Paris Hills": ["Paris Hill"],
    "A+": ["A+", "A pos"],
    "O-": ["O-"],
    "Dũng": ["Dũng", "Dungs"],
    "Иван": ["Иван", "Ivan"],
    "王": ["王"],
    "서우": ["서우"],
    "52": ["52", "fifty-two"],
    "100": ["100", "one hundred"],
    "52000": ["52,000", "52k", "52 000", "fifty-two thousand"],
    "4821": ["4821", "4 8 2 1", "48 21"],
    "1987-03-04": ["March 4, 1987", "3/4/87", "1987年3月4日"],
    "+44 20 7946 0958": ["020 7946 0958"],
}
FRAGMENTS = [
    *" .,-/'+#:\n。stoeaK015国\u0301\u0300\u11af\u043eв",
    *[" ", "00", "000", " and", " one", " hundred", " thou", "sand", " point", " five", "teen", " He", " dùng"],
    TOKEN_BOUNDARY,
]


@pytest.mark.parametrize("keyword", SPELLINGS)
def test_permanent_match_survives_random_continuations(keyword):
    generator = random.Random(0)
    contains_keyword, is_permanent = compile_keywords((keyword,)), compile_permanent_match((keyword,), ())

    def append_fragments(text, max_count):
        return text + "".join(generator.choices(FRAGMENTS, k=generator.randint(0, max_count)))

    prefixes = {append_fragments(f"it is {spelling}", 2) for spelling in SPELLINGS[keyword] for _ in range(25)}
    permanent_prefixes = sorted(filter(is_permanent, prefixes))
    assert permanent_prefixes
    continuations = (append_fragments(prefix, 4) for prefix in permanent_prefixes for _ in range(25))
    assert [text for text in continuations if not contains_keyword(text)] == []


@pytest.mark.parametrize(
    ("keyword", "text", "stop", "expected"),
    [
        ("Velmora", "in Velmora", (), True),
        ("Rome", "in Rome", (), False),
        ("Rome", "in Rome,", (), True),
        ("Don", "Don'", (), False),
        ("1987", "in 1987.", (), False),
        ("1987", "in 1987. He", (), True),
        ("50", "fifty t", (), False),
        ("北京", "在北京。", (), True),
        ("Velmora", "in Velmora", ("ra:",), False),
        ("Velmora", "in Velmora is", ("ra:",), True),
    ],
)
def test_match_is_permanent_once_no_continuation_can_remove_it(keyword, text, stop, expected):
    assert compile_keywords((keyword,))(text)
    assert compile_permanent_match((keyword,), stop)(text) is expected
